import inspect
import json
from itertools import combinations
from statistics import fmean, stdev

import pytest

import covey
from covey.cli import main
from covey.rollout.evaluate import estimate, pass_at
from covey.types import Episode, Example, Group
from tests import runs


def groups(*rewards):
    def episode(reward):
        return Episode([0, 1], [0, 1], None, None, None, "", "stop", 0, {"judge": reward}, reward)

    return [Group(Example("", []), [episode(reward) for reward in row]) for row in rewards]


def test_wilsons_interval_for_right_or_wrong():
    # The roots of (share - p)^2 = z^2 p (1 - p) / n, for 81 of 263 and for 0 of 20.
    assert estimate(groups(*[[1]] * 81, *[[0]] * 182))[1] == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )
    assert estimate(groups(*[[0]] * 20))[1] == pytest.approx((0, 0.1611), abs=1e-4)


def test_samples_of_one_example_do_not_narrow_the_interval():
    reward, interval = estimate(groups([0.2] * 9, [0.4] * 9, [0.6, None], [None]))
    half = 4.3027 * 0.2 / 3**0.5
    assert (reward, *interval) == pytest.approx((0.4, 0.4 - half, 0.4 + half), abs=1e-4)
    assert estimate(groups([None])) == (None, None)


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (6, 2.5706), (11, 2.2281), (1001, 1.9623)])
def test_the_interval_of_graded_rewards_is_students(count, t):
    values = [n + 0.5 for n in range(count)]
    reward, (_, high) = estimate(groups(*([value] for value in values)))
    assert (high - reward) / (stdev(values) / count**0.5) == pytest.approx(t, abs=1e-4)


def test_pass_at_k_is_the_share_of_subsets_with_a_right_one():
    scores = [[0, 1, 0, 0, 1, 0], [0, None, 0.5, 0, 0, 0], [1, 0, 0, 0, 0, 0]]
    expected = {
        k: fmean(fmean(1 in subset for subset in combinations(row, k)) for row in scores)
        for k in (1, 2, 4, 6)
    }
    assert pass_at(groups(*scores), "judge") == pytest.approx(expected)


def test_the_command_breaks_down_by_a_column_and_saves_its_completions(
    tiny_model, tmp_path, capsys
):
    rows = [row | {"level": "hard" if n % 3 else "easy"} for n, row in enumerate(runs.ROWS)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    saved, reward = tmp_path / "saved.jsonl", f"{tmp_path}/light.py:checksum"
    # Each worker would import torch for `tests.runs`.
    (tmp_path / "light.py").write_text(f"import zlib\n{inspect.getsource(runs.checksum)}")
    settings = [f"model={tiny_model()}", f"data.eval={tmp_path}/rows.json", "rollout.max_tokens=6"]
    settings += [f"rewards={reward}", "eval.samples=3", "eval.temperature=1"]
    capsys.readouterr()  # Saving the tiny model may import DeepSpeed, which prints.
    with pytest.raises(SystemExit, match="0"):
        main(["eval", *settings, "eval.by=level", "--json", "--save", str(saved)])
    result = json.loads(capsys.readouterr().out)
    rewards = [runs.checksum(line["completion"]) for line in runs.lines(saved)]
    easy = [reward for n, reward in enumerate(rewards) if n // 3 % 3 == 0]
    assert (len(rewards), result["examples"], result["by"]["easy"]["examples"]) == (21, 7, 3)
    assert (result["reward"], result["by"]["easy"]["reward"]) == pytest.approx(
        (fmean(rewards), fmean(easy))
    )
    assert result["interval"][0] < result["reward"] < result["interval"][1]
    assert result["pass@3"] == 0
    with pytest.raises(SystemExit, match="0"):
        main(["score", str(saved), "--reward", reward, "--json"])
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == rewards


@pytest.mark.parametrize(
    ("given", "message"),
    [({"by": "answr"}, "Did you mean 'answer'"), ({"samples": 4}, "all the same")],
)
def test_what_cannot_work_is_refused(tiny_model, tmp_path, given, message):
    with pytest.raises(covey.InputError, match=message):
        runs.train(tiny_model(), tmp_path, data={"eval": runs.ROWS}, eval=given)


def test_held_out_prompts_that_are_trained_on_get_a_warning(tiny_model, tmp_path, caplog):
    held_out = [*runs.ROWS[:2], {"prompt": "9 + 9 =", "answer": "18"}]
    runs.train(tiny_model(), tmp_path, steps=1, data={"eval": held_out})
    assert "2 of the 3 prompts in data.eval are in data.train" in caplog.text
