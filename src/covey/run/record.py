"""What `config.json` holds."""

import inspect
import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

from covey import data
from covey.config import stored
from covey.config.settings import Settings, StageSettings
from covey.run import logs
from covey.run.credentials import hidden

Record = dict[str, Any]

_LIBRARIES = ("covey", "torch", "transformers", "peft", "safetensors")


def describe(
    settings: Settings,
    *,
    algorithm: Mapping[str, Any],
    steps: int,
    data_fingerprint: str,
    later_stages: Sequence[tuple[Mapping[str, Any], str]] = (),
) -> Record:
    """`algorithm` and `steps` are as resolved from the preset and from `epochs`.

    `later_stages` has the algorithm and the fingerprint of each stage after the first.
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
        "reward_code": _code(reward.name for reward in (*settings.rewards, *in_stages)),
        "env_code": _code([*([settings.env.name] if settings.env else []), *settings.tools]),
        "teacher_fingerprints": [_weights(teacher.model) for teacher in settings.teachers],
        "directory": str(Path.cwd()),
        "versions": _versions(),
    }
    return hidden(json.loads(json.dumps(logs.plain(record), default=_function_name)))


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def _code(functions: Iterable[Any]) -> dict[str, str]:
    """A digest of each that is the user's own: of a function's source, or of its file."""
    digests: dict[str, str] = {}
    for own in functions:
        with suppress(OSError, TypeError):
            if isinstance(own, str):
                file, _, name = own.rpartition(":")
                code = Path(file).read_bytes()
            else:
                name = _function_name(own)
                code = inspect.getsource(getattr(own, "func", own)).encode()
            digests[name] = sha256(digests.get(name, "").encode() + code).hexdigest()[:16]
    return digests


def _weights(model: Any) -> str | None:
    """A digest of a model's folder. A hub id is compared as a setting."""
    if not (isinstance(model, str) and Path(model).is_dir()):
        return None
    from covey.models.hub import fingerprint  # It imports transformers.

    return fingerprint(model)


def _dump(settings: Settings | StageSettings, *, only_given: bool) -> dict[str, Any]:
    sources = {"train", "eval"}
    values = settings.model_dump(
        exclude={"data": sources, "stages": True}, exclude_unset=only_given
    )
    if own := settings.data:
        for key in sources & own.model_fields_set if only_given else sorted(sources):
            values["data"][key] = data.storable(getattr(own, key))
    return values


def _function_name(function: Any) -> str:
    """In angle brackets, so that it never passes for a built-in of the same name."""
    function = getattr(function, "func", function)  # functools.partial
    return f"<function {getattr(function, '__name__', type(function).__name__)}>"
