"""The `math` reward: symbolic equality by math-verify, with numbers compared by relative size."""

import logging
import re
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from covey.rewards.answers import (
    LONE_POWER,
    SCALES,
    UNIT,
    answer_block,
    final_quantity,
    last_box,
    leading_unit,
    units_agree,
)
from covey.rewards.builtin import gold_contents

_ROUNDED_PLACES, _ROUNDED_DIGITS = 6, 5
"""A decimal with this many places and significant digits may be a rounding. Others are exact."""
_FLOAT_NOISE = 1e-15


_IGNORED = re.compile(r"'|\\ldots")
"""Marks that change an answer, and that the parser drops."""
_ONE_LETTER = re.compile(r"(?:\\[a-z]++\{)?\(?[A-Za-z]\)?\}?")
"""Matches a multiple-choice letter, which may be written in either case."""
_CONSTANT = re.compile(r"\+ ?[Cc]\Z")
"""Matches a constant of integration, which may also be written in either case."""


class Latex(NamedTuple):
    """An answer, ready for math-verify's parser."""

    text: str
    unit: str | None = None
    """What the parser would discard: a unit of measure, a base, or a clock's reading."""


class Math:
    """The `math` reward: 1 if the reply's answer equals the gold answer, or one of a list of them.

    It is a class so that importing sympy is part of a worker's start-up, and not of a call.
    math-verify's time limits are off: they need the main thread, and cannot stop C code.
    """

    def __init__(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that they are off.
        self(r"\frac{1}{2}", "0.5")

    def __call__(self, completion_content: str, answer: str | list[str] | None) -> float | None:
        if not (golds := gold_contents(answer)):
            return None
        if (latex := find_latex(completion_content)) is None:
            return 0.0
        givens = map(_parse, readings(latex))
        return float(any(_is_right(given, _parse_gold(gold)) for given in givens for gold in golds))


class _Answer(NamedTuple):
    """A parsed answer."""

    text: str
    expression: Any = None
    """A sympy object, or None if the text does not parse."""
    unit: str | None = None


@lru_cache(maxsize=256)
def _parse_gold(text: str) -> _Answer:
    latex = find_latex(text.rpartition("####")[2], is_gold=True)
    return _Answer(text) if latex is None else _parse(latex)


def _parse(latex: Latex) -> _Answer:
    from math_verify import LatexExtractionConfig, parse
    from sympy import EmptySet

    # Its removal of units would turn 3t into 3, and 5\text{ cm} + 3\text{ cm} into 5.
    normalization = replace(LatexExtractionConfig().normalization_config, units=False)
    found = parse(
        f"$${latex.text}$$",
        [LatexExtractionConfig(boxed_match_priority=-1, normalization_config=normalization)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    # Every interval that is written backwards parses as the empty set.
    is_read = found and not (found[0] is EmptySet and "," in latex.text)
    return _Answer(latex.text, found[0] if is_read else None, latex.unit)


def _is_right(given: _Answer, gold: _Answer) -> bool:
    if not units_agree(given.unit, gold.unit):
        return False
    if given.text.split() == gold.text.split():
        return bool(gold.text.strip())
    if given.expression is None or gold.expression is None:
        return False
    return _is_same_kind(given, gold) and _equal(given.expression, gold.expression)


def _is_same_kind(given: _Answer, gold: _Answer) -> bool:
    """False where math-verify would take a set for a pair, or any equation for its right side."""
    from sympy import Add, Eq, Expr, FiniteSet, Interval, Number, Tuple

    if _IGNORED.findall(given.text) != _IGNORED.findall(gold.text):
        return False
    if _repeats(given.text) != _repeats(gold.text) or _differ_in_case(given.text, gold.text):
        return False
    if isinstance(given.expression, Eq) and isinstance(gold.expression, Eq):
        return _may_be_one_equation(given.expression, gold.expression)
    if isinstance(given.expression, Interval | Tuple):
        return not isinstance(gold.expression, FiniteSet)
    if isinstance(gold.expression, Interval | Tuple):
        return not given.text.removeprefix(r"\left").startswith(r"\{")
    if isinstance(given.expression, Eq) and isinstance(gold.expression, Expr):
        left = given.expression.lhs  # x = 10 answers 10, and 2x = 10 does not.
        return bool(left.is_number or left.is_Function or not left.has(Add, Number))
    return True


def _repeats(text: str) -> dict[str, int]:
    """The members that a list without brackets repeats. The parser makes a set of such a list."""
    if re.search(r"[(\[&]|\\\{", text):
        return {}
    members = Counter(re.split(r"(?<!\\),(?!\d{3}|\\!|\})", text.replace(", ", ",,")))
    return {member: count for member, count in members.items() if member and count > 1}


def _differ_in_case(given: str, gold: str) -> bool:
    """Whether one formula has `R` where the other has `r`. The parser ignores case."""
    values = [_CONSTANT.sub("", text.rpartition("=")[2]) for text in (given, gold)]
    if any(_ONE_LETTER.fullmatch(value) for value in values):
        return False
    ours, theirs = map(letters, values)
    return any(letter.swapcase() in theirs - ours for letter in ours - theirs)


def _may_be_one_equation(given: Any, gold: Any) -> bool:
    """Whether one equation is a multiple of the other, unless either is solved for a variable.

    math-verify compares real solutions, so to it all equations that have none are equal.
    """
    from sympy import Expr, numer, simplify, together

    sides = [*given.args, *gold.args]
    if given.lhs.is_Symbol or gold.lhs.is_Symbol or not all(isinstance(s, Expr) for s in sides):
        return True
    ours, theirs = (numer(together(each.lhs - each.rhs)) for each in (given, gold))
    return bool(simplify(ours / theirs).is_number)


def _equal(given: Any, gold: Any) -> bool:
    """Symbolic equality. math-verify rounds to six places, so numbers are compared here first."""
    from math_verify import verify
    from sympy import Expr

    ours, theirs = _numbers(given), _numbers(gold)
    if len(ours) == len(theirs):
        verdicts = [_same_size(a, b) for a, b in zip(ours, theirs, strict=True)]
        if False in verdicts:
            return False
        if verdicts == [True] and isinstance(given, Expr) and isinstance(gold, Expr):
            return True
    return bool(verify(gold, given, numeric_precision=60, timeout_seconds=None))


def _numbers(answer: Any) -> list[Any]:
    """The numbers that an answer lists, in an order that equal answers share."""
    from sympy import Eq, Expr, FiniteSet, Interval, MatrixBase, Tuple, Union

    if isinstance(answer, Eq):
        return _numbers(answer.rhs) if answer.lhs.is_Symbol else []
    if isinstance(answer, Interval):
        return [answer.start, answer.end]
    if isinstance(answer, Tuple | MatrixBase):
        return [number for member in answer for number in _numbers(member)]
    if isinstance(answer, FiniteSet | Union):
        members = filter(None, map(_numbers, answer.args))
        ordered = sorted(members, key=lambda numbers: list(map(_position, numbers)))
        return [number for numbers in ordered for number in numbers]
    return [answer] if isinstance(answer, Expr) and answer.is_number else []


def _position(number: Any) -> tuple[float, float]:
    """A sort key for a number, which may be complex."""
    value = complex(number.doit().evalf())
    return value.real, value.imag


def _same_size(a: Any, b: Any) -> bool | None:
    """Whether two numbers are equal, up to a decimal's rounding. None leaves it to math-verify."""
    from sympy import Add, Float, Rational, UnevaluatedExpr
    from sympy.core.evalf import PrecisionExhausted

    percentages = [number.has(UnevaluatedExpr) for number in (a, b)]
    if any(percentages) and (a.is_Integer or b.is_Integer):
        return None  # 50% answers 50.
    # In a sum, a decimal's relative error says nothing of the whole.
    factors = [each for number in (a, b) if not number.has(Add) for each in number.atoms(Float)]
    tolerance = max((_rounding_error(Decimal(str(factor))) for factor in factors), default=0)
    as_fractions = {each: Rational(str(each)) for each in a.atoms(Float) | b.atoms(Float)}
    a, b = (number.xreplace(as_fractions).doit() for number in (a, b))
    if not (a.is_finite and b.is_finite):
        return None
    if a.is_Integer and b.is_Integer:
        return bool(a == b)
    try:
        gap = abs((a - b).evalf(strict=True))
    except PrecisionExhausted:  # No digit of the difference can be told from zero.
        return None
    return bool(gap <= tolerance * abs(b.evalf())) if gap.is_Number else None


def _rounding_error(decimal: Decimal) -> float:
    """Half of the decimal's last place, relative to its size, or 0 if the decimal is exact."""
    whole, _, places = format(abs(decimal), "f").partition(".")
    places = places.rstrip("0")
    digits = (whole + places).lstrip("0")
    if len(places) < _ROUNDED_PLACES or len(digits) < _ROUNDED_DIGITS:
        return 0.0
    return max(0.5 / (float(digits) - 0.5), _FLOAT_NOISE)


# Find the answer's LaTeX in a text, and respell what math-verify would misread.


_PROSE = re.compile(
    r"(?<![\\A-Za-z{])(?!or |and |sqrt )[A-Za-z]{2}(?:[A-Za-z]*+(?: +[A-Za-z]{2}|:)|[a-z]{2,}+ \d)"
)
_TEXT = r"\\(?:text[a-z]{0,6}|mathrm|mbox)\{[^{}]*+\}"
_ANNOUNCEMENT = re.compile(
    r"(?i:\banswer(?: is\b|(?P<heading>\**:|\** [-–—] )))[\s:*]*+"
    r"(?![A-Za-z]{2,}+ [a-z]{2}|correct|right)"
    r"|(?<!#)#### *+(?=[-\d\\$(])"
)
_SENTENCE_END = re.compile(r"(?<!\b[MD]r|\bMs)(?<!\bMrs)\.(?:\s|\Z)|\n")
_AFTERWORD = re.compile(r"(?i:\b(?:check|verif|explanation|note\b|substituting|proof|reason))")
_STEPS = re.compile(r"Step \d|- [A-Za-z*]|1[.)] (?:[^\n\d]*+\d|(?s:.*?)\n *+2[.)] )")
_CLAIM_END = re.compile(rf"{_SENTENCE_END.pattern}| (?:so|then)\b")
_REASON = re.compile(r" (?:because|since|as|when|which|if|in|for|after|per)\b| \(")
_TWO_AMOUNTS = re.compile(r"\d\W*+(?:[A-Za-z]{2,}+\W++){2,}+\d")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!or |and )[A-Za-z]{2}")
_INLINE = r"\$\$[^$]++\$\$|(?<![\\\d])\$(?:\\.|[^$\n\\])++\$|\\[(\[](?:[^\\]|\\[^()\[\]])*+\\[)\]]"
_INLINE_LIST = re.compile(rf"(?:{_INLINE})(?:(?:,? (?:or|and)|,) (?:{_INLINE}))*+")
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")


def find_latex(text: str, *, is_gold: bool = False) -> Latex | None:
    """Find the answer: the last box, else what follows "the answer is", else the last formula.

    With no formula, it is the last number. math-verify's search is not used: that takes the 2 from
    "the answer is 2x", and falls back on the working when the answer does not parse.
    """
    block = answer_block(text)
    text = (text if block is None else block).strip()
    if box := last_box(text):
        return _respelled(box)
    text = re.sub(LONE_POWER, r"\1", text)
    *earlier, text = _ANNOUNCEMENT.split(text)
    is_announced = bool(earlier)
    if earlier and earlier[-1]:  # "Answer:" may head the answer, or all of the working.
        working = _AFTERWORD.split(text, maxsplit=1)[0].strip()
        if _is_working(working):
            text, is_announced = working, False
    if is_announced:
        formula = _INLINE_LIST.match(text)
        if formula and not re.match(r"\d", text[formula.end() :]):  # "$5 and $6" is money.
            return _respelled(formula[0])
        text = _SENTENCE_END.split(text, maxsplit=1)[0]
    formulas = list(_INLINE_LIST.finditer(text))
    is_several_lines = "\n" in text and not text.startswith(r"\begin")
    is_bare = not (formulas or is_several_lines or _PROSE.search(re.sub(_TEXT, "", text)))
    if is_bare or re.fullmatch(r"[A-Za-z ]++\.?", text):
        return _respelled(text)
    if formulas and not re.search(r"(?<![a-z]\^)\d", text[formulas[-1].end() :]):
        return _respelled(formulas[-1][0])
    # `####` marks the number straight after it, which is where an announced answer stands.
    quantity = final_quantity(f"#### {text}" if is_announced else text, is_gold=is_gold)
    if quantity is None:
        return None
    percent = r"\%" if re.search(r"\d ?(?:\\?%|percent)\D*+\Z", text) else ""
    return Latex(f"{quantity.value}{percent}", quantity.unit)


def _is_working(text: str) -> bool:
    """Whether the text opens with steps or a statement, and reaches its result only later."""
    first, *rest = _CLAIM_END.split(text, maxsplit=1)
    claim = _REASON.split(first, maxsplit=1)[0]
    if _STEPS.match(text) or _TWO_AMOUNTS.search(claim):
        return True
    is_step = "=" in claim or len(_WORD.findall(re.sub(_TEXT, "", claim))) > 2
    return is_step and bool(rest and re.search(r"\d", rest[0]))


_CHOICE = re.compile(r"(?:\\[a-z]++\{)?\(([A-E])\)(?:[ }~]|\\[ ,;])++(?=[-\d\\])(?!.*\([A-E]\))")
_QUANTITY_NAME = re.compile(
    r"(?!-)(?:_\{?\d++|(?<=[A-Za-z'])\(\d++\)|(?!\\(?:sqrt|not|[lgn]eq?\b))[^\d=<>!,])++="
    r"(?!(?>.*?(?:,|\bor\b|\band\b)).*=)"
)


def readings(latex: Latex) -> list[Latex]:
    """The ways to read an answer: whole, and without a label, as in `m + n = 18` or `(B) 18`."""
    if choice := _CHOICE.match(latex.text):
        return [latex, Latex(choice[1]), latex._replace(text=latex.text[choice.end() :])]
    if name := _QUANTITY_NAME.match(latex.text):
        return [latex, latex._replace(text=latex.text[name.end() :].strip())]
    return [latex]


def letters(text: str) -> set[str]:
    """The letters of a formula, outside its commands and words."""
    return set(_LETTER.findall(text)) - {""}


def _repeating_decimal(decimal: re.Match[str]) -> str:
    """Rewrite a repeating decimal as a fraction."""
    whole, fixed, cycle = decimal[1] or "0", decimal[2], decimal[3] or decimal[4]
    top = int(whole + fixed + cycle) - int(whole + fixed)
    return rf"\frac{{{top}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


_E_NOTATION = re.compile(r"(?<![\w.])(\d++(?:\.\d*+)?|\.\d++)[eE]([-+]?)0*(\d{1,3})(?![\d.])")
_REPEATING = re.compile(r"(\d{0,99})\.(\d{0,99})\\(?:overline|bar) ?(?:\{(\d{1,99})\}|(\d))")
_SCALE = re.compile(rf"(?<=\d)(?:\s|\\[ ,]|\\text\{{)*+({'|'.join(SCALES)})\b(?: ?\}})?")
_PRODUCT = re.compile(
    r"((?<![\d_^])\d++|\)) *+(?=(?:\\left)?(?:\(|\\(?:[dt]?binom|lfloor|lceil|gcd|max|min)))"
)
_SPACED_DIGITS = re.compile(r"(?<![\w^.])(?<!frac )(\d++)(?: |\\[ ,;]|\\q?quad)++(?=\d++(?!/))")
_LETTER = re.compile(r"\\[A-Za-z]++(?:\{[A-Za-z ]{2,}+\})?|([A-Za-z])")
_TRAILING_UNIT = re.compile(
    rf"""
    (?: (?<=[\d}})]) | (?<=\\pi) ) (?:\s|~|\\[ ,;!])*+
    (?P<unit>
        (?: {_TEXT} | (?<=\s){UNIT} | (?=[a-z]{{2}}){UNIT} | (?<=\s)(?!sqrt)[a-z]{{4,}}+ )
        (?: \^\d | \^\{{-?\d\}} | [/\ ]?{_TEXT} | /[a-z]++ )*+
    ) \Z
    """,
    re.VERBOSE,
)
_NO_UNIT = re.compile(r"\b(?:or|and|not|squared|cubed|factorial|percent|pi|[eix])\b|\d\}?\Z")


def _respelled(text: str) -> Latex:
    """Rewrite LaTeX that math-verify would misread, and split off the answer's unit."""
    text = _DELIMITER.sub("", text).strip().removesuffix(".").strip("* ")
    if re.fullmatch(r"[A-Za-z ]{3,}+", text) and not re.fullmatch(r"[a-z](?: [a-z])++", text):
        return Latex(rf"\text{{{text}}}")  # As a product of letters, a word equals its anagrams.
    text = _E_NOTATION.sub(r"(\1 \\times 10^{\2\3})", text)
    text = _SCALE.sub(lambda word: rf" \times {SCALES[word[1]]} ", text).strip()
    text = _REPEATING.sub(_repeating_decimal, text)
    # The parser takes 2(3) and 2 3 for mixed numbers, and adds their parts.
    text = _SPACED_DIGITS.sub(r"\1,", _PRODUCT.sub(r"\1 \\cdot ", text))
    text, unit = _split_unit(text)
    return Latex(_with_capitals_apart(text), unit)


def _split_unit(text: str) -> tuple[str, str | None]:
    """Split a trailing unit of measure, a number base or a clock reading from the answer."""
    unit = None
    if trailing := _TRAILING_UNIT.search(text):
        words = re.sub(r"\\[a-z]++|[{}]|\^\{?-?\d", "", trailing["unit"]).strip()
        if not _NO_UNIT.search(words):
            text, unit = text[: trailing.start()], leading_unit(words)
    if in_base := re.fullmatch(r"-?[\d.]++_\{?(\d++)\}?", text):
        return text, f"base {in_base[1]}"
    if re.fullmatch(r"\d\d?:\d\d", text):  # As ratios, 3:45 and 1:15 are equal.
        return text, f"{text.lstrip('0')} {unit}" if unit else text.lstrip("0")
    return text, unit


def _with_capitals_apart(text: str) -> str:
    """Rename capitals that clash: the parser ignores case, and so would take R - r for 0."""
    used = letters(text)

    def renamed(match: re.Match[str]) -> str:
        clashes = match[1] and match[1].isupper() and match[1].lower() in used
        return f"{match[0]}_{{capital}}" if clashes else match[0]

    return _LETTER.sub(renamed, text)
