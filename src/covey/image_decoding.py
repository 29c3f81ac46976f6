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


class LazyImage(PIL.Image.Image):
    """A PIL image in RGB that is decoded when its pixels are first used."""

    def __init__(self, image: Any) -> None:
        super().__init__()
        self._size, self._mode = image.size, "RGB"
        self.undecoded = image
        """The `covey.images.Image`. None once the pixels are loaded, since they may then change."""

    def load(self) -> Any:
        if image := self.undecoded:
            self.im, self.undecoded = image.open().im, None
        return super().load()

    def __reduce__(self) -> tuple[Any, ...]:
        return PIL.Image.frombytes, (self.mode, self.size, self.tobytes())


def checked_size(data: bytes, name: str) -> tuple[int, int]:
    """A file's upright width and height. It decodes the file, which alone finds one cut short."""
    with _opened(data, name) as picture:
        width, height = picture.size
        picture.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        picture.load()
        return (height, width) if _orientation(picture) in _SIDEWAYS else (width, height)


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


def encode(picture: PIL.Image.Image) -> tuple[bytes, tuple[int, int]]:
    """A PNG file of a PIL image as it looks, and its width and height."""
    with _reporting_damage("the image"):
        _check_pixels(picture.size, "the image")
        seen = _as_it_looks(picture)
    file = io.BytesIO()
    seen.save(file, "PNG", compress_level=1)
    return file.getvalue(), seen.size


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
    greys = picture.convert("I" if picture.mode != "F" else "F")
    if picture.mode.startswith("I;16"):
        white = 65535
    else:  # These modes do not say what their range is.
        brightest: Any = greys.getextrema()[1]
        usual = (1, 255, 65535) if picture.mode == "F" else (255, 65535)
        white = next((top for top in usual if brightest <= top), brightest)
    scaled = greys.point(lambda value: value * (255 / white) + 0.5).convert("L")
    if "transparency" in picture.info:
        scaled.info["transparency"] = round(picture.info["transparency"] * 255 / white)
    return scaled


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
