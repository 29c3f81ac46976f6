"""Load a model's weights, and decide which of them are trained."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel

from covey.config.settings import LoraSettings
from covey.config.stored import is_placeholder
from covey.errors import InputError
from covey.models.hub import explained
from covey.models.lora import PEFT_CONFIG_FILE, merged, unwrap, with_new_adapter, with_saved_adapter
from covey.models.source import ModelSource, build, private_copy, warn_if_partly_frozen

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
    """Load the model, with its trained parameters in float32. With `lora` None, none is trained."""
    trains_all = lora is not None and lora.rank == 0
    # Where nothing is trained, the last adapter stays unmerged: merging could round it away.
    unmerged = source.adapters[-1] if source.adapters and lora is None else None
    adapters = source.adapters[:-1] if unmerged else source.adapters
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
        warn_if_partly_frozen(source.module)
    model.requires_grad_(trains_all)
    if unmerged:
        model = with_saved_adapter(model, unmerged, source.commits.get(unmerged))
    elif lora and lora.rank:
        model = with_new_adapter(model, lora, seed, source.commit)
    return model.eval()


def load_saved(source: ModelSource, device: torch.device, dtype: torch.dtype, *, nf4: bool) -> Any:
    """Load a model from a folder or the hub, and refuse one that lacks some of its weights."""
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
    """Load the model and tokenizer that a run exported.

    `start` is the run's starting model. It is needed only to rebuild a plain module's class.
    """
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    if (folder / PEFT_CONFIG_FILE).exists():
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
        module = build(start)[0] if isinstance(start, str) else start
        model = private_copy(module, torch.float32, writable=True)
        safetensors.torch.load_model(model, folder / "model.safetensors")
    return model.eval(), AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def text_decoder(model: Any) -> Any:
    """The text backbone: the module from `input_ids` and `position_ids` to `last_hidden_state`.

    It is the innermost `transformers` model that holds the token embeddings, whatever a plain or
    multimodal class calls it. A module that the user wrote has none, and is returned whole.
    """
    model = unwrap(model)
    if not isinstance(model, PreTrainedModel):
        return model
    embeddings = model.get_input_embeddings()
    holders = (
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    )
    return min(holders, key=lambda holder: len(list(holder.modules())))


def trained_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: p for name, p in unwrap(model).named_parameters() if p.requires_grad}


def _assembled(
    source: ModelSource, adapters: tuple[str, ...], dtype: torch.dtype, *, writable: bool
) -> Any:
    """The model with the adapters merged in. They are summed in float32, and rounded once."""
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


def nf4_config(dtype: torch.dtype) -> Any:
    """The bitsandbytes config that holds frozen weights in 4 bits."""
    if find_spec("bitsandbytes") is None:
        raise InputError('quantize needs bitsandbytes: run pip install ".[quantize]" in covey.')
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


def is_nf4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Linear4bit"


def keep_trainable(model: torch.nn.Module) -> None:
    """Stop bitsandbytes repacking 4-bit layers for inference only, as it does on some CPUs.

    It would do so at a layer's first call without gradients.
    """
    for module in filter(is_nf4, model.modules()):
        vars(module)["support_avx512bf16_for_cpu"] = False
