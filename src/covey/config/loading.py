"""Load settings: read a config, apply the overrides, and validate the result."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from covey.config import parsing, reasoning_gym, stored
from covey.config.schema import ABSENT, Layer, leaves, lookup, merge, merge_layers
from covey.config.settings import Provenance, Settings
from covey.config.validation import validate
from covey.errors import InputError, suggest

_RECIPES = Path(__file__).parent.parent / "recipes"
_logger = logging.getLogger("covey")

StoredDefaults = Callable[[Path, Provenance, dict[str, Any]], dict[str, Any]]
"""Takes a run folder and the settings given so far. Returns, by dotted key, the other values that
the run in that folder keeps."""


def load(
    config: str | Path | Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    *,
    over_stages: bool = False,
    stored_defaults: StoredDefaults | None = None,
) -> Settings:
    """Build validated `Settings` from a config, `key=value` overrides and Python keywords.

    `config` is a file, a recipe's name, a run folder or a mapping. Later arguments win. With
    `over_stages`, they also win over what the config's stages set. `stored_defaults` gives the
    values that a run in `out` keeps, in place of today's defaults and recipes.
    """
    base, name = _read_config(config)
    later = [parsing.read_overrides(overrides), Layer(dict(settings or {}), "the arguments")]
    layers = [base, *later]
    _choose_steps_or_epochs(layers)
    if over_stages:
        for stage, layer in product(_stages(base.values), later):
            _drop_overridden(stage, layer.values)
    recipe = name if base.source == _recipe_source(name) else None
    if recipe:
        _drop_held_out_of_replaced_data(base, later)
    given = {key for layer in later for key in leaves(layer.values)}
    if (given_to_run := _given_to_run(config)) is not None:
        _drop_rate_of_other_weights(given_to_run, base, later)
        given |= given_to_run
    elif not recipe:
        given |= leaves(base.values).keys()
    provenance = Provenance(given, recipe)
    values: dict[str, Any] = reduce(merge_layers, (layer.values for layer in layers), {})
    if values.get("out") is None:
        values["out"] = f"runs/{name}"
    if stored_defaults and isinstance(values["out"], str):
        kept = stored_defaults(Path(values["out"]).expanduser(), provenance, leaves(values))
        values = merge(values, Layer(kept, "the run").values)
    for table, key in _path_settings(values):
        if table[key].startswith("~"):
            table[key] = os.path.expanduser(table[key])  # noqa: PTH111 - keeps the rest as typed
    checked = validate(values, layers)
    checked._provenance = provenance
    for layer in later:
        _warn_if_stages_override(base, layer)
    return checked


def recipes() -> dict[str, Path]:
    """The built-in configs' files, by recipe name."""
    return {path.stem: path for path in sorted(_RECIPES.glob("*.toml"))}


def _read_config(config: str | Path | Mapping[str, Any] | None) -> tuple[Layer, str]:
    """Read a config of any kind. Also returns its name, which is the default run folder's."""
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
    """The message for a name that is no config file, run folder or recipe."""
    if path.is_dir():
        return f"{text}: this folder holds no run. If it holds a model, write model={text}."
    if path.exists():
        return f"{text}: a config's name must end in .toml, .yaml, .yml or .json."
    nearby = [str(file) for file in path.parent.glob("*") if file.suffix in parsing.SUFFIXES]
    return f"{text}: no such file, run folder or recipe. {suggest(text, [*recipes(), *nearby])}"


def read_run(folder: Path) -> Layer:
    """Read a run folder's stored settings, with paths that work from the current directory."""
    record = stored.read_record(folder) or {}
    layer = Layer(stored.settings_of(record), str(folder / stored.RECORD))
    directory = record.get("directory", ".")
    if Path(directory) != Path.cwd():
        for table, key in _path_settings(layer.values):
            table[key] = stored.anchored(table[key], directory)
        for data in (table.get("data") or {} for table in (layer.values, *_stages(layer.values))):
            for key in data.keys() & {"train", "eval"}:
                data[key] = stored.anchored_source(data[key], directory)
            for name, source in (data.get("eval_sets") or {}).items():
                data["eval_sets"][name] = stored.anchored_source(source, directory)
        adapters, tools = (layer.values.get(key, []) for key in ("adapters", "tools"))
        layer.values["adapters"] = [stored.anchored(adapter, directory) for adapter in adapters]
        layer.values["tools"] = [stored.anchored(t, directory) if ".py:" in t else t for t in tools]
    layer.values["out"] = str(folder)  # The folder may have been moved.
    return layer


def _path_settings(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each setting that may name a file, as its table and its key in that table."""
    top_level = ("model", "tokenizer", "out", "start_from")
    places: list[tuple[Any, str]] = [(values, key) for key in top_level]
    # A built-in name is no path, even beside a folder of that name, as `env` often is.
    for key in ("env", "agent"):
        if ".py:" in str(lookup(values, (key, "name"))):
            places.append((values[key], "name"))
    places += [(teacher, "model") for teacher in values.get("teachers") or []]
    for part in (values, *_stages(values)):
        rewards = part.get("rewards") or []
        built_in = ("env", reasoning_gym.NAME)
        places += [(each, "name") for each in rewards if lookup(each, ("name",)) not in built_in]
        places += [(part.get("data"), key) for key in ("train", "eval", "chat_template")]
    for table, key in places:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            yield table, key


def _stages(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [stage for stage in values.get("stages") or [] if isinstance(stage, dict)]


def _drop_overridden(stage: dict[str, Any], overriding: dict[str, Any]) -> None:
    """Remove from a stage the keys that an override sets, so that the override applies."""
    for section in (stage.keys() & overriding.keys()) - {"steps"}:
        old, new = stage[section], overriding[section]
        if isinstance(old, dict) and isinstance(new, dict):
            stage[section] = {key: value for key, value in old.items() if key not in new}
        else:
            del stage[section]


def _warn_if_stages_override(base: Layer, overrides: Layer) -> None:
    """Warn of an override that has no effect, because every stage sets the same key."""
    if not (stages := _stages(base.values)) or "stages" in overrides.values:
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
                    name,
                    name,
                )


def _choose_steps_or_epochs(layers: Sequence[Layer]) -> None:
    """Let a layer's `steps` or `epochs` replace both of those in the earlier layers."""
    for index, layer in enumerate(layers):
        given = {key for key in ("steps", "epochs") if layer.values.get(key) is not None}
        if len(given) == 2:
            raise InputError(f"{layer.place(('epochs',))}: steps is set too. Keep one of the two.")
        if given:
            for earlier in layers[:index]:
                earlier.values.pop("steps", None)
                earlier.values.pop("epochs", None)


def _drop_held_out_of_replaced_data(recipe: Layer, later: Sequence[Layer]) -> None:
    """Drop a recipe's `data.eval` if the user replaces its `data.train`, and not that too.

    A recipe's held-out set says nothing about other data, and may need a download.
    """
    data = recipe.values.get("data", {})
    key = ("data", "train")
    given = [lookup(layer.values, key) for layer in later if layer.has(key)]
    replaced = any(not isinstance(source, str) or source != data.get("train") for source in given)
    if not replaced or "eval" not in data or any(layer.has(("data", "eval")) for layer in later):
        return
    dropped = data.pop("eval")
    if not any(layer.has(("data", key)) for layer in later for key in ("eval_sets", "holdout")):
        _logger.warning(
            "data.train is replaced, so the recipe's held-out set (%s) is left out. "
            "Set data.eval or data.holdout to evaluate.",
            dropped,
        )


def _given_to_run(config: Any) -> set[str] | None:
    """The keys that the user gave to the run that `config` names. None if that is not known."""
    run = stored.find_run(os.fspath(config)) if isinstance(config, str | os.PathLike) else None
    given = (stored.read_record(run[0]) or {}).get("given") if run else None
    return None if given is None else set(given)


def _drop_rate_of_other_weights(given: set[str], base: Layer, later: Sequence[Layer]) -> None:
    """Forget the learning rate that covey chose for a run, if its copy trains other weights.

    An adapter's rate is many times too high for all the weights, and theirs too low for it.
    """
    key = ("lora", "rank")
    ranks = [lookup(layer.values, key) for layer in (base, *later) if layer.has(key)]
    if not ranks or bool(ranks[0]) == bool(ranks[-1]) or "optimizer.lr" in given:
        return
    for name in ("lr", "schedule", "betas"):
        if f"optimizer.{name}" not in given:
            del base.values["optimizer"][name]
