"""Wait for a call of the agent, and decide when it hangs, or is stuck behind another that does."""

import asyncio
from enum import Enum, auto
from typing import Any

from covey.agents.session import Session
from covey.envs.calls import ThreadedCall
from covey.runtime.notices import warn

_SLICES = 20
"""The time limit is cut into slices, so that time when this loop was blocked counts for little."""
_NOTICE_SECONDS = 30


class Ending(Enum):
    FINISHED = auto()
    TIMED_OUT = auto()
    RETRYING = auto()
    """The agent keeps sending requests that are refused."""
    HELD_UP = auto()
    """Another episode's code blocks the shared event loop, and could not be interrupted."""


async def watch(call: ThreadedCall, session: Session, timeout: float) -> Ending:
    """Wait until the call ends, retries in vain or has used `timeout` seconds, or sampling fails.

    Time does not count while a request is pending, or while other code blocks the call's loop.
    """
    outcome, seconds = asyncio.wrap_future(call.outcome), timeout / _SLICES
    exhausted = asyncio.wrap_future(session.retries.exhausted)
    waits: list[asyncio.Future[Any]] = [outcome, exhausted, session.sampler_error]
    used, blocked_slices, last_blocker = 0.0, 0, None
    try:
        while used < timeout:
            idle_before = session.idle_seconds
            done, _ = await asyncio.wait(
                waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if done:
                return Ending.RETRYING if done == {exhausted} else Ending.FINISHED
            blocker = await call.blocker()
            blocked_slices = blocked_slices + 1 if blocker and blocker is last_blocker else 0
            last_blocker = blocker
            if blocker is None:
                used += min(session.idle_seconds - idle_before, seconds)
            elif blocked_slices == _SLICES and not await call.unblock(blocker):
                return Ending.HELD_UP
            if _NOTICE_SECONDS <= used < timeout:
                warn(
                    "slow agent",
                    f"Waiting for the agent, which has spent {used:.0f} s of an episode outside "
                    f"its requests. The limit, agent.timeout, is {timeout:g} s.",
                )
        if outcome.done():
            return Ending.FINISHED
        if task := call.own_running_task():
            await call.unblock(task)
        return Ending.TIMED_OUT
    finally:
        outcome.cancel()  # A late answer must not reach an event loop that has closed.
        exhausted.cancel()
