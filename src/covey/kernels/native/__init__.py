"""Kernels in C for the CPU. The sources are in `c/`, and each is tested against the reference.

This file has `NativeKernels`, the fused decode step, and the autograd functions of the row-wise
kernels: norm, SwiGLU, RoPE and log-softmax. Attention and linear layers have a file each.
"""

from collections.abc import Sequence
from ctypes import Structure, addressof, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.attention import AttentionSpec
from covey.kernels.grouped import GroupedLinear
from covey.kernels.kv_cache import DecodeRow, KVCache
from covey.kernels.linear import ROTATION, Linear
from covey.kernels.native import heap, recurrent
from covey.kernels.native.attention import NativeKVCache, TreeAttention, supports
from covey.kernels.native.grouped import PackedGroupedLinear
from covey.kernels.native.library import Library, require_shape
from covey.kernels.native.linear import PackedLinear
from covey.kernels.prefix_tree import PrefixTree
from covey.kernels.recurrent import Convolution, ScanInputs, StatePool
from covey.kernels.reference import FusedLayers, Kernels, LayerWeights, SampledTokens
from covey.kernels.segments import Segments


class NativeKernels(Kernels):
    """Calls the C kernels, and falls back to the reference for inputs that they do not take."""

    def __init__(self, library: Library) -> None:
        self._library = library
        widest = "__AVX512VNNI__" if "__AVX512F__" in library.macros else "__AVX2__"
        self.fast_int8 = widest in library.macros
        # The products are tuned for x86 vectors. PyTorch's can use AMX and Arm's matrix units.
        has_amx = library.dtype == torch.bfloat16 and "__AMX_BF16__" in library.macros
        self._packs = "__x86_64__" in library.macros and not has_amx
        self.name = "native" if self._packs else "native and PyTorch"

    def keep_freed_memory(self) -> None:
        heap.tune(self._library, trim=True)

    def linear(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False) -> Linear:
        trained = weight.requires_grad or (bias is not None and bias.requires_grad)
        packed = self.fast_int8 if int8 else self._packs and not trained
        if packed:
            return PackedLinear(self._library, weight, bias, int8=int8)
        return super().linear(weight, bias, int8=int8)

    def grouped_linear(self, weight: Tensor, *, int8: bool = False) -> GroupedLinear:
        if self.fast_int8 if int8 else self._packs and not weight.requires_grad:
            return PackedGroupedLinear(self._library, weight, int8=int8)
        return super().grouped_linear(weight, int8=int8)

    def kv_cache(
        self,
        layers: Sequence[AttentionSpec],
        slots: int,
        max_pages: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> KVCache:
        if not all(map(supports, layers)):
            return super().kv_cache(layers, slots, max_pages, dtype, device)
        return NativeKVCache(self._library, layers, slots, max_pages)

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

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return RMSNorm.run(self._library, x.contiguous(), weight.contiguous(), eps)[0]

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return SwiGLU.run(self._library, gate_up.contiguous())

    def _rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> Tensor:
        tensors = qkv.contiguous(), cos.contiguous(), sin.contiguous()
        return Rope.run(self._library, *tensors, kv_heads, 1)

    def attend(
        self, qkv: Tensor, tree: PrefixTree, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        if not supports(spec):
            return super().attend(qkv, tree, spec, sinks)
        return TreeAttention.apply(self._library, qkv.contiguous(), tree, spec, sinks)

    def convolve(self, x: Tensor, taps: Tensor, conv: Convolution) -> Tensor:
        return recurrent.convolve(self._library, x, taps, conv)

    def convolve_step(self, x: Tensor, conv: Convolution, pool: StatePool, slots: Tensor) -> Tensor:
        return recurrent.convolve_step(self._library, x, conv, pool.states, slots)

    def scan(self, inputs: ScanInputs, segments: Segments, states: Tensor | None = None) -> Tensor:
        return recurrent.scan(self._library, inputs, segments, states)

    def scan_step(self, inputs: ScanInputs, pool: StatePool, slots: Tensor) -> Tensor:
        starts = torch.arange(len(inputs.values) + 1)
        return recurrent.advance(self._library, inputs, starts, slots, pool.states)

    def logprobs(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if logits.dtype != self._library.dtype:
            return super().logprobs(logits, targets, temperature)
        return LogProbs.apply(self._library, logits.contiguous(), targets.contiguous(), temperature)

    def _draw(
        self, logits: Tensor, uniforms: Tensor, temperature: float, top_logprobs: int, kept: Tensor
    ) -> SampledTokens:
        if logits.dtype != self._library.dtype:
            return super()._draw(logits, uniforms, temperature, top_logprobs, kept)
        rows, size = logits.shape
        require_shape(uniforms, rows)
        sampled = SampledTokens(
            tokens=torch.empty(rows, dtype=torch.int64),
            logprobs=torch.empty(rows, dtype=torch.float32),
            entropy=torch.empty(rows, dtype=torch.float32),
            head_ids=torch.empty(rows, top_logprobs, dtype=torch.int64),
            head_logprobs=torch.empty(rows, top_logprobs, dtype=torch.float32),
            kept=kept,
        )
        inputs = logits.contiguous(), uniforms.contiguous(), temperature
        self._library.sample(*inputs, rows, size, top_logprobs, *sampled[:-1])
        return sampled


_NORMS = ("attention_norm", "mlp_norm", "query_norm", "key_norm")
_PRODUCTS = ("qkv", "attention_out", "gate_up", "mlp_out")


class _LayerWeights(Structure):
    """One layer's `LayerWeights`, as in c/step.c. It keeps alive the tensors that it points at."""

    _fields_ = tuple((name, c_void_p) for name in (*_NORMS, *_PRODUCTS))

    def __init__(self, layer: LayerWeights, spec: AttentionSpec, width: int) -> None:
        norms = [layer.attention_norm, layer.mlp_norm, *(layer.qk_norms or ())]
        self.norms = [norm.detach().float().contiguous() for norm in norms]
        self.products = [getattr(layer, name).packed for name in _PRODUCTS]
        for norm, size in zip(
            self.norms, (width, width, spec.head_dim, spec.head_dim), strict=False
        ):
            require_shape(norm, size)
        mixed, inner = spec.heads * spec.head_dim, self.products[-1].inputs
        qkv = mixed + 2 * spec.kv_heads * spec.head_dim
        sizes = [(product.inputs, product.outputs) for product in self.products]
        if sizes != [(width, qkv), (mixed, width), (width, 2 * inner), (inner, width)]:
            raise ValueError(f"Products of {sizes} inputs and outputs do not make a layer.")
        pointers = dict(zip(_NORMS, map(Tensor.data_ptr, self.norms), strict=False))
        pointers.update(zip(_PRODUCTS, map(addressof, self.products), strict=True))
        super().__init__(**pointers)


class FusedStep:
    """Runs all layers of a decode step in one C call, to avoid Python's overhead per kernel.

    The results equal those of the separate kernels, bit for bit.
    """

    @staticmethod
    def suits(layers: Sequence[LayerWeights]) -> bool:
        """Whether every linear layer is a `PackedLinear`, as fusing requires."""
        products = (getattr(layer, name) for layer in layers for name in _PRODUCTS)
        return all(isinstance(product, PackedLinear) for product in products)

    def __init__(
        self, library: Library, layers: Sequence[LayerWeights], eps: float, cache: NativeKVCache
    ) -> None:
        self._head_dim = cache.layers[0].head_dim  # All layers take the same cos and sin.
        if [spec.head_dim for spec in cache.layers] != [self._head_dim] * len(layers):
            raise ValueError(f"The KV cache is not for {len(layers)} layers of one head size.")
        self._library, self._eps, self._cache = library, eps, cache
        self._width = len(layers[0].attention_norm)
        self._layers = [
            _LayerWeights(layer, spec, self._width)
            for layer, spec in zip(layers, cache.layers, strict=True)
        ]
        self._array = (_LayerWeights * len(layers))(*self._layers)
        products = [product for layer in self._layers for product in layer.products]
        # An int8 row is padded to whole rotations.
        self._widest = max(max(p.inputs + ROTATION, p.outputs, p.total_rank) for p in products)

    def __call__(
        self, residual: Tensor, update: Tensor, cos: Tensor, sin: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        count, pools = len(rows), self._cache.pool_array
        require_shape(rows, count, len(DecodeRow._fields))
        for tensor in residual, update:
            require_shape(tensor, count, self._width)
        for tensor in cos, sin:
            require_shape(tensor, count, self._head_dim // 2)
        residual, update = residual.clone(), update.clone()
        a, b, hidden = update.new_empty(3, count, self._widest)
        x_int8, scales = torch.empty_like(a, dtype=torch.uint8), residual.new_empty(count)
        scratch = a, b, hidden, x_int8, scales
        model = self._array, len(self._array), self._cache.spec_array, self._eps
        if not self._library.decode_layers(
            *model, pools, rows, count, cos, sin, residual, update, *scratch
        ):
            raise IndexError("A sequence does not fit in its slot's pages.")
        return residual, update


_Gradients = tuple[Tensor | None, ...]


class Kernel(torch.autograd.Function):
    """An autograd function whose `forward` takes no context, so that `run` can skip autograd."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(*arguments)


class AddNorm(Kernel):
    """`Kernels.add_norm` in C. It also returns each row's 1 / RMS, for the backward pass."""

    @staticmethod
    def forward(
        library: Library, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, width = residual.shape
        require_shape(update, rows, width)
        require_shape(weight, width)
        results = torch.empty_like(residual), torch.empty_like(update), residual.new_empty(rows)
        library.add_norm(residual, update, weight, eps, rows, width, *results)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.library, _, _, weight, _ = inputs
        total, normed, scales = output
        ctx.save_for_backward(normed, scales, weight, total if weight.requires_grad else None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor, normed_grad: Tensor, _: Tensor) -> _Gradients:
        normed, scales, weight, total = ctx.saved_tensors
        grads = total_grad.contiguous(), normed_grad.contiguous()
        results = torch.empty_like(grads[0]), torch.empty_like(grads[1])
        ctx.library.add_norm_backward(normed, scales, weight, *grads, *normed.shape, *results)
        weight_grad = None if total is None else scales @ (total * normed_grad)
        return None, *results, weight_grad, None


class RMSNorm(Kernel):
    """`Kernels.rms_norm` in C. It also returns each row's 1 / RMS, for the backward pass."""

    @staticmethod
    def forward(library: Library, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        width = x.shape[-1]
        require_shape(weight, width)
        rows = x.numel() // width
        results = torch.empty_like(x), weight.new_empty(rows)
        library.rms_norm(x, weight, eps, rows, width, *results)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        ctx.library, x, weight, _ = inputs
        ctx.save_for_backward(*output, weight, x if weight.requires_grad else None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, normed_grad: Tensor, _: Tensor) -> _Gradients:
        normed, scales, weight, x = ctx.saved_tensors
        normed_grad, grad = normed_grad.contiguous(), torch.empty_like(normed)
        sizes = len(scales), len(weight)
        ctx.library.add_norm_backward(normed, scales, weight, None, normed_grad, *sizes, None, grad)
        weight_grad = None if x is None else scales @ (x.float() * normed_grad).view(sizes)
        return None, grad, weight_grad, None


class SwiGLU(Kernel):
    @staticmethod
    def forward(library: Library, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        require_shape(gate_up, rows, 2 * width)
        y = gate_up.new_empty(rows, width)
        library.swiglu(gate_up, rows, width, y)
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.library, gate_up = inputs
        ctx.save_for_backward(gate_up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> _Gradients:
        (gate_up,) = ctx.saved_tensors
        grad = torch.empty_like(gate_up)
        ctx.library.swiglu_backward(gate_up, y_grad.contiguous(), *y_grad.shape, grad)
        return None, grad


class Rope(Kernel):
    """RoPE's rotation in C. Its gradient is the same rotation in the other `direction`."""

    @staticmethod
    def forward(
        library: Library, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, direction: int
    ) -> Tensor:
        rows, heads, head_dim = qkv.shape
        require_shape(cos, rows, head_dim // 2)
        require_shape(sin, rows, head_dim // 2)
        if head_dim % 2 or not 0 <= kv_heads <= heads:
            raise ValueError(f"Cannot rotate {tuple(qkv.shape)} with {kv_heads} key-value heads.")
        rotated = torch.empty_like(qkv)
        library.apply_rope(
            qkv, cos, sin, direction, rows, heads, heads - kv_heads, head_dim, rotated
        )
        return rotated

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.library, _, cos, sin, ctx.kv_heads, ctx.direction = inputs
        ctx.save_for_backward(cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        back = *ctx.saved_tensors, ctx.kv_heads, -ctx.direction
        return None, Rope.run(ctx.library, grad.contiguous(), *back), None, None, None, None


class LogProbs(torch.autograd.Function):
    """`Kernels.logprobs` in C. The backward pass overwrites the logits, so it can run only once."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, logits: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        (rows, size), count = logits.shape, targets.shape[1]
        require_shape(targets, rows, count)
        if (targets >= size).any():
            raise IndexError(f"Token {targets.max()} is not in a vocabulary of {size}.")
        chosen = torch.empty(rows, count, dtype=torch.float32)
        normalizers = torch.empty(rows, 2, dtype=torch.float32)
        library.logprobs(logits, targets, temperature, rows, size, count, chosen, normalizers)
        ctx.library, ctx.temperature = library, temperature
        ctx.save_for_backward(logits, targets, normalizers)
        return chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor) -> _Gradients:
        logits, targets, normalizers = ctx.saved_tensors
        sizes = *logits.shape, targets.shape[1]
        ctx.library.logprobs_backward(
            logits, targets, ctx.temperature, *sizes, chosen_grad.contiguous(), normalizers
        )
        torch.autograd.graph.increment_version(logits)
        return None, logits.detach(), None, None
