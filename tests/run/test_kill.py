"""After `kill -9` at any moment, the same command ends with the weights of an unbroken run."""

import sys
from collections import Counter
from random import Random
from statistics import median

import pytest

import covey
from covey.config.schema import merge
from tests import agent_functions, runs
from tests.run import killing
from tests.run.outcomes import assert_same_run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")

ROWS = [row | {"size": len(row["answer"])} for row in runs.ROWS]
COMMON = {
    "steps": 6,
    "rollout": {"prompts": 2, "group_size": 3, "max_tokens": 5},
    "data": {"eval": [{"prompt": "2 + 2 ="}, {"prompt": "8 + 3 ="}]},
    "eval": {"every": 2},
    "optimizer": {"schedule": "cosine", "warmup": 2},
}
SETUPS = {
    "curriculum": {
        "data": {"train": ROWS, "balance": {"size": "equal"}},
        "rewards": [{"name": killing.sometimes_flat, "in_process": True}],
        "algorithm": {"dynamic_sampling": True, "epochs": 2, "minibatches": 2, "kl": 0.1},
        "stages": [
            {"steps": 1, "algorithm": {"preset": "sft"}, "data": {"train": ROWS[:5]}},
            {"steps": 3},
            {"steps": 2, "optimizer": {"lr": 0.02}, "rollout": {"temperature": 0.8}},
        ],
        "checkpoint": {"every": 2},
    },
    "environment": {
        "env": killing.Game,
        "rollout": {"max_turns": 3},
        "algorithm": {"minibatches": 2},
        "lora": {"rank": 0},
        "checkpoint": {"every": 1, "keep": 1},
    },
}
SETUPS["long steps"] = SETUPS["curriculum"] | {"checkpoint": {}}
# With one request at a time, timing does not decide the batches, and so changes no bit.
AGENT = {
    "agent": {"name": agent_functions.branching, "options": {"threads": 1}, "concurrency": 1},
    "steps": 4,
    "checkpoint": {"every": 1},
}


def settings(model, out, setup):
    return merge(
        runs.settings(model, str(out), **COMMON), AGENT if setup == "agent" else SETUPS[setup]
    )


def kill_runs(model, folder, setup, kills):
    """Kill a run until it ends, then the next, and compare each with an unbroken one.

    Counts what the kills interrupted.
    """
    assert not killing.train(settings(model, folder / "unbroken", setup))
    seen, moments = Counter(), killing.moments(Random(f"{setup} {kills}"))
    while seen["kills"] < kills:
        seen["runs"] += 1
        out = folder / f"run-{seen['runs']}"
        while killing.train(
            settings(model, out, setup),
            next(moments) if seen["kills"] < kills else None,
            within_steps=setup == "long steps",
        ):
            seen["kills"] += 1
            seen["inside a checkpoint"] += any(out.glob("checkpoints/.*.partial"))
            seen["within a step"] += any(out.glob("checkpoints/within-*"))
        assert_same_run(out, folder / "unbroken")
    return seen


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tiny_model, tmp_path, setup):
    seen = kill_runs(tiny_model(), tmp_path, setup, kills=4)
    assert seen["inside a checkpoint"] and (seen["within a step"] or setup != "long steps")
    run = covey.Run(tmp_path / "unbroken")
    assert any(line["updates/applied"] > 1 for line in run.metrics)
    if setup == "environment":
        assert len({len(line["turns"]) for line in runs.rollouts(run, 1)}) > 1
    else:
        assert any(line.get("groups/resampled") for line in run.metrics)


@pytest.mark.backends
def test_an_agents_run_that_is_killed_ends_as_an_unbroken_one(tiny_model, tmp_path):
    assert kill_runs(tiny_model(), tmp_path, "agent", kills=3)["kills"] == 3
    assert {line["branches/mean"] for line in covey.Run(tmp_path / "unbroken").metrics} == {3}


@pytest.mark.soak
def test_a_hundred_kills(tiny_model, tmp_path):
    seen = Counter()
    for setup, kills in zip(SETUPS, (35, 30, 35), strict=True):
        seen += kill_runs(tiny_model(), tmp_path / setup, setup, kills)
    print(f"\n{dict(seen)}")
    assert seen["kills"] == 100 and seen["inside a checkpoint"] >= 10


@pytest.mark.soak
def test_memory_is_flat_over_a_thousand_steps(tiny_model, tmp_path):
    given = COMMON | {"steps": 1000, "eval": {"every": 50}, "algorithm": {"kl": 0.1}}
    given["checkpoint"] = {"every": 20, "keep_rollouts": 20}
    given = runs.settings(tiny_model(), tmp_path / "run", **given)
    memory, files = zip(*killing.memory_by_step(given, tmp_path / "memory"), strict=True)
    early, late = (median(memory[end - 100 : end]) / 2**20 for end in (200, 1000))
    print(f"\nresident: {early:.1f} MiB in steps 101-200, {late:.1f} MiB in steps 901-1000")
    assert len(memory) == 1000
    assert late - early < 8, "that is 10 kB a step"
    assert median(files[-100:]) == median(files[100:200])
    assert len(list(tmp_path.glob("run/checkpoints/*"))) <= 3
    assert len(list(tmp_path.glob("run/rollouts/*"))) == 20
