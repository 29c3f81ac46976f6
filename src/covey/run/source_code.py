"""The user's source code in a normal form: no comments, layout, docstrings or credentials."""

import ast
import copy
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from covey import local_modules
from covey.masking import MARK, without_url_credentials
from covey.run import bytecode
from covey.run.credentials import is_clear_credential

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_VOLATILE = re.compile(
    r"\b((time|monotonic|perf_counter)(_ns)?\(\)|(now|utcnow|today|strftime)\("
    r"|mk[ds]temp|gettempdir|\w*Temporary(File|Directory)|uuid[14]|getpid|gethostname|cpu_count"
    r"|getsockname|server_(port|address))"
)


def of_file(file: Path) -> str:
    return _normal(local_modules.parse(local_modules.read(file)))


def of_function(code: CodeType) -> str:
    """A function's source if its file still holds that very code, and otherwise its bytecode."""
    listing = bytecode.listing(code)
    node = _functions(local_modules.read(Path(code.co_filename))).get(listing)
    return _normal(node) if node else listing


def starts_training(file: Path) -> bool:
    """Whether a file calls `covey.train`, and so holds settings that a resume may change."""
    return _starts_training(local_modules.read(file))


def volatile_names(namespace: Mapping[str, Any]) -> set[str]:
    """The names to which a module assigns a time, a temporary path, a port or the like."""
    sources: list[str | bytes] = []
    if isinstance(file := namespace.get("__file__"), str):
        sources = [local_modules.read(Path(file))]
    elif isinstance(cells := namespace.get("_ih"), list):  # IPython's history
        sources = cells
    elif namespace.get("__name__") == "__main__" and "-c" in sys.orig_argv[:-1]:
        sources = [sys.orig_argv[sys.orig_argv.index("-c") + 1]]
    return {name for source in sources for name in _volatile_names(source)}


@lru_cache(maxsize=512)
def _starts_training(source: bytes) -> bool:
    nodes = list(ast.walk(local_modules.parse(source)))
    imported = (n.names for n in nodes if isinstance(n, ast.ImportFrom) and n.module == "covey")
    return any(alias.name == "train" for names in imported for alias in names) or any(
        isinstance(node, ast.Attribute)
        and (getattr(node.value, "id", None), node.attr) == ("covey", "train")
        for node in nodes
    )


@lru_cache(maxsize=512)
def _volatile_names(source: str | bytes) -> set[str]:
    names: set[str] = set()
    bindings = sorted(_bindings(local_modules.parse(source)), key=lambda pair: pair[1].lineno)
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
    tree = local_modules.parse(source)
    nodes = [node for node in ast.walk(tree) if isinstance(node, _Function)]
    with warnings.catch_warnings(action="ignore"):
        module = compile(tree, "", "exec", dont_inherit=True)
    found = {}
    for code in bytecode.nested(module):
        if matches := [node for node in nodes if _defines(node, code)]:
            found[bytecode.listing(code)] = matches[-1]  # Of nested lambdas, the innermost.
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
