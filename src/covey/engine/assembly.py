"""Puts a model, a path and a memory budget together, for a sampler and a learner to share."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey import kernels
from covey.config.settings import LoraSettings, OptimizerSettings
from covey.engine import threads
from covey.engine.learner import BuiltinLearner, Optimizer
from covey.engine.memory import Footprint, MemoryBudget
from covey.engine.sampler import BuiltinSampler
from covey.errors import InputError
from covey.kernels import hardware
from covey.kernels.reference import Kernels
from covey.models.checkpoint import TrainedModel
from covey.models.fast import FastNetwork, Packing, unsupported_reason
from covey.models.general import GeneralNetwork
from covey.models.loading import load_model
from covey.models.lora import unwrap
from covey.models.network import Network
from covey.models.source import ModelSource, PlainModel
from covey.types import Weights

# Gradients, AdamW's two moments, the sampler's snapshot, the reference, and each side's copy in
# the compute dtype.
_COPIES_OF_TRAINED = 6
_LEAST_MEMORY = 64 * 2**20

_logger = logging.getLogger("covey")


class Engine:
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
        overlaps: bool = False,
        copies: float | None = None,
        share: float = 1.0,
    ) -> None:
        """Load the weights.

        `lora` None trains nothing. `longest` is the most tokens that an episode can have.
        `precision` "auto" is int8 where that works well.
        `memory` is a working budget in bytes, to use if that much is free. Unless it `learns`, none
        is set aside for an optimizer; `copies` is how many of the trained weights to allow for
        instead. `share` is this process's part of the free memory.
        With `routes`, experts can be recorded and replayed. With `overlaps`, the sampler runs
        while the learner learns.
        """
        threads.share_cpus(self)
        self._source = source
        self._overlaps = overlaps
        self.device = hardware.choose_device(device)
        if dtype == "auto" and isinstance(source.module, PlainModel):
            dtype = "float32"  # Nothing says that it was written for anything else.
        self.dtype = hardware.choose_dtype(dtype, self.device)
        with ThreadPoolExecutor(1) as background:  # On first use, kernels take seconds to compile.
            chosen = background.submit(kernels.choose, self.device, self.dtype)
            self.model = load_model(
                source, lora, self.device, self.dtype, seed=seed, nf4=bool(quantize)
            )
        self.trained = TrainedModel(self.model, source, lora, seed)
        self._parameters = self.trained.parameters
        self.trained_weights = sum(p.numel() for p in self._parameters.values())
        self.all_weights = int(unwrap(self.model).num_parameters())
        self._unsupported_reason = unsupported_reason(unwrap(self.model), longest)
        self.int8 = precision == "int8" or (precision == "auto" and self._can_int8(chosen.result()))
        if self.int8 and self._unsupported_reason:
            raise InputError(
                f'sampler.precision: "int8" needs the fast path, but {self._unsupported_reason}. Use "same".'
            )
        merges = bool(lora and lora.merge)
        self.network = self._build_network(chosen.result(), merges=merges, routes=routes)
        if self.int8 and not self.network.kernels.fast_int8:
            _logger.warning(
                'sampler.precision: here "int8" is only emulated, and slower than "same".'
            )
        copies = copies or (_COPIES_OF_TRAINED if learns else 1)
        self.budget = self._fit_budget(memory, copies, share)

    def sampler(self) -> BuiltinSampler:
        return self._sampler(self.int8, yields=not self._overlaps)

    def learner(
        self, optimizer: OptimizerSettings | Optimizer, *, reference: bool = False
    ) -> BuiltinLearner:
        """With `reference`, it can also score by the weights as they are now."""
        # A new adapter adds exactly nothing, so under LoRA this keeps no second model.
        start = {name: p.detach().clone() for name, p in self._parameters.items() if reference}
        return BuiltinLearner(self.trained, self.network, self.budget, optimizer, start or None)

    def exact_sampler(self, version: int = 0) -> BuiltinSampler:
        """Samples in the learner's precision from the weights as they are, until they change."""
        sampler = self._sampler(int8=False, yields=True)
        sampler.load(Weights(version, {name: p.detach() for name, p in self._parameters.items()}))
        return sampler

    def restore(self, checkpoint: Path) -> None:
        self.trained.restore(checkpoint)
        if self.trained.merged:
            self.network.refresh()

    def rebase(self, frozen: Mapping[str, Tensor]) -> None:
        """Take on `Weights.merged`, from a learner in another process."""
        self.trained.rebase(frozen)
        self.network.refresh()

    def describe(self) -> Mapping[str, Any]:
        return {
            "device": self.device.type,
            "dtype": str(self.dtype).removeprefix("torch."),
            "path": "general" if self._unsupported_reason else "fast",
            "reason": self._unsupported_reason,
            "kernels": self.network.kernels.name,
            "sampler_precision": "int8" if self.int8 else "same",
            "threads": torch.get_num_threads(),
            "memory": self.budget.memory,
        }

    def _sampler(self, int8: bool, *, yields: bool) -> BuiltinSampler:
        """One that `yields` gives up an idle cache to whoever computes next."""
        sampler = BuiltinSampler(self.network, self._source, self.budget, int8)
        if yields:
            hardware.cache_holders.add(sampler)
        return sampler

    def _can_int8(self, chosen: Kernels) -> bool:
        """It is a second copy of the frozen weights, so only where memory is plentiful."""
        roomy = 4 * self.all_weights < hardware.free_memory(self.device)
        return chosen.fast_int8 and roomy and not self._unsupported_reason

    def _build_network(self, chosen: Kernels, *, merges: bool, routes: bool) -> Network:
        if (
            self._unsupported_reason or routes
        ):  # No model of the fast path has any, which this reports.
            return GeneralNetwork(unwrap(self.model), chosen, self.dtype, routes=routes)
        return FastNetwork(unwrap(self.model), Packing(chosen, self.dtype, self.int8, merges))

    def _fit_budget(self, wanted: int | None, copies: float, share: float) -> MemoryBudget:
        free = hardware.free_memory(self.device) * share - copies * 4 * self.trained_weights
        free /= 2 if self._overlaps else 1
        if free < _LEAST_MEMORY:
            _logger.warning(
                "The weights and the optimizer leave no memory to work in, so this will be slow or "
                'fail. Try LoRA, quantize = "nf4", or a smaller model.'
            )
        # The margin covers the estimates' error, and lets a resumed run find the same budget.
        memory = wanted if wanted and wanted <= free * 0.9 else max(int(free * 0.7), _LEAST_MEMORY)
        footprint = Footprint.of(
            self._source.config,
            self.dtype.itemsize,
            fast=not self._unsupported_reason,
            keeps_logits=isinstance(self.network, GeneralNetwork) and not self.network.transform,
        )
        return MemoryBudget(memory, footprint, on_gpu=self.device.type != "cpu")
