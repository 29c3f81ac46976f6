"""The training loop. Every back end and every algorithm runs through these lines."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from covey.config.algorithm import Algorithm
from covey.contracts import Learner, Sampler
from covey.data import Feed
from covey.learning import DynamicSampling, Method, group_metrics
from covey.rollout.collect import Collector
from covey.rollout.teachers import Teachers
from covey.runtime import signals
from covey.runtime.event_loop import BlockingLoop
from covey.training.batch import Batch
from covey.training.checkpointer import Journal
from covey.training.prefetch import Pipeline


@dataclass(frozen=True)
class Loop:
    stages: Sequence["Stage"]
    sampler: Sampler
    learner: Learner
    merges: bool
    journal: Journal
    sampler_wait: BlockingLoop
    learner_wait: BlockingLoop

    def run(self, until: int | None = None) -> None:
        learner, journal = self.learner, self.journal
        with closing(Pipeline(self.sampler, self.sampler_wait, journal.progress)) as pipeline:
            pipeline.publish(learner.weights(journal.done))
            journal.begin(pipeline.settle)
            for step in range(journal.done + 1, (until or self.stages[-1].last_step) + 1):
                stage = next(stage for stage in self.stages if step <= stage.last_step)
                with journal.saving_on_failure():
                    batch = journal.unfinished(stage.feed) or pipeline.take(step, stage)
                with journal.learning(batch, stage.method) as safe_point:
                    stage.learn(batch, learner, self.learner_wait, safe_point)
                with batch.timing("sync"):
                    if self.merges:
                        learner.merge(step)
                        stage.method.restart_schedule()
                    pipeline.publish(learner.weights(step))
                if not journal.commit(batch, pipeline.settle):
                    return


@dataclass(frozen=True)
class Stage:
    """What a curriculum can change, and the two halves of a step. Most runs have one stage."""

    last_step: int
    prompts: int
    algorithm: Algorithm
    feed: Feed
    collector: Collector
    method: Method
    teachers: Teachers
    max_staleness: int = 0

    def collect(self, batch: Batch, sampler: Sampler, version: int, wait: BlockingLoop) -> None:
        step, quota = batch.step, DynamicSampling(self.algorithm, self.prompts)
        while wanted := quota.wanted():  # More than once only under dynamic sampling.
            examples = self.feed.take(wanted)
            with batch.timing("sample"):
                groups = wait(
                    self.collector.generate(sampler, examples, step, quota.round, version=version)
                )
            with batch.timing("reward"):
                wait(self.collector.grade(groups, step, earlier=quota.sampled))
            quota.add(groups)
        self.fill(batch, quota, version)

    def fill(self, batch: Batch, quota: DynamicSampling, version: int) -> None:
        batch.sampled, batch.groups = quota.sampled, quota.kept()
        batch.metrics |= self.collector.metrics(quota.sampled) | group_metrics(quota.sampled)
        batch.metrics |= quota.metrics() | {"staleness": batch.step - 1 - version}

    def learn(
        self,
        batch: Batch,
        learner: Learner,
        wait: BlockingLoop,
        safe_point: Callable[[], None] = signals.check,
    ) -> None:
        """Goes on from wherever the batch has got to."""
        groups, method = batch.groups, self.method
        with batch.timing("learn"):
            if not batch.credited:
                safe_point()
                wait(self.teachers.score(groups, learner))
                method.annotate(groups, learner)
                method.credit(groups)
                batch.metrics |= self.teachers.metrics(groups)
                batch.credited = True
            batch.outcome = method.update(groups, learner, batch.step, batch.updates, safe_point)
