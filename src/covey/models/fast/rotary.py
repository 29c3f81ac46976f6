"""Examine a model's rotary position embeddings (RoPE), while it is being traced."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from covey.kernels.reference import Kernels

APPLY_ROPE = "apply_rotary_pos_emb"
"""What each model's file calls the function that rotates queries and keys."""


def depends_on_length(
    embed: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], longest: int
) -> bool:
    """Whether a rotary embedding's values at some positions depend on the batch's farthest one.

    "dynamic" and "longrope" embeddings change all their frequencies past a certain length.
    """
    positions = [x for x in (*args, *kwargs.values()) if _is_positions(x)]
    if not positions:
        return False

    def with_far_end(x: Any) -> Any:
        if not _is_positions(x):
            return x
        return torch.cat([x[..., :-1], torch.full_like(x[..., -1:], longest - 1)], dim=-1)

    near = embed(*args, **kwargs)
    far = embed(*map(with_far_end, args), **{name: with_far_end(x) for name, x in kwargs.items()})
    near, far = (output if isinstance(output, Tensor) else output[0] for output in (near, far))
    count = positions[0].shape[-1]
    axis = near.shape.index(count)
    return not torch.equal(near.narrow(axis, 0, count - 1), far.narrow(axis, 0, count - 1))


def is_usual_rotation(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether this call of a model's `APPLY_ROPE` does what `Kernels.apply_rope` does."""
    if len(args) != 4 or not all(isinstance(x, Tensor) for x in args):
        return False
    query, key, cos, sin = args
    return (
        cos.shape == sin.shape == (1, *query.shape[2:]) == (1, *key.shape[2:])
        and all(torch.equal(*each.chunk(2, dim=-1)) for each in (cos, sin))
        and _rotates_halves(function, cos.shape[2])
    )


@cache
def _rotates_halves(function: Callable[..., Any], head_dim: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(5, 3, head_dim, generator=generator)
    cos, sin = torch.randn(2, 5, head_dim // 2, generator=generator)
    expected = Kernels().apply_rope(qkv, cos, sin, kv_heads=1)[:, :2].transpose(0, 1)
    query, key, _ = qkv.transpose(0, 1)[:, None, None]
    found = torch.cat(function(query, key, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)), dim=1)[0]
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-5)


def _is_positions(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_floating_point()
