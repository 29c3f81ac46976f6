"""Tokenize the rows' reference responses as supervised targets, for SFT and `inject_reference`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from covey.data.rows import candidates
from covey.errors import InputError
from covey.replies import REASONING_KEYS, split_reply
from covey.rollout.template import prefill, reasoning_of, shared_length
from covey.rollout.tokenization import ChatTokenizer
from covey.runtime.notices import warn
from covey.types import Example, Message


class Target(NamedTuple):
    """The tokens that a reference reply is trained as, end token included."""

    tokens: tuple[int, ...]
    replaced: int = 0
    """How many of the prompt's last tokens the template drops once the reply follows them."""


def replies(example: Example, *, several: bool) -> list[Message]:
    """The row's reference replies. With `several`, a list of texts gives one for each turn."""
    if several:
        for value in candidates(example.columns, "response", example.chosen).values():
            if isinstance(value, list | tuple) and value and all(type(x) is str for x in value):
                return [{"role": "assistant", "content": text} for text in value]
    return [example.response_message or {"role": "assistant", "content": example.response}]


def target(chat: ChatTokenizer, example: Example, reply: Message) -> Target:
    """Tokenize a reference reply: all that the chat template renders beyond the prompt."""
    if not chat.templated:
        _require_all_trained(chat, example, reply, reply["content"], ())
        return Target(chat.encode([reply["content"]])[0] + chat.end)
    if chat.settings.thinking is False and chat.template.renders_reasoning:
        reply = _without_reasoning(reply)
    prompt = chat.tokenized(example)
    answered = replace(example, messages=_answered(chat, example, reply, prompt))
    whole = chat.tokenized(answered, whole=True)
    shared = shared_length(prompt, whole)
    _require_same_prompt(chat, example, len(prompt) - shared)
    tokens = _ended(chat, whole[shared:], chat.call_end if reply.get("tool_calls") else chat.end)
    text = chat.source.decode(whole[max(shared - 1, 0) :], chat.source.special_tokens)
    _require_all_trained(chat, example, reply, text, prompt)
    return Target(tokens, len(prompt) - shared)


def text_of(chat: ChatTokenizer, reply: Message, tokens: Sequence[int]) -> str:
    """The text that rewards see for a target: its content, unless the template adds markup."""
    text, content = chat.parser.text(tokens), reply["content"]
    return content if text.strip() == chat.parser.text(chat.encode([content])[0]).strip() else text


def require_references(examples: Sequence[Example], needed_by: str) -> None:
    """Refuse a row that has no reference response. `needed_by` names the setting that needs one."""
    for example in examples:
        if not (example.response or example.response_message):
            raise InputError(
                f"{example.source}: {needed_by} needs a reference response in every row. "
                "Add a `response` column, or end the messages with the assistant's."
            )


def longest_reference(chat: ChatTokenizer, examples: Sequence[Example], needed_by: str) -> int:
    """The length of the longest prompt with its reference. Refuses a missing or overlong one."""
    require_references(examples, needed_by)
    longest = 0
    for example in examples:
        [prompt], [reply] = chat.prompts([example]), replies(example, several=False)
        tokens, replaced = target(chat, example, reply)
        length = len(prompt) - replaced + len(tokens)
        if chat.room_after((), length) < length:
            raise InputError(
                f"{example.source}: the prompt and the reference response have {length:,} tokens, "
                "more than the model's context. Shorten or remove the row."
            )
        longest = max(longest, length)
    return longest


def _answered(
    chat: ChatTokenizer, example: Example, reply: Message, prompt: Sequence[int]
) -> list[Message]:
    """The prompt's messages and the reply, which continues whatever the prompt has begun."""
    messages, content = example.messages, reply["content"]
    if messages[-1]["role"] == "assistant":
        *messages, begun = messages
        if not _repeats(content, begun["content"]):
            content = begun["content"] + content
        return [*messages, begun | reply | {"content": content}]
    opening = chat.parser.opened_reasoning(prompt[-8:])
    if opening and opening not in content and split_reply(content).reasoning:
        content = opening + content
    return [*messages, reply | {"content": content}]


def _repeats(response: str, prefill: str) -> bool:
    """Whether the response starts with the whole prefill. "12" does not repeat "1"."""
    seam = response[len(prefill) - 1 : len(prefill) + 1]
    return response.startswith(prefill) and not (len(seam) == 2 and seam.isalnum())


def _without_reasoning(reply: Message) -> Message:
    """The reply without its reasoning, for `data.thinking = false`."""
    kept = {key: value for key, value in reply.items() if key not in REASONING_KEYS}
    parts = split_reply(reply["content"])
    return kept | {"content": parts.content} if parts.reasoning and not parts.tool_calls else kept


def _ended(chat: ChatTokenizer, tokens: tuple[int, ...], end: tuple[int, ...]) -> tuple[int, ...]:
    """Cut a target at its end token, or add `end`: a reply must teach the model to stop."""
    ends = [index for index, token in enumerate(tokens) if token in chat.source.end_tokens]
    if ends and chat.closing_ends:
        # Count from the end, since the reply's own text may spell an end token.
        return tokens[: ends[-chat.closing_ends :][0] + 1]
    return tokens if ends and ends[-1] == len(tokens) - 1 else tokens + end


def _require_same_prompt(chat: ChatTokenizer, example: Example, replaced: int) -> None:
    """Refuse a template that rewrites the prompt's messages once a reply follows them.

    A template may drop the end of its generation prompt, such as `<think>`.
    """
    [after_messages] = chat.encode([chat.template.generation_prompt + prefill(example.messages)])
    if replaced > len(after_messages) + 1:
        raise InputError(
            f"{example.source}: the chat template writes this prompt differently once a reply "
            "follows it, so the reply cannot be trained as it would be sampled. Set "
            "data.chat_template to one that only appends."
        )


def _require_all_trained(
    chat: ChatTokenizer, example: Example, reply: Message, text: str, prompt: Sequence[int]
) -> None:
    """Refuse a reply whose tool calls or reasoning the template drops.

    `text` is the reply as it will be trained, and `prompt` is the tokens before it.
    """

    def lost(part: str) -> bool:
        return "".join(chat.source.decode(chat.encode([part])[0]).split()) not in shown

    def refuse(what: str, fix: str) -> None:
        raise InputError(
            f"{example.source}: the chat template leaves out the {what} of the reference reply, "
            f"so it would not be trained. Set data.chat_template to one that keeps it, or {fix}."
        )

    shown = "".join(chat.source.decode(chat.encode([text])[0]).split())
    called = [call.get("function", call).get("name", "") for call in reply.get("tool_calls", ())]
    if any(map(lost, called)):
        refuse("tool call", "write the call in the reply's content")
    if len(called) > 1 and not chat.template.takes_parallel_calls:
        refuse("second tool call", "give each call a reply of its own")
    inline, apart = split_reply(reply["content"]).reasoning, reasoning_of(reply)
    if chat.settings.thinking is False or not (inline or apart) or not lost(inline or apart):
        return
    if inline or chat.parser.opened_reasoning(prompt[-8:]):
        refuse("reasoning", "set data.thinking=false to train without it")
    warn(
        "reasoning",
        f"{example.source}: this model's chat template has no place for a reply's reasoning, so "
        "only the content is trained. To train the reasoning too, write it in the content.",
    )
