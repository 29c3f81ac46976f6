"""Read the settings that a run folder stores in its `config.json`, which is called its record."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from covey.config import reasoning_gym
from covey.errors import InputError

FORMAT = 2
"""The newest run folder format that this version reads and writes."""
RECORD = "config.json"
NOT_SETTINGS = (
    "format",
    "versions",
    "directory",
    "engine",
    "data_fingerprint",
    "algorithm_given",
    "later_stages",
    "model_fingerprint",
    "reward_code",
    "env_code",
    "teacher_fingerprints",
    "origin",
    "identity",
    "code",
    "commits",
    "given",
    "recipe",
    "changes",
)
"""The record's keys that hold facts about the run, and no settings."""
_PATH_WORD = re.compile("path|file|folder|dir|root")


def find_run(text: str) -> tuple[Path, str | None] | None:
    """Split `RUN` or `RUN@300` into the run folder and the checkpoint's label. None if no run."""
    name, _, label = text.rpartition("@")
    for candidate, checkpoint in ((text, None), (name, label)):
        folder = Path(candidate).expanduser()
        if candidate and read_record(folder) is not None:
            return folder, checkpoint
    return None


def read_record(folder: Path) -> dict[str, Any] | None:
    """Read a run's `config.json`. None if the folder is no run, such as a model's folder."""
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes())
    except OSError:
        return None
    except ValueError as error:
        if (folder / "metrics.jsonl").exists():
            raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from None
        return None
    if not (isinstance(record, dict) and isinstance(record.get("format"), int)):
        return None
    if record["format"] > FORMAT:
        raise InputError(
            f"{folder} is a run in format {record['format']}, and this version of covey reads "
            f"formats up to {FORMAT}. Upgrade covey."
        )
    return record


def settings_of(record: dict[str, Any]) -> dict[str, Any]:
    """A record's settings as the user gave them, so that overrides act as on the first config."""
    values = {name: value for name, value in record.items() if name not in NOT_SETTINGS}
    values["algorithm"] = record.get("algorithm_given", {})
    if "quantize_experts" not in values:  # covey 0.1 had neither setting, and behaved like this.
        values["quantize_experts"] = False
        values["lora"] = {"experts": "peft"} | values.get("lora", {})
    values["data"] = {"selection": "uniform"} | values.get("data", {})  # Nor had it this one.
    sum_of_stages = sum(stage["steps"] for stage in values.get("stages", []))
    if values.get("epochs") is not None or values.get("steps") == sum_of_stages:
        values.pop("steps", None)
    return values


def is_placeholder(value: Any) -> bool:
    """Whether a value is `<a name>`, which stands for a Python function, model or data set."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def anchored(value: Any, directory: str | Path) -> Any:
    """Make a `path`, `file.py:name` or `RUN@300` absolute, if it exists in the directory."""
    if not (isinstance(value, str) and value):
        return value
    name = re.sub(r"(?<=\.py):[\w.]+$", "", value)
    run = re.sub(r"@(\d+|best)$", "", value)
    if os.path.isfile(Path(directory, run, RECORD)):  # noqa: PTH113 - Path may raise
        name = run
    try:
        return f"{Path(directory, name).resolve(strict=True)}{value[len(name) :]}"
    except (OSError, ValueError):
        return value


def anchored_source(source: Any, directory: str | Path) -> Any:
    """Make a data source's paths absolute: in a list, glob, `folder:subset:split` or table too."""
    if reasoning_gym.is_source(source):  # It is no path, even beside a clone of that library.
        return source
    if isinstance(source, list):
        return [anchored_source(item, directory) for item in source]
    if isinstance(source, dict):
        return {
            key: anchored_source(value, directory) if _may_be_path(key, value) else value
            for key, value in source.items()
        }
    if (whole := anchored(source, directory)) != source or not isinstance(source, str):
        return whole
    folder = source.partition(":")[0]
    if folder and folder != source and Path(directory, folder).is_dir():
        return anchored(folder, directory) + source[len(folder) :]
    if glob.has_magic(source) and glob.glob(source, root_dir=directory, recursive=True):  # noqa: PTH207
        return str(Path(glob.escape(str(directory)), source))
    return source


def _may_be_path(key: str, value: Any) -> bool:
    """Whether a data function's argument may be a path. `split = "train"` is only a word."""
    return key == "name" or bool(_PATH_WORD.search(key) or re.search(r"[./\\]", str(value)))
