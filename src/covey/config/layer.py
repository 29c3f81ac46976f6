"""Settings from one source, and how a later source is laid over an earlier one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from covey.config.schema import Accepted, Key, dotted
from covey.errors import InputError


@dataclass
class Layer:
    values: dict[str, Any]
    source: str
    """For messages: a file's name, or "the command line"."""
    places: dict[Key, str] = field(default_factory=dict)
    """More exactly, where that is known: `run.toml, line 3`."""

    def __post_init__(self) -> None:
        self.values = self._spell_out(self.values, Accepted(), ())

    def place(self, key: Key) -> str:
        """Where the key was set, or else the nearest table that holds it."""
        prefixes = (key[:length] for length in range(len(key), 0, -1))
        return next((self.places[p] for p in prefixes if p in self.places), self.source)

    def has(self, key: Key) -> bool:
        return lookup(self.values, key) is not ABSENT

    def _spell_out(self, value: Any, accepted: Accepted, key: Key) -> Any:
        """Replace each short form by the long one that the settings' types describe."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key == ("env",) and (isinstance(value, str) or callable(value)):
            value = {"name": value}
        if accepted.fields and isinstance(value, Mapping):
            return self._spell_out_table(value, accepted, key)
        if accepted.item.fields and isinstance(value, Mapping) and (some := _by_index(value)):
            return {i: self._spell_out(x, accepted.item, (*key, i)) for i, x in some.items()}
        if accepted.sequence and value is not None:
            if isinstance(value, str) and value in accepted.choices:
                return value
            items = value if isinstance(value, list | tuple) else [value]
            if key[-1] == "rewards":
                items = [{"name": x} if isinstance(x, str) or callable(x) else x for x in items]
            if key[-1] == "teachers":
                items = [{"model": x} if isinstance(x, str) else x for x in items]
            return [self._spell_out(x, accepted.item, (*key, i)) for i, x in enumerate(items)]
        if value is None and accepted.fields and not accepted.nothing:
            return {}  # A YAML section whose keys are all commented out.
        return value

    def _spell_out_table(self, table: Mapping, accepted: Accepted, key: Key) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, value in table.items():
            first, dot, rest = str(name).partition(".")
            value = {rest: value} if dot else value
            entry = {first: self._spell_out(value, accepted.field(first), (*key, first))}
            if twice := _overlap(result, entry, key):
                raise InputError(f"{self.place(twice)}: {dotted(twice)} is set twice. Keep one.")
            result = merge(result, entry, accepted)
        return result


ABSENT: Any = object()


def lookup(value: Any, key: Key) -> Any:
    """The value at a key in nested tables and lists, or `ABSENT`."""
    for part in key:
        in_table = isinstance(value, dict) and part in value
        in_list = isinstance(value, list | tuple) and isinstance(part, int) and part < len(value)
        if not (in_table or in_list):
            return ABSENT
        value = value[part]
    return value


def leaves(values: Mapping[str, Any], accepted: Accepted | None = None) -> dict[str, Any]:
    """The values by dotted key. Only sections are opened: a list or a free table is one value."""
    accepted = accepted or Accepted()
    flat: dict[str, Any] = {}
    for name, value in values.items():
        field = accepted.field(name)
        if field.fields and isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in leaves(value, field).items()}
        else:
            flat[name] = value
    return flat


def merge(earlier: Any, later: Any, accepted: Accepted | None = None) -> Any:
    """Tables of settings merge key by key. Anything else, a list too, is replaced whole."""
    accepted = accepted or Accepted()
    if accepted.item.fields and isinstance(later, dict) and earlier is not None:
        return _merge_items(earlier, later, accepted.item)
    if isinstance(earlier, str) and "name" in accepted.fields:
        earlier = {"name": earlier}  # So `weight.high = 2` adjusts `weight = "ppo"`.
    if not (accepted.fields and isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    merged = {name: merge(earlier.get(name), later[name], accepted.field(name)) for name in later}
    return earlier | merged


def _by_index(table: Mapping) -> dict[int, Any]:
    """`{"1.steps": 5}` changes item 1 of a list. Empty for any other table."""
    items: dict[int, Any] = {}
    for name, value in table.items():
        index, dot, rest = str(name).partition(".")
        if not index.isdecimal():
            return {}
        items[int(index)] = items.get(int(index), {}) | {rest: value} if dot else value
    return items


def _merge_items(earlier: list | dict, changes: dict[int, Any], item: Accepted) -> list | dict:
    items = dict(enumerate(earlier)) if isinstance(earlier, list) else earlier
    items = items | {index: merge(items.get(index), new, item) for index, new in changes.items()}
    if isinstance(earlier, dict):
        return items
    if len(items) <= max(changes):
        raise InputError(f"There is no item {max(changes)}: a list's items count from 0.")
    return [items[index] for index in sorted(items)]


def _overlap(first: Any, second: Any, key: Key) -> Key | None:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return key
    shared = (_overlap(first[name], second[name], (*key, name)) for name in first if name in second)
    return next(filter(None, shared), None)
