"""Lock a run folder for one writing process, and notice if the folder is moved or replaced."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from covey.errors import InputError, RunError

FILE = ".lock"

OwnerCheck = Callable[[], None]
"""Raises `FolderLost` unless the folder at the locked path is still the one that was locked."""


class FolderLost(RunError):
    """The folder was deleted, moved or replaced while this process was using it."""


@contextmanager
def held(folder: Path, busy: str | None = None) -> Iterator[OwnerCheck]:
    """Lock a folder. The system releases the lock when the process dies, however that happens.

    `busy` is the error message for a folder that another process has locked.
    """
    path = folder.absolute() / FILE
    try:
        lock = FileLock(path, blocking=False).acquire()
    except Timeout:
        raise InputError(
            busy
            or f"out: another process is training in {folder}. "
            "Wait for it to end, or set out to another folder."
        ) from None
    with lock:
        # The lock keeps its file open, so no new file can be given the same inode.
        locked = path.stat()

        def check_owner() -> None:
            if not (path.exists() and os.path.samestat(locked, path.stat())):
                raise FolderLost(
                    f"{folder} was deleted, moved or replaced during the run, so this process "
                    "stops without writing to it. If it was moved, resume it in its new place."
                )

        yield check_owner


def check_writable(folder: Path) -> None:
    """Refuse an `out` folder that cannot be created or written to."""
    nearest = next(path for path in [folder, *folder.parents] if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"out: {nearest} is not a folder. Set out to a new folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"out: {nearest} cannot be written to. Set out to another folder.")
