"""`Kernels.add_norm` in Triton: the residual's addition and RMS norm, a row to a program."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.native.library import require_shape
from covey.kernels.reference import Kernels
from covey.kernels.triton.checks import Twin
from covey.kernels.triton.launch import Gradients, ceil_div, dense, power_of_2, warps_for

ROWS_PER_SUM = 16
"""How many rows a program sums a trained weight's gradient over. PyTorch adds up those sums."""


@triton.jit
def _load_weight(weight_ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The backward pass divides by the weight, so a zero becomes merely negligible."""
    weight = tl.load(weight_ptr + columns, columns < WIDTH, other=1.0).to(tl.float32)
    return tl.where(tl.abs(weight) < 1e-18, 1e-18, weight)


@triton.jit
def _add_norm(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    total_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    at, inside = row * WIDTH + columns, columns < WIDTH
    weight = _load_weight(weight_ptr, columns, WIDTH)
    total = tl.load(residual_ptr + at, inside, other=0.0)
    total += tl.load(update_ptr + at, inside, other=0.0).to(tl.float32)
    tl.store(total_ptr + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(normed_ptr + at, total * scale * weight, inside)
    tl.store(scales_ptr + row, scale)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    normed_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    total_grad_ptr: tl.tensor,
    normed_grad_ptr: tl.tensor,
    residual_grad_ptr: tl.tensor,
    update_grad_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    weight = _load_weight(weight_ptr, columns, WIDTH)
    weight_sum = tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = program * ROWS + step
        at, inside = row * WIDTH + columns, (columns < WIDTH) & (row < rows)
        normed = tl.load(normed_ptr + at, inside, other=0.0).to(tl.float32)
        normed_grad = tl.load(normed_grad_ptr + at, inside, other=0.0).to(tl.float32)
        total_grad = tl.load(total_grad_ptr + at, inside, other=0.0)
        scale = tl.load(scales_ptr + row, row < rows, other=0.0)
        unit = normed / weight
        along = tl.sum(normed * normed_grad) / WIDTH
        grad = (normed_grad * weight - unit * along) * scale + total_grad
        tl.store(residual_grad_ptr + at, grad, inside)
        tl.store(update_grad_ptr + at, grad, inside)
        weight_sum += unit * normed_grad
    if weight_sums_ptr is not None:
        tl.store(weight_sums_ptr + program * WIDTH + columns, weight_sum, columns < WIDTH)


class _AddNorm(torch.autograd.Function):
    """The backward pass works from the norm's output, which the next product keeps anyway."""

    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows, width = residual.shape
        require_shape(update, rows, width)
        require_shape(weight, width)
        residual, update, weight = dense(residual.float()), dense(update), dense(weight.float())
        total, normed = torch.empty_like(residual), torch.empty_like(update)
        scales, block = residual.new_empty(rows), power_of_2(width)
        tensors = residual, update, weight, total, normed, scales
        _add_norm[(rows,)](*tensors, eps, width, block, num_warps=warps_for(block))
        ctx.save_for_backward(normed, scales, weight)
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor, normed_grad: Tensor) -> Gradients:
        normed, scales, weight = ctx.saved_tensors
        (rows, width), trained = normed.shape, ctx.needs_input_grad[2]
        rows_per_program = ROWS_PER_SUM if trained else 1
        programs, block = ceil_div(rows, rows_per_program), power_of_2(width)
        grads = dense(total_grad), dense(normed_grad)
        results = torch.empty_like(grads[0]), torch.empty_like(grads[1])
        sums = weight.new_empty(programs, width) if trained else None
        tensors = normed, scales, weight, *grads, *results, sums
        _add_norm_backward[(programs,)](
            *tensors, rows, width, block, rows_per_program, num_warps=warps_for(block)
        )
        return *results, None if sums is None else sums.sum(0), None


def _example(rng: torch.Generator, dtype: torch.dtype, width: int, trained: bool) -> tuple:
    residual, update = torch.randn(2, ROWS_PER_SUM + 3, width, generator=rng)
    weight = torch.randn(width, generator=rng).requires_grad_(trained)
    return residual.requires_grad_(), update.to(dtype).requires_grad_(), weight, 0.1


ADD_NORM = Twin("add_norm", _AddNorm.apply, Kernels().add_norm, _example)
