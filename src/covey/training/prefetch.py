"""Supply the loop with graded batches: on demand, or from a thread that samples ahead.

With `rollout.max_staleness = k`, the thread works up to k steps ahead of the learner, so a batch
comes from weights that are at most k steps old. With 0, sampling and learning take turns.
"""

from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread
from time import perf_counter

from covey.contracts import Progress, Sampler
from covey.runtime import signals
from covey.runtime.event_loop import POLL_SECONDS, BlockingLoop
from covey.training.batch import Batch, Timer
from covey.training.plan import Stage
from covey.types import Weights

SampleBatch = Callable[[Stage, int, int, Timer, Sampler, BlockingLoop], Batch]
"""Samples and grades a stage's batch, given the step and the version of the sampler's weights."""


class Prefetcher:
    """Owns the sampler. It loads weights only between batches, so a batch has one version."""

    def __init__(
        self, sample_batch: SampleBatch, sampler: Sampler, wait: BlockingLoop, progress: Progress
    ) -> None:
        self._sample_batch = sample_batch
        self._sampler = sampler
        self._wait = wait
        self._progress = progress
        self._newest: deque[Weights] = deque(maxlen=1)
        self._version = -1
        self.resumed: Batch | None = None
        """A batch that an earlier process sampled, for the next `take` to return."""
        self._idle_since = perf_counter()
        self._pending: dict[int, Future[Batch]] = {}
        self._stage_ahead: Stage | None = None
        self._queue: SimpleQueue[tuple[int, Stage, Future[Batch]] | None] = SimpleQueue()
        # A daemon, so that a reward that never returns cannot outlast a second Ctrl-C.
        self._thread = Thread(target=self._serve, name="covey sampling", daemon=True)

    def load(self, weights: Weights) -> None:
        """Sample the next batch that begins from these weights, unless newer ones come first."""
        self._newest.append(weights)

    def take(self, step: int, stage: Stage) -> Batch:
        """Return a step's batch. `load` must have been given the weights of `step - 1`."""
        if resumed := self.resumed:
            self.resumed = None
            return resumed
        start = perf_counter()
        if stage.max_staleness:
            self._schedule(step, stage)
            self._await(self._pending[step])
            batch = self._pending.pop(step).result()
            stage.feed.restore(batch.feed_after)
        else:
            batch = self._sample(step, stage, self._progress)
        waited = dict.fromkeys(["step", "learner_idle"], perf_counter() - start)
        return replace(batch, timer=Timer(self._progress, batch.timer.seconds() | waited))

    def drain(self) -> None:
        """Wait until the sampler and graders are free, and load the newest weights."""
        for future in self._pending.values():
            self._await(future)
            future.result()
        self._load_newest()

    def close(self) -> None:
        """Stop the thread, and drop the batches sampled ahead. The feed never moved for them."""
        for future in self._pending.values():
            future.cancel()
        self._queue.put(None)
        with self._wait.cancelling():
            while self._thread.is_alive() and not signals.forced():
                self._thread.join(POLL_SECONDS)
        self._newest.clear()

    def _schedule(self, step: int, stage: Stage) -> None:
        """Queue this step and the later ones that `max_staleness` allows, within the stage."""
        if self._thread.ident is None:
            self._thread.start()
        if self._stage_ahead is None or self._stage_ahead.last_step != stage.last_step:
            # The original feed stays at the learner's step, which is what a checkpoint needs.
            self._stage_ahead = replace(stage, feed=stage.feed.fork())
        for later in range(step, min(step + stage.max_staleness, stage.last_step) + 1):
            if later not in self._pending:
                self._pending[later] = Future()
                self._queue.put((later, self._stage_ahead, self._pending[later]))

    def _serve(self) -> None:
        while work := self._queue.get():
            step, stage, future = work
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._sample(step, stage, Progress()))
                except BaseException as error:  # `take` raises it, after the earlier steps.
                    future.set_exception(error)
                    return

    def _await(self, future: Future[Batch]) -> None:
        self._progress.working("sampling")
        while not future.done():
            futures.wait([future], POLL_SECONDS)
            signals.check()

    def _sample(self, step: int, stage: Stage, progress: Progress) -> Batch:
        timer = Timer(progress, {"sampler_idle": perf_counter() - self._idle_since})
        with timer("sync"):
            self._load_newest()
        batch = self._sample_batch(stage, step, self._version, timer, self._sampler, self._wait)
        self._idle_since = perf_counter()
        return batch

    def _load_newest(self) -> None:
        if self._newest:
            weights = self._newest.pop()
            with signals.at_once():  # A server may take minutes, and nothing saved depends on it.
                self._sampler.load(weights)
            self._version = weights.version
