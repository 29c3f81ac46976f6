import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from covey.maths.truncation import reshape
from covey.types import NO_TOKEN, Sampling


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.7])
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(0, 1.0), (5, 1.0), (9000, 1.0), (0, 0.9), (0, 0.01), (300, 0.8)]
)
def test_it_keeps_what_transformers_keeps(temperature, top_k, top_p):
    torch.manual_seed(0)
    # From nearly flat to sharp, so that the nuclei range from one token to thousands.
    logits = torch.randn(6, 5000) * torch.tensor([0.3, 1, 2, 3, 5, 9])[:, None]
    history = logits.topk(20).indices[:, ::2]
    seen = torch.zeros(6, 5000, dtype=torch.bool).scatter(1, history, True)
    expected = RepetitionPenaltyLogitsProcessor(1.3)(history, logits) / temperature
    if top_k:
        expected = TopKLogitsWarper(top_k)(history, expected)
    if top_p < 1:
        expected = TopPLogitsWarper(top_p)(history, expected)

    reshaped = reshape(logits, Sampling(temperature, top_k, top_p, 1.3), seen)

    torch.testing.assert_close(reshaped / temperature, expected)


def test_keep_adds_to_the_kept_set_and_only_replaces_it():
    logits = torch.tensor([[4.0, 3, 2, 1, 0]]).repeat(2, 1)
    keep = torch.tensor([[3, NO_TOKEN], [3, NO_TOKEN]])

    def kept(only):
        return reshape(logits, Sampling(top_p=0.8), None, keep, only).isfinite().int().tolist()

    assert kept(None) == [[1, 1, 0, 1, 0]] * 2
    assert kept(torch.tensor([False, True])) == [[1, 1, 0, 1, 0], [0, 0, 0, 1, 0]]
    assert kept(torch.tensor([True, True])) == [[0, 0, 0, 1, 0]] * 2


def test_greedy_gets_only_the_penalty():
    seen = torch.tensor([[True, False, True]])
    reshaped = reshape(torch.tensor([[4.0, 3, -1]]), Sampling(0, 1, 0.5, 2), seen)
    assert reshaped.tolist() == [[2, 3, -2]]


@pytest.mark.parametrize("sampling", [Sampling(top_k=2), Sampling(top_p=0.6)])
def test_ties_with_the_last_token_are_kept(sampling):
    reshaped = reshape(torch.tensor([[2.0, 1, 1, 1, -5]]), sampling, None)
    assert reshaped.isfinite().int().tolist() == [[1, 1, 1, 1, 0]]


def nucleus_by_sorting(logits, top_p):
    descending = logits.double().sort(descending=True).values
    last = (descending.softmax(-1).cumsum(-1) < top_p).sum(-1, keepdim=True)
    return logits >= descending.gather(1, last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [-30, 0, 30])
def test_a_wide_nucleus_is_found_without_ordering_the_vocabulary(dtype, offset):
    torch.manual_seed(0)
    logits = (torch.randn(4, 9000) * torch.tensor([0, 0.5, 1, 4])[:, None] + offset).to(dtype)
    logits[1, ::2] = -torch.inf
    ordered = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator.overloadpacket in (torch.ops.aten.sort, torch.ops.aten.topk):
                ordered.append(result[0].shape[1])
            return result

    with Watch():
        reshaped = reshape(logits, Sampling(top_k=9000, top_p=0.9), None)

    assert torch.equal(reshaped.isfinite(), nucleus_by_sorting(logits, 0.9))
    assert 0 < max(ordered) <= 2048


def test_the_two_zeros_tie():
    reshaped = reshape(torch.tensor([[0.0, -0.0, -1]]), Sampling(top_p=0.1), None)
    assert reshaped.isfinite().int().tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("sampling", [Sampling(top_k=2), Sampling(top_p=0.6)])
def test_truncation_does_not_hide_a_nan(sampling):
    assert reshape(torch.tensor([[2.0, torch.nan, 1, 0]]), sampling, None)[0, 1].isnan()


@pytest.mark.parametrize("sampling", [Sampling(top_p=0.9), Sampling(1, 500, 0.9, 1.2)])
def test_on_an_accelerator_no_value_is_read(sampling):
    """Reading a value, which a CUDA graph does not allow, raises on the meta device."""
    logits = torch.empty(3, 5000, device="meta")
    assert reshape(logits, sampling, logits > 0).shape == (3, 5000)
