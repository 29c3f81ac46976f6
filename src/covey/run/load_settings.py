"""Load the settings for a command or a Python call, from a config or from a run folder.

On a resume, each setting that the user never gave keeps its stored value. A later version's better
default, preset or recipe then neither blocks an old run nor changes it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from covey.config import load, stored
from covey.config.algorithm import Algorithm
from covey.config.loading import read_run
from covey.config.schema import leaves
from covey.config.settings import Provenance, Settings, at_step, resolve_stages
from covey.errors import InputError
from covey.run.checkpoints import Checkpoint
from covey.run.folder import locate
from covey.run.resuming import NeedsNewRun, run_to_resume
from covey.runtime import credentials

Config = str | Path | Mapping[str, Any] | None

# The settings that each use of a run needs. One that was not stored must be given again.
_FOR_SAMPLING = ("data.system", "data.template", "data.chat_template")
_HELD_OUT = ("data.eval", "data.eval_sets")
_FOR_GRADING = (*_FOR_SAMPLING, "rewards", "env", "tools", "agent", "teachers", *_HELD_OUT)
_FOR_TRAINING = (*_FOR_GRADING, "model", "tokenizer", "data", "algorithm", "sampler", "learner")
_OBJECT_KEY = re.compile(r"model|tokenizer|data\.(train|eval|eval_sets\.[\w-]+)")
_FUNCTION = re.compile(r"<function [\w<>]+>")
_LENGTH = {"steps", "epochs"}
_FIRST_DEFAULTS = {
    "steps": 100,
    "device": "auto",
    "dtype": "auto",
    "reward_timeout": 60.0,
    "env_timeout": 60.0,
    "data": {
        "shuffle": True,
        "chat": "auto",
        "thinking": "auto",
        "overlong": "error",
        "selection": "uniform",
    },
    "rollout": {
        "prompts": 8,
        "group_size": 8,
        "max_tokens": 256,
        "temperature": 1.0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "max_turns": 1,
    },
    "lora": {"rank": 32, "targets": "all-linear", "experts": "peft"},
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


def for_training(
    config: Config, overrides: Sequence[str] = (), keywords: Mapping[str, Any] | None = None
) -> Settings:
    """The settings to train with. `RUN@300` with a new `out` implies `start_from=RUN@300`."""
    settings = _checked(load(config, overrides, keywords, stored_defaults=stored_defaults))
    folder, label = stored.find_run(_as_path_text(config)) or (None, None)
    if folder and label is not None:
        if Path(str(settings.out)).resolve() == folder.resolve():
            locate(_as_path_text(config))  # Offer only a checkpoint that is there.
            problem = (
                f"{config}: a run goes on only from its newest checkpoint: covey train {folder}"
            )
            raise NeedsNewRun(problem, folder, label)
        settings = settings.model_copy(update={"start_from": f"{folder}@{label}"})
    if folder:
        for stage in resolve_stages(settings):
            _refuse_what_was_not_stored(stage.settings, _FOR_TRAINING)
    return settings


def for_inference(
    config: Config,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
    *,
    grades: bool,
) -> tuple[Settings, Checkpoint | None]:
    """The settings to sample with, and the checkpoint if `config` names a run.

    They are those of the checkpoint's stage, or else of the last stage, with the overrides on top.
    `grades` says whether the rewards will be needed too.
    """
    settings = _checked(load(config, overrides, keywords, over_stages=True))
    _, checkpoint = locate(_as_path_text(config)) or (None, None)
    if checkpoint and settings.lora != load(config).lora:
        raise InputError(f"{config} was trained with other lora settings. Leave them as they are.")
    settings = at_step(settings, checkpoint.step if checkpoint else None)
    if checkpoint and settings.data.holdout > 0:
        trained_with = at_step(load(config), checkpoint.step).data.holdout
        if settings.data.holdout != trained_with:
            raise InputError(
                f"data.holdout: {config} was trained with {trained_with:g}, so other rows of "
                "data.train are not held out. Name new rows in data.eval."
            )
    if checkpoint:
        _refuse_what_was_not_stored(settings, _FOR_GRADING if grades else _FOR_SAMPLING)
        if grades and settings.data.holdout and settings.data.eval is None:
            _refuse_what_was_not_stored(settings, ["data.train"])
    return settings, checkpoint


def mask_credentials(settings: Settings) -> None:
    """Keep the credentials of the settings and of the environment out of errors and warnings."""
    in_stages = [reward for stage in settings.stages for reward in stage.rewards or []]
    sections = [*settings.rewards, *in_stages, settings.env, settings.agent]
    options = [section.options for section in sections if section]
    env_name = settings.env.name if settings.env else None  # It may be a URL.
    credentials.remember_secrets([options, settings.sampler.launch, env_name])


def stored_defaults(folder: Path, now: Provenance, values: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, the stored settings that a run keeps. `values` are those set now."""
    if (record := run_to_resume(folder)) is None:
        return _inherited_betas(values)
    stored_values = leaves(read_run(folder).values)
    same_recipe = now.recipe is not None and now.recipe == record.get("recipe")
    if (given_then := record.get("given")) is None:  # covey 0.1 stored neither that nor `recipe`.
        given_then = _not_first_defaults(stored_values)
        if same_recipe := bool(now.recipe) and _outline(values) == _outline(stored_values):
            # The recipe may have set a rate then, and leave it to the default now.
            given_then -= {"optimizer.lr", *values}
    given = {*(now.given if same_recipe else values), *given_then, "out"}
    if given & _LENGTH:
        given |= _LENGTH
    for section in ("env", "agent"):
        if any(key.startswith(f"{section}.") for key in given):
            given.add(section)  # Its options belong to its name.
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
    earlier = resolve_stages(load(stored.settings_of(record)))
    if stage >= min(len(resolved), len(earlier)):
        return algorithm
    parts, asked = resolved[stage]["algorithm"], earlier[stage].settings.algorithm
    if asked.model_dump(exclude_unset=True) != settings.algorithm.model_dump(exclude_unset=True):
        return algorithm
    # Unless it is given, `mismatch` follows the hardware's sampler.
    kept = {name: part for name, part in parts.items() if name != "mismatch"}
    return Algorithm.model_validate(dict(algorithm) | kept)


def _inherited_betas(values: dict[str, Any]) -> dict[str, Any]:
    """The betas of the run that `start_from` names, unless `values` sets its own.

    AdamW corrects its moving averages by the betas and the count of updates. Under other betas,
    the state of a short run would give steps several times too large or too small.
    """
    folder, _ = stored.find_run(_as_path_text(values.get("start_from"))) or (None, None)
    if folder is None or values.keys() & {"optimizer", "optimizer.betas"}:
        return {}
    old = (stored.read_record(folder) or {})["optimizer"]
    keeps_state = old["name"] == values.get("optimizer.name", "adamw") == "adamw"
    return {"optimizer.betas": old["betas"]} if keeps_state else {}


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


def _outline(values: dict[str, Any]) -> tuple[str | None, int]:
    """What tells one recipe from another in any version: its data's name and number of stages."""
    source = values.get("data.train")
    name = source.get("name") if isinstance(source, dict) else source
    return name if isinstance(name, str) else None, len(values.get("stages") or ())


def _as_path_text(config: Config) -> str:
    return str(config) if isinstance(config, str | Path) else ""


def _checked(settings: Settings) -> Settings:
    """Start masking the settings' credentials, and refuse a run folder given as a model."""
    mask_credentials(settings)
    if isinstance(settings.model, str) and stored.find_run(settings.model):
        raise InputError(
            f"model: {settings.model} is a run, not a model. Give it in place of the config, as in "
            f"`covey eval {settings.model}`, or as start_from, or name its `model` folder."
        )
    others = [("adapters", name) for name in settings.adapters]
    for key, name in others + [("teachers", teacher.model) for teacher in settings.teachers]:
        if isinstance(name, str) and stored.find_run(name):
            raise InputError(
                f"{key}: {name} is a run, not a model. Name its `model` folder, or what "
                f"`covey export {name} DIR` writes."
            )
    return settings


def _refuse_what_was_not_stored(settings: Settings, needed: Sequence[str]) -> None:
    """Refuse a `needed` setting for which the run holds only a Python object's name or a mark."""
    for key, text in _strings(settings):
        if not any(re.match(rf"{re.escape(name)}\b", key) for name in needed):
            continue
        if _FUNCTION.fullmatch(text) or (
            _OBJECT_KEY.fullmatch(key) and stored.is_placeholder(text)
        ):
            raise InputError(
                f"{key}: {text} was given from Python, and the run keeps only its name. "
                f"Pass it again from Python, or set {key} to a file."
            )
        if credentials.MARK in text:
            raise InputError(
                f"{key}: {text} held a credential, which a run never stores. Set {key} again, "
                "or give the config that the run began with."
            )


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string in the settings, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _strings(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _strings(item, f"{key}[{index}]" if isinstance(item, BaseModel) else key)
