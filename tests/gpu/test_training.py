"""Whole runs on the GPU, through `covey.train`, give what the same runs give on the CPU."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM

import covey
from covey.config.schema import merge
from covey.kernels.cuda_graphs import CudaGraphs
from tests import runs
from tests.engines import spy
from tests.envs.test_runs import Echo
from tests.models.test_source import assert_sampled_by
from tests.training.test_export import covey_export

pytestmark = [pytest.mark.backends, pytest.mark.usefixtures("gpu")]

# AdamW would turn the rounding in a gradient near 0 into a whole step.
SMALL = {
    "rollout": {"prompts": 2, "group_size": 3, "max_tokens": 5},
    "optimizer": {"name": "sgd", "lr": 0.3},
}
FEATURES = {
    "lora": {},
    "all weights": {"lora": {"rank": 0}},
    "merge": {"lora": {"merge": True}},
    "kl": {"algorithm": {"kl": 0.5}},
    "centering": {"algorithm": {"centering": 8}},
    "top-p": {"rollout": {"top_p": 0.9}},
    "top-k": {"rollout": {"top_k": 5}},
    "penalty": {"rollout": {"repetition_penalty": 1.5}},
    "sampling ahead": {"steps": 3, "rollout": {"max_staleness": 1}},
}


@pytest.fixture
def model(tiny_model):
    """Its vocabulary is large enough for top-p to take more than one search."""
    return tiny_model("qwen3", vocab_size=200)


def train(model, out, device="cuda", graphs=True, **given):
    with pytest.MonkeyPatch.context() as patch:
        graphed = spy(patch, CudaGraphs, "run")
        run = runs.train(model, out, device=device, **merge(SMALL, given))
    assert bool(graphed) == graphs  # A fallback would give the same numbers.
    return run


def assert_same_runs(actual, expected):
    for line, expected_line in zip(actual.metrics, expected.metrics, strict=True):
        episodes, expected_episodes = (runs.rollouts(r, line["step"]) for r in (actual, expected))
        for episode, expected_episode in zip(episodes, expected_episodes, strict=True):
            assert episode["tokens"] == expected_episode["tokens"]
            assert episode["logprobs"] == pytest.approx(expected_episode["logprobs"], abs=1e-3)
        assert expected_line["grad_norm"] > 0
        for key in ("grad_norm", "gap/abs_max", "kl"):
            wanted = pytest.approx(expected_line.get(key) or 0, rel=1e-3, abs=1e-4)
            assert (line.get(key) or 0) == wanted, key
    tensors = runs.trained_tensors(actual), runs.trained_tensors(expected)
    torch.testing.assert_close(*tensors, atol=1e-4, rtol=0)


@pytest.fixture
def assert_as_on_the_cpu(gpu, tmp_path):
    def compare(model, graphs=True, **given):
        run = train(model, tmp_path / "gpu", graphs=graphs, **given)
        with gpu.switched_off() if gpu else nullcontext():
            assert_same_runs(run, train(model, tmp_path / "cpu", "cpu", graphs=False, **given))
        return run

    return compare


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_trains_as_on_the_cpu(model, assert_as_on_the_cpu, feature):
    assert_as_on_the_cpu(model, **FEATURES[feature])


@pytest.mark.parametrize(
    ("family", "graphs"), [("gpt2", True), ("gemma2", True), ("mixtral", False), ("bloom", False)]
)
def test_other_families_train_as_on_the_cpu(tiny_model, assert_as_on_the_cpu, family, graphs):
    """In float32, a mixture of experts waits for the device. Bloom takes the general path."""
    assert_as_on_the_cpu(tiny_model(family), graphs=graphs)


def test_episodes_of_several_turns_train_as_on_the_cpu(model, assert_as_on_the_cpu):
    assert_as_on_the_cpu(model, env=Echo, rewards=[])


def test_nf4_trains_as_on_the_cpu(tiny_model, assert_as_on_the_cpu):
    pytest.importorskip("bitsandbytes")
    model = tiny_model(hidden_size=64, intermediate_size=64, head_dim=16)
    assert_as_on_the_cpu(model, quantize="nf4")


@pytest.mark.parametrize("rank", [4, 0])
def test_in_bfloat16_the_gap_stays_at_rounding_after_updates(model, tmp_path, rank):
    given = {"dtype": "bfloat16", "lora": {"rank": rank}, "optimizer": {"name": "adamw"}}
    run = train(model, tmp_path / "run", steps=3, **merge(given, {"optimizer": {"lr": 0.03}}))
    assert all(line["grad_norm"] > 0 and line["gap/abs_max"] < 0.06 for line in run.metrics)


@pytest.mark.parametrize("lora", [{}, {"rank": 0}, {"merge": True}], ids=str)
def test_a_resumed_run_is_the_unbroken_one(model, tmp_path, lora):
    given = {"lora": lora, "optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-4}}
    train(model, tmp_path / "resumed", steps=1, **given)
    resumed = train(model, tmp_path / "resumed", **given)
    assert_same_runs(resumed, train(model, tmp_path / "unbroken", **given))


def test_the_exported_model_is_the_one_that_sampled(model, tmp_path):
    run = train(model, tmp_path / "run", checkpoint={"every": 1})
    assert covey_export(f"{run.path}@1", tmp_path / "first") == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    assert_sampled_by(exported, runs.rollouts(run, 2))


def test_evaluation_during_and_after_a_run_is_as_on_the_cpu(model, tmp_path, assert_as_on_the_cpu):
    data = {"train": runs.ROWS[:4], "eval": runs.ROWS[4:]}
    run = assert_as_on_the_cpu(model, data=data, optimizer={"lr": 3})
    rewards = [
        [line["reward"] for line in runs.lines(tmp_path / device / "evals.jsonl")]
        for device in ("gpu", "cpu")
    ]
    assert rewards[0] == rewards[1] and len(set(rewards[0])) > 1
    again = {"rewards": [{"name": runs.checksum, "in_process": True}], "data": data}
    assert covey.evaluate(run.path, **again)["reward"] == pytest.approx(rewards[0][-1])
