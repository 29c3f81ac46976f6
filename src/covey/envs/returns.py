"""Check what an environment returns, and bring it into one form."""

import math
from collections.abc import Mapping
from numbers import Real
from reprlib import repr as brief
from typing import Any

from covey.data.messages import as_messages
from covey.data.row import BadRow
from covey.envs.calls import Fault
from covey.rewards.function import copied
from covey.types import Message, Step


def checked_step(step: Any) -> Step:
    if not isinstance(step, Step):
        raise Fault("step returned no covey.Step", f"it returned {brief(step)}")
    reward = step.reward
    if hasattr(reward, "item") and math.prod(getattr(reward, "shape", (0,))) == 1:
        reward = reward.item()
    if not (isinstance(reward, Real) and abs(reward) < 1e300):
        raise Fault("step returned a bad reward", f"{brief(step.reward)} is no finite number")
    if not isinstance(step.info, Mapping):
        raise Fault("step returned a bad info", f"{brief(step.info)} is no dict")
    messages = checked_messages(step.messages, "step")
    # Most likely the whole history, which the policy would then see twice.
    if not step.done and any(message["role"] == "assistant" for message in messages):
        raise Fault(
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
        raise Fault(f"{method} returned bad messages", str(cause)) from None
