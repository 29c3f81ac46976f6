"""Find the messages that a chat template leaves out, and rewrite them in roles that it shows."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, takewhile

from covey.data.messages import SYSTEM_ROLES
from covey.images import joined
from covey.rollout.template import PROBE_NAME, PROBE_TOOLS, SEEN, ChatTemplate, with_calls
from covey.types import Message

_Shape = tuple[tuple[str, int], ...]
"""Each message's role, and its number of tool calls."""


def left_out(template: ChatTemplate, messages: Sequence[Message], *, has_tools: bool) -> str | None:
    """Name the first message that the template silently drops, as for an unknown role or a call.

    Empty if it shows them all, and None if it refuses such a conversation.
    """
    shape = tuple((each["role"], len(each.get("tool_calls") or ())) for each in messages)
    return _left_out(template, shape, has_tools)


def in_shown_roles(
    template: ChatTemplate, messages: list[Message], *, has_tools: bool
) -> list[Message] | None:
    """The least changed form of the messages that the template shows whole. None if it has none."""
    forms = _forms(messages)
    return next((f for f in forms if left_out(template, f, has_tools=has_tools) == ""), None)


def system_as_user(messages: Sequence[Message]) -> list[Message]:
    return [each | {"role": "user"} if _is_system(each) else each for each in messages]


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """Ways to give a template the same text, in the same order, from least to most changed."""
    yield messages
    leading = list(takewhile(_is_system, messages))
    system, rest = _merged(leading, lambda each: "system"), messages[len(leading) :]
    yield system + rest
    yield system + system_as_user(rest)
    yield system + _alternating(system_as_user(rest))
    yield _alternating(system_as_user(messages))


def _alternating(messages: list[Message]) -> list[Message]:
    """Merge neighbours of one role, except for calls and results, which belong to each other."""
    return _merged(
        messages, lambda m: None if m.get("tool_calls") or m["role"] == "tool" else m["role"]
    )


def _merged(messages: list[Message], key: Callable[[Message], str | None]) -> list[Message]:
    """Merge each run of messages with one key, unless that is None, into its first message."""
    merged: list[Message] = []
    for kind, group in groupby(messages, key):
        run = list(group)
        if kind and len(run) > 1:
            contents = filter(None, (each["content"] for each in run))
            run = [run[0] | {"content": joined(contents, "\n\n")}]
        merged += run
    return merged


def _is_system(message: Message) -> bool:
    return message["role"] in SYSTEM_ROLES


@lru_cache(maxsize=256)
def _left_out(template: ChatTemplate, shape: _Shape, has_tools: bool) -> str | None:
    marks = [
        [f"{SEEN}{number:05d}{index:05d}" for index in range(calls or 1)]
        for number, (_, calls) in enumerate(shape)
    ]
    probes = [_probe(role, calls, marks[number]) for number, (role, calls) in enumerate(shape)]
    if not (text := template.probe(probes, PROBE_TOOLS if has_tools else ())):
        return None
    for number, (role, calls) in enumerate(shape):
        if not all(mark in text for mark in marks[number]):
            which = f"message {number + 1} ({role})"
            return f"the tool calls of {which}" if calls else which
    return ""


def _probe(role: str, calls: int, marks: list[str]) -> Message:
    """A message of this kind, with marks that can be found in the rendered prompt."""
    if calls:
        return with_calls([{"name": PROBE_NAME, "arguments": {"x": mark}} for mark in marks])
    ids = {"name": PROBE_NAME, "tool_call_id": "call00001"} if role == "tool" else {}
    return {"role": role, "content": marks[0], **ids}
