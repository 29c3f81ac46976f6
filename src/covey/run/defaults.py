"""On a resume, keep the stored value of each setting that the user never gave.

A later version's better default, preset or recipe then neither blocks an old run nor changes it.
"""

import logging
from pathlib import Path
from typing import Any

from covey.config import load, stored
from covey.config.algorithm import Algorithm
from covey.config.layer import leaves
from covey.config.loading import read_run
from covey.config.settings import Provenance, Settings
from covey.config.stages import stretches
from covey.run import credentials, logs
from covey.run.comparing import may_change
from covey.run.record import Record
from covey.run.resuming import run_to_resume

_LENGTH = {"steps", "epochs"}


def stored_defaults(folder: Path, now: Provenance, values: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, the stored values that the run in `folder` keeps. `values` are those set."""
    if (record := run_to_resume(folder)) is None:
        return {}
    given_then = record.get("given")
    same_recipe = now.recipe is not None and now.recipe == record.get("recipe")
    given = {*(now.given if same_recipe else values), *(given_then or ()), "out"}
    if given & _LENGTH:
        given |= _LENGTH
    if any(key.startswith("env.") for key in given):
        given.add("env")  # Its options belong to its name.
    kept = {
        key: value
        for key, value in leaves(read_run(folder).values).items()
        if given.isdisjoint({key, key.partition(".")[0]}) and _was_stored_whole(value)
    }
    if given_then is None:
        # The run does not say what was given, so a resume keeps all that it may not change.
        kept = {key: value for key, value in kept.items() if not may_change(key)}
        _tell_what_is_kept(folder, kept, record)
    return kept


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


def _was_stored_whole(value: Any) -> bool:
    """False for objects from Python and for credentials, of which a run keeps only a mark."""
    if isinstance(value, dict | list):
        return all(map(_was_stored_whole, value.values() if isinstance(value, dict) else value))
    return not (stored.is_placeholder(value) or credentials.MARK in str(value))


def _tell_what_is_kept(folder: Path, kept: dict[str, Any], record: Record) -> None:
    plain = Settings(model="", env=record.get("env"), tools=record.get("tools", []))
    defaults = logs.plain(leaves(plain.model_dump()))
    if unusual := [f"{key}={value}" for key, value in kept.items() if value != defaults.get(key)]:
        logging.getLogger("covey").warning("%s keeps its settings: %s.", folder, ", ".join(unusual))
