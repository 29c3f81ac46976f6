"""What every reader yields, and the limits on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from covey.errors import InputError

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
