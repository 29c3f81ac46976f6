"""Train with covey: python -m benchmarks.sides.covey_side JOB.json"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.sides import profiling
from benchmarks.sides.common import Recorder
from covey.config import load
from covey.contracts import Progress
from covey.images import keyed
from covey.training.build import training
from covey.types import Evaluation, Group, Metrics


def distinct_tokens(groups: Sequence[Group]) -> int:
    """Tokens that go through the layers: each prompt once, and each reply but for its last."""
    episodes = [episode for group in groups for episode in group.episodes]
    prompts = {keyed(each.tokens[: each.mask.index(1)], each.images) for each in episodes}
    return sum(map(len, prompts)) + sum(sum(episode.mask) - 1 for episode in episodes)


def lengths(groups: Sequence[Group]) -> list[tuple[int, list[int]]]:
    """For each group, the length of its prompt and those of its replies."""
    return [
        (group.episodes[0].mask.index(1), [sum(episode.mask) for episode in group.episodes])
        for group in groups
    ]


class _Summary(Progress):
    """Prints the start-up summary, which names the path and the kernels, into the side's log."""

    def started(self, summary: Mapping[str, str], done: int, steps: int) -> None:
        print("\n".join(f"{label}: {text}" for label, text in summary.items()), flush=True)


def main(job: dict[str, Any]) -> None:
    last_groups: list[Group] = []

    def stepped(metrics: Metrics, groups: Sequence[Group]) -> bool:
        last_groups[:] = groups
        figures = {
            "sampled": metrics["tokens/sampled"],
            "distinct": distinct_tokens(groups),
            "lengths": lengths(groups),
            "sampling": metrics["time/sample"],
            "learning": metrics["time/learn"],
            "trained_weights": trained_weights,
            "metrics": metrics,
        }
        return recorder.step(metrics["step"], figures)

    def held_out(step: int) -> float:
        evaluation = evaluate(step)
        if evaluation is None or evaluation.reward is None:
            raise SystemExit("There is no held-out reward. Set data.eval.")
        return evaluation.reward

    settings = load(job["settings"], settings={"out": job["out"], "eval.every": 0})
    with training(settings, _Summary(), [stepped]) as loop:
        # The recorder decides when to evaluate, so that it can stop the clock.
        evaluate = loop.evaluator.evaluate
        loop.evaluator.evaluate = lambda step: Evaluation(step, None, {}, [])
        trained_weights = sum(t.numel() for t in loop.learner.weights(0).tensors.values())
        recorder = Recorder(job, held_out)
        recorder.begin()
        loop.run()
        if job.get("profile"):
            profiling.write_profile(loop, last_groups, Path(job["profile"]))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
