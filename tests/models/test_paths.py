"""Which path a model takes, and that each gives what plain `transformers` gives."""

import asyncio

import pytest
import torch

from covey.engine import assembly
from covey.errors import InputError
from covey.kernels import hardware
from covey.kernels.native import FusedStep
from covey.kernels.reference import Kernels
from covey.models.fast.fused import FusedDecoder
from covey.types import Request
from tests import engines, tiny
from tests.engines import plain_logprobs, sample, spy, trace

ROPE = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
MODELS = {
    "biases": ("fast", "llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("fast", "llama", {"tie_word_embeddings": True, "pad_token_id": 5}),
    "wide heads": ("fast", "qwen3", {"head_dim": 16, "num_key_value_heads": 1}),
    "dropout": ("fast", "llama", {"attention_dropout": 0.5}),
    "llama3 rope": ("fast", "llama", {"rope_parameters": LLAMA3}),
    "yarn": ("fast", "qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "dynamic rope": ("fast", "llama", {"rope_parameters": ROPE | {"rope_type": "dynamic"}}),
    "gelu": ("fast", "llama", {"hidden_act": "gelu"}),
    "short window": ("fast", "mistral", {"sliding_window": 6}),
    "some windows": ("fast", "qwen2", WINDOW),
    "soft cap": ("fast", "gemma2", {"final_logit_softcapping": 2.0}),
    "scaled logits": ("fast", "granite", {"logits_scaling": 3.0}),
    "alibi": ("general", "bloom", {}),
    "experts": ("fast", "mixtral", {"num_local_experts": 4}),
    "recurrent": ("general", "mamba", {}),
}
REQUESTS = [Request((0, *range(5, 7 + 3 * (n // 2))), n, 6 + 2 * n, 0) for n in range(6)]


def assert_matches_plain(folder, built, *, logprobs=1e-4, gradient=1e-4):
    plain, parameters = engines.plain_twin(folder, built)
    completions = sample(built.sampler, REQUESTS)
    batch = [trace(r.prompt, c.tokens) for r, c in zip(REQUESTS, completions, strict=True)]
    built.learner.backward(batch, lambda index, scores: (index - 2) * scores.logprobs.sum())
    for index, (asked, completion) in enumerate(zip(batch, completions, strict=True)):
        expected = plain_logprobs(plain, asked.tokens, asked.mask).gather(1, asked.targets)[:, 0]
        torch.testing.assert_close(completion.logprobs, expected, atol=logprobs, rtol=0)
        ((index - 2) * expected.sum()).backward()
    expected = engines.gradient(parameters)
    assert (engines.gradient(built.parameters) - expected).norm() < gradient * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_unusual_models(tmp_path, name):
    path, family, config = MODELS[name]
    folder = tiny.save(tmp_path, family, **config)
    built = engines.build(folder, rank=0)
    assert built.engine.describe()["path"] == path
    assert_matches_plain(folder, built)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2", "gemma3_text", "bloom"])
def test_bfloat16_is_close_and_trains_float32_weights(tiny_model, family, rank):
    built = engines.build(tiny_model(family), rank=rank, dtype="bfloat16")
    assert {parameter.dtype for parameter in built.parameters.values()} == {torch.float32}
    assert built.engine.describe()["path"] == ("general" if family == "bloom" else "fast")
    assert_matches_plain(tiny_model(family), built, logprobs=0.06, gradient=0.05)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_int8_sampler_is_close_and_the_learner_exact(tiny_model, rank):
    built = engines.build(tiny_model(), rank=rank, precision="int8")
    assert_matches_plain(tiny_model(), built, logprobs=0.1)
    with pytest.raises(AssertionError):
        assert_matches_plain(tiny_model(), built, logprobs=1e-4, gradient=10)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_packed_weights_decode_in_one_call_a_step(tiny_model, monkeypatch, family):
    built = engines.build(tiny_model(family))
    if built.engine.describe()["kernels"] != "native":
        pytest.skip("needs a C compiler and an x86 CPU")
    steps = spy(monkeypatch, FusedStep, "__call__")
    [completion] = sample(built.sampler, REQUESTS[-1:])
    assert len(steps) == len(completion.tokens) - 1 > 0


def test_reference_kernels(tiny_model, monkeypatch):
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    built = engines.build(tiny_model("qwen3"))
    assert type(built.engine.network.kernels) is Kernels
    assert_matches_plain(tiny_model("qwen3"), built)


def test_with_hardly_any_memory(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "free_memory", lambda device: 0)
    monkeypatch.setattr(assembly, "_LEAST_MEMORY", 1)
    built = engines.build(tiny_model())
    assert built.engine.budget.capacity.running == built.engine.budget.logit_rows == 1
    assert_matches_plain(tiny_model(), built)
    assert "no memory to work in" in caplog.text


def test_a_general_model_whose_cache_and_logits_are_not_understood(tiny_model):
    built = engines.build(tiny_model("bloom"))
    assert built.engine.network.caches and built.engine.network.transform
    built.engine.network.caches, built.engine.network.transform = False, None
    assert_matches_plain(tiny_model("bloom"), built)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.06)])
def test_on_a_gpu(tiny_model, device, family, dtype, tolerance):
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs a {device} device")
    built = engines.build(tiny_model(family), device=device, dtype=dtype)
    assert_matches_plain(tiny_model(family), built, logprobs=tolerance, gradient=tolerance)


def test_each_distinct_token_is_computed_once(tiny_model, monkeypatch):
    built, computed, forward = engines.build(tiny_model()), [], FusedDecoder.embed

    def counting(self, tokens, *args, **kwargs):
        computed.append(len(tokens))
        return forward(self, tokens, *args, **kwargs)

    monkeypatch.setattr(FusedDecoder, "embed", counting)
    asked = [Request((first, *range(20, 39)), n, 3 + n, 0) for first in (3, 4) for n in range(8)]
    completions = sample(built.sampler, asked)
    assert sum(computed) == 2 * 20 + sum(len(c.tokens) - 1 for c in completions)
    computed.clear()
    batch = [trace(r.prompt, c.tokens) for r, c in zip(asked, completions, strict=True)]
    built.learner.backward(batch, lambda _, scores: scores.logprobs.sum())
    prefixes = {tuple(t.tokens[:end]) for t in batch for end in range(1, len(t.tokens))}
    assert sum(computed) == len(prefixes)


def test_concurrent_scores_are_one_pass_in_which_a_shared_prefix_counts_once(
    tiny_model, monkeypatch
):
    built, passes = engines.build(tiny_model()), spy(monkeypatch, FusedDecoder, "__call__")
    batch = [trace(tuple(range(20, 40)), [first, 7, 8]) for first in range(3, 11)]

    async def everything():
        calls = [built.sampler.score(asked.tokens, asked.mask, 1.0) for asked in batch]
        promptless = built.sampler.score([5, 6], [1, 1], 1.0)
        return await asyncio.gather(*calls, promptless, return_exceptions=True)

    *scores, refused = asyncio.run(everything())
    assert [len(tokens) for (tokens, *_), _ in passes] == [20 + 8 * 2]
    assert [result.shape for result in scores] == [(3,)] * 8 and isinstance(refused, ValueError)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_syncing_an_adapter_100_times_leaves_the_base_as_it_was(tiny_model, family, dtype):
    built, batch = engines.build(tiny_model(family), dtype=dtype), [trace((0, 5), range(3, 40))]

    def base():
        [scores] = built.learner.logprobs(batch, reference=True)
        frozen = [p for p in built.engine.model.parameters() if not p.requires_grad]
        return engines.flat([scores.logprobs, *frozen])

    before = base()
    for version in range(1, 101):
        for parameter in built.parameters.values():
            parameter.data *= 1.01
        built.sampler.load(built.learner.weights(version))
        sample(built.sampler, [Request((0, 5), 0, 1, version)])
    assert torch.equal(base(), before)


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    with pytest.raises(InputError, match="later tokens"):
        engines.build(tiny.save(tmp_path, "bert", hidden_size=32, initializer_range=0.5), rank=0)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_huge_attention_scores_keep_their_differences_in_bfloat16(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    model = tiny.model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            # In a channel that hardly rotates, this adds the same to every score.
            projection.weight.data[3::8], projection.bias.data[3::8] = 0, 128
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    built = engines.build(str(tmp_path), stir=False, dtype="bfloat16")
    assert built.engine.describe()["fused"]
    for request, completion in zip(REQUESTS, sample(built.sampler, REQUESTS), strict=True):
        asked = trace(request.prompt, completion.tokens)
        expected = plain_logprobs(model, asked.tokens, asked.mask).gather(1, asked.targets)[:, 0]
        torch.testing.assert_close(completion.logprobs, expected, atol=0.06, rtol=0)
