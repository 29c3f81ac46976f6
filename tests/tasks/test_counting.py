from collections import Counter

import numpy as np
import pytest

from covey import data
from covey.images import images_in


@pytest.fixture(scope="module")
def splits():
    return data.load("counting", "data.train"), data.load("counting", "data.eval")


def shapes(example):
    """How many circles and squares there are. Only a square fills its bounding box."""
    [image] = images_in(example.messages)
    ink = np.asarray(image.open().convert("L")) < 255
    cells = [
        cell for cell in ink.reshape(4, 64, 4, 64).swapaxes(1, 2).reshape(16, 64, 64) if cell.any()
    ]
    assert not any(cell[[0, -1]].any() or cell[:, [0, -1]].any() for cell in cells)
    squares = sum(cell.sum() == cell.any(0).sum() * cell.any(1).sum() for cell in cells)
    return len(cells) - squares, squares


def test_every_picture_has_as_many_circles_as_its_answer_says(splits):
    for split in splits:
        counts = [*map(shapes, split)]
        assert counts == [(int(each.answer), each.columns["squares"]) for each in split]
        assert set(Counter(counts).values()) == {len(split) // 24}


def test_no_picture_comes_twice(splits):
    train, test = splits
    assert (len(train), len(test)) == (240, 120)
    assert len({image for each in train + test for image in images_in(each.messages)}) == 360
    assert data.overlap(train, test) == 0
