import pytest
import torch

from covey.kernels import prefix_tree
from covey.kernels.state_cache import TreeRecurrence
from covey.kernels.triton import TritonKernels
from tests.kernels.test_recurrent import LAYERS, SEQUENCES, TREE, Conv, Scan, sample_like_passes
from tests.kernels.triton.harness import ON_GPU, sizes
from tests.kernels.twins import REFERENCE, assert_near

REAL_SIZES = [
    Conv(4, 8192, silu=True),
    Scan(16, 32, 128, 128, delta_rule=True),
    Scan(8, 64, 128, 80, delta_rule=False),
]
SEVERAL_BLOCKS = [Conv(4, 600, silu=True), Scan(1, 2, 200, 24, delta_rule=True)]
each_layer = pytest.mark.parametrize(
    "layer", sizes([*LAYERS.values(), *SEVERAL_BLOCKS], REAL_SIZES)
)


@each_layer
@torch.no_grad()
def test_prefill_and_decode_equal_the_tree(kernels, device, dtype, layer):
    of_tokens, weights = layer.tensors(dtype)
    expected = layer.run(TreeRecurrence(REFERENCE, TREE), *(x.float() for x in of_tokens), *weights)
    placed = ([x.to(device) for x in tensors] for tensors in (of_tokens, weights))
    nodes, outputs = sample_like_passes(kernels, layer, *placed)
    assert_near(outputs.cpu(), expected[nodes], dtype)


@pytest.mark.parametrize("layer", ["conv_silu", "delta_rule"])
@torch.no_grad()
def test_the_steps_pass_their_checks(device, dtype, layer):
    kernels, tensors = TritonKernels(), LAYERS[layer].tensors(dtype)
    sample_like_passes(kernels, LAYERS[layer], *([x.to(device) for x in part] for part in tensors))
    assert [result.failure for result in kernels.checks.results] == [None]


@pytest.mark.skipif(not ON_GPU, reason="On the CPU this would compare the reference with itself.")
@each_layer
def test_gradients_over_a_tree_equal_the_cpus(kernels, device, dtype, layer):
    of_tokens, weights = layer.tensors(dtype)
    direction = torch.randn_like(layer.run(TreeRecurrence(REFERENCE, TREE), *of_tokens, *weights))

    def gradients(recurrence, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        outputs = layer.run(recurrence, *leaves)
        return torch.autograd.grad(outputs, leaves, direction.to(outputs))

    on_gpu = TreeRecurrence(kernels, prefix_tree.pack(SEQUENCES, device))
    actual = gradients(on_gpu, [x.to(device) for x in (*of_tokens, *weights)])
    expected = gradients(TreeRecurrence(REFERENCE, TREE), [x.float() for x in of_tokens] + weights)
    for grad, wanted in zip(actual, expected, strict=True):
        assert_near(grad.cpu(), wanted, dtype)
