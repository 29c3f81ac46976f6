"""Decode image files with Pillow, to the pixels that a viewer would show, and encode them.

Import this module only where there is an image to decode, since text needs no Pillow.
"""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import PIL.Image
from PIL import ExifTags, ImageCms
from PIL.Image import Transpose

from covey.errors import BadImage

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow's names for the formats that are read. Some of its others, such as EPS, run programs."""
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
"""For each EXIF orientation, the change that turns the stored pixels upright."""
_SIDEWAYS = (5, 6, 7, 8)
_PNG_MODES = ("1", "L", "LA", "P", "RGBA", "I;16")
_TIFF_MODES = ("I", "I;16B", "F", "CMYK")


class LazyImage(PIL.Image.Image):
    """A PIL image of a `covey.images.Image`, which is decoded when its pixels are first used."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._size, self._mode = original.size, original.mode
        self.original = original
        self._is_decoded = False

    def load(self) -> Any:
        if not self._is_decoded:
            decoded = self.original.open() if self.mode == "RGB" else _stored(self.original.read())
            self.im, self.palette, self.info = decoded.im, decoded.palette, decoded.info
            self._is_decoded = True
        return super().load()

    def is_unchanged(self) -> bool:
        """Whether the pixels are still those of `original`."""
        if not self._is_decoded:
            return True
        fresh = LazyImage(self.original)
        fresh.load()
        return self == fresh

    def __reduce__(self) -> tuple[Any, ...]:
        return PIL.Image.Image, (), self.__getstate__()


def checked_shape(data: bytes, name: str, *, keep_mode: bool) -> tuple[tuple[int, int], str]:
    """A file's upright size, and its mode: RGB unless `keep_mode`.

    It decodes the file, which alone finds one cut short.
    """
    with _opened(data, name) as picture:
        width, height = picture.size
        picture.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        picture.load()
        if not keep_mode:
            _check_greys(picture, name)
        size = (height, width) if _orientation(picture) in _SIDEWAYS else (width, height)
        return size, picture.mode if keep_mode else "RGB"


def format_of(data: bytes) -> str:
    """Pillow's name for a file's format."""
    with _opened(data, "the image") as picture:
        return "JPEG" if picture.format == "MPO" else str(picture.format)  # MPO is a camera's JPEG.


def is_plain(data: bytes) -> bool:
    """Whether every reader decodes a file alike: it is an upright, opaque RGB JPEG or PNG."""
    with _opened(data, "the image") as picture:
        return (
            picture.format in ("JPEG", "PNG")
            and picture.mode == "RGB"
            and not {"transparency", "icc_profile"} & picture.info.keys()
            and _orientation(picture) not in _UPRIGHT
        )


def data_url(data: bytes) -> str:
    return f"data:image/{format_of(data).lower()};base64,{base64.b64encode(data).decode()}"


def jpeg_url(picture: PIL.Image.Image, **options: Any) -> str:
    """The data URL of a JPEG of an RGB image, under Pillow's options for that format."""
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return data_url(file.getvalue())


def decode(data: bytes, within: int | None) -> PIL.Image.Image:
    """A file as it looks, scaled down until neither side is longer than `within`."""
    with _opened(data, "the image") as picture:
        if within is None:
            return _as_it_looks(picture)
        picture.draft(None, (within, within))  # A JPEG is then decoded at a smaller size.
        seen = _as_it_looks(picture)
    seen.thumbnail((within, within))
    return seen


def encode(
    picture: PIL.Image.Image, *, keep_mode: bool = False
) -> tuple[bytes, tuple[int, int], str]:
    """A lossless file of a PIL image as it looks, or else in its own mode; its size; its mode."""
    with _reporting_damage("the image"):
        _check_pixels(picture.size, "the image")
        keeps = keep_mode and picture.mode in (*_PNG_MODES, *_TIFF_MODES)
        saved = _upright(picture) if keeps else _as_it_looks(picture)
    kind = "TIFF" if saved.mode in _TIFF_MODES else "PNG"
    saved.save(file := io.BytesIO(), kind, compress_level=1)
    return file.getvalue(), saved.size, saved.mode


def _stored(data: bytes) -> PIL.Image.Image:
    """A file's own values, such as a mask's labels, in its own mode."""
    with _opened(data, "the image") as picture:
        return _upright(picture)


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[PIL.Image.Image]:
    """Read a file's header, and refuse an enormous image before any pixel is decoded."""
    with _reporting_damage(name), PIL.Image.open(io.BytesIO(data), formats=FORMATS) as picture:
        _check_pixels(picture.size, name)
        yield picture


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise _too_many_pixels(name) from None
    except PIL.UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise BadImage(f"{name} is damaged, or is in none of the formats {formats}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise BadImage(f"{name} is damaged: {str(error).rstrip('.')}. Replace it.") from None


def _check_pixels(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_many_pixels(name)
    if 0 in size:
        raise BadImage(f"{name} has no pixels.")


def _too_many_pixels(name: str) -> BadImage:
    return BadImage(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.")


def _orientation(picture: PIL.Image.Image) -> Any:
    """A loaded image's EXIF orientation. A TIFF has none left, since loading turns it upright."""
    try:
        return picture.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # A viewer shows an image with damaged metadata as it is stored.
        return None


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A new image in the same mode, with only the metadata that says how its values look."""
    picture.load()
    turn = _UPRIGHT.get(_orientation(picture))
    upright = picture.copy() if turn is None else picture.transpose(turn)
    upright.info = {k: v for k, v in picture.info.items() if k in ("transparency", "icc_profile")}
    return upright


def _as_it_looks(picture: PIL.Image.Image) -> PIL.Image.Image:
    """A new sRGB image without metadata, as a viewer shows `picture` on a white page."""
    picture.load()
    turn, profile = _UPRIGHT.get(_orientation(picture)), picture.info.get("icc_profile")
    picture = _in_8_bits(picture)
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        seen = PIL.Image.new("RGB", picture.size, "white")
        seen.paste(_in_srgb(picture.convert("RGB"), profile), mask=picture)
    else:
        seen = _in_srgb(picture, profile)
    seen.info = {}
    return seen if turn is None else seen.transpose(turn)


def _in_8_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scale deep greys to 8 bits. Pillow's own conversion clips them, which gives a white page."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    _check_greys(picture, "the image")
    greys, white = picture.convert("F" if picture.mode == "F" else "I"), _white(picture)
    scaled = greys.point(lambda value: value * (255 / white) + 0.5).convert("L")
    if "transparency" in picture.info:
        scaled.info["transparency"] = round(picture.info["transparency"] * 255 / white)
    return scaled


def _white(picture: PIL.Image.Image) -> int:
    """The value of white among deep greys. It is fixed, so that equal values always look alike."""
    return 1 if picture.mode == "F" else 65535


def _check_greys(picture: PIL.Image.Image, name: str) -> None:
    """Refuse 32-bit greys on another scale. A mere overshoot, as from a filter, is clipped."""
    if picture.mode in ("I", "F"):
        extrema: Any = picture.getextrema()
        (darkest, brightest), white = extrema, _white(picture)
        if darkest < -white / 2 or brightest > white * 3 / 2:
            raise BadImage(
                f"{name} has greys from {darkest:g} to {brightest:g}, where 0 is black and "
                f"{white:,} is white. Scale them, or save it with 8 bits."
            )


def _in_srgb(picture: PIL.Image.Image, profile: bytes | None) -> PIL.Image.Image:
    """A new RGB image, converted from any colour profile, such as a phone's or a printer's."""
    picture = picture if picture.mode in ("CMYK", "L") else picture.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # A viewer ignores a profile that is unfit.
            stored = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(stored).startswith("sRGB"):
                srgb = ImageCms.createProfile("sRGB")
                return ImageCms.buildTransform(stored, srgb, picture.mode, "RGB").apply(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")
