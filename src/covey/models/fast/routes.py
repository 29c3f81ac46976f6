"""Router replay: record the experts that each token goes to, and make routers choose them again.

*Routes* are int16 expert ids [tokens, routed layers, experts per token]. A router is forced at its
call of `topk`, so its own code still turns the scores into gate values, and it is still trained.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covey.kernels import prefix_tree
from covey.kernels.kv_cache import PAGE_TOKENS, KVCache, NewPage, PrefillChunk
from covey.kernels.prefix_tree import PrefixTree, Tokens
from covey.kernels.transfers import upload
from covey.models.network import DecodeSequence, Routes

RouteShape = tuple[int, int]
"""The shape of one token's routes."""

NOT_FORCED = -1
"""In routes, marks a token whose experts the router chooses freely."""
_TOKEN_IDS = 2**32


@dataclass
class Routing:
    """One forward pass's routes: those that it must follow, and those that it took."""

    forced: Tensor | None = None
    records: bool = True
    choices: dict[int, Tensor] = field(default_factory=dict)
    gates: dict[int, Tensor] = field(default_factory=dict)

    def record(self, layer: int, choices: Tensor, gates: Tensor) -> None:
        """Note a routed layer's experts [T, k], and their gate values."""
        if self.records:
            self.choices[layer], self.gates[layer] = choices, gates

    def recorded(self) -> Tensor:
        """The routes that the pass took."""
        return torch.stack([self.choices[i] for i in range(len(self.choices))], 1).to(torch.int16)

    def forcing(self, layer: int, experts: int) -> AbstractContextManager[Any]:
        """Within this block, a `topk` over a layer's experts returns the forced ones."""
        if self.forced is None:
            return nullcontext()
        forced = self.forced[:, layer]

        def choose(scores: Tensor, free: Tensor) -> Tensor:
            if scores.shape[-1] != experts or free.numel() != forced.numel():
                return free  # Some routers first choose among groups of experts.
            wanted = forced.reshape(free.shape)
            return torch.where(wanted == NOT_FORCED, free, wanted)

        return ForcedTopK(choose)


class ForcedTopK(TorchFunctionMode):
    """On this thread, has `topk` return the indices `choose(scores, its own)`, and their scores."""

    def __init__(self, choose: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        chosen = self._choose(args[0], free := result.indices)
        return result if chosen is free else type(result)((args[0].gather(-1, chosen), chosen))


def keyed_by_routes(
    sequences: Sequence[Tokens], routes: Routes
) -> tuple[list[Tokens], list[bytes]]:
    """Mark each token with its routes, so that a prefix tree shares it only if those agree too.

    Returns keys `token + _TOKEN_IDS * index`, and the distinct routes. Index 0 stands for none.
    """
    indices, keyed = {b"": 0}, []
    for tokens, known in zip(sequences, routes, strict=True):
        if known is None:
            keyed.append(tokens)
            continue
        rows = map(bytes, known.to("cpu", torch.int16).flatten(1).contiguous().numpy())
        pairs = zip(tokens, rows, strict=False)
        keyed.append(tuple(t + _TOKEN_IDS * indices.setdefault(r, len(indices)) for t, r in pairs))
    return keyed, list(indices)


def pack_with_routes(
    sequences: Sequence[Tokens], routes: Routes, shape: RouteShape | None, device: torch.device
) -> tuple[PrefixTree, Routing]:
    """The sequences' prefix tree, and the routing that its nodes must follow."""
    if shape is None:
        raise ValueError("This learner was not started to replay routes.")
    for tokens, known in zip(sequences, routes, strict=True):
        if known is not None and (len(known) < len(tokens) or known.shape[1:] != shape):
            raise ValueError(f"Routes {tuple(known.shape)} do not cover {len(tokens), *shape}.")
    keyed, distinct = keyed_by_routes(_with_small_ids(sequences), routes)
    tree = prefix_tree.pack(keyed, device)
    free = torch.full(shape, NOT_FORCED, dtype=torch.int16).numpy().tobytes()
    table = torch.frombuffer(bytearray().join([free, *distinct]), dtype=torch.int16)
    forced = upload(table, device).view(-1, *shape)[tree.tokens // _TOKEN_IDS]
    return replace(tree, tokens=tree.tokens % _TOKEN_IDS), Routing(forced, records=False)


def _with_small_ids(sequences: Sequence[Tokens]) -> list[Tokens]:
    """Number the negative ids of `images.keyed` down from `_TOKEN_IDS`, where no real token is."""
    ids: dict[int, int] = {}
    return [
        tuple(t if t >= 0 else ids.setdefault(t, _TOKEN_IDS - 1 - len(ids)) for t in tokens)
        for tokens in sequences
    ]


class RouteCache:
    """The sampler's routes, in the pages of the KV cache: they last as long as their keys do."""

    def __init__(self, cache: KVCache, slots: int, shape: RouteShape) -> None:
        self._cache = cache
        self._pool = torch.empty(0, *shape, dtype=torch.int16, device=cache.device)
        self.newest = self._pool.new_zeros(slots, *shape)
        """By slot, the routes of a decode step. A CUDA graph writes here, as the pool can move."""

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        """Grow to hold these pages."""
        size = (max(new.page for new in new_pages) + 1) * PAGE_TOKENS
        if size > len(self._pool):
            grown = self._pool.new_empty(size + size // 2, *self._pool.shape[1:])
            grown[: len(self._pool)] = self._pool
            self._pool = grown

    def release(self) -> None:
        self._pool = self._pool[:0].clone()

    def store_prompts(self, slots: Sequence[int], tree: PrefixTree, routing: Routing) -> None:
        runs = [(slot, 0, len(nodes)) for slot, nodes in zip(slots, tree.nodes, strict=True)]
        self._pool[self._cache.places(runs)] = routing.recorded()[torch.cat(tree.nodes)]

    def store_newest(self, seqs: Sequence[DecodeSequence]) -> None:
        """Move a decode step's routes from `newest` to the sequences' pages."""
        slots = upload(torch.tensor([seq.slot for seq in seqs]), self._pool.device)
        self._pool[self._cache.places(_next_tokens(seqs))] = self.newest[slots]

    def routing_for(self, stepping: int, chunks: Mapping[DecodeSequence, PrefillChunk]) -> Routing:
        """The routing of a pass over `stepping` new tokens, followed by the prefill chunks.

        A sequence that was preempted takes the routes that it was sampled with again.
        """
        if all(seq.routes is None for seq in chunks):
            return Routing()
        sizes = [stepping, *(chunk.tokens for chunk in chunks.values())]
        forced = torch.full((sum(sizes), *self._pool.shape[1:]), NOT_FORCED, dtype=torch.int16)
        for rows, (seq, chunk) in zip(forced.split(sizes)[1:], chunks.items(), strict=True):
            if seq.routes is not None:
                known = seq.routes[chunk.prompt_length :][chunk.start : chunk.end]
                rows[: len(known)] = known
        return Routing(upload(forced, self._pool.device))

    def store_chunks(
        self,
        stepping: Sequence[DecodeSequence],
        chunks: Mapping[DecodeSequence, PrefillChunk],
        routing: Routing,
    ) -> None:
        """Store the routes of a pass that `routing_for` prepared."""
        runs = _next_tokens(stepping) + [(c.slot, c.start, c.end) for c in chunks.values()]
        self._pool[self._cache.places(runs)] = routing.recorded()

    def read(self, seq: DecodeSequence) -> Tensor:
        """On the CPU, the routes of all of a sequence's tokens but the last that it has read."""
        computed = len(seq.history) + len(seq.tokens) - 1
        runs = [(seq.prompt_slot, 0, len(seq.shared_prefix)), (seq.slot, 0, computed)]
        routes = self._pool[self._cache.places(runs)].cpu()
        if seq.routes is not None:  # Its prompt may have been computed again too, for its group.
            routes[: len(seq.routes)] = seq.routes
        return routes


def _next_tokens(seqs: Sequence[DecodeSequence]) -> list[tuple[int, int, int]]:
    return [(seq.slot, seq.cached, seq.cached + 1) for seq in seqs]
