"""Prefill and decode on the fast path, over the paged KV cache."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from covey.kernels import cuda_graphs, hardware, prefix_tree
from covey.kernels.kv_cache import NewPage, PrefillChunk
from covey.kernels.prefix_tree import Tokens
from covey.kernels.state_cache import StateCache
from covey.kernels.transfers import upload
from covey.models.fast.decoder import Decoder, ForwardContext
from covey.models.fast.images import (
    DecoderInputs,
    ImageEncoder,
    TokenRun,
    decoder_inputs,
    position_shift,
    tree_inputs,
    two_way_ranges,
)
from covey.models.fast.routes import RouteCache, RouteShape, Routing
from covey.models.network import CacheCapacity, DecodeSequence, Decoding
from covey.types import NO_TOKEN, Request


class FastDecoding(Decoding):
    """The fast path's `Decoding`, over the KV cache of `kernels/kv_cache.py`."""

    continuous_batching = True

    def __init__(
        self,
        decoder: Decoder,
        capacity: CacheCapacity,
        encoder: ImageEncoder | None = None,
        *,
        graphs: bool,
        route_shape: RouteShape | None = None,
    ) -> None:
        """With `graphs`, a decode step is a CUDA graph, unless a kernel has failed its check.

        With `route_shape`, routes are recorded.
        """
        self._decoder = decoder
        self._encoder = encoder
        self._prefill_tokens = capacity.prefill_tokens
        self._device = device = decoder.device
        kernels, dtype, slots = decoder.kernels, decoder.output.dtype, capacity.slots
        self._cache = kernels.kv_cache(decoder.attention, slots, capacity.pages, dtype, device)
        self._states = StateCache(kernels, capacity.states or slots, device)
        self._routes = RouteCache(self._cache, slots, route_shape) if route_shape else None
        self._fused = decoder.fuse(self._cache)
        if graphs and kernels.capturable:
            self.graphs = cuda_graphs.CudaGraphs(device, lambda: kernels.capturable)
        # Each prompt's last hidden state, kept for the sequences of its group that join later.
        self._after_prompt = torch.empty(slots, decoder.hidden_size, dtype=dtype, device=device)
        self._newest_tokens = torch.zeros(slots, dtype=torch.int64, device=device)

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        self._cache.assign(new_pages)
        if self._routes:
            self._routes.assign(new_pages)
        self._states.reserve(max(page.slot for page in new_pages))

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        hardware.make_current(self._device)
        slots, prompts, at_once = [*new_prompts], [*new_prompts.values()], self._prefill_tokens
        for part in prefix_tree.split([[each] for each in prompts], limit=at_once, enough=at_once):
            requests = {seq.prompt_slot: seq.request for seq in seqs}
            self._prefill({slots[index]: prompts[index] for index in part}, requests)
        stepping = list(filter(_takes_a_step, seqs))
        if len(stepping) == len(seqs):
            return self._decode(seqs)

        fresh = [seq for seq in seqs if not seq.length]
        behind = [seq for seq in seqs if seq.length > seq.cached and not _takes_a_step(seq)]
        parts, owners = [self._after_prompt[self._upload([s.prompt_slot for s in fresh])]], fresh
        # Without a graph, one pass over the weights serves both a prefill and the decode step.
        if stepping and (self.graphs or not behind):
            parts.append(self._decode(stepping))
            owners, stepping = owners + stepping, []
        for chunks in _prefill_chunks(behind, at_once, self._encoder):
            parts.append(self._extend(chunks, stepping))
            owners, stepping = [*owners, *stepping, *chunks], []
        last_row = {seq: row for row, seq in enumerate(owners)}
        return torch.cat(parts)[self._upload([last_row[seq] for seq in seqs])]

    def logits(self, rows: Tensor) -> Tensor:
        return self._decoder.logits(rows)

    def feed(self, slots: Tensor, tokens: Tensor) -> None:
        self._newest_tokens[slots] = tokens

    def release(self) -> None:
        self._cache.release()
        self._states.release()
        if self._routes:
            self._routes.release()

    def routes(self, seq: DecodeSequence) -> Tensor | None:
        return self._routes.read(seq) if self._routes else None

    def _prefill(self, prompts: Mapping[int, Tokens], requests: Mapping[int, Request]) -> None:
        """Store the prompts' keys and values in their slots, and keep their last hidden states.

        `requests` has, by slot, a request that begins with the prompt.
        """
        decoder, slots = self._decoder, list(prompts)
        tree = prefix_tree.pack(list(prompts.values()), self._device)
        tokens, positions, images, two_way = DecoderInputs(tree.tokens, tree.positions)
        if any(spans := [requests[slot].images for slot in slots]):
            assert self._encoder is not None
            sequences = [requests[slot].prompt for slot in slots]
            tokens, positions, images, two_way = tree_inputs(self._encoder, tree, sequences, spans)
        tree = replace(tree, two_way=two_way)
        store = self._cache.store_prompts(slots, tree)

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            store(layer, qkv)
            return decoder.kernels.attend(qkv, tree, decoder.attention[layer], sinks)

        routing = Routing() if self._routes else None
        context = ForwardContext(attend, self._states.store_prompts(slots, tree), routing, images)
        hidden_states = decoder(tokens, positions, context)
        if self._routes and routing:
            self._routes.store_prompts(slots, tree, routing)
        last_nodes = torch.stack([nodes[-1] for nodes in tree.nodes])
        self._after_prompt[self._upload(slots)] = hidden_states[last_nodes]

    def _decode(self, seqs: Sequence[DecodeSequence]) -> Tensor:
        """Run one token of each sequence, and return their hidden states."""
        inputs = [_rows(seqs)]
        if any(shifts := [self._position_shift(seq) if seq.request.images else 0 for seq in seqs]):
            inputs.append(torch.tensor(shifts))
        if self.graphs:
            name = "decode after images" if any(shifts) else "decode"
            hidden_states = self.graphs.run(name, self._decode_rows, *inputs)
        else:
            hidden_states = self._decode_rows(*(upload(each, self._device) for each in inputs))
        if self._routes:
            self._routes.store_newest(seqs)
        return hidden_states

    def _position_shift(self, seq: DecodeSequence) -> int:
        if seq.position_shift is None:
            assert self._encoder is not None
            seq.position_shift = position_shift(self._encoder, seq.request.images)
        return seq.position_shift

    def _decode_rows(self, rows: Tensor, position_shifts: Tensor | None = None) -> Tensor:
        decoder, (tokens, slots, lengths, _, prompt_lengths, _) = self._decoder, rows.T
        tokens = torch.where(tokens == NO_TOKEN, self._newest_tokens[slots], tokens)
        positions = prompt_lengths + lengths
        if position_shifts is not None:
            positions += position_shifts
        if self._fused:
            return self._fused(tokens, positions, rows)
        routing = Routing() if self._routes else None
        context = ForwardContext(self._cache.decode(rows), self._states.decode(rows), routing)
        hidden_states = decoder(tokens, positions, context)
        if self._routes and routing:
            self._routes.newest[slots] = routing.recorded()
        return hidden_states

    def _extend(
        self, chunks: Mapping[DecodeSequence, PrefillChunk], stepping: Sequence[DecodeSequence]
    ) -> Tensor:
        """Run one pass over a token of each stepping sequence, followed by the prefill chunks.

        Returns the hidden state of each of those tokens, and of each chunk's last token.
        """
        runs = [_run(seq, seq.cached, seq.cached + 1) for seq in stepping]
        runs += [_run(seq, chunk.start, chunk.end) for seq, chunk in chunks.items()]
        tokens, positions, images, two_way = decoder_inputs(self._encoder, runs, self._device)
        count = len(stepping)
        two_way = [range(each.start - count, each.stop - count) for each in two_way]
        extend = self._cache.extend(list(chunks.values()), two_way)
        rows = upload(_rows(stepping), self._device) if stepping else None
        decode = None if rows is None else self._cache.decode(rows)

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            extended = extend(layer, qkv[count:], sinks)
            return torch.cat([decode(layer, qkv[:count], sinks), extended]) if decode else extended

        routing = self._routes.routing_for(count, chunks) if self._routes else None
        recurrence = self._states.extend(rows, list(chunks.values()))
        context = ForwardContext(attend, recurrence, routing, images)
        hidden_states = self._decoder(tokens, positions, context)
        if self._routes and routing:
            self._routes.store_chunks(stepping, chunks, routing)
        sizes = [1] * count + [chunk.tokens for chunk in chunks.values()]
        return hidden_states[self._upload([end - 1 for end in accumulate(sizes)])]

    def _upload(self, numbers: Sequence[int]) -> Tensor:
        return upload(torch.tensor(numbers, dtype=torch.int64), self._device)


def _rows(seqs: Sequence[DecodeSequence]) -> Tensor:
    """The sequences as `DecodeRow`s [B, 6]."""
    numbers: list[int] = []
    group_index, last_prompt = 0, None
    for seq in seqs:
        group_index = group_index + 1 if seq.prompt_slot == last_prompt else 0
        last_prompt = seq.prompt_slot
        numbers += _newest_token(seq), seq.slot, seq.cached
        numbers += seq.prompt_slot, len(seq.shared_prefix), group_index
    return torch.tensor(numbers).view(len(seqs), -1)


def _takes_a_step(seq: DecodeSequence) -> bool:
    """Whether a decode step catches the sequence up: it lacks one token, which is in no image."""
    return seq.length - seq.cached == 1 and _newest_token(seq) >= NO_TOKEN


def _run(seq: DecodeSequence, start: int, end: int) -> TokenRun:
    """The sequence's tokens between two places, which count from the end of its shared prefix."""
    request, offset = seq.request, len(seq.shared_prefix)
    return TokenRun((*request.prompt, *seq.tokens), request.images, offset + start, offset + end)


def _newest_token(seq: DecodeSequence) -> int:
    """The sequence's last token, or NO_TOKEN while only the device has it."""
    return NO_TOKEN if seq.pending else (seq.tokens or seq.history)[-1]


def _prefill_chunks(
    seqs: Sequence[DecodeSequence], at_once: int, encoder: ImageEncoder | None
) -> Iterator[dict[DecodeSequence, PrefillChunk]]:
    """Cut the sequences' uncached tokens into passes of at most `at_once` tokens.

    A pass that would end among tokens that attend to each other takes the rest of those too.
    """
    chunks, room = {}, at_once
    for seq in seqs:
        start = seq.cached
        while count := min(room, seq.length - start):
            if encoder and seq.request.images:
                run = _run(seq, start, start + count)
                stops = (each.stop for each in two_way_ranges(encoder, run))
                count = max([run.end, *stops]) - run.start
            chunks[seq] = PrefillChunk(
                seq.slot, start, count, seq.prompt_slot, len(seq.shared_prefix)
            )
            start, room = start + count, room - count
            if room <= 0:
                yield chunks
                chunks, room = {}, at_once
    if chunks:
        yield chunks
