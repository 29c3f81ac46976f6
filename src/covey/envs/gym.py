"""Text environments with Gymnasium's `reset` and `step`. Only `make` needs the library."""

import inspect
from reprlib import repr as brief
from typing import Any

from covey.envs.calls import EnvError, then
from covey.seeds import derive
from covey.types import Example, Message, Step


def make(id: str, **options: Any) -> Any:
    import gymnasium

    return gymnasium.make(id, **options)


def speaks_gymnasium(env: Any) -> bool:
    """Whether its `reset` takes no example."""
    first = next(iter(inspect.signature(env.reset).parameters.values()), None)
    return first is None or first.name in ("seed", "options") or first.kind is first.VAR_KEYWORD


class Adapter:
    """The reply's content is the action, and each observation is a message from the user."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, example: Example) -> Any:
        # From the row alone, so that a group's members play the same game and can be compared.
        seed = example.columns.get("seed")
        offered = {
            "seed": seed if type(seed) is int else derive(example.id) % 2**31,
            "options": dict(example.columns),
        }
        takes = inspect.signature(self._env.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
        keywords = {name: value for name, value in offered.items() if takes_all or name in takes}
        return then(self._env.reset(**keywords), lambda result: _opening(example, result))

    def step(self, completion_content: str) -> Any:
        return then(self._env.step(completion_content), _step)

    def close(self) -> Any:
        return self._env.close() if hasattr(self._env, "close") else None


def _opening(example: Example, result: Any) -> list[Message]:
    """The row's prompt gives the rules, and the first observation joins it."""
    if not (isinstance(result, tuple) and len(result) == 2):
        raise EnvError(
            "reset returned no (observation, info)",
            f"it returned {brief(result)}. Unless it is Gymnasium's, write reset(self, example)",
        )
    messages, seen = list(example.messages), _observed(result[0])
    if messages and messages[-1]["role"] == seen["role"]:
        seen["content"] = f"{messages.pop()['content']}\n\n{seen['content']}"
    return [*messages, seen]


def _step(result: Any) -> Step:
    if not (isinstance(result, tuple) and len(result) == 5):
        expected = "(observation, reward, terminated, truncated, info)"
        raise EnvError(f"step returned no {expected}", f"it returned {brief(result)}")
    observation, reward, terminated, truncated, info = result
    return Step([_observed(observation)], reward, bool(terminated or truncated), info)


def _observed(observation: Any) -> Message:
    return {"role": "user", "content": str(observation)}
