"""Render messages with the chat template, and discover the markup that the template writes.

covey has no table of model families. It renders small probe conversations, and reads the markers
for replies, reasoning and tool calls from the text around the probes' contents.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from covey.config.sections import DataSettings
from covey.data.messages import last_question
from covey.errors import InputError
from covey.images import joined, text_of
from covey.replies import KNOWN_FORMATS, REASONING_KEYS, ReasoningFormat
from covey.runtime.encodings import decode_text
from covey.types import Message

Schemas = Sequence[dict[str, Any]]
"""The JSON schemas of tools, as `apply_chat_template` takes them."""

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)

# Probe messages. Their text is digits, which any template passes on unchanged.
QUESTION, REPLY, SEEN = "3141592653", "4815162342", "2718281828"
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": REPLY}
PROBE_NAME = "probe"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": PROBE_NAME, "description": SEEN, "parameters": _PARAMETERS},
    }
]
PROBE_CALL = {"name": PROBE_NAME, "arguments": {"x": REPLY}}
CALLED: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": PROBE_CALL}],
}
RETURNED: Message = {
    "role": "tool",
    "name": PROBE_NAME,
    "tool_call_id": "call00001",
    "content": SEEN,
}

_THINKING_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    """The tokenizer's chat template, or `data.chat_template`. The tokenizer is never changed."""

    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._thinking = settings.thinking
        given = settings.chat_template
        self.is_given = given is not None
        self._override = None if given is None else _read_template(given)
        self.source = self._override or tokenizer.chat_template
        """The Jinja text, which the trained model's tokenizer should be saved with."""
        self.in_use = bool(self.source) if settings.chat == "auto" else settings.chat

    def replaced_by(self, text: str) -> "ChatTemplate":
        """Another template for the same tokenizer, which is in use."""
        changes = {"chat_template": text, "chat": True}
        return ChatTemplate(self._tokenizer, self._settings.model_copy(update=changes))

    def prompt(self, messages: list[Message], tools: Schemas = (), **options: Any) -> Any:
        """Render a prompt. A last assistant message is left open, for the model to continue."""
        if messages and messages[-1]["role"] == "assistant":
            key = _prefill_key(messages[-1])
            if messages[-1][key]:
                return self.render(messages, tools, continue_final_message=key, **options)
            messages = messages[:-1]
        return self.render(messages, tools, add_generation_prompt=True, **options)

    def render(self, messages: list[Message], tools: Schemas = (), **options: Any) -> Any:
        """Call `apply_chat_template` under `data.thinking`. Returns text, unless `tokenize`."""
        if self._takes_only_parts:
            messages = list(map(_with_text_part, messages))
        options |= {"tools": list(tools) or None, **self._thinking_switch}
        try:
            return self._apply(messages, **options)
        except TypeError:
            # DeepSeek's templates take a call's arguments only as JSON text.
            return self._apply(list(map(_with_arguments_as_text, messages)), **options)

    def probe(self, messages: list[Message], tools: Schemas = (), **options: Any) -> str:
        """Like `render`, but return an empty string if the template refuses the messages."""
        try:
            return str(self.render(messages, tools, **options))
        except TEMPLATE_ERRORS:
            return ""

    def with_thinking_setting(self, messages: list[Message]) -> list[Message]:
        """Add `/no_think` if `data.thinking` is false and the template has no switch for it."""
        if self._thinking is not False or self._thinking_switch:
            return messages
        index = last_question(messages)
        if text_of(content := messages[index]["content"]).rstrip().endswith("/no_think"):
            return messages
        asked = messages[index] | {"content": joined([content, " /no_think"])}
        return [*messages[:index], asked, *messages[index + 1 :]]

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template puts the tools' schemas in the prompt."""
        return SEEN in self.probe([ASKED], PROBE_TOOLS, add_generation_prompt=True)

    @cached_property
    def renders_reasoning(self) -> bool:
        """Whether the template writes out a reply's `reasoning_content`."""
        return SEEN in self.reasoned_reply

    @cached_property
    def expects_reasoning(self) -> bool:
        """Whether a reply may begin with reasoning, by this template and `data.thinking`."""
        if not self.in_use or self._thinking is False:
            return False
        header = self.generation_prompt
        if any(each.closing in header for each in self.reasoning_formats):
            return False  # The template has written an empty reasoning block.
        opens = any(each.opening in header for each in self.reasoning_formats)
        # A template may show reasoning only by removing it from earlier replies.
        earlier = ANSWERED | {"content": f"<think>{SEEN}</think>{REPLY}"}
        history = self.probe([ASKED, earlier, ASKED])
        return opens or self.renders_reasoning or (REPLY in history and SEEN not in history)

    @cached_property
    def closing(self) -> str:
        """The markup after the content of a conversation's last reply."""
        return self.probe([ASKED, ANSWERED]).partition(REPLY)[2]

    @cached_property
    def closing_in_history(self) -> str:
        """The markup between the content of a reply and that of the next user message."""
        return self.probe([ASKED, ANSWERED, ASKED]).partition(REPLY)[2].partition(QUESTION)[0]

    @cached_property
    def generation_prompt(self) -> str:
        """The markup after the content of a prompt's last user message."""
        return self.probe([ASKED], add_generation_prompt=True).partition(QUESTION)[2]

    @cached_property
    def reply_header(self) -> str:
        """The markup after a user message's content that is the same for every kind of reply."""
        replies = self.probe([ASKED, ANSWERED, ASKED]), self.reasoned_reply
        header = self.generation_prompt
        for text in replies:
            header = header[: shared_length(header, text.partition(QUESTION)[2])]
        return re.sub(r"<\|?$", "", header)  # `<think>` and `</think>` begin alike.

    @cached_property
    def reasoning_formats(self) -> tuple[ReasoningFormat, ...]:
        """The reasoning markers to look for: the template's, if new, then the well-known ones."""
        opening, _, rest = self._after_header(self.reasoned_reply).partition(SEEN)
        closing, found, _ = rest.partition(REPLY)
        known = any(each.closing in closing for each in KNOWN_FORMATS)
        if known or not (found and opening.strip() and closing.strip()):
            return KNOWN_FORMATS
        plain = self._after_header(self.probe([ASKED, ANSWERED])).partition(REPLY)[0].strip()
        content_opening = "" if opening.strip() in plain else plain
        return ReasoningFormat(opening.strip(), closing.strip(), content_opening), *KNOWN_FORMATS

    @cached_property
    def call_markup(self) -> str:
        """The text of replies with tool calls, as the template writes them. Empty if it cannot."""
        one = self.reply_with_calls([PROBE_CALL])
        several = self.reply_with_calls([PROBE_CALL] * 2, SEEN)
        texts = (text.removesuffix(self.closing) for text in (one, several))
        return "".join(texts) if REPLY in one else ""

    @cached_property
    def takes_parallel_calls(self) -> bool:
        """Whether the template writes more than one tool call in a reply."""
        return self.reply_with_calls([PROBE_CALL] * 2).count(REPLY) == 2

    @cached_property
    def after_call(self) -> str:
        """The markup from the value of a call's last argument, through its result, to the reply."""
        text = self.probe([ASKED, CALLED, RETURNED], PROBE_TOOLS, add_generation_prompt=True)
        return text.partition(REPLY)[2]

    def reply_with_calls(self, calls: Sequence[dict[str, Any]], content: str = "") -> str:
        """The text of a last reply with these calls. Empty if the template refuses them."""
        return self._after_header(self.probe([ASKED, with_calls(calls, content)], PROBE_TOOLS))

    @cached_property
    def reasoned_reply(self) -> str:
        """The text of a conversation whose reply has reasoning and content."""
        return self.probe([ASKED, ANSWERED | {"reasoning_content": SEEN}])

    def _after_header(self, text: str) -> str:
        return text.partition(QUESTION)[2].removeprefix(self.reply_header)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether the template leaves out plain-text content, as some vision models' do."""
        plain, parts = self._try_apply([ASKED]), self._try_apply([_with_text_part(ASKED)])
        return QUESTION not in plain and QUESTION in parts

    @cached_property
    def _thinking_switch(self) -> dict[str, bool]:
        """The template variable that applies `data.thinking`. Empty if unset or there is none."""
        if self._thinking == "auto" or not self.in_use:
            return {}
        for name in _THINKING_SWITCHES:
            modes = ({"add_generation_prompt": True, name: on} for on in (True, False))
            if len({self._try_apply([ASKED], **mode) for mode in modes}) == 2:
                return {name: self._thinking}
        return {}

    def _try_apply(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(self._apply(messages, **options))
        except TEMPLATE_ERRORS:
            return ""

    def _apply(self, messages: list[Message], tokenize: bool = False, **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._override, tokenize=tokenize, return_dict=False, **options
        )


def prefill(messages: Sequence[Message]) -> str:
    """The text that a prompt's last assistant message puts at the start of the reply."""
    if not messages or messages[-1]["role"] != "assistant":
        return ""
    return str(messages[-1][_prefill_key(messages[-1])])


def with_calls(calls: Sequence[dict[str, Any]], content: str = "") -> Message:
    """An assistant message with these calls, each a `name` and its `arguments`."""
    tool_calls = [
        {"type": "function", "id": f"call{number:05d}", "function": call}
        for number, call in enumerate(calls, 1)
    ]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def reasoning_of(message: Message) -> str:
    """The reasoning that a message holds beside its content."""
    return next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix of two texts, or of two lists of tokens."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _prefill_key(message: Message) -> str:
    """The field of an assistant message that the model continues: its content, else reasoning."""
    return next((key for key in ("content", *REASONING_KEYS) if message.get(key)), "content")


def _with_text_part(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", {})
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        calls.append(call | {"function": function | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _read_template(template: str) -> str:
    """The Jinja text of `data.chat_template`, which is that text or the path of a file."""
    if "{" in template:
        return template
    try:
        return decode_text(
            Path(template).expanduser().read_bytes(), f"data.chat_template: {template}"
        )
    except OSError as error:
        raise InputError(
            f"data.chat_template: {template!r} is neither a template nor a readable file."
        ) from error
