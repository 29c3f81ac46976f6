import subprocess
import sys
from pathlib import Path

import pytest

from covey import data
from covey.data import hub
from covey.errors import InputError


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    # With no `datasets`, a name that is taken for the hub's gets a message of its own.
    monkeypatch.setitem(sys.modules, "datasets", None)
    Path("data").mkdir()
    for name in ("train.jsonl", "train.json", "a:b.jsonl"):
        Path("data", name).write_text('{"prompt": "Q"}\n')


@pytest.mark.parametrize(
    "source",
    ["data/train.jsonl", Path("data/train.json"), "~/data/train.jsonl", "data/a:b.jsonl"],
)
def test_a_file_by_any_name(source):
    assert [example.columns for example in data.load(source, "data.train")] == [{"prompt": "Q"}]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("data/trian.jsonl", "Did you mean 'data/train.jsonl'?"),
        ("data/train", "Did you mean 'data/train.json'?"),
        ("dta/train.jsonl", "there is no file dta/train.jsonl"),
        ("dta/train.jsnol", "there is no file"),
        ("./owner/name", "there is no file"),
        ("a/b/c", "there is no file"),
        (r"C:\data\train.jsonl", "there is no file"),
        (Path("owner/name"), "there is no file"),
        pytest.param("x" * 5000, "there is no file", id="long"),
        ("arithmatic", "Did you mean 'arithmetic'?"),
        ("data/*.tsv", "no file matches data/*.tsv"),
        ("no_such.module:rows", "there is no module 'no_such.module'"),
        ({"name": "data/train.jsonl", "task": "dir"}, "is no function, so it takes no task"),
        (None, "Set data.train to"),
        ("", "Set data.train to"),
        (7, "cannot read a value of type int"),
        ({"prompt": ["Q"]}, "cannot read a value of type dict"),
        (["data/train.jsonl", "b.jsonl"], "there is no file b.jsonl"),
        ([], "is empty"),
    ],
)
def test_a_source_that_cannot_be_read_gets_the_fix(source, expected):
    with pytest.raises(InputError, match=r"^data\.train: ") as caught:
        data.load(source, "data.train")
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("openai/gsm8k", ("openai/gsm8k", "", "")),
        ("openai/gsm8k:main", ("openai/gsm8k", "main", "")),
        ("openai/gsm8k:main:train[:10]", ("openai/gsm8k", "main", "train[:10]")),
        ("owner/set-v1.5", ("owner/set-v1.5", "", "")),
        ("data/set::test", ("data/set", "", "test")),
    ],
)
def test_a_hub_name_splits_into_its_parts(source, expected, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "rows", lambda *parts: asked.append(parts) or [])
    with pytest.raises(InputError, match="is empty"):
        data.load(source, "data.train")
    assert asked == [(*expected, "data.train", None)]


def test_a_missing_extra_gets_one_line_with_the_command():
    with pytest.raises(InputError) as caught:
        data.load("openai/gsm8k:main:train", "data.train")
    [line] = str(caught.value).splitlines()
    assert 'pip install ".[data]"' in line
    assert "data.train=FILE.jsonl" in line


def test_descriptions_are_short():
    assert data.describe("openai/gsm8k:main") == "openai/gsm8k:main"
    assert data.describe(Path("train.jsonl")) == "train.jsonl"
    assert data.describe([{"prompt": "Q"}] * 1200) == "a list of 1,200 rows"


def test_data_and_rewards_import_nothing_heavy():
    code = (
        "import sys, covey.data, covey.rewards; covey.data.load('arithmetic', 'data.train'); "
        "print(sorted({'torch', 'datasets', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def write(files):
    for name, prompt in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        is_table = name.endswith(".csv")
        Path(name).write_text(f"prompt\n{prompt}" if is_table else f'{{"prompt": "{prompt}"}}')


def prompts(source, key="data.train"):
    return [example.messages[0]["content"] for example in data.load(source, key)]


def test_a_folder_and_a_glob_read_their_files_in_order(caplog):
    write({"set/b.csv": "b", "set/a.jsonl": "a", "set/in/a.jsonl": "c", "set/.hidden.jsonl": "x"})
    Path("set/README.md").write_text("Notes")
    assert prompts("set") == prompts("set", "data.eval") == ["a", "b", "c"]
    assert prompts("set/*.jsonl") == ["a"]
    assert prompts("set/**/*.jsonl") == ["a", "c"]
    assert [example.id for example in data.load("set", "data.train")] == ["a-1", "b-1", "a~2-1"]
    assert not caplog.messages


def test_a_folder_never_trains_on_its_held_out_files(caplog):
    write({"set/train-0.jsonl": "a", "set/train-1.csv": "b", "set/my_test.jsonl": "t"})
    write({"set/stats.json": "x", "only/train.jsonl": "a"})
    assert prompts("set") == ["a", "b"]
    assert "left out 2 of the 4 files" in caplog.text
    assert prompts("set", "data.eval") == ["t"]
    with pytest.raises(InputError, match="named for another split"):
        data.load("only", "data.eval")


@pytest.mark.parametrize(
    ("name", "cause"), [("more.jsonl", "marks no split"), ("train-2.jsonl.xz", "cannot read")]
)
def test_a_folder_does_not_lose_a_file_that_may_hold_training_rows(name, cause):
    write({"set/train-1.jsonl": "a", "set/test.jsonl": "t", f"set/{name}": "b"})
    with pytest.raises(InputError, match=cause):
        prompts("set")
    assert prompts("set", "data.eval") == ["t"]


LOADER = """
def rows(task="3way", count=1):
    row = {}
    for number in range(count):
        row["prompt"] = f"{task} {number}"
        yield row

def placed():
    yield "genes.txt, line 7", {"prompt": ""}

def broken():
    yield {"prompt": "Q"}
    raise KeyError("gene")

def nothing():
    pass
"""


@pytest.fixture
def loader():
    Path("own_loader.py").write_text(LOADER)


def test_sources_of_every_kind_mix_in_order(loader):
    table = {"name": "own_loader.py:rows", "task": "dir", "count": 2}
    mix = ["data/train.jsonl", table, "own_loader.py:rows", [{"prompt": "r"}]]
    assert prompts([*mix, lambda: [{"prompt": "f"}]]) == ["Q", "dir 0", "dir 1", "3way 0", "r", "f"]
    assert prompts(table) == prompts([table]) == ["dir 0", "dir 1"]
    assert data.describe(mix[:2]) == "data/train.jsonl + own_loader.py:rows(task=dir, count=2)"
    assert data.storable(mix[:3]) == mix[:3]
    assert data.storable(mix).startswith("<")
    assert data.storable([{"prompt": "Q", "name": "Ann"}]) == "<a list of 1 row>"


def test_a_function_in_a_package(monkeypatch):
    Path("library/own_tasks").mkdir(parents=True)
    Path("library/own_tasks/genes.py").write_text(LOADER)
    monkeypatch.syspath_prepend("library")
    assert prompts({"name": "own_tasks.genes:rows", "task": "de"}) == ["de 0"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("own_loader.py", "as in own_loader.py:rows"),
        ("own_loader.py:row", "Did you mean 'rows'"),
        ("own_loader.py:placed", "genes.txt, line 7: the prompt"),
        ("own_loader.py:broken", r"(?s)line 13, in broken.*KeyError: 'gene'"),
        ("own_loader.py:nothing", "must yield or return rows, not a NoneType"),
        ({"name": "own_loader.py:rows", "tsak": 1}, "'tsak'. It takes task, count"),
    ],
)
def test_a_function_that_fails_is_explained(loader, source, expected):
    with pytest.raises(InputError, match=expected):
        data.load(source, "data.train")


def test_a_cell_that_names_code_is_not_run():
    Path("trap.py").write_text("open('ran', 'w')")
    assert prompts([{"name": "trap.py:rows", "prompt": "Q"}]) == ["Q"]
    Path("trap.csv").write_text("name,prompt\ntrap.py:rows,\"open('ran', 'w')\"")
    assert prompts("trap.csv") == ["open('ran', 'w')"]
    assert not Path("ran").exists()
