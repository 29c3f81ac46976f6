"""Run a hybrid model's convolutions and scans in each kind of pass, and keep their states.

The slots are those of `kv_cache.py`. A prompt slot holds the state at the end of its prompt. A
sequence's first token starts from there, and its own slot holds the state after its latest token.
Unlike keys and values, a state cannot be taken back to an earlier token.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from covey.kernels.kv_cache import PrefillChunk
from covey.kernels.prefix_tree import PrefixTree
from covey.kernels.recurrent import Convolution, ScanInputs, StatePool
from covey.kernels.reference import Kernels
from covey.kernels.segments import NO_PARENT, Segments
from covey.kernels.transfers import upload

_GROWTH = 1.5


class Recurrence(Protocol):
    """The convolutions and scans of one pass. `name` says which of the model's states is meant."""

    def convolve(self, name: str, x: Tensor, conv: Convolution) -> Tensor:
        """From [T, channels] to [T, channels]."""

    def scan(self, name: str, inputs: ScanInputs) -> Tensor:
        """Returns [T, heads, value_dim]."""


class TreeRecurrence:
    """A pass over a prefix tree, with gradients. The state forks wherever the tree branches."""

    def __init__(self, kernels: Kernels, tree: PrefixTree) -> None:
        self._kernels, self._tree = kernels, tree

    @cached_property
    def _segments(self) -> Segments:
        return Segments.of_tree(self._tree)

    def convolve(self, name: str, x: Tensor, conv: Convolution) -> Tensor:
        return self._kernels.convolve(x, self._segments.taps(conv.width), conv)

    def scan(self, name: str, inputs: ScanInputs) -> Tensor:
        return self._kernels.scan(inputs, self._segments)


class StateCache:
    """A pool for each state that a model turns out to have. Memory follows the highest slot."""

    def __init__(self, kernels: Kernels, max_slots: int, device: torch.device) -> None:
        """The pools grow past `max_slots`, and slot 0, only as far as a slot that is reserved."""
        self.kernels, self.device = kernels, device
        self._pools: dict[str, StatePool] = {}
        self._slots, self._max_slots = 1, 1 + max_slots

    @property
    def slot_bytes(self) -> int:
        """The size of one slot's states, once a pass has run."""
        return sum(pool.states[0].nbytes for pool in self._pools.values())

    def reserve(self, slot: int) -> None:
        """Make room for the slots up to this one."""
        if slot >= self._slots:
            self._slots = max(slot + 1, min(int(self._slots * _GROWTH), self._max_slots))
        for pool in self._pools.values():
            if len(pool.states) < self._slots:
                pool.resize(self._slots)

    def release(self) -> None:
        """Free the states. `reserve` brings the pools back at the same size."""
        for pool in self._pools.values():
            pool.resize(0)

    def store_prompts(self, slots: Sequence[int], tree: PrefixTree) -> Recurrence:
        """A pass over the tree that leaves the state after each of its sequences in a slot."""
        return _Prompts(self, slots, tree)

    def decode(self, rows: Tensor) -> Recurrence:
        """A pass over one new token for each `DecodeRow`."""
        return _Step(self, rows)

    def extend(self, rows: Tensor | None, chunks: Sequence[PrefillChunk]) -> Recurrence:
        """A pass over one token for each `DecodeRow`, if any, followed by the chunks' tokens."""
        return _Chunks(self, chunks) if rows is None else _StepAndChunks(self, rows, chunks)

    def histories(self, name: str, x: Tensor, conv: Convolution) -> StatePool:
        """A convolution's pool."""
        return self._pool(name, (conv.width - 1, x.shape[1]), x.dtype)

    def matrices(self, name: str, inputs: ScanInputs) -> StatePool:
        """A scan's pool."""
        return self._pool(name, inputs.state_shape, torch.float32)

    def _pool(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> StatePool:
        if name not in self._pools:
            pool = StatePool(torch.empty(0, *shape, dtype=dtype, device=self.device))
            pool.resize(self._slots)
            self._pools[name] = pool
        return self._pools[name]


class _Prompts(TreeRecurrence):
    def __init__(self, cache: StateCache, slots: Sequence[int], tree: PrefixTree) -> None:
        super().__init__(cache.kernels, tree)
        self._cache, self._slots = cache, slots

    @cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        """Each prompt's slot, and its last node."""
        slots = upload(torch.tensor(self._slots), self._cache.device)
        return slots, torch.stack([nodes[-1] for nodes in self._tree.nodes])

    def convolve(self, name: str, x: Tensor, conv: Convolution) -> Tensor:
        slots, nodes = self._ends
        taps = self._segments.taps(conv.width)[nodes, 1:]
        histories = x[taps].masked_fill(taps[..., None] < 0, 0)
        self._cache.histories(name, x, conv).states[slots] = histories
        return super().convolve(name, x, conv)

    def scan(self, name: str, inputs: ScanInputs) -> Tensor:
        (slots, nodes), pool = self._ends, self._cache.matrices(name, inputs)
        states = pool.states.new_zeros(len(self._segments.sizes), *inputs.state_shape)
        outputs = self._kernels.scan(inputs, self._segments, states)
        # Every sequence of a prefix tree ends where a branch ends, and so where a segment does.
        pool.states[slots] = states[torch.searchsorted(self._segments.bounds, nodes + 1) - 1]
        return outputs


class _Step:
    def __init__(self, cache: StateCache, rows: Tensor) -> None:
        self._cache, self._rows = cache, rows

    @cached_property
    def _slots(self) -> Tensor:
        _, slots, lengths, prompt_slots, *_ = self._rows.T
        return torch.stack([torch.where(lengths > 0, slots, prompt_slots), slots])

    def convolve(self, name: str, x: Tensor, conv: Convolution) -> Tensor:
        pool = self._cache.histories(name, x, conv)
        return self._cache.kernels.convolve_step(x, conv, pool, self._slots)

    def scan(self, name: str, inputs: ScanInputs) -> Tensor:
        pool = self._cache.matrices(name, inputs)
        return self._cache.kernels.scan_step(inputs, pool, self._slots)


class _Chunks:
    def __init__(self, cache: StateCache, chunks: Sequence[PrefillChunk]) -> None:
        self._cache, self._chunks = cache, chunks
        sizes = [chunk.tokens for chunk in chunks]
        self._segments = Segments(sizes, [NO_PARENT] * len(chunks), cache.device)

    @cached_property
    def _slots(self) -> Tensor:
        pairs = [(c.slot if c.start else c.prompt_slot, c.slot) for c in self._chunks]
        return upload(torch.tensor(pairs), self._cache.device).T

    def convolve(self, name: str, x: Tensor, conv: Convolution) -> Tensor:
        (sources, targets), pool = self._slots, self._cache.histories(name, x, conv)
        x = torch.cat([x, pool.states[sources].flatten(0, 1)])
        taps = self._segments.taps(conv.width, histories=True)
        pool.states[targets] = x[taps[self._segments.bounds[1:] - 1, 1:]]
        return self._cache.kernels.convolve(x, taps, conv)

    def scan(self, name: str, inputs: ScanInputs) -> Tensor:
        (sources, targets), pool = self._slots, self._cache.matrices(name, inputs)
        states = pool.states[sources]
        outputs = self._cache.kernels.scan(inputs, self._segments, states)
        pool.states[targets] = states
        return outputs


class _StepAndChunks:
    def __init__(self, cache: StateCache, rows: Tensor, chunks: Sequence[PrefillChunk]) -> None:
        self._parts: list[tuple[Recurrence, slice]] = [
            (_Step(cache, rows), slice(len(rows))),
            (_Chunks(cache, chunks), slice(len(rows), None)),
        ]

    def convolve(self, name: str, x: Tensor, conv: Convolution) -> Tensor:
        return torch.cat([part.convolve(name, x[tokens], conv) for part, tokens in self._parts])

    def scan(self, name: str, inputs: ScanInputs) -> Tensor:
        return torch.cat([part.scan(name, inputs.of(tokens)) for part, tokens in self._parts])
