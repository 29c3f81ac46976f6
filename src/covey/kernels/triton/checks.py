"""Check each GPU kernel against its reference before its first use, and fall back if it differs.

Triton compiles a kernel anew for each dtype and width, so each of those is checked by itself.
"""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.kernels import hardware

_log = logging.getLogger("covey")

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 3e-2, torch.float32: 5e-4}
"""The largest `relative_error` that rounding explains. Integers must be equal."""


def _as_tuple(outputs: Any, *arguments: Any) -> Sequence[Tensor]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


@dataclass(frozen=True, eq=False)
class Twin:
    """A kernel, the reference that takes the same arguments, and how to compare the two."""

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    example: Callable[..., tuple]
    """From a seeded CPU generator and a variant, to small arguments on the CPU.

    A variant is the values that decide what Triton compiles, such as a dtype and a width. The
    reference gets the same tensors in float32. Those that require a gradient have it compared.
    """
    results: Callable[..., Sequence[Tensor]] = _as_tuple
    """From the outputs and then the arguments of a call, to the tensors to compare."""


@dataclass(frozen=True)
class CheckResult:
    """How one variant of a kernel compared with its reference."""

    name: str
    variant: tuple[Hashable, ...]
    error: float
    """The `relative_error` of the output or gradient that was worst for its tolerance."""
    tolerance: float
    failure: str | None
    """Why the kernel must not be used, or None if it passed."""


class Checks:
    """Runs kernels that have passed their check, and the references of those that failed it."""

    def __init__(self) -> None:
        self._results: dict[Hashable, CheckResult] = {}

    @property
    def results(self) -> list[CheckResult]:
        """Every check so far, in order."""
        return list(self._results.values())

    @property
    def failed(self) -> list[str]:
        """The names of the kernels that their references have replaced."""
        return sorted({result.name for result in self.results if result.failure})

    def run(self, twin: Twin, variant: tuple[Hashable, ...], first: Tensor, *rest: Any) -> Any:
        """Call the kernel with `first, *rest`, or the reference if this variant is not sound."""
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device(first.device):  # Triton launches on the thread's current device.
                return self.run(twin, variant, first, *rest)
        function = twin.kernel if self.passes(twin, variant, first.device) else twin.reference
        return function(first, *rest)

    def passes(self, twin: Twin, variant: tuple[Hashable, ...], device: torch.device) -> bool:
        """Whether this variant of the kernel equals its reference. The first call checks it.

        A check waits for the device, so during a graph capture an unchecked variant does not pass.
        """
        result = self._results.get((twin, variant, device))
        if result is None:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False
            result = compare(twin, variant, device)
            if result.failure and twin.name not in self.failed:
                _log.warning(
                    "Using PyTorch's slower %s, because the Triton kernel %s.",
                    twin.name,
                    result.failure,
                )
            self._results[twin, variant, device] = result
        return result.failure is None


def compare(twin: Twin, variant: tuple[Hashable, ...], device: torch.device) -> CheckResult:
    """Run a kernel and its reference on the twin's example, forward and backward."""
    # The caller may be inside no_grad, autocast, or a checkpoint that counts the saved tensors.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        example = twin.example(torch.Generator().manual_seed(0), *variant)
        try:
            outputs, grads = _evaluate(twin, example, device, reference=False)
        except Exception as error:  # Triton passes on whatever its compilers raise.
            if hardware.is_out_of_memory(error):
                raise
            # A compiler's message quotes the source first.
            reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
            return CheckResult(twin.name, variant, math.inf, 0, f"cannot run here ({reason})")
        expected_outputs, expected_grads = _evaluate(twin, example, device, reference=True)
    # Even a float32 gradient is computed from activations in the narrowest dtype.
    loosest = max(_TOLERANCES.get(x.dtype, 0) for x in example if isinstance(x, Tensor))
    tolerances = [_TOLERANCES.get(output.dtype, 0) for output in outputs] + [loosest] * len(grads)
    errors = map(relative_error, outputs + grads, expected_outputs + expected_grads)
    worst, tolerance = max(
        zip(errors, tolerances, strict=True), key=lambda pair: pair[0] / (pair[1] or 1e-30)
    )
    failure = f"differs from it by {worst:.2g}, where rounding explains {tolerance:g}"
    return CheckResult(twin.name, variant, worst, tolerance, failure if worst > tolerance else None)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the expected value plus the tensor's typical value.

    It is infinite if the shapes differ, or the places of infinities and NaNs.
    """
    if actual.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    actual, expected = actual.double(), expected.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    sizes = expected.nan_to_num(0, 0, 0).abs()
    errors = (actual - expected).abs() / (sizes + sizes.square().mean().sqrt())
    return errors.masked_fill(same, 0).nan_to_num(math.inf, math.inf).max().item()


def _evaluate(
    twin: Twin, example: tuple, device: torch.device, *, reference: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """One side's results on copies of the example, and its gradients for the example."""
    leaves = []

    def place(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        dtype = argument.dtype
        if reference and dtype.is_floating_point:
            dtype = torch.promote_types(dtype, torch.float32)
        copy = argument.detach().to(device, dtype, copy=True)
        if not argument.requires_grad:
            return copy
        leaves.append(copy.requires_grad_())
        return copy.clone()  # A kernel may overwrite its input, which a leaf does not allow.

    arguments = [place(argument) for argument in example]
    function = twin.reference if reference else twin.kernel
    results = twin.results(function(*arguments), *arguments)
    grads: Sequence[Tensor] = ()
    if leaves:
        roots = [result for result in results if result.requires_grad]
        rng = torch.Generator().manual_seed(1)
        # Rounded to bfloat16, so that both sides get the same values.
        seeds = [torch.randn(root.shape, generator=rng).bfloat16().to(root) for root in roots]
        grads = torch.autograd.grad(roots, leaves, seeds)
    return [result.detach().cpu() for result in results], [grad.cpu() for grad in grads]
