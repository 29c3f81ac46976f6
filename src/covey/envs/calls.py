"""Wait for the user's code for so long and no longer, and name what goes wrong in it."""

import asyncio
import concurrent.futures
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from covey import plugins
from covey.envs.threads import Call, new_thread
from covey.masking import masked
from covey.rewards.function import finishes
from covey.rewards.scores import HELD_UP
from covey.slow_calls import CallMonitor

TIMED_OUT = "timed out"

_INSTANT = 0.002
"""Seconds within which a call answers at once."""
_MOST_INSTANTS = 125
_PARTING = 5.0


class Fault(Exception):
    """Fails one episode. Faults of one `kind` have their `details` shown once."""

    def __init__(self, kind: str, cause: str, details: str = "") -> None:
        super().__init__(f"{kind}: {masked(cause)}")
        self.kind = kind
        self.details = details


class Patience:
    """How long the sampler stands still for a call, before it goes on without that episode.

    A call that it waits for rejoins the batch at a fixed place, which makes a run repeatable.
    Quick calls earn patience, which carries them through a busy machine's hiccups. Slow calls
    use it up, so all of them together cost the batch a quarter of a second, and what is earned.
    """

    def __init__(self) -> None:
        self._instants = _MOST_INSTANTS

    def wait(self, call: Call) -> int:
        """The instants spent. A pause of the whole process counts as one."""
        spent = 0
        while spent < self._instants and not concurrent.futures.wait([call.outcome], _INSTANT).done:
            spent += 1
        self._instants -= spent
        return spent

    def settle(self, call: Call, spent: int) -> None:
        if call.seconds < _INSTANT:
            self._instants = min(self._instants + spent + 1, _MOST_INSTANTS)


class Caller:
    """Makes one episode's calls, in turn and from one thread, as a database connection needs."""

    def __init__(
        self, patience: Patience, timeout: float, monitors: dict[str, CallMonitor] | None = None
    ) -> None:
        """`monitors` has one for each method or tool, and is shared between episodes."""
        self._monitors = {} if monitors is None else monitors
        self._patience = patience
        self._timeout = timeout
        self._calls: SimpleQueue[Call | None] | None = None

    async def __call__(
        self, what: str, function: Callable[[], Any], late: Callable[[Any], Any] | None = None
    ) -> Any:
        """Its result, or a `Fault`. `late` gets a result that comes after the waiting is over."""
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
        """For cleaning up, which gets a few seconds even when the run is being stopped."""
        call, task = self._submit(function), asyncio.current_task()
        stopping = task is not None and task.cancelling()
        try:
            await self._wait(what, call, min(self._timeout, _PARTING if stopping else math.inf))
        except asyncio.CancelledError:
            with suppress(Fault):
                await self._wait(what, call, _PARTING)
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

    def _submit(self, function: Callable[[], Any]) -> Call:
        if self._calls is None:
            self._calls = new_thread()
        self._calls.put(call := Call(function))
        return call

    async def _wait(self, what: str, call: Call, seconds: float) -> None:
        if what not in self._monitors:
            self._monitors[what] = CallMonitor(f"the environment ({what})", self._timeout)
        monitor, spent = self._monitors[what], self._patience.wait(call)
        if not call.outcome.done():
            outcome = asyncio.wrap_future(call.outcome)
            try:
                with monitor.watching():
                    while not await finishes(outcome, seconds):
                        if not call.rescue():
                            raise await _time_out(what, call, seconds)
            finally:
                outcome.cancel()  # A late answer must not reach an event loop that has closed.
        monitor.record(call.seconds)
        self._patience.settle(call, spent)


async def _time_out(what: str, call: Call, seconds: float) -> Fault:
    if await call.is_held_up():
        return Fault(HELD_UP, f"another episode's call blocked the event loop during {what}")
    cause = f"no answer in {seconds:g} s. If it needs longer, raise env_timeout"
    return Fault(f"{what} {TIMED_OUT}", cause)


def then(result: Any, convert: Callable[[Any], Any]) -> Any:
    """`convert(result)`, or if the result is still to be awaited, an awaitable of that."""

    async def later() -> Any:
        return convert(await result)

    return later() if inspect.isawaitable(result) else convert(result)


def _result(what: str, call: Call) -> Any:
    value, error = call.outcome.result()
    if error is None:
        return value
    if isinstance(error, Fault):
        raise error
    raise Fault(f"{what} raised {type(error).__name__}", _first_line(error), plugins.explain(error))


def _first_line(error: BaseException) -> str:
    try:
        return masked(str(error)).strip().partition("\n")[0][:200] or "no message"
    except Exception:
        return "no message"
