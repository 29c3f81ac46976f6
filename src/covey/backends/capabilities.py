"""What each back end can do. Code outside `backends/` asks here, and never compares a name.

Importing this module imports no torch, Ray or SDK.
"""

from dataclasses import dataclass

from covey.config.sections import HOSTED_BACKENDS, LearnerSettings, SamplerSettings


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


_CAPABILITIES = {
    "builtin": Capabilities(shares_learner_model=True, builtin_engine=True),
    "ray": Capabilities(builtin_engine=True, joins_cluster=True),
    "vllm": Capabilities(standalone_sampler=True),
    **{name: Capabilities(hosted=True) for name in HOSTED_BACKENDS},
}


def capabilities(section: SamplerSettings | LearnerSettings) -> Capabilities:
    """The capabilities of the back end that the `sampler` or `learner` section names."""
    return _CAPABILITIES[section.backend]
