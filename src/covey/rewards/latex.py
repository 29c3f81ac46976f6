"""Find a reply's answer for `math`, and respell the LaTeX that math-verify would misread."""

import re
from typing import NamedTuple

from covey.rewards.answers import (
    LONE_POWER,
    SCALES,
    UNIT,
    answer_block,
    final_quantity,
    last_box,
    leading_unit,
)


class Latex(NamedTuple):
    """An answer, ready for math-verify's parser."""

    text: str
    unit: str | None = None
    """What the parser would discard: a unit of measure, a base, or a clock's reading."""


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
    """The last box, else what follows "the answer is", else the last formula or number.

    math-verify's own search is not used. That takes the 2 from "the answer is 2x", and falls back
    on the working when the answer does not parse.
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
    """A reply's answer, and its parts if it has a label, as `m + n = 18` and `(B) 18` have."""
    if choice := _CHOICE.match(latex.text):
        return [latex, Latex(choice[1]), latex._replace(text=latex.text[choice.end() :])]
    if name := _QUANTITY_NAME.match(latex.text):
        return [latex, latex._replace(text=latex.text[name.end() :].strip())]
    return [latex]


def letters(text: str) -> set[str]:
    """The letters of a formula, outside its commands and words."""
    return set(_LETTER.findall(text)) - {""}


def _repeating_decimal(decimal: re.Match[str]) -> str:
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
    """The parser ignores case, and so would take R - r for 0."""
    used = letters(text)

    def renamed(match: re.Match[str]) -> str:
        clashes = match[1] and match[1].isupper() and match[1].lower() in used
        return f"{match[0]}_{{capital}}" if clashes else match[0]

    return _LETTER.sub(renamed, text)
