"""A run is one experiment: what a resume refuses, what it keeps, and what it never rewrites."""

import json
import shutil
from pathlib import Path

import pytest

import covey
from covey.config import algorithm, loading
from covey.config.settings import OptimizerSettings, Provenance, Settings
from covey.errors import InputError
from covey.run import load_settings
from covey.run.folder import FolderLost
from tests import runs, tiny
from tests.run.folders import contents

SMALL = {"rollout": {"prompts": 1, "group_size": 2, "max_tokens": 3}, "steps": 1}
HELD_OUT = {"eval": [{"prompt": "9 + 9 ="}]}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model(), "model")


def train(**settings):
    return runs.train("model", "run", **SMALL | settings)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def kept_files():
    return {name: data for name, data in contents(Path("run")).items() if name != "report.html"}


def test_another_config_tokenizer_or_template_is_refused_with_the_difference():
    train()
    before = kept_files()
    edits = {
        r"model: config\.rms_norm_eps: was 1e-06, is 0\.5": lambda: edit_json(
            "model/config.json", rms_norm_eps=0.5
        ),
        "tokenizer: ": lambda: edit_json("model/tokenizer_config.json", eos_token=tiny.TURN),
        "chat template: was": lambda: Path("model/chat_template.jinja").write_text(
            tiny.CHAT_TEMPLATE + "="
        ),
    }
    for difference, edit in edits.items():
        shutil.copytree("model", "saved")
        edit()
        with pytest.raises(InputError, match=difference) as refusal:
            train(steps=2, accept_changes=True)
        assert "accept_changes" not in str(refusal.value)
        shutil.rmtree("model")
        Path("saved").rename("model")
    assert kept_files() == before
    assert len(train(steps=2).metrics) == 2


def test_a_second_experiment_never_returns_the_first_ones_result():
    def experiment(sign):
        return train(rewards=[{"name": lambda completion: sign, "in_process": True}])

    assert experiment(1).metrics[0]["reward"] == experiment(1).metrics[0]["reward"] == 1
    with pytest.raises(InputError, match="sign"):
        experiment(-1)


def test_a_mended_reward_is_refused_until_it_is_accepted_and_then_recorded():
    Path("judge.py").write_text("from limits import TOP\n\njudge = lambda completion: TOP\n")
    Path("limits.py").write_text("TOP = 1\n")
    given = {"rewards": [{"name": "judge.py:judge", "in_process": True}], "data": HELD_OUT}
    first = train(**given).metrics
    Path("limits.py").write_text("TOP = 20\n")
    with pytest.raises(InputError, match=r"(?s)limits\.py.*accept_changes=true"):
        train(**given, steps=2)
    with pytest.raises(InputError, match="would train nothing"):
        train(**given, accept_changes=True)

    run = train(**given, steps=2, accept_changes=True)
    assert run.metrics[:1] == first and run.metrics[1]["reward"] == 20
    record = runs.record(run)
    [change] = record["changes"]
    assert (change["step"], change["accepted"], record["accept_changes"]) == (1, True, False)
    assert any("limits.py" in line for line in change["what"])
    evaluations = runs.lines("run/evals.jsonl")
    assert [line.get("reward_version") for line in evaluations] == [None, None, 1]
    assert runs.record(train(**given, steps=3))["changes"] == [change]


@pytest.mark.parametrize(
    "change", [{}, {"dtype": "bfloat16"}, {"eval": {"samples": 1, "by": "prompt"}}]
)
def test_the_same_command_leaves_a_finished_run_as_it_was(change, caplog):
    train(data=HELD_OUT)
    before = kept_files()
    train(data=HELD_OUT, **change)
    assert kept_files() == before
    assert ("is finished" in caplog.text) == bool(change)


def test_a_change_of_hardware_on_a_resume_is_recorded():
    train()
    [change] = runs.record(train(steps=2, dtype="bfloat16"))["changes"]
    assert change == {"step": 1, "what": ['dtype: was "float32", is "bfloat16"'], "accepted": False}


def test_a_better_default_neither_blocks_nor_changes_a_run(monkeypatch):
    train()
    monkeypatch.setattr(OptimizerSettings.model_fields["eps"], "default", 0.5)
    monkeypatch.setitem(algorithm.PRESETS, "covey", algorithm.PRESETS["covey"] | {"reduce": "sum"})
    try:
        for section in (OptimizerSettings, Settings):
            section.model_rebuild(force=True)
        resumed = runs.record(train(steps=2))
        new = runs.record(runs.train("model", "new", **SMALL))
    finally:
        monkeypatch.undo()
        for section in (OptimizerSettings, Settings):
            section.model_rebuild(force=True)
    assert (resumed["optimizer"]["eps"], resumed["algorithm"]["reduce"]) == (1e-8, "token")
    assert (new["optimizer"]["eps"], new["algorithm"]["reduce"]) == (0.5, "sum")


def test_a_better_recipe_does_not_either(monkeypatch):
    monkeypatch.setattr(loading, "_RECIPES", Path("recipes"))
    Path("recipes").mkdir()
    given = runs.settings("model", "run", **SMALL)
    del given["optimizer"]
    Path("recipes/sums.toml").write_text("optimizer.lr = 0.01")
    covey.train("sums", **given)
    Path("recipes/sums.toml").write_text("optimizer.lr = 0.02\nseed = 5")
    record = runs.record(covey.train("sums", **given | {"steps": 2}))
    assert (record["optimizer"]["lr"], record["seed"]) == (0.01, 0)


def test_nor_does_it_lengthen_a_run_that_does_not_name_its_recipe(monkeypatch):
    monkeypatch.setattr(loading, "_RECIPES", Path("recipes"))
    Path("recipes").mkdir()
    given = runs.settings("model", "run", **SMALL)
    del given["optimizer"], given["steps"], given["data"]
    Path("recipes/sums.toml").write_text('steps = 1\ndata.train = "arithmetic"\noptimizer.lr = 0.1')
    covey.train("sums", **given)
    edit_json("run/config.json", given=None, recipe=None)
    before = kept_files()
    Path("recipes/sums.toml").write_text('steps = 2\ndata.train = "arithmetic"\nseed = 5')
    covey.train("sums", **given)
    assert kept_files() == before
    Path("recipes/other.toml").write_text('data.train = "calculator"')
    with pytest.raises(InputError, match=r"data\.train"):
        covey.train("other", **given)


def test_a_prompt_that_an_earlier_version_stored_in_part_is_no_change():
    data = {"system": "use key=ab now"}
    record = runs.record(train(data=data))
    edit_json("run/config.json", data=record["data"] | {"system": "use key=NOT-STORED now"})
    assert len(train(data=data, steps=2).metrics) == 2


def test_leaving_out_a_setting_that_was_given_is_another_experiment():
    train(seed=1)
    with pytest.raises(InputError, match="seed: was 1, is 0"):
        train()


def test_in_a_run_that_does_not_say_what_was_given_it_is_what_was_no_default():
    train(seed=1)
    edit_json("run/config.json", given=None)
    with pytest.raises(InputError, match="seed: was 1, is 0"):
        train(steps=2)
    kept = load_settings.stored_defaults(Path("run"), Provenance(), {})
    assert kept["optimizer.eps"] == 1e-8 and not {"seed", "optimizer.lr"} & kept.keys()


def test_a_finished_run_gains_no_evaluation():
    train()
    before = kept_files()
    train(data=HELD_OUT)
    assert kept_files() == before


@pytest.mark.parametrize("when", ["grading", "after the step"])
def test_a_run_whose_folder_was_reused_stops_and_leaves_the_new_run_alone(when):
    second = runs.train("model", "second", **SMALL | {"seed": 1}).path
    expected = contents(second)

    def replace_folder(*_):
        if second.exists():
            shutil.rmtree("run")
            second.rename("run")

    def reward(completion):
        if when == "grading":
            replace_folder()
        return len(completion)

    with pytest.raises(FolderLost, match="run was deleted, moved or replaced"):
        train(steps=2, rewards=[{"name": reward, "in_process": True}], callbacks=[replace_folder])
    assert contents(Path("run")) == expected
