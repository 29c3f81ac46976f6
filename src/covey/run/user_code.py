"""Identify the user's code, so that a resume can refuse a run whose code has changed.

Here a plugin is any function, class or object of the user's that the settings hold or name: a
reward, an environment, a tool, an agent, a part of the algorithm, or an option of one of those.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from hashlib import scrypt
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from covey.config.settings import Settings, StageSettings
from covey.run.code_digest import DependencyWalker, digest
from covey.runtime import plugins
from covey.runtime.credentials import is_clear_credential, redact


class _PastRun(NamedTuple):
    """A plugin's digests at the start and at the end of an earlier run in this process."""

    plugin: Any
    before: dict[str, str]
    after: dict[str, str]


_past_runs: dict[tuple[str, str], _PastRun] = {}
"""This process's earlier runs, keyed by run folder and setting."""


def code_identity(settings: Settings) -> dict[str, str]:
    """A digest for each file and value that the user's code depends on, by a label for people.

    The labels are such as `rewards[0] (judge): helper.py` and `env (Maze): the value of SIZE`.
    """
    tables = (_starting_digests(settings, key, plugin) for key, plugin in _plugins(settings))
    return {label: text for table in tables for label, text in table.items()}


@contextmanager
def tracking_state(settings: Settings) -> Iterator[None]:
    """Around a run: remember how the user's code changes its state, such as a cache or a counter.

    A later resume in this process then does not mistake those changes for edits.
    """
    found = [
        (k, plugin, _starting_digests(settings, k, plugin)) for k, plugin in _plugins(settings)
    ]
    try:
        yield
    finally:
        for key, plugin, before in found:
            _past_runs.pop((_folder(settings), key), None)  # So that the newest is last.
            _past_runs[_folder(settings), key] = _PastRun(plugin, before, _digests(key, plugin))


def _folder(settings: Settings) -> str:
    return str(Path(settings.out or "").resolve())


def _last_run(settings: Settings, key: str, plugin: Any) -> _PastRun | None:
    """The last run of this plugin or, as a notebook redefines functions, into this folder."""
    is_code = isinstance(plugin, FunctionType | type | partial)
    for (folder, setting), past in reversed(_past_runs.items()):
        is_same = past.plugin is plugin or (
            isinstance(plugin, MethodType) and plugin == past.plugin
        )
        if setting == key and (is_same or (is_code and folder == _folder(settings))):
            return past
    return None


def _starting_digests(settings: Settings, key: str, plugin: Any) -> dict[str, str]:
    """A plugin's digests, without the changes that earlier runs in this process made."""
    now = _digests(key, plugin)
    if (past := _last_run(settings, key, plugin)) is None:
        return now
    table = dict(now)
    for label in past.before | past.after:
        # A file that changed during the run was edited by the user.
        if now.get(label) == past.after.get(label) and not label.endswith(".py"):
            table[label] = past.before.get(label, "")
    return {label: text for label, text in table.items() if text}


def _digests(key: str, plugin: Any) -> dict[str, str]:
    """The digests of a plugin's parts as they are now. `key` is the plugin's setting."""
    parts = DependencyWalker().parts(plugin)
    if key.startswith("tools") and parts:
        parts["its description"] = {inspect.getdoc(getattr(plugin, "func", plugin)) or ""}
    return {
        f"{key} ({_name(plugin)}): {part}": _slow_digest(digest(repr(sorted(parts[part]))))
        for part in sorted(parts)
    }


@lru_cache(maxsize=1024)
def _slow_digest(fast_digest: str) -> str:
    """The digest to store. It may cover a weak password, so each guess has to be costly."""
    return scrypt(fast_digest.encode(), salt=b"covey", n=2**13, r=8, p=1, dklen=8).hex()


def _plugins(settings: Settings | StageSettings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each plugin in the settings, with the key of its setting."""
    sections: dict[str, Any] = {f"rewards[{i}]": r for i, r in enumerate(settings.rewards or [])}
    named: dict[str, Any] = {}
    if isinstance(settings, Settings):
        if settings.env:
            sections["env"] = settings.env
        if settings.agent:
            sections["agent"] = settings.agent
        named |= {f"tools[{index}]": tool for index, tool in enumerate(settings.tools)}
        if isinstance(settings.model, str):
            named["model"] = settings.model
        for index, stage in enumerate(settings.stages):
            yield from _plugins(stage, f"stages[{index}].")
    named |= {f"algorithm.{k}": v for k, v in settings.algorithm or () if isinstance(v, str)}
    for key, section in sections.items():
        named[key] = section.name
        for name, value in section.options.items():
            if not _is_json(value):
                if callable(value) or not is_clear_credential(name):
                    yield f"{prefix}{key}.options.{name}", value
            elif (kept := redact({name: value}, is_clear_credential)) != redact({name: value}):
                # The record redacts a part of this option that may decide the reward.
                yield f"{prefix}{key}.options.{name}", kept[name]
    for key, plugin in named.items():
        if not isinstance(plugin, str):
            yield prefix + key, plugin
        elif _names_local_code(plugin):
            yield prefix + key, plugins.load(plugin, prefix + key)


def _names_local_code(spec: str) -> bool:
    place = spec.rpartition(":")[0]
    is_module = all(map(str.isidentifier, place.split(".")))
    return place.endswith(".py") or place == "__main__" or bool(is_module and plugins.find(place))


def _is_json(value: Any) -> bool:
    """Whether an option is plain data, which the record stores and compares as a setting."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _name(plugin: Any) -> str:
    while isinstance(plugin, partial):
        plugin = plugin.func
    has_name = inspect.isroutine(plugin) or inspect.isclass(plugin)
    return str(getattr(plugin if has_name else type(plugin), "__name__", "")).strip("<>")
