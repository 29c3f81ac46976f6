"""`start_from`: another run's checkpoint, copied in as a new run's step 0."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile
from typing import Any

from covey.config import stored
from covey.config.settings import LoraSettings
from covey.errors import InputError
from covey.run import labels
from covey.run.checkpoints import Checkpoint
from covey.run.comparing import change, on_tinker, other_identity
from covey.run.layout import Layout
from covey.run.record import Record

_OPTIMIZER_FILE = "optimizer.safetensors"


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
            checkpoint = labels.checkpoint(Layout(found[0]), found[1])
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
        if old != new and (folder / _OPTIMIZER_FILE).exists():
            from safetensors.numpy import save

            (folder / _OPTIMIZER_FILE).write_bytes(save({}))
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
