"""Give failed episodes their scores, and sum each episode's scores into its reward."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import chain, cycle, islice
from typing import Literal

from covey.errors import InputError
from covey.rewards.function import TIME_OUT, Failure, Result
from covey.types import Episode, Example, Group

# Find the episodes that make a batch reward function fail, and score the other episodes.


Member = tuple[Example, Episode]
Graded = tuple[Sequence[Member], Result | Failure]
"""Some episodes, and the outcome of the call that decides their scores."""
BatchCall = Callable[[Sequence[Member], bool], Awaitable[Result | Failure]]
"""Calls the function on some episodes. True shortens the time limit, to look for a hang."""

_PARTS = 8
"""A batch that fails is cut into at most this many."""
_LARGEST_PADDED = 64


def members(groups: Sequence[Group]) -> list[Member]:
    """The episodes that rewards see: all but those that their environment broke off."""
    return [(g.example, episode) for g in groups for episode in g.episodes if not episode.failure]


async def narrow(call: BatchCall, groups: Sequence[Group], failure: Failure) -> list[Graded]:
    """Grade the groups of a batch that has failed. Each episode is in exactly one outcome."""
    groups = [group for group in groups if members([group])]
    if len(groups) == 1 or all(len(group.episodes) == 1 for group in groups):
        # With no groups to compare within, a function may compare across the whole batch.
        size = sum(len(group.episodes) for group in groups)
        return await _narrow_group(call, members(groups), size, failure)

    async def grade(part: Sequence[Group]) -> list[Graded]:
        reply = await call(members(part), failure.kind == TIME_OUT)
        if isinstance(reply, Failure):
            return await narrow(call, part, reply)
        return [(members(part), reply)]

    parts = (groups[part] for part in _cuts(len(groups)))
    return list(chain.from_iterable(await asyncio.gather(*map(grade, parts))))


async def _narrow_group(
    call: BatchCall, group: Sequence[Member], size: int, failure: Failure
) -> list[Graded]:
    """Fail a group's culprits, and score its other episodes in one call together.

    A function that takes only whole groups gets copies of its episodes, up to the group's `size`.
    """

    async def exact(some: Sequence[Member], brief: bool) -> Result | Failure:
        try:
            return await call(some, brief)
        except InputError:  # The wrong number of scores, for what is only part of a group.
            return failure

    async def padded(some: Sequence[Member], brief: bool) -> Result | Failure:
        reply = await exact(list(islice(cycle(some), size)), brief)
        if isinstance(reply, Failure):
            return reply
        return Result(reply.scores[: len(some)], reply.logged)

    if size == 1:
        return [(group, failure)]
    culprits = await _culprits(exact, group, failure)
    all_hang = all(reply.kind == TIME_OUT for _, reply in culprits)
    needs_padding = len(culprits) == len(group) and not all_hang and size <= _LARGEST_PADDED
    if needs_padding:
        culprits = await _culprits(padded, group, failure)
    failed = {id(episode) for (_, episode), _ in culprits}
    graded: list[Graded] = [([member], reply) for member, reply in culprits]
    if others := [member for member in group if id(member[1]) not in failed]:
        graded.append((others, await (padded if needs_padding else exact)(others, False)))
    return graded


async def _culprits(
    call: BatchCall, suspects: Sequence[Member], failure: Failure
) -> list[tuple[Member, Failure]]:
    """The suspects that fail with no other episode in the call."""

    async def search(part: Sequence[Member]) -> list[tuple[Member, Failure]]:
        reply = await call(part, failure.kind == TIME_OUT)
        if isinstance(reply, Result):
            return []
        return [(part[0], reply)] if len(part) == 1 else await _culprits(call, part, reply)

    parts = (suspects[part] for part in _cuts(len(suspects)))
    return list(chain.from_iterable(await asyncio.gather(*map(search, parts))))


def _cuts(length: int) -> list[slice]:
    size = math.ceil(length / _PARTS)
    return [slice(start, start + size) for start in range(0, length, size)]


# Give failed episodes their scores, and sum each episode's scores into its reward.


OnError = float | Literal["skip"] | None

ENV = "env"
"""The reward that is the sum of an environment's turns."""
HELD_UP = "held up"
"""The kind of failure that another episode caused. Such an episode is always skipped."""


def worst(scores: Iterable[float], weight: float) -> float:
    """The lowest of 0 and the scores, or the highest if the reward's weight is negative."""
    return (max if weight < 0 else min)([0.0, *scores])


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
                episode.rewards[name] = _broken_off(episode, name, weight, default, on_error)
            elif name in episode.errors:
                episode.rewards[name] = _chosen(on_error[name], default)
    for episode in episodes:
        if episode.failure:
            episode.skipped = _skips_broken_off(episode, on_error)
        else:
            # Without the failed term, a crash could score above the answers that were penalised.
            episode.skipped = any(on_error[n] == "skip" and weights[n] for n in episode.errors)
        episode.reward = None if episode.skipped else _total(episode.rewards, weights)


def count_failures(episodes: Iterable[Episode], name: str) -> tuple[int, int]:
    """For how many episodes a reward raised or crashed, and for how many it ran out of time."""
    errors = [episode.errors[name] for episode in episodes if name in episode.errors]
    timeouts = sum(error.startswith(TIME_OUT) for error in errors)
    return len(errors) - timeouts, timeouts


def advice(name: str) -> str:
    """What to do about a reward, or the environment, that fails for every episode."""
    entry = "the `env` entry of rewards" if name == ENV else "the reward"
    return f"Mend it; or if the replies are at fault, give {entry} a score for that: on_error = 0."


def _broken_off(
    episode: Episode, name: str, weight: float, default: float, on_error: Mapping[str, OnError]
) -> float | None:
    """One reward's score for an episode whose environment or tool failed."""
    if _skips_broken_off(episode, on_error):
        return None
    if name != ENV:
        return default
    # Breaking off must not cancel the penalties that the episode had already earned.
    earned = sum(turn.reward for turn in episode.turns)
    return _chosen(on_error[ENV], worst([default, earned], weight))


def _skips_broken_off(episode: Episode, on_error: Mapping[str, OnError]) -> bool:
    return on_error.get(ENV) == "skip" or str(episode.failure).startswith(HELD_UP)


def _chosen(on_error: OnError, default: float) -> float | None:
    if on_error == "skip":
        return None
    return default if on_error is None else on_error


def _total(scores: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    terms = [
        weight * score
        for name, weight in weights.items()
        if weight and (score := scores[name]) is not None
    ]
    if not math.isfinite(total := sum(terms)):
        raise InputError(f"The weighted sum of {scores} overflows. Scale the rewards down.")
    return total if terms else None
