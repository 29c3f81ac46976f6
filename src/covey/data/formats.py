"""Read Parquet, through pyarrow."""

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
        """Each line with its newline. `str.splitlines` would also split at U+2028 and the like."""
        content, start, number = self.content, 0, 1
        while start < len(content):
            end = content.find("\n", start) + 1 or len(content)
            if end - start > MAX_CHARACTERS:
                raise too_large(self.place(number))
            yield content[start:end]
            start, number = end, number + 1


# Read JSON: one object on each line, or one array of them.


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


# Read CSV and TSV as spreadsheets save them. A cell stays the text that was typed.


_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 50
"""Lines from the top."""
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_logger = logging.getLogger("covey")


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def csv_rows(text: Text, usual_delimiter: str, chosen: Collection[str]) -> Iterator[Row]:
    """`chosen` are the names in `data.columns`, which help to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = text.lines()
    top = list(islice(lines, _HEADER_WITHIN))
    header = _best_header(list(_splits(top, usual_delimiter + _DELIMITERS)), chosen)
    if header is None:
        return
    warn_of_title(top[: header.line - 1], text.place(header.line))
    yield from named_rows(_records(chain(top[header.line - 1 :], lines), header, text))


def named_rows(records: Iterator[tuple[str, list[str]]]) -> Iterator[Row]:
    """The rows of a table, from the place and cells of its header and of each later record."""
    place, cells = next(records)
    names = _names(cells, place)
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
        _logger.warning(
            "%s: %d row(s) from here on repeat the header, and were left out.",
            *(repeats[0], len(repeats)),
        )


def header_among(lines: list[list[str]], chosen: Collection[str]) -> _Header | None:
    """The header of a sheet, whose lines are already split into cells."""
    top = enumerate(map(_stripped, lines[:_HEADER_WITHIN]), 1)
    return _best_header([_Header(line, "", cells) for line, cells in top if any(cells)], chosen)


def names_prompt(cells: list[str], chosen: Collection[str]) -> bool:
    """Whether a cell is the name of a prompt column, or of a chosen one."""
    leading = {
        *USUAL_NAMES["prompt"],
        *FALLBACK_NAMES["prompt"],
        "completion",
        *map(normalize_name, chosen),
    }
    return any(normalize_name(cell[:100]) in leading for cell in cells)


def _best_header(options: list[_Header], chosen: Collection[str]) -> _Header | None:
    """The first line that names a known column, as split by the delimiter that finds the most."""
    known = {*chain(*USUAL_NAMES.values()), *map(normalize_name, chosen)}

    def merit(header: _Header) -> tuple[bool, bool, int, int, int]:
        names = [normalize_name(cell[:100]) for cell in header.cells if cell]
        # A title may be the one word "Questions", and a cell below the header may be "answer".
        titled = len(names) > 1 and (header.line == first or not known.isdisjoint(names))
        found = names_prompt(header.cells, chosen)
        return found, titled, -header.line, len(known.intersection(names)), len(names)

    first = options[0].line if options else 0
    return max(options, key=merit, default=None)


def _splits(top: list[str], delimiters: str) -> Iterator[_Header]:
    for number, line in enumerate(top, 1):
        for delimiter in delimiters if _has_content(line) else "":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                yield _Header(number, delimiter, _stripped(cells))


def _has_content(line: str) -> bool:
    """`sep=;` is only a note to Excel, and a fence is Markdown's."""
    content = line.strip(PADDING + _DELIMITERS + '"')
    return bool(content) and content.lower() not in ("sep=", "```", "```csv", "```tsv")


def warn_of_title(above: list[str], place: str) -> None:
    if count := sum(map(_has_content, above)):
        _logger.warning("%s is the header; the %d line(s) above it were left out.", place, count)


def _records(lines: Iterable[str], header: _Header, text: Text) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each record that is not blank, from the header on."""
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
    """Whether each line of a record would be a whole row, had its quotes been plain text."""
    delimiter = header.delimiter
    lines = [line for line in delimiter.join(cells).split("\n") if line]
    widths = {line.count(delimiter) + 1 for line in lines}
    if len(header.cells) < 2 or len(lines) < 2 or widths != {len(header.cells)}:
        return False
    # Prose has commas and semicolons of its own, with a space after each.
    return delimiter == "\t" or not any(f"{delimiter} " in line for line in lines)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip(PADDING) for cell in cells]


def _names(cells: list[str], place: str) -> list[str]:
    names = _stripped(cells)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {name[:40]!r}. Rename one.")
    return names


def _columns(names: list[str], cells: list[str], place: str) -> dict[str, Any]:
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
        name or f"column {number}": _value(name, cell, place)
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
        if name or cell
    }


def _value(name: str, cell: str, place: str) -> Any:
    """Chat messages and verl's `reward_model` are JSON inside their cells."""
    if "{" not in cell or not (_MESSAGES.match(cell) or normalize_name(name) == "reward_model"):
        return cell
    try:
        return parse(cell.strip(), place)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: {name!r} looks like a list or a table, but is not valid JSON ({error.msg}). "
            "Write the cell with json.dumps, or save the rows as JSON Lines."
        ) from None


# Read an Excel workbook, through openpyxl. Each cell becomes text, as in a CSV file.


_DIGITS = 15
"""Excel shows no more, so that 0.1 + 0.2 is 0.3."""


def workbook_rows(stream: IO[bytes], name: str, chosen: Collection[str]) -> Iterator[Row]:
    """The rows of the one visible sheet that has a prompt column, or else of the first sheet."""
    sheets = _sheets(stream, name)
    headers = {title: header_among(cells, chosen) for title, cells in sheets.items()}
    found = {title: header for title, header in headers.items() if header is not None}
    with_prompts = [title for title in found if names_prompt(found[title].cells, chosen)]
    if len(with_prompts) > 1:
        raise InputError(
            f"{name} has rows in several sheets: {', '.join(map(repr, with_prompts))}. Save each "
            "as a file of its own, or hide all but one."
        )
    for title in with_prompts or list(found)[:1]:
        lines, first = sheets[title], found[title].line
        place = f"{name}, sheet {title!r}, row"
        warn_of_title(["".join(cells) for cells in lines[: first - 1]], f"{place} {first}")
        width = len(lines[first - 1])
        yield from named_rows(
            (f"{place} {number}", cells + [""] * (width - len(cells)))
            for number, cells in enumerate(lines[first - 1 :], first)
            if "".join(cells).strip()
        )


def _sheets(stream: IO[bytes], name: str) -> dict[str, list[list[str]]]:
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
                    sheets[sheet.title] = [list(map(_text, row)) for row in sheet.iter_rows()]
    except (BadZipFile, KeyError, SyntaxError, TypeError, ValueError, zlib.error) as error:
        raise InputError(f"{name} is a damaged workbook: {error}. Save it again.") from None
    return sheets


def _text(cell: Any) -> str:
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


# Read Parquet, through pyarrow.


_ROWS_AT_ONCE = 256


def parquet_rows(stream: IO[bytes], name: str) -> Iterator[Row]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise missing_extra(name, "data") from None
    try:
        file = ParquetFile(stream)
        _check(file, name)
        batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        values = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, columns in enumerate(with_decimals(values, file.schema_arrow), 1):
            yield within_limits(f"{name}, row {number}", columns)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, KeyError, OverflowError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{name} is damaged Parquet: {cause}. Save or copy it again.") from None


def _check(file: Any, name: str) -> None:
    """What the file's index shows, before anything is unpacked."""
    for column, count in Counter(file.schema_arrow.names).items():
        if count > 1:
            raise InputError(f"{name}: {count} columns are named {column!r}. Rename one.")
    first = 1
    for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        if group.total_byte_size > 4 * MAX_CHARACTERS * max(group.num_rows, 1):
            raise too_large(f"{name}, row {first} or one soon after")
        first += group.num_rows
