"""Time the reading of many rows, and all else that training does with them before it starts.

python benchmarks/data.py jsonl --rows 1000000
"""

import argparse
import csv
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covey import data
from covey.config.sections import DataSettings
from covey.models.source import inspect_model
from covey.rollout.tokenization import ChatTokenizer


def rows(count: int) -> Iterator[dict[str, str]]:
    for n in range(count):
        question = f"A shop has {n} pens and sells {n % 97} each day. How many are left in a week?"
        yield {"question": question, "answer": str(n - 7 * (n % 97)), "level": str(n % 7 // 3)}


def write(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer", "level"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            file.writelines(("," if n else "[") + json.dumps(r) for n, r in enumerate(rows(count)))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu, memory = time.perf_counter(), time.process_time(), peak_megabytes()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name:<14}{wall:6.1f} s{cpu:6.1f} s of CPU{peak_megabytes() - memory:+7.0f} MB at peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=["jsonl", "json", "csv"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    source = inspect_model(options.model)
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, f"rows.{options.format}"), options.rows)
        print(f"{options.rows:,} rows, {path.stat().st_size / 1e6:.0f} MB of {options.format}")
        settings = DataSettings(train=path, balance={"level": "equal"})
        with timed("read"):
            examples = data.training_rows(settings, 0)
    with timed("prompt lengths"):
        ChatTokenizer(source, settings).fit(examples, "data.train")
    with timed("balance"):
        data.Feed(examples, shuffle=True, seed=0, balance=settings.balance).take(1)
    with timed("fingerprint"):
        data.fingerprint(examples)


if __name__ == "__main__":
    main()
