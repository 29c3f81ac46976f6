"""Digest a function, class or object of the user's, with all the code and values that it uses.

A local module counts as a whole. Of a notebook or of the training script, only what is used counts,
since those also hold settings that a resume may change. Libraries, credentials, times and temporary
paths do not count. Every process and working directory gives the same digests.
"""

import dataclasses
import gc
import inspect
import json
import math
import operator
import os
import re
import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from enum import Enum
from functools import cached_property, partial
from hashlib import sha256
from itertools import islice
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from pydantic import BaseModel

from covey.run import code_analysis
from covey.runtime import credentials, plugins

_MAX_ITEMS = 2_000
"""A larger container counts as JSON data, or else by its length and an evenly spaced sample."""
_MAX_JSON_ITEMS, _MAX_ARRAY_ITEMS, _MAX_TABLE_ROWS = 2**20, 2**22, 50_000
_MAX_VALUES, _MAX_DEPTH = 200_000, 40
"""How many values are followed inside one value, and how deeply."""
_RECENT_SECONDS = 30 * 24 * 3600
"""A float this near to the present is taken for a timestamp."""
_MIN_SECRET_LENGTH = 8
"""A shorter text may equal a credential in the environment by chance."""
_TEMPORARY_NAME = re.compile(r"(?<=/)tmp[a-z0-9_]{8}(?![^/.])")
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_DESCRIPTORS = (staticmethod, classmethod, property, cached_property)
_MISSING: Any = object()


def digest(content: str | bytes) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return sha256(data).hexdigest()[:16]


class DependencyWalker:
    """Follows one function, class or object to everything that it uses. Use each walker once."""

    def __init__(self) -> None:
        self._parts: dict[str, set[str]] = defaultdict(set)
        self._files: set[Path] = set()
        self._volatile_names: set[str] = set()
        self._seen: dict[int, Any] = {}
        """The objects visited so far, by `id`. Holding each keeps its id from being reused."""
        self._pending: deque[FunctionType | type] = deque()
        self._ancestors: list[int] = []
        """The ids of the values that contain the one being described."""
        self._values_left = _MAX_VALUES
        secrets = credentials.environment_credentials()
        self._secrets = {text for text in secrets if len(text) >= _MIN_SECRET_LENGTH}

    def parts(self, root: Any) -> dict[str, set[str]]:
        """Describe `root` as sets of texts, by labels such as "helper.py" or "the value of N"."""
        text = self._text(root)
        if not isinstance(root, FunctionType | type):
            self._parts["its values"].add(text)
        elif not self._pending:
            self._parts["its code"].add(text)
        while self._pending:
            code = self._pending.popleft()
            if isinstance(code, type):
                self._add_class(code)
            else:
                self._add_function(code)
        done: set[Path] = set()
        while files := {file for file in self._files - done if not _is_script(file)}:
            done |= files
            for file in files:
                self._parts[_file_label(file)].add(code_analysis.file_source(file))
                self._files |= plugins.imported_by(file)
        return self._parts

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._parts[self._add_module(function.__globals__)].add(
            f"{code.co_name} {code_analysis.function_source(code)}"
        )
        for name in code_analysis.imports(code):
            self._files.update(plugins.find(name))
        for name, value in _defaults(function).items():
            self._add_value(name, name, value)
        for read in code_analysis.reads(code):
            self._add_read(function, read)

    def _add_read(self, function: FunctionType, read: code_analysis.Read) -> None:
        """Add a value that a function reads. For `args.sign`, `args.steps` does not count."""
        scope = function.__globals__ if read.is_global else _closure(function)
        label, value = read.variable, scope.get(read.variable, _MISSING)
        name: str | int = read.variable
        in_container = in_secret = False
        for key in read.keys:
            if isinstance(value, dict) and not hasattr(type(value), str(key)):
                label, inner = f"{label}[{key!r}]", dict.get(value, key, _MISSING)
            elif isinstance(key, str) and _has_plain_attribute(value, key):
                label, inner = f"{label}.{key}", _attribute(value, key)
            else:
                break
            if isinstance(value, ModuleType):
                self._add_module(vars(value))
            in_secret = in_secret or credentials.is_clear_credential(name)
            in_container, name, value = _is_data_dict(value), key, inner
        if isinstance(value, ModuleType):
            self._parts[self._add_module(function.__globals__)].add(f"{label} {self._text(value)}")
        elif value is not _MISSING and (callable(value) or not in_secret):
            self._add_value(label, name, value, in_container)

    def _add_class(self, kind: type) -> None:
        part = self._add_module(_globals_of(kind))
        self._parts[part].add(f"class {kind.__name__} {self._texts(kind.__bases__)}")
        for name, value in vars(kind).items():
            if isinstance(value, (FunctionType, *_DESCRIPTORS)):
                self._parts[part].add(f"{kind.__name__}.{name} {self._text(value)}")
            elif not (name.startswith("_") and name.endswith("_")) and name != "_abc_impl":
                self._add_value(f"{kind.__name__}.{name}", name, value)

    def _add_value(self, label: str, name: Any, value: Any, in_container: bool = False) -> None:
        if name in ("__file__", "__name__"):
            return
        if (text := self._named_text(name, value, in_container)) is not None:
            self._parts[f"the value of {label}"].add(digest(text))

    def _add_module(self, namespace: Mapping[str, Any]) -> str:
        """Add the module with these globals, and return the label for the code that it holds."""
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            self._volatile_names |= code_analysis.volatile_names(namespace)
        file = plugins.file_of(SimpleNamespace(__file__=namespace.get("__file__")))
        if file is None or _is_script(file):
            return "its code"
        self._files.add(file)
        return _file_label(file)

    def _named_text(self, name: Any, value: Any, in_container: bool = False) -> str | None:
        """The text of a named value, or None for a credential or a volatile value."""
        is_code = callable(value) or isinstance(value, ModuleType)
        if not is_code and credentials.is_clear_credential(name):
            return None
        if name in self._volatile_names and _is_scalar(value):
            return None
        if not in_container and isinstance(value, str) and value in self._secrets:
            return None
        return self._text(value)

    def _items_text(self, items: Iterable[tuple[Any, Any]], in_container: bool = False) -> str:
        texts = ((name, self._named_text(name, value, in_container)) for name, value in items)
        return digest(repr(sorted((self._text(k), text) for k, text in texts if text is not None)))

    def _texts(self, values: Iterable[Any]) -> list[str]:
        return [self._text(value) for value in values]

    def _text(self, value: Any) -> str:
        """A value as text. A function or class in it is only named, and is queued to be added."""
        self._values_left = self._values_left - 1 if self._ancestors else _MAX_VALUES
        if not isinstance(value, Enum) and (text := _leaf_text(value)) is not None:
            return text
        is_too_big = len(self._ancestors) > _MAX_DEPTH or self._values_left < 0
        if is_too_big or id(value) in self._ancestors:
            return type(value).__name__
        self._ancestors.append(id(value))
        text = self._code_text(value) or self._container_text(value) or self._instance_text(value)
        self._ancestors.pop()
        return text

    def _code_text(self, value: Any) -> str | None:
        """The text of a module, a class or any kind of function. None for other values."""
        if isinstance(value, ModuleType):
            return self._add_module(vars(value)) if plugins.file_of(value) else value.__name__
        if isinstance(value, type):
            if _is_users_class(value):
                self._queue(value)
            return value.__name__
        if isinstance(value, FunctionType):
            return self._function_text(value)
        if isinstance(value, partial):
            parts = self._texts([value.func, *value.args])
            return f"{parts} {self._items_text(value.keywords.items())}"
        if isinstance(value, MethodType):
            return f"{self._texts([value.__func__, value.__self__])}"
        if isinstance(value, BuiltinMethodType):
            return f"{value.__name__} {self._texts([value.__self__])}"
        if isinstance(value, _GETTERS):
            return f"{type(value).__name__} {self._texts(value.__reduce__())}"
        if isinstance(value, _DESCRIPTORS):
            holders = (name for name in ("__func__", "fget", "func") if hasattr(value, name))
            return self._text(getattr(value, next(holders)))
        return None

    def _function_text(self, function: FunctionType) -> str:
        if _is_users_function(function):
            self._add_module(function.__globals__)
            self._queue(function)
            # Two closures of one function differ only in their cells, as two lambdas do in code.
            body = digest(code_analysis.function_source(function.__code__))
            is_lambda = function.__name__ == "<lambda>"
            return f"{body if is_lambda else function.__name__} {self._closure_text(function)}"
        if wrapped := vars(function).get("__wrapped__"):
            return self._text(wrapped)
        return f"{function.__name__} {self._closure_text(function)}"

    def _closure_text(self, function: FunctionType) -> str:
        """A digest of the scalars and functions that a factory or a decorator has bound."""
        texts = [
            self._named_text(name, value)
            for name, value in _closure(function).items()
            if _is_scalar(value) or isinstance(value, FunctionType)
        ]
        return digest(repr(texts))

    def _queue(self, code: FunctionType | type) -> None:
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            self._pending.append(code)

    def _container_text(self, value: Any) -> str | None:
        """The text of a dict, sequence or set. None for other values."""
        if not isinstance(value, dict | MappingProxyType | list | tuple | deque | set | frozenset):
            return None
        kind = self._text(type(value))
        stride = len(value) // _MAX_ITEMS + 1
        if isinstance(value, defaultdict):
            kind += self._text(value.default_factory)
        if stride > 1 and (text := _json_text(value)):
            return f"{kind} {text}"
        if isinstance(value, set | frozenset):  # Its order follows the hash seed.
            return f"{kind} {digest(repr(sorted(self._texts(value))))}"
        if isinstance(value, Mapping):
            items = list(value.items())[::stride]
            return f"{kind} {self._items_text(items, _is_data_dict(value))}"
        sample = self._texts(islice(value, 0, None, stride))
        return f"{kind} {len(value)} {digest(repr(sample))}"

    def _instance_text(self, value: Any) -> str:
        """An object's class and fields. A library's object counts only by its type.

        The exception is a callable that wraps functions of the user's, which count too.
        """
        kind = type(value)
        if isinstance(value, Enum):
            return f"{self._text(kind)}.{value.name} {self._text(value.value)}"
        wrapped = _attribute(value, "__wrapped__")
        if wrapped is not _MISSING and not _is_users_class(kind):
            return self._text(wrapped)
        name = self._text(kind)
        if not (_is_users_class(kind) or _is_record(value)):
            if not callable(value):
                return f"{name} []"
            held = [*gc.get_referents(value), *getattr(value, "__dict__", {}).values()]
            functions = [f for f in held if isinstance(f, FunctionType) and _is_users_function(f)]
            return f"{name} {sorted(set(self._texts(functions)))}"
        if _is_users_class(kind):
            self._add_module(_globals_of(kind))
        slots = [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())]
        fields = [
            (field, _attribute(value, field))
            for field in (*getattr(value, "__dict__", ()), *slots)
            if not isinstance(_attribute(kind, field), cached_property)
            if not (field.startswith("__") or _is_torch_state(value, field))
        ]
        return f"{name} {self._items_text((k, v) for k, v in fields if v is not _MISSING)}"


def _is_users_class(kind: type) -> bool:
    if kind.__module__ == "__main__" or plugins.file_of(sys.modules.get(kind.__module__)):
        return True
    # A class that `exec` made belongs to no module that holds it.
    is_held = kind.__qualname__.partition(".")[0] in _globals_of(kind)
    methods = (value for value in vars(kind).values() if isinstance(value, FunctionType))
    return not is_held and any(map(_is_users_function, methods))


def _is_record(value: Any) -> bool:
    """Whether an object is only a set of named fields."""
    is_dataclass = dataclasses.is_dataclass(value)
    return is_dataclass or isinstance(value, SimpleNamespace | Namespace | BaseModel)


def _is_data_dict(value: Any) -> bool:
    """Whether a value is a dict, and not a module's table of global variables."""
    return isinstance(value, dict) and "__builtins__" not in value


def _has_plain_attribute(owner: Any, name: str) -> bool:
    """Whether `owner.name` can count without the rest of `owner`, as a method could not."""
    if isinstance(owner, ModuleType):
        return bool(plugins.file_of(owner)) or not hasattr(owner, "__file__")
    kind = owner if isinstance(owner, type) else type(owner)
    if isinstance(owner, dict) or (value := _attribute(owner, name)) is _MISSING:
        return False
    has_fields = _is_record(owner) or _is_users_class(kind) or kind is FunctionType
    return has_fields and not hasattr(type(value), "__get__")


def _is_torch_state(value: Any, field: str) -> bool:
    """Whether a field is where a torch module keeps its weights, hooks or mode."""
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(value, torch.nn.Module)
    return is_module and (field.startswith("_") or field == "training")


def _is_script(file: Path) -> bool:
    """Whether a file is the training script, of which only the code in use counts."""
    is_main = file == plugins.file_of(sys.modules.get("__main__"))
    return is_main or code_analysis.calls_train(plugins.read(file))


def _file_label(file: Path) -> str:
    return f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | Number | PurePath | date | None)


def _leaf_text(value: Any) -> str | None:
    """The text of a number, string, path, date, pattern or array. None for other values."""
    if isinstance(value, str | PurePath):
        return _string_text(str(value))
    if isinstance(value, bytes | bytearray):
        return digest(bytes(value))
    if isinstance(value, float) and abs(value - time.time()) < _RECENT_SECONDS:
        return "a time"
    if isinstance(value, datetime) and value.microsecond:
        return "a time"
    if isinstance(value, int):
        return f"{value:x}" if value.bit_length() > 64 else repr(value)
    if isinstance(value, Number | range | slice | date | timedelta | None):
        return str(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, Template):
        return repr(value.template)
    return _array_text(value)


def _json_text(container: Any) -> str | None:
    """A quick digest of a large container of JSON data, or None. A huge one is sampled."""
    try:
        if isinstance(container, set | frozenset):
            items = sorted(container)
        else:
            items = list(sorted(container.items()) if isinstance(container, dict) else container)
        sample = json.dumps(items[:: len(items) // _MAX_JSON_ITEMS + 1], sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        return None
    return f"{len(items)} {digest(sample)}"


def _string_text(text: str) -> str:
    """A string as text. A path in the working directory is made relative, so a project can move."""
    if text.startswith(os.sep):
        if (path := PurePath(text)).is_relative_to(Path.cwd()):
            return f"the path {path.relative_to(Path.cwd())}"
        if path.is_relative_to(tempfile.gettempdir()):
            text = _TEMPORARY_NAME.sub("*", text)
    return repr(credentials.without_url_credentials(text))


def _array_text(value: Any) -> str | None:
    """The shape and a digest of a table, array or tensor, or None. A huge one is sampled."""
    numpy, torch, pandas = map(sys.modules.get, ("numpy", "torch", "pandas"))
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return digest(value.iloc[:: len(value) // _MAX_TABLE_ROWS + 1].to_csv()) + str(value.shape)
    is_tensor = torch and isinstance(value, torch.Tensor)
    if not (is_tensor or (numpy and isinstance(value, numpy.ndarray | numpy.generic))):
        return None
    if is_tensor and (value.is_meta or value.is_sparse):
        return None
    sample = value.reshape(-1)[:: math.prod(value.shape) // _MAX_ARRAY_ITEMS + 1]
    if is_tensor:
        sample = sample.detach().cpu().double().numpy()
    if sample.dtype.hasobject:
        data = repr([_leaf_text(item) for item in sample]).encode()
    else:
        data = sample.tobytes()
    return f"{tuple(value.shape)} {digest(data)}"


def _is_users_function(function: FunctionType) -> bool:
    """Whether a function is not a library's. One from a notebook or `exec` has no file."""
    file = function.__globals__.get("__file__")
    return function.__globals__.get("__name__") == "__main__" or not file or plugins.is_local(file)


def _defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_position = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(by_position) | (function.__kwdefaults__ or {})


def _closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            variables[name] = cell.cell_contents
    return variables


def _attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored, or `_MISSING`. No property or `__getattr__` runs."""
    if name == "__class__":
        return owner if isinstance(owner, type) else type(owner)
    value = inspect.getattr_static(owner, name, _MISSING)
    if isinstance(value, MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, name, _MISSING)
    return value


def _globals_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})
