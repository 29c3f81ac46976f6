"""Find the images in what an environment or a tool returns, and make a message's content of it."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from covey.data.content import Content, image_part, is_image_part, is_plain_part, read_content
from covey.data.rows import BadRow
from covey.envs.calls import EnvError
from covey.errors import BadImage
from covey.images import Image, as_image, is_pil_image, joined

_STAND_IN = "covey-image-5f0c9e71d2b8"
_WRITTEN_STAND_IN = re.compile(rf"""["']?{_STAND_IN}["']?""")


def observed_image(value: Any) -> Image:
    """Read an image at once, since an environment may write each turn's over the same file."""
    image = as_image(value)
    return image if is_image(value) else replace(image, source=image.read())


def is_image(value: Any) -> bool:
    return isinstance(value, Image) or is_pil_image(value)


def as_parts(value: Any) -> list[Any] | None:
    """The parts of an image, or of a list of texts, parts and at least one image. Else None."""
    items = value if isinstance(value, list | tuple) else [value]
    if not any(is_image(item) or (is_plain_part(item) and is_image_part(item)) for item in items):
        return None
    if not all(is_image(item) or isinstance(item, str) or is_plain_part(item) for item in items):
        return None
    return [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else (image_part(item) if is_image(item) else item)
        for item in items
    ]


def content_of(value: Any, write: Callable[[Any], str], method: str) -> Content:
    """What `method` returned, as a message's content. Raises `EnvError` for a bad image."""
    try:
        if parts := as_parts(value):
            return read_content(parts, 1, observed_image)
        return with_images_shown(value, write)
    except (BadImage, BadRow) as cause:
        problem = str(cause).removeprefix("in message 1, ")
        raise EnvError(f"{method} returned a bad image", problem) from None


def with_images_shown(value: Any, write: Callable[[Any], str]) -> Content:
    """A value as `write` puts it in text, with each image that it holds shown in its place."""
    images: list[Image] = []

    def without_images(item: Any) -> Any:
        if is_image(item):
            images.append(observed_image(item))
            return _STAND_IN
        if isinstance(item, dict):
            return {key: without_images(inner) for key, inner in item.items()}
        return list(map(without_images, item)) if isinstance(item, list | tuple) else item

    plain = without_images(value)
    if not images:
        return write(value)
    first, *rest = _WRITTEN_STAND_IN.split(write(plain), len(images))
    pieces: list[Content] = [first]
    for image, after in zip(images, rest, strict=True):
        pieces += [[image_part(image)], after]
    content: Content = joined(pieces)
    return content
