"""Load a model, choose its path and kernels, and fit a memory budget for sampler and learner."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey import kernels
from covey.config.settings import LoraSettings, OptimizerSettings
from covey.engine import threads
from covey.engine.learner import BuiltinLearner
from covey.engine.memory import Footprint, MemoryBudget
from covey.engine.optimizer import Optimizer
from covey.engine.sampler import BuiltinSampler
from covey.errors import InputError
from covey.kernels import hardware
from covey.kernels.native import heap
from covey.kernels.reference import Kernels
from covey.models.checkpoint import TrainedModel
from covey.models.dtensors import local_shard
from covey.models.experts import find_experts
from covey.models.fast import FastNetwork, probe
from covey.models.fast.decoder import Unsupported
from covey.models.fast.projection import Packing
from covey.models.fast.vision import Vision
from covey.models.general import GeneralNetwork
from covey.models.loading import load_model
from covey.models.lora import unwrap
from covey.models.network import Network
from covey.models.quantization import is_quantized
from covey.models.sharding import fsdp
from covey.models.sharding.layout import Layout, Mesh
from covey.models.sharding.loading import load_sharded
from covey.models.sharding.network import ShardedNetwork
from covey.models.source import ModelSource, PlainModel
from covey.models.start import NeedsWholeModel
from covey.types import Weights

# Copies of the trained weights, in float32: the gradient, AdamW's two moments, the sampler's
# snapshot, the reference policy, and the sampler's and the learner's casts to the compute dtype.
_COPIES_OF_TRAINED = 6
_LEAST_MEMORY = 64 * 2**20

_logger = logging.getLogger("covey")


class Engine:
    """One loaded model, from which the built-in sampler and learner are made."""

    @hardware.needed_for("loading the model")
    def __init__(
        self,
        source: ModelSource,
        lora: LoraSettings | None,
        *,
        longest: int,
        device: str = "auto",
        dtype: str = "auto",
        precision: str = "same",
        quantize: str | None = None,
        seed: int = 0,
        memory: int | None = None,
        learns: bool = True,
        routes: bool = False,
        images: bool = False,
        overlaps: bool = False,
        copies: float | None = None,
        reserved: int = 0,
        share: float = 1.0,
        mesh: Mesh | None = None,
    ) -> None:
        """Load the weights and size the memory budget.

        - `lora`: None trains nothing, and rank 0 trains every weight.
        - `longest`: the most tokens that an episode can have.
        - `precision`: the sampler's. "auto" is int8 where that works well.
        - `memory`: a working budget in bytes, which is used if that much is free.
        - `learns`: whether to reserve memory for gradients and an optimizer.
        - `copies`: how many copies of the trained weights to reserve, in place of that estimate.
        - `reserved`: bytes to leave free beyond those, such as for another engine's weights.
        - `routes`: whether a mixture of experts' routing is recorded and replayed.
        - `images`: whether to load and probe the vision tower now, and not at the first image.
        - `overlaps`: whether the sampler runs while the learner does, which halves each one's
          budget.
        - `share`: this process's fraction of the free memory.
        - `mesh`: the ranks. If they split the model, all must make this call and each call of the
          learner, the engine has no sampler, and `copies` are of this rank's shards.
        """
        self._mesh = mesh if mesh and mesh.layout.splits_model else None
        if self._mesh:
            precision = "same"
            if quantize:
                raise NeedsWholeModel.since("its weights are to be in 4 bits (quantize)")
        threads.share_cpus(self)
        self._source = source
        self._overlaps = overlaps
        self.device = hardware.choose_device(device)
        if dtype == "auto" and isinstance(source.module, PlainModel):
            dtype = "float32"  # A plain module may not work in any other dtype.
        self.dtype = hardware.choose_dtype(dtype, self.device)
        # On first use, kernels take seconds to compile.
        with ThreadPoolExecutor(1) as background, heap.mapping_large_blocks():
            chosen = background.submit(kernels.choose, self.device, self.dtype)
            if self._mesh:
                self.model = load_sharded(
                    source, lora, self._mesh, self.device, self.dtype, seed=seed
                )
            else:
                self.model = load_model(
                    source, lora, self.device, self.dtype, seed=seed, nf4=bool(quantize)
                )
        self.trained = TrainedModel(self.model, source, lora, seed)
        self._parameters = self.trained.parameters
        self.trained_weights = sum(p.numel() for p in self._parameters.values())
        self.all_weights = int(unwrap(self.model).num_parameters())
        if is_quantized(unwrap(self.model)):
            if precision == "int8":
                raise InputError('sampler.precision: the weights are in 4 bits. Use "same".')
            precision = "same"
        self.int8 = precision == "int8" or (precision == "auto" and self._can_int8(chosen.result()))
        self._unsupported_reason: str | None = None
        merges = bool(lora and lora.merge)
        packing = Packing(chosen.result(), self.dtype, self.int8, merges, routes, bool(self._mesh))
        self._path = self._build_network(packing, longest, images)
        if images:
            self._path.load_tower()  # The general path refuses.
        self.network = ShardedNetwork(unwrap(self.model), self._path) if self._mesh else self._path
        if precision == "int8" and self._unsupported_reason:
            raise InputError(
                'sampler.precision: "int8" needs the fast path, '
                f'but {self._unsupported_reason}. Use "same".'
            )
        self.int8 = self.int8 and not self._unsupported_reason
        if self.int8 and not self.network.kernels.fast_int8:
            _logger.warning(
                'sampler.precision: here "int8" is only emulated, and slower than "same".'
            )
        copies = copies or (_COPIES_OF_TRAINED if learns else 1)
        self.budget = self._fit_budget(memory, copies, reserved, share)

    def sampler(self) -> BuiltinSampler:
        """A sampler in the configured precision. It has no weights until `load` is called."""
        return self._sampler(self.int8, releases_cache=not self._overlaps)

    def learner(
        self, optimizer: OptimizerSettings | Optimizer, *, reference: bool = False
    ) -> BuiltinLearner:
        """A learner. With `reference`, it keeps the present weights as the reference policy."""
        # A new adapter adds exactly nothing, so under LoRA this keeps no second model.
        start = {name: p.detach().clone() for name, p in self._parameters.items() if reference}
        return BuiltinLearner(self.trained, self.network, self.budget, optimizer, start or None)

    def exact_sampler(
        self, version: int = 0, tensors: Mapping[str, Tensor] | None = None
    ) -> BuiltinSampler:
        """A sampler in the learner's precision, valid until the trained weights next change.

        An engine that only samples has no trained weights of its own, and must be given `tensors`.
        """
        sampler = self._sampler(int8=False, releases_cache=True)
        tensors = tensors or {name: p.detach() for name, p in self._parameters.items()}
        sampler.load(Weights(version, tensors))
        return sampler

    def restore(self, checkpoint: Path) -> None:
        """Load a checkpoint's weights, without its optimizer state."""
        self.trained.restore(checkpoint)
        if self.trained.merged:
            self.network.refresh()

    def rebase(self, frozen: Mapping[str, Tensor]) -> None:
        """Replace the base weights with `Weights.merged` from a learner in another process."""
        self.trained.rebase(frozen)
        self.network.refresh()

    def describe(self) -> Mapping[str, Any]:
        """The facts for the start-up summary."""
        fast = self._fast_network()
        return {
            "device": self.device.type,
            "dtype": str(self.dtype).removeprefix("torch."),
            "path": "general" if self._unsupported_reason else "fast",
            "reason": self._unsupported_reason,
            "fused": bool(fast and fast.is_fused),
            "cuda_graphs": bool(fast and fast.graphs),
            "kernels": self.network.kernels.name,
            "sampler_precision": "int8" if self.int8 else "same",
            "threads": torch.get_num_threads(),
            "memory": self.budget.memory,
        }

    def _sampler(self, int8: bool, *, releases_cache: bool) -> BuiltinSampler:
        """With `releases_cache`, the sampler's idle KV cache is freed when other work starts."""
        if self._mesh:
            raise TypeError("A model that is split between ranks cannot sample.")
        sampler = BuiltinSampler(self.network, self._source, self.budget, int8)
        if releases_cache:
            hardware.cache_holders.add(sampler)
        return sampler

    def _fast_network(self) -> FastNetwork | None:
        return self._path if isinstance(self._path, FastNetwork) else None

    def _can_int8(self, chosen: Kernels) -> bool:
        """Whether "auto" means int8, which needs a second copy of the frozen weights."""
        has_room = 4 * self.all_weights < hardware.free_memory(self.device)
        return chosen.fast_int8 and has_room

    def _build_network(self, packing: Packing, longest: int, images: bool) -> Network:
        model = unwrap(self.model)
        if packing.routes and not find_experts(model):
            raise _cannot_replay(model, "is no mixture of experts with fused experts")
        try:
            with heap.mapping_large_blocks():
                network = probe.choose(model, self._source.tokenizer, packing, longest)
        except Unsupported as reason:
            if packing.routes:
                raise _cannot_replay(model, f"cannot replay routes, since {reason}") from None
            self._unsupported_reason = str(reason)
        else:
            network.vision = Vision(self._source, model, packing)
            if images or network.vision.is_trained:
                with heap.mapping_large_blocks():
                    network.vision.load(partial(probe.check_image, model, network, packing))
            if not self._mesh:
                packing.kernels.keep_freed_memory()
                network.pack()
            return network
        general = partial(
            GeneralNetwork, model, packing.kernels, self.dtype, self._unsupported_reason
        )
        if self._mesh:
            self._require_only_fsdp(self._mesh.layout)
            with heap.mapping_large_blocks(), fsdp.trial(model):
                return general(sharded=True)
        packing.kernels.keep_freed_memory()
        return general()

    def _require_only_fsdp(self, layout: Layout) -> None:
        """Refuse the parallelism that a model on the general path cannot have."""
        if layout.tensor_parallel > 1 or layout.expert_parallel > 1:
            name = "tensor_parallel" if layout.tensor_parallel > 1 else "expert_parallel"
            raise InputError(
                f"learner.{name} needs the fast path, but {self._unsupported_reason}. Set "
                'learner.strategy = "fsdp", with tensor_parallel and expert_parallel at 1.'
            )

    def _fit_budget(
        self, wanted: int | None, copies: float, reserved: int, share: float
    ) -> MemoryBudget:
        trained_here = sum(local_shard(p).numel() for p in self._parameters.values())
        free = hardware.free_memory(self.device) * share - copies * 4 * trained_here
        free -= reserved + fsdp.gathered_bytes(self.model, self.dtype)
        free /= 2 if self._overlaps else 1
        if free < _LEAST_MEMORY:
            _logger.warning(
                "The weights and the optimizer leave no memory to work in, so this will be slow or "
                'fail. Try LoRA, quantize = "nf4", or a smaller model.'
            )
        # The margin covers the estimates' error, and lets a resumed run find the same budget.
        memory = wanted if wanted and wanted <= free * 0.9 else max(int(free * 0.7), _LEAST_MEMORY)
        fast, path = self._fast_network(), self._path
        # To train a norm's weight, the reference kernels keep its inputs in float32.
        keeps_norms = type(self.network.kernels) is Kernels and any(
            "norm" in name for name in self._parameters
        )
        footprint = Footprint.of(
            self._source.config,
            self.dtype.itemsize,
            fast.backbone.trace if fast else None,
            fused=bool(fast and fast.is_fused) and not keeps_norms,
            has_experts=any("experts" in name for name, _ in self.model.named_parameters()),
            keeps_logits=isinstance(path, GeneralNetwork) and not path.transform,
        )
        if fast:
            footprint = replace(footprint, state=fast.state_bytes)
        return MemoryBudget(memory, footprint, on_gpu=self.device.type != "cpu")


def _cannot_replay(model: Any, why: str) -> InputError:
    return InputError(f"algorithm.router_replay: {type(model).__name__} {why}. Set it to false.")
