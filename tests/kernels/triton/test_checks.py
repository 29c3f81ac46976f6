import logging
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

from covey import kernels as all_kernels
from covey.kernels import triton as package
from covey.kernels.reference import Kernels
from covey.kernels.triton import TritonKernels, sampling, swiglu
from covey.kernels.triton.checks import Checks, compare, relative_error
from covey.kernels.triton.cutoff import FIND_CUTOFF, typical
from covey.kernels.triton.logprobs import LOGPROBS
from covey.kernels.triton.norm import ADD_NORM
from covey.kernels.triton.rope import ROPE
from covey.types import Sampling
from tests.kernels.triton.harness import DEVICE, ON_GPU, compiling, sizes
from tests.kernels.twins import REFERENCE

pytestmark = pytest.mark.backends


def variants(hidden, vocabulary):
    return [
        (ADD_NORM, (hidden, False)),
        (ADD_NORM, (hidden, True)),
        (swiglu.SWIGLU, (3 * hidden,)),
        (ROPE, (hidden // 16, 2, 128)),
        (ROPE, (hidden // 16, 2, 128, True, False)),
        (LOGPROBS, (vocabulary,)),
        (FIND_CUTOFF, (vocabulary, typical(Sampling(top_p=0.5)))),
        (FIND_CUTOFF, (vocabulary, typical(Sampling(1, 20, 0.5)))),
        (sampling.SAMPLE, (vocabulary, typical(Sampling(0)), 0)),
        (sampling.SAMPLE, (vocabulary, typical(Sampling()), 32)),
        (sampling.SAMPLE, (vocabulary, typical(Sampling(1, 20, 0.5, 2)), 32)),
    ]


@pytest.mark.parametrize(("hidden", "vocabulary"), sizes([(96, 1000)], [(2048, 151936)]))
def test_the_kernels_pass_without_drawing_from_the_global_generator(
    device, dtype, hidden, vocabulary
):
    before = torch.get_rng_state()
    for twin, variant in variants(hidden, vocabulary):
        result = compare(twin, (dtype, *variant), device)
        assert result.failure is None, result
    assert torch.equal(torch.get_rng_state(), before)


@triton.jit
def _forgets_the_last_column(gate_up_ptr, y_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + columns, columns < WIDTH - 1, other=0.0)
    up = tl.load(gate_up_ptr + row * 2 * WIDTH + WIDTH + columns, columns < WIDTH)
    tl.store(y_ptr + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


@triton.jit
def _gives_no_gradient(gate_up_ptr, y_grad_ptr, grad_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.store(grad_ptr + tl.program_id(0) * 2 * WIDTH + columns, 0.0, columns < 2 * WIDTH)


@triton.jit
def _cannot_compile(gate_up_ptr, y_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(y_ptr + tl.arange(0, 3), 0.0)


def swiglu_and_gradient(kernels, gate_up):
    leaf = gate_up.clone().requires_grad_()
    y = kernels.swiglu(leaf)
    return y, torch.autograd.grad(y.sum(), leaf)[0]


@pytest.mark.parametrize(
    ("name", "broken", "reason"),
    [
        ("_swiglu", _forgets_the_last_column, "differs"),
        ("_swiglu_backward", _gives_no_gradient, "differs"),
        ("_swiglu", _cannot_compile, "power of 2"),
    ],
    ids=["forward", "backward", "compiler"],
)
def test_a_broken_kernel_is_replaced_and_named(device, monkeypatch, caplog, name, broken, reason):
    monkeypatch.setattr(swiglu, name, broken)
    kernels = TritonKernels()
    with caplog.at_level(logging.WARNING, "covey"):
        for width in 40, 50, 40:
            gate_up = torch.randn(2, 2 * width, device=device)
            found, expected = (swiglu_and_gradient(each, gate_up) for each in (kernels, REFERENCE))
            assert all(map(torch.equal, found, expected))
        kernels.add_norm(gate_up, gate_up, gate_up[0], 0.1)
    (message,) = caplog.messages
    assert "swiglu" in message
    assert reason in message
    assert kernels.name == "Triton, with PyTorch's swiglu"
    outcomes = [(result.name, result.failure is None) for result in kernels.checks.results]
    assert outcomes == [("swiglu", False), ("swiglu", False), ("add_norm", True)]


def test_the_compilers_own_error_is_reported_on_one_line(monkeypatch):
    monkeypatch.setattr(swiglu, "_swiglu", _cannot_compile)
    with compiling(90):
        result = compare(swiglu.SWIGLU, (torch.float32, 40), torch.device("cpu"))
    assert "power of 2" in result.failure
    assert "\n" not in result.failure


def test_a_sampler_that_is_one_token_off_fails(device):
    def off_by_one(*arguments):
        sampled = sampling.SAMPLE.kernel(*arguments)
        return sampled._replace(tokens=sampled.tokens + 1)

    twin = replace(sampling.SAMPLE, kernel=off_by_one)
    assert compare(twin, (torch.bfloat16, 4000, Sampling(), 0), device).failure


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_backward_pass_is_checked_even_if_the_first_use_has_none(device, monkeypatch, mode):
    for backward, passes in (swiglu._swiglu_backward, True), (_gives_no_gradient, False):
        monkeypatch.setattr(swiglu, "_swiglu_backward", backward)
        kernels = TritonKernels()
        with mode():
            kernels.swiglu(torch.randn(2, 80, device=device))
        assert (kernels.name == "Triton") == passes


def test_the_first_use_can_be_inside_a_checkpoint(device):
    kernels, gate_up = TritonKernels(), torch.randn(2, 80, device=device, requires_grad=True)
    checkpoint(kernels.swiglu, gate_up, use_reentrant=False).sum().backward()
    assert kernels.name == "Triton"
    torch.testing.assert_close(gate_up.grad, swiglu_and_gradient(REFERENCE, gate_up.detach())[1])


def test_running_out_of_memory_does_not_condemn_a_kernel():
    def exhausted(gate_up):
        raise torch.OutOfMemoryError

    checks = Checks()
    with pytest.raises(torch.OutOfMemoryError):
        checks.passes(replace(swiglu.SWIGLU, kernel=exhausted), (torch.float32, 8), DEVICE)
    assert not checks.results


def test_an_unchecked_kernel_is_not_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    checks = Checks()
    assert not checks.passes(swiglu.SWIGLU, (torch.float32, 8), torch.device("cuda"))
    assert not checks.results


def test_only_a_decode_steps_kernels_can_turn_graphs_off(device):
    kernels = TritonKernels()
    kernels.checks.passes(replace(LOGPROBS, kernel=None), (torch.float32, 8), device)
    assert kernels.checks.failed and kernels.capturable
    kernels.checks.passes(replace(swiglu.SWIGLU, kernel=None), (torch.float32, 8), device)
    assert not kernels.capturable


def test_relative_error():
    def error(actual, expected):
        return relative_error(torch.tensor(actual), torch.tensor(expected))

    inf, nan = torch.inf, torch.nan
    assert error([1.0, -inf, nan, 0], [1.0, -inf, nan, 0]) == 0
    assert error([2.0, -2.2], [2.0, -2.0]) == pytest.approx(0.2 / (2 + 2))
    for actual in [1.0, nan], [1.0, inf], [1.0]:
        assert error(actual, [1.0, 1.0]) == inf
    assert error([1.0, -1e30], [1.0, -inf]) == inf


@pytest.fixture
def fresh_choice(monkeypatch):
    monkeypatch.delenv("COVEY_KERNELS", raising=False)
    all_kernels._triton_or_reference.cache_clear()
    yield
    all_kernels._triton_or_reference.cache_clear()


def test_cuda_gets_the_triton_kernels_unless_the_reference_is_asked_for(fresh_choice, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(package, "start_driver", lambda: None)
    assert type(all_kernels.choose(torch.device("cuda"), torch.bfloat16)) is TritonKernels
    monkeypatch.setenv("COVEY_KERNELS", "plain")
    assert type(all_kernels.choose(torch.device("cuda"), torch.bfloat16)) is Kernels


def test_without_a_compiler_for_the_launcher_the_reference_runs(fresh_choice, monkeypatch, caplog):
    def start_driver():
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC.")

    monkeypatch.setattr(package, "start_driver", start_driver)
    with caplog.at_level(logging.WARNING, "covey"):
        chosen = [all_kernels.choose(torch.device("cuda"), torch.bfloat16) for _ in range(2)]
    assert [type(each) for each in chosen] == [Kernels, Kernels]
    (message,) = caplog.messages
    assert "Failed to find C compiler" in message
    assert "\n" not in message
