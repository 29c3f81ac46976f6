"""Prefill and decode on the fast path, with CUDA graphs on a GPU."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from covey.kernels import prefix_tree
from covey.kernels.hardware import is_out_of_memory
from covey.kernels.kv_cache import DecodeSlots, KVCache, KVCacheShape, PrefillChunk
from covey.kernels.prefix_tree import Tokens
from covey.models.fast.decoder import Decoder
from covey.models.network import CacheCapacity, DecodeSequence, Decoding

_StepFunction = Callable[[Tensor, int, int], Tensor]

_SHORTEST_SPAN = 128


class FastDecoding(Decoding):
    """The fast path's `Decoding`, over the KV cache of `kernels/kv_cache.py`."""

    continuous_batching = True

    def __init__(self, decoder: Decoder, capacity: CacheCapacity) -> None:
        self._decoder = decoder
        self._capacity = capacity
        self._device = decoder.embedding.device
        dtype, shape = decoder.output.dtype, decoder.architecture
        graphed = CudaGraphRunner.suits(self._device)
        spare_slots = 1 if graphed else 0  # For the filler that pads a CUDA graph's batch.
        cache_shape = KVCacheShape(
            layers=len(decoder.layers),
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            prompts=capacity.prompts + spare_slots,
            prompt_tokens=capacity.prompt_tokens,
            seqs=capacity.seqs + spare_slots,
            seq_tokens=capacity.seq_tokens,
        )
        self._cache = decoder.kernels.kv_cache(cache_shape, dtype, self._device)
        self._step = DecodeStep(decoder, self._cache)
        self._graphs = CudaGraphRunner(self._step, capacity, self._device) if graphed else None
        # Each prompt's last hidden state, kept for the sequences of its group that join later.
        self._after_prompt = torch.empty(
            capacity.prompts, decoder.embedding.shape[1], dtype=dtype, device=self._device
        )

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        slots, prompts = list(new_prompts), list(new_prompts.values())
        at_once = self._capacity.prefill_tokens
        for part in prefix_tree.split(prompts, limit=at_once, enough=at_once):
            self._prefill([slots[index] for index in part], [prompts[index] for index in part])
        started = [seq for seq in seqs if seq.tokens]
        if returning := [seq for seq in seqs if seq.history and not seq.tokens]:
            last = self._prefill_histories(returning, started)
            firsts = self._after_prompt
            hidden_states = [last[seq] if seq in last else firsts[seq.prompt_slot] for seq in seqs]
            return self._decoder.output(torch.stack(hidden_states))
        hidden_states = [self._decode(started)] if started else []
        if joining := [seq.prompt_slot for seq in seqs if not seq.tokens]:
            hidden_states.append(self._after_prompt[joining])
        return self._decoder.output(torch.cat(hidden_states))

    def _prefill(self, slots: Sequence[int], prompts: Sequence[Tokens]) -> None:
        """Store the prompts' keys and values in their slots, and keep their last hidden states."""
        decoder, packed = self._decoder, prefix_tree.pack(prompts, self._device)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            for slot, nodes in zip(slots, packed.nodes, strict=True):
                self._cache.store_prompt(layer, slot, qkv, nodes)
            return decoder.kernels.attend(qkv, packed, decoder.architecture.kv_heads)

        hidden_states = decoder(packed.tokens, packed.positions, attend)
        self._after_prompt[list(slots)] = hidden_states[torch.stack([n[-1] for n in packed.nodes])]

    def _decode(self, seqs: Sequence[DecodeSequence]) -> Tensor:
        columns, width, span = _columns(seqs)
        if self._graphs:
            return self._graphs(columns, width, span)
        return self._step(columns.to(self._device), width, span)

    def _prefill_histories(
        self, returning: Sequence[DecodeSequence], started: Sequence[DecodeSequence]
    ) -> dict[DecodeSequence, Tensor]:
        """Prefill the uncached history of returning sequences, and step the started ones.

        Returns each sequence's newest hidden state.
        """
        last: dict[DecodeSequence, Tensor] = {}
        for chunks in _prefill_chunks(returning, max(1, self._capacity.prefill_tokens)):
            hidden_states = self._extend(chunks, started)
            sizes = [1] * len(started) + [chunk.tokens for chunk in chunks.values()]
            last_rows = [end - 1 for end in accumulate(sizes)]
            last.update(zip([*started, *chunks], hidden_states[last_rows], strict=True))
            started = ()
        return last

    def _extend(
        self, chunks: Mapping[DecodeSequence, PrefillChunk], started: Sequence[DecodeSequence]
    ) -> Tensor:
        """Run one pass over a token of each started sequence, followed by the prefill chunks."""
        tokens = [seq.tokens[-1] for seq in started]
        positions = [len(seq.request.prompt) + len(seq.tokens) - 1 for seq in started]
        for seq, chunk in chunks.items():
            tokens += seq.history[chunk.start : chunk.end]
            positions += range(chunk.prompt_length + chunk.start, chunk.prompt_length + chunk.end)
        cache, count, where = self._cache, len(started), list(chunks.values())
        if started:
            columns, width, span = _columns(started)
            seqs = _decode_slots(columns.to(self._device), width, span)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            extended = cache.extend(layer, qkv[count:], where)
            if not count:
                return extended
            return torch.cat([cache.attend(layer, qkv[:count], seqs), extended])

        ids, position_ids = torch.tensor([tokens, positions], device=self._device)
        return self._decoder(ids, position_ids, attend)


class DecodeStep:
    """One decode step. It never waits for the device, so it can be captured as a CUDA graph."""

    def __init__(self, decoder: Decoder, cache: KVCache) -> None:
        self._decoder = decoder
        self._cache = cache
        self._fused = decoder.kernels.fuse(decoder.layers, decoder.architecture.eps, cache)

    def __call__(self, columns: Tensor, width: int, span: int) -> Tensor:
        decoder, seqs = self._decoder, _decode_slots(columns, width, span)
        tokens, positions = columns[0], seqs.prompt_lengths + seqs.lengths
        if self._fused:
            return decoder.normalize(*self._fused(*decoder.embed(tokens, positions), seqs))
        return decoder(tokens, positions, partial(self._cache.attend, seqs=seqs))


def _columns(seqs: Sequence[DecodeSequence]) -> tuple[Tensor, int, int]:
    """Pack a decode step's inputs as one tensor, and return it with its `width` and `span`.

    The tensor is [6, B]: the last tokens, then the tensors of `DecodeSlots` in order.
    """
    group_indices: Counter[int] = Counter()
    table = []
    for seq in seqs:
        prompt = (seq.prompt_slot, len(seq.shared_prefix), group_indices[seq.prompt_slot])
        table.append((seq.tokens[-1], seq.slot, len(seq.history) + len(seq.tokens) - 1, *prompt))
        group_indices[seq.prompt_slot] += 1
    span = max(len(seq.history) + len(seq.tokens) for seq in seqs)
    return torch.tensor(table).T.contiguous(), max(group_indices.values()), span


def _decode_slots(columns: Tensor, width: int, span: int) -> DecodeSlots:
    _, slots, lengths, prompt_slots, prompt_lengths, group_indices = columns
    return DecodeSlots(slots, lengths, prompt_slots, prompt_lengths, group_indices, width, span)


def _prefill_chunks(
    seqs: Sequence[DecodeSequence], at_once: int
) -> Iterator[dict[DecodeSequence, PrefillChunk]]:
    """Cut the sequences' uncached histories into passes of at most `at_once` tokens."""
    chunks, room = {}, at_once
    for seq in seqs:
        start = seq.cached
        while count := min(room, len(seq.history) - start):
            chunks[seq] = PrefillChunk(
                seq.slot, start, count, seq.prompt_slot, len(seq.shared_prefix)
            )
            start, room = start + count, room - count
            if not room:
                yield chunks
                chunks, room = {}, at_once
    if chunks:
        yield chunks


class CudaGraphRunner:
    """Runs decode steps as CUDA graphs: one launch in place of a thousand.

    A step's sizes are rounded up to powers of two, and each such shape has a graph.
    """

    def __init__(self, step: _StepFunction, capacity: CacheCapacity, device: torch.device) -> None:
        self._step = step
        self._capacity = capacity
        self._device = device
        # A filler sequence is one token after a one-token prompt, both in the spare slots.
        self._filler = torch.tensor([0, capacity.seqs, 0, capacity.prompts, 1, 0])[:, None]
        self._graphs: dict[tuple[int, int, int], tuple[Tensor, Callable[[], Tensor]]] = {}
        self._capture = _GraphCapturer()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda" and os.environ.get("COVEY_CUDA_GRAPHS") != "0"

    def __call__(self, columns: Tensor, width: int, span: int) -> Tensor:
        """Run a `DecodeStep`. The result is valid only until the next call."""
        count = columns.shape[1]
        seqs = min(_round_up(count), self._capacity.seqs)
        span = min(max(_round_up(span), _SHORTEST_SPAN), self._capacity.seq_tokens)
        shape = (seqs, _round_up(width), span)
        padded = torch.cat([columns, self._filler.expand(-1, seqs - count)], dim=1)
        if shape not in self._graphs:
            inputs = padded.to(self._device)
            self._graphs[shape] = inputs, self._capture(partial(self._step, inputs, *shape[1:]))
        inputs, replay = self._graphs[shape]
        inputs.copy_(padded)
        return replay()[:count]


class _GraphCapturer:
    """Captures functions as CUDA graphs, which share scratch memory since only one runs at once."""

    _failed = False

    def __init__(self) -> None:
        self._pool: Any = None

    def __call__(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self._failed:
            return function
        # Libraries set themselves up on a first call. Running a step twice stores the same keys.
        function()
        graph = torch.cuda.CUDAGraph()
        try:
            # The learner may be at work on another thread.
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                output = function()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            logging.getLogger("covey").warning("Decoding without CUDA graphs: %s", error)
            _GraphCapturer._failed = True
            return function
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()
