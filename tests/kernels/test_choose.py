import logging
import shutil
import sys

import pytest
import torch

from covey import kernels
from covey.errors import InputError
from covey.kernels.native import NativeKernels
from covey.kernels.native.library import Library
from covey.kernels.reference import Kernels

CPU = torch.device("cpu")
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="there is no C compiler")


@pytest.fixture(autouse=True)
def fresh_choice(monkeypatch):
    monkeypatch.delenv("COVEY_KERNELS", raising=False)
    choices = kernels._native_or_reference, kernels._triton_or_reference
    for choice in choices:
        choice.cache_clear()
    yield
    for choice in choices:
        choice.cache_clear()


@needs_gcc
def test_native_kernels_are_for_the_cpu(dtype):
    assert isinstance(kernels.choose(CPU, dtype), NativeKernels)
    assert type(kernels.choose(torch.device("meta"), dtype)) is Kernels


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        ("no-such-compiler", "cannot run the C compiler 'no-such-compiler'"),
        pytest.param("gcc -Dfloat=broken", "'gcc' failed: ", marks=needs_gcc),
    ],
)
def test_without_a_build_reference_kernels_run(monkeypatch, tmp_path, caplog, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with caplog.at_level(logging.WARNING, "covey"):
        chosen = [kernels.choose(CPU, torch.float32) for _ in range(2)]
    assert [each.name for each in chosen] == ["PyTorch", "PyTorch"]
    (message,) = caplog.messages
    assert reason in message
    assert "\n" not in message
    assert not list(tmp_path.glob("covey/*"))


def test_without_triton_reference_kernels_run_on_cuda(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "covey.kernels.triton", raising=False)
    with caplog.at_level(logging.WARNING, "covey"):
        chosen = [kernels.choose(torch.device("cuda"), torch.bfloat16) for _ in range(2)]
    assert [each.name for each in chosen] == ["PyTorch", "PyTorch"]
    (message,) = caplog.messages
    assert "install the version of Triton" in message


def test_reference_kernels_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    assert type(kernels.choose(CPU, torch.float32)) is Kernels
    monkeypatch.setenv("COVEY_KERNELS", "plane")
    with pytest.raises(InputError, match="COVEY_KERNELS is 'plane'"):
        kernels.choose(CPU, torch.float32)


@needs_gcc
def test_a_build_is_cached_and_a_damaged_one_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    Library(torch.float32)
    (built,) = tmp_path.glob("first/covey/*")
    inode = built.stat().st_ino
    Library(torch.float32)
    assert built.stat().st_ino == inode

    damaged = tmp_path / "second" / "covey" / built.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(built.read_bytes()[: built.stat().st_size // 2])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    Library(torch.float32)
    assert damaged.read_bytes() == built.read_bytes()


@needs_gcc
def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    chosen = kernels.choose(CPU, torch.float32)
    assert isinstance(chosen, NativeKernels)
    assert chosen.swiglu(torch.tensor([[20.0, 2.0]])).item() == pytest.approx(40)
