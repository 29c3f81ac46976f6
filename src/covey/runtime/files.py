"""Atomic writes of files and folders: a kill at any moment leaves the old state or the new one.

Each write goes to a hidden `.partial` name, is synced to disk, and is then renamed into place.
"""

import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PARTIAL, _REPLACED = ".partial", ".replaced"


def write_file(path: Path, content: bytes) -> None:
    """Create or replace a file atomically."""
    partial = _aside(path, _PARTIAL)
    with _undone_on_failure(partial), naming(path):
        partial.write_bytes(content)
        sync(partial)
    partial.replace(path)
    sync(path.parent)


def replace_unsynced(path: Path, content: bytes) -> None:
    """Like `write_file` where several processes may write at once, and without waiting for disk."""
    partial = _aside(path, f".{secrets.token_hex(8)}{_PARTIAL}")
    with _undone_on_failure(partial), naming(path):
        partial.write_bytes(content)
        partial.replace(path)


def write_folder(path: Path, write: Callable[[Path], None]) -> None:
    """Create or replace a folder atomically. `write` fills the empty folder that it is given."""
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
    """Like `write_folder`, for an empty folder that must stay in place, such as a mount point."""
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
    """Report a full disk as an `OSError` that names this path, whichever library met it."""
    try:
        yield
    except Exception as error:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):  # safetensors and tokenizers have their own types.
                raise OSError(code, os.strerror(code), str(path)) from error
        raise


def numbered(folder: Path, prefix: str, suffix: str = "") -> dict[int, Path]:
    """The entries named like `step-000040`, keyed and sorted by their numbers."""
    pattern = re.compile(rf"{prefix}-(\d+){re.escape(suffix)}")
    names = ((pattern.fullmatch(path.name), path) for path in folder.glob(f"{prefix}-*"))
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def discard_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted one never passes for whole."""
    remove(path.rename(_aside(path, _PARTIAL)))


def recover(parent: Path) -> None:
    """Undo the writes in this folder that a kill has cut short."""
    for partial in parent.glob(f".*{_PARTIAL}"):
        remove(partial)
    for replaced in parent.glob(f".*{_REPLACED}"):
        original = replaced.with_name(replaced.stem.removeprefix("."))
        if original.exists():
            remove(replaced)
        else:
            replaced.rename(original)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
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
