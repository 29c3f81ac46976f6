"""Write tools, calls and results as plain messages, for a template with no format of its own."""

import json
from itertools import groupby

from covey.envs.tools import CALL_FORM
from covey.images import joined
from covey.replies import KNOWN_FORMATS, generic_calls
from covey.rollout.call_format import GENERIC_FORMAT
from covey.rollout.template import Schemas, with_calls
from covey.types import Message


def with_tool_instructions(messages: list[Message], tools: Schemas) -> list[Message]:
    """Describe the tools in the first message, since the template may have no system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = f"Tools:\n{listed}\nTo call one, write {CALL_FORM}"
    first, *rest = messages
    parts = [instructions, first["content"]]
    content = joined(parts if first["role"] == "user" else parts[::-1], "\n\n")
    return [first | {"content": content}, *rest]


def in_generic_format(messages: list[Message]) -> list[Message]:
    """Write every call and result as the text of an ordinary message."""
    return results_as_user(list(map(calls_as_content, messages)))


def calls_as_content(message: Message) -> Message:
    """Write a message's tool calls in its content, in the generic format."""
    written = generic_calls([call["function"] for call in message.get("tool_calls") or ()])
    content = joined(filter(None, [message["content"], written]), "\n")
    return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}


def calls_from_content(message: Message) -> Message:
    """Move the calls that a message's content has in the generic format to its `tool_calls`."""
    content, found = GENERIC_FORMAT.take_calls(message["content"], KNOWN_FORMATS, ())
    calls = [call for call in found if isinstance(call, dict)]
    return message | with_calls(calls, content.strip()) if calls and calls == found else message


def results_as_user(messages: list[Message]) -> list[Message]:
    """Turn tool results into user messages. Adjacent ones are joined, so that roles alternate."""
    converted: list[Message] = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (joined(["<tool_response>", m["content"], "</tool_response>"]) for m in run)
            converted.append({"role": "user", "content": joined(results, "\n")})
        else:
            converted += run
    return converted
