"""Keep the diagnosis, `report.html` and the trackers up to date while a run trains."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Self

from covey.config.sections import LogSettings
from covey.contracts import Progress
from covey.monitor import report, trackers
from covey.monitor.diagnosis import Diagnosis, RunHistory, finding_with_replies
from covey.monitor.trackers import Scalars, Tracker, scalars_of
from covey.run import RunFolder, logs
from covey.run.folder import FolderLost
from covey.runtime.notices import WarnOnce
from covey.types import Evaluation, Metrics

_logger = logging.getLogger("covey")


class Throttle:
    """Spaces out a recurring task so that it takes at most `share` of the time, however slow."""

    def __init__(
        self, share: float = 0.01, min_seconds: float = 10, clock: Callable[[], float] = monotonic
    ) -> None:
        self._share, self._min_seconds, self._clock = share, min_seconds, clock
        self._next = clock()

    @property
    def due(self) -> bool:
        return self._clock() >= self._next

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Around the task: time it, and set when it is next due."""
        start = self._clock()
        try:
            yield
        finally:
            self._next = start + max((self._clock() - start) / self._share, self._min_seconds)


class RunMonitor(Progress):
    """Wraps a progress display, and also feeds the diagnosis, the report and the trackers.

    The folder is first read when a step is committed, and so after a resume has rewound it. A
    failure here gives a warning and never stops the run. Use it as a context manager.
    """

    def __init__(self, settings: LogSettings, folder: RunFolder, display: Progress) -> None:
        trackers.require(settings.trackers)
        self._settings = settings
        self._folder = folder
        self._display = display
        self._diagnosis: Diagnosis | None = None
        self._trackers: list[Tracker] = []
        self._throttle = Throttle()
        self._step: int | None = None
        self._evaluation: Scalars = {}
        """Held until its step is logged, since a tracker takes each step only once."""
        self._announced: set[tuple[int, str]] = set()
        self._warn_once = WarnOnce()
        self._report_is_stale = False

    def started(self, summary: Mapping[str, str], done: int, steps: int) -> None:
        self._display.started(summary, done, steps)

    def working(self, activity: str) -> None:
        self._display.working(activity)

    def evaluated(self, evaluation: Evaluation) -> None:
        self._display.evaluated(evaluation)
        if self._diagnosis is None:
            return
        with self._never_failing("The diagnosis"):
            self._diagnosis.evaluations = self._folder.evaluations()
            self._evaluation = scalars_of(logs.plain(evaluation.figures()), "eval/")
            if evaluation.step == self._step:
                self._track(evaluation.step, {})

    def stepped(self, metrics: Metrics) -> None:
        self._display.stepped(metrics)
        self._step, self._report_is_stale = metrics["step"], True
        announced_before = len(self._announced)
        with self._never_failing("The diagnosis"):
            if self._diagnosis is not None:
                line = logs.plain(metrics)
                self._track(line["step"], scalars_of(line))
                self._diagnosis.add(line)
            elif self._throttle.due:  # True at first. A failure is not retried at every step.
                self._open()
            self._announce()
        if self._throttle.due or len(self._announced) > announced_before:
            self._write_report()

    def finished(self, folder: Path) -> None:
        with self._never_failing("The diagnosis"):
            if self._diagnosis is None and self._settings.trackers:
                self._open()  # The run had no step left, but a tracker may be new to it.
            if self._diagnosis is not None:
                self._diagnosis.examine()
                self._announce()
        self._write_report()
        self._display.finished(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(FolderLost):
            if self._report_is_stale and self._folder.path.exists():
                self._write_report()
        for tracker in self._trackers:
            tracker.close(failed=error_type is not None)

    def _open(self) -> None:
        """Replay the steps that the folder already has, and start the trackers."""
        history = RunHistory.read(self._folder)
        self._diagnosis = history.diagnose()
        names = dict.fromkeys(self._settings.trackers)
        self._trackers = [Tracker(name, self._settings, history) for name in names]

    def _track(self, step: int, scalars: Scalars) -> None:
        for tracker in self._trackers:
            tracker.log(step, self._evaluation | scalars)
        self._evaluation = {}

    def _announce(self) -> None:
        """Warn of each finding once in a stage, however often it comes and goes."""
        if self._diagnosis is None:
            return
        for key, occurrence in self._diagnosis.occurrences.items():
            if occurrence.holds and key not in self._announced:
                self._announced.add(key)
                finding = finding_with_replies(self._folder, occurrence)
                _logger.warning("%s", finding)
                for tracker in self._trackers:
                    tracker.note(occurrence.last, finding.key, str(finding))

    def _write_report(self) -> None:
        self._report_is_stale = False
        self._folder.check_owner()
        with self._throttle.timing(), self._never_failing("The report"):
            report.write([RunHistory.read(self._folder)], self._folder.report_path)

    @contextmanager
    def _never_failing(self, part: str) -> Iterator[None]:
        """Turn an exception into a warning, which is shown once for each `part`."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self._warn_once(part, "%s failed, and training goes on: %s", part, cause)
