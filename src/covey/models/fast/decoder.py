"""The forward pass of a Llama-like model, in terms of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from covey.kernels.reference import Kernels, Layer, Linear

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
    layers: Sequence[Layer]
    final_norm: Tensor
    output: Linear
    kernels: Kernels

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, *, recompute: bool = False
    ) -> Tensor:
        """From T tokens to the output layer's inputs [T, hidden]."""
        stream, update, cos, sin = self.enter(tokens, positions)
        run = partial(checkpoint, self._layer, use_reentrant=False) if recompute else self._layer
        for index in range(len(self.layers)):
            stream, update = run(index, stream, update, cos, sin, attend)
        return self.leave(stream, update)

    def enter(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """What the layers start from: the stream, its pending update, cos and sin."""
        shape = self.architecture
        angles = positions[:, None].float() * shape.frequencies
        cos, sin = angles.cos() * shape.rope_scale, angles.sin() * shape.rope_scale
        stream = functional.embedding(tokens, self.embedding, shape.padding_token).float()
        # Each sum with the stream is left to the norm that follows it, which reads both anyway.
        return stream, torch.zeros_like(stream, dtype=self.output.dtype), cos, sin

    def leave(self, stream: Tensor, update: Tensor) -> Tensor:
        return self.kernels.add_norm(stream, update, self.final_norm, self.architecture.eps)[1]

    def _layer(
        self, index: int, stream: Tensor, update: Tensor, cos: Tensor, sin: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """kernels/native/c/step.c does the same for decoding, and must change with it."""
        layer, shape, kernels = self.layers[index], self.architecture, self.kernels
        stream, x = kernels.add_norm(stream, update, layer.attention_norm, shape.eps)
        qkv = layer.qkv(x).view(len(x), -1, shape.head_dim)
        if layer.qk_norms:
            qkv = self._norm_heads(qkv, *layer.qk_norms)
        update = layer.attention_out(attend(index, kernels.rotate(qkv, cos, sin, shape.kv_heads)))
        stream, x = kernels.add_norm(stream, update, layer.mlp_norm, shape.eps)
        return stream, layer.mlp_out(kernels.swiglu(layer.gate_up(x)))

    def _norm_heads(self, qkv: Tensor, query_norm: Tensor, key_norm: Tensor) -> Tensor:
        kv_heads = self.architecture.kv_heads
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)

        def norm(heads: Tensor, weight: Tensor) -> Tensor:
            rows = heads.flatten(0, 1)
            # The stream's own norm kernel, so that a fused step can give the same bits.
            no_stream = rows.new_zeros(1, dtype=torch.float32).expand_as(rows)
            _, normed = self.kernels.add_norm(no_stream, rows, weight, self.architecture.eps)
            return normed.view_as(heads)

        return torch.cat([norm(queries, query_norm), norm(keys, key_norm), values], dim=1)
