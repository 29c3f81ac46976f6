"""Which checkpoint `RUN`, `RUN@300` and `RUN@best` name."""

import logging
from collections.abc import Container, Sequence
from pathlib import Path

from covey.config import stored
from covey.errors import InputError
from covey.run import logs
from covey.run.checkpoints import Checkpoint, Checkpoints
from covey.runtime import files

# Where everything is in a run folder.


_VIEWS = ("report.html", "tensorboard", "wandb")


class Layout:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / stored.RECORD
        self.metrics = path / "metrics.jsonl"
        self.updates = path / "updates.jsonl"
        self.evals = path / "evals.jsonl"
        self.rollouts = path / "rollouts"
        self.completions = path / "evals"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.work = path / "work"
        self.model = path / "model"

    def written(self) -> list[Path]:
        """All that a run writes before its model. The record, which makes it a run, is last."""
        logs = [self.metrics, self.updates, self.evals, self.rollouts, self.completions]
        views = [self.path / name for name in _VIEWS]
        return [*logs, *views, self.checkpoints.path, self.work, self.record]

    def discard_work(self, unless: int) -> None:
        """Only the next step's work can be from the present weights."""
        for step, folder in files.numbered(self.work, "step").items():
            if step != unless:
                files.discard_folder(folder)


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}.jsonl"


# Which checkpoint `RUN`, `RUN@300` and `RUN@best` name.


def checkpoint(run: Layout, label: str | None) -> Checkpoint:
    steps = run.checkpoints.steps()
    kept = f"The steps kept: {', '.join(map(str, steps))}."
    if not steps:
        raise InputError(f"{run.path} has no checkpoint yet. Run: covey train {run.path}")
    if label is None:
        return run.checkpoints.newest() or run.checkpoints.read(steps[-1])
    if label == "best":
        evaluations = logs.read(run.evals)
        if (step := best_step(evaluations, steps)) is None:
            raise InputError(
                f"{run.path}@best: no checkpoint has an evaluation on data.eval. {kept}"
            )
        _warn_if_beaten(run, _alike(evaluations, steps), step)
        return run.checkpoints.read(step)
    if not (label.isdecimal() and int(label) in steps):
        raise InputError(f"{run.path}@{label}: no such checkpoint. {kept}")
    return run.checkpoints.read(int(label))


def best_step(evaluations: Sequence[logs.Line], steps: Container[int]) -> int | None:
    """Of these steps, the one that evaluated best; of equals, the earliest."""
    scores = _alike(evaluations, steps)
    return max((step for step in scores if step in steps), key=scores.__getitem__, default=None)


def yardstick(evaluation: logs.Line) -> str:
    """Its rows and rewards. Only evaluations that have the same can be compared."""
    rewards = ", ".join(sorted(evaluation.get("rewards", ())))
    version = evaluation.get("reward_version")
    return f"{evaluation.get('data')}: {rewards}" + (f" (version {version})" if version else "")


def _alike(evaluations: Sequence[logs.Line], steps: Container[int]) -> dict[int, float]:
    """By step, the scores on the same rows and rewards as the latest of `steps` had."""
    scored = [(line, score) for line in evaluations if (score := _score(line)) is not None]
    latest = [yardstick(line) for line, _ in scored if line["step"] in steps][-1:]
    return {line["step"]: score for line, score in scored if yardstick(line) in latest}


def _score(line: logs.Line) -> float | None:
    """The reward. In a run that has only teachers, nearer to them is better."""
    if line["rewards"] or line.get("teacher_kl") is None:
        return line["reward"]
    return -line["teacher_kl"]


def _warn_if_beaten(run: Layout, scores: dict[int, float], step: int) -> None:
    top = max(scores, key=scores.__getitem__)
    if scores[top] > scores[step]:
        logging.getLogger("covey").warning(
            "%s@best is step %d. %s evaluated better, but has no checkpoint.",
            *(run.path, step, f"Step {top}" if top else "The starting model"),
        )
