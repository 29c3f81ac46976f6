"""A transformer layer's weights, as the kernels hold them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from covey.engine.kernels.cache import Rows
from covey.engine.kernels.linear import Linear

Step = Callable[[Tensor, Tensor, Tensor, Tensor, Rows], tuple[Tensor, Tensor]]
"""Takes the stream and its pending update through every layer, given cos, sin and the rows."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norms: tuple[Tensor, Tensor] | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    mlp_out: Linear
