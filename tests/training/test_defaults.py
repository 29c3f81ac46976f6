"""The defaults that depend on other settings or on the model."""

import json
import math
from pathlib import Path

import pytest

import covey
from covey.config import load
from covey.contracts import Progress
from covey.run.load_settings import for_training
from covey.training.build import prepare_run
from tests import runs

THINKS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>{% endif %}"
)


@pytest.mark.parametrize(
    ("overrides", "lr", "schedule"),
    [
        ([], 3e-4, "inverse_sqrt"),
        (["optimizer.warmup=2"], 3e-4, "inverse_sqrt"),
        (["stages=[{steps=2}]"], 3e-4, "inverse_sqrt"),
        (["optimizer.lr=2e-5"], 2e-5, "constant"),
        (["optimizer.schedule=cosine"], 1e-4, "cosine"),
        (["lora.merge=true"], 1e-4, "constant"),
        (["stages=[{steps=2,optimizer={lr=1e-3}},{steps=2}]"], 1e-4, "constant"),
        (["lora.rank=0"], 1e-5, "constant"),
        (["lora.rank=0", "optimizer.schedule=inverse_sqrt"], 3e-5, "inverse_sqrt"),
        (["lora.rank=0", "optimizer.lr=1e-4"], 1e-4, "constant"),
    ],
)
def test_the_default_rate_and_schedule(overrides, lr, schedule):
    optimizer = load({"model": "m"}, overrides).optimizer
    assert (optimizer.lr, optimizer.schedule) == (lr, schedule)
    assert optimizer.betas == ((0.7, 0.99) if schedule == "inverse_sqrt" else (0.9, 0.999))


def stored_run(folder, config, overrides, **record):
    """A run folder with a step done. By default its record does not say what was given."""
    folder.mkdir()
    settings = load(config, overrides).model_dump(mode="json")
    (folder / "config.json").write_text(json.dumps(settings | {"format": 1} | record))
    (folder / "metrics.jsonl").write_text('{"step": 1}\n')
    return folder


def test_a_recipe_that_now_leaves_the_rate_to_the_default_resumes_its_old_run(tmp_path):
    run = stored_run(tmp_path / "run", "arithmetic", ["optimizer.lr=3e-4"])
    optimizer = for_training("arithmetic", [f"out={run}"]).optimizer
    assert (optimizer.lr, optimizer.schedule, optimizer.betas) == (3e-4, "constant", (0.9, 0.999))


@pytest.mark.parametrize(
    ("then", "now", "betas"),
    [
        ([], ["optimizer.lr=1e-3"], (0.7, 0.99)),
        (["optimizer.lr=1e-3"], [], (0.9, 0.999)),
        ([], ["optimizer.betas=[0.5,0.9]"], (0.5, 0.9)),
        ([], ["optimizer.name=sgd"], (0.9, 0.999)),
        (["optimizer.name=sgd"], [], (0.7, 0.99)),
    ],
)
def test_start_from_keeps_the_betas_that_its_optimizer_state_has(tmp_path, then, now, betas):
    old = stored_run(tmp_path / "old", "arithmetic", then)
    overrides = [f"start_from={old}@1", f"out={tmp_path / 'new'}", *now]
    assert for_training("arithmetic", overrides).optimizer.betas == betas


@pytest.mark.parametrize(
    ("then", "now", "lr", "schedule"),
    [
        ([], "lora.rank=0", 1e-5, "constant"),
        (["lora.rank=0"], "lora.rank=8", 3e-4, "inverse_sqrt"),
        (["optimizer.schedule=cosine"], "lora.rank=0", 1e-5, "cosine"),
        (["optimizer.lr=2e-4"], "lora.rank=0", 2e-4, "constant"),
    ],
)
def test_a_copy_of_a_run_gets_the_default_rate_of_the_weights_that_it_trains(
    tmp_path, then, now, lr, schedule
):
    given = [each.partition("=")[0] for each in then]
    old = stored_run(tmp_path / "old", "arithmetic", then, given=given)
    optimizer = for_training(old, [now, f"out={tmp_path / 'new'}"]).optimizer
    assert (optimizer.lr, optimizer.schedule) == (lr, schedule)


def test_a_copy_inherits_what_was_given_and_not_what_was_chosen(tmp_path):
    old = stored_run(tmp_path / "old", "arithmetic", ["steps=3"], given=["steps"])
    copy = for_training(old, ["seed=1", f"out={tmp_path / 'new'}"])
    assert copy.provenance.given == {"steps", "seed", "out"}


def test_the_default_rate_falls_alike_in_a_run_that_is_lengthened(tiny_model, tmp_path):
    given = runs.settings(tiny_model(), tmp_path / "run") | {"optimizer": {}}
    covey.train(**given)
    run = covey.train(**given | {"steps": 4})
    expected = [3e-4 * 2 / math.sqrt(n) for n in (4, 5, 6, 7)]
    assert [line["lr"] for line in run.metrics] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("data", "rollout", "max_tokens"),
    [
        ({}, {}, 256),
        ({"chat_template": THINKS}, {}, 4096),
        ({"chat_template": THINKS}, {"max_tokens": 256}, 256),
        ({"chat_template": THINKS, "thinking": False}, {}, 256),
    ],
)
def test_a_model_that_reasons_gets_room_for_it(tiny_model, tmp_path, data, rollout, max_tokens):
    given = runs.settings(tiny_model(), tmp_path / "run", data={"train": runs.ROWS} | data)
    with prepare_run(for_training(given | {"rollout": rollout}), Progress()) as run:
        assert run.plan.at(1).rollout.generator.max_tokens == max_tokens
        assert run.record["rollout"]["max_tokens"] == max_tokens


def test_a_resume_keeps_the_defaults_that_the_run_began_with(tiny_model, tmp_path):
    data = {"train": runs.ROWS, "chat_template": THINKS}
    given = runs.settings(tiny_model(), tmp_path / "run", data=data, steps=1)
    covey.train(**given | {"optimizer": {"lr": 1e-5}, "rollout": {"max_tokens": 2}})
    file = Path(given["out"], "config.json")
    record = json.loads(file.read_text())
    record["given"] = sorted(set(record["given"]) - {"optimizer.lr", "rollout.max_tokens"})
    file.write_text(json.dumps(record))

    covey.train(**given | {"optimizer": {}, "rollout": {}, "steps": 2})
    step = runs.lines(file.with_name("metrics.jsonl"))[1]
    assert step["lr"] == 1e-5
    assert step["length/max"] <= 2
