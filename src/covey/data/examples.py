"""Turn a row into an `Example`: its prompt's messages, gold answer, reference response and tools.

Several columns may fit one role, such as `answer` and `gold`. They must then agree. A row that
could be read in two ways is refused, with the setting that would decide.
"""

import logging
import re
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
    candidate_names,
    candidates,
    columns_override,
    is_blank,
    is_fallback,
    lookup,
    normalize_name,
    role_columns,
    to_python,
    whole_numbers,
)
from covey.errors import InputError
from covey.images import joined, text_of
from covey.types import Example, Message

_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|[\d.]+,(\d\d?|\d{4,}))")
_POINT_OR_LATEX = re.compile(r"\\|^[-+]?\d*\.(\d\d?|\d{4,})$")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.S)
T = TypeVar("T")
_logger = logging.getLogger("covey")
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


def named_columns(row: Row) -> dict[str, Any]:
    """Copy a row's columns. Refuses a row that is not a mapping with text keys.

    The copy is needed because a function may yield the same dict again with other values.
    """
    columns = row.columns
    if not isinstance(columns, (dict, Mapping)) or not all(isinstance(n, str) for n in columns):
        raise InputError(
            f'{row.place}: a row needs named columns, such as {{"prompt": "...", '
            f'"answer": "..."}}, but this one is {brief(columns)}.'
        )
    return dict(columns)


def completion(example: Example) -> str:
    """The text in the row's `completion` column, which may be empty."""
    value = lookup(example.columns, "completion")
    try:
        if value is ABSENT or value is None:
            raise BadRow(f"there is no 'completion'; the row has {_column_list(example.columns)}.")
        return str(_as_reply(value)["content"])
    except BadRow as cause:
        raise InputError(f"{example.source}: {cause}") from None


def is_chat(example: Example) -> bool:
    """Whether the row gave its prompt as chat messages, and not as plain text."""
    written = candidates(example.columns, "prompt", example.chosen).values()
    return not all(isinstance(value, str) for value in written)


def gold(example: Example) -> str | list[Any] | dict[Any, Any] | None:
    """The gold answer: as text, or as a list or a table if the row wrote one."""
    if example.answer is not None and example.answer.startswith(("[", "{")):
        for value in candidates(example.columns, "answer", example.chosen).values():
            if isinstance(value, list | tuple | dict):
                return whole_numbers(to_python(value))
    return example.answer


def has_fallback_response(example: Example) -> bool:
    """Whether the reference response came from a `completion` or `output` column by default."""
    written = candidates(example.columns, "response", example.chosen)
    if "response" in example.chosen or not any(is_fallback(n, "response") for n in written):
        return False
    return _conversation(example.columns, example.chosen)[1] is None


def refuse_ambiguous(examples: Sequence[Example], *, from_table: bool) -> None:
    """Refuse one file's gold answers if a spreadsheet or a table has made them ambiguous.

    `from_table` says that every cell is text, so a list cannot be told from its spelling.
    """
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


def warn_of_shared_ids(examples: Sequence[Example]) -> None:
    """Warn of the first id that two different prompts share."""
    seen: dict[str, Example] = {}
    for example in examples:
        first = seen.setdefault(example.id, example)
        if first.messages != example.messages:
            clash = f"{example.source} has the id {example.id!r}, and so has {first.source}"
            _logger.warning("%s. Both are used, but the logs cannot tell them apart.", clash)
            return


def refuse_unclear_system(
    examples: Sequence[Example], system: str | None, fields: Collection[str]
) -> None:
    """Refuse a system column that may hold labels, or that would replace `data.system`."""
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
            ignore = columns_override("ignore", *role_columns(example.chosen, "ignore"), name)
            raise InputError(
                f"{example.source}: {brief(text)} in {name!r} {cause}.\n"
                f"To make that the system message, add {columns_override('system', name)}\n"
                f"To leave that out, add {ignore}"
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
        id=_agreed_value(candidates(columns, "id", chosen), "id", as_text) or default_id,
        messages=_with_other_columns(messages, columns, chosen, fields),
        answer=_agreed_value(candidates(columns, "answer", chosen), "answer", as_text),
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
    """Read the prompt's messages, and the assistant message that ends the same column, if any.

    In a column named `prompt` that message stays in the prompt, for the model to continue.
    """
    written = candidates(columns, "prompt", chosen)
    prompts, reply = {}, None
    for name, value in written.items():
        messages = prompts[name] = _read_cell(name, value, as_messages)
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
    return _require_same(prompts, written, "prompt") or [], reply


def _reference(columns: Mapping[str, Any], chosen: Chosen, last_reply: Message | None) -> Message:
    """The reference response as a message, which is empty if the row has none."""
    written = candidates(columns, "response", chosen)
    if last_reply and not _is_empty(last_reply) and "response" not in chosen:
        written = {name: written[name] for name in written if not is_fallback(name, "response")}
        written[_LAST_MESSAGE] = [last_reply]
    if not written:
        return {}
    replies = {name: _read_cell(name, value, _as_reply) for name, value in written.items()}
    texts = {name: reply["content"] for name, reply in replies.items()}
    _require_same(texts, texts, "response")
    return max(replies.values(), key=len, default={})


def _as_reply(value: Any) -> Message:
    """Read a cell that holds text or one message as a message."""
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
    """Add the row's system message, its `history` and Alpaca's `input` to the prompt."""
    free = _input_and_history(tuple(columns))
    if free:
        taken = {*fields, *map(normalize_name, chosen.values())}
        free = {usual: name for usual, name in free.items() if usual not in taken}
    if len(messages) == 1 and free:
        asked = candidates(columns, "prompt", chosen)
        if "input" in free and [*map(normalize_name, asked)] == ["instruction"]:
            value = columns[free["input"]]
            text = "" if is_blank(value) else _read_cell(free["input"], value, as_text)
            if text and f"\n{text}" not in text_of(messages[0]["content"]):
                messages[0]["content"] = joined([messages[0]["content"], f"\n\n{text}"])
        if "history" in free and all(isinstance(value, str) for value in asked.values()):
            messages = _read_cell("history", columns[free["history"]], history_messages) + messages
    systems = _system_columns(columns, chosen, fields)
    if systems and not has_system(messages):
        return [{"role": "system", "content": _agreed_value(systems, "system", as_text)}, *messages]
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
    """Whether a text is one word, and so a category and no system message."""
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
    """Read the row's tool schemas."""
    written = candidates(columns, "tools", chosen)
    schemas = _agreed_value(written, "tools", tool_schemas)
    for name, value in written.items():
        # Skipping a damaged schema would ask the model to call tools that it was never shown.
        meant = "tools" in chosen or re.search(r"""["']parameters["']""", str(value))
        if not schemas and meant and value not in ([], "[]"):
            raise BadRow(
                f'{name!r} must be a JSON list of schemas like {{"name": "...", "parameters": '
                f"{{...}}}}, not {brief(value)}. Mend it, or add data.columns.ignore={name}"
            )
    return schemas or ()


def _agreed_value(found: Mapping[str, Any], role: str, read: Callable[[Any], T]) -> T | None:
    """Read each candidate column of a role, and return their one value. None if there are none."""
    if len(found) < 2:
        return _read_cell(*next(iter(found.items())), read) if found else None
    return _require_same(
        {name: _read_cell(name, value, read) for name, value in found.items()}, found, role
    )


def _read_cell(name: str, value: Any, read: Callable[[Any], T]) -> T:
    """Call `read` on a cell, and add the column's name to any error."""
    try:
        return read(value)
    except BadRow as cause:
        raise BadRow(f"in {name!r}, {cause}") from None


def _require_same(readings: Mapping[str, T], written: Mapping[str, Any], role: str) -> T | None:
    """The one value that all the columns were read as. Refuses columns that differ."""
    first = next(iter(readings), "")
    for name, reading in readings.items():
        if reading != readings[first]:
            fixes = [columns_override(role, n) for n in (first, name) if n != _LAST_MESSAGE]
            raise BadRow(
                f"{first!r} and {name!r} could both be the {_ROLES.get(role, role)}, and they "
                f"differ: {brief(written[first])} and {brief(written[name])}. "
                f"Choose with {' or '.join(fixes)}"
            )
    return readings.get(first)


def _no_prompt(columns: Mapping[str, Any], chosen: Chosen) -> str:
    """The message for a row that has no prompt."""
    if empty := candidate_names(columns, "prompt", chosen):
        return f"the prompt in {empty[0]!r} is empty. Fill it in, or remove the row."
    return (
        f"no column holds a prompt; the row has {_column_list(columns)}. Set data.columns.prompt "
        f"to one of them, or name it {', '.join(USUAL_NAMES['prompt'][:-1])} or instruction. "
        "To make the prompt from several columns, set data.template."
    )


def _column_list(columns: Mapping[str, Any]) -> str:
    return str([name[:40] for name in columns][:30])
