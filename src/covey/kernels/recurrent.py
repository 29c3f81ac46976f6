"""The two ways in which hybrid models mix tokens outside attention: the reference in PyTorch.

- A causal depthwise convolution, whose state is its last few inputs.
- A scan, whose state is a matrix for each head. Gated DeltaNet and Mamba 2 are both scans.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from covey.kernels.segments import Segments
from covey.kernels.transfers import upload

NORM_EPS = 1e-6
"""Added to a query's or key's squared length, before the delta rule divides by the root of it."""

_CHUNK_TOKENS = 64


class Convolution(NamedTuple):
    """The weights of a causal depthwise convolution, and whether SiLU follows it."""

    weight: Tensor
    """[channels, width], oldest token first."""
    bias: Tensor | None
    silu: bool

    @property
    def width(self) -> int:
        return self.weight.shape[1]


class ScanInputs(NamedTuple):
    """The inputs of a linear recurrence. For each token, a head's state S [key_dim, value_dim] does

        S = exp(log_decay) * S
        S = S + outer(key, beta * (value - key @ S))
        output = query @ S

    That is the gated delta rule, which first scales the key to length 1, and the query to length
    `key_dim ** -0.5`. Without `delta_rule` nothing is scaled and `key @ S` is not subtracted, which
    is Mamba 2: its C is the query, B the key, x the value, and the time step is beta.
    """

    queries: Tensor
    """[T, key_heads, key_dim]. Each serves `heads / key_heads` consecutive heads."""
    keys: Tensor
    values: Tensor
    """[T, heads, value_dim]."""
    log_decay: Tensor
    """[T, heads] float32, at most 0."""
    beta: Tensor
    """[T, heads] float32."""
    delta_rule: bool

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.values.shape[1], self.keys.shape[2], self.values.shape[2]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self[:5]

    def of(self, tokens: slice) -> "ScanInputs":
        """The inputs of some of the tokens."""
        queries, keys, values, log_decay, beta = (x[tokens] for x in self.tensors)
        return ScanInputs(queries, keys, values, log_decay, beta, self.delta_rule)


class StatePool:
    """One convolution's or one scan's state in each slot."""

    def __init__(self, states: Tensor) -> None:
        self.states = states
        """[slots, width - 1, channels], or [slots, heads, key_dim, value_dim] float32."""
        self.address = upload(torch.tensor([states.data_ptr()]), states.device)
        """Where `states` is now. A CUDA graph reads this, so the states may move between runs."""

    def resize(self, slots: int) -> None:
        old, kept = self.states, min(slots, len(self.states))
        self.states = old.new_empty(slots, *old.shape[1:])
        self.states[:kept] = old[:kept]
        self.states[kept:1] = 0  # Padding rows read slot 0 before anything is written there.
        self.address.copy_(upload(torch.tensor([self.states.data_ptr()]), old.device))


def convolve(x: Tensor, taps: Tensor, conv: Convolution) -> Tensor:
    """See `Kernels.convolve`."""
    padded, weight = functional.pad(x, (0, 0, 1, 0)), conv.weight.float()
    y = weight.new_zeros(()) if conv.bias is None else conv.bias.float()
    for rows, factors in zip((taps + 1).T, weight.T, strict=True):
        y = torch.addcmul(y, padded.index_select(0, rows), factors)
    return (functional.silu(y) if conv.silu else y).to(x.dtype)


def scan_step(inputs: ScanInputs, states: Tensor) -> tuple[Tensor, Tensor]:
    """Advance states [B, heads, key_dim, value_dim] by a token. Return the outputs and states."""
    queries, keys, values, log_decay, beta = (x[..., None, :] for x in _grouped(inputs))
    states = states.unflatten(1, values.shape[1:3]) * log_decay.exp()
    if inputs.delta_rule:
        values = values - keys @ states
    states = states.addcmul_(keys.mT, beta * values)
    return (queries @ states).view_as(inputs.values).to(inputs.values.dtype), states.flatten(1, 2)


def scan(inputs: ScanInputs, segments: Segments, states: Tensor | None) -> Tensor:
    """See `Kernels.scan`.

    Within a chunk of tokens the recurrence is a few matrix products. Only the states pass from
    chunk to chunk, and all the chunks at one depth of the tree are one batch.
    """
    chunks = segments.chunked(_CHUNK_TOKENS)
    tokens, places = chunks.layout

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, key_heads, group, tokens, size]. A token of zeros leaves a state as it is."""
        padded = functional.pad(x, (0, 0) * 3 + (0, 1))
        return padded.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).movedim(1, 3)

    queries, keys, values, log_decay, beta = map(in_chunks, _grouped(inputs))
    total = log_decay.cumsum(3)
    later = torch.ones(chunks.size, chunks.size, dtype=torch.bool, device=total.device).triu(1)
    decay_between = (total - total.mT).masked_fill(later, -torch.inf).exp()
    if inputs.delta_rule:
        # What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
        overlaps = beta * decay_between * (keys @ keys.mT)
        strengths = torch.linalg.solve_triangular(
            overlaps, beta[..., 0].diag_embed(), upper=False, unitriangular=True
        )
    else:
        strengths = beta

    sizes = [len(level.segments) for level in chunks.levels]
    parts = queries, keys, values, strengths, total.exp(), decay_between[..., -1:, :].mT
    by_level = zip(chunks.levels, *(part.split(sizes) for part in parts), strict=True)
    if states is None:
        state = values.new_zeros(sizes[0], *inputs.state_shape)
    else:
        state = states[chunks.levels[0].segments]
    state, reads, writes = state.unflatten(1, values.shape[1:3]), list[Tensor](), []
    for level, query, key, value, strength, decay_from_start, decay_to_end in by_level:
        if reads:
            state = state.index_select(0, level.parents)
        reads.append(decay_from_start * (query @ state))
        if inputs.delta_rule:
            writes.append(strength @ (value - decay_from_start * (key @ state)))
        else:
            writes.append(strength * value)
        state = decay_from_start[..., -1:, :] * state + key.mT @ (decay_to_end * writes[-1])
        if states is not None:
            states[level.segments] = state.flatten(1, 2)
    outputs = torch.cat(reads) + (decay_between * (queries @ keys.mT)) @ torch.cat(writes)
    outputs = outputs.to(inputs.values.dtype).movedim(3, 1).flatten(2, 3).flatten(0, 1)
    return outputs.index_select(0, places)


def _grouped(inputs: ScanInputs) -> list[Tensor]:
    """The five tensors in float32, scaled, as [T, key_heads, heads of each or 1, size]."""
    queries, keys = inputs.queries.float(), inputs.keys.float()
    if inputs.delta_rule:
        queries, keys = _unit(queries) * keys.shape[2] ** -0.5, _unit(keys)
    of_heads = inputs.values.float(), inputs.log_decay[..., None], inputs.beta[..., None]
    return [x.unflatten(1, (keys.shape[1], -1)) for x in (queries, keys, *of_heads)]


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
