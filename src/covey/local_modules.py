"""Find the user's own Python files, and the files that they import, without running any."""

import ast
import inspect
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        str(Path(__file__).parent),
    )
]


@lru_cache(maxsize=4096)
def is_local(file: str | Path) -> bool:
    """Whether a file is outside the standard library, the installed packages and covey."""
    path = Path(file).resolve()
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not (is_installed or any(map(path.is_relative_to, _LIBRARIES)))


def file_of(module: object) -> Path | None:
    """The source file of a local module."""
    file = inspect.getattr_static(module, "__file__", None)  # A lazy module stays unloaded.
    is_source = isinstance(file, str) and file.endswith(".py") and is_local(file)
    return Path(file).resolve() if is_source else None


def read(file: Path) -> bytes:
    """A file's content, or nothing if it has been deleted since it was imported."""
    return file.read_bytes() if file.is_file() else b""


@lru_cache(maxsize=512)
def parse(source: bytes | str) -> ast.Module:
    """The syntax tree, which callers share. It is empty if the source has a syntax error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def find(name: str, folder: Path | None = None) -> list[Path]:
    """The local files that `import name` runs: its packages' and its own. `folder` comes first."""
    top, *rest = name.split(".")
    if not top or top == "__main__":
        return []
    if top in sys.modules:
        spec = getattr(sys.modules[top], "__spec__", None)
    else:
        spec = PathFinder.find_spec(top, [str(folder)] if folder else [])
        if spec is None or spec.origin is None:
            spec = find_spec(top) or spec
    if spec is None:
        return []
    files = [Path(spec.origin)] if spec.origin else []
    for package in spec.submodule_search_locations or ():
        files += _below(Path(package), rest)
    return [file.resolve() for file in files if file.suffix == ".py" and is_local(file)]


def imported_by(file: Path) -> set[Path]:
    """The local files that a file imports directly, also inside its functions."""
    files: set[Path] = set()
    for level, name in _imports(read(file)):
        if not level:
            files.update(find(name, file.parent))
        elif level <= len(file.parents):
            files.update(_below(file.parents[level - 1], name.split(".")))
    return files


def with_imports(files: Iterable[Path]) -> set[Path]:
    """The files, and all local files that they import, directly or not."""
    found, waiting = set(), set(files)
    while waiting:
        found.add(file := waiting.pop())
        waiting |= imported_by(file) - found
    return found


@lru_cache(maxsize=512)
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each import's number of leading dots, and a dotted name whose end may be no module."""
    names = []
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.Import):
            names += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            names += [(node.level, prefix + alias.name) for alias in node.names]
    return names


def _below(package: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        package /= part
        yield from filter(Path.is_file, (package / "__init__.py", package.with_suffix(".py")))
