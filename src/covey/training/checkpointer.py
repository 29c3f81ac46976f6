"""Checkpointing: when a run is saved, what a checkpoint holds, and how a run resumes.

A checkpoint holds the learner's weights and optimizer state, and the positions of the data feed and
the learning-rate schedule. All randomness is derived from the seed and the step, so a resumed run
ends with the same weights as one that was never stopped. There are two kinds:

- After a step: every `checkpoint.every` steps (by default about every five minutes), at a new best
  evaluation, at the end, and when the run fails or is stopped.
- Within a step, between optimizer updates: in a long step, and when the run is stopped. This kind
  also holds the step's batch and the updates so far, so that no work is done twice.

run/checkpoints.py writes the folders atomically and deletes old ones. The learner writes its
tensors through models/checkpoint.py.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from covey.contracts import Learner, Progress
from covey.errors import BrokenWeights, InputError
from covey.learning.update import LRScheduler, SafePoint, Updates
from covey.run.checkpoints import Checkpoint
from covey.run.episode_files import DamagedFile
from covey.run.folder import FolderLost, RunFolder
from covey.runtime import signals
from covey.training.batch import Batch, LearnProgress, read_progress
from covey.training.selection import SelectiveFeed

_BATCH = "batch"
_SECONDS_BETWEEN_CHECKPOINTS = 300
_SECONDS_WORTH_SAVING = 10
"""When the run is stopped, a step with no update yet is saved only after this much work."""
_CHEAP_SECONDS = 1.0
_WORK_PER_SAVE = 10
"""Under `eager`, a save that is not cheap is followed by this many times as much work."""


class Stateful(Protocol):
    """A part whose position, as plain JSON, belongs in a checkpoint."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Checkpointer:
    """Saves and resumes one run. Building it restores the newest checkpoint, if there is one."""

    def __init__(
        self,
        folder: RunFolder,
        learner: Learner,
        parts: Mapping[str, Stateful],
        every: int,
        progress: Progress,
    ) -> None:
        self._folder = folder
        self._learner = learner
        self._parts = parts
        self._every = every
        self._progress = progress
        self.eager = False
        """Save after every update that is worth the time, however short the step."""
        self._unsaved: dict[str, Any] | None = None
        """The parts' state at the last commit, while the weights match it and it is not saved."""
        self._saved_within: LearnProgress | None = None
        """How much of the present step is on disk."""
        self._final_episodes: Path | None = None
        """A saved batch whose episodes will not change again, so that later saves link to them."""
        self._within_cost = 0.0

        self._resume_point = point = folder.checkpoints.resume_point()
        whole = folder.checkpoints.newest()
        self.done = self._resumed_at = point.step if point else 0
        """The number of committed steps."""
        self.learner_is_at_done = self.done == (whole.step if whole else 0)
        """False if the weights of step `done` are gone, and only later ones were saved."""
        if point:
            restore_parts(parts, point)
        if whole and self.learner_is_at_done:
            learner.load(whole.path)
        self._saved_at = self._unsaved_work_since = monotonic()

    def unfinished_batch(self, feed: SelectiveFeed) -> Batch | None:
        """The next step's batch, if an earlier process left one. Loads the weights to match."""
        point, graded = self._resume_point, graded_path(self._folder, self.done + 1)
        images = self._folder.images
        if point and point.within:
            self._learner.load(point.path)
            try:
                batch = Batch.load(point.path / _BATCH, images, feed, self._progress)
            except DamagedFile as image:  # The checkpoint's checksums cover all else.
                raise InputError(
                    f"{image} is missing or damaged. Restore it, or delete {point.path} to go on "
                    "from the checkpoint before."
                ) from None
            self._final_episodes = point.path / _BATCH if batch.resumed.has_advantages else None
        elif graded.exists():
            try:
                batch = Batch.load(graded, images, feed, self._progress)
            except (DamagedFile, FileNotFoundError, ValueError):
                raise InputError(
                    f"{graded} is damaged. Run `covey phase rewards` again, or delete it."
                ) from None
        else:
            return None
        self._saved_within, self._unsaved_work_since = batch.resumed, monotonic()
        return batch

    def mark_committed(self, step: int) -> None:
        """Note that a step is in the run's logs, so that it can be saved."""
        self.done, self._unsaved = step, self._state()
        self._resume_point = self._saved_within = self._final_episodes = None
        self._unsaved_work_since = monotonic()

    def is_due(self, step_seconds: float) -> bool:
        """Whether the step that was just committed should be saved."""
        if self._every:
            return self.done % self._every == 0
        # Now, if waiting for one more step would overrun.
        return monotonic() - self._saved_at + step_seconds >= _SECONDS_BETWEEN_CHECKPOINTS

    def save(self) -> None:
        """Save the last committed step, unless it is saved or the weights have moved past it."""
        state, self._unsaved = self._unsaved, None
        if state is not None:
            self._progress.working("saving a checkpoint")
            self._folder.save_checkpoint(self.done, state, self._learner.save)
            self._saved_at = monotonic()

    def save_within(self, batch: Batch, reached: LearnProgress) -> None:
        """Save a step that is under way, unless it is saved up to `reached` already."""

        def write(folder: Path) -> None:
            self._learner.save(folder)
            batch.save(folder / _BATCH, self._folder.images, reached, self._final_episodes)

        if reached != self._saved_within:
            self._progress.working("saving a checkpoint")
            start = monotonic()
            path = self._folder.save_checkpoint(batch.step - 1, self._state(), write, within=True)
            self._final_episodes = path / _BATCH if reached.has_advantages else None
            self._saved_within, self._unsaved_work_since = reached, monotonic()
            self._within_cost = monotonic() - start

    def save_model(self, save_tokenizer: Callable[[Path], object]) -> None:
        """Save a last checkpoint and export the model, unless an earlier process has done so."""

        def write(folder: Path) -> None:
            self._learner.export(folder)
            save_tokenizer(folder)

        self.save()
        if self.done > self._resumed_at or self._folder.model_step() != self.done:
            self._progress.working("saving the model")
            self._folder.save_model(write)

    @contextmanager
    def saving_on_failure(self, unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Save the last committed step if the block fails or is stopped, `unless` that is true."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if not (signals.forced() or unless()):
                self.save()
            raise
        except BaseException as error:
            if not (isinstance(error, BrokenWeights | FolderLost) or unless()):
                try:
                    self.save()
                except Exception as second:  # The first failure is the one to explain.
                    logging.getLogger("covey").warning(
                        "Step %d is not saved: %s", self.done, second
                    )
            raise

    @contextmanager
    def saving_within_step(self, batch: Batch, scheduler: LRScheduler) -> Iterator[SafePoint]:
        """Wrap a step's learning. Yields the function to call wherever the step can be saved."""
        reached = batch.resumed

        def safe_point(updates: Updates) -> None:
            nonlocal reached
            reached = LearnProgress(has_advantages=True, updates=updates)
            self._save_within_if_due(batch, reached)

        try:
            with self.saving_on_failure(unless=lambda: scheduler.last_moved_step == batch.step):
                if not reached.has_advantages:
                    self._save_within_if_due(batch, reached)
                yield safe_point
        except (KeyboardInterrupt, signals.Terminated):
            worth_it = any(reached.updates) or self._unsaved_seconds() >= _SECONDS_WORTH_SAVING
            if worth_it and signals.requested() and not signals.forced():
                self.save_within(batch, reached)
            raise
        finally:
            self._unsaved = None  # The weights may have moved past the last commit.

    def _save_within_if_due(self, batch: Batch, reached: LearnProgress) -> None:
        signals.check()
        interval: float = _SECONDS_BETWEEN_CHECKPOINTS
        if self.eager:
            cost = self._within_cost if self._within_cost > _CHEAP_SECONDS else 0.0
            interval = min(interval, _WORK_PER_SAVE * cost)
        if self._unsaved_seconds() >= interval:
            self.save_within(batch, reached)
            self._progress.working("learning")
            signals.check()

    def _unsaved_seconds(self) -> float:
        return monotonic() - self._unsaved_work_since

    def _state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self._parts.items()}


def restore_parts(parts: Mapping[str, Stateful], checkpoint: Checkpoint) -> None:
    """Put the feeds and schedules back where the checkpoint has them."""
    # Raising `steps` can bring in a stage that the checkpoint knows nothing of.
    for name in parts.keys() & checkpoint.state.keys():
        parts[name].restore(checkpoint.state[name])


def graded_path(folder: RunFolder, step: int) -> Path:
    """Where `covey phase rewards` leaves a step's batch."""
    return folder.work(step) / "graded"


def has_all_updates(point: Checkpoint | None) -> bool:
    """Whether a checkpoint is within a step, after the step's last update."""
    return point is not None and point.within and read_progress(point.path / _BATCH).finished
