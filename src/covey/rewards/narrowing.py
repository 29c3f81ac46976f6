"""Find the episodes that make a batch reward function fail, and score the other episodes."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain, cycle, islice

from covey.errors import InputError
from covey.rewards.function import TIME_OUT, Failure, Result
from covey.types import Episode, Example, Group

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
