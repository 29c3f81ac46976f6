"""What rewards do to a whole run."""

import json

import pytest

import covey
from covey.run import RunFolder

ROW = {"prompt": "say", "answer": "yes sir", "response": "yes sir"}


@pytest.fixture
def train(tiny_model, tmp_path):
    def train(*rewards, **settings):
        return covey.train(
            model=tiny_model(),
            rewards=list(rewards),
            rollout={"prompts": 2, "group_size": 8, "max_tokens": 4},
            out=tmp_path / "run",
            **{"steps": 1, "data": {"train": [ROW] * 2}} | settings,
        )

    return train


def rollouts(run):
    lines = (run.path / "rollouts" / "step-000001.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def test_an_injected_reference_is_not_in_the_reported_reward(train):
    run = train("exact", algorithm={"inject_reference": "always"})
    assert [line["reward"] for line in rollouts(run)] == ([0] * 7 + [1]) * 2
    assert run.metrics[0]["reward"] == run.metrics[0]["rewards/exact/mean"] == 0


def test_a_run_goes_on_past_a_reward_that_never_returns(train, tmp_path):
    def judge(completion):
        try:
            (tmp_path / "once").touch(exist_ok=False)
        except FileExistsError:
            return len(completion)
        return sum(range(10**18))

    run = train({"name": judge, "timeout": 0.5, "concurrency": 2}, steps=2)
    assert [line["rewards/judge/timeouts"] for line in run.metrics] == [1, 0]
    assert [line["reward"] for line in rollouts(run) if "errors" in line] == [0]


def test_replies_that_break_the_grader_are_in_the_gradient_and_every_figure(train):
    def judge(completion_ids):
        return 1 / (sum(completion_ids) % 2)

    rows = [{"prompt": str(n)} for n in range(8)]
    reward, data = {"name": judge, "in_process": True}, {"train": rows, "eval": rows}
    run = train(reward, data=data, eval={"temperature": 1.0, "at_start": False})
    [metrics], lines = run.metrics, rollouts(run)
    ids = [[t for t, m in zip(line["tokens"], line["mask"], strict=True) if m] for line in lines]
    broke = [line for line, row in zip(lines, ids, strict=True) if sum(row) % 2 == 0]
    assert broke and all(line["advantage"] < 0 for line in broke)
    assert {line["errors"]["judge"] for line in broke} == {"ZeroDivisionError: division by zero"}
    assert metrics["failed"] == metrics["rewards/judge/failures"] == len(broke)
    assert metrics["reward"] == metrics["rewards/judge/mean"] == 1 - len(broke) / 16
    [held_out] = RunFolder(run.path).evaluations()
    assert held_out["failed"] and held_out["reward"] == 1 - held_out["failed"] / 8
