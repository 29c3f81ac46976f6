"""The metrics of learning: the kinds of group, clipping, KL, centering, and the gap.

The gap is a token's log-probability under the sampler less that under the learner. All is worked
out from the log-probabilities that the learner returns, so the learner can be in any process.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from covey.learning.advantages import GroupKind, sampled_kind
from covey.maths import mean
from covey.maths.importance import k3
from covey.maths.loss import (
    LossInputs,
    MinibatchLoss,
    PolicyLoss,
    centering_correction,
    centering_residuals,
    entropy_bound,
)
from covey.maths.rules import is_per_token
from covey.types import Episode, Group, Logprobs, Metrics

_GAPS = ("gap/mean", "gap/abs_mean", "gap/abs_p99", "gap/abs_max")
_CENTERING = ("abs_mean", "abs_mean_unweighted", "residual_max", "head_mass", "entropy_bound")


@dataclass(frozen=True)
class UpdateStats:
    """The result of one optimizer update, as plain JSON. A value that is not finite is None."""

    lr: float
    loss: float | None
    grad_norm: float | None
    tokens: int
    token_metrics: Metrics
    """The update's per-token metrics, under the keys that `token_metric_names` gives."""
    token_counts: dict[str, int]
    """How many tokens each of `token_metrics` covers."""
    gap: Metrics

    @property
    def applied(self) -> bool:
        return self.grad_norm is not None

    def metrics(self) -> Metrics:
        """The update's line in updates.jsonl."""
        return {
            "loss": self.loss,
            "grad_norm": self.grad_norm,
            "lr": self.lr,
            "tokens/trained": self.tokens if self.applied else 0,
            "skipped": not self.applied,
        } | self.token_metrics


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """The fraction of groups of each kind, among those with a scored, sampled episode."""
    kinds = [kind for group in groups if (kind := sampled_kind(group))]

    def fraction(*wanted: GroupKind) -> float | None:
        return mean([kind in wanted for kind in kinds])

    return {
        "frac_reward_zero_std": fraction("all_right", "all_wrong"),
        "groups/all_right": fraction("all_right"),
        "groups/all_wrong": fraction("all_wrong"),
        "groups/mixed": fraction("mixed"),
    }


def step_metrics(
    episodes: Sequence[Episode], updates: Sequence[UpdateStats], names: Sequence[str], lr: float
) -> Metrics:
    """Pool a step's updates. `names` are the token metrics, and `lr` the rate to report."""
    applied = [update for update in updates if update.applied]
    return {
        "adv_nonzero": mean([episode.has_gradient for episode in episodes]),
        "loss": mean([update.loss for update in applied]),
        "grad_norm": mean([update.grad_norm for update in applied]),
        "lr": lr,
        "tokens/trained": sum(update.tokens for update in applied),
        "updates/applied": len(applied),
        "updates/skipped": len(updates) - len(applied),
    } | {name: _pooled(applied, name) for name in names}


def token_metric_names(policy_loss: PolicyLoss, *, centering: bool) -> list[str]:
    """The per-token metrics that every step of a run reports, as None if it cannot measure one."""
    names = ["kl", "weight/clipped", "weight/dropped"]
    if policy_loss.mismatch is not None:
        names += ["mismatch/clipped", "mismatch/dropped"]
    if centering:
        names += [f"centering/{name}" for name in _CENTERING]
    return names


@torch.no_grad()
def measure_loss(
    loss: MinibatchLoss, scores: Sequence[Logprobs], names: Sequence[str]
) -> tuple[float, Metrics, dict[str, int]]:
    """Return an update's loss, its token metrics, and how many tokens each metric covers.

    A metric is the mean over the tokens, or the maximum if its name ends in `_max`.
    """
    total = 0.0
    per_token: defaultdict[str, list[Tensor]] = defaultdict(list)
    for inputs, trainer in zip(loss.inputs, scores, strict=True):
        outputs = loss.policy_loss(inputs, trainer)
        total += outputs.losses.sum().item() * inputs.normalizer
        if inputs.ref_logprobs is not None:
            per_token["kl"].append(k3(trainer.untruncated, inputs.ref_logprobs))
        nonzero = inputs.advantages != 0  # elsewhere, a weight changes nothing
        for name, factor in (("weight", outputs.weight), ("mismatch", outputs.mismatch)):
            if factor is not None:
                per_token[f"{name}/clipped"].append(factor.clipped[nonzero])
                per_token[f"{name}/dropped"].append(factor.weights[nonzero] == 0)
        for name, values in _centering(loss.policy_loss, inputs, trainer).items():
            per_token[f"centering/{name}"].append(values)
    metrics: Metrics = dict.fromkeys(names)
    counts = {name: sum(map(len, per_token[name])) for name in names}
    for name in names:
        if counts[name]:
            values = torch.cat(per_token[name]).float()
            metrics[name] = finite(values.max() if name.endswith("_max") else values.mean())
    return total, metrics, counts


def gap_metrics(episodes: Sequence[Episode], learner_logprobs: Sequence[Tensor | None]) -> Metrics:
    """The gap, over the episodes that have [n] log-probabilities from both sampler and learner."""
    gaps = [
        episode.logprobs - logprobs.detach()
        for episode, logprobs in zip(episodes, learner_logprobs, strict=True)
        if episode.logprobs is not None and logprobs is not None
    ]
    if not gaps:
        return dict.fromkeys(_GAPS)
    gap = torch.cat(gaps)
    size = gap.abs()
    p99 = size.kthvalue(math.ceil(0.99 * len(size))).values
    return dict(zip(_GAPS, map(finite, (gap.mean(), size.mean(), p99, size.max())), strict=True))


def starting_kl(episodes: Sequence[Episode]) -> float | None:
    """The mean KL, per token, from the policy that the step began with to the reference model."""
    values = [
        k3(episode.start_logprobs, episode.reference_logprobs)
        for episode in episodes
        if episode.start_logprobs is not None and episode.reference_logprobs is not None
    ]
    return finite(torch.cat(values).mean()) if values else None


def finite(value: Tensor | float) -> float | None:
    """The value as JSON can hold it: None in place of NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def _centering(policy_loss: PolicyLoss, inputs: LossInputs, trainer: Logprobs) -> dict[str, Tensor]:
    """[n] for each centering metric, or nothing if the sampler's top k are not in use."""
    learner, sampler = trainer.logprobs[:, 1:], inputs.top_k_logprobs
    if sampler is None:
        return {}
    # A control run may have a rule that cannot be centred. It logs the figures of f = 1.
    rule = policy_loss.weight if is_per_token(policy_loss.weight) else None
    weighted = centering_residuals(rule, learner, sampler, inputs.advantages, policy_loss.dual_clip)
    unweighted = centering_residuals(None, learner, sampler, inputs.advantages)
    return {
        "abs_mean": centering_correction(weighted, learner).abs(),
        "abs_mean_unweighted": centering_correction(unweighted, learner).abs(),
        "residual_max": weighted.abs().amax(-1),
        "head_mass": sampler.exp().sum(-1),
        "entropy_bound": entropy_bound(sampler),
    }


def _pooled(updates: Sequence[UpdateStats], name: str) -> float | None:
    """One token metric over the tokens of all these updates."""
    measured = [update for update in updates if update.token_counts.get(name)]
    values = [update.token_metrics[name] for update in measured]
    if not values or None in values:
        return None
    if name.endswith("_max"):
        return float(max(values))
    return fmean(values, [update.token_counts[name] for update in measured])
