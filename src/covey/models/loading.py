"""Load a model's weights, and decide which of them are trained."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from covey.config.settings import LoraSettings
from covey.config.stored import is_placeholder
from covey.errors import InputError
from covey.models import nf4_experts, quantization
from covey.models.adapters import merge_saved, with_saved_adapter
from covey.models.hub import explained
from covey.models.lora import PEFT_CONFIG_FILE, unwrap, with_new_adapter
from covey.models.multimodal import find_towers, remove_towers, trained_towers
from covey.models.source import (
    ModelSource,
    auto_classes,
    build,
    inspect_model,
    private_copy,
    warn_if_partly_frozen,
)

CPU = torch.device("cpu")


def load_model(
    source: ModelSource,
    lora: LoraSettings | None,
    device: torch.device,
    dtype: torch.dtype,
    *,
    seed: int = 0,
    nf4: bool = False,
    keep_towers: bool = False,
) -> Any:
    """Load the model, with its trained parameters in float32. With `lora` None, none is trained.

    A multimodal model comes in its own class, and without its frozen towers unless `keep_towers`.
    """
    trains_all = lora is not None and lora.rank == 0
    if lora is not None or source.adapters or nf4:
        quantization.refuse_untrainable(source.name, source.config)
    # Where nothing is trained, the last adapter stays unmerged: merging could round it away.
    unmerged = source.adapters[-1] if source.adapters and lora is None else None
    model = load_start(
        source,
        device,
        torch.float32 if trains_all else dtype,
        adapters=source.adapters[:-1] if unmerged else source.adapters,
        nf4=nf4,
        writable=trains_all or bool(lora and lora.merge),
    )
    if trains_all and source.module is not None:
        warn_if_partly_frozen(source.module)
    towers = find_towers(model)
    model.requires_grad_(trains_all)
    if unmerged:
        model = with_saved_adapter(model, unmerged, source.commits.get(unmerged))
    elif lora and lora.rank:
        model = with_new_adapter(model, lora, seed, source.commit, towers)
    nf4_experts.install(unwrap(model), dtype)
    if not keep_towers:
        trained = trained_towers(model)
        remove_towers(model, [name for name in towers if name not in trained])
    return model.to(device).eval()


def load_start(
    source: ModelSource,
    device: torch.device = CPU,
    dtype: torch.dtype = torch.float32,
    *,
    adapters: tuple[str, ...] | None = None,
    nf4: bool = False,
    writable: bool = True,
) -> Any:
    """Load the model that training starts from, with its towers and its saved adapters.

    Adapters act on the weights as `nf4` or the checkpoint has rounded them, as in QLoRA. They are
    summed in float32 and rounded once. A `writable` model has no 4-bit layers, and shares no
    weights with a user's module. Parts of the result may still be on the CPU.
    """
    adapters = source.adapters if adapters is None else adapters
    merges = bool(adapters) or isinstance(source.module, PeftModel)
    rounds = nf4 and not quantization.comes_in_4_bits(source.config)
    stored = quantization.stored_dtype(source.config)
    first_dtype = torch.float32 if merges or (rounds and dtype != stored) else dtype
    if source.module is None:
        model = load_saved(source, CPU if merges or rounds else device, first_dtype)
    else:
        copies = writable or merges or bool(source.adapters)
        model = private_copy(source.module, first_dtype, writable=copies).eval()
    if isinstance(model, PeftModel):
        model = merge_saved(model, source.name, {})
    if rounds:
        quantization.quantize(model, find_towers(model), stored, CPU if merges else device)
    if rounds and source.quantize_experts:
        nf4_experts.quantize(model, stored, device, rounds=bool(adapters) or writable)
    packed = quantization.dequantize(model) if adapters or writable else {}
    updates: dict[str, tuple[Tensor, Tensor]] = {}
    for adapter in adapters:
        adapted = with_saved_adapter(model, adapter, source.commits.get(adapter))
        model = merge_saved(adapted, adapter, updates)
    if packed and not writable:
        quantization.requantize(model, packed, updates)
    if writable:
        nf4_experts.discard(model)
    if first_dtype != dtype:
        cast_parameters(model, dtype)
    quantization.keep_trainable(model, dtype)
    return model


def load_saved(source: ModelSource, device: torch.device, dtype: torch.dtype) -> Any:
    """Load a model from a folder or the hub, and refuse one that lacks some of its weights."""
    options = {"revision": source.commit, "trust_remote_code": source.trust_remote_code}
    # A multimodal checkpoint that was saved without its towers still fits the text-only class.
    for auto_class in auto_classes(source.config):
        with explained(source.name):
            config = AutoConfig.from_pretrained(source.name, **options)
            quantization.prepare_config(config)
            model, report = auto_class.from_pretrained(
                source.name,
                config=config,
                dtype=dtype,
                device_map={"": device},
                output_loading_info=True,
                # On a GPU it would download kernels, and replace modules that the fast path needs.
                use_kernels=False,
                **options,
            )
        if not (missing := sorted(report["missing_keys"])):
            if quantization.quant_method(source.config) in quantization.TRAINABLE_METHODS:
                # `transformers` leaves the weights that are not quantised in their saved dtype.
                cast_parameters(model, dtype)
                quantization.adopt_bitsandbytes(model)
            return model
        del model
    raise lacks_weights(source, missing)


def lacks_weights(source: ModelSource, missing: list[str]) -> InputError:
    """The error for missing weights. `transformers` would fill them with noise, and train on."""
    return InputError(
        f"model: {source.name!r} lacks {len(missing)} of its weights, such as {missing[0]}. "
        "Save it again from its causal language model class."
    )


def load_result(
    folder: Path, start: Any, trust_remote_code: bool, *, nf4: bool, quantize_experts: bool = True
) -> tuple[Any, Any]:
    """Load the model and tokenizer that a run exported.

    `start` is the run's starting model. It is needed only to rebuild a plain module's class.
    """
    is_adapter = (folder / PEFT_CONFIG_FILE).exists()
    if is_adapter or (folder / "config.json").exists():
        source = inspect_model(str(folder), trust_remote_code=trust_remote_code)
        source = replace(source, quantize_experts=quantize_experts)
        model = load_model(
            source, None, CPU, torch.float32, nf4=nf4 and is_adapter, keep_towers=True
        )
        if not is_adapter:
            model.requires_grad_(True)  # As `from_pretrained` leaves it.
    elif is_placeholder(start):
        raise InputError(
            f"{folder} holds the state dict of {start}, which only you can build. "
            "Fill one in with safetensors.torch.load_model."
        )
    else:
        module = build(start)[0] if isinstance(start, str) else start
        model = private_copy(module, torch.float32, writable=True)
        safetensors.torch.load_model(model, folder / "model.safetensors")
    return model.eval(), AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def trained_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: p for name, p in unwrap(model).named_parameters() if p.requires_grad}


def cast_parameters(model: Any, dtype: torch.dtype) -> None:
    """Cast a model as `from_pretrained` would have loaded it.

    Buffers such as rotary frequencies keep their precision, and so does what the class lists.
    """
    for name, parameter in model.named_parameters():
        is_numbers = parameter.is_floating_point() and not quantization.is_packed(parameter)
        if is_numbers and not keeps_float32(model, name):
            parameter.data = parameter.data.to(dtype)


def keeps_float32(model: Any, name: str) -> bool:
    """Whether a model's class keeps a parameter in float32 in any dtype."""
    patterns = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)
