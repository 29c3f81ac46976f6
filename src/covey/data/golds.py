"""Refuse gold answers that a spreadsheet or a table has made ambiguous."""

import re
from collections.abc import Sequence

from covey.data.columns import candidates
from covey.errors import InputError
from covey.types import Example

_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|[\d.]+,(\d\d?|\d{4,}))")
_POINT_OR_LATEX = re.compile(r"\\|^[-+]?\d*\.(\d\d?|\d{4,})$")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.S)


def refuse_ambiguous(examples: Sequence[Example], *, from_table: bool) -> None:
    """Check one file's gold answers. A cell `from_table` cannot say whether it is a list."""
    answered = [(example, example.answer.strip()) for example in examples if example.answer]
    # Beside 2.5 or \frac{5}{2}, as in MATH, "2,5" is two numbers.
    commas_separate = any(_POINT_OR_LATEX.search(answer) for _, answer in answered)
    for example, answer in answered:
        if _SPREADSHEET_ERROR.fullmatch(answer):
            fault = "is a spreadsheet's error. Mend the cell, or remove the row."
        elif not commas_separate and _DECIMAL_COMMA.fullmatch(answer):
            fault = (
                "could have a decimal comma, or be two numbers. Write "
                f"{answer.replace('.', '').replace(',', '.')} or {answer.replace(',', ', ')}."
            )
        elif from_table and _LIST_OF_TEXTS.fullmatch(answer):
            fault = (
                "could be one text, or a list of right answers. Save the rows as JSON Lines, "
                "which tells the two apart."
            )
        else:
            continue
        column = next(iter(candidates(example.columns, "answer", example.chosen)))
        raise InputError(
            f"{example.source}: in {column!r}, the gold answer {answer[:60]!r} {fault}"
        )
