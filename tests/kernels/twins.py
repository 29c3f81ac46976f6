"""Compare a kernel with its reference twin, which runs in float32 on the same rounded inputs."""

import torch

from covey.kernels.reference import Kernels

REFERENCE = Kernels()


def assert_near(actual, expected, dtype):
    """Within a few roundings of the dtype: of each value, or of its row's typical value."""
    assert actual.shape == expected.shape
    tolerance = 2e-2 if dtype == torch.bfloat16 else 2e-5
    finite = expected.isfinite()
    assert torch.equal(actual[~finite].float(), expected[~finite])
    typical = expected[finite].square().mean().sqrt()
    errors = (actual.float() - expected).abs() / (expected.abs() + typical + 1e-6)
    assert errors[finite].max() < 2 * tolerance
    assert errors[finite].mean() < tolerance / 6


def assert_twins(native, call, inputs, dtype):
    """`call(kernels, *inputs)` gives the same values, and the same gradients for the inputs."""

    def run(kernels, tensors):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        outputs = call(kernels, *(leaf.clone() for leaf in leaves))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        seeded = torch.Generator().manual_seed(1)
        grads = [torch.randn(y.shape, generator=seeded).bfloat16().to(y) for y in outputs]
        return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads)]

    results = run(native, inputs)
    for actual, expected in zip(results, run(REFERENCE, [x.float() for x in inputs]), strict=True):
        assert_near(actual, expected, dtype)
    assert all(map(torch.equal, results, run(native, inputs)))
    with torch.no_grad():
        outputs = call(native, *inputs)
    assert torch.equal(outputs[0] if isinstance(outputs, tuple) else outputs, results[0])
