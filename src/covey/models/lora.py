"""Add a LoRA adapter to a model, load a saved one, or merge one in."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer

from covey.config.settings import LoraSettings
from covey.errors import InputError, suggest
from covey.models.hub import explained
from covey.models.source import PlainModel
from covey.seeds import derive

PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."


def with_new_adapter(model: Any, lora: LoraSettings, seed: int, commit: str | None = None) -> Any:
    """`commit` is the model's on the hub, which the adapter names when it is saved."""
    if lora.targets != "all-linear":
        _check_targets(model, lora.targets)
    alpha = lora.alpha or lora.rank
    # A Mamba block uses this layer's weight without calling the layer.
    uncalled = lora.targets == "all-linear" and "mamba" in model.config.model_type
    config = LoraConfig(
        task_type=None if isinstance(model, PlainModel) else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=lora.targets,
        exclude_modules=["out_proj"] if uncalled else None,
    )
    with seeded(seed, 0), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
        try:
            return get_peft_model(model, config, revision=commit)
        except ValueError as error:
            raise InputError(
                f"lora.targets: PEFT cannot adapt these modules. Name others, or set lora.rank = 0."
                f"\n  {str(error).splitlines()[0]}"
            ) from error


def with_saved_adapter(model: Any, adapter: str, commit: str | None) -> Any:
    with explained(adapter, "adapters"), warnings.catch_warnings():
        # PEFT would only warn, and go on with an adapter that is partly blank.
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(model, adapter, revision=commit, torch_device="cpu")


def merged(model: Any) -> Any:
    """The model under a `PeftModel`, with the adapter added into its weights."""
    base = model.get_base_model()
    if (output := base.get_output_embeddings()) is not None:
        ends = (base.get_input_embeddings(), output)
        inner = [getattr(end, "base_layer", end) for end in ends]
        if any(isinstance(end, LoraLayer) for end in ends) and inner[0].weight is inner[1].weight:
            # The adapter changed only one use of a tied weight, so they have to part.
            inner[1].weight = torch.nn.Parameter(inner[1].weight.detach().clone(), False)
            base.config.tie_word_embeddings = False
    return model.merge_and_unload()


def unwrap(model: Any) -> Any:
    """The `transformers` model, with any adapter layers still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


@contextmanager
def seeded(seed: int, merges: int) -> Iterator[None]:
    """For starting an adapter, without touching the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        path = (seed, "adapter", merges) if merges else (seed, "adapter")
        torch.default_generator.manual_seed(derive(*path))
        yield


def _check_targets(model: Any, targets: list[str]) -> None:
    """PEFT passes over a misspelt name as long as another one matches."""
    modules = dict(model.named_modules())
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            matrices = (n for n, p in model.named_parameters() if p.ndim == 2 and "." in n)
            known = {name.split(".")[-2] for name in matrices}
            raise InputError(f"lora.targets: no module is {target!r}. {suggest(target, known)}")


def to_peft_keys(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename an adapter's parameters from their names in a model to those in PEFT's file.

    `layer.lora_A.default.weight` becomes `base_model.model.layer.lora_A.weight`.
    """
    return {
        _PEFT_PREFIX + re.sub(r"(\.lora_\w+)\.default", r"\1", name): tensor
        for name, tensor in parameters.items()
    }


def from_peft_keys(saved: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename the tensors of PEFT's file to their names in a model: `to_peft_keys` reversed."""
    return {
        re.sub(r"(\.lora_\w+)", r"\1.default", name.removeprefix(_PEFT_PREFIX)): tensor
        for name, tensor in saved.items()
    }
