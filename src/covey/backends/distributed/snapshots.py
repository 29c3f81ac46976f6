"""Snapshots of the ranks' weights, which reach a sampler without passing through the driver."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from covey.backends.distributed.workers import WorkerGroup
from covey.runtime import rpc
from covey.types import Weights


class RemoteTensors(Mapping[str, Tensor]):
    """Tensors that come to the driver only if it looks at them."""

    def __init__(self, loading: Any, fetch: Callable[[], Mapping[str, Tensor]]) -> None:
        self.loading = loading
        """The call that makes a worker sample from them."""
        self._fetch = cache(fetch)

    def __getitem__(self, name: str) -> Tensor:
        return self._fetch()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch())

    def __len__(self) -> int:
        return len(self._fetch())


class OnRanks:
    """For ranks that sample. Each keeps its own snapshot for as long as the driver holds one."""

    def __init__(self, team: WorkerGroup) -> None:
        self._team = team
        self._keys = count()
        self._wanted: WeakValueDictionary[int, RemoteTensors] = WeakValueDictionary()

    def __call__(self, version: int) -> Weights:
        key, team = next(self._keys), self._team
        team.ask_all("rank.hold", key, version, list(self._wanted))
        tensors = self._wanted[key] = RemoteTensors(
            rpc.call("load_held", key),
            lambda: team.ask({0: rpc.call("rank.held", key)})[0].tensors,
        )
        return Weights(version, tensors)


def fetched(team: WorkerGroup, version: int) -> Weights:
    """For a sampler outside. Fetched at once: later, rank 0 may be deep in the next step."""
    weights: Weights = team.ask({0: rpc.call("rank.present", version)})[0]
    return weights
