"""Summarise rows of logits a span at a time, so that even one row is work for many programs.

A span is `SPAN` neighbouring tokens. Its size never depends on the batch, so no result does.
A logit's weight is exp((logit - peak) / temperature), and a mass is a sum of weights.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.native.library import require_shape
from covey.kernels.triton.launch import ceil_div, dense, power_of_2
from covey.types import Sampling

SPAN = tl.constexpr(4096)
GROUP = tl.constexpr(64)
"""The peak of each group of this many tokens is kept too, as an index to the likeliest tokens."""
WARPS = 8


@dataclass(frozen=True)
class Logits:
    """Rows of logits, and the penalty and temperature that every kernel applies as it reads."""

    values: Tensor
    seen: Tensor | None
    penalty: float
    inverse_temperature: float

    @classmethod
    def of(cls, values: Tensor, sampling: Sampling, seen: Tensor | None) -> "Logits":
        if seen is not None:
            require_shape(seen, *values.shape)
            seen = dense(seen.bool())
        penalty, temperature = sampling.repetition_penalty, sampling.temperature or 1
        return cls(dense(values), seen, penalty, 1 / temperature)

    @property
    def spans(self) -> int:
        return ceil_div(self.values.shape[1], SPAN.value)

    @property
    def bits(self) -> int:
        """How many leading bits of a penalised logit in float32 can be other than 0."""
        return 16 if self.values.dtype == torch.bfloat16 and self.seen is None else 32

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An uninitialised tensor with `shape` for each row."""
        return self.values.new_empty(len(self.values), *shape, dtype=dtype)

    def launch(
        self, kernel: Any, programs: int, *arguments: Any, num_warps: int = WARPS, **sizes: Any
    ) -> None:
        """Launch `programs` for each row, of a kernel whose arguments start with these fields."""
        rows, vocabulary = self.values.shape
        fields = self.values, self.seen, self.penalty, self.inverse_temperature
        sizes.update(VOCABULARY=vocabulary, SPANS=self.spans, SPAN_BLOCK=power_of_2(self.spans))
        sizes = {name: size for name, size in sizes.items() if name in kernel.arg_names}
        kernel[(rows * programs,)](*fields, *arguments, **sizes, num_warps=num_warps)


class Summary(NamedTuple):
    """Float32 figures of each row's spans. Weights are relative to their own span's peak."""

    spans: Tensor
    """[rows, 4, spans]: the peak, mass, sum of weight * log weight, and count of finite logits."""
    group_peaks: Tensor
    """[rows, spans * SPAN / GROUP]."""


@triton.jit
def load_logits(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    penalty: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """A row's penalised logits at `ids`, in float32, and -inf beyond the vocabulary."""
    at, inside = row * VOCABULARY + ids, ids < VOCABULARY
    logits = tl.load(logits_ptr + at, inside, other=-float("inf")).to(tl.float32)
    if seen_ptr is not None:
        # Rounded exactly as PyTorch does, so that the learner sees the same ties.
        penalised = tl.where(logits < 0, logits * penalty, tl.div_rn(logits, penalty))
        logits = tl.where(tl.load(seen_ptr + at, inside, other=False), penalised, logits)
    return logits


@triton.jit
def load_figure(
    spans_ptr: tl.tensor,
    row: tl.tensor,
    FIGURE: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
) -> tl.tensor:
    """One of the four figures of `Summary.spans`, for all of a row's spans."""
    spans = tl.arange(0, SPAN_BLOCK)
    padding: tl.constexpr = -float("inf") if FIGURE == 0 else 0.0
    return tl.load(spans_ptr + (row * 4 + FIGURE) * SPANS + spans, spans < SPANS, other=padding)


@triton.jit
def _summarize(
    logits_ptr: tl.tensor,
    seen_ptr: tl.tensor,
    penalty: float,
    inverse_temperature: float,
    spans_ptr: tl.tensor,
    group_peaks_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor,
    VOCABULARY: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, span = program // SPANS, tl.program_id(0) % SPANS
    spans_ptr += row * 4 * SPANS + span
    if cutoffs_ptr is not None:
        cutoff = tl.load(cutoffs_ptr + row)
        if tl.load(spans_ptr) < cutoff:
            return
    groups = tl.arange(0, SPAN // GROUP)
    ids = span * SPAN + groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logits = load_logits(logits_ptr, seen_ptr, penalty, row, ids, VOCABULARY)
    if cutoffs_ptr is not None:
        logits = tl.where(logits < cutoff, -float("inf"), logits)
        peak = tl.load(spans_ptr)
    else:
        group_peaks = tl.max(logits, 1)
        tl.store(group_peaks_ptr + program * (SPAN // GROUP) + groups, group_peaks)
        peak = tl.max(group_peaks)
        tl.store(spans_ptr, peak)
    log_weights = (logits - tl.where(peak == -float("inf"), 0.0, peak)) * inverse_temperature
    weights = tl.exp(log_weights)
    tl.store(spans_ptr + SPANS, _total(weights))
    tl.store(spans_ptr + 2 * SPANS, _total(weights * tl.maximum(log_weights, -1e4)))
    tl.store(spans_ptr + 3 * SPANS, _total(tl.where(logits > -float("inf"), 1.0, 0.0)))


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(values, [SPAN], can_reorder=True))


def summarize(logits: Logits) -> Summary:
    """Read the logits once, and summarise each span."""
    groups = logits.spans * SPAN.value // GROUP.value
    summary = Summary(logits.empty(4, logits.spans), logits.empty(groups))
    logits.launch(_summarize, logits.spans, *summary, None)
    return summary


def truncate(logits: Logits, summary: Summary, cutoffs: Tensor) -> None:
    """Summarise again, in place, without the logits below each row's cutoff.

    A span whose peak is below the cutoff is not read and not changed. The caller must ignore it.
    """
    logits.launch(_summarize, logits.spans, summary.spans, None, cutoffs)
