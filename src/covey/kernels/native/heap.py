"""Allocate large CPU tensors without faulting their pages in again at every step.

`tune` makes glibc's heap keep freed memory. The largest tensors, logits and the KV cache, are
mapped outside that heap.
"""

import ctypes
import math
import mmap
import platform
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from covey.kernels.hardware import cache_holders
from covey.kernels.native.library import Library

_HUGE_PAGED_BYTES = 4 * 2**30
_LARGE_CACHE_BYTES = 256 * 2**20
_LARGE_MATRIX_BYTES = 32 * 2**20
_LARGE_BLOCK_BYTES = 2**20
_ALIGNMENT = 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Mappings:
    """Memory mappings for large matrices. The one that was freed last is kept for reuse.

    New pages take as long to fault in as to fill with logits.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=1)

    def lend(self, size: int) -> memoryview:
        """At least `size` bytes, which come back when the view is garbage-collected."""
        # The next may be a little larger, and pages that are never written cost nothing.
        memory = self._take_spare(size) or _huge_paged(size + size // 4)
        loan = memoryview(memory)
        weakref.finalize(loan, self._spare.append, memory)
        return loan

    def release(self) -> None:
        self._spare.clear()

    def _take_spare(self, size: int) -> mmap.mmap | None:
        """The kept mapping, unless it is too small, or so large that lending it would waste it.

        An activation could hold it for a whole micro-batch.
        """
        with suppress(IndexError):
            if size <= len(spare := self._spare.pop()) <= 2 * size:
                return spare
        return None


_mappings = _Mappings()
cache_holders.add(_mappings)


def tune(library: Library, *, trim: bool = False) -> None:
    """Make the heap keep freed memory. With `trim`, first return its free pages to the system."""
    library.tune_heap(_HUGE_PAGED_BYTES, trim)


@contextmanager
def mapping_large_blocks() -> Iterator[None]:
    """Within this block, glibc maps large tensors outside its heap, so freeing returns them.

    Loading frees as much as it keeps, in between what it keeps, which no later step could reuse.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    try:
        yield
    finally:
        # Once it is set, glibc no longer raises the threshold itself. These are where that ends.
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def empty_kv_pool(library: Library, size: tuple[int, ...], layers: int) -> Tensor:
    """An uninitialised int32 tensor for one of a KV cache's layers. Some may never be written."""
    nbytes = 4 * math.prod(size)
    if layers * nbytes < _LARGE_CACHE_BYTES:
        return torch.empty(size, dtype=torch.int32)
    # The heap's huge pages would make all of it resident. Outside the heap it cannot reuse what
    # the learner has freed, so that is given back first.
    _mappings.release()
    tune(library, trim=True)
    return torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.int32).view(size)


def empty_matrix(like: Tensor, rows: int, columns: int) -> Tensor:
    """An uninitialised [rows, columns] tensor, with the dtype of `like`."""
    size = rows * columns * like.itemsize
    if size >= _LARGE_MATRIX_BYTES:
        # In the heap, small blocks would fragment freed logits' space, and it would keep growing.
        memory = torch.frombuffer(_mappings.lend(size), dtype=torch.uint8, count=size)
    elif size >= _LARGE_BLOCK_BYTES:
        # PyTorch asks for aligned blocks, for which glibc cannot reuse a freed one of that size.
        memory = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    else:
        return like.new_empty(rows, columns)
    start = -memory.data_ptr() % _ALIGNMENT // like.itemsize
    return like.new_empty(0).set_(memory.untyped_storage(), start, (rows, columns), (columns, 1))


def _huge_paged(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
