"""The start-up probe finds what a short comparison would miss, and the fallback is still right."""

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers.models.bloom import modeling_bloom
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama

from covey.kernels.linear import LoraWeights
from covey.kernels.reference import Kernels
from covey.models.fast import projection
from tests import engines, tiny
from tests.models.test_families import FAMILIES
from tests.turns import assert_plain, first_turns, play

LLAMA4 = {"intermediate_size_mlp": 48, "moe_layers": [], "no_rope_layers": [1, 0]}
CHUNKED = LLAMA4 | {"attn_temperature_tuning": False, "attention_chunk_size": 40}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
FALLBACKS = {
    "chunks": ("llama4_text", CHUNKED, "neither causal nor a sliding window"),
    "temperature": ("llama4_text", LLAMA4 | {"floor_scale": 40}, "order of the tokens"),
    "alibi": ("bloom", {}, "attention is its own code"),
    "recurrent": ("mamba", {}, "attention interface"),
}


def assert_right(folder, built):
    assert_plain(folder, built, play(built.sampler, first_turns(1), turns=2))


def reason(built):
    facts = built.engine.describe()
    assert facts["path"] == "general"
    return facts["reason"]


@pytest.mark.parametrize("name", FALLBACKS)
def test_a_fallback_has_its_reason_and_is_right(tmp_path, name):
    family, config, why = FALLBACKS[name]
    built = engines.build(folder := tiny.save(tmp_path, family, **config), rank=0)
    assert why in reason(built)
    assert_right(folder, built)


def test_chunks_that_no_episode_fills_do_not_matter(tmp_path):
    folder = tiny.save(tmp_path, "llama4_text", **CHUNKED | {"attention_chunk_size": 128})
    built = engines.build(folder, longest=128)
    assert built.engine.describe()["path"] == "fast"
    assert_right(folder, built)


@pytest.mark.parametrize("family", ["mistral", "phimoe"])
def test_a_window_that_is_longer_than_the_probe(tmp_path, family):
    folder = tiny.save(tmp_path, family, sliding_window=25, num_local_experts=4)
    built = engines.build(folder, rank=0)
    assert built.engine.describe()["path"] == "fast"
    assert_right(folder, built)


def test_rotary_frequencies_that_change_with_the_length(tmp_path):
    folder = tiny.save(tmp_path, rope_parameters=DYNAMIC, max_position_embeddings=64)
    assert engines.build(folder, longest=64).engine.describe()["path"] == "fast"
    assert "rotary frequencies" in reason(engines.build(folder, longest=65))


def test_a_leak_between_tokens_that_bfloat16_would_hide(tiny_model, monkeypatch):
    forward = modeling_gemma3.Gemma3MLP.forward
    leaky = lambda self, x: forward(self, x) + 1e-3 * x.cumsum(1)  # noqa: E731
    monkeypatch.setattr(modeling_gemma3.Gemma3MLP, "forward", leaky)
    assert "mixes tokens" in reason(engines.build(tiny_model("gemma3_text"), dtype="bfloat16"))


def with_large_key_biases(folder):
    """Like Qwen2.5, it has attention scores that rounding queries and keys changes visibly."""
    model = tiny.model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 2500.0})
    for layer in model.model.layers:
        for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            linear.weight.data[2::4], linear.bias.data[2::4] = 0, 43
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("rank", [0, 4], ids=["all weights", "lora"])
def test_a_model_that_magnifies_rounding_stays_fused(tmp_path, rank):
    built = engines.build(with_large_key_biases(tmp_path), rank=rank, dtype="bfloat16")
    assert built.engine.describe()["fused"]


@pytest.mark.parametrize("rank", [0, 4], ids=["all weights", "lora"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_wrong_attention_does_not_pass_for_rounding(tmp_path, monkeypatch, family, rank):
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    attend = Kernels.attend
    monkeypatch.setattr(Kernels, "attend", lambda *args: -attend(*args))
    folder = tiny.save(tmp_path, family, **FAMILIES[family])
    assert "logits differ" in reason(engines.build(folder, rank=rank, dtype="bfloat16"))


@pytest.mark.parametrize("is_rounding", [True, False])
def test_only_a_real_fault_costs_the_general_path_its_cache(tiny_model, monkeypatch, is_rounding):
    forward = modeling_bloom.BloomGelu.forward

    def differs_on_one_token(self, x):
        differs = x.shape[1] == 1 and not (is_rounding and x.dtype == torch.float32)
        return forward(self, x) * (-5 if differs else 1)

    monkeypatch.setattr(modeling_bloom.BloomGelu, "forward", differs_on_one_token)
    built = engines.build(tiny_model("bloom"), dtype="bfloat16")
    assert built.engine.network.caches == is_rounding


def test_an_unknown_argument_to_attention(tiny_model, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    with_more = lambda *args, **kwargs: forward(*args, **kwargs, top_keys=2048)  # noqa: E731
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", with_more)
    assert "`top_keys`" in reason(engines.build(tiny_model()))


def test_a_fault_that_a_new_adapter_would_hide(tiny_model, monkeypatch):
    unscaled = lambda down, up, scale, start: LoraWeights(down, up, 1.0, start)  # noqa: E731
    monkeypatch.setattr(projection, "LoraWeights", unscaled)
    built = engines.build(tiny_model(), stir=False)
    assert "logits differ" in reason(built)
    assert not any(matrix.any() for name, matrix in built.parameters.items() if "lora_B" in name)
    assert_right(tiny_model(), built)


def test_a_llama_that_the_fused_block_does_not_match_runs_its_own_modules(tiny_model, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda *args: forward(*args) * 2)
    built = engines.build(tiny_model())
    assert (built.engine.describe()["path"], built.engine.describe()["fused"]) == ("fast", False)
    assert_right(tiny_model(), built)


def test_a_clamp_that_the_probes_tokens_do_not_reach_is_kept(tiny_model, monkeypatch):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=7))

    monkeypatch.setattr("transformers.models.olmo3.modeling_olmo3.Olmo3MLP.forward", clamped)
    built = engines.build(tiny_model("olmo3"), rank=0)
    for name, weight in built.parameters.items():
        weight.data *= 20 if "up_proj" in name else 1
    built.sampler.load(built.learner.weights(0))
    assert_right(tiny_model("olmo3"), built)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a cuda device")
def test_only_a_step_that_never_waits_is_a_graph(tmp_path):
    def graphs(family, **config):
        folder = tiny.save(tmp_path / family, family, head_dim=16, **config)
        return engines.build(folder, device="cuda").engine.network.graphs

    assert graphs("gemma3_text")
    # Its rotary embedding reads the largest position on the host.
    assert not graphs("granite", rope_parameters=DYNAMIC)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_vocabulary_of_a_few_tokens_is_probed_within_it(tmp_path, family):
    folder = tiny.save(tmp_path, family, vocab_size=7)
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate("^$ACGTN")}, []))
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="$").save_pretrained(folder)
    assert engines.build(folder).engine.describe()["path"] == "fast"
