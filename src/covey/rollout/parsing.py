"""Decode a reply's tokens, and split the reply into reasoning, content and tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from covey.models.source import ModelSource
from covey.replies import KNOWN_FORMATS, split_reply
from covey.rollout.call_format import GENERIC_FORMAT, HARMONY_FORMAT, Call, CallFormat, learn_format
from covey.rollout.template import (
    ANSWERED,
    ASKED,
    PROBE_CALL,
    PROBE_NAME,
    PROBE_TOOLS,
    REPLY,
    SEEN,
    ChatTemplate,
    Schemas,
    reasoning_of,
)
from covey.rollout.tool_schemas import with_references_resolved
from covey.types import Message, ReplyParts

_TAGS = "<tool_call></tool_call><answer></answer>"
_PARSING_ERRORS = (ValueError, TypeError, KeyError, SyntaxError, RecursionError)
_HEADER_TOKENS = 64
"""More than any template writes between the last message and the reply."""


class ReplyParser:
    """Parses one model's replies: by its tokenizer's `response_template`, else by markers."""

    def __init__(self, source: ModelSource, template: ChatTemplate | None) -> None:
        self._source = source
        self._template = template
        self._formats = template.reasoning_formats if template else KNOWN_FORMATS

    def text(self, tokens: Sequence[int], stop: Sequence[str] = ()) -> str:
        """Decode a completion into the text that rewards see.

        The text ends with its stop string, even inside a token. Special tokens are left out, except
        those that mark the parts of a reply.
        """
        ended = bool(tokens) and tokens[-1] in self._source.end_tokens
        text = self._source.decode(tokens[:-1] if ended else tokens, self.markers)
        ends = [text.index(string) + len(string) for string in stop if string in text]
        return text[: min(ends, default=len(text))]

    def parse(
        self,
        prompt: Sequence[int],
        tokens: Sequence[int],
        text: str,
        prefill: str = "",
        tools: Schemas = (),
    ) -> ReplyParts:
        """Split the reply `tokens`, whose decoded text is `text`, into its parts.

        `prefill` is the start of the reply, which `prompt` ends with. The model did not write the
        prefill, so only what it leaves open counts: reasoning, an answer block or a box.
        """
        tools = with_references_resolved(tools)
        tail = prompt[-(_HEADER_TOKENS + len(prefill.encode())) :]
        opened = self.opened_reasoning(tail, prefill) or _open_answer(prefill)
        parts = self._split(opened + text, tools)
        if not (self._has_response_template and (message := self._parsed(tail, tokens, tools))):
            return parts
        reasoning = reasoning_of(message)
        calls = list(map(_function_of, message.get("tool_calls") or ()))
        markers_suffice = bool(parts.reasoning or not reasoning)
        if markers_suffice and parts.tool_calls and not any(calls) and tools and self._call_format:
            return parts  # The chat template writes calls that the response template cannot read.
        content = str(message.get("content") or "")
        if prefill:
            written = str(self._parsed(tail, [], tools).get("content") or "")
            content = _open_answer(written) + content.removeprefix(written)
        # Content may hold markers or calls that the response template does not know.
        rest = self._split(content, tools)
        reasoned_first = parts.reasoned_first
        if not markers_suffice:  # The reasoning is in a format that only the tokenizer knows.
            reasoned_first = bool(content or calls)
        return replace(
            rest,
            content="" if parts.reasoning and not parts.content else rest.content,
            reasoning=reasoning or parts.reasoning,
            tool_calls=calls or rest.tool_calls,
            reasoned_first=reasoned_first,
        )

    def opened_reasoning(self, prompt: Sequence[int], prefill: str = "") -> str:
        """The marker of the reasoning block that the prompt leaves open, or an empty string."""
        text = self._source.decode(prompt, self._source.special_tokens).rstrip()
        before = text.removesuffix(prefill.strip()).rstrip()
        for opening, closing, _ in self._formats:
            last = prefill.rpartition(closing)[2]
            if opening in last or (last == prefill and before.endswith(opening)):
                return opening
        return ""

    @cached_property
    def reads_template_calls(self) -> bool:
        """Whether a tool call that the chat template writes is parsed back to the same call."""
        if not (template := self._template):
            return False
        if self._call_format or not self._has_response_template:
            return bool(self._call_format)
        texts = template.probe([ASKED], add_generation_prompt=True), self._calls_text([PROBE_CALL])
        prompt, reply = self._source.tokenizer(texts, add_special_tokens=False)["input_ids"]
        calls = self._parsed(prompt, reply, PROBE_TOOLS).get("tool_calls") or ()
        return list(map(_function_of, calls)) == [PROBE_CALL]

    @cached_property
    def call_ending(self) -> str:
        """What the model writes after a call's last string argument, up to its end token."""
        return self._calls_text([PROBE_CALL]).partition(REPLY)[2]

    def _split(self, text: str, tools: Schemas) -> ReplyParts:
        """Split a reply by its markers. With tools on offer, calls are in the template's format."""
        if not tools:
            return split_reply(text, self._formats)
        return (self._call_format or GENERIC_FORMAT).split_reply(text, self._formats, tools)

    @cached_property
    def _call_format(self) -> CallFormat | None:
        """The format of the chat template's tool calls. None if it has none that can be learned."""
        template = self._template
        if not (template and template.shows_tools and template.call_markup):
            return None
        if "<|channel|>commentary" in template.call_markup:
            return HARMONY_FORMAT
        learned = learn_format(self._calls_text, template.reasoned_reply)
        channels = self._formats[0]
        if not (learned and channels.content_opening):
            return learned
        preamble, found, _ = template.reply_with_calls([PROBE_CALL], SEEN).partition(SEEN)
        opening = preamble.strip() if found else channels.content_opening
        return replace(learned, channels=channels, preamble_opening=opening)

    def _calls_text(self, calls: list[Call]) -> str:
        """What the model writes to make these calls, between any reasoning and its end token."""
        assert self._template
        text = self._template.reply_with_calls(calls)
        for markers in self._formats:
            text = text.rpartition(markers.closing)[2]
        if content_opening := self._formats[0].content_opening:  # An empty message may come first.
            text = text.removeprefix(content_opening + self._template.reply_header)
        source = self._source
        ends = filter(None, (source.decode([t], source.special_tokens) for t in source.end_tokens))
        end_token = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        end = end_token.search(text, max(text.rfind(PROBE_NAME), 0))
        return text[: end.start()] if end else text.removesuffix(self._template.closing)

    def _parsed(self, prompt: Sequence[int], tokens: Sequence[int], tools: Schemas) -> Message:
        """Parse a reply into a message with `tokenizer.parse_response`. Empty if that fails."""
        tokenizer, ends = self._source.tokenizer, self._source.end_tokens
        size = len(tokenizer)
        reply = [token for token in tokens if token < size and token not in ends]
        parse = partial(tokenizer.parse_response, [reply], prefix=[list(prompt)])
        with suppress(*_PARSING_ERRORS):
            return dict(parse(tools=list(tools) or None)[0])
        # Most likely a tool call is malformed. The reasoning before it must not become content.
        schema = tokenizer.response_template
        fields = {name: each for name, each in schema["fields"].items() if name != "tool_calls"}
        with suppress(*_PARSING_ERRORS):
            [message] = parse(schema=schema | {"fields": fields})
            return {**message, "content": "", "tool_calls": [None]}
        return {}

    @cached_property
    def _has_response_template(self) -> bool:
        """Whether the tokenizer has a response template that fits the chat template.

        With one that does not fit, the end of the prompt would be read as part of the reply.
        """
        tokenizer, template = self._source.tokenizer, self._template
        if not (template and getattr(tokenizer, "response_template", None)):
            return False
        texts = (
            template.probe([ASKED], add_generation_prompt=True),
            template.probe([ASKED, ANSWERED]).partition(REPLY)[0],
            REPLY,
        )
        prompt, before_content, content = tokenizer(texts, add_special_tokens=False)["input_ids"]
        return (
            not self._parsed(prompt, [], ()).get("content")
            and self._parsed(before_content, content, ()).get("content") == REPLY
        )

    @cached_property
    def markers(self) -> frozenset[int]:
        """The special tokens that mark the parts of a reply."""
        markup = _TAGS + "".join(marker for each in self._formats for marker in each)
        if any(text == "<|channel|>" for text in self._source.special_tokens.values()):
            markup += "<|start|><|end|><|constrain|>"
        if self._template:
            markup += self._template.call_markup
        if self._has_response_template:
            fields = self._source.tokenizer.response_template["fields"]
            markup += json.dumps(fields, ensure_ascii=False).replace("\\", "")
        special = self._source.special_tokens.items()
        markers = frozenset(token for token, text in special if text in markup)
        return markers - self._source.end_tokens


def _function_of(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else call


def _open_answer(prefill: str) -> str:
    """The answer block or the box that a prefill opens for the model to fill."""
    if (start := prefill.rfind("<answer>")) > prefill.rfind("</answer>"):
        return prefill[start:]
    _, box, inside = prefill.rpartition("\\boxed{")
    depths = accumulate({"{": 1, "}": -1}.get(character, 0) for character in inside)
    return box + inside if box and all(depth >= 0 for depth in depths) else ""
