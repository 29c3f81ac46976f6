"""Save, restore and export a model's trained weights, as safetensors, which run no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from covey.config.settings import LoraSettings
from covey.contracts import MERGED_FILE, WEIGHTS_FILE
from covey.errors import InputError
from covey.models.loading import CPU, load_model, load_saved, trained_parameters
from covey.models.lora import (
    check_mergeable,
    lora_layers,
    merge_and_restart,
    merged,
    set_base_weights,
    with_new_adapter,
)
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
        weights, self.merged = read_checkpoint(folder)
        _fill(self._model, weights, self.merged)

    def rebase(self, frozen: Mapping[str, Tensor]) -> None:
        """Replace the base weights with those that another copy of the model has merged."""
        self.merged = dict(frozen)
        set_base_weights(self._model, self.merged)

    def export(self, folder: Path) -> None:
        """Write a PEFT adapter if its base can be loaded by name, and else the whole model."""
        if not (self._lora and self._lora.rank):
            self._model.save_pretrained(folder)
        elif self.merged or self._source.adapters or self._source.module is not None:
            whole_model(self._source, self._lora, self.parameters, self.merged).save_pretrained(
                folder
            )
        else:
            # Left to decide, PEFT asks the hub whether the vocabulary has changed.
            self._model.save_pretrained(folder, save_embedding_layers=False)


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
    if nf4:
        # The adapter was trained beside the rounded weights, so those are what it joins.
        base = load_saved(source, CPU, torch.float32, nf4=True).dequantize(torch.float32)
        model = with_new_adapter(base.requires_grad_(False), lora, seed=0)
    else:
        model = load_model(source, lora, CPU, torch.float32)
    _fill(model, weights, frozen)
    if not isinstance(model, PeftModel):
        return model
    for layer in lora_layers(model).values():
        if source.module is not None:  # It shares these with the user's object.
            for parameter in layer.get_base_layer().parameters(recurse=False):
                parameter.data = parameter.data.clone()
    return merged(model)


def _fill(model: Any, weights: Mapping[str, Tensor], frozen: Mapping[str, Tensor]) -> None:
    """Copy a checkpoint's tensors into the model, after checking their names and shapes."""
    parameters = trained_parameters(model)
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (weights, parameters)]
    if shapes[0] != shapes[1]:
        raise InputError("The checkpoint holds weights of another model or other lora settings.")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
    set_base_weights(model, frozen)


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
