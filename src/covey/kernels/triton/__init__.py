"""Kernels in Triton for NVIDIA GPUs. Importing this package needs Triton, which is optional."""

import triton

from covey.kernels.reference import Kernels


def start_driver() -> None:
    """Start Triton's driver, which compiles a small C module. Raises if that is not possible."""
    triton.runtime.driver.active.get_current_target()


class TritonKernels(Kernels):
    """Calls the Triton kernels."""

    name = "Triton"
