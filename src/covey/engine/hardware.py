"""What this machine offers: a device, a dtype and memory."""

import psutil
import torch

from covey.errors import InputError
from covey.machine import container_headroom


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
