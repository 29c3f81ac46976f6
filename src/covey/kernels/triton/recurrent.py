"""`Kernels.convolve_step` and `Kernels.scan_step` in Triton: a hybrid model's decode step.

Each reads a running sequence's state once and writes it once, in place. A pool's address is read
on the device, so a CUDA graph still serves after the pool has grown or been allocated again.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.recurrent import NORM_EPS, Convolution, ScanInputs, StatePool
from covey.kernels.reference import Kernels
from covey.kernels.triton.checks import Twin
from covey.kernels.triton.launch import ceil_div, dense, power_of_2

CHANNELS = 512
"""How many of a convolution's channels one program takes."""
STATE_BLOCK = 4096
"""About how many values of a scan's state one program takes: some columns of every row."""

_NORM_EPS = tl.constexpr(NORM_EPS)


@triton.jit
def _source_and_target(
    address_ptr: tl.tensor, slots_ptr: tl.tensor, like_ptr: tl.tensor, SIZE: tl.constexpr
) -> tuple:
    """Pointers to the state that this program's sequence reads, and to the one that it writes."""
    pool_ptr = tl.multiple_of(tl.load(address_ptr).to(like_ptr.dtype), 16)
    source = tl.load(slots_ptr + tl.program_id(1))
    target = tl.load(slots_ptr + tl.num_programs(1) + tl.program_id(1))
    return pool_ptr + source * SIZE, pool_ptr + target * SIZE


@triton.jit
def _convolve_step(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    address_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    y_ptr: tl.tensor,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    source_ptr, target_ptr = _source_and_target(
        address_ptr, slots_ptr, x_ptr, (WIDTH - 1) * CHANNELS
    )
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    taps, inside = tl.arange(0, BLOCK_WIDTH)[:, None], channels < CHANNELS
    x = tl.load(x_ptr + tl.program_id(1) * CHANNELS + channels, inside, 0.0)
    history = tl.load(source_ptr + taps * CHANNELS + channels, (taps < WIDTH - 1) & inside, 0.0)
    window = tl.where(taps == WIDTH - 1, x[None, :], history)
    tl.debug_barrier()  # The history moves up a row, over what another thread may still be reading.
    kept = (taps > 0) & (taps < WIDTH) & inside
    tl.store(target_ptr + (taps - 1) * CHANNELS + channels, window, kept)
    weight = tl.load(weight_ptr + channels * WIDTH + taps, (taps < WIDTH) & inside, 0.0)
    y = tl.sum(window.to(tl.float32) * weight.to(tl.float32), 0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channels, inside, 0.0).to(tl.float32)
    if SILU:
        y *= tl.sigmoid(y)
    tl.store(y_ptr + tl.program_id(1) * CHANNELS + channels, y, inside)


@triton.jit
def _scan_step(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    address_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    DELTA_RULE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    head, rows = tl.program_id(0) // blocks, tl.arange(0, ROWS)
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    source_ptr, target_ptr = _source_and_target(
        address_ptr, slots_ptr, beta_ptr, HEADS * KEY_DIM * VALUE_DIM
    )
    block = (head * KEY_DIM + rows[:, None]) * VALUE_DIM + columns
    inside = (rows < KEY_DIM)[:, None] & (columns < VALUE_DIM)
    state = tl.load(source_ptr + block, inside, 0.0)

    at = tl.program_id(1) * HEADS + head
    key_at = (tl.program_id(1) * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + rows
    query = tl.load(queries_ptr + key_at, rows < KEY_DIM, 0.0).to(tl.float32)
    key = tl.load(keys_ptr + key_at, rows < KEY_DIM, 0.0).to(tl.float32)
    value = tl.load(values_ptr + at * VALUE_DIM + columns, columns < VALUE_DIM, 0.0).to(tl.float32)
    state *= tl.exp(tl.load(log_decay_ptr + at))
    if DELTA_RULE:
        query *= tl.rsqrt((tl.sum(query * query) + _NORM_EPS) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + _NORM_EPS)
        value -= tl.sum(key[:, None] * state, 0)
    state += key[:, None] * (tl.load(beta_ptr + at) * value)
    output = tl.sum(query[:, None] * state, 0)
    tl.store(target_ptr + block, state, inside)
    tl.store(outputs_ptr + at * VALUE_DIM + columns, output, columns < VALUE_DIM)


def convolve_step(x: Tensor, conv: Convolution, pool: StatePool, slots: Tensor) -> Tensor:
    (count, channels), y = x.shape, x.new_empty(x.shape)
    weights = dense(conv.weight), None if conv.bias is None else dense(conv.bias)
    sizes = channels, conv.width, CHANNELS, power_of_2(conv.width)
    _convolve_step[ceil_div(channels, CHANNELS), count](
        dense(x), *weights, pool.address, dense(slots), y, conv.silu, *sizes
    )
    return y


def scan_step(inputs: ScanInputs, pool: StatePool, slots: Tensor) -> Tensor:
    (count, key_heads, _), (heads, key_dim, value_dim) = inputs.keys.shape, inputs.state_shape
    rows, outputs = power_of_2(key_dim), inputs.values.new_empty(inputs.values.shape)
    columns = min(max(STATE_BLOCK // rows, 16), power_of_2(value_dim))
    tensors = *map(dense, inputs.tensors), pool.address, dense(slots), outputs
    _scan_step[heads * ceil_div(value_dim, columns), count](
        *tensors, inputs.delta_rule, key_heads, *inputs.state_shape, rows, columns
    )
    return outputs


def convolution_variant(x: Tensor, conv: Convolution) -> tuple:
    """What decides the kernel that Triton compiles."""
    bias = None if conv.bias is None else conv.bias.dtype
    return x.dtype, conv.weight.dtype, bias, *conv.weight.shape, conv.silu


def scan_variant(inputs: ScanInputs) -> tuple:
    return inputs.values.dtype, inputs.keys.shape[1], *inputs.state_shape, inputs.delta_rule


# Two sequences start from the prompt in slot 1, and one continues in its own slot.
_EXAMPLE_SLOTS = [[1, 1, 2], [4, 3, 2]]


def _convolution_example(
    rng: torch.Generator,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    channels: int,
    width: int,
    silu: bool,
) -> tuple:
    sizes = (5, width - 1, channels), (3, channels), (channels, width), (channels,)
    states, x, weight, bias = (torch.randn(size, generator=rng) for size in sizes)
    weights = weight.to(weight_dtype), None if bias_dtype is None else bias.to(bias_dtype)
    return states.to(dtype), x.to(dtype), *weights, silu


def _run_convolution(
    step: Callable[..., Tensor],
    states: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor]:
    slots = torch.tensor(_EXAMPLE_SLOTS, device=x.device)
    return step(x, Convolution(weight, bias, silu), StatePool(states), slots), states


def _scan_example(
    rng: torch.Generator,
    dtype: torch.dtype,
    key_heads: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    delta_rule: bool,
) -> tuple:
    states = torch.randn(5, heads, key_dim, value_dim, generator=rng)
    queries, keys = torch.randn(2, 3, key_heads, key_dim, generator=rng).to(dtype)
    values = torch.randn(3, heads, value_dim, generator=rng).to(dtype)
    decay, beta = torch.rand(2, 3, heads, generator=rng)
    return states, queries, keys, values, -decay, beta, delta_rule


def _run_scan(
    step: Callable[..., Tensor], states: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    slots = torch.tensor(_EXAMPLE_SLOTS, device=states.device)
    return step(ScanInputs._make(inputs), StatePool(states), slots), states


CONVOLVE_STEP = Twin(
    "convolution step",
    partial(_run_convolution, convolve_step),
    partial(_run_convolution, Kernels().convolve_step),
    _convolution_example,
)
SCAN_STEP = Twin(
    "scan step",
    partial(_run_scan, scan_step),
    partial(_run_scan, Kernels().scan_step),
    _scan_example,
)
