"""Load the user's code from `file.py:name`, call it, and explain its errors.

covey offers a set of named values to each reward, environment, turn scheduler and custom loss. The
function chooses among them by naming its parameters, or takes them all with `**kwargs`.

A *local* file is one outside the standard library, the installed packages and covey. Imports are
found by parsing, without running anything, so that an edited file is loaded again, and so that a
run's identity can include the code.
"""

import ast
import importlib
import inspect
import site
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import cache_from_source, find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from traceback import StackSummary, TracebackException
from types import ModuleType
from typing import Any, NamedTuple, Self

from covey.errors import InputError, suggest
from covey.runtime.credentials import masked
from covey.seeds import derive

_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        str(Path(__file__).parents[1]),
    )
]
_MACHINERY = (Path(__file__).parents[1], Path(importlib.__file__).parent)

_loaded: dict[Path, ModuleType] = {}
"""The module of each file that a `file.py:name` has named."""
_contents: dict[Path, bytes] = {}
"""The content of each user file, and of its local imports, when it was last loaded."""


def load(spec: str, what: str) -> Any:
    """Import `file.py:name` or `package.module:name`. `what` names the setting in errors."""
    place, _, name = spec.rpartition(":")
    is_file = place.endswith(".py")
    if not name or not (is_file or all(map(str.isidentifier, place.split(".")))):
        raise InputError(f"{what}: write {spec!r} as file.py:name or package.module:name.")
    path = _existing(place, what) if is_file else None
    try:
        _unload_edited([path] if path else find(place))
        module = _import(path) if path else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise InputError(
                f"{what}: there is no module {place!r}. Install it, or for a file of your own "
                "write file.py:name."
            ) from None
        if isinstance(error, ModuleNotFoundError) and error.name == "swift":
            # The package that PyPI calls `swift` is another project.
            raise InputError(
                f"{what}: {place} imports `swift`, which is not installed. Run pip install "
                "ms-swift, or remove that import and what uses it: covey needs no base class."
            ) from None
        raise InputError(f"{what}: {place} failed on import.\n{explain(error)}") from None
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        hint = suggest(name, defined) if defined else "It holds no function or class."
        raise InputError(f"{what}: {place} does not define {name!r}. {hint}")
    return getattr(module, name)


def explain(error: BaseException) -> str:
    """The traceback of an exception from the user's code, without covey's frames or secrets."""
    report = TracebackException.from_exception(error)
    link: TracebackException | None = report
    while link is not None:
        frames = [frame for frame in link.stack if not _is_machinery(frame.filename)]
        link.stack = StackSummary.from_list(frames)
        link = link.__cause__ or link.__context__
    return masked("".join(report.format()).rstrip())


def import_path() -> list[str]:
    """`sys.path` for another process, without the `Path`s that scripts add and Python ignores."""
    return [entry for entry in sys.path if isinstance(entry, str)]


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
    """The cached syntax tree, which must not be changed. It is empty after a syntax error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def find(name: str, folder: Path | None = None) -> list[Path]:
    """The local files that `import name` runs, packages included. `folder` is searched first."""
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
        files += _files_below(Path(package), rest)
    return [file.resolve() for file in files if file.suffix == ".py" and is_local(file)]


def imported_by(file: Path) -> set[Path]:
    """The local files that a file imports directly, also inside its functions."""
    files: set[Path] = set()
    for level, name in _imports(read(file)):
        if not level:
            files.update(find(name, file.parent))
        elif level <= len(file.parents):
            files.update(_files_below(file.parents[level - 1], name.split(".")))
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


def _files_below(package: Path, parts: list[str]) -> Iterator[Path]:
    """The files that exist along a dotted name, starting below a package's folder."""
    for part in parts:
        package /= part
        yield from filter(Path.is_file, (package / "__init__.py", package.with_suffix(".py")))


def _existing(file: str, what: str) -> Path:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.py")]
        hint = suggest(path.name, nearby) if nearby else "Paths start at the working directory."
        raise InputError(f"{what}: there is no file {file} (looked for {path}). {hint}")
    return path


def _is_machinery(filename: str) -> bool:
    return filename.startswith("<frozen importlib") or any(
        Path(filename).is_relative_to(folder) for folder in _MACHINERY
    )


def _unload_edited(files: list[Path]) -> None:
    """Forget each edited file among these and their imports, and the modules that import it."""
    contents = {file: read(file) for file in with_imports(files)}
    edited = {file for file, now in contents.items() if _contents.get(file, now) != now}
    _contents.update(contents)
    if not edited:
        return
    stale = {file for file in _contents if edited & with_imports([file])}
    for file in stale:
        _loaded.pop(file, None)
    for file in edited:  # Cached bytecode misses an edit made within the same second.
        with suppress(OSError):
            Path(cache_from_source(str(file))).unlink()
    for name, module in list(sys.modules.items()):
        if name != "__main__" and file_of(module) in stale:
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            # `from package import module` would still find the old one there.
            getattr(sys.modules.get(package), "__dict__", {}).pop(attribute, None)


def _import(path: Path) -> ModuleType:
    """A file's module. The file runs once, and never as the script."""
    if _is_module_of("__main__", path):
        return sys.modules["__main__"]
    if path not in _loaded:
        is_imported = _is_module_of(path.stem, path)  # By a sibling, or by the script.
        _loaded[path] = sys.modules[path.stem] if is_imported else _run(path, path.read_bytes())
    return _loaded[path]


def _is_module_of(name: str, path: Path) -> bool:
    """Whether the imported module of this name came from this file."""
    return _same_file(getattr(sys.modules.get(name), "__file__", None), path)


def _run(path: Path, source: bytes) -> ModuleType:
    """Execute a file as a new module."""
    name = _module_name(path)
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        with _siblings_first(path.parent):
            # From source: cached bytecode misses an edit made within the same second.
            exec(loader.source_to_code(source, str(path)), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_name(path: Path) -> str:
    """The file's own name, unless that would hide another module, as `math.py` would."""
    if _is_module_of(path.stem, path):
        return path.stem
    if path.stem.isidentifier() and path.stem not in sys.modules:
        other = find_spec(path.stem)
        if other is None or _same_file(other.origin, path):
            return path.stem
    return f"covey_plugin_{derive(str(path)):x}"


def _same_file(file: str | None, path: Path) -> bool:
    return file is not None and Path(file).resolve() == path


@contextmanager
def _siblings_first(folder: Path) -> Iterator[None]:
    """Put a folder first on `sys.path`, and afterwards last: there it hides no library."""
    entry = str(folder)
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if entry in sys.path:
            sys.path.remove(entry)
        if entry not in sys.path:  # For the file's late imports.
            sys.path.append(entry)


class Parameters(NamedTuple):
    """The parameter names of a function. It holds no default or annotation, so it pickles."""

    names: tuple[str, ...]
    """The parameters in order, without `*args` and `**kwargs`."""
    required: tuple[str, ...]
    """The names that have no default."""
    takes_all: bool
    """Whether the function has `**kwargs`."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """Read a function's signature. Raises TypeError or ValueError if it has none."""
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            takes_all=any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def accepts(self, name: str) -> bool:
        """Whether the function has this parameter, or `**kwargs`."""
        return self.takes_all or name in self.names

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for a call: the offered values that the function accepts."""
        return {name: value for name, value in offered.items() if self.accepts(name)}
