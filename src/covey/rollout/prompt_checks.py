"""Refuse rows whose prompt the chat template would garble, or show only in part."""

import re
from collections.abc import Sequence

from covey.config.data import DataSettings
from covey.engine.source import ModelSource
from covey.errors import InputError
from covey.rollout.template import CALLED, REPLY, SEEN, ChatTemplate
from covey.types import Example, Message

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
