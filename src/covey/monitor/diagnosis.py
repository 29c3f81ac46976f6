"""A run as its folder has it. The run may be pruned, or in the middle of a write."""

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
from covey.monitor.symptoms import WINDOW, Finding, Signs, StageInfo, findings
from covey.replies import split_reply
from covey.rewards.answers import final_number
from covey.run import RunFolder, logs
from covey.run.credentials import redact
from covey.runtime.terminal import one_line
from covey.types import Metrics

# When every group is wrong, tell a hard task from answers that the reward cannot read.


Reply = tuple[str, str | None]
"""A completion that was marked wrong, and its row's gold answer."""

_SOME, _FEWEST, _NEARLY_ALL = 0.05, 2, 0.9


def explain(finding: Finding, replies: Sequence[Reply]) -> Finding:
    """A better account of `too_hard`, if the replies give one."""
    known = [(text, gold) for text, gold in replies if gold]
    if finding.key != "too_hard" or not known:
        return finding
    right = [(text, gold) for text, gold in known if _ends_with(text, gold)]
    if len(right) >= max(_SOME * len(known), _FEWEST):
        text, gold = right[0]
        sign = (
            f"Yet {len(right)} of {len(known)} completions that were marked wrong end with the "
            f'gold answer, such as "{one_line(text, 80)}" for "{one_line(gold, 40)}".'
        )
    elif (blank := sum(_lacks_number(*reply) for reply in known)) >= _NEARLY_ALL * len(known):
        sign = f"The gold answers are numbers, but {blank} of {len(known)} completions hold none."
    else:
        return finding
    return Finding(
        "unread",
        "The reward cannot read the model's answers",
        f"{finding.evidence} {sign}",
        "Ask for the form that the reward expects, in data.system or the prompt, or name a more "
        "lenient one in rewards, such as number or math. Try it with `covey score`.",
    )


def _ends_with(text: str, gold: str) -> bool:
    if _is_number(gold):
        return final_number(text) == final_number(gold)
    last_line = text.strip().rpartition("\n")[2]
    # "A" is an option's letter, and "a" only a word.
    flags = re.IGNORECASE if len(gold.strip()) > 1 else re.NOFLAG
    return bool(re.search(rf"(?<!\w){re.escape(gold.strip())}(?!\w)", last_line, flags))


def _lacks_number(text: str, gold: str) -> bool:
    return _is_number(gold) and not any(map(str.isdigit, text))


def _is_number(gold: str) -> bool:
    return final_number(gold) is not None and not any(map(str.isalpha, gold))


# Follow a run step by step, and keep what was wrong with it, and when.


_ENOUGH_GROUPS = 24
_EARLY, _STRIDE = 100, 10


@dataclass
class Case:
    finding: Finding
    """As it was last seen."""
    first: int
    last: int
    holds: bool = True


class Diagnosis:
    """It depends only on the steps that it is given, so a replay of the folder agrees with it."""

    def __init__(
        self, setups: Sequence[StageInfo], evaluations: Sequence[Mapping[str, Any]]
    ) -> None:
        self.evaluations = evaluations
        """In the order of their steps. They may run ahead of the steps that were added."""
        self.cases: dict[tuple[int, str], Case] = {}
        """By the first step of the stage, and the finding's key."""
        self._setups = setups
        self._signs = Signs(setups[0])
        self._step = 0

    def add(self, line: Metrics) -> None:
        self._step = line["step"]
        setup = next((s for s in reversed(self._setups) if s.first_step <= self._step), None)
        if setup is not None and setup is not self._signs.setup:
            self._signs = Signs(setup)
            self._record([])
        self._signs.add(line)
        count = self._signs.count
        if count <= _EARLY or count % _STRIDE == 0 or line.get("eval/reward") is not None:
            self.examine()

    def examine(self, *, final: bool = False) -> None:
        """Wait for enough evidence, unless this is `final` and there will be no more."""
        signs = self._signs
        if signs.count and (final or signs.count >= 2 * WINDOW or signs.groups >= _ENOUGH_GROUPS):
            # The evaluation that ends a stage is by that stage's rewards. Step 0 is the first's.
            since = 0 if signs.setup is self._setups[0] else signs.setup.first_step
            start = bisect_left(self.evaluations, since, key=itemgetter("step"))
            end = bisect_right(self.evaluations, self._step, key=itemgetter("step"))
            signs.evaluations = self.evaluations[start:end]
            self._record(findings(signs))

    def _record(self, found: Sequence[Finding]) -> None:
        for case in self.cases.values():
            case.holds = False
        for finding in found:
            key = (self._signs.setup.first_step, finding.key)
            first = self.cases[key].first if key in self.cases else self._step
            self.cases[key] = Case(finding, first, self._step)


# A run as its folder has it. The run may be pruned, or in the middle of a write.


Line = dict[str, Any]

_ROLLOUT_BYTES = 4 * 2**20
_NOT_SHOWN = "(not shown)"
_FREE_FORM = re.compile(r"(.*\.)?(options\..*|headers|launch)")
"""Settings whose text may hold a credential under any name."""


@dataclass(frozen=True)
class History:
    folder: RunFolder
    record: dict[str, Any]
    setups: list[StageInfo]
    metrics: list[Metrics]
    evaluations: list[Line]

    @classmethod
    def read(cls, folder: RunFolder, until: int | None = None) -> "History":
        if (record := stored.read_record(folder.path)) is None:
            raise InputError(f"{folder.path} is no run folder. Name the `out` of a run.")
        metrics, evaluations = (
            [line for line in _lines(log) if until is None or line["step"] <= until]
            for log in (folder.metrics_path, folder.evals_path)
        )
        return cls(folder, record, _setups(record), metrics, evaluations)

    @classmethod
    def named(cls, text: str) -> "History":
        """Read the run that `RUN` names, or `RUN@STEP` up to that step."""
        if (found := stored.find_run(text)) is None:
            raise InputError(
                f"{text} is no run folder. Name the `out` of a run, as RUN or RUN@STEP."
            )
        folder, label = RunFolder(found[0]), found[1]
        if label is None:
            return cls.read(folder)
        # A history needs no weights, so the step's checkpoint need not have been kept.
        return cls.read(folder, int(label) if label.isdecimal() else folder.checkpoint(label).step)

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def rollout_steps(self) -> list[int]:
        """Those that have not been pruned."""
        files = logs.step_files(self.folder.rollouts_path)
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
    file = logs.step_file(folder.rollouts_path, step)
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
    return dict(_flat(redact(values)))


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


def _setups(record: dict[str, Any]) -> list[StageInfo]:
    later = [stage["algorithm"] for stage in record.get("later_stages", [])]
    algorithms = [record.get("algorithm", {}), *later]
    setups, step = [], 1
    stages = resolve_stages(load(stored.settings_of(record)))
    for (settings, _), algorithm in zip(stages, algorithms, strict=False):
        setups.append(StageInfo(step, settings, algorithm, record.get("engine", {})))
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
