"""Train with covey: python -m benchmarks.sides.covey_side JOB.json"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.sides.common import Recorder
from covey.config import load
from covey.contracts import Progress
from covey.training.build import training
from covey.types import Evaluation, Group, Metrics


def distinct_tokens(groups: Sequence[Group]) -> int:
    """Tokens that go through the layers: each prompt once, and each reply but for its last."""
    episodes = [episode for group in groups for episode in group.episodes]
    prompts = {tuple(episode.tokens[: episode.mask.index(1)]) for episode in episodes}
    return sum(map(len, prompts)) + sum(sum(episode.mask) - 1 for episode in episodes)


def main(job: dict[str, Any]) -> None:
    def stepped(metrics: Metrics, groups: Sequence[Group]) -> bool:
        counts = {"sampled": metrics["tokens/sampled"], "distinct": distinct_tokens(groups)}
        return recorder.step(metrics["step"], counts | {"metrics": metrics})

    def held_out(step: int) -> float:
        evaluation = evaluate(step)
        if evaluation is None or evaluation.reward is None:
            raise SystemExit("There is no held-out reward. Set data.eval.")
        return evaluation.reward

    settings = load(job["settings"], settings={"out": job["out"]})
    with training(settings, Progress(), [stepped]) as loop:
        # The recorder decides when to evaluate, so that it can stop the clock.
        evaluate = loop.evaluator.evaluate
        loop.evaluator.evaluate = lambda step: Evaluation(step, None, {}, [])
        recorder = Recorder(job, held_out)
        recorder.begin()
        loop.run()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
