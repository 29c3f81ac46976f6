"""The first half of a step: `generate` samples the groups, and `grade` gives their rewards.

`sampling_metrics` then measures the episodes: rewards, lengths, entropy, turns and failures.
"""

import asyncio
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from covey.contracts import Sampler
from covey.envs.calls import TIMED_OUT
from covey.errors import InputError
from covey.learning.advantages import sampled_kind
from covey.learning.dynamic_sampling import Round
from covey.learning.metrics import group_metrics
from covey.maths import mean
from covey.rewards import Grader
from covey.rewards.failures import ENV, advice, count_failures
from covey.rewards.grader import release_environments
from covey.rollout.generate import EpisodeGenerator
from covey.types import Episode, Example, Group, Metrics

_MOST_FAILING_STEPS = 10

References = Literal["never", "flat", "always", "only"]
"""Which groups get their row's reference response. With "only", nothing is sampled or graded."""


@dataclass(frozen=True)
class RolloutSpec:
    """How one stage of a run samples and grades."""

    generator: EpisodeGenerator
    """Plays the episodes. Its `group_size` excludes a reference response that is always added."""
    grader: Grader
    references: References
    seed: int
    steps: int
    """The stage's last step, which rewards are told."""
    guard: "FailureGuard | None" = None
    logged: dict[str, float] = field(default_factory=dict)
    """The metrics that rewards have logged, until `sampling_metrics` takes them."""


async def generate(
    examples: Sequence[Example],
    sampler: Sampler,
    spec: RolloutSpec,
    round: Round,
    *,
    first: int = 0,
    grade_early: bool = True,
) -> list[Group]:
    """Sample a group of episodes for each example.

    `first` is the index of the first example in its round, for a caller that samples a round in
    pieces. With `grade_early`, a group's rewards start to run as soon as the group is complete.
    """

    def on_complete(group: Group) -> None:
        if grade_early and spec.references != "only":
            spec.grader.start(group)

    return await spec.generator.generate(
        sampler,
        examples,
        round.version,
        (spec.seed, round.step, round.index),
        on_complete,
        first=first,
        with_reference=spec.references in ("always", "only"),
    )


async def grade(groups: list[Group], spec: RolloutSpec, round: Round) -> list[Group]:
    """Return the groups with their episodes' rewards filled in.

    A failed episode's score depends on the whole step, so earlier rounds' failures are rescored.
    With `references = "flat"`, a group that is all wrong gets its reference response.
    """
    grader, whole_step = spec.grader, [*round.earlier, *groups]
    if spec.references != "only":
        await grader.grade(groups, step=round.step - 1, steps=spec.steps)
        spec.logged.update(grader.metrics)
        _score_failures(whole_step, grader)
    wrong = [g for g in groups if spec.references == "flat" and sampled_kind(g) == "all_wrong"]
    if wrong:
        await asyncio.gather(*(_inject_reference(group, spec.generator) for group in wrong))
        # A batch function may compare a group's members, so the whole group is graded again.
        await grader.grade(wrong, step=round.step - 1, steps=spec.steps)
        _score_failures(whole_step, grader)
    release_environments(groups)
    if spec.guard:
        spec.guard.check(whole_step, round.step)
    if round.step == 1 and spec.references != "only":
        require_agent_reward(whole_step, grader)
    return groups


def sampling_metrics(groups: Sequence[Group], spec: RolloutSpec) -> Metrics:
    """The metrics of a step's graded groups, and those that rewards logged since the last call."""
    metrics = rollout_metrics(groups, spec.grader.weights)
    if spec.generator.multi_turn:
        metrics |= turn_metrics(groups)
    if spec.generator.agent:
        played = (e for group in groups for e in group.episodes if e.turns and not e.injected)
        metrics["branches/mean"] = mean(len(episode.branches) for episode in played)
    metrics |= failure_metrics(groups, () if spec.references == "only" else spec.grader.weights)
    metrics |= {f"logged/{name}": spec.logged.pop(name) for name in list(spec.logged)}
    return metrics | group_metrics(groups)


def _score_failures(groups: Sequence[Group], grader: Grader) -> None:
    grader.settle(groups)
    for episode in (e for group in groups for e in group.episodes if e.injected):
        # A reference that fails is neither a model to follow nor the policy's mistake.
        if episode.failure or any(grader.weights[name] for name in episode.errors):
            episode.reward = None


async def _inject_reference(group: Group, generator: EpisodeGenerator) -> None:
    """Replace the group's last episode with its example's reference response."""
    release_environments([Group(group.example, group.episodes[-1:])])
    group.episodes[-1] = await generator.reference(group.example, group.episodes[-1].version)


class FailureGuard:
    """Stops a run whose reward or environment fails for every episode of a step.

    In a stage's first step once is enough, unless the reward or environment is known to work. Later
    the policy or a passing outage is the likelier cause, so it takes several such steps in a row.
    """

    def __init__(self, grader: Grader, first_step: int, culprit: str = "environment") -> None:
        """`culprit` is what an episode's failure is blamed on: the environment or the agent."""
        self._grader = grader
        self._culprit = culprit
        self._first_step = first_step
        self._failing_since: dict[str, int] = {}

    def check(self, groups: Sequence[Group], step: int) -> None:
        """Raise `InputError` if the run must stop. `groups` are all of the step's so far."""
        episodes = [episode for group in groups for episode in group.episodes]
        for name, (message, broken) in self._total_failures(episodes).items():
            if broken and step == self._first_step and name not in self._grader.has_worked:
                raise InputError(f"{message}\n{advice(name)}")
            if step - self._failing_since.setdefault(name, step) + 1 >= _MOST_FAILING_STEPS:
                raise InputError(
                    f"{message}\nIt has failed for every episode of {_MOST_FAILING_STEPS} steps in "
                    "a row. Mend it, then resume."
                )

    def _total_failures(self, episodes: Sequence[Episode]) -> dict[str, tuple[str, bool]]:
        """For each reward that never succeeded: a message, and whether more time would not help."""
        grader, found = self._grader, {}
        if graded := [episode for episode in episodes if not episode.failure]:
            for name in grader.weights:
                raised, late = count_failures(graded, name)
                if raised + late == len(graded):
                    found[name] = grader.total_failure(name), raised > 0
        elif episodes:
            found[ENV] = _every_episode_failed(self._culprit, episodes), True
        for name in self._failing_since.keys() - found.keys():
            del self._failing_since[name]
        return {name: found[name] for name in found if not grader.has_error_score(name)}


def require_replies(groups: Sequence[Group], step: int, culprit: str) -> None:
    """Refuse a first evaluation in which the environment or agent never let the policy reply."""
    episodes = [episode for group in groups for episode in group.episodes]
    if step == 0 and episodes and all(e.failure and not any(e.mask) for e in episodes):
        raise InputError(_every_episode_failed(culprit, episodes))


def require_agent_reward(groups: Sequence[Group], grader: Grader) -> None:
    """Refuse an agent, or a class written for TRL, that gave no reward when nothing else does."""
    weighted = [name for name, weight in grader.weights.items() if weight]
    done = [e for group in groups for e in group.episodes if e.turns and e.turns[-1].done]
    if weighted == [ENV] and done and all(episode.env_reward is None for episode in done):
        if done[0].trl:
            raise InputError(
                "env: no get_reward scored any episode, and rewards has nothing else to score "
                "them. Give the class a get_reward, or name a reward that takes `environments`."
            )
        raise InputError(
            "agent: it returned None for every episode, and rewards has nothing else to score "
            "them. Return the episode's reward, or name one, as in rewards=number. To learn from "
            'a teacher alone, set rewards = [{ name = "env", weight = 0 }].'
        )


def _every_episode_failed(culprit: str, episodes: Sequence[Episode]) -> str:
    return (
        f"The {culprit} failed in every episode ({len(episodes):,} of them). The first: "
        f"{episodes[0].failure}"
    )


def rollout_metrics(groups: Sequence[Group], reward_names: Iterable[str]) -> Metrics:
    """Reward, length and entropy metrics of the sampled episodes, without reference responses."""
    episodes = [episode for group in groups for episode in group.episodes if not episode.injected]
    replied = [episode for episode in episodes if any(episode.mask)]
    lengths = [sum(episode.mask) for episode in replied]
    metrics: Metrics = {
        "reward": mean(episode.reward for episode in episodes),
        "reward_std": _std(episode.reward for episode in episodes),
    }
    for name in reward_names:
        scores = [episode.rewards.get(name) for episode in episodes]
        metrics |= {f"rewards/{name}/mean": mean(scores), f"rewards/{name}/std": _std(scores)}
    entropies = [episode.entropy for episode in episodes if episode.entropy is not None]
    entropy = sum(float(each.sum()) for each in entropies)
    return metrics | {
        "unscored": sum(episode.reward is None for episode in episodes),
        "truncated": mean(episode.finish == "length" for episode in replied),
        "entropy": entropy / sum(map(len, entropies)) if entropies else None,
        "length/mean": mean(lengths),
        "length/max": max(lengths, default=None),
        "tokens/sampled": sum(sum(episode.mask) for episode in episodes),
    }


def turn_metrics(groups: Sequence[Group]) -> Metrics:
    """An environment's or agent's metrics. Only the failures count reference responses."""
    episodes = [episode for group in groups for episode in group.episodes]
    played = [episode.turns for episode in episodes if not (episode.injected or episode.failure)]
    kinds = [episode.failure.partition(": ")[0] for episode in episodes if episode.failure]
    timeouts = sum(kind.endswith(TIMED_OUT) for kind in kinds)
    return {
        "turns/mean": mean(map(len, played)),
        "turns/max": max(map(len, played), default=None),
        "turns/truncated": mean(turn.finish == "length" for turns in played for turn in turns),
        "env/unfinished": mean(not turns[-1].done for turns in played),
        "env/failures": len(kinds) - timeouts,
        "env/timeouts": timeouts,
    }


def failure_metrics(groups: Sequence[Group], reward_names: Iterable[str]) -> Metrics:
    """Counts of failed episodes, reference responses included."""
    episodes = [episode for group in groups for episode in group.episodes]
    metrics: Metrics = {"failed": sum(episode.failed for episode in episodes)}
    for name in reward_names:
        raised, late = count_failures(episodes, name)
        metrics |= {f"rewards/{name}/failures": raised, f"rewards/{name}/timeouts": late}
    return metrics


def _std(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None
