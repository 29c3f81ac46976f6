import json
import subprocess
import sys
from pathlib import Path

import pytest

from covey.config import load
from covey.config.loading import recipes
from covey.errors import InputError


def refusal(*arguments, **keywords):
    with pytest.raises(InputError) as caught:
        load(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads_and_names_its_folder(name):
    settings = load(name)
    assert settings.out == f"runs/{name}"
    assert (settings.rewards or settings.env) and settings.data.train and settings.data.eval


def test_the_quickstart_uses_the_number_reward_alone():
    settings = load("arithmetic")
    assert settings.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert [reward.name for reward in settings.rewards] == ["number"]


def test_loading_imports_no_torch():
    code = "import sys, covey.config as c; c.load('arithmetic'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_later_sources_win_key_by_key_and_leave_the_config_alone():
    config = {"model": "m", "rollout": {"prompts": 1, "group_size": 2, "max_tokens": 3}}
    before = json.dumps(config)
    settings = load(
        config, ["rollout.group_size=4", "rollout.max_tokens=5"], {"rollout": {"max_tokens": 6}}
    )
    rollout = settings.rollout
    assert (rollout.prompts, rollout.group_size, rollout.max_tokens) == (1, 4, 6)
    assert json.dumps(config) == before


def test_python_objects_pass_through_and_paths_become_text():
    def judge(completion):
        return 1.0

    rows = [{"prompt": "a", "a.b": True}]
    given = {"model": Path("m"), "out": Path("o"), "data": {"train": rows, "eval": Path("e.jsonl")}}
    settings = load(settings=given | {"rewards": [judge, {"name": judge, "weight": 2}, "number"]})
    assert (settings.model, settings.out, settings.data.eval) == ("m", "o", "e.jsonl")
    assert settings.data.train is rows
    assert [(r.name, r.weight) for r in settings.rewards] == [(judge, 1), (judge, 2), ("number", 1)]
    assert load({"model": "m", "rewards": judge}).rewards[0].name is judge


def test_a_tilde_is_the_home_folder():
    settings = load({"model": "m"}, ["out=~/runs/a", "data.train=~/rows.jsonl"])
    assert settings.out == f"{Path.home()}/runs/a"
    assert settings.data.train == f"{Path.home()}/rows.jsonl"


def test_epochs_and_steps_replace_each_other():
    assert load("arithmetic", ["epochs=2"]).epochs == 2
    settings = load({"model": "m", "epochs": 2}, ["steps=7"])
    assert (settings.steps, settings.epochs) == (7, None)
    assert "epochs=2: steps is set too" in refusal("arithmetic", ["steps=1", "epochs=2"])
    assert "steps is set too" in refusal({"model": "m", "steps": 1, "epochs": 2})


def test_a_recipes_held_out_set_goes_with_its_training_data(caplog):
    assert load("gsm8k", ["data.train=mine.jsonl"]).data.eval is None
    assert "Set data.eval" in caplog.text
    caplog.clear()
    assert load("gsm8k", ["data.train=a.jsonl", "data.eval=b.jsonl"]).data.eval == "b.jsonl"
    assert load("arithmetic", ["data.train=arithmetic"]).data.eval == "arithmetic:test"
    assert load("arithmetic", ["data.train=a", "data.eval=arithmetic:test"]).data.eval is not None
    own = {"model": "m", "data": {"train": "a", "eval": "b"}}
    assert load(own, ["data.train=c"]).data.eval == "b"
    assert not caplog.text


def test_a_column_adjusts_the_rule_that_was_named():
    config = {"model": "m", "algorithm": {"weight": "ppo"}}
    weight = load(config, ["algorithm.weight.high=1.5"]).algorithm.weight
    assert (weight.name, weight.high) == ("ppo", 1.5)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("lr=1e-4", "unknown setting 'lr'. Did you mean 'optimizer.lr'?"),
        ("stpes=3", "Did you mean 'steps'?"),
        ("Steps=3", "Did you mean 'steps'?"),
        ("rollout.groupsize=3", "Did you mean 'rollout.group_size'?"),
        ("rolout.group_size=3", "Did you mean 'rollout'?"),
        ("rollout.lr=3", "Did you mean 'optimizer.lr'?"),
        ("lora.zzz=3", "Choose from: alpha, experts, merge, rank, targets"),
        ("algorithm.weight.hihg=3", "Did you mean 'algorithm.weight.high'?"),
        ("rewards=[{name=number,wieght=2}]", "Did you mean 'rewards[0].weight'?"),
        ("rewards=[{weight=2}]", "rewards[0] needs a name"),
        ("steps=many", "steps must be a whole number, not 'many'"),
        ("steps=true", "steps must be a whole number, not true"),
        ("steps=1.5", "steps must be a whole number, not 1.5"),
        ("steps=0", "steps must be greater than 0, but is 0"),
        ("steps=[1]", "steps must be a whole number"),
        ("optimizer.lr=nan", "optimizer.lr must be a finite number"),
        ("optimizer.lr=false", "optimizer.lr must be a number, not false"),
        ("optimizer.betas=[0.9,false]", "optimizer.betas[1] must be a number, not false"),
        ("optimizer.betas=0.9", "optimizer.betas has too few items"),
        ("optimizer=sgd", "optimizer must be a table, not 'sgd'. Its keys are: name, lr"),
        ("optimizer.name=adam", "Did you mean 'adamw'?"),
        ("algorithm.weight.high=big", "algorithm.weight.high must be a number, not 'big'"),
        ("data.shuffle=maybe", "data.shuffle must be true or false"),
        ("rewards=[number", "expected a comma or ]"),
        ("rewards=[number]x", "unexpected 'x'"),
        ("steps", "expected key=value"),
        ("out=", "the value is missing"),
    ],
)
def test_a_bad_override_is_named_with_its_fix(override, expected):
    message = refusal("arithmetic", ["seed=1", override, "rollout.prompts=2"])
    assert message.startswith(f"{override}: ")
    assert expected in message


def test_a_missing_config_or_model_says_what_to_do(tmp_path):
    (tmp_path / "mine.toml").touch()
    assert "Did you mean 'arithmetic'?" in refusal("arithmatic")
    assert f"Did you mean '{tmp_path}/mine.toml'?" in refusal(tmp_path / "mine.tml")
    assert f"model={tmp_path}" in refusal(tmp_path)
    assert "No model is set" in refusal(None, ["steps=1"])
    assert "Did you mean 'model'?" in refusal(None, ["modle=m"])


def test_an_override_that_every_stage_hides_is_pointed_out(caplog):
    load("calculator", ["rollout.group_size=2", "steps=3"])
    load("calculator", ["optimizer.lr=1e-5"], over_stages=True)
    assert not caplog.messages
    load("calculator", ["optimizer.lr=1e-5"])
    assert "optimizer.lr does nothing" in caplog.text and "stages.0.optimizer.lr" in caplog.text
