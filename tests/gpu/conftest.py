"""These tests run on the GPU if there is one, and otherwise on the simulated device."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]

_HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def gpu(request):
    """Makes `device="cuda"` work. It is the simulator's `Device`, or None on a real GPU."""
    return None if _HAS_GPU else request.getfixturevalue("simulator")


@pytest.fixture
def simulator():
    """The simulated `Device`, for tests that read its ledger."""
    if _HAS_GPU:
        pytest.skip("A real GPU cannot be mixed with the simulated one.")
    from tests.gpu.simulator import simulated

    with simulated() as device:
        yield device
