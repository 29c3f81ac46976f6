"""Read Parquet, through pyarrow."""

from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from covey.data.memory import with_decimals
from covey.data.row import MAX_CHARACTERS, Row, too_large, within_limits
from covey.errors import InputError, missing_extra

_ROWS_AT_ONCE = 256


def rows(stream: IO[bytes], name: str) -> Iterator[Row]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise missing_extra(name, "data") from None
    try:
        file = ParquetFile(stream)
        _check(file, name)
        batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        values = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, columns in enumerate(with_decimals(values, file.schema_arrow), 1):
            yield within_limits(f"{name}, row {number}", columns)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, KeyError, OverflowError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{name} is damaged Parquet: {cause}. Save or copy it again.") from None


def _check(file: Any, name: str) -> None:
    """What the file's index shows, before anything is unpacked."""
    for column, count in Counter(file.schema_arrow.names).items():
        if count > 1:
            raise InputError(f"{name}: {count} columns are named {column!r}. Rename one.")
    first = 1
    for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        if group.total_byte_size > 4 * MAX_CHARACTERS * max(group.num_rows, 1):
            raise too_large(f"{name}, row {first} or one soon after")
        first += group.num_rows
