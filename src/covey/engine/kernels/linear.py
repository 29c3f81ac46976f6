"""A linear layer with low-rank adapters, in plain PyTorch."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

ROTATION = 64
"""Before rounding to int8, inputs are rotated in runs of this many, to spread their outliers."""


class Adapter(NamedTuple):
    """Adds `scale * x @ down.T @ up.T` to the outputs from `start` on."""

    down: Tensor
    """[rank, inputs] float32."""
    up: Tensor
    """[outputs, rank] float32."""
    scale: float
    start: int


def scaled(tensor: Tensor, scale: float) -> Tensor:
    """Unlike a product, it saves no tensor, so any number of backward passes can use it."""
    return tensor.new_zeros(()).add(tensor, alpha=scale)


class Linear:
    """`x @ weight.T + bias`, plus adapters.

    Adapters stay apart from the weight: merged into bfloat16, a small update would round away.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self.dtype = weight.dtype
        self._low_rank: tuple[Tensor, Tensor] | None = None

    def adapted(self, adapters: Sequence[Adapter]) -> Self:
        """The same weight, shared, with these adapters."""
        twin = copy(self)
        if adapters:
            down = torch.cat([adapter.down for adapter in adapters])
            up = torch.cat([self._widened(adapter) for adapter in adapters], dim=1)
            twin._low_rank = down.to(self.dtype), up.to(self.dtype)
        return twin

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""
        y = self._product(x)
        if self._low_rank is None:
            return y
        down, up = self._low_rank
        return torch.addmm(y, x @ down.T, up.T)

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def _product(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def _widened(self, adapter: Adapter) -> Tensor:
        after = self.outputs - adapter.start - len(adapter.up)
        return functional.pad(scaled(adapter.up, adapter.scale), (0, 0, adapter.start, after))


class Int8Linear(Linear):
    """For sampling: the weight and each input row are rounded to int8. Adapters are not."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._hadamard = _hadamard(weight.device)
        self.weight, self._scales = self._quantize(weight.detach())

    def _product(self, x: Tensor) -> Tensor:
        rounded, scales = self._quantize(x)
        # Both dtypes hold every int8 exactly. Only the CPU multiplies int8 of any shape.
        if x.is_cpu:
            sums = torch._int_mm(rounded, self.weight.T)
        else:
            sums = rounded.to(self.dtype) @ self.weight.to(self.dtype).T
        y = sums * self._scales.T * scales
        return (y if self.bias is None else y + self.bias).to(self.dtype)

    def _quantize(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rotated rows as int8, and their scales [rows, 1]."""
        padded = functional.pad(rows.float(), (0, -rows.shape[1] % ROTATION))
        rotated = (padded.unflatten(1, (-1, ROTATION)) @ self._hadamard).flatten(1)
        scales = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return (rotated / scales).round().to(torch.int8), scales


def _hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / ROTATION**0.5).to(device)
