"""The training loop. Every algorithm and every back end runs these stages, in this order:

    feed.take, generate, grade                         in `rollout`
    annotate_logprobs, compute_advantages, update      in `learn`
    sync_weights, commit                               in `train_steps`

`covey phase` and `covey check` call the same functions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from covey.contracts import Learner, Progress, Sampler
from covey.learning.advantages import compute_advantages
from covey.learning.dynamic_sampling import Round, dynamic_sampling
from covey.learning.logprobs import annotate_logprobs
from covey.learning.update import SafePoint, StepStats, check_signals, update
from covey.rollout.collect import generate, grade, sampling_metrics
from covey.run import RunFolder
from covey.run.record import scoring_digest
from covey.runtime import signals
from covey.runtime.event_loop import BlockingLoop
from covey.training.batch import Batch, Timer
from covey.training.checkpointer import Checkpointer
from covey.training.plan import Plan, Stage
from covey.training.prefetch import Prefetcher
from covey.types import Evaluation, Group, Metrics


def rollout(
    stage: Stage, sampler: Sampler, wait: BlockingLoop, timer: Timer, round: Round
) -> list[Group]:
    """Take prompts, sample a group of episodes for each, and give every episode its reward."""
    examples = stage.feed.take(round.prompts)
    with timer("sample"):
        groups = wait(generate(examples, sampler, stage.rollout, round))
    with timer("reward"):
        return wait(grade(groups, stage.rollout, round))


def learn(
    batch: Batch,
    stage: Stage,
    learner: Learner,
    wait: BlockingLoop,
    safe_point: SafePoint = check_signals,
) -> StepStats:
    """Compute advantages and take the optimizer updates, skipping what a resumed step has done."""
    groups, objective, resumed = batch.groups, stage.objective, batch.resumed
    with batch.timer("learn"):
        if not resumed.has_advantages:
            wait(stage.teachers.score(groups, learner))
            groups = annotate_logprobs(groups, learner, stage.algorithm, objective.sampling)
            groups = compute_advantages(groups, stage.estimator)
        return update(
            learner, groups, objective, stage.scheduler, batch.step, resumed.updates, safe_point
        )


def train_steps(loop: Loop, prefetcher: Prefetcher, steps: range) -> None:
    """Run these steps, or as many of them as come before a callback asks to stop."""
    for step in steps:
        stage = loop.plan.at(step)
        batch = prefetcher.take(step, stage)  # Runs `rollout` now, or has run it ahead.
        with loop.checkpointer.saving_within_step(batch, stage.scheduler) as safe_point:
            stats = learn(batch, stage, loop.learner, loop.learner_wait, safe_point)
        with batch.timer("sync"):
            sync_weights(loop.learner, prefetcher, stage, step)
        if not commit(loop, batch, stats, prefetcher.drain):
            return


def sync_weights(learner: Learner, sampler: Sampler | Prefetcher, stage: Stage, step: int) -> None:
    """Weight sync: make the sampler sample from the weights that the learner has after `step`.

    The learner gives a snapshot of its trained tensors (the adapter's, under LoRA), numbered by the
    step, and the sampler loads it. Each request names the version that it expects, so no episode
    comes from other weights unnoticed. A `Prefetcher` holds the snapshot back until its sampler is
    between batches. For how the tensors reach vLLM servers, see backends/vllm/weight_sync.py.

    Under `lora.merge` the adapter is first added into the frozen model. The adapter, its optimizer
    and the learning-rate schedule then start afresh.
    """
    if stage.settings.lora.merge:
        learner.merge(step)
        stage.scheduler.applied = 0
    sampler.load(learner.weights(step))


def commit(loop: Loop, batch: Batch, stats: StepStats, free_sampler: Callable[[], None]) -> bool:
    """Evaluate if due, write the step to the run folder, and save a checkpoint if due.

    Returns False if a callback asks to stop.
    """
    step, evaluator, checkpointer = batch.step, loop.evaluator, loop.checkpointer
    metrics = {"step": step, **step_metrics(batch, loop.plan.at(step), stats)}
    metrics |= {**loop.backend_metrics(), "eval/reward": None}
    evaluated: Metrics = {}
    try:
        if evaluator.is_due(step):
            free_sampler()
            metrics |= (evaluated := evaluator.run(step))
    except (KeyboardInterrupt, signals.Terminated):
        if not signals.requested() or signals.forced():
            raise  # A request to stop is met below, once the step has been shown.
    finally:  # A failed evaluation must not cost the step.
        updates = [each.metrics() for each in stats.updates if each]
        loop.folder.commit(step, batch.sampled, metrics, updates)
        checkpointer.mark_committed(step)
    loop.progress.stepped(metrics)
    results = [callback(dict(metrics), batch.sampled) for callback in loop.callbacks]
    signals.check()
    if (evaluated and loop.folder.is_best(step)) or checkpointer.is_due(metrics["time/step"]):
        checkpointer.save()
    return not any(map(_is_true, results))


def sample_batch(
    stage: Stage, step: int, version: int, timer: Timer, sampler: Sampler, wait: BlockingLoop
) -> Batch:
    """Wrap `rollout` in dynamic sampling, and return the step's graded groups."""
    feed_before = stage.feed.state()
    one_round = partial(rollout, stage, sampler, wait, timer)
    first = Round(step, version, stage.prompts)
    sampled, kept, resampling = dynamic_sampling(one_round, first, stage.algorithm)
    metrics = sampling_metrics(sampled, stage.rollout) | resampling
    metrics |= stage.feed.record(sampled, stage.rollout.grader.weights)
    metrics["staleness"] = step - 1 - version
    return Batch(step, sampled, kept, metrics, timer, feed_before, stage.feed.state())


def step_metrics(batch: Batch, stage: Stage, stats: StepStats) -> Metrics:
    """The metrics of a step's sampling, teachers, updates and timing."""
    teachers = stage.teachers.metrics(batch.groups)
    return batch.metrics | teachers | stats.metrics | batch.timer.metrics()


Callback = Callable[[Metrics, Sequence[Group]], bool | None]
"""Sees each step's metrics and groups. Returning True ends the run there."""


@dataclass(frozen=True)
class Loop:
    """The loaded parts of a training run. `build.open_loop` makes one."""

    plan: Plan
    sampler: Sampler
    learner: Learner
    backend_metrics: Callable[[], Mapping[str, Any]]
    folder: RunFolder
    checkpointer: Checkpointer
    evaluator: PeriodicEvaluator
    progress: Progress
    callbacks: Sequence[Callback]
    sampler_wait: BlockingLoop
    learner_wait: BlockingLoop
    """Teachers need a second event loop, since the first may be sampling ahead."""

    def run(self, until: int | None = None) -> None:
        """Train from where the run stands, to step `until` or to the end."""
        checkpointer, evaluator, done = self.checkpointer, self.evaluator, self.checkpointer.done
        steps = range(done + 1, (until or self.plan.steps) + 1)
        prefetcher = Prefetcher(sample_batch, self.sampler, self.sampler_wait, self.progress)
        with closing(prefetcher):
            prefetcher.load(self.learner.weights(done))
            # The starting model is evaluated here, and so is a step whose evaluation was cut short.
            if checkpointer.learner_is_at_done and evaluator.is_due(done) and evaluator.lacks(done):
                prefetcher.drain()
                evaluator.run(done)
            if steps:
                prefetcher.resumed = checkpointer.unfinished_batch(self.plan.at(done + 1).feed)
            with checkpointer.saving_on_failure():
                train_steps(self, prefetcher, steps)


@dataclass
class PeriodicEvaluator:
    """Decides which steps are evaluated on held-out data, and records the results."""

    evaluate: Callable[[int], Evaluation | None]
    """Evaluates the learner's present weights. Returns None if the step has no held-out data."""
    plan: Plan
    folder: RunFolder
    progress: Progress

    def is_due(self, step: int) -> bool:
        return self.plan.at(step).evaluates(step)

    def lacks(self, step: int) -> bool:
        """Whether the run folder has no evaluation of this step."""
        return all(line["step"] != step for line in self.folder.evaluations())

    def run(self, step: int) -> Metrics:
        """Evaluate, record and show the result, and return its metrics."""
        self.progress.working("evaluating")
        if (evaluation := self.evaluate(step)) is None:
            return {}
        self.folder.add_evaluation(evaluation, scoring_digest(self.plan.at(step).settings))
        self.progress.evaluated(evaluation)
        metrics: Metrics = {}
        named = {f"eval/sets/{name}": result for name, result in evaluation.sets.items()}
        for prefix, result in {"eval": evaluation, **named}.items():
            metrics[f"{prefix}/reward"] = result.reward
            if result.teacher_kl is not None:
                metrics[f"{prefix}/teacher_kl"] = result.teacher_kl
        return metrics


def _is_true(result: Any) -> bool:
    """Whether a callback returned True: numpy's and torch's count, but not `file.write`'s 1."""
    return (result.tolist() if hasattr(result, "tolist") else result) is True
