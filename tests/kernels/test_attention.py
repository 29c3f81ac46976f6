import itertools
import random

import pytest
import torch

from covey.kernels.attention import AttentionSpec
from covey.kernels.kv_cache import DecodeRow, KVCache, NewPage, PrefillChunk, pages_for
from covey.kernels.prefix_tree import pack
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fills each new tensor with NaN, so that reading what was never written shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def spec_of(heads, kv_heads, head_dim, **options):
    return AttentionSpec(heads, kv_heads, head_dim, **{"scale": head_dim**-0.5} | options)


# Each is a spec, and whether the layer has sinks.
LAYERS = {
    "plain": (spec_of(9, 3, 64), False),
    "plain, odd size": (spec_of(2, 2, 21), False),
    "scale, sinks": (spec_of(7, 1, 128, scale=0.05), True),
    "short window": (spec_of(4, 2, 8, window=5), False),
    "softcap, largest size": (spec_of(2, 1, 512, softcap=1.5), False),
    "everything": (spec_of(16, 2, 21, scale=0.3, window=70, softcap=8.0), True),
}


@pytest.fixture(params=LAYERS)
def layer(request, dtype):
    spec, has_sinks = LAYERS[request.param]
    return spec, (2 * torch.randn(spec.heads)).to(dtype) if has_sinks else None


def random_qkv(tokens, spec, dtype):
    return torch.randn(tokens, spec.heads + 2 * spec.kv_heads, spec.head_dim).to(dtype)


def forest(count, longest):
    """Sequences that branch from one another at random depths, and some that share nothing."""
    rng, sequences = random.Random(count), [()]
    for _ in range(count):
        parent = rng.choice(sequences)
        part = rng.choices(range(50), k=rng.randint(1, longest))
        sequences.append((*parent[: rng.randint(0, len(parent))], *part))
    return pack(sequences[1:], CPU)


@pytest.mark.parametrize(("count", "longest"), [(2, 2), (30, 6), (7, 150)])
def test_tree_attention(native, dtype, layer, count, longest):
    tree, (spec, sinks) = forest(count, longest), layer
    qkv = random_qkv(len(tree.tokens), spec, dtype)
    inputs = [qkv] if sinks is None else [qkv, sinks]
    assert_twins(native, lambda kernels, x, *s: kernels.attend(x, tree, spec, *s), inputs, dtype)


@pytest.mark.parametrize("window", [1, 2, 64, 10**12])
def test_a_window_in_a_tree_counts_depths(native, dtype, window):
    tree, spec = forest(12, 60), spec_of(2, 1, 8, window=window)
    qkv = random_qkv(len(tree.tokens), spec, dtype)
    assert_near(native.attend(qkv, tree, spec), REFERENCE.attend(qkv.float(), tree, spec), dtype)


def test_the_reference_decodes_without_reading_before_the_window():
    spec = spec_of(2, 1, 8, window=5)
    cache, qkv = cache_of(REFERENCE, [spec], torch.float32, [30, 1]), torch.randn(31, 4, 8)
    expected = plain_attention(qkv, spec, None)[30:]
    qkv[:26] = torch.nan
    store(cache, 0, 1, qkv[:30])
    torch.testing.assert_close(cache.decode(rows_of([2], [0], [1], [30]))(0, qkv[30:]), expected)


def test_pages_before_the_window_are_not_read(native, dtype):
    spec, tree = spec_of(2, 1, 8, window=20), pack([tuple(range(200))], CPU)
    qkv = random_qkv(200, spec, dtype)
    expected = REFERENCE.attend(qkv.float(), tree, spec)
    qkv[:128] = torch.nan  # A value that is read gives NaN, even with a weight of 0.
    found = native.attend(qkv.requires_grad_(), tree, spec)
    assert_near(found[180:], expected[180:], dtype)
    assert torch.autograd.grad(found.sum(), qkv)[0][180:].isfinite().all()

    cache, qkv = cache_of(native, [spec], dtype, [64, 136]), qkv.detach()
    store(cache, 0, 1, qkv[:64])
    found = cache.extend([PrefillChunk(2, 0, 135, 1, 64)])(0, qkv[64:199])
    assert_near(found[116:], expected[180:199], dtype)
    assert_near(cache.decode(rows_of([2], [135], [1], [64]))(0, qkv[199:]), expected[199:], dtype)


def test_extreme_sinks_and_caps_keep_their_precision(native, dtype):
    tree, spec = forest(5, 20), spec_of(3, 1, 8, softcap=1e4)
    qkv, sinks = random_qkv(len(tree.tokens), spec, dtype), torch.tensor([-torch.inf, 200, -200])
    expected = REFERENCE.attend(qkv.float(), tree, spec, sinks)
    assert_near(native.attend(qkv, tree, spec, sinks), expected, dtype)


@pytest.mark.parametrize("spec", [spec_of(49, 1, 8), spec_of(1, 1, 520)])
def test_heads_too_large_or_many_for_c_take_the_reference(native, dtype, spec):
    tree = forest(2, 5)
    qkv = random_qkv(len(tree.tokens), spec, dtype)
    assert torch.equal(native.attend(qkv, tree, spec), REFERENCE.attend(qkv, tree, spec))
    assert type(native.kv_cache([spec_of(2, 1, 8), spec], 2, 2, dtype, CPU)) is KVCache


def test_large_scores_do_not_overflow(native, dtype):
    tree = forest(5, 90)
    qkv = torch.randn(len(tree.tokens), 4, 16)
    qkv[:, :3] = (qkv[:, :3] * 8).round()
    qkv, spec = qkv.to(dtype), spec_of(2, 1, 16)
    assert_near(native.attend(qkv, tree, spec), REFERENCE.attend(qkv.float(), tree, spec), dtype)


def plain_attention(qkv, spec, sinks):
    """One sequence's attention, a head and a token at a time, in float64."""
    queries, keys, values = qkv.double().split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
    outputs = torch.empty_like(queries)
    for token, head in itertools.product(range(len(qkv)), range(spec.heads)):
        seen = slice(max(0, token + 1 - (spec.window or len(qkv))), token + 1)
        shared = head * spec.kv_heads // spec.heads
        scores = keys[seen, shared] @ queries[token, head] * spec.scale
        weights = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores).exp()
        mass = weights.sum() + (0 if sinks is None else sinks[head].exp())
        outputs[token, head] = weights @ values[seen, shared] / mass
    return outputs.flatten(1).float()


OPTIONS = [{}, {"scale": 0.2}, {"window": 5}, {"window": 70, "softcap": 2.0}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_reference_gives_plain_attention_every_way(monkeypatch, options, has_sinks):
    monkeypatch.setattr("covey.kernels.attention._QUERIES_AT_ONCE", 16)
    monkeypatch.setattr("covey.kernels.kv_cache._GATHERED_TOKENS", 100)
    spec, sinks = spec_of(4, 2, 8, **options), torch.randn(4) if has_sinks else None
    tree = pack([(*range(66), *range(100, 114)), (*range(66), 200, 201, 202)], CPU)
    qkv = torch.randn(len(tree.tokens), 8, 8)
    long, short = (plain_attention(qkv[nodes], spec, sinks) for nodes in tree.nodes)
    found = REFERENCE.attend(qkv, tree, spec, sinks)
    torch.testing.assert_close([found[nodes] for nodes in tree.nodes], [long, short])

    cache = cache_of(REFERENCE, [spec], torch.float32, [66, 14, 3])
    store(cache, 0, 1, qkv[:66])
    found = cache.extend([PrefillChunk(2, 0, 13, 1, 66), PrefillChunk(3, 0, 2, 1, 66)])(
        0, qkv[[*range(66, 79), 80, 81]], sinks
    )
    torch.testing.assert_close(found, torch.cat([long[66:79], short[66:68]]))
    found = cache.decode(rows_of([2, 3], [13, 2], [1, 1], [66, 66]))(0, qkv[[79, 82]], sinks)
    torch.testing.assert_close(found, torch.stack([long[-1], short[-1]]))


def cache_of(kernels, specs, dtype, tokens, device=CPU):
    """A cache whose slots, from 1 on, have shuffled pages for these numbers of tokens."""
    places = [(slot, n) for slot, size in enumerate(tokens, 1) for n in range(pages_for(size))]
    pages = random.Random(0).sample(range(1, len(places) + 1), len(places))
    cache = kernels.kv_cache(specs, len(tokens) + 1, len(pages), dtype, device)
    cache.assign([NewPage(*place, page) for place, page in zip(places, pages, strict=True)])
    return cache


def store(cache, layer, slot, qkv):
    cache.store_prompts([slot], pack([tuple(range(len(qkv)))], qkv.device))(layer, qkv)


def rows_of(slots, lengths, prompt_slots, prompt_lengths):
    rows = []
    for row in zip(slots, lengths, prompt_slots, prompt_lengths, strict=True):
        follows = rows and rows[-1].prompt_slot == row[2]
        rows.append(DecodeRow(0, *row, rows[-1].group_index + 1 if follows else 0))
    return torch.tensor(rows)


def test_decoding(native, dtype, layer):
    spec, sinks = layer
    specs, sizes = [spec_of(3, 1, 40, window=2), spec], [131, 1, 64, *[67] * 21]
    fast = cache_of(native, specs, dtype, sizes)
    reference = cache_of(REFERENCE, specs, torch.float32, sizes)
    qkv = random_qkv(140, spec, dtype)
    for slot in (1, 2, 3):
        prompt = qkv[torch.randperm(140)[: sizes[slot - 1]]]
        store(fast, 1, slot, prompt)
        store(reference, 1, slot, prompt.float())

    rng, lengths = random.Random(0), [0] * 25
    for step in range(67):
        if step == 40:
            lengths[5:9] = [0] * 4  # New rows take over these places.
        slots = [4, *rng.sample(range(5, 25), rng.choice([0, 3, 20]))]
        prompts = [min(1 + slot % 10, 3) for slot in slots]
        part = [lengths[slot] for slot in slots]
        rows = rows_of(slots, part, prompts, [sizes[prompt - 1] for prompt in prompts])
        new = qkv[torch.randperm(140)[: len(slots)]]
        expected = reference.decode(rows)(1, new.float(), sinks)
        assert_near(fast.decode(rows)(1, new, sinks), expected, dtype)
        for slot in slots:
            lengths[slot] += 1


def test_a_run_of_tokens_is_one_step_after_another(native, dtype, layer):
    spec, sinks = layer
    specs, sizes = [spec], [150, 150, 150, 70, 3]
    fast, stepped = (cache_of(native, specs, dtype, sizes) for _ in range(2))
    reference = cache_of(REFERENCE, specs, torch.float32, sizes)
    qkv = random_qkv(200, spec, dtype)
    for cache, part in ((fast, qkv), (stepped, qkv), (reference, qkv.float())):
        store(cache, 0, 4, part[:70])
        store(cache, 0, 5, part[:3])
    for runs in (
        [PrefillChunk(2, 0, 61, 4, 70), PrefillChunk(3, 0, 1, 5, 3)],
        [
            PrefillChunk(3, 1, 140, 5, 3),
            PrefillChunk(1, 0, 2, 4, 70),
            PrefillChunk(2, 61, 7, 4, 70),
        ],
    ):
        new = qkv[torch.randperm(200)[: sum(run.tokens for run in runs)]]
        found = fast.extend(runs)(0, new, sinks)
        assert_near(found, reference.extend(runs)(0, new.float(), sinks), dtype)
        steps = [
            rows_of([run.slot], [at], [run.prompt_slot], [run.prompt_length])
            for run in runs
            for at in range(run.start, run.end)
        ]
        one_by_one = [
            stepped.decode(rows)(0, new[at, None], sinks) for at, rows in enumerate(steps)
        ]
        assert torch.equal(found, torch.cat(one_by_one))


def test_a_decoded_row_does_not_depend_on_its_batch(native, dtype, layer):
    (spec, sinks), lengths = layer, [0, 3, 20, 69, 100] * 2
    cache, qkv = cache_of(native, [spec], dtype, [90, *[101] * 10]), random_qkv(101, spec, dtype)
    for slot, length in enumerate([90, *lengths], 1):
        store(cache, 0, slot, qkv[-(length or 1) :])
    rows = rows_of(range(2, 12), lengths, [1] * 10, [90] * 10)
    alone = [cache.decode(rows[at, None])(0, qkv[at, None], sinks) for at in range(10)]
    assert torch.equal(cache.decode(rows)(0, qkv[:10], sinks), torch.cat(alone))


@pytest.mark.parametrize("row", [(3, 0, 1, 1), (2, 64, 1, 1), (2, -1, 1, 1), (2, 0, 0, 1)])
def test_a_token_outside_the_slots_pages_is_refused(native, dtype, row):
    cache, qkv = cache_of(native, [spec_of(2, 1, 8)], dtype, [130, 64]), torch.zeros(1, 4, 8)
    with pytest.raises(IndexError, match="does not fit"):
        cache.decode(rows_of(*([value] for value in row)))(0, qkv.to(dtype))
    with pytest.raises(IndexError, match="does not fit"):
        cache.extend([PrefillChunk(*row[:2], 1, *row[2:])])(0, qkv.to(dtype))


def test_a_released_cache_is_refused(native, dtype):
    cache = cache_of(native, [spec_of(2, 1, 8)], dtype, [1])
    cache.release()
    with pytest.raises(IndexError, match="does not fit"):
        store(cache, 0, 1, torch.zeros(1, 4, 8, dtype=dtype))


@pytest.mark.parametrize("is_native", [True, False])
def test_a_page_forgets_the_broken_row_that_held_it(native, dtype, is_native):
    cache = cache_of(native if is_native else REFERENCE, [spec_of(2, 1, 8)], dtype, [4, 4])
    qkv = torch.randn(3, 4, 8).to(dtype)

    def decode(qkv, steps):
        store(cache, 0, 1, qkv[:steps])
        return [cache.decode(rows_of([2], [at], [1], [steps]))(0, qkv[:1]) for at in range(steps)]

    (before,) = decode(qkv, 1)
    assert decode(qkv * torch.nan, 3)[-1].isnan().all()
    assert torch.equal(*decode(qkv, 1), before)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_cache_grows_with_its_pages_and_keeps_what_they_hold(native, dtype, is_native):
    kernels, spec = native if is_native else REFERENCE, spec_of(2, 1, 8)
    cache, qkv = kernels.kv_cache([spec], 3, 10**9, dtype, CPU), torch.randn(400, 4, 8).to(dtype)
    cache.assign([NewPage(1, 0, 1)])
    store(cache, 0, 1, qkv[:16])
    found = []
    for number, part in enumerate(qkv[16:].split(64)):
        cache.assign([NewPage(2, number, number + 2)])
        assert len(cache.pools[0]) <= 1.5 * (number + 3)
        found.append(cache.extend([PrefillChunk(2, 64 * number, 64, 1, 16)])(0, part))
    expected = REFERENCE.attend(qkv.float(), pack([tuple(range(400))], CPU), spec)
    assert_near(torch.cat(found), expected[16:], dtype)
