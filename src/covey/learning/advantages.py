"""Compute advantages: how much better each episode did than the others of its group.

    advantage = (reward - baseline) / scale

`algorithm.advantage` chooses the baseline: the group's mean (GRPO), the mean of the others (RLOO),
or a function of the user's. `algorithm.scale` chooses the divisor: 1, or the standard deviation in
the group or in the whole step. A group whose rewards are all equal is flat, and its advantages are
0. Any other group is mixed.

All of an episode's tokens share its advantage, unless `algorithm.credit = "turn"` compares each
turn apart or a teacher adds its opinion of each token. The loss is in maths/loss.py.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from covey.config.algorithm import ESTIMATORS, Algorithm
from covey.errors import InputError
from covey.learning.custom import ADVANTAGE_INPUTS, UserFunction
from covey.maths.importance import log_ratio
from covey.rewards.failures import ENV, worst
from covey.types import Episode, Group

GroupKind = Literal["all_right", "all_wrong", "mixed"]

_PASS_MARK = 0.5
"""A flat group is all right if its reward is above this, and otherwise all wrong."""
_EPSILON = 1e-4
_RELATIVE_ROUNDING = 8 * torch.finfo(torch.float64).eps
_ABSOLUTE_ROUNDING = 1e-12
"""Terms that cancel, as in 0.1 + 0.2 - 0.3, leave an error that is large beside their sum."""


def compute_advantages(groups: list[Group], estimator: "AdvantageEstimator") -> list[Group]:
    """Return the groups with each episode's `advantage` and `token_advantages` filled in.

    An advantage of None keeps the episode out of the loss. Under the sft preset every one is 1.
    """
    algorithm = estimator.algorithm
    episodes = [episode for group in groups for episode in group.episodes]
    for episode in episodes:
        episode.advantage = 1.0 if episode.trainable and not algorithm.samples else None
        episode.token_advantages = None
    if algorithm.samples:
        kept = [scored(group) for group in groups if is_mixed(group) or not algorithm.drop_flat]
        _assign_to_episodes([members for members in kept if members], estimator)
    for episode in episodes:
        if algorithm.mask_truncated and episode.finish == "length":
            episode.advantage = episode.token_advantages = None
        elif algorithm.teacher_coef and episode.teacher_logprobs is not None:
            _add_teacher_term(episode, algorithm.teacher_coef)
    return groups


class AdvantageEstimator:
    """Subtracts the baseline from each reward and scales the result, as the algorithm says."""

    def __init__(self, algorithm: Algorithm, reward_weights: Mapping[str, float]) -> None:
        self.algorithm = algorithm
        self.reward_weights = reward_weights
        self._baseline = rloo_baseline if algorithm.advantage == "rloo" else group_baseline
        self._custom = None
        if algorithm.advantage not in ESTIMATORS:
            self._custom = UserFunction(algorithm.advantage, "advantage", ADVANTAGE_INPUTS)

    def __call__(self, groups: Sequence[list[Episode]]) -> list[Tensor]:
        """For each group of g scored episodes, their [g] float64 advantages."""
        scale = self.algorithm.scale
        if scale == "gdpo":
            # Each sum has mean 0 in its group already, so standardising the step only divides.
            sums = [self._gdpo(members) for members in groups]
            divisor = _std(torch.cat(sums))
            return [each / divisor for each in sums]
        rewards = [self._penalised_rewards(members) for members in groups]
        advantages = list(map(self._subtract_baseline, groups, rewards))
        measured = advantages if self.algorithm.advantage == "reinforce++" else rewards
        if scale == "group":
            return [each / _std(values) for each, values in zip(advantages, measured, strict=True)]
        divisor = _std(torch.cat(measured)) if scale == "batch" else 1.0
        return [each / divisor for each in advantages]

    def _penalised_rewards(self, members: list[Episode]) -> Tensor:
        """[g] rewards, less the KL penalty under `algorithm.kl_in_reward`."""
        rewards = _rewards(members)
        if self.algorithm.kl and self.algorithm.kl_in_reward:
            rewards -= self.algorithm.kl * torch.stack([_summed_kl(each) for each in members])
        return rewards

    def _subtract_baseline(self, members: list[Episode], rewards: Tensor) -> Tensor:
        if self._custom is None:
            return self._baseline(rewards)
        by_function = self._by_function(members).T
        advantages = self._custom(
            rewards=rewards,
            lengths=rewards.new_tensor([sum(episode.mask) for episode in members]),
            rewards_by_name=dict(zip(self.reward_weights, by_function, strict=True)),
        )
        if not advantages.isfinite().all():
            raise InputError(
                f"{self._custom.label} returned {advantages.tolist()} for the rewards "
                f"{rewards.tolist()}. Advantages must be finite, in a flat group too."
            )
        return advantages

    def _gdpo(self, members: list[Episode]) -> Tensor:
        """[g] GDPO's weighted sum of the rewards, each standardised apart within the group."""
        weights = torch.tensor(list(self.reward_weights.values()), dtype=torch.float64)
        table = self._by_function(members)
        total = table.new_zeros(len(table))
        if _is_flat((table * weights).nansum(-1)):
            return total
        for rewards, weight in zip(table.T, weights, strict=True):
            applies = ~rewards.isnan()
            total[applies] += weight * self._baseline(rewards[applies]) / _std(rewards[applies])
        return total

    def _by_function(self, members: list[Episode]) -> Tensor:
        """[g, functions] rewards before weighting, with NaN where a function does not apply."""
        rows = [[episode.rewards.get(name) for name in self.reward_weights] for episode in members]
        filled = [[math.nan if value is None else value for value in row] for row in rows]
        return torch.tensor(filled, dtype=torch.float64)


def group_baseline(rewards: Tensor) -> Tensor:
    """[g] each reward less the group's mean. Exactly 0 in a flat group."""
    return torch.zeros_like(rewards) if _is_flat(rewards) else rewards - rewards.mean()


def rloo_baseline(rewards: Tensor) -> Tensor:
    """[g] each reward less the mean of the others, which is g / (g - 1) times `group_baseline`."""
    return group_baseline(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def per_token_advantages(episode: Episode) -> Tensor:
    """[n] float32: the advantage of each of the episode's trained tokens."""
    if episode.token_advantages is not None:
        return episode.token_advantages
    return torch.tensor(episode.advantage, dtype=torch.float32).repeat(sum(episode.mask))


def scored(group: Group) -> list[Episode]:
    """The group's episodes whose rewards are compared with each other."""
    return [each for each in group.episodes if each.trainable and each.reward is not None]


def is_mixed(group: Group) -> bool:
    """Whether the group's rewards differ. An injected reference response counts."""
    return _kind(scored(group)) == "mixed"


def sampled_kind(group: Group) -> GroupKind | None:
    """How the policy did in a group, without any injected reference. None if nothing is scored."""
    return _kind([episode for episode in scored(group) if not episode.injected])


def _kind(episodes: Sequence[Episode]) -> GroupKind | None:
    if not episodes:
        return None
    if not _is_flat(rewards := _rewards(episodes)):
        return "mixed"
    return "all_right" if rewards.mean() > _PASS_MARK else "all_wrong"


def _rewards(episodes: Sequence[Episode]) -> Tensor:
    return torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)


def _is_flat(rewards: Tensor) -> bool:
    """Whether the rewards agree to within float64 rounding. Fewer than two always do."""
    values = rewards.tolist()
    if len(values) < 2:
        return True
    return max(values) - min(values) <= _RELATIVE_ROUNDING * abs(values[0]) + _ABSOLUTE_ROUNDING


def _std(values: Tensor) -> float:
    """The standard deviation, as a divisor. It is 1 for flat values, which have no scale."""
    return 1.0 if _is_flat(values) else values.std().item() + _EPSILON


def _summed_kl(episode: Episode) -> Tensor:
    """The sum, over the episode's tokens, of the old policy's log-ratio to the reference model."""
    assert episode.start_logprobs is not None and episode.reference_logprobs is not None
    return log_ratio(episode.start_logprobs, episode.reference_logprobs).double().sum()


def _assign_to_episodes(groups: Sequence[list[Episode]], estimator: AdvantageEstimator) -> None:
    if not groups:
        return
    bonus, compared = estimator.algorithm.flat_advantage, []
    for members, advantages in zip(groups, estimator(groups), strict=True):
        if bonus and (kind := _kind(members)) != "mixed":
            advantages = torch.full_like(advantages, bonus if kind == "all_right" else -bonus)
        else:
            compared.append(members)
        for episode, advantage in zip(members, advantages.tolist(), strict=True):
            episode.advantage = advantage
    if estimator.algorithm.credit == "turn":
        _assign_to_turns(compared, estimator)


def _assign_to_turns(groups: Sequence[list[Episode]], estimator: AdvantageEstimator) -> None:
    """Give each later turn an advantage from the reward-to-go of the episodes that reach it.

    A first turn keeps the whole episode's advantage, and so does a turn that only one reaches.
    """
    for episode in (episode for members in groups for episode in members if episode.turns):
        episode.token_advantages = per_token_advantages(episode)
    turns = max((len(episode.turns) for members in groups for episode in members), default=0)
    for turn in range(1, turns):
        present = ([e for e in members if len(e.turns) > turn] for members in groups)
        if not (compared := [members for members in present if len(members) > 1]):
            return
        to_go = [_reward_to_go(members, turn, estimator.reward_weights) for members in compared]
        for members, advantages in zip(compared, estimator(to_go), strict=True):
            for episode, advantage in zip(members, advantages.tolist(), strict=True):
                assert episode.token_advantages is not None
                sizes = [each.sampled for each in episode.turns]
                episode.token_advantages.split(sizes)[turn].fill_(advantage)


def _reward_to_go(members: list[Episode], turn: int, weights: Mapping[str, float]) -> list[Episode]:
    """Copies of the episodes, without the reward that the environment gave before `turn`.

    Reward functions count as paying at the end.
    """
    totals = [episode.rewards.get(ENV) for episode in members]
    if None in totals:
        return members
    to_go = [
        (total or 0) - math.fsum(each.reward or 0 for each in episode.turns[:turn])
        for episode, total in zip(members, totals, strict=True)
    ]
    copies = []
    for episode, total, rest in zip(members, totals, to_go, strict=True):
        assert episode.reward is not None and total is not None
        # Breaking off must not dodge the penalties that the others still have ahead of them.
        kept = worst(to_go, weights[ENV]) if episode.failure else rest
        reward = episode.reward - weights[ENV] * (total - kept)
        copies.append(replace(episode, reward=reward, rewards=episode.rewards | {ENV: kept}))
    return copies


def _add_teacher_term(episode: Episode, coefficient: float) -> None:
    """On-policy distillation: add each token's log-ratio of the teacher to the old policy."""
    old, teacher = episode.start_logprobs, episode.teacher_logprobs
    assert old is not None and teacher is not None
    episode.advantage = episode.advantage or 0.0  # A teacher's opinion needs no reward.
    opinion = log_ratio(teacher, old).masked_fill(teacher.isnan(), 0)
    episode.token_advantages = per_token_advantages(episode) + coefficient * opinion
