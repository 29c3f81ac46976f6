"""A 4-bit linear layer with saved LoRA adapters beside it. This module needs bitsandbytes."""

from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from torch import Tensor


class AdaptedLinear4bit(Linear4bit):
    """Computes `x @ (weight + frozen_up @ frozen_down).T + bias`, with `weight` in 4 bits.

    An adapter cannot be merged into 4 bits: rounding the sum would give back the weight alone.
    """

    frozen_down: Tensor
    frozen_up: Tensor

    def __init__(self, layer: Any, down: Tensor, up: Tensor) -> None:
        """Take over a `Linear4bit`'s weights. `down` is [rank, inputs], `up` [outputs, rank]."""
        with torch.device("meta"):
            super().__init__(layer.in_features, layer.out_features)
        self.__dict__.update(vars(layer))
        self.frozen_down = torch.nn.Parameter(down, requires_grad=False)
        self.frozen_up = torch.nn.Parameter(up, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x @ self.frozen_down.T @ self.frozen_up.T
