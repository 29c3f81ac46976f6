"""Models that stand in for a workload's own."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from covey.errors import InputError
from covey.models.fast import unsupported_reason

SIZES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen2.5-1.5B-Instruct": {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}
_END = "<|endoftext|>"


def save(sizes: dict[str, Any], texts: Iterable[str], folder: Path, device: torch.device) -> str:
    """A random model of a real size, for a machine that cannot download the real one.

    Its tokenizer is trained on `texts`, so that prompts have about their usual length. It seldom
    ends a reply, so its completions are longer than the real model's would be.
    """
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, sizes["vocab_size"], 2, False, [_END])
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(trained.to_str()),
        eos_token=_END,
        pad_token=_END,
        chat_template="{% for message in messages %}{{ message.content }}\n\n{% endfor %}",
    ).save_pretrained(folder)
    config = AutoConfig.for_model(**sizes, eos_token_id=trained.token_to_id(_END))
    torch.manual_seed(0)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return str(folder)


def on_general_path(model: str, folder: Path) -> str:
    """The same model, but the fast path does not know its activation by this other name."""
    shutil.copytree(model, folder)
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "hidden_act", None) == "silu":
        config.hidden_act = "swish"
        config.save_pretrained(folder)
    with torch.device("meta"):
        if not unsupported_reason(AutoModelForCausalLM.from_config(config), longest=1):
            raise InputError(f"Cannot keep {model} off the fast path.")
    return str(folder)
