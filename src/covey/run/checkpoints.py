"""Checkpoints: what one holds, and how it is written, verified, found and deleted.

    checkpoints/step-000040/     saved after step 40
      weights.safetensors        the trained weights, such as a LoRA adapter
      optimizer.safetensors      the optimizer's state
      state.json                 the rest of the loop's state, such as the position in the data
      checksums.json             the SHA-256 of every other file
    checkpoints/within-000041/   saved between two updates of step 41; also holds that step's
      batch/                     graded episodes, so that a resume need not sample them again

The learner writes and loads the tensor files (`Learner.save` and `Learner.load`), and may add
others. `covey.training.checkpointer` decides when to save.

A checkpoint is written to a temporary folder and then renamed, so it is whole or absent whenever
the process is killed. Reading verifies the checksums, and a resume skips a damaged checkpoint.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, NamedTuple

from covey.errors import InputError
from covey.runtime import files
from covey.runtime.notices import WarnOnce

_STATE = "state.json"
_CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk whose checksums have been verified."""

    step: int
    """How many steps were finished."""
    path: Path
    state: dict[str, Any]
    """The content of `state.json`."""
    digest: str = ""
    """A short hash of all the checkpoint's files."""
    within: bool = False
    """Whether it was saved between two updates of the next step, and so serves only to resume."""

    @property
    def run_path(self) -> Path:
        """The folder of the run that saved it."""
        return self.path.parent.parent


class Position(NamedTuple):
    """The point in a run at which a checkpoint was saved. Positions sort from first to last."""

    step: int
    within: bool = False


class CheckpointStore:
    """A run's `checkpoints/` folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._damage_cache: dict[tuple[Path, int, int], str | None] = {}
        self._warn_once = WarnOnce()

    def steps(self) -> list[int]:
        """The steps after which a checkpoint was saved and is still kept, in order."""
        return list(files.numbered(self.path, "step"))

    def positions(self) -> list[Position]:
        """The positions of all checkpoints, in order. This is quick, as nothing is verified."""
        within = [Position(step - 1, within=True) for step in files.numbered(self.path, "within")]
        return sorted([*map(Position, self.steps()), *within])

    def read(self, step: int) -> Checkpoint:
        """Verify and return the checkpoint that was saved after this step."""
        position = Position(step)
        if damage := self._damage(position):
            raise InputError(
                f"{self._folder(position)} is damaged: {damage}. Name another checkpoint."
            )
        return self._read(position)

    def newest(self) -> Checkpoint | None:
        """The newest undamaged checkpoint that was saved after a whole step."""
        return self._last_undamaged([Position(step) for step in self.steps()])

    def resume_point(self) -> Checkpoint | None:
        """The newest undamaged checkpoint of either kind, from which a resume continues."""
        return self._last_undamaged(self.positions())

    def save(
        self, step: int, state: dict[str, Any], write: Callable[[Path], None], within: bool = False
    ) -> Path:
        """Save a checkpoint, and return its folder. `write` puts the learner's files there.

        Earlier mid-step checkpoints are deleted, since only a resume had any use for them.
        """

        def write_all(folder: Path) -> None:
            write(folder)
            (folder / _STATE).write_text(json.dumps(state) + "\n")
            write_checksums(folder)

        saved = Position(step, within)
        self._damage_cache.clear()
        files.write_folder(self._folder(saved), write_all)
        for position in self.positions():
            if position.within and position < saved:
                files.discard_folder(self._folder(position))
        return self._folder(saved)

    def prune(self, keep: int, best: int | None) -> None:
        """Delete all whole-step checkpoints but the newest `keep` and that of the `best` step."""
        for step in self.steps()[:-keep]:
            if step != best:
                files.discard_folder(self._folder(Position(step)))

    def set_aside_after(self, undamaged: Checkpoint | None) -> list[Path]:
        """Rename later checkpoints to `damaged-*`, which frees their names but allows salvage."""
        last = Position(undamaged.step, undamaged.within) if undamaged else Position(-1)
        moved = []
        for folder in (self._folder(position) for position in self.positions() if position > last):
            files.remove(aside := folder.with_name(f"damaged-{folder.name}"))
            moved.append(folder.rename(aside))
        return moved

    def _last_undamaged(self, positions: list[Position]) -> Checkpoint | None:
        for position in reversed(positions):
            if not (damage := self._damage(position)):
                return self._read(position)
            folder = self._folder(position)
            self._warn_once(folder, "%s is damaged: %s. It is passed over.", folder, damage)
        return None

    def _damage(self, position: Position) -> str | None:
        """A cached `_find_damage`: start-up asks often, and a checkpoint can be hundreds of GB."""
        folder = self._folder(position)
        status = folder.stat()
        key = (folder, status.st_ino, status.st_mtime_ns)
        if key not in self._damage_cache:
            self._damage_cache[key] = _find_damage(folder)
        return self._damage_cache[key]

    def _read(self, position: Position) -> Checkpoint:
        folder = self._folder(position)
        state = json.loads((folder / _STATE).read_bytes())
        digest = sha256((folder / _CHECKSUMS).read_bytes()).hexdigest()[:16]
        return Checkpoint(position.step, folder, state, digest, position.within)

    def _folder(self, position: Position) -> Path:
        step, within = position
        return self.path / (f"within-{step + 1:06d}" if within else f"step-{step:06d}")


def write_checksums(folder: Path) -> None:
    """Write `checksums.json`, in place of any that was copied in from another checkpoint."""
    paths = sorted(p for p in folder.rglob("*") if p.is_file() and p != folder / _CHECKSUMS)
    checksums = _checksums(folder, [path.relative_to(folder).as_posix() for path in paths])
    (folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=2) + "\n")


def _find_damage(folder: Path) -> str | None:
    """Say in a few words which of a checkpoint's files fails its checksum, if any does."""
    try:
        expected = json.loads((folder / _CHECKSUMS).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return f"{_CHECKSUMS} is missing"
    except ValueError:
        expected = None
    if not (expected and isinstance(expected, dict)):
        return f"{_CHECKSUMS} cannot be read"
    for name, checksum in _checksums(folder, list(expected)).items():
        if checksum != expected[name]:
            return f"{name} {'is not as it was written' if checksum else 'is missing'}"
    return None


def _checksums(folder: Path, names: list[str]) -> dict[str, str | None]:
    """The SHA-256 of each named file in the folder, or None for a missing file."""

    def checksum(name: str) -> str | None:
        if not (folder / name).is_file():
            return None
        with (folder / name).open("rb") as content:
            return file_digest(content, "sha256").hexdigest()

    with ThreadPoolExecutor(4) as pool:  # Hashing releases the interpreter's lock.
        return dict(zip(names, pool.map(checksum, names), strict=True))
