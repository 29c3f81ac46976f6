"""`KVCache.decode` in Triton: attention from one new token of each sequence to its pages.

The keys are split into parts, so that a few long sequences still fill the GPU. One kernel attends
to each part, and a second merges the parts with the new token, which it also stores. A prompt is
read once for several sequences of its group, whose queries fill the rows of one matrix product.

Lengths and addresses are read on the device. So one CUDA graph serves every step of a batch size,
even after the cache has grown, or has been freed for the learner and allocated again.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.kv_cache import PAGE_TOKENS, DecodeRow, KVCache, NewPage, pages_for
from covey.kernels.prefix_tree import Branches
from covey.kernels.transfers import staged
from covey.kernels.triton.checks import Checks, Twin
from covey.kernels.triton.launch import ceil_div, dense, power_of_2
from covey.kernels.triton.varlen_attention import attend_branches

PROGRAMS = 1024
"""The keys are split until there are about this many programs."""
TILE_BYTES = 16 * 1024
"""The most that one tile of keys may take of shared memory."""
WARPS, STAGES = 4, 3
REGISTERS = 168
"""Three programs then fit a multiprocessor. Left to choose, the assembler spills a few."""

_MAX_SPLITS = tl.constexpr(16)
_PAGE = tl.constexpr(PAGE_TOKENS)
_ROW = tl.constexpr(len(DecodeRow._fields))
_SLOT, _LENGTH, _PROMPT_SLOT, _PROMPT_LENGTH, _GROUP_INDEX = (
    tl.constexpr(DecodeRow._fields.index(name))
    for name in ("slot", "length", "prompt_slot", "prompt_length", "group_index")
)
_NO_WINDOW = 2**30


@triton.jit
def _field(rows_ptr: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(rows_ptr + row * _ROW + FIELD).to(tl.int32)


@triton.jit
def _pool_and_pages(
    addresses_ptr: tl.tensor, layer: tl.tensor, slot: tl.tensor, like_ptr: tl.tensor
) -> tuple:
    """Pointers to a layer's pool, and to a slot's row of the block table."""
    table_ptr = tl.load(addresses_ptr).to(tl.pointer_type(tl.int32))
    pool_ptr = tl.load(addresses_ptr + 2 + layer).to(like_ptr.dtype)
    return tl.multiple_of(pool_ptr, 16), table_ptr + slot * tl.load(addresses_ptr + 1)


@triton.jit
def _place(pages_ptr: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Where a slot's token is in a pool, in tokens. In int64, as a pool can pass 2**31 values."""
    number = token // _PAGE
    return (tl.load(pages_ptr + number).to(tl.int64) - number) * _PAGE + token


@triton.jit
def _sharers(rows_ptr: tl.tensor, row: tl.tensor, count: tl.tensor, MOST: tl.constexpr) -> tuple:
    """The first of the adjacent rows that read this row's prompt together, and their number."""
    group_index = _field(rows_ptr, row, _GROUP_INDEX)
    before, steps = group_index % MOST, tl.arange(0, 16)
    others = row - before + steps
    found = tl.load(rows_ptr + others * _ROW + _GROUP_INDEX, (steps < MOST) & (others < count), -1)
    return row - before, tl.sum((found == group_index - before + steps).to(tl.int32))


@triton.jit
def _attend_to_part(
    queries: tl.tensor,
    first_visible: tl.tensor,
    live: tl.tensor,
    keys_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    length: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    means_ptrs: tl.tensor,
    log_masses_ptrs: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Attend from the `live` queries to one part of a slot. Stores each one's mean and log mass."""
    first_tile = tl.min(tl.where(live, tl.maximum(first_visible, 0), length)) // TILE
    # A part of one tile would write half as many bytes as it reads.
    size = tl.maximum(tl.cdiv(tl.cdiv(length, TILE) - first_tile, parts), 2) * TILE
    start = first_tile * TILE + part * size
    stop = tl.minimum(start + size, length)
    dims, tokens = tl.arange(0, queries.shape[1]), tl.arange(0, TILE)
    offsets = tokens[:, None] * (2 * KV_HEADS * DIM) + dims
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)
    mass = tl.zeros([queries.shape[0]], tl.float32)
    sums = tl.zeros(queries.shape, tl.float32)
    for at in range(start, stop, TILE):
        place = _place(pages_ptr, at)
        tile_ptrs = keys_ptr + place * (2 * KV_HEADS * DIM) + offsets
        written = (at + tokens < stop)[:, None] & (dims < DIM)
        keys = tl.load(tile_ptrs, written, 0.0)
        values = tl.load(tile_ptrs + KV_HEADS * DIM, written, 0.0)
        scores = _capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, SOFTCAP)
        visible = (at + tokens < stop) & (at + tokens >= first_visible[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee"
        )
    tl.store(log_masses_ptrs, peak + tl.log(mass), live)
    has_mass = (live & (mass != 0))[:, None]
    tl.store(means_ptrs[:, None] + dims, sums / mass[:, None], has_mass & (dims < DIM))


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit(do_not_specialize=["layer", "count", "splits", "width", "window"])
def _attend_to_parts(
    qkv_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    means_ptr: tl.tensor,
    log_masses_ptr: tl.tensor,
    layer: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SHARERS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For one row and key-value head: a part of the row's own slot, then a part of its prompt.

    A head has `width` results: one for each of the `splits`, then those of the prompt's parts.
    """
    row, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, group = tl.program_id(1), HEADS // KV_HEADS
    first_row, sharers = _sharers(rows_ptr, row, count, SHARERS)
    query_rows = first_row + tl.arange(0, QUERIES) // group
    heads, dims = kv_head * group + tl.arange(0, QUERIES) % group, tl.arange(0, BLOCK_DIM)
    shared = query_rows < first_row + sharers
    query_ptrs = qkv_ptr + (query_rows * (HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + dims
    queries = tl.load(query_ptrs, shared[:, None] & (dims < DIM), 0.0)
    lengths = tl.load(rows_ptr + query_rows * _ROW + _LENGTH, shared, 0).to(tl.int32)
    results = (query_rows * HEADS + heads) * width

    slot = _field(rows_ptr, row, _SLOT)
    pool_ptr, pages_ptr = _pool_and_pages(addresses_ptr, layer, slot, qkv_ptr)
    _attend_to_part(
        queries,
        lengths + 1 - window,
        query_rows == row,
        pool_ptr + kv_head * DIM,
        pages_ptr,
        _field(rows_ptr, row, _LENGTH),
        split,
        splits,
        means_ptr + (results + split) * DIM,
        log_masses_ptr + results + split,
        scale,
        KV_HEADS,
        DIM,
        TILE,
        SOFTCAP,
    )

    part, parts = (row - first_row) * splits + split, tl.minimum(sharers * splits, _MAX_SPLITS)
    if part < parts:
        slot, length = _field(rows_ptr, row, _PROMPT_SLOT), _field(rows_ptr, row, _PROMPT_LENGTH)
        pool_ptr, pages_ptr = _pool_and_pages(addresses_ptr, layer, slot, qkv_ptr)
        _attend_to_part(
            queries,
            length + lengths + 1 - window,
            shared,
            pool_ptr + kv_head * DIM,
            pages_ptr,
            length,
            part,
            parts,
            means_ptr + (results + splits + part) * DIM,
            log_masses_ptr + results + splits + part,
            scale,
            KV_HEADS,
            DIM,
            TILE,
            SOFTCAP,
        )


@triton.jit(do_not_specialize=["layer", "count", "splits", "width"])
def _merge_parts(
    qkv_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    means_ptr: tl.tensor,
    log_masses_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    layer: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SHARERS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """For one row and head: merge the parts, the new token and any sink, and store that token."""
    row, head, group = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, HEADS // KV_HEADS
    dims, parts = tl.arange(0, BLOCK_DIM), tl.arange(0, 2 * _MAX_SPLITS)
    token_ptrs = qkv_ptr + row * ((HEADS + 2 * KV_HEADS) * DIM) + dims
    query = tl.load(token_ptrs + head * DIM, dims < DIM, 0.0)
    key = tl.load(token_ptrs + (HEADS + head // group) * DIM, dims < DIM, 0.0)
    value = tl.load(token_ptrs + (HEADS + KV_HEADS + head // group) * DIM, dims < DIM, 0.0)
    score = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32)) * scale, SOFTCAP)

    _, sharers = _sharers(rows_ptr, row, count, SHARERS)
    results = tl.program_id(0) * width + parts
    written = parts < splits + tl.minimum(sharers * splits, _MAX_SPLITS)
    log_masses = tl.load(log_masses_ptr + results, written, -float("inf"))
    has_mean = (log_masses != -float("inf"))[:, None] & (dims < DIM)
    means = tl.load(means_ptr + results[:, None] * DIM + dims, has_mean, 0.0)
    peak = tl.maximum(tl.max(log_masses), score)
    weights, weight = tl.exp(log_masses - peak), tl.exp(score - peak)
    mass = tl.sum(weights) + weight
    if sinks_ptr is not None:
        mass += tl.exp(tl.load(sinks_ptr + head).to(tl.float32) - peak)
    sums = tl.sum(weights[:, None] * means, 0) + weight * value.to(tl.float32)
    tl.store(outputs_ptr + tl.program_id(0) * DIM + dims, sums / mass, dims < DIM)

    if head % group == 0:
        slot, length = _field(rows_ptr, row, _SLOT), _field(rows_ptr, row, _LENGTH)
        pool_ptr, pages_ptr = _pool_and_pages(addresses_ptr, layer, slot, qkv_ptr)
        place = _place(pages_ptr, length)
        key_ptrs = pool_ptr + (place * (2 * KV_HEADS) + head // group) * DIM + dims
        tl.store(key_ptrs, key, dims < DIM)
        tl.store(key_ptrs + KV_HEADS * DIM, value, dims < DIM)


def decode(
    qkv: Tensor,
    rows: Tensor,
    addresses: Tensor,
    layer: int,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    """Launch both kernels. `addresses` is as in `TritonKVCache`."""
    count, group, block_dim = len(qkv), spec.heads // spec.kv_heads, power_of_2(spec.head_dim)
    block_dim, queries = max(16, block_dim), max(16, power_of_2(group))
    sharers = queries // group
    splits = min(ceil_div(PROGRAMS, count * spec.kv_heads), _MAX_SPLITS.value)
    width = splits + min(sharers * splits, _MAX_SPLITS.value)
    means = qkv.new_empty(count, spec.heads, width, spec.head_dim, dtype=torch.float32)
    log_masses = qkv.new_empty(count, spec.heads, width, dtype=torch.float32)
    outputs = qkv.new_empty(count, spec.heads * spec.head_dim)
    tensors = dense(qkv), dense(rows), addresses, means, log_masses
    numbers = layer, count, splits, width, spec.scale
    sizes = spec.heads, spec.kv_heads, spec.head_dim, spec.softcap, sharers, block_dim
    # Float32 products take no tensor cores, and hold their operands in registers.
    tile_bytes = TILE_BYTES if qkv.itemsize == 2 else TILE_BYTES // 2
    tile = min(max(tile_bytes // (block_dim * qkv.itemsize), 16), PAGE_TOKENS)
    wide = queries * block_dim * qkv.itemsize > 8192
    _attend_to_parts[count * spec.kv_heads, splits](
        *tensors,
        *numbers,
        spec.window or _NO_WINDOW,
        *sizes,
        queries,
        tile,
        num_warps=2 * WARPS if wide else WARPS,
        num_stages=STAGES,
        maxnreg=255 if wide or qkv.itemsize == 4 or block_dim > 128 else REGISTERS,
    )
    _merge_parts[(count * spec.heads,)](
        *tensors, sinks, outputs, *numbers, *sizes, num_warps=max(2, block_dim // 64)
    )
    return outputs


class TritonKVCache(KVCache):
    """The reference's pools, with Triton's decode step and a fused attention for prefill."""

    def __init__(
        self,
        checks: Checks,
        layers: Sequence[AttentionSpec],
        slots: int,
        max_pages: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__(layers, slots, max_pages, dtype, device)
        self._checks = checks
        self._addresses = torch.zeros(2 + len(layers), dtype=torch.int64, device=device)
        """The block table's address and width, then each pool's address."""
        self._uploaded: list[int] = []

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        super().assign(new_pages)
        if (addresses := _addresses(self)) != self._uploaded:
            self._addresses.copy_(staged(torch.tensor(addresses), self.device), non_blocking=True)
            self._uploaded = addresses

    def decode(self, rows: Tensor) -> Attend:
        reference = cache(partial(super().decode, rows))

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            spec = self.layers[layer]
            if self._checks.passes(DECODE, (qkv.dtype, spec, sinks is not None), self.device):
                return decode(qkv, rows, self._addresses, layer, spec, sinks)
            return reference()(layer, qkv, sinks)

        return attend

    def _attend_branches(
        self,
        queries: Tensor,
        kv: Tensor,
        branches: Branches,
        spec: AttentionSpec,
        sinks: Tensor | None,
    ) -> Tensor:
        return attend_branches(self._checks, queries, kv, branches, spec, sinks)


def _addresses(kv_cache: KVCache) -> list[int]:
    table = kv_cache.block_table
    return [table.data_ptr(), table.shape[1], *map(Tensor.data_ptr, kv_cache.pools)]


# The check's slots: two prompts, three sequences of the first, and one of the second.
_EXAMPLE_ROWS = [
    DecodeRow(0, 3, 0, 1, 300, 0),
    DecodeRow(0, 4, 64, 1, 300, 1),
    DecodeRow(0, 5, 333, 1, 300, 2),
    DecodeRow(0, 6, 7, 2, 5, 0),
]
_EXAMPLE_PAGES = [
    (slot, number)
    for slot, tokens in [(1, 300), (2, 5), *((r.slot, r.length + 1) for r in _EXAMPLE_ROWS)]
    for number in range(pages_for(tokens))
]


def _example(
    rng: torch.Generator, dtype: torch.dtype, spec: AttentionSpec, has_sinks: bool
) -> tuple:
    pool_size = len(_EXAMPLE_PAGES) + 1, PAGE_TOKENS, 2 * spec.kv_heads, spec.head_dim
    qkv_size = 2, len(_EXAMPLE_ROWS), spec.heads + 2 * spec.kv_heads, spec.head_dim
    qkv, pool = (torch.randn(size, generator=rng) for size in (qkv_size, pool_size))
    qkv[:, :, : spec.heads] /= spec.scale * spec.head_dim**0.5
    sinks = 5 + torch.randn(spec.heads, generator=rng) if has_sinks else None
    return qkv.to(dtype), pool.to(dtype), spec, sinks


def _two_steps(
    qkv: Tensor, pool: Tensor, spec: AttentionSpec, sinks: Tensor | None, *, in_triton: bool
) -> Tensor:
    """Two decode steps on a filled pool, so that the second reads what the first has stored."""
    kv_cache = KVCache([spec], 7, len(pool), pool.dtype, pool.device)
    kv_cache.assign([NewPage(*at, len(pool) - 1 - n) for n, at in enumerate(_EXAMPLE_PAGES)])
    kv_cache.pools[0].copy_(pool)
    addresses, outputs = torch.tensor(_addresses(kv_cache), device=pool.device), []
    for step in range(2):
        later = [row._replace(length=row.length + step) for row in _EXAMPLE_ROWS]
        rows = torch.tensor(later, device=pool.device)
        if in_triton:
            outputs.append(decode(qkv[step], rows, addresses, 0, spec, sinks))
        else:
            outputs.append(kv_cache.decode(rows)(0, qkv[step], sinks))
    return torch.stack(outputs)


DECODE = Twin(
    "decode attention",
    partial(_two_steps, in_triton=True),
    partial(_two_steps, in_triton=False),
    _example,
)
