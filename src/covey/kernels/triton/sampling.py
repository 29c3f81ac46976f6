"""`Kernels.sample` in Triton.

The logits are read once to summarise their spans. One program a row then picks a span from the
summaries, a group from that span, and a token from that group. Top-k, top-p and the top-k head add
the work of `cutoff.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.native.library import require_shape
from covey.kernels.reference import UNTRUNCATED, Kernels, SampledTokens
from covey.kernels.triton.checks import Twin
from covey.kernels.triton.cutoff import example_logits, find_nucleus, find_top
from covey.kernels.triton.spans import (
    GROUP,
    SPAN,
    Logits,
    load_figure,
    load_logits,
    summarize,
    truncate,
)
from covey.maths.truncation import reshape
from covey.types import NO_TOKEN, Sampling

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_UNTRUNCATED = tl.constexpr(UNTRUNCATED)


@triton.jit
def _pick(masses: tl.tensor, has_peak: tl.tensor, threshold: tl.tensor, greedy: tl.tensor) -> tuple:
    """Choose among the parts of a row, and return the index and what is left of the threshold.

    It is the first part whose running mass passes the threshold, but never one of mass 0. If
    `greedy`, it is the first that has the row's peak. With NaNs it is any part.
    """
    indices, masses = tl.arange(0, masses.shape[0]), masses.to(tl.float64)
    passed = (tl.cumsum(masses) > threshold) & (masses > 0)
    last_possible = tl.max(tl.where(masses > 0, indices, 0))
    index = tl.min(tl.where(tl.where(greedy != 0, has_peak, passed), indices, last_possible))
    return index, threshold - tl.sum(tl.where(indices < index, masses, 0.0))


@triton.jit(do_not_specialize=["uniforms_ptr", "head_size", "greedy", "truncates"])
def _draw(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    penalty: float,
    inverse_temperature: float,
    spans_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    top_ids_ptr: tl.tensor,
    top_logits_ptr: tl.tensor,
    uniforms_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    head_ids_ptr: tl.tensor,
    head_logprobs_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    head_size: int,
    greedy: int,
    truncates: int,
    TOP: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    cutoff = -float("inf") if cutoffs_ptr is None else tl.load(cutoffs_ptr + row)
    peaks = load_figure(spans_ptr, row, 0, SPANS, SPAN_BLOCK)
    peak = tl.max(peaks)
    offsets = (peaks - peak) * inverse_temperature
    # A span below the cutoff is multiplied by 0 and not skipped, so that a NaN in it shows.
    scales = tl.where(peaks < cutoff, 0.0, tl.exp(offsets))
    masses = load_figure(spans_ptr, row, 1, SPANS, SPAN_BLOCK) * scales
    moments = load_figure(spans_ptr, row, 2, SPANS, SPAN_BLOCK) * scales
    counts = tl.where(peaks < cutoff, 0.0, load_figure(spans_ptr, row, 3, SPANS, SPAN_BLOCK))
    mass = tl.sum(masses.to(tl.float64))
    log_mass = tl.log(mass.to(tl.float32))
    moment = tl.sum(moments + masses * tl.maximum(offsets, -1e4))
    tl.store(entropy_ptr + row, log_mass - moment / mass.to(tl.float32))
    tl.store(kept_ptr + row, tl.where(truncates != 0, tl.sum(counts.to(tl.int32)), _UNTRUNCATED))

    span, threshold = _pick(masses, peaks == peak, tl.load(uniforms_ptr + row) * mass, greedy)
    in_group = tl.arange(0, GROUP)
    span_ids = span * SPAN + tl.arange(0, SPAN // GROUP)[:, None] * GROUP + in_group[None, :]
    groups = load_logits(logits_ptr, seen_ptr, penalty, row, span_ids, VOCABULARY)
    weights = tl.where(groups < cutoff, 0.0, tl.exp((groups - peak) * inverse_temperature))
    group, threshold = _pick(tl.sum(weights, 1), tl.max(groups, 1) == peak, threshold, greedy)
    start = span * SPAN + group * GROUP
    ids = start + in_group
    logits = load_logits(logits_ptr, seen_ptr, penalty, row, ids, VOCABULARY)
    log_weights = (tl.where(logits < cutoff, -float("inf"), logits) - peak) * inverse_temperature
    offset, _ = _pick(tl.exp(log_weights), logits == peak, threshold, greedy)
    token = tl.minimum(start + offset, VOCABULARY - 1)
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, tl.sum(tl.where(ids == token, log_weights, 0.0)) - log_mass)

    if top_ids_ptr is not None:
        slots = tl.arange(0, TOP)
        top_ids = tl.load(top_ids_ptr + row * TOP + slots)
        top_logits = tl.load(top_logits_ptr + row * TOP + slots)
        empty = (top_logits < cutoff) | (top_logits == -float("inf"))
        top_logprobs = (top_logits - peak) * inverse_temperature - log_mass
        at, wanted = row * head_size + slots, slots < head_size
        tl.store(head_ids_ptr + at, tl.where(empty, _NO_TOKEN, top_ids), wanted)
        tl.store(head_logprobs_ptr + at, tl.where(empty, -float("inf"), top_logprobs), wanted)


def _sample(
    values: Tensor, uniforms: Tensor, sampling: Sampling, top_logprobs: int, seen: Tensor | None
) -> SampledTokens:
    require_shape(uniforms, len(values))
    logits, greedy = Logits.of(values, sampling, seen), sampling.temperature == 0
    summary = summarize(logits)
    top = cutoffs = None
    if top_logprobs or (sampling.top_k and not greedy):
        top, cutoffs = find_top(logits, summary, top_logprobs, sampling)
    if greedy or not sampling.truncates:
        cutoffs = None
    elif not sampling.top_k:
        cutoffs = find_nucleus(logits, summary, sampling.top_p)
    if cutoffs is not None:
        truncate(logits, summary, cutoffs)
    sampled = SampledTokens(
        tokens=logits.empty(dtype=torch.int64),
        logprobs=logits.empty(),
        entropy=logits.empty(),
        head_ids=logits.empty(top_logprobs, dtype=torch.int64),
        head_logprobs=logits.empty(top_logprobs),
        kept=logits.empty(dtype=torch.int64),
    )
    inputs = summary.spans, cutoffs, *(top or (None, None)), uniforms.double().contiguous()
    settings = top_logprobs, int(greedy), int(sampling.truncates), top.ids.shape[1] if top else 0
    logits.launch(_draw, 1, *inputs, *sampled, *settings)
    return sampled


def _example(
    rng: torch.Generator,
    dtype: torch.dtype,
    vocabulary: int,
    sampling: Sampling,
    top_logprobs: int,
) -> tuple:
    logits = example_logits(rng, dtype, vocabulary)
    seen = None
    if sampling.repetition_penalty != 1:
        seen = torch.rand(logits.shape, generator=rng) < 0.5
    reshaped = reshape(logits, sampling, seen).double()
    probabilities = (reshaped / (sampling.temperature or 1)).softmax(1)
    # Each uniform lies amid a likely token's share, where rounding cannot change the token.
    likely = probabilities >= probabilities.amax(1, keepdim=True) / 2
    tokens = torch.multinomial(likely.float(), 1, generator=rng)
    uniforms = (probabilities.cumsum(1) - probabilities / 2).gather(1, tokens)[:, 0]
    return logits, uniforms, sampling, top_logprobs, seen


def _results(
    sampled: SampledTokens,
    logits: Tensor,
    uniforms: Tensor,
    sampling: Sampling,
    top_logprobs: int,
    seen: Tensor | None,
) -> Sequence[Tensor]:
    """Tied tokens may come in any order, so the head's ids are compared through their logits."""
    ids = sampled.head_ids
    penalised = reshape(logits, replace(sampling, temperature=0), seen)
    of_ids = penalised.gather(1, ids.clamp(0, logits.shape[1] - 1))
    distinct = (ids[:, :, None] != ids[:, None, :]).sum((1, 2))
    head = of_ids.masked_fill(ids == NO_TOKEN, -torch.inf), distinct, sampled.head_logprobs
    return sampled.tokens, sampled.logprobs, sampled.entropy, sampled.kept, *head


SAMPLE = Twin("sample", _sample, Kernels().sample, _example, _results)
