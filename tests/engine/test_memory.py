"""However little memory there is, the results are the same."""

from dataclasses import replace

import pytest
import torch

from covey.engine.memory import Footprint, MemoryBudget
from covey.types import Request, Sampling
from tests import engines, tiny
from tests.engines import sample, spy, trace

FAMILIES = [("llama", 4), ("qwen2", 0), ("gpt2", 4), ("gemma2", 0)]


def episodes(sampling=None):
    generator = torch.Generator().manual_seed(0)
    lengths = [30, 3, 12, 7, 21, 2, 9, 16]
    completions = [torch.randint(3, 50, [n], generator=generator).tolist() for n in lengths]
    return [trace((0, 5, 6, 7, 2), completion, sampling) for completion in completions]


def gradient(built, sampling=None):
    built.learner.backward(episodes(sampling), lambda i, scores: (i - 3) * scores.logprobs.mean())
    return engines.gradient(built.parameters)


@pytest.mark.parametrize(("family", "rank"), FAMILIES)
@pytest.mark.parametrize("tokens", [52, 20])
@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_micro_batches_and_recomputing_leave_the_gradient_alone(
    tiny_model, monkeypatch, family, rank, tokens, kernels
):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    roomy = engines.build(tiny_model(family), rank=rank)
    expected = gradient(roomy)
    memory = tokens * roomy.engine.budget.footprint.activations
    tight = engines.build(tiny_model(family), rank=rank, memory=memory)
    calls = spy(monkeypatch, type(tight.engine.network.bind(tight.parameters)), "hidden_states")
    binds = spy(monkeypatch, type(tight.engine.network), "bind")
    assert (gradient(tight) - expected).norm() < 1e-5 * expected.norm()
    assert len(calls) >= 3
    assert len(binds) == 1
    assert {options["recompute"] for _, options in calls} == {tokens == 20}


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(top_k=20, repetition_penalty=1.3)])
@pytest.mark.parametrize(("family", "rank"), FAMILIES)
def test_the_output_layer_sees_a_few_rows_at_a_time(
    tiny_model, monkeypatch, family, rank, sampling
):
    expected = gradient(engines.build(tiny_model(family), rank=rank), sampling)
    monkeypatch.setattr(MemoryBudget, "logit_rows", 8)
    built = engines.build(tiny_model(family), rank=rank)
    calls = spy(monkeypatch, type(built.engine.network.bind(built.parameters)), "logits")
    assert (gradient(built, sampling) - expected).norm() < 1e-5 * expected.norm()
    assert {hidden_states.shape[1] for (hidden_states,), _ in calls} == {32}
    assert max(len(hidden_states) for (hidden_states,), _ in calls) == 8


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_small_cache_samples_the_same(tiny_model, family):
    sampling = Sampling(temperature=1.5, repetition_penalty=1.2)
    asked = [
        Request((0, *range(5, 6 + seed // 5)), seed, 4 + seed % 7 * 3, 0, sampling, top_logprobs=3)
        for seed in range(25)
    ]
    tight = engines.build(tiny_model(family), memory=40_000 if family == "llama" else 200_000)
    assert 1 < tight.engine.budget.capacity(asked).seqs < 5
    roomy = sample(engines.build(tiny_model(family)).sampler, asked)
    for completion, expected in zip(sample(tight.sampler, asked), roomy, strict=True):
        assert completion.tokens == expected.tokens
        torch.testing.assert_close(
            completion.head.logprobs, expected.head.logprobs, atol=1e-4, rtol=0
        )


def test_the_cache_stays_within_memory_however_many_wait():
    budget = MemoryBudget(
        10**6, Footprint(cache=100, activations=1, recomputed=1, logits=10), False
    )
    request = Request((1,) * 200, 0, 300, 0)
    for count in (1, 64, 6400):
        fit = budget.capacity([replace(request, prompt=(n // 8,) * 200) for n in range(count)])
        assert (fit.prompts * 200 + fit.seqs * 300) * 100 <= 10**6
    assert fit.seqs > 16


def test_the_general_path_counts_a_copy_of_the_prompt_for_each_row(tiny_model):
    budget = replace(engines.build(tiny_model("gpt2")).engine.budget, memory=4 * 10**6)
    fit = budget.capacity([Request((n // 16,) * 200, n, 8, 0) for n in range(128)])
    assert 0 < fit.seqs * 208 * budget.footprint.cache <= budget.memory


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        ("llama", "auto"),
        ("llama", "plain"),
        ("qwen3", "plain"),
        ("gpt2", "auto"),
        ("gemma2", "auto"),
    ],
)
def test_the_footprint_covers_what_autograd_keeps(tiny_model, monkeypatch, family, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    built, kept = engines.build(tiny_model(family, num_hidden_layers=8)), {}
    # Where a prompt is shared, it must cost nothing more for each of its completions.
    prompt = (7,) * 200 if family in tiny.FAST_FAMILIES else ()

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def bytes_for(count):
        kept.clear()
        policy = built.engine.network.bind(built.parameters)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            policy.hidden_states([(*prompt, first, *range(15)) for first in range(count)])
        return sum(storage.nbytes() for storage in kept.values())

    per_token = (bytes_for(8) - bytes_for(4)) / (4 * 16)
    assert per_token < built.engine.budget.footprint.activations < 4 * per_token
