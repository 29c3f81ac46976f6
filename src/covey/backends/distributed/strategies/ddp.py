"""DDP: every rank holds the whole optimizer."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from covey.backends.distributed.strategies.masters import Masters
from covey.backends.distributed.strategies.spread import DistributedOptimizer
from covey.config.settings import OptimizerSettings


class Ddp(DistributedOptimizer):
    def __init__(self, working: Mapping[str, Tensor], settings: OptimizerSettings) -> None:
        masters = Masters(working)
        self._module = DistributedDataParallel(masters, gradient_as_bucket_view=True)
        super().__init__(working, masters.by_name(), settings)

    def _reduce(self) -> None:
        self._module().backward()
