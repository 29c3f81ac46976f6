"""Load a model's weights, and decide which of them are trained."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from covey.config.settings import LoraSettings
from covey.config.stored import is_placeholder
from covey.errors import InputError
from covey.models import source as own_model
from covey.models.hub import explained
from covey.models.lora import merged, unwrap, with_new_adapter, with_saved_adapter
from covey.models.source import ModelSource, private_copy

# Frozen weights held in 4 bits, by bitsandbytes.


def nf4_config(dtype: torch.dtype) -> Any:
    if find_spec("bitsandbytes") is None:
        raise InputError('quantize needs bitsandbytes: run pip install ".[quantize]" in covey.')
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


def is_nf4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit"


def keep_trainable(model: torch.nn.Module) -> None:
    """On some CPUs, a first call without gradients would repack a layer for inference alone."""
    for module in filter(is_nf4, model.modules()):
        vars(module)["support_avx512bf16_for_cpu"] = False


# Load a model's weights, and decide which of them are trained.


CPU = torch.device("cpu")


def load_model(
    source: ModelSource,
    lora: LoraSettings | None,
    device: torch.device,
    dtype: torch.dtype,
    *,
    seed: int = 0,
    nf4: bool = False,
) -> Any:
    """The model, whose trained parameters are float32. With `lora` None, nothing is trained."""
    trains_all = lora is not None and lora.rank == 0
    # Where nothing is trained, the last adapter stays apart: merging could round it away.
    apart = source.adapters[-1] if source.adapters and lora is None else None
    adapters = source.adapters[:-1] if apart else source.adapters
    dtype = torch.float32 if trains_all else dtype
    if adapters or source.module is not None:
        if nf4:
            raise InputError(
                "quantize works on a saved model with no `adapters`. Merge and save it first."
            )
        model = _assembled(source, adapters, dtype, writable=trains_all).to(device)
    else:
        model = load_saved(source, device, dtype, nf4=nf4)
    if trains_all and source.module is not None:
        own_model.warn_if_partly_frozen(source.module)
    model.requires_grad_(trains_all)
    if apart:
        model = with_saved_adapter(model, apart, source.commits.get(apart))
    elif lora and lora.rank:
        model = with_new_adapter(model, lora, seed, source.commit)
    return model.eval()


def load_saved(source: ModelSource, device: torch.device, dtype: torch.dtype, *, nf4: bool) -> Any:
    with explained(source.name):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.name,
            revision=source.commit,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            **({"quantization_config": nf4_config(dtype)} if nf4 else {}),
        )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill these with noise, and the run would train a broken model.
        raise InputError(
            f"model: {source.name!r} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "Save it again from its causal language model class."
        )
    keep_trainable(model)
    return model


def load_result(folder: Path, start: Any, trust_remote_code: bool, *, nf4: bool) -> tuple[Any, Any]:
    """A run's `model/`. Only a plain module needs the `start` of the run, for its class."""
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    if (folder / "adapter_config.json").exists():
        options |= {"quantization_config": nf4_config(torch.float32)} if nf4 else {}
        config = PeftConfig.from_pretrained(folder)
        base = AutoModelForCausalLM.from_pretrained(
            config.base_model_name_or_path, revision=config.revision, **options
        )
        model = PeftModel.from_pretrained(base, folder)
        keep_trainable(model)
    elif (folder / "config.json").exists():
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
    elif is_placeholder(start):
        raise InputError(
            f"{folder} holds the state dict of {start}, which only you can build. "
            "Fill one in with safetensors.torch.load_model."
        )
    else:
        module = own_model.build(start)[0] if isinstance(start, str) else start
        model = private_copy(module, torch.float32, writable=True)
        safetensors.torch.load_model(model, folder / "model.safetensors")
    return model.eval(), AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def trained_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: p for name, p in unwrap(model).named_parameters() if p.requires_grad}


def _assembled(
    source: ModelSource, adapters: tuple[str, ...], dtype: torch.dtype, *, writable: bool
) -> Any:
    """Adapters are merged in float32, so that the sum is rounded once."""
    merges = bool(adapters) or isinstance(source.module, PeftModel)
    if source.module is None:
        model = load_saved(source, CPU, torch.float32, nf4=False)
    else:
        exact = torch.float32 if merges else dtype
        model = private_copy(source.module, exact, writable=writable or merges)
    if isinstance(model, PeftModel):
        model = merged(model)
    for adapter in adapters:
        model = merged(with_saved_adapter(model, adapter, source.commits.get(adapter)))
    # Parameters only: buffers such as rotary frequencies must keep their precision.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model
