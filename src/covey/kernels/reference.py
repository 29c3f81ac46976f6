"""The reference kernels in PyTorch. They run on any device, and define what faster ones give."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from covey.kernels.kv_cache import DecodeSlots, KVCache, KVCacheShape
from covey.kernels.prefix_tree import PrefixTree
from covey.types import NO_TOKEN

ROTATION = 64
"""Before rounding to int8, each block of this many values is rotated, to spread its outliers."""


class LoraWeights(NamedTuple):
    """A LoRA adapter: adds `scale * x @ down.T @ up.T` to the output columns from `start` on."""

    down: Tensor
    """[rank, inputs] float32."""
    up: Tensor
    """[outputs, rank] float32."""
    scale: float
    start: int


def scaled(tensor: Tensor, scale: float) -> Tensor:
    """`tensor * scale`, saving nothing for autograd, so that many backward passes can share it."""
    return tensor.new_zeros(()).add(tensor, alpha=scale)


class Linear:
    """A linear layer, `x @ weight.T + bias`, with any LoRA adapters.

    Adapters are not merged into the weight, because a small update would round away in bfloat16.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.dtype = weight.dtype
        self._low_rank: tuple[Tensor, Tensor] | None = None

    def with_lora(self, adapters: Sequence[LoraWeights]) -> Self:
        """A layer that shares this layer's weight, and has these adapters."""
        adapted = copy(self)
        if adapters:
            down = torch.cat([adapter.down for adapter in adapters])
            up = torch.cat([self._padded_up(adapter) for adapter in adapters], dim=1)
            adapted._low_rank = down.to(self.dtype), up.to(self.dtype)
        return adapted

    def __call__(self, x: Tensor) -> Tensor:
        """Map x [tokens, inputs] to [tokens, outputs]."""
        y = self._product(x)
        if self._low_rank is None:
            return y
        down, up = self._low_rank
        return torch.addmm(y, x @ down.T, up.T)

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def _product(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def _padded_up(self, adapter: LoraWeights) -> Tensor:
        """The adapter's scaled `up` matrix, padded with zeros to [outputs, rank]."""
        after = self.outputs - adapter.start - len(adapter.up)
        return functional.pad(scaled(adapter.up, adapter.scale), (0, 0, adapter.start, after))


class Int8Linear(Linear):
    """A linear layer for sampling, which rounds its weight and inputs, but no adapter, to int8."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._hadamard = _hadamard(weight.device)
        self.weight, self._scales = self._quantize(weight.detach())

    def _product(self, x: Tensor) -> Tensor:
        rounded, scales = self._quantize(x)
        # Both dtypes hold every int8 exactly. Only the CPU multiplies int8 of any shape.
        if x.is_cpu:
            sums = torch._int_mm(rounded, self.weight.T)
        else:
            sums = rounded.to(self.dtype) @ self.weight.to(self.dtype).T
        y = sums * self._scales.T * scales
        return (y if self.bias is None else y + self.bias).to(self.dtype)

    def _quantize(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rotated rows as int8, and their scales [rows, 1]."""
        padded = functional.pad(rows.float(), (0, -rows.shape[1] % ROTATION))
        rotated = (padded.unflatten(1, (-1, ROTATION)) @ self._hadamard).flatten(1)
        scales = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return (rotated / scales).round().to(torch.int8), scales


def _hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / ROTATION**0.5).to(device)


class NF4Linear(Linear):
    """Several 4-bit bitsandbytes layers with one input, each dequantized only for its product."""

    def __init__(self, parts: Sequence[Any], bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(torch.empty(0, dtype=dtype), bias)
        self._parts = parts

    @property
    def outputs(self) -> int:
        return sum(part.out_features for part in self._parts)

    def _product(self, x: Tensor) -> Tensor:
        y = torch.cat([_NF4Product.apply(x, part.weight) for part in self._parts], dim=1)
        return y if self.bias is None else y + self.bias


class _NF4Product(torch.autograd.Function):
    """A product that dequantizes its weight again in the backward pass, instead of saving it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.weight = weight
        return x @ _dequantize(weight, x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ _dequantize(ctx.weight, grad.dtype), None


def _dequantize(weight: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).to(dtype)


FusedLayers = Callable[[Tensor, Tensor, Tensor, Tensor, DecodeSlots], tuple[Tensor, Tensor]]
"""All layers of a decode step: (residual, update, cos, sin, slots) to (residual, update)."""


@dataclass(frozen=True)
class LayerWeights:
    """The weights of one decoder layer, prepared for the kernels."""

    attention_norm: Tensor
    qkv: Linear
    qk_norms: tuple[Tensor, Tensor] | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    mlp_out: Linear


class SampledTokens(NamedTuple):
    """One sampled token for each of B sequences, as [B] tensors. Floats are float32."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    head_ids: Tensor
    """[B, k]: the top-k tokens, likeliest first."""
    head_logprobs: Tensor


class Kernels:
    """The interface of all kernels, and its reference implementation.

    Activations are in the compute dtype, except the residual, which is float32.
    """

    name = "PyTorch"
    fast_int8 = False
    """Whether int8 products are faster than the compute dtype's."""

    def linear(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False) -> Linear:
        """A layer for a weight [outputs, inputs] in the compute dtype, prepared for many calls."""
        return (Int8Linear if int8 else Linear)(weight, bias)

    def kv_cache(self, shape: KVCacheShape, dtype: torch.dtype, device: torch.device) -> KVCache:
        return KVCache(shape, dtype, device)

    def fuse(
        self, layers: Sequence[LayerWeights], eps: float, cache: KVCache
    ) -> FusedLayers | None:
        """A decode step's layers as one call, or None if fusing them would be no faster."""
        return None

    def add_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Add `update` to the residual [T, hidden]; return the sum and its RMS norm.

        The norm's weight is float32.
        """
        residual = residual + update
        return residual, functional.rms_norm(residual, weight.shape, weight, eps).to(update.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """The SwiGLU activation, from gate and up [T, 2 width] to [T, width]."""
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def apply_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> Tensor:
        """Apply rotary embeddings to the queries and keys of qkv [T, heads + 2 kv_heads, head_dim].

        cos and sin are [T, head_dim / 2] float32. The caller must not use qkv again.
        """
        queries_and_keys, values = qkv.split([qkv.shape[1] - kv_heads, kv_heads], dim=1)
        first, second = queries_and_keys.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return torch.cat([rotated.to(qkv.dtype), values], dim=1)

    def attend(self, qkv: Tensor, tree: PrefixTree, kv_heads: int) -> Tensor:
        """Attention from each node of a prefix tree to itself and its ancestors.

        qkv is [T, heads + 2 kv_heads, head_dim], and the result is [T, heads * head_dim].
        """
        if not qkv.requires_grad:
            return _attend(qkv, tree, kv_heads)
        # Autograd would keep a copy of the prompt's keys and values for every branch.
        return checkpoint(_attend, qkv, tree, kv_heads, use_reentrant=False)

    def logprobs(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Float32 log-probabilities of targets [n, k] under logits [n, vocabulary].

        The caller must not use the logits again.
        """
        everything = (logits.float() / temperature).log_softmax(-1)
        chosen = everything.gather(1, targets.clamp(min=0))
        return chosen.masked_fill(targets == NO_TOKEN, -torch.inf)

    def sample(
        self, logits: Tensor, uniforms: Tensor, temperature: float, top_logprobs: int
    ) -> SampledTokens:
        """Sample from logits [B, vocabulary] by inverting the CDF in id order.

        Logits may be -inf. uniforms is [B] float64 in [0, 1). Temperature 0 takes the likeliest
        token, and reports the probabilities of temperature 1. `top_logprobs` is the top-k's k.
        """
        logprobs = (logits.float() / (temperature or 1.0)).log_softmax(-1)
        probs = logprobs.exp()
        if temperature == 0:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            tokens = _invert_cdf(probs, uniforms)
        head_logprobs, head_ids = logprobs.topk(top_logprobs)
        return SampledTokens(
            tokens[:, 0],
            logprobs.gather(1, tokens)[:, 0],
            -(probs * logprobs.clamp(min=-1e4)).sum(-1),
            head_ids.masked_fill(head_logprobs == -torch.inf, NO_TOKEN),
            head_logprobs,
        )


def _attend(qkv: Tensor, tree: PrefixTree, kv_heads: int) -> Tensor:
    queries, kv = qkv.split([qkv.shape[1] - 2 * kv_heads, 2 * kv_heads], dim=1)
    branches = queries.split(tree.branch_sizes)
    paths = kv.index_select(0, tree.paths).split(tree.path_sizes)
    outputs = []
    for branch, path in zip(branches, paths, strict=True):
        keys, values = path.transpose(0, 1)[None].chunk(2, dim=1)
        # On CUDA this mask is never built: it selects a fused kernel.
        causal = causal_lower_right(len(branch), len(path))
        output = functional.scaled_dot_product_attention(
            branch.transpose(0, 1)[None], keys, values, causal, enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs).flatten(1)


def _invert_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    # Integer sums are exact on every device, so a token of probability 0 is never drawn.
    cdf = (probs * 2.0**60).long().cumsum(-1)
    fractions = (uniforms * 2.0**30).long().to(probs.device)[:, None]
    thresholds = (cdf[:, -1:] >> 30) * fractions
    return torch.searchsorted(cdf, thresholds, right=True).clamp(max=probs.shape[1] - 1)
