"""The shards of a step that `generate` phases sample side by side, each a few prompts at a time."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from covey.errors import InputError
from covey.run import episode_files, lock
from covey.types import Example, Group


@dataclass(frozen=True)
class Assignment:
    """What a step's shards share out."""

    work: Path
    examples: Sequence[Example]
    weights: str
    """Tells the weights that must sample them from any others."""


@dataclass
class Sampled:
    """As much of a shard as is sound, from its start."""

    groups: list[Group] = field(default_factory=list)
    seconds: float = 0.0
    fault: str | None = None
    """Why that is not all of it."""


@dataclass(frozen=True)
class Shard:
    assignment: Assignment
    index: int
    count: int

    def __str__(self) -> str:
        return f"shard {self.index} of {self.count}"

    @property
    def rows(self) -> range:
        """The places of its examples among the step's."""
        size = len(self.assignment.examples)
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)

    @property
    def path(self) -> Path:
        return self.assignment.work / f"shard-{self.index}-of-{self.count}"

    @contextmanager
    def taken(self) -> Iterator[lock.OwnerCheck]:
        self.path.mkdir(exist_ok=True)
        busy = f"Another process is sampling {self}. Give each process its own --shard."
        with lock.held(self.path, busy) as check_owner:
            yield check_owner

    def add(self, first: int, groups: Sequence[Group], seconds: float) -> None:
        """`first` is the place of the first group's example."""
        ids = [group.example.id for group in groups]
        about = {"weights": self.assignment.weights, "ids": ids, "seconds": seconds}
        episode_files.write(self._file(first), [g.episodes for g in groups], about, _refuse)

    def read(self) -> Sampled:
        found, rows = Sampled(), self.rows
        while not found.fault and (first := rows.start + len(found.groups)) < rows.stop:
            try:
                episodes, about = episode_files.read(self._file(first))
            except FileNotFoundError:
                done = f"has only {len(found.groups)} of its {len(rows)} prompts"
                found.fault = done if found.groups else "is missing"
            except episode_files.DamagedFile:
                found.fault = "is damaged"
            else:
                examples = self.assignment.examples[first : min(first + len(episodes), rows.stop)]
                if about["weights"] != self.assignment.weights:
                    found.fault = "is from other weights or another run"
                elif about["ids"] != [example.id for example in examples]:
                    found.fault = "has other prompts"
                else:
                    found.groups += map(Group, examples, episodes)
                    found.seconds += about["seconds"]
        return found

    def _file(self, first: int) -> Path:
        return self.path / f"prompts-{first:06d}.safetensors"


def gather(assignment: Assignment) -> list[tuple[Shard, Sampled]]:
    """Every shard, there or not. If the step was cut in several ways, the cut that got furthest."""
    names = (re.fullmatch(r"shard-\d+-of-(\d+)", path.name) for path in assignment.work.iterdir())
    cuts = (
        [(shard := Shard(assignment, index, count), shard.read()) for index in range(count)]
        for count in sorted({int(name[1]) for name in names if name})
    )
    return max(cuts, key=lambda cut: sum(len(found.groups) for _, found in cut), default=[])


def _refuse(value: Any) -> NoReturn:
    raise InputError(
        f"An environment's `info` holds a {type(value).__name__}, which cannot be saved for the "
        "rewards phase. Use only numbers, text, lists and dicts there, or use `covey train`."
    )
