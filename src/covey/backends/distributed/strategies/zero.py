"""DeepSpeed ZeRO-2: the summed gradients and the optimizer's state are sharded."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from covey.backends.distributed.strategies.masters import Masters
from covey.backends.distributed.strategies.spread import DistributedOptimizer
from covey.config.settings import OptimizerSettings

_LARGEST_BUCKET = 50_000_000


class Zero2(DistributedOptimizer):
    """DeepSpeed reduces, clips and gathers. The optimizer runs on each weight's local shard.

    DeepSpeed would update a rank's whole partition as one tensor with one step count, and so could
    not leave out a weight that has no gradient.
    """

    def __init__(self, working: Mapping[str, Tensor], settings: OptimizerSettings) -> None:
        masters = Masters(working)
        weights: dict[str, Any] = masters.by_name()
        os.environ["DS_ACCELERATOR"] = next(iter(weights.values())).device.type
        import deepspeed

        deepspeed.logger.setLevel(logging.ERROR)
        # On a CPU it would compile its own all-reduce, which leaves files in shared memory and
        # spins for ever when a rank dies.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        bucket = min(_LARGEST_BUCKET, sum(weight.numel() for weight in weights.values()))
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": settings.max_grad_norm,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket},
        }
        optimizer = _PartitionOptimizer(weights.values(), self._update_shards)
        self._engine, *_ = deepspeed.initialize(model=masters, optimizer=optimizer, config=config)

        shards = {}
        self._in_weight: dict[str, slice] = {}
        self._in_partition: dict[str, slice] = {}
        for name, weight in weights.items():
            working[name].data = weight.data.view_as(working[name])  # Now in DeepSpeed's buffer.
            if mapping := weight._hp_mapping:
                shards[name] = mapping.hp_fragment.detach()
                self._in_weight[name] = _slice(mapping.lp_fragment_address)
                self._in_partition[name] = _slice(mapping.hp_fragment_address)
            else:  # An empty shard still counts the weight's steps.
                shards[name] = weight.data.new_empty(0)
                self._in_weight[name] = self._in_partition[name] = slice(0)
        super().__init__(working, shards, settings)

    def _reduce(self) -> None:
        self._engine.backward(self._engine())

    def _apply(self, lr: float) -> float:
        self._inner.param_groups[0]["lr"] = lr
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.inf
        return float(self._engine.get_global_grad_norm())

    def _update_shards(self, gradient: Tensor) -> None:
        """`gradient` is that of this rank's partition, summed and clipped."""
        for name, shard in self._masters.items():
            shard.grad = None if name in self._unused else gradient[self._in_partition[name]]
        self._inner.step()
        self._inner.zero_grad()

    def _gather(self, part: Tensor, name: str) -> Tensor:
        whole = part.new_zeros(self._working[name].numel())
        whole[self._in_weight[name]] = part
        distributed.all_reduce(whole)
        return whole

    def _own_part(self, whole: Tensor, name: str) -> Tensor:
        return whole[self._in_weight[name]]


class _PartitionOptimizer(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It passes the partition's gradient to `update`."""

    def __init__(self, weights: Iterable[Tensor], update: Callable[[Tensor], None]) -> None:
        super().__init__(list(weights), {"lr": 0.0})
        self._update = update

    def step(self, closure: Any = None) -> Any:
        [partition] = self.param_groups[0]["params"]
        self._update(partition.grad)


def _slice(address: Any) -> slice:
    return slice(address.start, address.start + address.numel)
