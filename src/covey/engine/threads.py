"""Fit PyTorch's OpenMP threads to the CPUs, and stop them spinning against other processes.

OpenMP's threads spin while they wait for one another. That is fastest on an idle machine, but
beside a busy process it spends the CPU time that the awaited thread needs.

The wait policy cannot be set once PyTorch is imported. But GNU OpenMP documents that it hardly
spins while it manages more threads than there are CPUs. So while other processes are busy, covey
holds a team of that many sleeping threads. The threads that compute, and so the results, stay the
same.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from covey.runtime import machine

_SECONDS_BETWEEN_CHECKS = 0.25
_CROWDED = 0.3
"""The CPUs are crowded once other processes and our threads need this many more than exist."""


def fit_to_cpus() -> int:
    """Lower PyTorch's thread count to the usable CPUs, unless the user set it, and return it."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > machine.usable_cpus():
        torch.set_num_threads(machine.usable_cpus())
    return torch.get_num_threads()


def share_cpus(owner: object) -> None:
    """Fit the threads, and while `owner` lives, stop their spinning when the CPUs are crowded."""
    policy_is_chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if fit_to_cpus() > 1 and not policy_is_chosen and (openmp := _gnu_openmp()):
        done = threading.Event()
        weakref.finalize(owner, done.set)
        threading.Thread(target=_watch, args=(openmp, done), name="covey-cpus", daemon=True).start()


def _watch(openmp: ctypes.CDLL, done: threading.Event) -> None:
    """Hold a sleeping team for as long as the CPUs are crowded."""
    checks = _crowding(done)
    for crowded in checks:
        if crowded:
            with sleeping_team(openmp):
                next((still for still in checks if not still), None)


def _crowding(done: threading.Event) -> Iterator[bool]:
    """Yield at each interval whether other processes left too few CPUs for our threads."""
    cpus = machine.allowed_cpus()
    then, used_then = time.monotonic(), _seconds_used_by_others(cpus)
    while not done.wait(_SECONDS_BETWEEN_CHECKS):
        now, used = time.monotonic(), _seconds_used_by_others(cpus)
        others = (used - used_then) / (now - then)
        then, used_then = now, used
        yield others + torch.get_num_threads() - len(cpus) > _CROWDED


def _seconds_used_by_others(cpus: set[int]) -> float:
    times = (each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
    return float(sum(each.user + each.nice + each.system for each in times) - time.process_time())


@contextmanager
def sleeping_team(openmp: ctypes.CDLL) -> Iterator[None]:
    """Hold more OpenMP threads than there are CPUs. A team lasts as long as its first thread."""
    released = threading.Event()

    def hold() -> None:
        size = len(machine.allowed_cpus()) + 1
        openmp.GOMP_parallel(openmp.omp_get_wtime, None, size, 0)  # Any function that is harmless.
        released.wait()

    threading.Thread(target=hold, name="covey-sleeping-team", daemon=True).start()
    try:
        yield
    finally:
        released.set()


def _gnu_openmp() -> ctypes.CDLL | None:
    """The GNU OpenMP library, if PyTorch has loaded it."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return None
