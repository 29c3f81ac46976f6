"""Read an Excel workbook, through openpyxl. Each cell becomes text, as in a CSV file."""

import re
import warnings
import zlib
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import IO, Any
from zipfile import BadZipFile

from covey.data import table
from covey.data.row import Row
from covey.errors import InputError, missing_extra

_DIGITS = 15
"""Excel shows no more, so that 0.1 + 0.2 is 0.3."""


def rows(stream: IO[bytes], name: str, chosen: Collection[str]) -> Iterator[Row]:
    """The rows of the one visible sheet that has a prompt column, or else of the first sheet."""
    sheets = _sheets(stream, name)
    headers = {title: table.header_among(cells, chosen) for title, cells in sheets.items()}
    found = {title: header for title, header in headers.items() if header is not None}
    with_prompts = [title for title in found if table.names_prompt(found[title].cells, chosen)]
    if len(with_prompts) > 1:
        raise InputError(
            f"{name} has rows in several sheets: {', '.join(map(repr, with_prompts))}. Save each "
            "as a file of its own, or hide all but one."
        )
    for title in with_prompts or list(found)[:1]:
        lines, first = sheets[title], found[title].line
        place = f"{name}, sheet {title!r}, row"
        table.warn_of_title(["".join(cells) for cells in lines[: first - 1]], f"{place} {first}")
        width = len(lines[first - 1])
        yield from table.named_rows(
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
