"""Prefill and decode on the fast path."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from covey.engine import tree
from covey.engine.fast.decoder import Decoder
from covey.engine.fast.graphs import GraphedSteps
from covey.engine.kernels.cache import Cache, CacheShape, Rows, Run
from covey.engine.network import Decoding
from covey.engine.scheduler import Capacity, Row
from covey.engine.tree import Tokens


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
        for part in tree.split(prompts, limit=at_once, enough=at_once):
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
        decoder, packed = self._decoder, tree.pack(prompts, self._device)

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
            ends = tree.offsets([1] * len(started) + [run.tokens for run in runs.values()])[1:]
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
