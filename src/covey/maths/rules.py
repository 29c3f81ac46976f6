"""Weight rules as plain data. This file imports no torch, so that settings can use it."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["token", "geometric", "product", "difference"]
Outside = Literal["clamp", "drop"]
Advantages = Literal["all", "pessimistic", "negative"]


@dataclass(frozen=True)
class ClipRange:
    """The weight is the ratio between `low` and `high`. None leaves that side open."""

    name: str
    """The named rule that it is, or was changed from."""
    level: Level = "token"
    low: float | None = None
    high: float | None = None
    outside: Outside = "clamp"
    advantages: Advantages = "all"


@dataclass(frozen=True)
class SoftGate:
    """SAPO's smooth stand-in for a band. A larger tau closes it sooner."""

    name: str
    tau_positive: float
    tau_negative: float


def is_per_token(rule: object) -> bool:
    """False for a rule that needs more than one token's ratio, which centering cannot use."""
    return not isinstance(rule, ClipRange) or rule.level == "token"
