"""Refuse a row whose question comes with a sound, a video, or an image that the prompt lacks."""

import os
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from covey.data.content import MEDIA
from covey.data.image_columns import (
    USUAL_NAMES,
    cell_images,
    has_image_suffix,
    image_cells,
    image_columns,
)
from covey.data.image_places import MARKER
from covey.data.messages import has_prompt
from covey.data.rows import chosen_columns, columns_override, lookup, normalize_name, role_columns
from covey.errors import InputError
from covey.images import Image, images_in, is_encoded_image, located, text_of
from covey.types import Example

_PICTURE_NAME = re.compile(
    r"(image|img|pic(ture)?|photo|fig(ure)?|diagram|chart|screenshot|file_?name)s?"
    r"($|[\d_]|name|path|file|url)"
)
"""How the name of a column starts whose texts are images even if their files are not found."""

_Folders = Collection[Path | None]


def refuse_media(examples: Sequence[Example], folders: _Folders, *, in_env: bool) -> None:
    """Refuse a column that is named for media and is not shown.

    If the prompt has no image, and no environment could show one, any column's image counts.
    `folders` are where the rows' relative paths start.
    """
    for example in examples:
        _refuse_images_as_text(example)
        names = _media_columns(tuple(example.columns))
        unseen = [name for name in names if _is_unseen(example, name)]
        if not (unseen or in_env or images_in(example.messages)):
            names = unseen = _stray_columns(example, folders)
        if not (unseen and has_prompt(example.messages)):
            continue
        if _is_sound_or_video(unseen[0]):
            fix, names = "covey shows the model only text and images. Remove such rows.", unseen
        else:
            names = [name for name in names if _numbered_alike(name, unseen[0])]
            fix = f"the model would not see it.\nTo show it, add {_override(example, names)}"
        ignore = columns_override("ignore", *role_columns(example.chosen, "ignore"), *names)
        raise InputError(
            f"{example.source}: the column {unseen[0]!r} is not empty, and {fix}\n"
            f"If the questions do not need it, add {ignore}"
        )


def _refuse_images_as_text(example: Example) -> None:
    for role in ("context", "choices"):
        for name in role_columns(example.chosen, role):
            if cell_images(lookup(example.columns, name)):
                raise InputError(
                    f"{example.source}: {name!r} holds an image, and data.columns.{role} is for "
                    "text. Name the column in data.columns.images, and not there."
                )


@lru_cache(maxsize=256)
def _media_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if MEDIA.fullmatch(normalize_name(name))]


def _is_sound_or_video(name: str) -> bool:
    return any(kind in normalize_name(name) for kind in ("audio", "video"))


def _is_unseen(example: Example, name: str) -> bool:
    """Whether a column that is named for media holds something that the prompt lacks."""
    if chosen_columns([name], example.chosen):
        return False
    shown = images_in(example.messages)
    values = image_cells(example.columns[name])
    if all(isinstance(value, Image) and value in shown for value in values):
        return False
    # Beside the prompt's images, a column such as `image_url` only repeats or locates them.
    media = MEDIA.fullmatch(normalize_name(name))
    repeats = media is not None and (media[0] in USUAL_NAMES or media["location"] is not None)
    return not (shown and repeats) or _is_sound_or_video(name)


def _stray_columns(example: Example, folders: _Folders) -> list[str]:
    """The columns without a role that hold an image, under whatever name."""
    names = [
        name
        for name, cell in example.columns.items()
        if _holds_only_images(cell, name, example, folders)
    ]
    return [name for name in names if not chosen_columns([name], example.chosen)]


def _holds_only_images(cell: Any, column: str, example: Example, folders: _Folders) -> bool:
    if not isinstance(cell, list | tuple):
        return _is_image(cell, column, example, folders)
    values = [value for value in cell if value is not None]
    return bool(values) and all(_is_image(value, column, example, folders) for value in values)


def _is_image(value: Any, column: str, example: Example, folders: _Folders) -> bool:
    """Whether a value is an image. A file's name alone is not, since a coding task may have one."""
    if isinstance(value, Path):
        value = str(value)
    if not isinstance(value, str):
        return isinstance(value, Image) or is_encoded_image(value)
    is_encoded = is_encoded_image(value)
    if not (is_encoded or has_image_suffix(value)):
        return False
    if _PICTURE_NAME.match(normalize_name(column)):
        return True
    texts = [text_of(message["content"]).strip() for message in example.messages]
    if value in (example.answer, example.response) or any(value.strip() in text for text in texts):
        return False
    # Within a sentence, the marker may be SVG's tag.
    awaits_image = any(text.startswith(MARKER) or text.endswith(MARKER) for text in texts)
    paths = (located(value, folder) for folder in folders)
    return is_encoded or awaits_image or any(map(os.path.isfile, paths))


def _numbered_alike(name: str, other: str) -> bool:
    """Whether two names differ at most in their last number, as `image_1` and `image_2` do."""
    return re.sub(r"\d+$", "0", name) == re.sub(r"\d+$", "0", other)


def _override(example: Example, names: Sequence[str]) -> str:
    """The command-line argument that adds these to the example's image columns."""
    present = role_columns(example.chosen, "images") or [
        name for name in image_columns(example) if cell_images(lookup(example.columns, name))
    ]
    return columns_override("images", *present, *names)
