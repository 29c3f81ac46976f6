"""The device: it runs each PyTorch operator by CUDA's rules, and keeps a ledger of its work."""

import threading
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.simulator.memory import (
    Place,
    on_device,
    place_of,
    size_in_bytes,
    spoil,
    tensors_in,
)

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_WORK = {"_unsafe_view", "lift_fresh", "set_", "resize_", "is_same_size", "record_stream"}
_WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
"""Their result, or its size, depends on values that the host must wait for."""
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_fill_", "scatter_"}
_OVERWRITES = {"copy_", "zero_", "fill_", "zeros_like", "ones_like", "new_zeros", "new_full"}


class Entry(NamedTuple):
    """One line of the ledger."""

    kind: str
    """kernel, graphed kernel, upload, blocking upload, download, wait, capture or replay."""
    name: str
    bytes: int = 0


class _ThreadState(threading.local):
    place = Place.HOST
    """Where the call in progress makes its tensors. None in autograd's C++."""
    asked = False
    """Whether that call named the device, in place of following its arguments."""
    capture = None
    stream = None


class Device:
    """One GPU. Its work is done at once, but a download arrives only when it is waited for."""

    def __init__(self):
        self.ledger = []
        self.thread = _ThreadState()
        self.triton = "references"
        """How Triton's kernels run. `launches.py` lists the choices."""
        self.allocations = WeakValueDictionary()
        """The storages on the device, by their `id`."""
        self.downloads = []
        self.sync_debug_mode = "default"
        self.lock = threading.RLock()
        """Held during a launch, because Triton's interpreter is not safe for threads."""
        self.is_off = False

    @contextmanager
    def switched_off(self):
        """Run plain PyTorch, at its full speed. No tensor of the device may be used meanwhile."""
        self.is_off = True
        try:
            yield
        finally:
            self.is_off = False

    @contextmanager
    def recording(self):
        """Yield a list, which at the end holds the ledger's entries from inside the block."""
        start, entries = len(self.ledger), []
        yield entries
        entries += self.ledger[start:]

    @contextmanager
    def placing(self, place, asked=False):
        before = self.thread.place, self.thread.asked
        self.thread.place, self.thread.asked = place, asked
        try:
            yield
        finally:
            self.thread.place, self.thread.asked = before

    def put(self, tensor, place):
        storage = tensor.untyped_storage()
        storage.place = place
        if on_device(tensor):
            self.allocations[id(storage)] = storage
        return tensor

    def wait(self, name, kind="wait", downloads=None):
        """Block the host until the device has done all its work, or only the first `downloads`."""
        if self.thread.capture:
            raise RuntimeError(f"CUDA error: {name} is not permitted when a stream is capturing")
        if self.sync_debug_mode == "error" and downloads is None:
            raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
        self.ledger.append(Entry(kind, name))
        for download in self.downloads[:downloads]:
            if download:
                torch.Tensor.copy_(*download)
                download.clear()

    def launch(self, name, function, arguments, options=None, *, moved=None, writes=()):
        """Run one kernel, or record it during a capture. Its new tensors are on the device.

        `moved` gives its bytes from its results. `writes` are the arguments that it changes.
        """
        options = options or {}
        if capture := self.thread.capture:
            results = capture.record(function, arguments, options, writes)
        else:
            results = function(*arguments, **options)
        for tensor in tensors_in(results, writes):
            self.put(tensor, Place.DEVICE)
        if name:
            size = moved(results) if moved else _bytes(arguments, options, results)
            (capture.entries if capture else self.ledger).append(Entry("kernel", name, size))
        return results

    def run(self, operator, arguments, options):
        """Run a PyTorch operator, wherever its arguments are."""
        name, inputs = operator.overloadpacket.__name__, tensors_in(arguments, options)
        if operator.is_view or name in _NO_WORK:
            return operator(*arguments, **options)
        places = set(map(place_of, inputs))
        if name == "copy_" and Place.DEVICE in places and not all(map(on_device, inputs)):
            return self._transfer(*arguments, **options)
        place = self._place_of_results(name, places)
        if place is not Place.DEVICE:
            results = operator(*arguments, **options)
            for tensor in tensors_in(results):
                if place_of(tensor) is not Place.PINNED:
                    self.put(tensor, place)
            return results
        if name in _ALLOCATIONS:
            return self._allocate(operator(*arguments, **options))
        self._check(operator, name, inputs, arguments, options)
        return self.launch(
            name if any(tensor.numel() for tensor in inputs) or not inputs else None,
            _histc if name == "histc" else operator,
            arguments,
            options,
            moved=lambda results: _bytes_moved(name, inputs, results),
            writes=_written(operator, arguments, options),
        )

    def _place_of_results(self, name, places):
        is_factory = not places or name.startswith("new_") or name.endswith("_like")
        if not places or (is_factory and self.thread.asked):
            return self.thread.place or Place.EITHER
        if Place.DEVICE in places:
            return Place.DEVICE
        return Place.EITHER if places == {Place.EITHER} else Place.HOST

    def _allocate(self, tensor):
        if capture := self.thread.capture:
            capture.allocate(tensor)
        else:
            spoil(tensor.untyped_storage())
        return self.put(tensor, Place.DEVICE)

    def _check(self, operator, name, inputs, arguments, options):
        """Raise where CUDA would, and note where the host would wait."""
        strangers = [tensor for tensor in inputs if tensor.ndim and not on_device(tensor)]
        if name in _WAITS or (name == "repeat_interleave" and not options.get("output_size")):
            self.wait(name)
        if name == "_grouped_mm" and inputs[0].dtype != torch.bfloat16:
            self.wait(name)  # It falls back to a loop over the groups.
        if name in _INDEXING:
            indices, values = tensors_in(arguments[1]), tensors_in(arguments[2:])
            masks = [index for index in indices if index.dtype == torch.bool and on_device(index)]
            is_fill = len(masks) == len(indices) == 1 and values and not values[0].ndim
            if masks and not is_fill:
                self.wait("indexing by a mask")
            if not (is_fill or all(map(on_device, indices + values))):
                self.wait("indexing from the host", "blocking upload")
            strangers = [x for x in strangers if not any(x is index for index in indices)]
        if name.startswith("new_") or name.endswith("_like"):
            return
        on_host = not all(map(on_device, _written(operator, arguments, options)))
        if strangers or on_host or options.get("generator"):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")

    def _transfer(self, target, source, non_blocking=False):
        if not source.numel():
            return target
        host = source if on_device(target) else target
        if not (non_blocking and place_of(host) is Place.PINNED):
            self.wait("a copy", "blocking upload" if host is source else "wait")
            return target.copy_(source)
        if capture := self.thread.capture:
            return capture.record(torch.Tensor.copy_, (target, source), {}, [target])
        kind = "upload" if host is source else "download"
        self.ledger.append(Entry(kind, "a copy", size_in_bytes(source)))
        if host is source:
            return target.copy_(source)
        self.downloads.append([target.detach(), source.detach().clone()])
        return target.fill_(torch.nan if target.is_floating_point() else -1)


class Operators(TorchDispatchMode):
    """Hands every operator of one thread to the device."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            if self._device.is_off or any(x.is_meta for x in tensors_in(arguments)):
                return operator(*arguments, **options or {})
            return self._device.run(operator, arguments, options or {})


def _histc(values, *arguments, **options):
    """Unlike the CPU's, CUDA's takes integers."""
    return torch.histc(values.float(), *arguments, **options).to(values.dtype)


def _written(operator, arguments, options):
    """The tensors that an operator changes in place."""
    schema = operator._schema
    if not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
    return tensors_in([given.get(each.name) for each in schema.arguments if each.is_write])


def _bytes(*values):
    return sum(map(size_in_bytes, tensors_in(*values)))


def _bytes_moved(name, inputs, results):
    """Each input read once and each result written once, except for what an operator skips."""
    if name in _GATHERS:
        return _bytes(inputs[1:]) + 2 * _bytes(results)
    if name in _SCATTERS:
        return 2 * _bytes(inputs[1:])
    return _bytes(inputs[1:] if name in _OVERWRITES else inputs, results)
