"""Tokenize prompts through the chat template, and refuse those that are too long or garbled."""

import logging
import re
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from covey.config.sections import DataSettings
from covey.errors import InputError, prefixed_errors
from covey.images import Image, ImageSpan, images_in, text_of
from covey.models.source import ModelSource
from covey.rollout.image_tokens import ImageTokens
from covey.rollout.parsing import ReplyParser
from covey.rollout.roles import left_out
from covey.rollout.special_tokens import SpecialTokenEscaper
from covey.rollout.template import SEEN, TEMPLATE_ERRORS, ChatTemplate, Schemas
from covey.types import Example, Message

_COMMON_HEADERS = ("<|im_start|>assistant", "<|start_header_id|>assistant", "<start_of_turn>model")


_TOKENIZED_AT_ONCE = 1024
_CHARACTERS_PER_TOKEN = 32
"""More than nearly any text averages. It only decides how much of a huge prompt is tried first."""


class PromptTooLong(InputError):
    """An environment's or an agent's prompt has more tokens than a prompt may have."""


class Prompt(NamedTuple):
    """A prompt's tokens, and the places of its images in them."""

    tokens: tuple[int, ...]
    images: tuple[ImageSpan, ...] = ()


class FittedExamples(NamedTuple):
    """The examples that `data.overlong` leaves, and how many were dropped or cut."""

    examples: list[Example]
    longest: int
    """The number of tokens in the longest prompt that is left."""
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

    @cached_property
    def unlimited(self) -> "ChatTokenizer":
        """A copy of this tokenizer that neither cuts nor refuses a long prompt."""
        unlimited = copy(self)
        unlimited.limit = None
        return unlimited

    def prompts(self, examples: Sequence[Example]) -> list[tuple[int, ...]]:
        """The tokens of each example's prompt, cut to the limit if `data.overlong` says so."""
        whole = self._tokens(examples)
        if self.settings.overlong != "cut":
            return whole
        prompts = []
        for example, prompt in zip(examples, whole, strict=True):
            with prefixed_errors(example.source):
                prompts.append(self._cut(prompt, images_in(example.messages)))
        return prompts

    def spans(self, tokens: Sequence[int], messages: Sequence[Message]) -> tuple[ImageSpan, ...]:
        """Where the messages' images are in the tokens that were made of those messages."""
        images = images_in(messages)
        return self.image_tokens.spans(tokens, images) if images else ()

    def escaped_prompt(self, text: str, images: Sequence[Image], *, cut: bool) -> tuple[int, ...]:
        """Tokenize an environment's or an agent's prompt, which `fit` has not seen.

        One that passes the limit is `cut` on the left, or else refused.
        """
        prompt = self._with_bos(self.encode_escaped(text, images, abridge=True), images)
        if not prompt:
            raise InputError("the prompt has no tokens")
        if self.limit and len(prompt) > self.limit and not cut:
            raise PromptTooLong(
                f"it has more than the {self.limit:,} tokens that data.max_prompt_tokens or the "
                "model's context allows"
            )
        return self._cut(prompt, images)

    def fit(self, examples: Sequence[Example], key: str) -> FittedExamples:
        """Check every prompt, and apply `data.overlong`. `key` names the examples' setting."""
        lengths: list[int] = []
        for start in range(0, len(examples), _TOKENIZED_AT_ONCE):
            lengths += map(len, self._tokens(examples[start : start + _TOKENIZED_AT_ONCE]))
        _check_prompts(examples, self.source, self.template, self.settings)
        over = {index: n for index, n in enumerate(lengths) if self.limit and n > self.limit}
        if over:
            self._report_overlong(examples, over, key)
        if over and self.settings.overlong == "cut":
            for index in over:
                if images_in(examples[index].messages):
                    self.prompts([examples[index]])  # Refuses a row whose images leave no room.
            return FittedExamples(list(examples), self.limit or 0, 0, len(over))
        kept = [example for index, example in enumerate(examples) if index not in over]
        longest = max((n for index, n in enumerate(lengths) if index not in over), default=0)
        return FittedExamples(kept, longest, len(over), 0)

    def room_after(self, prompt: Sequence[int], wanted: int) -> int:
        """How many of the `wanted` tokens fit in the model's context after the prompt."""
        context = self.source.context
        return wanted if context is None else min(wanted, context - len(prompt))

    def _report_overlong(self, examples: Sequence[Example], over: dict[int, int], key: str) -> None:
        """Raise or warn, as `data.overlong` says. `over` maps an example's index to its length."""
        first, action = min(over), self.settings.overlong
        set_by_user = self.limit == self.settings.max_prompt_tokens
        context = f"the model's context of {self.source.context}, with a reply,"
        limit = "data.max_prompt_tokens" if set_by_user else context
        fact = (
            f"{key}: {len(over):,} of {len(examples):,} prompts have more than the "
            f"{self.limit:,} tokens that {limit} allows"
        )
        if action == "error" or (action == "drop" and len(over) == len(examples)):
            or_drop = "data.overlong=drop or " if len(over) < len(examples) else ""
            raise InputError(
                f"{fact}. The first is {examples[first].source}, with at least {over[first]:,}. "
                f"Shorten them, or set {or_drop}data.overlong=cut."
            )
        done = "were dropped" if action == "drop" else "are cut on the left"
        logging.getLogger("covey").warning(
            "%s, and %s. The first is %s.", fact, done, examples[first].source
        )

    def _cut(self, prompt: tuple[int, ...], images: Sequence[Image]) -> tuple[int, ...]:
        """Cut a prompt's text on the left. Its images stay whole.

        A BOS token stays too, since a model attends badly without it.
        """
        if self.limit is None or len(prompt) <= self.limit:
            return prompt
        begins = prompt[0] in (self._tokenizer.bos_token_id, *self._bos) and self.limit > 1
        if not images:
            return prompt[:begins] + prompt[begins - self.limit :]
        [header] = self.encode([self.template.generation_prompt if self.templated else ""])
        kept = self.image_tokens.positions(prompt, images)
        kept |= {*range(begins), *range(len(prompt) - len(header), len(prompt))}
        if (room := self.limit - len(kept)) <= 0:
            raise InputError(
                f"the prompt's images leave no room for text in the {self.limit:,} tokens that it "
                "may have, and an image is never cut. Raise data.max_prompt_tokens, or give images "
                "fewer tokens in [processor]."
            )
        kept.update([index for index in range(len(prompt)) if index not in kept][-room:])
        return tuple(prompt[index] for index in sorted(kept))

    def _tokens(self, examples: Sequence[Example]) -> list[tuple[int, ...]]:
        """Tokenize prompts in one batch, uncut. A huge one is only abridged, and stays overlong."""
        images = [images_in(example.messages) for example in examples]
        if self._sanitizes or any(images):
            encoded = [self.tokenized(example, abridge=True) for example in examples]
        else:
            encoded = self.encode([self._abridged(self.render(example)) for example in examples])
        prompts = list(map(self._with_bos, encoded, images))
        for example, prompt in zip(examples, prompts, strict=True):
            if not prompt:
                raise InputError(f"{example.source}: the prompt has no tokens. Mend the row.")
        return prompts

    def _with_bos(self, ids: tuple[int, ...], images: Sequence[Image]) -> tuple[int, ...]:
        # A template writes the BOS token itself, but a processor adds one that is missing.
        begin = () if self.templated and not images else self._bos
        return ids if ids[: len(begin)] == begin else begin + ids

    def _abridged(self, text: str) -> str:
        """Drop the middle of a huge text whose end alone is overlong: it could take minutes."""
        if self.limit is None or len(text) < 4 * _CHARACTERS_PER_TOKEN * self.limit:
            return text
        size = _CHARACTERS_PER_TOKEN * self.limit
        [end] = self.encode([text[-size:]])
        return text[:size] + text[-size:] if len(end) > 2 * self.limit else text

    def render(
        self,
        example: Example,
        tools: Schemas | None = None,
        *,
        whole: bool = False,
        subject: str = "row",
        **options: Any,
    ) -> Any:
        """The text of the example's prompt, or with `whole`, of its messages as a finished chat.

        `tools` are shown in place of the row's own. `subject` is what an error calls the messages.
        """
        messages = self.template.with_thinking_setting(example.messages)
        template, tools = self.template, example.tools if tools is None else tools
        if images_in(messages):
            with prefixed_errors(example.source):
                template = template if tools else self.image_tokens.template
                messages = self.image_tokens.for_template(messages, template)
        if not self.templated:
            return self._raw_text(messages, example.source)
        try:
            return (template.render if whole else template.prompt)(messages, tools, **options)
        except TEMPLATE_ERRORS as error:
            cause = str(error).partition("\n")[0].removesuffix(".")
            raise InputError(
                f"{example.source}: the chat template fails on this {subject}: {cause}. "
                f"Mend the {subject}, or set data.chat_template."
            ) from error

    def tokenized(
        self, example: Example, *, whole: bool = False, abridge: bool = False
    ) -> tuple[int, ...]:
        """The tokens of what `render` gives. `abridge` drops the middle of a huge text."""
        if images := images_in(example.messages):
            with prefixed_errors(example.source):
                escape = self.row_escaper.escape
            row = replace(example, messages=escape(example.messages), tools=escape(example.tools))
            text = self.render(row, whole=whole)
            with prefixed_errors(example.source):
                return self.encode_escaped(text, images, abridge=abridge)
        if self._sanitizes:
            return tuple(self.render(example, whole=whole, tokenize=True))
        text = self.render(example, whole=whole)
        return self.encode([self._abridged(text) if abridge else text])[0]

    def encode_escaped(
        self, text: str, images: Sequence[Image], *, abridge: bool = False
    ) -> tuple[int, ...]:
        """Tokenize the template's text of escaped messages, with their images' placeholders."""
        pieces = self.image_tokens.split(text, images) if images else [text]
        if abridge:
            pieces = list(map(self._abridged, pieces))
        return self.escaper.encode(self.image_tokens.join(pieces, images) if images else pieces[0])

    @cached_property
    def image_tokens(self) -> ImageTokens:
        return ImageTokens(self.source, self.template)

    @cached_property
    def escaper(self) -> SpecialTokenEscaper:
        """Escapes the text of environments, tools and agents."""
        return SpecialTokenEscaper(self.source, self._encode_one)

    @cached_property
    def row_escaper(self) -> SpecialTokenEscaper:
        """Escapes a row's text in a prompt with images, except for markup such as `<think>`."""
        if self._sanitizes:
            return self.escaper
        control = self.source.special_tokens.keys() - self.parser.markers
        control |= self.image_tokens.reserved
        allowed = self._tokenizer.added_tokens_decoder.keys() - control
        return SpecialTokenEscaper(self.source, self._encode_one, allowed)

    def _encode_one(self, text: str) -> tuple[int, ...]:
        return self.encode([text])[0]

    @property
    def _sanitizes(self) -> bool:
        """Whether the tokenizer asks that special tokens inside messages be encoded as text."""
        return bool(self.templated and getattr(self._tokenizer, "sanitize_control_tokens", False))

    def _raw_text(self, messages: list[Message], place: str) -> str:
        roles = [message["role"] for message in messages]
        if len(roles) > 1 and roles != ["system", "user"]:
            raise InputError(
                f"{place}: the prompt has several messages, which need a chat template. "
                "Give one in data.chat_template, or make the prompt plain text."
            )
        return "\n\n".join(message["content"] for message in messages)

    def encode(self, texts: list[str]) -> list[tuple[int, ...]]:
        """Tokenize texts in one batch, adding no special tokens. Refuses an id the model lacks."""
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)
        largest = max((max(ids) for ids in encoded["input_ids"] if ids), default=0)
        size = getattr(self.source.config.get_text_config(), "vocab_size", largest + 1)
        # An image's placeholder needs no embedding.
        if largest >= size and largest != getattr(self.source.config, "image_token_id", None):
            raise InputError(
                f"tokenizer: it gives the id {largest}, which the model has no embedding for. "
                "Use the model's own tokenizer, or resize its embeddings."
            )
        return [tuple(ids) for ids in encoded["input_ids"]]

    @cached_property
    def _bos(self) -> tuple[int, ...]:
        """The tokens that the tokenizer puts before raw text, usually one BOS token."""
        added, bare = tuple(self._tokenizer("a")["input_ids"]), self.encode(["a"])[0]
        # What it puts after the text would end the prompt.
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
    def call_end(self) -> tuple[int, ...]:
        """The end token of a reply with tool calls, which may differ from that of other replies."""
        before_result = self.template.after_call.partition(SEEN)[0] if self.templated else ""
        ends = [
            token for token in self.encode([before_result])[0] if token in self.source.end_tokens
        ]
        return tuple(ends[:1]) or self.end

    @cached_property
    def closing_ends(self) -> int:
        """How many end tokens the template puts after a conversation's last reply."""
        [closing] = self.encode([self.template.closing if self.templated else ""])
        return sum(token in self.source.end_tokens for token in closing)


def _check_prompts(
    examples: Sequence[Example], source: ModelSource, template: ChatTemplate, settings: DataSettings
) -> None:
    """Raise an `InputError` for the first row that the model would not be shown as written."""
    rendered = _reply_header(source, template) if settings.chat == "auto" else None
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
        if rendered and messages and (found := rendered.search(text_of(messages[-1]["content"]))):
            raise InputError(
                f"{example.source}: the prompt holds {found[0]!r}, so it is in a chat format "
                "already. Set data.chat=false to use it as it is, or data.chat=true to put it "
                "through the chat template all the same."
            )
        if len(messages) > 1:
            require_all_shown(example, template, has_tools=bool(example.tools))


def _reply_header(source: ModelSource, template: ChatTemplate) -> re.Pattern[str]:
    """A regex for the markup that starts a reply, which shows that a prompt is templated already.

    Plain words, such as `Assistant:`, do not count, since they may be part of a question.
    """
    headers = list(map(re.escape, _COMMON_HEADERS))
    header = template.reply_header.partition("<think>")[0] if template.in_use else ""
    added = (token.content for token in source.tokenizer.added_tokens_decoder.values())
    if "[/INST]" in header or any(token.strip() and token in header for token in added):
        headers.append(r"\s*".join(map(re.escape, header.split())))
    return re.compile("|".join(headers))


def require_all_shown(example: Example, template: ChatTemplate, *, has_tools: bool) -> None:
    """Refuse messages if the template silently drops one. If it refuses them, `render` says why."""
    if what := left_out(template, example.messages, has_tools=has_tools):
        raise InputError(
            f"{example.source}: the chat template leaves out {what}, so the model would not see "
            "it. Set data.chat_template to one that shows it, or move its text into a user message."
        )
