"""A hybrid's recurrent states stay right however the scheduler moves its sequences."""

from dataclasses import replace

import pytest
import torch

from covey.engine.memory import MemoryBudget
from covey.engine.scheduler import Scheduler
from covey.kernels.recurrent import StatePool
from covey.models.fast.decoding import FastDecoding
from covey.models.fast.modules import ModuleDecoder
from covey.models.network import CacheCapacity
from tests import engines, tiny
from tests.engines import plain_logprobs, sample, spy
from tests.turns import after, assert_plain, distinct_tokens, first_turns, play, train_sequence

FAMILIES = ["qwen3_5_text", "lfm2", "nemotron_h", "granitemoehybrid"]
ENDS = tuple(range(0, 56, 4))
"""So many end tokens that most turns stop before their limit."""


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    family = request.param
    return tiny.save(tmp_path_factory.mktemp(family), family, **tiny.HYBRIDS[family])


one_family = pytest.mark.parametrize("folder", FAMILIES[:1], indirect=True)


def build(folder, **options):
    built = engines.build(folder, **options)
    facts = built.engine.describe()
    assert (facts["path"], facts["reason"]) == ("fast", None)
    return built


class EagerGraphs:
    """Stands for `CudaGraphs`: it pads a batch with a row of zeros, and captures nothing."""

    def run(self, key, function, *inputs):
        return function(*(torch.cat([x, torch.zeros_like(x[:1])]) for x in inputs))[:-1]


@pytest.fixture
def late_reads(monkeypatch):
    """Launch each step before the last one's tokens are read, as with CUDA graphs."""
    monkeypatch.setattr(FastDecoding, "graphs", EagerGraphs())
    monkeypatch.setenv("COVEY_KERNELS", "plain")  # The C kernels take no padding row.


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_preempted_sequences_are_computed_again(folder, monkeypatch, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    capacity = CacheCapacity(4, 4, pages=6, prefill_tokens=25, states=6)
    monkeypatch.setattr(MemoryBudget, "capacity", capacity)
    built, preemptions = build(folder, rank=0), spy(monkeypatch, Scheduler, "_preempt")
    # Each history nearly fills a page, so the replies need more pages than there are.
    requests = [
        replace(r, prompt=(*r.prompt, *[r.seed + 3] * 61), shared_prefix_len=len(r.prompt))
        for r in first_turns(2, end_tokens=())
    ]
    assert_plain(folder, built, play(built.sampler, requests, turns=2, longest=3))
    assert preemptions


@one_family
def test_a_turn_continues_from_a_state_that_has_taken_its_end_token(
    folder, monkeypatch, late_reads
):
    built = build(folder)
    passes = spy(monkeypatch, ModuleDecoder, "__call__")
    episodes = play(built.sampler, first_turns(2, end_tokens=ENDS), turns=3)
    assert_plain(folder, built, episodes)
    assert {reply.finish for turns in episodes for _, reply in turns[:-1]} == {"stop", "length"}
    # No history is computed twice. At most each episode's last token is computed for nothing.
    padding = sum(int(positions[-1] == 0) for (_, positions, _), _ in passes)
    computed = sum(len(tokens) for (tokens, *_), _ in passes) - padding
    assert computed < distinct_tokens(episodes) + len(episodes)


@one_family
def test_a_turn_that_replaces_the_end_token_does_not_take_that_state(folder, late_reads):
    built, firsts = build(folder), first_turns(2, end_tokens=ENDS)
    replies = sample(built.sampler, firsts)
    assert "stop" in {reply.finish for reply in replies}
    seconds = [
        after(request, replace(reply, tokens=reply.tokens[:-1]), [5, 6, 7])
        for request, reply in zip(firsts, replies, strict=True)
    ]
    turns = zip(seconds, sample(built.sampler, seconds), strict=True)
    assert_plain(folder, built, [[turn] for turn in turns])


@one_family
def test_the_states_take_no_more_than_half_of_the_cache(folder, monkeypatch):
    built = build(folder)
    budget = built.engine.budget
    # Two layers, each with 4 matrices of 8 x 12, and the last 3 inputs of 80 channels.
    assert budget.footprint.state == 2 * (4 * 8 * 12 + 3 * 80) * 4
    # As in a real model, a state is larger than many pages.
    footprint = replace(budget.footprint, state=2**20)
    built.engine.budget = replace(budget, memory=16 * 2**20, footprint=footprint)
    sampler, resizes = built.engine.sampler(), spy(monkeypatch, StatePool, "resize")
    sampler.load(built.learner.weights(0))
    assert_plain(folder, built, play(sampler, first_turns(5), turns=2))
    assert max(slots for (slots,), _ in resizes) == 1 + 6


def test_bfloat16_is_as_near_to_float32_as_rounding_allows(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    built = build(folder, dtype="bfloat16", device=device)
    episodes = play(built.sampler, first_turns(2, end_tokens=ENDS), turns=3)
    batch = list(map(train_sequence, episodes))
    plain, parameters = engines.plain_twin(folder, built)
    expected = torch.cat(
        [plain_logprobs(plain, s.tokens, s.mask).gather(1, s.targets) for s in batch]
    )
    sampled = torch.cat([reply.logprobs for turns in episodes for _, reply in turns])
    assert (sampled - expected[:, 0]).abs().mean() < 0.02
    expected.sum().backward()
    built.learner.backward(batch, lambda _, scores: scores.logprobs.sum())
    wanted = engines.gradient(parameters)
    assert (engines.gradient(built.parameters) - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    ("folder", "replaced"),
    [("qwen3_5_text", True), ("granitemoehybrid", True), ("nemotron_h", False)],
    indirect=["folder"],
)
def test_a_gated_norm_runs_on_the_kernels_unless_it_has_groups(folder, replaced):
    engine = build(folder).engine
    norms = [module for module in engine.model.modules() if "NormGated" in type(module).__name__]
    assert {norm in engine.network.backbone.overrides for norm in norms} == {replaced}
