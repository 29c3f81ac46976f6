"""Groups by their rewards: mixed, or flat and then all right or all wrong."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from covey.maths.advantages import is_flat
from covey.types import Episode, Group, Metrics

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
