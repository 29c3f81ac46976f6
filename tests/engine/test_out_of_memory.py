"""Running out of memory costs time, and changes no result."""

import asyncio
import mmap
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from covey.config.settings import OptimizerSettings
from covey.engine.decode_batch import DecodeBatch
from covey.errors import RunError
from covey.kernels import hardware
from covey.models.fast.fused import FusedDecoder
from covey.types import Request
from tests import engines, runs
from tests.engines import sample, spy, trace

FAMILIES = [("llama", 4), ("qwen2", 0), ("gpt2", 0)]
REQUESTS = [Request((0, *range(5, 7 + n // 4)), n, 4 + n % 5, 0, top_logprobs=2) for n in range(16)]
EPISODES = [
    trace((0, 5, 6, 7, 2), random.Random(n).choices(range(3, 50), k=n)) for n in (30, 3, 12, 21)
]


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    """With these libraries loaded, each collection takes a tenth of a second."""
    monkeypatch.setattr(hardware, "gc", type("Nothing", (), {"collect": lambda: None}))


def exhaust():
    torch.empty(2**60, dtype=torch.uint8)


class Failing(TorchDispatchMode):
    """The real allocator refuses at the given operations, counting those that allocate."""

    def __init__(self, at=(), larger_than=None):
        super().__init__()
        self.at, self.larger_than, self.count = at, larger_than, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._schema.is_mutable or function.is_view:
            return function(*args, **kwargs or {})
        self.count += 1
        if self.count in self.at:
            exhaust()
        result = function(*args, **kwargs or {})
        if self.larger_than and torch.is_tensor(result) and result.nbytes > self.larger_than:
            exhaust()
        return result


def loss(index, scores):
    return (index - 1.5) * scores.logprobs.mean()


def test_each_kind_of_refusal_is_known():
    for allocate in (exhaust, lambda: bytearray(2**60), lambda: mmap.mmap(-1, 2**60)):
        with pytest.raises((RuntimeError, MemoryError, OSError)) as refused:
            allocate()
        assert hardware.is_out_of_memory(refused.value)
    assert hardware.is_out_of_memory(torch.OutOfMemoryError("CUDA"))
    assert not any(
        map(hardware.is_out_of_memory, (RuntimeError("shapes"), OSError(28, "full"), KeyError()))
    )


@pytest.mark.parametrize(("family", "rank"), FAMILIES)
def test_a_failure_anywhere_counts_each_gradient_once(
    tiny_model, monkeypatch, caplog, family, rank
):
    built = engines.build(tiny_model(family), rank=rank)
    monkeypatch.setattr(type(built.engine.budget), "enough_tokens", 40)

    def gradient(failing):
        learner = built.engine.learner(OptimizerSettings(name="sgd"))
        learner.discard()
        learner.backward(EPISODES[1:2], loss)
        with failing:
            scores = learner.backward(EPISODES, loss)
        return engines.gradient(built.parameters), engines.flat(
            result.logprobs for result in scores
        )

    expected, logprobs = gradient(counting := Failing())
    for at in range(1, counting.count, counting.count // 12):
        caplog.clear()
        found, scores = gradient(Failing(at=(at, at + counting.count // 4)))
        assert (found - expected).norm() < 1e-5 * expected.norm(), at
        torch.testing.assert_close(scores, logprobs, atol=1e-5, rtol=0)
        assert "Out of memory while learning" in caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_the_learner_shrinks_until_it_fits_and_stays_there(tiny_model, caplog, family):
    built, batch = (
        engines.build(tiny_model(family)),
        [trace((0, first), range(3, 30)) for first in range(16)],
    )
    built.learner.backward(batch, loss)
    expected = engines.gradient(built.parameters)
    with Failing(larger_than=60_000):
        built.learner.backward(batch, loss)
        assert "Out of memory" in caplog.text
        caplog.clear()
        built.learner.backward(batch, loss)
    assert not caplog.text
    assert (engines.gradient(built.parameters) / 3 - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("max_episode_tokens", [0, 50])
def test_the_sampler_goes_on_with_fewer_rows_and_the_same_tokens(
    tiny_model, monkeypatch, caplog, family, max_episode_tokens
):
    built, asked = (
        engines.build(tiny_model(family)),
        [replace(r, max_episode_tokens=max_episode_tokens) for r in REQUESTS],
    )
    sample(built.sampler, asked[:1])
    built.sampler.release()
    with Failing() as counting:
        expected = sample(built.sampler, asked)
    for at in (1, counting.count // 2, counting.count * 9 // 10):
        sampler, batches = built.engine.exact_sampler(), spy(monkeypatch, DecodeBatch, "__init__")
        with Failing(at=[at]):
            found = sample(sampler, asked)
        assert [result.tokens for result in found] == [result.tokens for result in expected]
        for result, before in zip(found, expected, strict=True):
            torch.testing.assert_close(
                result.head.logprobs, before.head.logprobs, atol=1e-4, rtol=0
            )
        first, second = (capacity.pages for (_, _, capacity, _), _ in batches)
        assert second < 0.6 * first
    assert caplog.text.count("Out of memory while sampling") == 3


def test_scoring_shrinks_too(tiny_model, caplog):
    built = engines.build(tiny_model())

    async def scores():
        return await asyncio.gather(*(built.sampler.score(t.tokens, t.mask, 1) for t in EPISODES))

    expected = asyncio.run(scores())
    with Failing(larger_than=20_000):
        found = asyncio.run(scores())
    torch.testing.assert_close(found, expected)
    assert "Out of memory while scoring" in caplog.text


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_when_nothing_fits_it_says_so_and_can_be_used_again(tiny_model, monkeypatch, family):
    built = engines.build(tiny_model(family))
    turns = [replace(request, max_episode_tokens=50) for request in REQUESTS]
    twins = [trace((0,), [5])] * 2
    for work, what in [
        (lambda: built.learner.backward(EPISODES, loss), "learning from one episode"),
        (lambda: built.learner.backward(twins, loss), "learning from"),
        (lambda: built.learner.logprobs(EPISODES), "scoring one episode|preparing"),
        (lambda: built.learner.weights(1), "copying the trained weights"),
        (lambda: sample(built.sampler, REQUESTS), "sampling one completion"),
        (lambda: sample(built.sampler, turns), "sampling one completion"),
    ]:
        with Failing(larger_than=100), pytest.raises(RunError, match=f"({what}).*max_tokens"):
            work()
    batches = spy(monkeypatch, DecodeBatch, "__init__")
    sample(built.sampler, REQUESTS)
    assert [capacity for (_, _, capacity, _), _ in batches] == [built.engine.budget.capacity]


def test_another_error_is_not_tried_again(tiny_model):
    calls = []
    with pytest.raises(ZeroDivisionError):
        engines.build(tiny_model()).learner.backward(
            EPISODES, lambda i, _: calls.append(i) or 1 / 0
        )
    assert len(calls) == 1


def test_a_run_that_meets_a_limit_ends_with_the_same_weights(tiny_model, tmp_path, monkeypatch):
    settings = {"optimizer": {"name": "sgd", "lr": 0.5}}
    expected = runs.trained_tensors(runs.train(tiny_model(), tmp_path / "roomy", **settings))
    forward = FusedDecoder.embed

    def limited(self, tokens, *args, **kwargs):
        if len(tokens) > 30:
            exhaust()
        return forward(self, tokens, *args, **kwargs)

    monkeypatch.setattr(FusedDecoder, "embed", limited)
    found = runs.trained_tensors(runs.train(tiny_model(), tmp_path / "tight", **settings))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("family", "rank"), FAMILIES)
def test_sampling_and_learning_at_once_do_not_disturb_each_other(tiny_model, family, rank):
    built = engines.build(tiny_model(family), rank=rank, overlaps=True, memory=60_000)
    expected = sample(built.sampler, REQUESTS[:4])
    built.learner.backward(EPISODES, loss)
    built.learner.step(lr=0.5)
    built.learner.backward(EPISODES, loss)
    gradient, done = engines.gradient(built.parameters), threading.Event()

    def keep_sampling():
        while not done.is_set():
            for result, before in zip(sample(built.sampler, REQUESTS[:4]), expected, strict=True):
                assert torch.equal(result.logprobs, before.logprobs)

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(keep_sampling)
        try:
            for _ in range(3):
                built.learner.discard()
                built.learner.backward(EPISODES, loss)
                assert torch.equal(engines.gradient(built.parameters), gradient)
        finally:
            done.set()
        sampling.result()
