"""Episodes that continue, rewrite and fork their history, and plain autograd on each request."""

import random
from itertools import accumulate

import torch

from covey.learning.logprobs import train_sequence
from covey.maths.loss import MinibatchLoss, loss_normalizers
from covey.types import Sampling, TopK, Turn
from tests import engines
from tests.learning import steps

ADVANTAGES = (0.7, -0.4, 0.2, -0.9)


def conversations(seed):
    """Each branch of one episode, as its requests: (prompt, reply)."""
    dice = random.Random(seed)

    def text(length):
        return dice.choices(range(3, 40), k=length)

    opening, reply = [0, 5, 6, 7, 8, 9, 2], text(4)
    history = [*opening, *reply, *text(3)]
    return [
        [(opening, reply), (history, text(5))],  # It continues,
        [([*history[:-1], 41], text(2 + seed))],  # forks after a reply,
        [(opening, text(3))],  # asks the same in parallel,
        [([*opening[:4], *text(5)], text(4))],  # rewrites its history,
        [([0, 42, *text(3)], text(6))],  # and starts afresh.
    ]


def episode_of(branches, **fields):
    tokens, masks = [], []
    for requests in branches:
        mask = []
        for prompt, reply in requests:
            mask += [0] * (len(prompt) - len(mask)) + [1] * len(reply)
        tokens += [*prompt, *reply]
        masks.append(mask)
    return steps.episode(
        0.0,
        tokens=tokens,
        mask=[bit for mask in masks for bit in mask],
        branch_starts=list(accumulate(map(len, masks[:-1]))),
        turns=[Turn(len(reply), 0.0) for requests in branches for _, reply in requests],
        **fields,
    )


def each_request_alone(model, branches):
    """[n, vocabulary] from one plain forward pass for each request."""
    alone = [engines.trace(*request) for requests in branches for request in requests]
    return torch.cat([engines.plain_logprobs(model, each.tokens, each.mask) for each in alone])


BATCH = [conversations(0), conversations(1), conversations(2)[:1], conversations(3)[::-1]]


def lesson(model, preset):
    """`BATCH` and its loss as a learner gets them, and the paper's loss on the plain `model`."""
    objective = steps.stage(preset=preset).objective
    episodes, terms = [], []
    for seed, (branches, advantage) in enumerate(zip(BATCH, ADVANTAGES, strict=True)):
        episode, all_p = episode_of(branches), each_request_alone(model, branches)
        sampled = torch.tensor(episode.completion_ids)[:, None]
        noise = torch.randn(all_p.shape, generator=torch.Generator().manual_seed(seed)) / 2
        all_q = (all_p.detach() + noise).log_softmax(-1)
        p, q, top = all_p.gather(1, sampled)[:, 0], all_q.gather(1, sampled)[:, 0], all_q.topk(32)
        episode.head = TopK(top.indices, top.values, torch.zeros(len(p), dtype=torch.bool))
        episode.logprobs, episode.advantage = q, advantage
        if preset == "gspo":
            # No branch's ratio is the episode's, which is clipped for the last one only.
            shift = noise[:, 0] - noise[:, 0].mean() + (0, -0.2, 0, 0.3)[seed]
            episode.old_logprobs = p.detach() + shift
            terms.append(_gspo(p, episode.old_logprobs, advantage) / len(BATCH))
        else:
            terms.append(advantage * _centred_score(p, q, all_p, all_q, top.values[:, -1:]))
        episodes.append(episode)
    lengths = [sum(episode.mask) for episode in episodes]
    normalizers = loss_normalizers(objective.algorithm.reduce, lengths, steps.MAX_TOKENS)
    inputs = list(map(objective.loss_inputs, episodes, normalizers))
    batch = [train_sequence(each, Sampling(), top_k=objective.uses_top_k) for each in episodes]
    expected = -sum(terms) / (1 if preset == "gspo" else sum(lengths))
    return batch, MinibatchLoss(objective.policy_loss, inputs), expected


def _gspo(p, old, advantage):
    ratio = (p - old).mean().exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantage)


def _centred_score(p, q, all_p, all_q, least_in_head):
    """The default objective: a score with a truncated weight, less its mean under the sampler."""
    learner, sampler, head = all_p.detach().exp(), all_q.exp(), all_q >= least_in_head
    tail = learner * (sampler * ~head).sum(-1, True) / (learner * ~head).sum(-1, True)
    mean = (torch.minimum(learner, 2 * torch.where(head, sampler, tail)) * all_p).sum(-1)
    return ((p - q).exp().clamp(max=2).detach() * p - mean).sum()
