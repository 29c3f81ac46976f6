"""Real, tiny, randomly initialised models, with a tokenizer that needs no download."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BEGIN, END, TURN = "<s>", "</s>", "<turn>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}<turn>{% endfor %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
FAST_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma2"]
GENERAL_FAMILIES = ["bloom"]
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET_MOE = _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET
    | {"num_hidden_layers": 3, "layer_types": [*_DELTA_NET["layer_types"], "linear_attention"]},
    "qwen3_5_moe_text": _DELTA_NET_MOE,
    "qwen3_next": _DELTA_NET_MOE,
    "olmo_hybrid": _DELTA_NET,
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "lfm2_moe": _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
        "time_step_limit": (0.005, 10.0),
    },
    "granitemoehybrid": _MAMBA2
    | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 16},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 32},
}
"""By model type, what the config of a model with recurrent layers needs beyond `SIZES`."""


def tokenizer():
    """One token per character, and "ab". It adds a begin token, and pads with the end token."""
    pieces = [BEGIN, END, TURN, *string.ascii_lowercase, *string.digits, *" +-*=?.<>/", "ab"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(f"{BEGIN} $A", special_tokens=[(BEGIN, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=BEGIN,
        eos_token=END,
        pad_token=END,
        additional_special_tokens=[TURN],
        chat_template=CHAT_TEMPLATE,
    )


def model(family="llama", **overrides):
    """Its vocabulary is wider than the tokenizer's, as real models' often are."""
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
    settings = {"vocab_size": 56, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    settings |= sizes if family == "gpt2" else SIZES
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))
    with torch.no_grad():
        # At their usual start, biases are 0, norms 1 and attention uniform, which hides faults.
        for name, parameter in built.named_parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
            if name.endswith("A_log"):  # A recurrent state would be forgotten within a token.
                parameter.sub_(4)
    return built.eval()


def save(folder, family="llama", **overrides):
    model(family, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
