"""What the fast path needs of a forward pass. `fused.py` and `modules.py` each have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.kv_cache import KVCache
from covey.kernels.linear import Linear
from covey.kernels.reference import Kernels
from covey.kernels.state_cache import Recurrence
from covey.models.fast.routes import Routing

DecodeStep = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A whole decode step: tokens [B], positions [B] and `DecodeRow`s to hidden states [B, hidden]."""


class Unsupported(Exception):
    """The model cannot run this way. The message is the reason, for the start-up summary."""


@dataclass(frozen=True)
class ForwardContext:
    """What differs between a training pass, a prefill and a decode step."""

    attend: Attend
    recurrence: Recurrence
    """The convolutions and scans of a hybrid model."""
    routing: Routing | None = None
    """Under router replay, the experts to choose, and where to record those chosen."""


class Decoder(Protocol):
    """A model's forward pass over packed tokens, with one policy's tensors bound to it."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    """`covey serve` replaces `output`, to add a client's adapter."""

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        """The attention layers, in the order of the indices that `Attend` takes."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def output(self) -> Linear:
        """The output layer."""

    def __call__(
        self, tokens: Tensor, positions: Tensor, context: ForwardContext, *, recompute: bool = False
    ) -> Tensor:
        """Map tokens [T] at positions [T] to the last hidden states [T, hidden].

        `recompute` turns on activation checkpointing.
        """

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The output layer, and whatever the model applies after it, such as a soft cap."""

    def weights(self) -> list[Tensor]:
        """Every tensor that is computed from trained weights, in a fixed order."""

    def fuse(self, cache: KVCache) -> DecodeStep | None:
        """A decode step as one kernel call, if there is such a kernel for this decoder."""
