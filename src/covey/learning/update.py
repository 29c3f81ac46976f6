"""A step's optimizer updates: cut the episodes, take each gradient, and apply it if it is sound."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from random import Random
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from covey.config.algorithm import Algorithm
from covey.contracts import Learner
from covey.errors import RunError
from covey.learning.custom import build_formula
from covey.learning.logprobs import trace
from covey.learning.metrics import figure_names, finite, gap_metrics, measure, summarise
from covey.maths.importance import k3
from covey.maths.loss import Objective, Record, shares
from covey.seeds import derive
from covey.types import Episode, Group, Logprobs, Metrics, Sampling

# The learning rate at each optimizer update.


@dataclass(frozen=True)
class Schedule:
    """Rises to `peak` over `warmup` updates, then falls towards 0 at `total`."""

    peak: float
    shape: Literal["constant", "linear", "cosine"]
    warmup: int
    total: int

    def rate(self, done: int) -> float:
        """The rate after `done` updates. It is never 0 within the run, which would waste one."""
        if done < self.warmup:
            return self.peak * (done + 1) / self.warmup
        if self.shape == "constant":
            return self.peak
        progress = min((done - self.warmup) / max(self.total - self.warmup, 1), 1)
        if self.shape == "linear":
            return self.peak * (1 - progress)
        return self.peak * (1 + math.cos(math.pi * progress)) / 2


# Cut a step's episodes into optimizer updates.


def updates_per_pass(algorithm: Algorithm, episodes: int) -> int:
    if algorithm.minibatch_size is None:
        return min(algorithm.minibatches, episodes)
    return math.ceil(episodes / algorithm.minibatch_size)


def minibatches(algorithm: Algorithm, episodes: int, seed: int, step: int) -> Iterator[list[int]]:
    """The indices of each update's episodes, sorted, so that a group's members stay adjacent."""
    if not episodes:
        return
    count = updates_per_pass(algorithm, episodes)
    size = algorithm.minibatch_size
    cuts = [index * size if size else index * episodes // count for index in range(count + 1)]
    for epoch in range(algorithm.epochs):
        order = list(range(episodes))
        Random(derive(seed, "minibatches", step, epoch)).shuffle(order)
        for start, end in pairwise(cuts):
            yield sorted(order[start:end])


# A step's optimizer updates: cut the episodes, take each gradient, and apply it if it is sound.


logger = logging.getLogger("covey")

_MOST_FAILURES = 3
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Outcome:
    metrics: Metrics
    """Of the whole step."""
    updates: list[Metrics]
    """One for each gradient that was taken."""


@dataclass(frozen=True)
class Update:
    """One gradient, applied or not, as plain JSON. A figure that is not finite is None."""

    lr: float
    loss: float | None
    grad_norm: float | None
    tokens: int
    figures: Metrics
    counts: dict[str, int]
    """How many tokens each of the figures sums up."""
    gap: Metrics

    @property
    def applied(self) -> bool:
        return self.grad_norm is not None


class Updater:
    """`done` counts the run's applied updates, and `failures` its latest skipped ones in a row."""

    def __init__(
        self,
        algorithm: Algorithm,
        schedule: Schedule,
        sampling: Sampling,
        max_tokens: int,
        seed: int,
    ) -> None:
        self._algorithm = algorithm
        self._schedule = schedule
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._seed = seed
        self._formula = build_formula(algorithm)
        self._uses_head = bool(algorithm.centering or algorithm.log_centering)
        self._figures = figure_names(self._formula, centering=self._uses_head)
        self._warned: set[str] = set()
        self.done = 0
        self.failures = 0
        self.moved_step = 0
        """The last step in which the weights may have changed."""

    def __call__(
        self,
        groups: Sequence[Group],
        learner: Learner,
        step: int,
        taken: list[Update | None],
        safe_point: Callable[[], None],
    ) -> Outcome:
        episodes = [episode for group in groups for episode in group.episodes]
        in_loss = [episode for episode in episodes if episode.advantage is not None]
        updates = [update for update in taken if update]
        cuts = minibatches(self._algorithm, len(in_loss), self._seed, step)
        for indices in islice(cuts, len(taken), None):
            if not taken or taken[-1]:
                safe_point()
            taken.append(update := self._update([in_loss[i] for i in indices], learner, step))
            if update:
                updates.append(update)
                self._count(updates, step)
        metrics = self._metrics(episodes, updates) | self._gap(groups, updates, learner)
        self._advise(episodes, metrics, step)
        return Outcome(metrics, [self._line(update) for update in updates])

    def _update(self, episodes: list[Episode], learner: Learner, step: int) -> Update | None:
        """None if no episode has a gradient."""
        lengths = [sum(episode.mask) for episode in episodes]
        factors = shares(self._algorithm.reduce, lengths, self._max_tokens)
        all_train = self._formula.kl or self._formula.custom is not None
        trained = [
            (e, f) for e, f in zip(episodes, factors, strict=True) if e.has_gradient or all_train
        ]
        if not trained:
            return None
        objective = Objective(self._formula, [self._record(*pair) for pair in trained])
        episodes = [episode for episode, _ in trained]
        batch = [trace(episode, self._sampling, head=self._uses_head) for episode in episodes]
        scores = learner.backward(batch, objective)
        loss, tally = measure(objective, scores)
        lr = self._schedule.rate(self.done)
        if math.isfinite(loss):
            before, self.moved_step = self.moved_step, step
            if not math.isfinite(grad_norm := learner.step(lr)):
                self.moved_step = before
        else:
            learner.discard()
            grad_norm = math.nan
        tokens = sum(len(record.advantages) for record in objective.records)
        figures = summarise([tally], self._figures)
        counts = {name: sum(map(len, tally[name])) for name in self._figures}
        gap = gap_metrics(_gaps(episodes, scores))
        return Update(lr, finite(loss), finite(grad_norm), tokens, figures, counts, gap)

    def _record(self, episode: Episode, share: float) -> Record:
        assert episode.advantage is not None
        advantages = episode.token_advantages
        if advantages is None:
            advantages = torch.tensor(episode.advantage).repeat(sum(episode.mask))
        return Record(
            advantages=advantages,
            sampler=episode.logprobs,
            old=episode.logprobs if self._algorithm.old == "sampler" else episode.old_logprobs,
            reference=episode.reference_logprobs if self._formula.kl else None,
            head=episode.head.logprobs if self._uses_head and episode.head else None,
            share=share,
        )

    def _count(self, updates: Sequence[Update], step: int) -> None:
        if updates[-1].applied:
            self.done, self.failures = self.done + 1, 0
            return
        self.failures += 1
        what = "loss" if updates[-1].loss is None else "gradient"
        logger.warning("Step %d: the %s is not finite, so this update is skipped.", step, what)
        # A step that has changed the weights must end, so that what is saved is a whole step.
        if self.failures >= _MOST_FAILURES and not any(update.applied for update in updates):
            raise RunError(
                f"The loss or gradient was not finite in {self.failures} updates in a row, up to "
                f"step {step}. None of them reached the weights. Look for huge rewards or a fault "
                "in your own loss, then resume. To go on with a lower optimizer.lr or in float32, "
                "`covey export` this run and train that model in a new folder."
            )

    def _gap(self, groups: Sequence[Group], updates: Sequence[Update], learner: Learner) -> Metrics:
        """From what was scored before the weights moved; failing that, from the first group."""
        episodes = [episode for group in groups for episode in group.episodes]
        gaps = [
            episode.logprobs - episode.old_logprobs
            for episode in episodes
            if episode.logprobs is not None and episode.old_logprobs is not None
        ]
        if updates:
            return gap_metrics(gaps) if gaps else updates[0].gap
        first = [episode for group in groups[:1] for episode in group.episodes]
        probe = [episode for episode in first if episode.trainable and not episode.injected]
        if probe and not gaps:
            gaps = _gaps(probe, learner.logprobs([trace(e, self._sampling) for e in probe]))
        return gap_metrics(gaps)

    def _metrics(self, episodes: Sequence[Episode], updates: Sequence[Update]) -> Metrics:
        applied = [update for update in updates if update.applied]
        metrics = {
            "adv_nonzero": fmean(e.has_gradient for e in episodes) if episodes else None,
            "loss": _mean([update.loss for update in applied]),
            "grad_norm": _mean([update.grad_norm for update in applied]),
            "lr": updates[-1].lr if updates else self._schedule.rate(self.done),
            "tokens/trained": sum(update.tokens for update in applied),
            "updates/applied": len(applied),
            "updates/skipped": len(updates) - len(applied),
        } | {name: _pooled(applied, name) for name in self._figures}
        if self._algorithm.kl_in_reward:
            metrics["kl"] = _kl_in_reward(episodes)
        return metrics

    def _line(self, update: Update) -> Metrics:
        return {
            "loss": update.loss,
            "grad_norm": update.grad_norm,
            "lr": update.lr,
            "tokens/trained": update.tokens if update.applied else 0,
            "skipped": not update.applied,
        } | update.figures

    def _advise(self, episodes: Sequence[Episode], metrics: Metrics, step: int) -> None:
        sampled = [episode for episode in episodes if not episode.injected]
        if self._algorithm.mask_truncated and {e.finish for e in sampled} == {"length"}:
            logger.warning(
                "Step %d: every completion hit rollout.max_tokens (%d), and "
                "algorithm.mask_truncated leaves them all out of the loss. Raise max_tokens.",
                step,
                self._max_tokens,
            )
        for key in ("weight", "mismatch"):
            share = sum(metrics.get(f"{key}/{how}") or 0 for how in ("clipped", "dropped"))
            if share >= _NEARLY_ALL and key not in self._warned:
                self._warned.add(key)
                logger.warning(
                    "Step %d: algorithm.%s clipped or dropped %.0f%% of the tokens. Choose a "
                    "rule per token, widen its band, or take fewer and smaller updates.",
                    step,
                    key,
                    100 * share,
                )


def _pooled(updates: Sequence[Update], name: str) -> float | None:
    """A figure over the tokens of all these updates."""
    measured = [update for update in updates if update.counts.get(name)]
    values = [update.figures[name] for update in measured]
    if not values or None in values:
        return None
    if name.endswith("_max"):
        return float(max(values))
    return fmean(values, [update.counts[name] for update in measured])


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _gaps(episodes: Sequence[Episode], scores: Sequence[Logprobs]) -> list[Tensor]:
    return [
        episode.logprobs - own.logprobs[:, 0].detach()
        for episode, own in zip(episodes, scores, strict=True)
        if episode.logprobs is not None
    ]


def _kl_in_reward(episodes: Sequence[Episode]) -> float | None:
    """The mean k3 of the policy that the step began with."""
    values = [
        k3(old, episode.reference_logprobs)
        for episode in episodes
        for old in [episode.start_logprobs]
        if old is not None and episode.reference_logprobs is not None
    ]
    return finite(torch.cat(values).mean()) if values else None
