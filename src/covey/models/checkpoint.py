"""Save, restore and export a model's trained weights, as safetensors, which run no code."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from covey.config.settings import LoraSettings
from covey.contracts import MERGED_FILE, WEIGHTS_FILE
from covey.errors import InputError
from covey.models import export, quantization
from covey.models.experts import find_experts
from covey.models.loading import load_start, trained_parameters
from covey.models.lora import (
    check_mergeable,
    is_within,
    lora_layers,
    merge_and_restart,
    merged,
    set_base_weights,
    unadaptable_layers,
    unwrap,
    with_new_adapter,
)
from covey.models.multimodal import find_towers, text_only_name
from covey.models.source import ModelSource


class TrainedModel:
    """The part of a model that training changes: its trained parameters and merged weights."""

    def __init__(
        self, model: Any, source: ModelSource, lora: LoraSettings | None, seed: int
    ) -> None:
        self.parameters: dict[str, Tensor] = dict(trained_parameters(model))
        self.merged: dict[str, Tensor] = {}
        """By layer, the base weights that adapters were merged into, in float32 on the CPU."""
        self._model = model
        self._source = source
        self._lora = lora
        self._seed = seed
        if lora and lora.merge:
            check_mergeable(model)

    def merge(self, step: int) -> None:
        """Add the LoRA adapter into the base weights, and start a new adapter."""
        merge_and_restart(self._model, self.merged, self._seed, step)

    def save(self, folder: Path) -> None:
        write(self.parameters, folder / WEIGHTS_FILE)
        if self.merged:
            write(self.merged, folder / MERGED_FILE)

    def restore(self, folder: Path) -> None:
        self.merged = _fill(self._model, *read_checkpoint(folder))

    def rebase(self, frozen: Mapping[str, Tensor]) -> None:
        """Replace the base weights with those that another copy of the model has merged."""
        self.merged = dict(frozen)
        set_base_weights(self._model, self.merged)

    def export(self, folder: Path) -> None:
        """Write a PEFT adapter if its base can be loaded by name, and else the whole model."""
        source, lora = self._source, self._lora or LoraSettings(rank=0)
        if lora.rank and not (self.merged or source.adapters or source.module is not None):
            # Left to decide, PEFT asks the hub whether the vocabulary has changed.
            self._model.save_pretrained(folder, save_embedding_layers=False)
        elif not lora.rank and not find_towers(self._model):
            export.save_whole(self._model, source, folder)
        else:
            nf4 = quantization.is_quantized(unwrap(self._model))
            model = whole_model(source, lora, self.parameters, self.merged, nf4=nf4)
            export.save_whole(model, source, folder)


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Read a checkpoint's trained tensors, and any base weights that adapters were merged into."""
    has_merged = (folder / MERGED_FILE).exists()
    frozen = read(folder / MERGED_FILE) if has_merged else {}
    return read(folder / WEIGHTS_FILE), frozen


def whole_model(
    source: ModelSource,
    lora: LoraSettings,
    weights: Mapping[str, Tensor],
    frozen: Mapping[str, Tensor],
    *,
    nf4: bool = False,
) -> Any:
    """Build the trained model with its adapter merged in, in float32 on the CPU."""
    # Under `nf4` the adapter was trained beside the rounded weights, so those are what it joins.
    return _with_training(load_start(source, nf4=nf4), lora, weights, frozen)


def export_checkpoint(
    source: ModelSource,
    lora: LoraSettings,
    checkpoint: Path,
    folder: Path,
    *,
    nf4: bool,
    dtype: str,
    compute_dtype: str | None,
) -> str:
    """Write a checkpoint's policy as a whole model, and return its dtype with the reason for it.

    A `dtype` of "auto" is the source's own if that keeps the policy, and else float32.
    `compute_dtype` is the one that the run computed in, if that is known.
    """
    model = load_start(source, nf4=nf4)
    start = export.sample_weights(model)
    model = _with_training(model, lora, *read_checkpoint(checkpoint))
    stored = quantization.stored_dtype(source.config)
    stored_name = str(stored).removeprefix("torch.")
    name = stored_name if dtype == "auto" else dtype
    # With no adapter beside them, such a run's weights were rounded for every token it sampled.
    was_rounded = name == compute_dtype and (lora.merge or not lora.rank)
    error = 0.0 if was_rounded else export.rounding_error(start, model, getattr(torch, name))
    if error <= export.MAX_ROUNDING_ERROR:
        export.save_whole(model, source, folder, getattr(torch, name))
        return name
    loss = f"rounding to {name} undoes part of the training"
    if dtype != "auto":
        export.save_whole(model, source, folder, getattr(torch, name))
        return f"{name}, although {loss}"
    export.save_whole(model, source, folder, torch.float32, exact_in=stored)
    return f"float32, since {loss}"


def tensors_for(saved: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """The saved weights, or optimizer state, of the parameters that are now trained as `names`."""
    renamed = _renamed(saved, names).items()
    return {key: tensor for key, tensor in renamed if key.partition("/")[0] in names}


def _renamed(saved: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Rename a checkpoint's tensors, or its optimizer's `name/field`, to the model's `names`.

    covey 0.1 loaded some multimodal checkpoints, such as Qwen3.5's, in their text-only class.
    """
    current = {text_only_name(name): name for name in names} | {name: name for name in names}
    parts = ((*key.partition("/"), tensor) for key, tensor in saved.items())
    return {current.get(name, name) + slash + field: t for name, slash, field, t in parts}


def _with_training(
    model: Any, lora: LoraSettings, weights: Mapping[str, Tensor], frozen: Mapping[str, Tensor]
) -> Any:
    """Apply a checkpoint's tensors to the starting model, and merge the adapter if they are one."""
    towers = find_towers(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not lora.rank and not is_within(name, towers))
    if lora.rank:
        model = with_new_adapter(model, lora, seed=0, towers=towers)
    _fill(model, weights, frozen)
    return merged(model) if lora.rank else model


def _fill(
    model: Any, weights: Mapping[str, Tensor], frozen: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Copy a checkpoint's tensors into the model, after checking their names and shapes.

    Returns the merged base weights that the model now has.
    """
    parameters, layers = trained_parameters(model), lora_layers(model)
    weights, frozen = _renamed(weights, parameters), _renamed(frozen, layers)
    if weights.keys() - parameters.keys():
        # covey 0.1 also saved tensors for these modules, which no gradient ever reached.
        unused = [*find_towers(model), *unadaptable_layers(unwrap(model))]
        weights = {n: t for n, t in weights.items() if n in parameters or not is_within(n, unused)}
        frozen = {n: t for n, t in frozen.items() if n in layers or not is_within(n, unused)}
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (weights, parameters)]
    if shapes[0] != shapes[1]:
        problem = "The checkpoint holds weights of another model or other lora settings."
        if layers and find_experts(model):
            problem += (
                " Give lora.experts the value in its run's config.json, "
                'or "peft" if there is none.'
            )
        raise InputError(problem)
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
    set_base_weights(model, frozen)
    return frozen


def read(file: Path) -> dict[str, Tensor]:
    """Read a safetensors file. A damaged file raises `InputError`."""
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{file} is damaged ({error}). Remove its folder to go on from the checkpoint before."
        ) from error


def write(tensors: Mapping[str, Tensor], file: Path) -> None:
    """Write a safetensors file. A failure raises `OSError`."""
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, file)
    except SafetensorError as error:  # A full disk, which callers know as an OSError.
        raise OSError(f"Cannot write {file}: {error}") from error
