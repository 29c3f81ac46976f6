"""A run's checkpoints are only ever used with the model and the settings that they belong to."""

import json
import shutil

import numpy as np
import pytest
import torch

import covey
from covey.cli import main
from covey.errors import RunError
from tests import runs, tiny

REWARD = {"name": "tests.runs:checksum", "in_process": True}


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return ending.value.code


def test_overrides_win_over_a_stage_when_evaluating(tiny_model, tmp_path):
    stage = {"steps": 2, "rewards": [REWARD], "data": {"eval": "arithmetic"}}
    run = runs.train(tiny_model(), tmp_path, stages=[stage], eval={"limit": 9})
    own = covey.evaluate(run.path)
    assert (own["examples"], list(own["rewards"])) == (9, ["checksum"])
    other = covey.evaluate(run.path, rewards=["number"], data={"eval": runs.ROWS[:2]})
    assert (other["examples"], list(other["rewards"])) == (2, ["number"])


def test_a_stage_can_be_added_to_a_finished_run(tiny_model, tmp_path):
    runs.train(tiny_model(), tmp_path, stages=[{"steps": 2}])
    more = [{"steps": 2}, {"steps": 1, "optimizer": {"lr": 0.5}}]
    assert runs.train(tiny_model(), tmp_path, steps=3, stages=more).metrics[-1]["lr"] == 0.5


def test_a_checkpoint_is_refused_on_other_starting_weights(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    given = {"rewards": [REWARD], "data": {"eval": "arithmetic"}, "eval": {"limit": 3}}
    run = runs.train(base, tmp_path / "run", **given)
    assert covey.evaluate(run.path, model=tiny_model()) == covey.evaluate(run.path)
    for twice in ({"model": run.path / "model"}, {"adapters": [run.path / "model"]}):
        with pytest.raises(covey.InputError, match="trained from other weights"):
            covey.evaluate(run.path, **twice)
    tiny.save(base, initializer_range=0.1)
    assert command("export", run.path, tmp_path / "out") == 2
    with pytest.raises(covey.InputError, match="not those that it started from"):
        runs.train(base, run.path, steps=3, **given)


def test_an_old_result_never_passes_for_a_newer_checkpoint(tmp_path):
    def interrupt(metrics, groups):
        raise KeyboardInterrupt

    run = runs.train(tiny.model(), tmp_path / "run", tokenizer=tiny.tokenizer())
    with pytest.raises(KeyboardInterrupt):
        runs.train(
            tiny.model(), run.path, tokenizer=tiny.tokenizer(), steps=9, callbacks=[interrupt]
        )
    assert command("export", run.path, tmp_path / "new") == 2
    (tmp_path / ".old.partial").mkdir()  # As a killed export leaves it.
    assert command("export", f"{run.path}@2", tmp_path / "old") == 0
    with pytest.raises(covey.InputError, match="model of step 2, and the run went on to step 3"):
        run.load()


def test_a_finished_run_keeps_its_evaluation_under_new_held_out_data(tiny_model, tmp_path):
    for count in (2, 5):
        runs.train(tiny_model(), tmp_path, data={"eval": runs.ROWS[:count]})
    assert runs.lines(tmp_path / "evals.jsonl")[-1]["examples"] == 2


def test_unscored_completions_are_counted(tiny_model):
    def some(completion, answer):
        return 1.0 if len(answer) == 1 else None

    given = {"rewards": [{"name": some, "in_process": True}], "rollout": {"max_tokens": 2}}
    result = covey.evaluate(model=tiny_model(), data={"eval": runs.ROWS}, **given)
    assert (result["reward"], result["examples"], result["unscored"]) == (1, 7, 4)


def test_saving_completions_never_overwrites(tiny_model, tmp_path):
    rows = tmp_path / "rows.json"
    rows.write_text(json.dumps(runs.ROWS))
    given = [f"model={tiny_model()}", f"data.eval={rows}", "rewards=number"]
    assert command("eval", *given, "--save", rows) == 2
    assert json.loads(rows.read_text()) == runs.ROWS


@pytest.mark.parametrize(("result", "steps"), [(np.True_, 1), (torch.tensor(True), 1), (12, 2)])
def test_only_true_stops_a_run(tiny_model, tmp_path, result, steps):
    assert len(runs.train(tiny_model(), tmp_path, callbacks=[lambda *_: result]).metrics) == steps


class Pooling(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table = torch.nn.Embedding(size, 50)

    def forward(self, ids):
        return self.table(ids) + self.table(ids).mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny.model(vocab_size=20), "no embedding for"),
        (lambda: tiny.model().model, "no output layer"),
        (lambda: Pooling(50), "later tokens"),
        (lambda: Pooling(6), "all of the tokenizer's ids"),
    ],
)
def test_a_model_that_cannot_work_is_refused(tmp_path, build, message):
    with pytest.raises(covey.InputError, match=message):
        runs.train(build(), tmp_path / "run", tokenizer=tiny.tokenizer(), lora={"rank": 0})
    assert not (tmp_path / "run").exists()


def test_the_curriculum_recipe_trains(tiny_model, tmp_path):
    run = covey.train(
        "gsm8k-curriculum",
        model=tiny_model(),
        out=tmp_path,
        data={"train": runs.ROWS, "eval": runs.ROWS},
        rollout={"prompts": 2, "max_tokens": 8},
        stages={"0": {"steps": 1}, "1": {"steps": 1}},
    )
    firsts = [runs.rollouts(run, step)[0] for step in (1, 2)]
    prompts = [tiny.tokenizer().decode(own["tokens"][: own["mask"].index(1)]) for own in firsts]
    assert [text.count("?") for text in prompts] == [1, 0], (
        "only arithmetic's prompts are questions"
    )
    assert [line["updates/applied"] for line in run.metrics] == [2, 2]


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_logits_that_are_not_finite_stop_the_run_unsaved(
    tiny_model, tmp_path, monkeypatch, kernels
):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    with pytest.raises(RunError, match="logits are not finite"):
        runs.train(tiny_model(), tmp_path, steps=5, optimizer={"lr": 1e30})
    assert not (tmp_path / "model").exists() and not any(tmp_path.glob("checkpoints/*"))


def test_a_setting_that_does_nothing_gets_a_warning(tiny_model, tmp_path, caplog):
    idle = {"lora": {"rank": 0, "alpha": 8}, "optimizer": {"name": "sgd", "eps": 1}}
    idle |= {"sampler": {"workers": 2}, "learner": {"address": "auto"}}
    runs.train(tiny_model(), tmp_path, steps=1, eval={"every": 3}, **idle)
    for key in ("lora.alpha", "optimizer.eps", "eval.every", "sampler.workers", "learner.address"):
        assert f"{key} does nothing" in caplog.text


def test_longrope_is_held_to_the_length_where_its_frequencies_are_fixed(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    config = {
        "rope_parameters": rope | {"rope_theta": 100.0},
        "original_max_position_embeddings": 16,
    }
    run = runs.train(tiny.save(tmp_path / "phi", "phi3", **config), tmp_path / "run", steps=1)
    assert run.metrics[0]["gap/abs_max"] < 1e-3
