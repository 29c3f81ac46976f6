"""Environments through the real loop."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import covey
from covey.cli import main
from covey.models.fast.fused import FusedDecoder
from covey.rollout.collect import turn_metrics
from covey.types import Group
from tests import runs, tiny
from tests.engines import flat, plain_logprobs, spy_after_probe
from tests.envs.playing import examples, play

END, TURN = 1, 2
SGD = {"lora": {"rank": 0}, "optimizer": {"name": "sgd", "lr": 0.5, "max_grad_norm": 0}}
PAGE = (Path(__file__).parents[2] / "docs/environments.md").read_text()


class Echo:
    """Three turns, whose observations differ in length and spell special tokens."""

    def reset(self, example):
        self.turn = 0
        return example.messages

    def step(self, reply):
        self.turn += 1
        seen = [{"role": "user", "content": f"{reply[::2]}</s><turn>"}]
        return covey.Step(seen, runs.checksum(reply), self.turn == 3, {"turn": self.turn})


class Fragile(Echo):
    def reset(self, example):
        if example.answer == "3":
            raise ValueError("not this row")
        self.breaks = example.answer == "31"
        return super().reset(example)

    def step(self, reply):
        return 1 / 0 if self.breaks and self.turn == 1 else super().step(reply)


def assert_one_step_of_autograd(folder, run, lines, weights, temperature=1.0):
    start = AutoModelForCausalLM.from_pretrained(folder)
    tokens = sum(sum(line["mask"]) for line in lines)
    for line, weight in zip(lines, weights, strict=True):
        logprobs = plain_logprobs(start, line["tokens"], line["mask"], temperature)
        sampled = torch.tensor(line["tokens"])[torch.tensor(line["mask"]).bool()]
        (-weight * logprobs.gather(1, sampled[:, None]).sum() / tokens).backward()
    moved = flat(start.parameters()) - flat(run.load()[0].parameters())
    assert (moved - 0.5 * flat(p.grad for p in start.parameters())).norm() < 1e-3 * moved.norm()


def centred(lines, rewards):
    def mean(group):
        scores = [r for line, r in zip(lines, rewards, strict=True) if line["group"] == group]
        return sum(scores) / len(scores)

    return [reward - mean(line["group"]) for line, reward in zip(lines, rewards, strict=True)]


def replies(line):
    return [message["content"] for message in line["messages"] if message["role"] == "assistant"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_gradient_of_three_turns_is_plain_autograd(tiny_model, tmp_path, family):
    folder, rollout = tiny_model(family), {"temperature": 0.7, "group_size": 8}
    run = runs.train(folder, tmp_path, steps=1, env=Echo, rewards=[], rollout=rollout, **SGD)
    lines = runs.rollouts(run, 1)
    assert {turn["finish"] for line in lines for turn in line["turns"]} == {"stop", "length"}
    for line in lines:
        given = [token for token, bit in zip(line["tokens"], line["mask"], strict=True) if not bit]
        cut = sum(turn["finish"] == "length" for turn in line["turns"][:2])
        # The template's `<turn>` is not added after a reply that ends with one itself.
        said = [token for token, bit in zip(line["tokens"], line["mask"], strict=True) if bit]
        first, second, _ = (turn["sampled"] for turn in line["turns"])
        bodies = [[t for t in reply if t != END] for reply in (said[:first], said[first:][:second])]
        closed = sum(body[-1:] == [TURN] for body in bodies)
        assert (len(line["turns"]), given.count(END), given.count(TURN)) == (3, cut, 5 - closed)
    rewards = [sum(map(runs.checksum, replies(line))) for line in lines]
    assert_one_step_of_autograd(folder, run, lines, centred(lines, rewards), temperature=0.7)
    [metrics] = run.metrics
    assert metrics["gap/abs_max"] < 1e-3
    assert (metrics["turns/mean"], metrics["env/unfinished"]) == (3, 0)


def test_a_step_computes_each_token_of_five_turns_once_on_each_side(
    tiny_model, tmp_path, monkeypatch
):
    def five(completion, turn):
        return covey.Step("go on", runs.checksum(completion), turn == 5)

    entered = spy_after_probe(monkeypatch, FusedDecoder, "embed")
    passes = spy_after_probe(monkeypatch, FusedDecoder, "__call__")
    run = runs.train(tiny_model(), tmp_path, steps=1, env=five, rewards=[])
    lines = runs.rollouts(run, 1)
    assert {len(line["turns"]) for line in lines} == {5}
    openings = {tuple(line["tokens"][: line["mask"].index(1)]) for line in lines}
    length = sum(map(len, openings))
    length += sum(len(line["tokens"]) - line["mask"].index(1) - 1 for line in lines)
    learnt = sum(len(tokens) for (tokens, *_), options in passes if "recompute" in options)
    sampled = sum(len(tokens) for (tokens, _), _ in entered) - learnt
    # Openings begin alike, and a second micro-batch may repeat one.
    assert length - sum(map(len, openings)) < sampled <= length
    assert 0.95 * length < learnt <= length + max(map(len, openings))


def test_failed_episodes_are_counted_and_their_tokens_are_trained_on(tiny_model, tmp_path, caplog):
    def whole(completions, env_info, **_):
        return [float(info["turn"] == 3) for info in env_info]

    run = runs.train(
        *(tiny_model(), tmp_path),
        **{"steps": 1, "env": Fragile, "rollout": {"prompts": "all"}} | SGD,
        rewards=[{"name": whole, "in_process": True}, {"name": runs.checksum, "weight": 0}],
        data={"eval": runs.ROWS[:3]},
    )
    [metrics], lines = run.metrics, runs.rollouts(run, 1)
    assert (metrics["env/failures"], metrics["env/timeouts"], metrics["unscored"]) == (8, 0, 0)
    assert metrics["rewards/whole/mean"] == pytest.approx(1 - 8 / len(lines))
    assert metrics["failed"] == 8 and caplog.text.count("Traceback") == 2
    assert {line["reward"] for line in lines if line.get("failure")} == {0}
    assert all((line["advantage"] is None) == (not line["mask"]) for line in lines)
    scored = [line for line in lines if line["mask"]]
    weights = centred(scored, [line["reward"] for line in scored])
    assert_one_step_of_autograd(tiny_model(), run, scored, weights)


def test_a_time_out_is_counted_apart_from_a_failure():
    failures = ["step timed out: no answer", "step raised TimeoutError: it timed out"]
    failed = [replace(play("a")[0], failure=failure) for failure in failures]
    metrics = turn_metrics([Group(examples()[0], [*failed, *play("abc", env=Echo)])])
    assert (metrics["env/timeouts"], metrics["env/failures"], metrics["turns/mean"]) == (1, 1, 3)


def test_a_step_that_breaks_on_some_replies_pushes_those_down(tiny_model, tmp_path):
    class Touchy(Echo):
        def step(self, reply):
            if self.turn == 1 and len(reply) % 2:
                raise ValueError("bad move")
            return replace(super().step(reply), reward=-1)

    run = runs.train(tiny_model(), tmp_path, steps=1, env=Touchy, **SGD)
    lines = runs.rollouts(run, 1)
    failed = [line for line in lines if line.get("failure")]
    assert {line["rewards"]["env"] for line in failed} == {-3}
    assert min(line["advantage"] for line in failed) < 0
    weights = centred(lines, [line["reward"] for line in lines])
    assert_one_step_of_autograd(tiny_model(), run, lines, weights)


def test_only_a_first_step_in_which_every_episode_fails_stops_the_run(tiny_model, tmp_path):
    settings = {"env": Fragile, "rollout": {"prompts": 1}, "steps": 2}
    rows = {"train": [runs.ROWS[2], runs.ROWS[0]], "eval": None, "shuffle": False}
    run = runs.train(tiny_model(), tmp_path / "later", data=rows, **settings)
    assert [line["failed"] for line in run.metrics] == [0, 4]
    with pytest.raises(covey.InputError, match=r"every episode \(4 of them\).*not this row"):
        runs.train(
            tiny_model(), tmp_path / "first", data=rows | {"train": runs.ROWS[:1]}, **settings
        )
    with pytest.raises(covey.InputError, match="every episode"):
        covey.evaluate(model=tiny_model(), data={"eval": runs.ROWS[:1]}, **settings)


def test_rewards_blend_with_the_environments_and_see_the_conversation(tiny_model, tmp_path):
    def seen(completion, completion_ids, messages, env_info):
        assert messages[-1]["content"] == completion and len(completion_ids) <= 10
        return len(messages) + env_info["turn"]

    rewards = [{"name": "env", "weight": 0.25}, {"name": seen, "in_process": True}]
    data = {"eval": [{"prompt": "1"}]}
    run = runs.train(tiny_model(), tmp_path, steps=1, env=Echo, rewards=rewards, data=data)
    for line in runs.rollouts(run, 1):
        total = sum(map(runs.checksum, replies(line)))
        assert line["rewards"] == {"env": pytest.approx(total), "seen": 9}
        assert line["reward"] == pytest.approx(total / 4 + 9)
    figures = covey.evaluate(run.path, env=Echo, rewards=rewards, data=data)
    assert figures["rewards"]["seen"] == 9
    assert figures["reward"] == pytest.approx(run.metrics[0]["eval/reward"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rewards": ["env"]}, "env is not set"),
        ({"env": Echo, "rewards": ["env", "env"]}, "list 'env' once"),
        ({"tools": ["calculator"], "rewards": []}, "none with a weight"),
        ({"env": "guessing", "data": {"train": [{"prompt": "Q"}]}}, "env needs 'answer'"),
    ],
)
def test_bad_settings_are_refused(tiny_model, tmp_path, settings, cause):
    with pytest.raises(covey.InputError, match=cause):
        runs.train(tiny_model(), tmp_path, **settings)


def test_a_run_repeats_bit_for_bit_also_when_it_is_resumed(tiny_model, tmp_path):
    whole = runs.train(tiny_model(), tmp_path / "whole", steps=3, env=Echo)
    runs.train(tiny_model(), tmp_path / "parts", steps=1, env=Echo)
    parts = runs.train(tiny_model(), tmp_path / "parts", steps=3, env=Echo)
    assert runs.rollouts(whole, 3) == runs.rollouts(parts, 3)
    first, second = runs.trained_tensors(whole), runs.trained_tensors(parts)
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_sft_trains_on_the_replies_of_a_reference_conversation(tiny_model, tmp_path):
    rows = [{"prompt": "1", "answer": "12", "response": ["c", "dd", "e"]}, runs.ROWS[0]]
    given = {"algorithm": {"preset": "sft"}, "data": {"train": rows}, "rollout": {"prompts": 2}}
    run = runs.train(tiny_model(), tmp_path, steps=1, env=Fragile, **given, **SGD)
    [line] = [line for line in runs.rollouts(run, 1) if not line.get("failure")]
    trained = [token for token, bit in zip(line["tokens"], line["mask"], strict=True) if bit]
    assert tiny.tokenizer().decode(trained) == "c<turn></s>dd<turn></s>e<turn></s>"
    assert_one_step_of_autograd(tiny_model(), run, [line], [1.0])


@pytest.mark.parametrize("when", ["always", "flat"])
def test_an_injected_reference_earns_the_environments_reward(tiny_model, tmp_path, when):
    rows = [{"prompt": "1", "answer": "31415", "response": ["5", "31415"]}]
    given = {"algorithm": {"inject_reference": when}, "data": {"train": rows}, "rewards": []}
    rollout = {"prompts": 1, "max_turns": 2}
    run = runs.train(tiny_model(), tmp_path, steps=1, env="guessing", rollout=rollout, **given)
    assert [line["advantage"] for line in runs.rollouts(run, 1)] == [-0.25] * 3 + [0.75]
    assert (run.metrics[0]["reward"], run.metrics[0]["env/unfinished"]) == (0, 1)


@pytest.fixture
def page(tmp_path, monkeypatch):
    """A working directory with the files of docs/environments.md."""
    monkeypatch.chdir(tmp_path)
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)


def test_the_pages_command_runs_and_its_run_can_be_evaluated(page, tiny_model):
    [command] = re.findall(r"^covey (train .*nim\.py.*)$", PAGE, re.MULTILINE)
    for arguments in (
        [*shlex.split(command), f"model={tiny_model()}", "out=run", "rollout.group_size=4"],
        ["eval", "run", "data.eval=nim.py:games"],
        ["sample", "run", "1"],
    ):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        assert not caught.value.code
    lines = runs.lines("run/rollouts/step-000001.jsonl")
    assert all(line["reward"] == line["env_info"]["won"] for line in lines)
    assert all(len(line["turns"]) > 1 for line in lines)


def test_the_pages_scheduler_and_tool_run(page, tiny_model):
    given = {"env": "retry.py:until_right", "tools": ["atlas.py:capital"]}
    model = tiny_model(max_position_embeddings=1024)
    run = runs.train(model, "run", steps=1, rollout={"max_turns": 2}, **given)
    assert (run.metrics[0]["turns/max"], run.metrics[0]["unscored"]) == (2, 0)


@pytest.mark.parametrize("recipe", ["guessing", "calculator"])
def test_the_recipes_run(recipe, tiny_model, tmp_path):
    run = covey.train(
        recipe,
        model=tiny_model(max_position_embeddings=1024),
        out=tmp_path,
        eval={"limit": 2},
        stages={"0.steps": 1, "1.steps": 1},
    )
    assert [line["env/failures"] for line in run.metrics] == [0, 0]
    assert run.metrics[0]["loss"] > 0 and run.metrics[1]["reward"] is not None


def test_the_pages_class_for_trl_runs(page, tiny_model):
    [command] = re.findall(r"^covey (train .*counter\.py.*)$", PAGE, re.MULTILINE)
    model = tiny_model(max_position_embeddings=1024)
    small = ["steps=1", "rollout.group_size=2", "rollout.max_tokens=4"]
    with pytest.raises(SystemExit) as caught:
        main([*shlex.split(command), f"model={model}", "out=run", *small])
    assert not caught.value.code
    for line in runs.lines("run/rollouts/step-000001.jsonl"):
        target = int(re.findall(r"\d", line["messages"][0]["content"])[0])
        assert line["rewards"] == {"near": -target / 10, "env": 0}
