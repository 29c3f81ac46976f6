"""Whether two records describe the same run."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey.config import load, stored
from covey.config.sections import HOSTED_BACKENDS
from covey.run.credentials import MARK, hidden
from covey.run.record import Record

_MAY_CHANGE = (
    *(
        "out",
        "epochs",
        "accept_changes",
        "eval",
        "checkpoint",
        "log",
        "trust_remote_code",
        r"data\.eval",
    ),
    r"data\.train",  # The rows decide whether it is the same, whatever their file is called.
    r"data\.columns\.ignore",  # The rows' fingerprint covers its effect too.
    *("device", "dtype", "sampler", "learner", r"teachers\[\d+\]\.(url|timeout)"),
    *("reward_timeout", "env_timeout", r"env\.concurrency"),
    r"rewards\[\d+\]\.(timeout|concurrency|in_process)",
)
_FREE_KEY = re.compile(rf"(stages\[\d+\]\.)?({'|'.join(_MAY_CHANGE)})($|[.\[].*)")
_MENDABLE_KEY = re.compile(
    r"(stages\[\d+\]\.)?(rewards\[\d+\]\.(on_error|options)|env\.options)\b.*"
)
_UNLOGGED_KEY = re.compile(r"out|accept_changes|(stages\[\d+\]\.)?data\.train\b.*")


def may_change(key: str) -> bool:
    """Whether a resume may change this setting, since it leaves the experiment the same."""
    return key == "steps" or bool(_FREE_KEY.fullmatch(key))


def other_experiment(then: Record, now: Record) -> list[str]:
    """One line for each change that no resume can take."""
    changes = _changed_settings(then, now)
    lines = [
        line
        for key, line in changes.items()
        if not (may_change(key) or _MENDABLE_KEY.fullmatch(key))
    ]
    if on_tinker(then) != on_tinker(now):
        lines.append("learner.backend: a run cannot move to or from Tinker")
    models = [*_other_weights(then, now), *other_identity(then, now)]
    return lines + models + list(_other_rows(then, now))


def mended_code(then: Record, now: Record) -> list[str]:
    """One line for each change to the user's code or its options, which `accept_changes` allows."""
    changes = _changed_settings(then, now)
    lines = [line for key, line in changes.items() if _MENDABLE_KEY.fullmatch(key)]
    if "code" not in then:  # Such a run has only a digest of each function or file.
        for key in ("reward_code", "env_code"):
            edited = (
                name for name, old in then.get(key, {}).items() if now[key].get(name, old) != old
            )
            lines += [f"the code of {name} has changed" for name in edited]
        return lines
    before, after = then["code"], _without_added_stages(now["code"], then, now)
    return lines + [
        f"{label} has changed" for label in before | after if before.get(label) != after.get(label)
    ]


def free_changes(then: Record, now: Record) -> dict[str, str]:
    """By key, a line for each changed setting that a resume may change."""
    changes = _changed_settings(then, now).items()
    return {
        key: line for key, line in changes if may_change(key) and not _UNLOGGED_KEY.fullmatch(key)
    }


def other_identity(then: Record, now: Record) -> list[str]:
    """One line for each difference in the models, the tokenizer or the chat template."""
    before, after = then.get("identity", {}), now.get("identity", {})
    return [
        f"{label}: was {old}, is {after[label]}"
        for label, old in before.items()
        if after.get(label, old) != old
    ]


def change(key: str, old: Any, new: Any) -> str:
    return f"{key}: was {json.dumps(old)}, is {json.dumps(new)}"


def on_tinker(record: Record) -> bool:
    """Its checkpoints are then kept by the service."""
    return record.get("learner", {}).get("backend") in HOSTED_BACKENDS


def _changed_settings(then: Record, now: Record) -> dict[str, str]:
    """By key, a line for each setting that differs."""
    # An earlier version hid fewer credentials.
    before, after = _flat_settings(hidden(then), now), _flat_settings(hidden(now), then)
    after = _without_added_stages(after, then, now)
    return {
        key: change(key, before.get(key), after.get(key))
        for key in before | after
        if not _could_be(before.get(key), after.get(key))
        and _anchored(key, before.get(key), then) != _anchored(key, after.get(key), now)
    }


def _could_be(old: Any, new: Any) -> bool:
    """Whether the values are equal, but for any parts of the old one that were not stored."""
    if isinstance(old, str) and isinstance(new, str) and MARK in old:
        return bool(re.fullmatch(".+".join(map(re.escape, old.split(MARK))), new, re.DOTALL))
    return bool(old == new)


def _without_added_stages(table: dict[str, Any], then: Record, now: Record) -> dict[str, Any]:
    count = len(then.get("stages", []))
    added = tuple(f"stages[{index}]" for index in range(count, len(now["stages"]))) if count else ()
    return {key: value for key, value in table.items() if not key.startswith(added)}


def _other_weights(then: Record, now: Record) -> Iterator[str]:
    if then.get("model_fingerprint") != now.get("model_fingerprint"):
        yield "the weights in `model` or `adapters` are not those that it started from"
    teachers = zip(then.get("teacher_fingerprints", []), now["teacher_fingerprints"], strict=False)
    for index, (old, new) in enumerate(teachers):
        if old and new and old != new:
            yield f"teachers[{index}].model: its weights have changed"


def _other_rows(then: Record, now: Record) -> Iterator[str]:
    if then.get("data_fingerprint") != now["data_fingerprint"]:
        old, new = then["data"]["train"], now["data"]["train"]
        cause = f"the rows of {new} have changed" if old == new else f"was {old}, is {new}"
        yield f"data.train: {cause}"
    stages = zip(then.get("later_stages", []), now.get("later_stages", []), strict=False)
    for index, (old, new) in enumerate(stages, 1):
        if old["data_fingerprint"] != new["data_fingerprint"]:
            yield f"stages[{index}].data.train: its rows have changed"


def _flat_settings(record: Record, other: Record) -> dict[str, Any]:
    """A record's settings by dotted key. Those that an older run lacks get their defaults."""
    values = json.loads(load(stored.settings_of(record)).model_dump_json())
    # A part of the algorithm counts as resolved if both versions know it, and else as given.
    resolved = _shared(record.get("algorithm", {}), other.get("algorithm", {}))
    resolved.pop("mismatch", None)  # Unless it is given, it follows the hardware's sampler.
    values["algorithm"] |= resolved
    # A run can be lengthened: by `steps`, by its last stage's, or by further stages.
    del values["steps"]
    if values["stages"] and len(values["stages"]) == len(other.get("stages", [])):
        del values["stages"][-1]["steps"]
    return dict(_flatten(values))


def _shared(value: Any, other: Any) -> Any:
    if not (isinstance(value, dict) and isinstance(other, dict)):
        return value
    return {name: _shared(item, other[name]) for name, item in value.items() if name in other}


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{key}[{index}]")
    else:
        yield key, value


def _anchored(key: str, value: Any, record: Record) -> Any:
    directory = record.get("directory", ".")
    if key == "start_from" and value:  # That run need not exist any longer.
        return os.path.normpath(Path(directory, value))
    if isinstance(value, list):
        return [stored.anchored(item, directory) for item in value]
    return stored.anchored(value, directory)
