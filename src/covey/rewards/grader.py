"""Grade episodes with every reward, and combine the scores into each episode's reward."""

from __future__ import annotations

import asyncio
import logging
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import fmean
from typing import TYPE_CHECKING, Self

from covey.errors import InputError
from covey.rewards import arguments, worker
from covey.rewards.failures import ENV, Graded, Member, OnError, gradable, isolate_failures, settle
from covey.rewards.function import Failure, Result, RewardCall
from covey.rewards.registry import GroupCalls, ResolvedReward, find
from covey.rewards.runner import Runner, Started
from covey.runtime.credentials import masked
from covey.runtime.notices import WarnOnce
from covey.types import Example, Group

if TYPE_CHECKING:
    from covey.config.sections import RewardSettings

_LONGEST_ERROR = 300

_logger = logging.getLogger("covey")


class Grader:
    """Runs all the rewards of a run. Their workers start at once, and stop on `close` or exit."""

    def __init__(
        self, rewards: Sequence[RewardSettings], *, timeout: float = 60, max_tokens: int = 256
    ) -> None:
        if worker.loading:
            raise InputError("importing it starts a run. Put that under a `__main__` guard")
        self.weights: dict[str, float] = {}
        """Each reward's weight, by name. A repeated name gets a number: `judge`, `judge_2`."""
        self.metrics: dict[str, float] = {}
        """The mean of each value that the rewards logged, in the last `grade`."""
        self.has_worked: set[str] = set()
        """The rewards with a call that succeeded, and `env` once an episode has finished."""
        self._on_error: dict[str, OnError] = {}
        self._latest_failure: dict[str, Failure] = {}
        self._max_tokens = max_tokens
        self._runners: dict[str, Runner] = {}
        self._columns: dict[str, None] = {}
        self._warn_once = WarnOnce()
        # Keyed by `_call_key`. Holding the episodes too keeps their ids from being reused.
        self._started: dict[Hashable, tuple[Started, Sequence[Member]]] = {}
        for reward in rewards:
            resolved = _with_settings(
                find(reward.name, reward.options, max_tokens), reward, timeout
            )
            name = _unique_name(resolved.name, self.weights)
            self.weights[name] = reward.weight
            self._on_error[name] = reward.on_error
            elastic = reward.concurrency is None
            self._runners[name] = Runner(replace(resolved, name=name), elastic=elastic)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse data that a reward cannot work on, without calling the user's functions."""
        columns = {name: None for example in examples for name in arguments.row_values(example)}
        place = next((example.source or example.id for example in examples), "the data")
        for runner in self._runners.values():
            if runner.reward.check:
                runner.reward.check(examples)
            runner.signature.check(columns, place)
            runner.ready()
        # So that a batch gets every column, even one that none of its logged rows has.
        self._columns |= columns

    def asking_for(self, parameter: str) -> list[str]:
        """The names of the rewards that have this parameter."""
        runners = self._runners.items()
        return [name for name, each in runners if parameter in each.signature.parameters.names]

    def start(self, group: Group, *, held_out: bool = False) -> None:
        """Start grading a group in the workers, without waiting. `grade` collects the scores."""
        if not any(runner.signature.takes_environments for runner in self._runners.values()):
            release_environments([group])
        for name, runner in self._runners.items():
            if not (_takes_whole_batch(runner) or runner.reward.in_process):
                for members, call in self._calls(runner, group, held_out):
                    self._started[_call_key(name, members)] = runner.start(call), members

    async def grade(
        self, groups: Sequence[Group], *, step: int = 0, steps: int = 0, held_out: bool = False
    ) -> None:
        """Fill in each episode's `rewards`, `errors` and `reward`, after `step` of `steps`.

        `held_out` says that the groups are an evaluation's, whose scores are compared across steps.
        """
        for group in groups:
            for episode in group.episodes:
                episode.rewards, episode.errors = dict.fromkeys(self.weights), {}
        self.metrics = {}
        if gradable(groups):
            self.has_worked.add(ENV)
            runs = (self._run(name, groups, step, steps, held_out) for name in self._runners)
            by_reward = await asyncio.gather(*runs)
            self.metrics = _mean_logged([outcome for graded in by_reward for _, outcome in graded])
            for name, graded in zip(self._runners, by_reward, strict=True):
                self._record(name, graded)
        self.settle(groups)

    def settle(self, groups: Sequence[Group]) -> None:
        """Score the failures and set each `reward`, over the groups of one or more `grade`s."""
        episodes = [episode for group in groups for episode in group.episodes]
        settle(episodes, self.weights, self._on_error)

    def has_error_score(self, name: str) -> bool:
        """Whether the reward's `on_error` is a number, which says that failures are expected."""
        return self._on_error.get(name) not in (None, "skip")

    def total_failure(self, name: str) -> str:
        """The message, with its traceback, for a reward that has failed for every episode."""
        details = masked(self._latest_failure[name].details).rstrip()
        return f"The reward {name!r} failed for every episode.\n{details}"

    def _calls(self, runner: Runner, group: Group, held_out: bool) -> GroupCalls:
        """The calls that grade a group: one for each episode, unless the reward makes its own."""
        members = gradable([group])
        if members and runner.reward.group_calls:
            return runner.reward.group_calls(members, held_out)
        values = partial(arguments.for_episode, runner.signature, max_tokens=self._max_tokens)
        return [([member], RewardCall(values(*member))) for member in members]

    async def _run(
        self, name: str, groups: Sequence[Group], step: int, steps: int, held_out: bool
    ) -> list[Graded]:
        """Call one reward on the groups' episodes. A batch that fails is tried again in parts."""
        runner, members = self._runners[name], gradable(groups)
        if not _takes_whole_batch(runner):
            calls = [each for group in groups for each in self._calls(runner, group, held_out)]
            started = [self._started.pop(_call_key(name, some), (None, ()))[0] for some, _ in calls]
            outcomes = await runner.run([call for _, call in calls], started)
            return [(some, outcome) for (some, _), outcome in zip(calls, outcomes, strict=True)]

        async def call(some: Sequence[Member], short_timeout: bool) -> Result | Failure:
            values = arguments.for_batch(runner.signature, some, self._columns, step, steps)
            is_live = runner.signature.takes_environments and any(e.trl for _, e in some)
            [outcome] = await runner.run(
                [RewardCall(values, len(some), is_live)], [None], brief=short_timeout
            )
            return outcome

        if isinstance(first := await call(members, False), Result):
            return [(members, first)]
        graded = await isolate_failures(call, groups, first)
        if all(isinstance(outcome, Result) for _, outcome in graded):
            self._warn_once(
                (name, f"split after {first.kind}"),
                f"The reward {name!r} failed for a batch of {len(members)} episodes, but not when "
                "called again on its groups. A score that depends on other groups will differ "
                f"whenever that recurs.\n{masked(first.details)}",
            )
        return graded

    def _record(self, name: str, graded: Sequence[Graded]) -> None:
        """Write one reward's scores and errors into the episodes, and report its failures."""
        failures: list[Failure] = []
        scores: list[float | None] = []
        for some, outcome in graded:
            if isinstance(outcome, Failure):
                failures += [outcome] * len(some)
                for _, episode in some:
                    episode.errors[name] = _one_line(outcome)
            else:
                self.has_worked.add(name)
                scores += outcome.scores
                for (_, episode), score in zip(some, outcome.scores, strict=True):
                    episode.rewards[name] = score
        if failures:
            self._latest_failure[name] = failures[0]
            self._report(name, failures, len(failures) + len(scores))
        elif name != ENV and all(score is None for score in scores):  # An agent may return None.
            self._warn_once(
                (name, "no scores"),
                f"The reward {name!r} returned None or NaN for all {len(scores)} episodes, so it "
                "scored none of them. If it should apply to them, check that it has a `return`.",
            )

    def _report(self, name: str, failures: Sequence[Failure], episodes: int) -> None:
        """Warn with a traceback of each new kind of failure, and briefly of a total failure."""
        if (on_error := self._on_error[name]) is None:
            effect = "They get its worst score, since it has no on_error"
        else:
            effect = "They are skipped" if on_error == "skip" else f"They score {on_error:g}"
        shown = self._warn_once.has_shown
        new = {f.kind: f for f in reversed(failures) if not shown((name, f.kind))}
        for failure in new.values():
            self._warn_once(
                (name, failure.kind),
                f"The reward {name!r} failed for {len(failures)} of {episodes} episodes. {effect}. "
                f"From now on its {failure.kind} is only counted.\n{masked(failure.details)}",
            )
        if not new and len(failures) == episodes:
            _logger.warning("The reward %r failed for all %d episodes.", name, episodes)


def _takes_whole_batch(runner: Runner) -> bool:
    return runner.signature.batched and runner.reward.group_calls is None


def _call_key(name: str, members: Sequence[Member]) -> Hashable:
    return name, *(id(episode) for _, episode in members)


def release_environments(groups: Sequence[Group]) -> None:
    """Let the instances of an environment written for TRL play again, after their last grading."""
    for group in groups:
        for episode in group.episodes:
            if episode.trl:
                episode.trl.release()


def _one_line(failure: Failure) -> str:
    """The kind of failure and its cause: for an exception, the traceback's line that names it."""
    lines = masked(failure.details).strip().splitlines()
    named = [line for line in lines if line.partition(":")[0].split(".")[-1] == failure.kind]
    return (named[-1] if named else f"{failure.kind}: {' '.join(lines[-1:])}")[:_LONGEST_ERROR]


def _with_settings(
    resolved: ResolvedReward, settings: RewardSettings, timeout: float
) -> ResolvedReward:
    """Override a reward's defaults with the values that its entry in `rewards` sets."""
    given = {key: getattr(settings, key) for key in ("in_process", "concurrency")}
    return replace(
        resolved,
        name=settings.label or resolved.name,
        timeout=settings.timeout or min(resolved.timeout, timeout),
        **{key: value for key, value in given.items() if value is not None},
    )


def _mean_logged(outcomes: Sequence[Result | Failure]) -> dict[str, float]:
    """The mean of each metric that the calls logged."""
    values = defaultdict(list)
    for outcome in outcomes:
        if isinstance(outcome, Result):
            for name, value in outcome.logged:
                values[name].append(value)
    return {name: fmean(logged) for name, logged in values.items()}


def _unique_name(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}_{number}" for number in count(2))
    return next(other for other in numbered if other not in taken) if name in taken else name
