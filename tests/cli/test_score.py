import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from covey.cli.commands import app

ROWS = [
    {"completion": "<answer>4</answer>", "answer": 4, "completion_ids": [1] * 7},
    {"completion": "It is 5", "answer": 4, "completion_ids": [1] * 2},
]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(ROWS)


def write(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def score(*arguments):
    return CliRunner().invoke(app, ["score", "rows.jsonl", *arguments])


def lines(output):
    return list(map(json.loads, output.splitlines()))


@pytest.mark.parametrize(
    "names", ["number --reward answer_format", "number answer_format", "number,answer_format"]
)
def test_json_has_a_line_for_each_row(names):
    assert lines(score("--reward", *names.split(), "--json").stdout) == [
        {"reward": 2, "rewards": {"number": 1, "answer_format": 1}},
        {"reward": 0, "rewards": {"number": 0, "answer_format": 0}},
    ]


def test_people_get_the_means():
    assert score("--reward", "number", "{name=exact,weight=3}").stdout == (
        "Mean reward of 2 rows: 2.000\n  number  0.500\n  exact   0.500\n"
    )


def test_a_reward_that_counts_tokens_needs_them_in_the_file():
    table = "{name=overlong,options={buffer=4}}"
    result = score("--reward", table, "--max-tokens", "8", "--json")
    assert [line["reward"] for line in lines(result.stdout)] == [-0.75, 0]
    write([ROWS[0], {"completion": "4", "answer": 4}])
    result = score("--reward", "cosine")
    assert result.exit_code == 2
    assert "line 2: the reward 'cosine' counts tokens" in result.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [("nubmer", "Did you mean 'number'?"), ("{name=exact,wieght=2}", "weight")],
)
def test_a_mistake_gets_the_fix(name, expected):
    result = score("--reward", name)
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr


def test_a_noisy_failing_reward_leaves_the_json_clean_and_torch_is_never_imported():
    Path("noisy.py").write_text(
        "import os\nprint('importing')\n"
        "def judge(completion):\n    os.write(1, b'noise')\n    return int(completion[-1])\n"
    )
    code = "import sys; sys.modules['torch'] = None; from covey.cli import main; main()"
    arguments = ["score", "rows.jsonl", "--reward", "noisy.py:judge", "--json"]
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True
    )
    assert [line["reward"] for line in lines(result.stdout)] == [0, 5]
    assert "ValueError" in result.stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"turns": [{"sampled": "many", "reward": 0}]}, "turns.0.sampled"),
        ({"last_turn": 1}, "last reply is missing"),
        ({"branch_order": [1]}, "branch_order"),
        ({"branch_messages": ["Q"]}, "branch_messages.0"),
        ({"earlier_replies": [{"content": "4"}]}, "must look like"),
        ({"messages": [{"role": "user", "content": "Q"}]}, "last reply is missing"),
    ],
)
def test_a_damaged_saved_episode_is_refused_by_its_line(damage, cause):
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "4"}]
    line = {"prompt": "P", "answer": 4, "completion": "4", "finish": "stop", "rewards": {}}
    line |= {"messages": messages, "turns": [{"sampled": 1, "reward": None}]}
    write([line, line | damage])
    result = score("--reward", "number")
    assert result.exit_code == 2 and "line 2" in result.stderr and cause in result.stderr


def test_a_saved_episode_that_failed_earns_nothing_by_its_reply():
    row = {"prompt": "P", "answer": 4, "completion": "4", "failure": "crash: the tool is down"}
    saved = row | {"finish": "stop", "rewards": {"number": 0}}
    write([saved, saved | {"failure": None}, row])  # In the last, it is a column of the user's.
    found = lines(score("--reward", "number", "--json").stdout)
    assert [line["reward"] for line in found] == [0, 1, 1]
    assert [line.get("failure") for line in found] == [row["failure"], None, None]


def test_a_file_is_never_split_into_rows_for_a_batch_function():
    Path("batch.py").write_text(
        "def judge(completions):\n    [only] = completions\n    return [1]\n"
    )
    result = score("--reward", "{name='batch.py:judge',in_process=true}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "too many values" in result.stderr


def test_the_override_that_a_conflict_advises_is_accepted():
    write([{"completion": "4", "answer": "4", "solution": "5"}])
    assert "data.columns.answer=answer" in score("--reward", "number").stderr
    for column, reward in ("answer", 1), ("solution", 0):
        result = score("--reward", "number", f"data.columns.answer={column}", "--json")
        assert lines(result.stdout)[0]["reward"] == reward
    assert (
        "Did you mean 'answer'" in score("--reward", "number", "data.columns.answer=anser").stderr
    )
    assert "no settings but data.columns" in score("--reward", "number", "steps=1").stderr


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": 4},
        {"messages": [{"role": "user", "content": "Q"}], "gold": 4, "answer": "4"},
        {"question": "Q", "answer": "[4, 5]", "reward_model": {"ground_truth": [4, 5]}},
    ],
)
def test_a_saved_evaluation_is_graded_afresh(row):
    saved = {"completion_ids": [1], "finish": "length", "reward": 9, "rewards": {"number": 9}}
    write([row | saved | {"completion": text} for text in ("4", "")])
    Path("asked.py").write_text("def q(prompt, finish):\n    return prompt + finish == 'Qlength'\n")
    result = score("--reward", "number", "{name='asked.py:q',in_process=true}", "--json")
    assert [line["rewards"] for line in lines(result.stdout)] == [
        {"number": 1, "q": 1},
        {"number": 0, "q": 1},
    ]
