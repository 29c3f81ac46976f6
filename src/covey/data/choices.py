"""Show a multiple-choice question's choices under letters, and make its gold answer a letter."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from reprlib import repr as brief
from string import ascii_uppercase
from typing import Any, NamedTuple

from covey.data.columns import candidates, is_blank, listed, lookup, plain
from covey.data.values import as_text, structured
from covey.errors import InputError
from covey.types import Example

INSTRUCTION = "Answer with the letter of the right choice."

_LIST_NAMES = ("choices", "options", "endings", "answer_choices", "answer_options")
_ONE_CHOICE = re.compile(r"(?P<stem>(option|opt|op|choice|answer|ending|sol)_?|)(?P<label>[a-j\d])")
_KEY_NAMES = (
    *("answerkey", "answer_key", "answer_idx", "answer_index", "cop"),
    *("correct", "correct_answer", "correct_option"),
)
"""Where a multiple-choice row with no usual answer column keeps its gold answer."""
_OWN_LETTER = re.compile(r"\s*\(?([A-Za-z])\s?[.):]\s*")


class Choice(NamedTuple):
    label: str
    """What the row calls the choice, such as `B` or `2`. Empty in a plain list."""
    text: str


def usual_columns(names: Iterable[str]) -> list[list[str]]:
    """The groups of columns that look like choices: one list column, or `A`, `B`, `C`..."""
    groups = [[name] for name in names if plain(name) in _LIST_NAMES]
    families: dict[tuple[str, bool], list[str]] = {}
    for name in sorted(names, key=plain):
        if found := _ONE_CHOICE.fullmatch(plain(name)):
            families.setdefault((found["stem"], found["label"].isdigit()), []).append(name)
    for (stem, numbered), family in families.items():
        labels = "".join(plain(name)[-1] for name in family)
        # Bare `a`, `b` and `c` are more often operands, and `answer1` and `answer2` two golds.
        fewest = 2 if stem or family[0].isupper() else 4
        golds = numbered and stem.startswith("answer")
        if labels.startswith(("ab", "01", "12")) and len(family) >= fewest and not golds:
            groups.append(family)
    return groups


def read(columns: Any, names: Sequence[str]) -> list[Choice]:
    """The choices in these columns. A cell of free text, with all choices in it, gives one."""
    cells = {name: cell for name in names if not is_blank(cell := lookup(columns, name))}
    if len(names) > 1 and len(cells) > 1:
        return [Choice(name[-1], as_text(cell)) for name, cell in cells.items()]
    return [choice for cell in cells.values() for choice in _in_cell(cell)]


def shown(example: Example) -> str:
    """The choices that `data.columns.choices` names, one to a line under its letter."""
    choices = _chosen(example)
    if len(choices) == 1:
        return choices[0].text
    return "\n".join(f"{a}. {c.text}" for a, c in zip(ascii_uppercase, choices, strict=False))


def is_lettered(example: Example) -> bool:
    return len(_chosen(example)) > 1


def with_letter_answers(examples: list[Example]) -> list[Example]:
    """The examples of one file, each with its right choice's letter as its gold answer.

    One reading must fit every row, since a single `2` could be a label, an index or a text.
    """
    if not listed(examples[0].chosen, "choices"):
        return examples
    keyed = {
        index: (gold, choices)
        for index, example in enumerate(examples)
        if len(choices := _chosen(example)) > 1 and (gold := _gold(example)) is not None
    }
    readings = [_by_label, _by_letter, _by_text, _from_zero, _from_one]
    if all(_is_index(examples[index]) for index in keyed):
        readings = [_by_label, _by_letter, _from_zero, _from_one, _by_text]
    misfits = []
    for reading in readings:
        positions = {index: reading(*keyed[index]) for index in keyed}
        misfits.append([i for i, at in positions.items() if not 0 <= at < len(keyed[i][1])])
        if not misfits[-1]:
            return [
                replace(example, answer=ascii_uppercase[positions[i]]) if i in keyed else example
                for i, example in enumerate(examples)
            ]
    index = min(misfits, key=len)[0]
    raise InputError(
        f"{examples[index].source}: the gold answer {brief(keyed[index][0])} names none of the "
        f"{len(keyed[index][1])} choices. Give a letter, an index or a choice's text, in the same "
        "way in every row."
    )


def _chosen(example: Example) -> list[Choice]:
    choices = read(example.columns, listed(example.chosen, "choices"))
    if len(choices) > len(ascii_uppercase):
        raise InputError(
            f"{example.source}: {len(choices)} choices are too many to letter. Unset "
            "data.columns.choices, and show the column with data.template."
        )
    return choices


def _in_cell(cell: Any) -> list[Choice]:
    value = structured(cell)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC
        labels = value.get("label") or [""] * len(value["text"])
        return [Choice(str(a), as_text(b)) for a, b in zip(labels, value["text"], strict=False)]
    if isinstance(value, dict):
        labelled = all(len(str(key)) == 1 for key in value)
        return [Choice(str(k), as_text(v)) for k, v in value.items() if labelled and v is not None]
    if not isinstance(value, list) or (isinstance(cell, str) and len(value) == 1):
        return [Choice("", cell)] if isinstance(cell, str) else []
    choices = [_in_list(item) for item in value if item is not None]
    starts = [found for choice in choices if (found := _OWN_LETTER.match(choice.text))]
    if [found[1].upper() for found in starts] == list(ascii_uppercase[: len(choices)]):
        return [Choice(found[1], found.string[found.end() :]) for found in starts]
    return choices


def _in_list(item: Any) -> Choice:
    for label, text in (("label", "text"), ("key", "value")):
        if isinstance(item, dict) and text in item:
            return Choice(str(item.get(label, "")), as_text(item[text]))
    return Choice("", as_text(item))


def _gold(example: Example) -> str | None:
    if example.answer is not None:
        return example.answer.strip()
    keys = (lookup(example.columns, name) for name in _KEY_NAMES)
    return next((as_text(key).strip() for key in keys if not is_blank(key)), None)


def _is_index(example: Example) -> bool:
    """Whether the gold answer is stored as a number while the choices are text, as in MMLU."""
    cells = [structured(lookup(example.columns, n)) for n in listed(example.chosen, "choices")]
    items = cells[0] if isinstance(cells[0], list) else cells
    if any(isinstance(item, int | float) for item in items):
        return False
    golds = candidates(example.columns, "answer", example.chosen).values()
    return all(isinstance(gold, int | float) for gold in golds)


def _position(gold: str, choices: list[Choice], key: Callable[[Choice], str]) -> int:
    keys = [key(choice) for choice in choices]
    return keys.index(gold) if gold in keys else -1


def _by_label(gold: str, choices: list[Choice]) -> int:
    return _position(gold.strip("().").casefold(), choices, lambda choice: choice.label.casefold())


def _by_text(gold: str, choices: list[Choice]) -> int:
    return _position(gold, choices, lambda choice: choice.text.strip())


def _by_letter(gold: str, choices: list[Choice]) -> int:
    letter = gold.strip("().").upper()
    return ascii_uppercase.find(letter) if len(letter) == 1 else -1


def _from_zero(gold: str, choices: list[Choice]) -> int:
    return int(gold) if gold.isdecimal() and len(gold) < 3 else -1


def _from_one(gold: str, choices: list[Choice]) -> int:
    return _from_zero(gold, choices) - 1
