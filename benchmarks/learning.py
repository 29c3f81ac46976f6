"""Whether speed costs any learning: the `arithmetic` recipe over seeds, on each path and on TRL.

Times are training alone, with no start-up and no evaluation. TRL stops once it reaches the mark.
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

from benchmarks import results
from benchmarks.results import Record
from benchmarks.sides import launch
from covey import training
from covey.config import load
from covey.contracts import Progress
from covey.errors import InputError

PATHS = {
    "float32": ["dtype=float32", "sampler.precision=same"],
    "float32-int8": ["dtype=float32", "sampler.precision=int8"],
    "bfloat16": ["dtype=bfloat16", "sampler.precision=same"],
    "int8": ["dtype=bfloat16", "sampler.precision=int8"],
}


def summarise(run: Record, mark: float) -> Record:
    start, *steps = run["events"]
    reached = next((e["step"] for e in run["events"] if e.get("held_out", 0) >= mark), None)
    gaps = [event["metrics"]["gap/abs_mean"] for event in steps if "metrics" in event]
    gaps = [gap for gap in gaps if gap is not None]
    return {
        "before": start["held_out"],
        "after": steps[-1]["held_out"],
        "steps": len(steps),
        "gap": statistics.fmean(gaps) if gaps else None,
        "steps_to_mark": reached,
        "seconds_to_mark": None if reached is None else sum(e["seconds"] for e in steps[:reached]),
    }


def report(records: list[Record], mark: float) -> str:
    """Steps and seconds to the mark are over the seeds that reached it."""
    columns = {
        "before": ("Before", 3),
        "after": ("After", 3),
        "steps": ("Steps", 0),
        "gap": ("gap/abs_mean", 4),
        "steps_to_mark": (f"Steps to {mark:g}", 1),
        "seconds_to_mark": (f"Seconds to {mark:g}", 1),
    }
    rows = [["Path", *(title for title, _ in columns.values()), "Reached"]]
    for path in dict.fromkeys(record["path"] for record in records):
        runs = [record for record in records if record["path"] == path]
        known = {key: [run[key] for run in runs if run[key] is not None] for key in columns}
        cells = [results.spread(known[key], digits) for key, (_, digits) in columns.items()]
        rows.append([path, *cells, f"{len(known['steps_to_mark'])} of {len(runs)}"])
    return results.table(rows)


def train(path: str, seed: int, args: argparse.Namespace) -> Record:
    print(f"{path}, seed {seed}", flush=True)
    settings = load("arithmetic", [*args.overrides, *PATHS.get(path, [])], {"seed": seed})
    goal = {"mark": args.mark, "every": args.every, "stop": path == "TRL"}
    if path == "TRL":
        run = launch.run_trl(args.trl_python, settings, goal)
    else:
        run = launch.run_covey(settings, goal)
    about = {"path": path, "seed": seed, "overrides": args.overrides, "goal": goal}
    return about | {"hardware": results.hardware()} | summarise(run, args.mark) | {"run": run}


def untrained(max_tokens: int, overrides: list[str]) -> Record:
    """With room to finish its replies. What it gains by that, training gains by mere brevity."""
    settings = load("arithmetic", overrides, {"rollout": {"max_tokens": max_tokens}})
    return {
        "max_tokens": max_tokens,
        "untrained": training.evaluate(settings, None, Progress()).reward,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="covey's settings; put them first")
    add("--paths", nargs="*", choices=PATHS, default=list(PATHS))
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--trl-python", help="an interpreter with benchmarks/requirements.txt installed")
    add("--mark", type=float, default=0.55, help="the held-out accuracy to time")
    add("--every", type=int, default=2, help="steps between evaluations, until the mark")
    add("--long", type=int, default=256, help="the starting model's long token limit; 0 skips it")
    add("--out", type=Path, default=results.FOLDER)
    args = parser.parse_args()
    if args.trl_python and not shutil.which(args.trl_python):
        parser.error(f"--trl-python: {args.trl_python} is no interpreter")
    if args.every < 1:
        parser.error("--every must be at least 1")
    file = args.out / f"learning-{time.strftime('%Y%m%d-%H%M%S')}.jsonl"

    records = []
    for seed in args.seeds:
        for path in args.paths + ["TRL"] * bool(args.trl_python):
            records.append(train(path, seed, args))
            results.append(file, records[-1])
    print(f"\nOn {results.hardware()}; mean ± standard deviation over seeds\n")
    print(report(records, args.mark), flush=True)
    if args.long:
        results.append(file, record := untrained(args.long, args.overrides))
        print(f"\nThe starting model with {args.long} tokens: {record['untrained']:.3f}")
    print(f"\nResults: {file}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
