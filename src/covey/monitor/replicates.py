"""Find the runs that repeat one experiment with different seeds, which the report averages."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, takewhile
from typing import Any

from covey.config import stored
from covey.monitor.curves import held_out_lines
from covey.monitor.diagnosis import RunHistory, shareable_settings
from covey.run import logs, record
from covey.run.record import RunRecord

_ENGINE = ("device", "dtype", "path", "kernels", "sampler_precision", "threads", "ranks")
_BACKEND = re.compile(r"(sampler|learner)\.(?!urls|launch|address|timeout).*")
_INCIDENTAL = ("out", "given", "engine", "log")


@dataclass
class Replicates:
    """Runs of one experiment, each with its own seed. There may be only one."""

    runs: dict[str, RunHistory]
    """The runs, by their names in the report."""
    notes: list[str] = field(default_factory=list)
    """Why a run that looks like a replicate of others is not among them."""

    @property
    def name(self) -> str:
        """The runs' names as a shell would shorten them, such as `gsm8k-seed{0,1,2}`."""
        names = [re.findall(r"\d+|[^\W\d_]+|.", name, re.DOTALL) for name in self.runs]
        start = _common_start(names)
        rests = [name[len(start) :] for name in names]
        end = _common_start([rest[::-1] for rest in rests])[::-1]
        middles = ["".join(rest[: len(rest) - len(end)]) for rest in rests]
        return "".join([*start, "{" + ",".join(middles) + "}" if len(names) > 1 else "", *end])

    @property
    def hardware_differences(self) -> list[str]:
        """The facts of hardware and back end that differ between the runs."""
        return _differing([_hardware(run) for run in self.runs.values()])

    @property
    def version_differences(self) -> list[str]:
        """The libraries whose versions differ between the runs."""
        return _differing([run.record.get("versions", {}) for run in self.runs.values()])


def find_replicates(runs: dict[str, RunHistory]) -> list[Replicates]:
    """Divide runs, given by name, into replicates. The order is that of their first runs."""
    experiments: list[Replicates] = []
    for name, run in runs.items():
        notes = []
        for experiment in experiments:
            others = experiment.runs.values()
            if (reason := next(filter(None, (_why_apart(o, run) for o in others)), None)) is None:
                experiment.runs[name] = run
                break
            other, first = next(iter(experiment.runs.items()))
            if _visible_settings(first) == _visible_settings(run) and _seed(first) != _seed(run):
                notes.append(f"{name} is not averaged with {other}: {reason}.")
        else:
            experiments.append(Replicates({name: run}, notes[:1]))
    found = [part for experiment in experiments for part in _with_distinct_seeds(experiment)]
    return sorted(found, key=lambda each: list(runs).index(next(iter(each.runs))))


def _with_distinct_seeds(experiment: Replicates) -> Iterator[Replicates]:
    """Split an experiment's runs so that no seed counts twice, which would hide spread."""
    runs, notes = experiment.runs, experiment.notes
    # Whoever repeats a seed on other hardware, or in another dtype, wants to compare the two.
    compares_hardware = any(
        _seed(one) == _seed(other) and _hardware(one) != _hardware(other)
        for one, other in combinations(runs.values(), 2)
    )
    parts: dict[str, dict[str, RunHistory]] = {}
    for name, run in runs.items():
        parts.setdefault(str(_hardware(run)) if compares_hardware else "", {})[name] = run
    for part in parts.values():
        longest: dict[int, str] = {}
        for name in sorted(part, key=lambda name: -runs[name].step):
            longest.setdefault(_seed(runs[name]), name)
        yield Replicates({n: run for n, run in part.items() if n in longest.values()}, notes)
        notes = []
        for name, run in part.items():
            if (counted := longest[_seed(run)]) != name:
                note = f"{name} is not averaged: it has the same seed as {counted}."
                yield Replicates({name: run}, [note] if len(longest) > 1 else [])


def _why_apart(one: RunHistory, other: RunHistory) -> str | None:
    """Why two runs cannot be averaged, or None. It quotes no setting, as one may be secret."""
    first, second = _without_seed(one, other), _without_seed(other, one)
    if first != second:  # Usually they are equal by now, and a resume's comparison is slow.
        # A resume may add stages and facts, so each record takes its turn as the older one.
        if record.experiment_changes(first, second) or record.experiment_changes(second, first):
            return "their training rows, models or settings differ"
        older, newer = sorted((first, second), key=lambda each: "code" in each)
        if record.code_changes(older, newer):
            return "their code or its options differ"
    if _code_change_steps(one) != _code_change_steps(other):
        return "their code was changed at different steps"
    if not (one.step and other.step):
        return "one of them has done no step"
    optimizer = one.stages[0].settings.optimizer
    follows_length = optimizer.schedule in ("linear", "cosine") or 0 < optimizer.warmup < 1
    if follows_length and first["steps"] != second["steps"]:
        return "their learning rates change over different numbers of steps"
    if not _evaluated_alike(one, other):
        return "they were evaluated on other rows, or at another temperature"
    return None


def _without_seed(run: RunHistory, other: RunHistory) -> RunRecord:
    """A run's record without its seed, the fingerprints that the seed decides, and incidentals."""
    first = {"data_fingerprint": run.record.get("data_fingerprint")}
    first, *later = (
        stage | {"data_fingerprint": None} if index in _sampled_stages(run, other) else stage
        for index, stage in enumerate([first, *run.record.get("later_stages", [])])
    )
    kept = {key: value for key, value in run.record.items() if key not in _INCIDENTAL}
    return kept | first | {"seed": 0, "later_stages": later}


def _sampled_stages(one: RunHistory, other: RunHistory) -> list[int]:
    """The stages in which `data.limit` draws each seed's own rows from the same named source."""

    def sources(run: RunHistory) -> Iterator[Any]:
        for stage in run.stages:
            data = stage.settings.data
            known = data.limit is not None and not stored.is_placeholder(data.train)
            directory = run.record.get("directory", ".")
            yield stored.anchored_source(data.train, directory) if known else None

    if _seed(one) == _seed(other):
        return []
    pairs = enumerate(zip(sources(one), sources(other), strict=False))
    return [index for index, (first, second) in pairs if first is not None and first == second]


def _evaluated_alike(one: RunHistory, other: RunHistory) -> bool:
    """Whether the runs' evaluations measure the same thing, wherever both have one."""
    temperatures = {run.stages[0].settings.eval.temperature for run in (one, other)}
    sources = [
        [(stage.settings.data.held_out, stage.settings.eval.limit) for stage in run.stages]
        for run in (one, other)
    ]
    # Held-out rows that a run trains on are left out, so they too follow `data.limit`'s draw.
    seeded_rows = _sampled_stages(one, other) and sources[0] == sources[1]
    first, second = (
        {
            (name, step): logs.comparison_key(line | {"data": None} if seeded_rows else line)
            for name, lines in held_out_lines(run).items()
            for step, line in lines.items()
        }
        for run in (one, other)
    )
    return all(
        first[place] == second[place] and len(temperatures) == 1
        for place in first.keys() & second.keys()
    )


def _seed(run: RunHistory) -> int:
    return run.stages[0].settings.seed


def _code_change_steps(run: RunHistory) -> list[int]:
    """The steps after which a resume accepted changed code. The record has only the last code."""
    return [change["step"] for change in run.record.get("changes", []) if change["accepted"]]


def _visible_settings(run: RunHistory) -> dict[str, Any]:
    """The settings from which a reader of the report would tell two experiments apart."""
    return {
        key: value
        for key, value in shareable_settings(run.record).items()
        if key != "seed" and not record.may_change(re.sub(r"\.(\d+)", r"[\1]", key))
    }


def _hardware(run: RunHistory) -> dict[str, Any]:
    """What a run was computed on. It decides the run's speed, and its rounding."""
    # Defaults fill in the settings that an older record lacks.
    settings = run.stages[0].settings.model_dump(include={"sampler", "learner"})
    backend = {k: v for k, v in shareable_settings(settings).items() if _BACKEND.fullmatch(k)}
    return {key: run.record.get("engine", {}).get(key) for key in _ENGINE} | backend


def _common_start(lists: Sequence[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _differing(tables: Sequence[dict[str, Any]]) -> list[str]:
    first, *rest = tables
    return [key for key in first if any(table.get(key) != first[key] for table in rest)]
