"""A simulated CUDA device, on which covey's GPU path runs unchanged, with no GPU.

Its tensors are CPU tensors with real numbers, whose storage is marked as being on the device.

- `memory.py` holds the marks, and `frontend.py` makes them look like CUDA to Python code.
- `device.py` runs each operator by CUDA's rules, and lists it in a ledger.
- `graphs.py` records and replays CUDA graphs, and `runtime.py` is the rest of `torch.cuda`.
- `launches.py` runs Triton's kernels.

It does not simulate the order of work between streams, several GPUs, running out of memory, or
the rounding of CUDA's own kernels.
"""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils import checkpoint
from transformers.integrations import moe

from tests.gpu.simulator import launches, runtime
from tests.gpu.simulator.device import Device, Operators
from tests.gpu.simulator.frontend import Frontend


@contextmanager
def simulated():
    """Make a `Device` the machine's GPU, for this thread and for the threads that it starts."""
    device = Device()
    start, run_backward = threading.Thread.start, torch.autograd._engine_run_backward

    def start_on_device(thread):
        run = thread.run

        def run_on_device():
            with Frontend(device), Operators(device):  # PyTorch keeps modes for each thread.
                run()

        thread.run = run_on_device
        start(thread)

    def backward_on_device(*arguments, **options):
        # A mode is off inside a call that it handles, but a backward pass runs covey's code too.
        with Frontend(device), device.placing(None):
            return run_backward(*arguments, **options)

    with (
        runtime.installed(device),
        launches.installed(device),
        patch.object(threading.Thread, "start", start_on_device),
        patch.object(torch.autograd, "_engine_run_backward", backward_on_device),
        # For that reason, a checkpoint would see one tensor first on the CPU and then on CUDA.
        patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {0: x.shape}),
        # Its choice of experts' kernel would ask for the card's clock. This is the CPU's choice.
        patch.object(moe, "get_best_experts_implementation", lambda *_: "grouped_mm"),
        Frontend(device),
        Operators(device),
    ):
        try:
            yield device
        finally:
            device.is_off = True
