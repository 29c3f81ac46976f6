"""What `rollout.max_staleness` gains when the sampler is remote: python -m benchmarks.staleness

The learner is real. The sampler stands in for a server: it replays one real step's completions
after a wait, and takes a while to load weights, so it uses next to none of this machine's CPU.
"""

import argparse
import asyncio
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from tempfile import TemporaryDirectory
from zlib import crc32

from covey.config import load
from covey.contracts import Progress, Sampler
from covey.training.build import training
from covey.types import Completion, Metrics, Request, Weights

_WARM_UP = 2
_LOAD_SHARE = 0.1
"""Of the sampler's time, what goes on receiving weights."""


@dataclass
class Remote:
    real: Sampler
    replies: dict[tuple[int, ...], list[Completion]]
    """By prompt. The first run fills it in."""
    seconds: float | None
    _turns: dict[tuple[int, ...], int] = field(default_factory=dict)

    def load(self, weights: Weights) -> None:
        if self.seconds is None:
            self.real.load(weights)
        else:
            time.sleep(self.seconds * _LOAD_SHARE)

    async def sample(self, request: Request) -> Completion:
        if self.seconds is None:
            completion = await self.real.sample(request)
            self.replies.setdefault(request.prompt, []).append(completion)
            return completion
        turn = self._turns[request.prompt] = self._turns.get(request.prompt, -1) + 1
        await asyncio.sleep(self.seconds * (1 - _LOAD_SHARE))
        own = self.replies[request.prompt]
        return replace(own[turn % len(own)], version=request.version)


def checksum(completion: str) -> float:
    """No group is flat under it, so every step has the same to learn from."""
    return crc32(completion.encode()) / 2**32


def run(
    overrides: list[str], remote: Remote | None, steps: int, staleness: int
) -> tuple[Remote, list[Metrics]]:
    """With each step's `wall`: from one commit to the next, so nothing is left out."""
    settings = {
        "steps": steps,
        "rewards": [{"name": checksum, "in_process": True}],
        "data": {"train": [{"prompt": "What is 17 + 25?"}, {"prompt": "What is 6 * 7?"}]},
        "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 16, "max_staleness": staleness},
        "optimizer": {"lr": 1e-6},
    }
    commits = [time.perf_counter()]
    with TemporaryDirectory() as folder:
        given = load("arithmetic", ["data.eval=null", *overrides], settings | {"out": folder})
        with training(given, Progress(), [lambda *_: commits.append(time.perf_counter())]) as loop:
            remote = remote or Remote(loop.sampler, {}, None)
            replace(loop, sampler=remote).run()
        lines = loop.folder.metrics()
    walls = (end - start for start, end in pairwise(commits))
    return remote, [line | {"wall": wall} for line, wall in zip(lines, walls, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.5, 1, 2])
    options = parser.parse_args()

    def timed(remote: Remote, staleness: int) -> Metrics:
        # The last step is left out too: no sampling overlaps it.
        lines = run(options.overrides, remote, _WARM_UP + options.steps + 1, staleness)[1]
        keys = ["wall", *(key for key in lines[0] if key.startswith("time/"))]
        return {key: fmean(line[key] for line in lines[_WARM_UP:-1]) for key in keys}

    recorded, _ = run(options.overrides, None, steps=1, staleness=0)
    learning = timed(replace(recorded, seconds=0.0), staleness=0)["wall"]
    print("Seconds a step. Each side's is what it takes with the other costing nothing.\n")
    print("| Sampler | Learner | Step | Over the slower side | Sampler idle | Learner idle |")
    print("| --- " * 6 + "|")
    for ratio in options.ratios:
        sampling = ratio * learning
        found = timed(replace(recorded, seconds=sampling), staleness=1)
        over = found["wall"] / max(sampling, learning) - 1
        idle = f"{found['time/sampler_idle']:.2f} | {found['time/learner_idle']:.2f}"
        print(f"| {sampling:.2f} | {learning:.2f} | {found['wall']:.2f} | {over:+.0%} | {idle} |")


if __name__ == "__main__":
    main()
