"""The real trackers, with W&B offline and MLflow on SQLite, read back from what they wrote."""

import json
import shutil
import struct
import sys
import threading

import pytest

import covey
from covey.monitor import trackers
from tests import runs
from tests.monitor.watched import in_process, train
from tests.stand_in import serving

CUT_OFF = {"stop": [], "max_tokens": 3}


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.teardown()


@pytest.fixture(scope="module")
def mlflow_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow_client(mlflow_uri, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("mlflow").MlflowClient()


def mlflow_runs(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def mlflow_curve(client, run, key):
    history = client.get_metric_history(run.info.run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def killed_and_resumed(model, out, **log):
    """The first process logs steps 1 to 4, but its last checkpoint is of step 2."""
    settings = {"log": log, "rollout": CUT_OFF, "data": {"eval": runs.ROWS}}
    settings |= {"checkpoint": {"every": 2}, "eval": {"every": 4}}
    train(model, out, steps=4, **settings)
    shutil.rmtree(out / "checkpoints/step-000004")
    shutil.rmtree(out / "model")
    return train(model, out, steps=6, **settings)


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()


def wandb_records(folder):
    """A `.wandb` file is a LevelDB log of protocol buffers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("*.wandb")
    content, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.backends
def test_tensorboard_has_each_step_once_after_a_resume(tiny_model, tmp_path):
    run = killed_and_resumed(tiny_model(), tmp_path / "run", trackers=["tensorboard"])
    read = events(run.path / "tensorboard")
    assert len(list((run.path / "tensorboard").iterdir())) == 2
    assert [event.step for event in read.Scalars("reward")] == [1, 2, 3, 4, 5, 6]
    for key in ("reward", "entropy", "time/step"):
        logged = [event.value for event in read.Scalars(key)]
        assert logged == pytest.approx([line[key] for line in run.metrics], rel=1e-6)
    evaluations = runs.lines(run.path / "evals.jsonl")
    assert [event.step for event in read.Scalars("eval/reward")] == [0, 4, 6]
    lows = [event.value for event in read.Scalars("eval/interval/low")]
    assert lows == pytest.approx([each["interval"][0] for each in evaluations], rel=1e-6)
    [note] = read.Tensors("diagnosis/truncated/text_summary")
    assert b"rollout.max_tokens (3)" in note.tensor_proto.string_val[0]


@pytest.mark.backends
def test_a_tracker_that_is_added_later_gets_the_earlier_steps(tiny_model, tmp_path):
    settings = {"data": {"eval": runs.ROWS}, "eval": {"at_start": False}}
    train(tiny_model(), tmp_path / "run", steps=2, **settings)
    stop = [lambda metrics, groups: metrics["step"] == 4]
    log = {"trackers": ["tensorboard"], "name": "mine"}
    run = train(tiny_model(), tmp_path / "run", log=log, callbacks=stop, **settings)
    read = events(run.path / "tensorboard/mine")
    assert [event.step for event in read.Scalars("reward")] == [1, 2, 3, 4]
    assert [event.step for event in read.Scalars("eval/reward")] == [2, 4]

    train(tiny_model(), run.path, steps=4, log=log | {"name": "afterwards"}, **settings)
    read = events(run.path / "tensorboard/afterwards")
    assert [event.step for event in read.Scalars("reward")] == [1, 2, 3, 4]


@pytest.mark.backends
def test_wandb_keeps_one_id_and_its_newest_file_has_each_step_once(tiny_model, tmp_path, offline):
    run = killed_and_resumed(tiny_model(), tmp_path / "run", trackers=["wandb"], project="sums")
    folders = sorted((run.path / "wandb").glob("offline-run-*"))
    first, second = (list(wandb_records(folder)) for folder in folders)
    old, new = (next(r.run for r in each if r.HasField("run")) for each in (first, second))
    assert old.run_id == new.run_id
    assert (new.project, new.display_name) == ("sums", "run")
    assert values(new.config.update)["rollout.max_tokens"] == 3
    rows = [values(record.history.item) for record in second if record.HasField("history")]
    assert [row["_step"] for row in rows] == [0, 1, 2, 3, 4, 5, 6]
    assert [row["reward"] for row in rows[1:]] == [line["reward"] for line in run.metrics]
    assert [row["_step"] for row in rows if "eval/interval/high" in row] == [0, 4, 6]
    notes = [values(record.summary.update) for record in second if record.HasField("summary")]
    assert any("cut off" in note.get("diagnosis/truncated", "") for note in notes)
    assert [record.exit.exit_code for record in second if record.HasField("exit")] == [0]
    assert offline.run is None


@pytest.mark.backends
def test_wandb_gets_no_option_or_command_line(tiny_model, tmp_path, offline, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["covey", "train", "note=made-up-1"])
    rewards = [{"name": lambda completion, note: 1.0, "options": {"note": "made-up-2"}}]
    log = {"trackers": ["wandb"]}
    run = train(tiny_model(), tmp_path / "run", steps=1, rewards=rewards, log=log)
    (folder,) = (run.path / "wandb").glob("offline-run-*")
    sent = "".join(map(str, wandb_records(folder)))
    assert "rewards.0.options.note" in sent
    files = [path for path in run.path.glob("wandb/**/*") if path.is_file()]
    assert not [file for file in files if b"made-up" in file.read_bytes()]


@pytest.mark.backends
def test_mlflow_resumes_one_run_and_has_each_step_once(tiny_model, tmp_path, mlflow_client):
    run = killed_and_resumed(tiny_model(), tmp_path / "run", trackers=["mlflow"], project="sums")
    [tracked] = mlflow_runs(mlflow_client, "sums")
    assert (tracked.info.run_name, tracked.info.status) == ("run", "FINISHED")
    rewards = [(line["step"], line["reward"]) for line in run.metrics]
    assert mlflow_curve(mlflow_client, tracked, "reward") == rewards
    evaluations = runs.lines(run.path / "evals.jsonl")
    expected = [(line["step"], line["reward"]) for line in evaluations]
    assert mlflow_curve(mlflow_client, tracked, "eval/reward") == expected
    assert [step for step, _ in expected] == [0, 4, 6]
    params, tags = tracked.data.params, tracked.data.tags
    assert (params["rollout.max_tokens"], params["steps"], tags["changed/steps"]) == ("3", "4", "6")
    assert [name for name in tags if name.startswith("changed/")] == ["changed/steps"]
    assert "cut off" in tags["diagnosis/truncated"]


@pytest.mark.backends
def test_mlflow_takes_any_name_gets_no_option_and_is_sent_a_deleted_run_again(
    tiny_model, tmp_path, mlflow_client
):
    kinds = ["C++", "C##", "a//b", "..", "x" * 300]
    rows = [row | {"kind": kind} for row, kind in zip(runs.ROWS, kinds, strict=False)]
    options = {"note": "made-up"}
    settings = {
        "rewards": [in_process(lambda completion, note: len(completion) % 2, options=options)],
        "data": {"eval": rows},
        "eval": {"by": "kind", "samples": 2, "temperature": 1, "at_start": False},
        "log": {"trackers": ["mlflow"], "project": "names"},
    }
    train(tiny_model(), tmp_path / "run", steps=1, **settings)
    [first] = mlflow_runs(mlflow_client, "names")
    assert "eval/pass_at_2" in first.data.metrics
    assert sum(key.startswith("eval/by/") and "/reward" in key for key in first.data.metrics) == 4
    assert "rewards.0.options.note" in first.data.params
    assert "made-up" not in str(first.to_dictionary())

    mlflow_client.delete_run(first.info.run_id)
    stop = [lambda metrics, groups: metrics["step"] == 3]  # It is evaluated after it is logged.
    train(tiny_model(), tmp_path / "run", callbacks=stop, **settings)
    [second] = mlflow_runs(mlflow_client, "names")
    for key, steps in {"reward": [1, 2, 3], "eval/reward": [1, 3]}.items():
        assert [step for step, _ in mlflow_curve(mlflow_client, second, key)] == steps


@pytest.mark.backends
def test_mlflow_marks_a_run_that_raises_as_failed(tiny_model, tmp_path, mlflow_client):
    log = {"trackers": ["mlflow"], "project": "raises"}
    callbacks = [lambda metrics, groups: 1 / (metrics["step"] - 2) > 0]
    with pytest.raises(ZeroDivisionError):
        train(tiny_model(), tmp_path / "run", log=log, callbacks=callbacks)
    assert [run.info.status for run in mlflow_runs(mlflow_client, "raises")] == ["FAILED"]


@pytest.mark.backends
def test_an_mlflow_server_that_refuses_costs_a_warning_without_its_password(
    tiny_model, tmp_path, monkeypatch, caplog
):
    pytest.importorskip("mlflow")
    with serving(lambda request: (403, [])) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//me:made-up@"))
        run = train(tiny_model(), tmp_path / "run", steps=2, log={"trackers": ["mlflow"]})
    assert len(run.metrics) == 2
    assert "mlflow failed" in caplog.text
    assert "made-up" not in caplog.text


@pytest.mark.backends
def test_trackers_that_fail_cost_a_warning_each(tiny_model, tmp_path, offline, caplog):
    train(tiny_model(), tmp_path / "run", steps=1)
    (tmp_path / "run/tensorboard").write_text("in the way")
    log = {"trackers": ["tensorboard", "wandb"], "project": "no/such?name"}
    run = train(tiny_model(), tmp_path / "run", steps=3, log=log)
    assert len(run.metrics) == 3
    assert sorted(message.partition(",")[0] for message in caplog.messages) == [
        "log.trackers: tensorboard failed",
        "log.trackers: wandb failed",
    ]


def test_a_service_that_hangs_and_then_breaks_holds_nothing_up(
    tiny_model, tmp_path, monkeypatch, caplog
):
    trained = threading.Event()

    def unreachable(settings, history):
        raise ConnectionError(f"trained first: {trained.wait(120)}")

    def last_step(metrics, groups):
        if metrics["step"] == 3:
            trained.set()

    monkeypatch.setitem(trackers._SERVICES, "wandb", unreachable)
    monkeypatch.setattr(trackers, "find_spec", str)
    log = {"trackers": ["wandb"]}
    train(tiny_model(), tmp_path / "run", steps=3, log=log, callbacks=[last_step])
    [warning] = caplog.messages
    assert "wandb failed, and training goes on without it: trained first: True" in warning


def test_a_missing_library_is_refused_before_the_run_begins(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(covey.InputError, match=r'pip install "\.\[wandb\]"'):
        train(tiny_model(), tmp_path / "run", log={"trackers": ["wandb"]})
    assert not (tmp_path / "run").exists()


def test_a_part_of_the_data_may_be_called_interval():
    line = {"step": 1, "by": {"interval": {"reward": 0.5, "interval": [0.25, 0.75]}}}
    assert trackers.scalars_of(line) == {
        "by/interval/reward": 0.5,
        "by/interval/interval/low": 0.25,
        "by/interval/interval/high": 0.75,
    }
