"""Evaluate a policy on held-out examples: mean reward, pass@k, and the KL to any teachers."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.contracts import Learner, Sampler
from covey.errors import InputError, suggest
from covey.maths import mean
from covey.rewards import Grader
from covey.rollout.collect import require_replies
from covey.rollout.generate import EpisodeGenerator
from covey.rollout.teachers import Teachers
from covey.types import Episode, Evaluation, Example, Group, Sampling

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Evaluator:
    """Samples and grades the held-out examples."""

    examples: Sequence[Example]
    generator: EpisodeGenerator
    grader: Grader
    seed: int
    by: str | None = None
    """A column whose values are also reported separately."""

    def __post_init__(self) -> None:
        columns = {name for example in self.examples for name in example.columns}
        if self.by is not None and self.by not in columns:
            raise InputError(
                f"eval.by: no row has a column {self.by!r}. {suggest(self.by, columns)}"
            )

    async def evaluate(self, sampler: Sampler, step: int, steps: int) -> Evaluation:
        """Evaluate the policy after `step` of `steps` steps.

        The seeds are the same at every step, so that a change comes from the policy and not luck.
        """
        groups = await self.generator.generate(
            sampler, self.examples, step, (self.seed, "eval"), self.grader.start
        )
        require_replies(groups, step)
        await self.grader.grade(groups, step=step, steps=steps)
        episodes = [episode for group in groups for episode in group.episodes]
        rewards = {name: mean(e.rewards[name] for e in episodes) for name in self.grader.weights}
        reward, interval = estimate(groups)
        weights = self.grader.weights
        # pass@k goes by the first reward with a positive weight, else by one with any weight.
        judge = max(weights, key=lambda name: (weights[name] > 0, weights[name] != 0))
        return Evaluation(
            step, reward, rewards, groups, interval, pass_at(groups, judge), self._breakdown(groups)
        )

    def _breakdown(self, groups: Sequence[Group]) -> dict[str, dict[str, Any]]:
        if not self.by:
            return {}
        parts: dict[str, list[Group]] = defaultdict(list)
        for group in groups:
            parts[str(group.example.columns.get(self.by))].append(group)
        return {value: _summary(part) for value, part in sorted(parts.items())}


async def evaluate_with_teachers(
    evaluator: Evaluator,
    teachers: Teachers,
    sampler: Sampler,
    learner: Learner | None,
    step: int,
    steps: int,
) -> Evaluation:
    """Evaluate the held-out reward if there is one, and the KL to the teachers if there are any."""
    taught = [example for example in evaluator.examples if teachers.teacher_of(example)]
    if not taught:
        return await evaluator.evaluate(sampler, step, steps)
    # Only draws from the policy's whole distribution estimate a KL. Greedy ones do not.
    generator = replace(evaluator.generator, sampling=Sampling(teachers.temperature))
    groups = await generator.generate(sampler, taught, step, (evaluator.seed, "teachers"))
    require_replies(groups, step)
    await teachers.score(groups, learner, sampler)
    teacher_kl = teachers.metrics(groups)["teacher_kl"]
    if not any(evaluator.grader.weights.values()):
        return Evaluation(step, None, {}, groups, teacher_kl=teacher_kl)
    return replace(await evaluator.evaluate(sampler, step, steps), teacher_kl=teacher_kl)


def estimate(groups: Sequence[Group]) -> tuple[float | None, tuple[float, float] | None]:
    """The mean reward and its 95% confidence interval. Each example counts as one draw."""
    means = [mean(episode.reward for episode in group.episodes) for group in groups]
    values = [value for value in means if value is not None]
    if not values:
        return None, None
    count, centre = len(values), statistics.fmean(values)
    if set(values) <= {0, 1}:
        # Wilson's interval, which does not shrink to a point when all are right or all wrong.
        shrink = 1 + _Z**2 / count
        middle = (centre + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(centre * (1 - centre) / count + _Z**2 / (4 * count**2)) / shrink
        return centre, (max(middle - half, 0.0), min(middle + half, 1.0))
    if count == 1:
        return centre, None
    half = _student_t(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return centre, (centre - half, centre + half)


def _summary(groups: Sequence[Group]) -> dict[str, Any]:
    reward, interval = estimate(groups)
    return {"reward": reward, "interval": interval and list(interval), "examples": len(groups)}


def _student_t(degrees: int) -> float:
    """The 97.5th percentile of Student's t distribution, by bisection."""

    def within(angle: float) -> float:
        """P(|t| < sqrt(degrees) tan(angle)), by the finite series for whole degrees of freedom."""
        odd, cosine = degrees % 2, math.cos(angle)
        term, total = cosine**odd, 0.0
        for power in range(odd, degrees - 1, 2):
            total += term
            term *= cosine**2 * (power + 1) / (power + 2)
        series = math.sin(angle) * total
        return 2 / math.pi * (angle + series) if odd else series

    low, high = 0.0, math.pi / 2
    while high - low > 1e-10:
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < 0.95 else (low, middle)
    return math.sqrt(degrees) * math.tan(low)


def pass_at(groups: Sequence[Group], judge: str) -> dict[int, float]:
    """Unbiased pass@k, for k = 1, 2, 4... and all samples. Right is 1 or more from `judge`."""
    samples = len(groups[0].episodes)
    counted = [kept for group in groups if (kept := [e for e in group.episodes if not e.skipped])]
    if samples == 1 or not counted:
        return {}
    sizes = {samples, *(2**power for power in range(samples.bit_length()))}
    return {k: statistics.fmean(_passes(kept, judge, k) for kept in counted) for k in sorted(sizes)}


def _passes(episodes: Sequence[Episode], judge: str, k: int) -> float:
    """The chance that one of k episodes is right. If skipping has left fewer than k, all count."""
    wrong = sum(
        bool(e.failure) or judge in e.errors or (e.rewards[judge] or 0) < 1 for e in episodes
    )
    k = min(k, len(episodes))
    return 1 - math.comb(wrong, k) / math.comb(len(episodes), k)
