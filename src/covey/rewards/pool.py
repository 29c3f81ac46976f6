"""The worker processes of one reward.

They are looked after by an event loop on a thread of its own, so they start, work and are killed
on time whatever the training thread is busy with.
"""

import asyncio
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from covey.rewards.function import TIME_OUT, Failure, Result
from covey.rewards.process import Launch, Process
from covey.rewards.worker import Setup
from covey.runtime.machine import usable_cpus
from covey.runtime.notices import CallMonitor

_GRACE = 1.0
"""Seconds more for an async call, which its worker can usually cancel without being killed."""
_NEVER_SLOW = 1.0
"""Seconds that a call may always take before it is suspected of hanging."""
_SPARES, _SPARES_OF_A_CLASS = 16, 3


def usual_workers() -> int:
    return min(max(usable_cpus(), 2), 8)


@dataclass(frozen=True)
class Capacity:
    """How many calls of a reward run at once, and in which workers."""

    concurrency: int
    together: bool
    """The calls are async, and share one worker. Otherwise each has a worker."""
    elastic: bool
    """A call that hangs hands its slot to a spare worker."""
    is_class: bool
    """Each worker builds an instance, which may hold a model, so spares are few."""

    @property
    def spares(self) -> int:
        if self.together or not self.elastic:
            return 0
        return _SPARES_OF_A_CLASS if self.is_class else _SPARES


class Pool:
    """Runs a reward's calls in worker processes, for any thread."""

    def __init__(self, setup: Setup, capacity: Capacity, monitor: CallMonitor) -> None:
        self._crew = _Crew(Launch(setup), capacity, monitor)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(
            target=_run, args=(self._loop, self._crew), name="covey rewards", daemon=True
        )
        thread.start()
        # This also runs when the pool is collected, and when Python exits.
        self.close = weakref.finalize(self, _close, self._loop, self._crew, thread)

    def ready(self) -> None:
        """Wait for a worker to load the function, and raise if it cannot."""
        asyncio.run_coroutine_threadsafe(self._crew.ready(), self._loop).result()

    def submit(self, call: bytes, *, brief: bool = False) -> Future[Result | Failure]:
        return asyncio.run_coroutine_threadsafe(self._crew.run(call, brief), self._loop)


class _Crew:
    """The pool, as its own thread sees it."""

    def __init__(self, launch: Launch, capacity: Capacity, monitor: CallMonitor) -> None:
        self.dismissed = asyncio.Event()
        self._launch = launch
        self._capacity = capacity
        self._monitor = monitor
        self._timeout = launch.setup.timeout
        self._room = asyncio.Semaphore(capacity.concurrency)
        # Calls that run together have a worker to themselves only for a second try.
        self._size = usual_workers() if capacity.together else capacity.concurrency
        self._slots = asyncio.Semaphore(self._size)
        self._spares = capacity.spares
        self._has_timed_out = False
        self._processes: list[Process] = []
        self._idle: list[Process] = []
        self._shared: Process | None = None

    async def serve(self) -> None:
        with suppress(OSError):  # The first call meets it again, and has someone to tell.
            if self._capacity.together:
                self._shared_process()
            else:
                while len(self._processes) < self._size:
                    self._idle.append(self._spawn())
        await self.dismissed.wait()
        await asyncio.gather(*(process.stop() for process in self._processes))

    async def ready(self) -> None:
        if self._capacity.together:
            await self._shared_process().ready()
            return
        process = self._take()
        self._idle.insert(0, process)
        await process.ready()

    async def run(self, call: bytes, brief: bool) -> Result | Failure:
        if not self._capacity.together:
            return await self._alone(call, brief)
        async with self._room:
            process = self._shared_process()
            reply = await self._ask(process, call, self._timeout + _GRACE)
            if process.alive or isinstance(reply, Result) or not process.crowded:
                return reply
            # Any of its calls may have blocked or crashed the worker. Alone, each will show.
            return await self._alone(call, brief)

    async def _alone(self, call: bytes, brief: bool) -> Result | Failure:
        await self._slots.acquire()
        holds_slot = True

        async def give_way(process: Process) -> None:
            nonlocal holds_slot
            start = monotonic()
            while not (self._spares and self._hangs(process, monotonic() - start)):
                await asyncio.sleep(_NEVER_SLOW / 4)
            self._spares, holds_slot = self._spares - 1, False
            self._slots.release()

        try:
            process = self._take()
            try:
                await process.ready()
                watcher = asyncio.create_task(give_way(process))
                try:
                    limit = self._brief_limit() if brief else self._timeout
                    return await self._ask(process, call, limit)
                finally:
                    watcher.cancel()
            finally:
                self._put_back(process)
        finally:
            if holds_slot:
                self._slots.release()
            else:
                self._spares += 1

    async def _ask(self, process: Process, call: bytes, limit: float) -> Result | Failure:
        await process.ready()
        start = monotonic()
        with self._monitor.watching():
            reply = await process.ask(call, limit)
        if isinstance(reply, Result):
            self._monitor.record(monotonic() - start)
        elif reply.kind == TIME_OUT:
            self._has_timed_out = True
        return reply

    def _hangs(self, process: Process, seconds: float) -> bool:
        """Whether a call has run so long that the calls behind it should stop waiting."""
        slow_after = self._monitor.slow_after
        if seconds < max(slow_after or 0, _NEVER_SLOW):
            return False
        if slow_after is not None or self._has_timed_out:
            return True
        # Every call may be this slow. More workers would then take CPU time from the first ones.
        return not (self._capacity.is_class or process.is_computing())

    def _brief_limit(self) -> float:
        """The time limit for a part of a batch that has timed out."""
        slow_after = self._monitor.slow_after
        enough = self._timeout / 3 if slow_after is None else max(slow_after, self._timeout / 10)
        return min(max(enough, 2 * _NEVER_SLOW), self._timeout)

    def _take(self) -> Process:
        self._idle = [process for process in self._idle if process.alive]
        return self._idle.pop(0) if self._idle else self._spawn()

    def _put_back(self, process: Process) -> None:
        if len(self._idle) >= self._size:
            process.kill()
        elif process.alive:
            self._idle.append(process)

    def _shared_process(self) -> Process:
        if self._shared is None or not self._shared.alive:
            self._shared = self._spawn()
        return self._shared

    def _spawn(self) -> Process:
        if self.dismissed.is_set():
            raise asyncio.CancelledError
        process = Process(self._launch)
        self._processes = [other for other in self._processes if other.alive] + [process]
        return process


def _run(loop: asyncio.AbstractEventLoop, crew: _Crew) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(crew.serve())


def _close(loop: asyncio.AbstractEventLoop, crew: _Crew, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(crew.dismissed.set)
    if thread is not threading.current_thread():
        thread.join()
