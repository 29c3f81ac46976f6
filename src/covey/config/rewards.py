"""The settings of one reward."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt

from covey.config.section import Section


class RewardSettings(Section):
    """One entry of `rewards`. A bare name or function stands for `{ name = ... }`."""

    name: str | Callable[..., Any]
    """A built-in reward, `file.py:name`, `package.module:name`, a reward model's folder or hub id,
    or from Python a function."""
    weight: float = 1.0
    """Its factor in an episode's reward. 0 only logs it."""
    label: str | None = Field(default=None, min_length=1)
    """What the metrics call it. By default the function's name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the function, or for a class's constructor."""
    timeout: PositiveFloat | None = None
    """Seconds for one call. By default `reward_timeout`."""
    on_error: FiniteFloat | Literal["skip"] | None = None
    """The score for a call that raises, crashes or runs out of time. By default the lowest of 0
    and the reward's scores in that step. "skip" leaves the episode out."""
    concurrency: PositiveInt | None = None
    """The most calls at once. By default one for each core, from 2 to 8; 64 for an async
    function; 1 for a class or a batch function. A call that hangs does not count against these
    defaults."""
    in_process: bool | None = None
    """Run it in the training process, where only an async call can be stopped. By default only
    reward models and the cheap built-in rewards run there."""
