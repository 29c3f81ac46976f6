"""The counting task: say how many circles a picture has, among squares that do not count."""

from collections.abc import Iterator
from importlib.util import find_spec
from random import Random
from typing import Any

from covey.errors import missing_extra
from covey.seeds import derive

_ROWS = {"train": 240, "test": 120}
_QUESTION = "How many circles are there? Answer with a number."
_MOST_CIRCLES = 6
_MOST_SQUARES = 4
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")
_CELLS = 4
"""A picture is a grid of this many cells to a side. Each holds at most one shape."""
_CELL_PIXELS = 64
_RADII = range(16, 25)
_MARGIN = 3


def rows(split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the columns of one split's rows. Every answer is equally common."""
    if find_spec("PIL") is None:
        raise missing_extra("counting", "images")
    for index in range(_ROWS[split]):
        rng = Random(derive("counting", split, index))
        circles = 1 + index % _MOST_CIRCLES
        squares = 1 + index // _MOST_CIRCLES % _MOST_SQUARES
        row = {
            "id": f"{split}-{index + 1}",
            "image": _picture(rng, circles, squares),
            "prompt": _QUESTION,
            "answer": str(circles),
            "response": str(circles),
            "squares": squares,
        }
        yield f"counting:{split}, picture {index + 1}", row


def _picture(rng: Random, circles: int, squares: int) -> Any:
    """A PIL image of shapes in random places, sizes and colours. No two shapes touch."""
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (_CELLS * _CELL_PIXELS,) * 2, "white")
    canvas = ImageDraw.Draw(picture)
    shapes = [canvas.ellipse] * circles + [canvas.rectangle] * squares
    for draw, cell in zip(shapes, rng.sample(range(_CELLS**2), len(shapes)), strict=True):
        radius = rng.choice(_RADII)
        inside = range(radius + _MARGIN, _CELL_PIXELS - radius - _MARGIN)
        y, x = (place * _CELL_PIXELS + rng.choice(inside) for place in divmod(cell, _CELLS))
        draw((x - radius, y - radius, x + radius, y + radius), fill=rng.choice(_COLOURS))
    return picture
