"""Rewards in real worker processes."""

import asyncio
import ctypes
import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from covey.errors import InputError
from tests.rewards.grading import failures, grade, grade_texts, grader_of, groups_of


def moody(completion):
    if completion == "sleep":
        time.sleep(1000)
    if completion == "spin":
        re.match("(a+)+b", "a" * 100)
    if completion == "exit":
        os._exit(3)
    if completion == "segfault":
        ctypes.string_at(0)
    return int(completion)


def pid(completion):
    return os.getpid()


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never happened.")


def gone(process):
    try:
        return psutil.Process(int(process)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script(folder, code):
    header = "from tests.rewards.grading import *\n"
    (folder / "script.py").write_text(header + code)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.Popen(
        [sys.executable, "script.py"], cwd=folder, env=environment, stdout=subprocess.PIPE
    )


def test_a_call_that_hangs_spins_crashes_or_raises_costs_only_its_episode(caplog):
    with grader_of(moody, timeout=1, concurrency=2) as grader:
        texts = ["1", "sleep", "spin", "2", "exit", "segfault", "x", "3"]
        groups = groups_of([{"prompt": "Q"}], texts)
        assert grade(grader, groups) == [1, 0, 0, 2, 0, 0, 0, 3]
        assert failures(groups, "moody") == (3, 2)
        assert grade_texts(grader, "45") == [4, 5]
    assert caplog.text.count("only counted") == 3
    for part in ("stopped after 1 s", "exit status 3", "return int(completion)"):
        assert part in caplog.text


def test_a_batch_that_hangs_loses_only_the_episode_at_fault():
    def judge(completions, trainer_state, log_metric, **kwargs):
        log_metric("step", trainer_state.global_step)
        return list(map(moody, completions))

    with grader_of(judge, timeout=0.5) as grader:
        groups = groups_of([{"prompt": "Q"}] * 2, ["1", "spin"], "23")
        assert grade(grader, groups, step=7) == [1, 0, 2, 3]
        assert (failures(groups, "judge"), grader.metrics) == ((0, 1), {"step": 7})


def test_calls_that_hang_make_way_for_others_unless_the_concurrency_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr("covey.rewards.runner._NEVER_SLOW", 0.05)
    monkeypatch.setattr("covey.rewards.runner.usual_workers", lambda: 1)

    def judge(completion):
        if completion == "open":
            (tmp_path / "gate").touch()
        while not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return 1

    with grader_of(judge, concurrency=1, timeout=0.6) as grader:
        assert grade_texts(grader, ["wait", "open"]) == [0, 1]
    (tmp_path / "gate").unlink()
    with grader_of(judge, timeout=30) as grader:
        assert grade_texts(grader, ["wait", "wait", "open"]) == [1, 1, 1]


def test_a_wrong_result_in_a_worker_names_the_function():
    with (
        grader_of(lambda completions: [1], label="short") as grader,
        pytest.raises(InputError, match="'short' returned 1 scores for 2"),
    ):
        grade_texts(grader, "12")


def test_calls_run_in_parallel_and_begin_before_they_are_waited_for(tmp_path):
    def meet(completion):
        with (tmp_path / completion).open("x"):  # A second call would raise.
            until(lambda: len(list(tmp_path.iterdir())) == 3)
        return int(completion)

    with grader_of(meet, concurrency=3) as grader:
        groups = groups_of([{"prompt": "Q"}] * 2, "12", "3")
        grader.start(groups[0])
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        assert grade(grader, groups) == [1, 2, 3]


def test_start_up_is_not_timed_and_a_class_is_built_once(tmp_path):
    class Counter:
        def __init__(self, first):
            (tmp_path / "built").touch(exist_ok=False)
            time.sleep(0.8)
            self.count = first

        def __call__(self, completions, **kwargs):
            self.count += 1
            return [self.count] * len(completions)

    with grader_of(Counter, options={"first": 10}, timeout=0.5) as grader:
        groups = groups_of([{"prompt": "Q"}], "a")
        asyncio.run(grader.grade(groups))
        assert [groups[0].episodes[0].reward, *grade(grader, groups)] == [11, 12]
    with grader_of(Counter) as grader, pytest.raises(InputError, match="'Counter' failed when"):
        grader.check([])


def test_async_calls_run_together_and_one_that_never_returns_is_only_cancelled():
    arrived = []

    async def judge(completion):
        arrived.append(completion)
        while len(arrived) < 20 or completion == "x":
            await asyncio.sleep(0.01)
        return len(arrived)

    with grader_of(judge, timeout=1) as grader:
        assert grade_texts(grader, "a" * 19 + "x") == [20] * 19 + [0]
        assert grade_texts(grader, "a") == [21]


@pytest.mark.parametrize("fault", ["spin", "exit"])
def test_an_async_call_that_takes_its_worker_down_costs_the_others_nothing(fault):
    async def judge(completion):
        await asyncio.sleep(0.05)
        return moody(completion)

    with grader_of(judge, timeout=0.5) as grader:
        assert grade_texts(grader, ["1", fault, "2", "3"]) == [1, 0, 2, 3]


def test_a_worker_offers_a_main_thread_with_no_loop_and_prints_to_standard_error(capfd):
    def judge(completion):
        print("from Python")
        os.write(1, b"from C")
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        assert "torch" not in sys.modules
        assert sys.stdin.read() == ""
        return asyncio.run(asyncio.sleep(0, len(completion)))

    with grader_of(judge, concurrency=1) as grader:
        assert grade_texts(grader, ["\ud83d", "a" * 3_000_000]) == [1, 3_000_000]
    assert capfd.readouterr() == ("", "from Python\nfrom C" * 2)


def test_idle_workers_never_wake_and_end_with_their_grader():
    with grader_of(pid, concurrency=1) as grader:
        [worker] = grade_texts(grader, "a")
        process = psutil.Process(int(worker))
        until(lambda: process.status() == psutil.STATUS_SLEEPING)
        before = process.num_ctx_switches()
        time.sleep(0.3)
        assert process.num_ctx_switches() == before
    assert gone(worker)
    [forgotten] = grade_texts(grader_of(pid, concurrency=1), "a")
    gc.collect()
    until(lambda: gone(forgotten))


def test_a_spinning_worker_and_its_children_do_not_outlive_a_killed_run(tmp_path):
    code = """
import os, re, subprocess
def judge(completion):
    child = subprocess.Popen(["sleep", "60"])
    with open("written", "w") as file:
        print(os.getpid(), child.pid, file=file)
    os.rename("written", "pids")
    re.match("(a+)+b", "a" * 100)
grade_texts(grader_of(judge, concurrency=1), "a")
"""
    with script(tmp_path, code) as run:
        try:
            until((tmp_path / "pids").exists)
        finally:
            run.kill()
    until(lambda: all(map(gone, (tmp_path / "pids").read_text().split())))


def test_a_script_with_no_guard_runs_once_and_exits_with_its_graders_open(tmp_path):
    code = """
import functools, os
open("ran", "x").close()
@functools.cache
def parent():
    return os.getppid()
def judge(completion):
    return parent()
graders = [grader_of(name, concurrency=1) for name in (judge, "script.py:judge")]
print([grade_texts(grader, "a") == [os.getpid()] for grader in graders])
"""
    assert script(tmp_path, code).communicate(timeout=60)[0] == b"[True, True]\n"


def test_a_file_loads_in_the_worker_with_what_cannot_be_pickled(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "locked_reward.py").write_text(
        "import os, threading\nlock = threading.Lock()\n"
        "def judge(completion):\n    with lock:\n        return os.getppid()\n"
    )
    with grader_of(f"{tmp_path}/locked_reward.py:judge", concurrency=1) as grader:
        assert grade_texts(grader, "a") == [os.getpid()]


class Homebody:
    def __reduce__(self):
        return int, ("not here",)


@pytest.mark.parametrize("held", [threading.Lock(), Homebody()], ids=["pickle", "unpickle"])
def test_what_cannot_be_sent_runs_in_process_with_a_warning(held, caplog):
    with grader_of(lambda completion: held and os.getpid(), concurrency=1) as grader:
        assert grade_texts(grader, "ab") == grade_texts(grader, "cd") == [os.getpid()] * 2
    [warning] = caplog.messages
    assert "cannot be sent to a worker" in warning


def test_a_column_that_cannot_be_sent_matters_only_to_a_function_that_takes_it():
    groups = groups_of([{"prompt": "Q", "lock": threading.Lock()}], "a")
    with grader_of(pid, concurrency=1) as grader:
        assert grade(grader, groups) != [os.getpid()]
    with grader_of(lambda completion, lock: os.getpid(), concurrency=1) as grader:
        assert grade(grader, groups) == [os.getpid()]
