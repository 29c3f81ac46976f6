"""Take a folder for a run: refuse another run's, and go back to the last sound checkpoint."""

import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from os.path import lexists
from pathlib import Path
from shutil import copyfile
from typing import Any

from covey.config import stored
from covey.config.settings import LoraSettings
from covey.contracts import OPTIMIZER_FILE
from covey.errors import InputError
from covey.run import layout, lock, logs
from covey.run.checkpoints import Checkpoint
from covey.run.comparing import (
    change,
    free_changes,
    mended_code,
    on_tinker,
    other_experiment,
    other_identity,
)
from covey.run.credentials import hidden
from covey.run.layout import Layout
from covey.run.record import Record
from covey.runtime import files

# Refuse to go on with a run, and say how to begin a new one from where it is.


class NeedsNewRun(InputError):
    """Its message ends with what to add to the call, or with the whole command if that is known."""

    def __init__(
        self, problem: str, run: Path, label: int | str, command: Sequence[str] = ()
    ) -> None:
        self._parts = problem, run, label
        settings = {"start_from": f"{run}@{label}", "out": str(_unused(run))}
        if command:
            kept = [word for word in command if word.partition("=")[0].strip() not in settings]
            way = shlex.join([*kept, *(f"{key}={value}" for key, value in settings.items())])
        else:
            way = ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
        super().__init__(
            f"{problem}\nA new run can begin from the weights, optimizer and place in the data of "
            f"{run}@{label}, and counts its steps and stages from 1:\n  {way}"
        )

    def with_command(self, command: Sequence[str]) -> "NeedsNewRun":
        return NeedsNewRun(*self._parts, command)


def _unused(run: Path) -> Path:
    run = run.resolve() if run.name in ("", "..") else run
    names = (run.with_name(f"{run.name}-{number}") for number in count(2))
    return next(name for name in names if not lexists(name))


# `start_from`: another run's checkpoint, copied in as a new run's step 0.


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    then: Record
    """Of the run that the checkpoint belongs to."""
    now: Record

    @classmethod
    def find(cls, record: Record) -> "Origin":
        """What the record's `start_from` names, if it fits the record's other settings."""
        text = record["start_from"]
        if (found := stored.find_run(text)) is None:
            raise InputError(
                f"start_from: {text} is no run folder. Name the `out` of a run, as RUN, RUN@STEP "
                "or RUN@best."
            )
        try:
            checkpoint = layout.checkpoint(Layout(found[0]), found[1])
        except InputError as error:
            raise InputError(f"start_from: {error}") from None
        then = stored.read_record(found[0]) or {}
        if listed := "".join(f"  {misfit}\n" for misfit in misfits(then, record)):
            raise InputError(
                f"start_from: {text} does not fit these settings:\n{listed}"
                "Set them as they were. Or `covey export` the checkpoint and give that as `model`, "
                "which starts a new optimizer and makes it the reference."
            )
        return cls(checkpoint, then, record)

    def describe(self) -> dict[str, Any]:
        run = self.checkpoint.path.parent.parent
        return {"run": str(run.resolve()), "step": self.checkpoint.step}

    def write(self, folder: Path) -> None:
        # Only the content: the old run may have been made read-only.
        for file in filter(Path.is_file, self.checkpoint.path.rglob("*")):
            copy = folder / file.relative_to(self.checkpoint.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copyfile(file, copy)
        old, new = (record["optimizer"]["name"] for record in (self.then, self.now))
        if old != new and (folder / OPTIMIZER_FILE).exists():
            from safetensors.numpy import save

            (folder / OPTIMIZER_FILE).write_bytes(save({}))
            _tell(f"the state of {old} is of no use to {new}, so the optimizer starts afresh.")

    def state(self) -> dict[str, Any]:
        """Each stage's place in its data, where the old run had read the same. Nothing else is
        carried over: steps, stages and schedules are the new run's own."""
        read = [
            (rows, source, place)
            for name, rows, source in _feeds(self.then)
            if (place := self.checkpoint.state.get(name)) and place.get("taken")
        ]
        state = {}
        for name, rows, source in _feeds(self.now):
            # A new template or system message changes the rows, but not which have been seen.
            same_source = [place for _, old, place in read if old == source and source is not None]
            if places := [place for old, _, place in read if old == rows] or same_source:
                state[name] = places[-1]
        if read and not state:
            _tell("data.train is other data than that run's, so it is read from its start.")
        return state


def misfits(then: Record, now: Record) -> list[str]:
    """The changes under which a checkpoint's tensors would not be the policy that it was."""
    old, new = (_adapter(LoraSettings(**record.get("lora", {}))) for record in (then, now))
    keys = ["rank"] if old["rank"] != new["rank"] else ["alpha", "targets"] * bool(old["rank"])
    keys += ["merge"] * old["merge"]  # What was merged is in no adapter.
    found = [change(f"lora.{key}", old[key], new[key]) for key in keys if old[key] != new[key]]
    # A new run may have another template, tokenizer, teacher or reward model.
    found += [line for line in other_identity(then, now) if line.startswith(("model:", "adapters"))]
    if then.get("model_fingerprint") != now.get("model_fingerprint"):
        found.append("the weights in `model` or `adapters` are not those that it started from")
    if on_tinker(then) != on_tinker(now):
        found.append("learner.backend: a checkpoint cannot move to or from Tinker")
    return found


def _adapter(lora: LoraSettings) -> dict[str, Any]:
    targets = lora.targets if isinstance(lora.targets, str) else sorted(set(lora.targets))
    return lora.model_dump() | {"alpha": lora.alpha or lora.rank, "targets": targets}


def _feeds(record: Record) -> Iterator[tuple[str, str, Any]]:
    """For each stage: its feed's name in a checkpoint, its rows' fingerprint, and their source."""
    stages = record.get("stages") or [{}]
    for index, facts in enumerate([record, *record.get("later_stages", [])]):
        source = (stages[index].get("data") or {}).get("train", record["data"]["train"])
        source = stored.anchored_source(source, record.get("directory", "."))
        name = f"feed.{index + 1}" if index else "feed"
        yield name, facts["data_fingerprint"], None if stored.is_placeholder(source) else source


def _tell(message: str) -> None:
    logging.getLogger("covey").warning("start_from: %s", message)


# Take a folder for a run: refuse another run's, and go back to the last sound checkpoint.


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
    files.write_file(run.record, (json.dumps(record, indent=2, allow_nan=False) + "\n").encode())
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
    begun = any(checkpoints.glob("*within-*")) or files.numbered(run.work, "step")
    saved = any(run.checkpoints.steps()) or any(checkpoints.glob("damaged-*"))
    return bool(_has_steps(run) or begun or saved or run.model.exists())


def _has_steps(run: Layout) -> bool:
    return run.metrics.exists() and run.metrics.stat().st_size > 0


def _rewind(run: Layout) -> None:
    for folder in (run.path, run.checkpoints.path, run.completions, run.work):
        files.recover(folder)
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
        for step, file in files.numbered(folder, "step", ".jsonl").items():
            if step > done:
                file.unlink()
    run.discard_work(unless=max(done, 0) + 1)


def _erase(run: Layout, created: list[Path]) -> None:
    """Remove only what a run writes, and those of its new folders that are then empty."""
    with suppress(OSError):
        files.recover(run.path)
        for path in [*run.written(), run.path / lock.FILE]:
            files.remove(path)
        for folder in created:
            folder.rmdir()
