"""Image files as people save them, against the pixels that they were made from."""

import base64
import copy
import io
import os
import pickle
import struct
import subprocess
import sys
import zlib
from hashlib import sha256

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms, ImageDraw

from covey.images import BadImage, ImageSpan, as_image, as_pil, keyed

CORNERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8)
UPRIGHT = CORNERS.repeat(16, 0).repeat(32, 1)


def saved(picture, kind="PNG", **options):
    if isinstance(picture, np.ndarray):
        picture = PIL.Image.fromarray(picture)
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_looks_like(value, pixels, tolerance=0.0):
    """Both the file and the PIL image that a user would open from it."""
    for image in (as_image(value), as_image(PIL.Image.open(io.BytesIO(value)))):
        seen = image.open()
        assert (seen.mode, seen.size, image.size) == ("RGB", *[pixels.shape[1::-1]] * 2)
        assert np.abs(np.asarray(seen, float) - pixels).mean() <= tolerance


STORED = {  # By the EXIF standard's table of where the first row and column are.
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_rotated_photograph_is_upright(kind):
    for orientation, stored in STORED.items():
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        assert_looks_like(saved(stored.copy(), kind, exif=exif), UPRIGHT, 8)


def test_damaged_metadata_is_ignored():
    assert_looks_like(saved(UPRIGHT, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense"), UPRIGHT)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGB", "BMP"),
        ("RGB", "PPM"),
    ],
)
def test_other_modes_keep_their_colours(mode, kind):
    assert_looks_like(saved(PIL.Image.fromarray(UPRIGHT).convert(mode), kind), UPRIGHT, 2)


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_looks_like(saved(UPRIGHT[..., ::-1].copy(), icc_profile=swapped), UPRIGHT, 0.5)


def test_what_is_transparent_is_white():
    black = np.zeros((1, 3, 4), np.uint8)
    black[..., 3] = [0, 51, 255]
    greys = np.array([[[255] * 3, [204] * 3, [0] * 3]])
    assert_looks_like(saved(black), greys)
    assert_looks_like(saved(black, "WEBP", lossless=True), greys)
    assert_looks_like(saved(black[..., 2:].copy()), greys)
    palette = PIL.Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    palette.putpalette([0, 0, 0, 204, 204, 204, 0, 0, 0])
    assert_looks_like(saved(palette, transparency=0), greys)


@pytest.mark.parametrize(
    ("dtype", "white", "kind"),
    [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("<u2", 65535, "PPM"), ("<f4", 1, "TIFF")],
)
def test_deep_greys_are_scaled_and_not_clipped(dtype, white, kind):
    ramp = np.arange(256)[None]
    assert_looks_like(saved((ramp * white / 255).astype(dtype), kind), ramp[..., None].repeat(3, 2))


@pytest.mark.parametrize(
    ("dtype", "kind", "values", "greys"),
    [
        ("<f4", "TIFF", [-0.01, 0.4, 1.001], [0, 102, 255]),
        ("<u2", "PPM", [0, 100, 255], [0, 0, 1]),
        ("<u2", "PPM", [0, 100, 256], [0, 0, 1]),
    ],
)
def test_deep_greys_have_one_scale_whatever_their_peak(dtype, kind, values, greys):
    assert_looks_like(saved(np.array([values], dtype), kind), np.array([greys])[..., None])


def test_greys_on_another_scale_are_not_shown():
    depths = PIL.Image.new("F", (2, 2), 255)
    for value in (depths, saved(depths, "TIFF"), as_image(depths, keep_mode=True)):
        with pytest.raises(BadImage, match="greys from 255 to 255"):
            as_image(value)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "CMYK", "I;16", "I", "F"])
def test_an_image_for_users_code_keeps_its_values(mode):
    mask = PIL.Image.fromarray(UPRIGHT).convert(mode)
    mask = mask.point(lambda value: value / 255) if mode == "F" else mask
    image = pickle.loads(pickle.dumps(as_image(mask, keep_mode=True)))
    for given in (as_pil(image), pickle.loads(pickle.dumps(as_pil(image)))):
        assert given.mode == mode and np.array_equal(given, mask)
        assert as_image(given).mode == "RGB" and as_image(given).open() == as_image(mask).open()


def test_reading_a_lazy_images_pixels_leaves_it_the_same_file():
    image = as_image(saved(UPRIGHT, "JPEG"))
    np.asarray(given := as_pil(image))
    assert as_image(given) is image


def test_every_way_to_give_one_file_is_the_same_image(tmp_path):
    data = saved(UPRIGHT)
    (path := tmp_path / "in here" / "a.png").parent.mkdir()
    path.write_bytes(data)
    text = base64.b64encode(data).decode()
    ways = [data, path, str(path), path.as_uri(), " in here/a.png", "in here\\a.png", text]
    ways += [f"data:image/png;base64,{text.rstrip('=')}", {"bytes": data, "path": "gone.png"}]
    images = {as_image(way, tmp_path) for way in ways}
    assert [(image.digest, image.read()) for image in images] == [(sha256(data).hexdigest(), data)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_that_was_cut_short_is_refused(kind):
    data = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), kind)
    for length in (0, 20, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(BadImage, match="damaged"):
            as_image(data[:length])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8_001, 10_000, 100_000])
def test_an_enormous_image_is_refused_by_its_header(side):
    data = saved(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(BadImage, match="more than 64,000,000 pixels"):
        as_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_what_is_no_image_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(100_000_001)
    causes = {
        "pipe": "no image file",
        ".": "no image file",
        "a\0b": "no image file",
        "x" * 5000: "image",
        "huge.png": "100,000,000 bytes",
        "data:image/png;base64,A": "base64",
        "http://127.0.0.1/a.png": "URL",
        saved(UPRIGHT, "EPS"): "none of the formats",
        7: "not an image",
    }
    for value, cause in causes.items():
        with pytest.raises(BadImage, match=cause):
            as_image(value, tmp_path)


def test_a_pickle_carries_the_bytes_and_a_changed_file_is_noticed(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(UPRIGHT))
    image = as_image(path)
    pickled = pickle.dumps(image)
    path.write_bytes(saved(CORNERS))
    assert pickle.loads(pickled).read() == saved(UPRIGHT)
    with pytest.raises(BadImage, match="has changed"):
        image.open()


def test_a_lazy_pil_image_acts_as_any_other():
    image = as_image(saved(UPRIGHT))
    assert as_image(as_pil(image)) is image
    uses = [np.asarray, copy.deepcopy, lambda pil: pickle.loads(pickle.dumps(pil))]
    uses += [lambda pil: pil.convert("RGB"), lambda pil: PIL.Image.open(io.BytesIO(saved(pil)))]
    for use in uses:
        assert np.array_equal(use(as_pil(image)), UPRIGHT)
    ImageDraw.Draw(drawn := as_pil(image)).point((0, 0), "black")
    assert as_image(drawn).open().getpixel((0, 0)) == (0, 0, 0)
    assert as_pil(image).getpixel((0, 0)) == (255, 0, 0)


def test_keys_differ_only_under_different_images():
    first, second = as_image(saved(UPRIGHT)), as_image(saved(CORNERS))
    tokens = [1, 9, 9, 2, 9, 9]
    keys = keyed(tokens, [ImageSpan(first, 1, 3), ImageSpan(second, 4, 6)])
    assert (keys[0], keys[3], len(set(keys))) == (1, 2, 6)
    assert all(-(2**63) <= keys[index] < -1 for index in (1, 2, 4, 5))
    assert keyed(tokens[:2], [ImageSpan(first, 1, 3), ImageSpan(second, 4, 6)]) == keys[:2]


def test_text_needs_no_pillow():
    script = """
import sys
sys.modules["PIL"] = None
from covey import data, rewards
assert data.load([{"prompt": [{"role": "user", "content": [{"text": "Q"}]}], "image": None}], "t")
data.load([{"prompt": "Q", "image": b"bytes"}], "t")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs the images extra" in result.stderr.splitlines()[-1]
