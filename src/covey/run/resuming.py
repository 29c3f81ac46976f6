"""Open a run folder for training: start a new run in it, or resume the run that it holds.

A resume compares the stored record with the new one, and refuses another experiment. It then
rewinds the folder to its newest undamaged checkpoint, so that each step is logged once.
"""

import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count, takewhile
from os.path import lexists
from pathlib import Path

from covey.config import stored
from covey.config.sections import CheckpointSettings
from covey.errors import InputError
from covey.run import logs
from covey.run.folder import LOCK_FILE, FolderLost, RunFolder, check_writable, lock_folder
from covey.run.record import RunRecord, allowed_changes, code_changes, experiment_changes
from covey.run.start_from import StartFrom, incompatibilities
from covey.runtime import files
from covey.runtime.credentials import redact

_MAX_LISTED = 12

_logger = logging.getLogger("covey")


class NeedsNewRun(InputError):
    """A refusal to resume, whose message says how to begin a new run from the checkpoint instead.

    The message ends with the settings to add or, if `command` is given, with a whole command.
    """

    def __init__(
        self, problem: str, run: Path, label: int | str, command: Sequence[str] = ()
    ) -> None:
        self._parts = problem, run, label
        settings = {"start_from": f"{run}@{label}", "out": str(_unused_name(run))}
        if command:
            kept = [word for word in command if word.partition("=")[0].strip() not in settings]
            advice = shlex.join([*kept, *(f"{key}={value}" for key, value in settings.items())])
        else:
            advice = ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
        super().__init__(
            f"{problem}\nA new run can begin from the weights, optimizer and place in the data of "
            f"{run}@{label}, and counts its steps and stages from 1:\n  {advice}"
        )

    def with_command(self, command: Sequence[str]) -> "NeedsNewRun":
        return NeedsNewRun(*self._parts, command)


def _unused_name(run: Path) -> Path:
    """The first of `RUN-2`, `RUN-3` and so on that does not exist."""
    run = run.resolve() if run.name in ("", "..") else run
    names = (run.with_name(f"{run.name}-{number}") for number in count(2))
    return next(name for name in names if not lexists(name))


@contextmanager
def open_run(run: RunFolder, record: RunRecord) -> Iterator[RunFolder]:
    """Lock the folder, rewind it to its resume point, and store the record.

    A new run that fails before it has made any progress leaves no folder.
    """
    check(run, record)
    created = list(takewhile(lambda path: not path.exists(), [run.path, *run.path.parents]))
    run.path.mkdir(parents=True, exist_ok=True)
    with lock_folder(run.path) as run.check_owner:
        earlier = compare(run, record)  # Another process may have come and gone.
        try:
            _prepare(run, earlier or {}, record)
            changes = (stored.read_record(run.path) or {}).get("changes", [])
            run.reward_version = sum(change["accepted"] for change in changes)
            run.retention = CheckpointSettings(**record["checkpoint"])
            yield run
        except BaseException:
            with suppress(FolderLost):
                run.check_owner()
                if earlier is None and not _has_progress(run):
                    _erase(run, created)
            raise


def check(run: RunFolder, record: RunRecord) -> RunRecord | None:
    """Raise whatever `open_run` would, without writing. Returns the record of the run to resume."""
    check_writable(run.path)
    with lock_folder(run.path) if (run.path / LOCK_FILE).exists() else nullcontext():
        earlier = compare(run, record)
        _start_from(run, record)
        return earlier


def compare(run: RunFolder, record: RunRecord) -> RunRecord | None:
    """Refuse a folder that holds another run. Returns the record of the run to resume."""
    if stored.read_record(run.path) is None and any(run.path.glob("[!.]*")):
        raise InputError(
            f"out: {run.path} holds other files, and no run. Set out to a new or empty folder."
        )
    if (earlier := run_to_resume(run.path)) is None:
        return None
    edits = [] if record["accept_changes"] else code_changes(earlier, record)
    if (changes := experiment_changes(earlier, record)) or edits:
        raise _refusal(run, earlier, record, changes, edits)
    if (
        record["accept_changes"]
        and _is_finished(run, earlier, record)
        and code_changes(earlier, record)
    ):
        raise InputError(
            f"accept_changes: {run.path} is finished, so the changed code would train nothing. "
            f"Raise steps to go on, or grade the model by that code with `covey eval {run.path}`."
        )
    if run.model_path.exists() and not run.checkpoints.resume_point():
        raise InputError(
            f"out: {run.path} holds a trained model but no checkpoint to go on from. Set out to a "
            f"new folder, or remove {run.model_path} to train this one again from its start."
        )
    return earlier


def run_to_resume(folder: str | Path) -> RunRecord | None:
    """The record of the run in this folder, if that run has any progress to resume."""
    run = RunFolder(folder)
    record = stored.read_record(run.path)
    return record if record and (_has_progress(run) or run.checkpoints.steps()) else None


def _prepare(run: RunFolder, earlier: RunRecord, record: RunRecord) -> None:
    """Rewind the folder, write the record, and copy in the checkpoint of `start_from`."""
    start = _start_from(run, record)
    _rewind(run)
    if earlier and _is_finished(run, earlier, record):
        if changes := "; ".join(allowed_changes(earlier, record).values()):
            _logger.warning(
                f"{run.path} is finished, so its record and its evaluations stay as they are. "
                f"These changes apply once you raise steps: {changes}. To evaluate again, use "
                f"`covey eval {run.path}`."
            )
        return
    record = redact(record) | {"accept_changes": False, "changes": [], "origin": None}
    if earlier:
        record |= _carried_over(run, earlier, record)
    if start:
        record["origin"] = start.origin()
    files.write_file(
        run.record_path, (json.dumps(record, indent=2, allow_nan=False) + "\n").encode()
    )
    if start:
        run.checkpoints.save(0, start.state(), start.copy_to)


def _is_finished(run: RunFolder, earlier: RunRecord, record: RunRecord) -> bool:
    """Whether the run has done all of its steps, and is not being extended."""
    newest = run.checkpoints.resume_point()
    return bool(newest and newest.step == earlier["steps"] == record["steps"])


def _carried_over(run: RunFolder, earlier: RunRecord, record: RunRecord) -> RunRecord:
    """What a resumed run's record keeps from the earlier one, and a log of what has changed."""
    point = run.checkpoints.resume_point()
    edits, allowed = code_changes(earlier, record), allowed_changes(earlier, record)
    changes = list(earlier.get("changes", []))
    if edits or allowed:
        lines = [*edits, *allowed.values()]
        changes.append({"step": point.step if point else 0, "what": lines, "accepted": bool(edits)})
    given = earlier.get("given")  # A run from covey 0.1 has none.
    return {
        "changes": changes,
        "given": given if given is None else sorted({*given, *(allowed.keys() & record["given"])}),
        "recipe": earlier.get("recipe"),
        "algorithm_given": earlier.get("algorithm_given", {}),
        "origin": earlier.get("origin"),
    }


def _start_from(run: RunFolder, record: RunRecord) -> StartFrom | None:
    """The checkpoint to copy in. A run that has any checkpoint never needs the other run again."""
    if record["start_from"] is None or run.checkpoints.resume_point():
        return None
    return StartFrom.find(record)


def _refusal(
    run: RunFolder, earlier: RunRecord, record: RunRecord, changes: list[str], edits: list[str]
) -> InputError:
    """The error that lists why the run cannot be resumed, and what the user can do instead."""
    lines = [*changes, *edits]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
    listed = "".join(f"  {line}\n" for line in lines)
    kind = "settings or data" if changes else "code"
    problem = (
        f"out: {run.path} holds a run with other {kind}:\n{listed}"
        "Set out to a new folder for a new run, or undo the changes to resume."
    )
    if not changes:
        problem += (
            "\nTo go on with the changed code, add accept_changes=true. The steps done so far "
            "stay, and the run records the change."
        )
    other_start = record["start_from"] and any(line.startswith("start_from") for line in changes)
    if (
        other_start
        or incompatibilities(earlier, record)
        or not (newest := run.checkpoints.newest())
    ):
        return InputError(problem)
    return NeedsNewRun(problem, run.path, newest.step)


def _has_progress(run: RunFolder) -> bool:
    """Whether the run has done any work. A damaged checkpoint counts, but step 0's does not."""
    checkpoints = run.checkpoints.path
    begun = any(checkpoints.glob("*within-*")) or files.numbered(run.work_path, "step")
    saved = any(run.checkpoints.steps()) or any(checkpoints.glob("damaged-*"))
    return bool(_has_steps(run) or begun or saved or run.model_path.exists())


def _has_steps(run: RunFolder) -> bool:
    return run.metrics_path.exists() and run.metrics_path.stat().st_size > 0


def _rewind(run: RunFolder) -> None:
    """Undo interrupted writes, and drop everything that was logged after the resume point."""
    for folder in (run.path, run.checkpoints.path, run.completions_path, run.work_path):
        files.recover(folder)
    point = run.checkpoints.resume_point()
    done = point.step if point else -1
    if damaged := run.checkpoints.set_aside_after(point):
        _logger.warning(
            "The run goes on from %s. Delete %s when you have no use for what is damaged.",
            f"step {done}" if done > 0 else "its start",
            " and ".join(map(str, damaged)),
        )
    elif point is None and _has_steps(run):
        _logger.warning("%s has no checkpoint, so its steps are done again.", run.path)
    for log in (run.metrics_path, run.updates_path, run.evals_path):
        logs.cut_after(log, done, every_step=log == run.metrics_path)
    for folder in (run.rollouts_path, run.completions_path):
        for step, file in logs.step_files(folder).items():
            if step > done:
                file.unlink()
    run.discard_work(next_step=max(done, 0) + 1)


def _erase(run: RunFolder, created: list[Path]) -> None:
    """Delete what a run writes, and then those of the `created` folders that are empty."""
    logged = [run.metrics_path, run.updates_path, run.evals_path, run.completions_path]
    saved = [run.rollouts_path, run.checkpoints.path, run.work_path, run.images.path]
    reports = [run.report_path, *(run.path / name for name in ("tensorboard", "wandb", "mlflow"))]
    with suppress(OSError):
        files.recover(run.path)
        # The record goes after the rest, since it is what makes the folder a run.
        for path in [*logged, *reports, *saved, run.record_path, run.path / LOCK_FILE]:
            files.remove(path)
        for folder in created:
            folder.rmdir()
