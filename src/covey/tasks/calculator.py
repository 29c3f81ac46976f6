"""The rows of the calculator environment: "What is 407 * 86?", with operands from 10 to 999."""

import json
import operator
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import count, islice

from covey.data.rows import Row
from covey.seeds import derive

# A calculator for the policy. It parses arithmetic, and never runs its input as code.


_MOST_CHARACTERS = 200
_MOST_BITS = 1000
_TOKEN = re.compile(r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+|\*\*|\S")
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {"*": operator.mul, "×": operator.mul, "/": operator.truediv, "%": operator.mod}


def calculator(expression: str) -> str:
    """Compute + - * / % ^ and brackets."""
    try:
        if len(expression) > _MOST_CHARACTERS:
            raise ArithmeticError(f"use at most {_MOST_CHARACTERS} characters")
        value = _Parser(expression).whole()
    except ZeroDivisionError:
        return "Error: division by zero."
    except RecursionError:
        return "Error: too many brackets."
    except ArithmeticError as error:
        return f"Error: {error}."
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


class _Parser:
    """Recursive descent, in exact fractions, with the usual precedence."""

    def __init__(self, text: str) -> None:
        self._tokens: list[str] = _TOKEN.findall(text)[::-1]

    def whole(self) -> Fraction:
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
        if (_bits(base) - 1) * abs(exponent) > _MOST_BITS:  # Before the work, not after it.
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
        return self._tokens.pop() if self._tokens and self._tokens[-1] in symbols else None

    def _unexpected(self) -> ArithmeticError:
        return ArithmeticError(f"unexpected {self._tokens[-1]!r}" if self._tokens else "unfinished")


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _bounded(value: Fraction) -> Fraction:
    if _bits(value) > _MOST_BITS:
        raise ArithmeticError("the result has too many digits")
    return value


# The rows of the calculator environment: "What is 407 * 86?", with operands from 10 to 999.


_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_SIZES = {"train": 2000, "test": 200}


def rows(split: str) -> Iterator[Row]:
    for a, symbol, b in islice(_questions(split), _SIZES[split]):
        expression, result = f"{a} {symbol} {b}", str(_OPERATIONS[symbol](a, b))
        call = json.dumps({"name": "calculator", "arguments": {"expression": expression}})
        yield Row(
            f"calculator:{split}, {expression}",
            {
                "id": f"{a}{symbol}{b}",
                "prompt": f"What is {expression}?",
                "answer": result,
                "response": [f"<tool_call>{call}</tool_call>", result],
            },
        )


def _questions(split: str) -> Iterator[tuple[int, str, int]]:
    """A pair of operands is asked once, in either order, and the first pairs are held out."""
    seen = set()
    for index in count():
        a, b = (10 + derive("calculator", index, side) % 990 for side in "ab")
        if (pair := frozenset((a, b))) not in seen:
            seen.add(pair)
            if (len(seen) <= _SIZES["test"]) == (split == "test"):
                yield a, "+-*"[index % 3], b
