"""Read the model that training starts from one tensor at a time, or only a part of one.

`loading.load_start` gives the same values, as a whole model in memory. Here the model is *hollow*:
it has its real modules and buffers, but each weight is one zero, repeated. `transformers`' own
conversions then make any weight from the checkpoint's files, such as fused experts from a tensor
for each expert.

`transformers`' own shard-on-read is not used. It slices a tensor before converting it, which is
wrong for a conversion that transposes, splits or concatenates along the sharded dimension.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from peft import LoraConfig, PeftConfig, load_peft_weights
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.quantizers.auto import get_hf_quantizer

from covey.config.settings import LoraSettings
from covey.errors import InputError
from covey.models import nf4_experts, quantization, tensor_files
from covey.models.adapters import with_saved_adapter
from covey.models.dtensors import Box, full_box
from covey.models.hub import explained
from covey.models.loading import lacks_weights, load_start
from covey.models.lora import (
    adapted_weights,
    adapter_matrices,
    ties_adapted_weight,
    unwrap,
    weight_change,
    with_new_adapter,
)
from covey.models.multimodal import RemovedTower, find_towers, trained_towers
from covey.models.source import ModelSource, auto_classes
from covey.models.tensor_files import SavedTensor

_SAVE_AGAIN = "Load it with `transformers`, and save it again"
_LORA_MATRIX = re.compile(r".*\.lora_(embedding_)?[AB](\.weight)?")


class StartingModel(Protocol):
    """The model that training starts from, with its towers and its saved adapters merged in."""

    model: Any
    """Its modules, with no adapter. The weights may be hollow."""

    def read(self, name: str) -> Tensor:
        """A tensor of the model's state dict. The caller must not change it."""


def open_start(source: ModelSource, dtype: torch.dtype, *, nf4: bool = False) -> StartingModel:
    """The starting model: on disk if it can be read in parts, and else loaded whole on the CPU."""
    if not unsupported_reason(source):
        with suppress(NeedsWholeModel):
            return SavedModel(source, dtype, nf4=nf4)
    shares_weights = source.module is not None and not nf4
    return LoadedModel(load_start(source, dtype=dtype, nf4=nf4, writable=not shares_weights))


def unsupported_reason(source: ModelSource) -> str | None:
    """Why a model cannot be read in parts, with the fix, if that shows before its weights load."""
    if source.module is not None:
        return (
            "it was built in Python, where one process holds all of it. "
            "Save it with `save_pretrained`, and give that folder as `model`"
        )
    if quantization.quant_method(source.config) not in (None, *quantization.DEQUANTIZED_ON_LOAD):
        return "its weights are quantised. Give the checkpoint that it was made from as `model`"
    for adapter in source.adapters:
        if not _is_plain_lora(adapter, source.commits.get(adapter)):
            return _not_plain(adapter)
    return None


class NeedsWholeModel(InputError):
    """A model cannot be read in parts. Only a layout that splits the model lets this through."""

    @classmethod
    def since(cls, reason: str) -> "NeedsWholeModel":
        return cls(f"model: ranks cannot each load a part of this model, since {reason}.")


@dataclass
class LoadedModel:
    """A `StartingModel` that is whole in memory."""

    model: Any

    def read(self, name: str) -> Tensor:
        owner, _, key = name.rpartition(".")
        tensor: Tensor = getattr(self.model.get_submodule(owner), key)
        return tensor.detach()


class SavedModel:
    """A `StartingModel` that stays on disk. Opening it downloads the files of a hub model."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, *, nf4: bool = False) -> None:
        self._name = source.name
        self._stored_dtype = quantization.stored_dtype(source.config)
        with self._explained():
            saved = tensor_files.open_files(_weight_files(source))
            # A multimodal checkpoint that was saved without its towers fits the text-only class.
            for auto_class in auto_classes(source.config):
                self.model = hollow_model(source, dtype, auto_class)
                self._recipes = _recipes(self.model, source, saved)
                if not (missing := self._resolve_ties()):
                    break
                optional = self.model._keys_to_ignore_on_load_missing or ()
                if all(any(re.search(pattern, name) for pattern in optional) for name in missing):
                    raise NeedsWholeModel.since(f"its files leave out {missing[0]}. {_SAVE_AGAIN}")
            else:
                raise lacks_weights(source, missing)
        with suppress(OSError):
            self.model.generation_config = GenerationConfig.from_pretrained(
                source.name, revision=source.commit or "main"
            )
        self._adapters = [self._open_adapter(name, source) for name in source.adapters]
        self._rounders = {}
        if nf4:
            self._rounders = quantization.rounders(self.model, find_towers(self.model))
            if source.quantize_experts:
                self._rounders |= nf4_experts.rounders(self.model)

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """Read a tensor, or a part of one. Saved adapters are added in float32."""
        like = self.model.get_parameter_or_buffer(name)
        box = full_box(like.shape) if box is None else box
        if any(part.start == part.stop for part in box):
            return like[box].contiguous()
        layers = [adapter[name] for adapter in self._adapters if name in adapter]
        if not layers and name not in self._rounders:
            return self._convert(name, box).to(like.dtype)
        weight = self._convert(name, full_box(like.shape))
        if name in self._rounders:
            weight = self._rounders[name](weight.float(), self._stored_dtype)
        for layer in layers:
            weight = weight_change(layer, *adapter_matrices(layer), like.shape).add_(weight)
        return weight[box].to(like.dtype)

    def _convert(self, name: str, box: Box) -> Tensor:
        """Make part of a tensor from the files, reading no more of them than is needed."""
        recipe, shape = self._recipes[name], self.model.get_parameter_or_buffer(name).shape
        with self._explained():
            if recipe.converter is None:
                [[saved]] = recipe.inputs.values()
                self._check_shape(name, saved.shape, shape)
                return saved.read(box)
            if recipe.stacks(shape[0]):
                experts, box = box[0], (slice(None), *box[1:])
                shape = torch.Size([experts.stop - experts.start, *shape[1:]])
            else:
                experts = slice(None)
            tensor = recipe.run(self.model, experts)[recipe.output or name]
        self._check_shape(name, tensor.shape, shape)
        return tensor[box]

    def _check_shape(self, name: str, saved: torch.Size, expected: torch.Size) -> None:
        if saved != expected:
            raise InputError(
                f"model: {self._name!r} holds {name} as {list(saved)}, but its config.json makes "
                f"that {list(expected)}. Save the model again."
            )

    def _resolve_ties(self) -> list[str]:
        """Give each name of a tied weight a recipe, and return the names that still have none."""
        tensors = self.model.state_dict(keep_vars=True)
        saved_as: dict[int, str] = {}
        for name in [name for name in tensors if name in self._recipes]:
            first = saved_as.setdefault(id(tensors[name]), name)
            box = full_box(tensors[name].shape)
            # As `from_pretrained` does, believe the files and not the config.
            if first != name and not self._convert(first, box).equal(self._convert(name, box)):
                _set_tensor(self.model, name, _hollow(tensors[name], tensors[name].dtype))
        for name, tensor in tensors.items():
            if name not in self._recipes and id(tensor) in saved_as:
                self._recipes[name] = copy.copy(self._recipes[saved_as[id(tensor)]])
                self._recipes[name].output = saved_as[id(tensor)]
        return sorted(tensors.keys() - self._recipes.keys())

    def _open_adapter(self, adapter: str, source: ModelSource) -> dict[str, Any]:
        """A saved adapter's layers, by the name of the weight that each one changes."""
        adapted = with_saved_adapter(shallow_copy(self.model), adapter, source.commits.get(adapter))
        layers = adapted_weights(adapted)
        if ties_adapted_weight(adapted) or any(layer.lora_variant for layer in layers.values()):
            raise NeedsWholeModel.since(_not_plain(adapter))
        return layers

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with explained(self._name):
            try:
                yield
            except tensor_files.DamagedFile as error:
                raise error.__cause__ or error from None  # Its advice is for a run's checkpoint.


def hollow_model(source: ModelSource, dtype: torch.dtype, auto_class: Any = None) -> Any:
    """Build a model from its config alone, on the CPU, with weights that take no memory."""
    config = copy.deepcopy(source.config)
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)
    options = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
    auto_class = auto_class or auto_classes(config)[0]
    if source.trust_remote_code and auto_class.__name__ in getattr(config, "auto_map", ()):
        options["code_revision"] = source.commit
    with explained(source.name), torch.device("meta"):
        model = auto_class.from_config(config, **options)
    model.name_or_path = model.config.name_or_path = source.name
    # No file holds these buffers. `from_pretrained` computes them in the same way.
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        _set_tensor(model, name, torch.empty_like(buffer, device="cpu"))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    precise = model._get_dtype_plan(dtype)
    hollow: dict[int, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        keeps_float32 = any(re.search(pattern.replace("*", ".*"), name) for pattern in precise)
        new = _hollow(tensor, torch.float32 if keeps_float32 else tensor.dtype)
        _set_tensor(model, name, hollow.setdefault(id(tensor), new))
    return model.eval()


def for_training(
    model: Any, source: ModelSource, lora: LoraSettings | None, seed: int | None
) -> Any:
    """Add a new adapter to a starting model, and remove its frozen towers, as `load_model` does.

    With no `seed`, the adapter is on the meta device.
    """
    towers = find_towers(model)
    model.requires_grad_(bool(lora and not lora.rank))
    if lora and lora.rank:
        with torch.device("meta" if seed is None else "cpu"):
            model = with_new_adapter(model, lora, seed or 0, source.commit, towers)
    for name in set(towers).difference(trained_towers(model)):
        unwrap(model).set_submodule(name, RemovedTower(name))
    return model.eval()


def shallow_copy(model: Any) -> Any:
    """Copy a model's modules, so that adapters can be added. The copy shares the weights' data."""
    frozen = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, frozen)


def _hollow(like: Tensor, dtype: torch.dtype) -> Tensor:
    zeros = torch.zeros((), dtype=dtype).expand(like.shape)
    return nn.Parameter(zeros, requires_grad=False) if isinstance(like, nn.Parameter) else zeros


def _set_tensor(model: Any, name: str, tensor: Tensor) -> None:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, tensor)


@dataclass
class _Recipe:
    """How one or several of a model's tensors are made from those in its files."""

    name: str
    """The first of the model's tensors."""
    converter: Any
    """`transformers`' `WeightConverter`, or None if the tensor is saved as it is."""
    inputs: dict[str, list[SavedTensor]] = field(default_factory=dict)
    """By the converter's pattern that they match."""
    output: str | None = None
    """For a tied weight, its name in the files."""

    def stacks(self, experts: int) -> bool:
        """Whether the result's row `i` is made of each pattern's input `i` and no other."""
        stacked = False
        for step in self.converter.operations:
            if type(step) is conversions.MergeModulelist and step.dim == 0:
                stacked = True
            elif stacked and not (type(step) is conversions.Concatenate and step.dim > 0):
                return False
        return stacked and all(len(inputs) == experts for inputs in self.inputs.values())

    def run(self, model: Any, inputs: slice, *, on_meta: bool = False) -> dict[str, Tensor]:
        """Convert these of each pattern's inputs, and return the model's tensors by name."""
        converter = copy.copy(self.converter)
        converter.collected_tensors = {
            pattern: [
                torch.empty(each.shape, device="meta") if on_meta else each.read()
                for each in saved[inputs]
            ]
            for pattern, saved in self.inputs.items()
        }
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: (t[0] if isinstance(t, list) else t).detach() for name, t in made.items()}


def _recipes(model: Any, source: ModelSource, saved: dict[str, SavedTensor]) -> dict[str, _Recipe]:
    """Match the files' tensors to the model's, as `from_pretrained` does."""
    config = copy.deepcopy(source.config)
    quantization.prepare_config(config)
    quantizer = get_hf_quantizer(config, None, None, True, {})[0]
    transforms = get_model_conversion_mapping(model, hf_quantizer=quantizer)
    renamings = [each for each in transforms if isinstance(each, conversions.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, conversions.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    tensors, prefix = model.state_dict(), model.base_model_prefix
    recipes: dict[str, _Recipe] = {}
    for key in sorted(saved, key=conversions.dot_natural_key):
        name, pattern = conversions.rename_source_key(key, renamings, converters, prefix, tensors)
        if name not in tensors and key in tensors:
            name, pattern = key, None
        if name in tensors:
            recipe = recipes.setdefault(name, _Recipe(name, pattern and by_pattern[pattern]))
            recipe.inputs.setdefault(pattern or "", []).append(saved[key])
    for recipe in list(recipes.values()):
        if recipe.converter and _has_several_outputs(recipe.converter.target_patterns):
            recipes |= dict.fromkeys(recipe.run(model, slice(None), on_meta=True), recipe)
    if quantizer is None:  # `save_pretrained` reverses these, to write the files' own names.
        model._weight_conversions = [each for each in transforms if each.was_used()]
    return recipes


def _has_several_outputs(targets: Sequence[str]) -> bool:
    return len(targets) > 1 or "*" in targets[0]


def _weight_files(source: ModelSource) -> list[Path]:
    files, _ = _get_resolved_checkpoint_files(
        source.name,
        variant=None,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=source.trust_remote_code,
        transformers_explicit_filename=getattr(source.config, "transformers_weights", None),
        download_kwargs={"revision": source.commit or "main"},
    )
    if not files or not all(file.endswith(".safetensors") for file in files):
        raise NeedsWholeModel.since(f"its weights are not in safetensors files. {_SAVE_AGAIN}")
    return list(map(Path, files))


def _is_plain_lora(adapter: str, commit: str | None) -> bool:
    """Whether all that an adapter does is to add a product of two matrices to some weights."""
    with explained(adapter, "adapters"):
        config = PeftConfig.from_pretrained(adapter, revision=commit)
        # Some initialisations, such as PiSSA's, change the base weights whenever they are loaded.
        harmless = (True, False, "gaussian")
        if type(config) is not LoraConfig or config.init_lora_weights not in harmless:
            return False
        keys = load_peft_weights(adapter, device="cpu", revision=commit)
    return all(map(_LORA_MATRIX.fullmatch, keys))


def _not_plain(adapter: str) -> str:
    return (
        f"its adapter {adapter!r} is more than plain LoRA on untied weights. Merge it with PEFT's "
        "`merge_and_unload`, save the result, and give that folder as `model`"
    )
