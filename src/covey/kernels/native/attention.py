"""Attention in C, over a prefix tree and over the KV cache. Keys and values are packed in pages."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_int64, c_void_p, memset, sizeof
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.kv_cache import PAGE_TOKENS, DecodeRow, KVCache, NewPage, PrefillChunk, pages_for
from covey.kernels.native import heap
from covey.kernels.native.library import Library, require_shape
from covey.kernels.prefix_tree import PrefixTree

# As in c/attention.h.
_MAX_QUERIES = 48
_MAX_HEAD_DIM = 256


class Heads(Structure):
    """The head layout of a qkv tensor, as `Heads` in c/attention.h."""

    _fields_ = (("heads", c_int64), ("kv_heads", c_int64), ("dim", c_int64))

    def __init__(self, all_heads: int, kv_heads: int, dim: int) -> None:
        heads = all_heads - 2 * kv_heads
        if heads <= 0 or heads % kv_heads or heads > _MAX_QUERIES * kv_heads:
            raise ValueError(f"{heads} query heads cannot share {kv_heads} key-value heads.")
        super().__init__(heads, kv_heads, dim)


def supports(spec: AttentionSpec) -> bool:
    """Whether the C kernels take a layer of this kind."""
    usual = spec.scale == spec.head_dim**-0.5 and not (spec.window or spec.softcap)
    return usual and spec.head_dim <= _MAX_HEAD_DIM and spec.heads <= _MAX_QUERIES * spec.kv_heads


def _page_words(library: Library, dim: int) -> int:
    """The size of one page of keys and values, in 32-bit words."""
    return 2 * PAGE_TOKENS * (dim + -dim % 16) * library.dtype.itemsize // 4


def _empty_pages(library: Library, count: int, dim: int) -> Tensor:
    return torch.empty(count, _page_words(library, dim), dtype=torch.int32)


class TreeAttention(torch.autograd.Function):
    """`Kernels.attend` in C, with its gradient. The nodes' depths give the tree's shape."""

    @staticmethod
    def forward(ctx: Any, library: Library, qkv: Tensor, depths: Tensor, kv_heads: int) -> Tensor:
        nodes, heads = len(qkv), Heads(qkv.shape[1], kv_heads, qkv.shape[2])
        require_shape(depths, nodes)
        ends = torch.empty(pages_for(nodes) * PAGE_TOKENS, dtype=torch.int32)
        library.find_ends(depths, nodes, ends)
        pages = _empty_pages(library, kv_heads * pages_for(nodes), heads.dim)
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
        page_count = heads.kv_heads * pages_for(nodes)
        parts = -(-2 * torch.get_num_threads() // heads.kv_heads)
        pages = _empty_pages(ctx.library, 2 * page_count, heads.dim)
        kv_grads = torch.empty(parts * page_count, 2, heads.dim, PAGE_TOKENS, dtype=torch.float32)
        qkv_grad = torch.empty_like(qkv)
        forward = qkv, heads, ends, nodes, pages, outputs, log_masses
        ctx.library.attend_backward(*forward, output_grads.contiguous(), parts, kv_grads, qkv_grad)
        return None, qkv_grad, None, None


class _Pool(Structure):
    """One layer's pages and the block table, as `Pool` in c/cache.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("pages", "table")),
        *((name, c_int64) for name in ("count", "slots", "width")),
    )


class NativeKVCache(KVCache):
    """`KVCache` in C. A pool is [pages, kv_heads, words], with each page packed for products."""

    def __init__(
        self, library: Library, layers: Sequence[AttentionSpec], slots: int, max_pages: int
    ) -> None:
        super().__init__(layers, slots, max_pages, library.dtype, torch.device("cpu"))
        self._library = library
        self.pool_array = (_Pool * len(layers))()

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        self._forget_pools()  # In case growing fails halfway.
        super().assign(new_pages)
        table = self.block_table
        for layer, pool in enumerate(self.pools):
            self.pool_array[layer] = pool.data_ptr(), table.data_ptr(), len(pool), *table.shape

    def release(self) -> None:
        self._forget_pools()
        super().release()

    def store_prompts(
        self, slots: Sequence[int], tree: PrefixTree
    ) -> Callable[[int, Tensor], None]:
        def store(layer: int, qkv: Tensor) -> None:
            pool, heads = self.pool_array[layer], self._heads(layer, qkv, len(qkv))
            for slot, nodes in zip(slots, tree.nodes, strict=True):
                prompt = qkv.index_select(0, nodes)
                if not self._library.store_prompt(pool, slot, prompt, heads, len(nodes)):
                    raise IndexError("A prompt does not fit in its slot's pages.")

        return store

    def decode(self, rows: Tensor) -> Attend:
        require_shape(rows, len(rows), len(DecodeRow._fields))
        return self._attend(self._library.decode, rows, len(rows))

    def extend(self, chunks: Sequence[PrefillChunk]) -> Attend:
        tokens = sum(chunk.tokens for chunk in chunks)
        return self._attend(self._library.extend, torch.tensor(chunks), tokens)

    def _attend(self, kernel: Callable[..., bool], table: Tensor, tokens: int) -> Attend:
        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            if sinks is not None:
                raise NotImplementedError("The native KV cache takes no attention sinks.")
            pool, heads = self.pool_array[layer], self._heads(layer, qkv, tokens)
            outputs = qkv.new_empty(tokens, heads.heads * heads.dim)
            if not kernel(pool, qkv.contiguous(), heads, table, len(table), outputs):
                raise IndexError("A sequence does not fit in its slot's pages.")
            return outputs

        return attend

    def _heads(self, layer: int, qkv: Tensor, tokens: int) -> Heads:
        spec = self.layers[layer]
        require_shape(qkv, tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim)
        return Heads(qkv.shape[1], spec.kv_heads, spec.head_dim)

    def _empty_pool(self, spec: AttentionSpec, pages: int) -> Tensor:
        size = (pages, spec.kv_heads, _page_words(self._library, spec.head_dim))
        return heap.empty_kv_pool(self._library, size, len(self.layers))

    def _forget_pools(self) -> None:
        """Make C refuse every slot, so that it cannot follow a pointer to freed memory."""
        memset(self.pool_array, 0, sizeof(self.pool_array))
