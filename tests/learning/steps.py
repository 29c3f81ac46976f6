"""Groups made by hand or by the real sampler, and a learner that shows its gradients."""

import math
from types import SimpleNamespace

import torch

from covey.config.algorithm import AlgorithmSettings, resolve
from covey.config.settings import OptimizerSettings
from covey.learning.advantages import AdvantageEstimator, compute_advantages
from covey.learning.logprobs import annotate_logprobs
from covey.learning.update import LRScheduler, Objective, update, updates_per_step
from covey.types import Episode, Example, Group, Request, Sampling
from tests import engines

MAX_TOKENS = 10
END = 1
REWARDS = [[1, 0, 0, 1], [0.2, 0.9, 0.4, 0], [1, 1, 1, 1], [0, 0, 1]]


def algorithm(inexact=False, **settings):
    return resolve(AlgorithmSettings(**settings), group_size=4, inexact_sampler=inexact)


def stage(sampling=None, optimizer=None, reward_weights=None, steps=10, seed=0, **settings):
    """The parts of a stage that learning uses."""
    resolved = algorithm(**settings)
    updates = steps * updates_per_step(resolved, episodes=16)
    return SimpleNamespace(
        estimator=AdvantageEstimator(resolved, reward_weights or {"score": 1.0}),
        objective=Objective(resolved, sampling or Sampling(), MAX_TOKENS, seed),
        scheduler=LRScheduler(OptimizerSettings(**optimizer or {"lr": 0}), updates),
    )


def episode(reward, **fields):
    defaults = {
        "tokens": [0, 5, 6, END],
        "mask": [0, 0, 1, 1],
        "logprobs": torch.tensor([-1.0, -2.0]),
        "entropy": None,
        "head": None,
        "text": "",
        "finish": "stop",
        "version": 0,
        "rewards": {"score": reward},
        "reward": reward,
    }
    return Episode(**defaults | fields)


def group(*members):
    episodes = [m if isinstance(m, Episode) else episode(m) for m in members]
    return Group(Example("row", []), episodes)


def episodes_of(groups):
    return [member for each in groups for member in each.episodes]


def advantages_of(groups):
    return [[member.advantage for member in each.episodes] for each in groups]


def sample_groups(sampler, rewards=REWARDS, sampling=None, top_logprobs=32):
    """Of unequal lengths. Those of the greatest length count as truncated."""
    groups = []
    for index, own in enumerate(rewards):
        prompt = (0, *range(5 + index, 8 + 2 * index), 2)
        requests = [
            Request(prompt, 9 * index + i, length, 0, sampling or Sampling(), (), top_logprobs)
            for i in range(len(own))
            for length in [MAX_TOKENS - (index + 3 * i) % 7]
        ]
        members = [
            episode(
                reward,
                tokens=[*prompt, *done.tokens],
                mask=[0] * len(prompt) + [1] * len(done.tokens),
                logprobs=done.logprobs,
                head=done.head,
                finish="length" if len(done.tokens) == MAX_TOKENS else "stop",
            )
            for reward, done in zip(own, engines.sample(sampler, requests), strict=True)
        ]
        groups.append(group(*members))
    return groups


def stir(parameters, size, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters.values():
        parameter.data += size * torch.randn(parameter.shape, generator=generator)


class Watched:
    """The real learner, with a note of each call. `drift` stirs the weights after each update."""

    def __init__(self, built, drift=0.0):
        self._built, self._drift = built, drift
        self.updates, self.batches, self.passes = [], [], []
        self.discard = built.learner.discard

    def logprobs(self, batch, *, reference=False):
        self.passes.append(("reference" if reference else "policy", len(batch)))
        return self._built.learner.logprobs(batch, reference=reference)

    def backward(self, batch, loss):
        self.batches.append([tuple(trace.tokens) for trace in batch])
        return self._built.learner.backward(batch, loss)

    def step(self, lr):
        parameters = self._built.parameters
        weights = {name: p.detach().clone() for name, p in parameters.items()}
        gradient = engines.gradient(parameters)
        self.updates.append(SimpleNamespace(weights=weights, gradient=gradient, lr=lr))
        norm = self._built.learner.step(lr)
        if self._drift and math.isfinite(norm):
            stir(parameters, self._drift, seed=100 + len(self.updates))
        return norm


def run_step(chosen, groups, learner, step=1):
    objective = chosen.objective
    groups = annotate_logprobs(groups, learner, objective.algorithm, objective.sampling)
    groups = compute_advantages(groups, chosen.estimator)
    return update(learner, groups, objective, chosen.scheduler, step)


def update_lines(stats):
    return [each.metrics() for each in stats.updates if each]


def assert_same_gradient(actual, expected):
    assert expected.norm() > 1e-4
    assert (actual - expected).norm() < 1e-4 * expected.norm()
