"""Wait for a coroutine from ordinary code."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from covey.runtime import signals

T = TypeVar("T")

GLANCE_SECONDS = 0.1
"""How often whoever waits looks for a request to stop."""


class Waiter:
    """Runs coroutines on one lasting event loop, since async clients bind to their first loop.

    Any thread may call it, one at a time. A request to stop cancels the coroutine.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="covey")
        self._cancelling = False

    def __call__(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = self._loop.create_task(coroutine)
        self._watch(task)
        try:
            return self._drive(task)
        finally:
            # After a failure or Ctrl-C, nothing may live on into the next call.
            if self._loop.is_running():
                self._loop.call_soon_threadsafe(task.cancel)
            self._drive(_cancel_others())
            # Also after a result: the same signal may have killed the workers that gave it.
            signals.check()

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Meanwhile, another thread's calls raise `asyncio.CancelledError`."""
        self._cancelling = True
        try:
            yield
        finally:
            self._cancelling = False

    def close(self) -> None:
        self._thread.shutdown()
        if not self._loop.is_running():  # A second Ctrl-C can leave a thread behind in it.
            self._loop.close()

    def _watch(self, task: asyncio.Task[Any]) -> None:
        if self._cancelling or signals.requested():
            task.cancel()
        elif not task.done():
            self._loop.call_later(GLANCE_SECONDS, self._watch, task)

    def _drive(self, work: Awaitable[T]) -> T:
        if not _inside_event_loop():
            return self._loop.run_until_complete(work)
        # A notebook's thread already runs a loop, and loops cannot nest.
        return self._thread.submit(self._loop.run_until_complete, work).result()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def _inside_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
