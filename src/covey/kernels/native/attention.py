"""Attention in C, over a prefix tree and over the KV cache. Keys and values are packed in pages."""

from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.kv_cache import DecodeSlots, KVCache, KVCacheShape, PrefillChunk
from covey.kernels.native import heap
from covey.kernels.native.library import Library, require_shape

# As in c/attention.h.
_PAGE = 64
_MAX_QUERIES = 48
MAX_HEAD_DIM = 256


class Heads(Structure):
    """The head layout of a qkv tensor, as `Heads` in c/attention.h."""

    _fields_ = (("heads", c_int64), ("kv_heads", c_int64), ("dim", c_int64))

    def __init__(self, all_heads: int, kv_heads: int, dim: int) -> None:
        heads = all_heads - 2 * kv_heads
        if heads <= 0 or heads % kv_heads or heads > _MAX_QUERIES * kv_heads:
            raise ValueError(f"{heads} query heads cannot share {kv_heads} key-value heads.")
        super().__init__(heads, kv_heads, dim)


def _page_count(tokens: int) -> int:
    return -(-tokens // _PAGE)


def _page_words(library: Library, dim: int) -> int:
    """The size of one page of keys and values, in 32-bit words."""
    return 2 * _PAGE * (dim + -dim % 16) * library.dtype.itemsize // 4


def _empty_pages(library: Library, count: int, dim: int) -> Tensor:
    return torch.empty(count, _page_words(library, dim), dtype=torch.int32)


class TreeAttention(torch.autograd.Function):
    """`Kernels.attend` in C, with its gradient. The nodes' depths give the tree's shape."""

    @staticmethod
    def forward(ctx: Any, library: Library, qkv: Tensor, depths: Tensor, kv_heads: int) -> Tensor:
        nodes, heads = len(qkv), Heads(qkv.shape[1], kv_heads, qkv.shape[2])
        require_shape(depths, nodes)
        ends = torch.empty(_page_count(nodes) * _PAGE, dtype=torch.int32)
        library.find_ends(depths, nodes, ends)
        pages = _empty_pages(library, kv_heads * _page_count(nodes), heads.dim)
        outputs = qkv.new_empty(nodes, heads.heads * heads.dim)
        log_masses = torch.empty(nodes, heads.heads, dtype=torch.float32)
        library.attend(qkv, heads, ends, nodes, pages, outputs, log_masses)
        ctx.library, ctx.heads = library, heads
        ctx.save_for_backward(qkv, ends, outputs, log_masses)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, ends, outputs, log_masses = ctx.saved_tensors
        nodes, heads = len(qkv), ctx.heads
        page_count = heads.kv_heads * _page_count(nodes)
        parts = -(-2 * torch.get_num_threads() // heads.kv_heads)
        pages = _empty_pages(ctx.library, 2 * page_count, heads.dim)
        kv_grads = torch.empty(parts * page_count, 2, heads.dim, _PAGE, dtype=torch.float32)
        qkv_grad = torch.empty_like(qkv)
        forward = qkv, heads, ends, nodes, pages, outputs, log_masses
        ctx.library.attend_backward(*forward, output_grads.contiguous(), parts, kv_grads, qkv_grad)
        return None, qkv_grad, None, None


class _PagePool(Structure):
    """The memory of the KV cache's prompt slots or sequence slots, as `SlotPool` in c/cache.h."""

    _fields_ = (("pages", c_void_p), ("slots", c_int64), ("pages_each", c_int64))

    def __init__(self, library: Library, shape: KVCacheShape, slots: int, tokens: int) -> None:
        count = shape.layers * slots * shape.kv_heads * _page_count(tokens)
        self.memory = heap.empty_kv_pages(library, count * _page_words(library, shape.head_dim))
        super().__init__(self.memory.data_ptr(), slots, _page_count(tokens))


class SlotTable(Structure):
    """`DecodeSlots` for C, as `Slots` in c/cache.h."""

    _COLUMNS = ("slots", "lengths", "prompt_slots", "prompt_lengths")
    _fields_ = (("count", c_int64), *((name, c_void_p) for name in _COLUMNS))

    def __init__(self, seqs: DecodeSlots) -> None:
        self.table = torch.stack([getattr(seqs, name) for name in self._COLUMNS]).cpu().long()
        super().__init__(len(seqs.slots), *map(Tensor.data_ptr, self.table))


class NativeKVCache(KVCache):
    """`KVCache` in C. A page is untouched until it is written, so unused slots take no memory."""

    def __init__(self, library: Library, shape: KVCacheShape) -> None:
        self.shape = shape
        self._library = library
        self.pools = (
            _PagePool(library, shape, shape.prompts, shape.prompt_tokens),
            _PagePool(library, shape, shape.seqs, shape.seq_tokens),
        )

    def store_prompt(self, layer: int, slot: int, qkv: Tensor, nodes: Tensor) -> None:
        heads = self._heads(layer, qkv)
        prompt = qkv.index_select(0, nodes)
        if not self._library.store_prompt(self.pools[0], layer, slot, prompt, heads, len(nodes)):
            raise IndexError(f"A prompt does not fit in {self.shape}.")

    def attend(self, layer: int, qkv: Tensor, seqs: DecodeSlots) -> Tensor:
        slots, heads = SlotTable(seqs), self._heads(layer, qkv)
        require_shape(qkv, slots.count, *qkv.shape[1:])
        outputs = qkv.new_empty(slots.count, heads.heads * heads.dim)
        if not self._library.decode(*self.pools, layer, qkv.contiguous(), heads, slots, outputs):
            raise IndexError(f"A row does not fit in {self.shape}.")
        return outputs

    def extend(self, layer: int, qkv: Tensor, chunks: Sequence[PrefillChunk]) -> Tensor:
        count, heads = sum(chunk.tokens for chunk in chunks), self._heads(layer, qkv)
        require_shape(qkv, count, *qkv.shape[1:])
        outputs = qkv.new_empty(count, heads.heads * heads.dim)
        if not self._library.extend(
            *self.pools, layer, qkv.contiguous(), heads, torch.tensor(chunks), len(chunks), outputs
        ):
            raise IndexError(f"A run does not fit in {self.shape}.")
        return outputs

    def _heads(self, layer: int, qkv: Tensor) -> Heads:
        if not 0 <= layer < self.shape.layers or qkv.shape[2] != self.shape.head_dim:
            raise IndexError(f"Layer {layer} of {tuple(qkv.shape)} does not fit in {self.shape}.")
        return Heads(qkv.shape[1], self.shape.kv_heads, self.shape.head_dim)
