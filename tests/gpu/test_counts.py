"""What makes the GPU path fast, counted for a model shaped as Qwen3-1.7B, with LoRA of rank 32.

The counts come from models of one and two layers, whose every width is `NARROWER` times smaller.
Kernels do not depend on widths, and a token's bytes are in proportion to them.

Two more counts have tests elsewhere: sampling's bytes in kernels/triton/test_sampling.py, and the
share of the KV cache that is in use in engine/test_scheduler.py.
"""

from collections import Counter
from itertools import pairwise

import pytest
import torch

from covey.kernels import choose
from covey.kernels.attention import AttentionSpec
from covey.kernels.kv_cache import DecodeRow, NewPage, pages_for
from covey.kernels.triton import decode_attention
from covey.kernels.triton.checks import Checks
from covey.types import Request, Sampling
from tests import engines, runs
from tests.engines import sample, trace

pytestmark = pytest.mark.backends

LAYERS, HEADS, KV_HEADS, NARROWER = 28, 16, 8, 16
WIDTHS = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "vocab_size": 151936}
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_flash_attention_forward", "_flash_attention_backward"}


@pytest.fixture
def build(simulator, tiny_model):
    """`build(layers)` is a sampler and a learner, whose Triton kernels are only counted."""

    def narrow_model(layers):
        sizes = {name: width // NARROWER for name, width in WIDTHS.items()}
        sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        folder = tiny_model("qwen3", num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
        simulator.triton = "references"  # The probe at start-up needs real numbers.
        built = engines.build(folder, rank=32 // NARROWER, dtype="bfloat16", device="cuda")
        simulator.triton = "skipped"
        return built

    return narrow_model


def for_all_layers(count):
    """`count(layers)` for the real number of layers."""
    one, two = count(1), count(2)
    assert two > one > 0
    return one + (LAYERS - 1) * (two - one)


def decode_steps(simulator, built, tokens, sampling):
    """For each decode step after the graphs' capture, how many entries of each kind it has."""
    requests = [
        Request((0, 5, 6 + n // 4), n, tokens, 0, sampling, end_tokens=frozenset())
        for n in range(8)
    ]
    with simulator.recording() as entries:
        sample(built.sampler, requests)
    kinds = [entry.kind for entry in entries]
    downloads = [index for index, kind in enumerate(kinds) if kind == "download"]
    assert len(downloads) == tokens
    return [Counter(kinds[start:stop]) for start, stop in pairwise(downloads[2:])]


def test_a_decode_step_has_at_most_20_kernels_a_layer(simulator, build):
    def kernels(layers):
        [step] = decode_steps(simulator, build(layers), 4, Sampling())
        return step["graphed kernel"] + step["kernel"]

    assert for_all_layers(kernels) / LAYERS <= 20


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(top_p=0.9, repetition_penalty=1.2)], ids=["plain", "reshaped"]
)
def test_outside_its_graphs_a_step_has_at_most_3_kernels_and_one_wait(simulator, build, sampling):
    """The steps include one that adds a page. The wait is for the tokens of the step before."""
    built = build(1)
    decode_steps(simulator, built, 68, sampling)  # The cache grows to its size once in a run.
    steps = decode_steps(simulator, built, 68, sampling)
    assert max(step["kernel"] for step in steps) <= 3
    assert {(step["blocking upload"], step["wait"]) for step in steps} == {(0, 1)}


def test_requests_that_sample_differently_make_no_blocking_upload(simulator, build):
    built = build(1)
    requests = [Request((0, 5), n, 3, 0, Sampling(temperature=1 + n % 2)) for n in range(4)]
    with simulator.recording() as entries:
        sample(built.sampler, requests)
    assert not [entry for entry in entries if entry.kind == "blocking upload"]


@pytest.mark.parametrize(
    ("batch", "lengths"),
    [(256, range(130, 2048, 270)), (32, range(130, 2048, 270)), (1, [2000])],
    ids=["full batch", "small batch", "last row"],
)
def test_decode_attention_moves_little_more_than_the_live_keys_and_values(
    simulator, monkeypatch, batch, lengths
):
    """One key-value head of one group, whose keys are split as those of the whole batch are."""
    share = len(lengths) / (batch * KV_HEADS)
    monkeypatch.setattr(decode_attention, "PROGRAMS", int(decode_attention.PROGRAMS * share))
    cuda, prompt, head_dim = torch.device("cuda", 0), 200, WIDTHS["head_dim"]
    spec = AttentionSpec(HEADS // KV_HEADS, 1, head_dim, head_dim**-0.5)
    rows = [DecodeRow(0, 2 + n, length, 1, prompt, n) for n, length in enumerate(lengths)]
    slots = enumerate([prompt, *(length + 1 for length in lengths)], start=1)
    pages = [(slot, number) for slot, tokens in slots for number in range(pages_for(tokens))]
    cache = choose(cuda, torch.bfloat16).kv_cache([spec], 10, len(pages), torch.bfloat16, cuda)
    cache.assign([NewPage(*place, page) for page, place in enumerate(pages, start=1)])
    cache.pools[0].normal_()
    qkv = torch.randn(len(rows), spec.heads + 2, head_dim, dtype=torch.bfloat16, device=cuda)
    attend = cache.decode(torch.tensor(rows, device=cuda))
    monkeypatch.setattr(Checks, "passes", lambda *_: True)
    simulator.triton = "interpreted"
    with simulator.recording() as entries:
        attend(0, qkv)
    live = (prompt + sum(lengths)) * 2 * head_dim * qkv.itemsize
    assert 1 <= sum(entry.bytes for entry in entries) / live <= 1.15


def learner_kernels(simulator, built, branches, tokens):
    """The kernels of a backward pass over one group, with `tokens` in all of its replies."""
    batch = [trace([0, *range(5, 20)], [30 + n] * (tokens // branches)) for n in range(branches)]
    with simulator.recording() as entries:
        built.learner.backward(batch, lambda index, scores: scores.logprobs.sum())
    built.learner.discard()
    return [entry for entry in entries if entry.kind == "kernel"]


def test_a_branch_adds_at_most_2_kernels_to_the_learner(simulator, build):
    built = build(2)
    few, many = (len(learner_kernels(simulator, built, branches, 64)) for branches in (2, 8))
    assert (many - few) / 6 * LAYERS / 2 <= 2


def test_the_learner_moves_at_most_15_mb_a_token_outside_matrix_products(simulator, build):
    """The weights' bytes are `NARROWER` squared times fewer, so the tokens must be fewer too."""
    tokens = 16384 // NARROWER

    def moved(layers):
        kernels = learner_kernels(simulator, build(layers), 8, tokens)
        return sum(kernel.bytes for kernel in kernels if kernel.name not in PRODUCTS)

    assert for_all_layers(moved) * NARROWER / tokens <= 15e6


@pytest.mark.parametrize("rank", [4, 0])
def test_only_the_first_training_step_captures_graphs(simulator, tiny_model, tmp_path, rank):
    captures = []

    def count(metrics, groups):
        captures.append(sum(entry.kind == "capture" for entry in simulator.ledger))

    # Replies of two tokens give every step the same batch sizes.
    given = {"steps": 3, "lora": {"rank": rank}, "rollout": {"max_tokens": 2, "prompts": 1}}
    runs.train(tiny_model(), tmp_path, device="cuda", callbacks=[count], **given)
    assert captures[0] > 0 and captures == captures[:1] * 3
