"""Build each prompt from its row's columns, and refuse data that would leave a part out.

`data.template` and `data.system` are filled in, and `data.columns.context` and `.choices` are put
around the question. A column that looks like a part of the question, but that the model would not
see, is an error: training would otherwise run on questions that cannot be answered.
"""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from covey.config.sections import ColumnSettings, DataSettings
from covey.data import choices
from covey.data.content import Content, image_part, split_leading_images
from covey.data.image_columns import cell_images, image_cells, image_columns
from covey.data.messages import as_messages, has_prompt, has_system, last_question
from covey.data.rows import (
    ABSENT,
    BadRow,
    as_text,
    candidate_names,
    candidates,
    chosen_columns,
    columns_override,
    is_blank,
    lookup,
    normalize_name,
    role_columns,
    to_python,
    words,
)
from covey.errors import BadImage, InputError, suggest
from covey.images import as_image, images_in, joined, text_of
from covey.types import Example, Message

# Not `str.format`: templates are full of LaTeX and JSON, and it would reach into attributes.
_FIELD = re.compile(r"\{\{(?P<escaped>\w*)\}\}|\{(?P<name>[^\W\d]\w*)\}")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]{2,}(\{\w*\})+")
_CONTEXT = re.compile(r"(context|passage|paragraph)s?|body")
"""Column names that mean context even if the cell is one word. Under others, one word is a
label."""
_CONTEXT_WORD = re.compile(
    r"(^|_)(context|ctx|passage|paragraph|article|document|table|schema|background|story|premise"
    r"|hypothesis|scenario|excerpt|transcript|vignette|(pre|post)_?text)s?(_|$)"
    r"|(^|_)body(_text)?$"
)
_METADATA_WORD = re.compile(
    r"(^|_)(id|uid|idx|index|key|hash|url|uri|link|path|file|filename|name|title|author|date"
    r"|type|kind|category|topic|domain|label|tag|lang|language|format|version|license|len|length"
    r"|size|count|num|token|score|answer|solution|response|output)s?(_|$)|_source$"
)
"""Words in the name of a column that describes a context, or that belongs to the answer."""
_INPUTS = ("input", "inputs")
"""Columns of data for the question, except beside `prompt` or a chat, where they are test
inputs."""
_TEXTS = ("text", "input_text", "source_text")
_ONE_WORD = re.compile(r"[\w./:#-]*", re.ASCII)


def apply_templates(examples: list[Example], settings: DataSettings) -> list[Example]:
    """Apply `data.template` and `data.system`, in place so that the rows are never held twice."""
    if settings.template is not None:
        check_template(settings)
        for index, example in enumerate(examples):
            examples[index] = replace(example, messages=_in_template(example, settings.template))
    if settings.system:
        _add_system(examples, _latex_escaped(settings.system))
    return examples


def template_fields(settings: DataSettings) -> set[str]:
    """The names in the braces of `data.template` and `data.system`."""
    return _field_names(settings.template or "") | _field_names(
        _latex_escaped(settings.system or "")
    )


def writes_prompt(settings: DataSettings) -> bool:
    """Whether `data.template` makes the question from other columns, so that rows need none."""
    return settings.template is not None and "prompt" not in _field_names(settings.template)


def check_template(settings: DataSettings) -> None:
    """Refuse a `data.template` that has no field at all."""
    if settings.template is not None and not _field_names(settings.template):
        raise InputError(
            "data.template has no {prompt}, so every prompt would be the same. Write it as in "
            "'{prompt} Answer with a number.'"
        )


def _field_names(text: str) -> set[str]:
    return {normalize_name(field["name"]) for field in _FIELD.finditer(text) if field["name"]}


def _latex_escaped(system: str) -> str:
    r"""Double the braces of LaTeX such as `\boxed{answer}`, so that they are not read as fields."""
    return _LATEX_COMMAND.sub(lambda found: found[0].replace("{", "{{").replace("}", "}}"), system)


def _in_template(example: Example, template: str) -> list[Message]:
    """The example's messages, with the last question replaced by the filled template."""
    messages = list(example.messages)
    if not has_prompt(messages):
        messages.append({"role": "user", "content": ""})
    index = last_question(messages)
    images, question = split_leading_images(messages[index]["content"])
    if "prompt" not in _field_names(template):  # The template replaces only the text.
        images = [image_part(image) for image in images_in([messages[index]])]
    filled = _filled(example, template, "data.template", question)
    messages[index] = messages[index] | {"content": joined([images, filled])}
    return messages


def _filled(example: Example, text: str, key: str, question: Content) -> Content:
    """Fill a template's fields from an example, and `{prompt}` with `question`.

    `key` is the template's setting, for messages.
    """
    pieces: list[Content] = []
    end = 0
    try:
        for field in _FIELD.finditer(text):
            pieces.append(text[end : field.start()])
            name, end = field["name"], field.end()
            if name is None:
                pieces.append(f"{{{field['escaped']}}}")
            else:
                pieces.append(question if name == "prompt" else _field_content(example, name))
    except BadRow as cause:
        raise InputError(f"{key}: {example.source}: {cause}") from None
    return joined([*pieces, text[end:]])


def _field_content(example: Example, name: str) -> Content:
    """The text or images for the field `{name}`. Refuses one that would show the gold answer."""
    literal = f"For the braces themselves, write {{{{{name}}}}}."
    golds = map(normalize_name, candidate_names(example.columns, "answer", example.chosen))
    # In a puzzle with no prompt of its own, as in Countdown, the target is what is asked for.
    puzzle = normalize_name(name) == "target" and not candidates(
        example.columns, "prompt", example.chosen
    )
    if normalize_name(name) in golds and not puzzle:
        raise BadRow(
            f"{{{name}}} would show the gold answer to the model. {literal} If that column is no "
            f"gold answer, add data.columns.ignore={name}"
        )
    if (value := lookup(example.columns, name)) is ABSENT:
        hint = suggest(name, {"prompt", *example.columns})
        raise BadRow(f"there is no column {name!r}. {hint} {literal}")
    if [*map(normalize_name, role_columns(example.chosen, "choices"))] == [normalize_name(name)]:
        return choices.formatted(example)
    if parts := _image_parts(value):
        return parts
    is_for_images = normalize_name(name) in map(normalize_name, image_columns(example))
    if is_for_images and not image_cells(value):
        return ""
    return "" if is_blank(value) and not isinstance(value, str) else as_text(value)


def _image_parts(cell: Any) -> list[dict[str, Any]]:
    try:
        return [image_part(as_image(image)) for image in cell_images(cell)]
    except BadImage as cause:
        raise BadRow(str(cause)) from None


def _add_system(examples: list[Example], system: str) -> None:
    """Give the filled `system` template to each example that has no system message."""
    kept = 0
    for example in examples:
        if has_system(example.messages):
            kept += 1
            continue
        messages = example.messages
        asked = messages[last_question(messages)]["content"] if has_prompt(messages) else ""
        if not is_blank(text := _filled(example, system, "data.system", text_of(asked))):
            messages.insert(0, {"role": "system", "content": text})
    if kept:
        message = "data.system: %s of %s rows keep the system message that they have."
        logging.getLogger("covey").warning(message, f"{kept:,}", f"{len(examples):,}")


def add_context_and_choices(examples: Sequence[Example], fields: Collection[str]) -> None:
    """Put `data.columns.context` before each question and `.choices` after it, in place.

    `fields` are the columns that `data.template` and `data.system` place themselves.
    """
    for example in examples:
        if not (example.chosen and has_prompt(example.messages)):
            continue
        context = [
            name
            for name in role_columns(example.chosen, "context")
            if normalize_name(name) not in fields
        ]
        message = example.messages[last_question(example.messages)]
        images, question = split_leading_images(message["content"])
        parts: list[Content] = [_as_context(lookup(example.columns, name)) for name in context]
        parts.append(question)
        if any(
            normalize_name(name) not in fields for name in role_columns(example.chosen, "choices")
        ):
            parts.append(choices.formatted(example))
            if choices.is_lettered(example):
                parts.append(choices.INSTRUCTION)
        message["content"] = joined([images, joined(filter(None, parts), "\n\n")])


def refuse_unseen(
    examples: Sequence[Example], settings: ColumnSettings, fields: Collection[str]
) -> None:
    """Refuse finished prompts that lack a context or choices, and name the settings to add."""
    unseen: dict[str, str] = {}
    source = ""
    for example in examples:
        for role, group in _question_columns(tuple(example.columns)):
            skipped = {*unseen, *chosen_columns(example.columns, example.chosen)}
            group = [
                name for name in group if name not in skipped and normalize_name(name) not in fields
            ]
            if group and _is_unseen(example, role, group):
                unseen |= dict.fromkeys(group, role)
                source = source or example.source
    if not unseen:
        return
    show = [
        columns_override(role, *getattr(settings, role), *(n for n in unseen if unseen[n] == role))
        for role in dict.fromkeys(unseen.values())
    ]
    raise InputError(
        f"{source}: the question seems to need {', '.join(map(repr, unseen))}, which the model "
        f"would not see.\nTo put that in the prompt, add {' '.join(show)}\n"
        f"To leave that out, add {columns_override('ignore', *settings.ignore, *unseen)}"
    )


@lru_cache(maxsize=256)
def _question_columns(names: tuple[str, ...]) -> list[tuple[str, list[str]]]:
    """The role and the names of each group of columns that may be part of the question."""
    groups = [("context", [name]) for name in names if _is_context_name(name)]
    return groups + [("choices", group) for group in choices.usual_columns(names)]


def _is_context_name(name: str) -> bool:
    """Whether a column's name, such as `sql_context` or `readingPassage2`, suggests context."""
    name = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z\d])|\.", "_", name))
    if name in _INPUTS or name in _TEXTS:
        return True
    return bool(_CONTEXT_WORD.search(name)) and not _METADATA_WORD.search(name)


def _is_unseen(example: Example, role: str, group: list[str]) -> bool:
    """Whether a group of context or choice columns holds text that the prompt lacks."""
    prompt = " ".join(text_of(message["content"]) for message in example.messages)
    if role == "choices":
        return _lacks_choices(example, choices.read(example.columns, group), prompt)
    name, cell = normalize_name(group[0]), to_python(example.columns[group[0]])
    if name in _INPUTS or name in _TEXTS:
        texts = _question_data(example, name, cell)
    else:
        texts = [text for text in _texts(cell) if not text.isdecimal()]
        if not _CONTEXT.fullmatch(name):
            texts = [text for text in texts if not _ONE_WORD.fullmatch(text)]
    return not all(text in prompt or words(text) in words(prompt) for text in texts)


def _lacks_choices(example: Example, found: list[choices.Choice], prompt: str) -> bool:
    """Whether the prompt lacks a choice, or the labels that the gold answer refers to."""
    texts = [choice.text for choice in found]
    if len(texts) == 1 and _ONE_WORD.fullmatch(texts[0]):
        return False
    seen = f" {words(prompt)} "
    shown = all(f" {words(text)} " in seen if words(text) else text in prompt for text in texts)
    return not shown or choices.gold_needs_labels(example, found, prompt)


def _question_data(example: Example, name: str, cell: Any) -> list[str]:
    """The texts in an `input` or `text` cell that the question seems to be about."""
    asked = candidates(example.columns, "prompt", example.chosen)
    if not asked or is_blank(cell):
        return []
    column, question = next(iter(asked.items()))
    is_chat = not isinstance(question, str)
    if name in _INPUTS and (is_chat or normalize_name(column) == "prompt"):
        return []
    if is_chat:
        messages = as_messages(question)
        question = text_of(messages[last_question(messages)]["content"])
    # A cell that holds the question is the whole row, written out for another trainer.
    return [
        text
        for text in [*_texts(cell)] or [as_text(cell)]
        if f" {words(question)} " not in f" {words(text)} "
        and text not in (example.response, example.answer)
    ]


def _texts(value: Any) -> Iterator[str]:
    """Yield every text in a cell, at any depth."""
    value = to_python(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _as_context(value: Any) -> str:
    value = to_python(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(map(as_text, value))
    return "" if is_blank(value) else as_text(value)
