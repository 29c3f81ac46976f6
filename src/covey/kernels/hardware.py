"""What this machine offers: a device, a dtype and memory."""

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
from covey.runtime.machine import container_headroom

# What this machine offers: a device, a dtype and memory.


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if not present[name]:
        raise InputError(f'device: PyTorch finds no {name} device here. Set device = "auto".')
    # By number, since the current device is set for each thread apart.
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    wanted = _has_bfloat16(device) if name == "auto" else name == "bfloat16"
    return torch.bfloat16 if wanted else torch.float32


def int8_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether covey's int8 products beat bfloat16 here. AMX's bfloat16 has not been compared."""
    features = torch.cpu.get_capabilities()
    suits = features.get("avx512_vnni") and not features.get("amx_bf16")
    return device.type == "cpu" and dtype == torch.bfloat16 and bool(suits)


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = min([psutil.virtual_memory().available, *container_headroom()])
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return free


def _has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products have instructions of their own. Emulated, they are far slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()


# Running out of memory: how to tell, how to make room, and what to say.


# Only CUDA's allocator has an exception of its own. These are the CPU's, MPS's and libraries'.
_SYMPTOMS = ("DefaultCPUAllocator", "out of memory", "std::bad_alloc", "ALLOC_FAILED")


class CacheHolder(Protocol):
    def release(self) -> None:
        """Free whatever is held only in case it is needed again."""


cache_holders: WeakSet[CacheHolder] = WeakSet()
"""Those in this process who hold memory between their turns, which the next in turn may need."""


def reclaim() -> None:
    for holder in list(cache_holders):
        holder.release()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    foreign = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return foreign and any(symptom in str(error) for symptom in _SYMPTOMS)


def recover(failed: str) -> None:
    """Call it outside the `except` block, whose traceback holds on to the failed tensors."""
    logging.getLogger("covey").warning("Out of memory while %s. Going on with less.", failed)
    reclaim()
    gc.collect()
    reclaim()  # What was just collected may have gone to a borrower.
    torch.cuda.empty_cache()


def exhausted(failed: str) -> RunError:
    return RunError(
        f"Out of memory while {failed}, which cannot be made any smaller. Close other programs on "
        "this device, or use shorter episodes (rollout.max_tokens), a lower lora.rank above 0, "
        'quantize = "nf4", or a smaller model.'
    )


@contextmanager
def needed_for(doing: str) -> Iterator[None]:
    """For work that has no batch to shrink."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise exhausted(doing) from error
        raise
