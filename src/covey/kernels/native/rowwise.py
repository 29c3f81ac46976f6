"""Autograd functions for the C kernels that work row by row: norm, SwiGLU, RoPE and log-softmax."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.kernels.native.library import Library, require_shape

_Gradients = tuple[Tensor | None, ...]


class Kernel(torch.autograd.Function):
    """An autograd function whose `forward` takes no context, so that `run` can skip autograd."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(*arguments)


class AddNorm(Kernel):
    """`Kernels.add_norm` in C. It also returns each row's 1 / RMS, for the backward pass."""

    @staticmethod
    def forward(
        library: Library, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, width = residual.shape
        require_shape(update, rows, width)
        require_shape(weight, width)
        results = torch.empty_like(residual), torch.empty_like(update), residual.new_empty(rows)
        library.add_norm(residual, update, weight, eps, rows, width, *results)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.library, _, _, weight, _ = inputs
        total, normed, scales = output
        ctx.save_for_backward(normed, scales, weight, total if weight.requires_grad else None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor, normed_grad: Tensor, _: Tensor) -> _Gradients:
        normed, scales, weight, total = ctx.saved_tensors
        grads = total_grad.contiguous(), normed_grad.contiguous()
        results = torch.empty_like(grads[0]), torch.empty_like(grads[1])
        ctx.library.add_norm_backward(normed, scales, weight, *grads, *normed.shape, *results)
        weight_grad = None if total is None else scales @ (total * normed_grad)
        return None, *results, weight_grad, None


class SwiGLU(Kernel):
    @staticmethod
    def forward(library: Library, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        require_shape(gate_up, rows, 2 * width)
        y = gate_up.new_empty(rows, width)
        library.swiglu(gate_up, rows, width, y)
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.library, gate_up = inputs
        ctx.save_for_backward(gate_up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> _Gradients:
        (gate_up,) = ctx.saved_tensors
        grad = torch.empty_like(gate_up)
        ctx.library.swiglu_backward(gate_up, y_grad.contiguous(), *y_grad.shape, grad)
        return None, grad


class Rope(Kernel):
    """`Kernels.apply_rope` in C. Its gradient is the same rotation in the other `direction`."""

    @staticmethod
    def forward(
        library: Library, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int, direction: int
    ) -> Tensor:
        rows, heads, head_dim = qkv.shape
        require_shape(cos, rows, head_dim // 2)
        require_shape(sin, rows, head_dim // 2)
        if head_dim % 2 or not 0 <= kv_heads <= heads:
            raise ValueError(f"Cannot rotate {tuple(qkv.shape)} with {kv_heads} key-value heads.")
        rotated = torch.empty_like(qkv)
        library.rotate(qkv, cos, sin, direction, rows, heads, heads - kv_heads, head_dim, rotated)
        return rotated

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.library, _, cos, sin, ctx.kv_heads, ctx.direction = inputs
        ctx.save_for_backward(cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> _Gradients:
        back = *ctx.saved_tensors, ctx.kv_heads, -ctx.direction
        return None, Rope.run(ctx.library, grad.contiguous(), *back), None, None, None, None


class LogProbs(torch.autograd.Function):
    """`Kernels.logprobs` in C. The backward pass overwrites the logits, so it can run only once."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, logits: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        (rows, size), count = logits.shape, targets.shape[1]
        require_shape(targets, rows, count)
        if (targets >= size).any():
            raise IndexError(f"Token {targets.max()} is not in a vocabulary of {size}.")
        chosen = torch.empty(rows, count, dtype=torch.float32)
        normalizers = torch.empty(rows, 2, dtype=torch.float32)
        library.logprobs(logits, targets, temperature, rows, size, count, chosen, normalizers)
        ctx.library, ctx.temperature = library, temperature
        ctx.save_for_backward(logits, targets, normalizers)
        return chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, chosen_grad: Tensor) -> _Gradients:
        logits, targets, normalizers = ctx.saved_tensors
        sizes = *logits.shape, targets.shape[1]
        ctx.library.logprobs_backward(
            logits, targets, ctx.temperature, *sizes, chosen_grad.contiguous(), normalizers
        )
        torch.autograd.graph.increment_version(logits)
        return None, logits.detach(), None, None
