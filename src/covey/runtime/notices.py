"""Warnings that must not flood the log: those shown once, and reminders about slow calls."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from statistics import median
from time import monotonic

_TIMES_THE_USUAL = 10
_EARLIEST_NOTICE, _LATEST_NOTICE = 5.0, 30.0
_SECONDS_BETWEEN_NOTICES = 20.0

_logger = logging.getLogger("covey")


class WarnOnce:
    """Logs a warning the first time that it is called with each key."""

    def __init__(self) -> None:
        self._shown: set[Hashable] = set()

    def __call__(self, key: Hashable, message: str, *arguments: object) -> None:
        """`message` and `arguments` are as for `logging.warning`."""
        if key not in self._shown:
            self._shown.add(key)
            _logger.warning(message, *arguments)

    def has_shown(self, key: Hashable) -> bool:
        return key in self._shown


_job_warnings: list[WarnOnce] = []


def warn(kind: str, message: str) -> None:
    """Log a warning. Within `warning_once`, only the first of each kind is shown."""
    warn_once = _job_warnings[0] if _job_warnings else WarnOnce()
    warn_once(kind, message)


@contextmanager
def warning_once() -> Iterator[None]:
    """Around a job: `warn` shows each kind once, however many episodes and stages give cause."""
    _job_warnings.append(WarnOnce())
    try:
        yield
    finally:
        _job_warnings.pop()


class CallMonitor:
    """The running calls and recent durations of one reward, environment method or tool."""

    def __init__(self, subject: str, timeout: float) -> None:
        self._subject = subject
        self._timeout = timeout
        self._durations: deque[float] = deque(maxlen=32)
        self._running: dict[object, float] = {}
        self._last_notice = -math.inf

    def record(self, seconds: float) -> None:
        """Record the duration of a call that succeeded."""
        self._durations.append(seconds)

    @property
    def slow_after(self) -> float | None:
        """The seconds after which a call counts as slow. None until a call has succeeded."""
        return _TIMES_THE_USUAL * median(self._durations) if self._durations else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a call: while the call is slow, warn regularly that the run is waiting for it."""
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
