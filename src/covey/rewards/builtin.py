"""The built-in rewards, written as a user would write them, and how they read a gold answer."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from covey.replies import split_reply, tool_calls_of
from covey.rewards.answers import CLOSE, OPEN, Quantity, answer_block, final_quantity

_PRINTED_FLOAT = re.compile(r"-?(?:(?:0|[1-9]\d*+)\.0|[1-9](?:\.\d++)?e[-+]\d{2,3})")
"""Matches 42.0 and 1e-05, which is how a column of floats spells 42 and 0.00001."""


def number(completion_content: str, answer: str | list[str] | None) -> float | None:
    """1 if the reply's final number equals the gold answer, or one of a list of them."""
    if not (golds := gold_quantities(answer)):
        return None
    given = final_quantity(completion_content)
    return float(given is not None and any(map(given.matches, golds)))


def exact(
    completion_content: str,
    answer: str | list[str] | None,
    completion: str = "",
    completion_reasoning: str = "",
    completion_tool_calls: list[Any] | None = None,
) -> float | None:
    """1 if the reply's answer block, or else its whole content, equals a gold answer.

    Case and surrounding space are ignored. If the gold answer holds tool calls, the reply must make
    the same ones, in its model's format.
    """
    if completion_reasoning:  # If the prompt opened the reasoning, no marker in the text shows it.
        completion = completion.partition(completion_reasoning)[2]
    written = split_reply(completion)
    made = tool_calls_of(written) if completion_tool_calls is None else completion_tool_calls
    verdicts = []
    for gold in gold_texts(answer):
        wanted = split_reply(gold)
        text, calls = _normalized(wanted.content), tool_calls_of(wanted)
        if calls and None not in calls:
            said, has_calls = completion_content, _as_json(made) == _as_json(calls)
        else:  # The gold answer may be calls in the model's own format, which the content lacks.
            said = completion_content or written.content
            has_calls = not calls or _tagged_calls(completion) == _tagged_calls(gold)
        spellings = {text}
        if _PRINTED_FLOAT.fullmatch(text):
            spellings.add(format(Decimal(text), "f").removesuffix(".0"))
        if text or calls:
            verdicts.append(has_calls and _normalized(said) in spellings)
    return float(any(verdicts)) if verdicts else None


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
    completion: str = "",
    completion_reasoning: str = "",
    completion_tool_calls: list[Any] | None = None,
) -> float | None:
    """A length-scaled score: from 1 down to 0.5 if right, and from -0.5 up to 0 if wrong."""
    verdicts = []
    for gold in gold_texts(answer):
        right = number(completion_content, gold) if by == "number" else None
        if right is None:
            right = exact(
                completion_content, gold, completion, completion_reasoning, completion_tool_calls
            )
        verdicts.append(right)
    if not verdicts:
        return None
    shortest, longest = (1.0, 0.5) if any(verdicts) else (-0.5, 0.0)
    brevity = (1 + math.cos(math.pi * min(len(completion_ids) / max_tokens, 1))) / 2
    return longest + (shortest - longest) * brevity


def repetition(completion: str, words: int = 3) -> float:
    """An n-gram repetition penalty: minus the share of runs of `words` words that are repeats."""
    split = completion.lower().split()
    runs = [tuple(split[start : start + words]) for start in range(len(split) - words + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0


def overlong(completion_ids: Sequence[int], max_tokens: int, buffer: int | None = None) -> float:
    """A soft length penalty: 0, then down to -1 over the last `buffer` tokens (default: 20%)."""
    buffer = buffer or max(max_tokens // 5, 1)
    return max(min((max_tokens - buffer - len(completion_ids)) / buffer, 0.0), -1.0)


def env(env_reward: float | None) -> float | None:
    """The sum of the rewards that the environment gave, or the one that the agent returned."""
    return env_reward


def gold_texts(answer: object) -> list[str]:
    """The gold answer, or each one in a list, as text. Any without content or a call is dropped."""
    members = answer if isinstance(answer, list) else [answer]
    texts = (str(member) for member in members if member is not None)
    return [t for t in texts if (parts := split_reply(t)).content.strip() or parts.tool_calls]


def gold_contents(answer: object) -> list[str]:
    """The content of each gold answer that has any, without its reasoning and tool calls."""
    contents = (split_reply(text).content for text in gold_texts(answer))
    return [content for content in contents if content.strip()]


def gold_quantities(answer: object) -> list[Quantity]:
    """The gold answers that are one number each."""
    return [
        quantity for quantity in map(_gold_quantity, gold_contents(answer)) if quantity is not None
    ]


@lru_cache(maxsize=256)  # A group's replies share one gold answer.
def _gold_quantity(gold: str) -> Quantity | None:
    return final_quantity(gold, is_gold=True)


def _tagged_calls(text: str) -> list[str]:
    """The `<tool_call>` blocks outside reasoning, spelled so that equal calls are equal text."""
    calls = split_reply(text).tool_calls
    if None in calls:  # Calls that are no JSON are compared as they are written.
        return [call.strip() for call in text.split("<tool_call>")[-len(calls) :]]
    return list(map(_as_json, calls))


def _as_json(value: Any) -> str:
    """Text by which to compare JSON values, since in Python `True` equals 1."""
    return json.dumps(value, sort_keys=True)


def _normalized(text: str) -> str:
    """The answer block, or else the whole text, stripped and case-folded."""
    block = answer_block(text)
    return (text if block is None else block).strip().casefold()
