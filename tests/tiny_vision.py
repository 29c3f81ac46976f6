"""Tiny random vision-language models, with a tokenizer, a chat template and a processor each.

`save(folder, family)` writes one in the form in which real ones are published. `plain_inputs` makes
a prompt with `transformers` alone, to compare covey with.
"""

import json
import random
import string
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

from tests import tiny

_VOCABULARY = 104
_TEXT = tiny.SIZES | {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
_SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_QWEN_VIT = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 16,
}
# With so small a base, each of the three axes turns far enough to matter.
_MROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
_NORMALIZE = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


class Family(NamedTuple):
    config: dict[str, Any]
    tokens: dict[str, str]
    """The special tokens by the tokenizer's name for them. `config` gets each one's `_id`."""
    image: str
    """What the chat template writes for an image."""
    image_processor: str
    preprocessor: dict[str, Any]
    processor: dict[str, Any]


def _qwen(processor, text, vision):
    tokens = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    text = _TEXT | {"rope_parameters": _MROPE, "pad_token_id": None} | text
    return Family(
        {"text_config": text, "vision_config": _QWEN_VIT | vision},
        tokens,
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen2VLImageProcessor",
        {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 256}},
        {"processor_class": processor},
    )


_FAMILIES = {
    # SmolVLM is published as an Idefics3 model.
    "smolvlm": Family(
        {
            "model_type": "idefics3",
            "text_config": _TEXT | {"model_type": "llama", "pad_token_id": 1},
            "vision_config": _SIGLIP,
            "scale_factor": 2,
            "pad_token_id": 1,
        },
        {"image_token": "<image>"},
        "<image>",
        "Idefics3ImageProcessor",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    ),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VLProcessor", {}, {"window_size": 8, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen("Qwen3VLProcessor", {}, {"deepstack_visual_indexes": [0, 1]}),
    "qwen3_5": _qwen(
        "Qwen3VLProcessor",
        tiny.HYBRIDS["qwen3_5_text"]
        | {"head_dim": 16, "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}},
        {},
    ),
    "gemma3": Family(
        {
            "text_config": _TEXT
            | {
                "pad_token_id": None,
                "sliding_window": 6,
                "layer_types": ["sliding_attention", "full_attention"],
                "query_pre_attn_scalar": 8,
            },
            "vision_config": _SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
        {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "<start_of_image>",
        "Gemma3ImageProcessor",
        {"size": {"height": 16, "width": 16}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    ),
}
FAMILIES = list(_FAMILIES)
_SMOLVLM_TOKENS = [
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]


def chat_template(family):
    """As `tiny.CHAT_TEMPLATE`, for a message whose content is a string or a list of parts."""
    return (
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '" + _FAMILIES[family].image + "' }}"
        "{% endfor %}{% endif %}<turn>{% endfor %}"
    )


def tokenizer(family):
    """One token per character, and the family's special tokens."""
    pieces = [tiny.BEGIN, tiny.END, tiny.TURN, *string.ascii_letters, *string.digits]
    pieces += "ĠĊ+-*=?.,:<>/_|"  # The first two are a space and a newline, as bytes.
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=tiny.BEGIN,
        eos_token=tiny.END,
        pad_token=tiny.END,
        additional_special_tokens=[tiny.TURN, *(_SMOLVLM_TOKENS if family == "smolvlm" else ())],
        chat_template=chat_template(family),
        **_FAMILIES[family].tokens,
    )


def model(family, **text):
    """`text` overrides the text decoder's config."""
    ids = tokenizer(family).convert_tokens_to_ids
    settings = {"model_type": family} | json.loads(json.dumps(_FAMILIES[family].config))
    settings |= {f"{name}_id": ids(token) for name, token in _FAMILIES[family].tokens.items()}
    settings["text_config"] |= text
    torch.manual_seed(0)
    built = AutoModelForMultimodalLM.from_config(AutoConfig.for_model(**settings))
    with torch.no_grad():  # As in `tiny.model`.
        for name, parameter in built.named_parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
            if name.endswith("A_log"):
                parameter.sub_(4)
    return built.eval()


def save(folder, family="smolvlm", **text):
    model(family, **text).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    files = _FAMILIES[family]
    names = {
        "image_processor_type": files.image_processor,
        "processor_class": files.processor["processor_class"],
    }
    preprocessor = names | _NORMALIZE | files.preprocessor
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessor))
    Path(folder, "processor_config.json").write_text(json.dumps(files.processor))
    return str(folder)


def picture(seed, size=(24, 16)):
    """A PIL image of random pixels. `size` is its width and height."""
    return PIL.Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def processor(family, **options):
    """The family's own processor, less the part for videos, which would need torchvision."""
    files = _FAMILIES[family]
    arguments = dict(files.processor)

    class ForImages(getattr(transformers, arguments.pop("processor_class"))):
        def check_argument_for_proper_class(self, *_):
            pass

    pillow_class = getattr(transformers, f"{files.image_processor}Pil")
    image_processor = pillow_class(**_NORMALIZE | files.preprocessor | options)
    template = chat_template(family)
    return ForImages(image_processor, tokenizer(family), chat_template=template, **arguments)


def plain_inputs(family, parts, **options):
    """The model's arguments for strings and PIL images in a row, with no chat template."""
    text = "".join(part if isinstance(part, str) else _FAMILIES[family].image for part in parts)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(family, **options)(
        text=[text], images=[images] if images else None, return_tensors="pt"
    )
