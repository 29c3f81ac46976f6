"""Turn a cell's value into plain Python values and into text."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from covey.data.row import BadRow

_LARGEST_EXACT_WHOLE = 2**53


def builtin(value: Any) -> Any:
    """NumPy values as Python's. A float32 0.1 becomes 0.1, where `tolist` gives 0.10000000149."""
    if isinstance(value, dict):
        return {key: builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [builtin(item) for item in value]
    if not hasattr(value, "tolist"):
        return value
    if getattr(getattr(value, "dtype", None), "kind", "") != "f":
        return builtin(value.tolist())
    return [builtin(item) for item in value] if value.ndim else float(str(value))


def whole_numbers(value: Any) -> Any:
    """The value with each whole float as an int. A JSON float is a subclass, and stays as typed."""
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    if type(value) is float and value.is_integer() and abs(value) <= _LARGEST_EXACT_WHOLE:
        return int(value)
    return value


def as_text(value: Any) -> str:
    """Text as it is, a number as it was written, and a list or a table as JSON."""
    if type(value) is str:
        return encodable(value)
    value = whole_numbers(builtin(value))
    if isinstance(value, bool | list | dict):
        return encodable(json.dumps(value, ensure_ascii=False, skipkeys=True, default=str))
    return encodable(str(value))


def encodable(text: str) -> str:
    """The text, unless it has a lone surrogate, which JSON can spell and no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRow(f"{half} is half of a character. Complete it or remove it.") from None
    return text


def structured(value: Any) -> Any:
    """The list or table that a text spells, as JSON or as pandas writes one to CSV.

    Any other value is returned as it is, in Python's own types.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return builtin(value)


def without_nulls(value: Any) -> Any:
    """The value without null keys. Arrow gives each table every key that any table has."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
