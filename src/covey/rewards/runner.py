"""Run one reward's calls: in a pool of worker processes, or else in this process.

A worker can be killed when its call hangs, and its crash costs only that call. `Runner` is what the
grader uses. `WorkerPool` gives each call a `WorkerProcess`, whose other side is `worker.main`.
"""

import asyncio
import concurrent.futures
import logging
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from time import monotonic

import psutil

from covey.errors import InputError
from covey.rewards import worker
from covey.rewards.arguments import RewardSignature
from covey.rewards.function import (
    TIME_OUT,
    Failure,
    Result,
    RewardCall,
    RewardFunction,
    finishes,
    timed_out,
)
from covey.rewards.registry import ResolvedReward
from covey.rewards.symbolic import Math
from covey.rewards.worker import UnsendableError, WorkerSetup, pack, pack_function, usual_workers
from covey.runtime import rpc
from covey.runtime.credentials import masked
from covey.runtime.event_loop import EventLoopThread
from covey.runtime.notices import CallMonitor
from covey.runtime.processes import python_command

Started = concurrent.futures.Future[Result | Failure] | None
"""A call that a worker has begun, or None if no worker has it."""

_ASYNC_CALLS = 64
_GRACE = 1.0
"""Extra seconds for an async call, which its worker can usually cancel without being killed."""
_NEVER_SLOW = 1.0
"""Seconds that a call may always take before it is suspected of hanging."""
_SECONDS_TO_EXIT = 1.0
_SPARES = 16
_SPARES_OF_A_CLASS = 3
"""Fewer, since each worker of a class builds an instance, which may hold a model."""


class Runner:
    """Runs the calls of one reward. A reward that cannot be pickled runs in this process."""

    def __init__(self, reward: ResolvedReward, *, elastic: bool) -> None:
        """With `elastic`, spare workers stand in for workers whose calls hang."""
        self.reward = reward
        self.signature = RewardSignature(reward.name, reward.target, reward.options)
        self._concurrency = reward.concurrency or self._usual_concurrency()
        self._elastic = elastic
        self._monitor = CallMonitor(f"the reward {reward.name!r}", reward.timeout)
        # A semaphore belongs to one event loop.
        self._semaphore = lru_cache(1)(lambda loop, size: asyncio.Semaphore(size))
        self._pool: WorkerPool | None = None
        if not reward.in_process:
            self._open_pool()

    def ready(self) -> None:
        """Raise now if a user's reward class cannot be built. Other rewards are not waited for."""
        if self._pool and self.signature.is_class and self.reward.target is not Math:
            try:
                self._pool.ready()
            except UnsendableError as error:
                self._fall_back(error)
        if self._pool is None:
            _ = self._function

    def start(self, call: RewardCall, *, brief: bool = False) -> Started:
        """Hand the call to a worker. Returns None if the reward runs in this process."""
        if self._pool is None:
            return None
        try:
            packed = pack(replace(call, values=self.signature.wanted(call.values)))
            return self._pool.submit(packed, brief=brief)
        except UnsendableError as error:
            self._fall_back(error)
            return None

    async def run(
        self, calls: Sequence[RewardCall], started: Sequence[Started], *, brief: bool = False
    ) -> list[Result | Failure]:
        """Finish the calls, and return a result or a failure for each.

        `started` holds what `start` returned for each call, or None if the call has not begun.
        `brief` calls are searching a batch for a hang, and get a shorter time limit in a worker.
        """
        if any(call.in_process for call in calls):
            self.close()
            self._pool = None
        futures = [
            future or self.start(call, brief=brief)
            for call, future in zip(calls, started, strict=True)
        ]
        try:
            if self._pool is not None:
                return [await asyncio.wrap_future(future) for future in futures if future]
        except UnsendableError as error:
            self._fall_back(error)
        finally:
            for future in filter(None, futures):
                future.cancel()
        return await self._run_in_process(calls)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    async def _run_in_process(self, calls: Sequence[RewardCall]) -> list[Result | Failure]:
        if not self.signature.is_async:
            return [await self._function(call) for call in calls]
        semaphore = self._semaphore(asyncio.get_running_loop(), self._concurrency)

        async def run_one(call: RewardCall) -> Result | Failure:
            async with semaphore:
                start = monotonic()
                with self._monitor.watching():
                    reply = await self._function(call)
                if isinstance(reply, Result):
                    self._monitor.record(monotonic() - start)
                return reply

        return await asyncio.gather(*map(run_one, calls))

    @cached_property
    def _function(self) -> RewardFunction:
        reward = self.reward
        return RewardFunction(reward.name, reward.target, reward.options, reward.timeout)

    def _usual_concurrency(self) -> int:
        if self.signature.is_async:
            return _ASYNC_CALLS
        # One worker, so that a class is built once and a batch function keeps its state.
        return 1 if self.signature.is_class or self.signature.batched else usual_workers()

    def _open_pool(self) -> None:
        reward = self.reward
        try:
            if os.name != "posix":
                raise UnsendableError("workers need Linux or macOS")
            function = pack_function(reward.target, reward.spec)
            options = pack(dict(reward.options))
        except UnsendableError as error:
            self._fall_back(error)
            return
        setup = WorkerSetup(reward.name, function, options, reward.timeout, list(sys.argv))
        self._pool = WorkerPool(
            setup, self.signature, self._concurrency, self._monitor, self._elastic
        )
        weakref.finalize(self, self._pool.close)  # On garbage collection, or when Python exits.

    def _fall_back(self, reason: UnsendableError) -> None:
        self.close()
        self._pool = None
        logging.getLogger("covey").warning(
            "The reward %r cannot be sent to a worker (%s). It runs in this process, where it "
            "cannot be killed at the time limit. Name it as file.py:name to have it load in a "
            "worker, or set its `in_process` to true.",
            self.reward.name,
            reason,
        )


class WorkerProcess:
    """The parent's handle on one reward worker, with a time limit for each call."""

    def __init__(self, remote: rpc.SocketWorker, setup: WorkerSetup) -> None:
        self.remote = remote
        self.overlapped = False
        """Whether the newest call began while another was running."""
        self._setup = setup
        self._running = 0
        self._loaded = remote.send(pickle.dumps(setup))
        self._is_ready = False

    @property
    def alive(self) -> bool:
        return not self.remote.ended.done()

    def is_idle(self) -> bool:
        return self.alive and self._loaded.done() and not self._running

    async def ready(self) -> None:
        """Wait for the worker to load its function, and raise if it could not."""
        if self._is_ready:
            return
        with suppress(rpc.WorkerLost):
            await asyncio.wrap_future(self._loaded)
        if isinstance(reply := self._unpack(self._loaded), Failure):
            name, details = self._setup.name, masked(reply.details)
            raise InputError(f"The reward {name!r} did not load. {details}")
        self._is_ready = True

    async def ask(self, call: bytes, seconds: float) -> Result | Failure:
        """Make a call in a worker that is ready. Kills the worker if no reply comes in time."""
        if self.alive:
            self.overlapped = self._running > 0
        self._running += 1
        reply = self.remote.send(call)
        waiting = asyncio.wrap_future(reply)
        try:
            await finishes(waiting, seconds)
        finally:
            waiting.cancel()
            self._running -= 1
            if is_late := not reply.done():
                self.remote.close()
        return timed_out(min(seconds, self._setup.timeout)) if is_late else self._unpack(reply)

    def is_computing(self) -> bool:
        """Whether the worker, or a process that it started, wants a CPU at this moment."""
        assert self.remote.child is not None
        try:
            parent = psutil.Process(self.remote.child.process.pid)
            family = [parent, *parent.children(recursive=True)]
            return any(member.status() == psutil.STATUS_RUNNING for member in family)
        except psutil.Error:  # One of them has just ended.
            return True

    def _unpack(self, reply: concurrent.futures.Future[bytes]) -> Result | Failure:
        """A finished call's outcome. Raises the `InputError` or `UnsendableError` that it holds."""
        try:
            outcome: worker.Reply = pickle.loads(reply.result())
        except Exception:  # The worker has ended, or has sent something that is no reply.
            self.remote.close()
            return Failure("crash", f"Its worker process {self.remote.ended.result()}.")
        if isinstance(outcome, Exception):
            raise type(outcome)(masked(str(outcome)))
        return outcome


class WorkerPool:
    """The worker processes of one reward. Any thread may call the public methods.

    Calls of a plain function have a worker each, and async calls share one. The pool runs on an
    event loop thread, so workers start and are killed on time whatever the training thread does.
    """

    def __init__(
        self,
        setup: WorkerSetup,
        signature: RewardSignature,
        concurrency: int,
        monitor: CallMonitor,
        elastic: bool,
    ) -> None:
        self._setup, self._signature, self._monitor = setup, signature, monitor
        # Fixed now, so that a worker's replacement starts as the worker did. A worker has one
        # core's share, and orders a set of strings as every other worker does.
        self._start_process = partial(
            rpc.spawn,
            setup.name,
            python_command(worker.__name__, "main"),
            cwd=Path.cwd(),
            env={"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", **os.environ},
        )
        self._async_slots = asyncio.Semaphore(concurrency)
        # An async call has a worker to itself only for a second try.
        self._size = usual_workers() if signature.is_async else concurrency
        self._slots = asyncio.Semaphore(self._size)
        self._spares = 0
        if elastic and not signature.is_async:
            self._spares = _SPARES_OF_A_CLASS if signature.is_class else _SPARES
        self._has_timed_out = self._closed = False
        self._processes: list[WorkerProcess] = []
        self._idle: list[WorkerProcess] = []
        self._shared: WorkerProcess | None = None
        self._thread = EventLoopThread("covey rewards")
        self._thread.loop.call_soon_threadsafe(self._start_workers)

    def ready(self) -> None:
        """Wait for a worker to load the function, and raise if it cannot."""
        self._thread.run(self._ready())

    def submit(self, call: bytes, *, brief: bool) -> concurrent.futures.Future[Result | Failure]:
        """Start a pickled `RewardCall`. Cancelling the future kills the call's worker."""
        run = self._run_shared if self._signature.is_async else self._run_alone
        return self._thread.submit(run(call, brief))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._thread.loop.call_soon_threadsafe(self._stop_workers)
            # Garbage collection may call this on one of the pool's threads, which cannot wait.
            thread = threading.current_thread()
            self._thread.close(wait=not (thread.daemon and thread.name.startswith("covey")))

    def _start_workers(self) -> None:
        # After an OSError, the first call meets it again and has a caller to tell.
        with suppress(OSError, asyncio.CancelledError):
            if self._signature.is_async:
                self._shared_process()
            else:
                while len(self._idle) < self._size:
                    self._idle.append(self._spawn())

    def _stop_workers(self) -> None:
        """Give idle workers a moment to exit and so to flush their files, then kill all."""
        idle = [process.remote for process in self._processes if process.is_idle()]
        for remote in idle:
            remote.ask_to_exit()
        concurrent.futures.wait([remote.ended for remote in idle], _SECONDS_TO_EXIT)
        for process in self._processes:
            process.remote.close()

    async def _ready(self) -> None:
        if self._signature.is_async:
            process = self._shared_process()
        else:
            process = self._take()
            self._idle.insert(0, process)
        await process.ready()

    async def _run_shared(self, call: bytes, brief: bool) -> Result | Failure:
        """Run an async call beside the others in the shared worker."""
        async with self._async_slots:
            process = self._shared_process()
            reply = await self._ask(process, call, self._setup.timeout + _GRACE)
            if process.alive or isinstance(reply, Result) or not process.overlapped:
                return reply
            # Any of the calls may have blocked or crashed the worker. A try alone shows which.
            return await self._run_alone(call, brief)

    async def _run_alone(self, call: bytes, brief: bool) -> Result | Failure:
        """Run a call in a worker by itself. A call that hangs gives its slot to a spare worker."""
        await self._slots.acquire()
        holds_slot = True

        async def release_slot_if_hung(process: WorkerProcess) -> None:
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
                watcher = asyncio.create_task(release_slot_if_hung(process))
                try:
                    limit = self._brief_limit() if brief else self._setup.timeout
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

    async def _ask(self, process: WorkerProcess, call: bytes, limit: float) -> Result | Failure:
        await process.ready()
        start = monotonic()
        with self._monitor.watching():
            reply = await process.ask(call, limit)
        if isinstance(reply, Result):
            self._monitor.record(monotonic() - start)
        elif reply.kind == TIME_OUT:
            self._has_timed_out = True
        return reply

    def _hangs(self, process: WorkerProcess, seconds: float) -> bool:
        """Whether a call has run so long that the calls behind it should stop waiting."""
        slow_after = self._monitor.slow_after
        if seconds < max(slow_after or 0, _NEVER_SLOW):
            return False
        if slow_after is not None or self._has_timed_out:
            return True
        # Every call may be this slow. More workers would then take CPU time from the first ones.
        return not (self._signature.is_class or process.is_computing())

    def _brief_limit(self) -> float:
        """The time limit for a part of a batch that has timed out."""
        slow_after, timeout = self._monitor.slow_after, self._setup.timeout
        enough = timeout / 3 if slow_after is None else max(slow_after, timeout / 10)
        return min(max(enough, 2 * _NEVER_SLOW), timeout)

    def _take(self) -> WorkerProcess:
        self._idle = [process for process in self._idle if process.alive]
        return self._idle.pop(0) if self._idle else self._spawn()

    def _put_back(self, process: WorkerProcess) -> None:
        if len(self._idle) >= self._size:
            process.remote.close()
        elif process.alive:
            self._idle.append(process)

    def _shared_process(self) -> WorkerProcess:
        if self._shared is None or not self._shared.alive:
            self._shared = self._spawn()
        return self._shared

    def _spawn(self) -> WorkerProcess:
        if self._closed:
            raise asyncio.CancelledError
        for dead in [process for process in self._processes if not process.alive]:
            dead.remote.close()
            self._processes.remove(dead)
        self._processes.append(WorkerProcess(self._start_process(), self._setup))
        return self._processes[-1]
