"""Runs to compare with one process's, and the processes that runs start."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from covey.config.schema import merge
from covey.models import tensor_files
from tests import runs

PATIENCE = 600
# Five groups of three: neither two ranks nor three can divide them, or their episodes, evenly.
UNEVEN = {"rollout": {"prompts": 5, "group_size": 3}, "checkpoint": {"every": 1, "keep": 9}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def train(model, out, *layers, **overrides):
    return runs.train(model, out, **settings(*layers, overrides))


def settings(*layers):
    merged = UNEVEN
    for layer in layers:
        merged = merge(merged, layer)
    return merged


def saved(out, step, file="weights"):
    [folder] = Path(out, "checkpoints").glob(f"*{step:06d}")
    return read(folder, file)


def read(checkpoint, file="weights"):
    """One file's tensors, which ranks that split the model write as a folder of shards."""
    files = [*checkpoint.glob(f"{file}.safetensors"), *checkpoint.glob(f"{file}/*.safetensors")]
    return {name: tensor.read() for name, tensor in tensor_files.open_files(files).items()}


def distance(one, other):
    assert {key: t.shape for key, t in one.items()} == {key: t.shape for key, t in other.items()}
    return float(torch.stack([(one[key] - other[key]).norm() for key in one]).norm())


def assert_same_update(found, expected, start):
    assert 0 < distance(expected, start) > 1000 * distance(found, expected)


def starting_weights(model, out, *layers):
    train(model, out, *layers, steps=1, optimizer={"lr": 0})
    return saved(out, 1)


def assert_same_rollouts(found, expected, steps):
    for step in steps:
        lines = [runs.rollouts(run, step) for run in (found, expected)]
        assert [line["tokens"] for line in lines[0]] == [line["tokens"] for line in lines[1]]


def layout(workers, strategy="ddp", tp=1, ep=1):
    learner = {"workers": workers, "strategy": strategy}
    return {"learner": learner | {"tensor_parallel": tp, "expert_parallel": ep}}


def assert_like_one_process(model, folder, case, layouts):
    """Each layout in turn resumes the run and takes two steps. An empty one is one process."""
    case = settings({"optimizer": {"lr": 0.003}, "data": {"eval": runs.ROWS}}, case)
    out, alone, last = folder / "ranks", folder / "alone", 2 * len(layouts)
    before = starting_weights(model, folder / "start", case)
    expected = train(model, alone, case, steps=last, eval={"every": 2})
    for step, where in zip(range(2, last + 1, 2), layouts, strict=True):
        with leaving_nothing():
            found = train(model, out, case, where, steps=step)
        engine = runs.record(found)["engine"]
        assert engine["path"] == "fast"
        if learner := where.get("learner"):
            asked = {
                key: learner[key] for key in ("strategy", "tensor_parallel", "expert_parallel")
            }
            assert engine["layout"] == asked | {"ranks": learner["workers"]}
        assert_same_update(saved(out, step), saved(alone, step), before)
        before = saved(alone, step)
        for key in ("grad_norm", "eval/reward"):
            metrics = found.metrics[step - 1][key], expected.metrics[step - 1][key]
            assert metrics[0] == pytest.approx(metrics[1], rel=1e-4)
        state, expected_state = (saved(each, step, "optimizer") for each in (out, alone))
        assert state.keys() == expected_state.keys()
        for key, tensor in expected_state.items():
            assert (state[key] - tensor).norm() <= 1e-3 * tensor.norm()
    assert_same_rollouts(found, expected, range(1, last + 1))
    assert distance(runs.trained_tensors(found), runs.trained_tensors(expected)) < 1e-3


def started(word, by=None):
    """The living descendants of this process, or of `by`, with a word in their command line."""
    found = []
    for process in psutil.Process(by).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if word in " ".join(process.cmdline()) else []
    return found


def ranks(by=None):
    found = started("covey.backends.distributed.workers", by)
    return sorted(found, key=lambda process: process.environ()["LOCAL_RANK"])


def sockets(by=None):
    """Each TCP socket of this process, or of `by`, and its descendants, with its owner."""
    found = []
    for process in (psutil.Process(by), *started("", by)):
        with suppress(psutil.NoSuchProcess):
            found += [(each, process) for each in process.net_connections("tcp")]
    return found


def listening(by):
    """The IP addresses on which process `by` and its descendants accept connections."""
    return {each.laddr.ip for each, _ in sockets(by) if each.status == psutil.CONN_LISTEN}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def fork(resources):
    """A child such as a user's `multiprocessing` pool has, which lives until `resources` close."""
    if not (pid := os.fork()):
        time.sleep(60)
        os._exit(0)
    resources.callback(os.waitpid, pid, 0)
    resources.callback(os.kill, pid, signal.SIGKILL)
    return psutil.Process(pid)


@contextmanager
def leaving_nothing():
    def present():
        shared = set(Path("/dev/shm").glob("deepspeed*"))
        return shared | set(psutil.Process().children(recursive=True))

    before = present()
    yield
    assert present() <= before
