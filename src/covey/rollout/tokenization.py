"""Tokenize prompts, and hold them to the limit on their length."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from covey.config.sections import DataSettings
from covey.errors import InputError
from covey.models.source import ModelSource
from covey.rollout.parsing import ReplyParser
from covey.rollout.template import CALLED, REPLY, SEEN, TEMPLATE_ERRORS, ChatTemplate, Schemas
from covey.types import Example, Message

# Refuse rows whose prompt the chat template would garble, or show only in part.


_COMMON_HEADERS = ("<|im_start|>assistant", "<|start_header_id|>assistant", "<start_of_turn>model")


def check(
    examples: Sequence[Example], source: ModelSource, template: ChatTemplate, settings: DataSettings
) -> None:
    """Raise an `InputError` for the first row that the model would not be shown as written."""
    rendered = _reply_header(source, template) if settings.chat == "auto" else None
    checked: set[tuple[tuple[str, bool], ...]] = set()
    for example in examples:
        if example.tools and not (template.in_use and template.shows_tools):
            raise InputError(
                f"{example.source}: the row has 'tools', but there is no chat template that shows "
                "tools to this model. Set data.chat_template to one that does, or describe them "
                "in the prompt and remove the column."
            )
        if not template.in_use:
            continue
        messages = example.messages
        if rendered and messages and (found := rendered.search(messages[-1]["content"])):
            raise InputError(
                f"{example.source}: the prompt holds {found[0]!r}, so it is in a chat format "
                "already. Set data.chat=false to use it as it is, or data.chat=true to put it "
                "through the chat template all the same."
            )
        if len(messages) > 1:
            shape = tuple((each["role"], "tool_calls" in each) for each in messages)
            if shape not in checked:
                checked.add(shape)
                _require_all_shown(example, template)


def _reply_header(source: ModelSource, template: ChatTemplate) -> re.Pattern[str]:
    """Matches what starts a reply. Plain words, such as `Assistant:`, may be part of a question."""
    headers = list(map(re.escape, _COMMON_HEADERS))
    own = template.reply_header.partition("<think>")[0] if template.in_use else ""
    added = (token.content for token in source.tokenizer.added_tokens_decoder.values())
    if "[/INST]" in own or any(token.strip() and token in own for token in added):
        headers.append(r"\s*".join(map(re.escape, own.split())))
    return re.compile("|".join(headers))


def _require_all_shown(example: Example, template: ChatTemplate) -> None:
    """Templates leave out in silence a role that they do not know, and often tool calls."""
    probes = [_probe(message, number) for number, message in enumerate(example.messages)]
    if not (text := template.probe(probes, example.tools)):
        return  # If it refuses the row itself too, rendering the row says why.
    for number, message in enumerate(probes):
        calls = "tool_calls" in message
        if (REPLY if calls else message["content"]) not in text:
            which = f"message {number + 1} ({message['role']})"
            what = f"the tool calls of {which}" if calls else which
            raise InputError(
                f"{example.source}: the chat template leaves out {what}, so the model would not "
                "see it. Set data.chat_template to one that shows it, or move its text into a "
                "user message."
            )


def _probe(message: Message, number: int) -> Message:
    if message.get("tool_calls"):
        return CALLED
    ids = {"name": "probe", "tool_call_id": "call00001"} if message["role"] == "tool" else {}
    return {"role": message["role"], "content": f"{SEEN}{number:05d}", **ids}


# Tokenize prompts, and hold them to the limit on their length.


_TOKENIZED_AT_ONCE = 1024
_CHARACTERS_PER_TOKEN = 32
"""More than nearly any text has. It only decides how much of a huge prompt is tried first."""
_SEAM = 16
"""Tokens to allow for a word of the template that splits otherwise beside a message's text."""
_PROBE = '@{0}@ "<é>"\n\\ @{0}@'
"""Stands for a message's text, and would not survive being escaped."""


class Fitted(NamedTuple):
    examples: list[Example]
    longest: int
    """No prompt has more tokens."""
    dropped: int
    cut: int


class ChatTokenizer:
    """A model's tokenizer with its chat template and reply parser, under one stage's settings."""

    def __init__(self, source: ModelSource, settings: DataSettings) -> None:
        self.source = source
        self.settings = settings
        self._tokenizer = source.tokenizer
        self.template = template = ChatTemplate(source.tokenizer, settings)
        self.templated = template.in_use
        if settings.chat_template and not self.templated:
            raise InputError("data.chat_template is set, but data.chat is false. Drop one.")
        if self.templated and not template.source:
            raise InputError(
                f"data.chat: {source.name} has no chat template. Give one in data.chat_template, "
                "or set data.chat = false."
            )
        self.parser = ReplyParser(source, template if self.templated else None)
        limits = (settings.max_prompt_tokens, source.context and source.context - 1)
        self.limit = min(filter(None, limits), default=None)
        """The most tokens that a prompt may have."""
        self._overheads: dict[tuple[str, ...], float] = {}

    @cached_property
    def unlimited(self) -> "ChatTokenizer":
        """The same, but it neither cuts nor refuses a long prompt."""
        twin = copy(self)
        twin.limit = None
        return twin

    def prompts(self, examples: Sequence[Example]) -> list[tuple[int, ...]]:
        whole = self._tokens(examples)
        return list(map(self._cut, whole)) if self.settings.overlong == "cut" else whole

    def opening(self, text: str, encode: Callable[[str], tuple[int, ...]]) -> tuple[int, ...]:
        """A prompt that an environment gives, and so `fit` never saw."""
        prompt = self._begun(encode(self._abridged(text)))
        if not prompt:
            raise InputError("it has no tokens")
        if self.limit and len(prompt) > self.limit and self.settings.overlong != "cut":
            raise InputError(
                f"it has more than the {self.limit:,} tokens that data.max_prompt_tokens or the "
                "model's context allows. Shorten it, or set data.overlong=cut"
            )
        return self._cut(prompt)

    def fit(self, examples: Sequence[Example], key: str, reply: int = 0) -> Fitted:
        """Apply `data.overlong`. `key` is the examples' setting, and `reply` is `max_tokens`.

        `longest` is exact wherever that decides whether an episode fits an attention window.
        """
        longest, over = 0, {}
        for index, length in self._lengths(examples, self._harmless(reply)):
            if self.limit is not None and length > self.limit:
                over[index] = length
            else:
                longest = max(longest, length)
        check(examples, self.source, self.template, self.settings)
        if not over:
            return Fitted(list(examples), longest, 0, 0)
        self._report(examples, over, key)
        if self.settings.overlong == "cut":
            return Fitted(list(examples), self.limit or 0, 0, len(over))
        kept = [example for index, example in enumerate(examples) if index not in over]
        return Fitted(kept, longest, len(over), 0)

    def room_after(self, prompt: Sequence[int], wanted: int) -> int:
        """How many of the `wanted` tokens the model's context leaves room for."""
        context = self.source.context
        return wanted if context is None else min(wanted, context - len(prompt))

    def _harmless(self, reply: int) -> float:
        """Up to this length, it does not matter just how long a prompt is."""
        window = getattr(self.source.config.get_text_config(), "sliding_window", None) or 0
        limit = self.limit or inf
        return min(limit, window - reply) if window > reply else limit

    def _lengths(self, examples: Sequence[Example], harmless: float) -> Iterator[tuple[int, int]]:
        """Each index and its prompt's length, or a bound on it where even that is harmless."""
        first = examples[:_TOKENIZED_AT_ONCE]
        lengths = [len(prompt) for prompt in self._tokens(first)] if first else []
        yield from enumerate(lengths)
        # A template or a tokenizer that inflates text in a way of its own shows it on real rows.
        trusted = all(n <= self._bound(example) for example, n in zip(first, lengths, strict=True))
        doubtful = []
        for index in range(len(first), len(examples)):
            if trusted and (bound := self._bound(examples[index])) < harmless + 1:
                yield index, int(bound)
            else:
                doubtful.append(index)
        for start in range(0, len(doubtful), _TOKENIZED_AT_ONCE):
            part = doubtful[start : start + _TOKENIZED_AT_ONCE]
            yield from zip(part, map(len, self._tokens([examples[i] for i in part])), strict=True)

    def _bound(self, example: Example) -> float:
        """A token is at least a byte, so most prompts need be neither rendered nor tokenized."""
        size, roles = 0, []
        if example.tools:
            return inf
        for message in example.messages:
            if len(message) > 2:
                return inf
            size += _most_tokens(message["content"])
            roles.append(message["role"])
        if (shape := tuple(roles)) not in self._overheads:
            self._overheads[shape] = self._overhead(shape)
        return size + self._overheads[shape]

    def _overhead(self, roles: Sequence[str]) -> float:
        """The most tokens that the template adds, if it writes each text once and as it is."""
        texts = [_PROBE.format(index) for index in range(len(roles))]
        messages = [{"role": role, "content": t} for role, t in zip(roles, texts, strict=True)]
        try:
            pieces = re.split("|".join(map(re.escape, texts)), self.render(Example("", messages)))
        except InputError:
            return inf
        if len(pieces) != len(texts) + 1 or re.search(r"@\d+@", "".join(pieces)):
            return inf
        counts = zip(map(_most_tokens, pieces), map(len, self.encode(pieces)), strict=True)
        return len(self._begin) + sum(min(most, alone + _SEAM) for most, alone in counts)

    def _report(self, examples: Sequence[Example], over: dict[int, int], key: str) -> None:
        first, action = min(over), self.settings.overlong
        set_by_user = self.limit == self.settings.max_prompt_tokens
        context = f"the model's context of {self.source.context}, with a reply,"
        limit = "data.max_prompt_tokens" if set_by_user else context
        fact = (
            f"{key}: {len(over):,} of {len(examples):,} prompts have more than the "
            f"{self.limit:,} tokens that {limit} allows"
        )
        if action == "error" or (action == "drop" and len(over) == len(examples)):
            fixes = "data.overlong=drop or " * (len(over) < len(examples)) + "data.overlong=cut"
            raise InputError(
                f"{fact}. The first is {examples[first].source}, with at least {over[first]:,}. "
                f"Shorten them, or set {fixes}."
            )
        done = "were dropped" if action == "drop" else "are cut on the left"
        logging.getLogger("covey").warning(
            "%s, and %s. The first is %s.", fact, done, examples[first].source
        )

    def _cut(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """A begin token stays, since a model attends badly without it."""
        if self.limit is None or len(prompt) <= self.limit:
            return prompt
        begins = prompt[0] in (self._tokenizer.bos_token_id, *self._begin) and self.limit > 1
        return prompt[:begins] + prompt[begins - self.limit :]

    def _tokens(self, examples: Sequence[Example]) -> list[tuple[int, ...]]:
        if self._sanitizes:
            encoded = [self.tokenized(example) for example in examples]
        else:
            encoded = self.encode([self._abridged(self.render(example)) for example in examples])
        prompts = list(map(self._begun, encoded))
        for example, prompt in zip(examples, prompts, strict=True):
            if not prompt:
                raise InputError(f"{example.source}: the prompt has no tokens. Mend the row.")
        return prompts

    def _begun(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        # A template writes its own begin token, so the tokenizer must not add another.
        begin = () if self.templated else self._begin
        return ids if ids[: len(begin)] == begin else begin + ids

    def _abridged(self, text: str) -> str:
        """Both ends of a huge text, if they are too long already. The whole could take minutes."""
        if self.limit is None or len(text) < 4 * _CHARACTERS_PER_TOKEN * self.limit:
            return text
        size = _CHARACTERS_PER_TOKEN * self.limit
        [end] = self.encode([text[-size:]])
        return text[:size] + text[-size:] if len(end) > 2 * self.limit else text

    def render(
        self, example: Example, tools: Schemas | None = None, *, whole: bool = False, **options: Any
    ) -> Any:
        """The text of the example's prompt, or with `whole`, of its messages as a finished chat.

        `tools` are shown in place of the row's own.
        """
        messages = self.template.with_thinking_setting(example.messages)
        if not self.templated:
            return self._raw(messages, example.source)
        render = self.template.render if whole else self.template.prompt
        try:
            return render(messages, example.tools if tools is None else tools, **options)
        except TEMPLATE_ERRORS as error:
            cause = str(error).partition("\n")[0].removesuffix(".")
            raise InputError(
                f"{example.source}: the chat template fails on this row: {cause}. "
                "Mend the row, or set data.chat_template."
            ) from error

    def tokenized(self, example: Example, *, whole: bool = False) -> tuple[int, ...]:
        """What `render` gives, as tokens, with no limit on their number."""
        if self._sanitizes:
            return tuple(self.render(example, whole=whole, tokenize=True))
        return self.encode([self.render(example, whole=whole)])[0]

    @property
    def _sanitizes(self) -> bool:
        """Whether the tokenizer asks that control tokens inside messages be encoded as text."""
        return bool(self.templated and getattr(self._tokenizer, "sanitize_control_tokens", False))

    def _raw(self, messages: list[Message], place: str) -> str:
        roles = [message["role"] for message in messages]
        if len(roles) > 1 and roles != ["system", "user"]:
            raise InputError(
                f"{place}: the prompt has several messages, which need a chat template. "
                "Give one in data.chat_template, or make the prompt plain text."
            )
        return "\n\n".join(message["content"] for message in messages)

    def encode(self, texts: list[str]) -> list[tuple[int, ...]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)
        largest = max((max(ids) for ids in encoded["input_ids"] if ids), default=0)
        if largest >= getattr(self.source.config.get_text_config(), "vocab_size", largest + 1):
            raise InputError(
                f"tokenizer: it gives the id {largest}, which the model has no embedding for. "
                "Use the model's own tokenizer, or resize its embeddings."
            )
        return [tuple(ids) for ids in encoded["input_ids"]]

    @cached_property
    def _begin(self) -> tuple[int, ...]:
        """What the tokenizer puts before raw text. What it puts after would end the prompt."""
        added, bare = tuple(self._tokenizer("a")["input_ids"]), self.encode(["a"])[0]
        return added[: added.index(bare[0])] if bare and bare[0] in added else ()

    @cached_property
    def end(self) -> tuple[int, ...]:
        """The end token for a reply that the template, if there is one, closes with none.

        Some templates end a turn only with the first token of the next message.
        """
        closing = self.template.closing_in_history if self.templated else ""
        ends = self.source.end_tokens
        candidates = (*self.encode([closing])[0], self._tokenizer.eos_token_id, *sorted(ends))
        return tuple(token for token in candidates if token in ends)[:1]

    @cached_property
    def closing_ends(self) -> int:
        """How many end tokens the template puts after a conversation's last reply."""
        [closing] = self.encode([self.template.closing if self.templated else ""])
        return sum(token in self.source.end_tokens for token in closing)


def _most_tokens(text: str) -> int:
    """A tokenizer may normalise the text first, and put a space before it."""
    if text.isascii():
        return len(text) + 1
    return max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode())) + 1
