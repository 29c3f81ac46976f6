"""LoRA: add an adapter to a model, merge it, and convert it to PEFT's format.

LoRA freezes a linear layer's weight W, and trains two small float32 matrices beside it:

    y = x W^T + (alpha / rank) x A^T B^T

A [rank, inputs] is `lora_A` in PEFT and `down` in the kernels. B [outputs, rank] is `lora_B` or
`up`. B starts at zero, so a new adapter changes nothing, and the reference policy needs no second
model. W does not change, so weight sync moves only A and B.

PEFT creates the matrices, on the modules of `lora.targets`. The general path runs PEFT's layers.
The fast path hands the matrices to its kernels as `LoraWeights`. Neither merges them to compute,
because a small update would round away in bfloat16.

Fused experts have an A and a B for each expert, in PEFT's `ParamWrapper`.

With `lora.merge`, the adapter is added into W at intervals and started again, so that the total
change can exceed the rank. `lora.rank = 0` trains every weight, with no adapter.
"""

import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from covey.config.settings import LoraSettings
from covey.errors import InputError, suggest
from covey.models import experts
from covey.models.dtensors import gathered, is_split, local_box, local_shard
from covey.models.source import PlainModel
from covey.seeds import derive

PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
ALL_LINEAR = "all-linear"
_PEFT_REFUSES_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Families whose Mamba kernels, in training mode, use `out_proj`'s weight without calling it."""


def with_new_adapter(
    model: Any,
    lora: LoraSettings,
    seed: int,
    commit: str | None = None,
    towers: Sequence[str] = (),
) -> Any:
    """Wrap the model with a new, seeded adapter.

    A multimodal model's `towers` get one only where a target spells out the tower's own name. A
    saved adapter names `commit` as its base's.
    """
    names = _target_names(lora)
    _check_targets(model, [name for name in names if name != ALL_LINEAR], towers)
    in_towers = _tower_layers(model, names, towers)
    frozen = [tower for tower in towers if not any(is_within(n, [tower]) for n in in_towers)]
    excluded = [rf"{re.escape(tower)}(\..*)?" for tower in frozen]
    if ALL_LINEAR in names:
        excluded += map(re.escape, unadaptable_layers(model))
    targets = _targets(model, lora, excluded, towers, in_towers)
    config = LoraConfig(
        # With no task, PEFT records the model's class, and its auto classes then load that one.
        task_type=None if towers or isinstance(model, PlainModel) else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=_alpha(lora),
        # It is saved with the adapter, whose targets, such as `q_proj`, a tower may have too.
        exclude_modules="|".join(excluded) or None,
        **targets,
    )
    with seeded(seed, 0), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it right by itself.
        try:
            adapted = get_peft_model(model, config, revision=commit)
        except ValueError as error:
            raise InputError(
                f"lora.targets: PEFT cannot adapt these modules. Name others, or set lora.rank = 0."
                f"\n  {str(error).splitlines()[0]}"
            ) from error
    if "target_parameters" in targets:
        # PEFT has shortened the names, and on loading would take `up_proj` to mean the experts too.
        adapted.peft_config["default"].target_modules = set(targets["target_modules"])
    return adapted


def _target_names(lora: LoraSettings) -> list[str]:
    return [lora.targets] if isinstance(lora.targets, str) else lora.targets


def _is_named(module_name: str, target: str) -> bool:
    return f".{module_name}".endswith(f".{target}")


def _names_a_tower(target: str, towers: Sequence[str]) -> bool:
    """Whether a target is a tower, such as `visual`, or a path through one: `visual.merger`."""
    return any(tower.rpartition(".")[2] in target.split(".") for tower in towers)


def _tower_layers(model: Any, targets: Sequence[str], towers: Sequence[str]) -> list[str]:
    """The linear layers within the towers, or the parts of towers, that the targets name."""
    targets = [target for target in targets if _names_a_tower(target, towers)]
    modules = dict(model.named_modules())
    parts = [name for name in modules if any(_is_named(name, target) for target in targets)]
    layers = [name for name, module in modules.items() if type(module) is torch.nn.Linear]
    for part in parts:
        if not any(is_within(layer, [part]) for layer in layers):
            raise InputError(f"lora.targets: {part} has no linear layer to adapt. Leave it out.")
    return [layer for layer in layers if is_within(layer, parts)]


def _targets(
    model: Any,
    lora: LoraSettings,
    excluded: Sequence[str],
    towers: Sequence[str],
    in_towers: Sequence[str],
) -> dict[str, Any]:
    """The arguments of `LoraConfig` that say what to adapt. `in_towers` are the towers' layers.

    With those, or with fused experts, they name every layer. PEFT reads `all-linear` and short
    names in its own way for each family: it skips the experts of some, and adapts others' routers.
    """
    fused, names = experts.find_experts(model), _target_names(lora)
    is_all = ALL_LINEAR in names
    names_experts = fused and (lora.experts != "peft" if is_all else "experts" in names)
    if not (names_experts or in_towers or (is_all and isinstance(lora.targets, list))):
        return {"target_modules": lora.targets}
    routers, output = experts.routers(model), model.get_output_embeddings()

    def is_target(name: str, module: Any) -> bool:
        if is_within(name, towers):
            return name in in_towers
        if name in fused or any(re.fullmatch(pattern, name) for pattern in excluded):
            return False
        is_linear = isinstance(module, torch.nn.Linear) and module is not output
        is_default = is_all and is_linear and not is_within(name, routers)
        return is_default or any(_is_named(name, target) for target in names)

    weights = {
        f"{name.rpartition('.')[2]}.{product}"
        for name, module in fused.items()
        for product in experts.product_names(module)
        if "experts" in names or (is_all and lora.experts)
    }
    # If an adapter is loaded and saved again, PEFT adds patterns that double a rank. These win.
    patterns = [f"({re.escape(weight)})" for weight in sorted(weights)]
    return {
        "target_modules": [n for n, module in model.named_modules() if is_target(n, module)],
        "target_parameters": sorted(weights) or None,
        "rank_pattern": dict.fromkeys(patterns, lora.rank),
        "alpha_pattern": dict.fromkeys(patterns, _alpha(lora)),
    }


def _alpha(lora: LoraSettings) -> Any:
    alpha = lora.alpha or lora.rank
    return int(alpha) if alpha == int(alpha) else alpha


def is_read_without_a_call(model: Any, name: str) -> bool:
    """Whether a linear layer's owner reads its weight itself, and never calls it.

    An adapter on such a layer would never act, and 4-bit codes would be read as numbers.
    """
    path, _, key = name.rpartition(".")
    owner = model.get_submodule(path)
    if key == "dt_proj" and hasattr(owner, "A_log"):  # A Mamba block.
        # Jamba and FalconMamba do call it once they are quantised.
        return model.config.model_type == "mamba" or not hasattr(model.config, "_is_quantized")
    return key == "classifier" and type(owner).__name__.endswith("Router")  # LongCat's.


def unadaptable_layers(model: Any) -> Iterator[str]:
    """The names of the linear layers that `all-linear` has to leave out."""
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear) or module is model.get_output_embeddings():
            continue
        refused = name.endswith(".out_proj") and model.config.model_type in _PEFT_REFUSES_OUT_PROJ
        if refused or is_read_without_a_call(model, name) or not _acts_as_linear(module):
            yield name


def _acts_as_linear(layer: Any) -> bool:
    """Whether a layer maps its inputs to its outputs. Some routers only inherit from `Linear`."""
    inherited = type(layer).forward is torch.nn.Linear.forward
    if inherited or type(layer.weight) is not torch.nn.Parameter:  # The latter is quantised.
        return True
    try:
        with torch.no_grad():
            output = layer(layer.weight.new_zeros(1, layer.in_features))
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False
    return isinstance(output, Tensor) and output.shape == (1, layer.out_features)


def merged(model: Any) -> Any:
    """Add a `PeftModel`'s adapter into its weights, and return the model without the adapter."""
    base = model.get_base_model()
    if base.get_output_embeddings() is None:
        return model.merge_and_unload()
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    inner = [getattr(end, "base_layer", end) for end in ends]
    if any(isinstance(end, BaseTunerLayer) for end in ends) and inner[0].weight is inner[1].weight:
        # The adapter changes each use of a tied weight in its own way, so the two are untied.
        inner[1].weight = torch.nn.Parameter(inner[1].weight.detach().clone(), False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        base = model.merge_and_unload()
    if base.get_input_embeddings().weight is not base.get_output_embeddings().weight:
        for config in (base.config, base.config.get_text_config()):
            config.tie_word_embeddings = False
    return base


def merge_and_restart(model: Any, weights: dict[str, Tensor], seed: int, step: int) -> None:
    """Add the adapter into the base weights, and reinitialise it (`lora.merge`).

    `weights` holds the merged base weights by layer, and is updated in place. They are in float32,
    so that what the model's dtype rounds away in one merge still counts in the next.
    """
    with seeded(seed, step):
        for name, layer in lora_layers(model).items():
            down, up = adapter_matrices(layer)
            weight = weights[name] = float32_copy(weights.get(name, base_weight(layer)))
            change = weight_change(layer, gathered(down), gathered(up), weight.shape)
            local_shard(weight).add_(change[local_box(weight)].to(weight.device))
            fresh = torch.nn.init.kaiming_uniform_(torch.empty(down.shape), a=5**0.5)
            local_shard(down).copy_(fresh[local_box(down)])
            local_shard(up).zero_()
    set_base_weights(model, weights)


def float32_copy(weight: Tensor) -> Tensor:
    """A copy of a base weight to merge into: on the CPU, unless ranks have split the weight."""
    if is_split(weight):
        return weight.detach().to(torch.float32, copy=True)
    return weight.detach().to("cpu", torch.float32, copy=True).contiguous()


def check_mergeable(model: Any) -> None:
    """Refuse `lora.merge` unless every adapted module is an inner linear layer, or experts."""
    output = unwrap(model).get_output_embeddings()
    for name, layer in lora_layers(model).items():
        if not isinstance(layer, LoraLinear | ParamWrapper) or layer is output:
            raise InputError(
                f"lora.merge works on a model's inner linear layers, and {name} is none. "
                "Leave it out of lora.targets."
            )


def set_base_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Replace the frozen weights of the named LoRA layers."""
    layers = lora_layers(model)
    for name, tensor in weights.items():
        weight = base_weight(layers[name])
        if is_split(weight):
            local_shard(weight).copy_(local_shard(tensor))
        else:
            weight.data = tensor.to(weight.device, weight.dtype, copy=True)


def base_weight(layer: Any) -> Any:
    """The frozen weight that a LoRA layer changes."""
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.base_layer.weight


def adapted_weights(model: Any) -> dict[str, Any]:
    """The modules that have an adapter, by the `base_name` of the weight that it changes."""
    return {weight_name(name, layer): layer for name, layer in lora_layers(model).items()}


def weight_name(name: str, layer: Any) -> str:
    """The `base_name` of the weight that the LoRA layer of this name changes."""
    return base_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}")


def base_name(name: str) -> str:
    """The name that a frozen tensor had before adapters wrapped its module."""
    return name.replace(".base_layer", "")


def adapter_matrices(layer: Any) -> tuple[Tensor, Tensor]:
    """A LoRA layer's A and B."""
    if "default" in layer.lora_embedding_A:
        return layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


def weight_change(layer: Any, down: Tensor, up: Tensor, shape: torch.Size) -> Tensor:
    """What a LoRA layer with the whole matrices A and B adds to its weight, in float32.

    PEFT's `get_delta_weight` reads the layer's own matrices, of which a rank may hold only a part.
    """
    down, up = down.detach().float(), up.detach().float()
    if isinstance(layer, ParamWrapper) and len(shape) == 3:
        count = shape[0]
        change = up.unflatten(1, (-1, count)).permute(2, 0, 1) @ down.unflatten(0, (count, -1))
        transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    else:
        change = up.flatten(1) @ down.flatten(1)
        transposed = "default" in layer.lora_embedding_A or getattr(layer, "fan_in_fan_out", False)
    return (change.mT if transposed else change).reshape(shape).mul_(layer.scaling["default"])


def ties_adapted_weight(model: Any) -> bool:
    """Whether an adapter changes one use of a weight that has several, so that merging unties."""
    uses = Counter(id(p) for _, p in unwrap(model).named_parameters(remove_duplicate=False))
    return any(uses[id(base_weight(layer))] > 1 for layer in lora_layers(model).values())


def lora_layers(model: Any) -> dict[str, Any]:
    """The modules that have an adapter, by name."""
    modules = unwrap(model).named_modules()
    return {name: module for name, module in modules if isinstance(module, LoraLayer)}


def unwrap(model: Any) -> Any:
    """The `transformers` model inside any `PeftModel`, with its adapter layers still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_within(name: str, modules: Iterable[str]) -> bool:
    """Whether a module's or a tensor's name is one of `modules`, or lies inside one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


@contextmanager
def seeded(seed: int, merges: int) -> Iterator[None]:
    """Seed the initialisation of an adapter, leaving the caller's random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        path = (seed, "adapter", merges) if merges else (seed, "adapter")
        torch.default_generator.manual_seed(derive(*path))
        yield


def _check_targets(model: Any, targets: list[str], towers: Sequence[str]) -> None:
    """Refuse a target that names no module. PEFT ignores it as long as another one matches."""
    modules = dict(model.named_modules())
    for target in targets:
        named = [name for name in modules if _is_named(name, target)]
        if not named:
            matrices = (n for n, p in model.named_parameters() if p.ndim == 2 and "." in n)
            known = {name.split(".")[-2] for name in matrices}
            known |= {tower.rpartition(".")[2] for tower in towers}
            raise InputError(f"lora.targets: no module is {target!r}. {suggest(target, known)}")
        if all(is_within(name, towers) for name in named) and not _names_a_tower(target, towers):
            logging.getLogger("covey").warning(
                "lora.targets: %s is in no text layer, so it gets no adapter. To train a tower, "
                "name the tower: %s.",
                target,
                ", ".join(tower.rpartition(".")[2] for tower in towers),
            )


def to_peft_keys(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename an adapter's parameters from their names in a model to those in PEFT's file.

    `layer.lora_A.default.weight` becomes `base_model.model.layer.lora_A.weight`.
    """
    return {
        PEFT_PREFIX + re.sub(r"(\.lora_\w+)\.default", r"\1", name): tensor
        for name, tensor in parameters.items()
    }


def from_peft_keys(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of PEFT's file to their names in a model: `to_peft_keys` reversed."""
    return {
        re.sub(r"(\.lora_\w+)", r"\1.default", name.removeprefix(PEFT_PREFIX)): tensor
        for name, tensor in saved.items()
    }
