"""The built-in rewards. They are written as a user would write them."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from covey.rewards.answers import CLOSE, OPEN, answer_block, final_quantity
from covey.rewards.golds import accepted, gold_quantities

_PRINTED_FLOAT = re.compile(r"-?(?:(?:0|[1-9]\d*+)\.0|[1-9](?:\.\d++)?e[-+]\d{2,3})")
"""How a column of floats spells 42 and 0.00001."""


def number(completion_content: str, answer: str | list[str] | None) -> float | None:
    """1 if the reply's final number equals the gold answer, or one of a list of them."""
    if not (golds := gold_quantities(answer)):
        return None
    given = final_quantity(completion_content)
    return float(given is not None and any(map(given.matches, golds)))


def exact(completion_content: str, answer: str | list[str] | None) -> float | None:
    """1 if the answer block, else the whole content, is the gold answer or one of a list."""
    golds = {_plain(gold) for gold in accepted(answer)} - {""}
    floats = filter(_PRINTED_FLOAT.fullmatch, golds)
    golds |= {format(Decimal(gold), "f").removesuffix(".0") for gold in floats}
    return float(_plain(completion_content) in golds) if golds else None


def answer_format(completion_content: str) -> float:
    """1 for exactly one well-formed `<answer>` block."""
    one_of_each = completion_content.count(OPEN) == completion_content.count(CLOSE) == 1
    return float(one_of_each and answer_block(completion_content) is not None)


def think_format(completion_content: str, completion_reasoned_first: bool) -> float:
    """1 for a block of reasoning, then an `<answer>` block, and nothing else but space."""
    content = completion_content.strip()
    is_one_block = content.startswith(OPEN) and content.endswith(CLOSE) and answer_format(content)
    return float(completion_reasoned_first and is_one_block)


def cosine(
    completion_content: str,
    answer: str | list[str] | None,
    completion_ids: Sequence[int],
    max_tokens: int,
    by: str = "number",
) -> float | None:
    """With length, a right reply falls from 1 to 0.5, and a wrong one rises from -0.5 to 0."""
    verdicts = [_is_right(completion_content, gold, by) for gold in accepted(answer)]
    if not verdicts:
        return None
    shortest, longest = (1.0, 0.5) if any(verdicts) else (-0.5, 0.0)
    brevity = (1 + math.cos(math.pi * min(len(completion_ids) / max_tokens, 1))) / 2
    return longest + (shortest - longest) * brevity


def repetition(completion: str, words: int = 3) -> float:
    """Minus the share of runs of so many words that repeat an earlier run."""
    split = completion.lower().split()
    runs = [tuple(split[start : start + words]) for start in range(len(split) - words + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0


def overlong(completion_ids: Sequence[int], max_tokens: int, buffer: int | None = None) -> float:
    """0 until the last `buffer` tokens (by default a fifth of all), then falling to -1."""
    buffer = buffer or max(max_tokens // 5, 1)
    return max(min((max_tokens - buffer - len(completion_ids)) / buffer, 0.0), -1.0)


def env(env_reward: float | None) -> float | None:
    """The sum of what the environment gave the episode's replies."""
    return env_reward


def _is_right(content: str, gold: str, by: str) -> bool:
    right = number(content, gold) if by == "number" else None
    return bool(exact(content, gold) if right is None else right)


def _plain(text: str) -> str:
    block = answer_block(text)
    return (text if block is None else block).strip().casefold()
