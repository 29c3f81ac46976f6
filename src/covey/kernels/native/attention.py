"""Attention in C, over a prefix tree and over the KV cache. Keys and values are packed in pages."""

from collections.abc import Callable, Sequence
from ctypes import Structure, c_float, c_int64, c_void_p, memset, sizeof
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.kv_cache import PAGE_TOKENS, DecodeRow, KVCache, NewPage, PrefillChunk, pages_for
from covey.kernels.native import heap
from covey.kernels.native.library import Library, require_shape
from covey.kernels.prefix_tree import PrefixTree, count_lookahead

# As in c/attention.h.
_MAX_QUERIES = 48
_MAX_HEAD_DIM = 512


def supports(spec: AttentionSpec) -> bool:
    """Whether a layer's heads are small and few enough for the C kernels' fixed buffers."""
    return spec.head_dim <= _MAX_HEAD_DIM and spec.heads <= _MAX_QUERIES * spec.kv_heads


class _Spec(Structure):
    """An `AttentionSpec` as in c/attention.h, checked so that C stays within its buffers."""

    _fields_ = (
        *((name, c_int64) for name in ("heads", "kv_heads", "dim", "window")),
        *((name, c_float) for name in ("scale", "softcap")),
    )

    def __init__(self, spec: AttentionSpec) -> None:
        if spec.heads <= 0 or spec.heads % spec.kv_heads or spec.window < 0 or not supports(spec):
            raise ValueError(f"The C kernels cannot attend with {spec}.")
        sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.window
        super().__init__(*sizes, spec.scale, spec.softcap)


def _require_qkv(qkv: Tensor, tokens: int, spec: AttentionSpec) -> None:
    require_shape(qkv, tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim)


def _float_sinks(sinks: Tensor | None, spec: AttentionSpec) -> Tensor | None:
    """The sinks as C reads them: contiguous float32 [heads]."""
    if sinks is None:
        return None
    require_shape(sinks, spec.heads)
    return sinks.float().contiguous()


def _page_words(library: Library, dim: int) -> int:
    """The size of one page of keys and values, in 32-bit words."""
    return 2 * PAGE_TOKENS * (dim + -dim % 16) * library.dtype.itemsize // 4


def _empty_pages(library: Library, count: int, dim: int) -> Tensor:
    return torch.empty(count, _page_words(library, dim), dtype=torch.int32)


class TreeAttention(torch.autograd.Function):
    """`Kernels.attend` in C, with its gradient. The nodes' depths give the tree's shape."""

    @staticmethod
    def forward(
        ctx: Any,
        library: Library,
        qkv: Tensor,
        tree: PrefixTree,
        spec: AttentionSpec,
        sinks: Tensor | None,
    ) -> Tensor:
        nodes, c_spec, sinks = len(qkv), _Spec(spec), _float_sinks(sinks, spec)
        _require_qkv(qkv, nodes, spec)
        depths, lookahead = tree.positions, tree.lookahead
        require_shape(depths, nodes)
        require_shape(lookahead, nodes)
        ends = torch.empty(pages_for(nodes) * PAGE_TOKENS, dtype=torch.int32)
        library.find_ends(depths, nodes, ends)
        window_starts = torch.empty(nodes, dtype=torch.int32)
        library.find_window_starts(depths, ends, nodes, spec.window, window_starts)
        pages = _empty_pages(library, spec.kv_heads * pages_for(nodes), spec.head_dim)
        outputs = qkv.new_empty(nodes, spec.heads * spec.head_dim)
        logsumexps = torch.empty(nodes, spec.heads, dtype=torch.float32)
        mask = ends, window_starts, lookahead
        library.attend(qkv, c_spec, sinks, *mask, nodes, pages, outputs, logsumexps)
        ctx.library, ctx.spec = library, c_spec
        ctx.save_for_backward(qkv, sinks, *mask, outputs, logsumexps)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, sinks, *mask, outputs, logsumexps = ctx.saved_tensors
        nodes, spec = len(qkv), ctx.spec
        page_count = spec.kv_heads * pages_for(nodes)
        parts = -(-2 * torch.get_num_threads() // spec.kv_heads)
        pages = _empty_pages(ctx.library, 2 * page_count, spec.dim)
        kv_grads = torch.empty(parts * page_count, 2, spec.dim, PAGE_TOKENS, dtype=torch.float32)
        qkv_grad = torch.empty_like(qkv)
        sink_grads = None if sinks is None else torch.empty_like(logsumexps)
        forward = qkv, spec, sinks, *mask, nodes, pages, outputs, logsumexps
        ctx.library.attend_backward(
            *forward, output_grads.contiguous(), parts, kv_grads, qkv_grad, sink_grads
        )
        return None, qkv_grad, None, None, None if sink_grads is None else sink_grads.sum(0)


class _KVPool(Structure):
    """One layer's pages and the block table, as `KVPool` in c/kv_cache.h."""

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
        self.pool_array = (_KVPool * len(layers))()
        self.spec_array = (_Spec * len(layers))(*map(_Spec, layers))

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        self._forget_pools()  # In case growing fails halfway.
        super().assign(new_pages)
        table = self.block_table
        for layer, pool in enumerate(self.pools):
            pointers = pool.data_ptr(), table.data_ptr()
            self.pool_array[layer] = _KVPool(*pointers, len(pool), *table.shape)

    def release(self) -> None:
        self._forget_pools()
        super().release()

    def store_prompts(
        self, slots: Sequence[int], tree: PrefixTree
    ) -> Callable[[int, Tensor], None]:
        def store(layer: int, qkv: Tensor) -> None:
            _require_qkv(qkv, len(qkv), self.layers[layer])
            pool, spec = self.pool_array[layer], self.spec_array[layer]
            for slot, nodes in zip(slots, tree.nodes, strict=True):
                prompt = qkv.index_select(0, nodes)
                if not self._library.store_prompt(pool, slot, prompt, spec, len(nodes)):
                    raise IndexError("A prompt does not fit in its slot's pages.")

        return store

    def decode(self, rows: Tensor) -> Attend:
        require_shape(rows, len(rows), len(DecodeRow._fields))
        return self._attend(self._library.decode, len(rows), rows, len(rows))

    def extend(self, chunks: Sequence[PrefillChunk], two_way: Sequence[range] = ()) -> Attend:
        lookahead = count_lookahead(two_way, [chunk.tokens for chunk in chunks])
        layout = torch.tensor(chunks), len(chunks), lookahead
        return self._attend(self._library.extend, len(lookahead), *layout)

    def _attend(self, kernel: Callable[..., bool], tokens: int, *layout: Tensor | int) -> Attend:
        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            spec = self.layers[layer]
            _require_qkv(qkv, tokens, spec)
            inputs = qkv.contiguous(), self.spec_array[layer], _float_sinks(sinks, spec)
            outputs = qkv.new_empty(tokens, spec.heads * spec.head_dim)
            if not kernel(self.pool_array[layer], *inputs, *layout, outputs):
                raise IndexError("A sequence does not fit in its slot's pages.")
            return outputs

        return attend

    def _empty_pool(self, spec: AttentionSpec, pages: int) -> Tensor:
        size = (pages, spec.kv_heads, _page_words(self._library, spec.head_dim))
        return heap.empty_kv_pool(self._library, size, len(self.layers))

    def _forget_pools(self) -> None:
        """Make C refuse every slot, so that it cannot follow a pointer to freed memory."""
        memset(self.pool_array, 0, sizeof(self.pool_array))
