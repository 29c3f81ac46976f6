"""Estimate the memory that a learner rank needs under a layout, from the model's config alone.

The model is built on the meta device, so no weights are read or downloaded. The shards are counted
for rank 0, which has the largest where a size does not divide evenly.
"""

import copy
import math
from collections import defaultdict
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from peft import PeftModel
from transformers.pytorch_utils import Conv1D

from covey.backends import local
from covey.backends.spec import BackendSpec, capabilities
from covey.config.settings import resolve_stages
from covey.engine.memory import Footprint, MemoryBudget
from covey.models.experts import expert_weights, find_experts
from covey.models.lora import base_weight, lora_layers, unwrap, with_new_adapter
from covey.models.multimodal import removed_towers
from covey.models.quantization import comes_in_4_bits
from covey.models.sharding import expert_parallel, fsdp, tensor_parallel
from covey.models.sharding.layout import Layout
from covey.models.sharding.loading import meta_model
from covey.models.source import ModelSource
from covey.models.start import hollow_model

_NF4_BYTES = 0.5 + 4 / 64
"""Four bits for a weight, and a float32 scale for each block of 64."""
_OPEN_ENDED_TOKENS = 16384
"""The length to plan for where only the model's context limits an environment's episodes."""


@dataclass(frozen=True)
class RankMemory:
    """The bytes that one rank needs, by what they hold."""

    weights: int
    """Its share of the frozen weights in `dtype`, and of the trained ones in float32.

    Under `lora.merge`, a split model also keeps its share of the merged weights in float32. If the
    rows have images, every rank keeps the whole vision tower.
    """
    gradients: int
    optimizer: int
    reference: int
    """The trained weights' starting values, if the run scores with a reference."""
    working: int
    """Copies that last for a pass: the blocks that FSDP2 has gathered, or casts to `dtype`."""
    sampling: int
    """The weights that it samples with, if it samples."""
    activations: int
    """For the longest episode, recomputed in the backward pass."""

    @property
    def total(self) -> int:
        return sum(astuple(self))

    @property
    def fixed(self) -> int:
        """The bytes that it needs however short the episodes are."""
        return self.total - self.activations


@dataclass(frozen=True)
class _Part:
    """The part of one parameter that a rank computes with, once FSDP2 has gathered it."""

    shape: tuple[int, ...]
    itemsize: float
    """The bytes of a stored value."""
    trained: bool
    holders: int
    """How many ranks compute with this same part, and so can shard it."""
    unit: int | None
    """The number of the layer, or other unit, that is gathered when it is. None for the root."""

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    def stored_bytes(self, layout: Layout) -> int:
        """What rank 0 keeps between passes. FSDP2 cuts the first dimension."""
        shape = self.shape
        if layout.uses_fsdp and shape:
            shape = math.ceil(shape[0] / self.holders), *shape[1:]
        return int(math.prod(shape) * self.itemsize)


class MemoryEstimator:
    """Gives a rank's memory under any layout, for one run's model and settings."""

    def __init__(self, spec: BackendSpec, dtype: torch.dtype) -> None:
        self._spec, self._dtype = spec, dtype
        self.model = unwrap(_weightless_model(spec, dtype))
        """The model on the meta device, with its adapter."""
        self.tokens = _planned_tokens(spec)
        """The length of the episode whose activations are counted."""
        self._parts = cache(self._parts_of)
        self._tensor_dims = cache(partial(tensor_parallel.split_dims, self.model))
        self._expert_dims = cache(partial(expert_parallel.split_dims, self.model))
        self._units = cache(partial(fsdp.find_units, self.model))
        self._experts = list(find_experts(self.model).values())
        self._packed = self._in_4_bits()
        self._towers = self._frozen_towers() if spec.images else 0

    def estimate(self, layout: Layout, *, samples: bool) -> RankMemory:
        """The memory of rank 0. With `samples`, the ranks are the sampler too."""
        spec, parts = self._spec, self._parts(layout)
        trained = sum(part.stored_bytes(layout) for part in parts if part.trained)
        optimizer = 2 * trained if spec.settings.optimizer.name == "adamw" else 0
        if layout.strategy == "deepspeed":
            # ZeRO-2 shards the moments, with a copy of the weights and of the summed gradient.
            optimizer = (optimizer + 2 * trained) // layout.ranks
        overlaps = samples and local.overlaps(spec.settings)
        footprint = Footprint.of(
            spec.source.config,
            self._dtype.itemsize,
            None,
            fused=False,
            has_experts=bool(self._experts),
            keeps_logits=False,
            tensor_parallel=layout.tensor_parallel,
        )
        activations = MemoryBudget.least_for(self.tokens, footprint)
        weights = sum(part.stored_bytes(layout) for part in parts)
        return RankMemory(
            weights=weights + self._merged(layout) + self._towers,
            gradients=trained,
            optimizer=optimizer,
            reference=trained if spec.reference else 0,
            working=self._gathered(parts) if layout.uses_fsdp else self._cast(parts),
            sampling=self._sampling(layout, overlaps) if samples else 0,
            activations=activations * (2 if overlaps else 1),
        )

    def _parts_of(self, layout: Layout) -> list[_Part]:
        """What `sharding.shard` would leave a rank of each parameter, before FSDP2 cuts it."""
        model, tp, ep = self.model, layout.tensor_parallel, layout.expert_parallel
        splits: dict[str, tuple[int, int]] = {}
        if tp > 1:
            splits |= {name: (dim, tp) for name, dim in self._tensor_dims().items()}
        if (size := max(tp, ep)) > 1:  # Without expert parallelism, the tensor ranks split experts.
            splits |= {name: (dim, size) for name, dim in self._expert_dims().items()}
        experts = self._experts if ep > 1 else []
        in_experts = {weight for module in experts for weight in module.parameters()}
        units = self._units() if layout.uses_fsdp else []
        unit_of = {weight: n for n, unit in enumerate(units) for weight in unit.parameters()}
        parts = []
        for name, weight in model.named_parameters():
            shape = list(weight.shape)
            if name in splits:
                dim, size = splits[name]
                shape[dim] //= size
            parts.append(
                _Part(
                    tuple(shape),
                    _NF4_BYTES if weight in self._packed else weight.itemsize,
                    weight.requires_grad,
                    layout.ranks // ep if weight in in_experts else layout.data_parallel,
                    unit_of.get(weight),
                )
            )
        return parts

    def _in_4_bits(self) -> set[torch.Tensor]:
        """The frozen weights that nf4 holds: the inner linear layers', and the experts'."""
        model, source = self.model, self._spec.source
        if not (self._spec.settings.quantize or comes_in_4_bits(source.config)):
            return set()
        linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear | Conv1D)]
        weights = {each.weight for each in linears if each is not model.get_output_embeddings()}
        if self._spec.settings.quantize and source.quantize_experts:
            weights |= {weight for _, weight in expert_weights(model)}
        return {weight for weight in weights if not weight.requires_grad}

    def _frozen_towers(self) -> int:
        """The towers that are kept apart from the model, whole and in `dtype`."""
        if not (names := removed_towers(self.model)):
            return 0
        whole = hollow_model(_by_config(self._spec.source), self._dtype)
        towers = (whole.get_submodule(name) for name in names)
        return self._dtype.itemsize * sum(p.numel() for each in towers for p in each.parameters())

    def _merged(self, layout: Layout) -> int:
        """The float32 weights that `lora.merge` sums into. A whole model has them on the CPU."""
        if not (self._spec.settings.lora.merge and layout.splits_model):
            return 0
        adapted = {base_weight(layer) for layer in lora_layers(self.model).values()}
        return sum(
            replace(part, itemsize=4).stored_bytes(layout)
            for weight, part in zip(self.model.parameters(), self._parts(layout), strict=True)
            if weight in adapted
        )

    def _cast(self, parts: list[_Part]) -> int:
        """The trained weights, cast from float32 to `dtype`."""
        if self._dtype == torch.float32:
            return 0
        return self._dtype.itemsize * sum(part.values for part in parts if part.trained)

    def _gathered(self, parts: list[_Part]) -> int:
        """What `fsdp.gathered_bytes` would say of the sharded model."""
        trains_all = all(part.trained for part in parts)
        units: dict[int | None, list[fsdp.GatheredWeight]] = defaultdict(list)
        for part in parts:
            itemsize = self._dtype.itemsize if trains_all else int(part.itemsize)
            units[part.unit].append((part.values, itemsize, part.trained))
        return fsdp.peak_bytes(units.pop(None, []), units.values())

    def _sampling(self, layout: Layout, overlaps: bool) -> int:
        """The sampler's snapshots of the trained weights, and under a split layout its base."""
        whole = Layout()
        parts = self._parts(whole)
        snapshot = sum(part.stored_bytes(whole) for part in parts if part.trained)
        if not layout.splits_model:
            return snapshot * (1 + overlaps) + self._cast(parts)
        if not self._spec.settings.lora.rank:  # All weights are gathered in `dtype`.
            snapshot = self._dtype.itemsize * sum(part.values for part in parts)
        base = self._towers + sum(part.stored_bytes(whole) for part in parts if not part.trained)
        # Weight sync holds the new snapshot beside the old policy and the one that replaces it.
        return base + snapshot * (3 + overlaps)


def ranks_sample(spec: BackendSpec) -> bool:
    """Whether the learner's ranks are the run's sampler too."""
    return spec.samples and capabilities(spec.settings.sampler).shares_learner_model


def _planned_tokens(spec: BackendSpec) -> int:
    """The longest episode to plan for. Few environments come near the model's whole context."""
    limits = []
    for stage, _ in resolve_stages(spec.settings):
        rollout, in_turns = stage.rollout, stage.multi_turn
        expected = max(_OPEN_ENDED_TOKENS, rollout.max_episode_tokens or rollout.max_tokens)
        limits.append(expected if in_turns else spec.longest)
    return min(spec.longest, max(limits))


def _by_config(source: ModelSource) -> ModelSource:
    """A source without its saved adapters and its quantisation, which change no weight's shape."""
    config = copy.deepcopy(source.config)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    return replace(source, config=config, adapters=())


def _weightless_model(spec: BackendSpec, dtype: torch.dtype) -> Any:
    """The run's model on the meta device, even if it is of a kind that ranks cannot split."""
    source, lora = spec.source, spec.settings.lora
    if source.module is None:
        return meta_model(_by_config(source), lora, dtype)
    stored = dtype if lora.rank else torch.float32
    empty = {
        id(weight): torch.nn.Parameter(weight.to("meta", stored), requires_grad=not lora.rank)
        for weight in source.module.parameters()
    }
    model = copy.deepcopy(source.module, empty)
    if isinstance(model, PeftModel):
        model = model.unload()
    if not lora.rank:
        return model
    with torch.device("meta"):
        return with_new_adapter(model, lora, seed=0)
