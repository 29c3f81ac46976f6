"""Calls and replies as bytes. A reply that is an exception is raised."""

import io
import pickle
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from covey.errors import InputError, RunError

_NUMBER_BYTES = 8


def call(method: str, *arguments: Any) -> bytes:
    """`method` is a dotted path from the worker's `Host`."""
    return dumps((method, arguments))


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    value = pickle.loads(data)
    if isinstance(value, Exception):
        raise value
    return value


def portable(error: Exception) -> Exception:
    """The error, fit to be raised in another process. An unforeseen one takes its traceback."""
    note = "In a worker:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        pickle.loads(dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, InputError | RunError):
        error.add_note(note)
    return error


def write(channel: Connection, number: int, message: bytes) -> None:
    """Send a call or a reply, after the number that pairs the two."""
    channel.send_bytes(number.to_bytes(_NUMBER_BYTES))
    channel.send_bytes(message)


def read(channel: Connection) -> tuple[int, bytes]:
    return int.from_bytes(channel.recv_bytes(_NUMBER_BYTES)), channel.recv_bytes()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        # torch's own way is slow, keeps the device, and sends all that a view looks into.
        if torch is not None and type(value) is torch.Tensor:
            raw = value.detach().to("cpu").contiguous().as_strided([value.numel()], [1])
            data = pickle.PickleBuffer(raw.view(torch.uint8).numpy())
            return _tensor, (data, value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def _tensor(data: bytearray, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(
        shape
    )
