"""Give each episode its advantage, or None if it stays out of the loss.

Its tokens get advantages of their own where turns are credited apart, or a teacher has scored them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from covey.config.algorithm import ESTIMATORS, Algorithm
from covey.errors import InputError
from covey.learning.custom import ADVANTAGE_INPUTS, UserFunction
from covey.learning.metrics import is_mixed, kind_of, rewards_of, scored
from covey.maths.advantages import gdpo, group_baseline, rloo_baseline, spread
from covey.maths.importance import log_ratio
from covey.rewards.failures import ENV, worst
from covey.types import Episode, Group


class Credit:
    def __init__(self, algorithm: Algorithm, reward_weights: Mapping[str, float]) -> None:
        self._algorithm = algorithm
        self._reward_weights = reward_weights
        self._baseline = rloo_baseline if algorithm.advantage == "rloo" else group_baseline
        self._custom = None
        if algorithm.advantage not in ESTIMATORS:
            self._custom = UserFunction(algorithm.advantage, "advantage", ADVANTAGE_INPUTS)

    def __call__(self, groups: Sequence[Group]) -> None:
        algorithm = self._algorithm
        episodes = [episode for group in groups for episode in group.episodes]
        for episode in episodes:
            episode.advantage = 1.0 if episode.trainable and not algorithm.samples else None
            episode.token_advantages = None
        if algorithm.samples:
            kept = [scored(group) for group in groups if is_mixed(group) or not algorithm.drop_flat]
            self._assign([members for members in kept if members])
        for episode in episodes:
            if algorithm.mask_truncated and episode.finish == "length":
                episode.advantage = episode.token_advantages = None
            elif algorithm.teacher_coef and episode.teacher_logprobs is not None:
                self._add_teacher(episode)

    def _assign(self, groups: Sequence[list[Episode]]) -> None:
        if not groups:
            return
        bonus, compared = self._algorithm.flat_advantage, []
        for members, advantages in zip(groups, self._advantages(groups), strict=True):
            if bonus and (kind := kind_of(members)) != "mixed":
                advantages = torch.full_like(advantages, bonus if kind == "all_right" else -bonus)
            else:
                compared.append(members)
            for episode, advantage in zip(members, advantages.tolist(), strict=True):
                episode.advantage = advantage
        if self._algorithm.credit == "turn":
            self._assign_turns(compared)

    def _assign_turns(self, groups: Sequence[list[Episode]]) -> None:
        """At each later turn, those of a group who reach it compare the reward still to come.

        One who is alone there keeps the whole episode's advantage, as every first turn does.
        """
        for episode in (episode for members in groups for episode in members if episode.turns):
            episode.token_advantages = _everywhere(episode)
        turns = max((len(episode.turns) for members in groups for episode in members), default=0)
        for turn in range(1, turns):
            present = ([e for e in members if len(e.turns) > turn] for members in groups)
            if not (rivals := [members for members in present if len(members) > 1]):
                return
            rests = [self._rests(members, turn) for members in rivals]
            for members, advantages in zip(rivals, self._advantages(rests), strict=True):
                for episode, advantage in zip(members, advantages.tolist(), strict=True):
                    assert episode.token_advantages is not None
                    sizes = [each.sampled for each in episode.turns]
                    episode.token_advantages.split(sizes)[turn].fill_(advantage)

    def _rests(self, members: list[Episode], turn: int) -> list[Episode]:
        """The episodes without what their earlier turns earned. Reward functions pay at the end."""
        totals = [episode.rewards.get(ENV) for episode in members]
        if None in totals:
            return members
        weight = self._reward_weights[ENV]
        to_come = [
            (total or 0) - math.fsum(each.reward for each in episode.turns[:turn])
            for episode, total in zip(members, totals, strict=True)
        ]
        rests = []
        for episode, total, rest in zip(members, totals, to_come, strict=True):
            assert episode.reward is not None and total is not None
            # Breaking off must not dodge the penalties that the others still have ahead of them.
            kept = worst(to_come, weight) if episode.failure else rest
            reward = episode.reward - weight * (total - kept)
            rests.append(replace(episode, reward=reward, rewards=episode.rewards | {ENV: kept}))
        return rests

    def _add_teacher(self, episode: Episode) -> None:
        old, teacher = episode.start_logprobs, episode.teacher_logprobs
        assert old is not None and teacher is not None
        episode.advantage = episode.advantage or 0.0  # A teacher's opinion needs no reward.
        own = _everywhere(episode) if episode.token_advantages is None else episode.token_advantages
        opinion = log_ratio(teacher, old).masked_fill(teacher.isnan(), 0)
        episode.token_advantages = own + self._algorithm.teacher_coef * opinion

    def _advantages(self, groups: Sequence[list[Episode]]) -> list[Tensor]:
        """[g] for each group."""
        scale = self._algorithm.scale
        if scale == "gdpo":
            weights = torch.tensor(list(self._reward_weights.values()), dtype=torch.float64)
            return gdpo([self._parts(members) for members in groups], weights, self._baseline)
        rewards = [self._rewards(members) for members in groups]
        advantages = list(map(self._estimate, groups, rewards))
        measured = advantages if self._algorithm.advantage == "reinforce++" else rewards
        if scale == "group":
            return [each / spread(own) for each, own in zip(advantages, measured, strict=True)]
        divisor = spread(torch.cat(measured)) if scale == "batch" else 1.0
        return [each / divisor for each in advantages]

    def _rewards(self, members: list[Episode]) -> Tensor:
        """[g], less the KL penalty if that is taken here."""
        rewards = rewards_of(members)
        if self._algorithm.kl and self._algorithm.kl_in_reward:
            rewards -= self._algorithm.kl * torch.stack([_drift(episode) for episode in members])
        return rewards

    def _parts(self, members: list[Episode]) -> Tensor:
        """[g, functions] before weighting, with NaN where a function does not apply."""
        rows = [[episode.rewards.get(name) for name in self._reward_weights] for episode in members]
        filled = [[math.nan if value is None else value for value in row] for row in rows]
        return torch.tensor(filled, dtype=torch.float64)

    def _estimate(self, members: list[Episode], rewards: Tensor) -> Tensor:
        if self._custom is None:
            return self._baseline(rewards)
        advantages = self._custom(
            rewards=rewards,
            lengths=rewards.new_tensor([sum(episode.mask) for episode in members]),
            rewards_by_name=dict(zip(self._reward_weights, self._parts(members).T, strict=True)),
        )
        if not advantages.isfinite().all():
            raise InputError(
                f"{self._custom.place} returned {advantages.tolist()} for the rewards "
                f"{rewards.tolist()}. Advantages must be finite, in a flat group too."
            )
        return advantages


def _everywhere(episode: Episode) -> Tensor:
    """[n] the episode's advantage, at each of its tokens."""
    return torch.tensor(episode.advantage, dtype=torch.float32).repeat(sum(episode.mask))


def _drift(episode: Episode) -> Tensor:
    """The sum of log o - log ref over the episode's tokens."""
    old = episode.start_logprobs
    assert old is not None and episode.reference_logprobs is not None
    return log_ratio(old, episode.reference_logprobs).double().sum()
