"""Read a run's history from its folder, and diagnose it step by step with `symptoms.py`."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from covey.config import load, stored
from covey.config.settings import resolve_stages
from covey.errors import InputError
from covey.monitor.symptoms import WINDOW, Finding, StageInfo, StageStats, findings, refine_too_hard
from covey.replies import split_reply
from covey.run import RunFolder, logs
from covey.run.folder import named_run
from covey.run.logs import Line
from covey.runtime.credentials import redact
from covey.types import Metrics

_ENOUGH_GROUPS = 24
_EARLY, _STRIDE = 100, 10
"""The rules run at each of a stage's early steps, and then only at every tenth."""
_ROLLOUT_BYTES = 4 * 2**20
_NOT_SHOWN = "(not shown)"
_FREE_FORM = re.compile(r"(.*\.)?(options\..*|headers|launch)")
"""Settings whose text may hold a credential under any name."""


@dataclass
class Occurrence:
    """A finding in one stage, with the first and last step at which it was seen."""

    finding: Finding
    """The finding as it was last seen."""
    first: int
    last: int
    holds: bool = True
    """Whether the latest examination still found it."""


class Diagnosis:
    """Tracks a run's findings as its steps are added.

    The result depends only on those steps, so replaying a folder gives what the live run showed.
    """

    def __init__(
        self, stages: Sequence[StageInfo], evaluations: Sequence[Mapping[str, Any]]
    ) -> None:
        self.evaluations = evaluations
        """The evaluations, in order. Some may be newer than the last step that was added."""
        self.occurrences: dict[tuple[int, str], Occurrence] = {}
        """Each finding's occurrence, keyed by its stage's first step and the finding's key."""
        self._stages = stages
        self._stats = StageStats(stages[0])
        self._step = 0

    def add(self, line: Metrics) -> None:
        """Take in the next step's metrics, and examine the stage if that is due."""
        self._step = line["step"]
        stage = next((s for s in reversed(self._stages) if s.first_step <= self._step), None)
        if stage is not None and stage is not self._stats.stage:
            self._stats = StageStats(stage)
            self._record([])
        self._stats.add(line)
        count = self._stats.count
        if count <= _EARLY or count % _STRIDE == 0 or line.get("eval/reward") is not None:
            self.examine()

    def examine(self, *, final: bool = False) -> None:
        """Apply the rules once there is enough evidence, or if `final`, to whatever there is."""
        stats = self._stats
        if stats.count and (final or stats.count >= 2 * WINDOW or stats.groups >= _ENOUGH_GROUPS):
            # The evaluation that ends a stage is by that stage's rewards. Step 0 is the first's.
            since = 0 if stats.stage is self._stages[0] else stats.stage.first_step
            start = bisect_left(self.evaluations, since, key=itemgetter("step"))
            end = bisect_right(self.evaluations, self._step, key=itemgetter("step"))
            stats.evaluations = self.evaluations[start:end]
            self._record(findings(stats))

    def _record(self, found: Sequence[Finding]) -> None:
        for occurrence in self.occurrences.values():
            occurrence.holds = False
        for finding in found:
            key = (self._stats.stage.first_step, finding.key)
            first = self.occurrences[key].first if key in self.occurrences else self._step
            self.occurrences[key] = Occurrence(finding, first, self._step)


@dataclass(frozen=True)
class RunHistory:
    """A run's record and logs, read leniently: the run may be pruned, or be writing to them."""

    folder: RunFolder
    record: dict[str, Any]
    stages: list[StageInfo]
    metrics: list[Metrics]
    evaluations: list[Line]

    @classmethod
    def read(cls, folder: RunFolder, until: int | None = None) -> "RunHistory":
        if (record := stored.read_record(folder.path)) is None:
            raise InputError(f"{folder.path} is no run folder. Name the `out` of a run.")
        metrics, evaluations = (
            [line for line in _lines(log) if until is None or line["step"] <= until]
            for log in (folder.metrics_path, folder.evals_path)
        )
        return cls(folder, record, _stages(record), metrics, evaluations)

    @classmethod
    def named(cls, text: str) -> "RunHistory":
        """Read the run that `RUN` names, or `RUN@STEP` up to that step."""
        folder, label = named_run(text)
        if label is None:
            return cls.read(folder)
        # A history needs no weights, so the step's checkpoint need not have been kept.
        return cls.read(folder, int(label) if label.isdecimal() else folder.checkpoint(label).step)

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def rollout_steps(self) -> list[int]:
        """The steps whose rollouts have not been pruned."""
        files = logs.step_files(self.folder.rollouts_path)
        return [step for step in files if step <= self.step]

    def diagnose(self) -> Diagnosis:
        diagnosis = Diagnosis(self.stages, self.evaluations)
        for line in self.metrics:
            diagnosis.add(line)
        return diagnosis

    def occurrences(self) -> list[Occurrence]:
        """All findings, with those that still hold first. A finished run needs no more evidence."""
        diagnosis = self.diagnose()
        diagnosis.examine(final=self.step >= self.record.get("steps", 0))
        occurrences = sorted(
            diagnosis.occurrences.values(), key=lambda occurrence: not occurrence.holds
        )
        return [
            replace(occurrence, finding=finding_with_replies(self.folder, occurrence))
            for occurrence in occurrences
        ]


def read_groups(folder: RunFolder, step: int) -> list[list[Line]]:
    """A step's first few megabytes of rollout lines, by group. Empty if the step was pruned."""
    file = logs.step_file(folder.rollouts_path, step)
    found: list[list[Line]] = []
    size = 0
    for _, lines in groupby(_sized_lines(file), key=lambda sized: sized[0].get("group")):
        group, sizes = zip(*lines, strict=True)
        found.append(list(group))
        if (size := size + sum(sizes)) > _ROLLOUT_BYTES:
            break
    return found


def finding_with_replies(folder: RunFolder, occurrence: Occurrence) -> Finding:
    """An occurrence's finding, refined by the wrong replies in its last step's rollouts."""
    if occurrence.finding.key != "too_hard":
        return occurrence.finding
    replies = [
        (_content(line), group[0].get("answer"))
        for group in read_groups(folder, occurrence.last)
        if len({line.get("reward") for line in group} - {None}) == 1
        for line in group
        if line.get("reward") is not None and line["reward"] <= 0.5
        if not (line.get("failure") or line.get("errors"))
    ]
    return refine_too_hard(occurrence.finding, replies)


def _content(line: Line) -> str:
    return str(line.get("completion_content", split_reply(line.get("text", "")).content))


def shareable_settings(record: dict[str, Any]) -> dict[str, Any]:
    """The settings to share, by dotted key: with the algorithm as resolved, and no secrets."""
    values = {key: value for key, value in record.items() if key not in stored.NOT_SETTINGS}
    return dict(_flatten(redact(values)))


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if _FREE_FORM.fullmatch(key) and not isinstance(value, int | float | None):
        value = _NOT_SHOWN
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}".removeprefix("."))
    else:
        yield key, value


def _stages(record: dict[str, Any]) -> list[StageInfo]:
    later = [stage["algorithm"] for stage in record.get("later_stages", [])]
    algorithms = [record.get("algorithm", {}), *later]
    stages, step = [], 1
    resolved = resolve_stages(load(stored.settings_of(record)))
    for (settings, _), algorithm in zip(resolved, algorithms, strict=False):
        stages.append(StageInfo(step, settings, algorithm, record.get("engine", {})))
        step += settings.steps
    return stages


def _lines(path: Path) -> Iterator[Line]:
    return (line for line, _ in _sized_lines(path) if isinstance(line.get("step"), int))


def _sized_lines(path: Path) -> Iterator[tuple[Line, int]]:
    """Each line and its size. Damaged lines are skipped, as a broken run most needs a report."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            if (line := logs.parse(text)) is not None:
                yield line, len(text)
