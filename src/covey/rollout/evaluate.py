"""Evaluate a policy on held-out examples: mean reward, pass@k, and the KL to any teachers."""

import asyncio
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from covey.config.sections import MAIN_SET
from covey.contracts import Learner, Sampler
from covey.data.rows import ABSENT, lookup
from covey.errors import InputError, suggest
from covey.maths import mean
from covey.rewards import Grader
from covey.rewards.grader import release_environments
from covey.rollout.collect import require_agent_reward, require_replies
from covey.rollout.generate import EpisodeGenerator
from covey.rollout.teachers import Teachers
from covey.types import Episode, Evaluation, Example, Group, Sampling

_Z = statistics.NormalDist().inv_cdf(0.975)

HeldOutSets = Mapping[str, Sequence[Example]]
"""The examples of each held-out set, by name."""


@dataclass(frozen=True)
class Evaluator:
    """Samples and grades the held-out sets."""

    sets: HeldOutSets
    generator: EpisodeGenerator
    grader: Grader
    seed: int
    by: str | None = None
    """A column whose values are also reported separately."""

    def __post_init__(self) -> None:
        examples = [example for each in self.sets.values() for example in each]
        if self.by is None or any(lookup(e.columns, self.by) is not ABSENT for e in examples):
            return
        columns = {name for example in examples for name in _column_paths(example.columns)}
        raise InputError(f"eval.by: no row has a column {self.by!r}. {suggest(self.by, columns)}")

    def completions(self, teachers: Teachers) -> int:
        """How many completions one evaluation samples."""
        taught, graded = self._what_to_sample(teachers)
        return sum(map(len, [*taught.values(), *graded.values()])) * self.generator.group_size

    async def evaluate(
        self, sampler: Sampler, teachers: Teachers, learner: Learner | None, step: int, steps: int
    ) -> Evaluation:
        """Evaluate the policy after `step` of `steps` steps: its reward, and its KL to teachers.

        The seeds are the same at every step, so that a change comes from the policy and not luck.
        """
        to_teach, to_grade = self._what_to_sample(teachers)
        # Only draws from the policy's whole distribution estimate a KL. Greedy ones do not.
        generator = replace(self.generator, sampling=Sampling(teachers.temperature))
        if taught := await _sample(generator, sampler, to_teach, step, (self.seed, "teachers")):
            release_environments(_groups_of(taught, taught))
            await teachers.score(_groups_of(taught, taught), learner, sampler)
        where = (self.seed, "eval")
        start_grading = partial(self.grader.start, held_out=True)
        graded = await _sample(self.generator, sampler, to_grade, step, where, start_grading)
        for groups in graded.values():  # One by one, so that no set's scores depend on another's.
            await self.grader.grade(groups, step=step, steps=steps, held_out=True)
            release_environments(groups)
        if step == 0:
            require_agent_reward(_groups_of(graded, graded), self.grader)

        def result(*names: str) -> Evaluation:
            drawn = _groups_of(taught, names)
            teacher_kl = teachers.metrics(drawn).get("teacher_kl")
            if not graded:
                return Evaluation(step, None, {}, drawn, teacher_kl=teacher_kl)
            return replace(self._figures(step, _groups_of(graded, names)), teacher_kl=teacher_kl)

        named = {name: result(name) for name in self.sets if name != MAIN_SET}
        if MAIN_SET in self.sets:
            return replace(result(MAIN_SET), sets=named)
        return replace(result(*named), sets=named, pooled=True)

    def _what_to_sample(self, teachers: Teachers) -> tuple[HeldOutSets, HeldOutSets]:
        """The examples whose replies the teachers score, and those that the rewards grade."""
        each = {name: list(filter(teachers.teacher_of, rows)) for name, rows in self.sets.items()}
        taught = {name: rows for name, rows in each.items() if rows}
        return taught, self.sets if not taught or any(self.grader.weights.values()) else {}

    def _figures(self, step: int, groups: list[Group]) -> Evaluation:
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
        """The figures for each value of `by`. Empty if these rows lack the column."""
        if not self.by:
            return {}
        values = [lookup(group.example.columns, self.by) for group in groups]
        if all(value is ABSENT for value in values):
            return {}
        parts: dict[str, list[Group]] = defaultdict(list)
        for value, group in zip(values, groups, strict=True):
            parts[str(None if value is ABSENT else value)].append(group)
        return {value: _summary(part) for value, part in sorted(parts.items())}


async def _sample(
    generator: EpisodeGenerator,
    sampler: Sampler,
    sets: HeldOutSets,
    step: int,
    where: tuple[int | str, ...],
    on_group: Callable[[Group], None] = lambda group: None,
) -> dict[str, list[Group]]:
    """Sample all the sets at once, to keep the sampler full. A set's name decides its seeds."""

    async def sample_set(name: str) -> list[Group]:
        place = where if name == MAIN_SET else (*where, name)
        return await generator.generate(sampler, sets[name], step, place, on_group)

    sampled = dict(zip(sets, await asyncio.gather(*map(sample_set, sets)), strict=True))
    for groups in sampled.values():
        require_replies(groups, step, generator.culprit)
    return sampled


def _groups_of(sets: Mapping[str, list[Group]], names: Iterable[str]) -> list[Group]:
    return [group for name in names for group in sets.get(name, ())]


def _column_paths(columns: Mapping[str, Any]) -> Iterable[str]:
    """Yield the name of each column, and `a.b` for each key inside one."""
    for name, value in columns.items():
        yield name
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in _column_paths(value))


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
