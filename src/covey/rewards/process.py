"""One worker process, from the outside: start it, ask it, and kill it."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import psutil

from covey.errors import InputError
from covey.rewards.function import Failure, Result, finishes, timed_out
from covey.rewards.worker import Reply, Setup, receive, send
from covey.runtime.masking import masked
from covey.runtime.plugins import import_path

# A new interpreter: a fork would inherit torch's threads, and `multiprocessing` reruns the script.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from covey.rewards.worker import main; main(int(sys.argv[1]))"
)
# Its input ends when we do, however we die. It then kills its process group: the worker, which
# may be too deep in C to notice anything, and whatever the worker started.
_GUARD = "read _; kill -9 0"
_STDERR = 2
_SECONDS_TO_EXIT = 1.0


def _environment() -> dict[str, str]:
    """A worker has one core's share, and orders a set of strings as every other worker does."""
    return {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", **os.environ}


@dataclass(frozen=True)
class Launch:
    """Taken once, so that a worker's replacement starts as the worker did."""

    setup: Setup
    folder: Path = field(default_factory=Path.cwd)
    path: list[str] = field(default_factory=import_path)
    environment: dict[str, str] = field(default_factory=_environment)


class Process:
    def __init__(self, launch: Launch) -> None:
        self.alive = True
        self.crowded = False
        """Whether it has had several calls at once, since it was last idle."""
        self._setup = launch.setup
        self._numbers = count(1)
        self._ready: asyncio.Future[Reply] = asyncio.Future()
        self._waiting = {0: self._ready}
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            process_group=0,
        )
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._worker = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *launch.path],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[theirs.fileno()],
                cwd=launch.folder,
                env=launch.environment,
                process_group=self._guard.pid,
            )
        self._listener = asyncio.create_task(self._listen())

    async def ready(self) -> None:
        """Raises if the worker could not load its function."""
        reply = _raised(await asyncio.shield(self._ready))
        if isinstance(reply, Failure):
            raise InputError(
                f"The reward {self._setup.name!r} did not load. {masked(reply.details)}"
            )

    async def ask(self, call: bytes, seconds: float) -> Result | Failure:
        """Kills the worker if it has not replied in time. Its start-up does not count."""
        await self.ready()
        if not self.alive:
            return self._crash()
        self.crowded = bool(self._waiting)
        number = next(self._numbers)
        reply = self._waiting[number] = asyncio.Future()
        send(self._writer, (number, call))
        try:
            await finishes(reply, seconds)
        finally:
            if not reply.done():
                self._waiting.pop(number).set_result(timed_out(min(seconds, self._setup.timeout)))
                self.kill()
        return _raised(reply.result())

    def is_computing(self) -> bool:
        """Whether the worker, or a process that it started, wants a CPU at this moment."""
        try:
            worker = psutil.Process(self._worker.pid)
            family = [worker, *worker.children(recursive=True)]
            return any(member.status() == psutil.STATUS_RUNNING for member in family)
        except psutil.Error:  # One of them has just ended.
            return True

    async def stop(self) -> None:
        """An idle worker gets a moment to exit by itself, and so to flush its files."""
        if self.alive and not self._waiting:
            self._writer.write_eof()
            await asyncio.wait([self._listener], timeout=_SECONDS_TO_EXIT)
        self.kill()

    def kill(self) -> None:
        if not self.alive:
            return
        self.alive = False
        self._listener.cancel()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._worker.kill()  # It may have left the group.
        self._worker.wait()
        self._guard.communicate()
        while self._waiting:
            self._waiting.popitem()[1].set_result(self._crash())

    async def _listen(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._channel)
        try:
            send(self._writer, self._setup)
            with suppress(Exception):  # The end of the stream, or anything that is no reply.
                while True:
                    number, reply = await receive(reader)
                    self._waiting.pop(number).set_result(reply)
        finally:
            self._writer.transport.abort()
        self.kill()

    def _crash(self) -> Failure:
        status = self._worker.returncode
        cause = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        return Failure("crash", f"Its worker process ended: {cause}.")


def _raised(reply: Reply) -> Result | Failure:
    if isinstance(reply, Exception):
        raise type(reply)(masked(str(reply)))
    return reply
