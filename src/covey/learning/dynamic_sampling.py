"""Dynamic sampling: keep asking for prompts until a step has enough groups that are not flat."""

import logging
import math
from collections.abc import Sequence

from covey.config.algorithm import Algorithm
from covey.learning.metrics import is_mixed
from covey.types import Group, Metrics

logger = logging.getLogger("covey")

_LARGEST_ROUND = 4
"""In steps' worth of prompts. A pass rate from one lucky group must not stall the run."""


class DynamicSampling:
    """One step's sampling: `while wanted := quota.wanted(): quota.add(graded groups)`."""

    def __init__(self, algorithm: Algorithm, prompts: int) -> None:
        self._prompts = prompts
        self._dynamic = algorithm.dynamic_sampling
        self._rounds = 1 + algorithm.resample_rounds if self._dynamic else 1
        self._mixed: list[Group] = []
        self._flat: list[Group] = []
        self.round = 0
        self.sampled: list[Group] = []

    @property
    def _missing(self) -> int:
        return max(self._prompts - len(self._mixed), 0)

    def wanted(self) -> int:
        """How many fresh prompts to sample now. 0 when the step has what it will get."""
        if self.round == self._rounds:
            return 0
        if not self._mixed:
            return self._prompts
        at_the_pass_rate = math.ceil(self._missing * len(self.sampled) / len(self._mixed))
        return min(at_the_pass_rate, _LARGEST_ROUND * self._prompts)

    def add(self, groups: Sequence[Group]) -> None:
        self.round += 1
        self.sampled += groups
        # A new round can lower the score of earlier failures, so every group is sorted again.
        self._mixed, self._flat = [], []
        for group in self.sampled:
            (self._flat if self._dynamic and not is_mixed(group) else self._mixed).append(group)
        if self._dynamic and self._missing and not self.wanted():
            logger.warning(
                "Dynamic sampling found %d of the %d groups with mixed rewards that a step needs, "
                "among %d. Flat groups fill the rest. The prompts may be too easy or too hard.",
                len(self._mixed),
                self._prompts,
                len(self.sampled),
            )

    def kept(self) -> list[Group]:
        """The groups to train on."""
        return (self._mixed + self._flat)[: self._prompts]

    def metrics(self) -> Metrics:
        if not self._dynamic:
            return {}
        return {
            "groups/resampled": len(self.sampled) - self._prompts,
            "groups/filled": self._missing,
        }
