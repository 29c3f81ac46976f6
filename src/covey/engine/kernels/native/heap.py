"""Where tensors get their memory: a heap that keeps what is freed, or, if large, beside it."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from covey.engine.kernels.native.library import Library

_HUGE_PAGED_BYTES = 4 * 2**30
_LARGE_CACHE_BYTES = 256 * 2**20
_LARGE_MATRIX_BYTES = 32 * 2**20

_spare: deque[mmap.mmap] = deque(maxlen=1)
"""The last large matrix's memory. New pages take as long to fault in as to fill with logits."""


def tune(library: Library, *, trim: bool = False) -> None:
    library.tune_heap(_HUGE_PAGED_BYTES, trim)


def empty_cache(library: Library, count: int) -> Tensor:
    """Words, many of which may never be written."""
    if 4 * count < _LARGE_CACHE_BYTES:
        return torch.empty(count, dtype=torch.int32)
    # The heap's huge pages would make all of it resident. Outside the heap it cannot reuse what
    # the learner has freed, so that is given back first.
    _spare.clear()
    tune(library, trim=True)
    return torch.frombuffer(mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE), dtype=torch.int32)


def empty_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    size = rows * columns * like.itemsize
    if size < _LARGE_MATRIX_BYTES:
        return like.new_empty(rows, columns)
    # Small blocks settle in the hole that logits leave, so the heap would grow for the next ones.
    memory = _mapping(size)
    loan = memoryview(memory)
    weakref.finalize(loan, _spare.append, memory)
    storage = torch.frombuffer(loan, dtype=like.dtype, count=rows * columns).untyped_storage()
    return like.new_empty(0).set_(storage, 0, (rows, columns), (columns, 1))


def _mapping(size: int) -> mmap.mmap:
    with suppress(IndexError):
        if len(spare := _spare.pop()) >= size:
            return spare
    # The next may be a little larger, and pages that are never written cost nothing.
    memory = mmap.mmap(-1, size + size // 4, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
