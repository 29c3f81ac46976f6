"""However little memory there is, the results are the same."""

import asyncio
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from covey.engine.memory import MemoryBudget
from covey.engine.scheduler import Scheduler
from covey.types import Request, Sampling
from tests import engines, tiny
from tests.engines import sample, spy, trace

FAMILIES = [("llama", 4), ("qwen2", 0), ("gpt2", 4), ("gemma2", 0), ("bloom", 4)]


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


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_a_small_cache_samples_the_same(tiny_model, family):
    sampling = Sampling(temperature=1.5, repetition_penalty=1.2)
    asked = [
        Request((0, *range(5, 6 + seed // 5)), seed, 4 + seed % 7 * 3, 0, sampling, top_logprobs=3)
        for seed in range(25)
    ]
    tight = engines.build(tiny_model(family), memory=100_000 if family == "llama" else 200_000)
    assert 1 < tight.engine.budget.capacity.pages < 8
    roomy = sample(engines.build(tiny_model(family)).sampler, asked)
    for completion, expected in zip(sample(tight.sampler, asked), roomy, strict=True):
        assert completion.tokens == expected.tokens
        torch.testing.assert_close(
            completion.head.logprobs, expected.head.logprobs, atol=1e-4, rtol=0
        )


def long_replies(count, max_tokens, **fields):
    sampling = Sampling(temperature=1.5, repetition_penalty=1.1)
    return [
        Request((0, 5 + n // 4), n, max_tokens, 0, sampling, top_logprobs=3, **fields)
        for n in range(count)
    ]


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_preemption_changes_no_token(tiny_model, monkeypatch, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    asked, built = long_replies(8, 140, end_tokens=frozenset()), engines.build(tiny_model())
    expected = sample(built.sampler, asked)
    budget = built.engine.budget
    built.engine.budget = replace(budget, memory=budget.of_cache(12, 8))
    preempted = spy(monkeypatch, Scheduler, "_preempt")
    found = sample(built.engine.exact_sampler(), asked)
    assert len(preempted) > 2
    assert [result.tokens for result in found] == [result.tokens for result in expected]
    exact = built.engine.network.kernels.name == "native"
    for result, before in zip(found, expected, strict=True):
        torch.testing.assert_close(
            result.head.logprobs, before.head.logprobs, atol=0 if exact else 1e-4, rtol=0
        )


def test_releasing_the_cache_at_any_moment_spares_preempted_sequences(tiny_model, monkeypatch):
    asked, built = long_replies(2, 140, end_tokens=frozenset()), engines.build(tiny_model())
    expected = sample(built.sampler, asked)
    monkeypatch.setattr(MemoryBudget, "capacity", replace(built.engine.budget.capacity, pages=5))
    sampler, preempted = built.engine.exact_sampler(), spy(monkeypatch, Scheduler, "_preempt")

    async def sample_while_releasing():
        replies = asyncio.gather(*map(sampler.sample, asked))
        while not replies.done():
            sampler.release()
            await asyncio.sleep(0)
        return await replies

    found = asyncio.run(sample_while_releasing())
    assert preempted
    for result, before in zip(found, expected, strict=True):
        assert result.tokens == before.tokens
        torch.testing.assert_close(result.logprobs, before.logprobs, atol=1e-4, rtol=0)


class Allocations(TorchDispatchMode):
    """The most bytes that the tensors made under it have held at once, written to or not."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not function.is_view:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_memory_follows_the_tokens_and_not_max_tokens(tiny_model, monkeypatch, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    built, peaks = engines.build(tiny_model()), []
    for max_tokens in (128, 8192):
        sampler = built.engine.exact_sampler()
        with Allocations() as allocations:
            sample(sampler, long_replies(16, max_tokens, end_tokens=frozenset(range(10))))
        peaks.append(allocations.peak)
    assert 16 * 64 * built.engine.budget.footprint.cache < peaks[0] == peaks[1]


@pytest.mark.parametrize(
    ("family", "kernels", "options"),
    [
        ("llama", "auto", {}),
        ("llama", "plain", {}),
        ("qwen3", "plain", {}),
        ("qwen3", "auto", {"rank": 0, "dtype": "bfloat16"}),
        ("qwen3", "plain", {"rank": 0, "dtype": "bfloat16"}),
        ("gpt2", "auto", {}),
        ("gemma2", "auto", {}),
        ("gemma3_text", "plain", {}),
        ("phi3", "auto", {}),
        ("mixtral", "auto", {}),
        ("lfm2", "auto", {}),
        ("bloom", "auto", {}),
    ],
)
def test_the_footprint_covers_what_autograd_keeps(
    tiny_model, monkeypatch, family, kernels, options
):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    built, kept = engines.build(tiny_model(family, num_hidden_layers=8), **options), {}
    # Where a prompt is shared, it must cost nothing more for each of its completions.
    prompt = (7,) * 200 if family not in tiny.GENERAL_FAMILIES else ()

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
