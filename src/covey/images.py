"""Images in prompts: a lazy handle on an image file, and the places that images take in tokens.

A message's `content` is one string unless it has an image. Then it is transformers' list of
parts: `{"type": "text", "text": ...}` and `{"type": "image", "image": Image}`.

Pillow is imported only when an image is met, so that runs on text alone do not need it.
"""

from __future__ import annotations

import base64
import binascii
import hashlib
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes

from covey.errors import InputError, missing_extra

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 64_000_000
MAX_BYTES = 100_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow's names for the formats that are read. Some of its others, such as EPS, run programs."""


class BadImage(InputError):
    """An image is missing, damaged or too large. The caller adds where the image came from."""


@dataclass(frozen=True, slots=True)
class Image:
    """An image file, on disk or in memory. Two are equal if their bytes are. See `as_image`."""

    digest: str
    """The SHA-256 of the bytes that `read` returns, in hex."""
    size: tuple[int, int] = field(compare=False)
    """The width and height as the image looks, after any EXIF rotation."""
    source: Path | bytes = field(compare=False)

    def read(self) -> bytes:
        """The encoded file."""
        if isinstance(self.source, bytes):
            return self.source
        data = _read_file(self.source)
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise BadImage(f"the image {self.source} has changed since the data was read.")
        return data

    def open(self, within: int | None = None) -> PIL.Image.Image:
        """Decode the file to a new RGB image: upright, and on white where it is transparent.

        `within` scales it down until neither side is longer than that.
        """
        with _decoding(self.read(), "the image") as picture:
            if within is None:
                return _as_it_looks(picture)
            picture.draft(None, (within, within))  # A JPEG is then decoded at a smaller size.
            (seen := _as_it_looks(picture)).thumbnail((within, within))
            return seen

    def __repr__(self) -> str:
        return f"<image {self.size[0]}x{self.size[1]} {self.digest[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that unpickles the image may be on a machine without the file.
        return Image, (self.digest, self.size, self.read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Image:
        return self


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The placeholder tokens within `tokens[start:end]` stand for `image`.

    A placeholder outside every span, such as one that the policy sampled, is an ordinary token.
    """

    image: Image
    start: int
    end: int


def keyed(tokens: Sequence[int], spans: Iterable[ImageSpan]) -> tuple[int, ...]:
    """The tokens as a prefix's identity, in which different images have different ids.

    Each position in a span gets an int64 below -1, from the image's digest and the position's
    offset in the span. A span may reach past the end of the tokens.
    """
    keys = list(tokens)
    for span in spans:
        first = -2 - int(span.image.digest[:15], 16)
        length = max(0, min(span.end, len(keys)) - span.start)
        keys[span.start : span.start + length] = range(first, first - length, -1)
    return tuple(keys)


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """The images in the messages' parts, in order."""
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part["image"] for part in parts if part["type"] == "image"]


def text_of(content: str | Sequence[Mapping[str, Any]], image: str = "") -> str:
    """A message's content as text, one part to a line. `image` stands in for each image."""
    if isinstance(content, str):
        return content
    texts = (part["text"] if part["type"] == "text" else image for part in content)
    return "\n".join(filter(None, texts))


def joined(contents: Iterable[Any], separator: str = "") -> Any:
    """Join messages' contents as `str.join` would. The result is text unless one has an image."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": ""}]
    for index, content in enumerate(contents):
        new = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
        for part in [{"type": "text", "text": separator if index else ""}, *new]:
            if part["type"] == parts[-1]["type"] == "text":
                parts[-1] = {"type": "text", "text": parts[-1]["text"] + part["text"]}
            else:
                parts.append(part)
    return parts[0]["text"] if len(parts) == 1 else [p for p in parts if p.get("text") != ""]


def moved(spans: Iterable[ImageSpan], offset: int) -> tuple[ImageSpan, ...]:
    """The spans after their tokens have moved by `offset` places."""
    return tuple(ImageSpan(span.image, span.start + offset, span.end + offset) for span in spans)


def as_image(value: Any, folder: Path | None = None) -> Image:
    """Make an `Image` of a path, bytes, a data URL, a PIL image or a `datasets` image feature.

    The whole file is checked, and `BadImage` says what is wrong with it. A relative path starts
    from `folder`, or else from the working directory. No URL is fetched.
    """
    if isinstance(value, Image):
        return value
    if isinstance(value, Mapping) and (value.get("bytes") or value.get("path")):
        value = value.get("bytes") or value["path"]
    if isinstance(value, str) and value[:5].lower() == "data:":
        value = _data_url_bytes(value)
    if is_web_url(value):
        raise BadImage(f"the image {brief(value)} is a URL. Give its bytes or a data URL.")
    if isinstance(value, str) and value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    if isinstance(value, str | os.PathLike):
        path = ((folder or Path()) / os.path.expanduser(value)).absolute()  # noqa: PTH111
        return _checked(_read_file(path), path)
    if isinstance(value, bytes | bytearray | memoryview):
        return _checked(bytes(value), None)
    if is_pil_image(value):
        return _encoded(value)
    raise BadImage(f"{brief(value)} is not an image. Give a path, bytes or a PIL image.")


def is_web_url(value: Any) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("http://", "https://"))


def is_pil_image(value: Any) -> bool:
    """Whether a value is a PIL image, without importing Pillow."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def _data_url_bytes(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    try:
        return base64.b64decode(data + b"==") if header.endswith(";base64") else data
    except binascii.Error:
        raise BadImage("the image's data URL is not valid base64.") from None


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise BadImage(f"there is no image file {str(path)[:300]!r}.")
        _check_bytes(path.stat().st_size, f"the image {path}")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot read the image {str(path)[:300]!r}: {error.strerror}.") from None


def _check_bytes(count: int, name: str) -> None:
    if count > MAX_BYTES:
        raise BadImage(f"{name} has more than {MAX_BYTES:,} bytes. Scale it down.")


def _check_pixels(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_many_pixels(name)
    if not size[0] * size[1]:
        raise BadImage(f"{name} has no pixels.")


def _too_many_pixels(name: str) -> BadImage:
    return BadImage(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.")


def _checked(data: bytes, path: Path | None) -> Image:
    """Decode a file once, since only that finds one that was cut short."""
    name = f"the image {path}" if path else "the image"
    _check_bytes(len(data), name)
    with _decoding(data, name) as picture:
        width, height = picture.size
        picture.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        picture.load()
        if picture.format != "TIFF" and _orientation(picture) in (5, 6, 7, 8):
            width, height = height, width
    return Image(hashlib.sha256(data).hexdigest(), (width, height), path or data)


def _encoded(picture: PIL.Image.Image) -> Image:
    _check_pixels(picture.size, "the image")
    file = io.BytesIO()
    with _reporting_damage("the image"):
        seen = _as_it_looks(picture)
    seen.save(file, "PNG", compress_level=1)
    data = file.getvalue()
    return Image(hashlib.sha256(data).hexdigest(), seen.size, data)


@contextmanager
def _decoding(data: bytes, name: str) -> Iterator[PIL.Image.Image]:
    """Open a file's header, and refuse an enormous image before any pixel is decoded."""
    try:
        import PIL.Image
    except ImportError:
        raise missing_extra("An image", "images") from None
    with _reporting_damage(name), PIL.Image.open(io.BytesIO(data), formats=FORMATS) as picture:
        _check_pixels(picture.size, name)
        yield picture


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    import PIL.Image

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about size, or about metadata.
            yield
    except BadImage:
        raise
    except PIL.Image.DecompressionBombError:
        raise _too_many_pixels(name) from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"{name} is damaged, or is none of {', '.join(FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise BadImage(f"{name} is damaged: {error}. Replace it.") from None


def _orientation(picture: PIL.Image.Image) -> Any:
    from PIL import ExifTags

    return picture.getexif().get(ExifTags.Base.Orientation)


def _as_it_looks(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A new RGB image without metadata, as a viewer shows `picture` on a white page."""
    import PIL.Image
    from PIL import ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    seen = picture.convert("RGB")
    seen.info = {}
    return seen
