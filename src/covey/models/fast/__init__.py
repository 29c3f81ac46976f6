"""The fast path: covey's forward pass for Llama-like models, over a prefix tree of tokens.

This file takes the weights from a `transformers` model. `decoder.py` is the forward pass, and
`decoding.py` is prefill and decode.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from covey.kernels import hardware, prefix_tree
from covey.kernels.attention import AttentionSpec
from covey.kernels.linear import Linear, LoraWeights, NF4Linear
from covey.kernels.prefix_tree import Tokens, offsets
from covey.kernels.reference import Kernels, LayerWeights
from covey.models.fast.decoder import Architecture, Decoder
from covey.models.fast.decoding import FastDecoding
from covey.models.loading import is_nf4
from covey.models.network import CacheCapacity, Routes

_FAMILIES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
# The other kinds change their frequencies with the sequence's length.
_STATIC_ROPE = {"default", "linear", "llama3", "yarn"}

PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp_out": ("mlp.down_proj",),
}
"""A decoder layer's linear modules, grouped by the input that they share."""


_Lookup = Callable[[Tensor], Tensor]
"""Maps a model's parameter to the tensor to use for it in the policy being bound."""


@dataclass(frozen=True)
class Packing:
    """How linear weights are prepared for the kernels."""

    kernels: Kernels
    dtype: torch.dtype
    int8_sampler: bool = False
    keep_originals: bool = False
    """If false, a frozen module's weight is freed once it has been prepared."""


class FastNetwork:
    """The fast path's `Network`.

    It takes over the frozen linear weights, so the `transformers` model can no longer run.
    """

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
        heads = model.config.num_attention_heads, model.config.num_key_value_heads
        self._architecture = Architecture(
            attention=AttentionSpec(*heads, head_dim, scale=head_dim**-0.5),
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
        def lookup(parameter: Tensor) -> Tensor:
            return tensors[self._names[parameter]] if parameter.requires_grad else parameter

        def norm(module: Any) -> Tensor:
            return lookup(module.weight).float()

        def bind_layer(layer: Any, projections: Mapping[str, "Projection"]) -> LayerWeights:
            attention = layer.self_attn
            has_qk_norms = hasattr(attention, "q_norm")
            return LayerWeights(
                attention_norm=norm(layer.input_layernorm),
                mlp_norm=norm(layer.post_attention_layernorm),
                qk_norms=(norm(attention.q_norm), norm(attention.k_norm)) if has_qk_norms else None,
                **{role: each.bind(lookup, int8) for role, each in projections.items()},
            )

        trunk = self._model.model
        decoder = Decoder(
            self._architecture,
            lookup(trunk.embed_tokens.weight),
            list(map(bind_layer, trunk.layers, self._projections)),
            norm(trunk.norm),
            self._output.bind(lookup, int8),
            self.kernels,
        )
        return FastPolicy(decoder)

    def split(self, sequences: Sequence[Tokens], *, limit: int, enough: int) -> list[list[int]]:
        return prefix_tree.split(sequences, limit=limit, enough=enough)

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        return prefix_tree.count_nodes(sequences)


@dataclass(frozen=True)
class FastPolicy:
    """The fast path's `Policy`: a `Decoder` that runs on prefix trees."""

    decoder: Decoder

    def hidden_states(
        self, sequences: Sequence[Tokens], *, recompute: bool = False, routes: Routes = ()
    ) -> tuple[Tensor, list[Tensor]]:
        if routes:
            raise ValueError("This model has no routes to replay.")
        decoder = self.decoder
        hardware.make_current(decoder.embedding.device)
        packed = prefix_tree.pack(sequences, decoder.embedding.device)

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            return decoder.kernels.attend(qkv, packed, decoder.attention[layer], sinks)

        return decoder(packed.tokens, packed.positions, attend, recompute=recompute), packed.nodes

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.output(hidden_states)

    def decoding(self, capacity: CacheCapacity) -> FastDecoding:
        return FastDecoding(self.decoder, capacity)

    def weights(self) -> list[Tensor]:
        return self.decoder.weights()


class Projection:
    """Linear modules that share an input, fused into one product.

    Frozen weights are prepared once, for both sampler and learner. Trained weights are prepared at
    each `bind`.
    """

    def __init__(self, modules: Sequence[Any], packing: Packing) -> None:
        self._packing = packing
        self._bases = [getattr(module, "base_layer", module) for module in modules]
        starts = offsets([base.out_features for base in self._bases])
        self._adapted = [
            (module, start)
            for module, start in zip(modules, starts, strict=False)
            if isinstance(module, LoraLayer)
        ]
        self._frozen: Linear | None = None
        self._frozen_int8: Linear | None = None
        if self._bases[0].weight.requires_grad:
            return
        if is_nf4(self._bases[0]):
            self._frozen = NF4Linear(
                self._bases, self._joined("bias", Tensor.detach), packing.dtype
            )
            return
        self._frozen = self._prepare(Tensor.detach)
        if packing.int8_sampler:
            self._frozen_int8 = self._prepare(Tensor.detach, int8=True)
        if not packing.keep_originals:
            for base in self._bases:
                base.weight.data = base.weight.new_empty(0)

    def bind(self, lookup: _Lookup, int8: bool) -> Linear:
        frozen = self._frozen_int8 if int8 else self._frozen
        adapters = [
            LoraWeights(
                lookup(module.lora_A["default"].weight),
                lookup(module.lora_B["default"].weight),
                module.scaling["default"],
                start,
            )
            for module, start in self._adapted
        ]
        return (frozen or self._prepare(lookup, int8=int8)).with_lora(adapters)

    def _prepare(self, lookup: _Lookup, *, int8: bool = False) -> Linear:
        weight = self._joined("weight", lookup)
        assert weight is not None
        return self._packing.kernels.linear(weight, self._joined("bias", lookup), int8=int8)

    def _joined(self, name: str, lookup: _Lookup) -> Tensor | None:
        """The modules' weights or biases, concatenated in the compute dtype."""
        if getattr(self._bases[0], name) is None:
            return None
        parts = [lookup(getattr(base, name)).to(self._packing.dtype) for base in self._bases]
        return torch.cat(parts) if len(parts) > 1 else parts[0]


def unsupported_reason(model: Any, longest: int) -> str | None:
    """Why the fast path cannot run this model on up to `longest` tokens, or None if it can."""
    kind, config = type(model), model.config
    if kind.__name__ not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not of the Llama, Mistral, Qwen2 or Qwen3 family"
    if changed := next(
        (name for name, m in model.named_modules(prefix="model") if _is_customised(m)), None
    ):
        return f"its module {changed} is replaced or hooked"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if (rope := config.rope_parameters["rope_type"]) not in _STATIC_ROPE:
        return f"its rotary positions are {rope}"
    if 2 * len(model.model.rotary_emb.inv_freq) != model.model.layers[0].self_attn.head_dim:
        return "it rotates only part of each head"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if (window := sliding_window(config)) and window < longest:
        return f"its attention window of {window} tokens is shorter than an episode can be"
    if isinstance(model.lm_head, LoraLayer) or isinstance(model.model.embed_tokens, LoraLayer):
        return "its embeddings have an adapter"
    paths = [path for group in PROJECTIONS.values() for path in group]
    linears = [layer.get_submodule(path) for layer in model.model.layers for path in paths]
    for module in (model.lm_head, *linears):
        if not _is_standard_linear(module):
            return f"it has {type(module).__name__} layers that are not plain linear ones"
    return None


def sliding_window(config: Any) -> int | None:
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or [])
    return config.sliding_window if slides or config.model_type == "mistral" else None


def _is_customised(module: Any) -> bool:
    """Whether a module has hooks, a replaced `forward`, or a class from an unknown library."""
    library = type(module).__module__.partition(".")[0]
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(hooked) or not (library in ("torch", "transformers", "peft") or is_nf4(module))


def _is_standard_linear(module: Any) -> bool:
    if isinstance(module, LoraLayer):
        # An adapter that was loaded rather than made here may be any of PEFT's variants.
        made_here = all(p.requires_grad for p in module.lora_A.parameters())
        return made_here and _is_standard_linear(module.base_layer)
    return type(module) is torch.nn.Linear or is_nf4(module)
