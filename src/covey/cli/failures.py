"""Warnings and expected failures become a message on standard error, and an exit status."""

import errno
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer
from rich.console import Console

from covey.errors import InputError, RunError
from covey.run import RunFolder
from covey.runtime import signals, terminal

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def explained() -> Iterator[Console]:
    """Yields standard error. Any other exception is a fault in covey, and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write any character.
    console = terminal.console(stderr=True)
    logger, handler = logging.getLogger("covey"), _Warnings(console)
    logger.addHandler(handler)
    try:
        yield console
    except InputError as error:
        _exit(console, 2, str(error))
    except RunError as error:
        _exit(console, 1, str(error))
    except BrokenPipeError:
        raise  # As under `| head`. typer exits quietly.
    except OSError as error:
        _exit(console, 1, _noted(_describe(error), error))
    except KeyboardInterrupt as interrupt:
        console.print(terminal.visible(_noted("Interrupted.", interrupt)))
        raise typer.Exit(130) from None
    except signals.Terminated as stop:
        console.print(terminal.visible(_noted(f"Stopped by {stop.cause.name}.", stop)))
        raise typer.Exit(128 + stop.cause) from None
    finally:
        logger.removeHandler(handler)


@contextmanager
def resumable(out: str | None) -> Iterator[None]:
    """Adds to an interruption, or to a full disk, what has been saved."""
    try:
        yield
    except (KeyboardInterrupt, signals.Terminated, OSError) as error:
        explains = not isinstance(error, OSError) or error.errno in _DISK_FULL
        if out and explains and (saved := RunFolder(out).checkpoints.positions()):
            done, within = saved[-1]
            place = f"within step {done + 1}" if within else f"after step {done}"
            error.add_note(f"The same command resumes {place}.")
        raise


class _Warnings(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        self._console.print(terminal.labelled(label, self.format(record), "yellow"))


def _describe(error: OSError) -> str:
    if error.strerror is None:
        return str(error)
    message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if error.errno in _DISK_FULL:
        return f"{message} Free some space, then run the same command again."
    return message


def _noted(message: str, error: BaseException) -> str:
    return " ".join([message, *getattr(error, "__notes__", [])])


def _exit(console: Console, status: int, message: str) -> NoReturn:
    console.print(terminal.labelled("error: ", message, "bold red"))
    raise typer.Exit(status)
