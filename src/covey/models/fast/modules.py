"""The forward pass of any `transformers` decoder: its own modules, on covey's kernels.

The modules run on packed tokens [1, T] with explicit positions. They call covey's attention through
`AttentionInterface`, and build no mask, since none is registered under its name. An `Override`
takes the place of each module that covey runs faster, or that must know of the pass.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from covey.kernels.attention import AttentionSpec
from covey.kernels.kv_cache import KVCache
from covey.kernels.linear import Linear
from covey.kernels.reference import Kernels
from covey.models.fast.binding import Binding, Override, Pass, run_as, running
from covey.models.fast.decoder import ForwardContext
from covey.models.fast.experts import expert_overrides
from covey.models.fast.hybrid import mixer_overrides
from covey.models.fast.overrides import (
    Unrotated,
    gated_norm_overrides,
    linear_overrides,
    norm_overrides,
    rope_overrides,
)
from covey.models.fast.projection import Lookup, Packing
from covey.models.fast.tracing import Trace
from covey.models.logits import Transform

_NAME = "covey"


@dataclass(frozen=True)
class ModuleDecoder:
    """A `Decoder` that runs one policy's copy of a text backbone."""

    modules: Any
    attention: Sequence[AttentionSpec]
    kernels: Kernels
    device: torch.device
    hidden_size: int
    output: Linear
    transform: Transform
    tensors: Sequence[Tensor]
    """What the copy computed from trained weights."""

    def __call__(
        self, tokens: Tensor, positions: Tensor, context: ForwardContext, *, recompute: bool = False
    ) -> Tensor:
        with run_as(Pass(context, self.kernels, recompute)):
            inputs: dict[str, Any] = {"input_ids": tokens[None]}
            if images := context.images:
                embeddings = self.modules.get_input_embeddings()(tokens[None])
                inputs = {"inputs_embeds": images.merge(embeddings[0])[None]}
                inputs |= images.deepstack(len(tokens))
            outputs = self.modules(**inputs, position_ids=positions.unsqueeze(-2), use_cache=False)
        return outputs[0][0].to(self.output.dtype)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.transform(self.output(hidden_states))

    def weights(self) -> list[Tensor]:
        return [*self.tensors, *self.output.weights()]

    def fuse(self, cache: KVCache) -> None:
        return None


class ModuleBackbone:
    """Chooses the overrides for a text backbone, and binds them into a `ModuleDecoder`."""

    def __init__(self, backbone: Any, trace: Trace, packing: Packing, transform: Transform) -> None:
        self._backbone = backbone
        self.trace = trace
        self._packing = packing
        self._transform = transform
        self.overrides: dict[Any, Override] = {}
        for find in OVERRIDES:
            self.overrides |= find(backbone, trace, packing)

    def pack(self) -> None:
        for override in self.overrides.values():
            override.pack()

    def bind(self, lookup: Lookup, output: Linear, *, int8: bool) -> ModuleDecoder:
        binding = Binding(lookup, self._packing.dtype, self.overrides, _NAME, int8=int8)
        return ModuleDecoder(
            binding.module(self._backbone),
            self.trace.attention,
            self._packing.kernels,
            self._backbone.device,
            self.trace.hidden_size,
            output,
            self._transform,
            binding.weights,
        )


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Tensor,
    attention_mask: None = None,
    *,
    s_aux: Tensor | None = None,
    **traced: Any,
) -> tuple[Tensor, None]:
    """covey's attention, from [1, heads, T, head_dim] to [1, T, heads, head_dim].

    The layer's scale, window and soft cap are already in its `AttentionSpec`.
    """
    current, rope = running.current, None
    layer, current.attention_calls = current.attention_calls, current.attention_calls + 1
    if isinstance(query, Unrotated):
        rope, query, key = query, query.heads, key.heads
    (_, heads, count, key_dim), (_, kv_heads, _, value_dim) = query.shape, value.shape
    parts = [query, key, value]
    if key_dim != value_dim:
        width = max(key_dim, value_dim)
        parts = [functional.pad(part, (0, width - part.shape[3])) for part in parts]
    qkv = torch.cat([part.transpose(1, 2) for part in parts], dim=2).squeeze(0).to(value.dtype)
    if rope:
        qkv = current.kernels.apply_rope(qkv, rope.cos, rope.sin, kv_heads)
    mixed = current.context.attend(layer, qkv, s_aux).view(1, count, heads, -1)
    return (mixed[..., :value_dim].contiguous() if value_dim < key_dim else mixed), None


AttentionInterface.register(_NAME, _attention)


OVERRIDES: list[Callable[[Any, Trace, Packing], Mapping[Any, Override]]] = [
    linear_overrides,
    norm_overrides,
    gated_norm_overrides,
    rope_overrides,
    mixer_overrides,
    expert_overrides,
]
"""Each finds the modules of one kind in a backbone, and returns their overrides. The last wins."""
