"""A function that decides after each reply whether there is another turn, as an environment."""

import inspect
from collections.abc import Callable, Mapping
from reprlib import repr as brief
from typing import Any

from covey.envs.calls import EnvError, then
from covey.envs.session import checked_step
from covey.replies import with_reply
from covey.rewards.arguments import example_values, question
from covey.rewards.function import copied
from covey.types import Example, Step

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


class Scheduled:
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
