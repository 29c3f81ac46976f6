"""The same rollouts through TRL's GRPOTrainer and through covey.

Opt-in: COVEY_TRL_PYTHON names an interpreter that has TRL 1.20. Each side takes two plain SGD
updates on the step, so that the second has ratios away from 1 and a distance from the reference.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from covey.types import Sampling
from tests import engines
from tests.learning import steps

PYTHON = os.environ.get("COVEY_TRL_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="COVEY_TRL_PYTHON is not set")

SAMPLING = Sampling(temperature=0.7)
WEIGHTS = {"first": 1.0, "second": 0.3}
FIRST = [[1, 0, 0, 1], [0, 1, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0]]
SECOND = [[0.1, 0.9, None, 0.4], [0.5, 0.5, 0.2, 0.7], [0, 0, 0, 0], [2, 0, 1, 3]]
LR = 1.0

GRPO = {"loss_type": "grpo", "beta": 0.04}
CASES = {
    "grpo": ({"preset": "grpo"}, GRPO | {"use_bias_correction_kl": False}),
    "grpo, KL bias corrected": ({"preset": "grpo", "kl_bias_correction": True}, GRPO),
    "dr_grpo": ({"preset": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (
        {"preset": "dapo"},
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    ),
    "gspo": (
        {"preset": "gspo"},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
    "cispo": ({"preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "sapo": ({"preset": "sapo"}, {"loss_type": "sapo"}),
    "dual clip": (
        {"preset": "grpo", "kl": 0, "reduce": "token", "dual_clip": 1.5},
        {"loss_type": "dapo", "delta": 1.5},
    ),
    "batch scale": (
        {"preset": "grpo", "kl": 0, "scale": "batch"},
        {"loss_type": "grpo", "scale_rewards": "batch"},
    ),
    "gdpo": (
        {"preset": "grpo", "kl": 0, "scale": "gdpo"},
        {"loss_type": "grpo", "multi_objective_aggregation": "normalize_then_sum"},
    ),
}


def rollouts(folder):
    built = engines.build(folder, rank=0, stir=False)
    groups = steps.sample_groups(built.sampler, FIRST, SAMPLING, top_logprobs=0)
    seconds = [value for own in SECOND for value in own]
    for episode, second in zip(steps.episodes_of(groups), seconds, strict=True):
        episode.rewards = {"first": episode.reward, "second": second}
        episode.reward += WEIGHTS["second"] * (second or 0)
        if episode.finish == "stop":  # TRL tells that by the end token
            episode.tokens[-1] = steps.END
    return built, groups


@pytest.fixture(scope="module")
def trl(tiny_model, tmp_path_factory):
    episodes = [
        {
            "prompt_ids": episode.tokens[: episode.mask.index(1)],
            "completion_ids": episode.completion_ids,
            "logprobs": episode.logprobs.tolist(),
            "rewards": episode.rewards,
        }
        for episode in steps.episodes_of(rollouts(tiny_model())[1])
    ]
    options = {
        "temperature": SAMPLING.temperature,
        "max_completion_length": steps.MAX_TOKENS,
        "reward_weights": list(WEIGHTS.values()),
        "learning_rate": LR,
        "num_iterations": 2,
        "max_steps": 2,
    }
    cases = {name: theirs for name, (_, theirs) in CASES.items()}
    job = {"model": tiny_model(), "group_size": 4, "episodes": episodes}
    folder = tmp_path_factory.mktemp("trl")
    (folder / "job.json").write_text(json.dumps(job | {"options": options, "cases": cases}))
    script = Path(__file__).with_name("trl_side.py")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        [PYTHON, script, folder / "job.json", folder / "out.pt"], check=True, env=offline
    )
    return torch.load(folder / "out.pt")


@pytest.mark.parametrize("name", CASES)
def test_advantages_and_gradients_agree(tiny_model, trl, name):
    built, groups = rollouts(tiny_model())
    learner = steps.Watched(built)
    chosen = steps.stage(SAMPLING, {"lr": LR}, WEIGHTS, epochs=2, **CASES[name][0])

    outcome = steps.run_step(chosen, groups, learner)

    for episode, theirs in zip(steps.episodes_of(groups), trl[name]["advantages"], strict=True):
        if episode.advantage is None:
            assert name == "dapo" and episode.finish == "length"
        else:
            assert episode.advantage == pytest.approx(theirs, abs=1e-5)
    for ours, theirs in zip(learner.updates, trl[name]["gradients"], strict=True):
        steps.assert_same_gradient(ours.gradient, engines.flat(map(theirs.get, built.parameters)))
    limited = (
        steps.update_lines(outcome)[1]["weight/clipped"]
        + steps.update_lines(outcome)[1]["weight/dropped"]
    )
    assert name == "sapo" or 0 < limited < 1
