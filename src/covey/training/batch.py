"""One step's graded groups, their files in the run folder, and the timer of the step's parts."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

from covey.contracts import Progress
from covey.learning.metrics import UpdateStats
from covey.learning.update import Updates
from covey.run import episode_files
from covey.run.image_store import ImageStore
from covey.run.schema import Schema
from covey.training.selection import SelectiveFeed
from covey.types import Group, Metrics

_ACTIVITIES = {"sample": "sampling", "reward": "grading", "learn": "learning", "sync": "syncing"}
_PARTS = ("step", *_ACTIVITIES, "sampler_idle", "learner_idle")
_INDEX = "batch.json"
_EPISODES = "episodes-*.safetensors"
_GROUPS_PER_FILE = 64
_UPDATE = Schema(
    "Update",
    UpdateStats,
    {
        "lr": "lr",
        "loss": "loss",
        "grad_norm": "grad_norm",
        "tokens": "tokens",
        "figures": "token_metrics",
        "counts": "token_counts",
        "gap": "gap",
    },
)


class Timer:
    """`with timer("learn"):` times a part of the step, and tells the display about it."""

    def __init__(self, progress: Progress, so_far: Mapping[str, float] | None = None) -> None:
        """`so_far` is the `seconds` of another thread or process that worked on the step."""
        self._progress = progress
        self._seconds = dict.fromkeys(_PARTS, 0.0) | dict(so_far or {})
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


class LearnProgress(NamedTuple):
    """How far the learning of one step has got."""

    has_advantages: bool = False
    """Once they have their advantages, the episodes do not change again."""
    updates: Updates = ()
    finished: bool = False


NOT_STARTED = LearnProgress()


@dataclass(frozen=True)
class Batch:
    """The graded groups of one step."""

    step: int
    sampled: list[Group]
    groups: list[Group]
    """Those of `sampled` that are trained on."""
    metrics: Metrics
    """The metrics of sampling and grading."""
    timer: Timer
    feed_before: dict[str, Any]
    feed_after: dict[str, Any]
    """The feed's state before it gave the examples, and after it recorded their groups."""
    rows: list[int] | None = None
    """If some of the examples that the feed gave have no group: the indices of those that do."""
    resumed: LearnProgress = NOT_STARTED
    """How far an earlier process got with this batch."""

    def save(
        self,
        folder: Path,
        images: ImageStore,
        reached: LearnProgress = NOT_STARTED,
        same_episodes: Path | None = None,
    ) -> None:
        """Write the batch. `same_episodes` is an earlier save whose episodes have not changed."""
        folder.mkdir(exist_ok=True)
        if same_episodes and (files := list(same_episodes.glob(_EPISODES))):
            for file in files:
                _link_or_copy(file, folder / file.name)
        else:
            for start in range(0, len(self.sampled), _GROUPS_PER_FILE):
                episodes = [g.episodes for g in self.sampled[start : start + _GROUPS_PER_FILE]]
                episode_files.write(_episode_file(folder, start), episodes, images)
        positions = {id(group): position for position, group in enumerate(self.sampled)}
        index = {
            "step": self.step,
            "feed_before": self.feed_before,
            "feed_after": self.feed_after,
            "rows": self.rows,
            "metrics": self.metrics,
            "credited": reached.has_advantages,
            "sampled": len(self.sampled),
            "groups": [positions[id(group)] for group in self.groups],
            "updates": [update and _UPDATE.dump(update) for update in reached.updates],
            "learnt": reached.finished,
            "seconds": self.timer.seconds(),
        }
        (folder / _INDEX).write_text(json.dumps(index) + "\n")

    @classmethod
    def load(
        cls, folder: Path, images: ImageStore, feed: SelectiveFeed, progress: Progress
    ) -> Self:
        """Read a saved batch, and leave the feed just past its examples.

        The examples are taken from the feed again, since a row's values may not be savable.
        """
        index = _read_index(folder)
        rows = index["rows"] or range(index["sampled"])
        feed.restore(index["feed_before"])
        examples = feed.take(rows[-1] + 1)
        feed.restore(index["feed_after"])
        files = (_episode_file(folder, start) for start in range(0, len(rows), _GROUPS_PER_FILE))
        episodes = [group for file in files for group in episode_files.read(file, images)[0]]
        sampled = [
            Group(examples[row], members) for row, members in zip(rows, episodes, strict=True)
        ]
        return cls(
            step=index["step"],
            feed_before=index["feed_before"],
            feed_after=index["feed_after"],
            rows=index["rows"],
            metrics=index["metrics"],
            timer=Timer(progress, index["seconds"]),
            sampled=sampled,
            groups=[sampled[position] for position in index["groups"]],
            resumed=read_progress(folder),
        )


def read_progress(folder: Path) -> LearnProgress:
    """How far learning had got when the batch in this folder was saved."""
    index = _read_index(folder)
    updates = tuple(update and _UPDATE.load(update) for update in index["updates"])
    return LearnProgress(index["credited"], updates, index["learnt"])


def _read_index(folder: Path) -> dict[str, Any]:
    index: dict[str, Any] = json.loads((folder / _INDEX).read_bytes())
    return index


def _episode_file(folder: Path, first_group: int) -> Path:
    return folder / _EPISODES.replace("*", f"{first_group:06d}")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)
