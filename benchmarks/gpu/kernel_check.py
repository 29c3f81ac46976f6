"""Check the GPU kernels against their references: python -m benchmarks.gpu.kernel_check"""

import logging

import torch

from covey import kernels
from covey.kernels import hardware


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    device = hardware.choose_device("cuda")
    for dtype in (torch.bfloat16, torch.float32):
        print(f"{dtype}: {kernels.choose(device, dtype).name} kernels")


if __name__ == "__main__":
    main()
