"""Pure functions of tensors: the loss, importance weights, and top-k and top-p truncation.

This file itself does not import torch, so that the command can use `mean` and start quickly.
"""

from collections.abc import Iterable
from statistics import fmean


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
