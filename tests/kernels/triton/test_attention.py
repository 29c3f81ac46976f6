import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from covey.kernels.kv_cache import NewPage, PrefillChunk
from covey.kernels.prefix_tree import Branches, pack
from covey.kernels.triton import decode_attention, varlen_attention
from covey.kernels.triton.checks import compare
from tests.kernels import test_two_way
from tests.kernels.test_attention import cache_of, rows_of, spec_of, store
from tests.kernels.triton.harness import ON_GPU, sizes
from tests.kernels.twins import REFERENCE, assert_near

pytestmark = pytest.mark.backends

LAYERS = sizes(
    [
        (spec_of(4, 2, 16), False),
        (spec_of(3, 1, 24, scale=0.3, window=70), True),
        (spec_of(9, 1, 8, window=5, softcap=2.0), False),
    ],
    [
        (spec_of(16, 8, 128), False),
        (spec_of(28, 4, 128), False),
        (spec_of(64, 8, 64, window=128), True),
        (spec_of(8, 4, 256, window=512), False),
        (spec_of(8, 1, 512), False),
        (spec_of(16, 16, 192), False),
    ],
)
STRETCH = 10 if ON_GPU else 1


def random_qkv(tokens, spec, dtype, device):
    return torch.randn(tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim).to(device, dtype)


def twin_caches(kernels, spec, dtype, device, tokens):
    """A Triton cache and a float32 reference, whose slots hold the same random tokens."""
    room = [count + 70 for count in tokens]
    fast = cache_of(kernels, [spec] * 2, dtype, room, device)
    reference = cache_of(REFERENCE, [spec] * 2, torch.float32, room, device)
    fast.pools[1].fill_(torch.nan)
    for slot, count in enumerate(tokens, 1):
        if count:
            store(fast, 1, slot, qkv := random_qkv(count, spec, dtype, device))
            store(reference, 1, slot, qkv.float())
    return fast, reference


@pytest.mark.parametrize(("spec", "has_sinks"), LAYERS, ids=str)
@pytest.mark.parametrize("programs", [1, 40, 2000][: 3 if ON_GPU else 2])
def test_decoding(kernels, device, dtype, monkeypatch, spec, has_sinks, programs):
    monkeypatch.setattr(decode_attention, "PROGRAMS", programs)
    prompts, lengths = [1, 200 * STRETCH], [0, 63, 64, 270 * STRETCH, 5, 1, 2, 3, 9, 0, 4, 30]
    fast, reference = twin_caches(kernels, spec, dtype, device, prompts + lengths)
    sinks = torch.randn(spec.heads, device=device) + 3 if has_sinks else None
    owners = [2, 1, *[2] * 9, 1]
    for step in range(2):
        now, shared = [n + step for n in lengths], [prompts[owner - 1] for owner in owners]
        rows = rows_of(range(3, 15), now, owners, shared).to(device)
        padded = torch.cat([rows, rows.new_zeros(2, 6)])
        qkv = random_qkv(len(padded), spec, dtype, device)
        found = fast.decode(padded)(1, qkv, sinks)
        assert found.isfinite().all()
        assert_near(found[:-2], reference.decode(rows)(1, qkv[:-2].float(), sinks), dtype)


def test_decoding_follows_a_cache_that_grows_or_is_released(kernels, device, dtype):
    spec = spec_of(2, 1, 16)
    cache, qkv = kernels.kv_cache([spec], 3, 99, dtype, device), random_qkv(66, spec, dtype, device)
    expected = REFERENCE.attend(qkv.float(), pack([tuple(range(66))], device), spec)
    attend = cache.decode(rows_of([2], [64], [1], [1]).to(device))
    for far_page in (9, 40):
        cache.release()
        cache.assign([NewPage(1, 0, 1), NewPage(2, 0, 2)])
        store(cache, 0, 1, qkv[:1])
        store(cache, 0, 2, qkv[1:65])
        cache.assign([NewPage(2, 1, far_page)])
        assert_near(attend(0, qkv[65:]), expected[65:], dtype)


@pytest.mark.skipif(not ON_GPU, reason="needs 5 GB on a GPU")
def test_a_pool_can_pass_two_billion_elements(kernels, device):
    spec, dtype = spec_of(16, 8, 128), torch.bfloat16
    cache, qkv = kernels.kv_cache([spec], 3, 0, dtype, device), random_qkv(9, spec, dtype, device)
    cache.assign([NewPage(1, 0, 17_000), NewPage(2, 0, 17_001)])
    assert cache.pools[0].numel() > 2**31
    store(cache, 0, 1, qkv[:7])
    found = [
        cache.decode(rows_of([2], [n], [1], [7]).to(device))(0, qkv[7 + n, None]) for n in (0, 1)
    ]
    expected = REFERENCE.attend(qkv.float(), pack([tuple(range(9))], device), spec)
    assert_near(torch.cat(found), expected[7:], dtype)


@pytest.mark.parametrize(("spec", "has_sinks"), LAYERS, ids=str)
@pytest.mark.parametrize("tokens", [(1, 1), (66, 3)])
def test_prefill_chunks(kernels, device, spec, has_sinks, tokens):
    torch.manual_seed(0)
    fast, reference = twin_caches(kernels, spec, torch.bfloat16, device, [90, 0, 65])
    sinks = torch.randn(spec.heads, device=device) + 3 if has_sinks else None
    chunks = [PrefillChunk(3, 65, tokens[0], 1, 90), PrefillChunk(2, 0, tokens[1], 1, 90)]
    qkv = random_qkv(sum(tokens), spec, torch.bfloat16, device)
    expected = reference.extend(chunks)(1, qkv.float(), sinks)
    assert_near(fast.extend(chunks)(1, qkv, sinks), expected, torch.bfloat16)


@pytest.mark.parametrize(("spec", "has_sinks"), LAYERS, ids=str)
def test_tree_attention_and_its_gradient(kernels, device, spec, has_sinks):
    torch.manual_seed(0)
    rng, sequences = random.Random(0), [()]
    for _ in range(9):
        parent, part = rng.choice(sequences), rng.choices(range(50), k=rng.randint(1, 30 * STRETCH))
        sequences.append((*parent[: rng.randint(len(parent) // 2, len(parent))], *part))
    tree = pack(sequences[1:], device)
    qkv = random_qkv(len(tree.tokens), spec, torch.bfloat16, device)
    sinks = [(torch.randn(spec.heads, device=device) + 2).requires_grad_()] if has_sinks else []
    seed = torch.randn(len(qkv), spec.heads * spec.head_dim).to(qkv)

    def results(kernels, qkv):
        outputs = kernels.attend(qkv.requires_grad_(), tree, spec, *sinks)
        return outputs.detach(), *torch.autograd.grad(outputs, [qkv, *sinks], seed.to(outputs))

    for found, expected in zip(results(kernels, qkv), results(REFERENCE, qkv.float()), strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("spec", "has_sinks"), LAYERS, ids=str)
def test_two_way_attention(kernels, device, spec, has_sinks):
    test_two_way.check_tree(kernels, torch.bfloat16, device, spec, has_sinks)
    test_two_way.check_chunks(kernels, torch.bfloat16, device, spec, has_sinks)


def test_a_node_is_read_by_a_range_of_branches():
    tree = pack([(1, 2, 3), (1, 2, 4, 5), (1, 6), (7,), (1, 2)], torch.device("cpu"))
    paths = [tree.paths[start:end].tolist() for start, end in pairwise(tree.starts[1])]
    for node, (first, end) in enumerate(tree.readers.tolist()):
        assert list(range(first, end)) == [at for at, path in enumerate(paths) if node in path]


@pytest.mark.parametrize(("spec", "has_sinks"), LAYERS[1:2] + LAYERS[3:], ids=str)
@pytest.mark.parametrize("twin", [decode_attention.DECODE, varlen_attention.TREE], ids=["1", "n"])
def test_the_start_up_checks_pass(device, twin, spec, has_sinks):
    if twin is varlen_attention.TREE and spec.head_dim > 256:
        pytest.skip("FlashAttention has no such heads")
    assert compare(twin, (torch.bfloat16, spec, has_sinks), device).failure is None


def check_flash_attention(device, monkeypatch, spec, is_two_way=False):
    def sum_over_paths(grads, tree, spec):  # At real sizes the interpreter would take minutes.
        of_paths = torch.cat(grads[1:], dim=1).float()
        sums = of_paths.new_zeros(len(grads[0]), *of_paths.shape[1:])
        return torch.cat([grads[0], sums.index_add(0, tree.paths, of_paths).bfloat16()], dim=1)

    monkeypatch.setattr(varlen_attention, "sum_over_paths", sum_over_paths)
    return compare(varlen_attention.TREE, (torch.bfloat16, spec, False, is_two_way), device)


@pytest.mark.parametrize("sizes", [(16, 8, 128), (32, 8, 128), (14, 2, 64), (8, 4, 256)], ids=str)
def test_flash_attentions_rounding_is_well_within_its_checks_tolerance(device, monkeypatch, sizes):
    result = check_flash_attention(device, monkeypatch, spec_of(*sizes))
    assert result.error < 0.7 * result.tolerance


@pytest.mark.parametrize("sizes", [(8, 4, 256), (32, 16, 128)], ids=str)
def test_the_check_of_two_way_attention_allows_its_rounding(device, monkeypatch, sizes):
    result = check_flash_attention(device, monkeypatch, spec_of(*sizes), is_two_way=True)
    assert result.error < 0.8 * result.tolerance
    monkeypatch.setattr(Branches, "later_keys", None)
    assert check_flash_attention(device, monkeypatch, spec_of(*sizes), is_two_way=True).failure


@pytest.mark.parametrize("wrong", [{"window": 129}, {"scale": 0.125 * 1.05}], ids=str)
def test_the_check_finds_a_small_fault_in_flash_attention(device, monkeypatch, wrong):
    spec, layout = spec_of(4, 2, 64, window=128), varlen_attention._layout
    faulty = replace(spec, **wrong)
    monkeypatch.setattr(varlen_attention, "_layout", lambda branches, _: layout(branches, faulty))
    assert check_flash_attention(device, monkeypatch, spec).failure
