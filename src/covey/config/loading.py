"""From a config, overrides and keywords to checked `Settings`."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from covey.config import parsing, stored
from covey.config import parsing as command_line
from covey.config.schema import ABSENT, Layer, leaves, lookup, merge
from covey.config.settings import Provenance, Settings
from covey.config.validation import validate
from covey.errors import InputError, suggest

_RECIPES = Path(__file__).parent.parent / "recipes"
_logger = logging.getLogger("covey")

StoredDefaults = Callable[[Path, Provenance, dict[str, Any]], dict[str, Any]]
"""From a run folder, and the settings that are set so far, to more of them by dotted key."""


def load(
    config: str | Path | Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    *,
    over_stages: bool = False,
    stored_defaults: StoredDefaults | None = None,
) -> Settings:
    """`config` is a file, a recipe's name, a run folder or a mapping. Later arguments win.

    With `over_stages`, they also win over what the config's stages set. `stored_defaults`
    gives the values that a run in `out` keeps, in place of today's defaults and recipes.
    """
    base, name = _read(config)
    layers = [
        base,
        command_line.read_overrides(overrides),
        Layer(dict(settings or {}), "the arguments"),
    ]
    _choose_steps_or_epochs(layers)
    for stage in _run_and_stages(base.values)[1:] if over_stages else ():
        for layer in layers[1:]:
            _forget(stage, layer.values)
    if base.source == _recipe_source(name):
        _drop_held_out_of_replaced_data(base, layers[1:])
    recipe = name if base.source == _recipe_source(name) else None
    typed = layers[1:] if recipe else layers
    provenance = Provenance({key for layer in typed for key in leaves(layer.values)}, recipe)
    values: dict[str, Any] = reduce(command_line.laid_over, (layer.values for layer in layers), {})
    if values.get("out") is None:
        values["out"] = f"runs/{name}"
    if stored_defaults and isinstance(values["out"], str):
        kept = stored_defaults(Path(values["out"]).expanduser(), provenance, leaves(values))
        values = merge(values, Layer(kept, "the run").values)
    for table, key in _paths(values):
        if table[key].startswith("~"):
            table[key] = os.path.expanduser(table[key])  # noqa: PTH111 - keeps the rest as typed
    checked = validate(values, layers)
    checked._provenance = provenance
    for layer in layers[1:]:
        _warn_if_stages_override(base, layer)
    return checked


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_RECIPES.glob("*.toml"))}


def _read(config: str | Path | Mapping[str, Any] | None) -> tuple[Layer, str]:
    """The config's settings, and its name."""
    if config is None or isinstance(config, Mapping):
        return Layer(dict(config or {}), "the config"), "default"
    if not isinstance(config, str | os.PathLike):
        raise InputError(
            f"The config must be a path, a recipe's name or a dict, not a {type(config).__name__}."
        )
    text = os.fspath(config)
    path = Path(text).expanduser()
    if path.suffix and path.is_file():
        return parsing.read_file(path, text), path.stem
    if run := stored.find_run(text):
        return read_run(run[0]), run[0].name
    if recipe := recipes().get(text):
        return parsing.read_file(recipe, _recipe_source(text)), text
    raise InputError(_why_no_config(text, path))


def _recipe_source(name: str) -> str:
    return f"the recipe {name}"


def _why_no_config(text: str, path: Path) -> str:
    if path.is_dir():
        return f"{text}: this folder holds no run. If it holds a model, write model={text}."
    if path.exists():
        return f"{text}: a config's name must end in .toml, .yaml, .yml or .json."
    nearby = [str(file) for file in path.parent.glob("*") if file.suffix in parsing.SUFFIXES]
    return f"{text}: no such file, run folder or recipe. {suggest(text, [*recipes(), *nearby])}"


def read_run(folder: Path) -> Layer:
    """A run's stored settings, with paths that hold in the working directory."""
    record = stored.read_record(folder) or {}
    layer = Layer(stored.settings_of(record), str(folder / stored.RECORD))
    then = record.get("directory", ".")
    if Path(then) != Path.cwd():
        for table, key in _paths(layer.values):
            table[key] = stored.anchored(table[key], then)
        for data in (table.get("data") or {} for table in _run_and_stages(layer.values)):
            for key in data.keys() & {"train", "eval"}:
                data[key] = stored.anchored_source(data[key], then)
        adapters, tools = (layer.values.get(key, []) for key in ("adapters", "tools"))
        layer.values["adapters"] = [stored.anchored(adapter, then) for adapter in adapters]
        layer.values["tools"] = [stored.anchored(t, then) if ".py:" in t else t for t in tools]
    layer.values["out"] = str(folder)  # It may have been moved.
    return layer


def _paths(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each setting that may name a file, as its table and its key there."""
    places: list[tuple[Any, str]] = [(values, key) for key in ("model", "tokenizer", "out")]
    places += [(values, "start_from")]
    # A built-in name is no path, even beside a folder of that name, as `env` often is.
    if ".py:" in str(lookup(values, ("env", "name"))):
        places += [(values["env"], "name")]
    places += [(teacher, "model") for teacher in values.get("teachers") or []]
    for part in _run_and_stages(values):
        rewards = part.get("rewards") or []
        places += [(reward, "name") for reward in rewards if lookup(reward, ("name",)) != "env"]
        places += [(part.get("data"), key) for key in ("train", "eval", "chat_template")]
    for table, key in places:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            yield table, key


def _run_and_stages(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [values, *(stage for stage in values.get("stages") or [] if isinstance(stage, dict))]


def _forget(stage: dict[str, Any], overriding: dict[str, Any]) -> None:
    for section in (stage.keys() & overriding.keys()) - {"steps"}:
        own, new = stage[section], overriding[section]
        if isinstance(own, dict) and isinstance(new, dict):
            stage[section] = {key: value for key, value in own.items() if key not in new}
        else:
            del stage[section]


def _warn_if_stages_override(base: Layer, overrides: Layer) -> None:
    """A stage's own keys win, so an override of a key that every stage sets has no effect."""
    if not (stages := _run_and_stages(base.values)[1:]) or "stages" in overrides.values:
        return
    for section in overrides.values.keys() - {"steps"}:
        value = overrides.values[section]
        is_table = isinstance(value, dict) and section != "rewards"
        keys = [(section, name) for name in value] if is_table else [(section,)]
        for key in keys:
            if all(lookup(stage, key) not in (ABSENT, None) for stage in stages):
                name = ".".join(key)
                _logger.warning(
                    "%s does nothing, since every stage sets its own. Set stages.0.%s, and so on.",
                    *(name, name),
                )


def _choose_steps_or_epochs(layers: Sequence[Layer]) -> None:
    for index, layer in enumerate(layers):
        given = {key for key in ("steps", "epochs") if layer.values.get(key) is not None}
        if len(given) == 2:
            raise InputError(f"{layer.place(('epochs',))}: steps is set too. Keep one of the two.")
        for earlier in layers[:index] if given else []:
            earlier.values.pop("steps", None)
            earlier.values.pop("epochs", None)


def _drop_held_out_of_replaced_data(recipe: Layer, later: Sequence[Layer]) -> None:
    """A recipe's held-out set says nothing about other data, and may need a download."""
    own = recipe.values.get("data", {})
    key = ("data", "train")
    given = [lookup(layer.values, key) for layer in later if layer.has(key)]
    replaced = any(not isinstance(source, str) or source != own.get("train") for source in given)
    if replaced and "eval" in own and not any(layer.has(("data", "eval")) for layer in later):
        _logger.warning(
            "data.train is replaced, so the recipe's held-out set (%s) is left out. "
            "Set data.eval to evaluate.",
            own.pop("eval"),
        )
