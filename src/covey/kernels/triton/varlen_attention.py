"""Attention over a prefix tree or prefill chunks, as one call of PyTorch's FlashAttention.

Each branch is one sequence of a variable-length batch, whose keys are gathered along its path. The
backward pass gathers them again, so a prompt is never kept once for each of its branches.

Two-way attention takes a second call, for `Branches.later_keys`, and the two softmaxes are joined.

This calls the two operators behind `torch.nn.attention.varlen`, whose arguments differ between
releases, and which would save the gathered keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels import attention
from covey.kernels.attention import AttentionSpec
from covey.kernels.prefix_tree import Branches, PrefixTree, pack
from covey.kernels.reference import Kernels
from covey.kernels.triton.checks import Checks, Twin
from covey.kernels.triton.launch import Gradients, ceil_div, dense, warps_for

BLOCK = 1024

_REFERENCE = Kernels()


def attend_tree(
    checks: Checks, qkv: Tensor, tree: PrefixTree, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """`Kernels.attend`."""
    if _is_sound(checks, qkv, tree, spec, sinks):
        return _TreeAttention.apply(qkv, tree, spec, sinks)
    return _REFERENCE.attend(qkv, tree, spec, sinks)


def attend_branches(
    checks: Checks,
    queries: Tensor,
    kv: Tensor,
    branches: Branches,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """`attention.attend_branches`, without a gradient."""
    if _is_sound(checks, queries, branches, spec, sinks):
        return _forward(queries, kv, branches, spec, sinks)[0].flatten(1)
    return attention.attend_branches(queries, kv, branches, spec, sinks)


def _is_sound(
    checks: Checks, like: Tensor, branches: Branches, spec: AttentionSpec, sinks: Tensor | None
) -> bool:
    """Whether FlashAttention takes such a layer, and has passed its check."""
    if like.itemsize != 2 or spec.softcap or spec.head_dim % 8 or spec.head_dim > 256:
        return False
    variant = like.dtype, spec, sinks is not None, bool(branches.two_way)
    return checks.passes(TREE, variant, like.device)


def _layout(branches: Branches, spec: AttentionSpec) -> tuple[tuple, dict[str, Any]]:
    """The arguments that both operators take after their tensors, and their keyword arguments."""
    # With one query to a branch, FlashAttention would change to a layout meant for decoding.
    longest = max(2, *branches.branch_sizes), max(2, *branches.path_sizes)
    window = {"window_size_left": spec.window - 1 if spec.window else -1, "window_size_right": 0}
    dropout, causal = 0.0, True
    return (*branches.starts, *longest, dropout, causal), {"scale": spec.scale, **window}


def _forward(
    queries: Tensor, kv: Tensor, branches: Branches, spec: AttentionSpec, sinks: Tensor | None
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """The outputs [T, heads, head_dim], their log masses [heads, T], and the dropout's state."""
    keys, values = kv.index_select(0, branches.paths).chunk(2, dim=1)
    layout, options = _layout(branches, spec)
    outputs, log_masses, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
        queries, keys, values, *layout, False, **options
    )
    if branches.later_keys:
        rows, later = branches.later_keys
        added, added_masses, _ = _forward(queries[rows], kv, later, replace(spec, window=0), None)
        joined = torch.logaddexp(log_masses[:, rows], added_masses)
        shares = (added_masses - joined).exp().T[:, :, None]
        outputs[rows] = outputs[rows].float().lerp(added.float(), shares).to(outputs.dtype)
        log_masses[:, rows] = joined
    if sinks is not None:
        # The backward pass computes its weights from the log masses, so it needs no more than this.
        with_sinks = torch.logaddexp(log_masses, sinks.float()[:, None])
        outputs *= (log_masses - with_sinks).exp().T[:, :, None]
        log_masses = with_sinks
    return outputs, log_masses, (rng_state, unused)


def _backward(
    output_grads: Tensor,
    queries: Tensor,
    kv: Tensor,
    branches: Branches,
    spec: AttentionSpec,
    outputs: Tensor,
    log_masses: Tensor,
    state: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries and of the gathered keys and values, from one causal call.

    The outputs and log masses are those of the whole softmax, of which this call may be a part.
    """
    keys, values = kv.index_select(0, branches.paths).chunk(2, dim=1)
    layout, options = _layout(branches, spec)
    return torch.ops.aten._flash_attention_backward(
        output_grads, queries, keys, values, outputs, log_masses, *layout, *state, **options
    )


@triton.jit
def _sum_over_paths(
    query_grads_ptr: tl.tensor,
    key_grads_ptr: tl.tensor,
    value_grads_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    readers_ptr: tl.tensor,
    path_starts_ptr: tl.tensor,
    qkv_grads_ptr: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A block of one node's qkv gradient. Its key and value get the sum over the paths through it.

    That sum is in float32 and in a fixed order, which `index_add_` in bfloat16 is not.
    """
    node, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    grads = tl.load(query_grads_ptr + node * QUERIES + columns, columns < QUERIES, 0.0)
    grads = grads.to(tl.float32)
    if (tl.program_id(1) + 1) * BLOCK > QUERIES:
        of_keys, of_values = columns - QUERIES, columns - QUERIES - KEYS
        depth = tl.load(depths_ptr + node)
        for branch in range(tl.load(readers_ptr + 2 * node), tl.load(readers_ptr + 2 * node + 1)):
            row = (tl.load(path_starts_ptr + branch) + depth) * KEYS
            key = tl.load(key_grads_ptr + row + of_keys, (of_keys >= 0) & (of_values < 0), 0.0)
            is_value = (of_values >= 0) & (of_values < KEYS)
            value = tl.load(value_grads_ptr + row + of_values, is_value, 0.0)
            grads += key.to(tl.float32) + value.to(tl.float32)
    width: tl.constexpr = QUERIES + 2 * KEYS
    tl.store(qkv_grads_ptr + node * width + columns, grads, columns < width)


def sum_over_paths(grads: tuple[Tensor, ...], tree: PrefixTree, spec: AttentionSpec) -> Tensor:
    """The gradient of qkv, from those of the queries and of the gathered keys and values."""
    nodes, all_heads = len(grads[0]), spec.heads + 2 * spec.kv_heads
    qkv_grads = grads[0].new_empty(nodes, all_heads, spec.head_dim)
    _sum_over_paths[nodes, ceil_div(all_heads * spec.head_dim, BLOCK)](
        *map(dense, (*grads, tree.positions, tree.readers, tree.starts[1])),
        qkv_grads,
        spec.heads * spec.head_dim,
        spec.kv_heads * spec.head_dim,
        BLOCK,
        num_warps=warps_for(BLOCK),
    )
    return qkv_grads


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, tree: PrefixTree, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
        qkv = dense(qkv)
        outputs, log_masses, state = _forward(*spec.split(qkv), tree, spec, sinks)
        ctx.tree, ctx.spec = tree, spec
        ctx.save_for_backward(qkv, outputs, log_masses, sinks, *state)
        return outputs.flatten(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor) -> Gradients:
        (qkv, outputs, log_masses, sinks, *state), tree, spec = (
            ctx.saved_tensors,
            ctx.tree,
            ctx.spec,
        )
        output_grads = dense(output_grads).view_as(outputs)
        queries, kv = spec.split(qkv)
        grads = _backward(output_grads, queries, kv, tree, spec, outputs, log_masses, state)
        qkv_grads = sum_over_paths(grads, tree, spec)
        if tree.later_keys:
            (rows, later), unlimited = tree.later_keys, replace(spec, window=0)
            forward = outputs[rows], log_masses.index_select(1, rows), state
            grads = _backward(output_grads[rows], queries[rows], kv, later, unlimited, *forward)
            qkv_grads[rows, : spec.heads] += grads[0]
            qkv_grads[later.paths, spec.heads :] += torch.cat(grads[1:], dim=1)
        sink_grads = None
        if ctx.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - log_masses).exp()
            sink_grads = -(shares * (output_grads.float() * outputs).sum(-1).T).sum(1)
        return qkv_grads, None, None, sink_grads


# A long prompt, with branches that are long, short, and nested.
_EXAMPLE = [
    (*range(140), *range(200, 290)),
    (*range(140), 300),
    (*range(140), *range(200, 210), 400, 401),
    (7, 8, 9),
]
_EXAMPLE_TWO_WAY = (range(60, 135), range(160, 163))


def _example(
    rng: torch.Generator,
    dtype: torch.dtype,
    spec: AttentionSpec,
    has_sinks: bool,
    is_two_way: bool = False,
) -> tuple:
    """Queries, keys and values apart, so that each gradient is judged by its own typical size."""
    nodes = len(pack(_EXAMPLE, torch.device("cpu")).tokens)
    queries, keys, values = (
        torch.randn(nodes, heads, spec.head_dim, generator=rng)
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
    )
    queries /= 2 * spec.scale * spec.head_dim**0.5
    sinks = (3 + torch.randn(spec.heads, generator=rng)).requires_grad_() if has_sinks else None
    two_way = _EXAMPLE_TWO_WAY if is_two_way else ()
    return *(x.to(dtype).requires_grad_() for x in (queries, keys, values)), spec, sinks, two_way


def _attend_to_example(
    attend: Callable[..., Tensor],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
    two_way: Sequence[range],
) -> Tensor:
    """The example's outputs, weighted up by how many values each one averages.

    Unweighted, the first tokens' outputs and gradients are ten times the typical ones, and their
    rounding alone passes the tolerance. The weights are powers of 2, which add no rounding.
    """
    tree = replace(pack(_EXAMPLE, queries.device), two_way=two_way)
    outputs = attend(torch.cat([queries, keys, values], dim=1), tree, spec, sinks)
    counts = (tree.positions + 1).clamp(max=spec.window or len(outputs))
    return outputs * (0.75 * counts.log2()).round().exp2()[:, None].to(outputs.dtype)


TREE = Twin(
    "tree attention",
    partial(_attend_to_example, _TreeAttention.apply),
    partial(_attend_to_example, _REFERENCE.attend),
    _example,
)
