"""The five phases, against one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from covey import Run, backends
from covey.engine.learner import BuiltinLearner
from covey.engine.sampler import BuiltinSampler
from covey.errors import InputError
from tests import runs
from tests.engines import flat

GROUP = 3
CODE = """
import covey, zlib
from tests.agent_functions import branching

def checksum(completion):
    with open("graded.txt", "a") as log:
        log.write(".")
    return zlib.crc32(completion.encode()) / 2**32

def flat_for_most(completion, answer):
    return checksum(completion) if answer in ("3", "12", "21") else 0.0

def last_turn(env_info):
    return float(env_info["place"] == (2, "b"))

class Game:
    def reset(self, example):
        self.turn = 0
        return example.messages

    def step(self, reply):
        self.turn += 1
        info = {"place": (self.turn, "b")}
        return covey.Step([{"role": "user", "content": "go"}], len(reply) / 10, False, info)
"""
KILLED_IN_ITS_SECOND_WRITE = """
import os, sys
from covey.cli import main
from covey.runtime import files

def sync(path):
    if "prompts-000003" in path.name:
        os.kill(os.getpid(), 9)

files.sync = sync
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch, tiny_model):
    """Five prompts a step, of seven: no count of shards, and no epoch, divides evenly."""
    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_PROCID", "SLURM_NTASKS", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.ROWS))
    Path("own.py").write_text(CODE)
    settings = runs.settings(
        tiny_model(),
        "run",
        rewards=[{"name": "own.py:checksum", "in_process": True}],
        data={"train": "rows.jsonl"},
        rollout={"prompts": 5, "group_size": GROUP, "max_tokens": 8},
        algorithm={"minibatches": 4},
        optimizer={"name": "sgd", "lr": 0.5},
    )
    Path("c.json").write_text(json.dumps(settings))


@pytest.fixture
def phase(covey):
    def run(name, *arguments, status=0):
        result = covey("phase", name, "c.json", *arguments)
        assert result.status == status, result.err
        return result.err

    return run


@pytest.fixture
def step(phase):
    def run(*settings, upto="merge", shards=1, times=1):
        for name in ("prepare", "generate", "rewards", "train", "merge"):
            options = [["--shard", n, "--shards", shards] for n in reversed(range(shards))]
            for own in (options if name == "generate" else [[]]) * times:
                phase(name, *settings, *own)
            if name == upto:
                return

    return run


@pytest.fixture(scope="module")
def earlier_runs():
    return {}


@pytest.fixture
def one_process(covey, earlier_runs, tmp_path_factory):
    """Leaves the run in `whole`, and the weights that it began with in `start`."""

    def run(*settings):
        for out, more in [("whole", ()), ("start", ("optimizer.lr=0", "steps=1"))]:
            if (key := (*settings, *more)) in earlier_runs:
                shutil.copytree(earlier_runs[key], out)
            else:
                assert covey("train", "c.json", *key, f"out={out}").status == 0
                earlier_runs[key] = shutil.copytree(out, tmp_path_factory.mktemp(out) / out)

    return run


def weights(folder):
    [file] = Path(folder, "model").glob("*.safetensors")
    return flat(tensor for _, tensor in sorted(load_file(file).items()))


def assert_matches_one_process():
    found, expected, start = map(weights, ("run", "whole", "start"))
    assert (found - expected).norm() < 1e-3 * (expected - start).norm()
    assert [line["step"] for line in Run("run").metrics] == [1, 2]
    for own, other in zip(Run("run").metrics, Run("whole").metrics, strict=True):
        assert other.keys() <= own.keys()
        for key, value in other.items():
            close = pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value
            assert key.startswith("time/") or own[key] == close, key
    for key in ("example_id", "tokens", "reward", "version"):
        own, other = ([r[key] for r in runs.rollouts(Run(f), 2)] for f in ("run", "whole"))
        assert own == other


def calls(monkeypatch, owner, name, fails_at=None):
    original, seen = getattr(owner, name), []

    def counted(*arguments):
        seen.append(arguments)
        if len(seen) == fails_at:
            raise ZeroDivisionError
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        ["data.holdout=1", "data.eval_sets.all=rows.jsonl", "algorithm.inject_reference=always"],
        [
            "algorithm.preset=grpo",
            "lora.merge=true",
            "optimizer.schedule=cosine",
            "rollout.top_p=0.9",
        ],
        [
            *("env=own.py:Game", "rollout.max_turns=2", "algorithm.credit=turn"),
            'rewards=[{name="own.py:last_turn", in_process=true}]',
        ],
        ["agent=own.py:branching", "rollout.prompts=3"],
    ],
    ids=["default", "merging", "environment", "agent"],
)
def test_two_steps_match_one_process(step, one_process, settings):
    one_process(*settings)
    step(*settings, shards=3)
    step(*settings, shards=2)
    assert_matches_one_process()
    assert not list(Path("run").glob("work/*"))
    if "data.holdout=1" in settings:
        assert runs.lines("run/evals.jsonl") == runs.lines("whole/evals.jsonl")


def test_phases_select_the_prompts_that_one_process_does(step, one_process):
    # With this seed, the second step has a mixed row to spare.
    settings = ("rewards=[{name=own.py:flat_for_most,in_process=true}]", "seed=1")
    one_process(*settings)
    step(*settings, shards=3)
    step(*settings, shards=2)
    assert any(line["prompts/substituted"] for line in runs.lines("run/metrics.jsonl"))
    assert_matches_one_process()


def test_each_phase_can_be_run_again(phase, step, one_process, monkeypatch):
    one_process()
    sampled = calls(monkeypatch, BuiltinSampler, "sample")
    updates = calls(monkeypatch, BuiltinLearner, "step")
    step("--step", 1, times=2, shards=6)
    assert "Step 1 is merged already" in phase("merge")
    step("--step", 2, upto="train")
    step("--step", 1)
    step("--step", 2)
    shutil.rmtree("run/model")  # As if the merge had been killed just before it got there.
    phase("merge")
    assert (len(sampled), len(updates)) == (2 * 5 * GROUP, 2 * 4)
    assert_matches_one_process()


@pytest.mark.parametrize("upto", ["generate", "rewards", "train"])
def test_covey_train_takes_over_from_any_phase(covey, step, one_process, monkeypatch, upto):
    one_process()
    step(upto=upto)
    sampled = calls(monkeypatch, BuiltinSampler, "sample")
    assert covey("train", "c.json").status == 0
    assert len(sampled) == 5 * GROUP * (2 if upto == "generate" else 1)
    assert_matches_one_process()


def test_phases_take_over_a_step_that_a_signal_stopped(covey, step, one_process, monkeypatch):
    def stopped(learner, lr):
        if len(seen) == 5:
            signal.raise_signal(signal.SIGTERM)
        return counted(learner, lr)

    one_process()
    seen = calls(monkeypatch, BuiltinLearner, "step")
    counted = BuiltinLearner.step
    monkeypatch.setattr(BuiltinLearner, "step", stopped)
    result = covey("train", "c.json")
    assert result.status == 143
    assert result.err.endswith("Stopped by SIGTERM. The same command resumes within step 2.\n")
    step()
    assert len(seen) == 8
    assert_matches_one_process()


def test_phases_begin_from_another_runs_checkpoint(covey, step, one_process):
    assert covey("train", "c.json", "out=first", "steps=1").status == 0
    one_process("start_from=first@1")
    step("start_from=first@1")
    step("start_from=first@1")
    assert_matches_one_process()


def test_train_resumes_update_by_update_and_exactly(phase, step, monkeypatch):
    adam = ["optimizer.name=adamw", "optimizer.lr=0.01", "algorithm.preset=grpo"]
    monkeypatch.setattr("covey.training.checkpointer._CHEAP_SECONDS", 600)
    step(*adam, upto="rewards")
    shutil.copytree("run", "whole")
    for name in ("train", "merge"):
        phase(name, *adam, "out=whole")
    updates = calls(monkeypatch, BuiltinLearner, "step", fails_at=3)
    with pytest.raises(ZeroDivisionError):
        phase("train", *adam)
    assert "not trained yet" in phase("merge", *adam, status=2)
    for name in ("train", "merge"):
        phase(name, *adam)
    assert len(updates) == 4 + 1
    assert torch.equal(weights("run"), weights("whole"))
    assert runs.lines("run/updates.jsonl") == runs.lines("whole/updates.jsonl")


def test_only_the_rewards_phase_grades(phase, step):
    pooled = "rewards=own.py:checksum"
    step(pooled, upto="generate", shards=1)
    assert not Path("graded.txt").exists()
    phase("rewards", pooled)
    assert len(Path("graded.txt").read_text()) == 5 * GROUP


def test_rewards_names_a_missing_shard_and_can_go_on_without_it(phase, step):
    step(upto="prepare")
    assert "not sampled yet" in phase("rewards", "--allow-missing", status=2)
    for shard in (3, 0, 1):
        phase("generate", "--shard", shard, "--shards", 4)
    refusal = phase("rewards", status=2)
    assert "shard 2 of 4 is missing" in refusal and refusal.count("of 4") == 1
    assert "not graded yet" in phase("train", status=2)

    assert "4 groups are graded. Left out: 1 of the 5" in phase("rewards", "--allow-missing")
    ids = json.loads(Path("run/work/step-000001/prompts.json").read_text())["ids"]
    phase("train")
    phase("merge")
    [metrics] = Run("run").metrics
    assert (metrics["shards/missing"], metrics["prompts/missing"]) == (1, 1)
    assert [r["example_id"] for r in runs.rollouts(Run("run"), 1)][::GROUP] == ids[:2] + ids[3:]


@pytest.mark.parametrize("fault", ["is from other weights", "is damaged"])
def test_a_bad_shard_is_refused_until_it_is_sampled_again(covey, phase, step, one_process, fault):
    one_process()
    assert covey("train", "c.json", "steps=1").status == 0
    step(upto="generate", shards=4)
    shard = Path("work/step-000002/shard-1-of-4")
    if fault == "is damaged":
        [file] = ("run" / shard).glob("*.safetensors")
        file.write_bytes(file.read_bytes()[:-1])
    else:
        other = ["out=other", "optimizer.lr=0.4"]
        assert covey("train", "c.json", "steps=1", *other).status == 0
        phase("prepare", *other)
        phase("generate", *other, "--shard", 1, "--shards", 4)
        shutil.copytree("other" / shard, "run" / shard, dirs_exist_ok=True)
    assert f"shard 1 of 4 {fault}" in phase("rewards", status=2)
    assert "4 groups are graded" in phase("rewards", "--allow-missing")
    phase("generate", "--shard", 1, "--shards", 4)
    for name in ("rewards", "train", "merge"):
        phase(name)
    assert_matches_one_process()


def test_a_shard_needs_no_lock_but_its_own(phase, step):
    step(upto="prepare")
    Path("run/work/step-000001/shard-1-of-2").mkdir()
    with FileLock("run/.lock"), FileLock("run/work/step-000001/shard-1-of-2/.lock"):
        phase("generate", "--shard", 0, "--shards", 2)
        assert "Another process" in phase("generate", "--shard", 1, "--shards", 2, status=2)


@pytest.mark.backends
def test_a_killed_shard_resumes_batch_by_batch(phase, step, one_process, monkeypatch):
    one_process()
    step(upto="prepare")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # own.py imports `tests`.
    slurm = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
    command = ["phase", "generate", "c.json", "--batch", "1"]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_ITS_SECOND_WRITE, *command], env=os.environ | slurm
    )
    assert killed.returncode == -signal.SIGKILL
    assert "shard 1 of 2 has only 1 of its 3 prompts" in phase("rewards", status=2)

    sampled = calls(monkeypatch, BuiltinSampler, "sample")
    step(shards=2)
    assert len(sampled) == 4 * GROUP
    step()
    assert_matches_one_process()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prepare", "algorithm.preset=dapo"], "algorithm.dynamic_sampling=false"),
        (["generate", "rollout.max_staleness=1"], "rollout.max_staleness=0"),
        (["generate"], "Step 1 of run is not prepared yet"),
        (["rewards"], "covey phase prepare"),
        (["train"], "covey phase rewards"),
        (["merge"], "covey phase train"),
        (["prepare", "--step", 2], "step 1 is not merged yet"),
        (["prepare", "--step", 3], "the run has 2"),
        (["generate", "--shard", 4, "--shards", 4], "they count from 0"),
        (["generate", "--shards", 4], "needs --shard"),
        (["train", "--shard", 0], "an option of the generate phase"),
        (["merge", "--allow-missing"], "an option of the rewards phase"),
        (["sample"], "'prepare', 'generate', 'rewards', 'train', 'merge'"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(phase, arguments, message):
    assert message in phase(*arguments, status=2)
    assert not Path("run").exists()


def test_a_job_arrays_tasks_do_not_all_take_shard_0(phase, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert "needs --shard" in phase("generate", "--shards", 4, status=2)


def test_every_phase_refuses_other_settings(phase, step):
    step(upto="rewards")
    for name in ("prepare", "generate", "rewards", "train", "merge"):
        assert "seed: was 0, is 1" in phase(name, "seed=1", status=2)


def test_an_object_in_an_environments_info_is_refused(phase, step):
    Path("odd.py").write_text(CODE.replace('{"place": (self.turn, "b")}', '{"game": self}'))
    step("env=odd.py:Game", upto="prepare")
    assert "holds a Game" in phase("generate", "env=odd.py:Game", status=2)


@pytest.mark.parametrize(("device_memory", "sampler"), [(2**30, "builtin"), (2**10, "vllm")])
def test_merge_turns_to_vllm_only_if_its_ranks_have_no_room_to_sample(
    step, phase, monkeypatch, device_memory, sampler
):
    step(upto="train")
    record = json.loads(Path("run/config.json").read_text())
    record["engine"]["device_memory"] = device_memory  # As the ranks of a train phase record it.
    Path("run/config.json").write_text(json.dumps(record))

    def start(spec, _resources):
        raise InputError(f"starting {spec.settings.sampler.backend}")

    monkeypatch.setattr(backends, "start", start)
    said = phase("merge", "learner.workers=2", "sampler.backend=vllm", status=2)
    assert f"starting {sampler}" in said
