"""Find the values that a function of the user's reads, without running any code."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from covey.local_modules import is_local
from covey.run import bytecode

MISSING: Any = object()


class Place(NamedTuple):
    """Where a value is kept: in a namespace, a closure cell, an object or a container."""

    owner: Any
    key: Any
    value: Any
    name: str
    """As the code spells it, such as `config.sign`."""


def is_users(function: FunctionType) -> bool:
    """Whether a function is the user's own. One from a notebook or `exec` has no file."""
    file = function.__globals__.get("__file__")
    return function.__globals__.get("__name__") == "__main__" or not file or is_local(file)


def defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_position = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(by_position) | (function.__kwdefaults__ or {})


def places(function: FunctionType, access: bytecode.Access) -> Iterator[Place]:
    """The variable's place, then each key's, as far as they lead without running code."""
    name, free = access.variable, function.__code__.co_freevars
    if access.is_global:
        place = Place(function.__globals__, name, function.__globals__.get(name, MISSING), name)
    else:
        cell = (function.__closure__ or ())[free.index(name)]
        place = Place(cell, name, MISSING, name)
        with suppress(ValueError):  # The cell is still empty.
            place = Place(cell, name, cell.cell_contents, name)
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
