"""Settings from one source, and how a later source is laid over an earlier one."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from covey.config.settings import Settings
from covey.errors import InputError

# Questions about the settings' own types: which keys exist, and what each accepts.


Key = tuple[str | int, ...]
"""The way to a value, such as `("rewards", 0, "weight")`."""


class Accepted:
    """What a type annotation accepts, with its unions opened."""

    def __init__(self, annotation: Any = Settings) -> None:
        self.types = list(_alternatives(annotation))

    @classmethod
    def at(cls, key: Key) -> "Accepted":
        """An unknown key accepts `object`: it is read without guidance, and refused later."""
        accepted = cls()
        for part in key:
            accepted = accepted.item if isinstance(part, int) else accepted.field(part)
        return accepted

    def __contains__(self, kind: Any) -> bool:
        return any((get_origin(option) or option) is kind for option in self.types)

    @property
    def nothing(self) -> bool:
        return NoneType in self or Any in self

    @property
    def choices(self) -> list[Any]:
        literals = [option for option in self.types if get_origin(option) is Literal]
        return [choice for literal in literals for choice in get_args(literal)]

    @property
    def fields(self) -> dict[str, FieldInfo]:
        """Empty unless a table of settings is accepted."""
        for option in self.types:
            if isinstance(option, type) and issubclass(option, BaseModel):
                return option.model_fields
        return {}

    @property
    def sequence(self) -> bool:
        return list in self or tuple in self

    @property
    def item(self) -> "Accepted":
        for option in self.types:
            if get_origin(option) in (list, tuple):
                return Accepted(get_args(option)[0])
        return Accepted(Any if Any in self else object)

    def field(self, name: str) -> "Accepted":
        field = self.fields.get(name)
        return Accepted(field.annotation if field else object)


def all_keys(accepted: Accepted | None = None, prefix: str = "") -> Iterator[str]:
    """Every dotted key, tables included."""
    accepted = accepted or Accepted()
    for name in accepted.fields:
        yield prefix + name
        yield from all_keys(accepted.field(name), f"{prefix}{name}.")


def dotted(key: Key) -> str:
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)
    return text.removeprefix(".")


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for option in get_args(annotation):
            yield from _alternatives(option)
    else:
        yield annotation


# Unquoted words, on the command line and in YAML, take the type of the setting that they are for.
#
# So `007` is a name for `out` and a number for `seed`, and `1e-5` is a number although YAML 1.1
# says otherwise.


_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


def interpret(word: str, accepted: Accepted) -> Any:
    if word in accepted.choices:
        return word
    if accepted.sequence and not _is_null(word, accepted):
        return interpret(word, accepted.item)
    if _is_null(word, accepted):
        return None
    text = str in accepted or Any in accepted or bool(accepted.fields)
    if word.lower() in _BOOLEANS and (bool in accepted or not text):
        # In a row of data, which has no declared types, "yes" and "007" are answers.
        untyped = object in accepted and word not in ("true", "false")
        return word if untyped else _BOOLEANS[word.lower()]
    if int in accepted or float in accepted or (not text and _JSON_NUMBER.fullmatch(word)):
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    return word


def _is_null(word: str, accepted: Accepted) -> bool:
    if word.lower() == "none":  # Where names are accepted, it may be one.
        return accepted.nothing and str not in accepted
    return word.lower() in ("null", "~", "")


# Settings from one source, and how a later source is laid over an earlier one.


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
