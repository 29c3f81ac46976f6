"""A run as its folder has it. The run may be pruned, or in the middle of a write."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from covey.config import load, stored
from covey.config.stages import stretches
from covey.errors import InputError
from covey.replies import split_reply
from covey.run import RunFolder, disk, logs
from covey.run.credentials import hidden
from covey.run.layout import Layout, step_file
from covey.types import Metrics
from covey.watch.diagnosis import Case, Diagnosis
from covey.watch.signs import Setup
from covey.watch.symptoms import Finding
from covey.watch.unread import explain

Line = dict[str, Any]

_ROLLOUT_BYTES = 4 * 2**20
_NOT_SHOWN = "(not shown)"
_FREE_FORM = re.compile(r"(.*\.)?(options\..*|headers|launch)")
"""Settings whose text may hold a credential under any name."""


@dataclass(frozen=True)
class History:
    folder: RunFolder
    record: dict[str, Any]
    setups: list[Setup]
    metrics: list[Metrics]
    evaluations: list[Line]

    @classmethod
    def read(cls, folder: RunFolder, until: int | None = None) -> "History":
        if (record := stored.read_record(folder.path)) is None:
            raise InputError(f"{folder.path} is no run folder. Name the `out` of a run.")
        layout = Layout(folder.path)
        metrics, evaluations = (
            [line for line in _lines(log) if until is None or line["step"] <= until]
            for log in (layout.metrics, layout.evals)
        )
        return cls(folder, record, _setups(record), metrics, evaluations)

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def rollout_steps(self) -> list[int]:
        """Those that have not been pruned."""
        files = disk.numbered(Layout(self.folder.path).rollouts, "step", ".jsonl")
        return [step for step in files if step <= self.step]

    def diagnose(self) -> Diagnosis:
        diagnosis = Diagnosis(self.setups, self.evaluations)
        for line in self.metrics:
            diagnosis.add(line)
        return diagnosis

    def cases(self) -> list[Case]:
        """Those that still hold come first. A finished run is judged on the evidence it has."""
        diagnosis = self.diagnose()
        diagnosis.examine(final=self.step >= self.record.get("steps", 0))
        cases = sorted(diagnosis.cases.values(), key=lambda case: not case.holds)
        return [replace(case, finding=told(self.folder, case)) for case in cases]


def groups(folder: RunFolder, step: int) -> list[list[Line]]:
    """The step's first groups, as many as a few megabytes hold. There are none if it was pruned."""
    file = step_file(Layout(folder.path).rollouts, step)
    found: list[list[Line]] = []
    size = 0
    for _, lines in groupby(_sized_lines(file), key=lambda sized: sized[0].get("group")):
        group, sizes = zip(*lines, strict=True)
        found.append(list(group))
        if (size := size + sum(sizes)) > _ROLLOUT_BYTES:
            break
    return found


def told(folder: RunFolder, case: Case) -> Finding:
    """The case's finding, with what the completions add to it."""
    if case.finding.key != "too_hard":
        return case.finding
    replies = [
        (_content(line), group[0].get("answer"))
        for group in groups(folder, case.last)
        if len({line.get("reward") for line in group} - {None}) == 1
        for line in group
        if line.get("reward") is not None and line["reward"] <= 0.5
        if not (line.get("failure") or line.get("errors"))
    ]
    return explain(case.finding, replies)


def _content(line: Line) -> str:
    return str(line.get("completion_content", split_reply(line.get("text", "")).content))


def settings_of(record: dict[str, Any]) -> dict[str, Any]:
    """The settings to share, by dotted key: with the algorithm as resolved, and no secrets."""
    values = {key: value for key, value in record.items() if key not in stored.NOT_SETTINGS}
    return dict(_flat(hidden(values)))


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if _FREE_FORM.fullmatch(key) and not isinstance(value, int | float | None):
        value = _NOT_SHOWN
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}".removeprefix("."))
    else:
        yield key, value


def _setups(record: dict[str, Any]) -> list[Setup]:
    later = [stage["algorithm"] for stage in record.get("later_stages", [])]
    algorithms = [record.get("algorithm", {}), *later]
    setups, step = [], 1
    stages = stretches(load(stored.settings_of(record)))
    for (settings, _), algorithm in zip(stages, algorithms, strict=False):
        setups.append(Setup(step, settings, algorithm, record.get("engine", {})))
        step += settings.steps
    return setups


def _lines(path: Path) -> Iterator[Line]:
    return (line for line, _ in _sized_lines(path) if isinstance(line.get("step"), int))


def _sized_lines(path: Path) -> Iterator[tuple[Line, int]]:
    """A torn or damaged line is left out: a report is most wanted when something went wrong."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            if (line := logs.parse(text)) is not None:
                yield line, len(text)
