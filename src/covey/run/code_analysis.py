"""Static analysis of the user's code: its normalised source, and the variables that it reads.

Nothing here runs that code. Functions are analysed from their bytecode, since one from a notebook
has no source file.
"""

import ast
import copy
import dis
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from covey.runtime import plugins
from covey.runtime.credentials import MARK, is_clear_credential, without_url_credentials

_PADDING = ("NOP", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "PRECALL")
_VOLATILE = re.compile(
    r"\b((time|monotonic|perf_counter)(_ns)?\(\)|(now|utcnow|today|strftime)\("
    r"|mk[ds]temp|gettempdir|\w*Temporary(File|Directory)|uuid[14]|getpid|gethostname|cpu_count"
    r"|getsockname|server_(port|address))"
)
"""Calls whose result differs from one process to the next."""

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Read(NamedTuple):
    """One read of a global or closure variable, such as `config.limits["long"]`."""

    variable: str
    is_global: bool
    keys: tuple[str | int, ...]
    """The attributes and constant subscripts that follow the variable."""


@lru_cache(maxsize=1024)
def reads(code: CodeType) -> list[Read]:
    """Every read of a global or closure variable in a function and in those nested inside it."""
    found = []
    for inner in _nested(code):
        instructions = [i for i in _instructions(inner) if i.opname != "COPY"]
        for index, instruction in enumerate(instructions):
            name, is_global = instruction.argval, instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            is_cell = instruction.opname == "LOAD_DEREF"
            if is_global or (is_cell and name in code.co_freevars and name in inner.co_freevars):
                found.append(Read(name, is_global, tuple(_keys(instructions[index + 1 :]))))
    return found


def imports(code: CodeType) -> Iterator[str]:
    """The dotted names that the `import` statements inside a function name."""
    module = ""
    for inner in _nested(code):
        for instruction in _instructions(inner):
            if instruction.opname == "IMPORT_NAME":
                yield (module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                yield f"{module}.{instruction.argval}"


def file_source(file: Path) -> str:
    """A file's normalised source."""
    return _normalised(plugins.parse(plugins.read(file)))


def function_source(code: CodeType) -> str:
    """A function's normalised source or, if no file still holds that code, its bytecode as text."""
    listing = _bytecode_listing(code)
    node = _functions_by_bytecode(plugins.read(Path(code.co_filename))).get(listing)
    return _normalised(node) if node else listing


@lru_cache(maxsize=512)
def calls_train(source: bytes) -> bool:
    """Whether a file's source uses `covey.train`, which makes the file a training script."""
    for node in ast.walk(plugins.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="covey"), attr="train"):
                return True
            case ast.ImportFrom(module="covey") if any(n.name == "train" for n in node.names):
                return True
    return False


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
    """Each name and its expression, from assignments, keywords, defaults and dict keys."""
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
def _normalised(original: ast.AST) -> str:
    """Source text without comments, layout, docstrings or credentials."""
    tree = copy.deepcopy(original)
    if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef):
        tree.decorator_list = []  # What a decorator returns is followed as a value.
    for name, value in _bindings(tree):
        if not is_clear_credential(name):
            continue
        for text in _string_literals(value):
            # `token = "yes"` is ordinary code, whereas a real token has digits.
            if name != "token" or re.search(r"\d", str(text.value)):
                text.value = MARK
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = without_url_credentials(node.value)
        elif isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                line for line in body if not (isinstance(line, ast.Expr) and _string_literals(line))
            ]
    return ast.unparse(tree)


def _string_literals(node: ast.AST | None) -> list[ast.Constant]:
    """The string literals of an expression that is a literal, or a container of literals."""
    if isinstance(node, ast.Constant):
        return [node] if isinstance(node.value, str) else []
    if isinstance(node, ast.Expr):
        return _string_literals(node.value)
    parts = node.values if isinstance(node, ast.Dict) else getattr(node, "elts", [])
    return [text for part in parts for text in _string_literals(part)]


@lru_cache(maxsize=128)
def _functions_by_bytecode(source: bytes) -> dict[str, _Function]:
    """The syntax tree of each function in a file, by the listing of its bytecode."""
    tree = plugins.parse(source)
    nodes = [node for node in ast.walk(tree) if isinstance(node, _Function)]
    with warnings.catch_warnings(action="ignore"):
        module = compile(tree, "", "exec", dont_inherit=True)
    found = {}
    for code in _nested(module):
        if matches := [node for node in nodes if _defines(node, code)]:
            found[_bytecode_listing(code)] = matches[-1]  # Of nested lambdas, the innermost.
    return found


def _defines(node: _Function, code: CodeType) -> bool:
    """Whether a definition compiles to this code object. Lambdas on one line differ by column."""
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


def _keys(following: list[dis.Instruction]) -> Iterator[str | int]:
    """The chain of `.name`, `["key"]` and `.get("key")` with which these instructions begin."""
    match following:
        case [attribute, key, *rest] if attribute.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if attribute.argval != "get" or key.opname == "LOAD_ATTR":
                yield attribute.argval
                yield from _keys([key, *rest])
            # In `.get("a" + b)`, a later instruction starts at the constant, which is then no key.
            elif _is_key(key) and _start(key) not in map(_start, rest):
                yield key.argval
        case [key, use, *rest] if _is_key(key):
            if use.opname == "BINARY_SUBSCR" or use.argrepr == "[]":
                yield key.argval
                yield from _keys(rest)


def _is_key(instruction: dis.Instruction) -> bool:
    is_constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_constant and isinstance(instruction.argval, str | int)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else None


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in _PADDING]


def _bytecode_listing(code: CodeType) -> str:
    """The instructions as text, without line numbers, file names or docstrings."""
    instructions = _instructions(code)
    lines = [repr((code.co_varnames, code.co_argcount, code.co_kwonlyargcount))]
    for instruction in instructions:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            value = sum(other.offset < value for other in instructions)
        elif instruction.opcode in dis.hasconst and instruction.arg is not None:
            value = code.co_consts[instruction.arg]
        if isinstance(value, CodeType):
            value = _bytecode_listing(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        lines.append(f"{instruction.opname} {value!r}")
    return "\n".join(lines)


def _nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
