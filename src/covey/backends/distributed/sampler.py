"""The `Sampler` whose replicas are worker processes: Ray actors, or the learner's ranks.

Requests travel in bulk. Those that arrive together go to a worker's `RequestQueue` in one call,
each under a ticket, and one task for each worker polls for the results.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import ceil
from typing import Any

from torch import Tensor

from covey.backends.distributed.learner import RemoteTensors
from covey.backends.replicas import BalancedPlacement, Replica, ReplicaRouter, prefix_key
from covey.errors import RunError
from covey.images import ImageSpan, keyed
from covey.runtime import rpc
from covey.runtime.rpc import Worker, WorkerLost
from covey.types import Completion, Request, Weights

_Call = tuple[Any, ...]
"""The name of a method of the built-in sampler, and its arguments."""

_tickets = count()
_shard: ContextVar[int] = ContextVar("shard", default=0)
"""Which share of the episodes with one first prompt this episode is in. An episode is one task,
so its later turns see the value that its first turn set."""


@dataclass(eq=False)
class _WorkerReplica(Replica):
    worker: Worker
    unsent: dict[int, _Call] = field(default_factory=dict)
    pending: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    """By ticket, the results that are still awaited."""
    settled: list[int] = field(default_factory=list)
    """Tickets that the worker may forget, and has not yet been told of."""
    polling: bool = False


class RemoteSampler(ReplicaRouter[_WorkerReplica]):
    """Samples on workers. A worker that dies or times out is dropped, and others redo its work.

    Args:
        queue: The attribute path of the `RequestQueue` in each worker.
        check: Raises if the run cannot go on, as when a learner rank has died.
        episodes: How many a step samples. Episodes with one first prompt stay together, up to one
            worker's share of these. Otherwise a game with one opening would use a single worker.
    """

    failure_type = WorkerLost

    def __init__(
        self,
        workers: Sequence[Worker],
        queue: str,
        timeout: float,
        check: Callable[[], None],
        episodes: int,
    ) -> None:
        self._replicas = [_WorkerReplica(worker) for worker in workers]
        self._queue, self._timeout, self._check = queue, timeout, check
        self.version: int | None = None
        """The version of the weights that were loaded last."""
        self._episodes = episodes
        self._shard_size = ceil(episodes / len(workers))
        self._episodes_begun: Counter[int] = Counter()
        self._placement: BalancedPlacement[_WorkerReplica] = BalancedPlacement()
        self._tasks: set[asyncio.Task[None]] = set()

    def load(self, weights: Weights) -> None:
        self._placement = BalancedPlacement()  # New weights empty the workers' caches.
        self._episodes_begun.clear()
        if isinstance(weights.tensors, RemoteTensors):
            for call in weights.tensors.load_calls:
                self._call_all(call)
        else:
            self._call_all(rpc.call("load", weights))
        self.version = weights.version

    def for_evaluation(self, version: int) -> "RemoteSampler":
        """A sampler in the learner's precision, on the workers that are still alive."""
        self._call_all(rpc.call("evaluate", version))
        workers = [replica.worker for replica in self._replicas]
        return RemoteSampler(workers, "evaluation", self._timeout, self._check, self._episodes)

    async def sample(self, request: Request) -> Completion:
        prefix = prefix_key(request)
        if not request.shared_prefix_len:  # The first turn of an episode.
            _shard.set(self._episodes_begun[prefix] // self._shard_size)
            self._episodes_begun[prefix] += 1
        call = partial(self._submit, ("sample", request))
        completion: Completion = await self.route(call, (prefix, _shard.get()), request.max_tokens)
        length = len(completion.tokens)
        if completion.version != request.version or not 0 < length == len(completion.logprobs):
            raise RunError(
                "A replica's reply does not fit its request. Is covey the same on all nodes?"
            )
        return completion

    async def score(
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        call = partial(self._submit, ("score", tokens, mask, temperature, images))
        logprobs: Tensor = await self.route(call, (hash(keyed(tokens, images)), 0), len(tokens))
        return logprobs

    async def _healthy(self) -> Sequence[_WorkerReplica]:
        self._require_replicas()
        return self._replicas

    async def _place(
        self, replicas: Sequence[_WorkerReplica], affinity: Hashable, cost: int
    ) -> _WorkerReplica:
        # A worker's batch decides the rounding of its results, so it must not depend on timing.
        return await self._placement.place(replicas, affinity, cost)

    def _on_failure(self, replica: _WorkerReplica, error: Exception, attempts: int) -> None:
        self._drop(replica)

    def _call_all(self, call: Any) -> None:
        """Make a call on every worker, and wait for it. A worker that does not reply is dropped."""
        for replica, reply in [(replica, replica.worker.send(call)) for replica in self._replicas]:
            try:
                rpc.loads(reply.result(self._timeout))
            except (WorkerLost, TimeoutError):
                self._drop(replica)
        self._require_replicas()

    async def _submit(self, call: _Call, replica: _WorkerReplica) -> Any:
        """Add a call to the worker's next batch, and wait for its result."""
        if not replica.unsent:  # The task starts after every request that is ready has been added.
            self._tasks.add(task := asyncio.create_task(self._send_batch(replica)))
            task.add_done_callback(self._tasks.discard)
        ticket, result = next(_tickets), asyncio.get_running_loop().create_future()
        replica.unsent[ticket], replica.pending[ticket] = call, result
        try:
            return await result
        finally:
            replica.unsent.pop(ticket, None)
            if replica.pending.pop(ticket, None):
                replica.settled.append(ticket)

    async def _send_batch(self, replica: _WorkerReplica) -> None:
        """Send the unsent calls, then poll for results unless another task does so already."""
        calls, replica.unsent = replica.unsent, {}
        try:
            await self._call_queue(replica, "add", calls)
            if not replica.polling:
                await self._poll(replica)
        except Exception as error:
            for result in replica.pending.values():
                _resolve(result, error)
        except asyncio.CancelledError:
            abandoned = [*replica.settled, *replica.pending]
            replica.worker.send(rpc.call(f"{self._queue}.forget", abandoned))
            raise

    async def _poll(self, replica: _WorkerReplica) -> None:
        replica.polling = True
        try:
            while replica.pending:
                settled, replica.settled = replica.settled, []
                outcomes = await self._call_queue(replica, "collect", settled)
                for ticket, outcome in outcomes.items():
                    replica.settled.append(ticket)
                    if result := replica.pending.pop(ticket, None):
                        _resolve(result, outcome)
                self._check()
        finally:
            replica.polling = False

    async def _call_queue(self, replica: _WorkerReplica, method: str, argument: Any) -> Any:
        """Call a method of the worker's `RequestQueue`. A worker that times out counts as lost."""
        reply = replica.worker.send(rpc.call(f"{self._queue}.{method}", argument))
        try:
            async with asyncio.timeout(self._timeout):
                return rpc.loads(await asyncio.wrap_future(reply))
        except TimeoutError:
            self._drop(replica)
            raise WorkerLost from None

    def _drop(self, replica: _WorkerReplica) -> None:
        """Take a worker out of service for good, and kill it if it has only stopped replying."""
        worker = replica.worker
        worker.end(f"did not reply in {self._timeout:g} s")
        self._check()
        if replica in self._replicas:
            self._replicas.remove(replica)
            logging.getLogger("covey").warning(
                "%s %s. Replicas left to do its work: %d.",
                worker.name.capitalize(),
                worker.ended.result(),
                len(self._replicas),
            )

    def _require_replicas(self) -> None:
        if not self._replicas:
            raise RunError("Every sampler replica has died. The same command resumes the run.")


def _resolve(result: asyncio.Future[Any], outcome: Any) -> None:
    """Complete a future with a value or an exception, unless it has been cancelled."""
    if result.done():
        return
    if isinstance(outcome, Exception):
        result.set_exception(outcome)
    else:
        result.set_result(outcome)
