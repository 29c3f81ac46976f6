"""An environment's messages as tokens: the opening, and what goes between two replies."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.envs import EnvError
from covey.envs.tools import CALL_FORM, ToolCall, checked_call
from covey.errors import InputError
from covey.replies import split_reply, with_reply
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
from covey.types import Completion, Episode, Example, Finish, Message, ReplyParts, Step, TopK, Turn

# An episode while it is being played.


class Transcript:
    """The tokens and messages so far. Each turn is trained in the context that it had."""

    def __init__(self, version: int, *, sampled: bool) -> None:
        self.tokens: list[int] = []
        self.opening = 0
        """How many of the tokens are the first prompt."""
        self.turns: list[Turn] = []
        self.text = ""
        """The text of the last reply."""
        self.parts = ReplyParts("")
        """The last reply's reasoning, content and tool calls."""
        self._version = version
        self._sampled = sampled
        self._mask: list[int] = []
        self._completions: list[Completion] = []
        self.messages: list[Message] = []
        self._info: dict[str, Any] = {}

    def see(self, tokens: Sequence[int], messages: Sequence[Message]) -> None:
        self.tokens += tokens
        self._mask += [0] * len(tokens)
        self.messages += messages
        if not self.turns:
            self.opening = len(self.tokens)

    def say(
        self, tokens: Sequence[int], text: str, parts: ReplyParts, finish: Finish = "stop"
    ) -> None:
        self.tokens += tokens
        self._mask += [1] * len(tokens)
        self.messages = with_reply(self.messages, text)
        self.turns.append(Turn(len(tokens), 0.0, finish))
        self.text, self.parts = text, parts

    def say_sampled(self, completion: Completion, text: str, parts: ReplyParts) -> None:
        self._completions.append(completion)
        self.say(completion.tokens, text, parts, completion.finish)

    def drop_prompt_end(self, count: int) -> None:
        """Take back the last tokens of a generation prompt, before a reply that replaces them."""
        del self.tokens[len(self.tokens) - count :], self._mask[len(self._mask) - count :]
        self.opening = min(self.opening, len(self.tokens))

    def drop_end_token(self) -> None:
        """Take back the last reply's end token, which is then not trained."""
        del self.tokens[-1], self._mask[-1]
        self.turns[-1] = replace(self.turns[-1], sampled=self.turns[-1].sampled - 1)
        if self._completions:
            self._completions[-1] = _without_last_token(self._completions[-1])

    def score(self, step: Step) -> None:
        self.turns[-1] = replace(self.turns[-1], reward=step.reward, done=step.done)
        self._info |= step.info

    def episode(self) -> Episode:
        completions = self._completions
        entropies = [each.entropy for each in completions if each.entropy is not None]
        return Episode(
            tokens=self.tokens,
            mask=self._mask,
            logprobs=_joined([each.logprobs for each in completions]) if self._sampled else None,
            entropy=_joined(entropies) if entropies else None,
            head=_joined_heads([each.head for each in completions if each.head is not None]),
            text=self.text,
            finish=self.turns[-1].finish if self.turns else "stop",
            version=min((each.version for each in completions), default=self._version),
            routes=completions[-1].routes if completions else None,
            parts=self.parts,
        )

    def conversation(self, tools: Sequence[dict[str, Any]], failure: str | None) -> Episode:
        """The episode, with all that an environment adds to it."""
        return replace(
            self.episode(),
            turns=self.turns,
            messages=self.messages,
            tools=list(tools),
            env_info=self._info,
            failure=failure,
        )


def _without_last_token(completion: Completion) -> Completion:
    head, entropy = completion.head, completion.entropy
    return replace(
        completion,
        tokens=completion.tokens[:-1],
        logprobs=completion.logprobs[:-1],
        entropy=None if entropy is None else entropy[:-1],
        head=head and TopK(head.ids[:-1], head.logprobs[:-1], head.complete[:-1]),
    )


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors or [torch.zeros(0)])


def _joined_heads(heads: list[TopK]) -> TopK | None:
    if not heads:
        return None
    return TopK(
        _joined([head.ids for head in heads]),
        _joined([head.logprobs for head in heads]),
        _joined([head.complete for head in heads]),
    )


# An environment's messages as tokens: the opening, and what goes between two replies.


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
