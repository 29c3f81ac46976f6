"""The built-in tasks. Each module holds one task's rows, environment, tool and rewards.

A task is written as a user would write one. `data.sources` and `envs.registry` load it by a
`package.module:name` spec, as they load a user's.
"""
