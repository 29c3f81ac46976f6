"""Load a model that is split between ranks. Each rank reads only its own part of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from covey.config.settings import LoraSettings
from covey.models import quantization, sharding
from covey.models.dtensors import local_box, local_shard
from covey.models.lora import base_name, unwrap
from covey.models.multimodal import trained_towers
from covey.models.sharding.layout import Mesh
from covey.models.source import ModelSource
from covey.models.start import (
    NeedsWholeModel,
    SavedModel,
    for_training,
    hollow_model,
    shallow_copy,
    unsupported_reason,
)


def meta_model(source: ModelSource, lora: LoraSettings | None, dtype: torch.dtype) -> Any:
    """What `loading.load_model` would return, on the meta device. Only the config is read."""
    _refuse_unsupported(source)
    model = hollow_model(source, _weights_dtype(lora, dtype))
    return _to_meta(for_training(model, source, lora, seed=None))


def load_sharded(
    source: ModelSource,
    lora: LoraSettings | None,
    mesh: Mesh,
    device: torch.device,
    dtype: torch.dtype,
    *,
    seed: int = 0,
) -> Any:
    """Load this rank's part of the model that `loading.load_model` loads whole.

    A new adapter is made whole on the CPU, so that it has the same values as in one process.
    """
    _refuse_unsupported(source)
    saved = SavedModel(source, _weights_dtype(lora, dtype))
    model = for_training(shallow_copy(saved.model), source, lora, seed)
    if towers := trained_towers(model):
        raise NeedsWholeModel.since(f"lora.targets names its {towers[0]}")
    in_files = saved.model.state_dict().keys()
    made = {
        name: tensor.detach()
        for name, tensor in _tensors(model).items()
        if base_name(name) not in in_files
    }
    sharding.shard(_to_meta(model), mesh, dtype)
    with _keeping_parameters():
        model.to_empty(device=device)
    for name, tensor in _tensors(model).items():
        box = local_box(tensor)
        part = made.pop(name)[box] if name in made else saved.read(base_name(name), box)
        local_shard(tensor).copy_(part)
    return model


def _refuse_unsupported(source: ModelSource) -> None:
    quantization.refuse_untrainable(source.name, source.config)
    if reason := unsupported_reason(source):
        raise NeedsWholeModel.since(reason)


def _weights_dtype(lora: LoraSettings | None, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if lora and not lora.rank else dtype


def _tensors(model: Any) -> dict[str, Tensor]:
    model = unwrap(model)
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _to_meta(model: Any) -> Any:
    with _keeping_parameters():
        return model.to_empty(device="meta")


@contextmanager
def _keeping_parameters() -> Iterator[None]:
    """Have a move between devices keep the `Parameter` objects, so that tied weights stay tied."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)
