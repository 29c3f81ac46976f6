"""Helpers for launching Triton kernels."""

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if it is not contiguous and aligned to 16 bytes.

    Triton would compile another kernel for a misaligned address, which no check has seen.
    """
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


# Triton's own versions of these two take microseconds, because kernels can call them too.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_2(count: int) -> int:
    """The smallest power of 2 that is at least `count`. Triton's blocks have no other sizes."""
    return 1 << max(count - 1, 0).bit_length()


def warps_for(elements: int) -> int:
    """How many warps give each thread 8 of a block's elements: one 16-byte load of bfloat16."""
    return min(max(elements // 256, 1), 16)
