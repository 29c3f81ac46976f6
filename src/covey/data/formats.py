"""Read rows from JSON Lines, JSON arrays, CSV, TSV, Excel workbooks and Parquet.

Each reader yields `Row`s that know their line or row number, and explains a malformed file. A CSV
or workbook cell stays the text that was typed, so `007` is never 7.
"""

import csv
import json
import logging
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, islice
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile

from covey.data.python_sources import with_decimals
from covey.data.rows import (
    FALLBACK_NAMES,
    MAX_CHARACTERS,
    MAX_DEPTH,
    USUAL_NAMES,
    Row,
    normalize_name,
    refuse_repeated_columns,
    too_deep,
    too_large,
    within_limits,
)
from covey.errors import InputError, missing_extra

# Joined files leave a byte-order mark in the middle, and DOS tools end a file with Ctrl-Z.
PADDING = " \t\n\f\v\xa0\u200b\ufeff\x1a\x00"


class Text(NamedTuple):
    """The decoded content of a file, and the file's name for messages."""

    content: str
    name: str

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def lines(self) -> Iterator[str]:
        """Yield each line with its newline. `str.splitlines` would also split at U+2028."""
        content, start, number = self.content, 0, 1
        while start < len(content):
            end = content.find("\n", start) + 1 or len(content)
            if end - start > MAX_CHARACTERS:
                raise too_large(self.place(number))
            yield content[start:end]
            start, number = end, number + 1


# JSON Lines and JSON arrays

_SHAPE = 'Each line must be one whole object, such as {"prompt": "...", "answer": "..."}.'
_GAP = re.compile(f"[{PADDING}]*")


def jsonl_rows(text: Text) -> Iterator[Row]:
    """Yield the JSON object on each line that is not blank."""
    for number, padded in enumerate(text.lines(), 1):
        if line := padded.strip(PADDING):
            place = text.place(number)
            try:
                yield Row(place, _parse_json(line, place))
            except json.JSONDecodeError as error:
                raise InputError(f"{place}: {_line_error_cause(error)}. {_SHAPE}") from None


def json_array_rows(text: Text) -> Iterator[Row]:
    """Yield the items of a JSON array, parsed one at a time so that each has its line number."""
    source = text.content
    at = _skip_padding(source, source.index("[") + 1)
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
            cause = (
                "the file ends before its JSON array does" if ended else _syntax_cause(error, "")
            )
            raise _error_at(text, error.pos, f"{cause}.") from None
        yield Row(place, value)
        at = _skip_padding(source, end)
        if source.startswith(",", at):
            at = _skip_padding(source, at + 1)
        elif not source.startswith("]", at):
            found = repr(source[at]) if at < len(source) else "the end of the file"
            raise _error_at(text, at, f"expected , or ] after row {number}, not {found}.")
    if (rest := _skip_padding(source, at + 1)) < len(source):
        raise _error_at(text, rest, f"the file goes on after its JSON array. {_SHAPE}")


def _parse_json(source: str, place: str) -> Any:
    """Parse one JSON value. Bad syntax raises `JSONDecodeError`, for the caller to explain."""
    value, end = _decode(source, 0, place)
    if rest := source[end:].lstrip():
        raise json.JSONDecodeError("Extra data", source, len(source) - len(rest))
    return value


def _decode(source: str, start: int, place: str) -> tuple[Any, int]:
    """Parse the JSON value at `start`, within the size limits. Returns the value and its end."""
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


def _skip_padding(source: str, position: int) -> int:
    gap = _GAP.match(source, position)
    return gap.end() if gap else position


def _error_at(text: Text, position: int, cause: str) -> InputError:
    line = text.content.count("\n", 0, position) + 1
    return InputError(f"{text.place(line)}: {cause}")


def _line_error_cause(error: json.JSONDecodeError) -> str:
    if error.pos >= len(error.doc):
        return "the line ends before its object does"
    if error.doc[error.pos :] == ",":
        return "the line ends in a comma, as in a JSON array"
    return _syntax_cause(error, f" at column {error.colno}")


def _syntax_cause(error: json.JSONDecodeError, where: str) -> str:
    if error.doc.startswith(("```", "//", "/*", "#"), error.pos):
        return "JSON has no comments or Markdown fences; remove this one"
    follows_comma = error.doc[: error.pos].rstrip().endswith(",")
    if follows_comma and error.doc.startswith(("}", "]"), error.pos):
        return f"JSON allows no comma before {error.doc[error.pos]}; remove it"
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"not valid JSON ({error.msg.removesuffix(' at')}{where}, near {near!r})"


class _RepeatedKey(Exception):
    """A JSON object has a key twice. Python's parser would silently keep the last value."""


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
    """Parse a JSON float, and keep its spelling if Python would print it differently."""
    plain = float(typed)
    if repr(plain) == typed and not plain.is_integer():  # A plain 42.0 would read as 42.
        return plain
    number = _TypedFloat(plain)
    number.typed = typed
    return number


_DECODER = json.JSONDecoder(
    strict=False, parse_float=_float, parse_constant=_float, object_pairs_hook=_object
)


# CSV and TSV

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 50
"""How many lines from the top are searched for the header."""
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_logger = logging.getLogger("covey")


class _Header(NamedTuple):
    """A line that may be a table's header, as split by one delimiter."""

    line: int
    delimiter: str
    cells: list[str]


def csv_rows(text: Text, usual_delimiter: str, chosen: Collection[str]) -> Iterator[Row]:
    """Yield the rows of CSV or TSV as spreadsheets save it, detecting the header and delimiter.

    `chosen` are the names in `data.columns`, which help to find the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = text.lines()
    top = list(islice(lines, _HEADER_WITHIN))
    header = _best_header(list(_header_candidates(top, usual_delimiter + _DELIMITERS)), chosen)
    if header is None:
        return
    _warn_of_title(top[: header.line - 1], text.place(header.line))
    yield from _table_rows(_records(chain(top[header.line - 1 :], lines), header, text))


def _table_rows(records: Iterator[tuple[str, list[str]]]) -> Iterator[Row]:
    """Yield a table's rows. `records` gives the place and cells of each line, header first."""
    place, cells = next(records)
    names = _stripped(cells)
    refuse_repeated_columns(filter(None, names), place)
    repeats = []
    for place, cells in records:
        if cells[0].strip(PADDING) == names[0] and _stripped(cells) == names:
            repeats.append(place)
            continue
        if len(cells) < len(names) and names[len(cells)]:
            raise InputError(
                f"{place}: the row ends before its {names[len(cells)][:40]!r} cell. If a cell "
                "holds a line break, put it in quotes. If the cell is empty, add its separator."
            )
        yield Row(place, _columns(names, cells, place), from_table=True)
    if _TOTAL.fullmatch(cells[0]):
        raise InputError(f"{place}: the last row is a spreadsheet's totals. Remove it.")
    if repeats:
        message = "%s: %d row(s) from here on repeat the header, and were left out."
        _logger.warning(message, repeats[0], len(repeats))


def _has_prompt_column(cells: list[str], chosen: Collection[str]) -> bool:
    """Whether one of a header's cells names a prompt column, or a column in `data.columns`."""
    leading = {
        *USUAL_NAMES["prompt"],
        *FALLBACK_NAMES["prompt"],
        "completion",
        *map(normalize_name, chosen),
    }
    return any(normalize_name(cell[:100]) in leading for cell in cells)


def _best_header(options: list[_Header], chosen: Collection[str]) -> _Header | None:
    """Choose the first line that names a known column, with the delimiter that finds the most."""
    known = {*chain(*USUAL_NAMES.values()), *map(normalize_name, chosen)}

    def rank(header: _Header) -> tuple[bool, bool, int, int, int]:
        names = [normalize_name(cell[:100]) for cell in header.cells if cell]
        # A title may be the one word "Questions", and a cell below the header may be "answer".
        titled = len(names) > 1 and (header.line == first or not known.isdisjoint(names))
        found = _has_prompt_column(header.cells, chosen)
        return found, titled, -header.line, len(known.intersection(names)), len(names)

    first = options[0].line if options else 0
    return max(options, key=rank, default=None)


def _header_candidates(top: list[str], delimiters: str) -> Iterator[_Header]:
    for number, line in enumerate(top, 1):
        if not _has_content(line):
            continue
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                yield _Header(number, delimiter, _stripped(cells))


def _has_content(line: str) -> bool:
    """Whether a line holds more than separators, Excel's `sep=;` note or a Markdown fence."""
    content = line.strip(PADDING + _DELIMITERS + '"')
    return bool(content) and content.lower() not in ("sep=", "```", "```csv", "```tsv")


def _warn_of_title(above: list[str], place: str) -> None:
    if count := sum(map(_has_content, above)):
        _logger.warning("%s is the header; the %d line(s) above it were left out.", place, count)


def _records(lines: Iterable[str], header: _Header, text: Text) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each CSV record that is not blank, from the header on."""
    lines = iter(lines)
    first = next(lines)
    spaced = f"{header.delimiter} " in first
    reader = csv.reader(
        chain([first], lines), delimiter=header.delimiter, skipinitialspace=spaced, strict=True
    )
    place = text.place(header.line)
    try:
        for cells in reader:
            if len(joined := "".join(cells)) > MAX_CHARACTERS:
                raise too_large(place)
            if "\n" in joined and _swallowed_rows(cells, header):
                raise InputError(
                    f"{place}: a cell opens with a quote that closes only on line "
                    f"{header.line + reader.line_num - 1}, and the lines between look like rows. "
                    'Put a cell that has a quote in quotes, and double that quote: """Hi". If it '
                    "is one cell, save the rows as JSON Lines."
                )
            if joined.strip(PADDING) not in ("", "```"):
                yield place, cells
            place = text.place(header.line + reader.line_num)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(place) from None
        raise InputError(
            f"{place}: a cell opens with a quote that does not close at its end. Put the whole "
            'cell in quotes, and write each quote inside it twice: "He said ""yes"" to me".'
        ) from None


def _swallowed_rows(cells: list[str], header: _Header) -> bool:
    """Whether a stray quote seems to have joined several rows into one multi-line record."""
    delimiter = header.delimiter
    lines = [line for line in delimiter.join(cells).split("\n") if line]
    widths = {line.count(delimiter) + 1 for line in lines}
    if len(header.cells) < 2 or len(lines) < 2 or widths != {len(header.cells)}:
        return False
    # Prose has commas and semicolons of its own, with a space after each.
    return delimiter == "\t" or not any(f"{delimiter} " in line for line in lines)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip(PADDING) for cell in cells]


def _columns(names: list[str], cells: list[str], place: str) -> dict[str, Any]:
    """Pair a record's cells with the header's names. An unnamed cell is `column 3`, say."""
    width = len(names)
    while not names[width - 1]:
        width -= 1
    if any(_stripped(cells[width:])):
        raise InputError(
            f"{place}: the row has more cells than the {width} that the header names. If a cell "
            'holds the separator, put it in quotes, as in "1,000".'
        )
    cells = cells + [""] * (width - len(cells))
    return {
        name or f"column {number}": _cell_value(name, cell, place)
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        if name or cell
    }


def _cell_value(name: str, cell: str, place: str) -> Any:
    """A cell's text, or its parsed JSON if it holds chat messages or verl's `reward_model`."""
    if "{" not in cell or not (_MESSAGES.match(cell) or normalize_name(name) == "reward_model"):
        return cell
    try:
        return _parse_json(cell.strip(), place)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: {name!r} looks like a list or a table, but is not valid JSON ({error.msg}). "
            "Write the cell with json.dumps, or save the rows as JSON Lines."
        ) from None


# Excel workbooks

_DIGITS = 15
"""The most significant digits that Excel shows, so that 0.1 + 0.2 is 0.3."""


def workbook_rows(stream: IO[bytes], name: str, chosen: Collection[str]) -> Iterator[Row]:
    """Yield the rows of the one visible sheet with a prompt column, or else of the first sheet."""
    sheets = _sheets(stream, name)
    headers = {title: _sheet_header(cells, chosen) for title, cells in sheets.items()}
    found = {title: header for title, header in headers.items() if header is not None}
    with_prompts = [title for title in found if _has_prompt_column(found[title].cells, chosen)]
    if len(with_prompts) > 1:
        raise InputError(
            f"{name} has rows in several sheets: {', '.join(map(repr, with_prompts))}. Save each "
            "as a file of its own, or hide all but one."
        )
    for title in with_prompts or list(found)[:1]:
        lines, first = sheets[title], found[title].line
        place = f"{name}, sheet {title!r}, row"
        _warn_of_title(["".join(cells) for cells in lines[: first - 1]], f"{place} {first}")
        width = len(lines[first - 1])
        yield from _table_rows(
            (f"{place} {number}", cells + [""] * (width - len(cells)))
            for number, cells in enumerate(lines[first - 1 :], first)
            if "".join(cells).strip()
        )


def _sheet_header(lines: list[list[str]], chosen: Collection[str]) -> _Header | None:
    """The header of a sheet, whose lines are already split into cells."""
    top = enumerate(map(_stripped, lines[:_HEADER_WITHIN]), 1)
    return _best_header([_Header(line, "", cells) for line, cells in top if any(cells)], chosen)


def _sheets(stream: IO[bytes], name: str) -> dict[str, list[list[str]]]:
    """Each visible sheet's lines of cells, by the sheet's title."""
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(name, "data") from None
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and drawings.
            for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some programs record too small a size.
                    sheets[sheet.title] = [list(map(_cell_text, row)) for row in sheet.iter_rows()]
    except (BadZipFile, KeyError, SyntaxError, TypeError, ValueError, zlib.error) as error:
        raise InputError(f"{name} is a damaged workbook: {error}. Save it again.") from None
    return sheets


def _cell_text(cell: Any) -> str:
    """A workbook's cell as the text that Excel shows."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value).replace("_x000D_", "")  # Excel's spelling of a carriage return
    if cell.number_format.endswith("%"):
        return f"{value * 100:.{_DIGITS}g}%"
    if value != int(value):
        return f"{value:.{_DIGITS}g}"
    padded = re.fullmatch("0+", cell.number_format)
    return str(int(value)).zfill(len(cell.number_format) if padded else 0)


# Parquet

_ROWS_AT_ONCE = 256


def parquet_rows(stream: IO[bytes], name: str) -> Iterator[Row]:
    """Yield the rows of a Parquet file, with narrow floats as their shortest decimals."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise missing_extra(name, "data") from None
    try:
        file = ParquetFile(stream)
        _check_parquet_index(file, name)
        batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        values = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, columns in enumerate(with_decimals(values, file.schema_arrow), 1):
            yield within_limits(f"{name}, row {number}", columns)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, KeyError, OverflowError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{name} is damaged Parquet: {cause}. Save or copy it again.") from None


def _check_parquet_index(file: Any, name: str) -> None:
    """Refuse repeated columns and oversized rows from the metadata, before unpacking anything."""
    refuse_repeated_columns(file.schema_arrow.names, name)
    first = 1
    for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        if group.total_byte_size > 4 * MAX_CHARACTERS * max(group.num_rows, 1):
            raise too_large(f"{name}, row {first} or one soon after")
        first += group.num_rows
