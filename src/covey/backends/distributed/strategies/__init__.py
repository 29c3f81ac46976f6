"""How ranks sum their gradients and share the optimizer. Each is an `Optimizer` for the learner."""

from collections.abc import Mapping

import torch
from torch import Tensor

from covey.backends.distributed.strategies.ddp import Ddp
from covey.backends.distributed.strategies.fsdp import Fsdp
from covey.backends.distributed.strategies.spread import DistributedOptimizer
from covey.backends.distributed.strategies.zero import Zero2
from covey.config.settings import OptimizerSettings

NAMES = {"ddp": "DDP", "fsdp": "FSDP2", "deepspeed": "DeepSpeed ZeRO-2"}


def build(
    name: str, parameters: Mapping[str, Tensor], settings: OptimizerSettings, matrices: torch.dtype
) -> DistributedOptimizer:
    """`matrices` is a dtype in which the engine could hold its trained matrices with no loss."""
    if name == "fsdp":
        return Fsdp(parameters, settings, matrices)
    return (Ddp if name == "ddp" else Zero2)(parameters, settings)


def copies(name: str | None, ranks: int, snapshots: int, matrices: torch.dtype) -> float:
    """How many float32 copies of the trained weights a rank will add to the one that it loads."""
    if name is None:
        return 1 + 2 + snapshots + 1  # Gradients, AdamW's moments, snapshots, working copies.
    if name == "ddp":
        return 1 + copies(None, ranks, snapshots, matrices)  # Its buckets.
    width = matrices.itemsize / 4 if name == "fsdp" else 1
    # A share of the masters, their gradients and moments takes the moments' place.
    return 1 + 4 / ranks + width * (snapshots + 1) - (1 - width)
