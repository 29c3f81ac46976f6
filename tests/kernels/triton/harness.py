"""Run Triton kernels with no GPU: in Triton's interpreter, or only as far as compiling them.

Both work in one process, on kernels that were imported as usual.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

from covey.kernels.triton import TritonKernels
from covey.kernels.triton.checks import Checks

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most that one program may use, by compute capability."""


def sizes(interpreted, on_gpu):
    """Test cases: small ones everywhere, and also realistic ones on a GPU."""
    return [*interpreted, *on_gpu] if ON_GPU else interpreted


class _NoChecks(Checks):
    def passes(self, twin, variant, device):
        return True


def unchecked_kernels():
    """Kernels that never fall back, so that a test cannot compare the reference with itself."""
    kernels = TritonKernels()
    kernels.checks = _NoChecks()
    return kernels


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _widen(handle):
    """The interpreter holds bfloat16 as 16-bit integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    bits = handle.data.astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


@contextmanager
def interpreting():
    """Run every launch in the interpreter, on CPU tensors. Yields the launched kernels' names.

    The interpreter is corrected to treat bfloat16 as a GPU does: by itself it rounds towards
    zero, and `tl.dot` multiplies the bit patterns.
    """
    builder, launched = interpreter.InterpreterBuilder, []
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, source, to):
        if to.scalar != tl.bfloat16:
            return cast(self, _widen(source), to)
        rounded = torch.tensor(_widen(source).data).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        return dot(self, _widen(a), _widen(b), *rest)

    def launch(kernel, *arguments, **options):
        launched.append(kernel.__name__)
        # Triton's own functions, such as tl.sum, reach the language through `tl.core`.
        language = interpreter._patch_lang(SimpleNamespace(__globals__={"core": tl.core}))
        try:
            with np.errstate(all="ignore"):
                _interpreted(kernel.fn).run(*arguments, **options)
        finally:
            language.restore()

    def call(helper, *arguments, **options):
        return _interpreted(helper.fn).rewrite()(*arguments, **options)

    with (
        patch.object(jit.JITFunction, "run", launch),
        patch.object(jit.JITFunction, "__call__", call),
        patch.object(builder, "cast_impl", rounding_cast),
        patch.object(builder, "create_dot", widening_dot),
    ):
        yield launched


@contextmanager
def watching_memory(watch):
    """Call `watch(addresses, itemsize)` before each load and store of the interpreter."""
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def report(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        watch(addresses, -(-pointers.get_element_ty().primitive_bitwidth // 8))

    def watched_load(self, pointers, mask, *rest):
        report(pointers, mask)
        return load(self, pointers, mask, *rest)

    def watched_store(self, pointers, values, mask, *rest):
        report(pointers, mask)
        return store(self, pointers, values, mask, *rest)

    with patch.multiple(
        builder, create_masked_load=watched_load, create_masked_store=watched_store
    ):
        yield


@contextmanager
def counting_traffic():
    """Interpret every launch. Yields a list with the bytes of each load and store."""
    moved = []
    with interpreting(), watching_memory(lambda places, size: moved.append(len(places) * size)):
        yield moved


@dataclass(frozen=True)
class Binary:
    """One compiled kernel, and what it needs of a GPU."""

    name: str
    digest: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


@contextmanager
def compiling(capability):
    """Compile every launch for a GPU, and run none. Yields a list with each launch's `Binary`.

    Triton specializes on the arguments just as it would on that GPU. Tensors may be on "meta".
    """
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, binaries = jit.JITFunction.run, []

    def compile_only(kernel, *arguments, warmup, **options):
        binaries.append(_inspect(run(kernel, *arguments, warmup=True, **options)))

    with (
        patch.object(jit, "driver", SimpleNamespace(active=driver)),
        patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield binaries


@cache
def _inspect(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shared = compiled.metadata.shared
    return Binary(compiled.name, compiled.hash, registers, stack, shared, compiled.asm["ptx"])
