import pytest
import torch

from covey.types import NO_TOKEN, Sampling
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

SIZES = [(1, 48), (5, 7), (70, 301)]


@pytest.mark.parametrize(("rows", "width"), SIZES)
def test_add_norm(native, dtype, rows, width):
    inputs = [torch.randn(rows, width), torch.randn(rows, width).to(dtype), torch.randn(width)]
    inputs[2][3] = 0
    assert_twins(native, lambda kernels, *x: kernels.add_norm(*x, 0.1), inputs, dtype)


@pytest.mark.parametrize(("rows", "width"), SIZES)
def test_rms_norm(native, dtype, rows, width):
    inputs = [torch.randn(2, rows, width).to(dtype), torch.randn(width)]
    assert_twins(native, lambda kernels, *x: kernels.rms_norm(*x, 0.1), inputs, dtype)


def test_add_norm_with_a_frozen_weight(native, dtype):
    weight, inputs = torch.randn(50), [torch.randn(9, 50), torch.randn(9, 50).to(dtype)]
    assert_twins(native, lambda kernels, *x: kernels.add_norm(*x, weight, 1e-5), inputs, dtype)


@pytest.mark.parametrize(("rows", "width"), SIZES)
def test_swiglu(native, dtype, rows, width):
    gate_up = (3 * torch.randn(rows, 2 * width)).to(dtype)
    assert_twins(native, lambda kernels, x: kernels.swiglu(x), [gate_up], dtype)


def test_swiglu_of_extreme_gates(native, dtype):
    gate_up = torch.tensor([[-1e4, -100, 0, 100, 1e4, 1, 1, 1, 1, 1]]).to(dtype)
    assert_twins(native, lambda kernels, x: kernels.swiglu(x), [gate_up], dtype)


@pytest.mark.parametrize(("rows", "head_dim"), [(1, 8), (5, 42), (70, 64)])
def test_apply_rope(native, dtype, rows, head_dim):
    angles = 3 * torch.randn(rows, head_dim // 2)

    def call(kernels, qkv):
        return kernels.apply_rope(qkv, angles.cos(), angles.sin(), 2)

    assert_twins(native, call, [torch.randn(rows, 8, head_dim).to(dtype)], dtype)


@pytest.mark.parametrize(("rows", "size"), [(3, 5), (9, 56), (20, 2051)])
def test_logprobs(native, dtype, rows, size):
    logits = (3 * torch.randn(rows, size) + 20).to(dtype)
    targets = torch.randint(size, (rows, 6))
    targets[:, 1], targets[::2, 4] = targets[:, 0], NO_TOKEN
    assert_twins(native, lambda kernels, x: kernels.logprobs(x, targets, 0.7), [logits], dtype)
    expected = REFERENCE.logprobs(logits, targets, 0.7)
    assert_near(native.logprobs(logits, targets, 0.7), expected, torch.float32)


def test_the_gradient_of_a_near_certain_token_survives_rounding(native, dtype):
    logits = torch.tensor([[8.0, 0, 0]], dtype=dtype, requires_grad=True)
    native.logprobs(logits.clone(), torch.tensor([[0]]), 1.0).sum().backward()
    rest = 1 - logits.detach().double().softmax(-1)[0, 0]
    assert logits.grad[0, 0].item() == pytest.approx(rest.item(), rel=0.01)


def test_overwritten_logits_cannot_be_used_again(native, dtype):
    logits = torch.randn(2, 9).to(dtype).requires_grad_()
    loss = native.logprobs(logits.clone(), torch.tensor([[0], [1]]), 1.0).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_target_outside_the_vocabulary_is_refused(native, dtype):
    with pytest.raises(IndexError, match="vocabulary of 9"):
        native.logprobs(torch.zeros(1, 9, dtype=dtype), torch.tensor([[9]]), 1.0)


@pytest.mark.parametrize("temperature", [0.0, 0.7, 1.0])
@pytest.mark.parametrize(("size", "top_logprobs"), [(5, 5), (56, 0), (1031, 32), (20000, 32)])
def test_sample(native, dtype, size, top_logprobs, temperature):
    logits = (3 * torch.randn(24, size)).to(dtype)
    logits[::2, ::3] = -torch.inf
    logits[1, 3:] = -torch.inf
    uniforms = torch.rand(24, dtype=torch.float64)
    sampled = native.sample(logits, uniforms, Sampling(temperature), top_logprobs)
    expected = REFERENCE.sample(logits, uniforms, Sampling(temperature), top_logprobs)
    assert torch.equal(sampled.tokens, expected.tokens)
    assert_near(sampled.logprobs, expected.logprobs, torch.float32)
    assert_near(sampled.entropy, expected.entropy, torch.float32)
    if top_logprobs:
        # Tied tokens may come in any order, so the ids are checked through their probabilities.
        assert_near(sampled.head_logprobs, expected.head_logprobs, torch.float32)
        of_ids = REFERENCE.logprobs(logits, sampled.head_ids, temperature or 1.0)
        assert_near(of_ids, expected.head_logprobs, torch.float32)
        assert torch.equal(sampled.head_ids == NO_TOKEN, expected.head_ids == NO_TOKEN)
        assert all(len(ids[ids >= 0].unique()) == (ids >= 0).sum() for ids in sampled.head_ids)


def test_extreme_uniforms_never_sample_an_impossible_token(native, dtype):
    logits = torch.full((2, 2000), -torch.inf, dtype=dtype)
    logits[:, 600:1100] = torch.randn(500)
    uniforms = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    for kernels in (native, REFERENCE):
        assert kernels.sample(logits, uniforms, Sampling(), 0).tokens.tolist() == [600, 1099]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_logits_sample_a_real_token_with_no_probability(native, dtype, temperature):
    logits = torch.randn(4, 600).to(dtype)
    logits[0, 5], logits[1, 599], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    sampled = native.sample(logits, torch.rand(4, dtype=torch.float64), Sampling(temperature), 4)
    assert ((sampled.tokens >= 0) & (sampled.tokens < 600)).all()
    assert ((sampled.head_ids >= NO_TOKEN) & (sampled.head_ids < 600)).all()
    assert sampled.logprobs.isnan().all()
