"""Workers that are asked together, and that stand or fall together."""

from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from time import monotonic
from typing import Any

from covey.backends.distributed import wire
from covey.backends.distributed.worker import Worker
from covey.errors import RunError

# After one rank has failed, the others may be waiting for it in a collective call.
_SECONDS_OF_GRACE = 10


class WorkerGroup:
    def __init__(self, workers: Sequence[Worker], timeout: float) -> None:
        self.workers = workers
        self._timeout = timeout
        self._failure: str | None = None
        # Every rank must get every collective call, in one order. On a thread of their own, calls
        # take turns, and Ctrl-C cannot cut one off between two ranks.
        self._turns = ThreadPoolExecutor(1, thread_name_prefix="covey-team")

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """A call in which the workers may wait for each other."""
        everyone = range(len(self.workers))
        return self.ask(dict.fromkeys(everyone, wire.call(method, *arguments)), collective=True)

    def ask(self, calls: Mapping[int, bytes], *, collective: bool = False) -> list[Any]:
        """The replies to these calls, which are keyed by the worker's number."""
        self.check()
        return self._turns.submit(self._exchange, calls, collective).result()

    def check(self) -> None:
        """Raises if a worker has ended, and stops the others."""
        if lost := next((worker for worker in self.workers if worker.ended.done()), None):
            self._stop(f"{lost.name.capitalize()} {lost.ended.result()}")
        if self._failure:
            raise RunError(
                f"{self._failure}, so the run has stopped. The same command resumes it from its "
                "newest checkpoint."
            )

    def close(self) -> None:
        self._stop("The workers have been let go")
        self._turns.shutdown()

    def _exchange(self, calls: Mapping[int, bytes], collective: bool) -> list[Any]:
        owed = {self.workers[number].send(call): number for number, call in calls.items()}
        ends: list[Future[Any]] = [worker.ended for worker in self.workers]
        errors: dict[int, Exception] = {}
        deadline, replies = monotonic() + self._timeout, {}
        while owed:
            done, _ = wait([*owed, *ends], max(0, deadline - monotonic()), FIRST_COMPLETED)
            self.check()
            if not done and errors:
                self._stop(f"{self.workers[min(errors)].name.capitalize()} failed")
                break
            if not done:
                late = ", ".join(self.workers[number].name for number in owed.values())
                self._stop(f"No reply came in {self._timeout:g} s (learner.timeout) from {late}")
            for reply in done:
                number = owed.pop(reply)
                try:
                    replies[number] = wire.loads(reply.result())
                except Exception as error:
                    errors[number] = error
                    if collective:
                        deadline = min(deadline, monotonic() + _SECONDS_OF_GRACE)
        if errors:
            raise next(iter(errors.values()))
        return [replies[number] for number in calls]

    def _stop(self, why: str) -> None:
        self._failure = self._failure or why
        for worker in self.workers:
            worker.end()
