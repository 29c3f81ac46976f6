"""One run's algorithm, as the three stages that the loop calls in turn."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from covey.config.algorithm import Algorithm
from covey.config.settings import OptimizerSettings
from covey.contracts import Learner
from covey.errors import InputError
from covey.learning.advantages import Credit
from covey.learning.logprobs import annotate
from covey.learning.update import Outcome, Schedule, Update, Updater, updates_per_pass
from covey.runtime import signals
from covey.types import Group, Sampling

logger = logging.getLogger("covey")

_GROUPS_AT_ONCE = 256
"""Annotating a whole epoch can take longer than a job has left once it is warned."""


class Method:
    """Building it loads the user's functions, so their faults show before any weights load."""

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        sampling: Sampling,
        max_tokens: int,
        reward_weights: Mapping[str, float],
        optimizer: OptimizerSettings,
        steps: int,
        episodes_per_step: int,
        seed: int,
    ) -> None:
        if algorithm.minibatches > episodes_per_step:
            raise InputError(
                f"algorithm.minibatches is {algorithm.minibatches}, but a step has only "
                f"{episodes_per_step} episodes. Lower it, or raise rollout.prompts."
            )
        if (algorithm.minibatch_size or 0) > episodes_per_step:
            logger.warning(
                "algorithm.minibatch_size does nothing here: a step has only %d episodes.",
                episodes_per_step,
            )
        total = steps * algorithm.epochs * updates_per_pass(algorithm, episodes_per_step)
        self._algorithm = algorithm
        self._sampling = sampling
        self._credit = Credit(algorithm, reward_weights)
        self._updater = Updater(algorithm, _schedule(optimizer, total), sampling, max_tokens, seed)

    def annotate(self, groups: Sequence[Group], learner: Learner) -> None:
        """Fill in the old and reference log-probabilities that the later stages will use."""
        for start in range(0, len(groups), _GROUPS_AT_ONCE):
            signals.check()
            some = groups[start : start + _GROUPS_AT_ONCE]
            annotate(some, learner, self._algorithm, self._sampling)

    def credit(self, groups: Sequence[Group]) -> None:
        """Set each episode's advantage. None keeps it out of the loss."""
        self._credit(groups)

    def update(
        self,
        groups: Sequence[Group],
        learner: Learner,
        step: int,
        taken: list[Update | None] | None = None,
        safe_point: Callable[[], None] = signals.check,
    ) -> Outcome:
        """Take those of the step's optimizer updates that are not `taken` yet, and add them to it.

        `safe_point` is called between them, where the learner, `taken` and `state` agree.

        Raises `RunError` after a few in a row that are not finite. The learner and the schedule
        are then as the previous step left them.
        """
        return self._updater(groups, learner, step, [] if taken is None else taken, safe_point)

    def moved_weights(self, step: int) -> bool:
        return self._updater.moved_step == step

    def restart_schedule(self) -> None:
        self._updater.done = 0

    def state(self) -> dict[str, int]:
        return {"updates": self._updater.done, "failures": self._updater.failures}

    def restore(self, state: Mapping[str, int]) -> None:
        self._updater.done, self._updater.failures = state["updates"], state["failures"]


def _schedule(optimizer: OptimizerSettings, total: int) -> Schedule:
    updates = optimizer.warmup * total if optimizer.warmup < 1 else optimizer.warmup
    warmup = math.ceil(round(updates, 6))  # 0.07 * 100 is a little over 7
    if warmup > total:
        logger.warning(
            "optimizer.warmup is %d updates, but the run has %d, so it never reaches optimizer.lr.",
            warmup,
            total,
        )
    return Schedule(optimizer.lr, optimizer.schedule, warmup, total)
