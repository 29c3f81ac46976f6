"""Agents through the real endpoint and the real loop."""

import json
import threading
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import covey
from covey.cli.commands import app
from covey.models.fast.fused import FusedDecoder
from tests import runs, tiny
from tests.agent_functions import Client, branch, branching, chatting
from tests.engines import flat, plain_logprobs, spy_after_probe, trace

SGD = {"lora": {"rank": 0}, "optimizer": {"name": "sgd", "lr": 0.5, "max_grad_norm": 0}}
FILE = """
from tests.agent_functions import chatting

def solve(base_url, api_key, messages, turns=2):
    return chatting(base_url, api_key, messages, turns)
"""


def train(model, out, **overrides):
    return runs.train(model, out, **{"steps": 1, "rewards": []} | overrides)


@pytest.mark.parametrize("family", ["llama", pytest.param("bloom", marks=pytest.mark.backends)])
def test_the_gradient_of_an_episode_that_continues_forks_and_rewrites_is_plain_autograd(
    tiny_model, tmp_path, family
):
    groups = {}  # Only what the agents saw goes into the expected gradient.

    def agent(base_url, api_key, messages, prompt):
        reward = branch(client := Client(base_url, api_key), messages)
        groups.setdefault(prompt, []).append((reward, client.requests))
        return reward

    folder, rollout = tiny_model(family), {"temperature": 0.7, "prompts": 2, "group_size": 3}
    run = train(folder, tmp_path, agent=agent, rollout=rollout, **SGD)
    start, tokens = AutoModelForCausalLM.from_pretrained(folder), 0
    for group in groups.values():
        for reward, requests in group:
            advantage = reward - fmean(each for each, _ in group)
            for alone in (trace(*request) for request in requests):
                logprobs = plain_logprobs(start, alone.tokens, alone.mask, 0.7)
                (-advantage * logprobs.gather(1, alone.targets).sum()).backward()
                tokens += len(alone.targets)
    moved = flat(start.parameters()) - flat(run.load()[0].parameters())
    expected = 0.5 * flat(p.grad for p in start.parameters()) / tokens
    assert (moved - expected).norm() < 1e-3 * moved.norm()
    [metrics] = run.metrics
    assert metrics["gap/abs_max"] < 1e-3
    assert (metrics["turns/mean"], metrics["branches/mean"], metrics["failed"]) == (5, 3, 0)


@pytest.mark.backends
def test_the_sampler_computes_each_token_of_five_turns_once(tiny_model, tmp_path, monkeypatch):
    entered = spy_after_probe(monkeypatch, FusedDecoder, "embed")
    passes = spy_after_probe(monkeypatch, FusedDecoder, "__call__")
    lines = runs.rollouts(train(tiny_model(), tmp_path, agent=chatting), 1)
    assert {len(line["turns"]) for line in lines} == {5}
    openings = {tuple(line["tokens"][: line["mask"].index(1)]) for line in lines}
    after = sum(len(line["tokens"]) - line["mask"].index(1) - 1 for line in lines)
    learnt = sum(len(tokens) for (tokens, *_), options in passes if "recompute" in options)
    sampled = sum(len(tokens) for (tokens, _), _ in entered) - learnt
    assert after < sampled <= after + sum(map(len, openings))


def test_an_agent_that_raises_or_hangs_fails_only_its_own_episode(tiny_model, tmp_path):
    released = threading.Event()

    def fragile(base_url, api_key, messages, answer):
        reward = 1 + chatting(base_url, api_key, messages, turns=1)
        if answer == "31":
            released.wait()
        return 1 / 0 if answer == "3" else reward

    settings = {"data": {"train": runs.ROWS[:3]}, "rollout": {"group_size": 2}}
    run = train(tiny_model(), tmp_path, agent={"name": fragile, "timeout": 1}, **settings)
    released.set()
    [metrics], lines = run.metrics, runs.rollouts(run, 1)
    assert (metrics["env/failures"], metrics["env/timeouts"], metrics["unscored"]) == (2, 2, 0)
    assert [line["reward"] for line in lines if "failure" in line] == [0] * 4
    assert [line["reward"] > 1 for line in lines if "failure" not in line] == [True] * 2


@pytest.mark.backends
def test_an_agent_that_runs_into_a_limit_scores_no_more_than_the_worst(tiny_model, tmp_path):
    def endless(base_url, api_key, messages, answer):
        return -1 - chatting(base_url, api_key, messages, turns=3 if answer == "3" else 1)

    settings = {"data": {"train": runs.ROWS[:3]}, "rollout": {"max_turns": 2}}
    run = train(tiny_model(), tmp_path, agent=endless, **settings)
    lines = runs.rollouts(run, 1)
    ended = [line["reward"] for line in lines if len(line["turns"]) == 1]
    assert [line["reward"] for line in lines if len(line["turns"]) == 2] == [min(ended)] * 4
    assert (run.metrics[0]["env/unfinished"], run.metrics[0]["failed"]) == (pytest.approx(1 / 3), 0)


@pytest.mark.backends
def test_an_agent_that_returns_none_is_scored_by_the_rewards(tiny_model, tmp_path):
    def unscored(base_url, api_key, messages):
        chatting(base_url, api_key, messages, turns=2)

    run = runs.train(tiny_model(), tmp_path / "scored", steps=1, agent=unscored)
    assert all(line["reward"] == runs.checksum(line["text"]) for line in runs.rollouts(run, 1))
    with pytest.raises(covey.InputError, match="returned None for every episode"):
        train(tiny_model(), tmp_path / "unscored", agent=unscored)


@pytest.mark.backends
def test_sft_gives_the_agent_the_reference_replies(tiny_model, tmp_path):
    data = {"train": [{"prompt": "1", "response": ["c", "dd"]}]}
    agent, sft = {"name": chatting, "options": {"turns": 2}}, {"preset": "sft"}
    run = train(
        tiny_model(), tmp_path, agent=agent, algorithm=sft, data=data, rollout={"prompts": 1}
    )
    [line] = runs.rollouts(run, 1)
    said = torch.tensor(line["tokens"])[torch.tensor(line["mask"]).bool()]
    assert tiny.tokenizer().decode(said) == "c<turn></s>dd<turn></s>"


@pytest.mark.backends
def test_a_resumed_run_samples_the_same_tokens_however_its_requests_are_batched(
    tiny_model, tmp_path
):
    given = {"rollout": {"prompts": 2, "group_size": 2}, **SGD}
    whole = train(tiny_model(), tmp_path / "whole", steps=2, agent=branching, **given)
    train(tiny_model(), tmp_path / "parts", agent=branching, **given)
    one_by_one = {"name": branching, "concurrency": 1}
    parts = train(tiny_model(), tmp_path / "parts", steps=2, agent=one_by_one, **given)
    first, second = ([line["tokens"] for line in runs.rollouts(run, 2)] for run in (whole, parts))
    assert first == second
    torch.testing.assert_close(runs.trained_tensors(whole), runs.trained_tensors(parts))


@pytest.mark.backends
def test_a_run_keeps_its_agent_for_evaluation_and_a_resume_notices_an_edit(tiny_model, tmp_path):
    file, out = tmp_path / "mine.py", tmp_path / "run"
    file.write_text(FILE)
    given = {"agent": f"{file}:solve", "data": {"eval": [{"prompt": "2 + 2 ="}]}}
    run = train(tiny_model(), out, **given)
    assert covey.evaluate(out, data=given["data"])["reward"] == run.metrics[0]["eval/reward"]
    file.write_text(FILE.replace("turns=2", "turns=2 + 1"))
    with pytest.raises(covey.InputError, match=r"(?s)agent .*has changed.*accept_changes"):
        train(tiny_model(), out, steps=2, **given)
    run = train(tiny_model(), out, steps=2, accept_changes=True, **given)
    assert [line["turns/mean"] for line in run.metrics] == [2, 3]


SEEN = """
import json, zlib

def seen(prompt, messages, completion_ids, env_info):
    said = [(each["role"], each["content"]) for each in messages]
    return zlib.crc32(json.dumps([prompt, said, completion_ids, env_info]).encode())
"""


@pytest.mark.backends
def test_branches_are_logged_and_a_saved_evaluation_is_graded_again_alike(tiny_model, tmp_path):
    (file := tmp_path / "seen.py").write_text(SEEN)
    rewards = [{"name": f"{file}:seen", "weight": 0, "in_process": True}]
    given = {"rewards": rewards, "data": {"eval": [{"prompt": "2 + 2 =", "response": "4"}]}}
    run = train(tiny_model(), tmp_path / "run", agent=branching, **given)
    for line in runs.rollouts(run, 1):
        assert [line["tokens"][start] for start in line["branch_starts"]] == [line["tokens"][0]] * 2
        assert len(line["branch_messages"]) == 3 and line["messages"] in line["branch_messages"]
    saved = run.path / "evals" / "step-000001.jsonl"
    [line], reward = runs.lines(saved), f"{{name='{file}:seen',in_process=true}}"
    assert line["last_turn"] != len(line["turns"]) - 1
    result = CliRunner().invoke(app, ["score", str(saved), "--reward", reward, "--json"])
    assert json.loads(result.stdout)["reward"] == line["rewards"]["seen"]


def needs_a_hint(base_url, api_key, hint):
    raise ValueError(hint)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "guessing"}, "env cannot be set too"),
        ({"tools": ["calculator"]}, "tools cannot be set too"),
        ({"algorithm": {"credit": "turn"}}, "one reward for the whole episode"),
        ({"data": {"train": [{"prompt": "1", "teacher_prompt": "2"}]}}, "teacher_prompt"),
        ({"agent": needs_a_hint}, "takes 'hint'"),
        (
            {"agent": {"name": needs_a_hint, "options": {"hint": "broken"}}},
            "agent failed in every episode.*broken",
        ),
    ],
)
def test_bad_settings_are_refused(tiny_model, tmp_path, settings, cause):
    with pytest.raises(covey.InputError, match=cause):
        train(tiny_model(), tmp_path, **{"agent": chatting} | settings)
