"""A pool of vLLM servers: it routes requests, and brings a failed server back in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from covey.backends.replicas import Replica, ReplicaRouter
from covey.backends.vllm.client import ServerError, ServerTimeout, VllmClient
from covey.backends.vllm.launch import ServerProcess
from covey.backends.vllm.publisher import WeightsMoved
from covey.errors import InputError, RunError
from covey.runtime import signals
from covey.runtime.event_loop import POLL_SECONDS, EventLoopThread
from covey.runtime.machine import raise_open_file_limit

T = TypeVar("T")
ServerCall = Callable[[VllmClient], Awaitable[T]]

FIRST_DELAY = 0.25
"""Seconds before a failed server is tried again. The delay doubles with each further failure."""
_MAX_DOUBLINGS = 7
_MAX_REQUEST_ATTEMPTS = 6
_MAX_RECOVERIES, _MAX_RECOVERIES_AT_START = 8, 5
"""Failed recoveries in a row, after which requests no longer wait for the server."""
_RECOVERIES_BEFORE_RESTART = 4
_RECOVERIES_PER_TIMEOUT = 4
"""A recovery that hangs counts as several: it cost a whole time-out, and hangs seldom clear."""
_IN_FLIGHT = 256
"""Requests for each server. vLLM batches about as many, and more would only wait in its queue."""


@dataclass(eq=False)
class ServerReplica(Replica):
    """One server of a pool, with its health. `process` is set if covey launched the server."""

    server: VllmClient
    process: ServerProcess | None = None
    ready: bool = False
    """The pool's latest preparation has succeeded here, and no request has failed since."""
    error: Exception | None = None
    failures: int = 0
    """Since its last good reply."""
    given_up: bool = False
    was_ready: bool = False
    recovery: asyncio.Task[None] | None = None


class ServerPool(ReplicaRouter[ServerReplica]):
    """Runs calls on vLLM servers, from a private event loop, so that any thread may use it."""

    failure_type = ServerError

    def __init__(self, replicas: Sequence[ServerReplica]) -> None:
        self.replicas = replicas
        self.retries = 0
        self._preparation: ServerCall[None] | None = None
        self._starting = True
        self._health_changed = asyncio.Event()
        self._slots = asyncio.Semaphore(_IN_FLIGHT * len(replicas))
        raise_open_file_limit(_IN_FLIGHT * len(replicas))
        self._loop = EventLoopThread("vllm")

    def prepare(
        self,
        preparation: ServerCall[None],
        together: Callable[[list[VllmClient]], Awaitable[None]] | None = None,
        *,
        starting: bool = False,
    ) -> None:
        """Run a call, such as a weight sync, that must succeed on a server before it gets requests.

        The call is repeated after each failure of a server, which may have restarted. `together`
        runs first, once, with all the ready servers. While the run is `starting`, one misconfigured
        server ends it even if the others work.
        """
        done = self._loop.submit(self._prepare(preparation, together, starting))
        # It may take minutes, and no signal interrupts the thread that samples ahead.
        while not futures.wait([done], POLL_SECONDS).done:
            signals.check()
        done.result()

    async def run(self, call: ServerCall[T], affinity: int = 0) -> T:
        """Run a call on one server, with failover. Calls of equal `affinity` prefer one server."""

        async def attempt(replica: ServerReplica) -> T:
            result = await call(replica.server)
            replica.failures = 0
            return result

        async def in_slot() -> T:
            async with self._slots:
                return await self.route(attempt, affinity)

        return await asyncio.wrap_future(self._loop.submit(in_slot()))

    def broadcast(self, call: ServerCall[T], timeout: float | None = None) -> dict[str, T]:
        """Run a call once on each ready server. Return the successful results, by server name."""
        results: dict[str, T] = {}

        async def attempt(server: VllmClient) -> None:
            with suppress(ServerError, TimeoutError):
                results[server.name] = await asyncio.wait_for(call(server), timeout)

        async def on_each() -> None:
            await asyncio.gather(*(attempt(each.server) for each in self.replicas if each.ready))

        self._loop.run(on_each())
        return results

    def close(self) -> None:
        self._loop.close()

    async def _prepare(
        self,
        preparation: ServerCall[None],
        together: Callable[[list[VllmClient]], Awaitable[None]] | None,
        starting: bool,
    ) -> None:
        if together:
            await together([replica.server for replica in self.replicas if replica.ready])
        self._preparation, self._starting = preparation, starting
        for replica in self.replicas:
            self._start_recovery(replica)
        while not all(replica.ready or replica.error for replica in self.replicas):
            await self._health_changed.wait()
        for replica in self.replicas:
            if starting and replica.error and not isinstance(replica.error, ServerError):
                raise replica.error
        self._starting = False
        await self._healthy()

    async def _healthy(self) -> list[ServerReplica]:
        while not (ready := [replica for replica in self.replicas if replica.ready]):
            if all(replica.given_up for replica in self.replicas):
                causes = "".join(f"\n  {each.server.name}: {each.error}" for each in self.replicas)
                if any(replica.was_ready for replica in self.replicas):
                    raise RunError(f"No vLLM server works any more. Restart, and resume.{causes}")
                raise InputError(f"No vLLM server answers. Check that it is up, and where.{causes}")
            await self._health_changed.wait()
        return ready

    def _on_failure(self, replica: ServerReplica, error: Exception, attempts: int) -> None:
        if replica.ready:
            self._record_failure(replica, error)
            self._start_recovery(replica)
        if attempts == _MAX_REQUEST_ATTEMPTS:
            raise RunError(
                f"A request to vLLM failed {attempts} times, last at {replica.server.name}: "
                f"{error}. See that server's log, then resume."
            ) from None
        self.retries += 1

    def _start_recovery(self, replica: ServerReplica) -> None:
        replica.ready = False
        if replica.recovery is None or replica.recovery.done():
            replica.recovery = asyncio.create_task(self._recover(replica))

    async def _recover(self, replica: ServerReplica) -> None:
        """Start and prepare a server, with back-off, for as long as another try could help."""
        failed, restarted = 0, False
        while not replica.ready:
            if replica.error:
                await asyncio.sleep(FIRST_DELAY * 2 ** min(replica.failures - 1, _MAX_DOUBLINGS))
            preparation = None
            try:
                if replica.process:
                    restart = failed >= _RECOVERIES_BEFORE_RESTART and not restarted
                    restarted |= restart
                    await replica.process.ensure_running(restart=restart)
                preparation = self._preparation
                assert preparation is not None
                await preparation(replica.server)
            except ServerError as error:
                failed += _RECOVERIES_PER_TIMEOUT if isinstance(error, ServerTimeout) else 1
                self._record_failure(replica, error)
                limit = _MAX_RECOVERIES if replica.was_ready else _MAX_RECOVERIES_AT_START
                replica.given_up = failed >= limit
            except WeightsMoved:  # The server came back while the learner was taking a step.
                while preparation is self._preparation:
                    await asyncio.sleep(POLL_SECONDS)
            except Exception as error:
                if preparation and preparation is not self._preparation:
                    continue  # A newer sync has begun, and this one's files may be gone.
                self._record_failure(replica, error)
                replica.given_up = True
                return
            else:
                replica.ready = preparation is self._preparation
                replica.error, replica.given_up, replica.was_ready = None, False, True
            finally:
                self._health_changed.set()
                self._health_changed.clear()

    def _record_failure(self, replica: ServerReplica, error: Exception) -> None:
        """Count a failure, and warn of it unless it is a repeat or a start-up error will say it."""
        transient = isinstance(error, ServerError)
        is_new = not replica.failures if transient else str(error) != str(replica.error)
        if is_new and (not self._starting or (transient and len(self.replicas) > 1)):
            logging.getLogger("covey").warning(
                "The vLLM server %s has failed, and gets no work until it is back: %s",
                replica.server.name,
                error,
            )
        replica.error, replica.server.flags_checked = error, False
        replica.failures += 1
