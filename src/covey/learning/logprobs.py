"""Compute the old policy's and the reference model's log-probabilities of a step's episodes.

Each costs a forward pass, so an episode gets only those that the algorithm will use.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from covey.config.algorithm import ESTIMATORS, Algorithm
from covey.contracts import Learner
from covey.learning.advantages import is_mixed, scored
from covey.runtime import signals
from covey.types import Episode, Group, Sampling, TrainSequence

_GROUPS_BETWEEN_SIGNAL_CHECKS = 256
"""Annotating a whole epoch can take longer than a job has left once it is told to stop."""


def annotate_logprobs(
    groups: list[Group], learner: Learner, algorithm: Algorithm, sampling: Sampling
) -> list[Group]:
    """Return the groups with `reference_logprobs` and `old_logprobs` filled in where needed."""
    for start in range(0, len(groups), _GROUPS_BETWEEN_SIGNAL_CHECKS):
        signals.check()
        chunk = groups[start : start + _GROUPS_BETWEEN_SIGNAL_CHECKS]
        _annotate(chunk, learner, algorithm, sampling)
    return groups


def train_sequence(episode: Episode, sampling: Sampling, *, top_k: bool = False) -> TrainSequence:
    """An episode as the learner scores it: under the distribution that it was sampled from.

    The targets are the sampled tokens. The sampler's top k follow them if `top_k` is set, or if
    sampling was truncated, since the learner must then renormalise over the same tokens.
    """
    untruncated = _untruncated_sequence(episode, sampling)
    if episode.injected:  # never drawn from the truncated distribution, and often outside it
        return untruncated
    sequence = replace(untruncated, sampling=sampling, routes=episode.routes)
    if episode.head is None or not (top_k or sampling.truncates):
        return sequence
    targets = torch.cat([sequence.targets, episode.head.ids], dim=1)
    complete = episode.head.complete if sampling.truncates else None
    return replace(sequence, targets=targets, complete=complete)


def _untruncated_sequence(episode: Episode, sampling: Sampling) -> TrainSequence:
    """An episode for a model that did not sample it: no truncation, and no replayed experts."""
    targets = torch.tensor(episode.completion_ids)[:, None]
    plain, starts = Sampling(sampling.temperature), episode.branch_starts
    return TrainSequence(
        episode.tokens, episode.mask, targets, plain, branch_starts=starts, images=episode.images
    )


def _annotate(
    groups: Sequence[Group], learner: Learner, algorithm: Algorithm, sampling: Sampling
) -> None:
    episodes = [episode for group in groups for episode in _may_matter(group, algorithm)]
    if algorithm.kl and episodes:
        batch = [_untruncated_sequence(episode, sampling) for episode in episodes]
        for episode, scores in zip(episodes, learner.logprobs(batch, reference=True), strict=True):
            episode.reference_logprobs = scores.untruncated

    wanted = {id(episode) for episode in episodes if _needs_old(episode, algorithm, sampling)}
    teacher_needs_old = algorithm.old == "learner" or sampling.reshapes
    episodes = [
        episode
        for group in groups
        for episode in group.episodes
        if id(episode) in wanted or (teacher_needs_old and episode.teacher_logprobs is not None)
    ]
    if episodes:
        batch = [train_sequence(episode, sampling) for episode in episodes]
        for episode, scores in zip(episodes, learner.logprobs(batch), strict=True):
            episode.old_logprobs = scores.logprobs[:, 0]
            episode.old_untruncated = scores.untruncated


def _may_matter(group: Group, algorithm: Algorithm) -> list[Episode]:
    """The episodes that can reach the loss, or change an advantage through their KL."""
    trains_flat = (
        algorithm.kl or algorithm.flat_advantage or algorithm.loss or algorithm.credit == "turn"
    ) or algorithm.advantage not in ESTIMATORS
    if algorithm.samples and not is_mixed(group) and (algorithm.drop_flat or not trains_flat):
        return []
    trainable = [episode for episode in group.episodes if episode.trainable]
    episodes = scored(group) if algorithm.samples else trainable
    if algorithm.teacher_coef:
        taught = [e for e in trainable if e.reward is None and e.teacher_logprobs is not None]
        episodes = episodes + taught
    if algorithm.mask_truncated and not (algorithm.kl and algorithm.kl_in_reward):
        return [episode for episode in episodes if episode.finish != "length"]
    return episodes


def _needs_old(episode: Episode, algorithm: Algorithm, sampling: Sampling) -> bool:
    """Whether neither the sampler's log-probabilities nor the update's can stand in for the old."""
    if algorithm.kl and algorithm.kl_in_reward:
        return algorithm.old == "learner" or sampling.reshapes or episode.injected
    return algorithm.old == "learner" and not algorithm.updates_once
