"""A frozen linear layer in C. Its weight is packed once, and LoRA is fused into its product."""

from collections.abc import Sequence
from copy import copy
from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from itertools import starmap
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.linear import ROTATION, Linear, LoraWeights
from covey.kernels.native import heap
from covey.kernels.native.library import Library, require_shape

_PANEL = 64


class Panels(Structure):
    """A matrix [depth, width] packed for the product, as `Panels` in c/linear.h.

    Its columns are numbered from `first`. With `tight`, a narrow matrix is not padded to a whole
    panel. A stack [experts, depth, width] is packed one matrix after another.
    """

    _fields_ = (
        ("panels", c_void_p),
        *((name, c_int64) for name in ("depth", "first", "width", "stride")),
    )

    def __init__(
        self,
        library: Library,
        matrix: Tensor,
        *,
        transposed: bool,
        first: int = 0,
        tight: bool = False,
    ) -> None:
        depth, width = (matrix.mT if transposed else matrix).shape[-2:]
        count = matrix.shape[:-2].numel()
        end = first % _PANEL + width
        stride = min(_PANEL, _round_up(end, 16)) if tight else _PANEL
        size = _round_up(depth, 16) * _round_up(end, stride)
        self.memory = torch.empty(count * size, dtype=library.dtype)
        super().__init__(self.memory.data_ptr(), depth, first, width, stride)
        library.pack_panels(self, count, matrix.detach().to(library.dtype).contiguous(), transposed)


class _LowRank(Structure):
    """One packed LoRA adapter, as in c/linear.h."""

    _fields_ = (("down", Panels), ("up", Panels), ("first_input", c_int64), ("scale", c_double))


class _Weight(NamedTuple):
    """A packed weight: the leading fields of `Layer`, in order."""

    inputs: int
    outputs: int
    panels: Panels
    transposed: bool = False
    halved: bool = False
    int8_scales: Tensor | None = None
    int8_sums: Tensor | None = None
    bias: Tensor | None = None

    def for_backward(self) -> "_Weight":
        """The same panels, read as the transposed weight."""
        return _Weight(self.outputs, self.inputs, self.panels, transposed=True, halved=self.halved)


class Layer(Structure):
    """A weight and its adapters, as in c/linear.h. It keeps the tensors that it points at alive."""

    _fields_ = (
        ("inputs", c_int64),
        ("outputs", c_int64),
        ("weight", Panels),
        ("transposed", c_int64),
        ("halved", c_int64),
        ("int8_scales", c_void_p),
        ("int8_sums", c_void_p),
        ("bias", c_void_p),
        ("adapters", c_void_p),
        ("adapter_count", c_int64),
        ("total_rank", c_int64),
    )

    def __init__(
        self, weight: _Weight, low_ranks: Sequence[tuple[Panels, Panels, int, float]] = ()
    ) -> None:
        array = (_LowRank * len(low_ranks))(*starmap(_LowRank, low_ranks))
        self.parts = weight, low_ranks, array
        fields = [part.data_ptr() if isinstance(part, Tensor) else part for part in weight]
        rank = sum(down.width for down, *_ in low_ranks)
        super().__init__(*fields, addressof(array), len(low_ranks), rank)


class PackedLinear(Linear):
    """`Linear` in C. One packed copy of the weight serves the forward and the backward pass."""

    def __init__(
        self, library: Library, weight: Tensor, bias: Tensor | None, *, int8: bool
    ) -> None:
        self.dtype = weight.dtype
        self._library = library
        self._weight = (pack_int8 if int8 else pack)(library, weight.detach().contiguous())
        if bias is not None:
            require_shape(bias, len(weight))
            self._weight = self._weight._replace(bias=bias.detach().float().contiguous())
        self._adapters: Sequence[LoraWeights] = ()
        self._parameters: list[Tensor] = []
        self.packed = Layer(self._weight)
        self._backward: Layer | None = None

    def with_lora(self, adapters: Sequence[LoraWeights]) -> Self:
        library, low_ranks = self._library, []
        for down, up, scale, start in adapters:
            require_shape(down, up.shape[1], self._weight.inputs)
            if not 0 <= start <= self.outputs - len(up):
                raise ValueError(f"An adapter from {start} passes the {self.outputs} outputs.")
            packed_down = Panels(library, down, transposed=True, tight=True)
            packed_up = Panels(library, up, transposed=True, first=start)
            low_ranks.append((packed_down, packed_up, 0, scale))
        adapted = copy(self)
        adapted._adapters = adapters
        adapted._parameters = [
            matrix for adapter in adapters for matrix in (adapter.down, adapter.up)
        ]
        adapted.packed, adapted._backward = Layer(self._weight, low_ranks), None
        return adapted

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self._weight.int8_scales is None:
            return _PackedProduct.apply(self, x.contiguous(), *self._parameters)
        return multiply(self._library, self.packed, x.contiguous())[0]

    @property
    def outputs(self) -> int:
        return self._weight.outputs

    def weights(self) -> list[Tensor]:
        """Nothing: the C code reads packed copies, which cannot be written over."""
        return []

    def _transposed(self) -> Layer:
        """The layer that maps the outputs' gradient to the inputs' gradient."""
        if self._backward is None:
            library, low_ranks = self._library, []
            for down, up, scale, start in self._adapters:
                first = Panels(library, up, transposed=False, tight=True)
                low_ranks.append((first, Panels(library, down, transposed=False), start, scale))
            self._backward = Layer(self._weight.for_backward(), low_ranks)
        return self._backward


class _PackedProduct(torch.autograd.Function):
    """A `PackedLinear`'s product, with gradients for its input and its adapters."""

    @staticmethod
    def forward(ctx: Any, linear: PackedLinear, x: Tensor, *parameters: Tensor) -> Tensor:
        y, hidden = multiply(linear._library, linear.packed, x)
        ctx.linear = linear
        if parameters:
            ctx.save_for_backward(x, hidden, *parameters)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        linear, library, y_grad = ctx.linear, ctx.linear._library, y_grad.contiguous()
        x_grad, hidden_grad = multiply(library, linear._transposed(), y_grad)
        if not linear._parameters:
            return None, x_grad
        x, hidden, *parameters = ctx.saved_tensors
        sizes = [parameter.numel() for parameter in parameters]
        grads = torch.empty(sum(sizes), dtype=torch.float32)
        library.adapter_gradients(linear.packed, len(x), x, hidden, y_grad, hidden_grad, grads)
        return None, x_grad, *map(Tensor.view_as, grads.split(sizes), parameters)


def multiply(
    library: Library, layer: Layer, x: Tensor, ends: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the outputs [tokens, outputs], and the adapters' activations [tokens, total rank].

    With `ends`, the layer is a stack of experts, and each one's run of rows ends there.
    """
    rows = x.shape[0]
    require_shape(x, rows, layer.inputs)
    hidden, y = x.new_empty(rows, layer.total_rank), heap.empty_matrix(x, rows, layer.outputs)
    x_int8 = x_scales = None
    if layer.int8_scales:
        x_int8 = x.new_empty(rows, _round_up(layer.inputs, ROTATION), dtype=torch.uint8)
        x_scales = x.new_empty(rows, dtype=torch.float32)
    if ends is None:
        library.linear(layer, rows, x, hidden, x_int8, x_scales, y)
    elif not library.grouped_linear(layer, len(ends), ends, rows, x, hidden, x_int8, x_scales, y):
        raise IndexError(f"The experts' runs do not cover the {rows} rows in order.")
    return y, hidden


def pack(library: Library, weight: Tensor) -> _Weight:
    outputs, inputs = weight.shape[-2:]
    if library.dtype == torch.float32 and inputs % 2 == 0:
        # Most checkpoints are bfloat16. Held so, they take half the memory and decode faster.
        halves = weight.bfloat16()
        if torch.equal(halves, weight):
            return _Weight(inputs, outputs, _words(library, halves), halved=True)
    return _Weight(inputs, outputs, Panels(library, weight, transposed=True))


def pack_int8(library: Library, weight: Tensor) -> _Weight:
    rows, (outputs, inputs) = weight.shape[:-1], weight.shape[-2:]
    rounded = torch.empty(*rows, _round_up(inputs, ROTATION), dtype=torch.int8)
    scales = torch.empty(rows, dtype=torch.float32)
    sums = torch.empty(rows, dtype=torch.int32)
    library.quantize(weight, rows.numel(), inputs, rounded, scales, sums)
    return _Weight(inputs, outputs, _words(library, rounded), int8_scales=scales, int8_sums=sums)


def _words(library: Library, weight: Tensor) -> Panels:
    """Pack a weight of a narrower dtype. Packing moves whole words, whatever they hold."""
    return Panels(library, weight.view(library.dtype), transposed=True)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
