"""The weight w of each token's gradient, from the ratio of two probabilities of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from covey.maths.rules import ClipRange, SoftGate

# Log-ratios that are safe to exponentiate, and the KL estimate built on them.


LIMIT = 20.0


def log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The difference of two log-probabilities, held within ±LIMIT."""
    return (numerator - denominator).clamp(-LIMIT, LIMIT)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """[n] Schulman's non-negative estimate of KL(policy, reference), from the policy's tokens."""
    d = log_ratio(reference, logprobs)
    return d.expm1() - d


# The weight w of each token's gradient, from the ratio of two probabilities of it.


Rule = ClipRange | SoftGate | Callable[..., Tensor] | None
"""None is w = 1. A function is called with `ratio` and `advantages`."""


class Weighing(NamedTuple):
    """Both have the shape of the log-probabilities."""

    weights: Tensor
    """0 where a token is dropped."""
    clipped: Tensor
    """bool: the ratio was held at a limit, and the token still trains."""


@torch.no_grad()
def weigh(
    rule: Rule, logprobs: Tensor, old: Tensor, advantages: Tensor, dual_clip: float = 0.0
) -> Weighing:
    """Weigh one episode's [n] tokens by p / o. A rule that is per token takes any shape."""
    log_r = _pooled(log_ratio(logprobs, old), rule)
    ratio = log_r.exp()
    clipped = torch.zeros_like(ratio, dtype=torch.bool)
    if rule is None:
        weights = torch.ones_like(ratio)
    elif isinstance(rule, ClipRange):
        position = logprobs.exp() - old.exp() if rule.level == "difference" else ratio
        weights, clipped = _band(rule, ratio, position, advantages, log_r.abs() == LIMIT)
    elif isinstance(rule, SoftGate):
        x = torch.where(advantages > 0, rule.tau_positive, rule.tau_negative) * log_r.expm1()
        weights = (math.log(4) + logsigmoid(x) + logsigmoid(-x) + log_r).exp()
    else:
        weights = rule(ratio=ratio, advantages=advantages.expand_as(ratio))
    if dual_clip:
        weights = weights.masked_fill((advantages < 0) & (ratio > dual_clip), 0)
    return Weighing(weights, clipped & (weights != 0))


def _pooled(log_r: Tensor, rule: Rule) -> Tensor:
    """At the level of a sequence, every token gets the sequence's log-ratio."""
    if isinstance(rule, ClipRange) and rule.level == "geometric":
        return log_r.mean().expand_as(log_r)
    if isinstance(rule, ClipRange) and rule.level == "product":
        return log_r.sum().clamp(-LIMIT, LIMIT).expand_as(log_r)
    return log_r


def _band(
    band: ClipRange, ratio: Tensor, position: Tensor, advantages: Tensor, saturated: Tensor
) -> Weighing:
    low = -math.inf if band.low is None else band.low
    high = math.inf if band.high is None else band.high
    below, above = position < low, position > high
    if band.advantages == "pessimistic":
        below, above = below & (advantages < 0), above & (advantages > 0)
    outside = below | above
    limited = ratio.clamp(low, high) if band.outside == "clamp" else 0.0
    weights, clipped = torch.where(outside, limited, ratio), outside | saturated
    if band.advantages == "negative":
        return Weighing(torch.where(advantages < 0, weights, 1.0), clipped & (advantages < 0))
    return Weighing(weights, clipped)
