"""Look up the settings' keys and types, and merge the layers that settings come from.

A layer is one source of settings: a config, the command line or Python keywords. Layers are merged
as plain dicts, before pydantic validates the result.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from covey.config.sections import (
    AgentSettings,
    EnvSettings,
    RewardSettings,
    Source,
    TeacherSettings,
)
from covey.config.settings import Settings
from covey.errors import InputError

Key = tuple[str | int, ...]
"""The path to a value, such as `("rewards", 0, "weight")`."""
ABSENT: Any = object()
"""What `lookup` returns for a key that is not there, since None is a value."""
_BARE_KEYS: dict[Any, str] = {
    AgentSettings: "name",
    EnvSettings: "name",
    RewardSettings: "name",
    TeacherSettings: "model",
}
"""The key that a bare value stands for: `env = "guessing"` is `env.name = "guessing"`."""


class SettingType:
    """The type of one setting, as the list of its annotation's union members.

    `str in setting_type` tells whether the setting takes text.
    """

    def __init__(self, annotation: Any) -> None:
        self.types = list(_union_members(annotation))

    @classmethod
    def at(cls, key: Key) -> "SettingType":
        """The type of the setting at a key. An unknown key has the type `object`."""
        expected = ROOT
        for part in key:
            is_index = isinstance(part, int) and not expected.named_sources
            expected = expected.item if is_index else expected.field(str(part))
        return expected

    def __contains__(self, kind: Any) -> bool:
        return any((get_origin(option) or option) is kind for option in self.types)

    @cached_property
    def nullable(self) -> bool:
        return NoneType in self or Any in self

    @cached_property
    def choices(self) -> list[Any]:
        """The values of the setting's `Literal` members."""
        literals = [option for option in self.types if get_origin(option) is Literal]
        return [choice for literal in literals for choice in get_args(literal)]

    @cached_property
    def section(self) -> type[BaseModel] | None:
        """The pydantic model, if the setting is a table of settings."""
        classes = (option for option in self.types if isinstance(option, type))
        return next((option for option in classes if issubclass(option, BaseModel)), None)

    @cached_property
    def fields(self) -> dict[str, FieldInfo]:
        return self.section.model_fields if self.section else {}

    @cached_property
    def sequence(self) -> bool:
        """Whether the setting takes a list."""
        return list in self or tuple in self

    @cached_property
    def named_sources(self) -> bool:
        """Whether the setting is a table of data sources by name, as `data.eval_sets` is."""
        return dict[str, Source] in self.types

    @cached_property
    def item(self) -> "SettingType":
        """The type of each item, if the setting takes a list."""
        for option in self.types:
            if get_origin(option) in (list, tuple):
                return SettingType(get_args(option)[0])
        return SettingType(Any if Any in self else object)

    def field(self, name: str) -> "SettingType":
        """The type of one key, if the setting is a table of settings."""
        return self._field_types.get(name) or SettingType(Any if self.named_sources else object)

    @cached_property
    def _field_types(self) -> dict[str, "SettingType"]:
        return {name: SettingType(field.annotation) for name, field in self.fields.items()}


def _union_members(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _union_members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for option in get_args(annotation):
            yield from _union_members(option)
    else:
        yield annotation


ROOT = SettingType(Settings)
"""The type of a whole config."""


def all_keys(expected: SettingType = ROOT, prefix: str = "") -> Iterator[str]:
    """Yield every setting's dotted key, the tables' own keys included."""
    for name in expected.fields:
        yield prefix + name
        yield from all_keys(expected.field(name), f"{prefix}{name}.")


def dotted(key: Key) -> str:
    """A key as users write it, such as `rewards[0].weight`."""
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)
    return text.removeprefix(".")


@dataclass
class Layer:
    """The settings from one source, with short forms and dotted keys expanded into tables."""

    values: dict[str, Any]
    source: str
    """The source's name in messages: a file's name, or "the command line"."""
    places: dict[Key, str] = field(default_factory=dict)
    """Where each key was set, if that is known: `run.toml, line 3`."""

    def __post_init__(self) -> None:
        self.values = self._expand(self.values, ROOT, ())

    def place(self, key: Key) -> str:
        """Where a key was set, or else where the nearest table that holds the key was."""
        prefixes = (key[:length] for length in range(len(key), 0, -1))
        return next((self.places[p] for p in prefixes if p in self.places), self.source)

    def has(self, key: Key) -> bool:
        return lookup(self.values, key) is not ABSENT

    def _expand(self, value: Any, expected: SettingType, key: Key) -> Any:
        """Replace each short form, such as `rewards = "number"`, by the long form."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if expected.section in _BARE_KEYS and (isinstance(value, str) or callable(value)):
            value = {_BARE_KEYS[expected.section]: value}
        if (expected.fields or expected.named_sources) and isinstance(value, Mapping):
            return self._expand_table(value, expected, key)
        if expected.item.fields and isinstance(value, Mapping) and (edits := _by_index(value)):
            # An edit sets keys of an item, so a bare name is left for validation to refuse.
            return {
                i: self._expand(x, expected.item, (*key, i)) if isinstance(x, Mapping) else x
                for i, x in edits.items()
            }
        if expected.sequence and value is not None:
            if isinstance(value, str) and value in expected.choices:
                return value
            items = value if isinstance(value, list | tuple) else [value]
            return [self._expand(x, expected.item, (*key, i)) for i, x in enumerate(items)]
        if value is None and expected.fields and not expected.nullable:
            return {}  # A YAML section whose keys are all commented out.
        return value

    def _expand_table(self, table: Mapping, expected: SettingType, key: Key) -> dict[str, Any]:
        """Expand a table's dotted keys and values. Refuses a key that is set twice."""
        result: dict[str, Any] = {}
        for name, value in table.items():
            first, dot, rest = str(name).partition(".")
            value = {rest: value} if dot else value
            entry = {first: self._expand(value, expected.field(first), (*key, first))}
            if twice := _duplicate_key(result, entry, key):
                raise InputError(f"{self.place(twice)}: {dotted(twice)} is set twice. Keep one.")
            result = merge(result, entry, expected)
        return result


def lookup(value: Any, key: Key) -> Any:
    """The value at a key in nested tables and lists, or `ABSENT`."""
    for part in key:
        in_table = isinstance(value, dict) and part in value
        in_list = isinstance(value, list | tuple) and isinstance(part, int) and part < len(value)
        if not (in_table or in_list):
            return ABSENT
        value = value[part]
    return value


def leaves(values: Mapping[str, Any], expected: SettingType = ROOT) -> dict[str, Any]:
    """Flatten settings by dotted key. A list, or a free-form table, stays one value."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        field = expected.field(name)
        if field.fields and isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in leaves(value, field).items()}
        else:
            flat[name] = value
    return flat


def merge_layers(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Merge two whole configs. A data source's arguments and `data.balance` merge by key too."""
    merged: dict[str, Any] = merge(earlier, later)
    before, after = earlier.get("data"), later.get("data")
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return merged
    for key in after.keys() & {"train", "eval"}:
        merged["data"][key] = _merge_source(before.get(key), after[key])
    if "balance" in after:
        merged["data"]["balance"] = _deep_merge(before.get("balance"), after["balance"])
    return merged


def _merge_source(earlier: Any, later: Any) -> Any:
    """Add a later table's arguments to a data source. Another source replaces it."""
    if not (isinstance(earlier, str | dict) and isinstance(later, dict)):
        return later
    table = earlier if isinstance(earlier, dict) else {"name": earlier}
    return later if "name" in table and "name" in later else table | later


def _deep_merge(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {name: _deep_merge(earlier.get(name), value) for name, value in later.items()}


def merge(earlier: Any, later: Any, expected: SettingType = ROOT) -> Any:
    """Merge tables of settings key by key. Any other value, a list too, is replaced whole."""
    if expected.item.fields and isinstance(later, dict) and earlier is not None:
        return _merge_items(earlier, later, expected.item)
    if expected.named_sources and isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {name: _merge_source(earlier.get(name), later[name]) for name in later}
    if isinstance(earlier, str) and "name" in expected.fields:
        earlier = {"name": earlier}  # So `weight.high = 2` adjusts `weight = "ppo"`.
    if not (expected.fields and isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    merged = {name: merge(earlier.get(name), later[name], expected.field(name)) for name in later}
    return earlier | merged


def _by_index(table: Mapping) -> dict[int, Any]:
    """Group edits to list items, such as `{"1.steps": 5}`, by index. Empty for other tables."""
    items: dict[int, Any] = {}
    for name, value in table.items():
        index, dot, rest = str(name).partition(".")
        if not index.isdecimal():
            return {}
        items[int(index)] = items.get(int(index), {}) | {rest: value} if dot else value
    return items


def _merge_items(earlier: list | dict, changes: dict[int, Any], item: SettingType) -> list | dict:
    """Apply edits by index to a list of tables, or to earlier edits."""
    items = dict(enumerate(earlier)) if isinstance(earlier, list) else earlier
    items = items | {index: merge(items.get(index), new, item) for index, new in changes.items()}
    if isinstance(earlier, dict):
        return items
    if len(items) <= max(changes):
        raise InputError(f"There is no item {max(changes)}: a list's items count from 0.")
    return [items[index] for index in sorted(items)]


def _duplicate_key(first: Any, second: Any, key: Key) -> Key | None:
    """The first key that both values set, or None."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return key
    shared = (
        _duplicate_key(first[name], second[name], (*key, name)) for name in first if name in second
    )
    return next(filter(None, shared), None)
