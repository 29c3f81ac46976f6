import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from covey import data
from covey.config.sections import DataSettings
from covey.errors import InputError
from covey.runtime import hub_commits

datasets = pytest.importorskip("datasets")

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main-train.jsonl}
  - {split: test, path: main-test.jsonl}
- config_name: small
  data_files:
  - {split: train, path: small-train.jsonl}
---
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    Path("sums").mkdir()
    Path("sums/README.md").write_text(CARD)
    for name in ("main-train", "main-test", "small-train"):
        rows = [{"question": f"{name} {i}", "answer": i} for i in range(2)]
        Path(f"sums/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def dead_hub(monkeypatch):
    """A port that refuses connections until it is told to listen, and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        monkeypatch.setattr(hub_commits, "PATIENCE", 0.1)
        yield port


def prompts(source, key="data.train"):
    return [example.messages[0]["content"] for example in data.load(source, key)]


@pytest.mark.parametrize(
    ("source", "key", "expected"),
    [
        ("sums:main", "data.train", ["main-train 0", "main-train 1"]),
        ("sums:main", "data.eval", ["main-test 0", "main-test 1"]),
        ("sums:main:test[1:]", "data.train", ["main-test 1"]),
        ("./sums:small:train", "data.eval", ["small-train 0", "small-train 1"]),
    ],
)
def test_subset_and_split_choose_the_rows(source, key, expected, capsys):
    assert prompts(source, key) == expected
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sums", "'main', 'small'"),
        ("sums:mian", "'main', 'small'"),
        ("sums:main:dev", "'train', 'test'"),
        ("sums:small", "name a split, as in sums:small:train"),
    ],
)
def test_a_missing_subset_or_split_lists_those_there_are(source, expected):
    with pytest.raises(InputError, match=expected):
        data.load(source, "data.eval")


@pytest.mark.parametrize("hangs", [False, True])
def test_an_unreachable_hub_names_the_local_override(dead_hub, hangs):
    if hangs:
        dead_hub.listen()
    before = datasets.config.HF_HUB_OFFLINE
    with pytest.raises(InputError, match=r"cannot be reached.*set data\.eval=FILE\.jsonl"):
        data.load("owner/sums:main", "data.eval")
    assert before == datasets.config.HF_HUB_OFFLINE


def test_a_cached_copy_serves_while_the_hub_is_unreachable(dead_hub):
    expected = prompts("sums:main")
    Path("cache/sums").rename("cache/owner___sums")
    assert prompts("owner/sums:main") == expected


def test_a_name_that_the_hub_lacks_may_be_a_mistyped_path(monkeypatch):
    class Missing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Missing) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(InputError, match="no file has that name, and the hub answered 404"):
            data.load("dta/train", "data.train")


def test_a_dataset_reads_as_its_rows_do():
    rows = [{"prompt": [{"role": "user", "content": f"Q{i}"}], "answer": i} for i in range(3)]
    dataset = datasets.Dataset.from_list(rows)
    assert data.load(dataset, "data.train") == data.load(rows, "data.train")
    assert data.describe(dataset) == "a Dataset of 3 rows"
    with pytest.raises(InputError, match="one split"):
        data.load(datasets.DatasetDict(train=dataset), "data.train")


def test_a_folder_that_datasets_saved():
    splits = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert prompts("saved") == ["train"]
    assert prompts("saved", "data.eval") == prompts("saved::test") == ["test"]
    assert prompts("saved/test") == ["test"]


def test_offline_each_revision_reads_its_own_cached_commit(dead_hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    copies, refs = Path("cache/owner___sums/main/0.0.0"), Path("hub/datasets--owner--sums/refs")
    copies.mkdir(parents=True)
    (refs / "refs/pr").mkdir(parents=True)
    for ref, commit in (("refs/pr/1", "a" * 40), ("main", "b" * 40)):
        Path("sums/main-train.jsonl").write_text(json.dumps({"question": ref, "answer": 1}))
        prompts("sums:main")
        next(Path("cache/sums/main/0.0.0").glob("*/")).rename(copies / commit)
        (refs / ref).write_text(commit)

    assert prompts(["owner/sums@refs/pr/1:main:train", "owner/sums:main"]) == ["refs/pr/1", "main"]
    settings = DataSettings(train=["owner/sums:main", "owner/sums@main:main"], revision="a" * 40)
    rows = data.training_rows(settings, 0)
    assert [row.messages[0]["content"] for row in rows] == ["refs/pr/1", "main"]
    with hub_commits.pinned({"dataset:owner/sums@main": "a" * 40}):
        assert prompts("owner/sums:main") == ["refs/pr/1"]
    with pytest.raises(InputError, match=r"owner/sums@v9.*no copy is cached"):
        prompts("owner/sums@v9:main")


def test_local_data_has_no_revision():
    with pytest.raises(InputError, match="sums is local"):
        prompts("sums@v1:main")
    with pytest.raises(InputError, match=r"data\.revision: only a data set on the hub"):
        data.training_rows(DataSettings(train="sums:main", revision="v1"), 0)
    with pytest.raises(InputError, match="there is no file"):
        prompts("sums/pass@1.jsonl")
