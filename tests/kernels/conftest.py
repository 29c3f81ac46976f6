import platform
from functools import cache

import pytest
import torch

from covey.kernels.native import NativeKernels
from covey.kernels.native.library import BuildError, Library

# Older instruction sets run the code for narrower vectors, and for CPUs without bfloat16.
TARGETS = {"native": ["-march=native"]}
if platform.machine() == "x86_64":
    TARGETS["sse2"] = ["-march=x86-64"]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        TARGETS["avx2"] = ["-march=haswell"]


@cache
def _kernels(dtype, target):
    try:
        return NativeKernels(Library(dtype, TARGETS[target]))
    except BuildError as error:
        if "cannot run" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[*((target, 1) for target in TARGETS), ("native", 2)], ids=str)
def native(request, dtype):
    """The native kernels, for each instruction set and thread count."""
    target, threads = request.param
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    yield _kernels(dtype, target)
    torch.set_num_threads(before)
