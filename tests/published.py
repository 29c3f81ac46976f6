"""Tiny random checkpoints in the forms in which real ones are published."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForMultimodalLM

from tests import tiny

TEXT = tiny.SIZES | {"vocab_size": 56, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
PROCESSOR = {"image_processor_type": "AnImageProcessor", "size": 8}

_VIT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_SIGLIP = _VIT | {"image_size": 8, "patch_size": 4}
_QWEN_VIT = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 16,
}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_GEMMA4 = {
    "global_head_dim": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 56,
    "hidden_size_per_layer_input": 8,
    "pad_token_id": 55,
}
MULTIMODAL = {
    "gemma3": ({}, _SIGLIP, {"mm_tokens_per_image": 4}),
    "gemma4": (
        _GEMMA4,
        _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
        {"audio_config": _VIT | {"subsampling_conv_channels": [8, 8], "output_proj_dims": 16}},
    ),
    "mistral3": ({}, _SIGLIP | {"head_dim": 8}, {}),
    "qwen2_5_vl": (_MROPE, _QWEN_VIT, {}),
    "qwen3_vl": (_MROPE, _QWEN_VIT | {"deepstack_visual_indexes": []}, {}),
    "qwen3_5": (_DELTA_NET, _QWEN_VIT, {}),
    "qwen3_5_moe": (_DELTA_NET | _EXPERTS, _QWEN_VIT, {}),
}
"""By family: additions to the text config, the vision config, and the rest of the config."""


def multimodal(family):
    text, vision, rest = MULTIMODAL[family]
    config = AutoConfig.for_model(family, text_config=TEXT | text, vision_config=vision, **rest)
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def save(model, folder):
    """Save a model with the tiny tokenizer, and a multimodal one with a processor's file."""
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if model.config.get_text_config() is not model.config:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(folder)


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def is_tower(name):
    return any(word in name for word in ("vision", "visual", "audio", "multi_modal_projector"))
