"""The fused block: a Llama-like model's forward pass, written in terms of kernels.

It is only an optimisation. `modules.py` gives the same results from the model's own modules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.kv_cache import KVCache
from covey.kernels.linear import Linear
from covey.kernels.reference import Kernels, LayerWeights
from covey.models.fast.decoder import DecodeStep, ForwardContext
from covey.models.fast.projection import Lookup, Packing, Projection
from covey.models.fast.tracing import Trace

_FAMILIES = {"LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model"}
_LIBRARIES = {"torch", "transformers", "peft", "bitsandbytes"}

PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp_out": ("mlp.down_proj",),
}
"""A decoder layer's linear modules, grouped by the input that they share."""


@dataclass(frozen=True)
class Architecture:
    """The values from a model's config that the forward pass needs."""

    attention: Sequence[AttentionSpec]
    eps: float
    frequencies: Tensor
    """[head_dim / 2]: the inverse frequencies of the rotary embeddings."""
    rope_scale: float
    padding_token: int | None
    """The token whose embedding gets no gradient, as in `transformers`."""


@dataclass(frozen=True)
class FusedDecoder:
    """A decoder-only transformer with RMS norm, rotary embeddings and a SwiGLU MLP."""

    architecture: Architecture
    embedding: Tensor
    layers: Sequence[LayerWeights]
    final_norm: Tensor
    output: Linear
    kernels: Kernels

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        return self.architecture.attention

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.output(hidden_states)

    def fuse(self, cache: KVCache) -> DecodeStep | None:
        layers = self.kernels.fuse(self.layers, self.architecture.eps, cache)
        if layers is None:
            return None
        return lambda tokens, positions, rows: self.normalize(
            *layers(*self.embed(tokens, positions), rows)
        )

    def weights(self) -> list[Tensor]:
        tensors = [self.embedding, self.final_norm, *self.output.weights()]
        for layer in self.layers:
            tensors += layer.attention_norm, layer.mlp_norm, *(layer.qk_norms or ())
            for linear in (layer.qkv, layer.attention_out, layer.gate_up, layer.mlp_out):
                tensors += linear.weights()
        return tensors

    def __call__(
        self, tokens: Tensor, positions: Tensor, context: ForwardContext, *, recompute: bool = False
    ) -> Tensor:
        residual, update, cos, sin = self.embed(tokens, positions)
        if context.images:
            residual = context.images.merge(residual)
        run = partial(checkpoint, self._layer, use_reentrant=False) if recompute else self._layer
        for index in range(len(self.layers)):
            residual, update = run(index, residual, update, cos, sin, context.attend)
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
        spec = arch.attention[index]
        residual, x = kernels.add_norm(residual, update, layer.attention_norm, arch.eps)
        qkv = layer.qkv(x).view(len(x), -1, spec.head_dim)
        qkv = kernels.apply_rope(qkv, cos, sin, spec.kv_heads, layer.qk_norms, arch.eps)
        update = layer.attention_out(attend(index, qkv))
        residual, x = kernels.add_norm(residual, update, layer.mlp_norm, arch.eps)
        return residual, layer.mlp_out(kernels.swiglu(layer.gate_up(x)))


class FusedBackbone:
    """Takes a Llama-like backbone's weights for `FusedDecoder`."""

    def __init__(self, backbone: Any, trace: Trace, packing: Packing) -> None:
        self.trace = trace
        self._backbone = backbone
        self._kernels = packing.kernels
        self._projections = [
            {role: Projection(modules, packing) for role, modules in _linears(layer).items()}
            for layer in backbone.layers
        ]
        self._architecture = Architecture(
            attention=trace.attention,
            eps=backbone.config.rms_norm_eps,
            frequencies=backbone.rotary_emb.inv_freq.float(),
            rope_scale=backbone.rotary_emb.attention_scaling,
            padding_token=backbone.embed_tokens.padding_idx,
        )

    @staticmethod
    def suits(backbone: Any, trace: Trace) -> bool:
        """Whether the backbone is built as `FusedDecoder` is. The probe then compares the two."""
        libraries = {type(module).__module__.partition(".")[0] for module in backbone.modules()}
        if type(backbone).__name__ not in _FAMILIES or libraries - _LIBRARIES:
            return False
        linears = [modules for layer in backbone.layers for modules in _linears(layer).values()]
        return (
            backbone.config.hidden_act == "silu"
            and 2 * len(backbone.rotary_emb.inv_freq) == trace.attention[0].head_dim
            and type(backbone.embed_tokens) is torch.nn.Embedding
            and linears == trace.projections
        )

    def pack(self) -> None:
        for projections in self._projections:
            for projection in projections.values():
                projection.pack()

    def bind(self, lookup: Lookup, output: Linear, *, int8: bool) -> FusedDecoder:
        def norm(module: Any) -> Tensor:
            return lookup(module.weight).float()

        def bind_layer(layer: Any, projections: dict[str, Projection]) -> LayerWeights:
            attention = layer.self_attn
            has_qk_norms = hasattr(attention, "q_norm")
            return LayerWeights(
                attention_norm=norm(layer.input_layernorm),
                mlp_norm=norm(layer.post_attention_layernorm),
                qk_norms=(norm(attention.q_norm), norm(attention.k_norm)) if has_qk_norms else None,
                **{role: each.bind(lookup, int8) for role, each in projections.items()},
            )

        backbone = self._backbone
        return FusedDecoder(
            self._architecture,
            lookup(backbone.embed_tokens.weight),
            list(map(bind_layer, backbone.layers, self._projections)),
            norm(backbone.norm),
            output,
            self._kernels,
        )


def _linears(layer: Any) -> dict[str, list[Any]]:
    return {role: list(map(layer.get_submodule, paths)) for role, paths in PROJECTIONS.items()}
