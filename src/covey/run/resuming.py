"""Take a folder for a run: refuse another run's, and go back to the last sound checkpoint."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path

from covey.config import stored
from covey.errors import InputError
from covey.run import disk, lock, logs
from covey.run.comparing import free_changes, mended_code, other_experiment
from covey.run.credentials import hidden
from covey.run.layout import Layout
from covey.run.origin import Origin, misfits
from covey.run.record import Record
from covey.run.refusal import NeedsNewRun

_MOST_LISTED = 12

_logger = logging.getLogger("covey")


def run_to_resume(folder: str | Path) -> Record | None:
    """The record of the run in this folder, if that has got far enough to be worth resuming."""
    run = Layout(Path(folder))
    record = stored.read_record(run.path)
    return record if record and (_has_progress(run) or run.checkpoints.steps()) else None


def compare(run: Layout, record: Record) -> Record | None:
    """Refuse a folder that holds another run. Returns the record of the run to resume."""
    if stored.read_record(run.path) is None and any(run.path.glob("[!.]*")):
        raise InputError(
            f"out: {run.path} holds other files, and no run. Set out to a new or empty folder."
        )
    if (earlier := run_to_resume(run.path)) is None:
        return None
    mended = [] if record["accept_changes"] else mended_code(earlier, record)
    if (changes := other_experiment(earlier, record)) or mended:
        raise _refusal(run, earlier, record, changes, mended)
    if record["accept_changes"] and _is_finished(run, earlier, record):
        _refuse_changes_with_no_step_left(run, mended_code(earlier, record))
    if run.model.exists() and not run.checkpoints.newest(within=True):
        raise InputError(
            f"out: {run.path} holds a trained model but no checkpoint to go on from. Set out to a "
            f"new folder, or remove {run.model} to train this one again from its start."
        )
    return earlier


def check(run: Layout, record: Record) -> Record | None:
    lock.check_writable(run.path)
    with lock.held(run.path) if (run.path / lock.FILE).exists() else nullcontext():
        earlier = compare(run, record)
        _origin(run, record)
        return earlier


@contextmanager
def taken(run: Layout, record: Record) -> Iterator[lock.OwnerCheck]:
    """A new run that fails before it has done anything leaves no folder."""
    check(run, record)
    created = list(takewhile(lambda path: not path.exists(), [run.path, *run.path.parents]))
    run.path.mkdir(parents=True, exist_ok=True)
    with lock.held(run.path) as check_owner:
        earlier = compare(run, record)  # Another process may have come and gone.
        try:
            _prepare(run, earlier or {}, record)
            yield check_owner
        except BaseException:
            with suppress(lock.FolderLost):
                check_owner()
                if earlier is None and not _has_progress(run):
                    _erase(run, created)
            raise


def _prepare(run: Layout, earlier: Record, record: Record) -> None:
    origin = _origin(run, record)
    _rewind(run)
    if earlier and _is_finished(run, earlier, record):
        _warn_of_unused_changes(run, free_changes(earlier, record))
        return
    record = hidden(record) | {"accept_changes": False, "changes": [], "origin": None}
    if earlier:
        record |= _carried_over(run, earlier, record)
    if origin:
        record["origin"] = origin.describe()
    disk.write_file(run.record, (json.dumps(record, indent=2, allow_nan=False) + "\n").encode())
    if origin:
        run.checkpoints.save(0, origin.state(), origin.write)


def _is_finished(run: Layout, earlier: Record, record: Record) -> bool:
    """Whether the run has done all of its steps, and is not being extended."""
    newest = run.checkpoints.newest(within=True)
    return bool(newest and newest.step == earlier["steps"] == record["steps"])


def _carried_over(run: Layout, earlier: Record, record: Record) -> Record:
    """What a resumed run's record keeps from the earlier one, and a log of what has changed."""
    point = run.checkpoints.newest(within=True)
    mended, free = mended_code(earlier, record), free_changes(earlier, record)
    changes = list(earlier.get("changes", []))
    if mended or free:
        lines = [*mended, *free.values()]
        changes.append(
            {"step": point.step if point else 0, "what": lines, "accepted": bool(mended)}
        )
    given = earlier.get("given")  # A run from covey 0.1 has none.
    return {
        "changes": changes,
        "given": given if given is None else sorted({*given, *(free.keys() & record["given"])}),
        "recipe": earlier.get("recipe"),
        "algorithm_given": earlier.get("algorithm_given", {}),
        "origin": earlier.get("origin"),
    }


def _warn_of_unused_changes(run: Layout, changes: dict[str, str]) -> None:
    if changes:
        _logger.warning(
            "%s is finished, so its record and its evaluations stay as they are. These changes "
            "apply once you raise steps: %s. To evaluate again, use `covey eval %s`.",
            *(run.path, "; ".join(changes.values()), run.path),
        )


def _refuse_changes_with_no_step_left(run: Layout, mended: list[str]) -> None:
    if mended:
        raise InputError(
            f"accept_changes: {run.path} is finished, so the changed code would train nothing. "
            f"Raise steps to go on, or grade the model by that code with `covey eval {run.path}`."
        )


def _origin(run: Layout, record: Record) -> Origin | None:
    """Once the run has a checkpoint of its own, it never looks at the other folder again."""
    if record["start_from"] is None or run.checkpoints.newest(within=True):
        return None
    return Origin.find(record)


def _refusal(
    run: Layout, earlier: Record, record: Record, changes: list[str], mended: list[str]
) -> InputError:
    lines = [*changes, *mended]
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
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
    has_own_start = record["start_from"] and any(line.startswith("start_from") for line in changes)
    if has_own_start or misfits(earlier, record) or not (newest := run.checkpoints.newest()):
        return InputError(problem)
    return NeedsNewRun(problem, run.path, newest.step)


def _has_progress(run: Layout) -> bool:
    """The checkpoint that `start_from` copies in is none. One that was set aside is some."""
    checkpoints = run.checkpoints.path
    begun = any(checkpoints.glob("*within-*")) or disk.numbered(run.work, "step")
    saved = any(run.checkpoints.steps()) or any(checkpoints.glob("damaged-*"))
    return bool(_has_steps(run) or begun or saved or run.model.exists())


def _has_steps(run: Layout) -> bool:
    return run.metrics.exists() and run.metrics.stat().st_size > 0


def _rewind(run: Layout) -> None:
    for folder in (run.path, run.checkpoints.path, run.completions, run.work):
        disk.recover(folder)
    point = run.checkpoints.newest(within=True)
    done = point.step if point else -1
    if damaged := run.checkpoints.set_aside_after(point):
        _logger.warning(
            "The run goes on from %s. Delete %s when you have no use for what is damaged.",
            f"step {done}" if done > 0 else "its start",
            " and ".join(map(str, damaged)),
        )
    elif point is None and _has_steps(run):
        _logger.warning("%s has no checkpoint, so its steps are done again.", run.path)
    for log in (run.metrics, run.updates, run.evals):
        logs.cut_after(log, done, every_step=log == run.metrics)
    for folder in (run.rollouts, run.completions):
        for step, file in disk.numbered(folder, "step", ".jsonl").items():
            if step > done:
                file.unlink()
    run.discard_work(unless=max(done, 0) + 1)


def _erase(run: Layout, created: list[Path]) -> None:
    """Remove only what a run writes, and those of its new folders that are then empty."""
    with suppress(OSError):
        disk.recover(run.path)
        for path in [*run.written(), run.path / lock.FILE]:
            disk.remove(path)
        for folder in created:
            folder.rmdir()
