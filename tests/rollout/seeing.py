"""Tokenize and play with the tiny vision-language models' processors, and no weights."""

from functools import cache

import torch

from covey.config.sections import DataSettings
from covey.models.source import ModelSource
from covey.rollout.tokenization import ChatTokenizer
from covey.types import Completion
from tests import tiny_vision


@cache
def _config(family):
    config = tiny_vision.model(family).config
    config.text_config.max_position_embeddings = 4096
    return config


def source_for(family, options=None, added=()):
    processor = tiny_vision.processor(family, **options or {})
    processor.images_kwargs = getattr(processor, "images_kwargs", {}) | (options or {})
    tokenizer = processor.tokenizer
    tokenizer.add_tokens(list(added))
    ends = frozenset([tokenizer.eos_token_id])
    return ModelSource(family, (), _config(family), tokenizer, ends, given_processor=processor)


def chat_for(family, options=None, added=(), **settings):
    return ChatTokenizer(source_for(family, options, added), DataSettings(**settings))


def parts(*items):
    return [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image", "image": item}
        for item in items
    ]


def user(*items):
    is_text = len(items) == 1 and isinstance(items[0], str)
    return {"role": "user", "content": items[0] if is_text else parts(*items)}


def expected(chat, messages, **options):
    """The tokens that the processor itself makes of these messages."""

    def opened(content):
        if isinstance(content, str):
            return parts(content)
        return parts(
            *(part["text"] if "text" in part else part["image"].open() for part in content)
        )

    conversation = [message | {"content": opened(message["content"])} for message in messages]
    [tokens] = chat.source.processor.apply_chat_template(conversation, tokenize=True, **options)
    return list(tokens)


def placeholders(chat, tokens):
    return [at for at, token in enumerate(tokens) if token == chat.source.config.image_token_id]


class Says:
    """A sampler that says each reply in turn, and then the last one again."""

    def __init__(self, chat, *replies):
        self.replies = [
            [*ids, chat.source.tokenizer.eos_token_id] for ids in chat.encode(list(replies))
        ]
        self.requests = []

    async def sample(self, request):
        tokens = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        return Completion(tokens, torch.zeros(len(tokens)), None, None, "stop", 0)
