"""LoRA: add an adapter to a model, load a saved one, merge it, and convert it to PEFT's format.

LoRA freezes a linear layer's weight W, and trains two small float32 matrices beside it:

    y = x W^T + (alpha / rank) x A^T B^T

A [rank, inputs] is `lora_A` in PEFT and `down` in the kernels. B [outputs, rank] is `lora_B` or
`up`. B starts at zero, so a new adapter changes nothing, and the reference policy needs no second
model. W does not change, so weight sync moves only A and B.

PEFT creates the matrices, on the modules of `lora.targets`. The general path runs PEFT's layers.
The fast path hands the matrices to its kernels as `LoraWeights`. Neither merges them to compute,
because a small update would round away in bfloat16.

With `lora.merge`, the adapter is added into W at intervals and started again, so that the total
change can exceed the rank. `lora.rank = 0` trains every weight, with no adapter.
"""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor

from covey.config.settings import LoraSettings
from covey.errors import InputError, suggest
from covey.models.hub import explained
from covey.models.source import PlainModel
from covey.seeds import derive

PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."


def with_new_adapter(model: Any, lora: LoraSettings, seed: int, commit: str | None = None) -> Any:
    """Wrap the model with a new, seeded adapter. A saved adapter names `commit` as its base's."""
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
    """Wrap the model with a frozen adapter from a folder or the hub."""
    with explained(adapter, "adapters"), warnings.catch_warnings():
        # PEFT would only warn, and go on with an adapter that is partly blank.
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(model, adapter, revision=commit, torch_device="cpu")


def merged(model: Any) -> Any:
    """Add a `PeftModel`'s adapter into its weights, and return the model without the adapter."""
    base = model.get_base_model()
    if (output := base.get_output_embeddings()) is not None:
        ends = (base.get_input_embeddings(), output)
        inner = [getattr(end, "base_layer", end) for end in ends]
        if any(isinstance(end, LoraLayer) for end in ends) and inner[0].weight is inner[1].weight:
            # The adapter changed only one use of a tied weight, so the two are untied.
            inner[1].weight = torch.nn.Parameter(inner[1].weight.detach().clone(), False)
            base.config.tie_word_embeddings = False
    return model.merge_and_unload()


def merge_and_restart(model: Any, weights: dict[str, Tensor], seed: int, step: int) -> None:
    """Add the adapter into the base weights, and reinitialise it (`lora.merge`).

    `weights` holds the merged base weights by layer, and is updated in place. They are float32 on
    the CPU, so that what the model's dtype rounds away in one merge still counts in the next.
    """
    with torch.no_grad(), seeded(seed, step):
        for name, layer in lora_layers(model).items():
            before = weights.get(name, layer.base_layer.weight).to("cpu", torch.float32)
            weights[name] = before + layer.get_delta_weight("default").cpu()
            down = layer.lora_A["default"].weight
            down.copy_(torch.nn.init.kaiming_uniform_(torch.empty(down.shape), a=5**0.5))
            layer.lora_B["default"].weight.zero_()
    set_base_weights(model, weights)


def check_mergeable(model: Any) -> None:
    """Refuse `lora.merge` unless every adapted module is an inner linear layer."""
    output = unwrap(model).get_output_embeddings()
    for name, layer in lora_layers(model).items():
        if type(layer) is not LoraLinear or layer is output:
            raise InputError(
                f"lora.merge works on a model's inner linear layers, and {name} is none. "
                "Leave it out of lora.targets."
            )


def set_base_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Replace the frozen weights of the named LoRA layers."""
    layers = lora_layers(model)
    for name, tensor in weights.items():
        weight = layers[name].base_layer.weight
        weight.data = tensor.to(weight.device, weight.dtype, copy=True)


def lora_layers(model: Any) -> dict[str, Any]:
    """The modules that have an adapter, by name."""
    modules = unwrap(model).named_modules()
    return {name: module for name, module in modules if isinstance(module, LoraLayer)}


def unwrap(model: Any) -> Any:
    """The `transformers` model inside any `PeftModel`, with its adapter layers still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


@contextmanager
def seeded(seed: int, merges: int) -> Iterator[None]:
    """Seed the initialisation of an adapter, leaving the caller's random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        path = (seed, "adapter", merges) if merges else (seed, "adapter")
        torch.default_generator.manual_seed(derive(*path))
        yield


def _check_targets(model: Any, targets: list[str]) -> None:
    """Refuse a target that names no module. PEFT ignores it as long as another one matches."""
    modules = dict(model.named_modules())
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            matrices = (n for n, p in model.named_parameters() if p.ndim == 2 and "." in n)
            known = {name.split(".")[-2] for name in matrices}
            raise InputError(f"lora.targets: no module is {target!r}. {suggest(target, known)}")


def to_peft_keys(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename an adapter's parameters from their names in a model to those in PEFT's file.

    `layer.lora_A.default.weight` becomes `base_model.model.layer.lora_A.weight`.
    """
    return {
        _PEFT_PREFIX + re.sub(r"(\.lora_\w+)\.default", r"\1", name): tensor
        for name, tensor in parameters.items()
    }


def from_peft_keys(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of PEFT's file to their names in a model: `to_peft_keys` reversed."""
    return {
        re.sub(r"(\.lora_\w+)", r"\1.default", name.removeprefix(_PEFT_PREFIX)): tensor
        for name, tensor in saved.items()
    }
