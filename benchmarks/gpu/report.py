"""Reduce a side's run on W4 to its figures, and show the figures of several runs as a table."""

import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks import floor, results, speed
from benchmarks.results import Record


def figures(run: Record) -> Record:
    """The means over a run's timed steps."""
    steps = speed.timed_steps(run)
    phases = {
        key: statistics.fmean(step[key] for step in steps) for key in ("sampling", "learning")
    }
    return speed.summarise(run) | phases | {"timed_steps": len(steps)}


def covey_figures(run: Record, config: Any, itemsize: int, limits: floor.Limits) -> Record:
    """The floors of the lengths that were sampled, and the gap between sampler and learner."""
    steps = speed.timed_steps(run)
    lengths = [step["lengths"] for step in steps]
    sampling = (floor.sampling_seconds(config, groups, itemsize, limits) for groups in lengths)
    learning = (floor.learning_seconds(config, groups, limits) for groups in lengths)
    return {
        "sampling_floor": statistics.fmean(sampling),
        "learning_floor": statistics.fmean(learning),
        "gap": max(step["metrics"]["gap/abs_mean"] or 0 for step in steps),
    }


def table(records: Sequence[Record]) -> str:
    """A row for each run, and then covey's speed over that of TRL's best run on the same work."""
    records = [record for record in records if "rate" in record]
    header = ["Model", "Side", "Tokens/s", "Tokens", "Step, s", "Sampling (floor), s"]
    rows = [[*header, "Learning (floor), s", "GPU, GB", "Gap"], *map(_row, records)]
    ratios = []
    for ours in (record for record in records if record["side"] == "covey"):
        peers = [
            record
            for record in records
            if record["side"] == "TRL" and record["work"] == ours["work"] and not record["probe"]
        ]
        if peers:
            theirs = max(peers, key=lambda record: record["rate"])
            ratios.append(
                f"{ours['work']}: {_name(ours)} has {ours['rate'] / theirs['rate']:.2f}× the "
                f"tokens a second of {_name(theirs)}."
            )
    return "\n".join([results.table(rows), *ratios])


def _name(record: Record) -> str:
    return " ".join([record["side"], *record["notes"]])


def _row(record: Record) -> list[str]:
    def phase(name: str) -> str:
        least = record.get(f"{name}_floor")
        return f"{record[name]:.2f}" + (f" ({least:.2f})" if least else "")

    return [
        record["shape"],
        _name(record),
        f"{record['rate']:,.0f}",
        f"{record['sampled']:,.0f}",
        f"{record['step']:.2f}",
        phase("sampling"),
        phase("learning"),
        f"{record['gpu_memory']:.1f}",
        f"{record['gap']:.4f}" if "gap" in record else "",
    ]
