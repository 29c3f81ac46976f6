"""Read rows that are already in Python: lists, data frames, Arrow tables and data sets."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from covey.data.rows import Row, builtin, within_limits
from covey.errors import InputError
from covey.runtime import plugins

# Read the rows that the user's own function yields.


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
    return records(result)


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


# Read rows that are already in Python: lists, data frames, Arrow tables and data sets.


MAX_STREAMED_ROWS = 200_000
"""An iterable data set does not say whether it ends, so a longer one is taken as endless."""

_TABLES = (
    ("datasets", "Dataset"),
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
)
_STREAMS = (("datasets", "IterableDataset"), ("torch.utils.data", "IterableDataset"))


def is_rows(source: Any) -> bool:
    tables = (_is_a(source, *kind) for kind in _TABLES)
    return isinstance(source, list | tuple) or any(tables) or _is_stream(source)


def describe(source: Any) -> str:
    if _is_stream(source):
        return "an IterableDataset"
    return f"a {type(source).__name__} of {len(source):,} row{'s' * (len(source) != 1)}"


def records(source: Any) -> Iterable[Any]:
    """The columns of each row. An iterable of any other kind is returned as it is."""
    if _is_a(source, "pandas", "DataFrame"):
        return _from_pandas(source)
    if _is_a(source, "polars", "DataFrame"):
        source = source.to_arrow()
    if _is_a(source, "pyarrow", "Table"):
        return with_decimals(source.to_pylist(maps_as_pydicts="strict"), source.schema)
    found = _finite(source) if _is_stream(source) else source
    schema = getattr(getattr(source, "features", None), "arrow_schema", ())
    return with_decimals(found, schema)


def with_decimals(rows: Iterable[Any], schema: Iterable[Any]) -> Iterator[Any]:
    """The rows, with each float32 and float16 of an Arrow schema as its shortest decimal."""
    # Arrow calls these two types "float" and "halffloat", and float64 "double".
    narrow = {field.name: field.type for field in schema if "float" in str(field.type)}
    for row in rows:
        if narrow:
            row = row | {n: _decimal(row[n], kind) for n, kind in narrow.items() if n in row}
        yield row


def _decimal(value: Any, kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, float) and str(kind) in ("float", "halffloat"):
        return _shortest(value, kind.bit_width)
    if isinstance(value, dict) and hasattr(kind, "item_type"):
        return {key: _decimal(item, kind.item_type) for key, item in value.items()}
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return value | {f.name: _decimal(value[f.name], f.type) for f in kind if f.name in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decimal(item, kind.value_type) for item in value]
    return value


def _shortest(value: float, bits: int) -> float:
    import numpy

    return float(str(numpy.dtype(f"float{bits}").type(value)))


def _from_pandas(frame: Any) -> Iterator[dict[str, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    names = [str(name) for name in frame.columns]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Rename one.")
    columns = [_cells(series) for _, series in frame.items()]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _cells(series: Any) -> list[Any]:
    values = series.tolist()
    if series.dtype.kind == "f" and (bits := series.dtype.itemsize * 8) < 64:
        values = [_shortest(v, bits) if isinstance(v, float) else v for v in values]
    return [None if gap else builtin(v) for v, gap in zip(values, series.isna(), strict=True)]


def _finite(stream: Iterable[Any]) -> list[Any]:
    rows = list(islice(stream, MAX_STREAMED_ROWS + 1))
    if len(rows) > MAX_STREAMED_ROWS:
        raise InputError(
            f"the IterableDataset has not ended after {MAX_STREAMED_ROWS:,} rows, and covey reads "
            "every row before it trains. Give a part, as with dataset.take(50_000), or if it does "
            "end, list(dataset)."
        )
    return rows


def _is_stream(source: Any) -> bool:
    return any(_is_a(source, *kind) for kind in _STREAMS)


def _is_a(source: Any, module: str, name: str) -> bool:
    # Whoever holds such an object has imported its library, so covey need not.
    return isinstance(source, getattr(sys.modules.get(module), name, ()))
