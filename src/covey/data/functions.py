"""Read the rows that the user's own function yields."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from covey import plugins
from covey.data import memory
from covey.data.row import Row, within_limits
from covey.errors import InputError

# A hub name always has a slash, and a module's never does.
_SPEC = re.compile(r".+\.py:[\w.]*|[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d][\w.]*", re.S)


def is_spec(text: str) -> bool:
    return _SPEC.fullmatch(text) is not None


def name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__)


def rows(function: Any, arguments: Mapping[str, Any]) -> Iterator[Row]:
    """The function may yield `(place, row)`, to say where it found a row."""
    name = name_of(function)
    if isinstance(function, str):
        function = plugins.load(function, name)
    try:
        for number, row in enumerate(_call(function, arguments, name), 1):
            placed = isinstance(row, tuple) and len(row) == 2 and isinstance(row[1], Mapping)
            yield within_limits(*row) if placed else within_limits(f"{name}, row {number}", row)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} failed.\n{plugins.explain(error)}") from None


def _call(function: Any, arguments: Mapping[str, Any], name: str) -> Iterable[Any]:
    result = function
    if callable(function) or arguments:
        _check_arguments(function, arguments, name)
        result = function(**arguments)
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise InputError(f"{name} must yield or return rows, not a {type(result).__name__}.")
    return memory.records(result)


def _check_arguments(function: Any, arguments: Mapping[str, Any], name: str) -> None:
    if not callable(function):
        raise InputError(f"{name} is no function, so it takes no {', '.join(arguments)}.")
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**arguments)  # A misspelt name explains a missing one.
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{name}: {error}. It takes {', '.join(signature.parameters) or 'nothing'}. "
            f'Arguments go in a table, as in {{ name = "{name}", key = "value" }}.'
        ) from None
