import errno
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from covey.config import load
from covey.errors import InputError
from covey.run import RunFolder, load_settings, locate, resuming
from covey.run.folder import Run
from covey.types import Evaluation, Turn
from tests.run.folders import CONFIG, contents, groups, lines, names, record, train, write_weights


def test_a_step_is_written_as_strict_json(tmp_path):
    with resuming.open_run(RunFolder(tmp_path), record()) as folder:
        folder.commit(1, groups(), {"step": 1, "gap": math.nan, "lr": torch.tensor(2.0)}, [{}])
        folder.add_evaluation(Evaluation(0, 0.25, {"number": 0.25}, groups()))
    assert names(tmp_path) == ["config.json", "evals", "evals.jsonl", "metrics.jsonl", "rollouts"]
    assert lines(tmp_path / "metrics.jsonl") == [{"step": 1, "gap": None, "lr": 2.0}]
    assert Run(tmp_path).metrics == lines(tmp_path / "metrics.jsonl")
    assert folder.evaluations() == [
        {"step": 0, "reward": 0.25, "rewards": {"number": 0.25}, "examples": 1, "unscored": 1}
        | {"failed": 0, "scoring": None}
        | {"interval": None, "data": "226d7553415c239c"}
    ]
    sampled, injected = lines(tmp_path / "rollouts" / "step-000001.jsonl")
    assert sampled == {
        "group": 0,
        "example_id": "q",
        "prompt": [],
        "answer": None,
        "tokens": [5, 6, 1],
        "mask": [0, 1, 1],
        "logprobs": [-0.5, None],
        "text": "a\u2028\ud800",
        "finish": "stop",
        "rewards": {"number": 1.0},
        "reward": 1.0,
        "advantage": 0.5,
        "version": 3,
        "injected": False,
    }
    assert (injected["injected"], injected["logprobs"], injected["reward"]) == (True, None, None)


@pytest.mark.parametrize("steps_done", [2, 4])
def test_a_resume_cuts_every_log_back_to_the_checkpoint(tmp_path, steps_done):
    train(tmp_path / "whole", [1, 2, 3, 4], [2])
    broken = train(tmp_path / "broken", range(1, steps_done + 1), [2]).path
    for log in ("metrics", "updates"):
        with (broken / f"{log}.jsonl").open("a") as file:
            file.write('{"step": 5, "rew')
    assert len(Run(broken).metrics) == steps_done
    train(broken, [3, 4])
    assert contents(broken) == contents(tmp_path / "whole")
    updates = [(line["step"], line["update"]) for line in lines(broken / "updates.jsonl")]
    assert updates == [(step, update) for step in (1, 2, 3, 4) for update in (1, 2)]


def test_a_run_with_no_checkpoint_starts_again(tmp_path, caplog):
    train(tmp_path, [1, 2])
    folder = train(tmp_path, [1])
    assert caplog.messages == [f"{tmp_path} has no checkpoint, so its steps are done again."]
    assert [line["step"] for line in folder.metrics()] == [1]
    assert names(tmp_path / "rollouts") == ["step-000001.jsonl"]


def test_old_checkpoints_are_pruned_and_the_rest_can_be_named(tmp_path):
    path = train(tmp_path / "a@b", [1, 2, 3], [1, 2, 3]).path
    assert names(path / "checkpoints") == ["step-000002", "step-000003"]
    assert locate(str(path))[1].step == 3
    _, second = locate(f"{path}@2")
    assert (second.step, second.state) == (2, {"position": 16})
    assert (second.path / "weights").read_text() == "w"
    for label in ("1", "x", ""):
        with pytest.raises(InputError, match="The steps kept: 2, 3"):
            locate(f"{path}@{label}")


def test_a_models_folder_is_no_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert locate(str(tmp_path)) is None
    assert locate("owner/name@2") is None


def test_a_process_killed_inside_a_checkpoint_leaves_the_one_before_and_no_lock(tmp_path):
    train(tmp_path, [1], [1])
    code = """
import json, os, sys
from covey.run import resuming
from covey.run import RunFolder
with resuming.open_run(RunFolder(sys.argv[1]), json.loads(sys.argv[2])) as folder:
    folder.commit(2, [], {}, [])
    folder.save_checkpoint(2, {}, lambda path: [(path / "half").touch(), os._exit(9)])
"""
    command = [sys.executable, "-c", code, tmp_path, json.dumps(record())]
    assert subprocess.run(command).returncode == 9
    assert RunFolder(tmp_path).checkpoints.newest().step == 1
    assert len(train(tmp_path, []).metrics()) == 1
    assert names(tmp_path / "checkpoints") == ["step-000001"]


def test_a_full_disk_leaves_the_old_model(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise RuntimeError(f"Error while serializing: {os.strerror(errno.ENOSPC)}")

    with resuming.open_run(train(tmp_path, [1], [1]), record()) as folder:
        folder.save_model(lambda path: (path / "old").touch())
        folder.save_model(write_weights)
        with pytest.raises(OSError, match="No space"):
            folder.save_model(fail)
    assert names(tmp_path / "model") == ["covey.json", "weights"]
    assert not [name for name in names(tmp_path) if name.startswith(".")]


def test_a_model_that_was_moved_aside_for_its_successor_comes_back(tmp_path):
    with resuming.open_run(train(tmp_path, [1], [1]), record()) as folder:
        folder.save_model(write_weights)
    (tmp_path / "model").rename(tmp_path / ".model.replaced")
    train(tmp_path, [])
    assert names(tmp_path / "model") == ["covey.json", "weights"]


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(tmp_path):
    with resuming.open_run(train(tmp_path, [1]), record()) as folder:
        folder.save_model(write_weights)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="no checkpoint"):
        resuming.check(folder, record())
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    with resuming.open_run(RunFolder(tmp_path), record()):
        with pytest.raises(InputError, match="another process"):
            resuming.check(RunFolder(tmp_path), record())
        with pytest.raises(InputError, match="another process"):
            train(tmp_path, [1])
        assert names(tmp_path) == ["config.json"]


@pytest.mark.parametrize("failure", [InputError, KeyboardInterrupt])
def test_a_failure_before_the_first_step_leaves_nothing(tmp_path, failure):
    for path in (tmp_path / "runs" / "new", tmp_path):
        with pytest.raises(failure), resuming.open_run(RunFolder(path), record()) as folder:
            folder.add_evaluation(Evaluation(0, 0.0, {}, []))
            raise failure
        assert list(tmp_path.iterdir()) == []


def test_a_failure_after_a_step_keeps_the_run(tmp_path):
    with pytest.raises(InputError), resuming.open_run(RunFolder(tmp_path), record()) as folder:
        folder.commit(1, groups(), {}, [])
        raise InputError
    assert len(folder.metrics()) == 1


def test_what_is_no_run_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, cause in [
        (tmp_path, "holds other files"),
        (tmp_path / "notes.txt", "is not a folder"),
        (tmp_path / "notes.txt" / "run", "is not a folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(path, [1])
    assert resuming.check(RunFolder(tmp_path / "new"), record()) is None
    assert contents(tmp_path) == {"notes.txt": b"mine"}
    assert names(tmp_path) == ["notes.txt"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(record() | {"format": 3}))
    for use in (lambda: resuming.check(RunFolder(tmp_path), record()), lambda: load(tmp_path)):
        with pytest.raises(InputError, match=r"format 3.*Upgrade"):
            use()


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("optimizer.lr=0.5", "optimizer.lr: was 0.0003, is 0.5"),
        ("rewards={name=number,weight=2}", "rewards[0].weight: was 1.0, is 2.0"),
        ("rewards=number,answer_format", 'rewards[1].name: was null, is "answer_format"'),
        ("algorithm.kl=0.1", "algorithm.kl: was 0.0, is 0.1"),
        ("algorithm.weight.high=7", "algorithm.weight.high: was"),
        ("env=game.py:Game", 'env.name: was null, is "game.py:Game"'),
        ("tools=calculator", 'tools: was [], is ["calculator"]'),
        ("teachers=big", 'teachers[0].model: was null, is "big"'),
        ("start_from=other@3", 'start_from: was null, is "other@3"'),
        ("learner.backend=tinker", "cannot move to or from Tinker"),
        ("model=other", 'model: was "m", is "other"'),
        ("data.shuffle=false", "data.shuffle: was true, is false"),
    ],
)
def test_other_settings_are_refused_with_the_difference(tmp_path, override, difference):
    folder = train(tmp_path, [1], [1])
    with pytest.raises(InputError) as caught:
        resuming.check(folder, record(override))
    assert difference in str(caught.value)


def test_other_rows_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"the rows of rows\.jsonl have changed"):
        resuming.check(train(tmp_path, [1]), record(fingerprint="edited"))


@pytest.mark.parametrize(
    "override",
    [
        *("steps=500", "epochs=2", "device=cpu", "eval.every=2", "checkpoint.keep=9"),
        *("dtype=float32", "sampler.backend=vllm", "learner.workers=4", "learner.backend=ray"),
        *("log.trackers=wandb", "env_timeout=5", "checkpoint.keep_rollouts=1"),
        *("data.eval=b.jsonl", "data.train=renamed.jsonl"),
        *("algorithm.kl=0", "algorithm.weight=tis"),  # the preset's own values
    ],
)
def test_what_leaves_the_training_the_same_may_change(tmp_path, override):
    earlier = resuming.check(train(tmp_path, [1]), record(override) | {"engine": {"device": "x"}})
    assert earlier == record() | {"origin": None, "changes": []}


def test_a_key_that_an_older_run_lacks_counts_as_its_default(tmp_path):
    folder = train(tmp_path, [1])
    older = record()
    del older["rollout"]["top_k"], older["lora"], older["rewards"][0]["weight"]
    del older["algorithm"]["drop_flat"], older["algorithm"]["weight"]["low"]
    (tmp_path / "config.json").write_text(json.dumps(older))
    assert resuming.check(folder, record()) == older
    for override in ("rollout.top_k=5", "algorithm.drop_flat=true"):
        with pytest.raises(InputError, match=override.partition("=")[0]):
            resuming.check(folder, record(override))


def test_stored_settings_load_back_as_they_were_given(tmp_path):
    given = {"epochs": 2, "algorithm": {"preset": "grpo", "weight": {"high": 1.5}}}
    path = train(tmp_path / "a", [1], [1], **given).path.rename(tmp_path / "moved")
    expected = load(CONFIG, [f"out={path}"], given).model_dump()
    assert load(path).model_dump() == load(f"{path}@1").model_dump() == expected
    assert load(path, ["algorithm.preset=rloo"]).algorithm.kl is None


def test_a_runs_files_are_found_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.py").touch()
    Path("teacher").mkdir()
    Path("adapter").mkdir()

    def given(prefix):
        return {
            "rewards": [f"{prefix}my.py:f", "number"],
            "env": f"{prefix}my.py:Game",
            "tools": [f"{prefix}my.py:add", "calculator"],
            "teachers": [f"{prefix}teacher"],
            "adapters": [f"{prefix}adapter"],
            "out": ".",
        }

    train("run", [1], **given(""))
    monkeypatch.chdir("run")
    assert load(".").model_dump() == load(CONFIG, ["steps=9"], given(f"{tmp_path}/")).model_dump()
    assert resuming.check(RunFolder("."), record(**given("../")))


def test_python_objects_are_stored_by_name():
    def number(completion):
        return 0.0

    stored = record(rewards=[number], data={"train": [{"prompt": "secret"}]})
    assert stored["rewards"][0]["name"] == "<function number>"
    assert stored["data"]["train"] == "<a list of 1 row>"
    assert stored["format"] == 2 and stored["versions"]["torch"] == torch.__version__


def test_an_environment_and_tools_from_python_must_be_given_again(tmp_path):
    class Game: ...

    def add(a: int, b: int): ...

    def times(a: int, b: int): ...

    folder = train(tmp_path, [1], [1], env=Game, tools=[add])
    assert resuming.check(folder, record(env=Game, tools=[add]))
    with pytest.raises(InputError, match=r"was ..<function add>.., is ..<function times>"):
        resuming.check(folder, record(env=Game, tools=[times]))
    with pytest.raises(InputError, match=r"env\.name: <function Game> was given from Python"):
        load_settings.for_training(tmp_path)
    with pytest.raises(InputError, match="tools: <function add> was given from Python"):
        load_settings.for_inference(tmp_path, [], {"env": Game}, grades=True)
    assert load_settings.for_training(tmp_path, [], {"env": Game, "tools": [add]}).tools == [add]
    assert load_settings.for_inference(tmp_path, grades=False)[1].step == 1


def test_an_edited_environment_is_refused_in_a_run_that_has_only_its_files_digest(tmp_path):
    (tmp_path / "game.py").write_text("a = 1")
    folder = train(tmp_path / "run", [1], [1], env=f"{tmp_path}/game.py:Game")
    assert resuming.check(folder, record(env=f"{tmp_path}/game.py:Game"))
    (tmp_path / "game.py").write_text("a = 2")
    with pytest.raises(InputError, match=r"(?s)code of Game has changed.*accept_changes=true"):
        resuming.check(folder, record(env=f"{tmp_path}/game.py:Game"))


def test_a_teacher_may_move_to_another_server_but_not_change_its_weights(tmp_path):
    weights = tmp_path / "teacher" / "model.safetensors"
    weights.parent.mkdir()
    weights.write_text("one")
    local = {"model": weights.parent, "tags": ["a"]}
    folder = train(tmp_path / "run", [1], teachers=[local, {"url": "http://a", "tags": ["b"]}])
    moved = [local, {"url": "http://b", "tags": ["b"]}]
    assert resuming.check(folder, record(teachers=moved))
    weights.write_text("two")
    with pytest.raises(InputError, match=r"teachers\[0\]\.model: its weights have changed"):
        resuming.check(folder, record(teachers=moved))


def test_whatever_an_environment_reports_is_written(tmp_path):
    [group] = groups()
    episode = group.episodes[0]
    episode.turns, episode.failure = [Turn(2, 0.5)], "It broke."
    episode.env_info = {(0, 1): Path("a"), "nan": math.nan}
    with resuming.open_run(RunFolder(tmp_path), record()) as folder:
        folder.commit(1, [group], {}, [])
    first, second = lines(tmp_path / "rollouts" / "step-000001.jsonl")
    assert first["env_info"] == {"(0, 1)": "a", "nan": None}
    assert (first["turns"][0]["reward"], first["failure"]) == (0.5, "It broke.")
    assert not {"prompt", "turns", "failure", "env_info"} & second.keys()


def test_a_checkpoint_within_a_step_serves_only_to_resume(tmp_path):
    with resuming.open_run(train(tmp_path, [1], [1]), record()) as folder:
        folder.commit(2, groups(), {}, [])
        for updates in (1, 2):
            folder.save_checkpoint(2, {"updates": updates}, write_weights, within=True)
        folder.commit(3, groups(), {}, [])
    with resuming.open_run(RunFolder(tmp_path), record()) as folder:
        point = folder.checkpoints.resume_point()
        assert (point.step, point.within, point.state) == (2, True, {"updates": 2})
        assert [line["step"] for line in folder.metrics()] == [1, 2]
        assert folder.checkpoints.newest().step == locate(str(tmp_path))[1].step == 1
        folder.save_checkpoint(3, {}, write_weights)
    assert names(tmp_path / "checkpoints") == ["step-000001", "step-000003"]


def test_only_the_next_steps_work_outlives_a_resume(tmp_path):
    with resuming.open_run(train(tmp_path, [1], [1]), record()) as folder:
        for step in (1, 2, 3):
            folder.work(step).mkdir(parents=True)
    with resuming.open_run(folder, record()):
        assert names(tmp_path / "work") == ["step-000002"]
        folder.save_checkpoint(2, {}, write_weights)
    assert names(tmp_path / "work") == []
