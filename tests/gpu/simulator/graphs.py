"""CUDA graphs: a tape of kernels and of the memory that they use, replayed without their caller.

As on a card, a capture computes nothing, numbers from Python are fixed in it, and it keeps no
tensor alive. Where a card would silently use memory that has been freed, a replay raises.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.gpu.simulator.device import Entry
from tests.gpu.simulator.memory import on_device, spoil, tensors_in, unobserved


@dataclass(eq=False)
class _Block:
    """A storage that the tape uses."""

    storage: weakref.ref
    size: int
    in_pool: bool
    """Whether the capture allocated it. The graph then owns the memory, even with no tensor."""


@dataclass
class _Address:
    block: _Block
    dtype: torch.dtype
    layout: tuple


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self, device):
        self.entries = []
        self._device = device
        self._blocks = weakref.WeakKeyDictionary()
        self._tape = []
        self._pool = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        thread = self._device.thread
        if thread.stream is None or thread.capture:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._pool = [] if pool is None else pool
        self._pool.append(weakref.ref(self))
        thread.capture = self

    def capture_end(self):
        self._device.thread.capture = None
        self._device.ledger.append(Entry("capture", ""))
        with unobserved():
            self._spoil_outputs()

    def allocate(self, tensor):
        """Take a tensor into the graph's pool. Its zeros are safe to use as indices."""
        tensor.untyped_storage().fill_(0)
        self._address(tensor, is_new=True)

    def record(self, function, arguments, options, writes):
        """Add a kernel to the tape. It runs only if that is needed for its results' shapes."""
        inputs = tree_map_only(Tensor, self._input, (arguments, options))
        results = writes[0] if writes else function(*arguments, **options)
        outputs = [] if writes else [self._address(x, is_new=True) for x in tensors_in(results)]
        self._tape.append((function, inputs, outputs))
        return results

    def replay(self):
        ledger, scratch = self._device.ledger, {}
        ledger.append(Entry("replay", ""))
        ledger += [entry._replace(kind="graphed kernel") for entry in self.entries]

        def resolve(address):
            block = address.block
            storage = block.storage()
            if storage is None and not block.in_pool:
                raise RuntimeError("CUDA error: a graph uses memory that has been freed")
            if storage is None and (storage := scratch.get(block)) is None:
                fresh = torch.full((block.size,), 255, dtype=torch.uint8)
                storage = scratch[block] = fresh.untyped_storage()
                self._device.allocations[id(storage)] = storage
            return torch.empty(0, dtype=address.dtype).set_(storage, *address.layout)

        with unobserved(), torch.no_grad():
            for function, inputs, outputs in self._tape:
                arguments, options = tree_map_only(_Address, resolve, inputs)
                results = tensors_in(function(*arguments, **options))
                for address, result in zip(outputs, results, strict=False):
                    resolve(address).copy_(result)
            # A later capture may have put its outputs where this one keeps its temporary tensors.
            graphs = [graph for reference in self._pool if (graph := reference())]
            for later in graphs[graphs.index(self) + 1 :]:
                later._spoil_outputs()

    def _input(self, tensor):
        if not (tensor.ndim or on_device(tensor)):
            return tensor.clone()  # A CPU scalar is passed by value.
        return self._address(tensor)

    def _address(self, tensor, is_new=False):
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            self._blocks[storage] = _Block(weakref.ref(storage), storage.nbytes(), is_new)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return _Address(self._blocks[storage], tensor.dtype, layout)

    def _spoil_outputs(self):
        for storage, block in list(self._blocks.items()):
            if block.in_pool:
                spoil(storage)
