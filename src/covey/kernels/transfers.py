"""Copies between the host and a GPU that do not wait for the work that is queued there."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on the device."""
    return staged(tensor, device).to(device, non_blocking=device.type == "cuda")


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor in pinned memory, from which a GPU can copy it while the host goes on."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Download:
    """A copy of a tensor to the CPU, which starts now and is waited for in `result`."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def result(self) -> Tensor:
        if self._done:
            self._done.synchronize()
        return self._copy
