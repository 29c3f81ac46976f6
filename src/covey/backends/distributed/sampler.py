"""The sampler whose replicas are workers."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from math import ceil
from typing import Any

from torch import Tensor

from covey.backends.distributed.snapshots import RemoteTensors
from covey.errors import RunError
from covey.runtime import rpc
from covey.runtime.rpc import Worker, WorkerLost
from covey.types import Completion, Request, Weights

_Family = tuple[int, int]
"""Jobs that go to one replica, which has their cache: their first prompt's hash, and a part."""

_tickets = count()
_part: ContextVar[int] = ContextVar("part", default=0)
"""An episode is one task, so its later turns see the part that its first turn was given."""


@dataclass(eq=False)
class _Job:
    call: tuple[Any, ...]
    """A method of the built-in sampler, and its arguments."""
    family: _Family
    tokens: int
    promise: asyncio.Future[Any]
    ticket: int = field(default_factory=lambda: next(_tickets))
    replica: "_Replica | None" = None


@dataclass(eq=False)
class _Replica:
    worker: Worker
    jobs: dict[int, _Job] = field(default_factory=dict)
    settled: list[int] = field(default_factory=list)
    """Tickets that it may forget, and has not yet been told of."""
    polled: bool = False


class RemoteSampler:
    def __init__(
        self,
        workers: Sequence[Worker],
        lane: str,
        timeout: float,
        check: Callable[[], None],
        episodes: int,
    ) -> None:
        """`lane` is the path of each `RequestQueue`. `check` raises if the run cannot go on.

        Episodes with the same first prompt stay together, up to one worker's share of a step's
        `episodes`. Else a game with one opening would keep a single worker busy.
        """
        self._replicas = [_Replica(worker) for worker in workers]
        self._lane, self._timeout, self._check = lane, timeout, check
        self._arrived: list[_Job] = []
        self._share = ceil(episodes / len(workers))
        self._begun: Counter[int] = Counter()
        self._homes: dict[_Family, _Replica] = {}
        self._dealer: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def load(self, weights: Weights) -> None:
        tensors = weights.tensors
        call = tensors.loading if isinstance(tensors, RemoteTensors) else rpc.call("load", weights)
        self._homes.clear()
        self._begun.clear()
        for replica, reply in [(replica, replica.worker.send(call)) for replica in self._replicas]:
            try:
                rpc.loads(reply.result(self._timeout))
            except (WorkerLost, TimeoutError):
                self._lose(replica)
        self._require_replicas()

    async def sample(self, request: Request) -> Completion:
        opening = hash(request.prompt[: request.shared_prefix_len or None])
        if not request.shared_prefix_len:
            _part.set(self._begun[opening] // self._share)
            self._begun[opening] += 1
        family = opening, _part.get()
        completion: Completion = await self._run(("sample", request), family, request.max_tokens)
        count = len(completion.tokens)
        if completion.version != request.version or not 0 < count == len(completion.logprobs):
            raise RunError(
                "A replica's reply does not fit its request. Is covey the same on all nodes?"
            )
        return completion

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        call = ("score", tokens, mask, temperature)
        logprobs: Tensor = await self._run(call, (hash(tuple(tokens)), 0), len(tokens))
        return logprobs

    async def _run(self, call: tuple[Any, ...], family: _Family, tokens: int) -> Any:
        job = _Job(call, family, tokens, asyncio.get_running_loop().create_future())
        self._queue([job])
        try:
            return await job.promise
        finally:
            if job.replica and job.replica.jobs.pop(job.ticket, None):
                job.replica.settled.append(job.ticket)

    def _queue(self, jobs: Sequence[_Job]) -> None:
        self._arrived += jobs
        if self._dealer is None or self._dealer.done():
            self._dealer = self._begin(self._deal())

    async def _deal(self) -> None:
        """Runs once all who were about to ask have asked, so no share depends on timing."""
        jobs, self._arrived = [job for job in self._arrived if not job.promise.done()], []
        try:
            self._require_replicas()
        except RunError as error:
            return _fail(jobs, error)
        self._house(jobs)
        shares: dict[_Replica, dict[int, Any]] = {}
        for job in jobs:
            job.replica = self._homes[job.family]
            job.replica.jobs[job.ticket] = job
            shares.setdefault(job.replica, {})[job.ticket] = job.call
        for replica, calls in shares.items():
            self._begin(self._serve(replica, calls))

    def _house(self, jobs: Sequence[_Job]) -> None:
        """Each new family goes to the replica with the fewest tokens to come, the largest first."""
        sizes: dict[_Family, int] = {}
        for job in jobs:
            if job.family not in self._homes:
                sizes[job.family] = sizes.get(job.family, 0) + job.tokens
        if not sizes:
            return
        loads = {each: sum(job.tokens for job in each.jobs.values()) for each in self._replicas}
        for family in sorted(sizes, key=sizes.__getitem__, reverse=True):
            home = self._homes[family] = min(loads, key=loads.__getitem__)
            loads[home] += sizes[family]

    async def _serve(self, replica: _Replica, calls: dict[int, Any]) -> None:
        try:
            try:
                await self._ask(replica, "add", calls)
                if not replica.polled:
                    await self._poll(replica)
            except (WorkerLost, TimeoutError):
                self._lose(replica)
                self._queue(list(replica.jobs.values()))
                replica.jobs.clear()
        except Exception as error:
            _fail(list(replica.jobs.values()), error)
        except asyncio.CancelledError:
            replica.worker.send(rpc.call(f"{self._lane}.forget", [*replica.settled, *replica.jobs]))
            raise

    async def _poll(self, replica: _Replica) -> None:
        replica.polled = True
        try:
            while replica.jobs:
                settled, replica.settled = replica.settled, []
                for ticket, result in (await self._ask(replica, "collect", settled)).items():
                    replica.settled.append(ticket)
                    if (job := replica.jobs.pop(ticket, None)) and not job.promise.done():
                        failed = isinstance(result, Exception)
                        (job.promise.set_exception if failed else job.promise.set_result)(result)
                self._check()
        finally:
            replica.polled = False

    async def _ask(self, replica: _Replica, method: str, argument: Any) -> Any:
        reply = replica.worker.send(rpc.call(f"{self._lane}.{method}", argument))
        async with asyncio.timeout(self._timeout):
            return rpc.loads(await asyncio.wrap_future(reply))

    def _lose(self, replica: _Replica) -> None:
        worker = replica.worker
        worker.end(f"did not reply in {self._timeout:g} s")
        self._check()
        with suppress(ValueError):
            self._replicas.remove(replica)
            self._homes = {key: home for key, home in self._homes.items() if home is not replica}
            logging.getLogger("covey").warning(
                "%s %s. Replicas left to do its work: %d.",
                *(worker.name.capitalize(), worker.ended.result(), len(self._replicas)),
            )

    def _require_replicas(self) -> None:
        if not self._replicas:
            raise RunError("Every sampler replica has died. The same command resumes the run.")

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _fail(jobs: Sequence[_Job], error: Exception) -> None:
    for job in jobs:
        if not job.promise.done():
            job.promise.set_exception(error)
