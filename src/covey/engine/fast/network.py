"""Builds the fast decoder from a `transformers` model's weights."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from covey.engine import tree
from covey.engine.fast.decoder import Architecture, Decoder
from covey.engine.fast.decoding import FastDecoding
from covey.engine.fast.families import PROJECTIONS
from covey.engine.fast.projection import Packing, Projection
from covey.engine.kernels.layer import Layer
from covey.engine.network import Routes
from covey.engine.scheduler import Capacity
from covey.engine.tree import Tokens


class FastNetwork:
    """Takes over the model's frozen linear weights: its own forward pass no longer works."""

    has_routes = False
    lock: AbstractContextManager[Any] = nullcontext()

    def __init__(self, model: Any, packing: Packing) -> None:
        self.kernels = packing.kernels
        self._model = model
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._packing = packing
        self.refresh()
        # Its weight may be the embedding too, which is still needed as it is.
        self._output = Projection([model.lm_head], replace(packing, keep_originals=True))
        for parameter in model.parameters():
            if not parameter.requires_grad and parameter.is_cpu and parameter.is_floating_point():
                # One view into the mapped weights file would keep all of it resident.
                parameter.data = parameter.data.clone()
        rotary, head_dim = model.model.rotary_emb, model.model.layers[0].self_attn.head_dim
        self._architecture = Architecture(
            kv_heads=model.config.num_key_value_heads,
            head_dim=head_dim,
            eps=model.config.rms_norm_eps,
            frequencies=rotary.inv_freq.float(),
            rope_scale=rotary.attention_scaling,
            padding_token=model.model.embed_tokens.padding_idx,
        )

    def refresh(self) -> None:
        self._projections = [
            {
                role: Projection([layer.get_submodule(path) for path in paths], self._packing)
                for role, paths in PROJECTIONS.items()
            }
            for layer in self._model.model.layers
        ]

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> "FastPolicy":
        def value(parameter: Tensor) -> Tensor:
            return tensors[self._names[parameter]] if parameter.requires_grad else parameter

        def norm(module: Any) -> Tensor:
            return value(module.weight).float()

        def bind_layer(layer: Any, projections: Mapping[str, Projection]) -> Layer:
            attention = layer.self_attn
            has_qk_norms = hasattr(attention, "q_norm")
            return Layer(
                attention_norm=norm(layer.input_layernorm),
                mlp_norm=norm(layer.post_attention_layernorm),
                qk_norms=(norm(attention.q_norm), norm(attention.k_norm)) if has_qk_norms else None,
                **{role: each.bind(value, int8) for role, each in projections.items()},
            )

        trunk = self._model.model
        decoder = Decoder(
            self._architecture,
            value(trunk.embed_tokens.weight),
            list(map(bind_layer, trunk.layers, self._projections)),
            norm(trunk.norm),
            self._output.bind(value, int8),
            self.kernels,
        )
        return FastPolicy(decoder)

    def split(self, sequences: Sequence[Tokens], *, limit: int, enough: int) -> list[list[int]]:
        return tree.split(sequences, limit=limit, enough=enough)

    def computes(self, sequences: Sequence[Tokens]) -> int:
        return tree.count_nodes(sequences)


@dataclass(frozen=True)
class FastPolicy:
    decoder: Decoder

    def features(
        self, sequences: Sequence[Tokens], *, recompute: bool = False, routes: Routes = ()
    ) -> tuple[Tensor, list[Tensor]]:
        if routes:
            raise ValueError("This model has no routes to replay.")
        decoder = self.decoder
        packed = tree.pack(sequences, decoder.embedding.device)

        def attend(_layer: int, qkv: Tensor) -> Tensor:
            return decoder.kernels.attend(qkv, packed, decoder.architecture.kv_heads)

        return decoder(packed.tokens, packed.positions, attend, recompute=recompute), packed.nodes

    def logits(self, features: Tensor) -> Tensor:
        return self.decoder.output(features)

    def decoding(self, capacity: Capacity) -> FastDecoding:
        return FastDecoding(self.decoder, capacity)
