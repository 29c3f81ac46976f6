"""Tell a file's format, by its content where that shows it and else by its name."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from covey.data import jsonl, parquet, table, workbook
from covey.data.row import Row
from covey.data.text import PADDING, Text
from covey.decoding import decode_text
from covey.errors import InputError, missing_extra

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")

_MAX_EXPANSION = 250
"""Text shrinks about 4 times under gzip, and rows that share a long preamble about 100."""
_ALWAYS_UNPACKED = 1 << 24
_START = 4096
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
"""A frame, or the skippable frame with which pzstd starts."""
_ZIP = b"PK\x03\x04"
_OTHER_FORMATS = {
    **dict.fromkeys((_GZIP, *_ZSTD), "compressed twice"),
    b"\xd0\xcf\x11\xe0": "an .xls or encrypted workbook",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the data)",
}
_ARRAY = re.compile(r"\[\s*([{\[\]\"]|$)")


def rows(path: Path, chosen: Collection[str]) -> Iterator[Row]:
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb", buffering=1 << 16))
            packed = stream.peek(4).startswith((_GZIP, *_ZSTD))
            if packed:
                _check_expansion(path)
                stream = stack.enter_context(io.BufferedReader(_unpacked(stream, path)))
            start = stream.peek(_START)[:_START]
            if packed and start.startswith((b"PAR1", _ZIP)):  # These are read out of order.
                stream = io.BytesIO(stream.read())
            yield from _read(stream, start, path, chosen)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged gzip: {error}. Compress or copy it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".zst", ".zstd") else path


def _unpacked(stream: Any, path: Path) -> Any:
    """The content of a gzip or Zstandard stream."""
    if stream.peek(2).startswith(_GZIP):
        return gzip.GzipFile(fileobj=stream)
    try:
        import pyarrow
    except ImportError:
        raise missing_extra(str(path), "data") from None
    return pyarrow.CompressedInputStream(stream, "zstd")


def _read(stream: IO[bytes], start: bytes, path: Path, chosen: Collection[str]) -> Iterator[Row]:
    suffix = unpacked_name(path).suffix.lower()
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(
                f"{path} is {kind}. Give the rows as JSON Lines, CSV, Parquet or .xlsx."
            )
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return parquet.rows(stream, str(path))
    if start.startswith(_ZIP):
        _check_workbook(stream, path)
        return workbook.rows(stream, str(path), chosen)
    text = Text(decode_text(stream.read(), str(path)), str(path))
    opening = text.content[:_START].lstrip(PADDING)
    if _ARRAY.match(opening) and suffix not in (".csv", ".tsv"):
        return jsonl.array_rows(text)
    if "json" in suffix or opening.startswith('{"'):
        return jsonl.line_rows(text)
    return table.rows(text, "," if suffix == ".csv" else "\t", chosen)


def _check_expansion(path: Path) -> None:
    """Unpacking alone is far quicker than parsing, so a bomb is refused before any row is."""
    if not path.is_file():  # A pipe can be read only once.
        return
    with path.open("rb") as packed, _unpacked(packed, path) as unpacked:
        size = 0
        while piece := unpacked.read(1 << 20):
            size += len(piece)
            _check_sizes(path, packed.tell(), size, "unpack it first")


def _check_workbook(stream: IO[bytes], path: Path) -> None:
    """Refuse a zip archive that is no workbook, or whose index shows that it is a bomb."""
    try:
        members = zipfile.ZipFile(stream).infolist()
    except zipfile.BadZipFile:
        raise InputError(f"{path} is a damaged workbook or zip archive. Copy it again.") from None
    if not any(member.filename == "xl/workbook.xml" for member in members):
        raise InputError(f"{path} is a zip archive, and no .xlsx workbook. Unpack or convert it.")
    size = sum(member.file_size for member in members)
    _check_sizes(path, path.stat().st_size, size, "save it as CSV")


def _check_sizes(path: Path, packed: int, unpacked: int, fix: str) -> None:
    if unpacked > max(_ALWAYS_UNPACKED, _MAX_EXPANSION * packed):
        raise InputError(
            f"{path} unpacks to more than {_MAX_EXPANSION} times its size. If it is what you "
            f"meant, {fix}."
        )
