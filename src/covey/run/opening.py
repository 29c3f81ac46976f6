"""From a config or a run folder to what the commands and the Python functions work on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from covey.config import load, stored
from covey.config.settings import Settings
from covey.config.stages import at_step, stretches
from covey.errors import InputError
from covey.run import credentials
from covey.run.checkpoints import Checkpoint
from covey.run.defaults import stored_defaults
from covey.run.folder import locate
from covey.run.refusal import NeedsNewRun

Config = str | Path | Mapping[str, Any] | None

_FOR_SAMPLING = ("data.system", "data.template", "data.chat_template")
_FOR_GRADING = (*_FOR_SAMPLING, "rewards", "env", "tools", "teachers", "data.eval")
_FOR_TRAINING = (*_FOR_GRADING, "model", "tokenizer", "data", "algorithm", "sampler", "learner")
_OBJECTS = ("model", "tokenizer", "data.train", "data.eval")
_FUNCTION = re.compile(r"<function [\w<>]+>")


def for_training(
    config: Config, overrides: Sequence[str] = (), keywords: Mapping[str, Any] | None = None
) -> Settings:
    """`RUN@300` with another `out` is that run's settings, with `start_from` that checkpoint."""
    settings = _checked(load(config, overrides, keywords, stored_defaults=stored_defaults))
    folder, label = stored.find_run(_text(config)) or (None, None)
    if folder and label is not None:
        if Path(str(settings.out)).resolve() == folder.resolve():
            locate(_text(config))  # Offer only a checkpoint that is there.
            problem = (
                f"{config}: a run goes on only from its newest checkpoint: covey train {folder}"
            )
            raise NeedsNewRun(problem, folder, label)
        settings = settings.model_copy(update={"start_from": f"{folder}@{label}"})
    for own, _ in stretches(settings) if folder else ():
        _refuse_what_was_not_stored(own, _FOR_TRAINING)
    return settings


def for_inference(
    config: Config,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, Any] | None = None,
    *,
    grades: bool,
) -> tuple[Settings, Checkpoint | None]:
    """The settings of the checkpoint's stage, or of the last, with the overrides on top."""
    settings = _checked(load(config, overrides, keywords, over_stages=True))
    _, checkpoint = locate(_text(config)) or (None, None)
    if checkpoint and settings.lora != load(config).lora:
        raise InputError(f"{config} was trained with other lora settings. Leave them as they are.")
    settings = at_step(settings, checkpoint.step if checkpoint else None)
    if checkpoint:
        _refuse_what_was_not_stored(settings, _FOR_GRADING if grades else _FOR_SAMPLING)
    return settings, checkpoint


def _text(config: Config) -> str:
    return str(config) if isinstance(config, str | Path) else ""


def _checked(settings: Settings) -> Settings:
    credentials.mask_in_messages(settings)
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
    for key, text in _texts(settings):
        if not any(re.match(rf"{re.escape(name)}\b", key) for name in needed):
            continue
        if _FUNCTION.fullmatch(text) or (key in _OBJECTS and stored.is_placeholder(text)):
            raise InputError(
                f"{key}: {text} was given from Python, and the run keeps only its name. "
                f"Pass it again from Python, or set {key} to a file."
            )
        if credentials.MARK in text:
            raise InputError(
                f"{key}: {text} held a credential, which a run never stores. Set {key} again, "
                "or give the config that the run began with."
            )


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string in the settings, with its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, BaseModel | dict):
        for name, item in dict(value).items():
            yield from _texts(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _texts(item, f"{key}[{index}]" if isinstance(item, BaseModel) else key)
