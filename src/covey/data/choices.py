"""Show a multiple-choice question's choices under letters, and make its gold answer a letter."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from reprlib import repr as brief
from string import ascii_uppercase
from typing import Any, NamedTuple

from covey.data.rows import (
    as_text,
    candidates,
    is_blank,
    lookup,
    normalize_name,
    parse_collection,
    role_columns,
    to_python,
    words,
)
from covey.errors import InputError
from covey.types import Example

INSTRUCTION = "Answer with the letter of the right choice."

_LIST_NAMES = ("choices", "options", "endings", "answer_choices", "answer_options")
_ONE_CHOICE = re.compile(r"(?P<stem>(option|opt|op|choice|answer|ending|sol)_?|)(?P<label>[a-j\d])")
_KEY_NAMES = (
    "answerkey",
    "answer_key",
    "answer_idx",
    "answer_index",
    "cop",
    "correct",
    "correct_answer",
    "correct_option",
)
"""Where a multiple-choice row with no usual answer column keeps its gold answer."""
_LEADING_LETTER = re.compile(r"\s*\(?([A-Za-z])\s?[.):]\s*")
_LETTER_OR_INDEX = re.compile(r"\(?([A-Za-z]|\d{1,2})[.)]?")
_NUMPY_TOKEN = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.e+-]*|True|False)"""
    r"|(?P<null>None|nan|<NA>|null)|(?P<open>[\[{])|(?P<close>[\]}])|(?P<colon>:)"
    r"|(?P<skip>[\s,)]|dtype=[^)]*|(?:array|np\.\w+)\()|(?P<other>.)"
)


class Choice(NamedTuple):
    """One of the choices of a multiple-choice question."""

    label: str
    """What the row calls the choice, such as `B` or `2`. Empty in a plain list."""
    text: str
    position: int = 0
    """The choice's index in the row. Blank choices count, though they are not shown."""
    is_text: bool = True
    """False where the row stores the choice as a number."""


_READINGS: dict[str, Callable[[Choice], str]] = {
    "label": lambda choice: choice.label,
    "letter": lambda choice: chr(ord("A") + choice.position),
    "index": lambda choice: str(choice.position),
    "index_from_1": lambda choice: str(choice.position + 1),
    "text": lambda choice: choice.text.strip(),
}
"""A reading is a way in which a gold answer can name a choice. These are in order of preference."""
_POSITIONAL = [name for name in _READINGS if name != "text"]


def usual_columns(names: Iterable[str]) -> list[list[str]]:
    """Find the groups of columns that look like choices: one list column, or `A`, `B`, `C`..."""
    groups = [[name] for name in names if normalize_name(name) in _LIST_NAMES]
    families: dict[tuple[str, bool], list[str]] = {}
    for name in sorted(names, key=normalize_name):
        if found := _ONE_CHOICE.fullmatch(normalize_name(name)):
            families.setdefault((found["stem"], found["label"].isdigit()), []).append(name)
    for (stem, numbered), family in families.items():
        labels = "".join(normalize_name(name)[-1] for name in family)
        # Bare `a`, `b` and `c` are more often operands, and `answer1` and `answer2` two golds.
        fewest = 2 if stem or family[0].isupper() else 4
        golds = numbered and stem.startswith("answer")
        if labels.startswith(("ab", "01", "12")) and len(family) >= fewest and not golds:
            groups.append(family)
    return groups


def read(columns: Any, names: Sequence[str]) -> list[Choice]:
    """Read the choices in these columns. A cell of free text counts as a single choice."""
    cells = [lookup(columns, name) for name in names]
    if sum(not is_blank(cell) for cell in cells) > 1:
        written = [_choice(name[-1], cell) for name, cell in zip(names, cells, strict=True)]
    else:
        written = [choice for cell in cells for choice in _in_cell(cell)]
    numbered = [choice._replace(position=index) for index, choice in enumerate(written)]
    return _without_leading_letters([choice for choice in numbered if not is_blank(choice.text)])


def formatted(example: Example) -> str:
    """The example's choices as the prompt shows them: `A. text`, one to a line."""
    choices = _choices_of(example)
    if len(choices) == 1:
        return choices[0].text
    return "\n".join(f"{a}. {c.text}" for a, c in zip(ascii_uppercase, choices, strict=False))


def is_lettered(example: Example) -> bool:
    """Whether the row has separate choices, which are shown under letters."""
    return len(_choices_of(example)) > 1


def gold_needs_labels(example: Example, choices: list[Choice], prompt: str) -> bool:
    """Whether the gold answer is a choice's letter or index, which the prompt does not show."""
    gold = _gold(example)
    if gold is None or len(choices) < 2:
        return False
    if _letter_of(gold, choices, "text") is not None and not _is_index(example, choices):
        return False
    readings = [name for name in _POSITIONAL if _letter_of(gold, choices, name) is not None]
    seen = f" {words(prompt)} "
    return bool(readings) and not any(
        all(f" {words(f'{_READINGS[name](choice)} {choice.text}')} " in seen for choice in choices)
        for name in readings
    )


def with_letter_answers(examples: list[Example], reading: str | None) -> list[Example]:
    """Replace the gold answers of one file's examples by the letters of the right choices.

    One reading must fit every row, since a single `2` could be a label, an index or a text.
    `reading` is `data.choice_answer`, which names the only one to try.
    """
    if not role_columns(examples[0].chosen, "choices"):
        return examples
    keyed = {}
    for index, example in enumerate(examples):
        choices, gold = _choices_of(example), _gold(example)
        if gold is not None and len(choices) > 1:
            keyed[index] = (gold, choices)
        elif gold is not None and choices:
            _refuse_unlabelled(example, gold, choices[0].text)
    letters = {
        name: {index: _letter_of(gold, choices, name) for index, (gold, choices) in keyed.items()}
        for name in ([reading] if reading else _READINGS)
    }
    misfits = {name: [i for i in keyed if letters[name][i] is None] for name in letters}
    fitting = [name for name in letters if not misfits[name]]
    if not fitting:
        index = min(misfits.values(), key=len)[0]
        raise InputError(
            f"{examples[index].source}: the gold answer {brief(keyed[index][0])} names none of the "
            f"{len(keyed[index][1])} choices. Give a letter, an index or a choice's text, in the "
            "same way in every row."
        )
    best = fitting[0]
    if "text" in fitting and not all(_is_index(examples[i], keyed[i][1]) for i in keyed):
        for index, (gold, _) in keyed.items():
            if letters[best][index] != letters["text"][index]:
                fixes = " or ".join(f"data.choice_answer={name}" for name in fitting)
                raise InputError(
                    f"{examples[index].source}: the gold answer {brief(gold)} is choice "
                    f"{letters[best][index]} by its {best}, and choice {letters['text'][index]} "
                    f"by its text. Both readings fit every row. Choose with {fixes}"
                )
    return [
        replace(example, answer=letters[best][index]) if index in keyed else example
        for index, example in enumerate(examples)
    ]


def _refuse_unlabelled(example: Example, gold: str, cell: str) -> None:
    """Refuse a letter or an index as the gold answer to free text that shows no such label."""
    if _LETTER_OR_INDEX.fullmatch(gold) and words(gold) not in words(cell).split():
        raise InputError(
            f"{example.source}: the gold answer {gold!r} is a letter or an index, but the choices "
            f"{brief(cell)} in {', '.join(role_columns(example.chosen, 'choices'))} cannot be told "
            'apart. Write them as a JSON list, like ["neon", "tin"].'
        )


def _choices_of(example: Example) -> list[Choice]:
    """Read the choices in the columns that `data.columns.choices` names."""
    choices = read(example.columns, role_columns(example.chosen, "choices"))
    if len(choices) > len(ascii_uppercase):
        raise InputError(
            f"{example.source}: {len(choices)} choices are too many to letter. Unset "
            "data.columns.choices, and show the column with data.template."
        )
    return choices


def _in_cell(cell: Any) -> list[Choice]:
    """Read the choices in one cell: a list, a table by label, ARC's two lists, or free text."""
    value = parse_collection(_from_numpy(cell) if isinstance(cell, str) else cell)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC
        labels = value.get("label") or [""] * len(value["text"])
        return [_choice(label, text) for label, text in zip(labels, value["text"], strict=False)]
    if isinstance(value, dict):
        labelled = all(len(str(key)) == 1 for key in value)
        return [_choice(label, text) for label, text in value.items() if labelled]
    if not isinstance(value, list) or (isinstance(cell, str) and len(value) == 1):
        return [Choice("", cell)] if isinstance(cell, str) else []
    return [_in_list(item) for item in value]


def _from_numpy(cell: str) -> str:
    """Respell a NumPy array that pandas saved as text, such as `['a' 'b']`, as a Python literal.

    Python itself would read that example as `['ab']`. Any other text is returned as it is.
    """
    if not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError, RecursionError):
        json.loads(cell)
        return cell
    literal, previous = [], None
    for token in _NUMPY_TOKEN.finditer(cell):
        kind = token.lastgroup
        if kind == "other":
            return cell
        if kind == "skip":
            continue
        if previous in ("item", "null", "close") and kind in ("item", "null", "open"):
            literal.append(",")
        literal.append("None" if kind == "null" else token[0])
        previous = kind
    return "".join(literal)


def _in_list(item: Any) -> Choice:
    """Read one item of a list of choices: a value, or a table with a label and a text."""
    for label, text in (("label", "text"), ("key", "value")):
        if isinstance(item, dict) and text in item:
            return _choice(item.get(label, ""), item[text])
    return _choice("", item)


def _choice(label: Any, value: Any) -> Choice:
    if is_blank(value):
        return Choice(str(label), "")
    return Choice(str(label), as_text(value), is_text=isinstance(value, str))


def _without_leading_letters(choices: list[Choice]) -> list[Choice]:
    """Move a leading `A)`, `B)`... from the choices' texts to their labels, if all have one."""
    stripped = []
    for choice in choices:
        found = _LEADING_LETTER.match(choice.text)
        if not found or found[1].upper() != _READINGS["letter"](choice):
            return choices
        stripped.append(
            Choice(choice.label or found[1], choice.text[found.end() :], choice.position)
        )
    return stripped if len(stripped) > 1 else choices


def _gold_cell(example: Example) -> Any:
    """The gold answer as the row stores it, or None."""
    cells = [*candidates(example.columns, "answer", example.chosen).values()]
    cells = cells or [to_python(lookup(example.columns, name)) for name in _KEY_NAMES]
    return next((cell for cell in cells if not is_blank(cell)), None)


def _gold(example: Example) -> str | None:
    cell = _gold_cell(example) if example.answer is None else example.answer
    return None if cell is None else as_text(cell).strip()


def _is_index(example: Example, choices: list[Choice]) -> bool:
    """Whether the gold answer is stored as a number while the choices are text, as in MMLU."""
    return isinstance(_gold_cell(example), int | float) and all(c.is_text for c in choices)


def _letter_of(gold: str, choices: list[Choice], reading: str) -> str | None:
    """The letter of the choice that a gold answer names under one reading, or None."""
    keys = [_READINGS[reading](choice) for choice in choices]
    if reading != "text":
        gold, keys = gold.strip("().").upper(), [key.upper() for key in keys]
    return chr(ord("A") + keys.index(gold)) if gold and gold in keys else None
