"""The forward pass of a Llama-like model, in terms of kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.linear import Linear
from covey.kernels.reference import Kernels, LayerWeights


@dataclass(frozen=True)
class Architecture:
    """The values from a model's config that the forward pass needs."""

    attention: AttentionSpec
    eps: float
    frequencies: Tensor
    """[head_dim / 2]: the inverse frequencies of the rotary embeddings."""
    rope_scale: float
    padding_token: int | None
    """The token whose embedding gets no gradient, as in `transformers`."""


@dataclass(frozen=True)
class Decoder:
    """A decoder-only transformer with RMS norm, rotary embeddings and a SwiGLU MLP."""

    architecture: Architecture
    embedding: Tensor
    layers: Sequence[LayerWeights]
    final_norm: Tensor
    output: Linear
    kernels: Kernels

    @property
    def attention(self) -> list[AttentionSpec]:
        """Each layer's attention."""
        return [self.architecture.attention] * len(self.layers)

    def weights(self) -> list[Tensor]:
        tensors = [self.embedding, self.final_norm, *self.output.weights()]
        for layer in self.layers:
            tensors += layer.attention_norm, layer.mlp_norm, *(layer.qk_norms or ())
            for linear in (layer.qkv, layer.attention_out, layer.gate_up, layer.mlp_out):
                tensors += linear.weights()
        return tensors

    def __call__(
        self, tokens: Tensor, positions: Tensor, attend: Attend, *, recompute: bool = False
    ) -> Tensor:
        """Map tokens [T] at positions [T] to the last hidden states [T, hidden]."""
        residual, update, cos, sin = self.embed(tokens, positions)
        run = partial(checkpoint, self._layer, use_reentrant=False) if recompute else self._layer
        for index in range(len(self.layers)):
            residual, update = run(index, residual, update, cos, sin, attend)
        return self.normalize(residual, update)

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The first layer's inputs: the residual, a zero update to it, and RoPE's cos and sin."""
        arch = self.architecture
        angles = positions[:, None].float() * arch.frequencies
        cos, sin = angles.cos() * arch.rope_scale, angles.sin() * arch.rope_scale
        residual = functional.embedding(tokens, self.embedding, arch.padding_token).float()
        # Each addition to the residual is fused into the next norm, which reads both anyway.
        return residual, torch.zeros_like(residual, dtype=self.output.dtype), cos, sin

    def normalize(self, residual: Tensor, update: Tensor) -> Tensor:
        """Add the last layer's update to the residual, and apply the final norm."""
        return self.kernels.add_norm(residual, update, self.final_norm, self.architecture.eps)[1]

    def _layer(
        self, index: int, residual: Tensor, update: Tensor, cos: Tensor, sin: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """Run one layer. kernels/native/c/step.c mirrors this, and must change with it."""
        layer, arch, kernels = self.layers[index], self.architecture, self.kernels
        residual, x = kernels.add_norm(residual, update, layer.attention_norm, arch.eps)
        qkv = layer.qkv(x).view(len(x), -1, arch.attention.head_dim)
        qkv = kernels.apply_rope(qkv, cos, sin, arch.attention.kv_heads, layer.qk_norms, arch.eps)
        update = layer.attention_out(attend(index, qkv))
        residual, x = kernels.add_norm(residual, update, layer.mlp_norm, arch.eps)
        return residual, layer.mlp_out(kernels.swiglu(layer.gate_up(x)))
