"""Images in prompts: a lazy handle on an image file, and the places that images take in tokens.

A message's `content` is one string unless it has an image. Then it is transformers' list of
parts: `{"type": "text", "text": ...}` and `{"type": "image", "image": Image}`.

Pillow is imported only when an image is met, so that runs on text alone do not need it.
"""

from __future__ import annotations

import base64
import binascii
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, unquote_to_bytes

from covey.errors import BadImage as BadImage
from covey.errors import missing_extra

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 100_000_000
_DATA_URL = re.compile(r"data:image/(?!svg)", re.IGNORECASE)
_BASE64_FILE = re.compile(r"/9j/|iVBORw0KGgo|R0lGOD[dl]|UklGR.{6}XRUJQ")
"""How a JPEG, PNG, GIF or WebP file starts in base64."""
_FILE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}|.{4}ftypavi|P[1-6]\n\d",
    re.DOTALL,
)
"""How the bytes of each format in `image_decoding.FORMATS` start."""


class MissingImage(BadImage):
    """No file has an image's path."""


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Image:
    """An image file, on disk or in memory. Two are equal if their bytes are. See `as_image`."""

    digest: str
    """The SHA-256 of the bytes that `read` returns, in hex."""
    size: tuple[int, int] = field(compare=False)
    """The width and height as the image looks, after any EXIF rotation."""
    source: Path | bytes | Callable[[], bytes] = field(compare=False)
    mode: str = field(default="RGB", compare=False)
    """The mode that `as_pil` gives. It is RGB for every image in a message."""

    def read(self) -> bytes:
        """The encoded file."""
        if isinstance(self.source, bytes):
            return self.source
        if callable(self.source):
            return self.source()
        data = _read_file(self.source)
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise BadImage(
                f"the image {self.source} has changed since the data was read. Restore it."
            )
        return data

    def open(self, within: int | None = None) -> PIL.Image.Image:
        """Decode the file to a new RGB image: upright, and on white where it is transparent.

        `within` scales it down until neither side is longer than that.
        """
        _require_pillow()
        from covey.image_decoding import decode

        return decode(self.read(), within)

    def data_url(self) -> str:
        """The file as a data URL, which `as_image` reads back as the same image."""
        from covey.image_decoding import data_url

        return data_url(self.read())

    def __repr__(self) -> str:
        return f"<image {self.size[0]}x{self.size[1]} {self.digest[:12]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # The process that unpickles the image may be on a machine without the file.
        return Image, (self.digest, self.size, self.read(), self.mode)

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


def as_image(value: Any, folder: Path | None = None, *, keep_mode: bool = False) -> Image:
    """Make an `Image` of a path, bytes, base64, a data URL, a PIL image or a `datasets` image.

    The whole file is checked, and `BadImage` says what is wrong with it. A relative path starts
    from `folder`, or else from the working directory. No URL is fetched. `keep_mode` is for an
    image that only users' code reads, such as a mask, whose values RGB would lose.
    """
    if is_pil_image(value):
        value = _from_pil(value, keep_mode)
    if isinstance(value, Image):
        if keep_mode or value.mode == "RGB":
            return value
        return replace(_checked(value.read(), None, keep_mode), source=value.source)
    if isinstance(value, Mapping) and (value.get("bytes") or value.get("path")):
        value = value.get("bytes") or value["path"]
    if isinstance(value, str):
        value = _from_text(value.strip())
    if isinstance(value, os.PathLike):
        return _from_path(os.fspath(value), folder, keep_mode)
    if isinstance(value, bytes | bytearray | memoryview):
        return _checked(bytes(value), None, keep_mode)
    raise BadImage(f"{brief(value)} is not an image. Give a path, bytes or a PIL image.")


def as_pil(image: Image) -> PIL.Image.Image:
    """A new PIL image for users' code, which is decoded only if its pixels are used.

    Unless they are changed, `as_image` turns it back into `image`.
    """
    from covey.image_decoding import LazyImage

    return LazyImage(image)


def is_encoded_image(value: Any) -> bool:
    """Whether a value is an image's data URL, or an image file as bytes or in base64.

    SVG is text.
    """
    if isinstance(value, bytes):
        return _FILE_START.match(value) is not None
    if not isinstance(value, str) or not (_DATA_URL.match(value) or _BASE64_FILE.match(value)):
        return False
    return " " not in value


def is_web_url(value: Any) -> bool:
    return isinstance(value, str) and re.match(r"\s*https?://", value, re.IGNORECASE) is not None


def is_pil_image(value: Any) -> bool:
    # Whoever holds a PIL image has imported Pillow, so covey need not.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _require_pillow() -> None:
    if find_spec("PIL") is None:
        raise missing_extra("An image", "images")


def _from_pil(picture: PIL.Image.Image, keep_mode: bool) -> Image:
    from covey.image_decoding import LazyImage, encode

    if isinstance(picture, LazyImage) and picture.is_unchanged():
        original: Image = picture.original
        return original
    data, size, mode = encode(picture, keep_mode=keep_mode)
    return Image(hashlib.sha256(data).hexdigest(), size, data, mode)


def _from_path(name: str, folder: Path | None, keep_mode: bool) -> Image:
    path = located(name, folder)
    try:
        return _checked(_read_file(path), path, keep_mode)
    except MissingImage as error:
        if Path(name).is_absolute():
            raise
        start = "the data's folder" if folder else "the working directory"
        raise MissingImage(
            f"{error} A relative path starts at {start}, {(folder or Path()).absolute()}."
        ) from None


def _from_text(text: str) -> bytes | Path:
    """The bytes that a text spells, or else the path that it names."""
    if is_web_url(text):
        raise BadImage("the image is a URL, which covey does not fetch. Give its bytes.")
    if text.startswith("file://"):
        return Path(unquote(text.removeprefix("file://")))
    if text[:5].lower() == "data:":
        header, _, payload = text.partition(",")
        data = unquote_to_bytes(payload)
        return _from_base64(data) if header.lower().endswith(";base64") else data
    return _from_base64(text.encode(errors="replace")) if _BASE64_FILE.match(text) else Path(text)


def _from_base64(text: bytes) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + b"==")  # It takes both alphabets, and spare padding.
    except binascii.Error:
        raise BadImage("the image's base64 is damaged. Encode it again.") from None


def located(name: str, folder: Path | None) -> Path:
    """The absolute path of a file, whose name may have been written on Windows."""
    path = Path(folder or "", os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path's may raise)
    if "\\" in name and not os.path.exists(path):  # noqa: PTH110 (so may this)
        return located(name.replace("\\", "/"), folder)
    return path


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device might never end.
            raise MissingImage(f"there is no image file {str(path)[:300]!r}.")
        check_bytes(path.stat().st_size, f"the image {path}")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f"cannot read the image {str(path)[:300]!r}: {error.strerror}.") from None


def check_bytes(count: int, name: str) -> None:
    if count > MAX_BYTES:
        raise BadImage(f"{name} has more than {MAX_BYTES:,} bytes. Scale it down.")


def _checked(data: bytes, path: Path | None, keep_mode: bool) -> Image:
    _require_pillow()
    from covey.image_decoding import checked_shape

    name = f"the image {path}" if path else "the image"
    check_bytes(len(data), name)
    size, mode = checked_shape(data, name, keep_mode=keep_mode)
    return Image(hashlib.sha256(data).hexdigest(), size, path or data, mode)
