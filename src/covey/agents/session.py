"""One episode's access to the endpoint: its key, and its requests on the sampler's event loop."""

import asyncio
import secrets
from concurrent.futures import Future
from time import monotonic

from covey.agents.protocol import ChatReply, ChatRequest, Complete, RequestError
from covey.agents.retries import Retries


class Session:
    """Passes requests from the endpoint's thread to the event loop that created the session."""

    def __init__(self, complete: Complete) -> None:
        self.key = f"sk-covey-{secrets.token_hex(24)}"
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()  # So that a waiter cannot cancel it.
        self._loop = asyncio.get_running_loop()
        self.sampler_error: asyncio.Future[Exception] = self._loop.create_future()
        """What `complete` raised, other than a refusal. It fails the run, not just the episode."""
        self.retries = Retries()
        self._complete = complete
        self._pending: set[asyncio.Task[list[ChatReply]]] = set()
        self._idle_since = monotonic()
        self._idle_before = 0.0

    @property
    def idle_seconds(self) -> float:
        """The time so far in which the agent had no request pending."""
        return self._idle_before + (0 if self._pending else monotonic() - self._idle_since)

    def submit(self, request: ChatRequest) -> Future[list[ChatReply]]:
        """Start sampling replies, from any thread. Cancelling the future stops the sampling."""
        return asyncio.run_coroutine_threadsafe(self._answer(request), self._loop)

    async def end(self) -> None:
        """Cancel the pending requests, and wait until none can add to the episode."""
        self.ended.set_result(None)
        for task in self._pending:
            task.cancel()
        await asyncio.gather(*self._pending, return_exceptions=True)

    async def _answer(self, request: ChatRequest) -> list[ChatReply]:
        if self.ended.done():
            raise invalid_key()
        task = asyncio.current_task()
        assert task is not None
        self._idle_before = self.idle_seconds
        self._pending.add(task)
        try:
            return await self._complete(request)
        except RequestError:
            raise
        except Exception as error:
            if not self.sampler_error.done():
                self.sampler_error.set_result(error)
            raise RequestError(500, "sampler_failed", "Sampling failed.") from None
        finally:
            self._pending.remove(task)
            self._idle_since = monotonic()


def invalid_key() -> RequestError:
    return RequestError(
        401,
        "invalid_api_key",
        "This key belongs to no running episode. Send the `api_key` that this call of the agent "
        "was given, as a bearer token, and only until that call returns.",
    )
