"""Every kernel in plain PyTorch. These run on any device, and define what faster ones must give."""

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

# A linear layer with low-rank adapters, in plain PyTorch.


ROTATION = 64
"""Before rounding to int8, inputs are rotated in runs of this many, to spread their outliers."""


class LoraWeights(NamedTuple):
    """Adds `scale * x @ down.T @ up.T` to the outputs from `start` on."""

    down: Tensor
    """[rank, inputs] float32."""
    up: Tensor
    """[outputs, rank] float32."""
    scale: float
    start: int


def scaled(tensor: Tensor, scale: float) -> Tensor:
    """Unlike a product, it saves no tensor, so any number of backward passes can use it."""
    return tensor.new_zeros(()).add(tensor, alpha=scale)


class Linear:
    """`x @ weight.T + bias`, plus adapters.

    Adapters stay apart from the weight: merged into bfloat16, a small update would round away.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.dtype = weight.dtype
        self._low_rank: tuple[Tensor, Tensor] | None = None

    def with_lora(self, adapters: Sequence[LoraWeights]) -> Self:
        """The same weight, shared, with these adapters."""
        twin = copy(self)
        if adapters:
            down = torch.cat([adapter.down for adapter in adapters])
            up = torch.cat([self._widened(adapter) for adapter in adapters], dim=1)
            twin._low_rank = down.to(self.dtype), up.to(self.dtype)
        return twin

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""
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

    def _widened(self, adapter: LoraWeights) -> Tensor:
        after = self.outputs - adapter.start - len(adapter.up)
        return functional.pad(scaled(adapter.up, adapter.scale), (0, 0, adapter.start, after))


class Int8Linear(Linear):
    """For sampling: the weight and each input row are rounded to int8. Adapters are not."""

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


# A transformer layer's weights, as the kernels hold them.


FusedLayers = Callable[[Tensor, Tensor, Tensor, Tensor, DecodeSlots], tuple[Tensor, Tensor]]
"""Takes the stream and its pending update through every layer, given cos, sin and the rows."""


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Linear
    qk_norms: tuple[Tensor, Tensor] | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    mlp_out: Linear


# Every kernel in plain PyTorch. These run on any device, and define what faster ones must give.


class SampledTokens(NamedTuple):
    """One token for each of R rows. Floats are float32."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    head_ids: Tensor
    """[R, k], likeliest first."""
    head_logprobs: Tensor


class Kernels:
    """Activations are in the compute dtype, except the residual stream, which is float32."""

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
        """A decoding step's layers as one call, if that is faster than a kernel at a time."""
        return None

    def add_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The stream [T, hidden] plus an update, and its RMS norm. The weight is float32."""
        residual = residual + update
        return residual, functional.rms_norm(residual, weight.shape, weight, eps).to(update.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[T, 2 width] to [T, width]."""
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def apply_rope(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> Tensor:
        """Rotary positions for the queries and keys of qkv [T, heads + 2 kv_heads, head_dim].

        cos and sin are [T, head_dim / 2] float32. The caller must not use qkv again.
        """
        turning, values = qkv.split([qkv.shape[1] - kv_heads, kv_heads], dim=1)
        first, second = turning.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return torch.cat([turned.to(qkv.dtype), values], dim=1)

    def attend(self, qkv: Tensor, tree: PrefixTree, kv_heads: int) -> Tensor:
        """Attention from each node to its ancestors and itself: [T, heads * head_dim]."""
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
        self, logits: Tensor, uniforms: Tensor, temperature: float, head_size: int
    ) -> SampledTokens:
        """Draw from logits [R, vocabulary], which may hold -inf, by inverting the CDF in id order.

        uniforms is [R] float64 in [0, 1). At temperature 0, take the likeliest token, and report
        the probabilities of temperature 1.
        """
        logprobs = (logits.float() / (temperature or 1.0)).log_softmax(-1)
        probs = logprobs.exp()
        if temperature == 0:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            tokens = _invert_cdf(probs, uniforms)
        head_logprobs, head_ids = logprobs.topk(head_size)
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


class NF4Linear(Linear):
    """Layers with one input, side by side. Each is widened only for the length of a product."""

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
    """Widens the weight again in the backward pass, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.weight = weight
        return x @ _widened(weight, x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ _widened(ctx.weight, grad.dtype), None


def _widened(weight: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
