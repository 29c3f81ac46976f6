"""Graceful shutdown: Ctrl-C, SIGTERM and SLURM's warning stop a run at the next safe point.

Signals belong to the process, so the request to stop is a global of this module.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

STOP_SIGNALS = [signal.Signals[n] for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]
"""A terminal, SLURM and `torchrun` send these to every process of a job."""
_ECHO_SECONDS = 0.1
"""A launcher that passes Ctrl-C on makes one key press arrive twice."""
_NOTICE = "Stopping at the next safe point. Ctrl-C now leaves at once, without saving."


class Terminated(SystemExit):
    """Raised for SIGTERM and SIGUSR1. The exit status is the shell's: 128 plus the signal."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(128 + cause)
        self.cause = cause


@dataclass
class _State:
    """The request to stop, if there is one, and whether signals are being deferred."""

    cause: signal.Signals | None = None
    since: float = 0.0
    forced: bool = False
    deferred: bool = False
    notice: threading.Thread | None = None


_state = _State()

if hasattr(os, "register_at_fork"):
    # A forked child has our handlers and reaches no safe point, so nothing could terminate it.
    os.register_at_fork(after_in_child=lambda: vars(_state).update(vars(_State())))


def requested() -> bool:
    """Whether a signal has asked the process to stop."""
    return _state.cause is not None


def forced() -> bool:
    """Whether a second Ctrl-C came. It may have interrupted anything, so nothing may be saved."""
    return _state.forced


def check() -> None:
    """Mark a safe point: raise `KeyboardInterrupt` or `Terminated` if a stop was requested."""
    if _state.cause == signal.SIGINT:
        raise KeyboardInterrupt
    if _state.cause is not None:
        raise Terminated(_state.cause)


@contextmanager
def on_signals() -> Iterator[None]:
    """Handle the stop signals in the block. They raise at once, except under `at_safe_points`."""
    global _state
    if not _on_main_thread():
        yield
        return
    # A signal that is ignored stays so, and a handler that was set from C cannot be put back.
    caught = [n for n in STOP_SIGNALS if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    outer, _state = _state, _State()
    handlers = {each: signal.signal(each, _handle) for each in caught}
    try:
        yield
        check()
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        ended, _state = _state, outer
        if ended.notice:
            ended.notice.join()
        cause = ended.cause
        if cause and cause != signal.SIGINT and callable(previous := handlers[cause]):
            previous(cause, None)  # Such as a launcher's handler, which requeues the job.


@contextmanager
def at_safe_points() -> Iterator[None]:
    """In the block, defer a signal until the next `check`."""
    with _deferring(True):
        yield


@contextmanager
def at_once() -> Iterator[None]:
    """In the block, let a signal raise at once. For slow code that may be interrupted anywhere."""
    with _deferring(False):
        check()
        yield


@contextmanager
def _deferring(deferred: bool) -> Iterator[None]:
    state = _state if _on_main_thread() else _State()  # Handlers interrupt no other thread.
    before, state.deferred = state.deferred, deferred
    try:
        yield
    finally:
        state.deferred = before


def _handle(number: int, _frame: object) -> None:
    if _state.cause is None:
        _state.cause, _state.since = signal.Signals(number), monotonic()
        if not _state.deferred:
            check()
        # The code that was interrupted may be in the middle of writing to the terminal.
        _state.notice = threading.Thread(target=logging.getLogger("covey").warning, args=[_NOTICE])
        _state.notice.start()
    elif number == signal.SIGINT and monotonic() - _state.since > _ECHO_SECONDS:
        _state.forced = True
        raise KeyboardInterrupt


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
