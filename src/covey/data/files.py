"""Find the data files in a folder or a glob, decompress each, and detect its format.

A file's first bytes decide its format where they can, and otherwise its suffix does. The readers
are in `formats`.
"""

import glob
import gzip
import io
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from covey.data import formats
from covey.data.rows import Row
from covey.errors import InputError, missing_extra
from covey.runtime.encodings import decode_text

_SPLITS = {
    "train": {"train", "training"},
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev"},
}
_NEVER_DATA = re.compile(
    r"(^|/)(\.|_|~\$|LICEN[CS]E)|\.(md|py)$|(^|/)dataset_infos?\.json$"
    r"|\.(?i:jpe?g|png|webp|gif|bmp|tiff?|avif|p[bgp]m)$"
)
_UNREAD_FORMATS = (".xls", ".xlsm", ".xlsb", ".ods", ".arrow", ".feather", ".xz", ".bz2", ".zip")
_ABOUT_THE_DATA = re.compile(
    r"(meta|metadata|stats|statistics|config|info|manifest|schema)\.", re.I
)
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
_MAX_EXPANSION = 250
"""The largest compression ratio. Text has about 4, and rows with a long shared start about 100."""
_ALWAYS_UNPACKED = 1 << 24
"""Up to this many bytes are unpacked whatever the ratio."""
_SNIFF_BYTES = 4096
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
"""The signature of a Zstandard frame, and of the skippable frame with which pzstd starts."""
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
    """Yield a file's rows. `chosen`, the names in `data.columns`, help to find a header."""
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(path.open("rb", buffering=1 << 16))
            packed = stream.peek(4).startswith((_GZIP, *_ZSTD))
            if packed:
                _check_expansion(path)
                stream = stack.enter_context(io.BufferedReader(_unpacked(stream, path)))
            start = stream.peek(_SNIFF_BYTES)[:_SNIFF_BYTES]
            if packed and start.startswith((b"PAR1", _ZIP)):  # These are read out of order.
                stream = io.BytesIO(stream.read())
            yield from _read_by_format(stream, start, path, chosen)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged gzip: {error}. Compress or copy it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None


def unpacked_name(path: Path) -> Path:
    """The path without its compression suffix."""
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".zst", ".zstd") else path


def _unpacked(stream: Any, path: Path) -> Any:
    """Open a gzip or Zstandard stream for reading its decompressed content."""
    if stream.peek(2).startswith(_GZIP):
        return gzip.GzipFile(fileobj=stream)
    try:
        import pyarrow
    except ImportError:
        raise missing_extra(str(path), "data") from None
    return pyarrow.CompressedInputStream(stream, "zstd")


def _read_by_format(
    stream: IO[bytes], start: bytes, path: Path, chosen: Collection[str]
) -> Iterator[Row]:
    suffix = unpacked_name(path).suffix.lower()
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(
                f"{path} is {kind}. Give the rows as JSON Lines, CSV, Parquet or .xlsx."
            )
    if start.startswith(b"PAR1") or suffix == ".parquet":
        return formats.parquet_rows(stream, str(path))
    if start.startswith(_ZIP):
        _check_workbook(stream, path)
        return formats.workbook_rows(stream, str(path), chosen)
    text = formats.Text(decode_text(stream.read(), str(path)), str(path))
    opening = text.content[:_SNIFF_BYTES].lstrip(formats.PADDING)
    if _ARRAY.match(opening) and suffix not in (".csv", ".tsv"):
        return formats.json_array_rows(text)
    if "json" in suffix or opening.startswith('{"'):
        return formats.jsonl_rows(text)
    return formats.csv_rows(text, "," if suffix == ".csv" else "\t", chosen)


def _check_expansion(path: Path) -> None:
    """Refuse a decompression bomb before any row is parsed, as unpacking alone is far quicker."""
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


def in_glob(pattern: str) -> list[Path]:
    """The files that a glob matches, sorted."""
    found = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    # Excel keeps ~$name.xlsx beside a workbook that is open.
    if paths := sorted(p for p in map(Path, found) if p.is_file() and not p.name.startswith("~$")):
        return paths
    raise InputError(f"no file matches {pattern}. Paths start at {Path.cwd()}.")


def in_folder(folder: Path, key: str) -> list[Path]:
    """A folder's data files. If their names mark splits, only those for the setting `key`."""
    inside = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    present = [path for path in inside if not _NEVER_DATA.search(path.as_posix())]
    readable = [p for p in present if unpacked_name(p).suffix.lower() in SUFFIXES]
    if not readable:
        raise InputError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}.")
    splits = {path: _split_of(path) for path in readable}
    wanted = ("test", "validation", None) if key.endswith("eval") else ("train", None)
    split = next((split for split in wanted if split in splits.values()), "")
    taken = [path for path in readable if splits[path] == split]
    advice = f"To choose the files yourself, use a glob such as '{folder / '*.jsonl'}'."
    if not taken:
        raise InputError(f"the files in {folder} are named for another split. {advice}")
    _refuse_lost_rows(folder, present, taken, key, advice)
    if left := sorted(set(present) - set(taken)):
        names = ", ".join(map(str, left[:3])) + (", ..." if len(left) > 3 else "")
        count = f"{len(left)} of the {len(present)} files in {folder}"
        logging.getLogger("covey").warning("%s: left out %s (%s). %s", key, count, names, advice)
    return [folder / path for path in taken]


def _refuse_lost_rows(
    folder: Path, present: list[Path], taken: list[Path], key: str, advice: str
) -> None:
    """Refuse to leave out a data file that may belong to the split that is being read."""
    split = _split_of(taken[0])
    splits = (split,) if key.endswith("eval") else (split, None)
    for path in sorted(set(present) - set(taken)):
        suffix = unpacked_name(path).suffix.lower()
        if _split_of(path) not in splits or _ABOUT_THE_DATA.match(path.name):
            continue
        if suffix in _UNREAD_FORMATS:
            raise InputError(f"covey cannot read {folder / path}. Convert or move it. {advice}")
        if suffix in SUFFIXES:
            raise InputError(
                f"the name of {folder / path} marks no split, while {taken[0]} is for training. "
                f"Put train or test in its name. {advice}"
            )


def _split_of(path: Path) -> str | None:
    """The split that a path names. The innermost name decides: `train/test.jsonl` is `test`."""
    for part in reversed(path.parts):
        words = set(re.findall("[a-z]+", part.lower()))
        if splits := [split for split, names in _SPLITS.items() if words & names]:
            return splits[-1]
    return None
