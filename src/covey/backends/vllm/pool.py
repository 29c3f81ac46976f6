"""Share work among servers, do it again when one fails, and bring that one back."""

import asyncio
import logging
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from covey.backends.vllm.launch import Process
from covey.backends.vllm.server import Fault, Server, Timeout
from covey.errors import InputError, RunError
from covey.runtime import signals
from covey.runtime.event_loop import POLL_SECONDS

T = TypeVar("T")
Work = Callable[[Server], Awaitable[T]]

FIRST_DELAY = 0.25
"""Seconds before a server that failed is tried again. It doubles with each further failure."""
_DOUBLINGS = 7
_ATTEMPTS = 6
"""At one piece of work."""
_MISSES, _MISSES_AT_START, _MISSES_BEFORE_RESTART = 8, 5, 4
"""Tries in a row at bringing a server back, before nobody waits for it any more."""
_MISSES_PER_SILENCE = 4
"""A try that hangs has cost a whole time-out, and what hangs seldom recovers by itself."""
_IN_FLIGHT = 256
"""For each server. vLLM batches about as many, and the rest would only use up their time-out."""
_LOYALTY = 8
"""How many more requests the server that has a prompt in its cache may be given than another."""


@dataclass(eq=False)
class Member:
    server: Server
    process: Process | None = None
    ready: bool = False
    load: int = 0
    problem: Exception | None = None
    failures: int = 0
    """Since its last good reply."""
    hopeless: bool = False
    has_worked: bool = False
    mending: asyncio.Task[None] | None = None


class Pool:
    """It has a thread and an event loop of its own, so any thread and any loop may call it."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self.retries = 0
        self._preparation: Work[None] | None = None
        self._changed = asyncio.Event()
        self._slots = asyncio.Semaphore(_IN_FLIGHT * len(members))
        _allow_connections(_IN_FLIGHT * len(members))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True)
        self._thread.start()

    def prepare(self, preparation: Work[None]) -> None:
        """No server works again until this has been done to it, now and after each failure."""
        done = asyncio.run_coroutine_threadsafe(self._prepare(preparation), self._loop)
        # It may take minutes, and no signal interrupts the thread that samples ahead.
        while not futures.wait([done], POLL_SECONDS).done:
            signals.check()
        done.result()

    async def run(self, work: Work[T], affinity: int = 0) -> T:
        """Work of equal `affinity` goes to one server, while that is not much the busiest."""
        done = asyncio.run_coroutine_threadsafe(self._run(work, affinity), self._loop)
        return await asyncio.wrap_future(done)

    def everywhere(self, work: Work[T], seconds: float | None = None) -> dict[str, T]:
        """Once on each server that is ready. The results of those where it succeeds, by name."""

        async def attempt(server: Server) -> dict[str, T]:
            with suppress(Fault, TimeoutError):
                return {server.name: await asyncio.wait_for(work(server), seconds)}
            return {}

        async def on_each() -> list[dict[str, T]]:
            return await asyncio.gather(*(attempt(m.server) for m in self.members if m.ready))

        return {name: result for own in self._wait(on_each()) for name, result in own.items()}

    def close(self) -> None:
        self._wait(self._wind_up())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _prepare(self, preparation: Work[None]) -> None:
        first, self._preparation = self._preparation is None, preparation
        for member in self.members:
            self._take_out(member)
        while not all(member.ready or member.problem for member in self.members):
            await self._changed.wait()
        for member in self.members if first else ():
            if member.problem and not isinstance(member.problem, Fault):
                raise member.problem
        await self._ready()

    async def _run(self, work: Work[T], affinity: int) -> T:
        failed: list[Member] = []
        async with self._slots:
            while True:
                ready = await self._ready()
                choices = [member for member in ready if member not in failed] or ready
                home = choices[affinity % len(choices)]
                member = min(choices, key=lambda each: each.load - _LOYALTY * (each is home))
                member.load += 1
                try:
                    result = await work(member.server)
                except Fault as fault:
                    failed.append(member)
                    if member.ready:
                        self._note(member, fault)
                        self._take_out(member)
                    if len(failed) == _ATTEMPTS:
                        raise RunError(
                            f"A request to vLLM failed {_ATTEMPTS} times, last at "
                            f"{member.server.name}: {fault}. See that server's log, then resume."
                        ) from None
                    self.retries += 1
                else:
                    member.failures = 0
                    return result
                finally:
                    member.load -= 1

    async def _ready(self) -> list[Member]:
        while not (ready := [member for member in self.members if member.ready]):
            if all(member.hopeless for member in self.members):
                causes = "".join(f"\n  {m.server.name}: {m.problem}" for m in self.members)
                if any(member.has_worked for member in self.members):
                    raise RunError(f"No vLLM server works any more. Restart, and resume.{causes}")
                raise InputError(f"No vLLM server answers. Check that it is up, and where.{causes}")
            await self._changed.wait()
        return ready

    def _take_out(self, member: Member) -> None:
        member.ready = False
        if member.mending is None or member.mending.done():
            member.mending = asyncio.create_task(self._mend(member))

    async def _mend(self, member: Member) -> None:
        """Goes on in the background for as long as another try could help."""
        misses, restarted = 0, False
        while not member.ready:
            if member.problem:
                await asyncio.sleep(FIRST_DELAY * 2 ** min(member.failures - 1, _DOUBLINGS))
            preparation = None
            try:
                if member.process:
                    stuck = misses >= _MISSES_BEFORE_RESTART and not restarted
                    restarted |= stuck
                    await member.process.ensure(stuck=stuck)
                preparation = self._preparation
                assert preparation is not None
                await preparation(member.server)
            except Fault as fault:
                misses += _MISSES_PER_SILENCE if isinstance(fault, Timeout) else 1
                self._note(member, fault)
                member.hopeless = misses >= (_MISSES if member.has_worked else _MISSES_AT_START)
            except Exception as error:
                if preparation and preparation is not self._preparation:
                    continue  # It was overtaken, and its files may be gone.
                self._note(member, error)
                member.hopeless = True
                return
            else:
                member.ready = preparation is self._preparation
                member.problem, member.hopeless, member.has_worked = None, False, True
            finally:
                self._changed.set()
                self._changed.clear()

    def _note(self, member: Member, problem: Exception) -> None:
        others = any(each is not member for each in self.members)
        passing = isinstance(problem, Fault)
        is_news = not member.failures if passing else str(problem) != str(member.problem)
        if is_news and (member.has_worked or (others and passing)):
            logging.getLogger("covey").warning(
                "The vLLM server %s has failed, and gets no work until it is back: %s",
                *(member.server.name, problem),
            )
        member.problem, member.server.checked = problem, False
        member.failures += 1

    async def _wind_up(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await asyncio.gather(*(member.server.close() for member in self.members))
        await self._loop.shutdown_default_executor()


def _allow_connections(count: int) -> None:
    """Each is an open file, and the usual limit of 1,024 is less than four servers need."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
