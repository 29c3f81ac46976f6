"""Where the user's code runs: plain code on its episode's thread, async code on one shared loop.

All are daemon threads, so a call that never returns does not keep the process alive.
"""

import asyncio
import concurrent.futures
import ctypes
import inspect
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from threading import Lock, Thread, get_ident
from time import perf_counter
from typing import Any

_BLOCKED_SECONDS = 0.05
"""A task that keeps the event loop for this long is taken to block it."""


class Call:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.outcome: concurrent.futures.Future[tuple[Any, BaseException | None]]
        self.outcome = concurrent.futures.Future()
        self.outcome.set_running_or_notify_cancel()  # So that a waiter cannot cancel it.
        self.seconds = 0.0
        """Spent in the user's code, as opposed to waiting for a core."""
        self._function = function
        self._claimed = Lock()
        self._running_on: Callable[[], int | None] = lambda: None
        self._queued: tuple[Awaitable[Any], asyncio.AbstractEventLoop] | None = None
        self._task: concurrent.futures.Future[None] | None = None

    def run(self) -> None:
        value, error, began, thread = None, None, perf_counter(), get_ident()
        self._running_on = lambda: thread
        try:
            value = self._function()
        except BaseException as raised:
            error = raised
        self._running_on = lambda: None
        self.seconds = perf_counter() - began
        if inspect.isawaitable(value):
            self._queue(value, _LOOP.current())
        else:
            self.outcome.set_result((value, error))

    def rescue(self) -> bool:
        """If this never began, because another call blocks the event loop, move it to a new one."""
        if self._queued is None or self._claimed.locked():
            return False
        awaitable, blocked = self._queued
        self._queue(awaitable, _LOOP.current(other_than=blocked))
        return True

    async def is_held_up(self) -> bool:
        """Whether this call cannot go on because another call blocks the event loop."""
        if self._queued is None or self._running_on() is not None:
            return False
        loop = self._queued[1]
        blocker = asyncio.current_task(loop)
        await asyncio.sleep(_BLOCKED_SECONDS if blocker else 0)
        return blocker is not None and asyncio.current_task(loop) is blocker

    def afterwards(self, function: Callable[[Any], Any]) -> None:
        """Call it with the result whenever that comes, with nobody waiting."""
        follower = Call(lambda: function(self.outcome.result()[0]))
        self.outcome.add_done_callback(lambda _: _start(follower.run))

    def interrupt(self) -> None:
        """Code that spins would compete with the sampler for the interpreter until the run ends."""
        if not self.outcome.done() and (thread := self._running_on()) is not None:
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _queue(self, awaitable: Awaitable[Any], loop: asyncio.AbstractEventLoop) -> None:
        self._queued = awaitable, loop
        self._task = asyncio.run_coroutine_threadsafe(self._finish(awaitable), loop)

    async def _finish(self, awaitable: Awaitable[Any]) -> None:
        if not self._claimed.acquire(blocking=False):
            return
        value, error, began, thread = None, None, perf_counter(), get_ident()
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        self._running_on = lambda: thread if asyncio.current_task(loop) is task else None
        try:
            value = await awaitable
        except BaseException as raised:
            error = raised
        self.seconds += perf_counter() - began
        self.outcome.set_result((value, error))


class _SharedLoop:
    """One for the process, since an async client binds to the first loop that it runs on."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = Lock()

    def current(
        self, other_than: asyncio.AbstractEventLoop | None = None
    ) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None or self._loop is other_than:
                self._loop = asyncio.new_event_loop()
                _start(self._loop.run_forever)
            return self._loop


_LOOP = _SharedLoop()


def new_thread() -> SimpleQueue[Call | None]:
    """It makes the calls that are put in this queue, until None comes."""
    calls: SimpleQueue[Call | None] = SimpleQueue()

    def serve() -> None:
        while call := calls.get():
            call.run()

    _start(serve)
    return calls


def _start(function: Callable[[], None]) -> None:
    Thread(target=function, name="covey-env", daemon=True).start()
