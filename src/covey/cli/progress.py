"""Progress on standard error: live on a terminal, and plain lines elsewhere."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from covey.cli.results import headline
from covey.contracts import Progress
from covey.runtime import terminal
from covey.runtime.terminal import duration, figure, labelled
from covey.types import Evaluation, Metrics

_BARS = "▁▂▃▄▅▆▇█"


class Lines(Progress):
    """One line for each step and each evaluation."""

    def __init__(self, console: Console, report_evaluations: bool = True) -> None:
        self.first: Evaluation | None = None
        self.last: Evaluation | None = None
        self._console = console
        self._report_evaluations = report_evaluations
        self._step = self._steps = self._failed = 0
        self._recent_seconds: deque[float] = deque(maxlen=10)

    def started(self, summary: Mapping[str, str], done: int, steps: int) -> None:
        self._step, self._steps = done, steps
        width = max(map(len, summary), default=0) + 2
        for name, value in summary.items():
            self._console.print(labelled(name.ljust(width), value))
        if 0 < done < steps:
            self._console.print(f"Resuming after step {done} of {steps}.")
        elif done:
            self._console.print(f"All {steps} steps are done. Raise steps to train further.")
        self._console.print()

    def stepped(self, metrics: Metrics) -> None:
        self._step = metrics["step"]
        self._failed += metrics.get("failed", 0)
        if (seconds := metrics.get("time/step")) is not None:
            self._recent_seconds.append(seconds)
        self._show_step(metrics)
        self._show_evaluation()

    def evaluated(self, evaluation: Evaluation) -> None:
        self.first, self.last = self.first or evaluation, evaluation
        self._show_evaluation()

    def _show_evaluation(self) -> None:
        """A step's evaluation may arrive before the step does, and then waits for it."""
        if self._report_evaluations and self.last and self.last.step == self._step:
            self._console.print(f"{self._position(self._step)}  held-out {headline(self.last)}")

    def _show_step(self, metrics: Metrics) -> None:
        name, value = _main_figure(metrics)
        parts = [self._position(self._step), f"{name} {figure(value)}"]
        self._console.print(
            "  ".join(
                [*parts, *self._failures(metrics), *_details(metrics), self._time_left()]
            ).rstrip()
        )

    def _failures(self, metrics: Metrics) -> list[str]:
        """The step's count, on every line from the first failure on."""
        return [f"{metrics.get('failed', 0):,} failed"] if self._failed else []

    def _position(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}/{self._steps}"

    def _time_left(self) -> str:
        if not self._recent_seconds or self._step >= self._steps:
            return ""
        return f"{duration(fmean(self._recent_seconds) * (self._steps - self._step))} left"


class Dashboard(Lines):
    """The steps redraw a few lines in place, below the summary and the evaluations."""

    def __init__(self, console: Console, report_evaluations: bool = True) -> None:
        super().__init__(console, report_evaluations)
        self._spinner = Spinner("dots", "starting", style="cyan")
        self._values: dict[str, list[float]] = defaultdict(list)
        self._figure_row: tuple[str, Text, str] | None = None
        self._bar_width = min(30, max(8, console.width - 48))  # The figures come first.

    def working(self, activity: str) -> None:
        self._spinner.update(text=Text(terminal.visible(activity)))

    def finished(self, folder: Path) -> None:
        if self._figure_row:
            self._console.print(self._table())

    def _show_step(self, metrics: Metrics) -> None:
        name, value = _main_figure(metrics)
        if value is not None:
            self._values[name].append(value)
        width = 0 if self._console.options.ascii_only else self._bar_width
        trend = Text(sparkline(self._values[name], width), "green")
        self._figure_row = (
            name,
            trend,
            "  ".join([figure(value), *self._failures(metrics), *_details(metrics)]),
        )

    def _failures(self, metrics: Metrics) -> list[str]:
        """With the total, since each step overwrites the one before."""
        return [f"{count} ({self._failed:,} in all)" for count in super()._failures(metrics)]

    def __rich__(self) -> RenderableType:
        return Group(self._table(), self._spinner) if self._steps else self._spinner

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for width in (None, self._bar_width, None):
            table.add_column(width=width, no_wrap=True)
        bar = ProgressBar(self._steps, self._step, width=self._bar_width, complete_style="cyan")
        table.add_row(self._position(self._step), bar, self._time_left())
        if self._figure_row:
            table.add_row(*self._figure_row)
        return table


def sparkline(values: Sequence[float], width: int) -> str:
    """The whole series in at most `width` bars, each the mean of its share."""
    count = min(width, len(values))
    edges = [len(values) * index // max(count, 1) for index in range(count + 1)]
    means = [fmean(values[start:end]) for start, end in pairwise(edges)]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(_BARS[round((mean - low) / (high - low or 1) * 7)] for mean in means)


def _main_figure(metrics: Metrics) -> tuple[str, float | None]:
    """The reward; or where there is none, what the step does go by."""
    if metrics.get("reward") is None and metrics.get("teacher_kl") is not None:
        return "teacher KL", metrics["teacher_kl"]
    if metrics.get("tokens/sampled") == 0 and metrics.get("loss") is not None:
        return "loss", metrics["loss"]
    return "reward", metrics.get("reward")


def _details(metrics: Metrics) -> Iterator[str]:
    if metrics.get("reward") is not None and metrics.get("teacher_kl") is not None:
        yield f"teacher KL {figure(metrics['teacher_kl'])}"
    if (turns := metrics.get("turns/mean")) is not None:
        yield f"turns {turns:.1f}"
    if (length := metrics.get("length/mean")) is not None:
        yield f"length {length:.0f}"
    if (seconds := metrics.get("time/step")) is not None:
        yield f"{seconds:.1f} s/step"


@contextmanager
def display(console: Console, report_evaluations: bool = True) -> Iterator[Lines]:
    if not console.is_interactive:
        yield Lines(console, report_evaluations)
        return
    dashboard = Dashboard(console, report_evaluations)
    with Live(dashboard, console=console, transient=True, refresh_per_second=4):
        yield dashboard
