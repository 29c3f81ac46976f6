"""Handle failed rewards and environments: find the episodes at fault, and give them a score.

`settle` scores failures as `on_error` says, and sums each episode's scores into its reward.
`isolate_failures` finds which episodes make a batch function fail, so that the others keep real
scores.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import chain, cycle, islice
from typing import Literal

from covey.errors import InputError
from covey.rewards.function import TIME_OUT, Failure, Result
from covey.types import Episode, Example, Group

OnError = float | Literal["skip"] | None
"""What a failure scores: this number, nothing, or by default the step's `worst` score."""
Member = tuple[Example, Episode]
"""An episode with its example."""
Graded = tuple[Sequence[Member], Result | Failure]
"""Some episodes, and the outcome of the call that decides their scores."""
BatchCall = Callable[[Sequence[Member], bool], Awaitable[Result | Failure]]
"""Calls a batch function on some episodes. True shortens the time limit, to look for a hang."""

ENV = "env"
"""The name of the reward that is the sum of an environment's per-turn rewards, or an agent's."""
HELD_UP = "held up"
"""The kind of failure that another episode caused. Such an episode is always skipped."""
_PARTS = 8
"""A batch that fails is split into at most this many parts."""
_LARGEST_PADDED = 64
"""The largest group that is tried again with copies, for a function that needs whole groups."""


def settle(
    episodes: Sequence[Episode], weights: Mapping[str, float], on_error: Mapping[str, OnError]
) -> None:
    """Score the failures among one step's or evaluation's episodes, and set every `reward`.

    Scores of failures are worked out afresh, so this can be repeated as a step gains episodes.
    """
    for name, weight in weights.items():
        known = (e.rewards[name] for e in episodes if not e.failure and name not in e.errors)
        default = worst((score for score in known if score is not None), weight)
        for episode in episodes:
            if episode.failure:
                episode.rewards[name] = _env_failure_score(episode, name, weight, default, on_error)
            elif name in episode.errors:
                episode.rewards[name] = _error_score(on_error[name], default)
            elif (
                name == ENV
                and episode.unfinished
                and episode.env_reward is None
                and not episode.trl
            ):
                # An agent that a limit cut off gave no reward. Running on must not escape the loss.
                episode.rewards[name] = default
    for episode in episodes:
        if episode.failure:
            episode.skipped = _skips_env_failure(episode, on_error)
        else:
            # Without the failed term, a crash could score above the answers that were penalised.
            episode.skipped = any(on_error[n] == "skip" and weights[n] for n in episode.errors)
        episode.reward = None if episode.skipped else _weighted_sum(episode.rewards, weights)


def worst(scores: Iterable[float], weight: float) -> float:
    """The default score of a failure: the lowest of 0 and the scores. Highest if `weight` < 0."""
    return (max if weight < 0 else min)([0.0, *scores])


def count_failures(episodes: Iterable[Episode], name: str) -> tuple[int, int]:
    """Count a reward's failed episodes, as (raised or crashed, timed out)."""
    errors = [episode.errors[name] for episode in episodes if name in episode.errors]
    timeouts = sum(error.startswith(TIME_OUT) for error in errors)
    return len(errors) - timeouts, timeouts


def advice(name: str) -> str:
    """The fix to suggest when a reward, or the environment, fails for every episode."""
    entry = "the `env` entry of rewards" if name == ENV else "the reward"
    return f"Mend it; or if the replies are at fault, give {entry} a score for that: on_error = 0."


def _env_failure_score(
    episode: Episode, name: str, weight: float, default: float, on_error: Mapping[str, OnError]
) -> float | None:
    """One reward's score for an episode whose environment or tool failed."""
    if _skips_env_failure(episode, on_error):
        return None
    if name != ENV:
        return default
    # A failure must not cancel the penalties that the episode had already earned.
    earned = episode.env_reward or 0.0
    return _error_score(on_error[ENV], worst([default, earned], weight))


def _skips_env_failure(episode: Episode, on_error: Mapping[str, OnError]) -> bool:
    return on_error.get(ENV) == "skip" or str(episode.failure).startswith(HELD_UP)


def _error_score(on_error: OnError, default: float) -> float | None:
    if on_error == "skip":
        return None
    return default if on_error is None else on_error


def _weighted_sum(scores: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """The weighted sum of an episode's scores, or None if no reward with a weight scored it."""
    terms = [
        weight * score
        for name, weight in weights.items()
        if weight and (score := scores[name]) is not None
    ]
    if not math.isfinite(total := sum(terms)):
        raise InputError(f"The weighted sum of {scores} overflows. Scale the rewards down.")
    return total if terms else None


def gradable(groups: Sequence[Group]) -> list[Member]:
    """The episodes that rewards are called on: all but those whose environment failed."""
    return [(g.example, episode) for g in groups for episode in g.episodes if not episode.failure]


async def isolate_failures(
    call: BatchCall, groups: Sequence[Group], failure: Failure
) -> list[Graded]:
    """Grade a failed batch again in smaller parts. Each episode is in exactly one outcome."""
    groups = [group for group in groups if gradable([group])]
    if len(groups) == 1 or all(len(group.episodes) == 1 for group in groups):
        # With no groups to compare within, a function may compare across the whole batch.
        size = sum(len(group.episodes) for group in groups)
        return await _isolate_in_group(call, gradable(groups), size, failure)

    async def grade(part: Sequence[Group]) -> list[Graded]:
        outcome = await call(gradable(part), failure.kind == TIME_OUT)
        if isinstance(outcome, Failure):
            return await isolate_failures(call, part, outcome)
        return [(gradable(part), outcome)]

    parts = (groups[part] for part in _slices(len(groups)))
    return list(chain.from_iterable(await asyncio.gather(*map(grade, parts))))


async def _isolate_in_group(
    call: BatchCall, group: Sequence[Member], size: int, failure: Failure
) -> list[Graded]:
    """Find the episodes of a group that fail alone, and score the others together in one call.

    A function that takes only whole groups gets copies of the episodes, up to the group's `size`.
    """

    async def exact(some: Sequence[Member], short_timeout: bool) -> Result | Failure:
        try:
            return await call(some, short_timeout)
        except InputError:  # The wrong number of scores, for what is only part of a group.
            return failure

    async def padded(some: Sequence[Member], short_timeout: bool) -> Result | Failure:
        outcome = await exact(list(islice(cycle(some), size)), short_timeout)
        if isinstance(outcome, Failure):
            return outcome
        return Result(outcome.scores[: len(some)], outcome.logged)

    if size == 1:
        return [(group, failure)]
    failing = await _failing_alone(exact, group, failure)
    all_hang = all(outcome.kind == TIME_OUT for _, outcome in failing)
    needs_padding = len(failing) == len(group) and not all_hang and size <= _LARGEST_PADDED
    if needs_padding:
        failing = await _failing_alone(padded, group, failure)
    failed = {id(episode) for (_, episode), _ in failing}
    graded: list[Graded] = [([member], outcome) for member, outcome in failing]
    if others := [member for member in group if id(member[1]) not in failed]:
        graded.append((others, await (padded if needs_padding else exact)(others, False)))
    return graded


async def _failing_alone(
    call: BatchCall, suspects: Sequence[Member], failure: Failure
) -> list[tuple[Member, Failure]]:
    """The suspects that fail with no other episode in the call."""

    async def search(part: Sequence[Member]) -> list[tuple[Member, Failure]]:
        outcome = await call(part, failure.kind == TIME_OUT)
        if isinstance(outcome, Result):
            return []
        return [(part[0], outcome)] if len(part) == 1 else await _failing_alone(call, part, outcome)

    parts = (suspects[part] for part in _slices(len(suspects)))
    return list(chain.from_iterable(await asyncio.gather(*map(search, parts))))


def _slices(length: int) -> list[slice]:
    size = math.ceil(length / _PARTS)
    return [slice(start, start + size) for start in range(0, length, size)]
