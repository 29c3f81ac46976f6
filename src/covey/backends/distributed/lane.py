"""In a worker: a built-in sampler, with calls that are handed in and collected in bulk."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from covey.contracts import Sampler
from covey.runtime import rpc

# An empty reply tells the driver that this worker is only slow.
_SECONDS_BETWEEN_REPLIES = 1


class RequestQueue:
    def __init__(self) -> None:
        self.sampler: Sampler | None = None
        self._running: dict[int, asyncio.Task[None]] = {}
        self._results: dict[int, Any] = {}
        self._news = asyncio.Event()

    def add(self, calls: Mapping[int, tuple[Any, ...]]) -> None:
        """Calls that come together are batched together, as in one process."""
        for ticket, (method, *arguments) in calls.items():
            self._running[ticket] = asyncio.create_task(self._run(ticket, method, arguments))

    async def collect(self, settled: Iterable[int]) -> dict[int, Any]:
        """Results and exceptions. Each is kept until it is settled, in case nobody was waiting."""
        self.forget(settled)
        if not self._results:
            self._news.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _SECONDS_BETWEEN_REPLIES)
        return self._results

    def forget(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            self._results.pop(ticket, None)
            if task := self._running.pop(ticket, None):
                task.cancel()

    async def clear(self) -> None:
        """Abandon what is left of earlier work, before the sampler or its weights change."""
        running = list(self._running.values())
        self.forget([*self._running, *self._results])
        await asyncio.gather(*running, return_exceptions=True)

    async def _run(self, ticket: int, method: str, arguments: list[Any]) -> None:
        try:
            self._results[ticket] = await getattr(self.sampler, method)(*arguments)
        except Exception as error:
            self._results[ticket] = rpc.picklable_error(error)
        self._running.pop(ticket, None)
        self._news.set()
