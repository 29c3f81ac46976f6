"""The stages that make a step's groups: sample, add reference responses, and grade."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from covey.contracts import Sampler
from covey.learning import all_wrong
from covey.rewards import Grader
from covey.rollout.failure_guard import FailureGuard
from covey.rollout.generate import Generator
from covey.rollout.metrics import failure_metrics, rollout_metrics, turn_metrics
from covey.types import Example, Group, Metrics

References = Literal["never", "flat", "always", "only"]
"""Which groups get their row's reference response. With "only", nothing is sampled or graded."""


@dataclass(frozen=True)
class Collector:
    generator: Generator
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
