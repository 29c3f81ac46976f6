"""A function that decides after each reply whether there is another turn, as an environment."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from reprlib import repr as brief
from typing import Any

from covey.data.messages import as_messages
from covey.data.rows import BadRow
from covey.envs.calls import EnvError, then
from covey.replies import with_reply
from covey.rewards.arguments import example_values, question
from covey.rewards.function import copied
from covey.seeds import derive
from covey.types import Example, Message, Step

# Text environments with Gymnasium's `reset` and `step`. Only `make` needs the library.


def make_gymnasium(id: str, **options: Any) -> Any:
    import gymnasium

    return gymnasium.make(id, **options)


def speaks_gymnasium(env: Any) -> bool:
    """Whether its `reset` takes no example."""
    first = next(iter(inspect.signature(env.reset).parameters.values()), None)
    return first is None or first.name in ("seed", "options") or first.kind is first.VAR_KEYWORD


class GymnasiumWrapper:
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


# A function that decides after each reply whether there is another turn, as an environment.


_REPLY_NAMES = ("completion", "reply", "completion_content", "completion_reasoning")
_SUPPLIED = (*_REPLY_NAMES, "turn", "messages", "example", "prompt")


def is_scheduler(target: Callable[..., Any]) -> bool:
    """Any other function builds an environment."""
    names = inspect.signature(target).parameters
    return not inspect.isclass(target) and any(name in names for name in _REPLY_NAMES)


def columns_needed(function: Callable[..., Any], options: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and name not in (*_SUPPLIED, *options)
    ]


def one_answer(completion: str) -> None:
    """With tools alone, the first reply that calls none is the last."""


class SchedulerWrapper:
    """Opens with the row's prompt. The function gets what its parameters name, as a reward does."""

    def __init__(self, function: Callable[..., Any], /, **options: Any) -> None:
        self._function = function
        self._options = options
        self._turn = 0

    def reset(self, example: Example) -> Any:
        self._example = example
        self._messages = list(example.messages)
        return example.messages

    def step(self, reply: str, completion_content: str, completion_reasoning: str) -> Any:
        self._turn += 1
        self._messages = with_reply(self._messages, reply)
        example = self._example
        values = example_values(example) | {"completion": reply, "reply": reply}
        values["completion_content"] = completion_content
        values["completion_reasoning"] = completion_reasoning
        values |= {"messages": copied(self._messages), "example": example}
        values |= {"prompt": question(example.messages), "turn": self._turn}
        takes = inspect.signature(self._function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
        keywords = {name: value for name, value in values.items() if takes_all or name in takes}
        return then(self._function(**keywords | self._options), self._as_step)

    def _as_step(self, result: Any) -> Step:
        if result is None:
            return Step(done=True)
        if not isinstance(result, Step | str | Mapping | list | tuple):
            cause = f"return text, messages, a covey.Step or None, not {brief(result)}"
            raise EnvError("the scheduler returned a bad turn", cause)
        given: Any = result
        step = checked_step(result if isinstance(result, Step) else Step(given))
        self._messages += step.messages
        return step


def checked_step(step: Any) -> Step:
    if not isinstance(step, Step):
        raise EnvError("step returned no covey.Step", f"it returned {brief(step)}")
    reward = step.reward
    if hasattr(reward, "item") and math.prod(getattr(reward, "shape", (0,))) == 1:
        reward = reward.item()
    if not (isinstance(reward, Real) and abs(reward) < 1e300):
        raise EnvError("step returned a bad reward", f"{brief(step.reward)} is no finite number")
    if not isinstance(step.info, Mapping):
        raise EnvError("step returned a bad info", f"{brief(step.info)} is no dict")
    messages = checked_messages(step.messages, "step")
    # Most likely the whole history, which the policy would then see twice.
    if not step.done and any(message["role"] == "assistant" for message in messages):
        raise EnvError(
            "step returned a message of the assistant's",
            "covey keeps the history, so return only what is new",
        )
    return Step(messages, float(reward), bool(step.done), copied(dict(step.info)))


def checked_messages(value: Any, method: str) -> list[Message]:
    if value is None or (isinstance(value, list | tuple) and not value):
        return []
    try:
        return list(copied(as_messages([value] if isinstance(value, Mapping) else value)))
    except BadRow as cause:
        raise EnvError(f"{method} returned bad messages", str(cause)) from None
