"""Run functions of a batch as CUDA graphs: one launch in place of hundreds."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from covey.errors import RunError
from covey.kernels.hardware import is_out_of_memory
from covey.kernels.transfers import staged
from covey.runtime.garbage import no_garbage_collection

_MAX_GRAPHS = 256
"""Clients of `covey serve` can ask for any number of sampling parameters, and each has a graph."""


def enabled() -> bool:
    return os.environ.get("COVEY_CUDA_GRAPHS") != "0"


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    output: Tensor


class CudaGraphs:
    """A graph for each function and batch size. They share memory, since one runs at a time.

    A replay repeats the same kernels on the same addresses, and runs no Python. So a function must
    never wait for the device, and every tensor that it reads must be changed only in place.
    """

    def __init__(self, device: torch.device, capturable: Callable[[], bool]) -> None:
        """`capturable` is asked after a function's first call, in which its kernels are checked."""
        self._capturable = capturable
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`, which is valid until the next call. `key` names the function.

        The first axis of each tensor is the batch. It is padded to one of a few sizes: with zeros
        for an input from the CPU, and with earlier rows for one that is on the device.
        """
        count = len(inputs[0])
        rows = padded_size(count)
        graph = self._graphs.get((key, rows))
        if graph:
            buffers = graph.inputs
        else:
            buffers = [x.new_zeros((rows, *x.shape[1:]), device=self._device) for x in inputs]
        for buffer, given in zip(buffers, inputs, strict=True):
            if given.is_cpu:
                padded = functional.pad(given, (0, 0) * (given.ndim - 1) + (0, rows - count))
                buffer.copy_(staged(padded, self._device), non_blocking=True)
            else:
                buffer[:count] = given
        if graph:
            graph.replay()
            return graph.output[:count]
        if len(self._graphs) == _MAX_GRAPHS or not self._capturable():
            return function(*buffers)[:count]
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            # Kernels compile in this first call, which does the work. A capture runs nothing.
            output = function(*buffers)
            current.wait_stream(self._stream)
            if self._capturable():
                # Collecting an old graph calls CUDA in a way that invalidates a capture.
                with no_garbage_collection():
                    self._graphs[key, rows] = self._capture(function, buffers)
        return output[:count]

    def _capture(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> _Graph:
        # A capture can neither use the allocator's cached blocks nor free them to make room.
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        # The learner may be at work on another thread.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            try:
                output = function(*inputs)
            finally:
                graph.capture_end()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # PyTorch's allocator is not left in a state that is safe to go on with.
            raise RunError(
                f"A CUDA graph could not be captured. Set COVEY_CUDA_GRAPHS=0, and resume.\n{error}"
            ) from error
        return _Graph(inputs, graph.replay, output)


def padded_size(rows: int) -> int:
    """The batch size whose graph runs this many rows: 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128..."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 16 < rows <= power * 3 // 4 else power
