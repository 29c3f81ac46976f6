"""Run a class that was written for TRL's `environment_factory`, by TRL's rules.

`reset` gets the row's columns, the other public methods are tools, and `get_reward` scores the
episode. Such a class is built once and reset often, and it has no `close`. So an instance is used
again, once the rewards that read it as one of their `environments` have run.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache, partial
from reprlib import repr as brief
from typing import Any

from covey.data.content import Content, is_plain_part
from covey.data.messages import has_prompt
from covey.envs.calls import EnvError, then
from covey.envs.content import content_of, is_image
from covey.envs.tools import DescribedTool
from covey.envs.wrappers import checked_messages, checked_reward
from covey.errors import suggest
from covey.images import joined
from covey.rewards.function import scalar
from covey.runtime.credentials import masked
from covey.runtime.plugins import Parameters
from covey.types import Example, Message, Step

ROUTE_COLUMN = "environment"
"""The column that chooses a row's environment from a dict of factories."""


def is_trl(cls: type) -> bool:
    """Whether a class was written for TRL, as opposed to covey's interface or Gymnasium's."""
    methods = _public_methods(cls)
    if "reset" not in methods:
        return False
    reset = Parameters.of(methods["reset"])
    if "example" in reset.names[:2] and not reset.takes_all:
        return False
    if not hasattr(cls, "step"):
        return reset.takes_all or bool(methods.keys() - {"reset", "close"})
    # `step` may be a tool too. TRL then needs it described, and passes the whole row to `reset`.
    if not reset.takes_all or "example" in reset.names or "step" not in methods:
        return False
    returns = str(inspect.signature(methods["step"]).return_annotation).lower()
    if hasattr(cls, "unwrapped") or "tuple" in returns or "step" in returns:
        return False
    try:
        _schema(methods["step"])
    except EnvError:
        return False
    return True


def check_tools(cls: type) -> None:
    """Raise `EnvError` if one of the class's tools cannot be described to the model."""
    for method in _tool_methods(cls).values():
        _schema(method)


def columns_needed(cls: type) -> list[str]:
    """The columns that the class's `reset` requires."""
    return list(Parameters.of(_public_methods(cls)["reset"]).required[1:])


class TrlWrapper:
    """Gives TRL's kind of environment covey's interface. It may be reset any number of times."""

    def __init__(
        self, instance: Any = None, factories: Mapping[str, Callable[[], Any]] | None = None
    ) -> None:
        """Wrap one `instance`, or the `factories` that each row chooses from."""
        self.instance = instance
        """The user's object that plays the current episode."""
        self._factories = factories
        self._built: dict[str, Any] = {}

    def reset(self, example: Example) -> Any:
        row = dict(example.columns)
        if self._factories is not None:
            self.instance = self._chosen(row.pop(ROUTE_COLUMN), self._factories)
        keywords = Parameters.of(self.instance.reset).select(row)
        return then(self.instance.reset(**keywords), partial(_first_messages, example))

    def step(self, reply: str) -> Step:
        """A reply that calls no tool is the last."""
        return Step(done=True)

    def described_tools(self) -> list[DescribedTool]:
        return [
            DescribedTool(_schema(function), partial(_run, getattr(self.instance, name)))
            for name, function in _tool_methods(type(self.instance)).items()
        ]

    def reward(self) -> Any:
        """The result of the instance's `get_reward`. None if it has none, or gives None or NaN."""
        cls: type = type(self.instance)
        if "get_reward" not in _public_methods(cls):
            return None
        return then(self.instance.get_reward(), _optional_reward)

    def _chosen(self, name: Any, factories: Mapping[str, Callable[[], Any]]) -> Any:
        if name not in factories:
            hint = suggest(str(name), map(str, factories))
            raise EnvError("the row names an unknown environment", f"{brief(name)}. {hint}")
        if name not in self._built:
            self._built[name] = factories[name]()
        return self._built[name]


def _first_messages(example: Example, observation: Any) -> list[Message]:
    """The row's prompt, with the observation at the end of its last message."""
    messages = list(example.messages)
    if observation is None:
        return messages if has_prompt(messages) else []
    if not (isinstance(observation, str | list) or is_image(observation)):
        raise EnvError("reset returned no text or None", f"it returned {brief(observation)}")
    last = messages.pop() if has_prompt(messages) else {"role": "user", "content": ""}
    return [
        *messages,
        last | {"content": joined([last["content"], _content(observation, "reset")])},
    ]


def _optional_reward(reward: Any) -> float | None:
    reward = scalar(reward)
    return None if reward is None or reward != reward else checked_reward(reward, "get_reward")


def _run(method: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a tool. An exception is its result, since these classes refuse a move by raising."""
    try:
        result = method(**arguments)
    except Exception as error:
        return _error_text(error)
    return _awaited(result) if inspect.isawaitable(result) else _content(result, "a tool")


async def _awaited(awaitable: Awaitable[Any]) -> Content:
    try:
        result = await awaitable
    except Exception as error:
        return _error_text(error)
    return _content(result, "a tool")


def _error_text(error: Exception) -> str:
    return str({"error": masked(str(error))})


def _content(result: Any, method: str) -> Content:
    """A result as a message's content. It may be a list of text and image parts."""
    is_list = isinstance(result, list) and bool(result)
    if not (is_list and all(map(is_plain_part, result))):
        return content_of(result, str, method)
    [message] = checked_messages({"role": "user", "content": result}, method)
    content: Content = message["content"]
    return content


@lru_cache(maxsize=256)
def _public_methods(cls: type) -> dict[str, Callable[..., Any]]:
    # Listed on the class, where no property is evaluated.
    members = inspect.getmembers(cls, inspect.isfunction)
    return {name: function for name, function in members if not name.startswith("_")}


def _tool_methods(cls: type) -> dict[str, Callable[..., Any]]:
    methods = _public_methods(cls).items()
    return {name: function for name, function in methods if name not in ("reset", "get_reward")}


@lru_cache(maxsize=256)
def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    """A method's schema as TRL makes it, so that the policy gets the same prompt."""
    # Imported late, so that the commands can check their settings before transformers loads.
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(function))
    except Exception as error:
        raise EnvError(
            f"the method {function.__name__} cannot be a tool",
            f"{error} If it is none, begin its name with an underscore",
        ) from None
