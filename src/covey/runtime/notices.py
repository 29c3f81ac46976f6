"""Warnings that a job shows once, however many episodes, stages and evaluations give cause."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import monotonic

# Time the calls to a user's function, and tell the user about those that keep a run waiting.


_TIMES_THE_USUAL = 10
_EARLIEST_NOTICE, _LATEST_NOTICE = 5.0, 30.0
_SECONDS_BETWEEN_NOTICES = 20.0

_logger = logging.getLogger("covey")


class CallMonitor:
    """The running calls and recent durations of one reward, environment method or tool."""

    def __init__(self, subject: str, timeout: float) -> None:
        self._subject = subject
        self._timeout = timeout
        self._durations: deque[float] = deque(maxlen=32)
        self._running: dict[object, float] = {}
        self._last_notice = -math.inf

    def record(self, seconds: float) -> None:
        """Note the duration of a call that succeeded."""
        self._durations.append(seconds)

    @property
    def slow_after(self) -> float | None:
        """The seconds that are far more than a usual call takes. None until a call succeeds."""
        return _TIMES_THE_USUAL * median(self._durations) if self._durations else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Log what is awaited, again and again, while the call in the block is slow."""
        loop, key = asyncio.get_running_loop(), object()
        timer: asyncio.TimerHandle

        def remind() -> None:
            nonlocal timer
            self._notify()
            timer = loop.call_later(1, remind)

        self._running[key] = monotonic()
        delay = min(max(self.slow_after or 0, _EARLIEST_NOTICE), _LATEST_NOTICE)
        timer = loop.call_later(delay, remind)
        try:
            yield
        finally:
            timer.cancel()
            del self._running[key]

    def _notify(self) -> None:
        if (now := monotonic()) - self._last_notice < _SECONDS_BETWEEN_NOTICES:
            return
        self._last_notice, count = now, len(self._running)
        _logger.warning(
            "Waiting for %s: %s running, the oldest for %.0f s. The limit for a call is %g s.",
            self._subject,
            "1 call is" if count == 1 else f"{count:,} calls are",
            now - min(self._running.values()),
            self._timeout,
        )


# Warnings that a job shows once, however many episodes, stages and evaluations give cause.


def warn(kind: str, message: str) -> None:
    _logger.warning("%s", message, extra={"once": kind})


@contextmanager
def warning_once() -> Iterator[None]:
    shown: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (kind := getattr(record, "once", None)) is None:
            return True
        new = kind not in shown
        shown.add(kind)
        return new

    _logger.addFilter(is_new)
    try:
        yield
    finally:
        _logger.removeFilter(is_new)
