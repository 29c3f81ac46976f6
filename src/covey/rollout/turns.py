"""Tokenize what a conversation has besides replies: its prompt, and the messages after a reply."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from covey.envs import EnvError
from covey.envs.tools import CALL_FORM, ToolCall, checked_call
from covey.errors import InputError
from covey.replies import split_reply
from covey.rollout.special_tokens import SpecialTokenEscaper
from covey.rollout.template import (
    ANSWERED,
    ASKED,
    PROBE_CALL,
    PROBE_TOOLS,
    QUESTION,
    REPLY,
    SEEN,
    Schemas,
)
from covey.rollout.tokenization import ChatTokenizer
from covey.rollout.transcript import Transcript
from covey.types import Example, Message

_MOST_CHARACTERS_PER_TOKEN = 128


class ObservationTokens(NamedTuple):
    """The tokens between two replies: an environment's messages, in the chat template's markup."""

    tokens: tuple[int, ...]
    replaces_end_token: bool = False
    """Whether the template ends an earlier reply with another token than the sampled one."""


class TurnTokenizer:
    """Tokenizes an environment's messages. Raises `EnvError` for any that cannot be shown."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self._chat = chat
        self._escaper = SpecialTokenEscaper(chat.source, lambda text: chat.encode([text])[0])
        self._shown: dict[tuple[str, bool], bool] = {}

    def conversation(
        self, example: Example, messages: list[Message], tools: Schemas
    ) -> tuple[int, ...]:
        """Tokenize a whole conversation as a prompt, with the tools on offer.

        The row's messages are tokenized as in any run. Special tokens in all others are escaped.
        """
        escape = self._escaper.escape
        messages = [each if each in example.messages else escape(each) for each in messages]
        tools = escape(tools) or example.tools
        if tools is not example.tools and not self.template_has_tools:
            messages = _results_as_user(list(map(_calls_as_content, messages)))
            messages, tools = _with_tool_instructions(messages, tools), []
        try:
            text = self._chat.render(replace(example, messages=messages), tools)
            return self._chat.environment_prompt(text, self._escaper.encode)
        except InputError as error:
            raise EnvError("the opening cannot be a prompt", str(error)) from None

    def observation(
        self, transcript: Transcript, messages: list[Message], tools: Schemas, room: int
    ) -> ObservationTokens | None:
        """Tokenize the messages between the transcript's last reply and the next.

        Returns None if they would use up `room`, the number of tokens that the episode has left.
        """
        if sum(len(each["content"]) for each in messages) > room * _MOST_CHARACTERS_PER_TOKEN:
            return None  # Tokenizing it could take minutes.
        native_tools = self._escaper.escape(tools) if tools and self.template_has_tools else []
        history = [self._placeholder(each) for each in transcript.messages[:-1]]
        if not (native_tools if tools else self._shows_role("tool", native_tools)):
            history, messages = _results_as_user(history), _results_as_user(messages)
        if unshown := [
            each["role"] for each in messages if not self._shows_role(each["role"], native_tools)
        ]:
            role = unshown[0]
            cause = "send the text as the user's, or set data.chat_template"
            raise EnvError(f"the chat template cannot show a {role} message after a reply", cause)
        try:
            text = self._after_reply(self._escaper.escape(messages), native_tools, history)
            ids = self._escaper.encode(text)
        except Exception as error:
            raise EnvError("the chat template fails on step's messages", str(error)) from None
        observation = self._spliced(transcript.tokens[-transcript.turns[-1].sampled :], ids)
        gained = len(observation.tokens) - observation.replaces_end_token
        return observation if gained < room else None

    @cached_property
    def template_has_tools(self) -> bool:
        """Whether the template shows tools and their results, and writes a call as JSON."""
        template = self._chat.template
        if not (template.in_use and template.shows_tools):
            return False
        text = self._chat.parser.text(self._chat.encode([template.call_markup])[0])
        calls = [
            checked_call(call, ["probe"]) for call in split_reply(text, (), ["probe"]).tool_calls
        ]
        understood = ToolCall("probe", PROBE_CALL["arguments"]) in calls
        return understood and self._shows_role("tool", PROBE_TOOLS)

    def _placeholder(self, message: Message) -> Message:
        """An earlier message without its text, so that rendering the history costs little.

        A system message keeps its text, since some templates repeat it before the last user
        message.
        """
        if message["role"] == "system":
            return dict(self._escaper.escape(message))
        labels = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
        return {**self._escaper.escape(labels), "content": QUESTION}

    def _after_reply(
        self, messages: list[Message], tools: Schemas, history: Sequence[Message] = (ASKED,)
    ) -> str:
        """The template's text from the end of a reply, through `messages`, to the next reply."""
        if not self._chat.templated:
            return "\n\n".join(each["content"] for each in messages)
        conversation = [*history, ANSWERED, *messages]
        text: str = self._chat.template.render(conversation, tools, add_generation_prompt=True)
        return text.partition(REPLY)[2]

    def _spliced(self, reply: Sequence[int], ids: tuple[int, ...]) -> ObservationTokens:
        """Fit the template's `ids` onto a reply, without repeating closing tokens that it has."""
        chat = self._chat
        ends = chat.source.end_tokens
        ended = reply[-1] in ends
        body = tuple(reply[:-1] if ended else reply)
        [closing] = chat.encode([chat.template.closing if chat.templated else ""])
        written = max(n for n in range(len(closing) + 1) if not n or body[-n:] == ids[:n])
        ids = ids[written:]
        first_end = next((index for index, token in enumerate(ids) if token in ends), 0)
        if not chat.source.decode(ids[:first_end], chat.source.special_tokens).strip():
            ids = ids[first_end:]  # Some templates put a space before their end token.
        if ended and ids[:1] == (reply[-1],):
            return ObservationTokens(ids[1:])
        if chat.closing_ends or (ids and ids[0] in ends):
            return ObservationTokens(ids, replaces_end_token=ended)
        # The template knows none of the model's end tokens, but the model must go on using one.
        return ObservationTokens(ids if ended else chat.end + ids)

    def _shows_role(self, role: str, tools: Schemas) -> bool:
        """Whether the template shows a message of this role. Some silently drop unknown roles."""
        if (key := (role, bool(tools))) not in self._shown:
            message = {"role": role, "content": SEEN, "name": "probe", "tool_call_id": "call00001"}
            try:
                self._shown[key] = SEEN in self._after_reply([message], tools)
            except Exception:
                self._shown[key] = False
        return self._shown[key]


def _with_tool_instructions(messages: list[Message], tools: Schemas) -> list[Message]:
    """Describe the tools in the first message, since the template may have no system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = f"Tools:\n{listed}\nTo call one, write {CALL_FORM}"
    first, *rest = messages
    parts = [instructions, first["content"]]
    content = "\n\n".join(parts if first["role"] == "user" else parts[::-1])
    return [first | {"content": content}, *rest]


def _calls_as_content(message: Message) -> Message:
    """Write a message's tool calls in its content, in the generic format."""
    calls = (json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls") or ())
    written = [f"<tool_call>{call}</tool_call>" for call in calls]
    content = "\n".join(filter(None, [message["content"], *written]))
    return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}


def _results_as_user(messages: list[Message]) -> list[Message]:
    """Turn tool results into user messages. Adjacent ones are joined, so that roles alternate."""
    converted: list[Message] = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{each['content']}</tool_response>" for each in run)
            converted.append({"role": "user", "content": "\n".join(results)})
        else:
            converted += run
    return converted
