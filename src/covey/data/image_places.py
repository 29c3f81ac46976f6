"""Put the images of a row's image columns in their places in its prompt.

A field of `data.template` or `data.system` places its own column's images. The others go into the
prompt's bare parts, to its markers, or else before its first question.
"""

from collections.abc import Collection, Sequence
from typing import Any

from covey.data.content import Content, image_part
from covey.data.image_columns import cell_images, column_images, image_columns
from covey.data.messages import SYSTEM_ROLES, as_messages, has_prompt
from covey.data.rows import BadRow, candidates, lookup, normalize_name, whole_numbers
from covey.errors import InputError
from covey.images import images_in, joined
from covey.types import Example, Message

MARKER = "<image>"
"""The place of an image in a prompt's text, as LLaVA, verl and ms-swift write it."""


def place_images(examples: Sequence[Example], fields: Collection[str] = ()) -> None:
    """Put the images that have no place yet into each finished prompt, in place.

    `fields` are the columns that `data.template` and `data.system` place themselves. If any row has
    images in a column, a `MARKER` in a row with none means that its image is missing.
    """
    if not any(map(column_images, examples)):
        return
    for example in examples:
        try:
            if has_prompt(example.messages):
                example.messages[:] = _with_images(example, fields)
        except BadRow as cause:
            raise InputError(f"{example.source}: {cause}") from None


def _with_images(example: Example, fields: Collection[str]) -> list[Message]:
    """The messages with an image at each `MARKER`, or else all before the first question."""
    messages, shown = list(example.messages), set(images_in(example.messages))
    images = [
        image
        for name in image_columns(example)
        for image in cell_images(lookup(example.columns, name))
        # A row that keeps its own system message has not shown the fields of `data.system`.
        if not (normalize_name(name) in fields and image in shown)
    ]
    written = candidates(example.columns, "prompt", example.chosen).values()
    asked = [
        i for i, each in enumerate(messages) if each["role"] not in (*SYSTEM_ROLES, "assistant")
    ]
    history = [messages[index] for index in asked[:-1]]
    if images_in(history) or any(images_in(as_messages(prompt)) for prompt in written):
        if not shown.issuperset(images):
            raise BadRow(
                "the messages have images of their own, and no place for those of the image "
                'column. Add a part {"type": "image"} for each, or list the column in '
                "data.columns.ignore."
            )
        return messages
    pieces = {index: _split_at_markers(messages[index]["content"]) for index in asked}
    markers = sum(each.count(None) for each in pieces.values())
    if not (images or markers):
        return messages
    if not asked or markers not in (0, len(images)):
        raise _mismatch(markers, MARKER, len(images), len(column_images(example)))
    if not markers:
        pieces[asked[0]][:0] = [None] * len(images)
    remaining = iter(images)
    for index, each in pieces.items():
        filled = ([image_part(next(remaining))] if piece is None else piece for piece in each)
        messages[index] = messages[index] | {"content": joined(filled)}
    return messages


def _split_at_markers(content: Content) -> list[Content | None]:
    """A content in pieces, with None for each `MARKER`."""
    pieces: list[Content | None] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        first, *later = part["text"].split(MARKER) if part["type"] == "text" else [[part]]
        pieces.append(first)
        for after in later:
            pieces += [None, after]
    return pieces


def bare_part_indices(written: Sequence[Any], count: int, in_fields: Collection[int]) -> list[int]:
    """For each bare part, which of the row's `count` images it shows.

    `written` has each part's `index`, or None. Parts without one take, in order, the images that
    no other part names and that are not `in_fields`.
    """
    indices = whole_numbers(list(written))
    for index in indices:
        if index is not None and (type(index) is not int or not 0 <= index < count):
            raise BadRow(
                f'an image part has the "index" {index!r}, and the row has {_counted(count)}. '
                "Indices count from 0."
            )
    free = [index for index in range(count) if index not in indices and index not in in_fields]
    if indices.count(None) != len(free):
        raise _mismatch(indices.count(None), '{"type": "image"}', len(free), count)
    return [free.pop(0) if index is None else index for index in indices]


def _mismatch(places: int, kind: str, unplaced: int, count: int) -> BadRow:
    others = f", besides {count - unplaced} that a template's field or an index places"
    return BadRow(
        f"the prompt has {places} of {kind}, and the row has {_counted(unplaced)} to put "
        f"there{others if unplaced < count else ''}. The numbers must be equal."
    )


def _counted(images: int) -> str:
    return f"{images} image{'' if images == 1 else 's'}"
