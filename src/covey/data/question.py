"""Put the parts of a question into the prompt, and refuse data that would leave a part out."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from covey.config.data import ColumnSettings
from covey.data import choices
from covey.data.columns import candidates, is_blank, listed, lookup, plain
from covey.data.messages import MEDIA, has_prompt, last_question
from covey.data.values import as_text, builtin
from covey.errors import InputError
from covey.types import Example

_CONTEXT = re.compile(r"(context|passage|paragraph)s?|body")
_CONTEXT_OR_LABEL = re.compile(r"(article|document|table)s?|story|premise|hypothesis|scenario|ctx")
"""These names are also given to labels, so a cell of one word there is taken as a label."""
_BESIDE_QUESTION = ("input", "text")
"""Context beside a question. Beside `prompt` they are more often a program's tests."""
_ONE_WORD = re.compile(r"[\w./:#-]*", re.ASCII)


def add_context_and_choices(examples: Sequence[Example], fields: Collection[str]) -> None:
    """Put `data.columns.context` before each question and `.choices` after it, in place.

    `fields` are the columns that `data.template` and `data.system` place themselves.
    """
    for example in examples:
        if not (example.chosen and has_prompt(example.messages)):
            continue
        context = [name for name in listed(example.chosen, "context") if plain(name) not in fields]
        message = example.messages[last_question(example.messages)]
        parts = [_as_context(lookup(example.columns, name)) for name in context]
        parts.append(message["content"])
        if any(plain(name) not in fields for name in listed(example.chosen, "choices")):
            parts.append(choices.shown(example))
            if choices.is_lettered(example):
                parts.append(choices.INSTRUCTION)
        message["content"] = "\n\n".join(filter(None, parts))


def refuse_media(examples: Sequence[Example]) -> None:
    """Refuse a row whose question comes with an image, a sound or a video."""
    for example in examples:
        for name in _media_columns(tuple(example.columns)):
            value = builtin(example.columns[name])
            cells = value if isinstance(value, list) else [value]
            empty = all(is_blank(cell) or cell is False or cell == "[]" for cell in cells)
            if not empty and name not in _settled(example) and has_prompt(example.messages):
                ignored = [*listed(example.chosen, "ignore"), name]
                raise InputError(
                    f"{example.source}: the column {name!r} is not empty, and covey shows the "
                    "model only text. Remove such rows. If the questions need no more than their "
                    f"text, add {_setting('ignore', ignored)}"
                )


def refuse_unseen(
    examples: Sequence[Example], settings: ColumnSettings, fields: Collection[str]
) -> None:
    """Refuse finished prompts that lack a context or choices, and name the settings to add."""
    unseen: dict[str, str] = {}
    source = ""
    for example in examples:
        for role, group in _question_columns(tuple(example.columns)):
            skipped = {*unseen, *_settled(example)}
            group = [name for name in group if name not in skipped and plain(name) not in fields]
            if group and _is_unseen(example, role, group):
                unseen |= dict.fromkeys(group, role)
                source = source or example.source
    if not unseen:
        return
    show = [
        _setting(role, [*getattr(settings, role), *(n for n in unseen if unseen[n] == role)])
        for role in dict.fromkeys(unseen.values())
    ]
    raise InputError(
        f"{source}: the question seems to need {', '.join(map(repr, unseen))}, which the model "
        f"would not see.\nTo put that in the prompt, add {' '.join(show)}\n"
        f"To leave that out, add {_setting('ignore', [*settings.ignore, *unseen])}"
    )


def _setting(role: str, names: list[str]) -> str:
    return shlex.quote(f"data.columns.{role}={','.join(names)}")


def _settled(example: Example) -> list[str]:
    """The row's columns that `data.columns` names, as a whole or by a key inside them."""
    named = {plain(name.partition(".")[0]) for name in example.chosen.values()}
    return [name for name in example.columns if plain(name) in named]


@lru_cache(maxsize=256)
def _media_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if MEDIA.fullmatch(plain(name))]


@lru_cache(maxsize=256)
def _question_columns(names: tuple[str, ...]) -> list[tuple[str, list[str]]]:
    """The role and the names of each group of columns that may be part of the question."""
    context = [
        name
        for name in names
        if _CONTEXT.fullmatch(plain(name))
        or _CONTEXT_OR_LABEL.fullmatch(plain(name))
        or plain(name) in _BESIDE_QUESTION
    ]
    groups = [("context", [name]) for name in context]
    return groups + [("choices", group) for group in choices.usual_columns(names)]


def _is_unseen(example: Example, role: str, group: list[str]) -> bool:
    prompt = " ".join(message["content"] for message in example.messages)
    if role == "choices":
        texts = [choice.text for choice in choices.read(example.columns, group)]
        if len(texts) == 1 and _ONE_WORD.fullmatch(texts[0]):
            return False
        words = f" {_words(prompt)} "
        return not all(
            f" {_words(text)} " in words if _words(text) else text in prompt for text in texts
        )
    name = plain(group[0])
    texts = [text for text in _texts(example.columns[group[0]]) if not text.isdecimal()]
    if name in _BESIDE_QUESTION:
        asked = candidates(example.columns, "prompt", example.chosen)
        beside = ("question", "query", "instruction") if name == "input" else ("question", "query")
        questions = [str(asked[n]) for n in asked if plain(n) in beside]
        # A cell that holds the question is the whole row, written out for another trainer.
        texts = [text for text in texts if any(question not in text for question in questions)]
    if not _CONTEXT.fullmatch(name):
        texts = [text for text in texts if not _ONE_WORD.fullmatch(text)]
    return not all(text in prompt or _words(text) in _words(prompt) for text in texts)


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def _texts(value: Any) -> Iterator[str]:
    """Every text in a cell, at any depth."""
    value = builtin(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _as_context(value: Any) -> str:
    value = builtin(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(map(as_text, value))
    return "" if is_blank(value) else as_text(value)
