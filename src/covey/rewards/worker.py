"""The reward worker process, and the pickling that takes a reward function to it.

A worker's first message is a `WorkerSetup`, and each later one is a `RewardCall`. The other side is
`runner.WorkerProcess`. A worker imports no torch, unless the user's function does.
"""

import asyncio
import functools
import inspect
import io
import marshal
import pickle
import sys
import sysconfig
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from covey.errors import InputError
from covey.images import Image
from covey.rewards.function import Failure, Result, RewardFunction, failure
from covey.runtime import plugins, rpc
from covey.runtime.machine import usable_cpus

_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES.append(Path(__file__).parents[1])
_CACHED_FUNCTION = type(functools.cache(len))

loading = False
"""Whether this process is a worker that is importing its function."""


class UnsendableError(Exception):
    """A value cannot be pickled here, or unpickled in a worker. The message says why."""


Reply = Result | Failure | InputError | UnsendableError


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker needs to build its `RewardFunction`. `function` and `options` are pickled."""

    name: str
    function: bytes
    options: bytes
    timeout: float
    argv: list[str]


def usual_workers() -> int:
    """The default number of workers for one reward."""
    return min(max(usable_cpus(), 2), 8)


def main() -> None:
    """In a worker: load the reward function, and answer calls until the parent hangs up."""
    channel = rpc.connect_to_parent()
    with suppress(EOFError, ConnectionError):
        number, setup = rpc.read(channel)
        function = _load(pickle.loads(setup))
        if isinstance(function, Exception):
            rpc.write(channel, number, pickle.dumps(function))
            return
        rpc.write(channel, number, pickle.dumps(Result([])))
        if function.signature.is_async:
            asyncio.run(rpc.serve(channel, functools.partial(_answer, function)))
        else:
            _serve_in_turn(function, channel)


def _load(setup: WorkerSetup) -> RewardFunction | InputError | UnsendableError:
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


def _serve_in_turn(function: RewardFunction, channel: Connection) -> None:
    """Call a plain function on the main thread with no loop, so signals and `asyncio.run` work."""
    with asyncio.Runner() as runner:
        while True:
            number, call = rpc.read(channel)
            reply = _begin(function, call)
            if inspect.isawaitable(reply):
                reply = runner.run(_finish(reply))
            rpc.write(channel, number, pickle.dumps(reply))


async def _answer(function: RewardFunction, call: bytes) -> bytes:
    return pickle.dumps(await _finish(_begin(function, call)))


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


def pack(value: Any) -> bytes:
    """Pickle a value for a worker, or raise `UnsendableError`."""
    file = io.BytesIO()
    try:
        _RewardPickler(file).dump(value)
    except Exception as error:
        raise UnsendableError(str(error)) from None
    return file.getvalue()


def pack_function(function: Any, spec: str | None) -> bytes:
    """Pickle a user's function for a worker, or raise `UnsendableError`.

    `spec` is the `file.py:name` or `package.module:name` that the function was loaded by, if any.
    The worker then loads it in the same way.
    """
    if spec is not None and not _names_running_script(spec):
        return pack(_LoadBySpec(spec))
    if (module := _users_module(function)) is not None:
        # By value, the worker sees the module's globals as they are now, and never runs its file.
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(UnsendableError):
                return pack(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return pack(function)


class _LoadBySpec:
    """Unpickles as the object that a `file.py:name` spec names."""

    def __init__(self, spec: str) -> None:
        self._spec = spec

    def __reduce__(self) -> tuple[Any, ...]:
        return plugins.load, (self._spec, "rewards")


class _RewardPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.nn.Module):
            raise TypeError("it holds a torch model, and each worker would need a copy")
        # pickle sends only the name of a cached function, and a worker has no `__main__` of ours.
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
            return _rebuild_cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, Image) and isinstance(value.source, Path):  # A worker can read it.
            return Image, (value.digest, value.size, value.source)
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _rebuild_cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _names_running_script(spec: str) -> bool:
    place = spec.rpartition(":")[0]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return place == "__main__" or (
        script is not None and Path(script).resolve() == Path(place).expanduser().resolve()
    )


def _users_module(function: Any) -> ModuleType | None:
    """The function's module, unless that is a library or is pickled by value already."""
    while isinstance(function, functools.partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return None
    return None if file and any(map(Path(file).is_relative_to, _LIBRARIES)) else module
