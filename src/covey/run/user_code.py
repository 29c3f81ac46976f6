"""Digests of the user's code and of the values that it uses, which a resume must find unchanged."""

import dataclasses
import gc
import inspect
import operator
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from pydantic import BaseModel

from covey.config.settings import Settings, StageSettings
from covey.run import code_analysis
from covey.run.code_analysis import MISSING, digest, is_users, slow_digest
from covey.run.credentials import is_clear_credential, redact, without_clear_credentials
from covey.runtime import plugins

_MAX_ITEMS = 2_000
"""A larger container counts as plain data, or else by its length and an evenly spaced sample."""
_MAX_VALUES = 200_000
"""How many values are followed inside one value."""
_MAX_DEPTH = 40
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_DESCRIPTORS = (staticmethod, classmethod, property, cached_property)
_INNER = ("__func__", "fget", "func")
"""Where each of those descriptors keeps its function."""


class _Ended(NamedTuple):
    """One piece's digests as a run in this process recorded them, and as it left them."""

    piece: Any
    before: dict[str, str]
    after: dict[str, str]


_ended: dict[tuple[str, str], _Ended] = {}
"""By run folder and setting."""


def code_identity(settings: Settings) -> dict[str, str]:
    """A digest for each file and value that the user's code depends on, by a label for people.

    The labels are such as `rewards[0] (judge): helper.py` and `env (Maze): the value of SIZE`.
    """
    tables = (_starting_digests(settings, key, piece) for key, piece in _pieces(settings))
    return {label: text for table in tables for label, text in table.items()}


@contextmanager
def tracking_state(settings: Settings) -> Iterator[None]:
    """Note what the user's code changes during a run, such as a cache or a counter.

    A later resume in this process then takes the values that the run left for those that it found.
    """
    found = [(k, piece, _starting_digests(settings, k, piece)) for k, piece in _pieces(settings)]
    try:
        yield
    finally:
        for key, piece, before in found:
            _ended.pop((_folder(settings), key), None)  # The newest goes last.
            _ended[_folder(settings), key] = _Ended(piece, before, _digests(key, piece))


def _folder(settings: Settings) -> str:
    return str(Path(settings.out or "").resolve())


def _last_run(settings: Settings, key: str, piece: Any) -> _Ended | None:
    """The newest run of this very piece or, as functions get defined again, into this folder."""
    is_code = isinstance(piece, FunctionType | type | partial)
    for (folder, setting), ended in reversed(_ended.items()):
        is_same = ended.piece is piece or (isinstance(piece, MethodType) and piece == ended.piece)
        if setting == key and (is_same or (is_code and folder == _folder(settings))):
            return ended
    return None


def _starting_digests(settings: Settings, key: str, piece: Any) -> dict[str, str]:
    """A piece's digests, without the changes that earlier runs in this process made."""
    now = _digests(key, piece)
    if (ended := _last_run(settings, key, piece)) is None:
        return now
    table = dict(now)
    for label in ended.before | ended.after:
        # A file that changed during the run was edited by the user.
        if now.get(label) == ended.after.get(label) and not label.endswith(".py"):
            table[label] = ended.before.get(label, "")
    return {label: text for label, text in table.items() if text}


def _digests(key: str, piece: Any) -> dict[str, str]:
    parts = _Walk().start(piece)
    if key.startswith("tools") and parts:
        parts["its description"] = {inspect.getdoc(getattr(piece, "func", piece)) or ""}
    return {
        f"{key} ({_name(piece)}): {part}": slow_digest(digest(repr(sorted(parts[part]))))
        for part in sorted(parts)
    }


def _pieces(settings: Settings | StageSettings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each function, class or object that the settings hold or name, with its setting."""
    named: dict[str, Any] = {}
    with_options: dict[str, Any] = {
        f"rewards[{i}]": r for i, r in enumerate(settings.rewards or [])
    }
    if isinstance(settings, Settings):
        with_options |= {"env": settings.env} if settings.env else {}
        named |= {f"tools[{index}]": tool for index, tool in enumerate(settings.tools)}
        named |= {"model": settings.model} if isinstance(settings.model, str) else {}
        for index, stage in enumerate(settings.stages):
            yield from _pieces(stage, f"stages[{index}].")
    named |= {f"algorithm.{k}": v for k, v in settings.algorithm or () if isinstance(v, str)}
    for key, section in with_options.items():
        named[key] = section.name
        for name, value in section.options.items():
            if not _is_json(value):
                if callable(value) or not is_clear_credential(name):
                    yield f"{prefix}{key}.options.{name}", value
            elif (compared := without_clear_credentials({name: value})) != redact({name: value}):
                # `config.json` hides a part of this option that may decide the reward.
                yield f"{prefix}{key}.options.{name}", compared[name]
    for key, piece in named.items():
        if not isinstance(piece, str):
            yield prefix + key, piece
        elif _names_local_code(piece):
            yield prefix + key, plugins.load(piece, prefix + key)


def _names_local_code(spec: str) -> bool:
    place = spec.rpartition(":")[0]
    is_module = all(map(str.isidentifier, place.split(".")))
    return place.endswith(".py") or place == "__main__" or bool(is_module and plugins.find(place))


def _is_json(value: Any) -> bool:
    """Such an option is compared as a setting."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _name(piece: Any) -> str:
    while isinstance(piece, partial):
        piece = piece.func
    has_name = inspect.isroutine(piece) or inspect.isclass(piece)
    return str(getattr(piece if has_name else type(piece), "__name__", "")).strip("<>")


class _Walk:
    """Follows one piece of code to all the code and values that it uses.

    A local module counts as a whole. Of the script that starts training, only what is used counts.
    """

    def __init__(self) -> None:
        self._parts: dict[str, set[str]] = defaultdict(set)
        self._files: set[Path] = set()
        self._volatile: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._waiting: deque[FunctionType | type] = deque()
        self._open: list[int] = []
        self._values_left = _MAX_VALUES

    def start(self, piece: Any) -> dict[str, set[str]]:
        """The texts that make up each labelled part of the piece."""
        text = self._text(piece)
        if not isinstance(piece, FunctionType | type):
            self._parts["its values"].add(text)
        elif not self._waiting:
            self._parts["its code"].add(text)
        while self._waiting:
            code = self._waiting.popleft()
            if isinstance(code, type):
                self._add_class(code)
            else:
                self._add_function(code)
        done: set[Path] = set()
        while files := {file for file in self._files - done if not _is_script(file)}:
            done |= files
            for file in files:
                self._parts[_file_label(file)].add(code_analysis.of_file(file))
                self._files |= plugins.imported_by(file)
        return self._parts

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._parts[self._home(function.__globals__)].add(
            f"{code.co_name} {code_analysis.of_function(code)}"
        )
        for name in code_analysis.imports(code):
            self._files.update(plugins.find(name))
        for name, value in code_analysis.defaults(function).items():
            self._add_value(name, None, name, value)
        for access in code_analysis.accesses(code):
            if access.is_global or access.variable in code.co_freevars:
                self._add_access(function, access)

    def _add_access(self, function: FunctionType, access: code_analysis.Access) -> None:
        """Of `args.sign` only that attribute counts, so that `args.steps` may change."""
        path: list[code_analysis.Place] = []
        for place in code_analysis.places(function, access):
            if isinstance(place.owner, ModuleType):
                if not plugins.file_of(place.owner) and hasattr(place.owner, "__file__"):
                    break
                self._home(vars(place.owner))
            elif path and not _is_field(place):
                break
            path.append(place)
        owner, key, value, name = path[-1]
        is_secret = any(is_clear_credential(place.key) for place in path[:-1])
        if isinstance(value, ModuleType):
            self._parts[self._home(function.__globals__)].add(f"{name} {self._text(value)}")
        elif value is not MISSING and not (is_secret and not callable(value)):
            self._add_value(name, owner, key, value)

    def _add_class(self, kind: type) -> None:
        home = self._home(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
        self._parts[home].add(f"class {kind.__name__} {self._texts(kind.__bases__)}")
        for name, value in vars(kind).items():
            if isinstance(value, (FunctionType, *_DESCRIPTORS)):
                self._parts[home].add(f"{kind.__name__}.{name} {self._text(value)}")
            elif not (name.startswith("_") and name.endswith("_")) and name != "_abc_impl":
                self._add_value(f"{kind.__name__}.{name}", kind, name, value)

    def _add_value(self, label: str, owner: Any, key: Any, value: Any) -> None:
        if key in ("__file__", "__name__") or (text := self._entry(owner, key, value)) is None:
            return
        self._parts[f"the value of {label}"].add(digest(text))

    def _home(self, namespace: Mapping[str, Any]) -> str:
        """Take in a module that holds used code, and give its label."""
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            self._volatile |= code_analysis.volatile_names(namespace)
        file = plugins.file_of(SimpleNamespace(__file__=namespace.get("__file__")))
        if file is None or _is_script(file):
            return "its code"
        self._files.add(file)
        return _file_label(file)

    def _entry(self, owner: Any, key: Any, value: Any) -> str | None:
        """The text of a named value, or None if the value is no part of the identity."""
        if not (callable(value) or isinstance(value, ModuleType)) and is_clear_credential(key):
            return None
        if key in self._volatile and code_analysis.is_scalar(value):
            return None
        is_variable = not isinstance(owner, dict) or "__builtins__" in owner
        return (
            None
            if is_variable and code_analysis.is_environment_credential(value)
            else self._text(value)
        )

    def _entries(self, owner: Any, items: Iterable[tuple[Any, Any]]) -> str:
        texts = ((key, self._entry(owner, key, value)) for key, value in items)
        return digest(repr(sorted((self._text(k), text) for k, text in texts if text is not None)))

    def _texts(self, values: Iterable[Any]) -> list[str]:
        return [self._entry({}, None, value) or "" for value in values]

    def _text(self, value: Any) -> str:
        """A value as text. Code in it is only named, and waits for its turn."""
        self._values_left = self._values_left - 1 if self._open else _MAX_VALUES
        if not isinstance(value, Enum) and (text := code_analysis.content(value)) is not None:
            return text
        if id(value) in self._open or len(self._open) > _MAX_DEPTH or self._values_left < 0:
            return type(value).__name__
        self._open.append(id(value))
        text = self._code(value) or self._container(value) or self._instance(value)
        self._open.pop()
        return text

    def _code(self, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            if plugins.file_of(value):
                return self._home(vars(value))
            return value.__name__
        if isinstance(value, type):
            if _is_users_class(value):
                self._queue(value)
            return value.__name__
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, partial):
            parts = self._texts([value.func, *value.args])
            return f"{parts} {self._entries(None, value.keywords.items())}"
        if isinstance(value, MethodType):
            return f"{self._texts([value.__func__, value.__self__])}"
        if isinstance(value, BuiltinMethodType):
            return f"{value.__name__} {self._texts([value.__self__])}"
        if isinstance(value, _GETTERS):
            return f"{type(value).__name__} {self._texts(value.__reduce__())}"
        if isinstance(value, _DESCRIPTORS):
            return self._text(next(getattr(value, n) for n in _INNER if hasattr(value, n)))
        return None

    def _function(self, function: FunctionType) -> str:
        if is_users(function):
            self._home(function.__globals__)
            self._queue(function)
            # Two closures of one function differ only in their cells, as two lambdas do in code.
            own = digest(code_analysis.of_function(function.__code__))
            is_lambda = function.__name__ == "<lambda>"
            return f"{own if is_lambda else function.__name__} {self._cells(function)}"
        if wrapped := vars(function).get("__wrapped__"):
            return self._text(wrapped)
        return f"{function.__name__} {self._cells(function)}"

    def _cells(self, function: FunctionType) -> str:
        """What a factory or a library's decorator has bound, but no object or container."""
        variables = (code_analysis.Access(name, False) for name in function.__code__.co_freevars)
        cells = (next(code_analysis.places(function, variable)) for variable in variables)
        texts = (
            self._entry(cell.owner, cell.key, cell.value)
            for cell in cells
            if code_analysis.is_scalar(cell.value) or isinstance(cell.value, FunctionType)
        )
        return digest(repr(list(texts)))

    def _queue(self, code: FunctionType | type) -> None:
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            self._waiting.append(code)

    def _container(self, value: Any) -> str | None:
        if not isinstance(value, dict | MappingProxyType | list | tuple | deque | set | frozenset):
            return None
        kind = self._text(type(value))
        stride = len(value) // _MAX_ITEMS + 1
        if isinstance(value, defaultdict):
            kind += self._text(value.default_factory)
        if stride > 1 and (text := code_analysis.large_content(value)):
            return f"{kind} {text}"
        if isinstance(value, set | frozenset):  # Its order follows the hash seed.
            return f"{kind} {digest(repr(sorted(self._texts(value))))}"
        if not isinstance(value, Mapping):
            return (
                f"{kind} {len(value)} {digest(repr(self._texts(islice(value, 0, None, stride))))}"
            )
        items = list(value.items())
        return f"{kind} {self._entries(value, items[:: len(items) // _MAX_ITEMS + 1])}"

    def _instance(self, value: Any) -> str:
        """An object of a library, such as a client, counts by its type and the user's functions."""
        kind = type(value)
        if isinstance(value, Enum):
            return f"{self._text(kind)}.{value.name} {self._text(value.value)}"
        wrapped = code_analysis.attribute(value, "__wrapped__")
        if wrapped is not MISSING and not _is_users_class(kind):
            return self._text(wrapped)
        name = self._text(kind)
        if not (_is_users_class(kind) or _is_record(value)):
            held = (
                [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
                if callable(value)
                else []
            )
            functions = (each for each in held if isinstance(each, FunctionType) and is_users(each))
            return f"{name} {sorted(set(self._texts(functions)))}"
        if _is_users_class(kind):
            self._home(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
        slots = [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())]
        fields = [
            (field, code_analysis.attribute(value, field))
            for field in (*getattr(value, "__dict__", ()), *slots)
            if not isinstance(code_analysis.attribute(kind, field), cached_property)
            if not (field.startswith("__") or _is_bookkeeping(value, field))
        ]
        return f"{name} {self._entries(value, [f for f in fields if f[1] is not MISSING])}"


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or plugins.file_of(module):
        return True
    # A class that `exec` made belongs to no module that holds it.
    is_held = kind.__qualname__.partition(".")[0] in getattr(module, "__dict__", ())
    methods = (value for value in vars(kind).values() if isinstance(value, FunctionType))
    return not is_held and any(map(is_users, methods))


def _is_record(value: Any) -> bool:
    """Whether an object is only a table of fields."""
    return isinstance(value, SimpleNamespace | Namespace | BaseModel) or dataclasses.is_dataclass(
        value
    )


def _is_field(place: code_analysis.Place) -> bool:
    """Whether a place is plain data in a dict, a record or an object of the user's."""
    if place.value is MISSING:
        return isinstance(place.owner, dict)
    if isinstance(place.owner, dict):
        return not hasattr(type(place.owner), str(place.key))
    kind = place.owner if isinstance(place.owner, type) else type(place.owner)
    has_fields = _is_record(place.owner) or _is_users_class(kind) or kind is FunctionType
    return has_fields and not hasattr(type(place.value), "__get__")


def _is_bookkeeping(value: Any, field: str) -> bool:
    """Whether a field is where a torch module keeps its weights, hooks or mode."""
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(value, torch.nn.Module)
    return is_module and (field.startswith("_") or field == "training")


def _is_script(file: Path) -> bool:
    is_main = file == plugins.file_of(sys.modules.get("__main__"))
    return is_main or code_analysis.starts_training(file)


def _file_label(file: Path) -> str:
    return f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name
