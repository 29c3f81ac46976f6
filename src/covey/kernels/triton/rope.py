"""`Kernels.apply_rope` in Triton: QK-norm and rotary embeddings in one kernel.

A program holds some of a token's heads, as two [heads, head_dim / 2] halves that rotate together.
"""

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
from covey.kernels.triton.norm import ROWS_PER_SUM

BLOCK = 1024
"""How many pairs of values one program rotates."""


@triton.jit
def _load_halves(pointers: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple:
    first = tl.load(pointers, inside, other=0.0).to(tl.float32)
    return first, tl.load(pointers + HALF, inside, other=0.0).to(tl.float32)


@triton.jit
def _load_weights(
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    is_query: tl.tensor,
    pairs: tl.tensor,
    HALF: tl.constexpr,
) -> tuple:
    """The two halves of each head's norm weight."""
    query_first, query_second = _load_halves(query_norm_ptr + pairs, pairs < HALF, HALF)
    key_first, key_second = _load_halves(key_norm_ptr + pairs, pairs < HALF, HALF)
    return tl.where(is_query, query_first, key_first), tl.where(is_query, query_second, key_second)


@triton.jit
def _mean_over_head(products: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The mean over each head's values, from [heads, pairs] sums of a pair."""
    return tl.sum(products, 1, keep_dims=True) / (2 * HALF)


@triton.jit
def _rope(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    rotated_ptr: tl.tensor,
    eps: float,
    ALL_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (ALL_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    heads = (tl.program_id(0) % blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pairs = tl.arange(0, PAIR_BLOCK)[None, :]
    at = (row * ALL_HEADS + heads) * (2 * HALF) + pairs
    inside = (heads < ALL_HEADS) & (pairs < HALF)
    cos = tl.load(cos_ptr + row * HALF + pairs, pairs < HALF, other=0.0)
    sin = tl.load(sin_ptr + row * HALF + pairs, pairs < HALF, other=0.0)
    first, second = _load_halves(qkv_ptr + at, inside, HALF)
    x, y = first, second
    if query_norm_ptr is not None:
        is_query = heads < ALL_HEADS - 2 * KV_HEADS
        x_weight, y_weight = _load_weights(query_norm_ptr, key_norm_ptr, is_query, pairs, HALF)
        scale = tl.rsqrt(_mean_over_head(x * x + y * y, HALF) + eps)
        x, y = x * scale * x_weight, y * scale * y_weight
    is_value = heads >= ALL_HEADS - KV_HEADS
    tl.store(rotated_ptr + at, tl.where(is_value, first, x * cos - y * sin), inside)
    tl.store(rotated_ptr + at + HALF, tl.where(is_value, second, y * cos + x * sin), inside)


@triton.jit(do_not_specialize=["rows"])
def _rope_backward(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    rotated_grad_ptr: tl.tensor,
    qkv_grad_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    eps: float,
    rows: int,
    ROWS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (ALL_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    program = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(0) % blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pairs = tl.arange(0, PAIR_BLOCK)[None, :]
    is_query, is_value = heads < ALL_HEADS - 2 * KV_HEADS, heads >= ALL_HEADS - KV_HEADS
    x_sum = tl.zeros([HEAD_BLOCK, PAIR_BLOCK], tl.float32)
    y_sum = tl.zeros([HEAD_BLOCK, PAIR_BLOCK], tl.float32)
    if query_norm_ptr is not None:
        x_weight, y_weight = _load_weights(query_norm_ptr, key_norm_ptr, is_query, pairs, HALF)
    for step in range(ROWS):
        row = program // blocks * ROWS + step
        at = (row * ALL_HEADS + heads) * (2 * HALF) + pairs
        in_row = (pairs < HALF) & (row < rows)
        inside = in_row & (heads < ALL_HEADS)
        cos = tl.load(cos_ptr + row * HALF + pairs, in_row, other=0.0)
        sin = tl.load(sin_ptr + row * HALF + pairs, in_row, other=0.0)
        first, second = _load_halves(rotated_grad_ptr + at, inside, HALF)
        x_grad, y_grad = first * cos + second * sin, second * cos - first * sin
        if query_norm_ptr is not None:
            is_normed = in_row & ~is_value
            x, y = _load_halves(qkv_ptr + at, is_normed, HALF)
            scale = tl.rsqrt(_mean_over_head(x * x + y * y, HALF) + eps)
            x, y = tl.where(is_normed, x * scale, 0.0), tl.where(is_normed, y * scale, 0.0)
            x_sum, y_sum = x_sum + x * x_grad, y_sum + y * y_grad
            x_grad, y_grad = x_grad * x_weight, y_grad * y_weight
            along = _mean_over_head(x * x_grad + y * y_grad, HALF)
            x_grad, y_grad = (x_grad - x * along) * scale, (y_grad - y * along) * scale
        tl.store(qkv_grad_ptr + at, tl.where(is_value, first, x_grad), inside)
        tl.store(qkv_grad_ptr + at + HALF, tl.where(is_value, second, y_grad), inside)
    if weight_sums_ptr is not None:
        for norm in tl.static_range(2):
            uses_norm = is_query if norm == 0 else ~is_query
            sums_ptr = weight_sums_ptr + (program * 2 + norm) * (2 * HALF) + pairs
            x_total = tl.sum(tl.where(uses_norm, x_sum, 0.0), 0, keep_dims=True)
            y_total = tl.sum(tl.where(uses_norm, y_sum, 0.0), 0, keep_dims=True)
            tl.store(sums_ptr, x_total, pairs < HALF)
            tl.store(sums_ptr + HALF, y_total, pairs < HALF)


def _tiling(all_heads: int, kv_heads: int, head_dim: int) -> tuple[int, int, tuple[int, ...]]:
    """The programs for each token, their warps, and the sizes that end both kernels' arguments."""
    pair_block = power_of_2(head_dim // 2)
    head_block = min(max(BLOCK // pair_block, 1), power_of_2(all_heads))
    sizes = all_heads, kv_heads, head_dim // 2, head_block, pair_block
    return ceil_div(all_heads, head_block), warps_for(head_block * pair_block), sizes


class _Rope(torch.autograd.Function):
    """Keeps qkv for the backward pass only if there are norms. A rotation alone needs no input."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_heads: int,
        eps: float,
        *norms: Tensor,
    ) -> Tensor:
        rows, all_heads, head_dim = qkv.shape
        if head_dim % 2 or not 0 <= 2 * kv_heads <= all_heads:
            raise ValueError(f"Cannot rotate {tuple(qkv.shape)} with {kv_heads} key-value heads.")
        for angles in cos, sin:
            require_shape(angles, rows, head_dim // 2)
        for norm in norms:
            require_shape(norm, head_dim)
        qkv, cos, sin = dense(qkv), dense(cos.float()), dense(sin.float())
        weights = [dense(norm.float()) for norm in norms] or (None, None)
        rotated = torch.empty_like(qkv)
        blocks, warps, sizes = ctx.tiling = _tiling(all_heads, kv_heads, head_dim)
        _rope[(rows * blocks,)](qkv, cos, sin, *weights, rotated, eps, *sizes, num_warps=warps)
        ctx.eps, ctx.norm_count = eps, len(norms)
        ctx.save_for_backward(qkv if norms else None, cos, sin, *weights)
        return rotated

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rotated_grad: Tensor) -> Gradients:
        (rows, _, head_dim), (blocks, warps, sizes) = rotated_grad.shape, ctx.tiling
        trained = any(ctx.needs_input_grad[5:])
        rows_per_program = ROWS_PER_SUM if trained else 1
        programs = ceil_div(rows, rows_per_program) * blocks
        rotated_grad = dense(rotated_grad)
        grad = torch.empty_like(rotated_grad)
        sums = grad.new_empty(programs, 2, head_dim, dtype=torch.float32) if trained else None
        tensors = *ctx.saved_tensors, rotated_grad, grad, sums
        _rope_backward[(programs,)](
            *tensors, ctx.eps, rows, rows_per_program, *sizes, num_warps=warps
        )
        norm_grads = [None] * ctx.norm_count if sums is None else sums.sum(0).unbind()
        return grad, None, None, None, None, *norm_grads


def _reference(
    qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, eps: float, *norms: Tensor
) -> Tensor:
    qk_norms = (norms[0], norms[1]) if norms else None
    return Kernels().apply_rope(qkv, cos, sin, kv_heads, qk_norms, eps)


def _example(
    rng: torch.Generator,
    dtype: torch.dtype,
    all_heads: int,
    kv_heads: int,
    head_dim: int,
    *norms_trained: bool,
) -> tuple:
    rows = ROWS_PER_SUM + 3 if any(norms_trained) else 3
    qkv = torch.randn(rows, all_heads, head_dim, generator=rng).to(dtype).requires_grad_()
    angles = 3 * torch.randn(rows, head_dim // 2, generator=rng)
    norms = [torch.randn(head_dim, generator=rng).requires_grad_(flag) for flag in norms_trained]
    return qkv, angles.cos(), angles.sin(), kv_heads, 0.1, *norms


ROPE = Twin("apply_rope", _Rope.apply, _reference, _example)
