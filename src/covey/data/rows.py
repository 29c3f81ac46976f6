"""A row of data as it was read: its size limits, the roles of its columns, and its cells' values.

A role is what a column is for, such as `prompt` or `answer`. A column gets a role by having one of
the `USUAL_NAMES`, or by being chosen in `data.columns`.
"""

import ast
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from covey.errors import InputError

_LARGEST_EXACT_WHOLE = 2**53
MAX_CHARACTERS = 50_000_000
MAX_DEPTH = 100
_SHORT_ANSWERS = ("final_answer", "answer", "gold", "ground_truth", "reward_model")
USUAL_NAMES = {
    "prompt": ("prompt", "messages", "question", "problem", "query", "instruction"),
    "answer": (*_SHORT_ANSWERS, "label", "solution", "target"),
    "response": ("response",),
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools",),
    "id": ("id",),
    "completion": ("completion",),
}
"""For each role, the names of the columns that play the role without any setting."""
FALLBACK_NAMES = {"prompt": ("conversations", "conversation"), "response": ("completion", "output")}
"""The columns that play a role only in a row where none of the usual ones has a value."""
_WORKING = re.compile(r"[\s=]|\\boxed")
ABSENT: Any = object()
"""What `lookup` returns for a column that the row lacks, since None is a cell's value."""
Chosen = Mapping[str, str]
"""The columns that `data.columns` names, by their key there: `answer`, or `context[0]`."""


class Row(NamedTuple):
    """What every reader yields: one row's columns, and where the row came from."""

    place: str
    """The row's location, for messages: `train.jsonl, line 12`."""
    columns: Any
    from_table: bool = False
    """Whether the row is from CSV, TSV or a workbook, where every cell is text."""


class BadRow(Exception):
    """Says why a row cannot be read. The caller adds the row's place, and raises `InputError`."""


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row has more than {MAX_CHARACTERS:,} characters. Look for a quote that is "
        "not closed, or keep the bulk in a file that the row names."
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: the row nests more than {MAX_DEPTH} levels deep. Flatten it.")


def within_limits(place: str, columns: Any) -> Row:
    """Make a `Row` of Python values, unless they are too large or nested too deeply.

    The walk is depth first, so it ends soon even if the row contains itself.
    """
    size = 0
    pending = [(columns, 1)] if isinstance(columns, Mapping | list | tuple) else []
    while pending:
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep(place)
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            size += len(item) if isinstance(item, str | bytes) else 1
            if isinstance(item, dict | list | tuple):
                pending.append((item, depth + 1))
        if size > MAX_CHARACTERS:
            raise too_large(place)
    return Row(place, columns)


def refuse_repeated_columns(names: Iterable[str], place: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {name[:40]!r}. Rename one.")


def columns_override(role: str, *names: str) -> str:
    """The command-line argument that gives columns a role, quoted for the shell, for messages."""
    return shlex.quote(f"data.columns.{role}={','.join(names)}")


def candidates(columns: Mapping[str, Any], role: str, chosen: Chosen) -> dict[str, Any]:
    """The row's values that could play a role, by column. Blank cells are left out."""
    found: dict[str, Any] = {}
    present = candidate_names(columns, role, chosen)
    for name in present:
        if found and is_fallback(name, role):
            break
        value = columns[name] if name in columns else lookup(columns, name)
        if type(value) is not str:
            if normalize_name(name) == "reward_model":  # verl keeps the gold answer one level down
                value = value.get("ground_truth") if isinstance(value, Mapping) else None
            if hasattr(value, "tolist"):
                value = to_python(value)
        if not is_blank(value):
            found[name] = value
    if role == "answer" and len(present) > 1:
        return {
            name: found[name] for name in found if not _is_worked_solution(name, found, present)
        }
    return found


def candidate_names(columns: Mapping[str, Any], role: str, chosen: Chosen) -> list[str]:
    """The names of the row's columns that could play a role, with the fallback ones last."""
    if role in chosen:
        return [chosen[role]]
    usual = _usual_names(tuple(columns), role)
    if chosen:  # With prompt = "target", that column is not the gold answer as well.
        return [
            name
            for name in usual
            if normalize_name(name) not in map(normalize_name, chosen.values())
        ]
    return usual


@lru_cache(maxsize=256)
def _usual_names(columns: tuple[str, ...], role: str) -> list[str]:
    usual = [name for name in columns if normalize_name(name) in USUAL_NAMES[role]]
    return usual + [name for name in columns if is_fallback(name, role)]


def role_columns(chosen: Chosen, role: str) -> list[str]:
    """The chosen columns of a role that takes several: `context`, `choices` or `ignore`."""
    return [name for key, name in chosen.items() if key.startswith(f"{role}[")]


def chosen_columns(columns: Iterable[str], chosen: Chosen) -> list[str]:
    """The row's columns that `data.columns` names, as a whole or by a key inside them."""
    named = {normalize_name(name.partition(".")[0]) for name in chosen.values()}
    return [name for name in columns if normalize_name(name) in named]


def is_fallback(name: str, role: str) -> bool:
    """Whether a column plays this role only in a row where no usual column does."""
    return normalize_name(name) in FALLBACK_NAMES.get(role, ())


def _is_worked_solution(name: str, found: Mapping[str, Any], present: list[str]) -> bool:
    """Whether a column holds a worked solution, while another holds the final answer."""
    outranking = {"solution": _SHORT_ANSWERS, "answer": ("final_answer",)}.get(
        normalize_name(name), ()
    )
    results = [
        str(found.get(other, "")) for other in present if normalize_name(other) in outranking
    ]
    text = str(found[name]).strip()
    return any(len(text) > len(result) for result in results) and bool(_WORKING.search(text))


def lookup(columns: Any, name: str) -> Any:
    """A cell by its column's name in any letter case, or by a dotted path. Else `ABSENT`."""
    if not hasattr(columns, "items"):
        return ABSENT
    if name in columns:
        return columns[name]
    for other, value in columns.items():
        if normalize_name(str(other)) == normalize_name(name):
            return value
    outer, dot, inner = name.partition(".")
    return lookup(lookup(columns, outer), inner) if dot else ABSENT


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """A column's name in lower case, with underscores for spaces and hyphens."""
    return "_".join(name.casefold().replace("-", " ").split())


def to_python(value: Any) -> Any:
    """Convert NumPy values to Python's. A float32 0.1 becomes 0.1, not 0.10000000149."""
    if isinstance(value, dict):
        return {key: to_python(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_python(item) for item in value]
    if not hasattr(value, "tolist"):
        return value
    if getattr(getattr(value, "dtype", None), "kind", "") != "f":
        return to_python(value.tolist())
    return [to_python(item) for item in value] if value.ndim else float(str(value))


def whole_numbers(value: Any) -> Any:
    """Convert each whole float to an int. A JSON file's 42.0 is a subclass, and stays as typed."""
    if isinstance(value, dict):
        return {key: whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    if type(value) is float and value.is_integer() and abs(value) <= _LARGEST_EXACT_WHOLE:
        return int(value)
    return value


def as_text(value: Any) -> str:
    """A cell as text: a number as it was written, and a list or a table as JSON."""
    if type(value) is str:
        return encodable(value)
    value = whole_numbers(to_python(value))
    if isinstance(value, bool | list | dict):
        return encodable(json.dumps(value, ensure_ascii=False, skipkeys=True, default=str))
    return encodable(str(value))


def encodable(text: str) -> str:
    """Return the text, or refuse a lone surrogate, which JSON can spell and tokenizers reject."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRow(f"{half} is half of a character. Complete it or remove it.") from None
    return text


def parse_collection(value: Any) -> Any:
    """Parse a text that spells a list or a table, as JSON or as pandas writes one to CSV.

    Any other value is returned as it is, in Python's own types.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return to_python(value)


def without_nulls(value: Any) -> Any:
    """Remove null keys at any depth. Arrow gives each table every key that any table has."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def words(text: str) -> str:
    """A text's words in lower case, one space apart, for comparing texts loosely."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def is_blank(value: Any) -> bool:
    """Whether a cell is absent, null, NaN or only white space."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value is ABSENT or (isinstance(value, float) and value != value)
