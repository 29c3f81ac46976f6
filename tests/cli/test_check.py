import json
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from benchmarks.random_models import SHAPES
from covey.config import load
from covey.contracts import Progress
from covey.engine.learner import BuiltinLearner
from covey.training import build, check
from tests import runs, tiny
from tests.agent_functions import chatting
from tests.monitor.watched import Twice

WHOLE = ["rollout.max_tokens=24", 'rollout.stop=["0","1","2","3","4","5","6","7","8","9"]']


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """How many groups a trial samples must not depend on this machine's load."""
    monkeypatch.setattr(check, "_SECONDS_OF_SAMPLING", 1e6)


def checked(settings):
    with build.prepare_run(settings, Progress()) as run:
        return check.check(run, Progress())


def files():
    return {path for path in Path().rglob("*") if "__pycache__" not in path.parts}


def test_a_sound_setup_is_tried_and_nothing_is_written(covey, project):
    before = files()
    result = covey("check", "sums.toml", "rewards=my.py:noisy", *WHOLE)
    assert result.status == 0, result.err
    assert re.search(r"\nsampled +3 groups, ", result.out)
    assert re.search(r"\ngiven +6 +<s>\d\+1=<turn>\ntrained +\d+ +\S", result.out)
    assert re.search(r"\ntime +about .* steps: 2 of .* evaluations: ", result.out)
    assert re.search(r"\nmemory +this process took [\d.]+ GiB", result.out)
    assert result.out.endswith("Diagnosis\nNo known problem.\n")
    assert result.out.startswith("Memory of each rank") and "this machine's" in result.out
    assert "hello" not in result.out
    assert files() == before


@pytest.fixture
def large(project):
    """Arguments for a model with an 8B's widths and no weights, so that loading it would fail."""
    AutoConfig.for_model(**SHAPES["8B"] | {"num_hidden_layers": 2}).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    return ["sums.toml", "model=./large", "dtype=auto", "lora.rank=0", "sampler.backend=vllm"]


def test_a_run_that_this_machine_cannot_hold_is_forecast_for_gpus(covey, large):
    result = covey("check", *large, "learner.workers=4096", "learner.strategy=fsdp")
    assert result.status == 0, result.err
    assert "4096 ranks, FSDP2; bfloat16" in result.out and "80.0 GiB, assumed" in result.out
    assert "No step was tried" in result.out and "Trial step" not in result.out


def test_the_forecast_for_a_named_gpu_as_json(covey, large):
    result = covey("check", *large, "learner.workers=8", "--gpu-memory", 24, "--json")
    assert result.status == 0, result.err
    forecast, trial = json.loads(result.out).values()
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288 + 2) + 2 * 128
    assert forecast["rank_memory"]["weights"] == 4 * (2 * 151936 * 4096 + 4096 + 2 * layer) // 8
    assert (forecast["layout"]["strategy"], forecast["device_memory"]) == ("fsdp", 24 * 2**30)
    assert trial is None


def test_a_run_that_would_be_refused_shows_its_memory_and_fails(covey, large):
    result = covey("check", *large, "--gpu-memory", 24)
    assert result.status == 2
    assert re.search(r"\ntotal +[\d.]+ GiB +1\d\d% of the device", result.out)
    assert re.search(r"does not fit.* It would fit on \d+ ranks", result.err)


def test_json_has_the_trial_too(covey, project):
    result = covey("check", "sums.toml", "rewards=my.py:noisy", "--json")
    found = json.loads(result.out)
    [trial] = found["trial"]["trials"]
    assert found["forecast"]["layout"]["ranks"] == 1 and trial["metrics"]["tokens/trained"] > 0
    assert "truncated" in [finding["key"] for finding in trial["findings"]]


def test_what_would_go_wrong_is_said(covey, project):
    rows = [{"prompt": f"{n}+1=", "answer": "50", "response": "\x1b[J it is 50"} for n in range(6)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("runs/sums").mkdir(parents=True)
    Path("runs/sums/notes.txt").touch()
    result = covey("check", "sums.toml", "rewards=exact", "rollout.prompts=4")
    assert result.status == 0
    assert "6 graded: exact 0.000" in result.out
    diagnosis = result.out.partition("Diagnosis\n")[2]
    assert re.findall(r"^(\w.*)\.\n  Evidence", diagnosis, re.MULTILINE) == [
        "Training would refuse its folder",
        "The reward gives nothing to the data's own responses",
        "A right answer may not fit",
        "Most completions are cut off",
        "The task is too hard: no completion does better than another",
    ]
    assert r'"\x1b[J it is 50"' in diagnosis


def test_a_reward_that_every_reply_breaks_is_shown_with_a_reply(covey, project):
    Path("sql.py").write_text("def judge(completion):\n    raise ValueError('bad query')\n")
    result = covey("check", "sums.toml", "rewards=[{name='sql.py:judge',in_process=true}]")
    assert result.status == 0, result.err
    diagnosis = result.out.partition("Diagnosis\n")[2]
    assert re.search(r'every episode.\n.*On the reply ".*": ValueError: bad query', diagnosis)
    assert "on_error" in diagnosis and "too hard" not in diagnosis


def test_a_reward_that_raises_only_for_the_references_is_a_finding(covey, project):
    rows = [{"prompt": f"{n}+1=", "response": "it is so"} for n in range(6)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("odd.py").write_text("def f(completion): return 1 / (completion != 'it is so')")
    Path("file").touch()
    result = covey("check", "sums.toml", "rewards={name=odd.py:f,in_process=true}", "out=file")
    assert result.status == 0, result.err
    assert "ZeroDivisionError" in result.err and "6 graded: f 0.000 (6 failed)" in result.out
    assert "gives nothing to the data's own responses" in result.out
    assert "file is not a folder" in result.out


@pytest.mark.parametrize(("max_tokens", "said"), [(16, False), (2, True)])
def test_cut_offs_pass_if_references_fit_and_some_replies_end(
    max_tokens, said, tiny_model, tmp_path
):
    rows = [row | {"response": "1"} for row in runs.ROWS]
    given = {
        "data": {"train": rows},
        "rollout": {"prompts": 7, "group_size": 8, "max_tokens": max_tokens},
    }
    settings = load(runs.settings(tiny_model(), tmp_path / "run", **given))
    [trial] = checked(settings).trials
    assert trial.metrics["truncated"] > 0.5
    assert ("truncated" in [finding.key for finding in trial.findings()]) == said


def test_bad_input_is_an_error_as_in_training(covey, project):
    result = covey("check", "sums.toml", "data.train=missing.jsonl")
    assert (result.status, result.out) == (2, "")
    assert "missing.jsonl" in result.err


def test_each_stage_is_tried_and_its_time_scaled_to_a_real_step(tiny_model, tmp_path):
    stages = [
        {"steps": 3, "algorithm": {"preset": "sft"}},
        {"steps": 7, "rollout": {"prompts": 16}},
    ]
    given = {"steps": 10, "stages": stages, "data": {"eval": runs.ROWS}, "eval": {"every": 4}}
    settings = load(runs.settings(tiny_model(), tmp_path / "run", **given))
    sft, sampled = checked(settings).trials
    [(prompt, response)] = sft.branches
    assert not prompt[0] and response[0] and re.fullmatch(r"it is \d+<turn></s>", response[2])
    assert (sft.steps, sft.held_out) == (3, 2 * 7)  # Evaluations at steps 0 and 3,
    assert (sampled.steps, sampled.held_out) == (7, 3 * 7)  # and at 4, 8 and 10.
    assert len(sampled.groups) == 8 and sampled.metrics["grad_norm"] > 0
    seconds = sampled.metrics
    assert sampled.step_seconds == pytest.approx(2 * seconds["time/step"] - seconds["time/sync"])


def test_a_slow_model_gets_one_group(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_SECONDS_OF_SAMPLING", 0)
    settings = load(runs.settings(tiny_model(), tmp_path / "run"))
    [trial] = checked(settings).trials
    assert len(trial.groups) == 1 and trial.metrics["tokens/trained"] > 0


@pytest.mark.parametrize(("then", "now"), [("adamw", "sgd"), ("sgd", "adamw")])
def test_start_from_is_tried_with_that_checkpoints_weights(then, now, tiny_model, tmp_path):
    first = runs.train(tiny_model(), tmp_path / "first", optimizer={"name": then, "lr": 0.1})
    given = {"start_from": f"{first.path}@2", "algorithm": {"kl": 0.1}, "optimizer": {"name": now}}
    settings = load(runs.settings(tiny_model(), tmp_path / "second", **given))
    [trial] = checked(settings).trials
    assert trial.metrics["kl"] > 1e-6  # The starting model is its own reference.


def test_an_environments_turns_are_marked(tiny_model, tmp_path):
    given = {"env": Twice, "rewards": [], "rollout": {"max_turns": 2}}
    settings = load(runs.settings(tiny_model(), tmp_path / "run", **given))
    [trial] = checked(settings).trials
    [segments] = trial.branches
    assert [each.trained for each in segments] == [False, True, False, True]
    assert "again" in segments[2].text


def test_each_branch_of_an_agents_episode_is_shown(covey, project):
    Path("mine.py").write_text("from tests.agent_functions import branching\n")
    result = covey("check", "sums.toml", "agent=mine.py:branching")
    assert result.status == 0, result.err
    headings = re.findall(r"\nOne episode, branch (\d) of 3\ngiven +\d+ +<s>", result.out)
    assert headings == ["1", "2", "3"] and result.out.count("\ntrained ") == 5


def test_a_reference_with_fewer_replies_than_the_agent_asks_for_is_not_graded(tiny_model, tmp_path):
    rows = [{"prompt": "1", "response": "a"}, {"prompt": "2", "response": ["b", "c"]}]
    agent = {"name": chatting, "options": {"turns": 2}}
    given = {"agent": agent, "data": {"train": rows}, "rollout": {"prompts": 1, "group_size": 2}}
    [trial] = checked(load(runs.settings(tiny_model(), tmp_path / "run", **given))).trials
    assert [group.episodes[0].text for group in trial.references] == ["c"]


def test_a_teacher_alone_needs_no_reward(covey, project):
    result = covey("check", "sums.toml", "rewards=[]", "teachers=[{base=true}]", *WHOLE)
    assert "KL to the teacher" in result.out, result.err
    assert result.out.endswith("No known problem.\n")


def test_the_trial_merges_the_adapter_as_training_would(tiny_model, tmp_path, monkeypatch):
    merge, merged = BuiltinLearner.merge, []
    monkeypatch.setattr(BuiltinLearner, "merge", lambda *given: merged.append(merge(*given)))
    stages = [{"steps": 2}, {"steps": 1}]
    given = runs.settings(tiny_model(), tmp_path / "run", steps=3, stages=stages)
    checked(load(given))
    assert not merged

    _, second = checked(load(given | {"lora": {"merge": True}})).trials
    assert len(merged) == 2
    assert second.metrics["gap/abs_max"] < 1e-3  # The sampler has the merged model too.
