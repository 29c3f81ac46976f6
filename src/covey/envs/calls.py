"""Call a user's environment, tools or agent off the sampler's thread. A failure is an `EnvError`.

Plain code runs on its episode's thread, and async code on one shared event loop. All are daemon
threads, so a call that never returns does not keep the process alive.
"""

import asyncio
import concurrent.futures
import ctypes
import inspect
import math
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread, get_ident
from time import perf_counter
from typing import Any

from covey.rewards.failures import HELD_UP
from covey.rewards.function import finishes
from covey.runtime import plugins
from covey.runtime.credentials import masked
from covey.runtime.event_loop import EventLoopThread
from covey.runtime.notices import CallMonitor

TIMED_OUT = "timed out"

_INSTANT = 0.002
"""The unit of `WaitBudget`, in seconds. A call that takes less counts as instant."""
_MOST_INSTANTS = 125
_CLEAN_UP_SECONDS = 5.0
"""Seconds that cleaning up may take while the run is being stopped."""
_BLOCKED_SECONDS = 0.05
"""A task that keeps the event loop for this long is taken to block it."""
_INTERRUPT_SECONDS = 0.5
"""How long an interrupted task gets to let go of the event loop."""


class ThreadedCall:
    """One call of the user's code. If it returns an awaitable, the shared loop awaits that."""

    def __init__(
        self, function: Callable[[], Any], own_loop: EventLoopThread | None = None
    ) -> None:
        """`own_loop` takes the shared loop's place, for this call alone."""
        self.outcome: concurrent.futures.Future[tuple[Any, BaseException | None]]
        self.outcome = concurrent.futures.Future()
        self.outcome.set_running_or_notify_cancel()  # So that a waiter cannot cancel it.
        self.seconds = 0.0
        """The time spent in the user's code, as opposed to waiting for a core."""
        self._function = function
        self._own_loop = own_loop
        self._claimed = Lock()
        self._running_on: Callable[[], int | None] = lambda: None
        self._queued: tuple[Awaitable[Any], EventLoopThread] | None = None
        self._task: concurrent.futures.Future[None] | None = None

    def start(self) -> None:
        """Make the call on a new thread."""
        _start_daemon(self.run)

    def run(self) -> None:
        """Make the call on this thread. `outcome` gets the value and the exception, if any."""
        value, error, began, thread = None, None, perf_counter(), get_ident()
        self._running_on = lambda: thread
        try:
            value = self._function()
        except BaseException as raised:
            error = raised
        self._running_on = lambda: None
        self.seconds = perf_counter() - began
        if inspect.isawaitable(value):
            self._queue(value, self._own_loop or _LOOP.current())
        else:
            self.outcome.set_result((value, error))

    def move_to_new_loop(self) -> bool:
        """Move a call that a blocked event loop has never begun. Returns whether it was moved."""
        if self._queued is None or self._claimed.locked():
            return False
        awaitable, blocked = self._queued
        self._queue(awaitable, _LOOP.current(other_than=blocked))
        return True

    def own_running_task(self) -> asyncio.Task[Any] | None:
        """The task that the event loop is running now, if it is known to be this call's."""
        return self._running_task() if self._own_loop or self._running_on() else None

    async def blocker(self) -> asyncio.Task[Any] | None:
        """The task, other than this call's, that blocks the shared loop and holds this call up."""
        if (task := self._running_task()) is None or self.own_running_task():
            return None
        await asyncio.sleep(_BLOCKED_SECONDS)
        return task if self._running_task() is task else None

    async def unblock(self, task: asyncio.Task[Any]) -> bool:
        """Interrupt a task that blocks this call's loop, and return whether it let go.

        Code that waits in a system call does not. Later calls then get a new shared loop.
        """
        assert self._queued is not None
        if self._running_task() is task:
            _raise_exit_in(self._queued[1].thread_id)
            await asyncio.sleep(_INTERRUPT_SECONDS)
        if self._running_task() is not task:
            return True
        _LOOP.current(other_than=self._queued[1])
        return False

    def afterwards(self, function: Callable[[Any], Any]) -> None:
        """Pass the result to `function` whenever it comes, on a thread that nobody waits for."""
        follower = ThreadedCall(lambda: function(self.outcome.result()[0]))
        self.outcome.add_done_callback(lambda _: follower.start())

    def interrupt(self) -> None:
        """Raise `SystemExit` in the call, since code that spins would slow the sampler for good."""
        if not self.outcome.done() and (thread := self._running_on()) is not None:
            _raise_exit_in(thread)

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _running_task(self) -> asyncio.Task[Any] | None:
        return None if self._queued is None else asyncio.current_task(self._queued[1].loop)

    def _queue(self, awaitable: Awaitable[Any], loop: EventLoopThread) -> None:
        self._queued = awaitable, loop
        self._task = loop.submit(self._finish(awaitable))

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


class _DaemonExecutor(concurrent.futures.ThreadPoolExecutor):
    """Runs each `asyncio.to_thread` on a new thread, since calls that hang would use up a pool."""

    def submit(
        self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)

        _start_daemon(run)
        return future


def new_call_loop() -> EventLoopThread:
    """Start an event loop for the user's async code."""
    thread = EventLoopThread("covey-env")
    thread.loop.set_default_executor(_DaemonExecutor())
    return thread


class _SharedLoop:
    """The event loop of all async calls, since a client binds to the first loop that it runs on."""

    def __init__(self) -> None:
        self._loop: EventLoopThread | None = None
        self._lock = Lock()

    def current(self, other_than: EventLoopThread | None = None) -> EventLoopThread:
        """The loop. If it is `other_than`, which is blocked, a new loop takes its place."""
        with self._lock:
            if self._loop is None or self._loop is other_than:
                self._loop = new_call_loop()
            return self._loop


_LOOP = _SharedLoop()


def _new_call_thread() -> SimpleQueue[ThreadedCall | None]:
    """Start a thread that makes the calls put in the returned queue, until None comes."""
    calls: SimpleQueue[ThreadedCall | None] = SimpleQueue()

    def serve() -> None:
        while call := calls.get():
            call.run()

    _start_daemon(serve)
    return calls


def _start_daemon(function: Callable[[], None]) -> None:
    Thread(target=function, name="covey-env", daemon=True).start()


def _raise_exit_in(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


class EnvError(Exception):
    """A failure of the user's code that ends one episode. `details` are shown once per `kind`."""

    def __init__(self, kind: str, cause: str, details: str = "") -> None:
        super().__init__(f"{kind}: {masked(cause)}")
        self.kind = kind
        self.details = details


class WaitBudget:
    """How long the sampler may block on a call, before it goes on without that call's episode.

    An episode that is waited for rejoins the batch at a fixed place, which makes a run repeatable.
    Quick calls refill the budget, which carries them through a busy machine's pauses. Slow calls
    use it up, so together they cost the batch a quarter of a second, plus what has been refilled.
    """

    def __init__(self) -> None:
        self._instants = _MOST_INSTANTS

    def wait(self, call: ThreadedCall) -> int:
        """Block for the call, and return the instants spent. A pause of the process counts as 1."""
        spent = 0
        while spent < self._instants and not concurrent.futures.wait([call.outcome], _INSTANT).done:
            spent += 1
        self._instants -= spent
        return spent

    def settle(self, call: ThreadedCall, spent: int) -> None:
        """Once a call has ended: if it was quick, refund what it cost, and one instant more."""
        if call.seconds < _INSTANT:
            self._instants = min(self._instants + spent + 1, _MOST_INSTANTS)


class Caller:
    """Makes one episode's calls, in turn and from one thread, as a database connection needs."""

    def __init__(
        self,
        wait_budget: WaitBudget,
        timeout: float,
        monitors: dict[str, CallMonitor] | None = None,
    ) -> None:
        """`monitors` has one for each method or tool, and is shared between episodes."""
        self._monitors = {} if monitors is None else monitors
        self._wait_budget = wait_budget
        self._timeout = timeout
        self._calls: SimpleQueue[ThreadedCall | None] | None = None

    async def __call__(
        self, what: str, function: Callable[[], Any], late: Callable[[Any], Any] | None = None
    ) -> Any:
        """Return the function's result, or raise `EnvError`. `what` names the call in messages.

        `late` gets a result that comes after the waiting is over.
        """
        call = self._submit(function)
        try:
            await self._wait(what, call, self._timeout)
        except BaseException:
            if late:
                call.afterwards(late)
            else:
                call.interrupt()
            call.cancel()
            self.release()  # The thread may never come back, and `close` is still to be called.
            raise
        return _result(what, call)

    async def to_the_end(self, what: str, function: Callable[[], Any]) -> None:
        """Make a call that cleans up. It gets a few seconds even when the run is being stopped."""
        call, task = self._submit(function), asyncio.current_task()
        stopping = task is not None and task.cancelling()
        try:
            await self._wait(
                what, call, min(self._timeout, _CLEAN_UP_SECONDS if stopping else math.inf)
            )
        except asyncio.CancelledError:
            with suppress(EnvError):
                await self._wait(what, call, _CLEAN_UP_SECONDS)
            raise
        finally:
            call.interrupt()
            call.cancel()
        _result(what, call)

    def release(self) -> None:
        """Let the thread end. A further call gets a new one."""
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None

    def _submit(self, function: Callable[[], Any]) -> ThreadedCall:
        if self._calls is None:
            self._calls = _new_call_thread()
            # A caller that is kept for a later episode may never be released.
            weakref.finalize(self, self._calls.put, None)
        self._calls.put(call := ThreadedCall(function))
        return call

    async def _wait(self, what: str, call: ThreadedCall, seconds: float) -> None:
        if what not in self._monitors:
            self._monitors[what] = CallMonitor(f"the environment ({what})", self._timeout)
        monitor, spent = self._monitors[what], self._wait_budget.wait(call)
        if not call.outcome.done():
            outcome = asyncio.wrap_future(call.outcome)
            try:
                with monitor.watching():
                    while not await finishes(outcome, seconds):
                        if not call.move_to_new_loop():
                            raise await _time_out(what, call, seconds)
            finally:
                outcome.cancel()  # A late answer must not reach an event loop that has closed.
        monitor.record(call.seconds)
        self._wait_budget.settle(call, spent)


async def _time_out(what: str, call: ThreadedCall, seconds: float) -> EnvError:
    if await call.blocker():
        return EnvError(HELD_UP, f"another episode's call blocked the event loop during {what}")
    cause = f"no answer in {seconds:g} s. If it needs longer, raise env_timeout"
    return EnvError(f"{what} {TIMED_OUT}", cause)


def then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert(result)`, or if the result is still to be awaited, an awaitable of that."""

    async def later() -> Any:
        return convert(await result)

    return later() if inspect.isawaitable(result) else convert(result)


def _result(what: str, call: ThreadedCall) -> Any:
    value, error = call.outcome.result()
    if error is None:
        return value
    raise as_env_error(what, error)


def as_env_error(what: str, error: BaseException, secrets: Sequence[str] = ()) -> EnvError:
    """Describe an exception that the call `what` raised, without any of the `secrets`."""
    if isinstance(error, EnvError):
        return error
    details = masked(plugins.explain(error), secrets)
    return EnvError(f"{what} raised {type(error).__name__}", _first_line(error, secrets), details)


def _first_line(error: BaseException, secrets: Sequence[str]) -> str:
    try:
        return masked(str(error), secrets).strip().partition("\n")[0][:200] or "no message"
    except Exception:
        return "no message"
