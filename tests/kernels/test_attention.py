import random

import psutil
import pytest
import torch

from covey.kernels.kv_cache import DecodeSlots, KVCacheShape, PrefillChunk
from covey.kernels.prefix_tree import pack
from tests.kernels.twins import REFERENCE, assert_near, assert_twins

CPU = torch.device("cpu")
HEADS = [(4, 2, 8), (9, 3, 64), (2, 2, 21), (7, 1, 128)]


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fills each new tensor with NaN, so that reading what was never written shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def forest(count, longest):
    """Sequences that branch from one another at random depths, and some that share nothing."""
    rng, sequences = random.Random(count), [()]
    for _ in range(count):
        parent = rng.choice(sequences)
        part = rng.choices(range(50), k=rng.randint(1, longest))
        sequences.append((*parent[: rng.randint(0, len(parent))], *part))
    return pack(sequences[1:], CPU)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), HEADS)
@pytest.mark.parametrize(("count", "longest"), [(2, 2), (30, 6), (7, 150)])
def test_tree_attention(native, dtype, heads, kv_heads, head_dim, count, longest):
    tree = forest(count, longest)
    qkv = torch.randn(len(tree.tokens), heads + 2 * kv_heads, head_dim).to(dtype)
    assert_twins(native, lambda kernels, x: kernels.attend(x, tree, kv_heads), [qkv], dtype)


def test_large_scores_do_not_overflow(native, dtype):
    tree = forest(5, 90)
    qkv = torch.randn(len(tree.tokens), 4, 16)
    qkv[:, :3] = (qkv[:, :3] * 8).round()
    qkv = qkv.to(dtype)
    assert_near(native.attend(qkv, tree, 1), REFERENCE.attend(qkv.float(), tree, 1), dtype)


def rows_of(slots, lengths, prompt_slots, prompt_lengths):
    group_indices = [prompt_slots[:at].count(slot) for at, slot in enumerate(prompt_slots)]
    columns = map(torch.tensor, (slots, lengths, prompt_slots, prompt_lengths, group_indices))
    return DecodeSlots(*columns, width=max(group_indices) + 1, span=max(lengths) + 1)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), HEADS)
def test_decoding(native, dtype, heads, kv_heads, head_dim):
    shape = KVCacheShape(
        2, kv_heads, head_dim, prompts=3, prompt_tokens=131, seqs=21, seq_tokens=67
    )
    fast, reference = (
        native.kv_cache(shape, dtype, CPU),
        REFERENCE.kv_cache(shape, torch.float32, CPU),
    )
    prompt_lengths = [131, 1, 64]
    qkv = torch.randn(140, heads + 2 * kv_heads, head_dim).to(dtype)
    for slot, length in enumerate(prompt_lengths):
        nodes = torch.randperm(140)[:length]
        fast.store_prompt(1, slot, qkv, nodes)
        reference.store_prompt(1, slot, qkv.float(), nodes)

    rng, lengths = random.Random(0), [0] * 21
    for step in range(67):
        if step == 40:
            lengths[5:9] = [0] * 4  # New rows take over these places.
        slots = [0, *rng.sample(range(1, 21), rng.choice([0, 3, 20]))]
        prompts = [min(slot % 10, 2) for slot in slots]
        part = [lengths[slot] for slot in slots]
        rows = rows_of(slots, part, prompts, [prompt_lengths[prompt] for prompt in prompts])
        new = qkv[torch.randperm(140)[: len(slots)]]
        assert_near(fast.attend(1, new, rows), reference.attend(1, new.float(), rows), dtype)
        for slot in slots:
            lengths[slot] += 1


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), HEADS)
def test_a_run_of_tokens_is_one_step_after_another(native, dtype, heads, kv_heads, head_dim):
    shape = KVCacheShape(1, kv_heads, head_dim, prompts=2, prompt_tokens=70, seqs=3, seq_tokens=150)
    fast, stepped = native.kv_cache(shape, dtype, CPU), native.kv_cache(shape, dtype, CPU)
    reference = REFERENCE.kv_cache(shape, torch.float32, CPU)
    qkv = torch.randn(200, heads + 2 * kv_heads, head_dim).to(dtype)
    for cache, part in ((fast, qkv), (stepped, qkv), (reference, qkv.float())):
        cache.store_prompt(0, 0, part, torch.arange(70))
        cache.store_prompt(0, 1, part, torch.arange(3))
    for runs in (
        [PrefillChunk(2, 0, 61, 0, 70), PrefillChunk(0, 0, 1, 1, 3)],
        [
            PrefillChunk(0, 1, 140, 1, 3),
            PrefillChunk(1, 0, 2, 0, 70),
            PrefillChunk(2, 61, 7, 0, 70),
        ],
    ):
        new = qkv[torch.randperm(200)[: sum(run.tokens for run in runs)]]
        found = fast.extend(0, new, runs)
        assert_near(found, reference.extend(0, new.float(), runs), dtype)
        steps = [
            rows_of([run.slot], [at], [run.prompt_slot], [run.prompt_length])
            for run in runs
            for at in range(run.start, run.end)
        ]
        one_by_one = [stepped.attend(0, new[at, None], rows) for at, rows in enumerate(steps)]
        assert torch.equal(found, torch.cat(one_by_one))


@pytest.mark.parametrize("run", [(2, 0, 1, 0, 1), (0, 64, 1, 0, 1), (0, -1, 1, 0, 1)])
def test_a_run_outside_the_cache_is_refused(native, dtype, run):
    cache = native.kv_cache(KVCacheShape(1, 1, 8, 1, 4, 2, 64), dtype, CPU)
    with pytest.raises(IndexError, match="does not fit"):
        cache.extend(0, torch.zeros(1, 4, 8, dtype=dtype), [PrefillChunk(*run)])


def test_a_slot_forgets_the_broken_row_that_held_it(native, dtype):
    cache = native.kv_cache(KVCacheShape(1, 1, 8, 1, 4, 1, 4), dtype, CPU)
    qkv = torch.randn(3, 4, 8).to(dtype)

    def decode(qkv, steps):
        cache.store_prompt(0, 0, qkv, torch.arange(steps))
        return [cache.attend(0, qkv[:1], rows_of([0], [at], [0], [steps])) for at in range(steps)]

    (before,) = decode(qkv, 1)
    assert decode(qkv * torch.nan, 3)[-1].isnan().all()
    assert torch.equal(*decode(qkv, 1), before)


@pytest.mark.parametrize("row", [(2, 0, 0, 1), (0, 64, 0, 1), (0, -1, 0, 1), (0, 0, 1, 1)])
def test_a_row_outside_the_cache_is_refused(native, dtype, row):
    cache = native.kv_cache(KVCacheShape(1, 1, 8, 1, 4, 2, 64), dtype, CPU)
    with pytest.raises(IndexError, match="does not fit"):
        cache.attend(0, torch.zeros(1, 4, 8, dtype=dtype), rows_of(*([value] for value in row)))


def test_a_large_cache_takes_memory_only_as_it_fills(native, dtype):
    process = psutil.Process()
    before = process.memory_info().rss
    cache = native.kv_cache(KVCacheShape(1, 1, 64, 1, 4, seqs=4, seq_tokens=2**20), dtype, CPU)
    qkv = torch.randn(1, 3, 64).to(dtype)
    cache.store_prompt(0, 0, qkv, torch.arange(1))
    assert_near(cache.attend(0, qkv, rows_of([3], [0], [0], [1])), qkv[:, 2].float(), dtype)
    assert process.memory_info().rss - before < 64 * 2**20
