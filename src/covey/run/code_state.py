"""Tell the values that the user's code changes as it runs, such as caches, from its inputs."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from covey.local_modules import is_local
from covey.run import bytecode

MISSING: Any = object()

_CHANGE_FIRST_ARGUMENT = {"heappush", "heappop", "heappushpop", "insort", "shuffle"}
_CACHED = type(cache(len))


class Place(NamedTuple):
    """Where a value is kept: in a namespace, a closure cell, an object or a container."""

    owner: Any
    key: Any
    value: Any
    name: str
    """As the code spells it, such as `config.sign`."""


class State:
    """The places that functions assign to, and the containers that they change."""

    def __init__(self) -> None:
        self._places: set[tuple[int, Any]] = set()
        self._containers: set[int] = set()
        self._analysed: set[tuple[int, ...]] = set()

    def holds(self, owner: Any, key: Any, value: Any) -> bool:
        return (_id(owner), key) in self._places or id(value) in self._containers

    def _add(self, function: FunctionType, /, *arguments: Any, **keywords: Any) -> None:
        code = function.__code__
        given = dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False)) | keywords
        if (call := (id(function), *map(id, given.values()))) in self._analysed:
            return
        self._analysed.add(call)
        given = defaults(function) | given
        for access in bytecode.accesses(code):
            path = list(places(function, access, given))
            is_whole = len(path) == len(access.keys) + 1
            if not path:
                continue
            owner, key, value, _ = path[-1]
            if access.action == "assign" and is_whole:
                self._places.add((_id(owner), key))
            elif access.action in ("assign", "mutate"):
                if not self.add_method(value, access.method):
                    self._add_container(value)
            elif access.action == "call":
                values = [_value(function, each, given) for each in access.arguments]
                if values and (access.variable, *access.keys)[-1] in _CHANGE_FIRST_ARGUMENT:
                    self._add_container(values[0])
                elif is_whole and not self.add_method(owner, key, *values):
                    self.add_call(value, *values)
            for place in path:
                if isinstance(place.value, property):
                    self.add_call(place.value.fget, place.owner)

    def add_call(self, callee: Any, /, *arguments: Any, **keywords: Any) -> bool:
        """Note what a call with these arguments changes. False if it runs no code of the user's."""
        if isinstance(callee, MethodType):
            callee, arguments = callee.__func__, (callee.__self__, *arguments)
        callee = attribute(callee, "__wrapped__") if _is_cached(callee) else callee
        if not (isinstance(callee, FunctionType) and is_users(callee)):
            return self.add_method(callee, "__call__", *arguments)
        self._add(callee, *arguments, **keywords)
        return True

    def add_method(self, owner: Any, name: Any, *arguments: Any) -> bool:
        """`add_call` for a method and the inherited ones that `super()` may reach."""
        kind = owner if isinstance(owner, type) else type(owner)
        found = False
        for method in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            if isinstance(method, classmethod):
                found |= self.add_call(method.__func__, kind, *arguments)
            elif isinstance(method, FunctionType) or _is_cached(method):
                found |= self.add_call(method, owner, *arguments)
        return found

    def _add_container(self, value: Any) -> None:
        if not isinstance(value, str | int | float | tuple | ModuleType | None):
            self._containers.add(id(value))


def _is_cached(function: Any) -> bool:
    return isinstance(function, _CACHED)


def is_users(function: FunctionType) -> bool:
    """Whether a function is the user's own. One from a notebook or `exec` has no file."""
    file = function.__globals__.get("__file__")
    return function.__globals__.get("__name__") == "__main__" or not file or is_local(file)


def defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_position = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(by_position) | (function.__kwdefaults__ or {})


def places(
    function: FunctionType, access: bytecode.Access, arguments: Mapping[str, Any]
) -> Iterator[Place]:
    """The variable's place, then each key's, as far as they lead without running code."""
    name, free = access.variable, function.__code__.co_freevars
    if access.is_global:
        place = Place(function.__globals__, name, function.__globals__.get(name, MISSING), name)
    elif name in free:
        cell = (function.__closure__ or ())[free.index(name)]
        place = Place(cell, name, MISSING, name)
        with suppress(ValueError):  # The cell is still empty.
            place = Place(cell, name, cell.cell_contents, name)
    else:
        place = Place(None, name, arguments.get(name, MISSING), name)
    yield place
    for key in access.keys:
        if (owner := place.value) is MISSING:
            return
        if isinstance(owner, dict) and not hasattr(type(owner), str(key)):
            place = Place(owner, key, dict.get(owner, key, MISSING), f"{place.name}[{key!r}]")
        elif isinstance(key, str):
            place = Place(owner, key, attribute(owner, key), f"{place.name}.{key}")
        else:
            return
        yield place


def attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored: no property or `__getattr__` runs."""
    if name == "__class__":
        return owner if isinstance(owner, type) else type(owner)
    value = inspect.getattr_static(owner, name, MISSING)
    if isinstance(value, MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, name, MISSING)
    return value


def _value(function: FunctionType, access: bytecode.Access | None, given: dict[str, Any]) -> Any:
    path = list(places(function, access, given)) if access else []
    return path[-1].value if access and len(path) == len(access.keys) + 1 else MISSING


def _id(owner: Any) -> int:
    """A module's attributes are its functions' globals."""
    return id(vars(owner) if isinstance(owner, ModuleType) else owner)
