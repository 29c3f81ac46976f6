"""A step's optimizer updates: split the episodes into minibatches, and take one update on each.

An update whose loss or gradient is not finite is skipped. The learning-rate schedule is here too.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from random import Random

from covey.config.algorithm import Algorithm
from covey.config.settings import OptimizerSettings
from covey.contracts import Learner
from covey.errors import InputError, RunError
from covey.learning import metrics
from covey.learning.advantages import per_token_advantages
from covey.learning.custom import build_policy_loss
from covey.learning.logprobs import train_sequence
from covey.learning.metrics import UpdateStats, finite, gap_metrics
from covey.maths.loss import LossInputs, MinibatchLoss, loss_normalizers
from covey.runtime import signals
from covey.runtime.notices import WarnOnce
from covey.seeds import derive
from covey.types import Episode, Group, Metrics, Sampling

logger = logging.getLogger("covey")

_MOST_SKIPPED_IN_A_ROW = 3
_NEARLY_ALL = 0.9
INVERSE_SQRT_TIMESCALE = 4
"""Under `inverse_sqrt`, n updates after the warm-up the rate is `lr / sqrt(1 + n / this)`."""

Updates = tuple[UpdateStats | None, ...]
"""One entry for each minibatch so far. None for a minibatch that had no gradient."""
SafePoint = Callable[[Updates], None]
"""Is called, with the updates so far, wherever a step can be saved or stopped."""


def check_signals(_: Updates) -> None:
    """The `SafePoint` of a step that can be stopped but not saved."""
    signals.check()


@dataclass(frozen=True)
class StepStats:
    """What `update` returns: the whole step's metrics, and the result of each minibatch."""

    metrics: Metrics
    updates: Updates


def update(
    learner: Learner,
    groups: Sequence[Group],
    objective: Objective,
    scheduler: LRScheduler,
    step: int,
    taken: Updates = (),
    safe_point: SafePoint = check_signals,
) -> StepStats:
    """Take the step's optimizer updates, skipping those that a resumed step has `taken`.

    Raises `RunError` after a few updates in a row that are not finite. The learner and the
    schedule are then as the previous step left them.
    """
    episodes = [episode for group in groups for episode in group.episodes]
    in_loss = [episode for episode in episodes if episode.advantage is not None]
    minibatches = _minibatches(in_loss, objective.algorithm, objective.seed, step)
    for minibatch in islice(minibatches, len(taken), None):
        if not taken or taken[-1]:
            safe_point(taken)
        stats = _update_once(learner, minibatch, objective, scheduler, step)
        taken = (*taken, stats)
        if stats and not stats.applied:
            _report_skipped(stats, taken, scheduler.skipped_in_a_row, step)

    updates = [stats for stats in taken if stats]
    lr = updates[-1].lr if updates else scheduler.lr
    found = metrics.step_metrics(episodes, updates, objective.metric_names, lr)
    if objective.algorithm.kl_in_reward:
        found["kl"] = metrics.starting_kl(episodes)
    found |= _step_gap(learner, groups, updates, objective.sampling)
    _warn_of_lost_signal(episodes, found, objective, step)
    return StepStats(found, taken)


class Objective:
    """One stage's loss, and the settings that turn episodes into its inputs.

    Building it loads the user's functions, so that their faults show before any weights load.
    """

    def __init__(
        self, algorithm: Algorithm, sampling: Sampling, max_tokens: int, seed: int
    ) -> None:
        self.algorithm = algorithm
        self.sampling = sampling
        self.max_tokens = max_tokens
        self.seed = seed
        self.policy_loss = build_policy_loss(algorithm)
        self.uses_top_k = bool(algorithm.centering or algorithm.log_centering)
        self.metric_names = metrics.token_metric_names(self.policy_loss, centering=self.uses_top_k)
        self.warn_once = WarnOnce()

    def loss_inputs(self, episode: Episode, normalizer: float) -> LossInputs:
        old_is_sampler = self.algorithm.old == "sampler"
        return LossInputs(
            advantages=per_token_advantages(episode),
            inference_logprobs=episode.logprobs,
            old_logprobs=episode.logprobs if old_is_sampler else episode.old_logprobs,
            ref_logprobs=episode.reference_logprobs if self.policy_loss.kl else None,
            top_k_logprobs=episode.head.logprobs if self.uses_top_k and episode.head else None,
            normalizer=normalizer,
        )


class LRScheduler:
    """Counts optimizer updates, and gives the learning rate of the next one.

    The rate rises to `optimizer.lr` over the warm-up, then stays or falls.
    """

    def __init__(self, optimizer: OptimizerSettings, total: int) -> None:
        warmup = optimizer.warmup * total if optimizer.warmup < 1 else optimizer.warmup
        self._warmup = math.ceil(round(warmup, 6))  # 0.07 * 100 is a little over 7
        self._peak, self._shape, self._total = optimizer.lr, optimizer.schedule, total
        self.applied = 0
        self.skipped_in_a_row = 0
        self.last_moved_step = 0
        """The last step in which the weights may have changed."""
        if self._warmup > total:
            logger.warning(
                "optimizer.warmup is %d updates, but the run has %d, so it never reaches "
                "optimizer.lr.",
                self._warmup,
                total,
            )

    @property
    def lr(self) -> float:
        """The next update's rate. It is never 0 within the run, which would waste an update."""
        if self.applied < self._warmup:
            return self._peak * (self.applied + 1) / self._warmup
        if self._shape == "constant":
            return self._peak
        if self._shape == "inverse_sqrt":
            since_warmup = self.applied - self._warmup
            return self._peak / math.sqrt(1 + since_warmup / INVERSE_SQRT_TIMESCALE)
        progress = min((self.applied - self._warmup) / max(self._total - self._warmup, 1), 1)
        if self._shape == "linear":
            return self._peak * (1 - progress)
        return self._peak * (1 + math.cos(math.pi * progress)) / 2

    def state(self) -> dict[str, int]:
        return {"updates": self.applied, "failures": self.skipped_in_a_row, "warmup": self._warmup}

    def restore(self, state: Mapping[str, int]) -> None:
        self.applied, self.skipped_in_a_row = state["updates"], state["failures"]
        if self.applied:  # A share of a lengthened run would take the rate back into its warm-up.
            self._warmup = state.get("warmup", self._warmup)


def updates_per_step(algorithm: Algorithm, episodes: int) -> int:
    """How many updates a step with this many episodes takes. Refuses minibatches that are empty."""
    if algorithm.minibatches > episodes:
        raise InputError(
            f"algorithm.minibatches is {algorithm.minibatches}, but a step has only "
            f"{episodes} episodes. Lower it, or raise rollout.prompts."
        )
    if (algorithm.minibatch_size or 0) > episodes:
        logger.warning(
            "algorithm.minibatch_size does nothing here: a step has only %d episodes.", episodes
        )
    return algorithm.epochs * _minibatches_per_epoch(algorithm, episodes)


def _minibatches_per_epoch(algorithm: Algorithm, episodes: int) -> int:
    if algorithm.minibatch_size is None:
        return min(algorithm.minibatches, episodes)
    return math.ceil(episodes / algorithm.minibatch_size)


def _minibatches(
    episodes: Sequence[Episode], algorithm: Algorithm, seed: int, step: int
) -> Iterator[list[Episode]]:
    """Each update's episodes: a seeded random draw, in order, so that a group stays adjacent."""
    if not episodes:
        return
    count, size = _minibatches_per_epoch(algorithm, len(episodes)), algorithm.minibatch_size
    cuts = [index * size if size else index * len(episodes) // count for index in range(count + 1)]
    for epoch in range(algorithm.epochs):
        order = list(range(len(episodes)))
        Random(derive(seed, "minibatches", step, epoch)).shuffle(order)
        for start, end in pairwise(cuts):
            yield [episodes[index] for index in sorted(order[start:end])]


def _update_once(
    learner: Learner,
    minibatch: list[Episode],
    objective: Objective,
    scheduler: LRScheduler,
    step: int,
) -> UpdateStats | None:
    """One backward pass and optimizer step. Returns None if no episode has a gradient."""
    policy_loss, sampling = objective.policy_loss, objective.sampling
    lengths = [sum(episode.mask) for episode in minibatch]
    normalizers = loss_normalizers(objective.algorithm.reduce, lengths, objective.max_tokens)
    episodes, inputs = [], []
    for episode, normalizer in zip(minibatch, normalizers, strict=True):
        if episode.has_gradient or policy_loss.kl or policy_loss.custom is not None:
            episodes.append(episode)
            inputs.append(objective.loss_inputs(episode, normalizer))
    if not episodes:
        return None

    loss = MinibatchLoss(policy_loss, inputs)
    sequences = [train_sequence(each, sampling, top_k=objective.uses_top_k) for each in episodes]
    scores = learner.backward(sequences, loss)
    value, token_metrics, counts = metrics.measure_loss(loss, scores, objective.metric_names)
    lr, moved_before = scheduler.lr, scheduler.last_moved_step
    if math.isfinite(value):
        scheduler.last_moved_step = step  # Beforehand, since the learner may fail halfway.
        grad_norm = finite(learner.step(lr))
    else:
        learner.discard()
        grad_norm = None
    if grad_norm is None:
        scheduler.last_moved_step = moved_before
        scheduler.skipped_in_a_row += 1
    else:
        scheduler.applied += 1
        scheduler.skipped_in_a_row = 0
    tokens = sum(len(each.advantages) for each in inputs)
    gap = gap_metrics(episodes, [each.logprobs[:, 0] for each in scores])
    return UpdateStats(lr, finite(value), grad_norm, tokens, token_metrics, counts, gap)


def _report_skipped(skipped: UpdateStats, taken: Updates, in_a_row: int, step: int) -> None:
    what = "loss" if skipped.loss is None else "gradient"
    logger.warning("Step %d: the %s is not finite, so this update is skipped.", step, what)
    # A step that has changed the weights must end, so that what is saved is a whole step.
    if in_a_row >= _MOST_SKIPPED_IN_A_ROW and not any(each.applied for each in taken if each):
        raise RunError(
            f"The loss or gradient was not finite in {in_a_row} updates in a row, up to "
            f"step {step}. None of them reached the weights. Look for huge rewards or a fault "
            "in your own loss, then resume. To go on with a lower optimizer.lr or in float32, "
            "`covey export` this run and train that model in a new folder."
        )


def _step_gap(
    learner: Learner, groups: Sequence[Group], updates: Sequence[UpdateStats], sampling: Sampling
) -> Metrics:
    """The sampler-learner gap before the weights moved, from the cheapest source that has it."""
    episodes = [episode for group in groups for episode in group.episodes]
    if any(not episode.injected and episode.old_logprobs is not None for episode in episodes):
        return gap_metrics(episodes, [episode.old_logprobs for episode in episodes])
    if updates:
        return updates[0].gap
    probe = [e for group in groups[:1] for e in group.episodes if e.trainable and not e.injected]
    scores = learner.logprobs([train_sequence(each, sampling) for each in probe]) if probe else []
    return gap_metrics(probe, [each.logprobs[:, 0] for each in scores])


def _warn_of_lost_signal(
    episodes: Sequence[Episode], found: Metrics, objective: Objective, step: int
) -> None:
    """Warn if masking or clipping has left almost nothing to learn from."""
    finishes = {episode.finish for episode in episodes if not episode.injected}
    if objective.algorithm.mask_truncated and finishes == {"length"}:
        logger.warning(
            "Step %d: every completion hit rollout.max_tokens (%d), and "
            "algorithm.mask_truncated leaves them all out of the loss. Raise max_tokens.",
            step,
            objective.max_tokens,
        )
    for key in ("weight", "mismatch"):
        fraction = sum(found.get(f"{key}/{how}") or 0 for how in ("clipped", "dropped"))
        if fraction >= _NEARLY_ALL:
            objective.warn_once(
                key,
                f"Step {step}: algorithm.{key} clipped or dropped {fraction:.0%} of the tokens. "
                "Choose a rule per token, widen its clip range, or take fewer and smaller updates.",
            )
