"""Run all the layers of a decode step in one C call, to avoid Python's overhead for each kernel."""

from collections.abc import Sequence
from ctypes import Structure, addressof, c_void_p

import torch
from torch import Tensor

from covey.kernels.kv_cache import DecodeSlots
from covey.kernels.native.attention import Heads, NativeKVCache, SlotTable
from covey.kernels.native.library import Library, require_shape
from covey.kernels.native.linear import PackedLinear
from covey.kernels.reference import ROTATION, LayerWeights

_NORMS = ("attention_norm", "mlp_norm", "query_norm", "key_norm")
_PRODUCTS = ("qkv", "attention_out", "gate_up", "mlp_out")


class _Block(Structure):
    """One layer's weights, as in c/step.c. It keeps the tensors that it points at alive."""

    _fields_ = tuple((name, c_void_p) for name in (*_NORMS, *_PRODUCTS))

    def __init__(self, layer: LayerWeights, heads: Heads, width: int) -> None:
        norms = [layer.attention_norm, layer.mlp_norm, *(layer.qk_norms or ())]
        self.norms = [norm.detach().float().contiguous() for norm in norms]
        self.products = [getattr(layer, name).packed for name in _PRODUCTS]
        for norm, size in zip(self.norms, (width, width, heads.dim, heads.dim), strict=False):
            require_shape(norm, size)
        mixed, inner = heads.heads * heads.dim, self.products[-1].inputs
        qkv = mixed + 2 * heads.kv_heads * heads.dim
        sizes = [(product.inputs, product.outputs) for product in self.products]
        if sizes != [(width, qkv), (mixed, width), (width, 2 * inner), (inner, width)]:
            raise ValueError(f"Products of {sizes} inputs and outputs do not make a layer.")
        pointers = dict(zip(_NORMS, map(Tensor.data_ptr, self.norms), strict=False))
        pointers.update(zip(_PRODUCTS, map(addressof, self.products), strict=True))
        super().__init__(**pointers)


class FusedStep:
    """A `FusedLayers` in C. Its results equal those of the separate kernels, bit for bit."""

    @staticmethod
    def suits(layers: Sequence[LayerWeights]) -> bool:
        """Whether every linear layer is a `PackedLinear`, as fusing requires."""
        products = (getattr(layer, name) for layer in layers for name in _PRODUCTS)
        return all(isinstance(product, PackedLinear) for product in products)

    def __init__(
        self, library: Library, layers: Sequence[LayerWeights], eps: float, cache: NativeKVCache
    ) -> None:
        shape = cache.shape
        if len(layers) > shape.layers:
            raise IndexError(f"{len(layers)} layers do not fit in {shape}.")
        self._library, self._eps, self._cache = library, eps, cache
        self._width = len(layers[0].attention_norm)
        self._heads = Heads(layers[0].qkv.outputs // shape.head_dim, shape.kv_heads, shape.head_dim)
        self._blocks = [_Block(layer, self._heads, self._width) for layer in layers]
        self._array = (_Block * len(layers))(*self._blocks)
        products = [product for block in self._blocks for product in block.products]
        # An int8 row is padded to whole rotations.
        self._widest = max(max(p.inputs + ROTATION, p.outputs, p.total_rank) for p in products)

    def __call__(
        self, residual: Tensor, update: Tensor, cos: Tensor, sin: Tensor, seqs: DecodeSlots
    ) -> tuple[Tensor, Tensor]:
        slots, cache = SlotTable(seqs), self._cache
        for tensor in residual, update:
            require_shape(tensor, slots.count, self._width)
        for tensor in cos, sin:
            require_shape(tensor, slots.count, self._heads.dim // 2)
        residual, update = residual.clone(), update.clone()
        a, b, hidden = update.new_empty(3, slots.count, self._widest)
        x_int8, scales = torch.empty_like(a, dtype=torch.uint8), residual.new_empty(slots.count)
        scratch = a, b, hidden, x_int8, scales
        model = self._array, len(self._array), self._heads, self._eps
        if not self._library.decode_layers(
            *model, *cache.pools, slots, cos, sin, residual, update, *scratch
        ):
            raise IndexError(f"A row does not fit in {cache.shape}.")
        return residual, update
