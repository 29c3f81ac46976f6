"""The learner whose ranks are workers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from covey.backends.distributed.shares import divide
from covey.backends.distributed.workers import WorkerGroup
from covey.contracts import Loss
from covey.maths.loss import Objective
from covey.runtime import rpc
from covey.types import Logprobs, TrainSequence, Weights


class RemoteLearner:
    """Ranks score and differentiate alone, and meet only in `step`.

    So each takes as many micro-batches as it needs, or none. A loss already holds its share of the
    whole batch, which makes the gradient the plain sum of the ranks'.
    """

    def __init__(
        self, team: WorkerGroup, snapshot: Callable[[int], Weights], *, as_trees: bool
    ) -> None:
        self._team = team
        self._snapshot = snapshot
        self._as_trees = as_trees

    def logprobs(
        self, batch: Sequence[TrainSequence], *, reference: bool = False
    ) -> list[Logprobs]:
        return self._score(batch, lambda own, _: rpc.call("rank.logprobs", own, reference))

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        return self._score(batch, lambda own, at: rpc.call("rank.backward", own, _part(loss, at)))

    def step(self, lr: float) -> float:
        return float(self._team.ask_all("rank.learner.step", lr)[0])

    def discard(self) -> None:
        self._team.ask_all("rank.learner.discard")

    def weights(self, version: int) -> Weights:
        return self._snapshot(version)

    def merge(self, step: int) -> None:
        self._team.ask_all("rank.merge", step)

    def save(self, folder: Path) -> None:
        self._team.ask_all("rank.save", folder.absolute())

    def load(self, folder: Path) -> None:
        self._team.ask_all("rank.load", folder.absolute())

    def export(self, folder: Path) -> None:
        self._team.ask_all("rank.export", folder.absolute())

    def _score(
        self,
        batch: Sequence[TrainSequence],
        call: Callable[[list[TrainSequence], list[int]], bytes],
    ) -> list[Logprobs]:
        sequences = [tuple(trace.tokens) for trace in batch]
        shares = divide(sequences, len(self._team.workers), as_trees=self._as_trees)
        calls = {rank: call([batch[i] for i in share], share) for rank, share in enumerate(shares)}
        scores: dict[int, Logprobs] = {}
        for share, reply in zip(shares, self._team.ask(calls), strict=True):
            scores.update(zip(share, reply, strict=True))
        return [scores[index] for index in range(len(batch))]


def _part(loss: Loss, indices: Sequence[int]) -> Loss:
    """The loss of the batch that is made of these episodes."""
    if isinstance(loss, Objective):  # A rank need not be sent the others' records.
        return replace(loss, records=[loss.records[index] for index in indices])
    return lambda index, scores: loss(indices[index], scores)
