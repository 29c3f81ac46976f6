"""The driver's `Learner` for ranks, and snapshots of the weights that they hold."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from covey.backends.distributed.workers import WorkerGroup
from covey.contracts import Loss
from covey.images import keyed
from covey.kernels.prefix_tree import Bundle, sorted_bundles
from covey.maths.loss import MinibatchLoss
from covey.models.sharding.layout import Layout
from covey.models.streaming import NamedTensors
from covey.runtime import rpc
from covey.types import Logprobs, TrainSequence, Weights

T = TypeVar("T")


class RemoteLearner:
    """A learner that cuts each batch into a share for each data-parallel rank.

    A loss is already normalized over the whole batch, which makes the gradient the plain sum of the
    ranks' gradients. Ranks that hold the whole model communicate only in `step`, so each takes as
    many micro-batches as it needs, or none. If the model is split, every call goes to every rank.
    """

    def __init__(
        self,
        group: WorkerGroup,
        layout: Layout,
        snapshot: Callable[["RemoteLearner", int], Weights],
        *,
        as_trees: bool,
    ) -> None:
        self.group = group
        self._layout = layout
        self._snapshot = snapshot
        self._as_trees = as_trees

    def logprobs(
        self, batch: Sequence[TrainSequence], *, reference: bool = False
    ) -> list[Logprobs]:
        return self._score(batch, lambda part, _: rpc.call("rank.logprobs", part, reference))

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        return self._score(
            batch,
            lambda part, indices: rpc.call("backward", part, _loss_of_part(loss, indices)),
        )

    def step(self, lr: float) -> float:
        return float(self.group.ask_all("rank.learner.step", lr)[0])

    def discard(self) -> None:
        self.group.ask_all("rank.learner.discard")

    def weights(self, version: int) -> Weights:
        return self._snapshot(self, version)

    def send_weights(self, send: Callable[[NamedTensors], T], dtype: torch.dtype) -> T:
        result: T = self.ask_whole_model("rank.learner.send_weights", send, dtype)
        return result

    def merge(self, step: int) -> None:
        self.group.ask_all("rank.learner.merge", step)

    def save(self, folder: Path) -> None:
        self.group.ask_all("rank.save", folder.absolute())

    def load(self, folder: Path) -> None:
        self.group.ask_all("rank.load", folder.absolute())

    def export(self, folder: Path) -> None:
        self.ask_whole_model("rank.export", folder.absolute())

    def ask_whole_model(self, method: str, *arguments: Any) -> Any:
        """Call as many ranks as hold the whole model between them, and return rank 0's reply."""
        if self._layout.splits_model:
            return self.group.ask_all(method, *arguments)[0]
        return self.group.ask({0: rpc.call(method, *arguments)})[0]

    def _score(
        self,
        batch: Sequence[TrainSequence],
        call: Callable[[list[TrainSequence], list[int]], bytes],
    ) -> list[Logprobs]:
        """Send each rank `call(its sequences, their indices)`, and put the replies in order."""
        if not batch:
            return []
        layout = self._layout
        keys = ((keyed(seq.tokens, seq.images), seq.branches) for seq in batch)
        episodes = [[tokens[branch] for branch in branches] for tokens, branches in keys]
        shares = split_batch(episodes, layout.data_parallel, as_trees=self._as_trees)
        if layout.splits_model:
            shares += [[]] * (layout.data_parallel - len(shares))
        calls = [call([batch[index] for index in share], share) for share in shares]
        width = layout.tensor_parallel
        by_rank = {rank: calls[rank // width] for rank in range(len(calls) * width)}
        replies = self.group.ask(by_rank, collective=layout.splits_model)
        scores: dict[int, Logprobs] = {}
        for share, reply in zip(shares, replies[::width], strict=True):
            scores.update(zip(share, reply, strict=True))
        return [scores[index] for index in range(len(batch))]


def _loss_of_part(loss: Loss, indices: Sequence[int]) -> Loss:
    """The loss for the part of a batch that has these indices."""
    if isinstance(loss, MinibatchLoss):  # A rank need not be sent the others' inputs.
        return replace(loss, inputs=[loss.inputs[index] for index in indices])
    return lambda index, scores: loss(indices[index], scores)


def split_batch(episodes: Sequence[Bundle], ranks: int, *, as_trees: bool) -> list[list[int]]:
    """Split the episodes' indices between at most `ranks` ranks, balancing their tokens.

    An episode is its branches, which stay on one rank for its loss. The episodes are sorted and
    then cut, so those with a common prefix stay together, and the cuts minimize the largest share.
    With `as_trees`, a rank computes a common prefix only once, so a cut costs that prefix again.
    """
    order = list(sorted_bundles(episodes))
    if not as_trees:
        order = [(index, sum(map(len, episodes[index])), 0) for index, _, _ in order]

    def cut(limit: int) -> list[list[int]]:
        shares: list[list[int]] = []
        load = 0
        for index, size, shared in order:
            load += size - shared
            if not shares or load > limit:
                shares.append([])
                load = size
            shares[-1].append(index)
        return shares

    sizes = [size for _, size, _ in order]
    limits = range(max(sizes, default=0), sum(sizes) + 1)
    return cut(limits[bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= ranks)])


class RemoteTensors(Mapping[str, Tensor]):
    """Weights that stay with the workers. They are fetched only if the driver reads them."""

    def __init__(self, load_calls: list[Any], fetch: Callable[[], Mapping[str, Tensor]]) -> None:
        self.load_calls = load_calls
        """The calls that, one after another, make a worker's sampler load these tensors."""
        self._fetch = cache(fetch)

    def __getitem__(self, name: str) -> Tensor:
        return self._fetch()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch())

    def __len__(self) -> int:
        return len(self._fetch())


class RankSnapshots:
    """Snapshots for ranks that also sample. A rank keeps each while the driver refers to it."""

    def __init__(self) -> None:
        self._keys = count()
        self._wanted: WeakValueDictionary[int, RemoteTensors] = WeakValueDictionary()

    def __call__(self, learner: RemoteLearner, version: int) -> Weights:
        key, group = next(self._keys), learner.group
        group.ask_all("rank.hold", key, version, list(self._wanted))
        tensors = self._wanted[key] = RemoteTensors(
            [rpc.call("load_held", key)],
            lambda: group.ask({0: rpc.call("rank.held", key)})[0].tensors,
        )
        return Weights(version, tensors)


def fetch_weights(learner: RemoteLearner, version: int) -> Weights:
    """Fetch the weights for an outside sampler now: later, rank 0 may be deep in the next step."""
    weights: Weights = learner.ask_whole_model("rank.current_weights", version)
    return weights
