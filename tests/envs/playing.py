"""Play episodes with given replies, under a byte-level tokenizer and templates of several kinds."""

import asyncio
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from covey import data
from covey.config import load
from covey.data.prompts import apply_templates
from covey.models.source import ModelSource
from covey.rollout.tokenization import ChatTokenizer
from covey.runtime.notices import warning_once
from covey.training import components
from covey.types import Completion

START, END = "<|im_start|>", "<|im_end|>"
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<result>", "</result>"]
_NEXT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    + _NEXT
)
AGENT = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<result>{{ m.content }}</result>"
    "{% elif m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}" + _NEXT
)
"""It has tools, and drops the reasoning of earlier replies."""
ROW = {"prompt": "Q", "answer": "7"}


@cache
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    built = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END, additional_special_tokens=[START]
    )
    built.add_tokens(ADDED)
    return built


def source(context=4096, custom=None):
    custom = custom or tokenizer()
    config = LlamaConfig(vocab_size=len(custom), max_position_embeddings=context)
    return ModelSource("bytes", (), config, custom, frozenset([custom.eos_token_id]))


def encode(text):
    return tokenizer().encode(text, add_special_tokens=False)


def decode(tokens):
    return tokenizer().decode(tokens, clean_up_tokenization_spaces=False)


def controls(tokens):
    added = tokenizer().added_tokens_decoder
    return [added[token].content for token in tokens if token in added]


class Script:
    """A sampler that says each reply in turn, and then the last one again."""

    def __init__(self, *replies):
        self.replies = replies
        self.requests = []

    async def sample(self, request):
        self.requests.append(request)
        later = (
            decode(request.prompt[request.shared_prefix_len :]) if request.shared_prefix_len else ""
        )
        reply = self.replies[min(later.count(f"{START}assistant"), len(self.replies) - 1)]
        whole = encode(reply if reply.endswith(request.stop) else reply + END)
        tokens = whole[: request.max_tokens]
        await asyncio.sleep(0)
        logprobs = -torch.tensor(tokens) / 100
        return Completion(tokens, logprobs, None, None, "stop" if tokens == whole else "length", 0)


def player(template=CHATML, size=1, context=4096, **settings):
    settings["data"] = {"chat_template": template, **settings.get("data", {})}
    settings = load(settings={"model": "bytes", **settings})
    return components.episode_generator(
        settings, ChatTokenizer(source(context), settings.data), size, 1.0
    )


def examples(*rows):
    return data.load(list(rows) or [ROW], "data.train", needs_prompt=False)


def play(script, *rows, **settings):
    """Every episode, group after group."""
    script = Script(script) if isinstance(script, str) else script
    with warning_once():
        playing = player(**settings)
        rows = apply_templates(examples(*rows), playing.chat.settings)
        groups = asyncio.run(playing.generate(script, rows, 0, (0,)))
    return [episode for group in groups for episode in group.episodes]


def user(text):
    return {"role": "user", "content": text}
