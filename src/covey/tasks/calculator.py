"""The calculator task: answer "What is 407 * 86?" with the help of a calculator tool."""

import json
import operator
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice
from typing import Any

from covey.rewards.answers import final_quantity
from covey.seeds import derive
from covey.tasks.guessing import gold_number
from covey.types import Example, Message, Step

_MAX_CHARACTERS = 200
_MAX_BITS = 1000
_TOKEN = re.compile(r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+|\*\*|\S")
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {"*": operator.mul, "×": operator.mul, "/": operator.truediv, "%": operator.mod}
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_SIZES = {"train": 2000, "test": 200}


# The docstring is the description that the model sees, so an edit changes every prompt.
def calculator(expression: str) -> str:
    """Compute + - * / % ^ and brackets."""
    try:
        if len(expression) > _MAX_CHARACTERS:
            raise ArithmeticError(f"use at most {_MAX_CHARACTERS} characters")
        value = _Parser(expression).evaluate()
    except ZeroDivisionError:
        return "Error: division by zero."
    except RecursionError:
        return "Error: too many brackets."
    except ArithmeticError as error:
        return f"Error: {error}."
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


class CalculatorEnv:
    """An environment that rewards the row's `answer`, after any number of calculator calls."""

    tools = (calculator,)

    def reset(self, example: Example) -> list[Message]:
        self._answer = gold_number(example)
        return example.messages

    def step(self, completion_content: str) -> Step:
        given = final_quantity(completion_content)
        return Step(reward=float(given is not None and given.matches(self._answer)), done=True)


def rows(split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the columns of each row of one split. Operands are from 10 to 999."""
    for a, symbol, b in islice(_questions(split), _SIZES[split]):
        expression, result = f"{a} {symbol} {b}", str(_OPERATIONS[symbol](a, b))
        call = json.dumps({"name": "calculator", "arguments": {"expression": expression}})
        row = {
            "id": f"{a}{symbol}{b}",
            "prompt": f"What is {expression}?",
            "answer": result,
            "response": [f"<tool_call>{call}</tool_call>", result],
        }
        yield f"calculator:{split}, {expression}", row


def _questions(split: str) -> Iterator[tuple[int, str, int]]:
    """Yield one split's questions. No pair of operands repeats; the first pairs are held out."""
    seen = set()
    for index in count():
        a, b = (10 + derive("calculator", index, side) % 990 for side in "ab")
        if (pair := frozenset((a, b))) not in seen:
            seen.add(pair)
            if (len(seen) <= _SIZES["test"]) == (split == "test"):
                yield a, "+-*"[index % 3], b


class _Parser:
    """Evaluates arithmetic in exact fractions, by recursive descent. Never runs input as code."""

    def __init__(self, text: str) -> None:
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]

    def evaluate(self) -> Fraction:
        value = self._sum()
        if self._tokens:
            raise self._unexpected()
        return value

    def _sum(self) -> Fraction:
        value = self._product()
        while symbol := self._take(*_SUMS):
            value = _bounded(_SUMS[symbol](value, self._product()))
        return value

    def _product(self) -> Fraction:
        value = self._power()
        while symbol := self._take(*_PRODUCTS):
            value = _bounded(_PRODUCTS[symbol](value, self._power()))
        return value

    def _power(self) -> Fraction:
        if sign := self._take(*_SUMS):
            return _bounded(_SUMS[sign](0, self._power()))
        base = self._atom()
        if not self._take("^", "**"):
            return base
        exponent = self._power()
        if exponent.denominator != 1:
            raise ArithmeticError("a power must be a whole number")
        if (_bits(base) - 1) * abs(exponent) > _MAX_BITS:  # Before the work, not after it.
            raise ArithmeticError("the result has too many digits")
        return _bounded(base ** int(exponent))

    def _atom(self) -> Fraction:
        if self._take("("):
            value = self._sum()
            if self._take(")"):
                return value
        elif self._tokens and re.match(r"\.?[0-9]", self._tokens[-1]):
            return Fraction(self._tokens.pop())
        raise self._unexpected()

    def _take(self, *symbols: str) -> str | None:
        """Consume and return the next token, if that token is one of these symbols."""
        return self._tokens.pop() if self._tokens and self._tokens[-1] in symbols else None

    def _unexpected(self) -> ArithmeticError:
        return ArithmeticError(f"unexpected {self._tokens[-1]!r}" if self._tokens else "unfinished")


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bounded(value: Fraction) -> Fraction:
    if _bits(value) > _MAX_BITS:
        raise ArithmeticError("the result has too many digits")
    return value
