"""Workers as actors, in placement groups."""

import asyncio
import logging
import os
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from covey.backends.distributed import assembly
from covey.backends.distributed.host import Host
from covey.backends.distributed.snapshots import RemoteTensors
from covey.backends.distributed.workers import WorkerGroup
from covey.config.settings import Settings
from covey.errors import InputError, RunError
from covey.runtime import rpc
from covey.runtime.rpc import Worker
from covey.types import Weights

_SECONDS_BEFORE_NOTICE = 15


class HostActor:
    def __init__(self) -> None:
        os.environ["LOCAL_RANK"] = "0"  # Ray shows an actor only its own GPU.
        self._host = Host(ray.util.get_node_ip_address())

    async def answer(self, call: bytes) -> bytes:
        return await self._host.answer(call)

    async def live(self) -> None:
        """Never returns, so the driver hears at once when this fails."""
        await asyncio.Event().wait()


class LearnerRank(HostActor):
    """The name that `ps` and Ray's own tools show."""


class SamplerReplica(HostActor):
    """Likewise."""


class Actor(Worker):
    """A message may also be a reference to one, which then never comes to the driver."""

    def __init__(self, name: str, handle: Any) -> None:
        super().__init__(name)
        self.handle = handle
        self._watch(-1, handle.live.remote())

    def _post(self, number: int, message: Any) -> None:
        self._watch(number, self.handle.answer.remote(message))

    def _kill(self) -> None:
        ray.kill(self.handle)

    def _watch(self, number: int, reference: Any) -> None:
        reference.future().add_done_callback(partial(self._heard, number))

    def _heard(self, number: int, outcome: Future[bytes]) -> None:
        if (error := outcome.exception()) is None:
            self._replied(number, outcome.result())
        else:
            self._mark_dead(f"died ({_cause(error)})")


class Relay:
    """Snapshots for replicas. They go through Ray's object store, once to each node."""

    def __init__(self, first: Actor, settings: Settings) -> None:
        self._first = first
        self._merged = assembly.sends_merged(settings)
        self._timeout = settings.learner.timeout

    def __call__(self, team: WorkerGroup, version: int) -> Weights:
        team.check()  # Once the run is over, any call to Ray would start a new cluster.
        loading = self._first.handle.answer.remote(rpc.call("rank.loading", version, self._merged))
        if not ray.wait([loading], timeout=self._timeout, fetch_local=False)[0]:
            self._first.end(f"sent no weights in {self._timeout:g} s (learner.timeout)")
        team.ask({0: rpc.call("ping")})  # Its death would have made the reference ready too.

        def fetch() -> Any:
            team.check()
            _, (weights,) = rpc.loads(ray.get(loading))
            return weights.tensors

        return Weights(version, RemoteTensors(loading, fetch))


def place(
    settings: Settings, replicas: int, resources: ExitStack, *, can_grow: bool
) -> tuple[list[Actor], list[Actor]]:
    """The ranks and the replicas. Each has a GPU of its own, if GPUs are used."""
    ranks, has = settings.learner.workers, ray.cluster_resources()
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and "GPU" in has)
    bundle = {"CPU": 1, "GPU": 1} if on_gpus else {"CPU": 1}
    kind = "GPU" if on_gpus else "CPU"
    lack = (
        f"learner.workers and sampler.workers ask for {ranks + replicas} {kind}s, and the Ray "
        f"cluster has {has.get(kind, 0):g}"
    )
    advice = 'Ask for fewer, or let the ranks sample in turn with sampler.backend = "builtin".'
    if has.get(kind, 0) < ranks + replicas and not can_grow:
        raise InputError(f"{lack}. {advice}")

    def group(name: str, cast: type[HostActor], count: int) -> list[Actor]:
        if not count:
            return []
        # Packed, so that ranks talk within a node where they can.
        reserved = ray.util.placement_group([bundle] * count, strategy="PACK")
        resources.callback(ray.util.remove_placement_group, reserved)
        ready, patience = [reserved.ready()], settings.learner.timeout
        if not ray.wait(ready, timeout=min(patience, _SECONDS_BEFORE_NOTICE))[0]:
            logging.getLogger("covey").warning("%s. Waiting until enough are free.", lack)
            if not ray.wait(ready, timeout=max(0, patience - _SECONDS_BEFORE_NOTICE))[0]:
                raise RunError(f"{lack}, with too few free after learner.timeout. {advice}")
        actors = []
        for index in range(count):
            handle = ray.remote(cast).options(
                num_cpus=1,
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(reserved, index),
            )
            actors.append(Actor(f"{name} {index}", handle.remote()))
            resources.callback(actors[-1].end)
        return actors

    learners = group("learner rank", LearnerRank, ranks)
    return learners, group("sampler replica", SamplerReplica, replicas)


def _cause(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "its node ran out of memory"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1].split(". ")[0].rstrip(".") if lines else type(error).__name__
