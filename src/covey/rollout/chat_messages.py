"""Write a reply as the message that an agent gets, and recognise it when the agent sends it back.

Clients change a message on the way: they trim its content, write its calls' arguments anew, give
the calls other ids, or drop its reasoning. None of that makes it another message.
"""

from collections.abc import Sequence
from typing import Any

from covey.replies import tool_calls_of, without_reasoning
from covey.rollout.template import reasoning_of
from covey.seeds import derive
from covey.types import Message, ReplyParts


def reply_message(text: str, parts: ReplyParts, *, has_tools: bool, seed: int) -> Message:
    """A reply as an assistant's message. `seed` decides the ids of its tool calls.

    Calls stay in the content as the model wrote them if one is malformed, or if the request offered
    no tools. The agent may have its own way to read them.
    """
    message: Message = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    if not parts.tool_calls:
        return message
    # A call of an unknown tool is passed on, since the agent may tell the model of its mistake.
    functions = tool_calls_of(parts)
    if not has_tools or None in functions:
        return message | {"content": without_reasoning(text)}
    # Mistral's template insists on an id of nine letters and digits.
    calls = [
        {"id": f"{derive(seed, index):016x}"[-9:], "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return message | {"tool_calls": calls}


def begins_with(messages: Sequence[Message], earlier: Sequence[Message]) -> bool:
    """Whether a request's messages repeat an earlier conversation, and then add to it."""
    return len(messages) > len(earlier) and all(map(_repeats, messages, earlier))


def _repeats(sent: Message, earlier: Message) -> bool:
    if sent == earlier:
        return True
    return (
        sent["role"] == earlier["role"] == "assistant"
        and sent["content"].strip() == earlier["content"].strip()
        and _functions(sent) == _functions(earlier)
        and reasoning_of(sent).strip() in ("", reasoning_of(earlier).strip())
    )


def _functions(message: Message) -> list[tuple[str, Any]]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], function["arguments"]) for function in functions]
