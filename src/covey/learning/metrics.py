"""The figures that say what an update did, worked out from the scores that the learner returns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from covey.maths.advantages import is_flat
from covey.maths.importance import k3
from covey.maths.loss import Objective, PolicyLoss, Record, correction, entropy_bound, residuals
from covey.maths.rules import is_per_token
from covey.types import Episode, Group, Logprobs, Metrics

# Groups by their rewards: mixed, or flat and then all right or all wrong.


Kind = Literal["all_right", "all_wrong", "mixed"]

_PASS_MARK = 0.5


def scored(group: Group) -> list[Episode]:
    """The episodes whose rewards are compared with each other."""
    return [episode for episode in trainable(group) if episode.reward is not None]


def trainable(group: Group) -> list[Episode]:
    return [episode for episode in group.episodes if episode.trainable]


def rewards_of(episodes: Sequence[Episode]) -> Tensor:
    """[g] float64, of scored episodes."""
    return torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)


def kind_of(episodes: Sequence[Episode]) -> Kind | None:
    """None if there are no episodes to go by."""
    if not episodes:
        return None
    rewards = rewards_of(episodes)
    if not is_flat(rewards):
        return "mixed"
    return "all_right" if rewards.mean() > _PASS_MARK else "all_wrong"


def is_mixed(group: Group) -> bool:
    """Whether the group has anything to compare. An injected reference counts."""
    return kind_of(scored(group)) == "mixed"


def all_wrong(group: Group) -> bool:
    return _sampled_kind(group) == "all_wrong"


def group_metrics(groups: Sequence[Group]) -> Metrics:
    """Shares of the groups that the policy has a score in. Injected episodes are left out."""
    kinds = [kind for group in groups if (kind := _sampled_kind(group))]

    def share(*wanted: Kind) -> float | None:
        return sum(kind in wanted for kind in kinds) / len(kinds) if kinds else None

    return {
        "frac_reward_zero_std": share("all_right", "all_wrong"),
        "groups/all_right": share("all_right"),
        "groups/all_wrong": share("all_wrong"),
        "groups/mixed": share("mixed"),
    }


def _sampled_kind(group: Group) -> Kind | None:
    return kind_of([episode for episode in scored(group) if not episode.injected])


# The figures that say what an update did, worked out from the scores that the learner returns.


_GAPS = ("gap/mean", "gap/abs_mean", "gap/abs_p99", "gap/abs_max")
_CENTERING = ("abs_mean", "abs_mean_unweighted", "residual_max", "head_mass", "entropy_bound")

Tally = defaultdict[str, list[Tensor]]
"""Values per token, by the name of the metric that sums them up."""


def figure_names(formula: PolicyLoss, *, centering: bool) -> list[str]:
    """What every line of a run has, whether or not its step could measure it."""
    names = ["kl", "weight/clipped", "weight/dropped"]
    if formula.mismatch is not None:
        names += ["mismatch/clipped", "mismatch/dropped"]
    return names + [f"centering/{name}" for name in _CENTERING if centering]


@torch.no_grad()
def measure(objective: Objective, scores: Sequence[Logprobs]) -> tuple[float, Tally]:
    """An update's loss and its tally. Working from scores lets the learner be anywhere."""
    loss = 0.0
    tally: Tally = defaultdict(list)
    for record, own in zip(objective.records, scores, strict=True):
        terms = objective.formula.terms(record, own)
        loss += terms.losses.sum().item() * record.share
        if record.reference is not None:
            tally["kl"].append(k3(own.untruncated, record.reference))
        pulls = record.advantages != 0  # elsewhere, a weight changes nothing
        for name, weighing in (("weight", terms.weight), ("mismatch", terms.mismatch)):
            if weighing is not None:
                tally[f"{name}/clipped"].append(weighing.clipped[pulls])
                tally[f"{name}/dropped"].append(weighing.weights[pulls] == 0)
        if record.head is not None:
            for name, values in _centering(objective.formula, record, own).items():
                tally[f"centering/{name}"].append(values)
    return loss, tally


def _centering(formula: PolicyLoss, record: Record, scores: Logprobs) -> dict[str, Tensor]:
    assert record.head is not None
    learner, sampler = scores.logprobs[:, 1:], record.head
    # A control run may have a rule that cannot be centred. It logs the figures of f = 1.
    rule = formula.weight if is_per_token(formula.weight) else None
    weighted = residuals(rule, learner, sampler, record.advantages, formula.dual_clip)
    unweighted = residuals(None, learner, sampler, record.advantages)
    return {
        "abs_mean": correction(weighted, learner).abs(),
        "abs_mean_unweighted": correction(unweighted, learner).abs(),
        "residual_max": weighted.abs().amax(-1),
        "head_mass": sampler.exp().sum(-1),
        "entropy_bound": entropy_bound(sampler),
    }


def summarise(tallies: Sequence[Tally], names: Sequence[str]) -> Metrics:
    """Each figure's mean over all tokens, or its largest value if its name says so."""
    metrics: Metrics = dict.fromkeys(names)
    for name in names:
        parts = [part for tally in tallies for part in tally.get(name, ()) if len(part)]
        if parts:
            values = torch.cat(parts).float()
            metrics[name] = finite(values.max() if name.endswith("_max") else values.mean())
    return metrics


def gap_metrics(gaps: Sequence[Tensor]) -> Metrics:
    """From each episode's [n] log-probabilities under the sampler less those under the learner."""
    if not gaps:
        return dict.fromkeys(_GAPS)
    gap = torch.cat(list(gaps))
    size = gap.abs()
    p99 = size.kthvalue(math.ceil(0.99 * len(size))).values
    return dict(zip(_GAPS, map(finite, (gap.mean(), size.mean(), p99, size.max())), strict=True))


def finite(value: Tensor | float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None
