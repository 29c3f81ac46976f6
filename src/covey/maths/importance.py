"""Importance weights: the factor w on each token's gradient, from a ratio of two probabilities.

PPO's clipping, truncated importance sampling and their relatives are all rules for w. rules.py
describes the rules, and loss.py uses the weights. The k3 estimate of KL is here too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from covey.maths.rules import ClipRange, SoftGate

MAX_LOG_RATIO = 20.0
"""Log-ratios are clamped to this size, so that they are safe to exponentiate."""

Rule = ClipRange | SoftGate | Callable[..., Tensor] | None
"""How a ratio becomes a weight. None is w = 1, and a function gets `ratio` and `advantages`."""


def log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The difference of two log-probabilities, held within ±MAX_LOG_RATIO."""
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """[n] Schulman's non-negative estimate of KL(policy, reference), from the policy's tokens."""
    d = log_ratio(reference, logprobs)
    return d.expm1() - d


class ImportanceWeights(NamedTuple):
    """Each token's weight, and whether it was clipped. Both are shaped like the input."""

    weights: Tensor
    """0 where a token is dropped."""
    clipped: Tensor
    """bool: the ratio was held at a limit, and the token still trains."""


@torch.no_grad()
def importance_weights(
    rule: Rule, logprobs: Tensor, old: Tensor, advantages: Tensor, dual_clip: float = 0.0
) -> ImportanceWeights:
    """Apply a rule to the ratio exp(logprobs - old) of one episode's [n] tokens.

    A rule that is per token takes any shape. `dual_clip` drops the tokens that have a negative
    advantage and a ratio above it.
    """
    log_r = _sequence_level(log_ratio(logprobs, old), rule)
    ratio = log_r.exp()
    clipped = torch.zeros_like(ratio, dtype=torch.bool)
    if rule is None:
        weights = torch.ones_like(ratio)
    elif isinstance(rule, ClipRange):
        position = logprobs.exp() - old.exp() if rule.level == "difference" else ratio
        weights, clipped = _clip(rule, ratio, position, advantages, log_r.abs() == MAX_LOG_RATIO)
    elif isinstance(rule, SoftGate):
        x = torch.where(advantages > 0, rule.tau_positive, rule.tau_negative) * log_r.expm1()
        weights = (math.log(4) + logsigmoid(x) + logsigmoid(-x) + log_r).exp()
    else:
        weights = rule(ratio=ratio, advantages=advantages.expand_as(ratio))
    if dual_clip:
        weights = weights.masked_fill((advantages < 0) & (ratio > dual_clip), 0)
    return ImportanceWeights(weights, clipped & (weights != 0))


def _sequence_level(log_r: Tensor, rule: Rule) -> Tensor:
    """Give every token the sequence's log-ratio, if the rule works on whole sequences."""
    if isinstance(rule, ClipRange) and rule.level == "geometric":
        return log_r.mean().expand_as(log_r)
    if isinstance(rule, ClipRange) and rule.level == "product":
        return log_r.sum().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).expand_as(log_r)
    return log_r


def _clip(
    clip: ClipRange, ratio: Tensor, position: Tensor, advantages: Tensor, saturated: Tensor
) -> ImportanceWeights:
    """Clamp or drop the ratios of the tokens whose `position` is outside the range."""
    low = -math.inf if clip.low is None else clip.low
    high = math.inf if clip.high is None else clip.high
    below, above = position < low, position > high
    if clip.advantages == "pessimistic":
        below, above = below & (advantages < 0), above & (advantages > 0)
    outside = below | above
    limited = ratio.clamp(low, high) if clip.outside == "clamp" else 0.0
    weights, clipped = torch.where(outside, limited, ratio), outside | saturated
    if clip.advantages == "negative":
        return ImportanceWeights(
            torch.where(advantages < 0, weights, 1.0), clipped & (advantages < 0)
        )
    return ImportanceWeights(weights, clipped)
