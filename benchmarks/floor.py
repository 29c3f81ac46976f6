"""The least time that a step's products with the frozen weights can take on this machine."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from covey import kernels

_SECONDS = 0.4


def operations(config: Any, distinct: int, sampled: int) -> int:
    """A forward pass to sample; a forward and a backward pass, with no weight gradients, to learn.

    The layers see each of the `distinct` tokens, and the output layer only the `sampled`.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    linear = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    output = model.get_output_embeddings().weight.numel()
    return int(3 * 2 * ((linear - output) * distinct + output * sampled))


@torch.no_grad()
def matrix_rates(config: Any, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Operations a second in a product of the model's MLP's shape, by each library at hand."""
    tokens = 1024 if device.type == "cpu" else 16384
    x = torch.randn(tokens, config.hidden_size).to(device, dtype)
    weight = torch.randn(config.intermediate_size, config.hidden_size).to(device, dtype)
    products: dict[str, Callable[[], Tensor]] = {
        "PyTorch": partial(torch.nn.functional.linear, x, weight),
        "covey": partial(kernels.choose(device, dtype).linear(weight, None), x),
    }
    with suppress(AttributeError, RuntimeError):  # Only some CPUs and builds have it.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, tokens)
        prepacked = torch.ops.mkldnn._linear_pointwise
        products["oneDNN, prepacked"] = partial(prepacked, x, packed, None, "none", [], "")
    return {name: 2 * tokens * weight.numel() / _fastest(run) for name, run in products.items()}


def _fastest(product: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS:
        start = perf_counter()
        product()[0, 0].item()  # Waits for a GPU.
        times.append(perf_counter() - start)
    return min(times)
