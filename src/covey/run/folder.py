"""The run folder: what is read from it and written to it. `docs/runs.md` describes its format."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from covey.config import stored
from covey.config.sections import CheckpointSettings
from covey.data import fingerprint
from covey.run import layout, lock, logs, resuming
from covey.run.checkpoints import Checkpoint
from covey.run.layout import Layout, step_file
from covey.run.logs import rollout_lines, save_completions
from covey.run.record import Record
from covey.runtime import files
from covey.types import Evaluation, Group, Metrics

_MODEL_STEP = "covey.json"


class RunFolder:
    """Anyone may read it. Writing needs `with folder.open(record)`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._in = Layout(self.path)
        self._checkpoints = self._in.checkpoints
        self.model_path = self._in.model
        self._keeping = CheckpointSettings()
        self._unsynced: set[Path] = set()
        self._reward_version = 0
        self.check_owner: lock.OwnerCheck = lambda: None
        """Call it before each write. Once the folder is open, it raises if that has been lost."""

    def metrics(self) -> list[Metrics]:
        return logs.read(self._in.metrics)

    def evaluations(self) -> list[logs.Line]:
        return logs.read(self._in.evals)

    def newest_checkpoint(self) -> Checkpoint | None:
        """After a whole step. One that is damaged is passed over, with a warning."""
        return self._checkpoints.newest()

    def resume_point(self) -> Checkpoint | None:
        """The newest checkpoint, or a later one from between the updates of a step."""
        return self._checkpoints.newest(within=True)

    def latest(self) -> tuple[int, bool] | None:
        """The last checkpoint's `step` and `within`, without the wait for its checksums."""
        return self._checkpoints.latest()

    def checkpoint(self, label: str | None) -> Checkpoint:
        """The one that `RUN@label` names; with no label, the newest."""
        return layout.checkpoint(self._in, label)

    def is_best(self, step: int) -> bool:
        """Whether this step evaluated better than every step that has a checkpoint."""
        return layout.best_step(self.evaluations(), {step, *self._checkpoints.steps()}) == step

    def model_step(self) -> int | None:
        """Behind the newest checkpoint, if a finished run was extended and then stopped."""
        with suppress(OSError, ValueError):
            return int(json.loads((self.model_path / _MODEL_STEP).read_text())["step"])
        return None

    def work(self, step: int) -> Path:
        """Where phases hand a step's work to one another, until a checkpoint holds that step."""
        return self._in.work / f"step-{step:06d}"

    def compare(self, record: Record) -> Record | None:
        """Refuse a folder that holds another run. Returns the record of the run to resume."""
        return resuming.compare(self._in, record)

    def check(self, record: Record) -> Record | None:
        """`compare`, and refuse all else that `open` would."""
        return resuming.check(self._in, record)

    @contextmanager
    def open(self, record: Record) -> Iterator["RunFolder"]:
        """Take the folder for this process, as it was at its `resume_point`."""
        self._keeping = CheckpointSettings(**record["checkpoint"])
        with resuming.taken(self._in, record) as self.check_owner:
            changes = (stored.read_record(self.path) or {}).get("changes", [])
            self._reward_version = sum(change["accepted"] for change in changes)
            yield self

    def commit(
        self, step: int, groups: Sequence[Group], metrics: Metrics, updates: Sequence[Metrics]
    ) -> None:
        """The metrics line comes last, so whoever sees it finds the rest of the step."""
        self.check_owner()
        self._in.rollouts.mkdir(exist_ok=True)
        self._append(step_file(self._in.rollouts, step), list(rollout_lines(groups)))
        if len(updates) > 1:
            lines = [{"step": step, "update": n, **update} for n, update in enumerate(updates, 1)]
            self._append(self._in.updates, lines)
        self._append(self._in.metrics, [{"step": step, **metrics}])

    def add_evaluation(self, evaluation: Evaluation) -> None:
        """Record the evaluation of a step that has none."""
        self.check_owner()
        save_completions(evaluation, step_file(self._in.completions, evaluation.step))
        line = {
            "step": evaluation.step,
            **evaluation.figures(),
            "data": fingerprint([group.example for group in evaluation.groups]),
        }
        if self._reward_version:
            line["reward_version"] = self._reward_version
        files.write_file(self._in.evals, logs.encode([*self.evaluations(), line]))

    def save_checkpoint(
        self,
        step: int,
        state: dict[str, Any],
        write: Callable[[Path], None],
        *,
        within: bool = False,
    ) -> Path:
        """After `step`, or `within` the next one. Returns the checkpoint's folder."""
        self.check_owner()
        # A power cut must not leave a checkpoint whose steps are missing from the logs.
        for path in self._unsynced:
            with suppress(FileNotFoundError):
                files.sync(path)
        self._unsynced.clear()

        def write_and_check(folder: Path) -> None:
            write(folder)
            self.check_owner()  # Writing a large model takes minutes.

        saved = self._checkpoints.save(step, state, write_and_check, within)
        if not within:
            self._prune(step)
        return saved

    def save_model(self, write: Callable[[Path], None]) -> None:
        """`write` saves the policy of the newest checkpoint."""

        def write_with_step(folder: Path) -> None:
            write(folder)
            self.check_owner()
            step = max(self._checkpoints.steps(), default=0)
            (folder / _MODEL_STEP).write_text(json.dumps({"step": step}) + "\n")

        self.check_owner()
        files.write_folder(self.model_path, write_with_step)

    def _append(self, path: Path, lines: list[logs.Line]) -> None:
        logs.append(path, lines)
        self._unsynced |= {path, path.parent}

    def _prune(self, step: int) -> None:
        best = layout.best_step(self.evaluations(), self._checkpoints.steps())
        self._checkpoints.prune(self._keeping.keep, spared=best)
        self._in.discard_work(unless=step + 1)
        if (kept := self._keeping.keep_rollouts) is not None:
            for number, file in files.numbered(self._in.rollouts, "step", ".jsonl").items():
                if number <= step - kept:
                    file.unlink()


def locate(text: str) -> tuple[RunFolder, Checkpoint] | None:
    """The checkpoint that `RUN` (the newest), `RUN@300` or `RUN@best` names, if that is a run."""
    if (found := stored.find_run(text)) is None:
        return None
    folder = RunFolder(found[0])
    return folder, folder.checkpoint(found[1])
