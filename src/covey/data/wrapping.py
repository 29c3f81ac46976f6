"""Put `data.template` round each prompt, and `data.system` before it."""

import logging
import re
from dataclasses import replace

from covey.config.data import DataSettings
from covey.data import choices
from covey.data.columns import ABSENT, candidates, is_blank, listed, lookup, names, plain
from covey.data.messages import has_prompt, has_system, last_question
from covey.data.row import BadRow
from covey.data.values import as_text
from covey.errors import InputError, suggest
from covey.types import Example, Message

# Not `str.format`: templates are full of LaTeX and JSON, and it would reach into attributes.
_FIELD = re.compile(r"\{\{(?P<escaped>\w*)\}\}|\{(?P<name>[^\W\d]\w*)\}")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]{2,}(\{\w*\})+")


def wrapped(examples: list[Example], settings: DataSettings) -> list[Example]:
    """Apply both settings to the list in place, so that a million rows are never held twice."""
    if settings.template is not None:
        check_template(settings)
        for index, example in enumerate(examples):
            examples[index] = replace(example, messages=_in_template(example, settings.template))
    if settings.system:
        _add_system(examples, settings.system)
    return examples


def fields(settings: DataSettings) -> set[str]:
    """The names in the braces of `data.template` and `data.system`."""
    return _names(settings.template or "") | _names(_latex_escaped(settings.system or ""))


def writes_prompt(settings: DataSettings) -> bool:
    """Whether `data.template` makes the question from other columns, so that rows need none."""
    return settings.template is not None and "prompt" not in _names(settings.template)


def check_template(settings: DataSettings) -> None:
    if settings.template is not None and not _names(settings.template):
        raise InputError(
            "data.template has no {prompt}, so every prompt would be the same. Write it as in "
            "'{prompt} Answer with a number.'"
        )


def system_text(example: Example, system: str) -> str:
    """`data.system` with the row's columns in its fields."""
    return _filled(example, _latex_escaped(system), "data.system")


def _names(text: str) -> set[str]:
    return {plain(field["name"]) for field in _FIELD.finditer(text) if field["name"]}


def _latex_escaped(system: str) -> str:
    r"""The text with the braces of `\boxed{answer}` doubled: system messages are full of those."""
    return _LATEX_COMMAND.sub(lambda found: found[0].replace("{", "{{").replace("}", "}}"), system)


def _in_template(example: Example, template: str) -> list[Message]:
    messages = list(example.messages)
    if not has_prompt(messages):
        messages.append({"role": "user", "content": ""})
    index = last_question(messages)
    messages[index] = messages[index] | {"content": _filled(example, template, "data.template")}
    return messages


def _filled(example: Example, text: str, key: str) -> str:
    def fill(field: re.Match[str]) -> str:
        name = field["name"]
        if name is None:
            return f"{{{field['escaped']}}}"
        if name == "prompt":
            messages = example.messages
            return str(messages[last_question(messages)]["content"]) if has_prompt(messages) else ""
        return _column(example, name)

    try:
        return _FIELD.sub(fill, text)
    except BadRow as cause:
        raise InputError(f"{key}: {example.source}: {cause}") from None


def _column(example: Example, name: str) -> str:
    literal = f"For the braces themselves, write {{{{{name}}}}}."
    golds = map(plain, names(example.columns, "answer", example.chosen))
    # In a puzzle with no prompt of its own, as in Countdown, the target is what is asked for.
    puzzle = plain(name) == "target" and not candidates(example.columns, "prompt", example.chosen)
    if plain(name) in golds and not puzzle:
        raise BadRow(
            f"{{{name}}} would show the gold answer to the model. {literal} If that column is no "
            f"gold answer, add data.columns.ignore={name}"
        )
    if (value := lookup(example.columns, name)) is ABSENT:
        hint = suggest(name, {"prompt", *example.columns})
        raise BadRow(f"there is no column {name!r}. {hint} {literal}")
    if [*map(plain, listed(example.chosen, "choices"))] == [plain(name)]:
        return choices.shown(example)
    return "" if is_blank(value) and not isinstance(value, str) else as_text(value)


def _add_system(examples: list[Example], system: str) -> None:
    kept = 0
    for example in examples:
        if has_system(example.messages):
            kept += 1
        elif not is_blank(text := system_text(example, system)):
            example.messages.insert(0, {"role": "system", "content": text})
    if kept:
        logging.getLogger("covey").warning(
            "data.system: %s of %s rows keep the system message that they have.",
            *(f"{kept:,}", f"{len(examples):,}"),
        )
