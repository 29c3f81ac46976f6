"""Prompt selection, on simulated groups whose true rewards are known, and in real runs."""

import json
import statistics
from collections import Counter
from dataclasses import replace
from itertools import chain
from random import Random

import pytest
import torch

from covey import data
from covey.config.sections import DataSettings
from covey.contracts import Progress
from covey.run.load_settings import for_training
from covey.training.build import prepare_run
from covey.training.selection import SelectiveFeed
from covey.types import Episode, Group
from tests import runs

REPLY = Episode([1], [1], torch.zeros(1), None, None, "", "stop", 0)
# Half are solved, a quarter are hopeless, and a quarter are within reach.
ROWS = [
    {"id": str(n), "prompt": f"Q{n}", "chance": [1, 1, 0, 0.3][n % 4], "kind": "ab"[n % 5 == 0]}
    for n in range(120)
]


def selective(rows=ROWS, balance=None, enabled=True):
    settings = DataSettings(train=rows, balance=balance)
    feed = data.Feed(data.training_rows(settings, 0), shuffle=True, seed=0, balance=balance)
    return SelectiveFeed(feed, 0, enabled=enabled)


def step(feed, random, prompts=40, **fields):
    """The examples of one simulated step, and the metrics that selection reports."""
    groups = []
    for example in feed.take(prompts):
        rewards = [float(random.random() < example.columns["chance"]) for _ in range(8)]
        episodes = [
            replace(REPLY, reward=each, rewards={"right": each}, **fields) for each in rewards
        ]
        groups.append(Group(example, episodes))
    return [group.example for group in groups], feed.record(groups, ["right"])


def taken(feed, steps, column="id", **options):
    random = Random(0)
    batches = (step(feed, random, **options)[0] for _ in range(steps))
    return [[example.columns[column] for example in batch] for batch in batches]


def test_the_first_epoch_is_uniform_and_later_ones_favour_mixed_rows():
    assert taken(selective(), 3) == taken(selective(enabled=False), 3)
    chances = Counter(chain(*taken(selective(), 30, "chance")[9:]))
    assert chances[0.3] / chances.total() > 0.55


def test_every_flat_row_comes_back():
    assert len(set(chain(*taken(selective(), 120)[9:]))) == len(ROWS)


def test_the_reported_reward_is_that_of_all_the_rows():
    feed, random = selective(), Random(0)
    steps = [step(feed, random) for _ in range(200)][9:]
    true = statistics.mean(row["chance"] for row in ROWS)
    sampled = statistics.mean(e.columns["chance"] for examples, _ in steps for e in examples)
    assert true - sampled > 0.1
    for key in ("reward", "rewards/right/mean"):
        assert statistics.mean(each[key] for _, each in steps) == pytest.approx(true, abs=0.02)


def test_each_steps_reward_is_close_to_that_of_the_rows_whose_turn_it_was():
    feed, random, errors = selective(), Random(0), []
    for chances in taken(selective(enabled=False), 150, "chance", prompts=8):
        _, metrics = step(feed, random, prompts=8)
        if metrics["prompts/substituted"]:
            errors.append(abs(metrics["reward"] - statistics.mean(chances)))
    assert len(errors) > 100
    assert max(errors) < 0.2


def test_each_step_keeps_the_shares_of_data_balance():
    rows = [row | {"chance": 1} if row["kind"] == "b" else row for row in ROWS]
    auto, uniform = ({"balance": {"kind": "equal"}, "enabled": each} for each in (True, False))
    assert taken(selective(rows, **auto), 12) != taken(selective(rows, **uniform), 12)
    kinds = taken(selective(rows, **auto), 12, "kind")
    assert kinds == taken(selective(rows, **uniform), 12, "kind")


def test_a_lone_mixed_row_substitutes_once_a_step():
    rows = [row | {"chance": 0.5 if row["id"] == "7" else 0} for row in ROWS]
    counts = [ids.count("7") for ids in taken(selective(rows), 12)]
    assert sum(counts) > 4
    assert max(counts) == 1


def test_a_group_that_is_flat_by_failure_keeps_its_turn():
    failing = taken(selective(), 9, errors={"right": "the judge is down"})
    assert failing == taken(selective(enabled=False), 9)


def test_the_state_resumes_exactly_through_json_and_a_fork_leaves_it_alone():
    feed, resumed = selective(), selective()
    taken(feed, 7)
    resumed.restore(json.loads(json.dumps(feed.state())))
    assert taken(feed.fork(), 6) == taken(resumed, 6) == taken(feed, 6)


def flat_for_most(completion, answer):
    return runs.checksum(completion) if answer in ("3", "12", "21") else 0.0


def test_a_resumed_run_selects_and_trains_as_a_whole_one(tiny_model, tmp_path):
    given = {"rewards": [{"name": flat_for_most, "in_process": True}], "steps": 7}
    whole = runs.train(tiny_model(), tmp_path / "whole", **given)
    runs.train(tiny_model(), tmp_path / "parts", **given | {"steps": 4})
    parts = runs.train(tiny_model(), tmp_path / "parts", **given)
    assert any(line["prompts/substituted"] for line in whole.metrics[4:])
    assert [line["reward"] for line in parts.metrics] == [line["reward"] for line in whole.metrics]
    torch.testing.assert_close(
        runs.trained_tensors(parts), runs.trained_tensors(whole), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("given", "selects"),
    [
        ({}, True),
        ({"data": {"selection": "uniform"}}, False),
        ({"rollout": {"prompts": "all"}}, False),
        ({"algorithm": {"preset": "sft"}}, False),
        ({"algorithm": {"inject_reference": "flat"}}, False),
        ({"algorithm": {"flat_advantage": 0.1}}, False),
    ],
)
def test_selection_is_off_where_a_flat_group_teaches(tiny_model, tmp_path, given, selects):
    settings = for_training(runs.settings(tiny_model(), tmp_path / "run", **given))
    with prepare_run(settings, Progress()) as run:
        assert bool(run.plan.at(1).feed.record([], [])) == selects
