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
_CHUNK = 1 << 20


def line_rows(text: Text) -> Iterator[Row]:
    for number, padded in enumerate(text.lines(), 1):
        if line := padded.strip(PADDING):
            place = text.place(number)
            try:
                yield Row(place, parse(line, place))
            except json.JSONDecodeError as error:
                raise InputError(f"{place}: {_cause(error)}. {_SHAPE}") from None


def array_rows(text: Text) -> Iterator[Row]:
    """One row at a time, so that each has its line and the file is never in memory whole."""
    cursor = _Cursor(text)
    cursor.take("[")
    number = 0
    while not cursor.take("]"):
        number += 1
        yield cursor.row(number)
        if not cursor.take(",") and cursor.peek() != "]":
            found = repr(cursor.peek()) if cursor.peek() else "the end of the file"
            raise InputError(f"{cursor.place}: expected , or ] after row {number}, not {found}.")
    if cursor.peek():
        raise InputError(f"{cursor.place}: the file goes on after its JSON array. {_SHAPE}")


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


class _Cursor:
    """A position in a text that is read as needed."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._held = ""
        self._at = 0
        self._line = 1

    @property
    def place(self) -> str:
        return self._text.place(self._line)

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            gap = _GAP.match(self._held, self._at)
            self._move_to(gap.end() if gap else self._at)
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self, number: int) -> Row:
        self.peek()
        place = f"{self.place}, row {number}"
        value, end = self._value(place)
        raw = self._held[self._at : end]
        if (mended := self._text.mended(raw, self._line)) is not raw:
            value = parse(mended, place)
        self._move_to(end)
        return Row(place, value)

    def _value(self, place: str) -> tuple[Any, int]:
        while True:
            try:
                return _decode(self._held, self._at, place)
            except json.JSONDecodeError as error:
                # The longest word or escape that the end of a chunk can split has 12 characters.
                cut_off = error.pos > len(self._held) - 12 or error.msg.startswith("Unterminated")
                if cut_off and len(self._held) - self._at > MAX_CHARACTERS:
                    raise too_large(place) from None
                if not (cut_off and self._read_more()):
                    raise self._refusal(error) from None

    def _refusal(self, error: json.JSONDecodeError) -> InputError:
        self._move_to(error.pos)
        ended = error.pos >= len(error.doc)
        cause = "the file ends before its JSON array does" if ended else _syntax(error, "")
        return InputError(f"{self.place}: {cause}.")

    def _move_to(self, position: int) -> None:
        self._line += self._held.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        more = self._text.read(max(_CHUNK, len(self._held) - self._at))
        if more:
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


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
