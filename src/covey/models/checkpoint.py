"""Save, restore, send and export a model's trained weights, whether or not ranks have split it.

One process writes a checkpoint's tensors as a file, such as `weights.safetensors`. The ranks of a
split model each write their shards into a folder of the same name, such as `weights/`. Either is
read in the same way, under any layout.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from covey.config.settings import LoraSettings
from covey.contracts import MERGED_FILE, OPTIMIZER_FILE, WEIGHTS_FILE
from covey.errors import InputError
from covey.models import export, nf4_experts, quantization, tensor_files
from covey.models.dtensors import gathered, is_split
from covey.models.experts import find_experts
from covey.models.loading import trained_parameters
from covey.models.lora import (
    PEFT_PREFIX,
    adapter_matrices,
    base_name,
    base_weight,
    check_mergeable,
    float32_copy,
    is_within,
    lora_layers,
    merge_and_restart,
    set_base_weights,
    ties_adapted_weight,
    unadaptable_layers,
    unwrap,
    weight_name,
)
from covey.models.multimodal import removed_towers, text_only_name
from covey.models.source import ModelSource
from covey.models.start import LoadedModel, StartingModel, for_training, open_start, shallow_copy
from covey.models.streaming import Adapter, Fetch, MergedPolicy, NamedTensors, Result
from covey.models.tensor_files import LazyTensors, SavedTensor
from covey.types import Weights

Value = TypeVar("Value")


class TrainedModel:
    """The part of a model that training changes: its trained parameters and merged weights.

    If the model is split, all ranks must make each call but `rebase`.
    """

    def __init__(
        self, model: Any, source: ModelSource, lora: LoraSettings | None, seed: int
    ) -> None:
        self.parameters: dict[str, Tensor] = dict(trained_parameters(model))
        self.merged: dict[str, Tensor] = {}
        """By layer, the base weights that adapters were merged into, in float32.

        They are on the CPU, except that a split weight stays split like the model's.
        """
        self.is_split = any(map(is_split, model.parameters()))
        self._model = model
        self._source = source
        self._lora = lora or LoraSettings(rank=0)
        self._seed = seed
        self._sent_start: dict[torch.dtype, StartingModel] = {}
        if self._lora.merge:
            check_mergeable(model)

    def merge(self, step: int) -> None:
        """Add the LoRA adapter into the base weights, and start a new adapter."""
        merge_and_restart(self._model, self.merged, self._seed, step)

    def save(self, folder: Path) -> None:
        save_tensors(self.parameters, folder / WEIGHTS_FILE, split=self.is_split)
        if self.merged:
            save_tensors(self.merged, folder / MERGED_FILE, split=self.is_split)

    def restore(self, folder: Path) -> None:
        weights, frozen = _fitted(self._model, *_open_weights(folder))
        for name, parameter in self.parameters.items():
            weights[name].read_into(parameter)
        layers = lora_layers(self._model)
        self.merged = {
            name: saved.read_into(float32_copy(base_weight(layers[name])))
            for name, saved in frozen.items()
        }
        set_base_weights(self._model, self.merged)

    def rebase(self, frozen: Mapping[str, Tensor]) -> None:
        """Replace the base weights with those that another copy of the model has merged."""
        self.merged = dict(frozen)
        set_base_weights(self._model, self.merged)

    def send(
        self, send: Callable[[NamedTensors], Result], dtype: torch.dtype, *, as_saved: bool = True
    ) -> Result | None:
        """`Learner.send_weights`. It returns None on any rank of a split model but the first."""
        if dtype not in self._sent_start:
            self._sent_start[dtype] = self._open_start(dtype)
        policy = self._policy(self._sent_start[dtype], _frozen_weights(self._model))
        if policy.unties:
            raise InputError(
                "sampler.sync: merging changes this model's layout, since lora.targets names one "
                'of its tied embeddings. Use "adapter".'
            )
        cast = policy.cast_to(dtype, next(iter(self.parameters.values())).device)
        return policy.send(send if self._is_first_rank else None, cast, as_saved=as_saved)

    def export(self, folder: Path) -> None:
        """Write a PEFT adapter if its base can be loaded by name, and else the whole model."""
        source = self._source
        if self._lora.rank and not (self.merged or source.adapters or source.module is not None):
            self._export_adapter(folder)
            return
        # The frozen weights in memory may have been rounded, so those of the files are used.
        policy = self._policy(self._open_start(torch.float32), {})
        export.save_whole(policy, folder if self._is_first_rank else None)

    @property
    def _is_first_rank(self) -> bool:
        return not self.is_split or distributed.get_rank() == 0

    def _export_adapter(self, folder: Path) -> None:
        model, tensors = self._model, None
        if self.is_split:
            tensors = {PEFT_PREFIX + n: gathered(p).cpu() for n, p in self.parameters.items()}
            # PEFT records the model's class, which FSDP2 has replaced.
            model = _unfilled(self._open_start(torch.float32), self._source, self._lora)
        if self._is_first_rank:
            # Left to decide, PEFT asks the hub whether the vocabulary has changed.
            model.save_pretrained(folder, save_embedding_layers=False, state_dict=tensors)

    def _open_start(self, dtype: torch.dtype) -> StartingModel:
        if not (self._lora.rank or self.is_split or removed_towers(self._model)):
            return LoadedModel(self._model)  # Nothing in it is left from the start.
        return open_start(self._source, dtype, nf4=quantization.is_quantized(unwrap(self._model)))

    def _policy(self, start: StartingModel, frozen: Mapping[str, Fetch]) -> MergedPolicy:
        trained, merged = (
            {name: partial(gathered, tensor) for name, tensor in tensors.items()}
            for tensors in (self.parameters, self.merged)
        )
        return _merged_policy(start, self._model, trained, merged, frozen)


def _frozen_weights(model: Any) -> dict[str, Fetch]:
    """By `base_name`, the frozen weights that a model holds. The CPU's kernels free some."""
    weights: dict[str, Fetch] = {}
    for path, module in unwrap(model).named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            if quantization.is_nf4(module) and quantization.is_packed(parameter):
                weights[base_name(name)] = partial(quantization.dense_weight, module)
            elif quantization.is_packed(parameter):
                dtype = parameter.quant_state.dtype
                weights[base_name(name)] = partial(
                    nf4_experts.dense_weight, module, parameter, dtype
                )
            elif parameter.numel() and not parameter.requires_grad:
                weights[base_name(name)] = partial(gathered, parameter)
    return weights


def _merged_policy(
    start: StartingModel,
    model: Any,
    trained: Mapping[str, Fetch],
    merged: Mapping[str, Fetch],
    frozen: Mapping[str, Fetch],
) -> MergedPolicy:
    """The policy with these values of `model`'s trained parameters, and of its base weights."""
    layers = lora_layers(model)
    if not layers:
        return MergedPolicy(start, trained)
    fetchers = {
        id(parameter): trained[name] for name, parameter in trained_parameters(model).items()
    }
    adapters = {}
    for name, layer in layers.items():
        down, up = adapter_matrices(layer)
        adapters[weight_name(name, layer)] = Adapter(layer, fetchers[id(down)], fetchers[id(up)])
    weights = {weight_name(name, layers[name]): fetch for name, fetch in merged.items()}
    return MergedPolicy(start, {**frozen, **weights}, adapters, ties_adapted_weight(model))


def _unfilled(start: StartingModel, source: ModelSource, lora: LoraSettings) -> Any:
    """The modules of the model that a run trains, with no values in its adapter."""
    return for_training(shallow_copy(start.model), source, lora, seed=None)


def saved_policy(
    source: ModelSource, lora: LoraSettings, checkpoint: Path, *, nf4: bool
) -> MergedPolicy:
    """A checkpoint's policy. Its weights stay on disk."""
    return _rebuilt_policy(source, lora, *_open_weights(checkpoint), nf4=nf4)


def policy_tensors(
    source: ModelSource,
    lora: LoraSettings,
    weights: Weights | None,
    dtype: torch.dtype,
    *,
    nf4: bool,
) -> NamedTensors:
    """What `Learner.send_weights` would send, made from a snapshot. None is the starting model."""
    if weights is None:
        policy = MergedPolicy(open_start(source, torch.float32, nf4=nf4))
    else:
        trained, merged = (
            {name: _InSnapshot(tensors, name) for name in tensors}
            for tensors in (weights.tensors, weights.merged)
        )
        policy = _rebuilt_policy(source, lora, trained, merged, nf4=nf4)
    return policy.tensors(policy.cast_to(dtype))


class _InSnapshot(NamedTuple):
    """One tensor of a snapshot, which may read its tensors only when it is asked for them."""

    tensors: Mapping[str, Tensor]
    name: str

    @property
    def shape(self) -> torch.Size:
        return self.read().shape

    def read(self) -> Tensor:
        return self.tensors[self.name]


Stored = TypeVar("Stored", SavedTensor, _InSnapshot)


def _rebuilt_policy(
    source: ModelSource,
    lora: LoraSettings,
    weights: Mapping[str, Stored],
    frozen: Mapping[str, Stored],
    *,
    nf4: bool,
) -> MergedPolicy:
    # Under `nf4` the adapter was trained beside the rounded weights, so those are what it joins.
    start = open_start(source, torch.float32, nf4=nf4)
    model = _unfilled(start, source, lora)
    trained, merged = (
        {name: stored.read for name, stored in tensors.items()}
        for tensors in _fitted(model, weights, frozen)
    )
    return _merged_policy(start, model, trained, merged, {})


def save_tensors(tensors: Mapping[str, Tensor], file: Path, *, split: bool) -> None:
    """Write one of a checkpoint's files, or if the model is `split`, this rank's part of it."""
    if split and tensors:
        tensor_files.write_distributed(tensors, _shards_folder(file))
    elif not split or distributed.get_rank() == 0:  # No copy or checksum keeps an empty folder.
        tensor_files.write(tensors, file)


def has_weights(checkpoint: Path) -> bool:
    """Whether a checkpoint holds the trained weights. A hosted learner's may not."""
    return _exists(checkpoint / WEIGHTS_FILE)


def read_checkpoint(folder: Path) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
    """A checkpoint's trained tensors, and any base weights that adapters were merged into.

    Each tensor is read whenever it is asked for.
    """
    weights, frozen = (
        LazyTensors({name: saved.read for name, saved in tensors.items()})
        for tensors in _open_weights(folder)
    )
    return weights, frozen


def read_optimizer(folder: Path, parameters: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A checkpoint's optimizer state. Of a split parameter's, only this rank's shards are read."""

    def read_field(key: str, saved: SavedTensor) -> Tensor:
        parameter = parameters[key.partition("/")[0]]
        if is_split(parameter) and saved.shape == parameter.shape:
            return saved.read_into(torch.empty_like(parameter))
        return saved.read()

    state = tensors_for(_open(folder / OPTIMIZER_FILE), parameters)
    return LazyTensors({key: partial(read_field, key, saved) for key, saved in state.items()})


def tensors_for(saved: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """The saved weights, or optimizer state, of the parameters that are now trained as `names`."""
    renamed = _renamed(saved, names).items()
    return {key: tensor for key, tensor in renamed if key.partition("/")[0] in names}


def _renamed(saved: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """Rename a checkpoint's tensors, or its optimizer's `name/field`, to the model's `names`.

    covey 0.1 loaded some multimodal checkpoints, such as Qwen3.5's, in their text-only class.
    """
    current = {text_only_name(name): name for name in names} | {name: name for name in names}
    parts = ((*key.partition("/"), tensor) for key, tensor in saved.items())
    return {current.get(name, name) + slash + field: t for name, slash, field, t in parts}


def _fitted(
    model: Any, weights: Mapping[str, Stored], frozen: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """A checkpoint's trained and merged tensors, once their names and shapes fit the model."""
    parameters, layers = trained_parameters(model), lora_layers(model)
    weights, frozen = _renamed(weights, parameters), _renamed(frozen, layers)
    if weights.keys() - parameters.keys():
        # covey 0.1 also saved tensors for these modules, which no gradient ever reached.
        unused = [*removed_towers(model), *unadaptable_layers(unwrap(model))]
        weights = {n: t for n, t in weights.items() if n in parameters or not is_within(n, unused)}
        frozen = {n: t for n, t in frozen.items() if n in layers or not is_within(n, unused)}
    saved_shapes = {name: saved.shape for name, saved in weights.items()}
    if saved_shapes != {name: parameter.shape for name, parameter in parameters.items()}:
        problem = "The checkpoint holds weights of another model or other lora settings."
        if layers and find_experts(model):
            problem += (
                " Give lora.experts the value in its run's config.json, "
                'or "peft" if there is none.'
            )
        raise InputError(problem)
    return weights, frozen


def _open_weights(folder: Path) -> tuple[dict[str, SavedTensor], dict[str, SavedTensor]]:
    frozen = _open(folder / MERGED_FILE) if _exists(folder / MERGED_FILE) else {}
    return _open(folder / WEIGHTS_FILE), frozen


def _open(file: Path) -> dict[str, SavedTensor]:
    shards = _shards_folder(file)
    return tensor_files.open_files(
        sorted(shards.glob("*.safetensors")) if shards.is_dir() else [file]
    )


def _exists(file: Path) -> bool:
    return file.exists() or _shards_folder(file).is_dir()


def _shards_folder(file: Path) -> Path:
    return file.with_suffix("")
