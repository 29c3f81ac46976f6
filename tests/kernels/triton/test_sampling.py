import pytest
import torch

from covey.maths.truncation import reshape
from covey.types import NO_TOKEN, Sampling
from tests.kernels.triton.harness import ON_GPU, counting_traffic, sizes, unchecked_kernels
from tests.kernels.twins import REFERENCE, assert_near

pytestmark = pytest.mark.backends

SETTINGS = [
    (Sampling(), 0),
    (Sampling(0.7), 32),
    (Sampling(0, 3, 0.5, 1.3), 4),
    (Sampling(1.3, top_k=20), 40),
    (Sampling(0.7, 50, 0.8, 1.3), 0),
    (Sampling(top_p=0.95), 5),
    (Sampling(0.8, top_p=0.6, repetition_penalty=1.2), 0),
    (Sampling(top_k=128), 128),
    (Sampling(top_k=300, top_p=0.9), 200),
]


def random_inputs(rows, vocabulary, dtype, device):
    """Logits from flat to sharp, uniforms and seen tokens. Ties keep top-p clear of rounding."""
    logits = torch.randn(rows, vocabulary) * torch.logspace(0, 1, rows)[:, None]
    logits = (logits * 11).round() / 11
    logits[::2, ::3] = -torch.inf
    logits[1:2, 3:] = -torch.inf
    logits[::3] -= 30
    uniforms, seen = torch.rand(rows, dtype=torch.float64), torch.rand(rows, vocabulary) < 0.3
    return logits.to(device, dtype), uniforms.to(device), seen.to(device)


@pytest.mark.parametrize(("sampling", "head"), SETTINGS, ids=str)
@pytest.mark.parametrize(("rows", "vocabulary"), sizes([(4, 45), (4, 9001)], [(67, 151936)]))
def test_sample(kernels, device, dtype, rows, vocabulary, sampling, head):
    logits, uniforms, seen = random_inputs(rows, vocabulary, dtype, device)
    head = min(head, vocabulary)
    sampled = kernels.sample(logits, uniforms, sampling, head, seen)
    expected = REFERENCE.sample(logits, uniforms, sampling, head, seen)
    assert torch.equal(sampled.kept, expected.kept)
    assert_near(sampled.entropy, expected.entropy, torch.float32)

    table = (reshape(logits, sampling, seen).double() / (sampling.temperature or 1)).log_softmax(1)
    logprobs = table.gather(1, sampled.tokens[:, None])[:, 0]
    assert logprobs.isfinite().all()
    assert_near(sampled.logprobs, logprobs.float(), torch.float32)
    if sampling.temperature:
        # The uniform lies in the token's share of the CDF, up to float32's rounding.
        upper = table.exp().cumsum(1).gather(1, sampled.tokens[:, None])[:, 0]
        assert ((upper - logprobs.exp() - 1e-6 < uniforms) & (uniforms < upper + 1e-6)).all()
    else:
        assert torch.equal(sampled.tokens, expected.tokens)
    if head:
        # Tied tokens may come in any order, so the ids are checked through their probabilities.
        assert_near(sampled.head_logprobs, expected.head_logprobs, torch.float32)
        of_ids = REFERENCE.logprobs(table, sampled.head_ids, 1.0)
        assert_near(of_ids, expected.head_logprobs, torch.float32)
        assert torch.equal(sampled.head_ids == NO_TOKEN, expected.head_ids == NO_TOKEN)
        assert all(len(ids[ids >= 0].unique()) == (ids >= 0).sum() for ids in sampled.head_ids)


@pytest.mark.parametrize("sampling", [Sampling(top_p=0.9), Sampling(0.7, 40, 0.9, 1.1)], ids=str)
@pytest.mark.parametrize("vocabulary", sizes([9001], [151936]))
def test_the_learner_keeps_what_the_sampler_kept(kernels, device, dtype, vocabulary, sampling):
    """Without ties, so that the two would differ if they rounded differently."""
    logits = (torch.randn(3, vocabulary) * torch.tensor([[0.1], [1], [5]])).to(device, dtype)
    _, uniforms, seen = random_inputs(3, vocabulary, dtype, device)
    kept = reshape(logits, sampling, seen, find_cutoff=kernels.find_cutoff).isfinite().sum(1)
    assert torch.equal(kept, kernels.sample(logits, uniforms, sampling, 0, seen).kept)
    assert (kept - reshape(logits, sampling, seen).isfinite().sum(1)).abs().max() <= 1


def test_a_row_does_not_depend_on_its_batch(kernels, device, dtype):
    logits, uniforms, _ = random_inputs(3, 9001, dtype, device)
    together = kernels.sample(logits, uniforms, Sampling(top_p=0.9), 8)
    alone = kernels.sample(logits[2:], uniforms[2:], Sampling(top_p=0.9), 8)
    assert all(torch.equal(a[2:], b) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("sampling", [Sampling(top_k=2), Sampling(top_p=0.6)], ids=str)
def test_ties_with_the_last_token_are_kept(kernels, device, dtype, sampling):
    logits = torch.tensor([[1.0, 0, -0.0, 0, -5]], dtype=dtype, device=device)
    uniforms = torch.tensor([0.99], dtype=torch.float64, device=device)
    sampled = kernels.sample(logits, uniforms, sampling, 0)
    assert (sampled.kept.item(), sampled.tokens.item()) == (4, 3)


@pytest.mark.parametrize("top_p", [1e-9, 1 - 1e-9])
def test_extreme_top_p(kernels, device, top_p):
    logits = torch.linspace(-1, 1, 5000, device=device)[None]
    uniforms = torch.tensor([0.5], dtype=torch.float64, device=device)
    sampled = kernels.sample(logits, uniforms, Sampling(top_p=top_p), 0)
    assert sampled.kept.item() == (1 if top_p < 0.5 else 5000)


def test_extreme_uniforms_never_sample_an_impossible_token(kernels, device, dtype):
    logits = torch.full((2, 17000), -torch.inf, dtype=dtype, device=device)
    logits[:, 5000:11000] = torch.randn(6000)
    uniforms = torch.tensor([0, 1 - 2**-53], dtype=torch.float64, device=device)
    assert kernels.sample(logits, uniforms, Sampling(), 0).tokens.tolist() == [5000, 10999]


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(
    "sampling", [Sampling(0), Sampling(), Sampling(top_k=5), Sampling(top_p=0.5)], ids=str
)
def test_broken_logits_sample_a_real_token_with_no_probability(kernels, device, dtype, sampling):
    logits = torch.randn(4, 9001, device=device).to(dtype)
    logits[0, 0] = 30  # Truncation leaves nothing of the span that has the NaN.
    logits[0, 5000], logits[1, 9000] = torch.nan, torch.inf
    logits[2], logits[3] = -torch.inf, torch.nan
    sampled = kernels.sample(logits, torch.rand(4, device=device).double(), sampling, 4)
    assert ((sampled.tokens >= 0) & (sampled.tokens < 9001)).all()
    assert ((sampled.head_ids >= NO_TOKEN) & (sampled.head_ids < 9001)).all()
    assert not sampled.logprobs.isfinite().any()


def test_rows_that_all_have_their_kept_set_need_no_cutoff(kernels, device):
    logits, keep = torch.randn(2, 9, device=device), torch.tensor([[3], [4]], device=device)
    only = torch.ones(2, dtype=torch.bool, device=device)
    reshaped = reshape(logits, Sampling(top_p=0.5), None, keep, only, kernels.find_cutoff)
    assert reshaped.isfinite().nonzero().tolist() == [[0, 3], [1, 4]]


@pytest.mark.skipif(ON_GPU, reason="counted in the interpreter")
@pytest.mark.parametrize(
    ("sampling", "head", "favourite", "most"),
    [
        (Sampling(), 0, 0, 2.5),
        (Sampling(), 32, 0, 2.5),
        (Sampling(top_k=20, top_p=0.9), 0, 0, 4.5),
        (Sampling(top_p=0.9), 0, 20, 3.5),
        (Sampling(top_p=0.9), 0, 0, 13),
    ],
    ids=["plain", "head", "top-k", "top-p, peaked", "top-p, flat"],
)
def test_bytes_moved_for_each_logit(sampling, head, favourite, most):
    logits = torch.randn(1, 65536, generator=torch.Generator().manual_seed(0)).bfloat16()
    logits[0, 7] = favourite
    with counting_traffic() as moved:
        unchecked_kernels().sample(logits, torch.tensor([0.5]).double(), sampling, head)
    assert 2 <= sum(moved) / logits.numel() <= most


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("kernels", [unchecked_kernels(), REFERENCE], ids=["Triton", "reference"])
@pytest.mark.parametrize(("sampling", "head"), SETTINGS, ids=str)
def test_sampling_replays_in_a_cuda_graph(kernels, device, sampling, head):
    logits, uniforms, seen = random_inputs(8, 151936, torch.bfloat16, device)
    kernels.sample(logits, uniforms, sampling, head, seen)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = kernels.sample(logits, uniforms, sampling, head, seen)
    for _ in range(2):
        logits.copy_(logits.flip(1))
        uniforms.uniform_()
        graph.replay()
        expected = kernels.sample(logits, uniforms, sampling, head, seen)
        assert all(map(torch.equal, replayed, expected))
