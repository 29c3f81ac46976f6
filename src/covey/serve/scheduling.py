"""When each request runs: only once, in its training client's order, and in turn on the engine."""

import asyncio
import json
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from covey.errors import InputError, RunError
from covey.runtime.event_loop import EventLoopThread
from covey.serve.limits import StatusError, safe_message

T = TypeVar("T")
Json = dict[str, Any]
Result = bytes | Json
"""A request's result, as serialized protobuf or as JSON."""
Work = Callable[[], Coroutine[Any, Any, Result]]

GAP_SECONDS = 5.0
UNPOLLED_SECONDS = 60.0
"""The SDK pauses for at most 30 seconds between polls. After this long, its process is gone."""
_OVERHEAD_BYTES = 16_384
"""Added to the size of every request and reply, which bounds their number too."""
# Requests that a client makes at once arrive one by one, so a batch waits until arrivals pause.
_BATCH_WAIT_SECONDS = 0.025
_MAX_BATCH_WAITS = 20


@dataclass(frozen=True)
class Reply:
    """A finished request's result or error, encoded for HTTP."""

    body: bytes
    media_type: str


class Futures:
    """Runs each request once, and keeps its reply for the SDK to poll.

    `max_bytes` bounds the pending requests, and separately the replies that are kept.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._pending: dict[str, asyncio.Task[Reply]] = {}
        self._pending_bytes = 0
        self._replies: OrderedDict[str, Reply] = OrderedDict()
        self._fetched: OrderedDict[str, Reply] = OrderedDict()
        """Replies that were sent, but may have been lost on the way. They are evicted first."""
        self._reply_bytes = 0
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        """The timer that will cancel each pending request that is cancellable."""

    def submit(self, request_id: str, size: int, start: Work, *, cancellable: bool = False) -> Json:
        """Call `start` now, unless this request has been seen before. `size` is in bytes.

        Work that is `cancellable` changes no state, and is cancelled once nobody polls for it.
        """
        if not any(request_id in seen for seen in (self._pending, self._replies, self._fetched)):
            size += _OVERHEAD_BYTES
            if self._pending and self._pending_bytes + size > self._max_bytes:
                raise StatusError(429, "The server's queue is full. Try again soon.")
            task = self._pending[request_id] = asyncio.create_task(_reply_to(start()))
            self._pending_bytes += size
            task.add_done_callback(lambda _: self._on_done(request_id, size))
            if cancellable:
                self._cancel_in(UNPOLLED_SECONDS, request_id)
        return {"request_id": request_id}

    async def retrieve(self, request_id: str, seconds: float) -> Reply | None:
        """Wait up to `seconds` for a request's reply. Returns None if it is not ready by then."""
        if request_id in self._deadlines:
            self._cancel_in(seconds + UNPOLLED_SECONDS, request_id)
        if task := self._pending.get(request_id):
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                return None
        if reply := self._replies.pop(request_id, None):
            self._fetched[request_id] = reply
        if task and not task.cancelled():
            return task.result()
        if request_id not in self._fetched:
            message = "The server has no such result: it has restarted, or let go of it."
            raise StatusError(410, message)
        return self._fetched[request_id]

    def cancel(self, request_id: str) -> None:
        """Cancel a pending request, if it is cancellable."""
        if request_id in self._deadlines:
            self._pending[request_id].cancel()

    def abandon(self, prefix: str) -> None:
        """Cancel the requests whose ids start with `prefix`, and drop their replies."""
        for request_id in self._deadlines:
            if request_id.startswith(prefix):
                self.cancel(request_id)
        for replies in (self._replies, self._fetched):
            for request_id in [key for key in replies if key.startswith(prefix)]:
                self._reply_bytes -= len(replies.pop(request_id).body) + _OVERHEAD_BYTES

    def _cancel_in(self, seconds: float, request_id: str) -> None:
        if earlier := self._deadlines.get(request_id):
            earlier.cancel()
        loop = asyncio.get_running_loop()
        self._deadlines[request_id] = loop.call_later(seconds, self.cancel, request_id)

    def _on_done(self, request_id: str, size: int) -> None:
        """Keep a finished request's reply, and evict older replies to make room for it."""
        if deadline := self._deadlines.pop(request_id, None):
            deadline.cancel()
        task = self._pending.pop(request_id)
        self._pending_bytes -= size
        if task.cancelled():
            return
        reply = task.result()
        self._reply_bytes += len(reply.body) + _OVERHEAD_BYTES
        while self._reply_bytes > self._max_bytes and (oldest := self._fetched or self._replies):
            self._reply_bytes -= len(oldest.popitem(last=False)[1].body) + _OVERHEAD_BYTES
        self._replies[request_id] = reply


async def _reply_to(work: Awaitable[Result]) -> Reply:
    try:
        result = await work
    except InputError as error:
        result = {"error": safe_message(str(error)), "category": "user"}
    except Exception as error:
        expected = isinstance(error, RunError | OSError)
        logging.getLogger("covey").error("A request failed: %s", error, exc_info=not expected)
        result = {"error": f"{type(error).__name__}: {error}", "category": "server"}
    if isinstance(result, bytes):
        return Reply(result, "application/x-protobuf")
    return Reply(json.dumps(result).encode(), "application/json")


class Sequencer:
    """Runs one training client's requests in the order of their `seq_id`, which counts from 1.

    The SDK uses up a `seq_id` even for a request that it fails to send. So a `seq_id` that holds
    up later ones for `GAP_SECONDS` is skipped for good.
    """

    def __init__(self) -> None:
        self._next = 1
        self._waiting: dict[int, asyncio.Event] = {}
        self._running = False
        self._timer: asyncio.TimerHandle | None = None

    def enqueue(self, seq_id: int, work: Work) -> Coroutine[Any, Any, Result]:
        """Take a place in the queue now, and return a coroutine that does `work` in its turn."""
        if seq_id < self._next:
            raise InputError(f"Request {seq_id} has had its turn, and will not run again.")
        ready = self._waiting[seq_id] = asyncio.Event()
        self._advance()

        async def run() -> Result:
            await ready.wait()
            try:
                return await work()
            finally:
                self._running = False
                self._advance()

        return run()

    def _advance(self, skip_gap: bool = False) -> None:
        """Release the next request if it has arrived, and otherwise start timing the gap."""
        if self._running or not self._waiting:
            return
        if skip_gap:
            self._next = min(self._waiting)
        if self._next in self._waiting:
            if self._timer:
                self._timer.cancel()
            self._running, self._timer = True, None
            self._waiting.pop(self._next).set()
            self._next += 1
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(GAP_SECONDS, self._advance, True)


@dataclass(eq=False)
class _EngineTurn:
    """The requests that use the engine at the same time. A turn with no key has only one."""

    key: Hashable | None
    members: int = 0
    started: asyncio.Event = field(default_factory=asyncio.Event)


class EngineThread:
    """Runs all work on the model in one thread, first come first served.

    Work takes turns, since each turn may use all of the memory.
    """

    def __init__(self) -> None:
        self._turns: list[_EngineTurn] = []
        self._thread = EventLoopThread("covey-engine")

    async def run_alone(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on the engine's thread, while nothing else runs there."""

        async def call() -> T:
            return function(*arguments)

        return await self.run_batched(None, call)

    async def run_batched(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a coroutine on the engine's thread, beside others with the same key (unless None)."""
        turns = self._turns
        # A turn in progress takes newcomers only while it keeps nobody waiting.
        joinable = turns[1:] if len(turns) > 1 and turns[0].started.is_set() else turns
        turn = next((other for other in joinable if key is not None and other.key == key), None)
        if turn is None:
            turns.append(turn := _EngineTurn(key))
            if len(turns) == 1:
                self._start(turn)
        turn.members += 1
        try:
            await turn.started.wait()
            return await asyncio.wrap_future(self._thread.submit(work()))
        finally:
            turn.members -= 1
            if not turn.members:
                was_first = turn is turns[0]
                turns.remove(turn)
                if was_first and turns:
                    self._start(turns[0])

    def close(self) -> None:
        self._thread.close()

    def _start(self, turn: _EngineTurn, members_before: int = -1, waits: int = 0) -> None:
        """Start a turn, once new members have stopped arriving."""
        if turn.key is None or turn.members == members_before or waits == _MAX_BATCH_WAITS:
            turn.started.set()
        else:
            loop = asyncio.get_running_loop()
            loop.call_later(_BATCH_WAIT_SECONDS, self._start, turn, turn.members, waits + 1)
