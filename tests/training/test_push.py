"""`covey export --push`, through the real client, to a stand-in for the hub on loopback."""

import base64
import json
from dataclasses import dataclass, field, replace

import pytest
from huggingface_hub import ModelCard, constants

from covey.monitor.diagnosis import RunHistory
from covey.monitor.model_card import model_card
from covey.run import RunFolder
from tests import runs, tiny
from tests.stand_in import serving
from tests.training.test_export import covey_export

TOKEN = "hf_madeUpForTheStandIn"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class Hub:
    """The routes that creating a repository and committing to it use, with weights through LFS."""

    def __init__(self):
        self.repositories, self.blobs, self.requests = {}, {}, []
        self.on_request = lambda request: None

    def __call__(self, request):
        self.requests.append(request)
        path = request.path
        if answer := self.on_request(request):
            return answer
        if request.method == "PUT":
            self.blobs[path.removeprefix("/blobs/")] = request.body
            return 200, {}
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            return self.create(request.json())
        if path == "/api/validate-yaml":
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            return 200, {"objects": list(map(self.upload_action, request.json()["objects"]))}
        owner, name, *action = path.removeprefix("/api/models/").split("/")
        repository = self.repositories[f"{owner}/{name}"]
        if action == ["preupload", "main"]:
            return 200, {"files": list(map(self.upload_mode, request.json()["files"]))}
        if action == ["commit", "main"]:
            self.commit(repository, map(json.loads, request.body.splitlines()))
            return 200, {"commitUrl": f"{self.url}/{owner}/{name}/commit/1", "commitOid": "1"}
        card = repository.files.get("README.md")
        return 200, {
            "id": f"{owner}/{name}",
            "private": repository.private,
            "tags": ModelCard(card.decode()).data.tags if card else [],
            "siblings": [{"rfilename": file} for file in repository.files],
        }

    def create(self, asked):
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if name in self.repositories else 200
        self.repositories.setdefault(name, Repository(asked.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def upload_mode(self, file):
        mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
        return {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}

    def upload_action(self, blob):
        return blob | {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}

    def commit(self, repository, lines):
        repository.commits += 1
        for line in lines:
            kind, value = line["key"], line["value"]
            if kind == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repository.files[value["path"]] = self.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repository.files[value["path"]]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(stand_in := Hub()) as stand_in.url:
        monkeypatch.setattr(constants, "ENDPOINT", stand_in.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield stand_in


def confidential(completion, note):
    return runs.checksum(completion)


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    mine = {"name": confidential, "in_process": True, "options": {"note": "confidential"}}
    return runs.train(
        tiny_model(),
        tmp_path_factory.mktemp("confidential") / "run",
        rewards=[{"name": "number", "weight": 0.5}, mine],
        data={"eval": runs.ROWS, "system": "confidential"},
        checkpoint={"every": 1},
        eval={"every": 2},
    )


def assert_nothing_leaks(files, tmp_path):
    for name, content in files.items():
        for text in (str(tmp_path.parent), "confidential", TOKEN):
            assert text.encode() not in content, name


def test_a_push_is_private_and_is_the_export_with_a_card(hub, run, tmp_path, capsys):
    assert covey_export(run.path, tmp_path / "out", "--push", "sums") == 0
    assert "private repository" in capsys.readouterr().err
    pushed = hub.repositories["me/sums"]
    assert (pushed.private, pushed.commits) == (True, 1)
    assert pushed.files == {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert {"model.safetensors", "config.json", "tokenizer.json"} < pushed.files.keys()
    assert_nothing_leaks(pushed.files, tmp_path)
    card = ModelCard(pushed.files["README.md"].decode())
    assert card.data.base_model is None
    assert "0.5 × `number`, a custom reward" in card.text
    for line in runs.lines(run.path / "evals.jsonl"):
        assert f"| {line['step']} | {line['reward']:.3f} |" in card.text


def test_a_card_names_a_hub_model_and_no_later_evaluation(run):
    history = RunHistory.read(RunFolder(run.path))
    record = history.record | {"model_fingerprint": "owner/base+0123456789abcdef"}
    card = ModelCard(model_card(replace(history, record=record), 1, "float32"))
    assert card.data.base_model == "owner/base"
    assert "\n| 0 | " in card.text and "\n| 2 | " not in card.text


def test_a_card_compares_no_scores_of_different_rows(run):
    history = RunHistory.read(RunFolder(run.path))
    start, *later = history.evaluations
    history = replace(history, evaluations=[start | {"data": "other rows"}, *later])
    card = model_card(history, 2, "float32")
    assert "\n| 0 | " not in card and "\n| 2 | " in card


def test_a_second_push_removes_old_weights_and_keeps_the_users_files(hub, run):
    assert covey_export(f"{run.path}@1", "--push", "lab/sums", "--public") == 0
    pushed = hub.repositories["lab/sums"]
    first = dict(pushed.files)
    old = ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    kept = ["LICENSE", "model.gguf", "small/model.safetensors"]
    pushed.files |= dict.fromkeys([*old, "adapter_config.json", *kept], b"")
    assert covey_export(run.path, "--push", "lab/sums", "--public") == 0
    assert (pushed.private, pushed.files.keys()) == (False, {*first, *kept})
    assert pushed.files["model.safetensors"] != first["model.safetensors"]


@pytest.mark.parametrize(
    ("existing", "flags", "message"),
    [
        (Repository(private=False), [], "is public"),
        (Repository(private=True), ["--public"], "is private"),
        (Repository(True, {"model.safetensors": b"another model"}), [], "did not push"),
    ],
)
def test_the_wrong_repository_is_refused_before_the_export(
    hub, run, tmp_path, capsys, existing, flags, message
):
    hub.repositories["me/sums"] = existing
    assert covey_export(run.path, tmp_path / "out", "--push", "me/sums", *flags) == 2
    assert message in capsys.readouterr().err
    assert not (existing.commits or hub.blobs or (tmp_path / "out").exists())


def test_a_repository_that_turns_public_during_the_export_gets_nothing(hub, run):
    def publish_after_the_first_check(request):
        if len(hub.requests) == 3:
            hub.repositories["me/sums"].private = False

    hub.on_request = publish_after_the_first_check
    assert covey_export(run.path, "--push", "me/sums") == 2
    assert len(hub.requests) == 3


def test_bad_arguments_and_no_token_reach_no_server(hub, run, tmp_path, monkeypatch, capsys):
    assert covey_export(run.path) == 2
    assert covey_export(run.path, tmp_path / "out", "--public") == 2
    assert covey_export(run.path, run.path, "--push", "me/sums") == 2
    for name in ("", "a/b/c", "../up"):
        assert covey_export(run.path, "--push", name) == 2
    monkeypatch.delenv("HF_TOKEN")
    assert covey_export(run.path, "--push", "me/sums") == 2
    assert "hf auth login" in capsys.readouterr().err
    assert not hub.requests


def test_a_failed_upload_says_why_and_keeps_the_folder(hub, run, tmp_path, capsys):
    full = 403, {"error": "out-of-storage"}
    hub.on_request = lambda request: full if "/commit/" in request.path else None
    assert covey_export(run.path, tmp_path / "out", "--push", "me/sums") == 1
    assert "out-of-storage" in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").exists()
    assert not hub.repositories["me/sums"].files


@pytest.mark.backends
def test_a_run_from_a_loaded_model_pushes_no_stray_file_or_path(hub, tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    model.config.vision = {"tower_path": str(tmp_path / "tower"), "size": 3}
    tokenizer.init_kwargs["merges_file"] = str(tmp_path / "merges.txt")
    run = runs.train(model, tmp_path / "run", tokenizer=tokenizer, steps=1)
    for name in (".env", "results.json", "evaluate.py"):
        (run.path / "model" / name).write_text('"confidential"')
    assert covey_export(run.path, "--push", "me/sums") == 0
    files = hub.repositories["me/sums"].files
    assert json.loads(files["config.json"])["vision"] == {"size": 3}
    assert_nothing_leaks(files, tmp_path)
