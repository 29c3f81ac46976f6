"""Divide a batch between ranks by the tokens that each will compute."""

from bisect import bisect_left
from collections.abc import Sequence

from covey.kernels.prefix_tree import Tokens, sorted_with_overlap


def divide(sequences: Sequence[Tokens], ranks: int, *, as_trees: bool) -> list[list[int]]:
    """Indices for at most `ranks` ranks. The largest share is the least that cuts can make it.

    The cuts are in sorted order, so sequences that begin alike stay together. `as_trees`, a rank
    computes what they share only once, and a cut between them costs that much again.
    """
    order = [(index, shared * as_trees) for index, shared in sorted_with_overlap(sequences)]

    def cut(limit: int) -> list[list[int]]:
        shares: list[list[int]] = []
        load = 0
        for index, shared in order:
            load += len(sequences[index]) - shared
            if not shares or load > limit:
                shares.append([])
                load = len(sequences[index])
            shares[-1].append(index)
        return shares

    limits = range(max(map(len, sequences), default=0), sum(map(len, sequences)) + 1)
    return cut(limits[bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= ranks)])
