"""A session on the service. The SDK retries with back-off; this puts an end to every wait."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from typing import Any, Self
from urllib.parse import urlsplit

import tinker
from tinker.lib.base_url import resolve_base_url

from covey.errors import InputError, RunError
from covey.run.credentials import redact

_BRIEF_SECONDS = 60
"""The most to wait to connect, and for anything after a time-out."""
_GOODBYE_SECONDS = 10
_NOISE = {
    "tinker.lib.retry_handler": "Request failed with non-retryable error",
    "tinker.lib.internal_client_holder": "Failed to cancel sampling request",
    "asyncio": "coro=<SamplingClient.sample.",  # It failed as it was being cancelled.
}
"""By logger, what is said of every sample that fails, hundreds at a time. One error says it all."""


class Connection:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The SDK would find these by itself, but keeps one REST client for all that do not say.
        self._where = {"base_url": resolve_base_url(), "api_key": os.environ.get("TINKER_API_KEY")}
        self.address = _without_credentials(resolve_base_url())
        self.service = tinker.ServiceClient(**self._where)

    def __enter__(self) -> Self:
        for name in _NOISE:  # For good: asyncio speaks only as a task is collected.
            logging.getLogger(name).addFilter(_is_news)
        try:
            _in_background(lambda: self.service.holder).result(min(self._timeout, _BRIEF_SECONDS))
        except (TimeoutError, tinker.APIConnectionError):
            raise RunError(
                f"Tinker does not answer at {self.address}. Check TINKER_BASE_URL and the network."
            ) from None
        except Exception as error:
            fix = f"Check TINKER_API_KEY, and that {self.address} is the right TINKER_BASE_URL."
            raise InputError(f"{failure('connect', error)}\n  {fix}") from None
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(Exception):  # A session that is not closed expires.
            self.service.close("errored" if kind else "success").result(_GOODBYE_SECONDS)

    @cached_property
    def rest(self) -> Any:
        return self.wait("connect", _in_background(lambda: tinker.RestClient(**self._where)))

    def wait(self, what: str, future: Any, *, user_error: type[Exception] = RunError) -> Any:
        """`what` completes "could not". A refusal is raised as `user_error`."""
        # The SDK's own `result` logs a stack trace if it is called under an event loop.
        plain = future if isinstance(future, Future) else future.future()
        try:
            return plain.result(self._timeout)
        except TimeoutError:
            waited, self._timeout = self._timeout, min(self._timeout, _BRIEF_SECONDS)
            raise RunError(
                f"Tinker did not {what} in {waited:g} s. Check the service or raise "
                "learner.timeout, then run the same command to resume."
            ) from None
        except Exception as error:
            raise (user_error if is_refusal(error) else RunError)(failure(what, error)) from None


def is_refusal(error: BaseException) -> bool:
    """Whether the same request would fail again."""
    if isinstance(error, tinker.RequestFailedError):
        return bool(error.category == tinker.types.RequestErrorCategory.User)
    status = getattr(error, "status_code", 0)
    return 400 <= status < 500 and status not in (408, 409, 429)


def failure(what: str, error: BaseException) -> str:
    # After one failure in a custom loss's requests, the SDK fails all others, with that as cause.
    if type(error) is RuntimeError and error.__cause__:
        error = error.__cause__
    body = getattr(error, "body", None)
    cause = str(body.get("detail", body) if isinstance(body, dict) else error)
    cause = cause.partition(" for self.request_id=")[0] or type(error).__name__
    if key := os.environ.get("TINKER_API_KEY"):
        cause = cause.replace(key, "the key")
    return f"Tinker could not {what}: {redact(cause)[:1000]}"


def _is_news(line: logging.LogRecord) -> bool:
    return _NOISE[line.name] not in line.getMessage()


def _in_background(function: Callable[[], Any]) -> Future[Any]:
    """The SDK connects with no time-out of ours. A daemon thread can be left to it."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _without_credentials(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    raise InputError("TINKER_BASE_URL must be like http://127.0.0.1:8000.")
