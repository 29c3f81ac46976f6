"""A new run from another's checkpoint."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import covey
from covey.errors import InputError
from covey.run import RunFolder
from covey.run.checkpoints import write_checksums
from covey.run.start_from import incompatibilities
from tests import runs
from tests.engines import plain_logprobs
from tests.run.folders import command, contents, names
from tests.run.outcomes import assert_same_run, examples

EVERY_STEP = {"checkpoint": {"every": 1, "keep": 9}}


def saved(run, step, name):
    return load_file(Path(run.path, f"checkpoints/step-{step:06d}/{name}.safetensors"))


def assert_equal(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.fixture(scope="module")
def old(tiny_model, tmp_path_factory):
    return runs.train(tiny_model(), tmp_path_factory.mktemp("old"), steps=4, **EVERY_STEP)


def test_it_takes_the_weights_the_optimizer_and_the_place_in_the_data(tiny_model, old, tmp_path):
    before = contents(old.path)
    other = {"optimizer": {"lr": 0}, "rollout": {"group_size": 2}}
    new = runs.train(tiny_model(), tmp_path, start_from=f"{old.path}@2", **other)
    assert [line["step"] for line in new.metrics] == [1, 2]
    assert_equal(saved(new, 2, "weights"), saved(old, 2, "weights"))
    counts = {float(t) for key, t in saved(new, 2, "optimizer").items() if key.endswith("/step")}
    assert counts == {4}
    assert [examples(new, 1), examples(new, 2)] == [examples(old, 3), examples(old, 4)]
    assert contents(old.path) == before


@pytest.mark.parametrize("rank", [0, 4])
def test_where_nothing_is_sampled_it_goes_on_bit_for_bit(tiny_model, tmp_path, rank):
    given = {"algorithm": {"preset": "sft"}, "lora": {"rank": rank}, **EVERY_STEP}
    whole = runs.train(tiny_model(), tmp_path / "whole", steps=3, **given)
    new = runs.train(tiny_model(), tmp_path / "new", start_from=f"{whole.path}@1", **given)
    assert_equal(runs.trained_tensors(new), runs.trained_tensors(whole))


@pytest.mark.parametrize("how", ["resumed", "new"])
@pytest.mark.parametrize("rank", [0, 4])
def test_weights_count_once_and_the_reference_is_the_starting_model(
    tiny_model, tmp_path, rank, how
):
    given = {"lora": {"rank": rank}, "algorithm": {"kl": 0.1}, "optimizer": {"lr": 0.05}}
    first = runs.train(tiny_model(), tmp_path / "resumed", steps=1, **given)
    if rank:
        base = AutoModelForCausalLM.from_pretrained(tiny_model())
        policy = PeftModel.from_pretrained(base, first.path / "model")
    else:
        policy = AutoModelForCausalLM.from_pretrained(first.path / "model")
    more = {"steps": 2} if how == "resumed" else {"steps": 1, "start_from": first.path}
    run = runs.train(tiny_model(), tmp_path / how, **given, **more)

    def logprobs(model, line):
        sampled = torch.tensor(line["tokens"])[torch.tensor(line["mask"]).bool()]
        all_tokens = plain_logprobs(model, line["tokens"], line["mask"], 1.0)
        return all_tokens.gather(1, sampled[:, None])[:, 0].detach()

    lines = runs.rollouts(run, more["steps"])
    start = AutoModelForCausalLM.from_pretrained(tiny_model())
    trained, reference = (torch.cat([logprobs(m, line) for line in lines]) for m in (policy, start))
    recorded = torch.tensor([value for line in lines for value in line["logprobs"]])
    torch.testing.assert_close(recorded, trained, atol=1e-4, rtol=0)
    k3 = float(((reference - trained).exp() - (reference - trained) - 1).mean())
    assert k3 > 0.01 and run.metrics[-1]["kl"] == pytest.approx(k3, rel=1e-3)


def test_the_new_run_outlives_the_old_folder(tiny_model, old, tmp_path):
    copy = shutil.copytree(old.path, tmp_path / "copy")
    given = {"start_from": f"{copy}@2"}
    given["rewards"] = [{"name": "tests.runs:checksum", "in_process": True}]
    whole = runs.train(tiny_model(), tmp_path / "whole", **given)

    def as_if_killed(metrics, groups):
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
        return True

    runs.train(tiny_model(), tmp_path / "live", callbacks=[as_if_killed], **given)
    assert names(tmp_path / "killed/checkpoints") == ["step-000000"]
    shutil.rmtree(copy)
    resumed = runs.train(tiny_model(), tmp_path / "killed", **given)
    assert_same_run(resumed.path, whole.path)
    assert len(covey.train(resumed.path, steps=3, data={"train": runs.ROWS}).metrics) == 3
    assert runs.record(resumed)["origin"] == {"run": str(copy), "step": 2}
    assert command("export", resumed.path, tmp_path / "exported") == 0


def test_other_data_and_another_optimizer_start_afresh(tiny_model, old, tmp_path, caplog):
    other = {"data": {"train": runs.ROWS[1:], "shuffle": False}, "optimizer": {"name": "sgd"}}
    new = runs.train(tiny_model(), tmp_path, steps=1, start_from=old.path, **other)
    asked = [line["answer"] for line in runs.rollouts(new, 1) if "answer" in line]
    assert asked == [row["answer"] for row in runs.ROWS[1:4]]
    assert saved(new, 1, "optimizer") == {}
    assert "read from its start" in caplog.text and "optimizer starts afresh" in caplog.text


def test_another_optimizer_drops_the_shards_of_a_split_run(tiny_model, old, tmp_path, caplog):
    split = shutil.copytree(old.path, tmp_path / "split")
    checkpoint = split / "checkpoints/step-000002"
    (checkpoint / "optimizer").mkdir()
    (checkpoint / "optimizer.safetensors").rename(checkpoint / "optimizer/shard.safetensors")
    write_checksums(checkpoint)
    given = {"start_from": f"{split}@2", "optimizer": {"name": "sgd"}}
    new = runs.train(tiny_model(), tmp_path / "new", steps=1, **given)
    assert saved(new, 1, "optimizer") == {} and "optimizer starts afresh" in caplog.text


def test_each_stage_goes_on_where_its_data_was_left(tiny_model, tmp_path):
    file = tmp_path / "rows.json"
    file.write_text(json.dumps(runs.ROWS[1:]))
    stages = [{"steps": 1}, {"steps": 3, "data": {"train": file}}]
    old = runs.train(tiny_model(), tmp_path / "old", steps=4, stages=stages, **EVERY_STEP)
    reworded = {"train": file, "system": "add"}
    new = runs.train(tiny_model(), tmp_path / "new", start_from=f"{old.path}@2", data=reworded)
    assert [examples(new, 1), examples(new, 2)] == [examples(old, 3), examples(old, 4)]


def test_merged_adapters_come_along(tiny_model, tmp_path):
    given = {"algorithm": {"preset": "sft"}, "lora": {"merge": True}, **EVERY_STEP}
    old = runs.train(tiny_model(), tmp_path / "old", steps=1, **given)
    given |= {"start_from": old.path, "optimizer": {"lr": 0}, "steps": 1}
    new = runs.train(tiny_model(), tmp_path / "new", **given)
    assert_equal(runs.trained_tensors(new), runs.trained_tensors(old))
    with pytest.raises(InputError, match=r"lora\.merge: was true, is false"):
        runs.train(tiny_model(), tmp_path / "other", **given | {"lora": {"merge": False}})


@pytest.mark.parametrize(
    ("label", "change", "message"),
    [
        ("@2", {"lora": {"rank": 8}}, r"lora\.rank: was 4, is 8\nSet them"),
        ("@2", {"lora": {"rank": 0}}, r"lora\.rank: was 4, is 0"),
        ("@2", {"lora": {"alpha": 8}}, r"lora\.alpha: was 4, is 8"),
        ("@2", {"lora": {"targets": ["q_proj"]}}, r"lora\.targets"),
        ("@2", {"model": "qwen2"}, "not those that it started from"),
        ("@7", {}, "start_from: .*The steps kept: 1, 2, 3, 4"),
        ("@best", {}, r"start_from: .*data\.eval"),
        ("/model", {}, "start_from: .* is no run folder"),
    ],
)
def test_what_cannot_fit_is_refused(tiny_model, old, tmp_path, label, change, message):
    change = dict(change)
    model = tiny_model(change.pop("model")) if "model" in change else tiny_model()
    with pytest.raises(InputError, match=message):
        runs.train(model, tmp_path / "new", start_from=f"{old.path}{label}", **change)
    assert not (tmp_path / "new").exists()


def test_a_new_run_that_fails_in_its_first_step_leaves_no_folder(tiny_model, old, tmp_path):
    rewards = [{"name": lambda completions, **_: [1.0], "in_process": True}]
    with pytest.raises(InputError):
        runs.train(tiny_model(), tmp_path / "new", start_from=old.path, rewards=rewards)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("again", [["run.json", "out={}"], ["{}"], ["{}@1"]])
def test_a_refused_resume_prints_a_command_that_works(
    tiny_model, tmp_path, monkeypatch, capsys, again
):
    monkeypatch.chdir(tmp_path)
    rewards = [{"name": "tests.runs:checksum", "in_process": True}]
    Path("rows.json").write_text(json.dumps(runs.ROWS))
    given = runs.settings(tiny_model(), None, rewards=rewards, data={"train": "rows.json"}, steps=1)
    Path("run.json").write_text(json.dumps(given))
    out, system = "it's $HOME; a run", "data.system=a `b` *"
    assert command("train", "run.json", f"out={out}") == 0
    Path(f"{out}-2").mkdir()
    capsys.readouterr()
    assert command("train", *(word.format(out) for word in again), system) == 2
    program, *arguments = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert (program, arguments[-3:]) == ("covey", [system, f"start_from={out}@1", f"out={out}-3"])
    assert command(*arguments) == 0
    assert RunFolder(f"{out}-3").checkpoint("0").state == {"feed": {"taken": 3}}


def test_a_refusal_offers_start_from_only_where_it_fits(tiny_model, old):
    with pytest.raises(InputError) as caught:
        runs.train(tiny_model(), old.path, steps=4, seed=1)
    assert str(caught.value).endswith(f'start_from="{old.path}@4", out="{old.path}-2"')
    with pytest.raises(InputError, match=r"lora\.rank") as caught:
        runs.train(tiny_model(), old.path, steps=4, lora={"rank": 2})
    assert "start_from" not in str(caught.value)


def test_a_checkpoint_in_place_of_the_config_starts_a_new_run(old, tmp_path):
    objects = {"rewards": runs.settings(None, None)["rewards"], "data": {"train": runs.ROWS}}
    new = covey.train(f"{old.path}@3", out=tmp_path, steps=1, **objects)
    assert examples(new, 1) == examples(old, 4)


@pytest.mark.parametrize(
    ("was", "now", "source", "fits"),
    [
        (0, 4, "arithmetic", False),
        (4, 5, "arithmetic", False),
        (4, 0.5, "arithmetic", False),
        (4, 4, "arithmetic", True),
        (0.2, 0.1, "arithmetic", True),
        (4, 0, "arithmetic", True),
        (0, 4, "calculator", True),
    ],
)
def test_rows_that_were_trained_on_cannot_become_held_out(old, was, now, source, fits):
    before = runs.record(old) | {"data": {"train": "arithmetic", "holdout": was}}
    lines = incompatibilities(before, before | {"data": {"train": source, "holdout": now}})
    assert [line.partition(":")[0] for line in lines] == ([] if fits else ["data.holdout"])
