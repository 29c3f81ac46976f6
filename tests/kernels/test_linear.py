import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from covey.kernels.linear import LoraWeights
from covey.kernels.native.linear import PackedLinear
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

# Rows, inputs, outputs, and each adapter's start, outputs and rank.
SIZES = [
    (1, 48, 56, []),
    (7, 1, 1, [(0, 1, 1)]),
    (13, 49, 131, [(0, 37, 3), (37, 94, 1)]),
    (64, 128, 320, [(0, 192, 32), (192, 64, 32), (256, 64, 32)]),
    (401, 835, 150, [(67, 70, 72)]),
    (30, 70, 1601, []),
]


def packed(native, weight):
    """covey's own product, even on a CPU where `native.linear` would choose PyTorch's."""
    return PackedLinear(native._library, weight, None, int8=False)


def adapter_matrices(inputs, spans):
    shapes = [shape for _, outputs, rank in spans for shape in [(rank, inputs), (outputs, rank)]]
    return [(torch.randn(shape) / shape[1] ** 0.5).bfloat16().float() for shape in shapes]


def adapters(matrices, spans):
    pairs = zip(matrices[::2], matrices[1::2], spans, strict=True)
    return [LoraWeights(down, up, 0.5, start) for down, up, (start, *_) in pairs]


@pytest.mark.parametrize(("rows", "inputs", "outputs", "spans"), SIZES)
def test_equals_the_reference(native, dtype, rows, inputs, outputs, spans):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype)

    def call(kernels, x, *matrices):
        layer = kernels.linear(weight.to(x.dtype), bias.to(x.dtype) if rows % 2 else None)
        return layer.with_lora(adapters(matrices, spans))(x)

    x = torch.randn(rows, inputs).to(dtype)
    assert_twins(native, call, [x, *adapter_matrices(inputs, spans)], dtype)


@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 2, 1), (7, 130, 70), (49, 834, 451), (600, 64, 65)]
)
def test_a_bfloat16_checkpoint_takes_half_the_memory_and_changes_no_bit(
    native, rows, inputs, outputs
):
    exact = torch.randn(outputs, inputs).bfloat16().float()
    # One more output, which bfloat16 cannot hold, keeps the whole weight in float32.
    layers = [native.linear(w, None) for w in (exact, torch.cat([exact, exact[:1] / 3.1]))]
    x, grad = torch.randn(rows, inputs, requires_grad=True), torch.randn(rows, outputs)
    halved, whole = (layer(x)[:, :outputs] for layer in layers)
    assert_near(halved, x @ exact.T, torch.float32)
    assert torch.equal(halved, whole)
    assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (halved, whole)))
    assert [layer.packed.weight.depth for layer in layers] == [inputs // 2, inputs]


def test_the_reference_equals_merged_weight():
    torch.manual_seed(0)
    weight, bias, x = torch.randn(9, 5), torch.randn(9), torch.randn(4, 5)
    spans = [(0, 3, 2), (5, 4, 1)]
    low_ranks = adapters(adapter_matrices(5, spans), spans)
    merged = weight.clone()
    for down, up, scale, start in low_ranks:
        merged[start : start + len(up)] += scale * up @ down
    assert_near(
        REFERENCE.linear(weight, bias).with_lora(low_ranks)(x), x @ merged.T + bias, x.dtype
    )


def test_a_row_does_not_depend_on_the_others(native, dtype):
    spans = [(3, 90, 8)]
    layer = packed(native, torch.randn(100, 99).to(dtype))
    layer = layer.with_lora(adapters(adapter_matrices(99, spans), spans))
    x = torch.randn(200, 99).to(dtype)
    x[4], x[6] = torch.nan, torch.inf
    assert torch.equal(layer(x)[5:6], layer(x[5:6]))
    assert torch.equal(layer(x)[7:], layer(x[7:]))


def test_adapters_are_a_snapshot_and_leave_the_base_alone(native, dtype):
    base, x = native.linear(torch.randn(8, 6).to(dtype), None), torch.randn(3, 6).to(dtype)
    before, matrices = base(x), adapter_matrices(6, [(0, 8, 2)])
    layer = base.with_lora(adapters(matrices, [(0, 8, 2)]))
    with_lora = layer(x)
    matrices[0].zero_()
    assert torch.equal(layer(x), with_lora)
    assert torch.equal(base(x), before)
    assert not torch.equal(with_lora, before)


def test_checkpointing_gives_the_same_gradients(native, dtype):
    matrices = [matrix.requires_grad_() for matrix in adapter_matrices(6, [(0, 8, 2)])]
    layer = native.linear(torch.randn(8, 6).to(dtype), None)
    layer, x = layer.with_lora(adapters(matrices, [(0, 8, 2)])), torch.randn(3, 6).to(dtype)

    def loss(x):
        return native.swiglu(layer(x)).sum()

    recomputed = torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), matrices)
    assert all(map(torch.equal, recomputed, torch.autograd.grad(loss(x), matrices)))


def test_a_trained_weight_gets_its_gradient(native, dtype):
    weight = torch.randn(8, 6).to(dtype).requires_grad_()
    native.linear(weight, None)(torch.ones(3, 6, dtype=dtype)).sum().backward()
    assert torch.equal(weight.grad, torch.full_like(weight, 3))


def test_the_unpacked_weight_is_let_go(native, dtype):
    weight = torch.randn(8, 6).to(dtype)
    layer, reference = packed(native, weight), weakref.ref(weight)
    del weight
    assert reference() is None
    assert layer.outputs == 8


def test_wrong_tensors_are_refused(native, dtype):
    layer = packed(native, torch.randn(8, 6).to(dtype))
    with pytest.raises(ValueError, match="shape"):
        layer(torch.zeros(2, 5, dtype=dtype))
    with pytest.raises(TypeError, match="contiguous"):
        layer(torch.zeros(2, 6, dtype=torch.float16))
    with pytest.raises(ValueError, match="passes the 8 outputs"):
        layer.with_lora([LoraWeights(torch.zeros(2, 6), torch.zeros(4, 2), 1.0, 5)])


@pytest.mark.parametrize(("rows", "inputs", "outputs", "spans"), SIZES)
def test_int8_equals_the_reference(native, dtype, rows, inputs, outputs, spans):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias, x = torch.randn(outputs).to(dtype), torch.randn(rows, inputs).to(dtype)
    low_ranks = adapters(adapter_matrices(inputs, spans), spans)
    actual = PackedLinear(native._library, weight, bias, int8=True).with_lora(low_ranks)(x)
    expected = REFERENCE.linear(weight.float(), bias.float(), int8=True).with_lora(low_ranks)(
        x.float()
    )
    # A value that is halfway between two integers may round either way.
    assert_near(actual, expected, torch.bfloat16)
    assert dtype == torch.bfloat16 or (actual - expected).abs().median() < 1e-5


def test_int8_keeps_small_inputs_beside_an_outlier(native, dtype):
    weight, x = torch.randn(200, 256).to(dtype), torch.randn(9, 256).to(dtype)
    x[:, 3], weight[:, 3] = 100, 0
    exact = x.float() @ weight.float().T
    # Rounded as they are, the small inputs would be 23% wrong.
    assert (native.linear(weight, None, int8=True)(x) - exact).norm() < 0.07 * exact.norm()


def test_int8_keeps_zeros_and_does_not_hide_broken_inputs(native, dtype):
    x = torch.zeros(3, 70, dtype=dtype)
    x[1, 69], x[2, 0] = torch.nan, torch.inf
    y = native.linear(torch.randn(8, 70).to(dtype), None, int8=True)(x)
    assert (y[0] == 0).all()
    assert not y[1:].isfinite().any()


def test_an_update_smaller_than_a_step_of_bfloat16_still_moves_the_mean_output():
    torch.manual_seed(0)
    x, weight = torch.rand(256, 64).bfloat16() + 1, (torch.rand(256, 64) / 32).bfloat16()
    adapter = LoraWeights(torch.ones(1, 64) / 64, torch.full((256, 1), 1e-3), 1.0, 0)
    layer = REFERENCE.linear(weight, None)
    change = layer.with_lora([adapter])(x).double() - layer(x).double()
    assert change.mean() == pytest.approx(1.5e-3, rel=0.1)
