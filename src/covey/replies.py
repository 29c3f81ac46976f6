"""Split a reply into reasoning, content and tool calls, as parts or as a message's fields."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from covey.types import Episode, Example, Message, ReplyParts


class ReasoningFormat(NamedTuple):
    """The markers that a model writes around its reasoning."""

    opening: str
    closing: str
    content_opening: str = ""
    """What comes before the content of a reply with no reasoning, in a format with channels."""


_FINAL_CHANNEL = "<|channel|>final<|message|>"
HARMONY = ReasoningFormat("<|channel|>analysis<|message|>", _FINAL_CHANNEL, _FINAL_CHANNEL)
"""gpt-oss's channels."""
KNOWN_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    HARMONY,
)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The names under which a message may hold its reasoning."""
ARGUMENT_KEYS = ("arguments", "parameters")
"""The names under which a tool call may hold its arguments."""

_CHANNEL_MARKUP = re.compile(r"<\|start\|>assistant|<\|\w+\|>")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_BARE_CALL = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"')


def parts_of(episode: Episode) -> ReplyParts:
    """The parts of an episode's last reply."""
    return episode.parts or split_reply(episode.text)


def saved_parts(columns: Mapping[str, Any], text: str) -> ReplyParts:
    """The parts of a reply read from a file: as an evaluation saved them, else parsed afresh."""
    parts = split_reply(text)
    if not isinstance(content := columns.get("completion_content"), str):
        return parts
    reasoning = str(columns.get("completion_reasoning") or "")
    reasoned_first = bool(columns.get("completion_reasoned_first", parts.reasoned_first))
    calls = columns.get("completion_tool_calls")
    calls = calls if isinstance(calls, list) else parts.tool_calls
    return ReplyParts(content, reasoning, calls, reasoned_first)


def tool_calls_of(parts: ReplyParts) -> list[dict[str, Any] | None]:
    """Each of a reply's calls as `{"name": ..., "arguments": {...}}`. None if it is malformed."""
    return [_named_call(call) for call in parts.tool_calls]


def call_arguments(call: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of a call as the model wrote it, or None if they are no JSON object."""
    arguments: Any = next((call[key] for key in ARGUMENT_KEYS if key in call), {})
    if isinstance(arguments, str):  # As OpenAI's API writes them.
        arguments = leading_json(arguments.strip())[0]
    return arguments if isinstance(arguments, dict) else None


def with_reply(messages: Sequence[Message], text: str) -> list[Message]:
    """Append a reply to the messages. If the last is the assistant's, the reply continues it."""
    if messages and (last := messages[-1])["role"] == "assistant":
        return [*messages[:-1], last | {"content": last["content"] + text}]
    return [*messages, {"role": "assistant", "content": text}]


def reply_message(text: str, parts: ReplyParts, *, read_calls: bool = True) -> Message:
    """A reply as an assistant's message, with its reasoning and tool calls in fields of their own.

    If one call is malformed, all stay in the content as the model wrote them, as they do in TRL.
    """
    message: Message = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    if not (functions := tool_calls_of(parts)):
        return message
    if not read_calls or None in functions:
        return message | {"content": _after_reasoning(text, parts.reasoning)}
    return message | {"tool_calls": [{"type": "function", "function": each} for each in functions]}


def parsed_reply(message: Message, text: str, parts: ReplyParts) -> Message:
    """The `reply_message` for a message that holds a reply's `text`, after any prefill."""
    if parts.tool_calls or parts.content.strip() != text.strip():
        return reply_message(text, parts)
    return with_reasoning_apart(message)


def parsed_messages(example: Example, episode: Episode) -> list[Message]:
    """An episode's conversation, with each reply as it was parsed in the model's own format."""
    messages = episode.messages or with_reply(example.messages, episode.text)
    parsed = list(map(with_reasoning_apart, messages))
    # The prompt may hold assistant messages too, so the replies are counted from the end.
    said = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    for index, reply in zip(said[-2::-1], reversed(episode.earlier_replies), strict=False):
        parsed[index] = reply
    # An agent's replies are parsed already, and so need not end with their text.
    if said and (last := messages[said[-1]])["content"].endswith(episode.text):
        parsed[said[-1]] = parsed_reply(last, episode.text, parts_of(episode))
    return parsed


def with_reasoning_apart(message: Message) -> Message:
    """A message with any reasoning of the assistant's under `reasoning_content`, and only there.

    Tool calls in its text stay there, since only the model's own format could read them.
    """
    if message["role"] != "assistant":
        return message
    parts = split_reasoning(message["content"])
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    # A prefill that opened the reasoning stays at the start of an agent's content.
    content = (parts.content or message["content"]) if reasoning else parts.content
    apart = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if reasoning := reasoning or parts.reasoning:
        apart["reasoning_content"] = reasoning
    return apart | {"content": content}


def split_reply(
    text: str,
    formats: Sequence[ReasoningFormat] = KNOWN_FORMATS,
    tool_names: Collection[str] = (),
) -> ReplyParts:
    """Split a reply into its parts. Content and tool calls count only after the reasoning.

    A call is JSON between `<tool_call>` tags, or with `tool_names` also JSON with no tags.
    """
    parts = split_reasoning(text, formats)
    if tagged := _TAGGED_CALL.findall(parts.content):
        calls = [leading_json(call.strip())[0] for call in tagged]
        return replace(parts, content=_TAGGED_CALL.sub("", parts.content).strip(), tool_calls=calls)
    if tool_names:
        return replace(parts, tool_calls=list(_bare_calls(parts.content, tool_names)))
    return parts


def split_reasoning(text: str, formats: Sequence[ReasoningFormat] = KNOWN_FORMATS) -> ReplyParts:
    """Split a reply into its reasoning and its content, in which any tool calls stay.

    A closing marker counts without an opening one, which the prompt may have written.
    """
    reasoning, content, reasoned_first = "", text, False
    # The first marker decides the format, since reasoning may mention another format's tags.
    while markers := _first_format(content, formats):
        more, content, first = _split_reasoning(content, markers)
        reasoned_first = reasoned_first if reasoning else first
        reasoning += more
        formats = [each for each in formats if each != markers]
    return ReplyParts(content, reasoning, [], reasoned_first)


def generic_calls(calls: list[dict[str, Any]]) -> str:
    """Write calls in the generic format, which is for templates that have none."""
    return "\n".join(f"<tool_call>{json.dumps(c, ensure_ascii=False)}</tool_call>" for c in calls)


def leading_json(text: str) -> tuple[Any, int]:
    """The JSON value that the text begins with, and its length; or None and 0."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)
    except (ValueError, RecursionError):
        return None, 0


def _after_reasoning(text: str, reasoning: str) -> str:
    """What follows a reply's reasoning, with any tool calls as they were written."""
    markers = _first_format(text, KNOWN_FORMATS)
    after = _split_reasoning(text, markers)[1] if markers else text
    if reasoning and after in ("", text):  # A call ended it, or a marker of this model's own.
        return text.partition(reasoning)[2].strip()
    return after


def _named_call(call: Any) -> dict[str, Any] | None:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return None
    named = {"name": call["name"], "arguments": call_arguments(call)}
    try:
        # A model can write what no request or log may hold: a lone surrogate, or deep nesting.
        from_json(to_json(named))
    except ValueError:
        return None
    return None if named["arguments"] is None else named


def _first_format(text: str, formats: Sequence[ReasoningFormat]) -> ReasoningFormat | None:
    """The format whose marker comes first in the text."""
    found = [(text.find(mark), each) for each in formats for mark in each if mark and mark in text]
    return min(found)[1] if found else None


def _split_reasoning(text: str, markers: ReasoningFormat) -> tuple[str, str, bool]:
    """Split by one format into (reasoning, content, whether one closed block came first)."""
    if markers.content_opening and text.lstrip().startswith(markers.content_opening):
        text = markers.closing + text.lstrip().removeprefix(markers.content_opening)
    if text.lstrip().startswith(markers.opening):
        # In "<think>I reason in <think></think> tags", the second pair closes nothing.
        opening, closing = re.escape(markers.opening), re.escape(markers.closing)
        text = re.sub(rf"(?<=\w )(?:{opening}[ .…]{{0,5}}{closing})", "", text)
    before, _, after = text.rpartition(markers.closing)
    if markers.opening in after:
        reasoning, content = before + after, ""
    else:
        reasoning, content = before, after
    reasoned_first = (
        before.lstrip().startswith(markers.opening)
        and text.count(markers.opening) == text.count(markers.closing) == 1
    )
    reasoning = reasoning.replace(markers.opening, "").replace(markers.closing, "")
    return _without_markup(reasoning, markers), _without_markup(content, markers), reasoned_first


def _without_markup(text: str, markers: ReasoningFormat) -> str:
    return (_CHANNEL_MARKUP.sub("", text) if markers.content_opening else text).strip()


def _bare_calls(text: str, tool_names: Collection[str]) -> Iterator[Any]:
    """The tool calls that are written as JSON with no tags.

    An answer may be JSON with a `name` too, but it names no tool and has no arguments.
    """
    position = 0
    while start := _BARE_CALL.search(text, position):
        value, length = leading_json(text[start.start() :])
        position = max(start.end(), start.start() + length)
        if start[1] in tool_names or any(key in (value or ()) for key in ARGUMENT_KEYS):
            yield value
