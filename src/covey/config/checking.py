"""Turn merged values into `Settings`, or into one message with the place, cause and fix."""

import reprlib
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from covey.config import other_trainers
from covey.config.layer import ABSENT, Layer, lookup
from covey.config.schema import Accepted, Key, all_keys, dotted
from covey.config.settings import Settings
from covey.errors import InputError, suggest

_WRONG_TYPE = ("_type", "_parsing", "literal_error", "int_from_float", "is_instance_of")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def validate(values: dict[str, Any], layers: Sequence[Layer]) -> Settings:
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        key, cause = _explain(error.errors(), values)
        raise _placed(key, cause, layers) from None
    for key in _booleans_taken_for_numbers(values, settings, ()):
        raise _placed(key, _wrong_type(key, lookup(values, key)), layers)
    return settings


def describe_type(accepted: Accepted) -> str:
    options = [repr(choice) for choice in accepted.choices]
    options += [words for kind, words in _KINDS.items() if kind in accepted]
    options += ["a list"] * accepted.sequence + ["a table"] * bool(
        accepted.fields or dict in accepted
    )
    return " or ".join(options)


def _placed(key: Key, cause: str, layers: Sequence[Layer]) -> InputError:
    place = next((layer.place(key) for layer in reversed(layers) if layer.has(key)), None)
    if place is None and len(key) > 1:
        return _placed(key[:-1], cause, layers)
    return InputError(f"{place}: {cause}" if place and key else cause)


def _booleans_taken_for_numbers(given: Any, checked: Any, key: Key) -> Iterator[Key]:
    """pydantic reads `true` as 1, and its strict mode would refuse numpy's numbers."""
    if given is checked:
        return
    if isinstance(given, bool) and isinstance(checked, int | float):
        yield key
    elif isinstance(given, dict) and isinstance(checked, BaseModel):
        for name, value in given.items():
            yield from _booleans_taken_for_numbers(value, getattr(checked, name), (*key, name))
    elif isinstance(given, list) and isinstance(checked, list | tuple):
        for index, pair in enumerate(zip(given, checked, strict=False)):
            yield from _booleans_taken_for_numbers(*pair, (*key, index))


def _explain(errors: list[ErrorDetails], values: dict[str, Any]) -> tuple[Key, str]:
    # A misspelt key explains a missing one. A union fails once for each of its types, and the
    # one that got furthest is the one that was meant.
    def telling(error: ErrorDetails) -> tuple[bool, bool, int, bool]:
        kind = error["type"]
        depth = len(_key_of(error, values))
        return kind == "extra_forbidden", kind != "missing", depth, not kind.endswith(_WRONG_TYPE)

    error = max(errors, key=telling)
    key, kind = _key_of(error, values), error["type"]
    if kind == "extra_forbidden":
        return _first_leaf(key, values), _unknown(key, values)
    if kind == "missing":
        return key, _missing(key, error["loc"][-1])
    if kind.endswith(_WRONG_TYPE):
        return key, _wrong_type(key, error["input"])
    if kind in ("value_error", "assertion_error"):
        return key, str(error["ctx"]["error"])
    rule = error["msg"].partition(" ")[2].replace("should", "must", 1)
    rule = rule.partition(" after validation")[0]
    return key, f"{dotted(key)} {rule}, but is {_shown(error['input'])}."


def _key_of(error: ErrorDetails, values: dict[str, Any]) -> Key:
    """pydantic's location, less the names that it adds for the branches of a union."""
    key: Key = ()
    for part in error["loc"]:
        if lookup(values, (*key, part)) is not ABSENT:
            key = (*key, part)
    return key


def _first_leaf(key: Key, values: dict[str, Any]) -> Key:
    while isinstance(value := lookup(values, key), dict) and value:
        key = (*key, next(iter(value)))
    return key


def _unknown(key: Key, values: dict[str, Any]) -> str:
    whole = _first_leaf(key, values)
    if hint := other_trainers.hint(whole):
        return f"unknown setting {dotted(whole)!r}. {hint}"
    name, table = str(key[-1]).lower(), key[:-1]
    beside = {field: dotted((*table, field)) for field in Accepted.at(table).fields}
    anywhere = {full.rpartition(".")[2]: full for full in reversed(list(all_keys()))}
    leaf = str(whole[-1]).lower().rpartition(".")[2]
    nearest = (
        beside.get(name)
        or _closest(name, beside, 0.8)
        or anywhere.get(leaf)
        or _closest(name, beside, 0.6)
        or _closest(leaf, anywhere, 0.8)
    )
    hint = f"Did you mean {nearest!r}?" if nearest else suggest(name, beside)
    return f"unknown setting {dotted(key)!r}. {hint}"


def _closest(name: str, keys: dict[str, str], cutoff: float) -> str | None:
    return next((keys[match] for match in get_close_matches(name, keys, 1, cutoff)), None)


def _missing(key: Key, name: str | int) -> str:
    if isinstance(name, int):
        return f"{dotted(key)} has too few items."
    if not key and name == "model":
        return "No model is set. Name a config or a recipe, or set model to a hub id or a folder."
    return f"{dotted(key)} needs a {name}."


def _wrong_type(key: Key, value: Any) -> str:
    accepted = Accepted.at(key)
    message = f"{dotted(key)} must be {describe_type(accepted)}, not {_shown(value)}."
    choices = [choice for choice in accepted.choices if isinstance(choice, str)]
    if isinstance(value, str) and (near := get_close_matches(value.lower(), choices, 1)):
        return f"{message} Did you mean {near[0]!r}?"
    if accepted.fields:
        return f"{message} Its keys are: {', '.join(accepted.fields)}."
    return message


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return reprlib.repr(value)
