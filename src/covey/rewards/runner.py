"""Run one reward's calls: in its pool of workers, or else in this process."""

import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, lru_cache
from time import monotonic

from covey.rewards.arguments import RewardSignature
from covey.rewards.function import Failure, Result, RewardCall, RewardFunction
from covey.rewards.pickling import UnsendableError, pack, pack_function
from covey.rewards.pool import Capacity, Pool, usual_workers
from covey.rewards.registry import ResolvedReward
from covey.rewards.symbolic import Math
from covey.rewards.worker import Setup
from covey.runtime.notices import CallMonitor

Started = Future[Result | Failure] | None

_ASYNC_CALLS = 64


class Runner:
    def __init__(self, reward: ResolvedReward, *, elastic: bool) -> None:
        """If `elastic`, spare workers may stand in for those whose calls hang."""
        self.reward = reward
        self.signature = RewardSignature(reward.name, reward.target, reward.options)
        self._concurrency = reward.concurrency or self._usual_concurrency()
        self._elastic = elastic
        self._monitor = CallMonitor(f"the reward {reward.name!r}", reward.timeout)
        # A semaphore belongs to one event loop.
        self._room = lru_cache(1)(lambda loop, size: asyncio.Semaphore(size))
        self._pool: Pool | None = None
        if not reward.in_process:
            self._open_pool()

    def ready(self) -> None:
        """Raise now if a user's class cannot be built. For anything else this does not wait."""
        if self._pool and self.signature.is_class and self.reward.target is not Math:
            try:
                self._pool.ready()
            except UnsendableError as error:
                self._fall_back(error)
        if self._pool is None:
            _ = self._function

    def start(self, call: RewardCall, *, brief: bool = False) -> Started:
        """None unless a worker has it."""
        if self._pool is None:
            return None
        try:
            packed = pack(replace(call, values=self.signature.wanted(call.values)))
            return self._pool.submit(packed, brief=brief)
        except UnsendableError as error:
            self._fall_back(error)
            return None

    async def run(
        self, calls: Sequence[RewardCall], started: Sequence[Started], *, brief: bool = False
    ) -> list[Result | Failure]:
        """`started` holds what `start` returned for each call, or None if it has not been made.

        `brief` calls are looking for a hang, and get a shorter time limit in a worker.
        """
        futures = [
            future or self.start(call, brief=brief)
            for call, future in zip(calls, started, strict=True)
        ]
        try:
            if self._pool is not None:
                return [await asyncio.wrap_future(future) for future in futures if future]
        except UnsendableError as error:
            self._fall_back(error)
        finally:
            for future in filter(None, futures):
                future.cancel()
        return await self._run_here(calls)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    async def _run_here(self, calls: Sequence[RewardCall]) -> list[Result | Failure]:
        if not self.signature.is_async:
            return [await self._function(call) for call in calls]
        room = self._room(asyncio.get_running_loop(), self._concurrency)

        async def in_turn(call: RewardCall) -> Result | Failure:
            async with room:
                start = monotonic()
                with self._monitor.watching():
                    reply = await self._function(call)
                if isinstance(reply, Result):
                    self._monitor.record(monotonic() - start)
                return reply

        return await asyncio.gather(*map(in_turn, calls))

    @cached_property
    def _function(self) -> RewardFunction:
        reward = self.reward
        return RewardFunction(reward.name, reward.target, reward.options, reward.timeout)

    def _usual_concurrency(self) -> int:
        if self.signature.is_async:
            return _ASYNC_CALLS
        # One worker, so that a class is built once and a batch function keeps its state.
        return 1 if self.signature.is_class or self.signature.batched else usual_workers()

    def _open_pool(self) -> None:
        reward = self.reward
        try:
            if os.name != "posix":
                raise UnsendableError("workers need Linux or macOS")
            function, options = (
                pack_function(reward.target, reward.spec),
                pack(dict(reward.options)),
            )
        except UnsendableError as error:
            self._fall_back(error)
            return
        setup = Setup(reward.name, function, options, reward.timeout, list(sys.argv))
        capacity = Capacity(
            self._concurrency, self.signature.is_async, self._elastic, self.signature.is_class
        )
        self._pool = Pool(setup, capacity, self._monitor)

    def _fall_back(self, reason: UnsendableError) -> None:
        self.close()
        self._pool = None
        logging.getLogger("covey").warning(
            "The reward %r cannot be sent to a worker (%s). It runs in this process, where it "
            "cannot be killed at the time limit. Name it as file.py:name to have it load in a "
            "worker, or set its `in_process` to true.",
            *(self.reward.name, reason),
        )
