"""Write a trained model as a whole Hugging Face folder, in a dtype that keeps its policy.

Reinforcement learning moves most weights by less than bfloat16 can resolve, so rounding the
merged model can undo much of the training. The checkpoint's own dtype is therefore chosen only
where the rounding error is small beside the update.
"""

import copy
import json
import math
from functools import partial
from pathlib import Path
from shutil import copyfile
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import SAFE_WEIGHTS_NAME

from covey.errors import InputError
from covey.models import hub, quantization, tensor_files
from covey.models.source import ModelSource, PlainModel
from covey.models.streaming import MergedPolicy, NamedTensors, write_shards

MAX_ROUNDING_ERROR = 0.5
"""The largest norm of the rounding error, as a fraction of the update's, that keeps the policy.

An error this small is noise, which moves the policy far less than the update does. Near 1, most
weights round back to their starting values. docs/benchmarks.md has the measurements.
"""

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def save_in_dtype(
    policy: MergedPolicy, source: ModelSource, folder: Path, dtype: str, sampled_in: str | None
) -> str:
    """Write a policy as a whole model, and return its dtype with the reason for it.

    A `dtype` of "auto" is the source's own if that keeps the policy, and else float32.
    `sampled_in` is the dtype to which the run rounded these very weights to sample, if it did.
    """
    stored = quantization.stored_dtype(source.config)
    name = str(stored).removeprefix("torch.") if dtype == "auto" else dtype
    wanted = getattr(torch, name)
    if name in (sampled_in, "float32") or rounding_error(policy, wanted) <= MAX_ROUNDING_ERROR:
        save_whole(policy, folder, wanted)
        return name
    loss = f"rounding to {name} undoes part of the training"
    if dtype != "auto":
        save_whole(policy, folder, wanted)
        return f"{name}, although {loss}"
    save_whole(policy, folder, torch.float32, exact_in=stored)
    return f"float32, since {loss}"


def rounding_error(policy: MergedPolicy, dtype: torch.dtype) -> float:
    """The norm of the error of rounding matrices to `dtype`, as a fraction of the update's norm."""
    error = update = 0.0
    for name, trained in policy.tensors(_in_float32, as_saved=False):
        if trained.ndim > 1:
            error += float(trained.dist(trained.to(dtype).float())) ** 2
            update += float(trained.dist(policy.start.read(name))) ** 2
    return math.sqrt(error / max(update, 1e-30))


def save_whole(
    policy: MergedPolicy,
    folder: Path | None,
    dtype: torch.dtype = torch.float32,
    exact_in: torch.dtype | None = None,
) -> None:
    """Write a policy to be loaded in `dtype`, with its config.

    A tensor that the smaller type `exact_in` holds exactly, such as a frozen one, is stored in it.
    Of a split model's ranks, all but the one that writes pass no `folder`.
    """
    cast = partial(_narrowed, dtype=dtype, exact_in=exact_in or dtype)
    write = partial(_write, policy, folder, dtype) if folder else None
    policy.send(write, cast)


def copy_whole(source: ModelSource, folder: Path) -> None:
    """Copy a saved model's weights, configs and code, but nothing else that is in its folder."""
    patterns = ["model*.safetensors", "model.safetensors.index.json", "config.json"]
    patterns.append("generation_config.json")
    if getattr(source.config, "auto_map", None):
        patterns.append("*.py")
    for pattern in patterns:
        for file in Path(source.name).glob(pattern):
            copyfile(file, folder / file.name)


def save_processor(source: ModelSource, folder: Path, *, with_template: bool) -> None:
    """Save a multimodal model's processor, with the run's options. Save the tokenizer after it.

    `with_template` keeps any chat template of the processor's, which overrules the tokenizer's.
    """
    names = ["chat_template.json"] if with_template else []
    if source.processor_options or source.given_processor is not None:
        source.processor.save_pretrained(folder)
    else:  # Loading the processor may take packages that a run on text does not have.
        names += _PROCESSOR_FILES
    is_multimodal = source.config.get_text_config() is not source.config
    if is_multimodal and source.module is None and source.given_processor is None:
        holder = source.processor_holder
        for name in names:
            if file := hub.optional_file(holder, source.commits.get(holder), name):
                copyfile(file, folder / name)


def remove_local_paths(folder: Path) -> None:
    """Remove from a saved model's configs the paths that its parts were once loaded from."""

    def without_paths(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in table.items()
            if not (key.endswith(("_file", "_path", "_dir")) and Path(str(value)).is_absolute())
        }

    for file in folder.glob("*config.json"):
        content = file.read_bytes()
        if (cleaned := json.loads(content, object_hook=without_paths)) != json.loads(content):
            file.write_text(json.dumps(cleaned, indent=2) + "\n")


def _write(policy: MergedPolicy, folder: Path, dtype: torch.dtype, tensors: NamedTensors) -> None:
    if isinstance(policy.start.model, PlainModel):  # `load_model` of safetensors reads one file.
        tensor_files.write(dict(tensors), folder / SAFE_WEIGHTS_NAME)
        return
    model = policy.start.model
    model.save_pretrained(folder, state_dict={})  # The configs, and any code of the model's own.
    config = copy.deepcopy(model.config)
    _set_dtype(config, dtype)
    if policy.unties:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    write_shards(tensors, folder)


def _in_float32(_name: str, tensor: Tensor) -> Tensor:
    return tensor.float()


def _narrowed(name: str, tensor: Tensor, dtype: torch.dtype, exact_in: torch.dtype) -> Tensor:
    """A tensor as it is stored. Vectors are never rounded, since some classes keep theirs exact."""
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.float()
    if dtype == exact_in == torch.float32:
        return tensor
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
