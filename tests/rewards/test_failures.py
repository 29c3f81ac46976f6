"""What a failed episode scores, which episodes of a batch fail, and when failures stop a run."""

import asyncio
import random
import statistics

import numpy as np
import pytest
import torch

from covey.config.sections import RewardSettings
from covey.errors import InputError
from covey.learning.dynamic_sampling import Round
from covey.rewards import Grader
from covey.rollout import collect
from covey.rollout.collect import FailureGuard, RolloutSpec
from covey.rollout.evaluate import pass_at
from covey.runtime import notices
from covey.types import Turn
from tests.rewards.grading import grade, groups_of

ROW = {"prompt": "Q"}


def value(completion):
    return float(completion)


def grader(name=value, *others, **settings):
    rewards = [RewardSettings(name=name, in_process=True, **settings)]
    return Grader(rewards + [RewardSettings(**other) for other in others])


def sampled(*texts):
    groups = groups_of([ROW] * len(texts), *texts)
    for group in groups:
        for episode in group.episodes:
            episode.logprobs = torch.zeros(2)
    return groups


@pytest.mark.parametrize(
    ("settings", "texts", "expected"),
    [
        ({}, [["2", "x"], ["3"]], [2, 0, 3]),
        ({}, [["2", "x"], ["-3"]], [2, -3, -3]),
        ({"weight": -1}, [["2", "x"], ["-3"]], [-2, -2, 3]),
        ({"weight": -1}, [["-2", "x"]], [2, 0]),
        ({"on_error": "skip"}, [["2", "x"], ["-3"]], [2, None, -3]),
        ({"on_error": 0.5}, [["2", "x"], ["-3"]], [2, 0.5, -3]),
        ({}, [["nan", "x"]], [None, 0]),
    ],
)
def test_the_score_of_a_failed_call(settings, texts, expected):
    assert grade(grader(**settings), sampled(*texts)) == expected


def test_a_later_round_lowers_the_failures_of_an_earlier_one():
    spec = RolloutSpec(None, grader(), "never", 0, 1)
    first, second = sampled(["0", "x"]), sampled(["-4", "y"])
    asyncio.run(collect.grade(first, spec, Round(1, 0, 1)))
    asyncio.run(collect.grade(second, spec, Round(1, 0, 1, 1, earlier=first)))
    assert [e.reward for group in first + second for e in group.episodes] == [0, -4, -4, -4]


def test_a_reference_that_fails_is_not_compared():
    [group] = sampled(["1", "x", "x"])
    group.episodes[-1].logprobs = None
    spec = RolloutSpec(None, grader(), "always", 0, 1)
    asyncio.run(collect.grade([group], spec, Round(1, 0, 1)))
    assert [episode.reward for episode in group.episodes] == [1, 0, None]


@pytest.mark.parametrize(
    ("on_error", "earned", "expected"),
    [(None, 0, -2 - 3), (None, -7, -2 - 7), (-10, 0, -2 - 10), ("skip", 0, None)],
)
def test_a_broken_environment_fails_every_reward(on_error, earned, expected):
    [group] = sampled(["-2", "5"])
    honest, broken = group.episodes
    for episode, rewards in ((honest, [-1, -2]), (broken, [earned])):
        episode.turns = [Turn(1, reward) for reward in rewards]
        episode.messages = [{"role": "assistant", "content": "a"}] * len(rewards)
    broken.failure = "step raised"
    graded = grader(value, {"name": "env", "on_error": on_error}, on_error="skip")
    assert grade(graded, [group]) == [-5, expected]
    assert broken.trainable == (on_error != "skip")


def test_pass_at_k_counts_a_failure_as_wrong_and_leaves_out_a_skipped_one():
    for on_error, chance in ((1, 1 / 4), ("skip", 1 / 2)):
        grade(grader(on_error=on_error), groups := sampled(["1", "0", "x", "y"]))
        assert pass_at(groups, "value")[1] == pytest.approx(chance)


def above_the_mean(completions, prompts):
    values = [float(text) for text in completions]
    peers = [[v for v, p in zip(values, prompts, strict=True) if p == key] for key in prompts]
    return [float(v > statistics.mean(group)) for v, group in zip(values, peers, strict=True)]


def test_a_batch_fails_only_its_culprits_and_their_groups_are_still_compared():
    texts = [str(number) for number in range(64)]
    for index in random.Random(0).sample(range(64), 11):
        texts[index] = "x"
    rows = [texts[start : start + 8] for start in range(0, 64, 8)]
    groups = groups_of([{"prompt": str(number)} for number in range(8)], *rows)
    expected = [
        text != "x" and int(text) > statistics.mean(int(t) for t in row if t != "x")
        for row in rows
        for text in row
    ]
    assert grade(grader(above_the_mean), groups) == expected
    assert [e.failed for g in groups for e in g.episodes] == [text == "x" for text in texts]


def test_single_rows_are_narrowed_in_few_calls_and_then_graded_together():
    calls = []

    def judge(completions):
        calls.append(completions)
        return [float(text) * len(completions) for text in completions]

    rewards = grade(grader(judge), sampled(*["1"] * 300, "x", *["1"] * 211))
    assert rewards == [511] * 300 + [0] + [511] * 211
    assert len(calls) <= 1 + 3 * 8 + 1


def by_reshape(completions):
    return np.array(completions, dtype=float).reshape(-1, 4).ravel()


def by_slices(completions):
    return [float(completions[4 * g + m]) for g in range(len(completions) // 4) for m in range(4)]


@pytest.mark.parametrize("function", [by_reshape, by_slices])
def test_a_function_that_needs_whole_groups_fails_no_innocent_episode(function):
    assert grade(grader(function), sampled("1234", "5x78")) == [1, 2, 3, 4, 5, 0, 7, 8]


def steps(graded, *texts):
    guard = FailureGuard(graded, first_step=1)
    for step, replies in enumerate(texts, 1):
        grade(graded, groups := sampled(replies))
        guard.check(groups, step)


def test_a_reward_that_always_fails_stops_the_first_step_or_the_tenth_in_a_row():
    with pytest.raises(InputError, match=r"(?s)every episode.*ValueError.*on_error"):
        steps(grader(), "xy")
    steps(grader(), "1", *["xy"] * 9, "1", *["xy"] * 9)
    with pytest.raises(InputError, match="10 steps in a row"):
        steps(grader(), "1", *["xy"] * 10)
    steps(grader(on_error=0), *["xy"] * 11)


def test_a_slow_call_is_named_while_it_runs(monkeypatch, caplog):
    monkeypatch.setattr(notices, "_EARLIEST_NOTICE", 0.01)

    async def judge(completion):
        while not caplog.messages:
            await asyncio.sleep(0.01)
        return 1

    assert grade(grader(judge, timeout=20), sampled("abc")) == [1] * 3
    [notice] = caplog.messages
    assert all(fact in notice for fact in ("'judge'", "3 calls", "20 s"))
