"""What the loop writes down: each step, its evaluation, and checkpoints after and within steps."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from covey.config.settings import CheckpointSettings, EvalSettings
from covey.contracts import Learner, Progress
from covey.data import Feed
from covey.errors import BrokenWeights, InputError
from covey.learning import Method
from covey.run.checkpoints import Checkpoint
from covey.run.episode_files import DamagedFile
from covey.run.folder import RunFolder
from covey.run.lock import FolderLost
from covey.runtime import signals
from covey.training.batch import Batch, is_learnt
from covey.types import Evaluation, Group, Metrics

# The step under way, as the folder holds it: graded by a phase, or saved between updates.


_BATCH = "batch"
_CHEAP_SECONDS = 1.0
_WORK_PER_SAVE = 10
"""A save that is not cheap is followed by this many times as much work."""


def graded(folder: RunFolder, step: int) -> Path:
    """Where the `rewards` phase leaves a step's batch."""
    return folder.work(step) / "graded"


def has_all_updates(point: Checkpoint | None) -> bool:
    return point is not None and point.within and is_learnt(point.path / _BATCH)


class Unfinished:
    def __init__(self, folder: RunFolder, learner: Learner, progress: Progress) -> None:
        self._folder = folder
        self._learner = learner
        self._progress = progress
        self._point: Checkpoint | None = None
        self._graded: Path | None = None
        self._cost = 0.0
        self._episodes: Path | None
        self._held: float | None
        self.forget()

    def find(self, point: Checkpoint | None) -> None:
        """Look for the step that follows the run's resume point."""
        if point and point.within:
            self._point = point
        elif (path := graded(self._folder, point.step + 1 if point else 1)).exists():
            self._graded = path

    def load(self, feed: Feed) -> Batch | None:
        if self._point:
            self._learner.load(self._point.path)
            batch = Batch.load(self._point.path / _BATCH, feed, self._progress)
            self._episodes = self._point.path / _BATCH if batch.credited else None
        elif self._graded:
            try:
                batch = Batch.load(self._graded, feed, self._progress)
            except (DamagedFile, FileNotFoundError, ValueError):
                raise InputError(
                    f"{self._graded} is damaged. Run `covey phase rewards` again, or delete it."
                ) from None
        else:
            return None
        self._held, self._since = _headway(batch), monotonic()
        return batch

    def due(self, seconds: float, *, eager: bool = False) -> bool:
        """After `seconds` of unsaved work on the step; or sooner, if `eager`."""
        if eager:
            seconds = min(seconds, _WORK_PER_SAVE * self._cost * (self._cost > _CHEAP_SECONDS))
        return monotonic() - self._since >= seconds

    def save(self, batch: Batch, state: dict[str, Any]) -> None:
        def write(folder: Path) -> None:
            self._learner.save(folder)
            batch.save(folder / _BATCH, self._episodes)

        if self._held != _headway(batch):
            self._progress.working("saving a checkpoint")
            start = monotonic()
            path = self._folder.save_checkpoint(batch.step - 1, state, write, within=True)
            self._episodes = path / _BATCH if batch.credited else None
            self._held, self._since = _headway(batch), monotonic()
            self._cost = self._since - start

    def forget(self) -> None:
        """The step is committed, and the next begins."""
        self._point = self._graded = None
        self._episodes = self._held = None
        self._since = monotonic()


def _headway(batch: Batch) -> float:
    """It grows whenever there is more to save."""
    return math.inf if batch.outcome else batch.credited + len(batch.updates)


# What the loop writes down: each step, its evaluation, and checkpoints after and within steps.


Callback = Callable[[Metrics, Sequence[Group]], bool | None]
"""Sees each step's metrics and groups. Returning True ends the run there."""

_SECONDS_BETWEEN_CHECKPOINTS = 300
_SECONDS_WORTH_SAVING = 10
"""Of work on a step that has had no update yet, when the run is stopped."""


class Stateful(Protocol):
    """A part whose position, as plain JSON, belongs in a checkpoint."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


def restore(parts: Mapping[str, Stateful], checkpoint: Checkpoint) -> None:
    # Raising `steps` can bring in a stage that the checkpoint knows nothing of.
    for name in parts.keys() & checkpoint.state.keys():
        parts[name].restore(checkpoint.state[name])


@dataclass
class Journal:
    folder: RunFolder
    learner: Learner
    parts: Mapping[str, Stateful]
    evaluate: Callable[[int], Evaluation | None]
    eval_settings: EvalSettings
    checkpoint_settings: CheckpointSettings
    stage_ends: Sequence[int]
    progress: Progress
    callbacks: Sequence[Callback] = ()
    backend_metrics: Callable[[], Mapping[str, Any]] = dict
    eager: bool = False
    """Checkpoint after every update that is worth the time, however short the step."""
    done: int = 0
    """Steps committed."""
    _unsaved: dict[str, Any] | None = None
    """The parts' state as of the last commit, until a checkpoint holds it."""
    _evaluated: int | None = None
    _learner_at_done: bool = True
    _has_trained: bool = False
    _saved_at: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        self._unfinished = Unfinished(self.folder, self.learner, self.progress)

    def resume(self) -> None:
        """Go back to the newest checkpoint. If it is within a step, `unfinished` does the rest."""
        if point := self.folder.checkpoints.resume_point():
            restore(self.parts, point)
            whole = self.folder.checkpoints.newest()
            self.done, self._learner_at_done = (
                point.step,
                point.step == (whole.step if whole else 0),
            )
            if whole and self._learner_at_done:
                self.learner.load(whole.path)
        self._unfinished.find(point)

    def begin(self, free_sampler: Callable[[], None]) -> None:
        """Evaluate the starting model, or a step whose evaluation was cut short."""
        if self._learner_at_done and self._evaluates(self.done) and not self._is_evaluated():
            free_sampler()
            self._evaluate(self.done)

    def unfinished(self, feed: Feed) -> Batch | None:
        """The next step's batch, if an earlier process left one. The learner catches up with it."""
        return self._unfinished.load(feed)

    @contextmanager
    def learning(self, batch: Batch, method: Method) -> Iterator[Callable[[], None]]:
        """Yields what to call wherever the step could be saved and resumed."""
        try:
            with self.saving_on_failure(unless=partial(method.moved_weights, batch.step)):
                yield partial(self._safe_point, batch)
        except (KeyboardInterrupt, signals.Terminated):
            worth_it = any(batch.updates) or self._unfinished.due(_SECONDS_WORTH_SAVING)
            if worth_it and signals.requested() and not signals.forced():
                self.save_within(batch)
            raise

    def save_within(self, batch: Batch) -> None:
        self._unfinished.save(batch, self._state())

    def commit(self, batch: Batch, free_sampler: Callable[[], None]) -> bool:
        """Returns whether the run goes on."""
        assert batch.outcome is not None
        self._unsaved = None  # The weights have moved past it.
        step, state = batch.step, self._state()
        metrics = {"step": step, **batch.line(), **self.backend_metrics(), "eval/reward": None}
        with self.saving_on_failure():
            try:
                if self._evaluates(step):
                    free_sampler()
                    metrics |= self._evaluate(step)
            except (KeyboardInterrupt, signals.Terminated):
                if not signals.requested() or signals.forced():
                    raise  # A request is met below, once the step has been shown.
            finally:  # A failed evaluation must not cost the step.
                self.folder.commit(step, batch.sampled, metrics, batch.outcome.updates)
                self.done, self._unsaved, self._has_trained = step, state, True
            self._unfinished.forget()
            self.progress.stepped(metrics)
            results = [callback(dict(metrics), batch.sampled) for callback in self.callbacks]
            signals.check()
        if self._checkpoint_due(metrics["time/step"]):
            self._save()
        return not any(map(_is_true, results))

    def finish(self, save_tokenizer: Callable[[Path], object], *, evaluate: bool = True) -> None:
        """Save the model and evaluate it, unless an earlier process has done so at this step."""

        def write(folder: Path) -> None:
            self.learner.export(folder)
            save_tokenizer(folder)

        self._save()
        if self._has_trained or self.folder.model_step() != self.done:
            self.progress.working("saving the model")
            self.folder.save_model(write)
        if evaluate and not self._is_evaluated():
            self._evaluate(self.done)
        self.progress.finished(self.folder.path)

    @contextmanager
    def saving_on_failure(self, unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Save the last committed step if this fails, `unless` the weights have moved past it."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if not (signals.forced() or unless()):
                self._save()
            raise
        except BaseException as error:
            if not (isinstance(error, BrokenWeights | FolderLost) or unless()):
                try:
                    self._save()
                except Exception as second:  # The first failure is the one to explain.
                    logging.getLogger("covey").warning(
                        "Step %d is not saved: %s", self.done, second
                    )
            raise

    def _safe_point(self, batch: Batch) -> None:
        signals.check()
        if self._unfinished.due(_SECONDS_BETWEEN_CHECKPOINTS, eager=self.eager):
            self.save_within(batch)
            self.progress.working("learning")
            signals.check()

    def _state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self.parts.items()}

    def _evaluates(self, step: int) -> bool:
        if step == 0:
            return self.eval_settings.at_start
        return step in self.stage_ends or _is_multiple(step, self.eval_settings.every)

    def _is_evaluated(self) -> bool:
        return self.done in (line["step"] for line in self.folder.evaluations())

    def _evaluate(self, step: int) -> Metrics:
        self.progress.working("evaluating")
        if (evaluation := self.evaluate(step)) is None:
            return {}
        self.folder.add_evaluation(evaluation)
        self._evaluated = step
        self.progress.evaluated(evaluation)
        distance = evaluation.teacher_kl
        return {"eval/reward": evaluation.reward} | (
            {} if distance is None else {"eval/teacher_kl": distance}
        )

    def _checkpoint_due(self, step_seconds: float) -> bool:
        if self._evaluated == self.done and self.folder.is_best(self.done):
            return True
        if every := self.checkpoint_settings.every:
            return _is_multiple(self.done, every)
        # Now, if waiting for one more step would overrun.
        return monotonic() - self._saved_at + step_seconds >= _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self) -> None:
        if self._unsaved is not None:
            self.progress.working("saving a checkpoint")
            self.folder.save_checkpoint(self.done, self._unsaved, self.learner.save)
            self._unsaved, self._saved_at = None, monotonic()


def _is_true(result: Any) -> bool:
    """numpy's and torch's True count, but not what `file.write(...)` happens to return."""
    return (result.tolist() if hasattr(result, "tolist") else result) is True


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
