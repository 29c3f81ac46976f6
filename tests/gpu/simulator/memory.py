"""Where a tensor is: a mark on its storage, which all of its views share."""

from contextlib import contextmanager
from enum import Enum

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor


class Place(Enum):
    HOST = "host"
    PINNED = "pinned host memory"
    DEVICE = "device"
    EITHER = "either"
    """Made from nothing by autograd's C++, which would have chosen the right device."""


def place_of(tensor):
    while is_batchedtensor(tensor):  # `transformers` builds some masks under `vmap`.
        tensor = get_unwrapped(tensor)
    return getattr(tensor.untyped_storage(), "place", Place.HOST)


def on_device(tensor):
    return place_of(tensor) in (Place.DEVICE, Place.EITHER)


def tensors_in(*values):
    """The tensors among some arguments or results, however they are nested."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def size_in_bytes(tensor):
    """The bytes that a kernel reads of the tensor. What is broadcast is read once."""
    size = tensor.itemsize if tensor.numel() else 0
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else 1
    return size


def spoil(storage):
    """Fill memory that must not be read with NaN, which is -1 as an integer."""
    torch.empty(0, dtype=torch.uint8).set_(storage).fill_(255)


@contextmanager
def unobserved():
    """Run plain PyTorch on the CPU, which the simulation does not see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
