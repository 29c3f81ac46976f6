"""Turn rows into examples."""

import logging
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from reprlib import repr as brief
from typing import Any, TypeVar

from covey.data.messages import as_messages, has_prompt, has_system, history_messages, tool_schemas
from covey.data.rows import (
    ABSENT,
    USUAL_NAMES,
    BadRow,
    Chosen,
    Row,
    as_text,
    builtin,
    candidates,
    is_blank,
    is_fallback,
    listed,
    lookup,
    names,
    normalize_name,
    whole_numbers,
)
from covey.errors import InputError
from covey.types import Example, Message

# Refuse gold answers that a spreadsheet or a table has made ambiguous.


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


# Turn rows into examples.


T = TypeVar("T")

_ROLES = {"answer": "gold answer", "response": "reference response", "system": "system message"}
_LAST_MESSAGE = "the last assistant message"
_LABEL_WORD = r"[\w/&+()-]+(\.\w+)*"
_ONE_WORD_LABEL = re.compile(_LABEL_WORD)
_SHORT_LABEL = re.compile(rf"{_LABEL_WORD}( {_LABEL_WORD}){{1,2}}")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u17ff\u3040-\u9fff]")
"""Thai, Chinese, Japanese and the like, in which a whole sentence looks like one word."""
_INSTRUCTION_START = re.compile(r"(you|be|act|answer|reply|respond|think|use|always|never) ", re.I)


def from_row(
    row: Row, default_id: str, chosen: Chosen, fields: Collection[str], *, needs_prompt: bool
) -> Example:
    """Read one row as an example, or refuse the row with its file and line.

    `fields` are the columns that `data.template` and `data.system` place themselves.
    """
    try:
        return _example(row, default_id, chosen, fields, needs_prompt)
    except BadRow as cause:
        raise InputError(f"{row.place}: {cause}") from None


def completion(example: Example) -> str:
    """The row's `completion`, which may be empty."""
    value = lookup(example.columns, "completion")
    try:
        if value is ABSENT or value is None:
            raise BadRow(f"there is no 'completion'; the row has {_listed(example.columns)}.")
        return str(_reply(value)["content"])
    except BadRow as cause:
        raise InputError(f"{example.source}: {cause}") from None


def is_chat(example: Example) -> bool:
    """Whether the row wrote its prompt as chat messages, whatever has been put round it since."""
    written = candidates(example.columns, "prompt", example.chosen).values()
    return not all(isinstance(value, str) for value in written)


def gold(example: Example) -> str | list[Any] | dict[Any, Any] | None:
    """The gold answer as text, unless the row wrote it as a list or a table."""
    if example.answer is not None and example.answer.startswith(("[", "{")):
        for value in candidates(example.columns, "answer", example.chosen).values():
            if isinstance(value, list | tuple | dict):
                return whole_numbers(builtin(value))
    return example.answer


def has_fallback_response(example: Example) -> bool:
    """Whether the reference response is from `completion` or `output`, with no setting."""
    written = candidates(example.columns, "response", example.chosen)
    if "response" in example.chosen or not any(is_fallback(n, "response") for n in written):
        return False
    return _conversation(example.columns, example.chosen)[1] is None


def refuse_unclear_system(
    examples: Sequence[Example], system: str | None, fields: Collection[str]
) -> None:
    """Refuse a system column that may hold labels, or that would displace `data.system`."""
    for example in examples:
        if "system" in example.chosen or not has_system(example.messages):
            continue
        for name, text in _system_columns(example.columns, example.chosen, fields).items():
            if system and text.strip() != system.strip():
                cause = "would take the place of data.system"
            elif normalize_name(name) == "system" and _may_be_label(text.strip()):
                cause = "may be a label or a system message"
            else:
                continue
            if has_system(_conversation(example.columns, example.chosen)[0]):
                continue
            ignored = ",".join([*listed(example.chosen, "ignore"), name])
            raise InputError(
                f"{example.source}: {brief(text)} in {name!r} {cause}.\n"
                f"To make that the system message, add {shlex.quote(f'data.columns.system={name}')}"
                f"\nTo leave that out, add {shlex.quote(f'data.columns.ignore={ignored}')}"
            )


def _example(
    row: Row, default_id: str, chosen: Chosen, fields: Collection[str], needs_prompt: bool
) -> Example:
    columns = named_columns(row)
    messages, last_reply = _conversation(columns, chosen)
    if needs_prompt and not messages:
        if last_reply is None:
            raise BadRow(_no_prompt(columns, chosen))
        raise BadRow("the messages hold only the assistant's. Put a user message before it.")
    reply = _reference(columns, chosen, last_reply)
    extras = [value for key, value in reply.items() if key not in ("role", "content")]
    return Example(
        id=_agreed(candidates(columns, "id", chosen), "id", as_text) or default_id,
        messages=_with_other_columns(messages, columns, chosen, fields),
        answer=_agreed(candidates(columns, "answer", chosen), "answer", as_text),
        response=reply.get("content"),
        columns=columns,
        source=row.place,
        chosen=chosen,
        tools=_tools(columns, chosen),
        response_message=reply if any(extras) else None,
    )


def _conversation(
    columns: Mapping[str, Any], chosen: Chosen
) -> tuple[list[Message], Message | None]:
    """The prompt's messages, and the assistant message that follows them in the same column.

    In a column named `prompt` that message stays in the prompt, for the model to continue.
    """
    written = candidates(columns, "prompt", chosen)
    prompts, reply = {}, None
    for name, value in written.items():
        messages = prompts[name] = _read(name, value, as_messages)
        if messages[-1]["role"] != "assistant":
            continue
        if normalize_name(name.rpartition(".")[2]) != "prompt" or not has_prompt(messages[:-1]):
            reply = messages.pop()
        elif messages[-1].get("tool_calls"):
            raise BadRow(
                f"{name!r} ends in a tool call, which the model cannot continue. Add the tool's "
                "result, or name the column `messages` to make the call the reference response."
            )
        elif _is_empty(messages[-1]):
            messages.pop()
    return _same(prompts, written, "prompt") or [], reply


def _reference(columns: Mapping[str, Any], chosen: Chosen, last_reply: Message | None) -> Message:
    """The reference response as a message, which is empty if the row has none."""
    written = candidates(columns, "response", chosen)
    if last_reply and not _is_empty(last_reply) and "response" not in chosen:
        written = {name: written[name] for name in written if not is_fallback(name, "response")}
        written[_LAST_MESSAGE] = [last_reply]
    if not written:
        return {}
    replies = {name: _read(name, value, _reply) for name, value in written.items()}
    texts = {name: reply["content"] for name, reply in replies.items()}
    _same(texts, texts, "response")
    return max(replies.values(), key=len, default={})


def _reply(value: Any) -> Message:
    turns = [value] if isinstance(value, Mapping) else value
    if not (isinstance(turns, list) and turns and all(map(_is_message, turns))):
        return {"role": "assistant", "content": as_text(value)}
    first, *later = as_messages(turns)
    if later:
        raise BadRow(
            f"a reference response is one message, not {len(later) + 1}. Put the whole "
            "conversation in `messages`, or leave the column out with data.columns.ignore."
        )
    return first


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def _is_empty(message: Message) -> bool:
    return all(is_blank(value) or not value for key, value in message.items() if key != "role")


def _with_other_columns(
    messages: list[Message], columns: Mapping[str, Any], chosen: Chosen, fields: Collection[str]
) -> list[Message]:
    """The prompt with the row's system message, its `history`, and Alpaca's `input`."""
    free = _input_and_history(tuple(columns))
    if free:
        taken = {*fields, *map(normalize_name, chosen.values())}
        free = {usual: name for usual, name in free.items() if usual not in taken}
    if len(messages) == 1 and free:
        asked = candidates(columns, "prompt", chosen)
        if "input" in free and [*map(normalize_name, asked)] == ["instruction"]:
            value = columns[free["input"]]
            text = "" if is_blank(value) else _read(free["input"], value, as_text)
            if text and f"\n{text}" not in messages[0]["content"]:
                messages[0]["content"] += f"\n\n{text}"
        if "history" in free and all(isinstance(value, str) for value in asked.values()):
            messages = _read("history", columns[free["history"]], history_messages) + messages
    systems = _system_columns(columns, chosen, fields)
    if systems and not has_system(messages):
        return [{"role": "system", "content": _agreed(systems, "system", as_text)}, *messages]
    return messages


def _system_columns(
    columns: Mapping[str, Any], chosen: Chosen, fields: Collection[str]
) -> dict[str, str]:
    """The row's system messages, by column. One word under `system` is a label, not a message."""
    return {
        name: value
        for name, value in candidates(columns, "system", chosen).items()
        if isinstance(value, str)
        and normalize_name(name) not in fields
        and ("system" in chosen or normalize_name(name) != "system" or not _is_label(value.strip()))
    }


def _is_label(text: str) -> bool:
    return bool(_ONE_WORD_LABEL.fullmatch(text)) and not _UNSPACED_SCRIPT.search(text)


def _may_be_label(text: str) -> bool:
    """Whether a text is two or three words that are not plainly a sentence: `head and neck`."""
    return bool(_SHORT_LABEL.fullmatch(text)) and not _INSTRUCTION_START.match(text)


@lru_cache(maxsize=256)
def _input_and_history(names: tuple[str, ...]) -> dict[str, str]:
    """The row's own spellings of the column names `input` and `history`."""
    return {
        normalize_name(name): name for name in names if normalize_name(name) in ("input", "history")
    }


def _tools(columns: Mapping[str, Any], chosen: Chosen) -> Sequence[dict[str, Any]]:
    written = candidates(columns, "tools", chosen)
    schemas = _agreed(written, "tools", tool_schemas)
    for name, value in written.items():
        # Skipping a damaged schema would ask the model to call tools that it was never shown.
        meant = "tools" in chosen or re.search(r"""["']parameters["']""", str(value))
        if not schemas and meant and value not in ([], "[]"):
            raise BadRow(
                f'{name!r} must be a JSON list of schemas like {{"name": "...", "parameters": '
                f"{{...}}}}, not {brief(value)}. Mend it, or add data.columns.ignore={name}"
            )
    return schemas or ()


def named_columns(row: Row) -> dict[str, Any]:
    """A copy of the row's columns. Refuses a row that is not a mapping with text keys.

    A function may yield the same dict again with other values, hence the copy.
    """
    columns = row.columns
    if not isinstance(columns, (dict, Mapping)) or not all(isinstance(n, str) for n in columns):
        raise InputError(
            f'{row.place}: a row needs named columns, such as {{"prompt": "...", '
            f'"answer": "..."}}, but this one is {brief(columns)}.'
        )
    return dict(columns)


def _agreed(found: Mapping[str, Any], role: str, read: Callable[[Any], T]) -> T | None:
    """The value that all of a role's columns agree on, or None if the row has no such column."""
    if len(found) < 2:
        return _read(*next(iter(found.items())), read) if found else None
    return _same({name: _read(name, value, read) for name, value in found.items()}, found, role)


def _read(name: str, value: Any, read: Callable[[Any], T]) -> T:
    try:
        return read(value)
    except BadRow as cause:
        raise BadRow(f"in {name!r}, {cause}") from None


def _same(readings: Mapping[str, T], written: Mapping[str, Any], role: str) -> T | None:
    """The one value that all the columns were read as. Refuses columns that differ."""
    first = next(iter(readings), "")
    for name, reading in readings.items():
        if reading != readings[first]:
            raise BadRow(_conflict(written, first, name, role))
    return readings.get(first)


def _conflict(found: Mapping[str, Any], first: str, second: str, role: str) -> str:
    fixes = [shlex.quote(f"data.columns.{role}={n}") for n in (first, second) if n != _LAST_MESSAGE]
    return (
        f"{first!r} and {second!r} could both be the {_ROLES.get(role, role)}, and they differ: "
        f"{brief(found[first])} and {brief(found[second])}. Choose with {' or '.join(fixes)}"
    )


def _no_prompt(columns: Mapping[str, Any], chosen: Chosen) -> str:
    if empty := names(columns, "prompt", chosen):
        return f"the prompt in {empty[0]!r} is empty. Fill it in, or remove the row."
    return (
        f"no column holds a prompt; the row has {_listed(columns)}. Set data.columns.prompt to "
        f"one of them, or name it {', '.join(USUAL_NAMES['prompt'][:-1])} or instruction. "
        "To make the prompt from several columns, set data.template."
    )


def _listed(columns: Mapping[str, Any]) -> str:
    return str([name[:40] for name in columns][:30])


def warn_of_shared_ids(examples: Sequence[Example]) -> None:
    """Warn of the first id that two different prompts share."""
    seen: dict[str, Example] = {}
    for example in examples:
        first = seen.setdefault(example.id, example)
        if first.messages != example.messages:
            logging.getLogger("covey").warning(
                "%s has the id %r, and so has %s. Both are used, but the logs cannot tell them "
                "apart.",
                example.source,
                example.id,
                first.source,
            )
            return
