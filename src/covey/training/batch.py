"""One step's groups on their way through the loop, and the folder that holds them meanwhile."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from covey.contracts import Progress
from covey.data import Feed
from covey.learning.update import Outcome, Update
from covey.run import episode_files
from covey.run.schema import Schema
from covey.types import Group, Metrics

# Where a step's time goes.


_ACTIVITIES = {"sample": "sampling", "reward": "grading", "learn": "learning", "sync": "syncing"}
_FIGURES = ("step", *_ACTIVITIES, "sampler_idle", "learner_idle")


class Stopwatch:
    """`with stopwatch("learn"):` times a part of the step, and tells the display about it."""

    def __init__(self, progress: Progress, so_far: Mapping[str, float] | None = None) -> None:
        """`so_far` is the `seconds` of another thread or process that worked on the step."""
        self._progress = progress
        self._seconds = dict.fromkeys(_FIGURES, 0.0) | dict(so_far or {})
        self._running = {"step": perf_counter()}

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        self._progress.working(_ACTIVITIES[part])
        self._running[part] = perf_counter()
        try:
            yield
        finally:
            self._seconds[part] += perf_counter() - self._running.pop(part)

    def seconds(self) -> dict[str, float]:
        now = perf_counter()
        return {
            part: seconds + (now - self._running.get(part, now))
            for part, seconds in self._seconds.items()
        }

    def metrics(self) -> Metrics:
        return {f"time/{part}": seconds for part, seconds in self.seconds().items()}


# One step's groups on their way through the loop, and the folder that holds them meanwhile.


_INDEX = "batch.json"
_EPISODES = "episodes-*.safetensors"
_GROUPS_PER_FILE = 64
_UPDATE = Schema(
    "Update",
    Update,
    {
        "lr": "lr",
        "loss": "loss",
        "grad_norm": "grad_norm",
        "tokens": "tokens",
        "figures": "figures",
        "counts": "counts",
        "gap": "gap",
    },
)


@dataclass
class Batch:
    step: int
    timing: Stopwatch
    feed_before: dict[str, int] = field(default_factory=dict)
    feed_after: dict[str, int] = field(default_factory=dict)
    sampled: list[Group] = field(default_factory=list)
    rows: list[int] | None = None
    """If some of the examples that the feed gave have no group: the places of those that do."""
    groups: list[Group] = field(default_factory=list)
    """Those of `sampled` that are trained on."""
    metrics: Metrics = field(default_factory=dict)
    """Of all that comes before the updates."""
    credited: bool = False
    """The episodes have their advantages, and do not change again."""
    updates: list[Update | None] = field(default_factory=list)
    """One for each minibatch so far. None if it had no gradient."""
    outcome: Outcome | None = None
    """Set after the last update."""

    def line(self) -> Metrics:
        """The step's metrics."""
        learnt = self.outcome.metrics if self.outcome else {}
        return self.metrics | learnt | self.timing.metrics()

    def save(self, folder: Path, same_episodes: Path | None = None) -> None:
        """`same_episodes` is an earlier save whose episodes have not changed since."""
        folder.mkdir(exist_ok=True)
        if same_episodes and (files := list(same_episodes.glob(_EPISODES))):
            for file in files:
                _share(file, folder / file.name)
        else:
            for start in range(0, len(self.sampled), _GROUPS_PER_FILE):
                episodes = [g.episodes for g in self.sampled[start : start + _GROUPS_PER_FILE]]
                episode_files.write(_file(folder, start), episodes)
        places = {id(group): place for place, group in enumerate(self.sampled)}
        index = {
            "step": self.step,
            "feed_before": self.feed_before,
            "feed_after": self.feed_after,
            "rows": self.rows,
            "metrics": self.metrics,
            "credited": self.credited,
            "sampled": len(self.sampled),
            "groups": [places[id(group)] for group in self.groups],
            "updates": [update and _UPDATE.dump(update) for update in self.updates],
            "learnt": self.outcome is not None,
            "seconds": self.timing.seconds(),
        }
        (folder / _INDEX).write_text(json.dumps(index) + "\n")

    @classmethod
    def load(cls, folder: Path, feed: Feed, progress: Progress) -> Self:
        """The examples come from the feed, since rows may hold anything. It ends up past them."""
        index = _index(folder)
        rows = index["rows"] or range(index["sampled"])
        feed.restore(index["feed_before"])
        examples = feed.take(rows[-1] + 1)
        feed.restore(index["feed_after"])
        files = (_file(folder, start) for start in range(0, len(rows), _GROUPS_PER_FILE))
        episodes = [group for file in files for group in episode_files.read(file)[0]]
        sampled = [Group(examples[row], own) for row, own in zip(rows, episodes, strict=True)]
        return cls(
            step=index["step"],
            feed_before=index["feed_before"],
            feed_after=index["feed_after"],
            rows=index["rows"],
            metrics=index["metrics"],
            credited=index["credited"],
            timing=Stopwatch(progress, index["seconds"]),
            sampled=sampled,
            groups=[sampled[place] for place in index["groups"]],
            updates=[update and _UPDATE.load(update) for update in index["updates"]],
        )


def is_learnt(folder: Path) -> bool:
    """Whether the batch that was saved there had had all its updates."""
    return bool(_index(folder)["learnt"])


def _index(folder: Path) -> dict[str, Any]:
    index: dict[str, Any] = json.loads((folder / _INDEX).read_bytes())
    return index


def _file(folder: Path, first_group: int) -> Path:
    return folder / _EPISODES.replace("*", f"{first_group:06d}")


def _share(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)
