"""Workers at the other end of a socket: start them, talk to them, and serve as one."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any, NoReturn
from weakref import WeakSet

from covey.backends.distributed import network, wire
from covey.backends.distributed.worker import Worker
from covey.runtime.plugins import import_path

DRIVERS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""A terminal, SLURM and `torchrun` send these to everyone. The driver needs its workers to save."""

_STDERR = 2

lifelines: WeakSet[Connection | IO[Any]] = WeakSet()
"""Those at their other ends exit when they close, so no fork by the user's code may hold them."""


def _drop_lifelines() -> None:
    for lifeline in lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


class Link(Worker):
    """Its worker ends as soon as the socket closes, so it never outlives the driver."""

    def __init__(
        self, name: str, channel: Connection, process: subprocess.Popen[bytes] | None = None
    ) -> None:
        super().__init__(name)
        self._channel, self._process = channel, process
        lifelines.add(channel)
        self._outbox: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._threads = [Thread(target=job, daemon=True) for job in (self._write, self._read)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """End it, and wait until it is gone."""
        self.end()
        for thread in self._threads:
            thread.join()
        self._channel.close()
        if self._process:
            self._process.wait()

    def _post(self, number: int, message: bytes) -> None:
        self._outbox.put((number, message))

    def _kill(self) -> None:
        self._outbox.put(None)
        network.hang_up(self._channel)
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _write(self) -> None:
        with suppress(OSError):
            while frame := self._outbox.get():
                wire.write(self._channel, *frame)

    def _read(self) -> None:
        with suppress(OSError, EOFError):
            while True:
                self._replied(*wire.read(self._channel))
        self.end(self._fate())

    def _fate(self) -> str:
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                status = self._process.wait(timeout=5)
                if status == -signal.SIGKILL:
                    return "was killed, perhaps for lack of memory"
                return f"died ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
        return "died, or its connection broke"


def spawn(count: int, resources: ExitStack, address: str = network.LOOPBACK) -> list[Link]:
    """Ranks 0 to `count - 1`, on this machine, which other ranks know by `address`."""
    links = []
    for rank in range(count):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.setblocking(True)  # Whatever default time-out the user's code has set.
            channel = network.connection(ours)
            process = subprocess.Popen(
                command(__name__, str(theirs.fileno()), address),
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=[theirs.fileno()],
                env=environment(count) | {"LOCAL_RANK": str(rank)},
                start_new_session=True,
            )
        links.append(Link(f"learner rank {rank}", channel, process))
        resources.callback(links[-1].close)
    return links


def command(module: str, *arguments: str) -> list[str]:
    """Calls the module's `main` in a new interpreter. `multiprocessing` would rerun the script."""
    program = f"import sys; sys.path[:] = {import_path()!r}; from {module} import main"
    return [sys.executable, "-c", f"{program}; main(*sys.argv[1:])", *arguments]


def environment(workers: int) -> dict[str, str]:
    """For one of so many workers on this machine, which divide its cores unless told otherwise."""
    from covey.engine.threads import fit_to_cpus  # It imports torch.

    return {"OMP_NUM_THREADS": str(max(1, fit_to_cpus() // workers)), **os.environ}


def main(descriptor: str, address: str) -> NoReturn:
    os.set_inheritable(int(descriptor), False)
    serve(Connection(int(descriptor)), address)


def serve(channel: Connection, address: str) -> NoReturn:
    """Answer the driver's calls, and exit when it hangs up."""
    for number in DRIVERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    loop = asyncio.new_event_loop()

    async def answer(number: int, message: bytes) -> None:
        with suppress(OSError):
            wire.write(channel, number, await host.answer(message))

    def listen() -> None:
        """On a thread of its own, so that it notices even during a collective call."""
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*wire.read(channel)), loop)
        finally:
            os._exit(0)

    Thread(target=listen, daemon=True).start()
    from covey.backends.distributed.host import Host

    host = Host(address)
    while True:
        loop.run_forever()
