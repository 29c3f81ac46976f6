"""From rewards to advantages. A group is a [g] float64 tensor of its scored episodes' rewards."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_EPSILON = 1e-4
_RELATIVE_ROUNDING = 8 * torch.finfo(torch.float64).eps
_ABSOLUTE_ROUNDING = 1e-12
"""Terms that cancel, as in 0.1 + 0.2 - 0.3, leave an error that is large beside their sum."""

Estimator = Callable[[Tensor], Tensor]


def is_flat(rewards: Tensor) -> bool:
    """Whether the rewards agree to within float64 rounding. Fewer than two always do."""
    values = rewards.tolist()
    if len(values) < 2:
        return True
    return max(values) - min(values) <= _RELATIVE_ROUNDING * abs(values[0]) + _ABSOLUTE_ROUNDING


def group_baseline(rewards: Tensor) -> Tensor:
    """[g] each reward less the group's mean. Exactly 0 in a flat group."""
    return torch.zeros_like(rewards) if is_flat(rewards) else rewards - rewards.mean()


def rloo_baseline(rewards: Tensor) -> Tensor:
    """[g] each reward less the mean of the others, which is g / (g - 1) times `group_baseline`."""
    return group_baseline(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def spread(values: Tensor) -> float:
    """What a scaling divides by. Flat values have no scale, so they leave advantages alone."""
    return 1.0 if is_flat(values) else values.std().item() + _EPSILON


def gdpo(groups: Sequence[Tensor], weights: Tensor, estimate: Estimator) -> list[Tensor]:
    """Standardise each reward function in its group, sum, and standardise over the step.

    groups: each [g, functions], with NaN where a function does not apply.
    weights: [functions].
    """
    sums = [_decoupled(parts, weights, estimate) for parts in groups]
    # Every group's sum has mean 0 already, so standardising the step only divides.
    divisor = spread(torch.cat(sums))
    return [advantages / divisor for advantages in sums]


def _decoupled(parts: Tensor, weights: Tensor, estimate: Estimator) -> Tensor:
    total = parts.new_zeros(len(parts))
    if is_flat((parts * weights).nansum(-1)):
        return total
    for rewards, weight in zip(parts.T, weights, strict=True):
        applies = ~rewards.isnan()
        total[applies] += weight * estimate(rewards[applies]) / spread(rewards[applies])
    return total
