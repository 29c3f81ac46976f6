"""What training has made of a model: how it is saved, restored, merged and exported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora as peft_lora
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from covey.config.settings import LoraSettings
from covey.contracts import MERGED_FILE, WEIGHTS_FILE
from covey.errors import InputError
from covey.models.loading import CPU, load_model, load_saved, trained_parameters
from covey.models.lora import merged, seeded, unwrap, with_new_adapter
from covey.models.source import ModelSource

# Tensors in a checkpoint. Reading them never runs code.


def read(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{file} is damaged ({error}). Remove its folder to go on from the checkpoint before."
        ) from error


def write(tensors: Mapping[str, Tensor], file: Path) -> None:
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, file)
    except SafetensorError as error:  # A full disk, which callers know as an OSError.
        raise OSError(f"Cannot write {file}: {error}") from error


# What training has made of a model: how it is saved, restored, merged and exported.


class TrainedModel:
    def __init__(
        self, model: Any, source: ModelSource, lora: LoraSettings | None, seed: int
    ) -> None:
        self.parameters = trained_parameters(model)
        self.merged: dict[str, Tensor] = {}
        """By layer, the frozen weights that adapters were merged into. They are kept in float32
        on the CPU, so that what one merge rounds away still adds to the next."""
        self._model = model
        self._source = source
        self._lora = lora
        self._seed = seed
        if lora and lora.merge:
            _check_mergeable(model)

    def merge(self, step: int) -> None:
        """Add the adapter into the frozen weights, and start a new one."""
        with torch.no_grad(), seeded(self._seed, step):
            for name, layer in _adapted_layers(self._model).items():
                before = self.merged.get(name, layer.base_layer.weight).to(CPU, torch.float32)
                self.merged[name] = before + layer.get_delta_weight("default").to(CPU)
                down = layer.lora_A["default"].weight
                down.copy_(torch.nn.init.kaiming_uniform_(torch.empty(down.shape), a=5**0.5))
                layer.lora_B["default"].weight.zero_()
        _set_frozen(self._model, self.merged)

    def save(self, folder: Path) -> None:
        write(self.parameters, folder / WEIGHTS_FILE)
        if self.merged:
            write(self.merged, folder / MERGED_FILE)

    def restore(self, folder: Path) -> None:
        weights, self.merged = read_checkpoint(folder)
        _fill(self._model, weights, self.merged)

    def rebase(self, frozen: Mapping[str, Tensor]) -> None:
        """Take on what another copy of the model has merged."""
        self.merged = dict(frozen)
        _set_frozen(self._model, self.merged)

    def export(self, folder: Path) -> None:
        """An adapter alone if its base can be had by name, and otherwise the whole model."""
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
    """The trained tensors, and the frozen ones that adapters were merged into."""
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
    """The policy as a model with no adapter, in float32 on the CPU."""
    if nf4:
        # The adapter was trained beside the rounded weights, so those are what it joins.
        base = load_saved(source, CPU, torch.float32, nf4=True).dequantize(torch.float32)
        model = with_new_adapter(base.requires_grad_(False), lora, seed=0)
    else:
        model = load_model(source, lora, CPU, torch.float32)
    _fill(model, weights, frozen)
    if not isinstance(model, PeftModel):
        return model
    for layer in _adapted_layers(model).values():
        if source.module is not None:  # It shares these with the user's object.
            for parameter in layer.get_base_layer().parameters(recurse=False):
                parameter.data = parameter.data.clone()
    return merged(model)


def _fill(model: Any, weights: Mapping[str, Tensor], frozen: Mapping[str, Tensor]) -> None:
    parameters = trained_parameters(model)
    shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (weights, parameters)]
    if shapes[0] != shapes[1]:
        raise InputError("The checkpoint holds weights of another model or other lora settings.")
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])
    _set_frozen(model, frozen)


def _set_frozen(model: Any, frozen: Mapping[str, Tensor]) -> None:
    layers = _adapted_layers(model)
    for name, tensor in frozen.items():
        weight = layers[name].base_layer.weight
        weight.data = tensor.to(weight.device, weight.dtype, copy=True)


def _adapted_layers(model: Any) -> dict[str, Any]:
    modules = unwrap(model).named_modules()
    return {name: module for name, module in modules if isinstance(module, peft_lora.LoraLayer)}


def _check_mergeable(model: Any) -> None:
    output = unwrap(model).get_output_embeddings()
    for name, layer in _adapted_layers(model).items():
        if type(layer) is not peft_lora.Linear or layer is output:
            raise InputError(
                f"lora.merge works on a model's inner linear layers, and {name} is none. "
                "Leave it out of lora.targets."
            )
