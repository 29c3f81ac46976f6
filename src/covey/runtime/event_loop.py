"""Run coroutines from ordinary code: on a background thread, or on the calling thread.

Both classes keep one event loop for their whole life, since an async client binds to the first
loop that it runs on.
"""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from covey.runtime import signals

T = TypeVar("T")

POLL_SECONDS = 0.1
"""How often code that is waiting checks for a request to stop."""


class EventLoopThread:
    """An event loop that runs on a daemon thread, and takes coroutines from any other thread."""

    def __init__(self, name: str = "covey") -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    @property
    def thread_id(self) -> int:
        assert self._thread.ident is not None
        return self._thread.ident

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start the coroutine on the loop. Cancelling the future cancels the coroutine."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run the coroutine on the loop, and wait for its result."""
        return self.submit(coroutine).result()

    def close(self, *, wait: bool = True) -> None:
        """Cancel the remaining tasks, and close the loop once they have ended."""
        with suppress(RuntimeError):  # The loop is closed already.
            self.loop.call_soon_threadsafe(self.loop.stop)
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        while True:
            # asyncio lets these out of the loop from any task. They end that task and no other.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
                break
        self.loop.run_until_complete(cancel_other_tasks())
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()


class BlockingLoop:
    """An event loop that runs on the calling thread, for as long as one coroutine takes.

    The sampler runs here and not on an `EventLoopThread`: the order of its work is then repeatable,
    signals reach it, and torch needs no second OpenMP team. Any thread may call the loop, one at a
    time. A request to stop (see `signals`) cancels the coroutine.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="covey")
        self._cancelling = False

    def __call__(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run the coroutine, and return its result."""
        task = self._loop.create_task(coroutine)
        self._cancel_on_request(task)
        try:
            return self._run_until_complete(task)
        finally:
            # After a failure or Ctrl-C, no task may live on into the next call.
            if self._loop.is_running():
                self._loop.call_soon_threadsafe(task.cancel)
            self._run_until_complete(cancel_other_tasks())
            # Also after a result: the same signal may have killed the workers that gave it.
            signals.check()

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Make another thread's calls raise `asyncio.CancelledError` while the block runs."""
        self._cancelling = True
        try:
            yield
        finally:
            self._cancelling = False

    def close(self) -> None:
        self._thread.shutdown()
        if not self._loop.is_running():  # A second Ctrl-C can leave a thread behind in the loop.
            self._loop.close()

    def _cancel_on_request(self, task: asyncio.Task[Any]) -> None:
        if self._cancelling or signals.requested():
            task.cancel()
        elif not task.done():
            self._loop.call_later(POLL_SECONDS, self._cancel_on_request, task)

    def _run_until_complete(self, work: Awaitable[T]) -> T:
        if not _inside_event_loop():
            return self._loop.run_until_complete(work)
        # A notebook's thread already runs a loop, and loops cannot nest.
        return self._thread.submit(self._loop.run_until_complete, work).result()


async def cancel_other_tasks() -> None:
    """Cancel every other task of the running loop, and wait for them to end."""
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
