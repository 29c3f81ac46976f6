"""The forward pass of a Llama-like model, in terms of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from covey.kernels.reference import Kernels, LayerWeights, Linear

Attend = Callable[[int, Tensor], Tensor]
"""From a layer's index and its qkv [T, heads + 2 kv_heads, head_dim] to [T, heads * head_dim].
This is all that differs between learning, prefilling and decoding."""


@dataclass(frozen=True)
class Architecture:
    kv_heads: int
    head_dim: int
    eps: float
    frequencies: Tensor
    """[head_dim / 2] of the rotary positions."""
    rope_scale: float
    padding_token: int | None
    """Its embedding gets no gradient, as in `transformers`."""


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    embedding: Tensor
    layers: Sequence[LayerWeights]
    final_norm: Tensor
    output: Linear
    kernels: Kernels

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, *, recompute: bool = False
    ) -> Tensor:
        """From T tokens to the output layer's inputs [T, hidden]."""
        residual, update, cos, sin = self.embed(tokens, positions)
        run = partial(checkpoint, self._layer, use_reentrant=False) if recompute else self._layer
        for index in range(len(self.layers)):
            residual, update = run(index, residual, update, cos, sin, attend)
        return self.normalize(residual, update)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What the layers start from: the stream, its pending update, cos and sin."""
        shape = self.architecture
        angles = positions[:, None].float() * shape.frequencies
        cos, sin = angles.cos() * shape.rope_scale, angles.sin() * shape.rope_scale
        residual = functional.embedding(tokens, self.embedding, shape.padding_token).float()
        # Each sum with the stream is left to the norm that follows it, which reads both anyway.
        return residual, torch.zeros_like(residual, dtype=self.output.dtype), cos, sin

    def normalize(self, residual: Tensor, update: Tensor) -> Tensor:
        return self.kernels.add_norm(residual, update, self.final_norm, self.architecture.eps)[1]

    def _layer(
        self, index: int, residual: Tensor, update: Tensor, cos: Tensor, sin: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """kernels/native/c/step.c does the same for decoding, and must change with it."""
        layer, shape, kernels = self.layers[index], self.architecture, self.kernels
        residual, x = kernels.add_norm(residual, update, layer.attention_norm, shape.eps)
        qkv = layer.qkv(x).view(len(x), -1, shape.head_dim)
        if layer.qk_norms:
            qkv = self._norm_heads(qkv, *layer.qk_norms)
        update = layer.attention_out(
            attend(index, kernels.apply_rope(qkv, cos, sin, shape.kv_heads))
        )
        residual, x = kernels.add_norm(residual, update, layer.mlp_norm, shape.eps)
        return residual, layer.mlp_out(kernels.swiglu(layer.gate_up(x)))

    def _norm_heads(self, qkv: Tensor, query_norm: Tensor, key_norm: Tensor) -> Tensor:
        kv_heads = self.architecture.kv_heads
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)

        def norm(heads: Tensor, weight: Tensor) -> Tensor:
            rows = heads.flatten(0, 1)
            # The stream's own norm kernel, so that a fused step can give the same bits.
            no_residual = rows.new_zeros(1, dtype=torch.float32).expand_as(rows)
            _, normed = self.kernels.add_norm(no_residual, rows, weight, self.architecture.eps)
            return normed.view_as(heads)

        return torch.cat([norm(queries, query_norm), norm(keys, key_norm), values], dim=1)
