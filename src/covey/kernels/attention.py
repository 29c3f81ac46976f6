"""Attention over packed tokens: the reference implementation in PyTorch.

A layer passes its queries, keys and values as one tensor, qkv [T, heads + 2 kv_heads, head_dim],
and gets back [T, heads * head_dim]. A model whose values are narrower than its keys pads them.
Attention is causal, except within the ranges of `Branches.two_way`.
"""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from covey.kernels.prefix_tree import Branches
from covey.kernels.transfers import upload

_QUERIES_AT_ONCE = 1024
"""Bounds the size of a mask."""
_SCORES_AT_ONCE = 2**25
"""Bounds the size of the scores, where they have to be written out."""


@dataclass(frozen=True)
class AttentionSpec:
    """The sizes and options of one layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """The factor on each score, usually `head_dim ** -0.5`."""
    window: int = 0
    """A token attends only to this many of the latest tokens, itself included. 0 is no limit."""
    softcap: float = 0.0
    """If not 0, a scaled score s becomes `softcap * tanh(s / softcap)`."""

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the queries [T, heads, head_dim] and of the keys and values after them."""
        queries, kv = qkv.split([self.heads, 2 * self.kv_heads], dim=1)
        return queries, kv


class Attend(Protocol):
    """Attention for one pass. It is all that differs between training, prefill and decode."""

    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        """`sinks` [heads] are scores that join each head's softmax, and have no value."""


def attend_branches(
    queries: Tensor, kv: Tensor, branches: Branches, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Attend from each branch's queries [T, heads, head_dim] to the rows of `kv` on its path."""
    paths = kv.index_select(0, branches.paths).split(branches.path_sizes)
    outputs, done = [], 0
    for branch, path in zip(queries.split(branches.branch_sizes), paths, strict=True):
        end = len(path) - len(branch)
        for block in branch.split(_block_size(spec, sinks, len(path))):
            start = max(0, end + 1 - spec.window) if spec.window else 0
            end, done = end + len(block), done + len(block)
            stop, lookahead = end, None
            if branches.two_way:
                counts = branches.lookahead[done - len(block) : done]
                stop, lookahead = end + int(counts[-1]), upload(counts, kv.device)
            positions = torch.arange(start, stop, device=kv.device)
            mask = visible(positions[: end - start][-len(block) :], positions, spec, lookahead)
            attend = partial(masked_attention, mask=mask[None], spec=spec, sinks=sinks)
            if block.requires_grad and _needs_scores(spec, sinks):
                attend = partial(checkpoint, attend, use_reentrant=False)
            outputs.append(attend(block[None], path[None, start:stop])[0])
    return torch.cat(outputs)


def visible(
    query_positions: Tensor,
    key_positions: Tensor,
    spec: AttentionSpec,
    lookahead: Tensor | None = None,
) -> Tensor:
    """[queries, keys] bool: whether each query may attend to each key.

    `lookahead` [queries] is how many later keys each query sees, whatever the window.
    """
    distances = query_positions[:, None] - key_positions
    reached = distances >= (0 if lookahead is None else -lookahead[:, None])
    return reached & (distances < spec.window) if spec.window else reached


def masked_attention(
    queries: Tensor, kv: Tensor, mask: Tensor, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Attention for a batch, from queries [B, n, heads, head_dim] to [B, n, heads * head_dim].

    kv is [B, m, 2 kv_heads, head_dim], and mask is [B, n, m] bool.
    """
    # The heads that share a key become more queries of it, which every fused kernel can take.
    group, count = spec.heads // spec.kv_heads, queries.shape[1]
    queries = queries.transpose(1, 2).unflatten(1, (-1, group)).flatten(2, 3)
    keys, values = kv.transpose(1, 2).chunk(2, dim=1)
    mask = mask[:, None].repeat(1, 1, group, 1)
    if not _needs_scores(spec, sinks):
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=spec.scale
        )
    else:
        # A key bias can put scores in the thousands, where bfloat16 steps by 8 or more.
        scores = queries.float() @ keys.float().mT * spec.scale
        if spec.softcap:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        scores = scores.masked_fill(~mask, -torch.inf)
        log_mass = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            of_queries = sinks.float().repeat_interleave(count).view(spec.kv_heads, -1, 1)
            log_mass = torch.logaddexp(log_mass, of_queries)
        mixed = (scores - log_mass).exp().to(values.dtype) @ values
    return mixed.unflatten(2, (group, count)).permute(0, 3, 1, 2, 4).flatten(2)


def _block_size(spec: AttentionSpec, sinks: Tensor | None, path_size: int) -> int:
    """How many of a branch's queries attend at once."""
    size, keys = _QUERIES_AT_ONCE, path_size
    if spec.window:
        # In a block much longer than the window, nearly every score would be masked.
        size = min(size, max(spec.window, _QUERIES_AT_ONCE // 4))
        keys = min(keys, size + spec.window)
    if _needs_scores(spec, sinks):
        size = min(size, max(1, _SCORES_AT_ONCE // (spec.heads * keys)))
    return size


def _needs_scores(spec: AttentionSpec, sinks: Tensor | None) -> bool:
    """Whether the layer has an option that PyTorch's fused attention lacks."""
    return bool(spec.softcap) or sinks is not None
