"""Frozen experts in C: a packed linear layer for each, with LoRA fused, in one call."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.grouped import GroupedLinear, GroupedLora
from covey.kernels.native.library import Library, require_shape
from covey.kernels.native.linear import Layer, Panels, multiply, pack, pack_int8


class PackedGroupedLinear(GroupedLinear):
    """`GroupedLinear` in C. A row's result is that of a `PackedLinear`, bit for bit."""

    def __init__(self, library: Library, weight: Tensor, *, int8: bool) -> None:
        self.dtype = weight.dtype
        self._library = library
        self._experts = len(weight)
        self._weight = (pack_int8 if int8 else pack)(library, weight.detach().contiguous())
        self._adapter: GroupedLora | None = None
        self._layer: Layer | None = Layer(self._weight)

    def with_lora(self, adapter: GroupedLora) -> Self:
        (down, up, _), rank = adapter, adapter.down.shape[1]
        require_shape(down, self._experts, rank, self._weight.inputs)
        require_shape(up, self._experts, self._weight.outputs, rank)
        adapted = copy(self)
        adapted._adapter = adapter
        # The experts' adapters are large. A learner has few passes, so it packs them for each.
        adapted._layer = None if down.requires_grad else adapted._forward()
        return adapted

    def __call__(self, ends: Tensor, make_rows: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        require_shape(ends, self._experts)
        if torch.is_grad_enabled() and self._weight.int8_scales is None:
            down, up = self._adapter[:2] if self._adapter else (None, None)
            return _PackedProduct.apply(self, ends, make_rows, down, up, *inputs)
        return multiply(
            self._library, self._layer or self._forward(), make_rows(*inputs).contiguous(), ends
        )[0]

    def weights(self) -> list[Tensor]:
        """Nothing: the C code reads packed copies, which cannot be written over."""
        return []

    def _forward(self) -> Layer:
        assert self._adapter is not None
        down, up, scale = self._adapter
        first = Panels(self._library, down, transposed=True, tight=True)
        return Layer(self._weight, [(first, Panels(self._library, up, transposed=True), 0, scale)])

    def _transposed(self) -> Layer:
        """The layer that maps the outputs' gradient to the inputs' gradient."""
        if self._adapter is None:
            return Layer(self._weight.for_backward())
        down, up, scale = self._adapter
        first = Panels(self._library, up, transposed=False, tight=True)
        second = Panels(self._library, down, transposed=False)
        return Layer(self._weight.for_backward(), [(first, second, 0, scale)])


class _PackedProduct(torch.autograd.Function):
    """A `PackedGroupedLinear`'s product. The backward pass makes its rows again."""

    @staticmethod
    def forward(
        ctx: Any,
        linear: PackedGroupedLinear,
        ends: Tensor,
        make_rows: Callable[..., Tensor],
        down: Tensor | None,
        up: Tensor | None,
        *inputs: Tensor,
    ) -> Tensor:
        layer = linear._layer or linear._forward()
        y, hidden = multiply(linear._library, layer, make_rows(*inputs).contiguous(), ends)
        ctx.linear, ctx.make_rows = linear, make_rows
        ctx.save_for_backward(ends, hidden, down, up, *inputs)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        linear, library, y_grad = ctx.linear, ctx.linear._library, y_grad.contiguous()
        ends, hidden, down, up, *inputs = ctx.saved_tensors
        x_grad, hidden_grad = multiply(library, linear._transposed(), y_grad, ends)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            x = ctx.make_rows(*leaves)
        down_grad = up_grad = None
        if down is not None:
            down_grad, up_grad = (torch.empty(m.shape, dtype=torch.float32) for m in (down, up))
            saved = x.contiguous(), hidden, y_grad, hidden_grad
            library.grouped_gradients(*down.shape, up.shape[1], ends, *saved, down_grad, up_grad)
        return None, None, None, down_grad, up_grad, *torch.autograd.grad(x, leaves, x_grad)
