"""Later turns compute only their new tokens, and give what plain `transformers` gives."""

import asyncio
import gc
import random
import weakref
from dataclasses import replace

import pytest
import torch

from covey.engine.decode_batch import DecodeBatch
from covey.engine.memory import MemoryBudget
from covey.models.fast.fused import FusedDecoder
from covey.types import Request, Sampling
from tests import engines
from tests.engines import sample, trace
from tests.turns import after, assert_plain, distinct_tokens, first_turns, play, sum_of_prefixes


@pytest.fixture
def computed(monkeypatch):
    """Counts the tokens that go through the fast path."""
    passes = engines.spy_after_probe(monkeypatch, FusedDecoder, "embed")
    return lambda: sum(len(tokens) for (tokens, *_), _ in passes)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_five_turns_compute_each_token_once(tiny_model, monkeypatch, computed, family, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    built = engines.build(tiny_model(family))
    episodes = play(built.sampler, first_turns(max_episode_tokens=150))
    assert_plain(tiny_model(family), built, episodes)
    # The two openings share their first token.
    assert computed() == distinct_tokens(episodes) - 1 < sum_of_prefixes(episodes) / 4


def test_the_general_path_computes_each_history_again(tiny_model):
    built = engines.build(tiny_model("bloom"))
    assert_plain(tiny_model("bloom"), built, play(built.sampler, first_turns(2), turns=3))


def test_turns_are_kept_while_the_sampler_is_idle(tiny_model, computed):
    built, requests = engines.build(tiny_model()), first_turns()
    episodes = [[] for _ in requests]
    for _ in range(3):
        for index, request in enumerate(requests):
            episodes[index].append((request, sample(built.sampler, [request])[0]))
            requests[index] = after(*episodes[index][-1], [7, 8, 9])
    assert_plain(tiny_model(), built, episodes)
    assert computed() == distinct_tokens(episodes)


def test_one_slow_episode_holds_up_no_other(tiny_model):
    built, others_ended = engines.build(tiny_model()), asyncio.Event()
    last_turns = []

    async def think(request):
        if request.seed == 1000:
            await asyncio.wait_for(others_ended.wait(), 60)
        last_turns.extend([request] * (request.seed > 4000))
        if len(last_turns) == 7:
            others_ended.set()

    assert_plain(tiny_model(), built, play(built.sampler, first_turns(), think))


async def dawdle(request):
    for _ in range(random.Random(request.seed).choice([0, 1, 5, 40])):
        await asyncio.sleep(0)


def cramped(built, rows):
    """A sampler whose memory holds about this many of these episodes."""
    budget = built.engine.budget
    built.engine.budget = replace(budget, memory=max(1, budget.of_cache(3 * rows, rows)))
    sampler = built.engine.sampler()
    sampler.load(built.learner.weights(0))
    return sampler


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("rows", [0, 3])
def test_episodes_that_are_pushed_out_are_computed_again(tiny_model, monkeypatch, family, rows):
    monkeypatch.setattr("covey.engine.sampler._IDLE_STEP", 0)
    built, firsts = engines.build(tiny_model(family)), first_turns(3, top_logprobs=2)
    expected = play(built.sampler, firsts, turns=3)
    found = play(cramped(built, rows), firsts, dawdle, turns=3)
    assert_plain(tiny_model(family), built, found)
    assert [turns[-1][1].tokens for turns in found] == [turns[-1][1].tokens for turns in expected]


def test_a_crowd_does_not_push_out_episodes_that_answer_at_once(tiny_model, monkeypatch, computed):
    built = engines.build(tiny_model())
    sampler = cramped(built, 4)
    episodes = play(sampler, first_turns(10), longest=0, turns=4)
    assert built.engine.budget.capacity.pages < 20
    assert computed() == distinct_tokens(episodes)


def test_episodes_that_open_one_by_one_with_ever_longer_prompts(tiny_model, computed):
    built = engines.build(tiny_model())
    firsts = [
        Request((0, *[5 + n // 4] * (1 + n // 4)), n, 3, 0, max_episode_tokens=2**20)
        for n in range(160)
    ]

    async def think(request):
        for _ in range(0 if request.shared_prefix_len else request.seed):
            await asyncio.sleep(0)

    episodes = play(built.sampler, firsts, think, longest=4)
    assert_plain(tiny_model(), built, episodes[::10])
    assert computed() == distinct_tokens(episodes)


def test_a_long_history_is_computed_in_parts(tiny_model, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "enough_tokens", 7)
    built = engines.build(tiny_model())
    assert_plain(tiny_model(), built, play(built.sampler, first_turns(2), turns=3, longest=70))


@pytest.mark.parametrize("precision", ["same", "int8"])
def test_the_pace_of_environments_changes_no_bit(tiny_model, precision):
    built = engines.build(tiny_model(), precision=precision)
    if built.engine.network.kernels.name != "native" or (
        precision == "int8" and not built.engine.network.kernels.fast_int8
    ):
        pytest.skip("PyTorch's products round differently in other company")

    async def think(request):
        if request.shared_prefix_len:
            await dawdle(request)

    firsts = first_turns(sampling=Sampling(repetition_penalty=1.2))
    quick = play(built.sampler, firsts)
    built.sampler.release()
    for actual, expected in zip(play(built.sampler, firsts, think), quick, strict=True):
        assert all(
            map(torch.equal, *([c.logprobs for _, c in turns] for turns in (actual, expected)))
        )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("then", ["load", "learn", "learn, overlapping"])
def test_new_weights_or_the_learners_turn_free_the_cache(tiny_model, monkeypatch, family, then):
    built, batches = (
        engines.build(tiny_model(family), overlaps="overlap" in then),
        weakref.WeakSet(),
    )
    step = DecodeBatch.step
    monkeypatch.setattr(DecodeBatch, "step", lambda b, stops: batches.add(b) or step(b, stops))
    gc.disable()
    try:
        play(built.sampler, first_turns(1), turns=2)
        assert len(batches) == 1
        if then == "load":
            built.sampler.load(built.learner.weights(1))
        else:
            built.learner.logprobs([trace((0, 5), [6])])
        assert len(batches) == ("overlap" in then)
    finally:
        gc.enable()
