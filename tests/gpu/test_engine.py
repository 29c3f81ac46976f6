"""The sampler and the learner on the GPU give what plain `transformers` gives on the CPU."""

import gc
from dataclasses import replace

import pytest
import torch

from covey.engine.scheduler import Scheduler
from covey.kernels import hardware
from covey.kernels.cuda_graphs import CudaGraphs
from covey.kernels.triton.checks import Checks
from covey.kernels.triton.cutoff import MAX_TOP
from covey.types import Request, Sampling
from tests import engines, tiny
from tests.engines import plain_logprobs, sample, spy, trace
from tests.models.test_paths import assert_matches_plain
from tests.turns import assert_plain, first_turns, play

pytestmark = [pytest.mark.backends, pytest.mark.usefixtures("gpu")]

ENDLESS = {"end_tokens": frozenset()}


def build(folder, graphs=True, **options):
    built = engines.build(folder, device="cuda", **options)
    facts = built.engine.describe()
    assert (facts["path"], facts["reason"]) == ("fast", None)
    assert facts["cuda_graphs"] == graphs  # A fallback would give the same numbers.
    return built


def assert_sampled_by_the_learners_weights(folder, built, requests, atol=1e-4):
    """Returns the completions, as sequences to learn from."""
    plain, _ = engines.plain_twin(folder, built)
    batch = []
    for request, completion in zip(requests, sample(built.sampler, requests), strict=True):
        batch.append(seq := trace(request.prompt, completion.tokens))
        expected = plain_logprobs(plain, seq.tokens, seq.mask).gather(1, seq.targets)[:, 0]
        torch.testing.assert_close(completion.logprobs, expected, atol=atol, rtol=0)
    return batch


def update(built, batch, lr, version):
    built.learner.backward(batch, lambda index, scores: scores.logprobs.sum())
    built.learner.step(lr)
    built.sampler.load(weights := built.learner.weights(version))
    return weights


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.06)])
def test_samples_and_gradients_are_those_of_plain_autograd(tiny_model, rank, dtype, error):
    built = build(tiny_model("qwen3"), rank=rank, dtype=dtype)
    assert_matches_plain(tiny_model("qwen3"), built, logprobs=error, gradient=error)
    assert built.engine.describe()["kernels"] == "Triton"


@pytest.mark.parametrize("variable", ["COVEY_KERNELS=plain", "COVEY_CUDA_GRAPHS=0"])
def test_the_fallbacks_are_right_too(tiny_model, monkeypatch, variable):
    monkeypatch.setenv(*variable.split("="))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert_matches_plain(tiny_model(), build(tiny_model(), graphs=False))


def test_kernels_that_fail_their_checks_after_start_up_are_replaced(tiny_model, monkeypatch):
    """The batch has graphs by then, so the references get padded rows, and cannot be captured."""
    built = build(tiny_model())
    sample(built.sampler, [Request((0, 5), 0, 1, 0)])
    monkeypatch.setattr(Checks, "passes", lambda *_: False)
    monkeypatch.setattr(Checks, "failed", ["all"])
    assert_matches_plain(tiny_model(), built)


def test_a_capture_starts_with_no_cached_memory_and_collects_no_garbage(monkeypatch):
    events, device = [], hardware.choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))

    def double(x):
        events.append((torch.cuda.is_current_stream_capturing(), gc.isenabled()))
        return 2 * x

    assert CudaGraphs(device, lambda: True).run("double", double, torch.ones(1)).item() == 2
    assert events == [(False, True), "emptied", (True, False)]
    assert gc.isenabled()


def test_the_int8_sampler_is_close(tiny_model):
    assert_matches_plain(tiny_model(), build(tiny_model(), precision="int8"), logprobs=0.1)


def test_the_real_kernels_graphs_outlast_an_update_and_a_released_cache(
    tiny_model, gpu, monkeypatch
):
    if gpu:
        gpu.triton = "interpreted"
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = tiny_model("qwen3", **sizes)
    built = build(folder, dtype="bfloat16")
    first = [Request((0, 5, 6), seed, 3, 0, **ENDLESS) for seed in range(2)]
    batch = assert_sampled_by_the_learners_weights(folder, built, first, atol=0.06)
    before = torch.cat([scores.logprobs for scores in built.learner.logprobs(batch)])
    update(built, batch, 0.05, 1)
    after = torch.cat([scores.logprobs for scores in built.learner.logprobs(batch)])
    assert (after - before).abs().max() > 0.3

    hardware.reclaim()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)  # Nothing may be captured again.
    # A longer prompt takes more pages, so the block table and the pools must move.
    second = [replace(request, prompt=(0, *[7, 8] * 33), version=1) for request in first]
    assert_sampled_by_the_learners_weights(folder, built, second, atol=0.06)
    assert built.engine.describe()["kernels"] == "Triton"


def test_a_hybrids_graphs_outlast_an_update_and_its_released_states(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, "qwen3_5_text", **tiny.HYBRIDS["qwen3_5_text"])
    built = build(folder)
    requests = [Request((0, 5, 6), seed, 3, 0, **ENDLESS) for seed in range(2)]
    update(built, assert_sampled_by_the_learners_weights(folder, built, requests), 0.05, 1)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    assert_sampled_by_the_learners_weights(folder, built, [replace(r, version=1) for r in requests])


@pytest.mark.parametrize("rank", [4, 0])
def test_the_sampler_follows_updates_and_never_writes_to_a_snapshot(tiny_model, rank):
    folder = tiny_model("qwen3")
    built, snapshots = build(folder, rank=rank), []
    built.sampler = built.engine.sampler()
    built.sampler.load(weights := built.learner.weights(0))
    for version in range(3):
        snapshots.append((weights.tensors.values(), engines.flat(weights.tensors.values())))
        requests = [Request((0, 5, 6), seed, 3, version) for seed in range(3)]
        batch = assert_sampled_by_the_learners_weights(folder, built, requests)
        weights = update(built, batch, 0.01, version + 1)
    for tensors, values in snapshots:
        assert torch.equal(engines.flat(tensors), values)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_later_turns_continue_from_the_cache(tiny_model, family):
    built = build(tiny_model(family))
    assert_plain(tiny_model(family), built, play(built.sampler, first_turns(members=2), turns=3))


def assert_same_completions(actual, expected):
    assert [each.tokens for each in actual] == [each.tokens for each in expected]
    for each, expected_each in zip(actual, expected, strict=True):
        torch.testing.assert_close(each.logprobs, expected_each.logprobs, atol=1e-4, rtol=0)


def test_preemption_changes_no_token(tiny_model, monkeypatch):
    folder, sampling = tiny_model(num_hidden_layers=1), Sampling(1.5, repetition_penalty=1.1)
    requests = [Request((0, 5), seed, 70, 0, sampling, **ENDLESS) for seed in range(3)]
    built = build(folder)
    budget = built.engine.budget
    capacity = replace(budget.capacity, pages=5)
    expected = sample(engines.build(folder).sampler, requests)
    monkeypatch.setattr(type(budget), "capacity", capacity)
    preempted = spy(monkeypatch, Scheduler, "_preempt")
    assert_same_completions(sample(built.sampler, requests), expected)
    assert preempted


def test_requests_that_sample_differently_share_a_batch(tiny_model):
    folder = tiny_model(vocab_size=200)
    kinds = [Sampling(0), Sampling(0.7, top_k=3), Sampling(top_p=0.8, repetition_penalty=1.3)]
    requests = [
        Request((0, 5 + seed % 2), seed, 3 + seed, 0, kinds[seed % 3], top_logprobs=seed % 2)
        for seed in range(6)
    ]
    expected = sample(engines.build(folder).sampler, requests)
    assert_same_completions(sample(build(folder).sampler, requests), expected)


@pytest.mark.parametrize(
    ("sampling", "head"),
    [(Sampling(top_k=MAX_TOP + 1, top_p=0.9), 0), (Sampling(top_p=0.9), MAX_TOP + 1)],
    ids=["top-k", "head"],
)
def test_more_top_tokens_than_the_kernel_finds_can_be_captured(tiny_model, sampling, head):
    folder = tiny_model(vocab_size=4 * MAX_TOP)
    requests = [Request((0, 5), seed, 3, 0, sampling, top_logprobs=head) for seed in range(2)]
    expected = sample(engines.build(folder).sampler, requests)
    assert_same_completions(sample(build(folder).sampler, requests), expected)
