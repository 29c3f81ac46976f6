import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from covey.cli.commands import app
from covey.config import load


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("question;label\n[red]c\x1b[2J;007\ncdefg;no\nc;no\nd;no\n")
    Path("b.jsonl").write_text('{"prompt": "c", "gold": 2.50}')
    Path("tasks.py").write_text(
        "def rows(task='3way', count=1):\n"
        "    print('loading')\n"
        "    return [{'prompt': task}] * count\n"
    )


def run(*arguments):
    return CliRunner().invoke(app, ["data", *arguments])


def lines(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def prompts(*arguments):
    return [line["messages"][-1]["content"] for line in lines(*arguments)]


def test_json_has_a_line_for_each_example():
    assert lines("data.train=b.jsonl", "data.system=S", "data.template={prompt}?") == [
        {
            "id": "b-1",
            "messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "c?"}],
            "answer": "2.50",
            "response": None,
        }
    ]


def test_people_get_counts_the_balance_and_examples_as_plain_text():
    shown = run("data.train=a.csv", "data.eval=b.jsonl", "data.balance={label=equal}").stdout
    assert "a.csv, 4 rows" in shown and "b.jsonl, 1 row; 1 also in training" in shown
    assert ["no", "3", "75.0%", "2", "50.0%"] in [line.split() for line in shown.splitlines()]
    assert "a.csv, line 2" in shown and r"[red]c\x1b[2J" in shown


def test_a_token_limit_applies_when_there_is_a_model(tiny_model):
    limit = ["data.train=a.csv", "data.max_prompt_tokens=3", "data.overlong=drop"]
    assert prompts(*limit, f"model={tiny_model()}") == ["c", "d"]
    assert "max_prompt_tokens was not applied" in run(*limit).stderr


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("seed=1", "no data is set"),
        ("data.train=a.cvs", "Did you mean 'a.csv'"),
        ("data.colums.answer=x", "data.columns"),
        ("data.balance=equal", "must be a table"),
        ("data.balance.label=even", "must be 'equal', 'keep'"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(argument, cause):
    result = run(argument)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_lists_and_tables_of_sources_on_the_command_line():
    assert prompts("data.train=b.jsonl,tasks.py:rows") == ["c", "3way"]
    assert prompts("data.train=[b.jsonl,{name=tasks.py:rows,count=2}]") == ["c", "3way", "3way"]
    Path("run.toml").write_text('data.train = { name = "tasks.py:rows", count = 2 }')
    assert prompts("run.toml", "data.train.task=dir") == ["dir", "dir"]
    assert prompts("run.toml", "data.train={name=tasks.py:rows,task=de}") == ["de"]


def test_an_override_adjusts_one_part_of_the_balance():
    Path("run.yaml").write_text(
        "model: m\ndata:\n  balance:\n    z: keep\n    a: equal\n    label: {yes: 0.5, 1: 0.5}"
    )
    overrides = ["data.balance.label.yes=2", "data.balance.label.no=0", "data.balance.a=null"]
    assert list(load("run.yaml", overrides).data.balance.items()) == [
        ("z", "keep"),
        ("label", {"yes": 2, "1": 0.5, "no": 0}),
    ]


def test_a_stored_runs_sources_are_found_from_anywhere(tmp_path, monkeypatch):
    Path("run").mkdir()
    train = ["b.jsonl", "*.jsonl", {"name": "tasks.py:rows", "task": "run"}]
    record = {"format": 1, "model": "m", "directory": str(tmp_path), "data": {"train": train}}
    Path("run/config.json").write_text(json.dumps(record))
    monkeypatch.chdir("run")
    assert prompts(".") == ["c", "c", "run"]


def test_it_imports_no_torch():
    code = (
        "import sys; from covey.cli.commands import data; data(['data.train=a.csv']); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
