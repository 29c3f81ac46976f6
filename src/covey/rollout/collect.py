"""The stages that make a step's groups: sample, add reference responses, and grade."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from covey.contracts import Sampler
from covey.errors import InputError
from covey.learning import all_wrong
from covey.rewards import Grader
from covey.rewards.failures import ENV, advice, count_failures
from covey.rollout.generate import EpisodeGenerator
from covey.rollout.metrics import failure_metrics, rollout_metrics, turn_metrics
from covey.types import Episode, Example, Group, Metrics

# Stop a run whose reward or environment is broken, as opposed to failing on some replies.


_MOST_STEPS = 10


class FailureGuard:
    """Watches one stage for a reward or environment that fails for every episode of a step.

    That stops the stage's first step, unless the reward or environment is known to work. Later the
    policy or a passing outage is the likelier cause, so it takes several such steps in a row.
    """

    def __init__(self, grader: Grader, first_step: int) -> None:
        self._grader = grader
        self._first_step = first_step
        self._failing_since: dict[str, int] = {}

    def check(self, groups: Sequence[Group], step: int) -> None:
        """`groups` are all of the step's so far."""
        episodes = [episode for group in groups for episode in group.episodes]
        for name, (message, broken) in self._total_failures(episodes).items():
            if broken and step == self._first_step and name not in self._grader.has_worked:
                raise InputError(f"{message}\n{advice(name)}")
            if step - self._failing_since.setdefault(name, step) + 1 >= _MOST_STEPS:
                raise InputError(
                    f"{message}\nIt has failed for every episode of {_MOST_STEPS} steps in a row. "
                    "Mend it, then resume."
                )

    def _total_failures(self, episodes: Sequence[Episode]) -> dict[str, tuple[str, bool]]:
        """For each name that never succeeded: a message, and whether more time would not help."""
        grader, found = self._grader, {}
        if graded := [episode for episode in episodes if not episode.failure]:
            for name in grader.weights:
                raised, late = count_failures(graded, name)
                if raised + late == len(graded):
                    found[name] = grader.total_failure(name), raised > 0
        elif episodes:
            found[ENV] = _environment_failure(episodes), True
        for name in self._failing_since.keys() - found.keys():
            del self._failing_since[name]
        return {name: found[name] for name in found if not grader.has_error_score(name)}


def require_replies(groups: Sequence[Group], step: int) -> None:
    """Refuse a first evaluation in which the environment never let the policy reply."""
    episodes = [episode for group in groups for episode in group.episodes]
    if step == 0 and episodes and all(e.failure and not any(e.mask) for e in episodes):
        raise InputError(_environment_failure(episodes))


def _environment_failure(episodes: Sequence[Episode]) -> str:
    return (
        f"The environment failed in every episode ({len(episodes):,} of them). The first: "
        f"{episodes[0].failure}"
    )


# The stages that make a step's groups: sample, add reference responses, and grade.


References = Literal["never", "flat", "always", "only"]
"""Which groups get their row's reference response. With "only", nothing is sampled or graded."""


@dataclass(frozen=True)
class Collector:
    generator: EpisodeGenerator
    grader: Grader
    references: References
    seed: int
    steps: int
    guard: FailureGuard | None = None
    _logged: dict[str, float] = field(default_factory=dict)

    async def generate(
        self,
        sampler: Sampler,
        examples: Sequence[Example],
        step: int,
        round: int,
        *,
        version: int | None = None,
        first: int = 0,
        grades: bool = True,
    ) -> list[Group]:
        """`version` is of the weights, by default the last step's. `first` is the place of the
        first example in its round. Unless this process `grades` them, no reward starts early.

        The generator's `group_size` leaves room for a reference that is always added.
        """

        def complete(group: Group) -> None:
            if grades and self.references != "only":
                self.grader.start(group)

        return await self.generator.generate(
            sampler,
            examples,
            step - 1 if version is None else version,
            (self.seed, step, round),
            complete,
            first=first,
            with_reference=self.references in ("always", "only"),
        )

    async def grade(
        self, groups: Sequence[Group], step: int, earlier: Sequence[Group] = ()
    ) -> None:
        """`earlier` are the groups of the step's previous rounds, whose failures are rescored."""
        whole_step = [*earlier, *groups]
        if self.references != "only":
            await self.grader.grade(groups, step=step - 1, steps=self.steps)
            self._logged.update(self.grader.metrics)
            self._settle(whole_step)
        if self.references == "flat" and (hopeless := list(filter(all_wrong, groups))):
            await asyncio.gather(*map(self._inject, hopeless))
            # A batch function may compare a group's members, so the whole group is graded again.
            await self.grader.grade(hopeless, step=step - 1, steps=self.steps)
            self._settle(whole_step)
        if self.guard:
            self.guard.check(whole_step, step)

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """Of a step's groups, and of the grading since the last call."""
        metrics = rollout_metrics(groups, self.grader.weights)
        metrics |= turn_metrics(groups) if self.generator.environment else {}
        metrics |= failure_metrics(groups, () if self.references == "only" else self.grader.weights)
        metrics |= {f"logged/{name}": self._logged.pop(name) for name in list(self._logged)}
        return metrics

    def _settle(self, groups: Sequence[Group]) -> None:
        self.grader.settle(groups)
        for episode in (e for group in groups for e in group.episodes if e.injected):
            # A reference that fails is neither a model to follow nor the policy's mistake.
            if episode.failure or any(self.grader.weights[name] for name in episode.errors):
                episode.reward = None

    async def _inject(self, group: Group) -> None:
        version = group.episodes[-1].version
        group.episodes[-1] = await self.generator.reference(group.example, version)
