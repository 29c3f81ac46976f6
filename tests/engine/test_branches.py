"""The built-in learner on episodes with several branches."""

from dataclasses import replace
from itertools import count

import pytest
import torch

from covey.engine.memory import MemoryBudget
from covey.learning.logprobs import train_sequence
from covey.models.fast import FastPolicy
from covey.types import Request, Sampling, TopK
from tests import branching, engines, tiny
from tests.engine.test_out_of_memory import exhaust
from tests.learning.steps import assert_same_gradient
from tests.models.test_families import FAMILIES


def passes_of(built, monkeypatch):
    """For each forward pass from now on: the tokens that it computes, and if it has a gradient."""
    policy = type(built.engine.network.bind(built.parameters))
    passes, original = [], policy.hidden_states

    def recorded(*args, **kwargs):
        hidden_states, rows = original(*args, **kwargs)
        passes.append((len(hidden_states), torch.is_grad_enabled()))
        return hidden_states, rows

    monkeypatch.setattr(policy, "hidden_states", recorded)
    return passes


def assert_learns_as_plain(built, folder, preset):
    twin, parameters = engines.plain_twin(folder, built)
    batch, loss, expected = branching.lesson(twin, preset)
    built.learner.discard()
    found = built.learner.backward(batch, loss)
    expected.backward()
    assert_same_gradient(engines.gradient(built.parameters), engines.gradient(parameters))
    for scores, again, asked, branches in zip(
        found, built.learner.logprobs(batch), batch, branching.BATCH, strict=True
    ):
        plain = branching.each_request_alone(twin, branches).gather(1, asked.targets).detach()
        torch.testing.assert_close(scores.logprobs, plain, atol=1e-4, rtol=0)
        torch.testing.assert_close(again.logprobs, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "limit", "recomputed_limit"),
    [
        ("llama", 24, 1),
        ("llama", 12, 20),
        ("bloom", 24, 1),
        pytest.param("qwen3_5_text", 24, 1, marks=pytest.mark.backends),
        pytest.param("qwen3_5_text", 999, 1, marks=pytest.mark.backends),
    ],
)
def test_the_gradient_is_that_of_each_request_alone_whatever_fits_in_a_micro_batch(
    tmp_path, monkeypatch, family, limit, recomputed_limit
):
    folder = tiny.save(tmp_path, family, **tiny.HYBRIDS.get(family, {}))
    limits = {False: limit, True: recomputed_limit}
    monkeypatch.setattr(MemoryBudget, "token_limit", lambda _, recompute: limits[recompute])
    monkeypatch.setattr(MemoryBudget, "logit_rows", 8 if limit < 999 else 512)
    built = engines.build(folder)
    assert built.engine.describe()["path"] == ("general" if family == "bloom" else "fast")
    passes = passes_of(built, monkeypatch)
    for preset in ("covey", "gspo"):
        assert_learns_as_plain(built, folder, preset)
    assert max(tokens for tokens, _ in passes) <= max(limits.values())


def test_shared_tokens_are_computed_once(tiny_model, monkeypatch):
    built = engines.build(tiny_model())
    batch = [train_sequence(branching.episode_of(each), Sampling()) for each in branching.BATCH]
    read = [(*prompt, *reply[:-1]) for each in branching.BATCH for *_, (prompt, reply) in each]
    distinct = len({tokens[: end + 1] for tokens in read for end in range(len(tokens))})
    assert distinct < 0.7 * sum(map(len, read))
    passes = passes_of(built, monkeypatch)
    built.learner.backward(batch, lambda _, scores: scores.logprobs.sum())
    assert passes == [(distinct, True)]


def test_an_episode_that_fills_a_micro_batch_takes_one_pass(tiny_model, monkeypatch):
    built, branches = engines.build(tiny_model()), branching.conversations(0)
    batch = [train_sequence(branching.episode_of(branches), Sampling())]
    passes = passes_of(built, monkeypatch)
    built.learner.logprobs(batch)
    [(tokens, _)] = passes
    for limit, gradients in [(tokens, [True]), (tokens - 1, [False, True, True])]:
        passes.clear()
        monkeypatch.setattr(MemoryBudget, "token_limit", lambda _, recompute, n=limit: n)
        built.learner.backward(batch, lambda _, scores: scores.logprobs.sum())
        assert [has_gradient for _, has_gradient in passes] == gradients


def test_an_episode_whose_branches_run_out_of_memory_together_is_cut(tiny_model, monkeypatch):
    built, original, refusals = engines.build(tiny_model()), FastPolicy.run, count()

    def run(policy, tree, *args, **kwargs):
        if len(tree.tokens) > 25:
            next(refusals)
            exhaust()
        return original(policy, tree, *args, **kwargs)

    monkeypatch.setattr(FastPolicy, "run", run)
    monkeypatch.setattr("gc.collect", lambda: None)
    assert_learns_as_plain(built, tiny_model(), "gspo")
    assert next(refusals)


def sampled_episode(built, sampling, **fields):
    """One reply to each of three prompts, which share some tokens and not others."""
    prompts = [(0, 5, 6, 7, 8, 2), (0, 5, 6, 20, 2), (0, 30, 2)]
    asked = [
        Request(prompt, seed, 9 - seed, 0, sampling, top_logprobs=8, **fields)
        for seed, prompt in enumerate(prompts)
    ]
    done = engines.sample(built.sampler, asked)
    heads = ([getattr(each.head, name) for each in done] for name in TopK.__annotations__)
    return branching.episode_of(
        [[(prompt, each.tokens)] for prompt, each in zip(prompts, done, strict=True)],
        logprobs=torch.cat([each.logprobs for each in done]),
        head=TopK(*map(torch.cat, heads)),
        routes=torch.cat([each.routes for each in done]) if fields.get("routes") else None,
    )


@pytest.mark.parametrize(
    "sampling", [Sampling(repetition_penalty=1.6), Sampling(top_p=0.2), Sampling(top_k=5)]
)
def test_penalty_and_truncation_see_only_the_branch(tiny_model, sampling):
    built = engines.build(tiny_model())
    episode = sampled_episode(built, sampling)
    [scores] = built.learner.logprobs([train_sequence(episode, sampling)])
    torch.testing.assert_close(scores.logprobs[:, 0], episode.logprobs, atol=1e-4, rtol=0)


def test_each_branch_replays_its_own_routes(tmp_path):
    built = engines.build(tiny.save(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"]), routes=True)
    episode = sampled_episode(built, Sampling(), routes=True)
    asked, last = train_sequence(episode, Sampling()), episode.turns[-1].sampled
    changed = asked.routes.clone()
    changed[-last:] = (changed[-last:] + 1) % (changed.max() + 1)
    same, moved = built.learner.logprobs([asked, replace(asked, routes=changed)])
    torch.testing.assert_close(same.untruncated, episode.logprobs, atol=1e-4, rtol=0)
    gap = (moved.untruncated - episode.logprobs).abs()
    assert gap[:-last].max() < 1e-4 < gap[-last:].min()
    with pytest.raises(ValueError, match="Routes"):
        built.learner.logprobs([replace(asked, routes=asked.routes[1:])])
