"""The one objective behind every preset. For each trained token y:

    loss = -A (sg(w) log p_y - c) + kl k3

Its gradient is the method's; its value means little. Everything here is plain, picklable data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.maths.importance import Rule, Weighing, k3, log_ratio, weigh
from covey.types import Logprobs

# Score centering (Marek and Ryabinin, arXiv 2609.20807).
#
# When the sampler q is not the learner p, the expected weighted score under q is not zero, and it
# pulls the learner towards the sampler whatever the reward. The gradient of c is that expectation:
# exact over the sampler's head, and with q taken to be proportional to p over the tail.


_LEAST_TAIL = 1e-6


@torch.no_grad()
def residuals(
    rule: Rule, learner: Tensor, sampler: Tensor, advantages: Tensor, dual_clip: float = 0.0
) -> Tensor:
    """[n, k] q f(p / q) - α p, and 0 in empty slots.

    learner, sampler: [n, k] log-probabilities of the head, -inf in empty slots.
    advantages: [n].
    """
    # The tail is weighed as one more token: α = ρ f(1 / ρ), where ρ = its q / its p.
    log_p, log_q = _with_tail(learner), _with_tail(sampler)
    empty = log_q.isneginf()
    f = weigh(rule, log_p, log_q.masked_fill(empty, 0), advantages[:, None], dual_clip).weights
    p, weighted_q = log_p.exp(), log_q.exp() * f
    alpha = weighted_q[:, -1:] / p[:, -1:]
    return (weighted_q - alpha * p).masked_fill(empty, 0)[:, :-1]


def correction(residuals: Tensor, learner: Tensor) -> Tensor:
    """[n] c, from the [n, k] residuals and the learner's log-probabilities of the head."""
    return (residuals * learner.masked_fill(learner.isneginf(), 0)).sum(-1)


def entropy_bound(head: Tensor) -> Tensor:
    """[n] the least entropy that a distribution with these [n, k] log-probabilities can have."""
    probabilities = head.exp()
    tail = (1 - probabilities.sum(-1)).clamp(min=0)
    return torch.special.entr(probabilities).sum(-1) + torch.special.entr(tail)


def _with_tail(head: Tensor) -> Tensor:
    """[n, k + 1]: the last column is the log of the mass outside the head."""
    tail = (1 - head.exp().sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL)
    return torch.cat([head, tail.log()], dim=-1)


# How token losses become one number.


def shares(reduce: str, lengths: Sequence[int], max_tokens: int) -> list[float]:
    """For each episode of a whole optimizer update, the factor on its summed token losses.

    With the factors fixed beforehand, no way of batching the episodes can change the gradient.
    """
    episodes = len(lengths)
    if reduce == "sequence":
        return [1 / (episodes * length) for length in lengths]
    divisors = {
        "token": sum(lengths),
        "episode": episodes,
        "constant": episodes * max_tokens,
        "sum": 1,
    }
    return [1 / divisors[reduce] for _ in lengths]


# The one objective behind every preset. For each trained token y:
#
#     loss = -A (sg(w) log p_y - c) + kl k3
#
# Its gradient is the method's; its value means little. Everything here is plain, picklable data.


@dataclass(frozen=True)
class Record:
    """What the loss knows about one episode's n trained tokens. None of it has a gradient."""

    advantages: Tensor
    """[n]."""
    sampler: Tensor | None
    """[n] log q. None if nobody sampled the episode: then w = 1 and c = 0."""
    old: Tensor | None = None
    """[n] log o. None while the learner has not moved, so that o is sg(p)."""
    reference: Tensor | None = None
    """[n] log ref, untruncated."""
    head: Tensor | None = None
    """[n, k] log q of the head, whose ids are columns 1 to k of the trace's targets."""
    share: float = 1.0
    """The reduction's factor on the sum of the token losses."""


class LossOutputs(NamedTuple):
    """One episode's [n] token losses, and the weights in them."""

    losses: Tensor
    weight: Weighing | None = None
    mismatch: Weighing | None = None


@dataclass(frozen=True)
class PolicyLoss:
    """The parts of the expression that differ between methods."""

    weight: Rule = None
    mismatch: Rule = None
    dual_clip: float = 0.0
    centering: bool = False
    kl: float = 0.0
    kl_bias_correction: bool = False
    custom: Callable[..., Tensor] | None = None
    """The user's token losses, in place of the whole expression."""

    def terms(self, record: Record, scores: Logprobs) -> LossOutputs:
        logprobs = scores.logprobs[:, 0]
        old = logprobs.detach() if record.old is None else record.old
        if self.custom is not None:
            return LossOutputs(self.custom(**self._offer(record, scores, old)))

        score, weight, mismatch = logprobs, None, None
        if record.sampler is not None:
            weight = weigh(self.weight, logprobs, old, record.advantages, self.dual_clip)
            score = weight.weights * score
            if self.mismatch is not None:
                mismatch = weigh(self.mismatch, old, record.sampler, record.advantages)
                score = mismatch.weights * score
            if self.centering:
                score = score - self._correction(record, scores.logprobs[:, 1:])
        losses = -record.advantages * score

        if self.kl:
            assert record.reference is not None
            penalty = k3(scores.untruncated, record.reference)
            if self.kl_bias_correction and record.sampler is not None:
                penalty = penalty * log_ratio(logprobs, old).exp()
            losses = losses + self.kl * penalty
        return LossOutputs(losses, weight, mismatch)

    def _correction(self, record: Record, head: Tensor) -> Tensor:
        assert record.head is not None
        found = residuals(self.weight, head, record.head, record.advantages, self.dual_clip)
        return correction(found, head)

    def _offer(self, record: Record, scores: Logprobs, old: Tensor) -> dict[str, object]:
        return {
            "logprobs": scores.logprobs[:, 0],
            "advantages": record.advantages,
            "old_logprobs": old,
            "sampler_logprobs": old if record.sampler is None else record.sampler,
            "untruncated_logprobs": scores.untruncated,
            "reference_logprobs": record.reference,
            "kl": self.kl,
        }


@dataclass(frozen=True)
class Objective:
    """The `Loss` of one optimizer update: a record for each trace of its batch."""

    formula: PolicyLoss
    records: Sequence[Record]

    def __call__(self, index: int, scores: Logprobs) -> Tensor:
        record = self.records[index]
        return self.formula.terms(record, scores).losses.sum() * record.share
