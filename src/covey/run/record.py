"""The run record, which `config.json` holds, and how the records of two runs are compared.

A record is a run's settings, with fingerprints of its data, models and code. A resume builds a new
record and compares the stored one with it. Each difference is of one of three kinds: an allowed
change, a code change that needs `accept_changes`, or a change that makes another experiment.
"""

import inspect
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from covey import data
from covey.config import load, stored
from covey.config.sections import HOSTED_BACKENDS
from covey.config.settings import Settings, StageSettings
from covey.run import logs
from covey.runtime.credentials import MARK, redact

RunRecord = dict[str, Any]

_LIBRARIES = ("covey", "torch", "transformers", "peft", "safetensors")
_MAY_CHANGE = (
    r"out|epochs|accept_changes|eval|checkpoint|log|trust_remote_code|data\.eval(_sets)?",
    r"data\.train",  # The rows decide whether it is the same, whatever their file is called.
    r"data\.(columns\.ignore|fetch_images)",  # The rows' fingerprint covers their effect too.
    r"device|dtype|sampler|learner|teachers\[\d+\]\.(url|timeout)",
    r"reward_timeout|env_timeout|env\.concurrency|agent\.(timeout|concurrency)",
    r"rewards\[\d+\]\.(timeout|concurrency|in_process)",
)
_MAY_CHANGE_KEY = re.compile(rf"(stages\[\d+\]\.)?({'|'.join(_MAY_CHANGE)})($|[.\[].*)")
_CODE_OPTION_KEY = re.compile(
    r"(stages\[\d+\]\.)?(rewards\[\d+\]\.(on_error|options)|(env|agent)\.options)\b.*"
)
_UNLOGGED_KEY = re.compile(r"out|accept_changes|(stages\[\d+\]\.)?data\.train\b.*")


def build_record(
    settings: Settings,
    *,
    algorithm: Mapping[str, Any],
    steps: int,
    data_fingerprint: str,
    later_stages: Sequence[tuple[Mapping[str, Any], str]] = (),
) -> RunRecord:
    """The record of a run with these settings, as plain JSON data without credentials.

    `algorithm` and `steps` are as resolved from the preset and from `epochs`. `later_stages` has
    the algorithm and the data's fingerprint of each stage after the first.
    """
    values = _dump(settings, only_given=False)
    values["stages"] = [_dump(stage, only_given=True) for stage in settings.stages]
    in_stages = (reward for stage in settings.stages for reward in stage.rewards or [])
    record = {
        "format": stored.FORMAT,
        **values,
        "steps": steps,
        "algorithm": dict(algorithm),
        "algorithm_given": settings.algorithm.model_dump(exclude_unset=True),
        "given": sorted(settings.provenance.given),
        "recipe": settings.provenance.recipe,
        "data_fingerprint": data_fingerprint,
        "later_stages": [{"algorithm": a, "data_fingerprint": rows} for a, rows in later_stages],
        "reward_code": _source_digests(reward.name for reward in (*settings.rewards, *in_stages)),
        "env_code": _source_digests(
            [*([settings.env.name] if settings.env else []), *settings.tools]
        ),
        "teacher_fingerprints": [
            _model_fingerprint(teacher.model) for teacher in settings.teachers
        ],
        "directory": str(Path.cwd()),
        "versions": _versions(),
    }
    return redact(json.loads(json.dumps(logs.plain(record), default=_function_name)))


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def _source_digests(functions: Iterable[Any]) -> dict[str, str]:
    """By name, a digest of each of the user's functions: of its source, or of the file named."""
    digests: dict[str, str] = {}
    for function in functions:
        with suppress(OSError, TypeError):
            if isinstance(function, str):
                file, _, name = function.rpartition(":")
                code = Path(file).read_bytes()
            else:
                name = _function_name(function)
                code = inspect.getsource(getattr(function, "func", function)).encode()
            digests[name] = sha256(digests.get(name, "").encode() + code).hexdigest()[:16]
    return digests


def _model_fingerprint(model: Any) -> str | None:
    """The fingerprint of a model's folder. None for a hub id, which is compared as a setting."""
    if not (isinstance(model, str) and Path(model).is_dir()):
        return None
    from covey.models.hub import fingerprint  # It imports transformers.

    return fingerprint(model)


def _dump(settings: Settings | StageSettings, *, only_given: bool) -> dict[str, Any]:
    """Settings as a dict, with rows and functions given from Python reduced to their names."""
    sources = {"train", "eval"}
    values = settings.model_dump(
        exclude={"data": {*sources, "eval_sets"}, "stages": True}, exclude_unset=only_given
    )
    if section := settings.data:
        for key in sources & section.model_fields_set if only_given else sorted(sources):
            values["data"][key] = data.storable(getattr(section, key))
        if "eval_sets" in section.model_fields_set or not only_given:
            sets = {name: data.storable(each) for name, each in (section.eval_sets or {}).items()}
            values["data"]["eval_sets"] = sets or None
    return values


def _function_name(function: Any) -> str:
    """A function's stored name, in angle brackets so that it never passes for a built-in's."""
    function = getattr(function, "func", function)  # functools.partial
    return f"<function {getattr(function, '__name__', type(function).__name__)}>"


def scoring_digest(settings: Settings) -> str | None:
    """A digest of what an evaluation's score depends on, besides its rows and its rewards' names.

    That is the rewards' weights and options, and the temperature. None if all are the defaults.
    """
    rewards = [
        {"name": reward.name, "weight": reward.weight, "options": redact(reward.options)}
        for reward in settings.rewards
        if reward.weight != 1 or reward.options
    ]
    if not (rewards or settings.eval.temperature):
        return None
    parts = sorted(json.dumps(logs.plain(each), default=_function_name) for each in rewards)
    return sha256(repr((parts, settings.eval.temperature)).encode()).hexdigest()[:16]


def may_change(key: str) -> bool:
    """Whether a resume may change this setting, since it leaves the experiment the same."""
    return key == "steps" or bool(_MAY_CHANGE_KEY.fullmatch(key))


def experiment_changes(old: RunRecord, new: RunRecord) -> list[str]:
    """A line for each change that makes another experiment, which no resume can take."""
    changes = _changed_settings(old, new)
    lines = [
        line for key, line in changes.items() if not (may_change(key) or _is_code(key, old, new))
    ]
    if is_hosted(old) != is_hosted(new):
        lines.append("learner.backend: a run cannot move to or from Tinker")
    lines += weights_changes(old, new)
    lines += _teacher_changes(old, new)
    return [*lines, *identity_changes(old, new), *_data_changes(old, new)]


def code_changes(old: RunRecord, new: RunRecord) -> list[str]:
    """A line for each change to the user's code or its options, which needs `accept_changes`."""
    changes = _changed_settings(old, new)
    lines = [line for key, line in changes.items() if _is_code(key, old, new)]
    if "code" not in old:  # covey 0.1 stored only a digest of each function or file.
        for key in ("reward_code", "env_code"):
            edited = (
                name for name, was in old.get(key, {}).items() if new[key].get(name, was) != was
            )
            lines += [f"the code of {name} has changed" for name in edited]
        return lines
    before, after = old["code"], _without_added_stages(new["code"], old, new)
    return lines + [
        f"{label} has changed" for label in before | after if before.get(label) != after.get(label)
    ]


def _is_code(key: str, old: RunRecord, new: RunRecord) -> bool:
    """Whether a setting is an option of the user's code, or the URL of a server that runs it."""
    if key == "env.name":
        return all("://" in (record.get("env") or {}).get("name", "") for record in (old, new))
    return bool(_CODE_OPTION_KEY.fullmatch(key))


def allowed_changes(old: RunRecord, new: RunRecord) -> dict[str, str]:
    """By key, a line for each changed setting that a resume may change and should log."""
    changes = _changed_settings(old, new).items()
    return {
        key: line for key, line in changes if may_change(key) and not _UNLOGGED_KEY.fullmatch(key)
    }


def identity_changes(old: RunRecord, new: RunRecord) -> list[str]:
    """A line for each difference in the models, the tokenizer or the chat template."""
    before, after = old.get("identity", {}), new.get("identity", {})
    return [
        f"{label}: was {was}, is {after[label]}"
        for label, was in before.items()
        if after.get(label, was) != was
    ]


def change_line(key: str, old: Any, new: Any) -> str:
    return f"{key}: was {json.dumps(old)}, is {json.dumps(new)}"


def is_hosted(record: RunRecord) -> bool:
    """Whether a service such as Tinker is the run's learner, and so keeps its checkpoints."""
    return record.get("learner", {}).get("backend") in HOSTED_BACKENDS


def _changed_settings(old: RunRecord, new: RunRecord) -> dict[str, str]:
    """By key, a line for each setting that differs."""
    # An earlier version hid fewer credentials.
    before, after = _flat_settings(redact(old), new), _flat_settings(redact(new), old)
    after = _without_added_stages(after, old, new)
    return {
        key: change_line(key, before.get(key), after.get(key))
        for key in before | after
        if not _equal_but_for_secrets(before.get(key), after.get(key))
        and _anchored(key, before.get(key), old) != _anchored(key, after.get(key), new)
    }


def _equal_but_for_secrets(old: Any, new: Any) -> bool:
    """Whether two values are equal, apart from any credentials redacted from the old one."""
    if isinstance(old, str) and isinstance(new, str) and MARK in old:
        return bool(re.fullmatch(".+".join(map(re.escape, old.split(MARK))), new, re.DOTALL))
    return bool(old == new)


def _without_added_stages(table: dict[str, Any], old: RunRecord, new: RunRecord) -> dict[str, Any]:
    """The table without its keys for stages that the new record adds to the old one's."""
    count = len(old.get("stages", []))
    added = tuple(f"stages[{index}]" for index in range(count, len(new["stages"]))) if count else ()
    return {key: value for key, value in table.items() if not key.startswith(added)}


def weights_changes(old: RunRecord, new: RunRecord) -> Iterator[str]:
    """A line if the policy's starting weights differ."""
    if old.get("model_fingerprint") != new.get("model_fingerprint"):
        yield "the weights in `model` or `adapters` are not those that it started from"


def _teacher_changes(old: RunRecord, new: RunRecord) -> Iterator[str]:
    teachers = zip(old.get("teacher_fingerprints", []), new["teacher_fingerprints"], strict=False)
    for index, (before, after) in enumerate(teachers):
        if before and after and before != after:
            yield f"teachers[{index}].model: its weights have changed"


def _data_changes(old: RunRecord, new: RunRecord) -> Iterator[str]:
    if old.get("data_fingerprint") != new["data_fingerprint"]:
        was, now = old["data"]["train"], new["data"]["train"]
        cause = f"the rows of {now} have changed" if was == now else f"was {was}, is {now}"
        yield f"data.train: {cause}"
    stages = zip(old.get("later_stages", []), new.get("later_stages", []), strict=False)
    for index, (before, after) in enumerate(stages, 1):
        if before["data_fingerprint"] != after["data_fingerprint"]:
            yield f"stages[{index}].data.train: its rows have changed"


def _flat_settings(record: RunRecord, other: RunRecord) -> dict[str, Any]:
    """A record's settings by dotted key, for comparing with `other`. Defaults fill any gaps."""
    values = json.loads(load(stored.settings_of(record)).model_dump_json())
    # A part of the algorithm counts as resolved if both versions know it, and else as given.
    resolved = _common_keys(record.get("algorithm", {}), other.get("algorithm", {}))
    resolved.pop("mismatch", None)  # Unless it is given, it follows the hardware's sampler.
    values["algorithm"] |= resolved
    # A run can be lengthened: by `steps`, by its last stage's, or by further stages.
    del values["steps"]
    if values["stages"] and len(values["stages"]) == len(other.get("stages", [])):
        del values["stages"][-1]["steps"]
    return dict(_flatten(values))


def _common_keys(value: Any, other: Any) -> Any:
    """Nested dicts, cut down to the keys that `other` also has."""
    if not (isinstance(value, dict) and isinstance(other, dict)):
        return value
    return {name: _common_keys(item, other[name]) for name, item in value.items() if name in other}


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{key}[{index}]")
    else:
        yield key, value


def _anchored(key: str, value: Any, record: RunRecord) -> Any:
    """A setting's value with its paths made absolute, so that a resume works from any directory."""
    directory = record.get("directory", ".")
    if key == "start_from" and value:  # That run need not exist any longer.
        return os.path.normpath(Path(directory, value))
    if isinstance(value, list):
        return [stored.anchored(item, directory) for item in value]
    return stored.anchored(value, directory)
