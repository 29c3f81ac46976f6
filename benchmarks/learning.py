"""Held-out accuracy against training time, on four tasks that SmolLM2-135M can learn.

It compares covey's defaults with a constant learning rate and uniform prompts, and with TRL.
Start-up and evaluation are off the clock. Runs that are in the results file already are skipped.
"""

import argparse
import re
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import results
from benchmarks.results import Curve, Record
from benchmarks.sides import launch
from covey import training
from covey.config import load
from covey.config.schema import merge
from covey.contracts import Progress
from covey.errors import InputError
from covey.rewards.answers import final_number

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_STEPS = 2000


class Task(NamedTuple):
    config: dict[str, Any]
    constant_lr: float
    """The better of 1e-4 and 3e-4 as a constant learning rate."""


def _sums(train: Any, held_out: Any) -> dict[str, Any]:
    data = {"train": train, "eval": held_out}
    return {"data": data, "rewards": ["number"], "rollout": {"max_tokens": 24}}


def _reasoning_gym(name: str, **options: Any) -> dict[str, Any]:
    # With `number` and no instruction, there are no answer tags whose use would count as learning.
    source = {"name": f"reasoning-gym:{name}", "instruction": "", "allow_negation": True, **options}
    return _sums(source, source)


_GUESSING = {
    "env": "guessing",
    "data": {"train": "guessing", "eval": "guessing:test", "system": "Reply with a number."},
    "rollout": {"max_turns": 3, "max_tokens": 4},
}
TASKS = {
    "arithmetic": Task(_sums("arithmetic", "arithmetic:test"), 1e-4),
    "chain_sum": Task(_reasoning_gym("chain_sum", max_terms=2, max_digits=1), 3e-4),
    "products": Task(_reasoning_gym("products", max_digits=1), 3e-4),
    "guessing": Task(_GUESSING, 3e-4),
}


def curve(run: Record) -> Curve:
    events = run["events"]
    clock = accumulate(event.get("seconds", 0) for event in events)
    points = [(at, e["held_out"]) for at, e in zip(clock, events, strict=True) if "held_out" in e]
    return Curve(*map(np.array, zip(*points, strict=True)))


def curves(records: list[Record], task: str, method: str) -> list[Curve]:
    """One curve for each seed, all at the same times."""
    found = []
    for record in records:
        if (record["task"], record["method"]) == (task, method):
            goal = record["goal"]
            times = np.linspace(0, goal["seconds"], round(goal["seconds"] / goal["every"]) + 1)
            found.append(Curve(times, np.interp(times, *curve(record["run"]))))
    return found


def mean_curve(seeds: list[Curve]) -> Curve:
    return Curve(seeds[0].seconds, np.mean([each.accuracy for each in seeds], axis=0))


def report(records: list[Record]) -> str:
    """For each task, how soon the defaults reach the best of the constant rate's mean curve."""
    titles = ["Constant rate", "Defaults", "Constant's best", "Its seconds", "Defaults' seconds"]
    rows, ratios = [["Task", "Untrained", "Lenient", *titles]], []
    for task in TASKS:
        constant, default = (curves(records, task, method) for method in ("constant", "default"))
        if not (constant and default):
            continue
        before, after = mean_curve(constant), mean_curve(default)
        best = float(before.accuracy.max())
        slow, fast = before.time_to(best), after.time_to(best)
        ratios.append(fast / slow if slow and fast else None)
        lenient = [r["accuracy"] for r in records if (r["task"], r["method"]) == (task, "lenient")]
        rows.append(
            [
                task,
                f"{before.accuracy[0]:.3f}",
                results.spread(lenient, 3),
                results.spread([each.accuracy[-1] for each in constant], 3),
                results.spread([each.accuracy[-1] for each in default], 3),
                f"{best:.3f}",
                *("never" if each is None else f"{each:.0f}" for each in (slow, fast)),
            ]
        )
    if not ratios or None in ratios:
        return results.table(rows)
    ratio = statistics.geometric_mean(filter(None, ratios))
    return f"{results.table(rows)}\n\nThe defaults take {ratio:.2f} of the time (geometric mean)."


def lenient(completion: str, answer: str) -> float:
    """1 if the reply's final number is right, or the number after any `=` or "is"."""
    stated = re.findall(r"(?:=|\bis\b)[\s$*]*(-?\d+)", completion)
    return float(final_number(answer) in [final_number(completion), *map(int, stated)])


def untrained(task: str, overrides: list[str]) -> Record:
    """The starting model with room to finish, read leniently, so that form costs it nothing."""
    config = merge(TASKS[task].config, {"model": MODEL, "rollout": {"max_tokens": 128}})
    if "rewards" in config:  # An environment reads its replies itself.
        config["rewards"] = [{"name": lenient, "in_process": True}]
    return {"accuracy": training.evaluate(load(config, overrides), None, Progress()).reward}


def measure(task: str, method: str, seed: int, args: argparse.Namespace) -> Record:
    print(f"{task}, {method}, seed {seed}", flush=True)
    about = {"task": task, "method": method, "seed": seed, "hardware": results.hardware()}
    about["options"] = _options(args)
    if method == "lenient":
        return about | untrained(task, args.overrides)
    config = TASKS[task].config | {"model": MODEL, "steps": _MOST_STEPS}
    given: dict[str, Any] = {"seed": seed}
    if method == "constant":
        given |= {"optimizer.lr": TASKS[task].constant_lr, "data.selection": "uniform"}
    settings = load(config, args.overrides, given)
    seconds = args.trl_seconds if method == "TRL" else args.seconds
    goal = {"seconds": seconds, "every": seconds / args.evaluations}
    if method == "TRL":
        run = launch.run_trl(args.trl_python, settings, goal)
    else:
        run = launch.run_covey(settings, goal)
    return about | {"goal": goal, "run": run}


def _options(args: argparse.Namespace) -> Record:
    """What must be the same for all the runs in one results file."""
    return {key: getattr(args, key) for key in ("overrides", "seconds", "evaluations")}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    add = parser.add_argument
    methods = ["constant", "default", "lenient"]
    add("overrides", nargs="*", metavar="key=value", help="covey's settings; put them first")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--methods", nargs="*", choices=methods, default=methods)
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="the defaults were tuned on 0")
    add("--seconds", type=float, default=90, help="of training, for each run")
    add("--evaluations", type=int, default=3, help="in each run, after that at its start")
    add("--trl-python", help="an interpreter that has TRL, to run it on the first task and seed")
    add("--trl-seconds", type=float, default=360)
    add("--jobs", type=int, default=1, help="runs at a time; set OMP_NUM_THREADS to match")
    add("--out", type=Path, default=results.FOLDER / "learning.jsonl")
    args = parser.parse_args()
    if args.trl_python and not shutil.which(args.trl_python):
        parser.error(f"--trl-python: {args.trl_python} is no interpreter")
    if min(args.seconds, args.trl_seconds, args.evaluations, args.jobs) <= 0:
        parser.error("times and counts must be above 0")
    earlier = results.read(args.out)
    if any(record["options"] != _options(args) for record in earlier):
        parser.error(f"{args.out} has runs with other settings. Name a new file with --out.")

    wanted = [(args.tasks[0], "TRL", args.seeds[0])] if args.trl_python else []
    for seed, task, method in product(args.seeds, args.tasks, args.methods):
        wanted.append((task, method, 0 if method == "lenient" else seed))
    done = {(record["task"], record["method"], record["seed"]) for record in earlier}
    runs = [run for run in dict.fromkeys(wanted) if run not in done]

    def keep(run: tuple[str, str, int]) -> None:
        results.append(args.out, measure(*run, args))

    for run in (run for run in runs if run[1] == "lenient"):
        keep(run)  # In this process, and so before any run that is timed.
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(keep, [run for run in runs if run[1] != "lenient"]))

    from benchmarks.plot import draw_learning  # Only this needs matplotlib.

    records, figure = results.read(args.out), args.out.with_suffix(".svg")
    print(f"\nOn {results.hardware()}; mean ± standard deviation over seeds\n\n{report(records)}")
    shown = ("default", "constant", "TRL")
    arranged = {task: {each: curves(records, task, each) for each in shown} for task in TASKS}
    draw_learning(arranged, figure)
    print(f"\nResults: {args.out}, {figure}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
