"""Writes that leave the old state or the new one, whenever the process is killed."""

import errno
import logging
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import chardet

from covey.errors import InputError

# Turn the bytes of a user's file into text.


_UNICODE = (
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
)
_CODE_PAGES = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *("ascii", "big5hkscs", "euc-jp", "gb18030", "mac-roman"),
)
"""What editors and spreadsheets save. chardet also knows DOS and mainframe pages, which win on
short Windows files, and escape codes such as UTF-7, which would rewrite plain ASCII."""


def decode_text(content: bytes, name: str) -> str:
    """The text of a file, with every line end as a newline. `name` is for messages."""
    # By default chardet examines only 200,000 bytes. It names no encoding for data with many
    # control characters, which a short file that ends in Ctrl-Z has too.
    found = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=_UNICODE + _CODE_PAGES,
        no_match_encoding=None,
        compat_names=False,
    )
    encoding = found["encoding"] or "utf-8"
    try:
        text = content.decode(encoding)
        if encoding not in _UNICODE:
            _refuse_damaged_utf8(content)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: the file is binary, or damaged {error.encoding.upper()} "
            f"({error.reason}). Mend it, and save it as UTF-8."
        ) from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if encoding not in _UNICODE and not text.isascii():
        _warn_of_code_page(text, name, encoding)
    return text


def _refuse_damaged_utf8(content: bytes) -> None:
    """A stray byte makes a UTF-8 file pass for a code page, which would garble the rest of it."""
    ascii_size = len(content.decode("ascii", "ignore"))
    in_utf8 = len(content.decode("utf-8", "ignore").encode()) - ascii_size
    if in_utf8 >= (len(content) - ascii_size) / 2:
        content.decode("utf-8")


def _warn_of_code_page(text: str, name: str, encoding: str) -> None:
    """A code page is a statistical guess, so show the user a passage that depends on the guess."""
    start = next(re.finditer(r"[^\x00-\x7f]", text)).start()
    logging.getLogger("covey").warning(
        "%s is not valid UTF-8, and was read as %s, so line %d has %r. If that is garbled, the "
        "file has another encoding or mixes two: save all of it as UTF-8.",
        name,
        encoding,
        text.count("\n", 0, start) + 1,
        text[max(0, start - 15) : start + 30],
    )


# Writes that leave the old state or the new one, whenever the process is killed.


_PARTIAL, _REPLACED = ".partial", ".replaced"


def write_file(path: Path, content: bytes) -> None:
    partial = _aside(path, _PARTIAL)
    with _undone_on_failure(partial), naming(path):
        partial.write_bytes(content)
        sync(partial)
    partial.replace(path)
    sync(path.parent)


def write_folder(path: Path, write: Callable[[Path], None]) -> None:
    """`write` fills an empty folder, which then takes the place of `path`."""
    partial, replaced = _aside(path, _PARTIAL), _aside(path, _REPLACED)
    remove(partial)
    with _undone_on_failure(partial), naming(path):
        _write_new(partial, write)
    if path.exists():  # A rename cannot replace a folder, so `recover` covers the gap.
        remove(replaced)
        path.rename(replaced)
    partial.rename(path)
    sync(path.parent)
    remove(replaced)


def fill_folder(path: Path, write: Callable[[Path], None]) -> None:
    """As `write_folder`, for an empty folder that must stay in place, such as a mount point."""
    partial = path / _PARTIAL
    remove(partial)
    with ExitStack() as undo, naming(path):
        undo.enter_context(_undone_on_failure(partial))
        _write_new(partial, write)
        for entry in list(partial.iterdir()):
            undo.enter_context(_undone_on_failure(path / entry.name))
            entry.rename(path / entry.name)
        partial.rmdir()
    sync(path)


def is_empty(folder: Path) -> bool:
    """Whether a folder has nothing but what a new file system or a killed `fill_folder` leaves."""
    return all(entry.name in ("lost+found", _PARTIAL) for entry in folder.glob("*"))


def _write_new(folder: Path, write: Callable[[Path], None]) -> None:
    folder.mkdir(parents=True)
    mode = stat.S_IMODE(folder.stat().st_mode)  # As the umask has it.
    write(folder)
    for written in [*folder.rglob("*"), folder]:
        # safetensors makes its files 0600. Some mounted file systems have no modes to set.
        with suppress(OSError):
            written.chmod(mode if written.is_dir() else mode & 0o666)
        sync(written)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Reports a lack of space as an `OSError` about this path, whichever library met it."""
    try:
        yield
    except Exception as error:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):  # safetensors and tokenizers have their own types.
                raise OSError(code, os.strerror(code), str(path)) from error
        raise


def numbered(folder: Path, prefix: str, suffix: str = "") -> dict[int, Path]:
    """The entries named like `step-000040`, by their number and in its order."""
    pattern = re.compile(rf"{prefix}-(\d+){re.escape(suffix)}")
    names = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"{prefix}-*"))
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def discard_folder(path: Path) -> None:
    """Rename it first, so that what is half deleted never passes for whole."""
    remove(path.rename(_aside(path, _PARTIAL)))


def recover(parent: Path) -> None:
    """Undo the writes in this folder that were cut short."""
    for partial in parent.glob(f".*{_PARTIAL}"):
        remove(partial)
    for replaced in parent.glob(f".*{_REPLACED}"):
        original = replaced.with_name(replaced.stem.removeprefix("."))
        if original.exists():
            remove(replaced)
        else:
            replaced.rename(original)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems cannot sync a folder.
        if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _undone_on_failure(partial: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OSError):
            remove(partial)
        raise


def _aside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")
