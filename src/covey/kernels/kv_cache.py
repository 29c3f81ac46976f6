"""The KV cache, and attention over it while sampling: the reference implementation in PyTorch.

The cache keeps every layer's keys and values, so that a decode step computes only its new token. It
is allocated once, as two pools of fixed-size slots:

- A prompt slot holds a shared prefix: the prompt of a whole group, prefilled and stored once.
- A sequence slot holds all that follows the prefix in one episode: earlier turns, then this one.

A token attends to its prompt slot and to its sequence slot, under one softmax. `store_prompt` fills
a prompt slot, `attend` is a decode step, and `extend` appends many tokens, such as an environment's
reply.

The cache does no bookkeeping: callers pass slots and lengths, and a slot is reused by overwriting
it. `engine/memory.py` sizes the pools, and `engine/scheduler.py` assigns and evicts slots. New
weights get a new cache. `native/attention.py` is the same cache in C. Models on the general path
use `transformers`' cache instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

_Matmul = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class KVCacheShape:
    """The size of a KV cache: how many slots each pool has, and how many tokens a slot holds."""

    layers: int
    kv_heads: int
    head_dim: int
    prompts: int
    prompt_tokens: int
    seqs: int
    seq_tokens: int


@dataclass(frozen=True)
class DecodeSlots:
    """Where the B sequences of one decode step are in the KV cache. Each tensor is [B] int64."""

    slots: Tensor
    lengths: Tensor
    """The tokens already in each sequence slot, which is where this step's token goes."""
    prompt_slots: Tensor
    prompt_lengths: Tensor
    group_indices: Tensor
    """Each sequence's index among those that share its prompt."""
    width: int
    """An upper bound, exclusive, on `group_indices`."""
    span: int
    """An upper bound, exclusive, on `lengths`."""


class PrefillChunk(NamedTuple):
    """A number of `tokens` to append to a sequence slot, which already holds `start` tokens."""

    slot: int
    start: int
    tokens: int
    prompt_slot: int
    prompt_length: int

    @property
    def end(self) -> int:
        return self.start + self.tokens


class KVCache:
    """The two pools, each [layers, 2 (keys, values), slots, kv_heads, tokens, head_dim]."""

    def __init__(self, shape: KVCacheShape, dtype: torch.dtype, device: torch.device) -> None:
        def zeros(slots: int, tokens: int) -> Tensor:
            size = (shape.layers, 2, slots, shape.kv_heads, tokens, shape.head_dim)
            return torch.zeros(size, dtype=dtype, device=device)

        self.shape = shape
        self._prompts = zeros(shape.prompts, shape.prompt_tokens)
        self._seqs = zeros(shape.seqs, shape.seq_tokens)

    def store_prompt(self, layer: int, slot: int, qkv: Tensor, nodes: Tensor) -> None:
        """Fill a prompt slot from the rows `nodes` of qkv [T, heads + 2 kv_heads, head_dim]."""
        kv = self._keys_and_values(qkv)[nodes]
        self._prompts[layer, :, slot, :, : len(nodes)] = kv.permute(1, 2, 0, 3)

    def attend(self, layer: int, qkv: Tensor, seqs: DecodeSlots) -> Tensor:
        """Store one new token for each sequence, and attend from it to all the tokens so far.

        qkv is [B, heads + 2 kv_heads, head_dim], and the result is [B, heads * head_dim].
        """
        kv_heads, head_dim = self.shape.kv_heads, self.shape.head_dim
        self._seqs[layer][:, seqs.slots, :, seqs.lengths] = self._keys_and_values(qkv)
        queries = qkv[:, : -2 * kv_heads].unflatten(1, (kv_heads, -1))
        prompt_keys, prompt_values = self._prompts[layer]
        seq_keys, seq_values = self._seqs[layer, :, :, :, : seqs.span]

        def with_prompts(x: Tensor, cached: Tensor, matmul: _Matmul = torch.matmul) -> Tensor:
            """Multiply by the prompt pool, with one product for all sequences of a prompt."""
            block = x.new_zeros(len(cached), kv_heads, seqs.width, *x.shape[2:])
            block[seqs.prompt_slots, :, seqs.group_indices] = x
            product = matmul(block.flatten(2, 3), cached).unflatten(2, (seqs.width, -1))
            return product[seqs.prompt_slots, :, seqs.group_indices]

        def with_seqs(x: Tensor, cached: Tensor, matmul: _Matmul = torch.matmul) -> Tensor:
            # Moving the small operand to the cache's slots spares a copy of the cache.
            spread = x.new_zeros(len(cached), *x.shape[1:]).index_copy_(0, seqs.slots, x)
            return matmul(spread, cached)[seqs.slots]

        def masked(scores: Tensor, lengths: Tensor) -> Tensor:
            unused = torch.arange(scores.shape[-1], device=scores.device) >= lengths[:, None]
            return scores.masked_fill_(unused[:, None, None], -torch.inf)

        scores = [
            masked(with_prompts(queries, prompt_keys.mT, _scores), seqs.prompt_lengths),
            masked(with_seqs(queries, seq_keys.mT, _scores), seqs.lengths + 1),
        ]
        weights = (torch.cat(scores, dim=-1) * head_dim**-0.5).softmax(-1).to(qkv.dtype)
        on_prompt, on_seq = weights.split([self.shape.prompt_tokens, seqs.span], dim=-1)
        return (with_prompts(on_prompt, prompt_values) + with_seqs(on_seq, seq_values)).flatten(1)

    def extend(self, layer: int, qkv: Tensor, chunks: Sequence[PrefillChunk]) -> Tensor:
        """Like `attend`, for a chunk of tokens in each sequence. qkv holds the chunks in order."""
        outputs = []
        sizes = [chunk.tokens for chunk in chunks]
        for chunk, chunk_qkv in zip(chunks, qkv.split(sizes), strict=True):
            seq = self._seqs[layer, :, chunk.slot, :, : chunk.end]
            seq[:, :, chunk.start :] = self._keys_and_values(chunk_qkv).permute(1, 2, 0, 3)
            prompt = self._prompts[layer, :, chunk.prompt_slot, :, : chunk.prompt_length]
            keys, values = torch.cat([prompt, seq], dim=2).chunk(2)
            queries = chunk_qkv[:, : -2 * self.shape.kv_heads].transpose(0, 1)[None]
            causal = causal_lower_right(chunk.tokens, chunk.prompt_length + chunk.end)
            output = functional.scaled_dot_product_attention(
                queries, keys, values, causal, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).flatten(1)

    def _keys_and_values(self, qkv: Tensor) -> Tensor:
        """The keys and values of qkv, as [T, 2, kv_heads, head_dim]."""
        return qkv[:, -2 * self.shape.kv_heads :].unflatten(1, (2, -1))


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Attention scores, in float32.

    A key bias can put scores in the thousands, where bfloat16 steps by 8 or more.
    """
    if not queries.is_cuda or queries.dtype == torch.float32:
        return queries.float() @ keys.float()
    scores = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1), out_dtype=torch.float32)
    return scores.unflatten(0, queries.shape[:2])
