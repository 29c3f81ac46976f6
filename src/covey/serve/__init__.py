"""`covey serve`: the Tinker API, on the built-in learner and sampler.

`server` has the HTTP routes and `service` their state, all on the HTTP server's event loop.
Whatever touches the model goes through `scheduling.EngineThread`, to a thread of its own.
"""
