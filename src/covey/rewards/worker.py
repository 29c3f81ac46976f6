"""The inside of a worker process, and the messages that it exchanges.

The first message in is a `Setup`, and each later one is a number and a pickled `RewardCall`. Each reply
has its message's number: 0 for the setup.
"""

import asyncio
import inspect
import os
import pickle
import socket
import struct
import sys
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from covey.errors import InputError
from covey.rewards.function import Failure, Result, RewardFunction, failure
from covey.rewards.pickling import UnsendableError

Reply = Result | Failure | InputError | UnsendableError

_LENGTH = struct.Struct("<Q")

loading = False
"""Whether this process is a worker that is importing its function."""


@dataclass(frozen=True)
class Setup:
    name: str
    function: bytes
    options: bytes
    timeout: float
    argv: list[str]


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    """Never blocks, even if the other side has stopped reading."""
    writer.write(_framed(message))


async def receive(reader: asyncio.StreamReader) -> Any:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def main(descriptor: int) -> None:
    """Returns when the other end of the socket closes."""
    os.set_inheritable(descriptor, False)
    # The descriptor itself stays open until the process ends, which is how that end is noticed.
    with socket.socket(fileno=os.dup(descriptor)) as channel, suppress(EOFError, ConnectionError):
        function = _load(_read(channel))
        if isinstance(function, Exception):
            channel.sendall(_framed((0, function)))
            return
        channel.sendall(_framed((0, Result([]))))
        if function.signature.is_async:
            asyncio.run(_serve_together(function, channel))
        else:
            _serve_in_turn(function, channel)


def _load(setup: Setup) -> RewardFunction | InputError | UnsendableError:
    global loading
    sys.argv, loading = setup.argv, True
    try:
        target, options = pickle.loads(setup.function), pickle.loads(setup.options)
    except (Exception, SystemExit) as error:
        return UnsendableError(f"{type(error).__name__}: {error}")
    finally:
        loading = False
    try:
        return RewardFunction(setup.name, target, options, setup.timeout)
    except InputError as error:
        return error


def _serve_in_turn(function: RewardFunction, channel: socket.socket) -> None:
    """On the main thread and outside any event loop, so signals and `asyncio.run` work."""
    with asyncio.Runner() as runner:
        while True:
            number, call = _read(channel)
            reply = _begin(function, call)
            if inspect.isawaitable(reply):
                reply = runner.run(_finish(reply))
            channel.sendall(_framed((number, reply)))


async def _serve_together(function: RewardFunction, channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def answer(number: int, call: bytes) -> None:
        send(writer, (number, await _finish(_begin(function, call))))

    running: set[asyncio.Task[None]] = set()
    while True:
        task = asyncio.create_task(answer(*await receive(reader)))
        running.add(task)
        task.add_done_callback(running.discard)


def _begin(function: RewardFunction, call: bytes) -> Reply | Awaitable[Reply]:
    try:
        return function.begin(pickle.loads(call))
    except InputError as error:
        return error
    except BaseException as error:
        return failure(error)


async def _finish(begun: Reply | Awaitable[Reply]) -> Reply:
    try:
        return await begun if inspect.isawaitable(begun) else begun
    except InputError as error:
        return error


def _framed(message: Any) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


def _read(channel: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_read_exactly(channel, _LENGTH.size))
    return pickle.loads(_read_exactly(channel, length))


def _read_exactly(channel: socket.socket, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (chunk := channel.recv(min(length - len(data), 1 << 20))):
            raise EOFError
        data += chunk
    return data
