"""Read rows from Python: a user's function, a list, a DataFrame, an Arrow table or a data set."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from covey.data.rows import Row, refuse_repeated_columns, to_python, within_limits
from covey.errors import InputError
from covey.runtime import plugins

# A hub name always has a slash, and a module's never does.
_SPEC = re.compile(r".+\.py:[\w.]*|[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d][\w.]*", re.S)
MAX_STREAMED_ROWS = 200_000
"""An iterable data set does not say whether it ends, so one with more rows counts as endless."""
_TABLES = (
    ("datasets", "Dataset"),
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
)
_STREAMS = (("datasets", "IterableDataset"), ("torch.utils.data", "IterableDataset"))


def is_spec(text: str) -> bool:
    """Whether a text has the form `file.py:name` or `package.module:name`."""
    return _SPEC.fullmatch(text) is not None


def name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__)


def rows(function: Any, arguments: Mapping[str, Any]) -> Iterator[Row]:
    """Call a function, or the function that a spec names, and yield its rows.

    The function may yield `(place, row)`, to say where it found a row.
    """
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
    """Call the function for its rows. A spec may also name the rows themselves, such as a list."""
    if callable(function):
        _check_arguments(function, arguments, name)
    elif arguments:
        raise InputError(f"{name} is no function, so it takes no {', '.join(arguments)}.")
    result = function(**arguments) if callable(function) else function
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
        raise InputError(f"{name} must yield or return rows, not a {type(result).__name__}.")
    return records(result)


def _check_arguments(function: Any, arguments: Mapping[str, Any], name: str) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**arguments)  # A misspelt name explains a missing one.
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{name}: {error}. It takes {', '.join(signature.parameters) or 'nothing'}. "
            f'Arguments go in a table, as in {{ name = "{name}", key = "value" }}.'
        ) from None


def is_rows(source: Any) -> bool:
    """Whether a source is rows in memory: a list, a library's table or an iterable data set."""
    tables = (_is_a(source, *kind) for kind in _TABLES)
    return isinstance(source, list | tuple) or any(tables) or _is_stream(source)


def describe(source: Any) -> str:
    if _is_stream(source):
        return "an IterableDataset"
    return f"a {type(source).__name__} of {len(source):,} {'row' if len(source) == 1 else 'rows'}"


def records(source: Any) -> Iterable[Any]:
    """Each row of a table as a dict. The items of any other iterable are passed on as they are."""
    if _is_a(source, "pandas", "DataFrame"):
        return _from_pandas(source)
    if _is_a(source, "polars", "DataFrame"):
        source = source.to_arrow()
    if _is_a(source, "pyarrow", "Table"):
        return with_decimals(source.to_pylist(maps_as_pydicts="strict"), source.schema)
    source = _with_encoded_images(source)
    found = _finite(source) if _is_stream(source) else source
    schema = getattr(getattr(source, "features", None), "arrow_schema", ())
    return with_decimals(found, schema)


def _with_encoded_images(source: Any) -> Any:
    """A `datasets` data set that gives each image's file, where it would decode the image."""
    if _is_a(source, "datasets", "IterableDataset") and any(_image_features(source.features)):
        return source.decode(False)
    if not _is_a(source, "datasets", "Dataset") or not any(_image_features(source.features)):
        return source
    if source.format["type"] == "custom":  # The user's transform expects pixels.
        return source
    source = source.with_format(None, source.format["columns"])  # A copy, with its own features.
    for feature in _image_features(source.info.features):
        feature.decode = False
    return source


def _image_features(feature: Any) -> Iterator[Any]:
    """Yield each `datasets.Image` in a feature, at any depth."""
    if _is_a(feature, "datasets", "Image"):
        yield feature
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            yield from _image_features(inner)
    elif hasattr(feature, "feature"):  # A list.
        yield from _image_features(feature.feature)


def with_decimals(rows: Iterable[Any], schema: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows, with each float32 and float16 in an Arrow schema as its shortest decimal."""
    # Arrow calls these two types "float" and "halffloat", and float64 "double".
    narrow = {field.name: field.type for field in schema if "float" in str(field.type)}
    for row in rows:
        if narrow:
            row = row | {n: _decimal(row[n], kind) for n, kind in narrow.items() if n in row}
        yield row


def _decimal(value: Any, kind: Any) -> Any:
    """Shorten the narrow floats, at any depth, in a value of the Arrow type `kind`."""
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
    """The shortest decimal that rounds to the same float of this width: 0.1, not 0.10000000149."""
    import numpy

    return float(str(numpy.dtype(f"float{bits}").type(value)))


def _from_pandas(frame: Any) -> Iterator[dict[str, Any]]:
    """A DataFrame's rows. A named index becomes columns, and a missing value becomes None."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    names = [str(name) for name in frame.columns]
    refuse_repeated_columns(names, "the DataFrame")
    columns = [_cells(series) for _, series in frame.items()]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _cells(series: Any) -> list[Any]:
    values = series.tolist()
    if series.dtype.kind == "f" and (bits := series.dtype.itemsize * 8) < 64:
        values = [_shortest(v, bits) if isinstance(v, float) else v for v in values]
    return [None if gap else to_python(v) for v, gap in zip(values, series.isna(), strict=True)]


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
