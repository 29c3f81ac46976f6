"""`Kernels.logprobs` in Triton: a log-softmax that reads the logits once, a row to a program."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.native.library import require_shape
from covey.kernels.reference import Kernels
from covey.kernels.triton.checks import Twin
from covey.kernels.triton.launch import Gradients, dense, power_of_2, warps_for
from covey.types import NO_TOKEN

BLOCK = 8192
"""How many logits a program reads at a time."""

_LANE = tl.constexpr(8)
"""Each run of this many logits has its own running peak, so the loop needs no other thread."""
_TARGET_BLOCK = tl.constexpr(32)
_NO_TOKEN = tl.constexpr(NO_TOKEN)


@triton.jit(do_not_specialize=["targets_ptr", "count"])
def _logprobs(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    inverse_temperature: float,
    count: int,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCABULARY
    block = tl.arange(0, BLOCK // _LANE)[:, None] * _LANE + tl.arange(0, _LANE)[None, :]
    peaks = tl.full([BLOCK // _LANE], -3e38, tl.float32)  # Finite, since -inf - -inf is NaN.
    masses = tl.zeros([BLOCK // _LANE], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + block
        logits = tl.load(logits_ptr + ids, ids < VOCABULARY, other=-float("inf")).to(tl.float32)
        new_peaks = tl.maximum(peaks, tl.max(logits, 1))
        masses *= tl.exp((peaks - new_peaks) * inverse_temperature)
        masses += tl.sum(tl.exp((logits - new_peaks[:, None]) * inverse_temperature), 1)
        peaks = new_peaks
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp((peaks - peak) * inverse_temperature)))
    tl.store(normalizers_ptr + 2 * row, peak)
    tl.store(normalizers_ptr + 2 * row + 1, log_mass)

    for start in range(0, count, _TARGET_BLOCK):
        slots = start + tl.arange(0, _TARGET_BLOCK)
        targets = tl.load(targets_ptr + row * count + slots, slots < count, other=_NO_TOKEN)
        is_token = (targets >= 0) & (targets < VOCABULARY)
        # To raise for a target outside the vocabulary, the host would have to wait. It gets NaN.
        logit = tl.load(logits_ptr + targets, is_token, other=float("nan")).to(tl.float32)
        chosen = (logit - peak) * inverse_temperature - log_mass
        chosen = tl.where(targets == _NO_TOKEN, -float("inf"), chosen)
        tl.store(chosen_ptr + row * count + slots, chosen, slots < count)


@triton.jit
def _load_targets(
    targets_ptr: tl.tensor, grad_ptr: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple:
    """A block of a row's targets, and their gradients, which are 0 in the empty slots."""
    slots = start + tl.arange(0, _TARGET_BLOCK)
    targets = tl.load(targets_ptr + slots, slots < count, other=_NO_TOKEN)
    return targets, tl.load(grad_ptr + slots, targets != _NO_TOKEN, other=0.0)


@triton.jit(do_not_specialize=["targets_ptr", "chosen_grad_ptr", "count"])
def _logprobs_backward(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    chosen_grad_ptr: tl.tensor,
    inverse_temperature: float,
    count: int,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite each logit with (its targets' gradient - its probability * all targets') / T."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCABULARY
    targets_ptr += row * count
    chosen_grad_ptr += row * count
    grad_sums = tl.zeros([_TARGET_BLOCK], tl.float32)
    for start in range(0, count, _TARGET_BLOCK):
        grad_sums += _load_targets(targets_ptr, chosen_grad_ptr, start, count)[1]
    grad_sum = tl.sum(grad_sums)

    peak, log_mass = tl.load(normalizers_ptr + 2 * row), tl.load(normalizers_ptr + 2 * row + 1)
    scale = -grad_sum * inverse_temperature * tl.exp(-log_mass)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(logits_ptr + ids, ids < VOCABULARY).to(tl.float32)
        weights = tl.exp((logits - peak) * inverse_temperature)
        tl.store(logits_ptr + ids, weights * scale, ids < VOCABULARY)
    tl.debug_barrier()  # Other threads wrote the cells that are written again below.

    # The two terms nearly cancel at a likely target, so they are joined before rounding.
    for start in range(0, count, _TARGET_BLOCK):
        slots = start + tl.arange(0, _TARGET_BLOCK)
        targets = tl.load(targets_ptr + slots, slots < count, other=_NO_TOKEN)
        grad = -grad_sum * tl.exp(tl.load(chosen_ptr + row * count + slots, slots < count))
        for other_start in range(0, count, _TARGET_BLOCK):  # A token may be a target twice.
            others, other_grads = _load_targets(targets_ptr, chosen_grad_ptr, other_start, count)
            same = targets[:, None] == others[None, :]
            grad += tl.sum(tl.where(same, other_grads[None, :], 0.0), 1)
        is_token = (targets >= 0) & (targets < VOCABULARY)
        tl.store(logits_ptr + targets, grad * inverse_temperature, is_token)


def _launch(
    kernel: Any, temperature: float, logits: Tensor, targets: Tensor, *more: Tensor
) -> None:
    rows, vocabulary = logits.shape
    block = min(BLOCK, power_of_2(max(vocabulary, 256)))
    sizes = targets.shape[1], vocabulary, block
    kernel[(rows,)](logits, targets, *more, 1 / temperature, *sizes, num_warps=warps_for(block))


class _LogProbs(torch.autograd.Function):
    """The backward pass overwrites the logits with their gradient, so it can run only once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        rows, count = len(logits), targets.shape[1]
        require_shape(targets, rows, count)
        chosen = logits.new_empty(rows, count, dtype=torch.float32)
        tensors = dense(logits), targets.long().contiguous(), chosen, chosen.new_empty(rows, 2)
        _launch(_logprobs, temperature, *tensors)
        ctx.temperature = temperature
        ctx.save_for_backward(*tensors)
        return chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor) -> Gradients:
        logits, *saved = ctx.saved_tensors
        _launch(_logprobs_backward, ctx.temperature, logits, *saved, chosen_grad.contiguous())
        torch.autograd.graph.increment_version(logits)
        return logits.detach(), None, None


def _example(rng: torch.Generator, dtype: torch.dtype, vocabulary: int) -> tuple:
    logits = 3 * torch.randn(3, vocabulary, generator=rng) + 20
    targets = torch.randint(vocabulary, (3, _TARGET_BLOCK.value + 3), generator=rng)
    targets[:, 0] = targets[:, -1] = logits.argmax(1)
    targets[:, 1], targets[1:, 2] = vocabulary - 1, NO_TOKEN
    return logits.to(dtype).requires_grad_(), targets, 0.7


LOGPROBS = Twin("logprobs", _LogProbs.apply, Kernels().logprobs, _example)
