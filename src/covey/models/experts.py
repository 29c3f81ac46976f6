"""Find a mixture of experts' fused experts and routers, and say what LoRA and nf4 do with them.

`transformers` holds all of a layer's experts in one module, with a parameter [experts, ...] for
each product. Families differ only in the flags of its experts interface, such as `has_gate`.
"""

from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

_FLAGS = ("has_gate", "has_bias", "is_transposed")
_ROUTER_NAMES = ("gate", "router")


def without_adapters(module: Any) -> Any:
    """The module inside any adapters of its parameters. PEFT nests one wrapper for each."""
    return module.get_base_layer() if isinstance(module, ParamWrapper) else module


def adapters_of(module: Any) -> dict[str, Any]:
    """By the name of each adapted parameter of a module, its `ParamWrapper`."""
    if not isinstance(module, ParamWrapper):
        return {}
    return {module.parameter_name: module} | adapters_of(module.base_layer)


def find_experts(model: nn.Module) -> dict[str, Any]:
    """By name, each module of fused experts, or the outermost adapter that wraps it."""
    return {
        name: module
        for name, module in model.named_modules()
        if not name.endswith(".base_layer") and _has_interface(without_adapters(module))
    }


def product_names(experts: Any) -> tuple[str, str]:
    """The names of the weights of an experts module's first and second product."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def as_outputs_by_inputs(experts: Any, weight: Tensor) -> Tensor:
    """View one of the module's weights as [experts, outputs, inputs], or turn such a view back."""
    return weight.mT if experts.is_transposed else weight


def router_name(model: nn.Module, experts_name: str) -> str | None:
    """The name of the module beside these experts that scores them, if there is one."""
    block = experts_name.rpartition(".")[0]
    children = dict(model.get_submodule(block).named_children())
    return next((f"{block}.{key}" for key in _ROUTER_NAMES if key in children), None)


def routers(model: nn.Module) -> list[str]:
    """The names of the fused experts' routers."""
    return [router for name in find_experts(model) if (router := router_name(model, name))]


def expert_weights(model: nn.Module) -> Iterator[tuple[Any, nn.Parameter]]:
    """Every parameter that stacks experts' matrices, in any module, with its adapter or None."""
    for name, module in model.named_modules():
        base, adapters = without_adapters(module), adapters_of(module)
        if name.endswith(".base_layer") or "expert" not in name:
            continue
        products = product_names(base) if _has_interface(base) else ()
        for key, parameter in base.named_parameters(recurse=False):
            if key in products or parameter.ndim == 3:
                yield adapters.get(key), parameter


def _has_interface(module: Any) -> bool:
    """Whether a module follows the experts interface, and was not quantised for inference."""
    if not all(hasattr(module, flag) for flag in _FLAGS):
        return False
    weights = [module._parameters.get(name) for name in product_names(module)]
    return all(w is not None and (w.itemsize > 1 or hasattr(w, "quant_state")) for w in weights)
