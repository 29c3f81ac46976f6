"""An environment's messages as tokens: the opening, and what goes between two replies."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from covey.envs import EnvError
from covey.envs.tools import CALL_FORM, ToolCall, checked_call
from covey.errors import InputError
from covey.models.source import ModelSource
from covey.replies import split_reply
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

# Keep text from an environment from becoming a control token.
#
# Before the template sees a message, each character that could be part of a control token is
# swapped for a run of digits, which any template passes on unchanged. So every control token in
# what
# it renders is the template's own. The digits are swapped back as the rest is tokenized as text.


_MARK = "9071835260418273605142"
"""Only its first digit is a 9, so it cannot overlap itself."""
_SWAPPED = re.compile(_MARK + r"(0\d{6}|10\d{5})")
_STRUCTURE = {
    *("role", "content", "name", "type", "text", "id", "tool_calls", "tool_call_id", "arguments"),
    *("system", "developer", "user", "assistant", "tool", "function", "ipython"),
    *("description", "parameters", "properties", "required", "items", "enum", "default"),
    *("object", "array", "string", "integer", "number", "boolean", "null"),
}
"""Words that templates look for, and build their own control tokens from."""


class SpecialTokenEscaper:
    """A tokenizer's special tokens, and its other added ones but those that are only space."""

    def __init__(self, source: ModelSource, encode: Callable[[str], tuple[int, ...]]) -> None:
        self._tokenizer = tokenizer = source.tokenizer
        self._encode = encode
        added = tokenizer.added_tokens_decoder.items()
        self._ids = {t.content: index for index, t in added if t.special or t.content.strip()}
        self._all = set(self._ids.values())
        # Text may need the token for an unknown character, unless that has a second job.
        harmless = {tokenizer.unk_token_id} - {*source.end_tokens, tokenizer.bos_token_id}
        self._forbidden = self._all - harmless
        texts = sorted(self._ids, key=len, reverse=True)
        self._control = re.compile(f"({_any_of(texts)})")
        self._occurrence = re.compile(f"(?={_any_of([*texts, _MARK])})")
        self._beginnings = {text[:n] for text in texts for n in range(1, len(text))}
        self._endings = {text[n:] for text in texts for n in range(1, len(text))}
        self._insides = "\0".join(texts)
        self._longest = max(map(len, texts), default=0)

    def shield(self, value: Any) -> Any:
        """Messages, or anything else for a template, at every depth and with its keys."""
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.shield, value))
        return self._shield_text(str(value))

    def encode(self, rendered: str) -> tuple[int, ...]:
        """What a template made of shielded messages, as ids."""
        parts = self._control.split(rendered)
        texts, own = list(map(_restored, parts[::2])), [self._ids[part] for part in parts[1::2]]
        usual = self._encode(_restored(rendered))
        if [token for token in usual if token in self._all] == own:
            return usual
        ids = self._as_text(texts[0])
        for token, text in zip(own, texts[1:], strict=True):
            ids += [token, *self._as_text(text)]
        return tuple(ids)

    def _shield_text(self, text: str) -> str:
        if text in _STRUCTURE:
            return text
        risky = {found.start() for found in self._occurrence.finditer(text)}
        # A token could also begin in one message or in the template, and end in the next.
        if core := text.strip():
            start, sizes = len(text) - len(text.lstrip()), range(1, self._longest)
            if core in self._insides or any(core[:n] in self._endings for n in sizes):
                risky.add(start)
            if any(core[-n:] in self._beginnings for n in sizes):
                risky.add(start + len(core) - 1)
        if not risky:
            return text
        return "".join(f"{_MARK}{ord(c):07d}" if i in risky else c for i, c in enumerate(text))

    def _as_text(self, text: str) -> list[int]:
        ids = []
        for token in self._pieces(text) if text else ():
            if token not in self._forbidden:
                ids.append(token)
                continue
            # The vocabulary holds it as an ordinary piece too, so it is spelt out.
            for character in self._tokenizer.convert_ids_to_tokens(token):
                ids += [piece for piece in self._pieces(character) if piece not in self._forbidden]
        return ids

    def _pieces(self, text: str) -> list[int]:
        """The tokenizer's own steps, but for the search for added tokens."""
        if (core := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            plain = {"add_special_tokens": False, "split_special_tokens": True}
            return list(self._tokenizer.encode(text, **plain))
        if core.normalizer is not None:
            text = core.normalizer.normalize_str(text)
        splitter = core.pre_tokenizer
        words = [text] if splitter is None else [w for w, _ in splitter.pre_tokenize_str(text)]
        return [piece.id for word in words for piece in core.model.tokenize(word)]


def _any_of(texts: list[str]) -> str:
    """Some tokenizers have thousands, so the first character is tried first."""
    if not texts:
        return "(?!)"
    firsts = "".join(sorted({re.escape(text[0]) for text in texts}))
    return f"(?=[{firsts}])(?:{'|'.join(map(re.escape, texts))})"


def _restored(text: str) -> str:
    """Half of a character, which no tokenizer takes, becomes a question mark."""
    whole = _SWAPPED.sub(lambda found: chr(int(found[1])), text)
    return whole.encode(errors="replace").decode()


# An environment's messages as tokens: the opening, and what goes between two replies.


_MOST_CHARACTERS_PER_TOKEN = 128


class Join(NamedTuple):
    """The tokens between one reply and the next."""

    tokens: tuple[int, ...]
    replaces_end_token: bool = False
    """The template ends a reply in the history with another token than the one sampled."""


class TurnTokenizer:
    """Tokenizes an environment's messages. Raises `EnvError` for any that cannot be shown."""

    def __init__(self, chat: ChatTokenizer) -> None:
        self._chat = chat
        self._controls = SpecialTokenEscaper(chat.source, lambda text: chat.encode([text])[0])
        self._shown: dict[tuple[str, bool], bool] = {}

    def opening(self, example: Example, messages: list[Message], tools: Schemas) -> tuple[int, ...]:
        """The row's own messages are tokenized as in any run. All else stays text."""
        shield = self._controls.shield
        messages = [each if each in example.messages else shield(each) for each in messages]
        tools = shield(tools) or example.tools
        if tools is not example.tools and not self.template_has_tools:
            messages, tools = _with_instructions(messages, tools), []
        try:
            text = self._chat.render(replace(example, messages=messages), tools)
            return self._chat.opening(text, self._controls.encode)
        except InputError as error:
            raise EnvError("the opening cannot be a prompt", str(error)) from None

    def join(
        self, transcript: Transcript, messages: list[Message], tools: Schemas, room: int
    ) -> Join | None:
        """From the last reply, through `messages`, to the next. None if that leaves no `room`."""
        if sum(len(each["content"]) for each in messages) > room * _MOST_CHARACTERS_PER_TOKEN:
            return None  # Tokenizing it could take minutes.
        native = self._controls.shield(tools) if tools and self.template_has_tools else []
        history = [self._stand_in(each) for each in transcript.messages[:-1]]
        if not (native if tools else self._shows("tool", native)):
            history, messages = _results_as_user(history), _results_as_user(messages)
        if unshown := [each["role"] for each in messages if not self._shows(each["role"], native)]:
            role = unshown[0]
            cause = "send the text as the user's, or set data.chat_template"
            raise EnvError(f"the chat template cannot show a {role} message after a reply", cause)
        try:
            text = self._after_reply(self._controls.shield(messages), native, history)
            ids = self._controls.encode(text)
        except Exception as error:
            raise EnvError("the chat template fails on step's messages", str(error)) from None
        join = self._fitted(transcript.tokens[-transcript.turns[-1].sampled :], ids)
        return join if len(join.tokens) - join.replaces_end_token < room else None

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
        return understood and self._shows("tool", PROBE_TOOLS)

    def _stand_in(self, message: Message) -> Message:
        """An earlier message with no text of its own, so that a join costs little to render.

        A system message stays, since some templates repeat it before the last user message.
        """
        if message["role"] == "system":
            return dict(self._controls.shield(message))
        labels = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
        return {**self._controls.shield(labels), "content": QUESTION}

    def _after_reply(
        self, messages: list[Message], tools: Schemas, history: Sequence[Message] = (ASKED,)
    ) -> str:
        """What the template writes after a reply's content. Earlier tokens are never rewritten."""
        if not self._chat.templated:
            return "\n\n".join(each["content"] for each in messages)
        conversation = [*history, ANSWERED, *messages]
        text: str = self._chat.template.render(conversation, tools, add_generation_prompt=True)
        return text.partition(REPLY)[2]

    def _fitted(self, reply: Sequence[int], ids: tuple[int, ...]) -> Join:
        """The template's tokens after a reply's content, less those that the reply has itself."""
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
            return Join(ids[1:])
        if chat.closing_ends or (ids and ids[0] in ends):
            return Join(ids, replaces_end_token=ended)
        # The template knows none of the model's end tokens, but the model must go on using one.
        return Join(ids if ended else chat.end + ids)

    def _shows(self, role: str, tools: Schemas) -> bool:
        """Templates leave out in silence a role that they do not know."""
        if (key := (role, bool(tools))) not in self._shown:
            message = {"role": role, "content": SEEN, "name": "probe", "tool_call_id": "call00001"}
            try:
                self._shown[key] = SEEN in self._after_reply([message], tools)
            except Exception:
                self._shown[key] = False
        return self._shown[key]


def _with_instructions(messages: list[Message], tools: Schemas) -> list[Message]:
    """In the first message, since a template may have no system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = f"Tools:\n{listed}\nTo call one, write {CALL_FORM}"
    first, *rest = messages
    parts = [instructions, first["content"]]
    content = "\n\n".join(parts if first["role"] == "user" else parts[::-1])
    return [first | {"content": content}, *rest]


def _results_as_user(messages: list[Message]) -> list[Message]:
    """Adjacent results share a message, since a template may insist that roles alternate."""
    converted: list[Message] = []
    for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{each['content']}</tool_response>" for each in run)
            converted.append({"role": "user", "content": "\n".join(results)})
        else:
            converted += run
    return converted
