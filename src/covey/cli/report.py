"""The command that writes the report of one run, or compares several."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from covey.monitor.diagnosis import History


def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Run folders. RUN@STEP shows one up to that step."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="By default report.html: in the folder of one whole run, and otherwise here.",
        ),
    ] = None,
) -> None:
    """Write report.html for a run, or compare several in one."""
    from covey.cli.failures import explained
    from covey.errors import InputError
    from covey.monitor.report import NAME, write
    from covey.runtime import terminal

    with explained():
        histories = [_history(run) for run in runs]
        whole = len(runs) == 1 and Path(runs[0]).expanduser().is_dir()
        file = out or (histories[0].folder.path if whole else Path()) / NAME
        if file.suffix not in (".html", ".htm") or file.is_dir():
            raise InputError(f"--out: {file} must name a file that ends in .html.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write(histories, file)
        terminal.console(stderr=False).print(terminal.labelled("The report is in ", str(file), ""))


def _history(text: str) -> History:
    from covey.config import stored
    from covey.errors import InputError
    from covey.monitor.diagnosis import History
    from covey.run import RunFolder

    if (found := stored.find_run(text)) is None:
        raise InputError(f"{text} is no run folder. Name the `out` of a run, as RUN or RUN@STEP.")
    folder, label = RunFolder(found[0]), found[1]
    if label is None:
        return History.read(folder)
    # A report needs no weights, so the step's checkpoint need not have been kept.
    return History.read(folder, int(label) if label.isdecimal() else folder.checkpoint(label).step)
