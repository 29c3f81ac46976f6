"""The functions of `torch.cuda`, for the simulated device."""

import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch

from tests.gpu.simulator.graphs import Graph
from tests.gpu.simulator.memory import unobserved

MEMORY = 80 * 2**30
_TOLD_OF_THE_GPU = "covey.", "tests.", "transformers.integrations.moe"


class Event:
    def __init__(self, device):
        self._device = device
        self._downloads = 0

    def record(self, stream=None):
        self._downloads = len(self._device.downloads)

    def synchronize(self):
        with unobserved():
            self._device.wait("an event", downloads=self._downloads)


class Stream:
    """All streams run in the order of the calls, so none has to wait for another."""

    def __init__(self, device, index=None):
        self._device = device

    def wait_stream(self, other):
        pass

    def record_event(self):
        event = Event(self._device)
        event.record()
        return event

    def synchronize(self):
        with unobserved():
            self._device.wait("a stream")


def _if_told(answer, real):
    """Other callers find no GPU. They would remember one in later tests, or fetch its kernels."""

    def ask(*arguments, **options):
        is_told = sys._getframe(1).f_globals["__name__"].startswith(_TOLD_OF_THE_GPU)
        return answer if is_told else real(*arguments, **options)

    return ask


def installed(device):
    """A context in which `torch.cuda` is this device."""
    default = Stream(device)

    @contextmanager
    def on_stream(stream):
        before, device.thread.stream = device.thread.stream, None if stream is default else stream
        try:
            yield
        finally:
            device.thread.stream = before

    def allocated(index=None):
        return sum(storage.nbytes() for storage in list(device.allocations.values()))

    return patch.multiple(
        torch.cuda,
        is_available=_if_told(True, torch.cuda.is_available),
        get_device_capability=_if_told((9, 0), torch.cuda.get_device_capability),
        is_bf16_supported=lambda including_emulation=True: True,
        current_device=lambda: 0,
        set_device=lambda index: None,
        device=lambda index: nullcontext(),
        mem_get_info=lambda index=None: (MEMORY - allocated(), MEMORY),
        memory_allocated=allocated,
        memory_reserved=allocated,
        synchronize=lambda index=None: default.synchronize(),
        get_sync_debug_mode=lambda: device.sync_debug_mode,
        set_sync_debug_mode=partial(setattr, device, "sync_debug_mode"),
        Event=partial(Event, device),
        Stream=partial(Stream, device),
        stream=on_stream,
        current_stream=lambda index=None: device.thread.stream or default,
        CUDAGraph=partial(Graph, device),
        graph_pool_handle=list,
        is_current_stream_capturing=lambda: device.thread.capture is not None,
    )
