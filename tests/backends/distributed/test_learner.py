import random
from itertools import combinations, pairwise

import pytest

from covey.backends.distributed.learner import split_batch


def computed(sequences, as_trees):
    if not as_trees:
        return sum(map(len, sequences))
    return len({sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)})


@pytest.mark.parametrize("as_trees", [True, False])
def test_no_other_cuts_give_a_smaller_largest_share(as_trees):
    dice = random.Random(0)
    for _ in range(60):
        prompts = [(0, 5 + n) * dice.randint(1, 6) for n in range(3)]
        sequences = [
            dice.choice(prompts) + tuple(dice.choices((1, 2), k=dice.randint(1, 9)))
            for _ in range(dice.randint(1, 9))
        ]
        ranks, ordered = dice.randint(1, 4), sorted(sequences)
        shares = split_batch([[each] for each in sequences], ranks, as_trees=as_trees)
        assert len(shares) <= ranks
        assert sorted(index for share in shares for index in share) == list(range(len(sequences)))
        best = min(
            max(computed(ordered[a:b], as_trees) for a, b in pairwise([0, *cuts, len(ordered)]))
            for cuts in combinations(range(1, len(ordered)), min(ranks, len(ordered)) - 1)
        )
        assert best == max(computed([sequences[i] for i in share], as_trees) for share in shares)


def test_one_long_episode_weighs_as_much_as_many_short_ones():
    episodes = [[(9,) * 40], *([(n, n, n, n)] for n in range(10, 20))]
    assert split_batch(episodes, 2, as_trees=True) == [[0], list(range(1, 11))]


def test_branches_weigh_what_a_rank_computes_of_them():
    forks = [(9,) * 9 + (last,) for last in range(3)]
    episodes = [forks, *([(n,) * 6] for n in range(10, 15))]
    assert split_batch(episodes, 2, as_trees=True) == [[0, 1, 2], [3, 4, 5]]
    assert split_batch(episodes, 2, as_trees=False) == [[0], [1, 2, 3, 4, 5]]


def test_an_empty_batch_gives_nobody_work():
    assert split_batch([], 2, as_trees=True) == []
