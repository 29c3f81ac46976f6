"""Find the values that a function of the user's reads, without running any code."""

import ast
import copy
import dis
import inspect
import json
import math
import os
import re
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import lru_cache
from hashlib import scrypt, sha256
from numbers import Number
from pathlib import Path, PurePath
from string import Template
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from covey.run.credentials import is_clear_credential, is_credential
from covey.runtime import plugins
from covey.runtime.masking import MARK, without_url_credentials
from covey.runtime.plugins import is_local

# The content of numbers, texts, paths and arrays, as text that any process gives alike.


_ARRAY_ITEMS = 2**22
_CONTAINER_ITEMS = 2**20
_RECENT_SECONDS = 30 * 24 * 3600
_SHORTEST_VARIABLE = 8
_RANDOM_NAME = re.compile(r"(?<=/)tmp[a-z0-9_]{8}(?![^/.])")
"""A name that `tempfile` makes up."""


def digest(content: str | bytes) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return sha256(data).hexdigest()[:16]


@lru_cache(maxsize=1024)
def slow_digest(fast_digest: str) -> str:
    """The digest to store. It may cover a weak password, so each guess has to be costly."""
    return scrypt(fast_digest.encode(), salt=b"covey", n=2**13, r=8, p=1, dklen=8).hex()


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | Number | PurePath | date | None)


def content(value: Any) -> str | None:
    """None for a value that is made of other values, or has no content that lasts."""
    if isinstance(value, str | PurePath):
        return _text(str(value))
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
    return _array(value)


def large_content(container: Any) -> str | None:
    """A quick digest of a container of JSON data, or None. A huge container is sampled."""
    try:
        if isinstance(container, set | frozenset):
            items = sorted(container)
        else:
            items = list(sorted(container.items()) if isinstance(container, dict) else container)
        sample = json.dumps(items[:: len(items) // _CONTAINER_ITEMS + 1], sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        return None
    return f"{len(items)} {digest(sample)}"


def is_environment_credential(value: Any) -> bool:
    """Whether a text is a credential from the environment. A short one may match by chance."""
    # `PWD` holds a path.
    if not isinstance(value, str) or len(value) < _SHORTEST_VARIABLE or value.startswith(os.sep):
        return False
    return any(text == value and is_credential(name) for name, text in os.environ.items())


def _text(text: str) -> str:
    """A path in the working directory counts as relative, so that a project can move."""
    if text.startswith(os.sep):
        if (path := PurePath(text)).is_relative_to(Path.cwd()):
            return f"the path {path.relative_to(Path.cwd())}"
        if path.is_relative_to(tempfile.gettempdir()):
            text = _RANDOM_NAME.sub("*", text)
    return repr(without_url_credentials(text))


def _array(value: Any) -> str | None:
    """A huge array counts by its shape and an evenly spaced sample."""
    numpy, torch, pandas = map(sys.modules.get, ("numpy", "torch", "pandas"))
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        return digest(value.iloc[:: len(value) // 50_000 + 1].to_csv()) + str(value.shape)
    is_tensor = torch and isinstance(value, torch.Tensor)
    if not (is_tensor or (numpy and isinstance(value, numpy.ndarray | numpy.generic))):
        return None
    if is_tensor and (value.is_meta or value.is_sparse):
        return None
    sample = value.reshape(-1)[:: math.prod(value.shape) // _ARRAY_ITEMS + 1]
    if is_tensor:
        sample = sample.detach().cpu().double().numpy()
    if sample.dtype.hasobject:
        data = repr([content(item) for item in sample]).encode()
    else:
        data = sample.tobytes()
    return f"{tuple(value.shape)} {digest(data)}"


# What a compiled function reads and imports. It needs no source file.


_VARIABLES = ("GLOBAL", "NAME", "DEREF")
_PADDING = ("NOP", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "PRECALL")


@dataclass(frozen=True)
class Access:
    """One use of a variable, such as `config.limits["long"]`."""

    variable: str
    is_global: bool
    keys: tuple[str | int, ...] = ()
    """The attributes and constant subscripts that follow the variable."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def imports(code: CodeType) -> Iterator[str]:
    """The dotted names that a function's own `import` statements name."""
    module = ""
    for inner in nested(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname == "IMPORT_NAME":
                yield (module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                yield f"{module}.{instruction.argval}"


def bytecode_listing(code: CodeType) -> str:
    """The instructions as text, without line numbers, file names or docstrings."""
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    lines = [repr((code.co_varnames, code.co_argcount, code.co_kwonlyargcount))]
    for instruction in instructions:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            value = sum(other.offset < value for other in instructions)
        elif instruction.opcode in dis.hasconst and instruction.arg is not None:
            value = code.co_consts[instruction.arg]
        if isinstance(value, CodeType):
            value = bytecode_listing(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        lines.append(f"{instruction.opname} {value!r}")
    return "\n".join(lines)


@lru_cache(maxsize=1024)
def accesses(code: CodeType) -> list[Access]:
    """Every use of a variable in a function."""
    found = []
    for inner in nested(code):
        own = _accesses(inner)
        outer = {*inner.co_freevars} if inner is not code else None
        found += [each for each in own if outer is None or each.is_global or each.variable in outer]
    return found


def _accesses(code: CodeType) -> list[Access]:
    instructions = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    # The instructions of `a.b[c].d(e)` that act on `a` all start where `a` does in the source.
    chains = defaultdict(list)
    for index, instruction in enumerate(instructions):
        chains[_span(instruction)[0]].append(index)
    found = []
    for index, instruction in enumerate(instructions):
        verb, _, kind = instruction.opname.partition("_")
        if verb == "LOAD" and kind.startswith(_VARIABLES):
            chain = [later for later in chains[_span(instruction)[0]] if later > index]
            keys = tuple(_keys(instructions, chain, index))
            found.append(Access(instruction.argval, kind in ("GLOBAL", "NAME"), keys))
    return found


def _keys(instructions: list[dis.Instruction], chain: list[int], last: int) -> Iterator[str | int]:
    """The attributes and constant subscripts that follow the variable loaded at `last`."""
    for index in chain:
        name, key = instructions[index].opname, instructions[index].argval
        if name.startswith(("CALL", "STORE", "DELETE")):
            return
        if name.endswith(("SUBSCR", "_SLICE")) or instructions[index].argrepr == "[]":
            key = _constant(instructions[last + 1 : index])
        elif not name.endswith(("_ATTR", "_METHOD")):
            continue
        elif key == "get" and instructions[index + 2].opname != "LOAD_ATTR":
            key = _constant(instructions[index + 1 : index + 2])
        if key is None:
            return
        yield key
        last = index


def _constant(instructions: list[dis.Instruction]) -> str | int | None:
    """The text or number that the instructions load, if that is all they do."""
    match [each for each in instructions if each.opname != "COPY"]:
        case [only] if only.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return only.argval if isinstance(only.argval, str | int) else None
    return None


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (each or 0 for each in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)


# The user's source code in a normal form: no comments, layout, docstrings or credentials.


_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_VOLATILE = re.compile(
    r"\b((time|monotonic|perf_counter)(_ns)?\(\)|(now|utcnow|today|strftime)\("
    r"|mk[ds]temp|gettempdir|\w*Temporary(File|Directory)|uuid[14]|getpid|gethostname|cpu_count"
    r"|getsockname|server_(port|address))"
)


def of_file(file: Path) -> str:
    return _normal(plugins.parse(plugins.read(file)))


def of_function(code: CodeType) -> str:
    """A function's source if its file still holds that very code, and otherwise its bytecode."""
    listing = bytecode_listing(code)
    node = _functions(plugins.read(Path(code.co_filename))).get(listing)
    return _normal(node) if node else listing


def starts_training(file: Path) -> bool:
    """Whether a file calls `covey.train`, and so holds settings that a resume may change."""
    return _starts_training(plugins.read(file))


def volatile_names(namespace: Mapping[str, Any]) -> set[str]:
    """The names to which a module assigns a time, a temporary path, a port or the like."""
    sources: list[str | bytes] = []
    if isinstance(file := namespace.get("__file__"), str):
        sources = [plugins.read(Path(file))]
    elif isinstance(cells := namespace.get("_ih"), list):  # IPython's history
        sources = cells
    elif namespace.get("__name__") == "__main__" and "-c" in sys.orig_argv[:-1]:
        sources = [sys.orig_argv[sys.orig_argv.index("-c") + 1]]
    return {name for source in sources for name in _volatile_names(source)}


@lru_cache(maxsize=512)
def _starts_training(source: bytes) -> bool:
    nodes = list(ast.walk(plugins.parse(source)))
    imported = (n.names for n in nodes if isinstance(n, ast.ImportFrom) and n.module == "covey")
    return any(alias.name == "train" for names in imported for alias in names) or any(
        isinstance(node, ast.Attribute)
        and (getattr(node.value, "id", None), node.attr) == ("covey", "train")
        for node in nodes
    )


@lru_cache(maxsize=512)
def _volatile_names(source: str | bytes) -> set[str]:
    names: set[str] = set()
    bindings = sorted(_bindings(plugins.parse(source)), key=lambda pair: pair[1].lineno)
    for name, value in bindings:
        if isinstance(value, ast.Constant | ast.Lambda | ast.Dict | ast.List):
            continue
        # A path or a URL that is built from a volatile value is volatile too.
        parts = ast.walk(value) if isinstance(value, ast.BinOp | ast.JoinedStr) else [value]
        is_derived = any(getattr(part, "id", None) in names for part in parts)
        if is_derived or _VOLATILE.search(ast.unparse(value)):
            names.add(name)
    return names


def _bindings(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Each expression that is given a name: by assignment, keyword, default or a dict's key."""
    for node in ast.walk(tree):
        pairs: list[tuple[Any, ast.expr | None]] = []
        if isinstance(node, ast.Assign):
            pairs = [(target, node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign):
            pairs = [(node.target, node.value)]
        elif isinstance(node, ast.keyword):
            pairs = [(node, node.value)]
        elif isinstance(node, ast.Dict):
            pairs = list(zip(node.keys, node.values, strict=True))
        elif isinstance(node, ast.arguments):
            pairs = list(zip(reversed(node.args), reversed(node.defaults), strict=False))
            pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
        for target, value in pairs:
            target = target.slice if isinstance(target, ast.Subscript) else target
            names = (getattr(target, field, None) for field in ("id", "attr", "arg", "value"))
            if value and isinstance(name := next(filter(None, names), None), str):
                yield name, value


@lru_cache(maxsize=512)
def _normal(original: ast.AST) -> str:
    tree = copy.deepcopy(original)
    if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
        tree.decorator_list = []  # What a decorator returns is followed as a value.
    for name, value in _bindings(tree):
        for text in _texts(value) if is_clear_credential(name) else ():
            # `token = "yes"` is ordinary code, whereas a real token has digits.
            if name != "token" or re.search(r"\d", str(text.value)):
                text.value = MARK
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = without_url_credentials(node.value)
        elif isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not (isinstance(line, ast.Expr) and _texts(line))]
    return ast.unparse(tree)


def _texts(node: ast.AST | None) -> list[ast.Constant]:
    """The literal texts that an expression consists of."""
    if isinstance(node, ast.Constant):
        return [node] if isinstance(node.value, str) else []
    if isinstance(node, ast.Expr):
        return _texts(node.value)
    parts = node.values if isinstance(node, ast.Dict) else getattr(node, "elts", [])
    return [text for part in parts for text in _texts(part)]


@lru_cache(maxsize=128)
def _functions(source: bytes) -> dict[str, _Function]:
    """Each function of a file, by the listing of its bytecode."""
    tree = plugins.parse(source)
    nodes = [node for node in ast.walk(tree) if isinstance(node, _Function)]
    with warnings.catch_warnings(action="ignore"):
        module = compile(tree, "", "exec", dont_inherit=True)
    found = {}
    for code in nested(module):
        if matches := [node for node in nodes if _defines(node, code)]:
            found[bytecode_listing(code)] = matches[-1]  # Of nested lambdas, the innermost.
    return found


def _defines(node: _Function, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first = min(each.lineno for each in (node, *node.decorator_list))
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    start = node.body.lineno, node.body.col_offset
    end = node.body.end_lineno, node.body.end_col_offset
    return any(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    )


# Find the values that a function of the user's reads, without running any code.


MISSING: Any = object()


class Place(NamedTuple):
    """Where a value is kept: in a namespace, a closure cell, an object or a container."""

    owner: Any
    key: Any
    value: Any
    name: str
    """As the code spells it, such as `config.sign`."""


def is_users(function: FunctionType) -> bool:
    """Whether a function is the user's own. One from a notebook or `exec` has no file."""
    file = function.__globals__.get("__file__")
    return function.__globals__.get("__name__") == "__main__" or not file or is_local(file)


def defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    by_position = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(by_position) | (function.__kwdefaults__ or {})


def places(function: FunctionType, access: Access) -> Iterator[Place]:
    """The variable's place, then each key's, as far as they lead without running code."""
    name, free = access.variable, function.__code__.co_freevars
    if access.is_global:
        place = Place(function.__globals__, name, function.__globals__.get(name, MISSING), name)
    else:
        cell = (function.__closure__ or ())[free.index(name)]
        place = Place(cell, name, MISSING, name)
        with suppress(ValueError):  # The cell is still empty.
            place = Place(cell, name, cell.cell_contents, name)
    yield place
    for key in access.keys:
        if (owner := place.value) is MISSING:
            return
        if isinstance(owner, dict) and not hasattr(type(owner), str(key)):
            place = Place(owner, key, dict.get(owner, key, MISSING), f"{place.name}[{key!r}]")
        elif isinstance(key, str):
            place = Place(owner, key, attribute(owner, key), f"{place.name}.{key}")
        else:
            return
        yield place


def attribute(owner: Any, name: str) -> Any:
    """An attribute as it is stored: no property or `__getattr__` runs."""
    if name == "__class__":
        return owner if isinstance(owner, type) else type(owner)
    value = inspect.getattr_static(owner, name, MISSING)
    if isinstance(value, MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, name, MISSING)
    return value
