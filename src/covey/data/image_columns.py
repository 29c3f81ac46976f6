"""Which of a row's columns hold the prompt's images, and the images that a cell holds."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from covey.data.content import image_value
from covey.data.rows import (
    Chosen,
    chosen_columns,
    is_blank,
    lookup,
    normalize_name,
    parse_collection,
    role_columns,
)
from covey.images import Image
from covey.types import Example

USUAL_NAMES = ("images", "image")
_SUFFIX = re.compile(r"\.(jpe?g|png|webp|avif|gif|bmp|tiff?|ppm)", re.IGNORECASE)


def image_columns(example: Example) -> list[str]:
    """The columns that hold the prompt's images. Those in other columns are for users' code."""
    return role_columns(example.chosen, "images") or usual_columns(example.columns, example.chosen)


def usual_columns(columns: Iterable[str], chosen: Chosen) -> list[str]:
    """The columns with a usual name for images and no other role."""
    usual = _with_usual_names(tuple(columns))
    return [name for name in usual if name not in chosen_columns(usual, chosen)]


@lru_cache(maxsize=256)
def _with_usual_names(names: tuple[Any, ...]) -> list[str]:
    return [name for name in names if normalize_name(str(name)) in USUAL_NAMES]


def column_images(example: Example) -> list[Image]:
    """The images in an example's image columns, in order."""
    cells = (lookup(example.columns, name) for name in image_columns(example))
    return [image for cell in cells for image in cell_images(cell)]


def cell_images(cell: Any) -> list[Image]:
    """The images in a cell that `ImageReader` has read."""
    values = cell if isinstance(cell, list | tuple) else [cell]
    return [value for value in values if isinstance(value, Image)]


def image_cells(cell: Any) -> list[Any]:
    """What an image column's cell gives as images: one or a list. A table writes a list as text."""
    cell = parse_collection(cell)
    values = cell if isinstance(cell, list) else [cell]
    values = [_unwrapped(value) if isinstance(value, Mapping) else value for value in values]
    return [value for value in values if not is_blank(value) and value is not False]


def _unwrapped(table: Mapping[str, Any]) -> Any:
    """The image in a table such as `{"bytes": ..., "path": ...}`. None if all of it is null."""
    value = image_value({"image": table}) or image_value(table)
    return table if value is None and any(table.values()) else value


def has_image_suffix(name: str) -> bool:
    """Whether a text ends as an image file's name does."""
    _, dot, suffix = name[-5:].rpartition(".")
    return _SUFFIX.fullmatch(dot + suffix) is not None
