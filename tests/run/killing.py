"""Real runs in child processes, which are sent SIGKILL at moments that a seed decides."""

import multiprocessing
import os
import re
import signal
import sys
import threading
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

import covey
from covey.training import checkpointer
from tests import runs

# Children are forked from one process that has imported everything, and start at once. Forking
# pytest itself would copy the locks of whatever threads other tests have left.
_CHILDREN = multiprocessing.get_context("forkserver")
_CHILDREN.set_forkserver_preload(["tests.run.warm_up", "tests.run.killing"])
_DISK_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.link"}


@dataclass(frozen=True)
class Moment:
    """Counted in operations on files, so that it does not depend on the machine's speed."""

    place: str
    """A pattern. Only the paths in the run folder that match it count."""
    operations: int
    delay: float
    """Seconds later, which reaches into a write, or into the computing after it."""


def moments(random):
    """In turn: inside a checkpoint, at any file, and a little later than either or than a step."""
    in_checkpoint = r"checkpoints/\..*\.partial/"
    while True:
        yield Moment(in_checkpoint, random.randint(1, 40), 0)
        yield Moment("", random.randint(1, 200), 0)
        yield Moment("rollouts/", random.randint(1, 4), random.uniform(0, 0.05))
        yield Moment(in_checkpoint, random.randint(1, 30), random.uniform(0, 0.003))
        yield Moment("", random.randint(1, 200), random.uniform(0, 0.02))


def train(settings, moment=None, *, within_steps=False):
    """Whether it was killed. With `within_steps`, it also checkpoints between all updates."""
    status = _in_child(_train, settings, moment, within_steps, patience=300)
    assert status in (0, -signal.SIGKILL)
    return status != 0


def memory_by_step(settings, file):
    """Resident bytes and open files after each step."""
    assert _in_child(_measure, settings, file, patience=3600) == 0
    return [tuple(map(int, line.split())) for line in Path(file).read_text().splitlines()]


def _in_child(function, *arguments, patience):
    child = _CHILDREN.Process(target=function, args=arguments)
    child.start()
    child.join(patience)
    status = child.exitcode
    child.kill()
    child.join()
    return status


def _train(settings, moment, within_steps):
    if within_steps:
        checkpointer._SECONDS_BETWEEN_CHECKPOINTS = 0
    if moment:
        _arm(str(settings["out"]), moment)
    covey.train(**settings)


def _arm(folder, moment):
    operations = count(1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, arguments):
        path = str(arguments[0]) if event in _DISK_EVENTS else ""
        if path.startswith(folder) and re.search(moment.place, path.removeprefix(folder)):
            if next(operations) != moment.operations:
                return
            threading.Timer(moment.delay, die).start() if moment.delay else die()

    sys.addaudithook(watch)


def _measure(settings, file):
    process = psutil.Process()
    with Path(file).open("w") as log:

        def note(metrics, groups):
            print(process.memory_info().rss, process.num_fds(), file=log)

        covey.train(callbacks=[note], **settings)


def sometimes_flat(completion):
    """Dynamic sampling has to ask again for about half of the groups."""
    return float(runs.checksum(completion) < 0.25)


class Game:
    """It answers at once, and ends after a number of turns that depends on the replies."""

    def reset(self, example):
        return example.messages

    def step(self, reply):
        score = runs.checksum(reply)
        return covey.Step([{"role": "user", "content": f"{score:.1f}"}], score, done=score < 0.4)
