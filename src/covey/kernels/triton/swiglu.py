"""`Kernels.swiglu` in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.native.library import require_shape
from covey.kernels.reference import Kernels
from covey.kernels.triton.checks import Twin
from covey.kernels.triton.launch import ceil_div, dense, warps_for

BLOCK = 1024
"""How many of a row's outputs one program computes."""


@triton.jit
def _locate(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's offsets in the output and in the gates, and which of them are in the row."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return row * WIDTH + columns, row * (2 * WIDTH) + columns, columns < WIDTH


@triton.jit
def _swiglu(
    gate_up_ptr: tl.tensor, y_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    y_at, gate_at, inside = _locate(WIDTH, BLOCK)
    gate = tl.load(gate_up_ptr + gate_at, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + gate_at + WIDTH, inside).to(tl.float32)
    tl.store(y_ptr + y_at, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _swiglu_backward(
    gate_up_ptr: tl.tensor,
    y_grad_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    y_at, gate_at, inside = _locate(WIDTH, BLOCK)
    gate = tl.load(gate_up_ptr + gate_at, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + gate_at + WIDTH, inside).to(tl.float32)
    opening = tl.sigmoid(gate)
    passed = tl.load(y_grad_ptr + y_at, inside).to(tl.float32) * opening
    tl.store(grad_ptr + gate_at, passed * up * (1 + gate * (1 - opening)), inside)
    tl.store(grad_ptr + gate_at + WIDTH, passed * gate, inside)


def _launch(kernel: Any, rows: int, width: int, *tensors: Tensor) -> None:
    kernel[(rows * ceil_div(width, BLOCK),)](*tensors, width, BLOCK, num_warps=warps_for(BLOCK))


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        require_shape(gate_up, rows, 2 * width)
        gate_up, y = dense(gate_up), gate_up.new_empty(rows, width)
        _launch(_swiglu, rows, width, gate_up, y)
        ctx.save_for_backward(gate_up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> Tensor:
        (gate_up,), (rows, width) = ctx.saved_tensors, y_grad.shape
        grad = torch.empty_like(gate_up)
        _launch(_swiglu_backward, rows, width, gate_up, dense(y_grad), grad)
        return grad


def _example(rng: torch.Generator, dtype: torch.dtype, width: int) -> tuple:
    return ((3 * torch.randn(3, 2 * width, generator=rng)).to(dtype).requires_grad_(),)


SWIGLU = Twin("swiglu", _SwiGLU.apply, Kernels().swiglu, _example)
