"""Requests that are answered later: each runs once, and a training client's run in order."""

import asyncio
import json
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError, RunError
from covey.serve.refusals import Busy, Gone, shortened

Result = bytes | dict[str, Any]
"""Protobuf, or JSON."""
Work = Callable[[], Coroutine[Any, Any, Result]]

_OVERHEAD = 16_384
"""Bytes that any request or reply counts for, which bounds their number too."""
GAP_SECONDS = 5.0
UNPOLLED_SECONDS = 60.0
"""The SDK pauses for at most 30 seconds between polls. After this long, its process is gone."""


@dataclass(frozen=True)
class Reply:
    body: bytes
    media_type: str


class Futures:
    def __init__(self, room: int) -> None:
        """`room` is in bytes: for the requests that wait, and again for the replies."""
        self._room = room
        self._pending: dict[str, asyncio.Task[Reply]] = {}
        self._pending_bytes = 0
        self._replies: OrderedDict[str, Reply] = OrderedDict()
        self._fetched: OrderedDict[str, Reply] = OrderedDict()
        """These are forgotten first."""
        self._reply_bytes = 0
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        """Of the pending requests that are expendable."""

    def submit(
        self, request_id: str, size: int, start: Work, *, expendable: bool = False
    ) -> dict[str, Any]:
        """Calls `start` now, unless this request has been seen before.

        Work that is `expendable` changes nothing, and is cancelled once nobody waits for it.
        """
        if not any(request_id in each for each in (self._pending, self._replies, self._fetched)):
            size += _OVERHEAD
            if self._pending and self._pending_bytes + size > self._room:
                raise Busy("The server's queue is full. Try again soon.")
            task = self._pending[request_id] = asyncio.create_task(_answer(start()))
            self._pending_bytes += size
            task.add_done_callback(lambda _: self._finished(request_id, size))
            if expendable:
                self._cancel_in(UNPOLLED_SECONDS, request_id)
        return {"request_id": request_id}

    async def retrieve(self, request_id: str, seconds: float) -> Reply | None:
        """None if it is not ready in time."""
        if request_id in self._deadlines:
            self._cancel_in(seconds + UNPOLLED_SECONDS, request_id)
        if task := self._pending.get(request_id):
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                return None
        if reply := self._replies.pop(request_id, None):
            self._fetched[request_id] = reply  # The answer may yet be lost on its way.
        if task and not task.cancelled():
            return task.result()
        if request_id not in self._fetched:
            raise Gone("The server has no such result: it has restarted, or let go of it.")
        return self._fetched[request_id]

    def cancel(self, request_id: str) -> None:
        """Only if it is expendable."""
        if request_id in self._deadlines:
            self._pending[request_id].cancel()

    def abandon(self, prefix: str) -> None:
        """Nobody will ask for the requests whose ids start like this."""
        for request_id in self._deadlines:
            if request_id.startswith(prefix):
                self.cancel(request_id)
        for replies in (self._replies, self._fetched):
            for request_id in [each for each in replies if each.startswith(prefix)]:
                self._reply_bytes -= len(replies.pop(request_id).body) + _OVERHEAD

    def _cancel_in(self, seconds: float, request_id: str) -> None:
        if earlier := self._deadlines.get(request_id):
            earlier.cancel()
        later = asyncio.get_running_loop().call_later
        self._deadlines[request_id] = later(seconds, self.cancel, request_id)

    def _finished(self, request_id: str, size: int) -> None:
        if deadline := self._deadlines.pop(request_id, None):
            deadline.cancel()
        task = self._pending.pop(request_id)
        self._pending_bytes -= size
        if task.cancelled():
            return
        reply = task.result()
        self._reply_bytes += len(reply.body) + _OVERHEAD
        while self._reply_bytes > self._room and (oldest := self._fetched or self._replies):
            self._reply_bytes -= len(oldest.popitem(last=False)[1].body) + _OVERHEAD
        self._replies[request_id] = reply


async def _answer(work: Awaitable[Result]) -> Reply:
    try:
        result = await work
    except InputError as error:
        result = {"error": shortened(str(error)), "category": "user"}
    except Exception as error:
        expected = isinstance(error, RunError | OSError)
        logging.getLogger("covey").error("A request failed: %s", error, exc_info=not expected)
        result = {"error": f"{type(error).__name__}: {error}", "category": "server"}
    if isinstance(result, bytes):
        return Reply(result, "application/x-protobuf")
    return Reply(json.dumps(result).encode(), "application/json")


class Order:
    """Runs one training client's requests by their numbers, which count from 1.

    The SDK spends a number even on a request that it fails to send, so one that does not come
    within `GAP_SECONDS` of its time is passed over for good.
    """

    def __init__(self) -> None:
        self._next = 1
        self._waiting: dict[int, asyncio.Event] = {}
        self._running = False
        self._timer: asyncio.TimerHandle | None = None

    def queue(self, number: int, work: Work) -> Coroutine[Any, Any, Result]:
        if number < self._next:
            raise InputError(f"Request {number} has had its turn, and will not run again.")
        called = self._waiting[number] = asyncio.Event()
        self._advance()

        async def run() -> Result:
            await called.wait()
            try:
                return await work()
            finally:
                self._running = False
                self._advance()

        return run()

    def _advance(self, *, skip: bool = False) -> None:
        if self._running or not self._waiting:
            return
        if skip:
            self._next = min(self._waiting)
        if self._next in self._waiting:
            if self._timer:
                self._timer.cancel()
            self._running, self._timer = True, None
            self._waiting.pop(self._next).set()
            self._next += 1
        elif not self._timer:
            later = asyncio.get_running_loop().call_later
            self._timer = later(GAP_SECONDS, lambda: self._advance(skip=True))
