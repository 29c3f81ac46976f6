"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture
def device():
    """The device on which Triton kernels run during this test."""
    from tests.kernels.triton import flash, harness

    if harness.ON_GPU:
        yield harness.DEVICE
        return
    with harness.interpreting(), flash.on_the_cpu():
        yield harness.DEVICE


@pytest.fixture
def kernels(device):
    """The Triton kernels, without the check that would replace a wrong one."""
    from tests.kernels.triton import harness

    return harness.unchecked_kernels()
