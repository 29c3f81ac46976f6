"""The GPU benchmark's check of the kernels. It is tested here, where Triton can be interpreted."""

import importlib
import pkgutil
from dataclasses import replace

import pytest

import covey.kernels
from benchmarks.gpu import kernel_check
from covey.kernels import triton
from covey.kernels.triton.checks import Twin

pytestmark = pytest.mark.backends


@pytest.fixture
def job(device, monkeypatch):
    kernels = triton.TritonKernels()
    monkeypatch.setattr(covey.kernels, "choose", lambda *_: kernels)
    return {"shapes": ["tiny"], "device": device.type, "dtype": "bfloat16"}


def test_every_kernel_is_checked_and_a_wrong_one_fails_the_run(job, monkeypatch, capsys):
    right = triton.SWIGLU
    monkeypatch.setattr(triton, "SWIGLU", replace(right, kernel=lambda x: 2 * right.kernel(x)))
    with pytest.raises(SystemExit, match=r"replace: swiglu\.$"):
        kernel_check.main(job)
    shown = {line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[2:]}
    found = pkgutil.iter_modules(triton.__path__, "covey.kernels.triton.")
    values = (v for each in found for v in vars(importlib.import_module(each.name)).values())
    assert shown == {value.name for value in values if isinstance(value, Twin)}
