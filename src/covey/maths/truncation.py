"""Apply the repetition penalty, top-k and top-p to logits.

The sampler and the learner both call this, so that with equal weights their ratio is 1.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from covey.types import Sampling

_SHORTLISTS = (128, 2048)
"""A nucleus usually fits in so few tokens, and then `topk` finds it faster than a search."""
_WHOLE_MASS = 2**30
"""The integer that stands for a probability of 1."""
_INFINITY_BITS = 0x7F800000


def find_cutoff(logits: Tensor, sampling: Sampling) -> Tensor:
    """[n, 1] float32: the lowest of the logits [n, V] that top-k and then top-p keep.

    It never sorts the vocabulary. On CUDA it never waits for the device, so it can be captured.
    """
    rows, width = logits.shape
    bits, logits = 16 if logits.dtype == torch.bfloat16 else 32, logits.float()
    if 0 < sampling.top_k < width:
        top = logits.topk(sampling.top_k).values
        if sampling.top_p == 1:
            return top[:, -1:]
        return _walk_down(top, (top / sampling.temperature).softmax(-1), sampling.top_p)[0]
    if sampling.top_p == 1:
        return logits.new_full((rows, 1), -torch.inf)
    probabilities = (logits / sampling.temperature).softmax(-1)
    # To learn which rows a shortlist leaves open, the host waits for the device.
    shortlists = _SHORTLISTS if logits.device.type in ("cpu", "mps") else ()
    return _nucleus_cutoff(logits, probabilities, sampling.top_p, bits, shortlists)


def reshape(
    logits: Tensor,
    sampling: Sampling,
    seen: Tensor | None,
    keep: Tensor | None = None,
    only: Tensor | None = None,
    find_cutoff: Callable[[Tensor, Sampling], Tensor] = find_cutoff,
) -> Tensor:
    """[n, V] float32 logits, penalised, and -inf outside the kept set. Not divided by temperature.

    Tokens that tie with the last one kept are kept too, and so is a NaN, which must not be hidden.
    Greedy sampling gets only the penalty.

    logits: [n, V].
    seen: [n, V] bool, the tokens so far in the prompt and the completion. None without a penalty.
    keep: [n, k] ids that are always kept, with NO_TOKEN in empty slots.
    only: [n] bool, the rows whose kept set is exactly `keep`.
    find_cutoff: a faster version of the function of that name.
    """
    if seen is not None and sampling.repetition_penalty != 1:
        logits = logits.float()
        # CUDA divides by a Python number through its reciprocal, which would round differently.
        penalty = logits.new_full((), sampling.repetition_penalty)
        penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
        logits = torch.where(seen, penalised, logits)
    if sampling.temperature == 0 or not sampling.truncates:
        return logits.float()
    scores, (rows, width) = logits.detach(), logits.shape
    if keep is None or only is None:
        cutoff = find_cutoff(scores, sampling)
    else:
        cutoff = scores.new_full((rows, 1), torch.inf, dtype=torch.float32)
        cutoff[~only] = find_cutoff(scores[~only], sampling)
    logits = logits.float()
    dropped = logits < cutoff
    if keep is not None:
        # NO_TOKEN lands in an extra column.
        dropped = functional.pad(dropped, (0, 1)).scatter_(1, keep % (width + 1), False)[:, :width]
    return logits.masked_fill(dropped, -torch.inf)


def _nucleus_cutoff(
    logits: Tensor, probabilities: Tensor, mass: float, bits: int, shortlists: tuple[int, ...]
) -> Tensor:
    """[n, 1] top-p's lowest logit. Tries each size of shortlist, and searches the rows left."""
    if not shortlists or shortlists[0] >= logits.shape[1]:
        return _search(logits, probabilities, mass, bits)
    top, ids = logits.topk(shortlists[0])
    cutoff, wider = _walk_down(top, probabilities.gather(1, ids), mass)
    if wider.any():
        rest = logits[wider], probabilities[wider]
        cutoff[wider] = _nucleus_cutoff(*rest, mass, bits, shortlists[1:])
    return cutoff


def _walk_down(top: Tensor, probabilities: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """The descending logit [n, 1] that completes the mass, and the rows [n] where none does."""
    short = (probabilities.cumsum(-1) < mass).sum(-1, keepdim=True)
    return top.gather(1, short.clamp(max=top.shape[1] - 1)), short[:, 0] == top.shape[1]


def _search(logits: Tensor, probabilities: Tensor, mass: float, bits: int) -> Tensor:
    """[n, 1] the highest logit with `mass` at or above it, found one bit at a time.

    `bits` is 16 if the float32 logits came from bfloat16, whose other bits are all 0.
    """
    keys = _flip_negatives(logits.view(torch.int32))
    # Integer sums are exact, so a row's cutoff does not depend on the batch or on the threads.
    weights = (probabilities * _WHOLE_MASS).round_().int()
    wanted, reached = max(round(mass * _WHOLE_MASS), 1), torch.empty_like(keys)
    lowest = torch.full_like(keys[:, :1], -(2**31))
    for bit in range(31, 31 - bits, -1):
        trial = lowest + 2**bit if bit < 31 else torch.zeros_like(lowest)
        torch.ge(keys, trial, out=reached)
        enough = reached.mul_(weights).sum(-1, keepdim=True, dtype=torch.int32) >= wanted
        lowest = torch.where(enough, trial, lowest)
    return _flip_negatives(lowest.clamp(min=-_INFINITY_BITS)).view(torch.float32)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Turn the bits of floats into integers that have the floats' order, or turn them back."""
    return torch.where(bits < 0, -(2**31) - bits, bits)
