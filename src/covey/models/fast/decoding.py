"""Prefill and decode on the fast path."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covey.engine.memory import ran_out
from covey.engine.scheduler import Capacity, Row
from covey.kernels import prefix_tree
from covey.kernels.kv_cache import Cache, CacheShape, Rows, Run
from covey.kernels.prefix_tree import Tokens
from covey.models.fast.decoder import Decoder
from covey.models.network import Decoding

# CUDA graphs for decoding: one launch per step in place of a thousand.


Step = Callable[[Tensor, int, int], Tensor]

_SHORTEST_SPAN = 128


class GraphedSteps:
    """Rounds a step's sizes up to powers of two, and keeps a graph for each such shape."""

    def __init__(self, step: Step, capacity: Capacity, device: torch.device) -> None:
        self._step = step
        self._capacity = capacity
        self._device = device
        # A filler row is one token into a one-token prompt, both in the cache's spare places.
        self._filler = torch.tensor([0, capacity.rows, 0, capacity.prompts, 1, 0])[:, None]
        self._graphs: dict[tuple[int, int, int], tuple[Tensor, Callable[[], Tensor]]] = {}
        self._capture = _Capturer()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda" and os.environ.get("COVEY_CUDA_GRAPHS") != "0"

    def __call__(self, columns: Tensor, width: int, span: int) -> Tensor:
        """As the step itself. The result is only good until the next call."""
        count = columns.shape[1]
        rows = min(_round_up(count), self._capacity.rows)
        span = min(max(_round_up(span), _SHORTEST_SPAN), self._capacity.row_tokens)
        shape = (rows, _round_up(width), span)
        padded = torch.cat([columns, self._filler.expand(-1, rows - count)], dim=1)
        if shape not in self._graphs:
            inputs = padded.to(self._device)
            self._graphs[shape] = inputs, self._capture(partial(self._step, inputs, *shape[1:]))
        inputs, replay = self._graphs[shape]
        inputs.copy_(padded)
        return replay()[:count]


class _Capturer:
    """Turns functions into graphs that share their scratch memory, since only one runs at once."""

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
            if ran_out(error):
                raise
            logging.getLogger("covey").warning("Decoding without CUDA graphs: %s", error)
            _Capturer._failed = True
            return function
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


# Prefill and decode on the fast path.


class FastDecoding(Decoding):
    """A row's place holds all that follows the group's prompt: earlier turns, then this one."""

    refills = True

    def __init__(self, decoder: Decoder, capacity: Capacity) -> None:
        self._decoder = decoder
        self._capacity = capacity
        self._device = decoder.embedding.device
        dtype, shape = decoder.output.dtype, decoder.architecture
        graphed = GraphedSteps.suits(self._device)
        # A graph's rows are fixed in number. Those that it does not need go to a spare place.
        places = CacheShape(
            layers=len(decoder.layers),
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            prompts=capacity.prompts + graphed,
            prompt_tokens=capacity.prompt_tokens,
            rows=capacity.rows + graphed,
            row_tokens=capacity.row_tokens,
        )
        self._cache = decoder.kernels.cache(places, dtype, self._device)
        self._step = DecodeStep(decoder, self._cache)
        self._graphs = GraphedSteps(self._step, capacity, self._device) if graphed else None
        # What each prompt gives the output layer, kept for the rows of its group that join later.
        self._after_prompt = torch.empty(
            capacity.prompts, decoder.embedding.shape[1], dtype=dtype, device=self._device
        )

    def advance(self, new_prompts: Mapping[int, Tokens], rows: Sequence[Row]) -> Tensor:
        places, prompts = list(new_prompts), list(new_prompts.values())
        at_once = self._capacity.prefill_tokens
        for part in prefix_tree.split(prompts, limit=at_once, enough=at_once):
            self._prefill([places[index] for index in part], [prompts[index] for index in part])
        started = [row for row in rows if row.tokens]
        if returning := [row for row in rows if row.history and not row.tokens]:
            last = self._catch_up(returning, started)
            firsts = self._after_prompt
            features = [last[row] if row in last else firsts[row.prompt_place] for row in rows]
            return self._decoder.output(torch.stack(features))
        features = [self._decode(started)] if started else []
        if joining := [row.prompt_place for row in rows if not row.tokens]:
            features.append(self._after_prompt[joining])
        return self._decoder.output(torch.cat(features))

    def _prefill(self, places: Sequence[int], prompts: Sequence[Tokens]) -> None:
        decoder, packed = self._decoder, prefix_tree.pack(prompts, self._device)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            for place, nodes in zip(places, packed.nodes, strict=True):
                self._cache.store_prompt(layer, place, qkv, nodes)
            return decoder.kernels.attend(qkv, packed, decoder.architecture.kv_heads)

        features = decoder(packed.tokens, packed.positions, attend)
        self._after_prompt[list(places)] = features[torch.stack([n[-1] for n in packed.nodes])]

    def _decode(self, rows: Sequence[Row]) -> Tensor:
        columns, width, span = _columns(rows)
        if self._graphs:
            return self._graphs(columns, width, span)
        return self._step(columns.to(self._device), width, span)

    def _catch_up(self, returning: Sequence[Row], started: Sequence[Row]) -> dict[Row, Tensor]:
        """Each row's newest features, once the histories that are not cached have been computed."""
        last: dict[Row, Tensor] = {}
        for runs in _runs(returning, max(1, self._capacity.prefill_tokens)):
            features = self._extend(runs, started)
            ends = prefix_tree.offsets([1] * len(started) + [run.tokens for run in runs.values()])[
                1:
            ]
            last.update(zip([*started, *runs], features[[end - 1 for end in ends]], strict=True))
            started = ()
        return last

    def _extend(self, runs: Mapping[Row, Run], started: Sequence[Row]) -> Tensor:
        """Rows that are decoding take their step in the same pass, ahead of the runs' tokens."""
        tokens = [row.tokens[-1] for row in started]
        positions = [len(row.request.prompt) + len(row.tokens) - 1 for row in started]
        for row, run in runs.items():
            tokens += row.history[run.start : run.end]
            positions += range(run.prompt_length + run.start, run.prompt_length + run.end)
        cache, count, where = self._cache, len(started), list(runs.values())
        if started:
            columns, width, span = _columns(started)
            rows = _rows(columns.to(self._device), width, span)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            extended = cache.extend(layer, qkv[count:], where)
            return (
                torch.cat([cache.attend(layer, qkv[:count], rows), extended]) if count else extended
            )

        ids, places = torch.tensor([tokens, positions], device=self._device)
        return self._decoder(ids, places, attend)


class DecodeStep:
    """One token for each row. It never waits for the device, so it can be captured as a graph."""

    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self._decoder = decoder
        self._cache = cache
        self._fused = decoder.kernels.fuse(decoder.layers, decoder.architecture.eps, cache)

    def __call__(self, columns: Tensor, width: int, span: int) -> Tensor:
        decoder, rows = self._decoder, _rows(columns, width, span)
        tokens, positions = columns[0], rows.prompt_lengths + rows.lengths
        if self._fused:
            return decoder.leave(*self._fused(*decoder.enter(tokens, positions), rows))
        return decoder(tokens, positions, partial(self._cache.attend, rows=rows))


def _columns(rows: Sequence[Row]) -> tuple[Tensor, int, int]:
    """[6, R]: the rows' last tokens, then the tensors of `Rows` in order. Then its two sizes."""
    seats: Counter[int] = Counter()
    table = []
    for row in rows:
        prompt = (row.prompt_place, len(row.opening), seats[row.prompt_place])
        table.append((row.tokens[-1], row.place, len(row.history) + len(row.tokens) - 1, *prompt))
        seats[row.prompt_place] += 1
    span = max(len(row.history) + len(row.tokens) for row in rows)
    return torch.tensor(table).T.contiguous(), max(seats.values()), span


def _rows(columns: Tensor, width: int, span: int) -> Rows:
    _, places, lengths, prompt_places, prompt_lengths, seats = columns
    return Rows(places, lengths, prompt_places, prompt_lengths, seats, width, span)


def _runs(rows: Sequence[Row], at_once: int) -> Iterator[dict[Row, Run]]:
    """The histories that are not cached, cut into passes of `at_once` tokens."""
    runs, room = {}, at_once
    for row in rows:
        start = row.cached
        while count := min(room, len(row.history) - start):
            runs[row] = Run(row.place, start, count, row.prompt_place, len(row.opening))
            start, room = start + count, room - count
            if not room:
                yield runs
                runs, room = {}, at_once
    if runs:
        yield runs
