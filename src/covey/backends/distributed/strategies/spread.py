"""What the strategies share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, distributed

from covey.config.settings import OptimizerSettings
from covey.engine.learner import Optimizer


class DistributedOptimizer(Optimizer, ABC):
    """An optimizer over all ranks, which must all make each call but `discard`.

    Its state is that of one process, whole and under the same names, so a checkpoint knows nothing
    of ranks or strategies. Only rank 0 is given it.
    """

    def __init__(
        self,
        working: Mapping[str, Tensor],
        masters: Mapping[str, Tensor],
        settings: OptimizerSettings,
    ) -> None:
        """`masters` are this rank's parts of the flat float32 weights, which it updates."""
        super().__init__(masters, settings)
        self._working = working
        self._masters = masters
        self._unused: set[str] = set()
        """The weights for which no rank has a gradient in the current step."""

    def step(self, lr: float) -> float:
        own = [self._working[name].grad is not None for name in self._masters]
        used = torch.tensor(own, dtype=torch.int32, device=self._parameters[0].device)
        distributed.all_reduce(used)
        if not used.any():
            return 0.0
        with torch.enable_grad():
            self._reduce()
        counts = zip(self._masters, used.tolist(), strict=True)
        self._unused = {name for name, count in counts if not count}
        for name in self._unused:  # As in one process, no momentum or decay may move it.
            self._masters[name].grad = None
        return self._apply(lr)

    def discard(self) -> None:
        for tensor in (*self._working.values(), *self._parameters):
            tensor.grad = None

    def in_float32(self) -> AbstractContextManager[None]:
        """While this lasts, the working tensors are exact: to be saved, or overwritten."""
        return nullcontext()

    def state(self) -> dict[str, Tensor]:
        state = {}
        for key, part in super().state().items():
            name, field = key.rsplit("/", 1)
            whole = (
                part if field == "step" else self._gather(part, name).view_as(self._working[name])
            )
            if distributed.get_rank() == 0:
                state[key] = whole.cpu()
        return state

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """The working tensors have just been overwritten, and the masters follow them."""
        with torch.no_grad():
            for name, master in self._masters.items():
                master.copy_(self._own_part(self._working[name].detach().flatten(), name))
        parts = {}
        for key, tensor in tensors.items():
            name, field = key.rsplit("/", 1)
            parts[key] = tensor if field == "step" else self._own_part(tensor.flatten(), name)
        super().restore(parts)

    @abstractmethod
    def _reduce(self) -> None:
        """Move the ranks' gradients, summed, to the masters."""

    def _apply(self, lr: float) -> float:
        return super().step(lr)

    def _gather(self, part: Tensor, name: str) -> Tensor:
        return part

    def _own_part(self, whole: Tensor, name: str) -> Tensor:
        return whole
