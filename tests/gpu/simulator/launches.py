"""Triton's kernels on the simulated device. `Device.triton` chooses how they run:

- "interpreted": the real kernels, in Triton's interpreter. That takes 10 ms for each program.
- "references": each kernel's reference in its place, for tests of the code around the kernels.
  A kernel with no stand-in here is interpreted.
- "skipped": the real launches are listed in the ledger, and only zero their tensors. For counting.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import jit

from covey import kernels
from covey.kernels.attention import masked_attention, visible
from covey.kernels.kv_cache import PAGE_TOKENS, DecodeRow
from covey.kernels.triton import decode_attention, varlen_attention
from covey.kernels.triton.checks import Checks
from tests.gpu.simulator.memory import on_device, tensors_in, unobserved
from tests.kernels.triton import flash, harness


@contextmanager
def installed(device):
    """A context in which covey chooses its Triton kernels, and they launch on this device."""

    def replaced(owner, name, stand_in, when=("references",)):
        real = getattr(owner, name)

        def either(*arguments):
            return (stand_in if device.triton in when else real)(*arguments)

        return patch.object(owner, name, either)

    def run_reference(checks, twin, variant, *arguments):
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(arguments)):
            return twin.reference(*arguments)
        return _launch(device, twin.name, twin.reference, arguments)

    def decode(qkv, rows, addresses, layer, spec, sinks):
        outputs = qkv.new_empty(len(qkv), spec.heads * spec.head_dim)
        arguments = outputs, qkv, rows, addresses, layer, spec, sinks
        _launch(device, "decode", partial(_decode, device), arguments, writes=[outputs])
        return outputs

    with (
        harness.interpreting(),
        flash.on_the_cpu(),
        _launching(device),
        # covey would keep these kernels, and the results of their checks, for the whole process.
        patch.object(kernels, "_triton_or_reference", kernels._triton_or_reference.__wrapped__),
        patch("covey.kernels.triton.start_driver"),
        replaced(Checks, "passes", lambda *_: True, when=("references", "skipped")),
        replaced(Checks, "run", run_reference),
        replaced(decode_attention, "decode", decode),
        replaced(varlen_attention, "sum_over_paths", _sum_over_paths),
    ):
        yield


def _launch(device, name, function, arguments, options=None, **how):
    with unobserved():
        if not all(map(on_device, tensors_in(arguments, options))):
            raise ValueError(f"A pointer of {name} cannot be accessed from Triton (cpu tensor?)")
        return device.launch(name, function, arguments, options, **how)


@contextmanager
def _launching(device):
    """Send launches to the device, and check and count the interpreter's loads and stores."""
    interpret, traffic = jit.JITFunction.run, _Traffic(device)

    def execute(kernel, *arguments, **options):
        if device.triton == "skipped":
            for tensor in tensors_in(arguments):
                tensor.untyped_storage().fill_(0)
            return
        with device.lock:
            traffic.start()
            interpret(kernel, *arguments, **options)

    def run(kernel, *arguments, **options):
        counts = device.triton != "skipped" and not device.thread.capture
        _launch(
            device,
            kernel.__name__,
            partial(execute, kernel),
            arguments,
            options,
            moved=(lambda _: traffic.bytes) if counts else None,
            writes=tensors_in(arguments),
        )

    with patch.object(jit.JITFunction, "run", run), harness.watching_memory(traffic.add):
        yield


class _Traffic:
    """The bytes that one launch loads and stores, which must all be in live device memory."""

    def __init__(self, device):
        self._device = device

    def start(self):
        self.bytes = 0
        storages = [each for each in list(self._device.allocations.values()) if each.nbytes()]
        spans = sorted((each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages)
        self._starts, self._ends = np.array([(0, 0), *spans], dtype=np.uint64).T

    def add(self, addresses, itemsize):
        spans = np.searchsorted(self._starts, addresses, side="right") - 1
        if (addresses >= self._ends[spans]).any():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.bytes += len(addresses) * itemsize


def _at_address(device, address, dtype):
    """The live allocation that starts at this address."""
    for storage in list(device.allocations.values()):
        if storage.data_ptr() == address:
            return torch.empty(0, dtype=dtype).set_(storage)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def _decode(device, outputs, qkv, rows, addresses, layer, spec, sinks):
    """`decode_attention.decode`. Like the kernels, it finds the cache through its addresses."""
    table_address, width, *pools = addresses.tolist()
    table = _at_address(device, table_address, torch.int32).view(-1, width).long()
    pool = _at_address(device, pools[layer], qkv.dtype).view(-1, 2 * spec.kv_heads, spec.head_dim)

    def places(slot, length):
        tokens = torch.arange(length)
        return table[slot, tokens // PAGE_TOKENS] * PAGE_TOKENS + tokens % PAGE_TOKENS

    queries, kv = spec.split(qkv)
    for index, row in enumerate(map(DecodeRow._make, rows.tolist())):
        own = places(row.slot, row.length + 1)
        pool[own[-1]] = kv[index]
        path = pool[torch.cat([places(row.prompt_slot, row.prompt_length), own])]
        positions = torch.arange(len(path))
        mask = visible(positions[-1:], positions, spec)
        outputs[index] = masked_attention(
            queries[None, index, None], path[None], mask[None], spec, sinks
        )


def _sum_over_paths(grads, tree, spec):
    """`varlen_attention.sum_over_paths`."""
    queries, kv = grads[0], torch.cat(grads[1:], dim=1).float()
    sums = kv.new_zeros(len(queries), *kv.shape[1:]).index_add_(0, tree.paths, kv)
    return torch.cat([queries, sums.to(queries.dtype)], dim=1)
