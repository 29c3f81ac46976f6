"""The paged KV cache, and attention over it while sampling: the reference in PyTorch.

The cache keeps every layer's keys and values, so that a decode step computes only its new token.
They are stored in pages of `PAGE_TOKENS` tokens. A *slot* is a row of the block table: the list of
pages that hold one run of tokens. Each sequence reads two slots, under one softmax:

- Its prompt slot holds a shared prefix: the prompt of a whole group, prefilled and stored once.
- Its own slot holds all that follows the prefix in one episode: earlier turns, then this one.

No page is in two slots, so none is ever copied for a fork. `store_prompts` fills prompt slots,
`decode` appends one token to each sequence, and `extend` appends many.

The cache does no bookkeeping: `engine/scheduler.py` chooses the slots and pages. Memory follows the
highest page in use. Slot 0 and page 0 belong to no sequence, so a row of zeros can pad a batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from covey.kernels.attention import Attend, AttentionSpec, attend_branches, masked_attention
from covey.kernels.prefix_tree import Branches, PrefixTree
from covey.kernels.transfers import upload

PAGE_TOKENS = 64

_GROWTH = 1.5
_GATHERED_TOKENS = 2**16
"""How many tokens' keys and values a decode step copies out of their pages at once."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class NewPage(NamedTuple):
    """An entry of the block table: `page` becomes the slot's page number `number`."""

    slot: int
    number: int
    page: int


class DecodeRow(NamedTuple):
    """One sequence of a decode step. Kernels take B of them as a [B, 6] int64 tensor."""

    token: int
    slot: int
    length: int
    """The tokens already in the slot, which is where this step's token goes."""
    prompt_slot: int
    prompt_length: int
    group_index: int
    """How many rows directly before this one have the same prompt slot."""


class PrefillChunk(NamedTuple):
    """A number of `tokens` to append to a sequence's slot, which already holds `start` tokens."""

    slot: int
    start: int
    tokens: int
    prompt_slot: int
    prompt_length: int

    @property
    def end(self) -> int:
        return self.start + self.tokens


class KVCache:
    """The block table, and for each layer a pool [pages, PAGE_TOKENS, 2 kv_heads, head_dim]."""

    def __init__(
        self,
        layers: Sequence[AttentionSpec],
        slots: int,
        max_pages: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """The pools grow past `max_pages` only as far as a page that is assigned."""
        self.layers = layers
        self.dtype = dtype
        self.device = device
        self.block_table = torch.zeros(slots, 1, dtype=torch.int32, device=device)
        self.pools: list[Tensor] = []
        self._max_pages = max_pages
        self._pages = 0

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        """Add pages to slots, and grow the block table and the pools to hold them."""
        _, numbers, pages = zip(*new_pages, strict=True)
        if (missing := max(numbers) + 1 - self.block_table.shape[1]) > 0:
            self.block_table = functional.pad(self.block_table, (0, max(numbers) + missing))
        if max(pages) >= self._pages:
            self._pages = max(max(pages) + 1, min(int(self._pages * _GROWTH), self._max_pages + 1))
        if not self.pools or len(self.pools[0]) < self._pages:
            self._grow(self._pages)
        places = [slot * self.block_table.shape[1] + number for slot, number, _ in new_pages]
        entries = upload(torch.tensor([places, pages], dtype=torch.int32), self.device)
        self.block_table.view(-1)[entries[0]] = entries[1]

    def release(self) -> None:
        """Free the pools. They come back at the same size, so that later steps need not grow."""
        self.pools = []

    def store_prompts(
        self, slots: Sequence[int], tree: PrefixTree
    ) -> Callable[[int, Tensor], None]:
        """Return a function of a layer and the tree's qkv, which stores a sequence in each slot."""
        nodes = torch.cat(tree.nodes)
        places = self.places([(s, 0, len(n)) for s, n in zip(slots, tree.nodes, strict=True)])

        def store(layer: int, qkv: Tensor) -> None:
            self._tokens(layer)[places] = self.layers[layer].split(qkv)[1][nodes]

        return store

    def decode(self, rows: Tensor) -> Attend:
        """Attention that stores one new token for each `DecodeRow`, and attends from it."""
        seqs = [DecodeRow(*row) for row in rows.tolist()]
        new = self.places([(seq.slot, seq.length, seq.length + 1) for seq in seqs])
        paths = self._branches([PrefillChunk(s.slot, s.length, 1, *s[3:5]) for s in seqs])
        sizes = paths.path_sizes
        path_sizes = upload(torch.tensor(sizes)[:, None], self.device)
        path_ends = path_sizes.cumsum(0)

        @cache
        def gathers(window: int) -> list[tuple[slice, Tensor, Tensor]]:
            """For each part of the batch: its rows, the tokens in their windows, and the mask."""
            limit = min(window or max(sizes), max(sizes))
            at_once, parts = max(1, _GATHERED_TOKENS // limit), []
            for start in range(0, len(seqs), at_once):
                part = slice(start, start + at_once)
                steps = torch.arange(min(limit, max(sizes[part])), device=self.device)
                ends = path_ends[part]
                wanted = ends - path_sizes[part].clamp(max=limit) + steps
                # Padding repeats the newest token, so nothing is read that was not written.
                parts.append((part, paths.paths[wanted.minimum(ends - 1)], wanted < ends))
            return parts

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            spec, tokens = self.layers[layer], self._tokens(layer)
            queries, tokens[new] = spec.split(qkv)
            outputs = [
                masked_attention(queries[part, None], tokens[places], mask[:, None], spec, sinks)
                for part, places, mask in gathers(spec.window)
            ]
            return torch.cat(outputs)[:, 0]

        return attend

    def extend(self, chunks: Sequence[PrefillChunk], two_way: Sequence[range] = ()) -> Attend:
        """Like `decode`, for a chunk of tokens in each sequence. qkv holds the chunks in order.

        `two_way` are ranges of qkv's rows, as in `Branches`. Each is within one chunk.
        """
        new = self.places([(chunk.slot, chunk.start, chunk.end) for chunk in chunks])
        branches = replace(self._branches(chunks), two_way=two_way)

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            spec, tokens = self.layers[layer], self._tokens(layer)
            queries, tokens[new] = spec.split(qkv)
            return self._attend_branches(queries, tokens, branches, spec, sinks)

        return attend

    _attend_branches = staticmethod(attend_branches)

    def _grow(self, pages: int) -> None:
        """Replace the pools a layer at a time, so that only one exists twice."""
        for layer, spec in enumerate(self.layers):
            pool = self._empty_pool(spec, pages)
            if layer < len(self.pools):
                pool[: len(self.pools[layer])] = self.pools[layer]
            self.pools[layer : layer + 1] = [pool]

    def _empty_pool(self, spec: AttentionSpec, pages: int) -> Tensor:
        size = (pages, PAGE_TOKENS, 2 * spec.kv_heads, spec.head_dim)
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def _tokens(self, layer: int) -> Tensor:
        """A layer's pool as one row for each token."""
        return self.pools[layer].flatten(0, 1)

    def places(self, runs: Sequence[tuple[int, int, int]]) -> Tensor:
        """The rows of `_tokens` that hold these runs, each a (slot, start, end), in order."""
        slots, starts, ends = torch.tensor(runs).T
        sizes = ends - starts
        shifts = (starts - (sizes.cumsum(0) - sizes)).repeat_interleave(sizes)
        wanted = torch.stack([slots.repeat_interleave(sizes), torch.arange(len(shifts)) + shifts])
        slots, tokens = upload(wanted, self.device)
        pages = self.block_table[slots, tokens // PAGE_TOKENS].long()
        return pages * PAGE_TOKENS + tokens % PAGE_TOKENS

    def _branches(self, chunks: Sequence[PrefillChunk]) -> Branches:
        """Each chunk as a branch, whose path is its prompt and its slot, in rows of `_tokens`."""
        runs = []
        for chunk in chunks:
            runs += [(chunk.prompt_slot, 0, chunk.prompt_length), (chunk.slot, 0, chunk.end)]
        path_sizes = [chunk.prompt_length + chunk.end for chunk in chunks]
        return Branches([chunk.tokens for chunk in chunks], path_sizes, self.places(runs))
