"""Supplies the loop with graded batches: on demand, or from a thread that samples ahead of it."""

from __future__ import annotations

from collections import deque
from concurrent import futures
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread
from time import perf_counter
from typing import TYPE_CHECKING

from covey.contracts import Progress, Sampler
from covey.runtime import signals
from covey.runtime.event_loop import POLL_SECONDS, BlockingLoop
from covey.training.batch import Batch, Stopwatch
from covey.types import Weights

if TYPE_CHECKING:
    from covey.training.loop import Stage


class Pipeline:
    """It alone loads the sampler, and only between batches, so a batch has one version."""

    def __init__(self, sampler: Sampler, wait: BlockingLoop, progress: Progress) -> None:
        self._sampler = sampler
        self._wait = wait
        self._progress = progress
        self._published: deque[Weights] = deque(maxlen=1)
        self._version = -1
        self._idle_since = perf_counter()
        self._admitted: dict[int, Future[Batch]] = {}
        self._ahead: Stage | None = None
        self._queue: SimpleQueue[tuple[int, Stage, Future[Batch]] | None] = SimpleQueue()
        # A daemon, so that a reward that never returns cannot outlast a second Ctrl-C.
        self._thread = Thread(target=self._serve, name="covey sampling", daemon=True)

    def publish(self, weights: Weights) -> None:
        """The next batch to begin is sampled from these, unless newer ones come first."""
        self._published.append(weights)

    def take(self, step: int, stage: Stage) -> Batch:
        """The weights of `step - 1` must have been published."""
        start = perf_counter()
        if stage.max_staleness:
            self._admit(step, stage)
            self._await(self._admitted[step])
            batch = self._admitted.pop(step).result()
            stage.feed.restore(batch.feed_after)
        else:
            batch = self._collect(step, stage, self._progress)
        waited = dict.fromkeys(["step", "learner_idle"], perf_counter() - start)
        batch.timing = Stopwatch(self._progress, batch.timing.seconds() | waited)
        return batch

    def settle(self) -> None:
        """Leave sampler and graders free until the next `take`, with the newest weights loaded."""
        for future in self._admitted.values():
            self._await(future)
            future.result()
        self._load()

    def close(self) -> None:
        """Batches that were sampled ahead are dropped. The stage's feed never moved for them."""
        for future in self._admitted.values():
            future.cancel()
        self._queue.put(None)
        with self._wait.cancelling():
            while self._thread.is_alive() and not signals.forced():
                self._thread.join(POLL_SECONDS)
        self._published.clear()

    def _admit(self, step: int, stage: Stage) -> None:
        """The one place that bounds staleness. Nothing runs ahead into another stage."""
        if self._thread.ident is None:
            self._thread.start()
        if self._ahead is None or self._ahead.last_step != stage.last_step:
            # The stage's own feed stays at the learner's step, which is what a checkpoint needs.
            self._ahead = replace(stage, feed=copy(stage.feed))
        for later in range(step, min(step + stage.max_staleness, stage.last_step) + 1):
            if later not in self._admitted:
                self._admitted[later] = Future()
                self._queue.put((later, self._ahead, self._admitted[later]))

    def _serve(self) -> None:
        while work := self._queue.get():
            step, stage, future = work
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._collect(step, stage, Progress()))
                except BaseException as error:  # The loop meets it after the steps before it.
                    future.set_exception(error)
                    return

    def _await(self, future: Future[Batch]) -> None:
        self._progress.working("sampling")
        while not future.done():
            futures.wait([future], POLL_SECONDS)
            signals.check()

    def _collect(self, step: int, stage: Stage, progress: Progress) -> Batch:
        timing = Stopwatch(progress, {"sampler_idle": perf_counter() - self._idle_since})
        batch = Batch(step, timing, feed_before=stage.feed.state())
        with timing("sync"):
            self._load()
        stage.collect(batch, self._sampler, self._version, self._wait)
        batch.feed_after, self._idle_since = stage.feed.state(), perf_counter()
        return batch

    def _load(self) -> None:
        if self._published:
            weights = self._published.pop()
            with signals.at_once():  # A server may take minutes, and nothing saved depends on it.
                self._sampler.load(weights)
            self._version = weights.version
