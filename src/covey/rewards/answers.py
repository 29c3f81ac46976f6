"""Find the final answer in a reply, and read it as a number.

Everything here takes linear time on any text. The file imports nothing from covey, since a
benchmark loads it alone.
"""

import re
from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

OPEN, CLOSE = "<answer>", "</answer>"
SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 1000,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
    "quadrillion": 10**15,
}
"""Words that multiply a number."""


class Quantity(NamedTuple):
    """A number, and the unit of measure that follows it."""

    value: Fraction
    unit: str | None = None

    def matches(self, other: "Quantity") -> bool:
        return self.value == other.value and units_agree(self.unit, other.unit)


def answer_block(text: str) -> str | None:
    """The text inside the last closed `<answer>` block."""
    start = text.rfind(OPEN, 0, max(text.rfind(CLOSE), 0))
    return None if start < 0 else text[start + len(OPEN) : text.index(CLOSE, start)]


_BRACE = re.compile(r"\\(?:boxed|fbox) *\{|[{}]")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$]|\\[()\[\] ,;]|\\q?quad|\\text\{)*+(?:,|(?:or|and)\b)"
    r"(?:[\s$}=]|\\[()\[\] ,;]|\\q?quad|\\text\{|(?:or|and|[a-z])\b)*+"
)


def last_box(text: str) -> str | None:
    r"""The text inside the last closed `\boxed{}`. An empty box only echoes the instructions.

    Boxes joined by "or", "and" or commas are one answer, so their texts come back as a list.
    """
    opened: list[re.Match[str]] = []
    boxes: list[tuple[re.Match[str], re.Match[str]]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] != "}":
            opened.append(brace)
        elif opened and (start := opened.pop())[0] != "{" and start.end() < brace.start():
            if boxes and not _BETWEEN_BOXES.fullmatch(text, boxes[-1][1].end(), start.start()):
                boxes.clear()
            boxes.append((start, brace))
    return ", ".join(dict.fromkeys(text[a.end() : b.start()] for a, b in boxes)) or None


def final_number(text: str) -> Fraction | None:
    """The value of `final_quantity`, without its unit."""
    quantity = final_quantity(text)
    return None if quantity is None else quantity.value


def final_quantity(text: str, *, is_gold: bool = False) -> Quantity | None:
    """The final number: in the last answer block, else box, else after `####`, else the last.

    Returns None if that number is part of a larger expression or a list. An earlier number never
    answers in its place, and neither does the working for a block or a box that holds no number.
    """
    block = answer_block(text)
    box = last_box(text if block is None else block)
    marked = box or block
    text = _as_plain_text(text if marked is None else marked)
    if number := _after_hashes(text):
        return _quantity(number)
    # Where only the answer should stand, a dash is no bullet, and a second number may be a hedge.
    is_answer_only = is_gold or marked is not None
    if is_answer_only:
        text = _SPACED_SIGN.sub("-", text)
    if not (numbers := deque(_NUMBER.finditer(text), maxlen=2)):
        return None
    number = numbers.pop()
    previous = numbers.pop() if numbers else None
    if previous and _restates(previous, number):
        return _quantity(number, start=number.start())
    before, after = text[: number.start()], text[number.end() :]
    if is_answer_only and previous and not _concludes(previous, number, is_gold):
        return None
    if (is_answer_only or not _WORD.search(text)) and _ends_a_formula(before, after, is_gold):
        return None
    if is_gold and (_NAME.search(before[-_REACH:]) or _LATER_ANSWER.search(after)):
        return None
    return _quantity(number)


# Units

_UNITS = {
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "inch": r"inches|in(?!\ \w)",
    "ft": "foot|feet",
    "yd": "yards?",
    "mi": "miles?|mph",
    "mg": "milligrams?",
    "g": "grams?",
    "kg": "kilograms?",
    "oz": "ounces?",
    "lb": "lbs|pounds?",
    "ml": "millilit(?:er|re)s?",
    "l": "lit(?:er|re)s?",
    "ms": "milliseconds?",
    "s": "secs?|seconds?",
    "min": "mins|minutes?",
    "h": "hrs?|hours?",
    "day": "days",
    "week": "weeks",
    "month": "months",
    "year": "yrs?|years",
    "cent": "cents",
    "dollar": "dollars",
    "am": r"a\.m",
    "pm": r"p\.m",
}
UNIT = rf"(?i:{'|'.join(f'{name}|{others}' for name, others in _UNITS.items())})(?![A-Za-z])"
"""A pattern for the common units of measure."""
_NAMED_UNIT = re.compile(
    rf" ?(?i:{'|'.join(f'(?P<{name}>{name}|{others})' for name, others in _UNITS.items())})\b"
)
_SIZES = [
    {"mm": 1, "cm": 10, "m": 1000, "km": 10**6},
    {"inch": 1, "ft": 12, "yd": 36, "mi": 63360},
    {"mg": 1, "g": 1000, "kg": 10**6},
    {"oz": 1, "lb": 16},
    {"ml": 1, "l": 1000},
    {"s": 1, "min": 60, "h": 3600, "day": 86400, "week": 604800},
    {"month": 1, "year": 12},
    {"cent": 1, "dollar": 100},
]
"""Units that convert exactly to each other, in multiples of the smallest."""


def leading_unit(text: str) -> str | None:
    """The standard name of the unit that `text` starts with, if it is a common one."""
    unit = _NAMED_UNIT.match(text)
    return unit.lastgroup if unit else None


def units_agree(first: str | None, second: str | None) -> bool:
    """Whether two units are compatible: an answer may leave its unit out, but not give another."""
    return first is None or second is None or first == second


# From Markdown and LaTeX to plain text

_VARIABLE = r"(?<![A-Za-z'’\\])[A-Za-z](?![A-Za-z]|[-.'’][A-Za-z]{2}|\.m)"
_UNIT_POWER = r"(?:[²³]|\^-?[1-3](?!\d)|\^\{-?[1-3]\})"
LONE_POWER = r"(?<=[a-z])(?:\$|\\\()(\^\{?\d\}?)(?:\$|\\\))"
"""A pattern for an exponent that is a formula of its own, as in `cm$^2$`."""
_CHANGED = r"(?:r[io]se|f[ae]ll|gr[eo]w|drop(?:ped)?|(?:in|de)crease|reduce)[sd]?"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<<[^<>]*+>>", ""),  # GSM8K's calculator notes
        (LONE_POWER, r"\1"),
        (r"</?[A-Za-z_]++>|\\\\|\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*+\}", "\n"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:left|right|displaystyle|boxed|rm|bf)(?![A-Za-z])|\\!|[`&]", ""),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it)|mbox) ?\{([^{}]*+)\}", r" \1"),
        (r"\\[()\[\]$]|\\(?:euro|pounds)\b", "$"),
        (r"\\%", "%"),
        (r"\\(?:Omega|mu)\b", " unit"),
        (r"(?:[^\S\n]|~|\\[ ,;:]|\\q?quad)++", " "),
        (r"[<>!]=", "≠"),
        (r"[-=]>|[≈→⇒]|\\(?:approx|implies|[Rr]ightarrow)(?![A-Za-z])", "="),
        (rf"([\d)]|{_VARIABLE})( ?)\*\*\2(?=[-\d(])", r"\1^"),
        (r"\*\*|__|(?m:^ ?>)", ""),
        (  # The dash after a label, as in "Total cost - $18", is no minus sign.
            r"(?m:^|(?<=\. ))([-*# ]{0,5}+[A-Z][a-z]{2,}+(?: [A-Za-z]++){0,3}+)(?<=[a-z]{3})"
            r"(?<! was| are| get)(?<! were)(?<!gives|quals) [-–—] (?=[$€£¥₹]?\d)",
            r"\1: ",
        ),
        (r"(?m:^)\|([A-Za-z]{3}[^|\n]*+)\|([^|\n]++)\|", r"\1: \2 "),  # A row of a table
        (rf"\b(?:by|{_CHANGED} from) \$?[\d.,]++%?(?: (?!to)[a-z]++)? to ", "to "),
        (r"(?<![\w)}])([*_])([^\s*_]++)\1(?!\w)", r"\2"),
        (r"(?<=\d) ?(?:[xX*·]|\\times|\\cdot) ?(?=\d)", "×"),
        (rf"(?<![A-Za-z\\])(?=[A-Za-z]++ ?[\^²³])({UNIT}|units?) ?{_UNIT_POWER}", r"\1"),
        (r"\\[dt]?frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"[-−] ?(?=\\[dt]?frac)", "-"),
        (r"\\[dt]?frac\{ ?([-−]?[\d.,]++) ?\}\{ ?(-?[\d.,]++) ?\}", r"\1/\2"),
        (r"(= ?|(?<!\S)\$ ?)[-−] ", r"\1-"),
    ]
]


def _as_plain_text(text: str) -> str:
    """Drop the markup that changes no value. Any LaTeX command that is left is mathematics."""
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


# Numbers

_MAX_DIGITS = 4000
"""Converting digits takes quadratic time, so a longer run of them is no number."""

_DIGITS = r"(?: [1-9]\d{0,2}(?:,\d{3}(?!\d))++ | \d++ ) (?:\.\d++)?"
_NUMBER = re.compile(
    rf"""
    (?: (?<![A-Za-z\d)\]}}%]) (?: (?P<minus>[-−–]) | \+ ) [$€£¥₹]? )?  # 10-3 has no sign
    (?: (?P<whole>\d++) \ (?=\d++/\d) )?  # 2 1/2
    (?P<top> {_DIGITS} | (?<![A-Za-z\d.])\.\d++ )
    (?:
        \ ?/\ ? (?P<bottom> -? {_DIGITS} )
        | (?: [eE] | ×10\^ (?P<brace>\{{)? ) (?P<exponent>[-+]?\d{{1,3}}) (?(brace)\}}|(?!\d))
    )?
    (?: \ (?P<scale>(?i:{"|".join(SCALES)})) \b )?
    """,
    re.VERBOSE,
)
# "#### 1. Add the apples" is a numbered heading.
_HASHES = re.compile(r"(?<!#)####++[\s*:$€£¥₹(]*+(?!\d{1,2}\. +\S)")


def _after_hashes(text: str) -> re.Match[str] | None:
    """The last number straight after `####`. Elsewhere, `####` starts a Markdown heading."""
    marked = (_NUMBER.match(text, mark.end()) for mark in _HASHES.finditer(text))
    return _last(filter(None, marked))


def _last(matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
    return next(iter(deque(matches, maxlen=1)), None)


def _quantity(number: re.Match[str], start: int = 0) -> Quantity | None:
    """The number's value and unit, if it stands alone in the text from `start` on."""
    before = number.string[max(number.start() - _REACH, start) : number.start()]
    after = number.string[number.end() : number.end() + _REACH]
    value = _value(number) if _stands_alone(before, number[0], after) else None
    return None if value is None else Quantity(value, leading_unit(after))


def _value(number: re.Match[str]) -> Fraction | None:
    """The exact value of a match of `_NUMBER`. None if it is too long, or divides by zero."""
    if len(number[0]) > _MAX_DIGITS:
        return None
    top = Fraction(number["top"].replace(",", ""))
    bottom = Fraction((number["bottom"] or "1").replace(",", ""))
    if bottom == 0:
        return None
    size = Fraction(number["whole"] or 0) + top / bottom
    size *= Fraction(10) ** int(number["exponent"] or 0)
    size *= SCALES.get((number["scale"] or "").casefold(), 1)
    return -size if number["minus"] else size


# What makes a number part of something larger

_REACH = 40
"""How many characters on each side of a number are examined."""

_SIGNS = r"\^_×÷·⋅√∛±∓<>≤≥≠≡∈∪∞α-λν-ω²³¹⁰-₟¼-¾⅐-⅞"
_FUNCTIONS = "sqrt|root|log|ln|exp|sin|cos|tan|pi"
_LARGER_UNIT = "(?:hours?|h|minutes?|min|feet|foot|ft|pounds?|dollars?)"
_JOINING_WORD = r"(?:and|to|plus|minus|times|over|(?:divided\ )?by|(?:out\ )?of|mod|choose)"
_SUFFIX = r"(?:st|nd|rd|th|USD|EUR|GBP|[kKMGT][bBJNVW]|[kMG]?Hz|[CFJNVW])\b"
_OPENERS = r"[\ $€£¥₹(\[{]*"
_CLOSERS = r"[)\]}$%°]*"
_ASSIGNED = rf"(?: {_OPENERS} {_VARIABLE} (?:_\d)? \ ?= )?"

_OR = r"(?: ,?\ \(?or | \ \( )"
_PART = "(?:half|halves|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th)s?)"
_BOUND = r"(?:at\ (?:least|most)|over|under|above|below|up\ to)"

_JOINED_BEFORE = re.compile(
    rf"""
    (?:
        [A-Za-z\d)\]}}|] [(\[{{]*  # B12, f(3), |3|
        | \d[.,:'] | \d\ :\ ? | [-−–] [(\[{{]*  # 2,5 and 3:45, -(3)
        | (?:
            [{_SIGNS}/\\] | \\[A-Za-z]+
            | [\w)\]}}%°$!:] \ ?[-−–+*]  # A dash that starts a line is a bullet.
            | \d[%°]? | (?<![A-Za-z'’])[b-z]  # 3 4, x -3
            | \d {_CLOSERS} (?:\ \w+)? ,?\ \(?or {_ASSIGNED}
            | (?: \b[Oo]r,?\ | [,;]\ | \( )  # A second guess
              (?:maybe|perhaps|possibly|probably|else|otherwise|alternatively|if\ not) ,?
              (?:\ [a-z'’]+){{0,3}}
            | \bor\ it (?:\ [a-z]+){{1,3}}
            | \d {_CLOSERS} ,?\ {_JOINING_WORD} {_ASSIGNED}
            | \d \ ?{_LARGER_UNIT} (?:\ and)?  # 3 hours 20 minutes
            | \b(?i:{_FUNCTIONS}|power|negative|minus|except|twice|thrice)
            | \b(?i:root|power|square|cube|reciprocal|{_PART})\ of
            | (?: \b(?i:not|cannot|never) | n['’]t ) (?:\ be)? (?:\ equal(?:\ to)?)?
            | \b(?:less|fewer|more|greater|rather|other)\ than | \binstead\ of
            | \b(?i:it|answer|result) (?:\ is|['’]s|:) \ {_BOUND}  # But "he needs at least 18".
        ) {_OPENERS}
    ) \Z
    """,
    re.VERBOSE,
)
_LISTED_BEFORE = re.compile(
    rf"(?: \d | \\[A-Za-z]+ | [∞π] | [(\[]-?[a-z] ) {_CLOSERS} \ ?[,;] {_ASSIGNED} {_OPENERS} \Z",
    re.VERBOSE,
)
_JOINED_AFTER = re.compile(
    rf"""
    (?!{UNIT}|{_SUFFIX}) [A-Za-z]{{1,3}} (?![A-Za-z])  # 2x, but not 2cm or 2nd
    | \ [-−]\ [a-z]{{2,3}} \Z
    | [(\[{{|万亿千百] | [.,:\ ]\d | \.\\ | ![!$}}]
    | (?:\ \w+)? ,?\ \(?or {_OPENERS} \d | \ ?{_LARGER_UNIT} (?:\ and)? \ \d
    | {_CLOSERS} \ ?(?:
        \\[A-Za-z]
        | (?![aghlms])(?=[a-z]) {_VARIABLE}  # 2 x, but not 2 m
        | \( {_VARIABLE} \ ?[-+]
        | / \ ?(?!{UNIT}) (?: [\d\\({{π√] | {_VARIABLE} | pi\b )
        | (?:{UNIT}\ ?)? (?: [{_SIGNS}] | \+ | [-−–*] \ ?(?: [\d\\({{π√] | {_VARIABLE} ) )
        | (?: [,;:] | ,?\ ?(?:or|{_JOINING_WORD})\  ) {_OPENERS} -?(?: [\d\\∞π] | [a-z][)\]] )
        | (?: {_FUNCTIONS} | squared | cubed | factorial | (?:{"|".join(SCALES)})(?:th)?s?
            | [a-z]+illion
            | halves | thirds | (?:four|fif|six|seven|eigh|nin|ten)ths
            | or\ (?:more|less|fewer) | and\ a\ (?:half|third|quarter) ) \b
    )
    """,
    re.VERBOSE,
)


def _stands_alone(before: str, number: str, after: str) -> bool:
    """Whether no operator, variable, function or list joins the number to its neighbours."""
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after):
        return False
    if "," in number and before.endswith(("(", "[")) and after.startswith((")", "]")):
        return False  # (1,200) may be a pair.
    if "." in number and after.startswith(("...", "…")):
        return False
    # "Out of 20, 5 are left" is no list.
    return not _LISTED_BEFORE.search(before) or bool(re.match(r" [A-Za-z]{2}", after))


_WORD = re.compile(r"(?<![A-Za-z\\])[A-Za-z]{2}")
_SPACED_SIGN = re.compile(r"\A\s*+[-−] ")
_RESTATEMENT = re.compile(rf"{_CLOSERS} (?:\ \w+)? {_OR} {_ASSIGNED} {_OPENERS}", re.VERBOSE)
_CONCLUSION = re.compile(r"=|: |\b(?:is|are|equals)\b")
_CLAUSE_WORD = re.compile(r"(?<![A-Za-z\\])(?!and\b)[A-Za-z]{2}")
_NEW_CLAUSE = re.compile(r"[.\n] ?[A-Za-z]|\b(?:so|therefore|thus|hence)\b")
_RESULT = re.compile(r"=[ $€£¥₹]*+")
_COEFFICIENT = re.compile(r"(?<![_\d])(?<![_A-Za-z][({])\d")
_ALGEBRA = re.compile(rf"(?!{UNIT}){_VARIABLE} ?[-+*/^]|[-+*/\d] ?(?!{UNIT}){_VARIABLE}")
_NAME = re.compile(
    r"\b(?!About|Approximately|Exactly|Only|Answer|Total|Rs|So |Thus|Therefore|Hence)"
    r"[A-Z][a-z]+ \Z"
)
"""The start of a name or a date, such as "Apollo 11" or "June 20"."""
_LATER_ANSWER = re.compile(r"(?i:answer(?: is|:))|####")


def _restates(previous: re.Match[str], number: re.Match[str]) -> bool:
    """Whether two numbers are one amount, as in "1/4, or 25%" and "2 hours (120 minutes)"."""
    gap = number.string[previous.end() : number.start()]
    if len(gap) > _REACH or not _RESTATEMENT.fullmatch(gap):
        return False
    first, second = _value(previous), _value(number)
    if first is None or second is None:
        return False
    after = number.string[number.end() : number.end() + _REACH]
    units = leading_unit(gap) or "", leading_unit(after) or ""
    for sizes in _SIZES:
        if units[0] in sizes and units[1] in sizes:
            return first * sizes[units[0]] == second * sizes[units[1]]
    if gap.startswith("%") != after.startswith("%"):
        return first == second * 100 if gap.startswith("%") else first * 100 == second
    is_operand = _JOINED_BEFORE.search(
        number.string[max(previous.start() - _REACH, 0) : previous.start()]
    )
    return first == second and not is_operand


def _concludes(previous: re.Match[str], number: re.Match[str], is_gold: bool) -> bool:
    """Whether the last number ends a calculation or a sentence, and is not one of two answers."""
    gap = number.string[previous.end() : number.start()]
    if _CONCLUSION.search(gap):
        return True
    if len(_CLAUSE_WORD.findall(gap)) < 2 or re.search(r"\bor\b", gap):
        return False
    if not is_gold or _NEW_CLAUSE.search(gap):
        return True
    # "Tom has 18 apples after 5 days" must not become 5, so the working has to agree.
    equals = _last(_RESULT.finditer(number.string))
    result = _NUMBER.match(number.string, equals.end()) if equals else None
    return result is not None and _value(result) == _value(number)


def _ends_a_formula(before: str, after: str, is_gold: bool) -> bool:
    """Whether the number is a factorial, or the right side of an equation such as 2x + y = 5.

    In a reply, a left side with no coefficient, such as a + b, names the quantity asked for.
    """
    *sides, rest = before.rpartition("\n")[2].split("=")
    if after.startswith("!") and not _WORD.search(before):
        return True
    if not sides or _WORD.search(rest):
        return False
    return all(_ALGEBRA.search(side) and (is_gold or _COEFFICIENT.search(side)) for side in sides)
