"""Whole runs on images: a kill and a resume, the tower's calls, and a tower that trains."""

import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForMultimodalLM

import covey
from covey.models.fast.tower import BoundTower
from tests import engines, runs, seeing, tiny_vision
from tests.engines import spy
from tests.run import killing
from tests.run.folders import command
from tests.run.outcomes import assert_same_run

pytestmark = pytest.mark.backends


def settings(model, folder, out, **overrides):
    """Five rows to train on and two held-out ones, all with one text and different images."""
    rows = []
    for seed in range(7):
        tiny_vision.picture(seed, (24, 8 + 4 * seed)).save(file := folder / f"{seed}.png")
        rows.append({"prompt": "how many?", "image": str(file)})
    given = {
        "steps": 4,
        "data": {"train": rows[:5], "eval": rows[5:]},
        "rollout": {"prompts": 2, "group_size": 3, "max_tokens": 4},
        "algorithm": {"kl": 0.1},
        "eval": {"every": 2},
        "checkpoint": {"every": 1},
    }
    return runs.settings(model, str(folder / out), **given | overrides)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")
@pytest.mark.parametrize(
    ("family", "targets"),
    [*((family, "all-linear") for family in seeing.FAMILIES), ("qwen3_vl", ["q_proj", "visual"])],
)
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, family, targets):
    model, lora = tiny_vision.save(tmp_path / "base", family), {"rank": 4, "targets": targets}
    unbroken, killed = (settings(model, tmp_path, out, lora=lora) for out in ("unbroken", "killed"))
    assert not killing.train(unbroken)
    assert killing.train(killed, killing.Moment("rollouts/.*step-000003", 1, 0))
    assert len(covey.Run(tmp_path / "killed").metrics) == 2
    assert not killing.train(killed)
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


def test_the_tower_runs_once_for_each_image_of_a_run(tmp_path, monkeypatch):
    calls = spy(monkeypatch, BoundTower, "__call__")
    covey.train(**settings(tiny_vision.save(tmp_path / "base"), tmp_path, "run"))
    assert len(calls) == 1 + 7  # The first is the probe's.


@pytest.mark.parametrize("given", [{}, {"lora": {"merge": True}}, {"quantize": "nf4"}], ids=str)
def test_the_result_has_the_tower_that_was_trained(tmp_path, given):
    base = tiny_vision.save(tmp_path / "base")
    lora = {"rank": 4, "targets": ["all-linear", "vision_model"], **given.get("lora", {})}
    run = covey.train(**settings(base, tmp_path, "run", **given | {"lora": lora, "steps": 2}))
    assert command("export", run.path, tmp_path / "out", "--dtype", "float32") == 0
    start, exported = map(AutoModelForMultimodalLM.from_pretrained, (base, tmp_path / "out"))
    before, after = start.state_dict(), exported.state_dict()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert sum("vision_model" in name for name in changed) == 2 * 6
    assert not any("connector" in name for name in changed)
    seq = seeing.Prompt("smolvlm").add(tiny_vision.picture(0), "?").trace([5, 6])
    expected = seeing.plain_logprobs(exported, "smolvlm", seq)
    loaded = [run.load()[0]]
    if not given:
        loaded.append(PeftModel.from_pretrained(start, run.path / "model"))
    for model in loaded:
        torch.testing.assert_close(seeing.plain_logprobs(model, "smolvlm", seq), expected)


def test_a_run_that_starts_from_an_adapter_has_its_tower(tmp_path):
    base = tiny_vision.save(tmp_path / "base")
    lora = {"rank": 4, "targets": ["vision_model"]}
    first = covey.train(**settings(base, tmp_path, "run", lora=lora, steps=2))
    seq = seeing.Prompt("smolvlm").add(tiny_vision.picture(0), "?").trace([5, 6])
    learner = engines.build(str(first.path / "model"), stir=False, images=True).learner
    expected = seeing.plain_logprobs(first.load()[0], "smolvlm", seq)
    torch.testing.assert_close(learner.logprobs([seq])[0].logprobs[:, 0], expected)
