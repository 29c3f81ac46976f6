"""Give ids to the calls of an agent's reply, and recognise the reply when the agent sends it back.

Clients change a message on the way: they trim its content, write its calls' arguments anew, give
the calls other ids, or drop its reasoning. None of that makes it another message.
"""

from collections.abc import Sequence
from typing import Any

from covey.rollout.template import reasoning_of
from covey.seeds import derive
from covey.types import Message


def with_call_ids(reply: Message, seed: int) -> Message:
    """The reply with an id for each of its tool calls, which `seed` decides."""
    # Mistral's template insists on an id of nine letters and digits.
    calls = [
        {"id": f"{derive(seed, index):016x}"[-9:], **call}
        for index, call in enumerate(reply.get("tool_calls", ()))
    ]
    return reply | {"tool_calls": calls} if calls else reply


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
