import random

import pytest
import torch

from covey.kernels.prefix_tree import offsets, pack, split


def sequences(seed):
    """Over so few tokens, shared prefixes and twins are common."""
    rng = random.Random(seed)
    return [tuple(rng.choices(range(2), k=rng.randint(1, 7))) for _ in range(rng.randint(1, 20))]


def prefixes(some):
    return {sequence[:end] for sequence in some for end in range(1, len(sequence) + 1)}


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_ancestors(seed):
    tree = pack(sequences(seed), torch.device("cpu"))
    seen = []
    for start, path, size in zip(
        offsets(tree.branch_sizes),
        tree.paths.split(tree.path_sizes),
        tree.branch_sizes,
        strict=False,
    ):
        assert path[-size:].tolist() == list(range(start, start + size))
        ends = range(len(path) - size + 1, len(path) + 1)
        seen += [tuple(tree.tokens[path[:end]].tolist()) for end in ends]
    assert sorted(seen) == sorted(prefixes(sequences(seed)))
    assert tree.positions.tolist() == [len(prefix) - 1 for prefix in seen]
    for sequence, nodes in zip(sequences(seed), tree.nodes, strict=True):
        assert [seen[node] for node in nodes] == sorted(prefixes([sequence]))


@pytest.mark.parametrize("seed", range(20))
def test_split_keeps_every_sequence_and_the_limit(seed):
    everything = sequences(seed)
    size = 1 + seed % 3
    bundles = [everything[at : at + size] for at in range(0, len(everything), size)]
    parts = split(bundles, limit=6 * size, enough=4 * size)
    assert sorted(index for part in parts for index in part) == list(range(len(bundles)))
    for part in parts:
        assert len(part) == 1 or len(prefixes(s for i in part for s in bundles[i])) <= 6 * size


def test_a_long_shared_prompt_is_not_cut_unless_memory_demands_it():
    groups = [[(prompt,) * 1000 + (member,) * 30] for prompt in (8, 9) for member in range(8)]
    assert split(groups, limit=10_000, enough=1024) == [list(range(8)), list(range(8, 16))]
    assert [len(part) for part in split(groups, limit=1130, enough=1024)] == [4, 4, 4, 4]
