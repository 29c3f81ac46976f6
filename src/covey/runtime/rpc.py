"""Remote procedure calls to worker processes, over `multiprocessing.connection`.

Reward workers, learner ranks and Ray actors all use this. A call and its reply are pickled bytes,
paired by a number, so a worker may answer in any order. Unpickling runs code, so a connection must
be private (a socket pair, a socket in a private folder) or authenticated before it comes here.
"""

import asyncio
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import cloudpickle

from covey.errors import InputError, RunError
from covey.runtime.processes import ChildProcess, lifelines

_NUMBER_BYTES = 8
_LARGEST_COPIED = 2**16
_STDERR = 2


class WorkerLost(Exception):
    """The worker has ended, and will never reply."""


class Worker(ABC):
    """The caller's handle on a worker. Any thread may use it, and sending never blocks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.ended: Future[str] = Future()
        """How the worker ended, as words that follow its name, such as "was stopped"."""
        self._pending: dict[int, Future[bytes]] = {}
        self._numbers = count()
        self._lock = Lock()

    def send(self, message: Any) -> Future[bytes]:
        """Send a call. The future holds the reply, or raises `WorkerLost`."""
        reply: Future[bytes] = Future()
        reply.set_running_or_notify_cancel()  # A caller that stops waiting cannot undo the call.
        with self._lock:
            if self.ended.done():
                reply.set_exception(WorkerLost())
                return reply
            self._pending[number := next(self._numbers)] = reply
        self._post(number, message)
        return reply

    def end(self, reason: str = "was stopped") -> None:
        """Kill the worker if it is still alive, without waiting for it."""
        if self._mark_dead(reason):
            self._kill()

    def _mark_dead(self, reason: str) -> bool:
        """Fail the pending calls. Returns False if the worker was known to be dead already."""
        with self._lock:
            if self.ended.done():
                return False
            self.ended.set_result(reason)
            pending, self._pending = self._pending, {}
        for reply in pending.values():
            reply.set_exception(WorkerLost())
        return True

    def _replied(self, number: int, data: bytes) -> None:
        with self._lock:
            reply = self._pending.pop(number, None)
        if reply is not None:
            reply.set_result(data)

    @abstractmethod
    def _post(self, number: int, message: Any) -> None:
        """Deliver a call, and later call either `_replied` or `_mark_dead`."""

    @abstractmethod
    def _kill(self) -> None: ...


class SocketWorker(Worker):
    """A worker at the other end of a connection. The worker exits when the connection closes."""

    def __init__(self, name: str, channel: Connection, child: ChildProcess | None = None) -> None:
        super().__init__(name)
        self._channel, self.child = channel, child
        lifelines.add(channel)
        self._outbox: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._threads = [
            Thread(target=job, name="covey rpc", daemon=True) for job in (self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def ask_to_exit(self) -> None:
        """Tell the worker that no more calls will come."""
        hang_up(self._channel, socket.SHUT_WR)

    def close(self) -> None:
        """Kill the worker, and wait until it is gone."""
        self.end()
        for thread in self._threads:
            thread.join()
        self._channel.close()
        if self.child:
            self.child.stop()

    def _post(self, number: int, message: bytes) -> None:
        self._outbox.put((number, message))

    def _kill(self) -> None:
        self._outbox.put(None)
        hang_up(self._channel)
        if self.child:
            self.child.kill()

    def _write(self) -> None:
        with suppress(OSError):
            while frame := self._outbox.get():
                write(self._channel, *frame)

    def _read(self) -> None:
        with suppress(OSError, EOFError):
            while True:
                self._replied(*read(self._channel))
        self.end(self._crash_message())

    def _crash_message(self) -> str:
        if self.child:
            with suppress(subprocess.TimeoutExpired):
                status = self.child.process.wait(timeout=5)
                if status == -signal.SIGKILL:
                    return "was killed, perhaps for lack of memory"
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                return f"died ({cause})"
        return "died, or its connection broke"


def spawn(name: str, command: Sequence[str], **options: Any) -> SocketWorker:
    """Start a worker process, which calls `connect_to_parent`. `options` are for `Popen`.

    What the worker prints goes to standard error, since standard output may hold `--json`.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for end in (ours, theirs):
            end.setblocking(True)  # Whatever default time-out the user's code has set.
        descriptor = theirs.fileno()
        child = ChildProcess(
            [*command, str(descriptor)], stdout=_STDERR, pass_fds=[descriptor], **options
        )
        return SocketWorker(name, Connection(ours.detach()), child)


def connect_to_parent() -> Connection:
    """In a process that `spawn` has started: its end of the connection."""
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


async def serve(
    channel: Connection,
    answer: Callable[[bytes], Awaitable[bytes]],
    on_hang_up: Callable[[], None] = lambda: None,
) -> None:
    """In a worker: answer calls concurrently, until the caller hangs up.

    `on_hang_up` runs on another thread, and so runs even while a call blocks the event loop.
    """
    loop = asyncio.get_running_loop()

    async def respond(number: int, call: bytes) -> None:
        with suppress(OSError):
            write(channel, number, await answer(call))

    def listen() -> None:
        try:
            with suppress(OSError, EOFError):
                while True:
                    asyncio.run_coroutine_threadsafe(respond(*read(channel)), loop)
        finally:
            on_hang_up()
            loop.call_soon_threadsafe(hung_up.set)

    hung_up = asyncio.Event()
    Thread(target=listen, daemon=True).start()
    await hung_up.wait()


def write(channel: Connection, number: int, message: bytes) -> None:
    """Send a call or a reply, after the number that pairs the two."""
    header = number.to_bytes(_NUMBER_BYTES)
    if len(message) <= _LARGEST_COPIED:
        channel.send_bytes(header + message)
    else:  # Joining them would copy what may be gigabytes of weights.
        channel.send_bytes(header)
        channel.send_bytes(message)


def read(channel: Connection) -> tuple[int, bytes]:
    """Receive what `write` has sent. No message is empty."""
    frame = channel.recv_bytes(_NUMBER_BYTES + _LARGEST_COPIED)
    return int.from_bytes(frame[:_NUMBER_BYTES]), frame[_NUMBER_BYTES:] or channel.recv_bytes()


def hang_up(channel: Connection, how: int = socket.SHUT_RDWR) -> None:
    """End a connection at both ends. Unlike `close`, this wakes a thread that is reading it."""
    with suppress(OSError), socket.socket(fileno=os.dup(channel.fileno())) as duplicate:
        duplicate.setblocking(True)  # A default time-out would change the original's mode too.
        duplicate.shutdown(how)


def call(method: str, *arguments: Any) -> bytes:
    """A pickled call. `method` is a dotted path from the object that the worker serves."""
    return dumps((method, arguments))


def dumps(value: Any) -> bytes:
    """Pickle a value, with functions by value and tensors on the CPU."""
    file = io.BytesIO()
    _TensorPickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    """Unpickle a call or a reply. A reply that is an exception is raised."""
    value = pickle.loads(data)
    if isinstance(value, Exception):
        raise value
    return value


def picklable_error(error: Exception) -> Exception:
    """The error, fit to be raised in another process. An unexpected error takes its traceback."""
    note = "In a worker:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        pickle.loads(dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, InputError | RunError):
        error.add_note(note)
    return error


class _TensorPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        # torch's own pickling is slow, keeps the device, and sends a view's whole storage.
        if torch is not None and type(value) is torch.Tensor:
            raw = value.detach().to("cpu").contiguous().as_strided([value.numel()], [1])
            data = pickle.PickleBuffer(raw.view(torch.uint8).numpy())
            return _rebuild_tensor, (data, value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def _rebuild_tensor(data: bytearray, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(shape)
