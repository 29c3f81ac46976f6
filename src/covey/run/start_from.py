"""The `start_from` setting: copy another run's checkpoint into a new run as its step 0."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfile
from typing import Any

from covey.config import stored
from covey.config.settings import LoraSettings
from covey.contracts import OPTIMIZER_FILE
from covey.errors import InputError
from covey.run.checkpoints import Checkpoint
from covey.run.folder import named_run
from covey.run.record import RunRecord, change_line, identity_changes, is_hosted, weights_changes
from covey.runtime import files


@dataclass(frozen=True)
class StartFrom:
    """The checkpoint that `start_from` names, with the records of its run and of the new run."""

    checkpoint: Checkpoint
    old: RunRecord
    new: RunRecord

    @classmethod
    def find(cls, record: RunRecord) -> "StartFrom":
        """Find the checkpoint, and refuse it unless it fits the new run's settings."""
        text = record["start_from"]
        try:
            folder, label = named_run(text)
            checkpoint = folder.checkpoint(label)
        except InputError as error:
            raise InputError(f"start_from: {error}") from None
        old = stored.read_record(folder.path) or {}
        if listed := "".join(f"  {line}\n" for line in incompatibilities(old, record)):
            raise InputError(
                f"start_from: {text} does not fit these settings:\n{listed}"
                "Set them as they were. Or `covey export` the checkpoint and give that as `model`, "
                "which starts a new optimizer and makes it the reference."
            )
        return cls(checkpoint, old, record)

    def origin(self) -> dict[str, Any]:
        """The `origin` entry of the new run's record."""
        return {"run": str(self.checkpoint.run_path.resolve()), "step": self.checkpoint.step}

    def copy_to(self, folder: Path) -> None:
        """Copy the checkpoint's files, without their modes: the old run may be read-only."""
        for file in filter(Path.is_file, self.checkpoint.path.rglob("*")):
            copy = folder / file.relative_to(self.checkpoint.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copyfile(file, copy)
        old, new = self.old["optimizer"]["name"], self.new["optimizer"]["name"]
        state = folder / OPTIMIZER_FILE
        shards = state.with_suffix("")  # The ranks of a split model write a folder instead.
        if old != new and (state.exists() or shards.exists()):
            from safetensors.numpy import save

            files.remove(shards)
            state.write_bytes(save({}))
            _warn(f"the state of {old} is of no use to {new}, so the optimizer starts afresh.")

    def state(self) -> dict[str, Any]:
        """The new run's `state.json`: the position in any data that the old run also read.

        Nothing else carries over, so steps, stages and schedules start from the beginning.
        """
        read = [
            (rows, source, position)
            for name, rows, source in _feeds(self.old)
            if (position := self.checkpoint.state.get(name)) and position.get("taken")
        ]
        state = {}
        for name, rows, source in _feeds(self.new):
            same_rows = [position for old, _, position in read if old == rows]
            # A new template or system message changes the rows, but not which have been seen.
            same_source = [p for _, old, p in read if old == source and source is not None]
            if positions := same_rows or same_source:
                # Without the rows' history, which the new run's rewards may not bear out.
                state[name] = {"taken": positions[-1]["taken"]}
        if read and not state:
            _warn("data.train is other data than that run's, so it is read from its start.")
        return state


def incompatibilities(old: RunRecord, new: RunRecord) -> list[str]:
    """A line for each change under which a new run cannot begin from the old one's checkpoints."""
    before, after = _lora_settings(old), _lora_settings(new)
    keys = ["rank"]
    if before["rank"] and before["rank"] == after["rank"]:
        keys += ["alpha", "targets"]
    if before["merge"]:  # What was merged is in no adapter.
        keys.append("merge")
    lines = [change_line(f"lora.{k}", before[k], after[k]) for k in keys if before[k] != after[k]]
    # A new run may have another template, tokenizer, teacher or reward model.
    lines += [c for c in identity_changes(old, new) if c.startswith(("model:", "adapters"))]
    lines += weights_changes(old, new)
    if is_hosted(old) != is_hosted(new):
        lines.append("learner.backend: a checkpoint cannot move to or from Tinker")
    if _holds_out_trained_rows(old, new):
        line = change_line("data.holdout", old["data"].get("holdout", 0), new["data"]["holdout"])
        lines.append(f"{line}, which holds out rows that it trained on. Name others in data.eval")
    return lines


def _holds_out_trained_rows(old: RunRecord, new: RunRecord) -> bool:
    """Whether the new run holds out more of the old run's data. Fewer rows are a subset."""
    was, now = (record["data"].get("holdout", 0) for record in (old, new))
    if not now or (now <= was and (now < 1) == (was < 1)):  # A share and a count do not compare.
        return False
    before, after = (
        stored.anchored_source(record["data"]["train"], record.get("directory", "."))
        for record in (old, new)
    )
    return bool(before == after)


def _lora_settings(record: RunRecord) -> dict[str, Any]:
    """A record's LoRA settings, normalised so that equivalent ones are equal."""
    lora = LoraSettings(**record.get("lora", {}))
    targets = lora.targets if isinstance(lora.targets, str) else sorted(set(lora.targets))
    return lora.model_dump() | {"alpha": lora.alpha or lora.rank, "targets": targets}


def _feeds(record: RunRecord) -> Iterator[tuple[str, str, Any]]:
    """For each stage: its feed's key in `state.json`, its rows' fingerprint, and their source."""
    stages = record.get("stages") or [{}]
    for index, facts in enumerate([record, *record.get("later_stages", [])]):
        source = (stages[index].get("data") or {}).get("train", record["data"]["train"])
        source = stored.anchored_source(source, record.get("directory", "."))
        name = f"feed.{index + 1}" if index else "feed"
        yield name, facts["data_fingerprint"], None if stored.is_placeholder(source) else source


def _warn(message: str) -> None:
    logging.getLogger("covey").warning("start_from: %s", message)
