"""The likeliest tokens of each row, and the cutoffs of top-k and top-p, found without a sort.

Both searches work on keys: integers that have the order of the floats whose bits they come from.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.reference import Kernels
from covey.kernels.triton.checks import Twin
from covey.kernels.triton.launch import power_of_2
from covey.kernels.triton.spans import (
    GROUP,
    SPAN,
    Logits,
    Summary,
    load_figure,
    load_logits,
    summarize,
)
from covey.types import Sampling

MAX_TOP = 128
"""The most tokens that `find_top` orders. Their candidates must fit in one program's registers."""

_DIGIT_BITS = tl.constexpr(4)
"""How many bits of top-p's cutoff one pass over the logits finds."""
_DIGITS = tl.constexpr(2**_DIGIT_BITS.value)
_MASS_UNIT = tl.constexpr(2.0**40)
"""Programs add up masses as multiples of 1 / this, since the order of integers does not matter."""


class Top(NamedTuple):
    """Each row's likeliest tokens, likeliest first. A logit of -inf marks an empty slot."""

    ids: Tensor
    logits: Tensor


@triton.jit
def _keys(values: tl.tensor) -> tl.tensor:
    """The keys of float32 values. The two zeros have one key."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value_of(key: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _select(
    values: tl.tensor, indices_ptr: tl.tensor, COUNT: tl.constexpr, BITS: tl.constexpr
) -> None:
    """Store the indices of the COUNT largest values, in no order, for all the threads to read."""
    keys = _keys(values) >> (32 - BITS)
    lowest = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= COUNT, 0, -1) << (BITS - 1)
    for step in range(BITS - 1):
        trial = lowest + (1 << (BITS - 2) >> step)
        lowest = tl.where(tl.sum((keys >= trial).to(tl.int32)) >= COUNT, trial, lowest)
    # One scan counts the larger values in its low byte, and the ties with the lowest above that.
    marks = tl.where(keys > lowest, 1, tl.where(keys == lowest, 256, 0))
    counts = tl.cumsum(marks)
    slots = tl.where(keys > lowest, counts % 256, tl.sum(marks) % 256 + counts // 256) - 1
    tl.store(indices_ptr + slots, tl.arange(0, values.shape[0]), (marks > 0) & (slots < COUNT))
    tl.debug_barrier()


@triton.jit
def _candidate_ids(groups_ptr: tl.tensor, candidates: tl.tensor) -> tl.tensor:
    """The candidates are all the tokens of the groups at `groups_ptr`, in that order."""
    return tl.load(groups_ptr + candidates // GROUP) * GROUP + candidates % GROUP


@triton.jit(do_not_specialize=["top_k"])
def _find_top(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    penalty: float,
    inverse_temperature: float,
    group_peaks_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    top_ids_ptr: tl.tensor,
    top_logits_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    top_k: int,
    top_p: float,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """The COUNT likeliest tokens lie in the COUNT groups with the highest peaks."""
    row = tl.program_id(0).to(tl.int64)
    groups_ptr = scratch_ptr + row * 3 * COUNT
    winners_ptr, keys_ptr = groups_ptr + COUNT, groups_ptr + 2 * COUNT
    group_count: tl.constexpr = SPANS * (SPAN // GROUP)
    groups = tl.arange(0, GROUP_BLOCK)
    peaks_ptr = group_peaks_ptr + row * group_count + groups
    _select(tl.load(peaks_ptr, groups < group_count, other=-float("inf")), groups_ptr, COUNT, BITS)
    candidate_ids = _candidate_ids(groups_ptr, tl.arange(0, COUNT * GROUP))
    candidates = load_logits(logits_ptr, seen_ptr, penalty, row, candidate_ids, VOCABULARY)
    _select(candidates, winners_ptr, COUNT, BITS)

    slots = tl.arange(0, COUNT)
    ids = _candidate_ids(groups_ptr, tl.load(winners_ptr + slots))
    logits = load_logits(logits_ptr, seen_ptr, penalty, row, ids, VOCABULARY)
    keys, peak = _keys(logits), tl.max(logits)
    tl.store(keys_ptr + slots, keys)
    tl.debug_barrier()
    ranks, mass_ahead = tl.zeros([COUNT], tl.int32), tl.zeros([COUNT], tl.float32)
    for other in range(COUNT):
        other_key = tl.load(keys_ptr + other)
        ahead = (other_key > keys) | ((other_key == keys) & (slots > other))
        ranks += ahead.to(tl.int32)
        other_weight = tl.exp((_value_of(other_key) - peak) * inverse_temperature)
        mass_ahead += tl.where(ahead, other_weight, 0.0)
    tl.store(top_ids_ptr + row * COUNT + ranks, ids)
    tl.store(top_logits_ptr + row * COUNT + ranks, logits)

    weights = tl.where(ranks < top_k, tl.exp((logits - peak) * inverse_temperature), 0.0)
    in_nucleus = (mass_ahead < top_p * tl.sum(weights)) | (ranks == 0) | (top_p >= 1)
    kept = tl.where((ranks < top_k) & in_nucleus, logits, float("inf"))
    tl.store(cutoffs_ptr + row, tl.min(kept))


def find_top(
    logits: Logits, summary: Summary, count: int, sampling: Sampling
) -> tuple[Top, Tensor]:
    """At least `count` likeliest tokens, and the cutoffs [rows] that hold if top-k is set."""
    count = power_of_2(max(count, sampling.top_k, 32))
    top, cutoffs = Top(logits.empty(count, dtype=torch.int32), logits.empty(count)), logits.empty()
    scratch = logits.empty(3, count, dtype=torch.int32)
    arguments = summary.group_peaks, scratch, *top, cutoffs, sampling.top_k, sampling.top_p
    group_block = power_of_2(max(summary.group_peaks.shape[1], count))
    warps = 8 if count <= 32 else 16
    logits.launch(_find_top, 1, *arguments, count, logits.bits, group_block, num_warps=warps)
    return top, cutoffs


@triton.jit
def _lowest_key(
    masses_ptr: tl.tensor, passes_done: tl.tensor, top_p: tl.tensor, PASSES: tl.constexpr
) -> tl.tensor:
    """The lowest key that top-p's cutoff can have, given the passes done so far, in int64.

    A pass has added up the mass at or above each value of its digit. The first sum of the first
    pass is the whole mass.
    """
    passes, digits = tl.arange(0, PASSES), tl.arange(0, _DIGITS)[None, :]
    done = passes[:, None] < passes_done
    masses = tl.load(masses_ptr + passes[:, None] * _DIGITS + digits, done, other=0)
    wanted = tl.load(masses_ptr, passes_done > 0, other=0).to(tl.float64) * top_p
    enough = (masses.to(tl.float64) >= wanted) & (masses > 0) & (digits > 0)
    found = tl.sum(enough.to(tl.int64), 1) << (32 - (passes + 1) * _DIGIT_BITS).to(tl.int64)
    return tl.sum(found) - 2**31


@triton.jit(do_not_specialize=["passes_done"])
def _weigh_digits(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    penalty: float,
    inverse_temperature: float,
    spans_ptr: tl.tensor,
    masses_ptr: tl.tensor,
    top_p: float,
    passes_done: int,
    PASSES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
) -> None:
    """For each value of the cutoff's next digit, add this span's mass at or above that key."""
    row, span = (tl.program_id(0) // SPANS).to(tl.int64), tl.program_id(0) % SPANS
    masses_ptr += row * PASSES * _DIGITS
    peaks = load_figure(spans_ptr, row, 0, SPANS, SPAN_BLOCK)
    peak = tl.max(peaks)
    span_peak = tl.load(spans_ptr + row * 4 * SPANS + span)
    peak_weights = tl.exp((peaks - peak) * inverse_temperature)
    span_masses = load_figure(spans_ptr, row, 1, SPANS, SPAN_BLOCK) * peak_weights
    # Most spans are not read: the tokens of other spans above this one's peak fill the nucleus.
    most_below = tl.exp((span_peak - peak) * inverse_temperature) * SPAN
    least_above = tl.where(peaks > span_peak, tl.maximum(peak_weights, span_masses - most_below), 0)
    if tl.sum(least_above) > 1.001 * top_p * tl.sum(span_masses):
        if passes_done == 0:
            own_mass = tl.sum(tl.where(tl.arange(0, SPAN_BLOCK) == span, span_masses, 0.0))
            tl.atomic_add(masses_ptr, (own_mass * _MASS_UNIT).to(tl.int64), sem="relaxed")
        return

    ids = span * SPAN + tl.arange(0, SPAN)
    logits = load_logits(logits_ptr, seen_ptr, penalty, row, ids, VOCABULARY)
    keys = _keys(logits)
    weights = tl.exp((logits - peak) * inverse_temperature)
    lowest = _lowest_key(masses_ptr, passes_done, top_p, PASSES)
    stride = tl.full([], 1, tl.int64) << (32 - (passes_done + 1) * _DIGIT_BITS)
    digits, masses = tl.arange(0, _DIGITS), tl.zeros([_DIGITS], tl.float32)
    for digit in range(_DIGITS):
        mass = tl.sum(tl.where(keys >= (lowest + stride * digit).to(tl.int32), weights, 0.0))
        masses = tl.where(digits == digit, mass, masses)
    sums_ptr = masses_ptr + passes_done * _DIGITS + digits
    tl.atomic_add(sums_ptr, (masses * _MASS_UNIT).to(tl.int64), sem="relaxed")


@triton.jit
def _read_cutoff(
    masses_ptr: tl.tensor, cutoffs_ptr: tl.tensor, top_p: float, PASSES: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    key = _lowest_key(masses_ptr + row * PASSES * _DIGITS, PASSES, top_p, PASSES)
    key = tl.maximum(key, -0x7F800000).to(tl.int32)  # The keys below -inf's are NaNs.
    tl.store(cutoffs_ptr + row, _value_of(key))


def find_nucleus(logits: Logits, summary: Summary, top_p: float) -> Tensor:
    """Top-p's cutoffs [rows], found a digit at a time, however many tokens the nucleus holds."""
    passes = logits.bits // _DIGIT_BITS.value
    masses = logits.empty(passes, _DIGITS.value, dtype=torch.int64).zero_()
    for done in range(passes):
        logits.launch(_weigh_digits, logits.spans, summary.spans, masses, top_p, done, passes)
    cutoffs = logits.empty()
    _read_cutoff[(len(cutoffs),)](masses, cutoffs, top_p, passes, num_warps=1)
    return cutoffs


def _find_cutoff(values: Tensor, sampling: Sampling) -> Tensor:
    logits = Logits.of(values, sampling, None)
    summary = summarize(logits)
    if sampling.top_k:
        return find_top(logits, summary, 0, sampling)[1][:, None]
    return find_nucleus(logits, summary, sampling.top_p)[:, None]


def typical(sampling: Sampling) -> Sampling:
    """Settings that launch the same kernels as `sampling`, so that one check serves many."""
    return Sampling(
        temperature=0.7 if sampling.temperature else 0,
        top_k=sampling.top_k,
        top_p=0.9 if sampling.top_p < 1 else 1,
        repetition_penalty=1.3 if sampling.repetition_penalty != 1 else 1,
    )


def example_logits(rng: torch.Generator, dtype: torch.dtype, vocabulary: int) -> Tensor:
    """Rows from flat to sharp, with so many ties that rounding cannot move top-p's cutoff."""
    spreads, offsets = torch.tensor([[1, 2, 4, 8], [0, -20, 5, 0]])[:, :, None]
    logits = torch.randn(4, vocabulary, generator=rng) * spreads + offsets
    logits[1, : vocabulary // 2] = -torch.inf
    return ((logits * 7).round() / 7).to(dtype)


def _example(
    rng: torch.Generator, dtype: torch.dtype, vocabulary: int, sampling: Sampling
) -> tuple:
    return example_logits(rng, dtype, vocabulary), sampling


FIND_CUTOFF = Twin("find_cutoff", _find_cutoff, Kernels().find_cutoff, _example)
