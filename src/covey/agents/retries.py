"""Notice an agent that keeps retrying after refusals, which no retry can get past."""

import math
from concurrent.futures import Future
from time import monotonic

from covey.agents.protocol import RequestError

MAX_REFUSALS = 5
MIN_SECONDS = 2.0
"""Parallel requests are refused in one burst, after which the agent may still return a reward."""


class Retries:
    """Counts one episode's refusals in a row, on the endpoint's thread."""

    def __init__(self) -> None:
        self.exhausted: Future[RequestError] = Future()
        """The last refusal, once there have been so many that the episode should end."""
        self.exhausted.set_running_or_notify_cancel()  # So that a waiter cannot cancel it.
        self._shortest = math.inf
        self._count = 0
        self._since = 0.0

    def answered(self) -> None:
        self._shortest = math.inf

    def refused(self, refusal: RequestError, size: int) -> None:
        """Count the refusal of a request of `size` bytes."""
        if size < self._shortest:  # An agent that shortens its history is getting somewhere.
            self._shortest, self._count, self._since = size, 0, monotonic()
        self._count += 1
        too_many = self._count >= MAX_REFUSALS and monotonic() - self._since >= MIN_SECONDS
        if too_many and not self.exhausted.done():
            self.exhausted.set_result(refusal)
