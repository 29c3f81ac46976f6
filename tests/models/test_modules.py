"""A model's own modules on covey's kernels: policies, their weights, and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from covey.kernels.reference import Kernels
from covey.models.fast.projection import Projection
from covey.types import Request
from tests import engines, runs, tiny
from tests.engine.test_memory import Allocations
from tests.engines import sample, spy, trace
from tests.models.test_families import FAMILIES

SEQUENCES = [(0, 5, 6, 7, 8), (0, 5, 9, 3)]


def logits(policy, **options):
    return policy.logits(policy.hidden_states(SEQUENCES, **options)[0])


def scaled(tensors, factor):
    return {name: (tensor * factor).detach() for name, tensor in tensors.items()}


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "gpt_oss", "olmo3"])
def test_overwriting_a_policys_weights_makes_it_another(tmp_path, monkeypatch, family, rank):
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    folder = tiny.save(tmp_path, family, **FAMILIES[family])
    built = engines.build(folder, rank=rank, dtype="bfloat16")
    assert built.engine.describe()["path"] == "fast"
    with torch.no_grad():
        old, new = (built.engine.network.bind(scaled(built.parameters, f)) for f in (1, 1.5))
        assert not torch.equal(logits(old), logits(new))
        for stale, fresh in zip(old.weights(), new.weights(), strict=True):
            stale.copy_(fresh)
        assert torch.equal(logits(old), logits(new))


def test_policies_run_on_two_threads_and_recompute_on_a_third(tiny_model):
    built = engines.build(tiny_model("gemma3_text"), rank=0)
    learner, sampler = map(
        built.engine.network.bind, (built.parameters, scaled(built.parameters, 2))
    )
    weights = list(built.parameters.values())
    expected = torch.autograd.grad(logits(learner).sum(), weights), logits(sampler)
    with ThreadPoolExecutor(2) as threads:
        sampled = threads.submit(lambda: [logits(sampler) for _ in range(20)])
        for _ in range(5):
            loss = logits(learner, recompute=True).sum()
            gradients = threads.submit(torch.autograd.grad, loss, weights).result()
            torch.testing.assert_close(gradients, expected[0])
    assert all(torch.equal(each, expected[1]) for each in sampled.result())


def test_frozen_weights_keep_their_names_and_are_held_once(tiny_model, monkeypatch):
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    built = engines.build(tiny_model("gemma3_text"))
    plain, _ = engines.plain_twin(tiny_model("gemma3_text"), built)
    model = built.engine.model.get_base_model()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    of_model = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    bound = built.engine.network.bind(built.parameters).weights()
    frozen = {weight.untyped_storage().data_ptr() for weight in bound if not weight.requires_grad}
    assert len(frozen) == 2 * 4 + 1 and frozen <= of_model


def test_a_layer_takes_few_kernel_calls(tiny_model, monkeypatch):
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    built = engines.build(tiny_model("smollm3"))
    calls = [spy(monkeypatch, Kernels, name) for name in ("rms_norm", "swiglu", "apply_rope")]
    products = spy(monkeypatch, Projection, "bind")
    logits(built.engine.network.bind(built.parameters))
    assert [len(each) for each in (*calls, products)] == [2 * 2 + 1, 2, 2, 2 * 4 + 1]


def test_one_long_prompt_among_short_ones_costs_a_gemma_what_it_costs_a_llama(tiny_model):
    prompts = [tuple(3 + n % 50 for n in range(8000)), *[(0, 3 + n, 4) for n in range(31)]]

    def peak(family):
        folder = tiny_model(family, max_position_embeddings=8192, sliding_window=512)
        built = engines.build(folder, longest=8192)
        with Allocations() as allocations:
            completions = sample(built.sampler, [Request(prompt, 0, 2, 0) for prompt in prompts])
            batch = [trace(p, c.tokens) for p, c in zip(prompts, completions, strict=True)]
            built.learner.backward(batch, lambda _, scores: scores.logprobs.sum())
        return allocations.peak

    assert peak("gemma3_text") < 2 * peak("llama")


def test_gemma_4_trains(tmp_path):
    folder = tiny.save(tmp_path / "model", "gemma4_text", **FAMILIES["gemma4_text"])
    run = runs.train(folder, tmp_path / "run", steps=1)
    assert runs.record(run)["engine"]["path"] == "fast"
    assert run.metrics[0]["gap/abs_max"] < 1e-3
