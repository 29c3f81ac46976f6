"""Read JSON: one object on each line, or one array of them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from covey.data.row import MAX_CHARACTERS, MAX_DEPTH, Row, too_deep, too_large, within_limits
from covey.data.text import PADDING, Text
from covey.errors import InputError

_SHAPE = 'Each line must be one whole object, such as {"prompt": "...", "answer": "..."}.'
_GAP = re.compile(f"[{PADDING}]*")


def line_rows(text: Text) -> Iterator[Row]:
    for number, padded in enumerate(text.lines(), 1):
        if line := padded.strip(PADDING):
            place = text.place(number)
            try:
                yield Row(place, parse(line, place))
            except json.JSONDecodeError as error:
                raise InputError(f"{place}: {_cause(error)}. {_SHAPE}") from None


def array_rows(text: Text) -> Iterator[Row]:
    """The rows of a JSON array, parsed one at a time so that each has its line number."""
    source = text.content
    at = _past_gap(source, source.index("[") + 1)
    number, line, counted = 0, 1, 0
    while not source.startswith("]", at):
        number, line, counted = number + 1, line + source.count("\n", counted, at), at
        place = f"{text.place(line)}, row {number}"
        try:
            value, end = _decode(source, at, place)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") and len(source) - at > MAX_CHARACTERS:
                raise too_large(place) from None
            ended = error.pos >= len(source)
            cause = "the file ends before its JSON array does" if ended else _syntax(error, "")
            raise _refusal(text, error.pos, f"{cause}.") from None
        yield Row(place, value)
        at = _past_gap(source, end)
        if source.startswith(",", at):
            at = _past_gap(source, at + 1)
        elif not source.startswith("]", at):
            found = repr(source[at]) if at < len(source) else "the end of the file"
            raise _refusal(text, at, f"expected , or ] after row {number}, not {found}.")
    if (rest := _past_gap(source, at + 1)) < len(source):
        raise _refusal(text, rest, f"the file goes on after its JSON array. {_SHAPE}")


def parse(source: str, place: str) -> Any:
    """Raises `JSONDecodeError` for bad syntax, which the caller can explain better."""
    value, end = _decode(source, 0, place)
    if rest := source[end:].lstrip():
        raise json.JSONDecodeError("Extra data", source, len(source) - len(rest))
    return value


def _decode(source: str, start: int, place: str) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(source, start)
    except json.JSONDecodeError:
        raise
    except _RepeatedKey as error:
        raise InputError(f"{place}: the key {error} has two values. Keep one.") from None
    except ValueError:
        raise InputError(f"{place}: a number has too many digits. Put it in quotes.") from None
    except RecursionError:
        raise too_deep(place) from None
    if end - start > MAX_CHARACTERS:
        raise too_large(place)
    if source.count("{", start, end) + source.count("[", start, end) > MAX_DEPTH:
        within_limits(place, value)
    return value, end


def _past_gap(source: str, position: int) -> int:
    gap = _GAP.match(source, position)
    return gap.end() if gap else position


def _refusal(text: Text, position: int, cause: str) -> InputError:
    line = text.content.count("\n", 0, position) + 1
    return InputError(f"{text.place(line)}: {cause}")


def _cause(error: json.JSONDecodeError) -> str:
    if error.pos >= len(error.doc):
        return "the line ends before its object does"
    if error.doc[error.pos :] == ",":
        return "the line ends in a comma, as in a JSON array"
    return _syntax(error, f" at column {error.colno}")


def _syntax(error: json.JSONDecodeError, where: str) -> str:
    if error.doc.startswith(("```", "//", "/*", "#"), error.pos):
        return "JSON has no comments or Markdown fences; remove this one"
    if error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(
        ("}", "]"), error.pos
    ):
        return f"JSON allows no comma before {error.doc[error.pos]}; remove it"
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"not valid JSON ({error.msg.removesuffix(' at')}{where}, near {near!r})"


class _RepeatedKey(Exception):
    """Python's parser would keep the last value without a word."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _RepeatedKey(repr(key))
    return result


class _TypedFloat(float):
    """A number whose `str` is as it was typed, so that an answer of 2.50 stays 2.50."""

    typed: str

    def __str__(self) -> str:
        return self.typed


def _float(typed: str) -> float:
    plain = float(typed)
    if repr(plain) == typed and not plain.is_integer():  # A plain 42.0 would read as 42.
        return plain
    number = _TypedFloat(plain)
    number.typed = typed
    return number


_DECODER = json.JSONDecoder(
    strict=False, parse_float=_float, parse_constant=_float, object_pairs_hook=_object
)
