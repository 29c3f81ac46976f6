import pytest
import torch

from covey.types import NO_TOKEN
from tests.kernels.triton.harness import ON_GPU, sizes
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

pytestmark = pytest.mark.backends


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    ("rows", "width"),
    sizes([(1, 64), (5, 7), (35, 301)], [(1, 2048), (4099, 2560), (513, 4096), (33, 8192)]),
)
def test_add_norm(kernels, device, dtype, rows, width, trained):
    residual, update = torch.randn(2, rows, width, device=device)
    weight = torch.randn(width, device=device)
    weight[3] = 0

    def call(kernels, residual, update, weight=weight):
        return kernels.add_norm(residual, update, weight, 0.1)

    inputs = [residual, update.to(dtype), weight]
    assert_twins(kernels, call, inputs if trained else inputs[:2], dtype)


@pytest.mark.parametrize(
    ("rows", "width"), sizes([(1, 48), (5, 7), (3, 2100)], [(1, 6144), (4099, 9728)])
)
def test_swiglu(kernels, device, dtype, rows, width):
    gate_up = 3 * torch.randn(rows, 2 * width, device=device)
    assert_twins(kernels, lambda kernels, x: kernels.swiglu(x), [gate_up.to(dtype)], dtype)


def test_swiglu_of_extreme_gates(kernels, device, dtype):
    gate_up = torch.tensor([[-1e4, -100, 0, 100, 1e4, 1, 1, 1, 1, 1]], device=device)
    assert_twins(kernels, lambda kernels, x: kernels.swiglu(x), [gate_up.to(dtype)], dtype)


@pytest.mark.parametrize("norms", ["none", "frozen", "trained"])
@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "head_dim"),
    sizes(
        [(1, 9, 3, 64), (18, 4, 2, 80), (2, 3, 3, 96), (2, 14, 2, 128), (2, 8, 1, 256)],
        [(1, 16, 8, 128), (1027, 32, 8, 128)],
    ),
)
def test_apply_rope(kernels, device, dtype, rows, heads, kv_heads, head_dim, norms):
    qkv = torch.randn(rows, heads + 2 * kv_heads, head_dim, device=device).to(dtype)
    angles = 3 * torch.randn(rows, head_dim // 2, device=device)
    weights = torch.randn(2, head_dim, device=device).unbind()

    def call(kernels, qkv, *trained):
        qk_norms = None if norms == "none" else trained or weights
        return kernels.apply_rope(qkv, angles.cos(), angles.sin(), kv_heads, qk_norms, 0.1)

    assert_twins(kernels, call, [qkv, *weights] if norms == "trained" else [qkv], dtype)


@pytest.mark.parametrize(
    ("rows", "vocabulary", "count"),
    sizes([(3, 5, 6), (4, 56, 70), (2, 17001, 6)], [(300, 151936, 33), (7, 50257, 6)]),
)
def test_logprobs(kernels, device, dtype, rows, vocabulary, count):
    logits = (3 * torch.randn(rows, vocabulary, device=device) + 20).to(dtype)
    logits[0, : vocabulary // 2] = -torch.inf
    targets = torch.randint(vocabulary // 2, vocabulary, (rows, count), device=device)
    targets[:, -1], targets[::2, 4] = targets[:, 0], NO_TOKEN
    assert_twins(kernels, lambda kernels, x: kernels.logprobs(x, targets, 0.7), [logits], dtype)
    expected = REFERENCE.logprobs(logits, targets, 0.7)
    assert_near(kernels.logprobs(logits, targets, 0.7), expected, torch.float32)


def test_the_gradient_of_a_near_certain_token_survives_rounding(kernels, device, dtype):
    logits = torch.tensor([[8.0, 0, 0]], dtype=dtype, device=device, requires_grad=True)
    kernels.logprobs(logits.clone(), torch.tensor([[0]], device=device), 1.0).sum().backward()
    rest = 1 - logits.detach().double().softmax(-1)[0, 0]
    assert logits.grad[0, 0].item() == pytest.approx(rest.item(), rel=0.01)


def test_overwritten_logits_cannot_be_used_again(kernels, device):
    logits = torch.randn(2, 9, device=device, requires_grad=True)
    loss = kernels.logprobs(logits.clone(), torch.tensor([[0], [1]], device=device), 1.0).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_broken_logit_or_a_target_outside_the_vocabulary_gives_nan(kernels, device):
    logits = torch.zeros(4, 9, device=device)
    logits[0, 5], logits[1, 5] = torch.nan, torch.inf
    targets = torch.tensor([[0], [0], [9], [8]], device=device)
    assert kernels.logprobs(logits, targets, 1.0).isnan()[:, 0].tolist() == [1, 1, 1, 0]


def test_strided_inputs_and_gradients(kernels, device):
    def gradient(kernels):
        leaf = torch.linspace(-3, 3, 120, device=device).view(24, 5).requires_grad_()
        _, normed = kernels.add_norm(leaf.T, leaf.T.flip(1), leaf[:, 1], 0.1)
        return torch.autograd.grad(kernels.swiglu(normed[:, 2:]).sum(), leaf)[0]

    assert_near(gradient(kernels), gradient(REFERENCE), torch.float32)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_rows_beyond_32_bit_offsets(kernels, device):
    if torch.cuda.mem_get_info(device)[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB on the GPU")
    x = torch.randn(2**19 + 8, 4096, dtype=torch.bfloat16, device=device)
    weight, angles = torch.randn(4096, device=device), torch.randn(len(x), 64, device=device)
    targets = torch.randint(4096, (len(x), 1), device=device)
    calls = [
        lambda kernels, x: kernels.add_norm(x.float(), x, weight, 0.1)[1],
        lambda kernels, x: kernels.swiglu(x),
        lambda kernels, x: kernels.apply_rope(
            x.view(-1, 32, 128), angles[-len(x) :], angles[-len(x) :], 8
        ),
        lambda kernels, x: kernels.logprobs(x, targets[-len(x) :], 1.0),
    ]
    for call in calls:
        expected = call(REFERENCE, x[-4:].float())
        assert_near(call(kernels, x)[-4:], expected, torch.bfloat16)
