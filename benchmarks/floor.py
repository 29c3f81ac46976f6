"""The least time that a step can take on this machine, by its arithmetic and its reads."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from covey import kernels

_SECONDS = 0.4

Lengths = Sequence[tuple[int, Sequence[int]]]
"""For each group, the length of its prompt and those of its replies."""


class Limits(NamedTuple):
    """The most that a device does in a second."""

    bandwidth: float
    """Bytes read or written."""
    flops: float


def active_weights(config: Any) -> tuple[int, int]:
    """How many weights a token is multiplied by: in the layers, and in the output layer.

    Of a mixture's experts, only those that a token is routed to count.
    """
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = 0
    for name, weight in model.base_model.layers.named_parameters():
        if weight.ndim == 2:
            layers += weight.numel()
        elif weight.ndim == 3 and ".experts." in name:
            layers += weight[0].numel() * config.num_experts_per_tok
    return layers, model.get_output_embeddings().weight.numel()


def operations(config: Any, distinct: int, sampled: int) -> int:
    """A forward pass to sample; a forward and a backward pass, with no weight gradients, to learn.

    The layers see each of the `distinct` tokens, and the output layer only the `sampled`.
    """
    layers, output = active_weights(config)
    return int(3 * 2 * (layers * distinct + output * sampled))


def kv_bytes(config: Any, itemsize: int) -> int:
    """The size of one token's keys and values, over all the layers."""
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * itemsize


def sampling_seconds(config: Any, groups: Lengths, itemsize: int, limits: Limits) -> float:
    """The least time to sample these replies, all at once.

    The prompts are bound by arithmetic. Each decode step then takes the longer of its arithmetic
    and of reading the weights and the live keys and values, with a group's prompt read once.
    """
    layers, output = active_weights(config)
    longest = max(length for _, replies in groups for length in replies)
    # A reply's first token comes from the prompt. Decode step n feeds its nth, and gives the next.
    fed = torch.arange(1, longest, dtype=torch.float64)
    rows, live_tokens = torch.zeros_like(fed), torch.zeros_like(fed)
    for prompt, replies in groups:
        running = (torch.tensor(replies)[:, None] > fed).sum(0)
        rows += running
        live_tokens += running * fed + prompt * (running > 0)
    read = (layers + output) * itemsize + live_tokens * kv_bytes(config, itemsize)
    decode = torch.maximum(read / limits.bandwidth, 2 * (layers + output) * rows / limits.flops)
    prefill = 2 * layers * sum(prompt for prompt, _ in groups) / limits.flops
    return prefill + float(decode.sum())


def learning_seconds(config: Any, groups: Lengths, limits: Limits) -> float:
    """The least time for the forward and backward products, and for attention, on these groups."""
    distinct = sampled = attended = 0
    for prompt, replies in groups:
        distinct += prompt + sum(replies) - len(replies)
        sampled += sum(replies)
        attended += prompt * (prompt + 1) // 2
        attended += sum((n - 1) * prompt + (n - 1) * n // 2 for n in replies)
    width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    # For each pair of tokens, attention has two products forward and four backward.
    attention = 6 * 2 * width * attended
    return (operations(config, distinct, sampled) * 2 / 3 + attention) / limits.flops


@torch.no_grad()
def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    """Time large copies and large products, several in a row so that launches count little."""
    side, rows, repeats = (512, 2**13, 1) if device.type == "cpu" else (8192, 2**17, 4)
    source = torch.randn(rows, side, device=device, dtype=dtype)
    target, square = torch.empty_like(source), source[:side]
    copy = _fastest(lambda: [target.copy_(source) for _ in range(repeats)][-1])
    product = _fastest(lambda: [square @ square for _ in range(repeats)][-1])
    return Limits(repeats * 2 * source.nbytes / copy, repeats * 2 * side**3 / product)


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
