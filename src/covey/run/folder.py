"""The run folder: where each of its files is, how they are read and written, and its lock.

`docs/run-folder.md` describes the format. `covey.run.resuming.open_run` opens a folder for writing.
"""

import json
import logging
import os
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from covey.config import load, stored
from covey.config.sections import CheckpointSettings
from covey.data import fingerprint
from covey.errors import InputError, RunError
from covey.run import logs
from covey.run.checkpoints import Checkpoint, CheckpointStore
from covey.run.image_store import ImageStore
from covey.runtime import files
from covey.types import Evaluation, Group, Metrics

_MODEL_STEP = "covey.json"
LOCK_FILE = ".lock"

OwnerCheck = Callable[[], None]
"""Raises `FolderLost` unless the folder at the locked path is still the one that was locked."""


class RunFolder:
    """One run's folder. Any process may read it, but only the one inside `open_run` writes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_path = self.path / stored.RECORD
        self.metrics_path = self.path / "metrics.jsonl"
        self.updates_path = self.path / "updates.jsonl"
        self.evals_path = self.path / "evals.jsonl"
        self.completions_path = self.path / "evals"
        self.rollouts_path = self.path / "rollouts"
        self.work_path = self.path / "work"
        self.model_path = self.path / "model"
        self.report_path = self.path / "report.html"
        self.checkpoints = CheckpointStore(self.path / "checkpoints")
        self.images = ImageStore(self.path / "images")
        self._unsynced: set[Path] = set()
        # `open_run` sets these three.
        self.retention = CheckpointSettings()
        self.reward_version = 0
        """How many times `accept_changes` has let the user's code change."""
        self.check_owner: OwnerCheck = lambda: None
        """Called before each write. Raises if the folder was deleted, moved or replaced."""

    def metrics(self) -> list[Metrics]:
        return logs.read(self.metrics_path)

    def evaluations(self) -> list[logs.Line]:
        return logs.read(self.evals_path)

    def checkpoint(self, label: str | None) -> Checkpoint:
        """The checkpoint that `RUN@300` or `RUN@best` names, or with no label the newest."""
        steps = self.checkpoints.steps()
        kept = f"The steps kept: {', '.join(map(str, steps))}."
        if not steps:
            raise InputError(f"{self.path} has no checkpoint yet. Run: covey train {self.path}")
        if label is None:
            return self.checkpoints.newest() or self.checkpoints.read(steps[-1])
        if label.isdecimal() and int(label) in steps:
            return self.checkpoints.read(int(label))
        if label != "best":
            raise InputError(f"{self.path}@{label}: no such checkpoint. {kept}")
        if (best := self._best_step(steps)) is None:
            raise InputError(
                f"{self.path}@best: no checkpoint has an evaluation on data.eval. {kept}"
            )
        scores = self._comparable_scores(steps)
        top = max(scores, key=scores.__getitem__)
        if scores[top] > scores[best]:
            better = f"Step {top}" if top else "The starting model"
            logging.getLogger("covey").warning(
                f"{self.path}@best is step {best}. {better} evaluated better, "
                "but has no checkpoint."
            )
        return self.checkpoints.read(best)

    def is_best(self, step: int) -> bool:
        """Whether this step evaluated better than every step that has a checkpoint."""
        return self._best_step({step, *self.checkpoints.steps()}) == step

    def model_step(self) -> int | None:
        """The step whose policy `model/` holds. A run that was extended may be past that step."""
        with suppress(OSError, ValueError):
            return int(json.loads((self.model_path / _MODEL_STEP).read_text())["step"])
        return None

    def work(self, step: int) -> Path:
        """The folder in which phases hand one another a step's work, until it is checkpointed."""
        return self.work_path / f"step-{step:06d}"

    def commit(
        self, step: int, groups: Sequence[Group], metrics: Metrics, updates: Sequence[Metrics]
    ) -> None:
        """Log a finished step. Its metrics come last, so a reader who sees them finds the rest."""
        self.check_owner()
        self.rollouts_path.mkdir(exist_ok=True)
        self._append(logs.step_file(self.rollouts_path, step), list(logs.rollout_lines(groups)))
        if len(updates) > 1:
            lines = [{"step": step, "update": n, **update} for n, update in enumerate(updates, 1)]
            self._append(self.updates_path, lines)
        self._append(self.metrics_path, [{"step": step, **metrics}])

    def add_evaluation(self, evaluation: Evaluation, scoring: str | None = None) -> None:
        """Log an evaluation and its completions. The step must not have one already.

        `scoring` is the `record.scoring_digest` of the settings that it was made with.
        """
        self.check_owner()
        completions = logs.step_file(self.completions_path, evaluation.step)
        logs.save_completions(evaluation, completions, self.images)
        line: logs.Line = {
            "step": evaluation.step,
            **evaluation.figures(),
            "data": fingerprint([group.example for group in evaluation.groups]),
        }
        for name, named in evaluation.sets.items():
            line["sets"][name]["data"] = fingerprint([group.example for group in named.groups])
        line["scoring"] = scoring
        if self.reward_version:
            line["reward_version"] = self.reward_version
        earlier = self.evaluations()
        if scoring:  # covey 0.1 did not store it. Its scores must go on competing for the best.
            earlier = [each | {"scoring": each.get("scoring", scoring)} for each in earlier]
        files.write_file(self.evals_path, logs.encode([*earlier, line]))

    def save_checkpoint(
        self,
        step: int,
        state: dict[str, Any],
        write: Callable[[Path], None],
        *,
        within: bool = False,
    ) -> Path:
        """Flush the logs, call `CheckpointStore.save`, and delete what is no longer kept."""
        self.check_owner()
        # A power cut must not leave a checkpoint whose steps are missing from the logs.
        self.images.sync()
        for path in self._unsynced:
            with suppress(FileNotFoundError):
                files.sync(path)
        self._unsynced.clear()

        def write_and_check(folder: Path) -> None:
            write(folder)
            self.check_owner()  # Writing a large model takes minutes.

        saved = self.checkpoints.save(step, state, write_and_check, within)
        if not within:
            self._prune(step)
        return saved

    def save_model(self, write: Callable[[Path], None]) -> None:
        """Write `model/`. `write` must save the policy of the newest checkpoint."""

        def write_with_step(folder: Path) -> None:
            write(folder)
            self.check_owner()
            step = max(self.checkpoints.steps(), default=0)
            (folder / _MODEL_STEP).write_text(json.dumps({"step": step}) + "\n")

        self.check_owner()
        files.write_folder(self.model_path, write_with_step)

    def discard_work(self, next_step: int) -> None:
        """Delete the phases' work for every other step, as it came from other weights."""
        for step, folder in files.numbered(self.work_path, "step").items():
            if step != next_step:
                files.discard_folder(folder)

    def _append(self, path: Path, lines: list[logs.Line]) -> None:
        logs.append(path, lines, self.images)
        self._unsynced |= {path, path.parent}

    def _prune(self, step: int) -> None:
        self.checkpoints.prune(self.retention.keep, self._best_step(self.checkpoints.steps()))
        self.discard_work(next_step=step + 1)
        files.recover(self.images.path)  # Only now can no shard of a phase be writing there.
        if (kept := self.retention.keep_rollouts) is not None:
            for number, file in logs.step_files(self.rollouts_path).items():
                if number <= step - kept:
                    file.unlink()
            # Episode files need no look: those of this step are gone, and the next has none yet.
            folders = (self.rollouts_path, self.completions_path)
            self.images.prune(log for each in folders for log in logs.step_files(each).values())

    def _best_step(self, steps: Container[int]) -> int | None:
        """Which of these steps evaluated best. The earliest wins a tie."""
        scores = self._comparable_scores(steps)
        return max((step for step in scores if step in steps), key=scores.__getitem__, default=None)

    def _comparable_scores(self, steps: Container[int]) -> dict[int, float]:
        """By step, the evaluation scores that are comparable with that of the last of `steps`."""
        scored = [(line, s) for line in self.evaluations() if (s := _eval_score(line)) is not None]
        latest = [logs.comparison_key(line) for line, _ in scored if line["step"] in steps][-1:]
        return {line["step"]: s for line, s in scored if logs.comparison_key(line) in latest}


class FolderLost(RunError):
    """The folder was deleted, moved or replaced while this process was using it."""


@contextmanager
def lock_folder(folder: Path, busy: str | None = None) -> Iterator[OwnerCheck]:
    """Lock a folder. The system releases the lock when the process dies, however that happens.

    `busy` is the error message for a folder that another process has locked.
    """
    path = folder.absolute() / LOCK_FILE
    try:
        lock = FileLock(path, blocking=False).acquire()
    except Timeout:
        raise InputError(
            busy
            or f"out: another process is training in {folder}. "
            "Wait for it to end, or set out to another folder."
        ) from None
    with lock:
        # The lock keeps its file open, so no new file can be given the same inode.
        locked = path.stat()

        def check_owner() -> None:
            if not (path.exists() and os.path.samestat(locked, path.stat())):
                raise FolderLost(
                    f"{folder} was deleted, moved or replaced during the run, so this process "
                    "stops without writing to it. If it was moved, resume it in its new place."
                )

        yield check_owner


def check_writable(folder: Path) -> None:
    """Refuse an `out` folder that cannot be created or written to."""
    nearest = next(path for path in [folder, *folder.parents] if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"out: {nearest} is not a folder. Set out to a new folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"out: {nearest} cannot be written to. Set out to another folder.")


def _eval_score(evaluation: logs.Line) -> float | None:
    """What `RUN@best` maximises: the reward or, with only teachers, minus the KL to them."""
    if evaluation["rewards"] or evaluation.get("teacher_kl") is None:
        return evaluation["reward"]
    return -evaluation["teacher_kl"]


def named_run(text: str) -> tuple[RunFolder, str | None]:
    """The folder and the label of `RUN` or `RUN@label`. Refuses a text that names no run."""
    if (found := stored.find_run(text)) is None:
        raise InputError(
            f"{text} is no run folder. Name the `out` of a run, as RUN, RUN@STEP or RUN@best."
        )
    return RunFolder(found[0]), found[1]


def locate(text: str) -> tuple[RunFolder, Checkpoint] | None:
    """The run and checkpoint that `RUN`, `RUN@300` or `RUN@best` names. None if it is no run."""
    if (found := stored.find_run(text)) is None:
        return None
    folder = RunFolder(found[0])
    return folder, folder.checkpoint(found[1])


class Run:
    """The public view of a run folder, which `covey.train` returns."""

    def __init__(self, path: str | Path, _model: Any = None) -> None:
        self.path = Path(path).absolute()
        self._model = _model

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[Metrics]:
        """One dict for each step, as in `metrics.jsonl`."""
        return RunFolder(self.path).metrics()

    def load(self) -> tuple[Any, Any]:
        """The trained model and its tokenizer, as `peft` or `transformers` loads them."""
        run = RunFolder(self.path)
        folder = run.model_path
        if not folder.is_dir():
            raise InputError(f"{self.path} has no model yet. Finish it: covey train {self.path}")
        newest, step = max(run.checkpoints.steps(), default=0), run.model_step()
        if step is not None and newest > step:
            raise InputError(
                f"{folder} is the model of step {step}, and the run went on to step {newest} "
                f"without finishing. Finish it: covey train {self.path}. Or write the model of "
                f"either step: covey export {self.path}@STEP DIR"
            )
        from covey.models.loading import load_result

        settings = load(self.path)
        model = settings.model if self._model is None else self._model
        return load_result(
            folder,
            model,
            settings.trust_remote_code,
            nf4=bool(settings.quantize),
            quantize_experts=settings.quantize_experts,
        )
