"""Runs to compare with one process's, and the processes that runs start."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from covey.config.schema import merge
from tests import runs

PATIENCE = 600
# Five groups of three: neither two ranks nor three can divide them, or their episodes, evenly.
UNEVEN = {"rollout": {"prompts": 5, "group_size": 3}, "checkpoint": {"every": 1, "keep": 9}}


def train(model, out, *layers, **overrides):
    return runs.train(model, out, **settings(*layers, overrides))


def settings(*layers):
    merged = UNEVEN
    for layer in layers:
        merged = merge(merged, layer)
    return merged


def saved(out, step, file="weights"):
    [folder] = Path(out, "checkpoints").glob(f"*{step:06d}")
    return load_file(folder / f"{file}.safetensors")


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


def listening(by):
    """The IP addresses on which process `by` and its descendants accept connections."""
    found = set()
    for process in (psutil.Process(by), *started("", by)):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            found |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    return found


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
