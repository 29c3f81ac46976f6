"""Read a message's content: text, or a list of text and image parts in one of the usual forms."""

import re
from collections.abc import Callable, Mapping
from reprlib import repr as brief
from typing import Any

from covey.data.rows import BadRow, encodable, is_blank
from covey.errors import BadImage
from covey.images import Image, as_image, joined

MEDIA = re.compile(
    r"(decoded_|input_)?(image|img|audio|video)s?((?P<location>_(url|path|file)s?)|_bytes|_?\d+)?"
)
"""The names of columns, and the types of content parts, that hold something other than text."""

Content = str | list[dict[str, Any]]
"""A string, or parts if there is an image among them. See `covey.images`."""
ReadImage = Callable[[Any], Image]

_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "bytes", "source")
_OPTION_KEYS = ("detail", "cache_control")
"""What OpenAI's and Anthropic's parts may have besides their type and their payload."""


def read_content(content: Any, number: int, read_image: ReadImage = as_image) -> Content:
    """Read the content of message `number`. Text parts that follow one another become lines."""
    if isinstance(content, str):
        return encodable(content)
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise BadRow(f'the "content" of message {number} must be text, not {brief(content)}.')
    pieces: list[Content] = []
    for part in content:
        if is_image_part(part):
            pieces.append([image_part(_part_image(part, number, read_image))])
        elif MEDIA.fullmatch(str(part.get("type"))):
            raise BadRow(
                f"message {number} holds {part['type']!r}, and covey shows the model only text and "
                "images. Remove the row."
            )
        elif not isinstance(part.get("text"), str):
            raise BadRow(f"in message {number}, {brief(part)} is neither text nor an image.")
        elif pieces and isinstance(pieces[-1], str):
            pieces[-1] += "\n" + encodable(part["text"])
        else:
            pieces.append(encodable(part["text"]))
    return joined(pieces)


def image_part(image: Image) -> dict[str, Any]:
    return {"type": "image", "image": image}


def is_image_part(value: Any) -> bool:
    """Whether a value is an image part, with or without its image."""
    if not isinstance(value, Mapping):
        return False
    if value.get("type") is None:
        return value.get("image") is not None and value.get("text") is None
    return value["type"] in _IMAGE_TYPES


def is_plain_part(value: Any) -> bool:
    """Whether a value has a part's type and payload, and no other keys.

    This tells a part from a tool's own JSON, in which `type` may mean anything.
    """
    if not isinstance(value, Mapping):
        return False
    keys = {key for key, item in value.items() if item is not None} - {"type", *_OPTION_KEYS}
    if value.get("type") == "text":
        return keys == {"text"} and isinstance(value["text"], str)
    if value.get("type") not in _IMAGE_TYPES or not keys.issubset(_IMAGE_KEYS):
        return False
    return not isinstance(image_value(value), int | float | None)  # `bytes` may be a file's size.


def image_value(part: Mapping[str, Any]) -> Any:
    """What an image part gives as its image, such as a path. None if the part is bare."""
    for key in _IMAGE_KEYS:
        value = part.get(key)
        if isinstance(value, Mapping):  # OpenAI's `url`, Anthropic's `data`, or a `datasets` image.
            value = next(filter(None, map(value.get, ("bytes", "path", "url", "data"))), None)
        if not is_blank(value):
            return value
    return None


def split_leading_images(content: Content) -> tuple[Content, Content]:
    """The images that a content starts with, and the rest."""
    if isinstance(content, str):
        return "", content
    count = next((i for i, part in enumerate(content) if part["type"] == "text"), len(content))
    return content[:count], joined([content[count:]])


def _part_image(part: Mapping[str, Any], number: int, read_image: ReadImage) -> Image:
    if (value := image_value(part)) is None:
        raise BadRow(f"message {number} has an image part with no image in it.")
    try:
        return read_image(value)
    except BadImage as cause:
        raise BadRow(f"in message {number}, {cause}") from None
