"""The compute device: choose it and its dtype, measure its memory, and handle running out."""

import errno
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakSet

import psutil
import torch

from covey.errors import InputError, RunError
from covey.runtime.machine import container_headroom, container_limits


def choose_device(name: str) -> torch.device:
    """The device for the `device` setting. "auto" prefers CUDA, then MPS, then the CPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if not present[name]:
        raise InputError(f'device: PyTorch finds no {name} device here. Set device = "auto".')
    if name != "cuda":
        return torch.device(name)
    # cuDNN's attention builds a plan for each new shape, and no two batches have the same.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # With an index, because each thread has a current device of its own.
    return torch.device(name, torch.cuda.current_device())


def make_current(device: torch.device) -> None:
    """Make this the calling thread's GPU, on which Triton launches and CUDA graphs are captured."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """The compute dtype for the `dtype` setting. "auto" is bfloat16 where that is fast."""
    wanted = _has_bfloat16(device) if name == "auto" else name == "bfloat16"
    return torch.bfloat16 if wanted else torch.float32


def int8_pays(device: torch.device) -> bool:
    """Whether covey's int8 products are worth their rounding here.

    They are with AVX-512 VNNI, even beside AMX's bfloat16.
    """
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def free_memory(device: torch.device) -> int:
    """How many more bytes this process can allocate on the device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = min([psutil.virtual_memory().available, *container_headroom()])
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return free


def total_memory(device: torch.device) -> int:
    """The size of the device's memory in bytes, whatever is using it."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min([psutil.virtual_memory().total, *container_limits()])


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulation is far slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()


# Only CUDA's allocator has an exception of its own. These are the CPU's, MPS's and libraries'.
_OUT_OF_MEMORY_MESSAGES = ("DefaultCPUAllocator", "out of memory", "std::bad_alloc", "ALLOC_FAILED")


class CacheHolder(Protocol):
    """An object that keeps memory for reuse, and can give it up on request."""

    def release(self) -> None:
        """Free whatever is held only in case it is needed again."""


cache_holders: WeakSet[CacheHolder] = WeakSet()
"""The objects in this process that `reclaim` asks to free their memory."""


def reclaim() -> None:
    """Free all memory that is only kept for reuse."""
    for holder in list(cache_holders):
        holder.release()


def release_memory() -> None:
    """Free all memory that is only kept for reuse, and let other processes have it."""
    reclaim()
    torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error is a failed allocation, on any device."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    foreign = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return foreign and any(symptom in str(error) for symptom in _OUT_OF_MEMORY_MESSAGES)


def recover(activity: str) -> None:
    """Warn that `activity` ran out of memory, and free what can be freed before a retry.

    Call it outside the `except` block, whose traceback keeps the failed tensors alive.
    """
    logging.getLogger("covey").warning("Out of memory while %s. Going on with less.", activity)
    reclaim()
    gc.collect()
    reclaim()  # What was just collected may have gone to a cache holder.
    torch.cuda.empty_cache()


def exhausted(activity: str) -> RunError:
    """The error for work that runs out of memory at its smallest size."""
    return RunError(
        f"Out of memory while {activity}, which cannot be made any smaller. Close other programs "
        "on this device, or use shorter episodes (rollout.max_tokens), a lower lora.rank above 0, "
        'quantize = "nf4", or a smaller model.'
    )


@contextmanager
def needed_for(activity: str) -> Iterator[None]:
    """Turn running out of memory into a clear error, around work that has no batch to shrink."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise exhausted(activity) from error
        raise
