"""The rules for importance weights, as plain data. No torch, so that settings can import them."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["token", "geometric", "product", "difference"]
Outside = Literal["clamp", "drop"]
Advantages = Literal["all", "pessimistic", "negative"]


@dataclass(frozen=True)
class ClipRange:
    """The weight is the probability ratio, between `low` and `high`. None leaves that side open."""

    name: str
    """The name of the built-in rule that this one is, or is derived from."""
    level: Level = "token"
    """What is compared with the range: a token's ratio, the geometric mean or the product of the
    sequence's ratios, or the difference of a token's two probabilities."""
    low: float | None = None
    high: float | None = None
    outside: Outside = "clamp"
    advantages: Advantages = "all"
    """Which tokens are limited. "pessimistic" is PPO's choice: those that have already moved the
    way that their advantage asks. With "negative", the other tokens have a weight of 1."""


@dataclass(frozen=True)
class SoftGate:
    """SAPO's smooth alternative to clipping. A larger tau makes the weight fall off sooner."""

    name: str
    tau_positive: float
    tau_negative: float


def is_per_token(rule: object) -> bool:
    """Whether a token's weight depends only on that token's ratio, as centering requires."""
    return not isinstance(rule, ClipRange) or rule.level == "token"
