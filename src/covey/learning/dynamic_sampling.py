"""Dynamic sampling (DAPO): sample more prompts until a step has enough groups with mixed rewards.

A flat group, whose rewards are all equal, has no advantages and so teaches nothing.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from covey.config.algorithm import Algorithm
from covey.learning.advantages import is_mixed
from covey.types import Group, Metrics

_LARGEST_ROUND = 4
"""The largest round, as a multiple of `rollout.prompts`, so that no low pass rate stalls a step."""


@dataclass(frozen=True)
class Round:
    """One round of sampling and grading. Without dynamic sampling, a step has exactly one."""

    step: int
    version: int
    """The version of the sampler's weights: the step that produced them."""
    prompts: int
    index: int = 0
    earlier: Sequence[Group] = ()
    """The groups of the step's previous rounds."""


def dynamic_sampling(
    rollout: Callable[[Round], list[Group]], first: Round, algorithm: Algorithm
) -> tuple[list[Group], list[Group], Metrics]:
    """Call `rollout` for the first round, and for as many more as the algorithm wants.

    Returns all the sampled groups, the `first.prompts` groups to train on, and metrics.
    """
    sampled, needed = rollout(first), first.prompts
    if not algorithm.dynamic_sampling:
        return sampled, sampled, {}
    for index in range(1, 1 + algorithm.resample_rounds):
        # A new round can lower the score of earlier failures, so every group is counted again.
        if (found := sum(map(is_mixed, sampled))) >= needed:
            break
        at_pass_rate = math.ceil((needed - found) * len(sampled) / found) if found else needed
        prompts = min(at_pass_rate, _LARGEST_ROUND * needed)
        sampled = sampled + rollout(replace(first, prompts=prompts, index=index, earlier=sampled))
    mixed = [group for group in sampled if is_mixed(group)]
    flat = [group for group in sampled if not is_mixed(group)]
    if missing := max(needed - len(mixed), 0):
        logging.getLogger("covey").warning(
            "Dynamic sampling found %d of the %d groups with mixed rewards that a step needs, "
            "among %d. Flat groups fill the rest. The prompts may be too easy or too hard.",
            len(mixed),
            needed,
            len(sampled),
        )
    metrics = {"groups/resampled": len(sampled) - needed, "groups/filled": missing}
    return sampled, (mixed + flat)[:needed], metrics
