"""Give every kind of environment one interface, and check what an environment returns.

covey's interface is `reset(example) -> messages` and `step(reply) -> Step`. Two other kinds are
wrapped to fit it: Gymnasium's text environments, and turn schedulers. A turn scheduler is a
function that is called after each reply, and returns the next message or None to end the episode.
TRL's environments and OpenEnv's have their wrappers in `trl.py` and `openenv.py`.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from numbers import Real
from reprlib import repr as brief
from typing import Any

from covey.data.content import Content
from covey.data.messages import as_messages, has_prompt
from covey.data.rows import BadRow
from covey.envs.calls import EnvError, then
from covey.envs.content import as_parts, content_of, is_image, observed_image
from covey.images import as_pil, joined
from covey.replies import with_reply
from covey.rewards.arguments import example_values, question
from covey.rewards.function import copied, scalar
from covey.runtime.plugins import Parameters
from covey.seeds import derive
from covey.types import Example, Message, Step

_REPLY_NAMES = ("completion", "reply", "completion_content", "completion_reasoning")


_SUPPLIED = (*_REPLY_NAMES, "turn", "messages", "example", "prompt")
"""The values that a turn scheduler is offered besides the row's columns."""


def checked_step(step: Any) -> Step:
    """Validate what `step` returned, and copy it with plain types. Raises `EnvError`."""
    if not isinstance(step, Step):
        raise EnvError("step returned no covey.Step", f"it returned {brief(step)}")
    reward = checked_reward(step.reward, "step")
    if not isinstance(step.info, Mapping):
        raise EnvError("step returned a bad info", f"{brief(step.info)} is no dict")
    messages = checked_messages(step.messages, "step")
    # Most likely the whole history, which the policy would then see twice.
    if not step.done and any(message["role"] == "assistant" for message in messages):
        raise EnvError(
            "step returned a message of the assistant's",
            "covey keeps the history, so return only what is new",
        )
    return Step(messages, reward, bool(step.done), copied(dict(step.info)))


def checked_reward(value: Any, method: str) -> float:
    """The reward that `method` returned, as a float. Raises `EnvError` unless it is finite."""
    reward: float = scalar(value)
    if not (isinstance(reward, Real) and abs(reward) < 1e300):
        raise EnvError(f"{method} returned a bad reward", f"{brief(value)} is no finite number")
    return float(reward)


def checked_messages(value: Any, method: str) -> list[Message]:
    """Turn the text, images or messages that `method` returned into a new list of messages."""
    if value is None or (isinstance(value, list | tuple) and not value):
        return []
    if parts := as_parts(value):
        value = {"role": "user", "content": parts}
    if isinstance(value, Mapping | list | tuple):
        value = list(map(_with_parts, [value] if isinstance(value, Mapping) else value))
    try:
        return list(copied(as_messages(value, observed_image)))
    except BadRow as cause:
        raise EnvError(f"{method} returned bad messages", str(cause)) from None


def _with_parts(message: Any) -> Any:
    """Give parts to a message whose content is an image, or a list of texts and images."""
    parts = as_parts(message.get("content")) if isinstance(message, Mapping) else None
    return {**message, "content": parts} if parts else message


def close_env(env: Any) -> Any:
    """Call an environment's `close`, if it has one."""
    return env.close() if hasattr(env, "close") else None


def make_gymnasium(id: str, **options: Any) -> Any:
    """Build a registered Gymnasium environment. Nothing else here needs the library."""
    import gymnasium

    return gymnasium.make(id, **options)


def is_gymnasium(env: Any) -> bool:
    """Whether an environment has Gymnasium's interface, in which `reset` takes no example."""
    first = next(iter(inspect.signature(env.reset).parameters.values()), None)
    return first is None or first.name in ("seed", "options") or first.kind is first.VAR_KEYWORD


class GymnasiumWrapper:
    """Wraps a Gymnasium environment: a reply is an action, and an observation a user message."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, example: Example) -> Any:
        offered = {"seed": row_seed(example), "options": dict(example.columns)}
        keywords = Parameters.of(self._env.reset).select(offered)
        return then(self._env.reset(**keywords), lambda result: _first_messages(example, result))

    def step(self, completion_content: str) -> Any:
        return then(self._env.step(completion_content), _gymnasium_step)

    def close(self) -> Any:
        return close_env(self._env)


def _first_messages(example: Example, result: Any) -> list[Message]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise EnvError(
            "reset returned no (observation, info)",
            f"it returned {brief(result)}. Unless it is Gymnasium's, write reset(self, example)",
        )
    return opening(example, content_of(result[0], str, "reset"))


def row_seed(example: Example) -> int:
    """An environment's seed. It depends only on the row, so a group's episodes can be compared."""
    # A CSV file gives a number as text, and a spreadsheet as a float.
    whole = re.fullmatch(r"(-?\d{1,30})(\.0*)?", str(example.columns.get("seed")).strip())
    return int(whole[1]) if whole else derive(example.id) % 2**31


def opening(example: Example, observation: Content) -> list[Message]:
    """The row's prompt, which gives the rules, followed by the first observation."""
    messages, seen = list(example.messages), {"role": "user", "content": observation}
    if not seen["content"] and has_prompt(messages):
        return messages
    if messages and messages[-1]["role"] == seen["role"]:
        seen["content"] = joined([messages.pop()["content"], observation], "\n\n")
    return [*messages, seen]


def _gymnasium_step(result: Any) -> Step:
    if not (isinstance(result, tuple) and len(result) == 5):
        expected = "(observation, reward, terminated, truncated, info)"
        raise EnvError(f"step returned no {expected}", f"it returned {brief(result)}")
    observation, reward, terminated, truncated, info = result
    seen = {"role": "user", "content": content_of(observation, str, "step")}
    return Step([seen], reward, bool(terminated or truncated), info)


def is_scheduler(target: Callable[..., Any]) -> bool:
    """Whether `env` is a turn scheduler, which names the reply. Others build an environment."""
    names = Parameters.of(target).names
    return not inspect.isclass(target) and any(name in names for name in _REPLY_NAMES)


def columns_needed(scheduler: Callable[..., Any], options: Mapping[str, Any]) -> list[str]:
    """The turn scheduler's required parameters that only a column of the data can supply."""
    required = Parameters.of(scheduler).required
    return [name for name in required if name not in _SUPPLIED and name not in options]


def one_answer(completion: str) -> None:
    """The turn scheduler for tools with no `env`: the first reply that calls none is the last."""


class SchedulerWrapper:
    """Wraps a turn scheduler, which gets the values that its parameters name, as a reward does."""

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
        offered = example_values(example) | {
            "completion": reply,
            "reply": reply,
            "completion_content": completion_content,
            "completion_reasoning": completion_reasoning,
            "messages": copied(self._messages, as_pil),
            "example": example,
            "prompt": question(example.messages),
            "turn": self._turn,
        }
        keywords = Parameters.of(self._function).select(offered)
        return then(self._function(**keywords | self._options), self._as_step)

    def _as_step(self, result: Any) -> Step:
        if result is None:
            return Step(done=True)
        if not (isinstance(result, Step | str | Mapping | list | tuple) or is_image(result)):
            cause = f"return text, messages, an image, a covey.Step or None, not {brief(result)}"
            raise EnvError("the scheduler returned a bad turn", cause)
        given: Any = result
        step = checked_step(result if isinstance(result, Step) else Step(given))
        self._messages += step.messages
        return step
