"""Grouped linear layers, against each token's experts applied one at a time."""

import pytest
import torch

from covey.kernels.grouped import ExpertGroups, GroupedLora, QuantizedGroupedLinear
from covey.kernels.linear import LoraWeights
from covey.kernels.native.grouped import PackedGroupedLinear
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXPERTS, TOP_K, SCALE = 6, 2, 0.5
# Tokens, inputs, outputs and rank. PyTorch's grouped product takes only the first two's widths.
SIZES = [(1, 48, 56, 3), (1500, 64, 136, 32), (13, 49, 131, 1), (40, 835, 70, 72)]


def problem(tokens, inputs, outputs, rank, dtype):
    """Choices that leave the first and the last expert idle, a weight, and the tensors to train."""
    choices = torch.rand(tokens, EXPERTS - 2).topk(TOP_K).indices + 1
    shapes = [(outputs, inputs), (rank, inputs), (outputs, rank)]
    weight, down, up = (torch.randn(EXPERTS, *s).div(s[1] ** 0.5).bfloat16() for s in shapes)
    x = torch.randn(tokens, inputs).to(dtype)
    return choices, weight.to(dtype), [x, down.float(), up.float()]


def mixed(layer, choices, x, down, up):
    groups = ExpertGroups(choices, EXPERTS)
    adapted = layer.with_lora(GroupedLora(down, up, SCALE))
    return groups.sum_by_token(adapted(groups.ends, groups.by_token, x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("kind", ["trained", "transposed", "quantized"])
@pytest.mark.parametrize("sizes", SIZES[:3], ids=str)
def test_the_reference_equals_each_tokens_merged_weights(dtype, sizes, kind, device):
    choices, weight, tensors = problem(*sizes, dtype)
    if kind == "transposed":
        weight = weight.mT.contiguous().mT
    x, down, up, dense = exact = [t.double().requires_grad_() for t in (*tensors, weight)]
    merged = dense + SCALE * up @ down
    expected = sum((choices == e).sum(1, keepdim=True) * x @ merged[e].T for e in range(EXPERTS))
    *leaves, weight = (t.to(device).requires_grad_() for t in (*tensors, weight))
    if kind == "quantized":
        layer = QuantizedGroupedLinear(weight.detach().to, dtype)
    else:
        layer, leaves = REFERENCE.grouped_linear(weight), [*leaves, weight]
    found = mixed(layer, choices.to(device), *leaves[:3])
    grad = torch.randn_like(expected).bfloat16()
    results = [found, *torch.autograd.grad(found, leaves, grad.to(found))]
    wanted = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for actual, value in zip(results, wanted, strict=False):
        assert_near(actual.detach().cpu(), value.detach().float(), dtype)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_native_equals_the_reference(native, dtype, sizes):
    choices, weight, tensors = problem(*sizes, dtype)

    def call(kernels, x, down, up):
        return mixed(kernels.grouped_linear(weight.to(x.dtype)), choices, x, down, up)

    assert_twins(native, call, tensors, dtype)


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_gets_the_bits_that_its_expert_gives_it_alone(native, dtype, int8):
    choices, weight, (x, down, up) = problem(20, 130, 200, 5, dtype)
    groups, layer = ExpertGroups(choices, EXPERTS), native.grouped_linear(weight, int8=int8)
    if not isinstance(layer, PackedGroupedLinear):
        pytest.skip("Here the products are PyTorch's.")
    with torch.no_grad():
        found = layer.with_lora(GroupedLora(down, up, SCALE))(groups.ends, groups.by_token, x)
        for row, e, y in zip(groups.by_token(x), groups.experts, found, strict=True):
            alone = native.linear(weight[e], None, int8=int8)
            assert torch.equal(
                y, alone.with_lora([LoraWeights(down[e], up[e], SCALE, 0)])(row[None])[0]
            )
        with pytest.raises(IndexError, match="do not cover"):
            layer(groups.ends + 1, groups.by_token, x)


def test_int8_rounds_a_little():
    torch.manual_seed(0)
    choices, weight, tensors = problem(20, 130, 200, 5, torch.float32)
    exact, rounded = (
        mixed(REFERENCE.grouped_linear(weight, int8=int8), choices, *tensors)
        for int8 in (False, True)
    )
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 2e-2


def test_each_row_gets_its_own_choices_value_and_returns_its_gradient():
    groups = ExpertGroups(torch.tensor([[2, 0], [0, 1]]), 4)
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    rows = groups.by_choice(values)
    assert (groups.ends.tolist(), rows[:, 0].tolist()) == ([2, 3, 4, 4], [2, 3, 4, 1])
    assert torch.equal(torch.autograd.grad(rows, values, rows)[0], values)


@NEEDS_GPU
def test_a_layer_does_not_wait_for_a_gpu_that_has_a_grouped_kernel():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("On this card PyTorch loops over the experts.")
    choices, weight, tensors = problem(*SIZES[0], torch.bfloat16)
    arguments = [t.cuda() for t in (choices, *tensors)]
    layer = REFERENCE.grouped_linear(weight.cuda())
    torch.cuda.set_sync_debug_mode("error")
    try:
        mixed(layer, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
