"""What every back end is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.config.settings import Settings
from covey.contracts import Learner, Sampler
from covey.models.source import ModelSource
from covey.types import Sampling


@dataclass(frozen=True)
class BackendSpec:
    """What a run will ask of its back end. One that cannot give it says so as it starts."""

    settings: Settings
    source: ModelSource
    longest: int
    """The most tokens that an episode can have."""
    samplings: Sequence[Sampling]
    """Of each stage's rollouts."""
    head_size: int = 0
    """The largest that a request will ask for."""
    reference: bool = False
    """Whether the starting model will be asked to score."""
    routes: bool = False
    precision: str = "same"
    """`sampler.precision`, narrowed for this hardware."""
    memory: int | None = None
    """The working budget that a resumed run had before."""
    episodes: int = 64
    """How many a step samples at once, in the stage that has the fewest."""


@dataclass(frozen=True)
class Backend:
    sampler: Sampler
    learner: Learner
    exact_sampler: Callable[[int], Sampler]
    """For evaluation: samples from the learner's present weights, under the version given."""
    facts: Mapping[str, Any]
    """Kept in `config.json`, as `engine`."""
    summary: Mapping[str, str]
    """Lines of the start-up summary."""
    metrics: Callable[[], Mapping[str, Any]] = dict
    """Its own figures since the last call, laid over each step's metrics."""
