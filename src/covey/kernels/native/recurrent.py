"""A hybrid model's convolutions and scans in C, with their gradients."""

from ctypes import Structure, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.native.library import Library, require_shape
from covey.kernels.recurrent import Convolution, ScanInputs
from covey.kernels.segments import NO_PARENT, Segments

_MAX_COLUMNS = 64
"""The most columns of a state that c/scan.c works on at once."""
_REPLAYED_TOKENS = 16
"""How many tokens' states the backward pass holds at once. They should fit in the CPU's cache."""

_Gradients = tuple[Tensor | None, ...]


def convolve(library: Library, x: Tensor, taps: Tensor, conv: Convolution) -> Tensor:
    """`Kernels.convolve`."""
    weight = conv.weight.T.to(torch.float32).contiguous()
    run = _Convolve.apply if torch.is_grad_enabled() else _Convolve.forward
    return run(library, x.contiguous(), taps, weight, _bias(conv), conv.silu)


def convolve_step(
    library: Library, x: Tensor, conv: Convolution, histories: Tensor, slots: Tensor
) -> Tensor:
    """`Kernels.convolve_step`."""
    (count, channels), width, y = x.shape, conv.width, x.new_empty(x.shape)
    require_shape(conv.weight, channels, width)
    require_shape(histories, len(histories), width - 1, channels)
    require_shape(slots, 2, count)
    weights = conv.weight.float().contiguous(), _bias(conv), conv.silu
    pool = slots, histories, len(histories)
    if not library.convolve_step(x.contiguous(), *weights, count, width, channels, *pool, y):
        raise IndexError("A sequence's slot has no state.")
    return y


def _bias(conv: Convolution) -> Tensor | None:
    if conv.bias is None:
        return None
    require_shape(conv.bias, len(conv.weight))
    return conv.bias.float()


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        library: Library, x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, silu: bool
    ) -> Tensor:
        (tokens, width), (rows, channels) = taps.shape, x.shape
        require_shape(weight, width, channels)
        y = x.new_empty(tokens, channels)
        if not library.convolve(x, taps, weight, bias, silu, tokens, width, channels, rows, y):
            raise IndexError(f"A convolution reads past its {rows} rows.")
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.library, *tensors, ctx.silu = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> _Gradients:
        x, taps, weight, bias = ctx.saved_tensors
        x_grad, weight_grad = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(weight)
        bias_grad = torch.zeros_like(weight[0])
        forward = x, taps, weight, bias, ctx.silu, *taps.shape, x.shape[1]
        ctx.library.convolve_backward(*forward, y_grad.contiguous(), x_grad, weight_grad, bias_grad)
        return None, x_grad, None, weight_grad, None if bias is None else bias_grad, None


class _Inputs(Structure):
    """`ScanInputs`, as `Scan` in c/scan.c. It keeps the tensors that it points at alive."""

    _fields_ = (
        *((name, c_void_p) for name in ScanInputs._fields[:5]),
        *((name, c_int64) for name in ("delta_rule", "key_heads", "heads", "key_dim", "value_dim")),
    )

    def __init__(self, library: Library, inputs: ScanInputs, tokens: int) -> None:
        (heads, key_dim, value_dim), key_heads = inputs.state_shape, inputs.keys.shape[1]
        if heads % key_heads:
            raise ValueError(f"{heads} heads cannot share {key_heads} key heads.")
        shapes = [(key_heads, key_dim)] * 2 + [(heads, value_dim), (heads,), (heads,)]
        dtypes = [library.dtype] * 3 + [torch.float32] * 2
        self.tensors = []
        for tensor, shape, dtype in zip(inputs.tensors, shapes, dtypes, strict=True):
            require_shape(tensor, tokens, *shape)
            self.tensors.append(tensor.to(dtype).contiguous())
        pointers = map(Tensor.data_ptr, self.tensors)
        super().__init__(*pointers, inputs.delta_rule, key_heads, *inputs.state_shape)


def scan(library: Library, inputs: ScanInputs, segments: Segments, states: Tensor | None) -> Tensor:
    """`Kernels.scan`."""
    if states is None:
        # A copy here lets autograd free the wider tensor that the inputs are views of.
        tensors = (tensor.contiguous() for tensor in inputs.tensors)
        return _Scan.apply(library, segments, inputs.delta_rule, *tensors)
    sources = [at if parent == NO_PARENT else parent for at, parent in enumerate(segments.parents)]
    slots = torch.tensor([sources, range(len(sources))])
    return advance(library, inputs, segments.bounds, slots, states)


def advance(
    library: Library, inputs: ScanInputs, starts: Tensor, slots: Tensor, states: Tensor
) -> Tensor:
    """Run segments in order, each from its row `slots[0]` of the states, and to `slots[1]`."""
    count, scanned = len(starts) - 1, _Inputs(library, inputs, int(starts[-1]))
    require_shape(slots, 2, count)
    require_shape(states, len(states), *inputs.state_shape)
    outputs = torch.empty_like(scanned.tensors[2])
    if not library.scan(scanned, starts, slots, count, states, len(states), outputs):
        raise IndexError("A sequence's slot has no state.")
    return outputs


class _Scan(torch.autograd.Function):
    """A scan from zero states. It keeps no state for the backward pass, which runs it again."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, segments: Segments, delta_rule: bool, *tensors: Any
    ) -> Tensor:
        ctx.library, ctx.segments, ctx.delta_rule = library, segments, delta_rule
        ctx.save_for_backward(*tensors)
        inputs = ScanInputs._make([*tensors, delta_rule])
        states = torch.zeros(len(segments.sizes), *inputs.state_shape, dtype=torch.float32)
        return scan(library, inputs, segments, states)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor) -> _Gradients:
        inputs = ScanInputs._make([*ctx.saved_tensors, ctx.delta_rule])
        chunks = ctx.segments.chunked(_REPLAYED_TOKENS)
        (heads, key_dim, _), tokens, count = (
            inputs.state_shape,
            len(output_grads),
            len(chunks.parents),
        )
        threads = min(torch.get_num_threads(), heads)
        blocks = 2 * count + chunks.size + 1
        scratch = torch.empty(threads, blocks, key_dim, _MAX_COLUMNS, dtype=torch.float32)
        query_key_grads = scratch.new_zeros(2, tokens, heads, key_dim)
        value_grads = torch.empty_like(output_grads, memory_format=torch.contiguous_format)
        gate_grads = scratch.new_zeros(2, tokens, heads)
        ctx.library.scan_backward(
            _Inputs(ctx.library, inputs, tokens),
            *(torch.tensor(chunks.starts), torch.tensor(chunks.parents), count),
            *(scratch, threads, scratch[0].numel(), output_grads.contiguous()),
            *(*query_key_grads, value_grads, *gate_grads),
        )
        if heads != inputs.keys.shape[1]:
            query_key_grads = query_key_grads.unflatten(2, (inputs.keys.shape[1], -1)).sum(3)
        return None, None, None, *query_key_grads, value_grads, *gate_grads
