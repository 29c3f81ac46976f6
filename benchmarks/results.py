"""Keep results as they come, and show them."""

import json
import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

Record = dict[str, Any]

FOLDER = Path("runs/benchmarks")


class Curve(NamedTuple):
    """Held-out accuracy against seconds of training."""

    seconds: np.ndarray
    accuracy: np.ndarray

    def time_to(self, target: float) -> float | None:
        """When the curve first reaches `target`, taking it as straight between evaluations."""
        reached = np.flatnonzero(self.accuracy >= target)
        if not len(reached):
            return None
        around = slice(max(reached[0] - 1, 0), reached[0] + 1)
        return float(np.interp(target, self.accuracy[around], self.seconds[around]))


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def spread(values: Iterable[float], digits: int = 2) -> str:
    """The mean, and the standard deviation if there is one."""
    values = list(values)
    if not values:
        return "-"
    mean = f"{statistics.fmean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.processor() or platform.machine())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
