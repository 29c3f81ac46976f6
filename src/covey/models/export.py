"""Write a trained model as a whole Hugging Face folder, in a dtype that keeps its policy.

Reinforcement learning moves most weights by less than bfloat16 can resolve, so rounding the
merged model can undo much of the training. The checkpoint's own dtype is therefore chosen only
where the rounding error is small beside the update.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from shutil import copyfile
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from covey.errors import InputError
from covey.models import hub
from covey.models.source import ModelSource

MAX_ROUNDING_ERROR = 0.5
"""The largest norm of the rounding error, as a fraction of the update's, that keeps the policy.

An error this small is noise, which moves the policy far less than the update does. Near 1, most
weights round back to their starting values. docs/benchmarks.md has the measurements.
"""

_SAMPLE_ONE_IN = 64
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def sample_weights(model: Any) -> dict[str, Tensor]:
    """Copy some entries of each matrix, always the same ones, from which to measure an update."""
    samples = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.ndim > 1:
            # In proportion to the matrix's size, so that sums over samples weigh each rightly.
            count = max(1, parameter.numel() // _SAMPLE_ONE_IN)
            rng = torch.Generator().manual_seed(0)
            indices = torch.randint(parameter.numel(), (count,), generator=rng)
            samples[name] = parameter.detach().flatten()[indices]
    return samples


def rounding_error(start: Mapping[str, Tensor], model: Any, dtype: torch.dtype) -> float:
    """The norm of the error of rounding a model to `dtype`, as a fraction of its update's norm.

    `start` is what `sample_weights` returned before the update.
    """
    error = update = 0.0
    for name, trained in sample_weights(model).items():
        error += float((trained.to(dtype).float() - trained).square().sum())
        update += float((trained - start[name]).square().sum())
    return math.sqrt(error / max(update, 1e-30))


def save_whole(
    model: Any,
    source: ModelSource,
    folder: Path,
    dtype: torch.dtype = torch.float32,
    exact_in: torch.dtype | None = None,
) -> None:
    """Write a float32 model to be loaded in `dtype`, with the source's processor files.

    A tensor that the smaller type `exact_in` holds exactly, such as a frozen one, is stored in it.
    """
    if dtype == torch.float32 and exact_in is None:
        model.save_pretrained(folder)
    else:
        casts: dict[int, Tensor] = {}  # By address, so that tied weights stay one tensor.
        tensors = model.state_dict()
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                if tensor.data_ptr() not in casts:
                    casts[tensor.data_ptr()] = _narrowed(name, tensor, dtype, exact_in or dtype)
                tensors[name] = casts[tensor.data_ptr()]
        model.save_pretrained(folder, state_dict=tensors)
        _set_dtype(model.config, dtype)
        model.config.save_pretrained(folder)
    is_multimodal = source.config.get_text_config() is not source.config
    for name in _PROCESSOR_FILES if is_multimodal and source.module is None else ():
        if file := hub.optional_file(source.name, source.commit, name):
            copyfile(file, folder / name)


def _narrowed(name: str, tensor: Tensor, dtype: torch.dtype, exact_in: torch.dtype) -> Tensor:
    """A tensor as it is stored. Vectors are never rounded, since some classes keep theirs exact."""
    if torch.equal((narrow := tensor.to(exact_in)).to(tensor.dtype), tensor):
        return narrow
    rounded = tensor.to(dtype) if tensor.ndim > 1 else tensor
    if (rounded.isinf() & tensor.isfinite()).any():
        raise InputError(f"--dtype: {name} is too large for {dtype}. Choose bfloat16 or float32.")
    return rounded


def _set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if isinstance(part, PreTrainedConfig):
            _set_dtype(part, dtype)
