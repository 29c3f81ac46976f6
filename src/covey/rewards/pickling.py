"""Turn a reward function, and what it is called with, into bytes for a worker process."""

import functools
import io
import marshal
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from covey.runtime import plugins

_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES.append(Path(__file__).parents[1])
_CACHED = type(functools.cache(len))


class UnsendableError(Exception):
    """A worker cannot have this value. The message says why."""


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise UnsendableError(str(error)) from None
    return file.getvalue()


def pack_function(function: Any, spec: str | None) -> bytes:
    """`spec` is the `file.py:name` or `package.module:name` that it was loaded by, if any."""
    if spec is not None and not _names_running_script(spec):
        return pack(_Loaded(spec))
    if (module := _users_module(function)) is not None:
        # By value, the worker sees the module's globals as they are now, and never runs its file.
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(UnsendableError):
                return pack(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return pack(function)


class _Loaded:
    """Unpickles as what a spec names."""

    def __init__(self, spec: str) -> None:
        self._spec = spec

    def __reduce__(self) -> tuple[Any, ...]:
        return plugins.load, (self._spec, "rewards")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.nn.Module):
            raise TypeError("it holds a torch model, and each worker would need a copy")
        # pickle sends only the name of a cached function, and a worker has no `__main__` of ours.
        if isinstance(value, _CACHED) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _names_running_script(spec: str) -> bool:
    place = spec.rpartition(":")[0]
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return place == "__main__" or (
        script is not None and Path(script).resolve() == Path(place).expanduser().resolve()
    )


def _users_module(function: Any) -> ModuleType | None:
    while isinstance(function, functools.partial):
        function = function.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return None
    return None if file and any(map(Path(file).is_relative_to, _LIBRARIES)) else module
