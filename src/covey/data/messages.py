"""Read chat messages and tool schemas into the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any

from covey.data.content import MEDIA, ReadImage, read_content
from covey.data.rows import (
    BadRow,
    encodable,
    normalize_name,
    parse_collection,
    to_python,
    without_nulls,
)
from covey.errors import suggest
from covey.images import as_image
from covey.types import Message

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool", "function", "ipython")
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
"""ShareGPT and ms-swift write a tool call as a message of its own, whose content is JSON."""
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def as_messages(value: Any, read_image: ReadImage = as_image) -> list[Message]:
    """Read text as one user message, or read a list of messages in OpenAI's or ShareGPT's form."""
    if isinstance(value, str):
        return [{"role": "user", "content": encodable(value)}]
    if not isinstance(value, list | tuple) or not value:
        raise BadRow(f"the prompt must be text or a list of chat messages, not {brief(value)}.")
    messages: list[Message] = []
    for number, written in enumerate(value, 1):
        message = _message(written, number, read_image)
        if message["role"] not in _CALL_ROLES:
            messages.append(message)
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        calls = _tool_calls(message["content"], number)
        messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *calls]
    return messages


def history_messages(value: Any) -> list[Message]:
    """Read a `history` cell of [question, reply] pairs or of messages. Other cells give none."""
    turns = parse_collection(value)
    if not isinstance(turns, list) or not turns:
        return []
    if is_conversation(turns):
        return as_messages(turns)
    if not all(map(_is_text_pair, turns)):
        return []
    return [
        {"role": role, "content": encodable(text)}
        for pair in turns
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of messages, in OpenAI's or ShareGPT's form."""
    return isinstance(value, list) and all(
        isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value
    )


def tool_schemas(value: Any) -> list[dict[str, Any]]:
    """Read the schemas in a `tools` cell. Any other cell, such as a list of names, gives none."""
    tools = parse_collection(without_nulls(to_python(value)))
    if not isinstance(tools, list):
        tools = [tools]
    schemas = [parse_collection(tool) for tool in tools]
    if not all(map(_is_schema, schemas)):
        return []
    return [_as_function(schema, "parameters") for schema in schemas]


def last_question(messages: Sequence[Message]) -> int:
    """The index of the last user message, or else of the last message."""
    last = len(messages) - 1
    return next((i for i in range(last, -1, -1) if messages[i]["role"] == "user"), last)


def has_prompt(messages: Sequence[Message]) -> bool:
    """Whether the messages hold more than a system message. If not, an environment writes them."""
    return any(message["role"] not in SYSTEM_ROLES for message in messages)


def has_system(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in SYSTEM_ROLES


def _message(written: Any, number: int, read_image: ReadImage) -> Message:
    """Validate one message, and normalise its role, content and tool calls. `number` is from 1."""
    if isinstance(written, Mapping) and written.get("role") is None and "from" in written:
        written = {_SHAREGPT_KEYS.get(k, k): v for k, v in written.items() if v is not None}
    if not isinstance(written, Mapping) or not isinstance(written.get("role"), str):
        raise BadRow(
            f'message {number} must look like {{"role": "user", "content": "..."}}, '
            f"not {brief(written)}."
        )
    role = normalize_name(written["role"])
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES and role not in _CALL_ROLES:
        hint = suggest(role, _ROLES)
        raise BadRow(f"message {number} has the unknown role {brief(written['role'])}. {hint}")
    # Arrow gives each message every key that any message has, and templates test for keys.
    message = {key: to_python(value) for key, value in written.items() if value is not None}
    for key in message:
        if message[key] and MEDIA.fullmatch(str(key)):
            raise BadRow(
                f"message {number} holds {key!r}, which the model would not see. Put an image in "
                'its "content", as a part {"type": "image", "image": ...}.'
            )
    if message.get("tool_calls"):
        message["tool_calls"] = _tool_calls(message["tool_calls"], number)
    if any(map(message.get, ("tool_calls", "reasoning_content", "reasoning", "thinking"))):
        message.setdefault("content", "")
    content = read_content(message.get("content"), number, read_image)
    if not isinstance(content, str) and role in ("assistant", *_CALL_ROLES):
        raise BadRow(f"message {number} is the assistant's, and the model cannot write an image.")
    return message | {"role": role, "content": content}


def _tool_calls(written: Any, number: int) -> list[dict[str, Any]]:
    """Read each call as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
    parsed = parse_collection(without_nulls(written))
    calls = []
    for call in parsed if isinstance(parsed, list) else [parsed]:
        if "name" not in _function(call):
            raise BadRow(
                f'a tool call in message {number} must look like {{"name": "...", '
                f'"arguments": {{...}}}}, not {brief(call)}.'
            )
        calls.append(_as_function(call, "arguments"))
    return calls


def _function(entry: Any) -> dict[str, Any]:
    """The table that holds a call's or a schema's name, whether or not `function` wraps it."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    return function if isinstance(function, dict) else {}


def _as_function(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """Wrap a call or a schema in OpenAI's form, and parse any JSON text under `key`."""
    function = dict(_function(entry))
    if isinstance(text := function.get(key), str):
        try:
            function[key] = json.loads(text.strip() or "{}")
        except (ValueError, RecursionError):
            raise BadRow(
                f"the {key} of {function['name']!r} are not valid JSON: {brief(text)}."
            ) from None
    if "function" in entry:
        return entry | {"function": function}
    function.pop("type", None)
    call_id = {"id": function.pop("id")} if "id" in function else {}
    return {**call_id, "type": "function", "function": function}


def _is_schema(tool: Any) -> bool:
    function = _function(tool)
    described = function is not tool or "parameters" in function or "description" in function
    return isinstance(function.get("name"), str) and described


def _is_text_pair(turn: Any) -> bool:
    return isinstance(turn, list | tuple) and [type(text) for text in turn] == [str, str]
