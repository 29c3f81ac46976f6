"""Grouped linear layers for a mixture of experts, in PyTorch: one call serves every expert.

A router sends each of T tokens to k experts. `ExpertGroups` sorts those T k *rows* by expert, so
that each expert multiplies one run of them, and sums the results by token again. Nothing here waits
for the device where PyTorch has a grouped product, and no sum uses atomics, so results repeat.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from covey.kernels.linear import Int8Linear, scaled

_ALIGNMENT = 8
"""`grouped_mm` needs each matrix's rows to be a multiple of 16 bytes apart."""


class ExpertGroups:
    """The rows of one layer's products: a token's k choices, sorted by expert and then by token."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices` is [T, k], each below the number of `experts`."""
        self._top_k = choices.shape[1]
        self.experts, self._order = choices.flatten().sort(stable=True)
        each = torch.arange(experts, device=choices.device)
        self.ends = torch.searchsorted(self.experts, each, right=True, out_int32=True)
        """[experts] int32: the row at which each expert's run ends."""
        self._tokens = self._order // self._top_k
        self._rows = self._order.argsort()

    def by_token(self, x: Tensor) -> Tensor:
        """Give each row its token's values: [T, width] to [T k, width]."""
        return _Gather.apply(x, self._tokens, 1, self._rows, self._top_k)

    def by_choice(self, values: Tensor) -> Tensor:
        """Give each row its choice's value: [T, k] to [T k, 1]."""
        return _Gather.apply(values.reshape(-1, 1), self._order, 1, self._rows, 1)

    def sum_by_token(self, y: Tensor) -> Tensor:
        """Add up each token's rows: [T k, width] to [T, width]."""
        return _Gather.apply(y, self._rows, self._top_k, self._tokens, 1)


class _Gather(torch.autograd.Function):
    """Picks rows, and sums each `run` of them. The gradient is another gather, not a scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, run: int, *transpose: Any) -> Tensor:
        ctx.transpose = *transpose, rows, run
        if run > 1 and x.is_cpu and x.dtype == torch.float32:
            return functional.embedding_bag(rows.view(-1, run), x, mode="sum")  # In one pass.
        picked = x.index_select(0, rows)
        return picked if run == 1 else picked.unflatten(0, (-1, run)).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(grad, *ctx.transpose), None, None, None, None


class GroupedLora(NamedTuple):
    """A LoRA adapter for each expert, which adds `scale * x @ down[e].T @ up[e].T`."""

    down: Tensor
    """[experts, rank, inputs]."""
    up: Tensor
    """[experts, outputs, rank]."""
    scale: float


class GroupedLinear:
    """A linear layer for each expert, `x @ weight[e].T`, with any LoRA adapter beside it."""

    def __init__(self, weight: Tensor) -> None:
        """`weight` is [experts, outputs, inputs], and may be a transposed view."""
        self.weight = weight
        self.dtype = weight.dtype
        self._low_rank: tuple[Tensor, ...] = ()

    def with_lora(self, adapter: GroupedLora) -> Self:
        """A layer that shares this layer's weight, and has this adapter."""
        adapted, spare = copy(self), -adapter.down.shape[1] % _ALIGNMENT
        down = functional.pad(adapter.down.to(self.dtype), (0, 0, 0, spare))
        up = functional.pad(scaled(adapter.up, adapter.scale).to(self.dtype), (0, spare))
        adapted._low_rank = down.contiguous(), up.contiguous()
        return adapted

    def __call__(self, ends: Tensor, make_rows: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Map the rows [T k, inputs] that `make_rows(*inputs)` returns to [T k, outputs].

        `make_rows` must be cheap: a layer may call it again in place of saving its result.
        """
        x = make_rows(*inputs)
        y = self._product(x, ends)
        if not self._low_rank:
            return y
        down, up = self._low_rank
        return y + grouped_product(grouped_product(x, down, ends), up, ends)

    def weights(self) -> list[Tensor]:
        """Every tensor that the layer holds."""
        return [self.weight, *self._low_rank]

    def _product(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_product(x, self.weight, ends)


class Int8GroupedLinear(GroupedLinear):
    """An `Int8Linear` for each expert, on the CPU."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.new_empty(0))
        self._layers = [Int8Linear(matrix, None) for matrix in weight]

    def weights(self) -> list[Tensor]:
        return [*super().weights(), *(t for layer in self._layers for t in layer.weights())]

    def _product(self, x: Tensor, ends: Tensor) -> Tensor:
        pairs = zip(self._layers, _runs(x, ends), strict=True)
        return torch.cat([layer(rows) for layer, rows in pairs if len(rows)])


class QuantizedGroupedLinear(GroupedLinear):
    """A layer whose frozen weight is dequantized only for its products."""

    def __init__(self, dequantize: Callable[[torch.dtype], Tensor], dtype: torch.dtype) -> None:
        super().__init__(torch.empty(0, dtype=dtype))
        self._dequantize = dequantize

    def _product(self, x: Tensor, ends: Tensor) -> Tensor:
        return _QuantizedProduct.apply(x, self._dequantize, ends)


class _QuantizedProduct(torch.autograd.Function):
    """A product that dequantizes its weight again in the backward pass, instead of saving it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dequantize: Callable[..., Tensor], ends: Tensor) -> Tensor:
        ctx.dequantize, ctx.ends = dequantize, ends
        return grouped_product(x, dequantize(x.dtype), ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grouped_product(grad, ctx.dequantize(grad.dtype).mT, ctx.ends), None, None


def grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's run of x [rows, inputs] by its weight [outputs, inputs], transposed.

    On CUDA this waits for the device, except in bfloat16 on cards that have a grouped kernel.
    """
    is_aligned = not any(size % _ALIGNMENT for size in weight.shape[1:])
    if is_aligned and (
        x.is_cpu or (x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8)
    ):
        return functional.grouped_mm(x.contiguous(), weight.mT, offs=ends)
    pairs = zip(_runs(x, ends), weight.unbind(), strict=True)
    return torch.cat([rows @ matrix.T for rows, matrix in pairs])


def _runs(x: Tensor, ends: Tensor) -> Sequence[Tensor]:
    return x.tensor_split(ends[:-1].tolist())
