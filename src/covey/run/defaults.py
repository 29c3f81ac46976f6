"""On a resume, keep the stored value of each setting that the user never gave.

A later version's better default, preset or recipe then neither blocks an old run nor changes it.
"""

from pathlib import Path
from typing import Any

from covey.config import load, stored
from covey.config.algorithm import Algorithm
from covey.config.layer import leaves
from covey.config.loading import read_run
from covey.config.settings import Provenance, Settings
from covey.config.stages import stretches
from covey.run.resuming import run_to_resume

_LENGTH = {"steps", "epochs"}
_FIRST_DEFAULTS = {
    "steps": 100,
    "device": "auto",
    "dtype": "auto",
    "reward_timeout": 60.0,
    "env_timeout": 60.0,
    "data": {"shuffle": True, "chat": "auto", "thinking": "auto", "overlong": "error"},
    "rollout": {
        "prompts": 8,
        "group_size": 8,
        "max_tokens": 256,
        "temperature": 1.0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "max_turns": 1,
    },
    "lora": {"rank": 32, "targets": "all-linear"},
    "optimizer": {
        "name": "adamw",
        "lr": 1e-05,
        "max_grad_norm": 1.0,
        "betas": [0.9, 0.999],
        "eps": 1e-08,
        "schedule": "constant",
    },
    "sampler": {
        "backend": "builtin",
        "precision": "auto",
        "workers": 1,
        "sync": "adapter",
        "timeout": 600.0,
    },
    "learner": {"backend": "builtin", "workers": 1, "strategy": "auto", "timeout": 1800.0},
    "eval": {"at_start": True, "samples": 1},
    "checkpoint": {"keep": 2},
    "log": {"project": "covey"},
}
"""The defaults of covey 0.1, whose runs do not say what was given. All others were empty or 0."""


def stored_defaults(folder: Path, now: Provenance, values: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, the stored values that the run in `folder` keeps. `values` are those set."""
    if (record := run_to_resume(folder)) is None:
        return {}
    stored_values = leaves(read_run(folder).values)
    if (given_then := record.get("given")) is None:
        given_then = _not_first_defaults(stored_values)
    same_recipe = now.recipe is not None and now.recipe == record.get("recipe")
    given = {*(now.given if same_recipe else values), *given_then, "out"}
    if given & _LENGTH:
        given |= _LENGTH
    if any(key.startswith("env.") for key in given):
        given.add("env")  # Its options belong to its name.
    return {
        key: value
        for key, value in stored_values.items()
        if given.isdisjoint({key, key.partition(".")[0]})
    }


def with_stored_parts(algorithm: Algorithm, settings: Settings, stage: int) -> Algorithm:
    """A stage's algorithm, with the parts that its preset had when the run in `out` began."""
    if (record := run_to_resume(str(settings.out))) is None:
        return algorithm
    resolved = [record, *record.get("later_stages", [])]
    earlier = stretches(load(stored.settings_of(record)))
    if stage >= min(len(resolved), len(earlier)):
        return algorithm
    parts, asked = resolved[stage]["algorithm"], earlier[stage].settings.algorithm
    if asked.model_dump(exclude_unset=True) != settings.algorithm.model_dump(exclude_unset=True):
        return algorithm
    # Unless it is given, `mismatch` follows the hardware's sampler.
    kept = {name: part for name, part in parts.items() if name != "mismatch"}
    return Algorithm.model_validate(dict(algorithm) | kept)


def _not_first_defaults(values: dict[str, Any]) -> set[str]:
    """The keys that must have been given to covey 0.1, since their values were no defaults."""
    defaults = leaves(_FIRST_DEFAULTS)
    if values.get("env.name") or values.get("tools"):
        defaults["rollout.max_turns"] = 10
    return {
        key
        for key, value in values.items()
        if key.startswith("algorithm.") or (value or None) != defaults.get(key)
    }
