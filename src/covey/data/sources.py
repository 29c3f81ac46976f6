"""Tell what kind of source `data.train` or `data.eval` names, and open it with the right reader.

A source is a file, a folder, a glob, a data set on the hub, a built-in task, a task of
`reasoning-gym`, a function, or rows in memory. A setting names one source, or a list to mix.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from covey.config import reasoning_gym
from covey.data import files, hub, python_sources
from covey.data.rows import USUAL_NAMES, Row, normalize_name, within_limits
from covey.errors import InputError, suggest

_TASKS = ("arithmetic", "calculator", "counting", "guessing")
"""The modules of `covey.tasks` whose `rows` a source can name by one word."""
_SPLITS = ("train", "test")
_FORMS = (
    "a file, a folder, a glob, owner/name:subset:split on the hub, file.py:name, "
    "reasoning-gym:task, or a built-in task such as arithmetic"
)
# A subset holds no slash, which keeps the colon of C:\data in the name. A split may be a slice.
_DATA_SET = re.compile(r"(?P<name>.+?)(?::(?P<subset>[^:/\\]*)(?::(?P<split>[^/\\]*))?)?", re.S)
# A revision may hold slashes, as refs/convert/parquet does.
_AT_REVISION = re.compile(r"(?P<name>[^@:]+)@(?P<revision>[^@:]+)(?P<rest>:.*)?", re.S)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Part(NamedTuple):
    """The rows of one file, or of a whole source that is not made of files."""

    name: str
    """The prefix of the ids that rows get if they have none."""
    rows: Iterable[Row]
    folder: Path | None = None
    """Where the relative paths of images start, if not in the working directory."""


def as_list(source: Any, chosen: Collection[str] = ()) -> list[Any]:
    """The sources that a setting names. A list is several sources, unless it is a list of rows."""
    if not isinstance(source, list | tuple) or not source:
        return [source]
    if isinstance(source[0], str | os.PathLike) or all(_is_source(s, chosen) for s in source):
        return list(source)
    return [source]


def parts(source: Any, key: str, chosen: Collection[str]) -> list[Part]:
    """Open one source. `key` is its setting, and `chosen` are the names in `data.columns`."""
    if isinstance(source, os.PathLike):
        return _open_path(Path(source), key, chosen)
    if reasoning_gym.is_source(source):
        return [_open_reasoning_gym(source, key)]
    if isinstance(source, str) and source.strip():
        return _open_text(source, key, chosen)
    if python_sources.is_rows(source):
        records = enumerate(python_sources.records(source), 1)
        rows = (within_limits(f"row {number}", columns) for number, columns in records)
        return [Part(key.rpartition(".")[2], rows)]
    if isinstance(source, Mapping) and "name" in source:
        return _open_table(source, key, chosen)
    if callable(source):
        return [_open_function(source, {})]
    if source is None or isinstance(source, str):
        raise InputError(f"no data is set. Set {key} to {_FORMS}.")
    raise InputError(
        f"cannot read {describe(source)}. Give {_FORMS}; a table with a function's `name` and its "
        "arguments; or from Python a list of dicts, a DataFrame, or one split as a "
        "datasets.Dataset."
    )


def at_revision(source: Any, revision: str) -> Any:
    """One source pinned to a revision, if it is a data set on the hub that names none itself."""
    if not is_on_hub(source):
        return source
    name, colon, rest = source.partition(":")
    return source if "@" in name else f"{name}@{revision}{colon}{rest}"


def is_on_hub(source: Any) -> bool:
    """Whether one source names a data set on the hub."""
    if not isinstance(source, str) or _exists(source) or _is_function(source):
        return False
    return _is_hub_name(re.split("[@:]", source)[0], source)


def describe(source: Any) -> str:
    """A short description of a source. Rows in memory are counted, and never spelt out."""
    if (sources := as_list(source))[0] is not source:
        return " + ".join(map(describe, sources))
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source))
    if python_sources.is_rows(source):
        return python_sources.describe(source)
    if isinstance(source, Mapping) and "name" in source:
        arguments = ", ".join(f"{name}={value}" for name, value in _arguments(source).items())
        return describe(source["name"]) + (f"({arguments})" if arguments else "")
    if callable(source):
        return f"the function {python_sources.name_of(source)}"
    return "nothing" if source is None else f"a value of type {type(source).__name__}"


def storable(source: Any) -> Any:
    """A source in a form that JSON can hold. A Python object becomes `<a description>`."""
    if source is None:
        return None
    sources = as_list(source)
    if not all(map(_is_storable, sources)):
        return f"<{describe(source)}>"
    written = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in sources]
    return written[0] if sources[0] is source else written


def _is_storable(source: Any) -> bool:
    if isinstance(source, dict) and isinstance(source.get("name"), str):
        return all(map(_is_json, source.values()))
    return isinstance(source, str | os.PathLike)


def _is_json(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


def _is_source(item: Any, chosen: Collection[str]) -> bool:
    """Whether an item of a list is a source of its own, and not a row."""
    if isinstance(item, Mapping):
        # A row may have a `name` too, and no cell is ever taken for code to run.
        prompts = {
            *USUAL_NAMES["prompt"],
            "completion",
            *(normalize_name(c.split(".")[0]) for c in chosen),
        }
        name = item.get("name")
        is_spec = isinstance(name, str) and python_sources.is_spec(name)
        code = callable(name) or is_spec or reasoning_gym.is_source(name)
        return set(item) == {"name"} or (
            code and prompts.isdisjoint(normalize_name(str(n)) for n in item)
        )
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], Mapping) and "role" not in item[0]
    return isinstance(item, str | os.PathLike) or callable(item) or python_sources.is_rows(item)


def _arguments(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name != "name"}


def _open_table(table: Mapping[str, Any], key: str, chosen: Collection[str]) -> list[Part]:
    """Open a source written as `{name = ..., argument = ...}`."""
    name, arguments = table["name"], _arguments(table)
    if not arguments:
        return parts(name, key, chosen)
    if callable(name) or (isinstance(name, str) and _is_function(name)):
        return [_open_function(name, arguments)]
    raise InputError(f"{describe(name)} is no function, so it takes no {', '.join(arguments)}.")


def _is_function(source: str) -> bool:
    """Whether a text names a function. `gsm8k:main` is a subset if `gsm8k` is a data folder."""
    name = source.rpartition(":")[0]
    if name in _TASKS or _exists(source) or not python_sources.is_spec(source):
        return False
    return name.endswith(".py") or not _exists(name) or _exists(f"{name}/__init__.py")


def _open_function(function: Any, arguments: Mapping[str, Any]) -> Part:
    name = python_sources.name_of(function).rpartition(":")[2]
    return Part(name, python_sources.rows(function, arguments))


def _open_reasoning_gym(source: str | Mapping[str, Any], key: str) -> Part:
    """Open `reasoning-gym:task:split`, or a table with that as its `name` and the options."""
    table = {"name": source} if isinstance(source, str) else source
    task, _, split = table["name"].partition(":")[2].partition(":")
    named = {"task": task, "split": _split(split, f"{reasoning_gym.NAME}:{task}", key)}
    if repeated := sorted(named.keys() & table.keys()):
        raise InputError(f"put the {repeated[0]} in the name, as in reasoning-gym:chain_sum:test.")
    function = "covey.tasks.reasoning_gym.source:rows"
    return Part(task, python_sources.rows(function, named | _arguments(table)))


def _split(named: str, task: str, key: str) -> str:
    """A task's split: the one that the source names, or else the one that suits the setting."""
    split = named or ("test" if key.endswith("eval") else "train")
    if split not in _SPLITS:
        raise InputError(f"{task} has no split {split!r}. {suggest(split, _SPLITS)}")
    return split


def _open_text(source: str, key: str, chosen: Collection[str]) -> list[Part]:
    """Open a source given as text: a task, a path, a function, a hub data set or a glob."""
    task, _, split = source.partition(":")
    if task in _TASKS:
        arguments = {"split": _split(split, task, key)}
        return [Part(task, python_sources.rows(f"covey.tasks.{task}:rows", arguments))]
    if _exists(source):
        return _open_path(Path(source), key, chosen)
    if _is_function(source):
        return [_open_function(source, {})]
    revision, unpinned = None, source
    if (at := _AT_REVISION.fullmatch(source)) and not _exists(source.partition(":")[0]):
        if _exists(at["name"]):
            raise InputError(
                f"only a data set on the hub has revisions, and {at['name']} is local. "
                f"Leave out @{at['revision']}."
            )
        if is_on_hub(source):
            revision, unpinned = at["revision"], at["name"] + (at["rest"] or "")
    found = _DATA_SET.fullmatch(unpinned)
    assert found is not None
    name, subset, split = found.groups("")
    name = os.path.expanduser(name)  # noqa: PTH111 (a Path would drop the "./" that marks a file)
    if os.path.isdir(name) or _is_hub_name(name, source):  # noqa: PTH112
        folder = Path(name) if _exists(name) else None
        return [Part(Path(name).name, hub.rows(name, subset, split, key, revision), folder)]
    if re.search(r"[*?\[]", source):
        return [_open_file(path, chosen) for path in files.in_glob(source)]
    return _open_path(Path(source), key, chosen)


def _is_hub_name(name: str, source: str) -> bool:
    """Whether `owner/name` means the hub. `data/trian.jsonl` is taken for a mistyped path."""
    if not _HUB_NAME.fullmatch(name) or _exists(name):
        return False
    path = Path(name)
    if source.startswith(f"{name}@") and ":" not in source:  # Perhaps data/pass@1.jsonl.
        return not path.parent.is_dir()
    return name != source or not (path.suffix[1:].isalpha() or path.parent.is_dir())


def _open_path(path: Path, key: str, chosen: Collection[str]) -> list[Part]:
    if not _exists(path):
        raise InputError(f"there is no file {path} (looked for {path.absolute()}). {_hint(path)}")
    path = path.expanduser()
    if path.suffix == ".py":
        raise InputError(f"name the function that yields the rows, as in {path}:rows.")
    if not path.is_dir():
        return [_open_file(path, chosen)]
    if hub.has_layout(path):
        return [Part(path.name, hub.rows(str(path.absolute()), "", "", key), path)]
    return [_open_file(file, chosen) for file in files.in_folder(path, key)]


def _open_file(path: Path, chosen: Collection[str]) -> Part:
    return Part(files.unpacked_name(path).stem, files.rows(path, chosen), path.parent)


def _exists(path: str | Path) -> bool:
    # Unlike Path's, these take any text, such as a name too long for a file, without raising.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _hint(missing: Path) -> str:
    """A suggestion for a path that does not exist: a similar file or task, if there is one."""
    known = [str(other) for other in missing.parent.glob("*")] if _exists(missing.parent) else []
    names = {Path(other).name: other for other in [*known, *_TASKS]}
    if nearest := get_close_matches(missing.name, names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Give {_FORMS}."
