"""The CPUs, memory and open files that this process may use, in a container or a SLURM job too."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMORY_FILES_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_MEMORY_FILES_V2 = ("memory.max", "memory.current", "inactive_file")


def allowed_cpus() -> set[int]:
    """The numbers of the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cpus(root: Path = Path("/")) -> int:
    """How many threads can run at once, under both the CPU affinity and any CPU quota."""
    limits = [float(len(allowed_cpus()))]
    for group, is_v1 in _control_groups("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # No such group, or its quota is "max".
            quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
            if quota > 0:
                limits.append(quota / period)
    # Threads beyond the quota are all stopped together once it is spent.
    return max(1, math.floor(min(limits)))


def container_headroom(root: Path = Path("/")) -> list[int]:
    """The bytes of memory left under each control group's limit."""
    headroom = []
    for group, is_v1 in _control_groups("memory", root):
        limit, usage, reclaimable = _MEMORY_FILES_V1 if is_v1 else _MEMORY_FILES_V2
        with suppress(OSError, ValueError):  # No such group, or its limit is "max".
            left = int((group / limit).read_text()) - int((group / usage).read_text())
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            headroom.append(left + int(stats.get(reclaimable, 0)))
    return headroom


def container_limits(root: Path = Path("/")) -> list[int]:
    """Each control group's limit on memory, in bytes."""
    limits = []
    for group, is_v1 in _control_groups("memory", root):
        file = (_MEMORY_FILES_V1 if is_v1 else _MEMORY_FILES_V2)[0]
        with suppress(OSError, ValueError):  # No such group, or its limit is "max".
            limits.append(int((group / file).read_text()))
    return limits


def _control_groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each cgroup that can limit this process, and whether it is of version 1."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A limit can be on any ancestor, and inside a container only the top one may exist.
        leaf = Path(group.lstrip("/"))
        for level in (leaf, *leaf.parents):
            yield root / "sys/fs/cgroup" / controllers / level, bool(controllers)


def raise_open_file_limit(connections: int) -> None:
    """Allow this many connections. The usual limit of 1,024 files is soon reached."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + 1024 if hard == resource.RLIM_INFINITY else min(connections + 1024, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
