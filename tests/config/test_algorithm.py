import json
import subprocess
import sys

import pytest

from covey.config.algorithm import PRESETS, RULES, Algorithm, AlgorithmSettings, resolve
from covey.errors import InputError
from covey.maths.rules import ClipRange, SoftGate
from covey.types import Sampling


def resolved(group_size=8, inexact=False, **settings):
    return resolve(AlgorithmSettings(**settings), group_size=group_size, inexact_sampler=inexact)


def test_it_imports_no_torch():
    code = "import sys, covey.config.algorithm; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_part_can_be_set_and_is_described():
    assert AlgorithmSettings.model_fields.keys() == Algorithm.model_fields.keys()
    assert all(field.description for field in AlgorithmSettings.model_fields.values())


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("inexact", [False, True])
def test_a_preset_is_silent_and_its_json_can_be_given_back_as_settings(preset, inexact, caplog):
    algorithm = resolved(preset=preset, inexact=inexact)
    assert resolved(**json.loads(algorithm.model_dump_json())) == algorithm
    assert not caplog.text


def test_zero_and_false_override_a_preset():
    assert resolved(preset="grpo", kl=0).kl == 0
    assert not resolved(preset="dapo", dynamic_sampling=False).dynamic_sampling


def test_a_table_changes_the_presets_rule_or_a_named_one():
    assert resolved(preset="grpo", weight={"high": 1.5}).weight == ClipRange(
        "ppo", "token", 0.8, 1.5, "drop", "pessimistic"
    )
    assert resolved(weight={"name": "sapo", "tau_negative": 2}).weight == SoftGate("sapo", 1, 2)
    assert resolved(preset="reinforce", weight={"high": 3}).weight == ClipRange("is", high=3)


def test_an_inexact_sampler_gets_a_mismatch_weight_only_where_the_ratio_misses_it():
    assert resolved(preset="grpo", inexact=True).mismatch == RULES["tis"]
    assert resolved(preset="grpo", inexact=True, mismatch="none").mismatch == "none"
    assert resolved(preset="grpo").mismatch == "none"
    assert resolved(inexact=True).mismatch == "none"


@pytest.mark.parametrize(
    "settings",
    [
        {"weight": "gspo"},
        {"weight": "topr"},
        {"weight": "dppo"},
        {"old": "learner"},
        {"loss": "mine.py:loss"},
    ],
)
def test_a_presets_centering_gives_way_but_the_users_is_refused(settings, caplog):
    assert resolved(**settings).centering == 0
    assert "algorithm.centering is off" in caplog.text
    with pytest.raises(InputError, match=r"centering cannot work.*centering = 0"):
        resolved(centering=32, **settings)


def test_a_control_run_logs_centering_without_applying_it(caplog):
    algorithm = resolved(log_centering=16)
    assert (algorithm.centering, algorithm.top_logprobs(Sampling())) == (0, 16)
    assert not caplog.text


def test_the_users_own_rule_is_centred_only_on_request():
    assert resolved(weight="mine.py:rule").centering == 0
    assert resolved(weight="mine.py:rule", centering=8).centering == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "grppo"}, "Did you mean 'grpo'"),
        ({"weight": "tiss"}, "algorithm.weight.*Did you mean 'tis'"),
        ({"advantage": "grpo"}, "algorithm.advantage.*file.py:name"),
        ({"weight": {"name": "sapo", "high": 2}}, "'sapo' has no high"),
        ({"weight": {"name": "none", "high": 2}}, "'none' has no high"),
        ({"weight": {"tau_positive": 2}}, "'tis' has no tau_positive"),
        ({"preset": "grpo", "weight": {"low": 0.2, "high": 0.28}}, "must hold 1"),
        ({"weight": {"name": "dppo", "outside": "clamp"}}, "cannot be clamped"),
        ({"preset": "rloo", "scale": "gdpo"}, "kl_in_reward = false"),
        ({"scale": "gdpo", "advantage": "mine.py:f"}, "rewards_by_name"),
        ({"drop_flat": True, "flat_advantage": 1}, "Set only one"),
        ({"minibatches": 2, "minibatch_size": 4}, "Set only one"),
        ({"centering": 8, "log_centering": 8}, "control run"),
        ({"dual_clip": 0.3}, "above 1"),
        ({"group_size": 1}, "group_size is 1"),
        ({"group_size": 1, "flat_advantage": 1, "dynamic_sampling": True}, "group_size is 1"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        resolved(**settings)


@pytest.mark.parametrize("settings", [{"preset": "sft"}, {"flat_advantage": 1}])
def test_a_group_of_one_is_allowed_where_it_can_learn(settings):
    resolved(group_size=1, **settings)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"preset": "is", "centering": 8}, "centering"),
        ({"mismatch": "tis"}, "mismatch"),
        ({"preset": "grpo", "weight": "dapo"}, "weight"),
        ({"preset": "grpo", "dual_clip": 3}, "dual_clip"),
        ({"kl_in_reward": True}, "kl_in_reward"),
        ({"kl_bias_correction": True}, "kl_bias_correction"),
        ({"preset": "rloo", "kl_bias_correction": True}, "kl_bias_correction"),
        ({"resample_rounds": 5}, "resample_rounds"),
        ({"advantage": "reinforce++"}, "advantage"),
        ({"preset": "sft", "dynamic_sampling": True}, "dynamic_sampling"),
        ({"preset": "reinforce", "loss": "mine.py:f", "weight": "tis"}, "weight"),
    ],
)
def test_what_does_nothing_gets_one_warning(settings, key, caplog):
    resolved(**settings)
    (message,) = caplog.messages
    assert message.startswith(f"algorithm.{key} ") and "does nothing" in message


def test_sft_ignores_the_options_that_need_samples():
    assert resolved(preset="sft", dynamic_sampling=True, centering=8) == resolved(preset="sft")


def test_the_head_is_recorded_only_for_centering_or_a_kept_set():
    plain = resolved(preset="reinforce")
    assert resolved().top_logprobs(Sampling()) == 32
    assert plain.top_logprobs(Sampling(repetition_penalty=1.2)) == 0
    assert plain.top_logprobs(Sampling(top_k=50)) >= 50
    assert plain.top_logprobs(Sampling(top_p=0.9)) > 0
