"""The arithmetic task: answer "What is 7 * 12?", with operands from 0 to 20."""

import operator
from collections.abc import Iterator
from hashlib import sha256
from itertools import combinations_with_replacement, product
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_OPERANDS = range(21)
_HELD_OUT = 200

_Question = tuple[int, str, int]


def rows(split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the columns of one split's rows, in a fixed, mixed order."""
    held_out = _held_out()
    for question in sorted(product(_OPERANDS, _OPERATIONS, _OPERANDS), key=_sort_key):
        if (question in held_out) == (split == "test"):
            a, symbol, b = question
            result = _OPERATIONS[symbol](a, b)
            row = {
                "id": f"{a}{symbol}{b}",
                "prompt": f"What is {a} {symbol} {b}?",
                "answer": str(result),
                "response": f"{a} {symbol} {b} = {result}",
            }
            yield f"arithmetic:{split}, {a} {symbol} {b}", row


def _held_out() -> set[_Question]:
    """The test split's questions. `a + b` and `b + a` stay together: one gives the other away."""
    pairs = combinations_with_replacement(_OPERANDS, 2)
    candidates = [(a, symbol, b) for a, b in pairs for symbol in _OPERATIONS]
    chosen: set[_Question] = set()
    for a, symbol, b in sorted(candidates, key=lambda question: _sort_key(question, "held out")):
        mirrored = {(a, symbol, b), (b, symbol, a)}
        if len(chosen) + len(mirrored) <= _HELD_OUT:
            chosen |= mirrored
    return chosen


def _sort_key(question: _Question, purpose: str = "order") -> bytes:
    # A hash, not a seeded generator: scores are comparable only while the split never moves.
    return sha256("{}: {} {} {}".format(purpose, *question).encode()).digest()
