"""Apply the repetition penalty, top-k and top-p to logits.

The sampler and the learner both call this, so that with equal weights their ratio is 1.
"""

import torch
from torch import Tensor

from covey.types import Sampling

_FIRST_SEARCH = 128
"""A nucleus is usually this small, and then needs no sort of the whole vocabulary."""


def reshape(
    logits: Tensor,
    sampling: Sampling,
    seen: Tensor | None,
    keep: Tensor | None = None,
    only: Tensor | None = None,
) -> Tensor:
    """[n, V] float32 logits, penalised, and -inf outside the kept set. Not divided by temperature.

    Tokens that tie with the last one kept are kept too. Greedy sampling gets only the penalty.

    logits: [n, V].
    seen: [n, V] bool, the tokens so far in the prompt and the completion. None without a penalty.
    keep: [n, k] ids that are always kept, with NO_TOKEN in empty slots.
    only: [n] bool, the rows whose kept set is exactly `keep`.
    """
    logits = logits.float()
    if seen is not None and (penalty := sampling.repetition_penalty) != 1:
        penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
        logits = torch.where(seen, penalised, logits)
    if sampling.temperature == 0 or not sampling.truncates:
        return logits
    return logits.masked_fill(~_kept(logits.detach(), sampling, keep, only), -torch.inf)


def _kept(logits: Tensor, sampling: Sampling, keep: Tensor | None, only: Tensor | None) -> Tensor:
    """[n, V] bool: the tokens that truncation leaves."""
    if keep is None:
        return logits >= _cutoff(logits, sampling)
    rows, width = logits.shape
    kept = logits.new_zeros(rows, width + 1, dtype=torch.bool)  # NO_TOKEN lands in the last column
    by_rule = slice(None) if only is None else ~only
    kept[by_rule, :width] = _kept(logits[by_rule], sampling, None, None)
    return kept.scatter_(1, keep % (width + 1), True)[:, :width]


def _cutoff(logits: Tensor, sampling: Sampling) -> Tensor:
    """[n, 1] the lowest logit that is kept."""
    if sampling.top_k:
        logits = logits.topk(min(sampling.top_k, logits.shape[1])).values
        if sampling.top_p == 1:
            return logits[:, -1:]
    probabilities = (logits / sampling.temperature).softmax(-1)
    return _nucleus_cutoff(logits, probabilities, sampling.top_p, _FIRST_SEARCH)


def _nucleus_cutoff(logits: Tensor, probabilities: Tensor, mass: float, size: int) -> Tensor:
    """[n, 1] top-p's lowest logit. Searches the `size` likeliest tokens, then more if needed."""
    width = logits.shape[1]
    size = min(size, width)
    values, ids = logits.topk(size)
    short = (probabilities.gather(1, ids).cumsum(-1) < mass).sum(-1, keepdim=True)
    cutoff = values.gather(1, short.clamp(max=size - 1))
    wider = short[:, 0] == size
    if size < width and wider.any():
        cutoff[wider] = _nucleus_cutoff(logits[wider], probabilities[wider], mass, size * 16)
    return cutoff
