"""Time a step of `arithmetic` on an idle machine, and beside one busy process.

python -m benchmarks.neighbour [--steps 8] [--repeats 3] [--source OTHER_CHECKOUT/src ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks import results


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds_per_step(source: str, steps: int) -> float:
    """The mean over a fresh run, less its first step. At a rate of 0, all runs do the same work."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"out={folder}", f"steps={steps}", "data.eval=null", "optimizer.lr=0"]
        command = [sys.executable, "-m", "covey", "train", "arithmetic", *settings]
        subprocess.run(
            command, env=os.environ | {"PYTHONPATH": source}, check=True, capture_output=True
        )
        times = [line["time/step"] for line in results.read(Path(folder, "metrics.jsonl"))[1:]]
    return sum(times) / len(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--source", nargs="+", default=["src"], help="Versions to compare.")
    options = parser.parse_args()
    times: dict[tuple[str, bool], list[float]] = {}
    for _ in range(options.repeats):  # In turn, so that a drift in the machine's speed is shared.
        for busy in (False, True):
            for source in options.source:
                with busy_process() if busy else nullcontext():
                    seconds = seconds_per_step(source, options.steps)
                times.setdefault((source, busy), []).append(seconds)
                print(f"{source}, {'busy' if busy else 'idle'}: {seconds:.3f} s", flush=True)
    rows = [["Source", "Idle, s", "Busy, s", "Ratio"]]
    for source in options.source:
        idle, busy = times[source, False], times[source, True]
        ratio = f"{sum(busy) / sum(idle):.2f}"
        rows.append([source, results.spread(idle), results.spread(busy), ratio])
    print(results.hardware(), results.table(rows), sep="\n")


if __name__ == "__main__":
    main()
