import subprocess
import sys

import pytest

from covey.backends.distributed import ROLE_VARIABLE, torchrun
from covey.errors import InputError


def test_joining_costs_a_lone_process_no_import_of_torch():
    program = "import sys; from covey.backends.distributed import torchrun; torchrun.join(); "
    subprocess.run([sys.executable, "-c", program + "sys.exit('torch' in sys.modules)"], check=True)


def test_half_of_torchruns_variables_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match="WORLD_SIZE is 4, but RANK is not set"):
        torchrun.join()


@pytest.mark.parametrize("size", ["", "1", "auto"])
def test_a_stray_world_size_means_a_lone_process(monkeypatch, size):
    monkeypatch.setenv("WORLD_SIZE", size)
    assert not torchrun.has_ranks()


def test_a_worker_never_starts_a_run(monkeypatch):
    monkeypatch.setenv(ROLE_VARIABLE, "worker")
    with pytest.raises(InputError, match="`__main__` guard"):
        torchrun.join()
