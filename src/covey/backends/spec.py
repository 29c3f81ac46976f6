"""The back ends' interface: their `Capabilities`, and the types that starting one takes and gives.

Code outside `backends/` asks `capabilities`, and never compares a back end's name. Importing this
module imports no torch, Ray or SDK.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey.config.sections import HOSTED_BACKENDS, LearnerSettings, SamplerSettings
from covey.errors import InputError

if TYPE_CHECKING:
    from covey.config.settings import Settings
    from covey.contracts import Learner, Sampler
    from covey.images import Image
    from covey.models.source import ModelSource
    from covey.types import Sampling


@dataclass(frozen=True)
class Capabilities:
    """The traits of one back end that change how a run is planned."""

    shares_learner_model: bool = False
    """The sampler runs the learner's copy of the model, so their log-probabilities can agree."""
    builtin_engine: bool = False
    """The sampler is covey's engine, which obeys `sampler.precision`."""
    standalone_sampler: bool = False
    """The sampler starts without a learner, and takes its weights from a checkpoint's files."""
    joins_cluster: bool = False
    """The workers run on a cluster, which `learner.address` names."""
    hosted: bool = False
    """A service both samples and learns, and keeps the checkpoints' tensors."""
    images: bool = True
    """Prompts and observations may have images."""


_CAPABILITIES = {
    "builtin": Capabilities(shares_learner_model=True, builtin_engine=True),
    "ray": Capabilities(builtin_engine=True, joins_cluster=True),
    "vllm": Capabilities(standalone_sampler=True),
    **{name: Capabilities(hosted=True, images=False) for name in HOSTED_BACKENDS},
}


def capabilities(section: SamplerSettings | LearnerSettings) -> Capabilities:
    """The capabilities of the back end that the `sampler` or `learner` section names."""
    return _CAPABILITIES[section.backend]


def no_images(backend: str) -> InputError:
    """The refusal of a back end that cannot take the image of a row or of an observation."""
    return InputError(
        f'The run has an image, and the back end "{backend}" takes only text. Set sampler.backend '
        'and learner.backend to "builtin".'
    )


@dataclass(frozen=True)
class BackendSpec:
    """What a run will ask of its back end. A back end refuses at start-up what it cannot do."""

    settings: Settings
    source: ModelSource
    longest: int
    """The most tokens that an episode can have."""
    samplings: Sequence[Sampling]
    """The sampling parameters of each stage's rollouts."""
    top_logprobs: int = 0
    """The largest k for which a request will ask for top-k log-probabilities."""
    reference: bool = False
    """Whether the learner must also score with the frozen reference model."""
    routes: bool = False
    """Whether the sampler must record the experts that it chose, for router replay."""
    precision: str = "same"
    """`sampler.precision`, narrowed for this hardware."""
    memory: int | None = None
    """The engine's memory budget in bytes, if the run is resumed and must keep its earlier one."""
    episodes: int = 64
    """The episodes that one step samples, in the stage that has the fewest."""
    samples: bool = True
    """False for a job that only learns, whose ranks need no weights to sample with."""
    first_image: Image | None = None
    """The first image in the run's rows, with which a back end can be tried."""

    @property
    def images(self) -> bool:
        """Whether any row has an image. Even if none has, an observation may bring one."""
        return self.first_image is not None


@dataclass(frozen=True)
class Backend:
    """A started sampler and learner, with what the run reports about them."""

    sampler: Sampler
    learner: Learner
    exact_sampler: Callable[[int], Sampler] | None
    """Makes a sampler for evaluation, from the learner's current weights and a version number.

    It is None for ranks that hold no whole model, until vLLM is given that job too.
    """
    facts: Mapping[str, Any]
    """The device, precision and so on that were chosen. `config.json` stores them as `engine`."""
    summary: Mapping[str, str]
    """Lines of the start-up summary."""
    metrics: Callable[[], Mapping[str, Any]] = dict
    """Returns the back end's metrics since the last call, which override the step's metrics."""
    release_memory: Callable[[], None] = lambda: None
    """Hands back the device memory that the learner only keeps for reuse."""
