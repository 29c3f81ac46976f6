"""The key-value cache and the attention of one decoding step, in plain PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

_Times = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class KVCacheShape:
    """Places for `prompts` shared prompts, and for the own tokens of `rows` completions."""

    layers: int
    kv_heads: int
    head_dim: int
    prompts: int
    prompt_tokens: int
    seqs: int
    seq_tokens: int


@dataclass(frozen=True)
class DecodeSlots:
    """Where the R rows of a decoding step live in the cache. Each tensor is [R] int64."""

    slots: Tensor
    lengths: Tensor
    """Own tokens already cached, which is where this step's token goes."""
    prompt_slots: Tensor
    prompt_lengths: Tensor
    group_indices: Tensor
    """Numbers the rows that share a prompt, from 0."""
    width: int
    """More than any seat."""
    span: int
    """More than any length."""


class PrefillChunk(NamedTuple):
    """Consecutive tokens for one row's place, which already holds the `start` before them."""

    slot: int
    start: int
    tokens: int
    prompt_slot: int
    prompt_length: int

    @property
    def end(self) -> int:
        return self.start + self.tokens


class KVCache:
    """A prompt's keys and values are stored once, and all its rows attend to them as a block."""

    def __init__(self, shape: KVCacheShape, dtype: torch.dtype, device: torch.device) -> None:
        def zeros(slots: int, tokens: int) -> Tensor:
            size = (shape.layers, 2, slots, shape.kv_heads, tokens, shape.head_dim)
            return torch.zeros(size, dtype=dtype, device=device)

        self.shape = shape
        self._prompts = zeros(shape.prompts, shape.prompt_tokens)
        self._seqs = zeros(shape.seqs, shape.seq_tokens)

    def store_prompt(self, layer: int, slot: int, qkv: Tensor, nodes: Tensor) -> None:
        """Keep the keys and values at `nodes` of qkv [T, heads + 2 kv_heads, head_dim]."""
        kv = self._keys_and_values(qkv)[nodes]
        self._prompts[layer, :, slot, :, : len(nodes)] = kv.permute(1, 2, 0, 3)

    def attend(self, layer: int, qkv: Tensor, seqs: DecodeSlots) -> Tensor:
        """Store one new token per row, and attend from it to its prompt and its row.

        qkv is [R, heads + 2 kv_heads, head_dim]; the result is [R, heads * head_dim].
        """
        kv_heads, head_dim = self.shape.kv_heads, self.shape.head_dim
        self._seqs[layer][:, seqs.slots, :, seqs.lengths] = self._keys_and_values(qkv)
        queries = qkv[:, : -2 * kv_heads].unflatten(1, (kv_heads, -1))
        prompt_keys, prompt_values = self._prompts[layer]
        own_keys, own_values = self._seqs[layer, :, :, :, : seqs.span]

        def with_prompts(x: Tensor, cached: Tensor, times: _Times = torch.matmul) -> Tensor:
            block = x.new_zeros(len(cached), kv_heads, seqs.width, *x.shape[2:])
            block[seqs.prompt_slots, :, seqs.group_indices] = x
            product = times(block.flatten(2, 3), cached).unflatten(2, (seqs.width, -1))
            return product[seqs.prompt_slots, :, seqs.group_indices]

        def with_own(x: Tensor, cached: Tensor, times: _Times = torch.matmul) -> Tensor:
            # Moving the small operand to the cache's places spares a copy of the cache.
            spread = x.new_zeros(len(cached), *x.shape[1:]).index_copy_(0, seqs.slots, x)
            return times(spread, cached)[seqs.slots]

        def masked(scores: Tensor, lengths: Tensor) -> Tensor:
            unused = torch.arange(scores.shape[-1], device=scores.device) >= lengths[:, None]
            return scores.masked_fill_(unused[:, None, None], -torch.inf)

        scores = [
            masked(with_prompts(queries, prompt_keys.mT, _scores), seqs.prompt_lengths),
            masked(with_own(queries, own_keys.mT, _scores), seqs.lengths + 1),
        ]
        weights = (torch.cat(scores, dim=-1) * head_dim**-0.5).softmax(-1).to(qkv.dtype)
        on_prompt, on_own = weights.split([self.shape.prompt_tokens, seqs.span], dim=-1)
        return (with_prompts(on_prompt, prompt_values) + with_own(on_own, own_values)).flatten(1)

    def extend(self, layer: int, qkv: Tensor, chunks: Sequence[PrefillChunk]) -> Tensor:
        """As `attend`, for a run of tokens in each of some rows, one run after another in qkv."""
        outputs = []
        for chunk, own in zip(chunks, qkv.split([chunk.tokens for chunk in chunks]), strict=True):
            seq = self._seqs[layer, :, chunk.slot, :, : chunk.end]
            seq[:, :, chunk.start :] = self._keys_and_values(own).permute(1, 2, 0, 3)
            prompt = self._prompts[layer, :, chunk.prompt_slot, :, : chunk.prompt_length]
            keys, values = torch.cat([prompt, seq], dim=2).chunk(2)
            queries = own[:, : -2 * self.shape.kv_heads].transpose(0, 1)[None]
            causal = causal_lower_right(chunk.tokens, chunk.prompt_length + chunk.end)
            output = functional.scaled_dot_product_attention(
                queries, keys, values, causal, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).flatten(1)

    def _keys_and_values(self, qkv: Tensor) -> Tensor:
        """[T, 2, kv_heads, head_dim]."""
        return qkv[:, -2 * self.shape.kv_heads :].unflatten(1, (2, -1))


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32. A key bias can put scores in the thousands, where bfloat16 steps by 8 or more."""
    if not queries.is_cuda or queries.dtype == torch.float32:
        return queries.float() @ keys.float()
    scores = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1), out_dtype=torch.float32)
    return scores.unflatten(0, queries.shape[:2])
