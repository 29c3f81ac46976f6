"""The `checkpoints` folder. A checkpoint is written whole or not at all, and checked when read."""

import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, NamedTuple

from covey.errors import InputError
from covey.runtime import files

# Whether a checkpoint's files are still the ones that were written.


_CHECKSUMS = "checksums.json"


def write_checksums(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    names = (file.relative_to(folder).as_posix() for file in files)
    digests = dict(zip(names, _digests(files), strict=True))
    digests.pop(_CHECKSUMS, None)  # Of the checkpoint that this one was copied from.
    (folder / _CHECKSUMS).write_text(json.dumps(digests, indent=2) + "\n")


def summary(folder: Path) -> str:
    """One short digest of all the files."""
    return sha256((folder / _CHECKSUMS).read_bytes()).hexdigest()[:16]


def find_damage(folder: Path) -> str | None:
    """What is wrong with the folder, in a few words."""
    if not (folder / _CHECKSUMS).exists():
        return f"{_CHECKSUMS} is missing"
    if not (expected := _table(folder / _CHECKSUMS)):
        return f"{_CHECKSUMS} cannot be read"
    for name, digest in zip(expected, _digests([folder / name for name in expected]), strict=True):
        if digest != expected[name]:
            return f"{name} {'is not as it was written' if digest else 'is missing'}"
    return None


def _table(file: Path) -> dict[str, str] | None:
    try:
        table = json.loads(file.read_bytes())
    except ValueError:
        return None
    return table if isinstance(table, dict) else None


def _digests(files: list[Path]) -> list[str | None]:
    with ThreadPoolExecutor(4) as pool:  # Hashing releases the interpreter's lock.
        return list(pool.map(_digest, files))


def _digest(file: Path) -> str | None:
    if not file.is_file():
        return None
    with file.open("rb") as content:
        return file_digest(content, "sha256").hexdigest()


# The `checkpoints` folder. A checkpoint is written whole or not at all, and checked when read.


_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    """How many steps were finished."""
    path: Path
    """The folder that the learner wrote into."""
    state: dict[str, Any]
    """What the loop needs besides weights, such as its position in the data."""
    digest: str = ""
    """Tells its content from any other checkpoint's."""
    within: bool = False
    """It was saved between the updates of the next step, and serves only to resume."""


class _Moment(NamedTuple):
    """These sort as the run passes them."""

    step: int
    within: bool = False


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._verdicts: dict[tuple[Path, int, int], str | None] = {}
        self._warned: set[_Moment] = set()

    def steps(self) -> list[int]:
        """Of the checkpoints after whole steps, oldest first."""
        return list(files.numbered(self.path, "step"))

    def latest(self) -> tuple[int, bool] | None:
        return max(self._moments(), default=None)

    def read(self, step: int) -> Checkpoint:
        if damage := self._damage(_Moment(step)):
            raise InputError(
                f"{self._folder(_Moment(step))} is damaged: {damage}. Name another checkpoint."
            )
        return self._read(_Moment(step))

    def newest(self, *, within: bool = False) -> Checkpoint | None:
        """The newest that is not damaged. With `within`, it may be from the middle of a step."""
        for moment in reversed(self._moments()):
            if moment.within and not within:
                continue
            if not (damage := self._damage(moment)):
                return self._read(moment)
            if moment not in self._warned:
                self._warned.add(moment)
                logging.getLogger("covey").warning(
                    "%s is damaged: %s. It is passed over.", self._folder(moment), damage
                )
        return None

    def save(
        self, step: int, state: dict[str, Any], write: Callable[[Path], None], within: bool = False
    ) -> Path:
        def write_all(folder: Path) -> None:
            write(folder)
            (folder / _STATE).write_text(json.dumps(state) + "\n")
            write_checksums(folder)

        saved = _Moment(step, within)
        self._verdicts.clear()
        files.write_folder(self._folder(saved), write_all)
        for moment in self._moments():
            if moment.within and moment < saved:
                files.discard_folder(self._folder(moment))
        return self._folder(saved)

    def prune(self, keep: int, spared: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != spared:
                files.discard_folder(self._folder(_Moment(step)))

    def set_aside_after(self, sound: Checkpoint | None) -> list[Path]:
        """The damaged ones must make way for new ones. They are kept, for what can be salvaged."""
        last = _Moment(sound.step, sound.within) if sound else _Moment(-1)
        moved = []
        for folder in (self._folder(moment) for moment in self._moments() if moment > last):
            files.remove(aside := folder.with_name(f"damaged-{folder.name}"))
            moved.append(folder.rename(aside))
        return moved

    def _moments(self) -> list[_Moment]:
        inside = [_Moment(step - 1, within=True) for step in files.numbered(self.path, "within")]
        return sorted([*map(_Moment, self.steps()), *inside])

    def _damage(self, moment: _Moment) -> str | None:
        """A start-up asks several times, and a checkpoint can be hundreds of gigabytes."""
        folder = self._folder(moment)
        status = folder.stat()
        key = (folder, status.st_ino, status.st_mtime_ns)
        if key not in self._verdicts:
            self._verdicts[key] = find_damage(folder)
        return self._verdicts[key]

    def _read(self, moment: _Moment) -> Checkpoint:
        folder = self._folder(moment)
        state = json.loads((folder / _STATE).read_bytes())
        return Checkpoint(moment.step, folder, state, summary(folder), moment.within)

    def _folder(self, moment: _Moment) -> Path:
        step, within = moment
        return self.path / (f"within-{step + 1:06d}" if within else f"step-{step:06d}")
