"""Every family takes the fast path, and gives what plain `transformers` and autograd give."""

import pytest
import torch

from covey.engine.memory import MemoryBudget
from covey.models.fast.fused import FusedDecoder
from covey.models.fast.modules import ModuleDecoder
from tests import engines, tiny
from tests.engines import plain_logprobs, spy
from tests.turns import distinct_tokens, first_turns, play, train_sequence

WINDOW = {"sliding_window": 6}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
GROUPED_EXPERTS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 56,
    "hidden_size_per_layer_input": 8,
}

# By `transformers`' model type, what its config needs beyond `tiny.SIZES`. `+` names a variant.
FAMILIES = {
    "llama": {},
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": ALTERNATING,
    "gemma4_text": GEMMA4,
    "olmo3": ALTERNATING,
    "phi3": WINDOW,
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "residual_multiplier": 0.7},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "cohere2": ALTERNATING,
    "glm4": {},
    "starcoder2": WINDOW,
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    # Its router holds a linear layer.
    "gemma4_text+experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 16},
    # Its experts have no gate, and work in a narrower space than the hidden states.
    "nemotron_h+experts": GROUPED_EXPERTS
    | {
        "layers_block_type": ["full_attention", "moe"],
        "moe_shared_expert_intermediate_size": 16,
        "moe_latent_size": 24,
    },
    "glm4_moe": GROUPED_EXPERTS,
    "deepseek_v3": GROUPED_EXPERTS | LATENT_ATTENTION | {"first_k_dense_replace": 1},
    **tiny.HYBRIDS,
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    family = request.param
    return tiny.save(tmp_path_factory.mktemp(family), family.partition("+")[0], **FAMILIES[family])


@pytest.mark.parametrize("rank", [0, 4], ids=["all weights", "lora"])
def test_a_step_of_three_turns(folder, rank, monkeypatch):
    built = engines.build(folder, rank=rank)
    facts = built.engine.describe()
    assert (facts["path"], facts["reason"]) == ("fast", None)
    decoder = (FusedDecoder, "embed") if facts["fused"] else (ModuleDecoder, "__call__")
    passes = spy(monkeypatch, *decoder)

    def tokens_computed():
        count = sum(len(tokens) for (tokens, *_), _ in passes)
        passes.clear()
        return count

    episodes = play(built.sampler, first_turns(2), turns=3, longest=5)
    # No padding, and each prompt once. The two prompts share their first token.
    assert tokens_computed() == distinct_tokens(episodes) - 1

    batch = list(map(train_sequence, episodes))
    plain, parameters = engines.plain_twin(folder, built)
    for index, (whole, turns) in enumerate(zip(batch, episodes, strict=True)):
        expected = plain_logprobs(plain, whole.tokens, whole.mask).gather(1, whole.targets)[:, 0]
        sampled = torch.cat([completion.logprobs for _, completion in turns])
        torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
        ((index - 1.5) * expected.sum()).backward()
    expected = engines.gradient(parameters)

    def assert_gradient():
        for parameter in built.parameters.values():
            parameter.grad = None
        built.learner.backward(batch, lambda index, scores: (index - 1.5) * scores.logprobs.sum())
        assert (engines.gradient(built.parameters) - expected).norm() < 1e-3 * expected.norm()

    assert_gradient()
    prefixes = {tuple(s.tokens[:end]) for s in batch for end in range(1, len(s.tokens))}
    assert tokens_computed() == len(prefixes)

    monkeypatch.setattr(MemoryBudget, "token_limit", lambda _, recompute: 1000 if recompute else 1)
    assert_gradient()
    assert all(options.get("recompute", facts["fused"]) for _, options in passes)
