"""Parse tool calls in a model's own format, which is learned from its chat template.

Every format is a run of names, keys and values with fixed text between them. `learn_format` has the
template render a few probe calls, and keeps that text as regular expressions. So one parser reads
XML tags, Python calls and JSON, and covey needs no table of model families.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from covey.envs.tools import checked_call
from covey.replies import (
    HARMONY,
    ReasoningFormat,
    generic_calls,
    leading_json,
    split_reasoning,
    split_reply,
)
from covey.rollout.literals import read_literal, typed_value
from covey.rollout.template import PROBE_NAME, REPLY, Schemas
from covey.types import ReplyParts

Call = dict[str, Any]
"""A tool call, as `{"name": ..., "arguments": {...}}`."""
RenderCalls = Callable[[list[Call]], str]
"""Writes the text of a reply that has only these calls. Empty if the template refuses them."""

_NEVER = "(?!)"
_NAME = r"[\w.:/-]{1,128}+"
_KEY = r"""[^\s<>"'=:,(){}][^\n<>"'=,(){}]{0,127}?"""
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|\S")
"""A tag, a word or a punctuation mark. A reply may have any white space between two of them."""
_VARYING = re.compile(rf"{PROBE_NAME}|call\d+|\d+")
"""The pieces of a probe that differ in a real call: a repeated name, an id or an index."""
_FIRST_KEY, _SECOND_KEY = "key_a", "key_b"


@dataclass(frozen=True)
class CallFormat:
    """The text around the parts of a reply's tool calls.

    Each `after_` pattern matches up to the next part, and says what that is by its last group:
    the next call's `name`, a JSON object of all the `arguments`, or an argument's `key` with the
    kind of its value (`string`, `text` or `literal`). It has no group where the calls end.
    """

    marker: re.Pattern[str]
    """Where calls begin. Text that has this and does not parse is a malformed call."""
    opening: re.Pattern[str]
    """From there through the first call's `name`."""
    after_name: re.Pattern[str]
    after_literal: re.Pattern[str]
    after_string: re.Pattern[str] = re.compile(_NEVER)
    """What ends a value that has no escapes: a `string`, or `text` whose schema gives its type."""
    quote: str = ""
    """The marker around a string inside a literal, if that is not a quotation mark."""
    is_json: bool = False
    """Whether the calls are JSON that `split_reply` reads too, with more tolerance."""
    channels: ReasoningFormat | None = None
    """The format of the reasoning, if it, the content and each call are separate messages."""
    preamble_opening: str = ""
    """With `channels`, what opens the content of a reply that also has calls."""

    def split_reply(
        self, text: str, formats: Sequence[ReasoningFormat], tools: Schemas
    ) -> ReplyParts:
        """Split a reply into its parts. A malformed call is kept as its text."""
        rest, calls = self.take_calls(text, () if self.channels else formats, tools)
        if self.is_json and not (calls and all(isinstance(call, dict) for call in calls)):
            return split_reply(text, formats, _parameters(tools).keys())
        if calls and (channels := self.channels):
            rest = rest.replace(self.preamble_opening, channels.content_opening)
            if channels.content_opening not in rest:  # A call ends the reasoning too.
                rest += channels.closing if channels.opening in rest else channels.content_opening
        parts = split_reasoning(rest, formats)
        return replace(parts, content=parts.content.strip(), tool_calls=calls) if calls else parts

    def take_calls(
        self, text: str, formats: Sequence[ReasoningFormat], tools: Schemas
    ) -> tuple[str, list[Call | str]]:
        """Take the calls out of a reply, except those in its reasoning. Returns (the rest, calls).

        It is read from the left, since a call's arguments may spell a reasoning marker.
        """
        closing = re.compile("|".join(re.escape(each.closing) for each in formats) or _NEVER)
        rest, position = "", 0
        calls: list[Call | str] = []
        while start := self.marker.search(text, position):
            if closing.search(text, position, start.start()):  # All so far was reasoning.
                rest, calls = text[:position], []
            rest += text[position : start.start()]
            if split_reasoning(rest + "?", formats).content:
                found, position = self._read(text, start.start(), _parameters(tools), closing)
                calls += found
            else:
                closed = closing.search(text, start.end())
                position = closed.start() if closed else len(text)
                rest += text[start.start() : position]
        return (text, []) if closing.search(text, position) else (rest + text[position:], calls)

    def _read(
        self, text: str, start: int, parameters: dict[str, Any], closing: re.Pattern[str]
    ) -> tuple[Sequence[Call | str], int]:
        """The calls that follow one another from `start`, and where they end.

        If one is malformed, none counts, and they reach to the last `closing` of any reasoning.
        """
        calls: list[Call] = []
        found = self.opening.match(text, start)
        while found and (kind := found.lastgroup):
            position = found.end()
            if kind == "name":
                calls.append({"name": found["name"], "arguments": {}})
                found = self.after_name.match(text, position)
            elif kind == "arguments":
                calls[-1]["arguments"], length = leading_json(text[position:])
                found = self.after_literal.match(text, position + length) if length else None
            else:
                key = found["key"].strip()
                schema = _property(parameters.get(calls[-1]["name"]), key)
                calls[-1]["arguments"][key], found = self._value(text, position, kind, schema)
        if found:
            return calls, found.end()
        end = max((each.start() for each in closing.finditer(text, start + 1)), default=len(text))
        return [text[start:end]], end

    def _value(
        self, text: str, position: int, kind: str, schema: Any
    ) -> tuple[Any, re.Match[str] | None]:
        """One argument's value, and the match of what follows it. That is None if malformed."""
        if kind == "literal":
            try:
                value, end = read_literal(text, position, self.quote)
            except ValueError:
                return None, None
            return value, self.after_literal.match(text, end)
        if not (after := self.after_string.search(text, position)):
            return None, None
        written = text[position : after.start()]
        return typed_value(written, schema) if kind == "text" else written, after


def learn_format(render: RenderCalls, other_markup: str = "") -> CallFormat | None:
    """Learn the format in which `render` writes calls. None if they cannot be parsed back.

    `other_markup` is that of replies with no calls, so its tags do not show that a call begins.
    """
    try:
        learned = _learned(render, other_markup)
    except ValueError:
        return None
    call = _probe({_FIRST_KEY: 'a "b"\n\\', _SECOND_KEY: [1.5, {"c": "d"}, None], "key_c": True})
    text = render([call])
    if learned.split_reply(text, (), ()).tool_calls != [call]:
        return None
    names = [PROBE_NAME]
    as_json = [checked_call(each, names) for each in split_reply(text, (), names).tool_calls]
    return replace(learned, is_json=[each.arguments for each in as_json] == [call["arguments"]])


class _Delimiters(NamedTuple):
    """The fixed text of calls whose values are all of one type."""

    opening: str
    name_to_key: str
    key_to_value: str
    value_to_key: str
    value_to_name: str | None
    """None if a reply may have only one call."""
    value_to_end: str

    @classmethod
    def of(cls, render: RenderCalls, value: str | int) -> "_Delimiters":
        """Cut rendered probes at their names, keys and values. Raises `ValueError` if it cannot."""
        call = _probe({_FIRST_KEY: value, _SECOND_KEY: value})
        parts = re.split(f"{_FIRST_KEY}|{_SECOND_KEY}|{value}", render([call]))
        head, key_to_value, value_to_key, _, value_to_end = parts
        opening, name_to_key = head.rsplit(PROBE_NAME, 1)
        twice = render([call, call]).split(str(value))
        value_to_name = twice[2].rpartition(PROBE_NAME)[0] if len(twice) == 5 else None
        return cls(opening, name_to_key, key_to_value, value_to_key, value_to_name, value_to_end)


def _learned(render: RenderCalls, other_markup: str) -> CallFormat:
    """Turn the delimiters of probe calls into patterns. Raises `ValueError` if there are none."""
    string, number = _Delimiters.of(render, REPLY), _Delimiters.of(render, int(REPLY))
    opening = number.opening.lstrip()
    tags = (tag for tag in _TAG.finditer(opening) if tag[0] not in other_markup)
    marker = opening[: next((tag.end() for tag in tags), None)]
    if not marker:
        raise ValueError("nothing sets a call apart from content")
    beginning = re.compile(_pattern(marker)), re.compile(_to_name(opening))

    if brace := re.search(r'\{\s*"$', number.name_to_key):  # The arguments are a JSON object.
        to_arguments = _pattern(number.name_to_key[: brace.start()])
        to_name = number.value_to_name and number.value_to_name.partition("}")[2]
        after_object = _branches(_NEVER, to_name, number.value_to_end.partition("}")[2])
        return CallFormat(
            *beginning,
            after_name=re.compile(rf"\s*{to_arguments}\s*(?P<arguments>(?=\{{))"),
            after_literal=re.compile(rf"\s*{after_object}"),
        )

    to_string = _pattern(string.key_to_value)
    to_value = rf"{_pattern(number.key_to_value)}(?P<literal>)"
    if f"\\\\{REPLY}" not in render([_probe({_FIRST_KEY: f"\\{REPLY}"})]):  # It has no escapes.
        is_typed = string.key_to_value != number.key_to_value
        to_value = f"{to_string}(?P<string>)|{to_value}" if is_typed else f"{to_string}(?P<text>)"

    def after(to_key: str, to_name: str | None, to_end: str) -> str:
        return _branches(rf"{_pattern(to_key)}\s*(?P<key>{_KEY})(?:{to_value})", to_name, to_end)

    def after_value(each: _Delimiters) -> str:
        return after(each.value_to_key, each.value_to_name, each.value_to_end)

    empty = _probe({})
    name_to_end = render([empty]).rpartition(PROBE_NAME)[2]
    twice = render([empty, empty]).removeprefix(number.opening + PROBE_NAME)
    name_to_name = twice.rpartition(PROBE_NAME)[0] or None
    quote = string.key_to_value.removeprefix(number.key_to_value)
    return CallFormat(
        *beginning,
        after_name=re.compile(r"\s*" + after(number.name_to_key, name_to_name, name_to_end)),
        after_literal=re.compile(r"\s*" + after_value(number)),
        after_string=re.compile(after_value(string)),
        quote=quote if _TAG.fullmatch(quote) else "",
    )


def _branches(to_argument: str, to_name: str | None, to_end: str) -> str:
    """A regex for what may come next: the pattern of an argument, the next call, or the end."""
    to_call = _NEVER if to_name is None else _to_name(to_name)
    return f"(?:{to_argument}|{to_call}|{_pattern(to_end.rstrip())})"


def _to_name(text: str) -> str:
    return rf"{_pattern(text)}\s*(?P<name>{_NAME})"


def _pattern(text: str) -> str:
    """A regex for a template's fixed text, in which white space is free.

    At either end only the template's own white space matches, since more is part of a value.
    """

    def optional(space: str) -> str:
        return f"(?:{re.escape(space)})?" if space else ""

    before, _, after = text.partition(text.strip()) if text.strip() else (text, "", "")
    pieces = (_NAME if _VARYING.fullmatch(p) else re.escape(p) for p in _PIECE.findall(text))
    return optional(before) + r"\s*".join(pieces) + optional(after)


def _probe(arguments: dict[str, Any]) -> Call:
    return {"name": PROBE_NAME, "arguments": arguments}


def _parameters(tools: Schemas) -> dict[str, Any]:
    """The JSON schema of each tool's parameters, by the tool's name."""
    functions = (tool.get("function", tool) for tool in tools)
    return {function.get("name"): function.get("parameters") for function in functions}


def _property(parameters: Any, key: str) -> Any:
    """The JSON schema of one parameter, or None. An agent's schemas may have any shape."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    return properties.get(key) if isinstance(properties, dict) else None


GENERIC_FORMAT = replace(_learned(generic_calls, ""), is_json=True)
"""The format of `generic_calls`."""

_HARMONY_RECIPIENT = r"(?:^|<\|start\|>assistant|<\|channel\|>\w+) ?to=functions\."
HARMONY_FORMAT = CallFormat(
    marker=re.compile(_HARMONY_RECIPIENT),
    opening=re.compile(rf"{_HARMONY_RECIPIENT}(?P<name>{_NAME})"),
    after_name=re.compile(r"[^{]{0,80}?<\|message\|>\s*(?P<arguments>(?=\{))"),
    after_literal=re.compile(r"\s*"),
    channels=HARMONY,
    preamble_opening="<|channel|>commentary<|message|>",
)
"""gpt-oss's format, which its template does not fully show.

The template names the tool before the channel, but the model mostly names it after the channel.
"""
