"""The algorithm's options in whole runs, judged by what the run folder holds."""

from pathlib import Path
from statistics import mean

import pytest
import torch

from covey.config.algorithm import PRESETS
from covey.errors import RunError
from tests import runs


def same_weights(one, other):
    one, other = runs.trained_tensors(one), runs.trained_tensors(other)
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"sft"}))
def test_every_preset_trains_with_a_ratio_of_1_under_truncation(tiny_model, tmp_path, preset):
    rollout = {"top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2, "max_tokens": 40}
    algorithm = {"preset": preset, "minibatches": 2}
    run = runs.train(tiny_model(), tmp_path, rollout=rollout, algorithm=algorithm)

    for line in run.metrics:
        assert line["grad_norm"] > 0
        assert line["gap/abs_max"] < 1e-3
    if runs.record(run)["algorithm"]["kl"]:
        assert run.metrics[1]["kl"] > 1e-4


def test_dynamic_sampling_trains_on_mixed_groups_and_reports_them_all(tiny_model, tmp_path):
    def odd_answers_only(completion, answer):
        return runs.checksum(completion) * (int(answer) % 2)

    run = runs.train(
        tiny_model(),
        tmp_path,
        steps=1,
        rewards=[{"name": odd_answers_only, "in_process": True}],
        data={"shuffle": False},
        rollout={"prompts": 4},
        algorithm={"dynamic_sampling": True},
    )

    (metrics,), episodes = run.metrics, runs.rollouts(run, 1)
    trained = [episode for episode in episodes if episode["advantage"] is not None]
    assert metrics["groups/resampled"] == len(episodes) / 4 - 4 > 0
    assert len(trained) == 16 and all(episode["advantage"] for episode in trained)
    assert metrics["reward"] == pytest.approx(mean(episode["reward"] for episode in episodes))


def test_a_resumed_run_keeps_its_schedule_shuffles_and_reference(tiny_model, tmp_path):
    settings = {
        "steps": 3,
        "algorithm": {"preset": "grpo", "epochs": 2, "minibatches": 2},
        "optimizer": {"schedule": "linear", "warmup": 2},
    }
    unbroken = runs.train(tiny_model(), tmp_path / "whole", **settings)
    runs.train(tiny_model(), tmp_path / "broken", callbacks=[lambda *_: True], **settings)
    resumed = runs.train(tiny_model(), tmp_path / "broken", **settings)

    assert same_weights(resumed, unbroken)
    rates = [line["lr"] for line in runs.lines(Path(resumed.path, "updates.jsonl"))]
    assert rates == pytest.approx([0.005, 0.01] + [0.001 * left for left in range(10, 0, -1)])


def test_gradients_that_are_not_finite_stop_the_run_at_its_last_good_state(tiny_model, tmp_path):
    def scaled(completion, size):
        return runs.checksum(completion) * size

    rows = [{"prompt": f"{i} =", "size": 1.0 if i < 3 else 1e300} for i in range(12)]
    settings = {
        "rewards": [{"name": scaled, "in_process": True}],
        "data": {"train": rows, "shuffle": False},
    }
    with pytest.raises(RunError, match="not finite"):
        runs.train(tiny_model(), tmp_path / "bad", steps=4, **settings)
    assert list((tmp_path / "bad" / "checkpoints").iterdir())

    saved = runs.train(tiny_model(), tmp_path / "bad", steps=3, **settings)
    assert [line["updates/skipped"] for line in saved.metrics] == [0, 1, 1]
    assert same_weights(saved, runs.train(tiny_model(), tmp_path / "good", steps=1, **settings))


def test_the_users_own_functions_need_no_edit_to_covey(tiny_model, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "def advantage(rewards): return 2 * rewards\n"
        "def loss(logprobs, advantages): return -advantages * logprobs\n"
    )
    algorithm = {"preset": "reinforce", "advantage": f"{file}:advantage"}
    stock = runs.train(tiny_model(), tmp_path / "stock", algorithm=algorithm)
    own = runs.train(tiny_model(), tmp_path / "own", algorithm=algorithm | {"loss": f"{file}:loss"})

    assert all(line["advantage"] == 2 * line["reward"] for line in runs.rollouts(own, 1))
    assert same_weights(own, stock)
