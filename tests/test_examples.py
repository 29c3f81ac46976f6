"""Each example runs as a script, with a tiny model and fewer steps."""

import runpy
from pathlib import Path

import pytest

import covey

EXAMPLES = Path(__file__).parents[1] / "examples"
REWARDS = {
    "quickstart.py": ["number"],
    "custom_reward.py": ["word_count", "repetition"],
    "from_trl.py": ["accuracy_reward", "brevity_reward"],
    "agent.py": ["env"],
}
MARKS = {"agent.py": [pytest.mark.backends]}
NAMES = sorted(file.name for file in EXAMPLES.glob("*.py"))


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in NAMES])
def test_the_example_runs(name, tiny_model, tmp_path, monkeypatch, capsys, caplog):
    train, small = covey.train, {"model": tiny_model(), "steps": 2, "eval": {"limit": 4}}
    monkeypatch.setattr(covey, "train", lambda **settings: train(**settings | small))
    monkeypatch.chdir(tmp_path)
    run = runpy.run_path(str(EXAMPLES / name), run_name="__main__")["run"]
    assert [line["unscored"] for line in run.metrics] == [0, 0]
    assert all(run.metrics[-1][f"rewards/{reward}/mean"] is not None for reward in REWARDS[name])
    assert capsys.readouterr().out
    assert "cannot be sent" not in caplog.text


def test_the_readmes_example_runs(tiny_model, tmp_path, monkeypatch):
    train, runs, small = covey.train, [], {"model": tiny_model(), "steps": 1}
    monkeypatch.setattr(covey, "train", lambda **settings: runs.append(train(**settings | small)))
    monkeypatch.chdir(tmp_path)
    readme = (EXAMPLES.parent / "README.md").read_text()
    Path("readme.py").write_text(readme.partition("```python\n")[2].partition("```")[0])
    runpy.run_path("readme.py", run_name="__main__")
    [line] = runs[0].metrics
    assert line["unscored"] == 0 and line["rewards/brief_and_right/mean"] is not None


def test_the_quickstart_is_ten_lines():
    assert len((EXAMPLES / "quickstart.py").read_text().splitlines()) == 10
