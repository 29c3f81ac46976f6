"""What both sides do in the same way. TRL's interpreter imports this too."""

import json
import resource
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def crc(completion: str) -> float:
    """A reward under which every group has a gradient, so that nothing can be skipped."""
    return zlib.crc32(completion.encode()) / 2**32


class Recorder:
    """Times whole steps and writes a JSON line for each. Evaluation is off the clock."""

    def __init__(self, job: dict[str, Any], evaluate: Callable[[int], float]) -> None:
        self._path = Path(job["events"])
        self._goal = job["goal"]
        self._evaluate = evaluate
        self._trained = 0.0
        self._since = 0.0

    def begin(self) -> None:
        if self._goal:
            self._write({"step": 0, "held_out": self._evaluate(0)})
        self._since = time.perf_counter()

    def step(self, step: int, figures: dict[str, Any]) -> bool:
        """Returns whether to stop."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            figures = figures | {
                "gpu_memory": torch.cuda.max_memory_allocated(),
                "gpu_reserved": torch.cuda.max_memory_reserved(),
            }
        seconds = time.perf_counter() - self._since
        event = {"step": step, "seconds": seconds, "clock": time.time(), "memory": _peak_memory()}
        before, goal = self._trained, self._goal
        self._trained += seconds
        is_last = bool(goal) and self._trained >= goal["seconds"]
        if is_last or (goal and self._trained // goal["every"] > before // goal["every"]):
            event["held_out"] = self._evaluate(step)
        self._write(event | figures)
        self._since = time.perf_counter()
        return is_last

    def _write(self, event: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")


def _peak_memory() -> int:
    # Linux's `ru_maxrss` starts from the parent's, so it is only the fallback.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
