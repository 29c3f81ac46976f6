"""Kernels in C for the CPU. The sources are in `c/`, and each is tested against the reference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covey.kernels.kv_cache import KVCache, KVCacheShape
from covey.kernels.native import heap
from covey.kernels.native.attention import MAX_HEAD_DIM, NativeKVCache, TreeAttention
from covey.kernels.native.library import Library, require_shape
from covey.kernels.native.linear import PackedLinear
from covey.kernels.native.rowwise import AddNorm, LogProbs, Rope, SwiGLU
from covey.kernels.native.step import FusedStep
from covey.kernels.prefix_tree import PrefixTree
from covey.kernels.reference import FusedLayers, Kernels, LayerWeights, Linear, SampledTokens


class NativeKernels(Kernels):
    """Calls the C kernels, and falls back to the reference for inputs that they do not take."""

    def __init__(self, library: Library) -> None:
        heap.tune(library)
        self._library = library
        widest = "__AVX512VNNI__" if "__AVX512F__" in library.macros else "__AVX2__"
        self.fast_int8 = widest in library.macros
        # The products are tuned for x86 vectors. PyTorch's can use AMX and Arm's matrix units.
        has_amx = library.dtype == torch.bfloat16 and "__AMX_BF16__" in library.macros
        self._packs = "__x86_64__" in library.macros and not has_amx
        self.name = "native" if self._packs else "native, with PyTorch's products"

    def linear(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False) -> Linear:
        trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        packed = self.fast_int8 if int8 else self._packs and not trained
        if packed:
            return PackedLinear(self._library, weight, bias, int8=int8)
        return super().linear(weight, bias, int8=int8)

    def kv_cache(self, shape: KVCacheShape, dtype: torch.dtype, device: torch.device) -> KVCache:
        if shape.head_dim > MAX_HEAD_DIM:
            return super().kv_cache(shape, dtype, device)
        return NativeKVCache(self._library, shape)

    def fuse(
        self, layers: Sequence[LayerWeights], eps: float, cache: KVCache
    ) -> FusedLayers | None:
        if isinstance(cache, NativeKVCache) and FusedStep.suits(layers):
            return FusedStep(self._library, layers, eps, cache)
        return None

    def add_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        tensors = residual.contiguous(), update.contiguous(), weight.contiguous()
        return AddNorm.run(self._library, *tensors, eps)[:2]

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return SwiGLU.run(self._library, gate_up.contiguous())

    def apply_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> Tensor:
        tensors = qkv.contiguous(), cos.contiguous(), sin.contiguous()
        return Rope.run(self._library, *tensors, kv_heads, 1)

    def attend(self, qkv: Tensor, tree: PrefixTree, kv_heads: int) -> Tensor:
        if qkv.shape[2] > MAX_HEAD_DIM:
            return super().attend(qkv, tree, kv_heads)
        return TreeAttention.apply(self._library, qkv.contiguous(), tree.positions, kv_heads)

    def logprobs(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if logits.dtype != self._library.dtype:
            return super().logprobs(logits, targets, temperature)
        return LogProbs.apply(self._library, logits.contiguous(), targets.contiguous(), temperature)

    def sample(
        self, logits: Tensor, uniforms: Tensor, temperature: float, head_size: int
    ) -> SampledTokens:
        if logits.dtype != self._library.dtype:
            return super().sample(logits, uniforms, temperature, head_size)
        rows, size = logits.shape
        require_shape(uniforms, rows)
        sampled = SampledTokens(
            tokens=torch.empty(rows, dtype=torch.int64),
            logprobs=torch.empty(rows, dtype=torch.float32),
            entropy=torch.empty(rows, dtype=torch.float32),
            head_ids=torch.empty(rows, head_size, dtype=torch.int64),
            head_logprobs=torch.empty(rows, head_size, dtype=torch.float32),
        )
        inputs = logits.contiguous(), uniforms.contiguous(), temperature
        self._library.draw(*inputs, rows, size, head_size, *sampled)
        return sampled
