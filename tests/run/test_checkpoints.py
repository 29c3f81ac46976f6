"""A damaged checkpoint or a full disk costs only the steps since the last good checkpoint."""

import errno
import os
import pickle
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch

from covey.errors import InputError
from covey.run import RunFolder, checkpoints, locate, logs, resuming
from covey.runtime import files
from tests import runs
from tests.run.folders import command, contents, do_steps, names, record, train, write_weights
from tests.run.outcomes import assert_same_run

GIVEN = {"steps": 4, "checkpoint": {"every": 2}, "rollout": {"prompts": 2, "max_tokens": 4}}
FILES = ["weights.safetensors", "optimizer.safetensors", "state.json", "checksums.json"]


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def empty(file):
    os.truncate(file, 0)


def flip(file):
    """In a tensor or in a digit, where the file still parses."""
    content = bytearray(file.read_bytes())
    digits = (index for index in reversed(range(len(content))) if content[index] in b"01234567")
    content[next(digits)] ^= 1
    file.write_bytes(content)


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    return runs.train(tiny_model(), tmp_path_factory.mktemp("unbroken"), **GIVEN).path


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.mark.parametrize("harm", [truncate, empty, flip, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_passed_over_and_named(run, caplog, name, harm):
    harm(run / "checkpoints/step-000004" / name)
    assert locate(str(run))[1].step == 2
    assert "step-000004 is damaged" in caplog.text
    assert name in caplog.text or (name, harm) == ("checksums.json", flip)
    with pytest.raises(InputError, match="step-000004 is damaged"):
        locate(f"{run}@4")


def test_a_run_goes_on_from_the_last_good_checkpoint(tiny_model, unbroken, run, caplog):
    flip(run / "checkpoints/step-000004/optimizer.safetensors")
    done = []
    runs.train(tiny_model(), run, callbacks=[lambda m, _: done.append(m["step"])], **GIVEN)
    assert done == [3, 4]
    assert_same_run(run, unbroken)
    assert caplog.text.count("optimizer.safetensors is not as it was written") == 1
    assert "goes on from step 2" in caplog.text
    assert names(run / "checkpoints") == ["damaged-step-000004", "step-000002", "step-000004"]


def test_with_no_good_checkpoint_only_an_unfinished_run_starts_over(tiny_model, unbroken, run):
    for file in run.glob("checkpoints/*/weights.safetensors"):
        flip(file)
    before = contents(run)
    with pytest.raises(InputError, match="trained model but no checkpoint"):
        runs.train(tiny_model(), run, **GIVEN)
    assert command("export", run, run.parent / "exported") == 2
    assert contents(run) == before
    shutil.rmtree(run / "model")
    assert_same_run(runs.train(tiny_model(), run, **GIVEN).path, unbroken)


def test_a_damaged_checkpoint_within_a_step_falls_back_to_the_whole_one(tmp_path):
    with resuming.open_run(train(tmp_path, [1], [1]), record()) as folder:
        folder.commit(2, [], {}, [])
        folder.save_checkpoint(2, {}, write_weights, within=True)
    empty(tmp_path / "checkpoints/within-000003/weights")
    assert [line["step"] for line in train(tmp_path, []).metrics()] == [1]


def test_only_damage_before_the_checkpoint_stops_a_log_from_being_cut(tmp_path):
    metrics = train(tmp_path, [1, 2, 3, 4], [2]).path / "metrics.jsonl"
    good = metrics.read_text().splitlines(keepends=True)
    metrics.write_text("".join([*good[:2], "\0\0\0\n", good[3]]))  # As after a power cut.
    assert len(train(tmp_path, []).metrics()) == 2
    metrics.write_text("".join(["\0\0\0\n", *good[1:]]))
    with pytest.raises(InputError, match="line 1: damaged"):
        train(tmp_path, [])
    metrics.write_text(unreadable := good[0] + good[1].replace("}", ",}"))
    with pytest.raises(InputError, match="line 2: damaged"):
        train(tmp_path, [])
    assert metrics.read_text() == unreadable


@pytest.mark.parametrize(
    "edit",
    [
        bytes.rstrip,
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n\n"),
        lambda text: text + b'{"note": 1}\n',
    ],
    ids=["no last newline", "windows", "empty lines", "no step"],
)
def test_a_log_that_went_through_an_editor_loses_no_step(tmp_path, edit):
    metrics = train(tmp_path, [1, 2], [2]).path / "metrics.jsonl"
    metrics.write_bytes(edit(metrics.read_bytes()))
    assert len(RunFolder(tmp_path).metrics()) == 2
    assert [line["step"] for line in train(tmp_path, [3]).metrics()] == [1, 2, 3]


def test_what_was_set_aside_outlives_attempts_that_fail(tmp_path):
    empty(train(tmp_path, [1], [1]).path / "checkpoints/step-000001/weights")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), resuming.open_run(RunFolder(tmp_path), record()):
            raise KeyboardInterrupt
    assert names(tmp_path / "checkpoints") == ["damaged-step-000001"]


def test_a_file_system_may_refuse_to_sync_a_folder_but_not_a_file(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", refuse)
    files.sync(tmp_path)
    with pytest.raises(OSError, match="Invalid"):
        files.write_file(tmp_path / "file", b"")


def test_the_disk_may_fill_at_any_write(tmp_path, monkeypatch):
    def attempt(path):
        newest = RunFolder(path).checkpoints.newest()
        with resuming.open_run(RunFolder(path), same) as folder:
            do_steps(folder, range(newest.step + 1 if newest else 1, 3), [1, 2])
            folder.save_model(write_weights)

    same = record()
    monkeypatch.setattr(files, "sync", lambda path: None)  # It would take most of the time.
    attempt(tmp_path / "unbroken")
    for room in count():
        path = tmp_path / str(room)
        with monkeypatch.context() as patch:
            fill_up(patch, after=room)
            try:
                attempt(path)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        assert not list(path.rglob("*.partial")), "what was half written gives its space back"
        attempt(path)
        assert contents(path) == contents(tmp_path / "unbroken")
    assert room > 30


def fill_up(patch, after):
    """So many appends and syncs succeed. From then on, an append writes half of its bytes."""
    calls, append = count(), logs.append

    def check(path):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    def short_append(path, lines, images):
        content = logs.encode(lines)
        size = path.stat().st_size if path.exists() else 0
        append(path, lines, images)
        try:
            check(path)
        except OSError:
            os.truncate(path, size + len(content) // 2)
            raise

    patch.setattr(logs, "append", short_append)
    patch.setattr(files, "sync", check)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_real_write_to_a_full_disk_names_its_file(tiny_model, unbroken, tmp_path):
    rollouts = tmp_path / "rollouts/step-000004.jsonl"

    def fill(metrics, groups):
        if metrics["step"] == 3:
            rollouts.symlink_to("/dev/full")

    with pytest.raises(OSError, match="No space left") as caught:
        runs.train(tiny_model(), tmp_path, callbacks=[fill], **GIVEN)
    assert caught.value.filename == str(rollouts)
    assert_same_run(runs.train(tiny_model(), tmp_path, **GIVEN).path, unbroken)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", FILES[:2])
def test_a_pickle_in_a_checkpoint_is_never_run(tiny_model, run, name):
    newest, proof = run / "checkpoints/step-000004", run.parent / "ran"
    assert {file.suffix for file in newest.iterdir()} == {".json", ".safetensors"}
    for write in (torch.save, lambda trap, file: file.write_bytes(pickle.dumps(trap))):
        write(Trap(proof), newest / name)
        checkpoints.write_checksums(newest)
        with pytest.raises(InputError, match="damaged"):
            runs.train(tiny_model(), run, **GIVEN)
    assert not proof.exists()
