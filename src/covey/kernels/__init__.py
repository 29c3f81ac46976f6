"""The operations that a step spends its time in, and the choice of their implementation.

`reference.Kernels` defines each one in PyTorch. A faster implementation, the C of `native/`
or the Triton of `triton/`, subclasses it, overrides what it speeds up, and is tested against it.
"""

import functools
import logging
import os

import torch

from covey.errors import InputError
from covey.kernels.native import NativeKernels
from covey.kernels.native.library import BuildError, Library
from covey.kernels.reference import Kernels

_log = logging.getLogger("covey")


def choose(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The fastest kernels that work here, unless COVEY_KERNELS=plain asks for the reference."""
    wanted = os.environ.get("COVEY_KERNELS") or "auto"
    if wanted not in ("auto", "plain"):
        raise InputError(f"COVEY_KERNELS is {wanted!r}. Set it to 'auto' or 'plain', or unset it.")
    if device.type not in ("cpu", "cuda") or dtype not in (torch.float32, torch.bfloat16):
        return Kernels()
    if wanted == "plain":
        _log.info("Using PyTorch's kernels, because COVEY_KERNELS is 'plain'.")
        return Kernels()
    return _native_or_reference(dtype) if device.type == "cpu" else _triton_or_reference()


@functools.cache
def _native_or_reference(dtype: torch.dtype) -> Kernels:
    try:
        return NativeKernels(Library(dtype))
    except BuildError as error:
        _log.warning(
            "Using PyTorch's slower kernels: %s. For covey's own, install GCC, "
            "or set CC to a C compiler that has OpenMP.",
            error,
        )
        return Kernels()


@functools.cache
def _triton_or_reference() -> Kernels:
    try:
        from covey.kernels.triton import TritonKernels, start_driver
    except ImportError as error:
        _log.warning(
            "Using PyTorch's slower kernels: %s. For covey's own, install the version of Triton "
            "that your PyTorch asks for.",
            error,
        )
        return Kernels()
    try:
        start_driver()
    except Exception as error:  # Triton passes on whatever its compiler or the loader raised.
        _log.warning(
            "Using PyTorch's slower kernels: Triton cannot build its launcher (%s). For covey's "
            "own, install GCC and Python's headers, or set CC to a C compiler.",
            " ".join(str(error).split()),
        )
        return Kernels()
    return TritonKernels()
