"""Micro-batches for a model that is split between ranks, which must all make the same passes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from covey.contracts import Loss
from covey.engine.branches import BranchKey
from covey.engine.memory import MemoryBudget
from covey.engine.microbatches import Branches, ChunkLoss, MicroBatch, MicroBatchRunner
from covey.models.network import Policy
from covey.models.sharding import lockstep
from covey.models.sharding.network import ShardedNetwork, ShardedPolicy
from covey.types import Logprobs, TrainSequence


class ShardedRunner(MicroBatchRunner):
    """A rank's `MicroBatchRunner`. Every rank makes every call, if need be with an empty batch.

    The ranks share one budget, one choice of activation checkpointing and one number of
    micro-batches. A rank that has too few runs a single token instead, which adds no gradient. If
    any rank runs out of memory, all of them halve the budget and try again.
    """

    def __init__(self, network: ShardedNetwork, budget: MemoryBudget) -> None:
        super().__init__(network, budget)
        self._sharded = network
        self._reached: set[str] = set()
        """The parameters that this rank's real tokens have given a gradient."""

    def backward(
        self, parameters: Mapping[str, Tensor], batch: Sequence[TrainSequence], loss: Loss
    ) -> Iterator[dict[int, Logprobs]]:
        self._reached = {name for name, p in parameters.items() if p.grad is not None}
        yield from super().backward(parameters, batch, loss)
        # The others have a gradient of zero, with which momentum and decay would still move them.
        with lockstep.together():
            reached = lockstep.largest(*(name in self._reached for name in parameters))
        for parameter, is_reached in zip(parameters.values(), reached, strict=True):
            if not is_reached:
                parameter.grad = None

    def _attempt(self) -> AbstractContextManager[None]:
        return lockstep.together()

    def _largest(self, *values: int) -> Sequence[int]:
        return lockstep.largest(*values)

    def _split(self, branches: Branches, *, learning: bool) -> list[MicroBatch]:
        with lockstep.together():
            # Under tensor parallelism, ranks with the same sequences must cut them alike.
            self._budget = replace(self._budget, memory=-self._largest(-self._budget.memory)[0])
            parts = super()._split(branches, learning=learning)
            scoring = sum(part.scores_only for part in parts)
            others = len(parts) - scoring
            most_scoring, most_others, recompute = self._largest(
                scoring, others, any(part.recompute for part in parts)
            )
        idle = MicroBatch({}, bool(recompute))
        idle_scoring = [replace(idle, scores_only=True)] * (most_scoring - scoring)
        return idle_scoring + parts + [idle] * (most_others - others)

    def _shrink(self, failed: MicroBatch, initial_budget: MemoryBudget, *, learning: bool) -> None:
        with lockstep.together():
            super()._shrink(failed, initial_budget, learning=learning)

    def _run_micro_batch(
        self, policy: Policy, micro_batch: MicroBatch, trained: list[Tensor], loss: ChunkLoss | None
    ) -> dict[BranchKey, Logprobs]:
        assert isinstance(policy, ShardedPolicy)
        leaves = self._sharded.leaves
        with policy.micro_batch():
            if micro_batch.branches:
                scores = super()._run_micro_batch(policy, micro_batch, leaves, loss)
                self._reached |= self._sharded.reached
                return scores
            hidden_states, _ = policy.hidden_states([(0,)], recompute=micro_batch.recompute)
            if loss is not None:
                hidden_states.backward(torch.zeros_like(hidden_states), inputs=leaves)
            return {}
