"""Route requests among a sampler's replicas, and fail over to another when one fails.

vLLM's servers and the distributed back end's workers share `ReplicaRouter`. Each request has an
affinity key: requests with equal keys share a prefix, which one replica can keep in its KV cache.
A placement weighs that affinity against the replicas' load.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from covey.images import keyed
from covey.types import Request

AFFINITY_SLACK = 8
"""The extra load that a replica may carry, and still be preferred for a prefix in its cache."""


@dataclass(eq=False, kw_only=True)
class Replica:
    """One copy of the model that serves requests."""

    load: int = 0
    """The summed cost of its requests in flight."""


R = TypeVar("R", bound=Replica)
T = TypeVar("T")


class ReplicaRouter(ABC, Generic[R]):
    """Sends each request to one replica, and again to another if that replica fails."""

    failure_type: type[Exception]
    """The error that blames the replica. Any other error belongs to the request."""

    async def route(
        self, request: Callable[[R], Awaitable[T]], affinity: Hashable, cost: int = 1
    ) -> T:
        """Return `await request(replica)` from the first replica at which it succeeds."""
        failed: list[R] = []
        while True:
            healthy = await self._healthy()
            untried = [replica for replica in healthy if replica not in failed]
            replica = await self._place(untried or healthy, affinity, cost)
            replica.load += cost
            try:
                return await request(replica)
            except self.failure_type as error:
                failed.append(replica)
                self._on_failure(replica, error, attempts=len(failed))
            finally:
                replica.load -= cost

    async def _place(self, replicas: Sequence[R], affinity: Hashable, cost: int) -> R:
        """Choose the affinity key's replica, unless another's load is `AFFINITY_SLACK` lower."""
        home = replicas[hash(affinity) % len(replicas)]
        return min(replicas, key=lambda each: each.load - (AFFINITY_SLACK if each is home else 0))

    @abstractmethod
    async def _healthy(self) -> Sequence[R]:
        """Return the replicas that take requests: at least one. Raise if none ever will again."""

    @abstractmethod
    def _on_failure(self, replica: R, error: Exception, attempts: int) -> None:
        """Take a replica out of service. Raise to give up on the request after these attempts."""


class BalancedPlacement(Generic[R]):
    """Places the requests that arrive together as one batch, so that timing decides nothing.

    Each new affinity key goes to the replica with the least load, the costliest key first. The key
    then stays there for as long as that replica is healthy.
    """

    def __init__(self) -> None:
        self._homes: dict[Hashable, R] = {}
        self._unplaced: Counter[Hashable] = Counter()

    async def place(self, replicas: Sequence[R], affinity: Hashable, cost: int) -> R:
        if self._homes.get(affinity) not in replicas:
            self._unplaced[affinity] += cost
        await asyncio.sleep(0)  # Every other request that is ready to run arrives meanwhile.
        if affinity in self._unplaced:
            loads = {replica: replica.load for replica in replicas}
            for key, size in self._unplaced.most_common():
                home = self._homes[key] = min(loads, key=loads.__getitem__)
                loads[home] += size
            self._unplaced.clear()
        return self._homes[affinity]


def prefix_key(request: Request) -> int:
    """A hash of an episode's first prompt, which its later turns and its group's episodes share."""
    return hash(keyed(request.prompt[: request.shared_prefix_len or None], request.images))
