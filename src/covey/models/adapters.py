"""Load the saved PEFT adapters that a run starts from: all of each one, or not at all.

One checkpoint has several classes, and each names the same layer in its own way:

    layers.0.mlp                        the backbone alone
    model.layers.0.mlp                  the text-only class
    model.language_model.layers.0.mlp   the multimodal class
    language_model.model.layers.0.mlp   the multimodal class, before transformers 4.52

An adapter that was made on any of them is renamed for the class that is loaded.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from covey.errors import InputError
from covey.models.hub import embedding_rows, explained
from covey.models.lora import PEFT_PREFIX, is_within, lora_layers, merged
from covey.models.multimodal import find_towers, name_in, text_decoder

_WRAPPERS = re.compile(r"^((model|language_model)\.)+")
_LISTS_OF_NAMES = ("modules_to_save", "target_parameters", "feedforward_modules")


def with_saved_adapter(model: Any, adapter: str, commit: str | None) -> Any:
    """Wrap the model with a frozen adapter from a folder or the hub."""
    with explained(adapter, "adapters"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
        config = PeftConfig.from_pretrained(adapter, revision=commit)
        _refuse_unless_weights(adapter, config)
        tensors = load_peft_weights(adapter, device="cpu", revision=commit)
        rows = embedding_rows(tensors)
        if rows and rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows, mean_resizing=False)
            _refuse_blank_rows(adapter, model, tensors)
        renamed = _rename_for(model, config, [key.removeprefix(PEFT_PREFIX) for key in tensors])
        if config.task_type != "CAUSAL_LM":
            config.task_type = None
        return PeftModel.from_pretrained(
            model,
            adapter,
            config=config,
            revision=commit,
            torch_device="cpu",
            key_mapping={f"^{re.escape(old)}$": new for old, new in renamed.items()},
            # PEFT would only warn of tensors that it skips, and of layers that it leaves blank.
            strict_adapter_check="error",
        )


def merge_saved(model: Any, adapter: str, updates: dict[str, tuple[Tensor, Tensor]]) -> Any:
    """Merge a `PeftModel`'s adapter, and append its LoRA matrices (down, up) to `updates`."""
    for name, layer in lora_layers(model).items():
        for key in set(layer.active_adapters) & layer.lora_A.keys():
            down, up = layer.lora_A[key].weight.data, layer.lora_B[key].weight.data
            if down.ndim == 2:
                downs, ups = updates.get(name, (down[:0], up[:, :0]))
                up = up * layer.scaling[key]
                updates[name] = torch.cat([downs, down]), torch.cat([ups, up], dim=1)
    try:
        return merged(model)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"adapters: PEFT cannot merge {adapter!r} into the model's weights, so no run can "
            f"start from it.\n  {error}"
        ) from error


def _refuse_unless_weights(adapter: str, config: Any) -> None:
    """Refuse an adapter that no change of the model's weights could stand for."""
    if config.is_prompt_learning or config.is_adaption_prompt:
        reason = f"is of the kind {config.peft_type.value}, which adds virtual tokens"
    elif getattr(config, "alora_invocation_tokens", None):
        reason = "is an activated LoRA, which acts only after certain tokens"
    elif getattr(config, "layer_replication", None):
        reason = "repeats layers, whose copies share their weights"
    else:
        return
    raise InputError(f"adapters: {adapter!r} {reason}. covey needs one that can be merged.")


def _refuse_blank_rows(adapter: str, model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Refuse an adapter that adds tokens, but lacks their rows in one of the two embeddings."""
    needed = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    if sum(bool(embedding_rows({key: tensor})) for key, tensor in tensors.items()) < len(needed):
        raise InputError(
            f"adapters: {adapter!r} changes the vocabulary, but holds only one of the input and "
            "output embeddings. Save it again with save_embedding_layers=True."
        )


def _rename_for(model: Any, config: Any, keys: list[str]) -> dict[str, str]:
    """Rewrite an adapter's config for this class, and return its tensors' new names by the old."""
    towers = find_towers(model)
    rename = _renamer(model, towers)
    moved = {key: rename(key) for key in keys if rename(key) != key}
    if getattr(config, "target_modules", None) and (moved or _strays(model, config, towers, keys)):
        marker = f".{PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]}"
        # Adapters on two parameters of one module are nested, the inner one in `base_layer`.
        adapted = {k.partition(marker)[0].replace(".base_layer", "") for k in keys if marker in k}
        _retarget(model, config, {rename(old): old for old in adapted})
    for setting in _LISTS_OF_NAMES if moved else ():
        if isinstance(names := getattr(config, setting, None), list | set):
            setattr(config, setting, [rename(n) if _WRAPPERS.match(n) else n for n in names])
    return moved


def _renamer(model: Any, towers: Iterable[str]) -> Callable[[str], str]:
    """A function from a name in any class of the model's checkpoint to the name in this class."""
    decoder = text_decoder(model)
    parts = [name_in(model, child) for child in decoder.children()] + list(towers)
    if (output := model.get_output_embeddings()) is not None:
        parts.append(name_in(model, output))
    by_last_name = {part.rpartition(".")[2]: part for part in parts}

    def rename(name: str) -> str:
        first, dot, rest = _WRAPPERS.sub("", name).partition(".")
        if first not in by_last_name:
            return name
        part = by_last_name[first]
        # Since transformers 5, a SigLIP or CLIP tower has no such inner module.
        if not hasattr(model.get_submodule(part), "vision_model"):
            rest = rest.removeprefix("vision_model.")
        return part + dot + rest

    return rename


def _strays(model: Any, config: Any, towers: Iterable[str], keys: list[str]) -> bool:
    """Whether a target such as `q_proj` also names a layer of a tower that has no adapter."""
    bare = [tower for tower in towers if not any(is_within(key, [tower]) for key in keys)]
    layers = (name for name, _ in model.named_modules() if is_within(name, bare))
    return any(_is_target(model, config, name, name) for name in layers)


def _retarget(model: Any, config: Any, layers: Mapping[str, str]) -> None:
    """Make a config name exactly these layers, given as their old names by their new ones.

    Its targets and patterns may be regular expressions of the old names, so each is resolved.
    """
    targets = {new: old for new, old in layers.items() if _is_target(model, config, old, new)}
    for setting in ("rank_pattern", "alpha_pattern"):
        if patterns := getattr(config, setting, None):
            # A fused parameter's pattern ends in the parameter's name.
            names = targets | {
                f"{new}.{key}": f"{old}.{key}"
                for new, old in layers.items()
                if new not in targets
                for key, _ in model.get_submodule(new).named_parameters(recurse=False)
            }
            keys = {new: get_pattern_key(patterns, old) for new, old in names.items()}
            resolved = {re.escape(n): patterns[key] for n, key in keys.items() if key in patterns}
            setattr(config, setting, resolved)
    if isinstance(pattern := getattr(config, "feedforward_modules", None), str):
        config.feedforward_modules = {n for n, old in targets.items() if re.fullmatch(pattern, old)}
    config.target_modules = set(targets)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None


def _is_target(model: Any, config: Any, old: str, new: str) -> bool:
    """Whether a config targets the layer that it knows as `old`, and the model as `new`."""
    if config.target_modules == "all-linear":
        return isinstance(model.get_submodule(new), torch.nn.Linear | Conv1D)
    return bool(check_target_module_exists(config, old))
