"""Passes a run's progress on, and to the diagnosis, the report and the trackers."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import methodcaller
from pathlib import Path
from time import monotonic

from covey.config.sections import LogSettings
from covey.contracts import Progress
from covey.monitor import report
from covey.monitor.diagnosis import Diagnosis, History, told
from covey.monitor.trackers import Figures, Tracker, figures
from covey.run import RunFolder, logs
from covey.run.lock import FolderLost
from covey.types import Evaluation, Metrics

_logger = logging.getLogger("covey")


class Throttle:
    """Lets a chore take at most `share` of the time, however slow it becomes."""

    def __init__(
        self, share: float = 0.01, least: float = 10, clock: Callable[[], float] = monotonic
    ) -> None:
        self._share, self._least, self._clock = share, least, clock
        self._next = clock()

    @property
    def due(self) -> bool:
        return self._clock() >= self._next

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = self._clock()
        try:
            yield
        finally:
            self._next = start + max((self._clock() - start) / self._share, self._least)


class Watcher(Progress):
    """It first reads the folder when a step is committed, and so after any rewinding."""

    def __init__(self, settings: LogSettings, folder: RunFolder, display: Progress) -> None:
        self._settings = settings
        self._folder = folder
        self._display = display
        self._diagnosis: Diagnosis | None = None
        self._trackers: list[Tracker] = []
        self._throttle = Throttle()
        self._step: int | None = None
        self._evaluation: Figures = {}
        """Waits for its step, so that a tracker gets each step at once."""
        self._told: set[tuple[int, str]] = set()
        self._broken: set[str] = set()
        self._stale = False

    def started(self, summary: Mapping[str, str], done: int, steps: int) -> None:
        self._display.started(summary, done, steps)

    def working(self, activity: str) -> None:
        self._display.working(activity)

    def evaluated(self, evaluation: Evaluation) -> None:
        self._display.evaluated(evaluation)
        if self._diagnosis is None:
            return
        with self._guarded("The diagnosis"):
            self._diagnosis.evaluations = self._folder.evaluations()
            self._evaluation = figures(logs.plain(evaluation.figures()), "eval/")
            if evaluation.step == self._step:
                self._track(evaluation.step, {})

    def stepped(self, metrics: Metrics) -> None:
        self._display.stepped(metrics)
        self._step, self._stale, told_before = metrics["step"], True, len(self._told)
        with self._guarded("The diagnosis"):
            if self._diagnosis is not None:
                line = logs.plain(metrics)
                self._track(line["step"], figures(line))
                self._diagnosis.add(line)
            elif self._throttle.due:  # At once; and if that fails, not again at every step.
                self._open()
            self._tell()
        if self._throttle.due or len(self._told) > told_before:
            self._refresh()

    def finished(self, folder: Path) -> None:
        with self._guarded("The diagnosis"):
            if self._diagnosis is None and self._settings.trackers:
                self._open()  # The run had no step left, but a tracker may be new to it.
            if self._diagnosis is not None:
                self._diagnosis.examine()
                self._tell()
        self._refresh()
        self._display.finished(folder)

    def close(self, *, failed: bool) -> None:
        with suppress(FolderLost):
            if self._stale and self._folder.path.exists():
                self._refresh()
        for tracker in self._trackers:
            tracker.close(failed)

    def _open(self) -> None:
        history = History.read(self._folder)
        self._diagnosis = history.diagnose()
        names = dict.fromkeys(self._settings.trackers)
        self._trackers = [Tracker(name, self._settings, history) for name in names]

    def _track(self, step: int, own: Figures) -> None:
        for tracker in self._trackers:
            tracker.send(methodcaller("log", step, self._evaluation | own))
        self._evaluation = {}

    def _tell(self) -> None:
        """Each finding once in a stage, however often it comes and goes."""
        for key, case in self._diagnosis.cases.items() if self._diagnosis else ():
            if case.holds and key not in self._told:
                self._told.add(key)
                finding = told(self._folder, case)
                _logger.warning("%s", finding)
                for tracker in self._trackers:
                    tracker.send(methodcaller("note", case.last, finding.key, str(finding)))

    def _refresh(self) -> None:
        self._stale = False
        self._folder.check_owner()
        with self._throttle.timing(), self._guarded("The report"):
            report.write([History.read(self._folder)], self._folder.path / report.NAME)

    @contextmanager
    def _guarded(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if part not in self._broken:
                self._broken.add(part)
                _logger.warning(
                    "%s failed, and training goes on: %s: %s", part, type(error).__name__, error
                )
