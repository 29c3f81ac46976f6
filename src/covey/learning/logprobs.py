"""Old and reference log-probabilities. Each costs a forward pass, so only where they are used."""

from collections.abc import Sequence

import torch

from covey.config.algorithm import ESTIMATORS, Algorithm
from covey.contracts import Learner
from covey.learning.metrics import is_mixed, scored, trainable
from covey.types import Episode, Group, Sampling, TrainSequence

# What the learner is asked about an episode.


def trace(episode: Episode, sampling: Sampling, *, head: bool = False) -> TrainSequence:
    """The sampled tokens, followed by the sampler's head if it is wanted or is the kept set."""
    if episode.injected:  # never drawn from the truncated distribution, and often outside it
        return untruncated_trace(episode, sampling)
    targets = torch.tensor(episode.completion_ids)[:, None]
    if episode.head is None or not (head or sampling.truncates):
        return TrainSequence(episode.tokens, episode.mask, targets, sampling, routes=episode.routes)
    targets = torch.cat([targets, episode.head.ids], dim=1)
    complete = episode.head.complete if sampling.truncates else None
    return TrainSequence(episode.tokens, episode.mask, targets, sampling, complete, episode.routes)


def untruncated_trace(episode: Episode, sampling: Sampling) -> TrainSequence:
    """For a model that did not sample it, and so routes it in its own way."""
    targets = torch.tensor(episode.completion_ids)[:, None]
    return TrainSequence(episode.tokens, episode.mask, targets, Sampling(sampling.temperature))


# Old and reference log-probabilities. Each costs a forward pass, so only where they are used.


def annotate(
    groups: Sequence[Group], learner: Learner, algorithm: Algorithm, sampling: Sampling
) -> None:
    episodes = [episode for group in groups for episode in _may_matter(group, algorithm)]
    if algorithm.kl and episodes:
        batch = [untruncated_trace(episode, sampling) for episode in episodes]
        for episode, scores in zip(episodes, learner.logprobs(batch, reference=True), strict=True):
            episode.reference_logprobs = scores.untruncated

    wanted = {id(episode) for episode in episodes if _needs_old(episode, algorithm, sampling)}
    compares_with_learner = algorithm.old == "learner" or sampling.reshapes
    episodes = [
        episode
        for group in groups
        for episode in group.episodes
        if id(episode) in wanted or (compares_with_learner and episode.teacher_logprobs is not None)
    ]
    if episodes:
        batch = [trace(episode, sampling) for episode in episodes]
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
    episodes = scored(group) if algorithm.samples else trainable(group)
    if algorithm.teacher_coef:
        episodes += [
            e for e in trainable(group) if e.reward is None and e.teacher_logprobs is not None
        ]
    if algorithm.mask_truncated and not (algorithm.kl and algorithm.kl_in_reward):
        return [episode for episode in episodes if episode.finish != "length"]
    return episodes


def _needs_old(episode: Episode, algorithm: Algorithm, sampling: Sampling) -> bool:
    if algorithm.kl and algorithm.kl_in_reward:
        return algorithm.old == "learner" or sampling.reshapes or episode.injected
    return algorithm.old == "learner" and not algorithm.updates_once
