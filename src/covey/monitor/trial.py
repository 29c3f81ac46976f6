"""The result of `covey check`: a trial step of each stage, with its findings and estimates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from covey.monitor.symptoms import Finding, StageInfo, StageStats, findings, refine_too_hard
from covey.replies import parts_of
from covey.rewards.failures import ENV, advice
from covey.runtime.terminal import one_line
from covey.types import Episode, Group, Metrics

_MANY, _NEARLY_ALL = 0.2, 0.9


class Segment(NamedTuple):
    """Consecutive tokens of an episode that are all trained on, or all given."""

    trained: bool
    tokens: int
    text: str


@dataclass(frozen=True)
class Trial:
    """One stage's trial step, which may have fewer prompts than a real step."""

    stage: StageInfo
    """The stage that was tried, with `rollout.prompts` set to the trial's size."""
    references: Sequence[Group]
    """Graded groups whose only episode is the row's reference response."""
    groups: Sequence[Group]
    metrics: Metrics
    branches: Sequence[Sequence[Segment]]
    """The segments of each branch of one episode. Empty if no episode has a token."""
    steps: int
    prompts: int
    """The number of prompts in a real step."""
    held_out: int
    """Completions to sample in all the stage's evaluations."""

    @property
    def step_seconds(self) -> float:
        """The estimated time of a real step."""
        sync = self.metrics["time/sync"]
        return float((self.metrics["time/step"] - sync) * self.prompts / len(self.groups) + sync)

    @property
    def evaluation_seconds(self) -> float | None:
        """The estimated time of all the stage's evaluations. None if the trial sampled nothing."""
        sampled = sum(not episode.injected for group in self.groups for episode in group.episodes)
        seconds = self.metrics["time/sample"] + self.metrics["time/reward"]
        return self.held_out * seconds / sampled if sampled else None

    def findings(self) -> list[Finding]:
        """The problems that the reference responses and the trial step show."""
        stats = StageStats(self.stage)
        stats.add(self.metrics | {"step": 0})
        wrong = [
            (parts_of(episode).content, group.example.answer)
            for group in self.groups
            if len({e.reward for e in group.episodes if not e.injected} - {None}) == 1
            for episode in group.episodes
            if episode.reward is not None and episode.reward <= 0.5 and not episode.failed
        ]
        found = [f for f in findings(stats) if not (f.key == "truncated" and self._can_be_brief)]
        if all(episode.failed for group in self.groups for episode in group.episodes):
            found = [f for f in found if not f.key.startswith(("too_hard", "constant/"))]
        explained = (self._with_failed_reply(refine_too_hard(finding, wrong)) for finding in found)
        return [*self._reference_findings(), *explained]

    def _with_failed_reply(self, finding: Finding) -> Finding:
        """Add a reply and its error to a finding about failures."""
        if not finding.key.startswith("fails/"):
            return finding
        name = finding.key.removeprefix("fails/").removeprefix("rewards/")
        episodes = [e for g in self.groups for e in g.episodes if name == ENV or not e.failure]
        errors = [(e, e.failure if name == ENV else e.errors.get(name)) for e in episodes]
        failed = [(episode, error) for episode, error in errors if error]
        episode, error = failed[0]
        when = f'On the reply "{one_line(episode.text, 200)}"' if any(episode.mask) else "At once"
        finding = replace(finding, evidence=f"{finding.evidence} {when}: {error}")
        if len(failed) < len(episodes):
            return finding
        return replace(
            finding,
            title=finding.title.replace("often fails", "fails for every episode"),
            fix=f"{advice(name)} Otherwise this can stop the run.",
        )

    @property
    def _overlong_count(self) -> int:
        """How many reference responses exceed `rollout.max_tokens`."""
        limit = self.stage.settings.rollout.max_tokens
        return sum(_longest_reply(group.episodes[0]) > limit for group in self.references)

    @property
    def _can_be_brief(self) -> bool:
        """Whether training can cure truncation: the references fit, and some replies end."""
        return (
            bool(self.references)
            and not self._overlong_count
            and self.metrics["truncated"] < _NEARLY_ALL
        )

    def _reference_findings(self) -> Iterator[Finding]:
        count, limit = len(self.references), self.stage.settings.rollout.max_tokens
        failed = [group for group in self.references if _earns_nothing(group.episodes[0])]
        if failed and len(failed) >= _MANY * count:
            example = failed[0].example
            response = one_line(str(example.response), 80)
            yield Finding(
                "references",
                "The reward gives nothing to the data's own responses",
                f"{len(failed)} of {count} reference responses scored 0, failed or were unscored. "
                f'The first is {example.source or example.id}: "{response}".',
                "Check that rewards can read their form, and that data.columns names the right "
                "answer and response.",
            )
        if 2 * self._overlong_count > count:
            yield Finding(
                "long_references",
                "A right answer may not fit",
                f"{self._overlong_count} of {count} reference responses are longer than the limit.",
                f"Raise rollout.max_tokens ({limit}).",
            )


def _earns_nothing(episode: Episode) -> bool:
    return episode.failed or not episode.reward


def _longest_reply(episode: Episode) -> int:
    return max((turn.sampled for turn in episode.turns), default=sum(episode.mask))


@dataclass(frozen=True)
class CheckResult:
    """Everything that `covey check` prints."""

    summary: Mapping[str, str]
    """The summary that training shows when it starts."""
    trials: Sequence[Trial]
    peak_memory: Mapping[str, int]
    """Bytes that this process took, by device."""
    budget: int | None
    """Bytes that the engine fits its batches to."""
    refusal: Finding | None
    """Why `out` cannot be used."""

    def figures(self) -> dict[str, Any]:
        """The result as plain data, with sizes in bytes."""
        trials = [
            {
                "metrics": trial.metrics,
                "steps": trial.steps,
                "step_seconds": trial.step_seconds,
                "findings": [asdict(finding) for finding in trial.findings()],
            }
            for trial in self.trials
        ]
        return {
            "summary": dict(self.summary),
            "trials": trials,
            "peak_memory": dict(self.peak_memory),
            "folder": asdict(self.refusal) if self.refusal else None,
        }
