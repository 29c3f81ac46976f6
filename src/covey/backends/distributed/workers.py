"""Start worker processes on this machine, and call several workers as one group."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

from covey.backends.distributed import network
from covey.errors import PeerError, RunError
from covey.runtime import rpc, signals
from covey.runtime.garbage import no_garbage_collection
from covey.runtime.processes import python_command

# After one rank has failed, the others may be waiting for it in a collective call.
_SECONDS_OF_GRACE = 10


def spawn_ranks(
    count: int, resources: ExitStack, address: str = network.LOOPBACK
) -> list[rpc.SocketWorker]:
    """Start ranks 0 to `count - 1` on this machine, which other ranks know by `address`."""
    command, ranks = python_command(__name__, "serve_driver", address), []
    for rank in range(count):
        variables = worker_environment(count) | {"LOCAL_RANK": str(rank)}
        ranks.append(rpc.spawn(f"learner rank {rank}", command, env=variables))
        resources.callback(ranks[-1].close)
    return ranks


def worker_environment(workers: int) -> dict[str, str]:
    """The environment of one of `workers` processes, which by default divide the CPU cores."""
    from covey.engine.threads import fit_to_cpus  # It imports torch.

    return {"OMP_NUM_THREADS": str(max(1, fit_to_cpus() // workers)), **os.environ}


def serve_driver(address: str, channel: Connection | None = None) -> None:
    """In a rank: answer the driver's calls, and exit when the driver hangs up. Never returns."""
    for number in signals.STOP_SIGNALS:  # The driver needs its ranks to save a last checkpoint.
        signal.signal(number, signal.SIG_IGN)
    asyncio.run(_answer_calls(address, channel or rpc.connect_to_parent()))


async def _answer_calls(address: str, channel: Connection) -> None:
    # `os._exit` works even while the main thread is stuck in a collective call.
    serve = rpc.serve(channel, lambda call: host.answer(call), on_hang_up=lambda: os._exit(0))
    serving = asyncio.create_task(serve)
    await asyncio.sleep(0)  # Listen first, to notice a hang-up during the slow import of torch.
    with no_garbage_collection():
        from covey.backends.distributed.host import Host

    host: Host = Host(address)
    await serving


class WorkerGroup:
    """Workers that are called together. If one dies or times out, all are stopped."""

    def __init__(self, workers: Sequence[rpc.Worker], timeout: float) -> None:
        self.workers = workers
        self._timeout = timeout
        self._failure: str | None = None
        # Every rank must get every collective call, in one order. On one thread, the calls
        # take turns, and Ctrl-C cannot cut one off between two ranks.
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="covey-ranks")

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """Make one collective call on every worker, and return the replies in order."""
        everyone = range(len(self.workers))
        return self.ask(dict.fromkeys(everyone, rpc.call(method, *arguments)), collective=True)

    def ask(self, calls: Mapping[int, bytes], *, collective: bool = False) -> list[Any]:
        """Send each call to the worker whose number is its key, and return the replies."""
        self.check()
        return self._executor.submit(self._exchange, calls, collective).result()

    def check(self) -> None:
        """If a worker has ended, stop the others and raise `RunError`."""
        if lost := next((worker for worker in self.workers if worker.ended.done()), None):
            self._stop(f"{lost.name.capitalize()} {lost.ended.result()}")
        if self._failure:
            raise RunError(
                f"{self._failure}, so the run has stopped. The same command resumes it from its "
                "newest checkpoint."
            )

    def close(self) -> None:
        self._stop("The workers have been let go")
        self._executor.shutdown()

    def _exchange(self, calls: Mapping[int, bytes], collective: bool) -> list[Any]:
        """Send the calls, and wait for the replies while watching every worker for its end."""
        pending = {self.workers[number].send(call): number for number, call in calls.items()}
        ends: list[Future[Any]] = [worker.ended for worker in self.workers]
        errors: dict[int, Exception] = {}
        deadline, replies = monotonic() + self._timeout, {}
        while pending:
            done, _ = wait([*pending, *ends], max(0, deadline - monotonic()), FIRST_COMPLETED)
            self.check()
            if not done and errors:
                self._stop(f"{self.workers[min(errors)].name.capitalize()} failed")
                break
            if not done:
                late = ", ".join(self.workers[number].name for number in pending.values())
                self._stop(f"No reply came in {self._timeout:g} s (learner.timeout) from {late}")
            for reply in done:
                number = pending.pop(reply)
                try:
                    replies[number] = rpc.loads(reply.result())
                except Exception as error:
                    errors[number] = error
                    if collective:
                        deadline = min(deadline, monotonic() + _SECONDS_OF_GRACE)
        if errors:  # The first one that is a cause, and not the news of another rank's error.
            raise min(errors.values(), key=lambda error: isinstance(error, PeerError))
        return [replies[number] for number in calls]

    def _stop(self, reason: str) -> None:
        self._failure = self._failure or reason
        for worker in self.workers:
            worker.end()
