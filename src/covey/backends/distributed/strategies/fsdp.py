"""FSDP2: the float32 weights, their summed gradients and the optimizer's state are sharded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from covey.backends.distributed.strategies.masters import Masters
from covey.backends.distributed.strategies.spread import DistributedOptimizer
from covey.config.settings import OptimizerSettings


class Fsdp(DistributedOptimizer):
    """An update costs one reduce-scatter and one all-gather, each a layer at a time.

    The forward pass follows an update and publishes it. Its backward pass begins the next.
    """

    def __init__(
        self, working: Mapping[str, Tensor], settings: OptimizerSettings, matrices: torch.dtype
    ) -> None:
        device = next(iter(working.values())).device
        self._mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        self._module: Any = Masters(working)
        modules: list[Any] = [*self._module.blocks, self._module]
        for module in modules:
            fully_shard(module, mesh=self._mesh, reshard_after_forward=True)
            module.set_unshard_in_backward(False)
        super().__init__(working, self._module.by_name(), settings)
        self._matrices = matrices
        self._hold_matrices_in(matrices)
        self._publish()

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        if self._matrices != torch.float32:
            self._hold_matrices_in(torch.float32)
            self._publish()
        try:
            yield
        finally:
            self._hold_matrices_in(self._matrices)

    def _reduce(self) -> None:
        self._published.backward()

    def _apply(self, lr: float) -> float:
        norm = super()._apply(lr)
        self._publish()
        return norm

    def _norm(self) -> Tensor:
        return self._gather(super()._norm())

    def _gather(self, part: Tensor, name: str = "") -> Tensor:
        assert isinstance(part, DTensor)
        return part.full_tensor()

    def _own_part(self, whole: Tensor, name: str) -> Tensor:
        return distribute_tensor(whole, self._mesh, [Shard(0)], src_data_rank=None)

    @torch.enable_grad()
    def _publish(self) -> None:
        self._published = self._module(publish=True)

    def _hold_matrices_in(self, dtype: torch.dtype) -> None:
        for tensor in self._working.values():
            if tensor.ndim > 1 and tensor.dtype != dtype:
                tensor.data = tensor.data.to(dtype)
                tensor.grad_dtype = torch.float32
