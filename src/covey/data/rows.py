"""A data file's text, and its lines."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from covey.errors import InputError

# Turn a cell's value into plain Python values and into text.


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


# What every reader yields, and the limits on it.


MAX_CHARACTERS = 50_000_000
MAX_DEPTH = 100


class Row(NamedTuple):
    place: str
    """For messages: `train.jsonl, line 12`."""
    columns: Any
    from_table: bool = False
    """Whether the row is from CSV, TSV or a workbook, where every cell is text."""


class BadRow(Exception):
    """Why a row cannot be read. The caller knows its place."""


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row has more than {MAX_CHARACTERS:,} characters. Look for a quote that is "
        "not closed, or keep the bulk in a file that the row names."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row nests more than {MAX_DEPTH} levels deep. Flatten it.")


def within_limits(place: str, columns: Any) -> Row:
    """A row of Python values. Walking it depth first ends soon, even if it holds itself."""
    size, pending = 0, [(columns, 1)]
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep(place)
        items = value.values() if isinstance(value, Mapping) else value
        for item in items if isinstance(value, Mapping | list | tuple) else ():
            size += len(item) if isinstance(item, str | bytes) else 1
            if isinstance(item, dict | list | tuple):
                pending.append((item, depth + 1))
        if size > MAX_CHARACTERS:
            raise too_large(place)
    return Row(place, columns)


# A data file's text, and its lines.


# Joined files leave a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
PADDING = " \t\n\f\v\xa0\u200b\ufeff\x1a\x00"


class Text(NamedTuple):
    """The decoded content of a file, and the file's name for messages."""

    content: str
    name: str

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def lines(self) -> Iterator[str]:
        """Each line with its newline. `str.splitlines` would also split at U+2028 and the like."""
        content, start, number = self.content, 0, 1
        while start < len(content):
            end = content.find("\n", start) + 1 or len(content)
            if end - start > MAX_CHARACTERS:
                raise too_large(self.place(number))
            yield content[start:end]
            start, number = end, number + 1
