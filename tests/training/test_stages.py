import pytest
import torch

import covey
from covey.config import load
from covey.config.settings import at_step, resolve_stages
from tests import runs

OTHER_ROWS = [{"id": f"other-{n}", "prompt": f"{n} * 2 =", "answer": 2 * n} for n in range(4)]
STAGES = [
    {"steps": 1, "algorithm": {"preset": "sft"}, "optimizer": {"lr": 0.02}},
    {
        "steps": 2,
        "data": {"train": OTHER_ROWS},
        "rollout": {"group_size": 2},
        "rewards": ["number"],
    },
    {"steps": 1},
]
GIVEN = {"steps": 4, "stages": STAGES, "data": {"shuffle": False}, "algorithm": {"kl": 0.1}}


def test_each_stage_runs_with_its_own_settings(tiny_model, tmp_path):
    run = runs.train(
        tiny_model(), tmp_path, **GIVEN | {"data": {"shuffle": False, "eval": OTHER_ROWS}}
    )
    rollouts = [runs.rollouts(run, step) for step in (1, 2, 3, 4)]
    assert [len(lines) for lines in rollouts] == [3, 6, 6, 12]
    assert [list(lines[0]["rewards"]) for lines in rollouts] == [
        [],
        ["number"],
        ["number"],
        ["checksum"],
    ]
    assert [line["lr"] for line in run.metrics] == [0.02, 0.01, 0.01, 0.01]
    assert [line["kl"] is not None for line in run.metrics] == [False, True, True, True]
    ids = [list(dict.fromkeys(line["example_id"] for line in lines)) for lines in rollouts]
    assert ids[1] + ids[2] == [f"other-{n}" for n in (0, 1, 2, 3, 0, 1)]
    assert not set(ids[0]) & set(ids[3]), "the last stage goes on where the first one stopped"
    assert [line["step"] for line in runs.lines(tmp_path / "evals.jsonl")] == [0, 1, 3, 4]


def test_stopping_after_any_step_changes_nothing(tiny_model, tmp_path):
    whole = runs.train(tiny_model(), tmp_path / "whole", **GIVEN)
    for steps in (1, 2, 3, 4):
        broken = runs.train(tiny_model(), tmp_path / "broken", **GIVEN | {"steps": steps})
    torch.testing.assert_close(
        runs.trained_tensors(broken), runs.trained_tensors(whole), atol=0, rtol=0
    )
    changed = [STAGES[0], STAGES[1] | {"data": {"train": OTHER_ROWS[:3]}}, STAGES[2]]
    with pytest.raises(covey.InputError, match=r"stages\[1\].data.train"):
        runs.train(tiny_model(), tmp_path / "broken", **GIVEN | {"stages": changed})


def test_a_fault_in_a_late_stage_is_found_at_the_start(tiny_model, tmp_path):
    stages = [{"steps": 1}, {"steps": 1, "data": {"train": str(tmp_path / "gone.jsonl")}}]
    with pytest.raises(covey.InputError, match=r"stages\[1\]: .*gone.jsonl"):
        runs.train(tiny_model(), tmp_path / "run", stages=stages)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "lengths"),
    [
        ([], [100, 900]),
        (["steps=30"], [30]),
        (["steps=1200"], [100, 1100]),
        (["stages.0.steps=2", "stages[1].steps=3"], [2, 3]),
    ],
)
def test_the_curriculum_recipe_and_its_length(overrides, lengths):
    found = resolve_stages(load("gsm8k-curriculum", overrides))
    assert [stretch.settings.steps for stretch in found] == lengths
    assert found[0].settings.data.train == "arithmetic"
    assert "<answer>" in found[0].settings.data.system


def test_a_step_belongs_to_one_stage():
    settings = load("gsm8k-curriculum", ["stages.1.rollout.max_tokens=7"])
    assert [at_step(settings, n).rollout.max_tokens for n in (0, 100, 101, None)] == [
        300,
        300,
        7,
        7,
    ]
    with pytest.raises(covey.InputError, match="no item 5"):
        load("gsm8k-curriculum", ["stages.5.steps=1"])


def test_a_stored_curriculum_lengthens_from_its_folder(tiny_model, tmp_path):
    stages = [{"steps": 1, "rollout": {"max_tokens": 3}}, {"steps": 1, "rollout": {"prompts": 1}}]
    given = {"rewards": ["number"], "data": {"train": "arithmetic"}, "rollout": {"max_tokens": 5}}
    covey.train(model=tiny_model(), out=tmp_path, stages=stages, **given)
    run = covey.train(tmp_path, stages={"1": {"steps": 2}})
    assert [line["length/max"] for line in run.metrics] == [3, 5, 5]


def test_with_all_prompts_a_step_is_an_epoch(tiny_model, tmp_path):
    run = runs.train(tiny_model(), tmp_path, rollout={"prompts": "all"})
    for step in (1, 2):
        assert len({line["example_id"] for line in runs.rollouts(run, step)}) == len(runs.ROWS)


def test_epochs_round_up_to_whole_steps(tiny_model, tmp_path):
    given = runs.settings(tiny_model(), tmp_path, epochs=1)
    del given["steps"]
    assert len(covey.train(**given).metrics) == 3
