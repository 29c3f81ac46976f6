"""Child processes that never outlive this process, even if it is killed with SIGKILL.

Each child has a watchdog: a small process that reads a pipe from this one. The pipe closes however
this process ends, and the watchdog then kills the child and whatever the child has started.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any
from weakref import WeakSet

import psutil

from covey.runtime.plugins import import_path

# A shell costs almost no time or memory. It also kills a child too deep in C to notice anything.
_SHELL_WATCHDOG = ["/bin/sh", "-c", "trap '' INT TERM USR1 HUP; read _; kill -9 0"]
# Ignored from the start, so that a job-wide signal cannot kill a watchdog that is still loading.
_IGNORING_SIGNALS = ["/bin/sh", "-c", "trap '' INT TERM USR1 HUP; exec \"$@\"", "sh"]
# A server tells the watchdog its pid before it starts, so it is never running unwatched.
_REPORTING_PID = ["/bin/sh", "-c", 'echo $$ >&0; exec "$@" </dev/null', "sh"]
_SECONDS_TO_DIE = 10

lifelines: WeakSet[Connection | IO[Any]] = WeakSet()
"""Pipes and sockets whose closing tells another process to exit. No fork may hold them open."""


def _close_lifelines() -> None:
    for lifeline in lifelines:
        lifeline.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_lifelines)


class ChildProcess:
    """A child process in a process group that ends with `stop`, or with this process.

    Args:
        command: The program and its arguments. Its standard input is empty.
        grace: Set this for a server, whose descendants may leave the group. The watchdog then
            tracks them, and also ends them when the child exits. They get SIGTERM, and SIGKILL
            after this many seconds.
        scratch: With `grace`, a folder to delete once every process has ended.
        options: For `subprocess.Popen`.
    """

    def __init__(
        self, command: Sequence[str], grace: float | None = None, scratch: str = "", **options: Any
    ) -> None:
        self._grace = grace
        if grace is None:
            self._watchdog = _start_watchdog(_SHELL_WATCHDOG)
            self._group = self._watchdog.pid
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._group, **options
            )
        else:
            watch = python_command(__name__, "_watch_server", grace, scratch)
            self._watchdog = _start_watchdog([*_IGNORING_SIGNALS, *watch])
            self.process = subprocess.Popen(
                [*_REPORTING_PID, *command],
                stdin=self._watchdog.stdin,
                start_new_session=True,
                **options,
            )
            self._group = self.process.pid

    def is_running(self) -> bool:
        return self.process.poll() is None

    def kill(self) -> None:
        """Send SIGKILL to the child and its process group, without waiting."""
        if self._watchdog.returncode is None:  # After `stop`, the group's id may be another's.
            _kill_group(self._group)
        self.process.kill()  # The child may have left the group.

    def stop(self) -> None:
        """End the child and its descendants, and wait until they are gone."""
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.close()
        if self._grace is not None and self._watchdog.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._watchdog.wait(self._grace + 2 * _SECONDS_TO_DIE)
            _kill_group(self._group)  # In case the watchdog itself was killed.
        self.kill()
        self.process.wait()
        self._watchdog.kill()
        self._watchdog.wait()


def python_command(module: str, function: str, *arguments: object) -> list[str]:
    """The command that calls a function in a new interpreter, with this one's import path.

    The arguments must be literals. A fork would inherit torch's threads, and `multiprocessing`
    would run the user's script again.
    """
    program = f"import sys; sys.path[:] = {import_path()!r}; from {module} import {function}"
    return [sys.executable, "-u", "-c", f"{program}; {function}(*{arguments!r})"]


def _start_watchdog(command: list[str]) -> subprocess.Popen[bytes]:
    watchdog = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
    )
    assert watchdog.stdin is not None
    lifelines.add(watchdog.stdin)
    return watchdog


def _watch_server(grace: float, scratch: str) -> None:
    """A server's watchdog: end all the server's processes when the server or the parent ends."""
    if not (reported := sys.stdin.readline()):
        return  # The server never started.
    pid = int(reported)
    family: set[psutil.Process] = set()
    with suppress(psutil.Error):
        server = psutil.Process(pid)
        while _is_alive(server):
            # Noted while they can still be found: one may leave the group, and then be orphaned.
            family |= {server, *server.children(recursive=True)}
            if select.select([sys.stdin], [], [], 1)[0]:  # The pipe has closed.
                family.update(server.children(recursive=True))
                break
    for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, _SECONDS_TO_DIE)):
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(number)
        deadline = time.monotonic() + seconds
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
    _kill_group(pid)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)


def _kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
