"""Pack token sequences into a prefix tree, so that each shared prefix is computed once."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from covey.kernels.transfers import upload

Tokens = tuple[int, ...]
Bundle = Sequence[Tokens]
"""Sequences that must be computed together, such as the branches of one episode."""


@dataclass(frozen=True)
class Branches:
    """Runs of queries, each with a *path*: the keys that it attends to causally, its own last."""

    branch_sizes: list[int]
    path_sizes: list[int]
    paths: Tensor
    """[sum(path_sizes)] rows of the keys, one branch's path after another."""
    two_way: Sequence[range] = field(default=(), kw_only=True)
    """Ranges of the queries that also attend to the later keys of their range, as the tokens of
    an image do in Gemma 3. Each is within one branch. A sliding window hides only earlier keys."""

    @cached_property
    def starts(self) -> tuple[Tensor, Tensor]:
        """The `offsets` of the branches and of the paths, as int32 on the device."""
        both = [offsets(self.branch_sizes), offsets(self.path_sizes)]
        branches, paths = (upload(torch.tensor(each).int(), self.paths.device) for each in both)
        return branches, paths

    @cached_property
    def lookahead(self) -> Tensor:
        """`count_lookahead` for these queries."""
        return count_lookahead(self.two_way, self.branch_sizes)

    @cached_property
    def later_keys(self) -> "tuple[Tensor, Branches] | None":
        """What `two_way` adds, as causal attention: the rows of its queries, and their branches.

        In reverse order, a range's queries attend causally to the keys that follow them by one.
        """
        if not self.two_way or not self.lookahead.any():
            return None
        rows = torch.tensor([row for each in self.two_way for row in reversed(each[:-1])])
        branch_sizes, path_sizes = torch.tensor([self.branch_sizes, self.path_sizes])
        into_paths = (path_sizes - branch_sizes).cumsum(0).repeat_interleave(branch_sizes)
        rows, keys = upload(torch.stack([rows, rows + 1 + into_paths[rows]]), self.paths.device)
        sizes = [len(each) - 1 for each in self.two_way if len(each) > 1]
        return rows, Branches(sizes, sizes, self.paths[keys])


@dataclass(frozen=True)
class PrefixTree(Branches):
    """Sequences as a prefix tree of T nodes, with no padding.

    In sorted order, each sequence adds one branch: its tokens past those that it shares with the
    sequence before it. A branch's nodes are consecutive. Its path is the nodes of the whole
    sequence.
    """

    tokens: Tensor
    """[T]."""
    positions: Tensor
    """[T] each node's depth."""
    nodes: list[Tensor]
    """For each sequence, in the order given, the node of each of its tokens."""
    owners: list[int]
    """For each branch, the index of the sequence that added it."""

    @cached_property
    def readers(self) -> Tensor:
        """[T, 2] int32: for each node, the range of the branches whose paths pass through it."""
        branch_starts = self.starts[0]
        nodes = torch.arange(len(self.tokens), dtype=torch.int32, device=self.paths.device)
        first = torch.searchsorted(branch_starts, nodes, right=True, out_int32=True) - 1
        end = first.index_add(0, self.paths, torch.ones_like(self.paths, dtype=torch.int32))
        return torch.stack([first, end], dim=1)


def pack(sequences: Sequence[Tokens], device: torch.device) -> PrefixTree:
    """Build the prefix tree of the sequences."""
    tokens: list[int] = []
    positions, paths, branch_sizes, owners, spans = [], [], [], [], {}
    path, end = torch.arange(0), 0
    for index, shared in sorted_with_overlap(sequences):
        sequence = sequences[index]
        if new := len(sequence) - shared:
            path = torch.cat([path[:shared], torch.arange(len(tokens), len(tokens) + new)])
            tokens += sequence[shared:]
            positions.append(torch.arange(shared, len(sequence)))
            paths.append(path)
            branch_sizes.append(new)
            owners.append(index)
            end += len(path)
        spans[index] = slice(end - len(sequence), end)
    all_paths = upload(torch.cat(paths), device)
    return PrefixTree(
        branch_sizes,
        list(map(len, paths)),
        all_paths,
        upload(torch.tensor(tokens), device),
        upload(torch.cat(positions), device),
        [all_paths[spans[index]] for index in range(len(sequences))],
        owners,
    )


def split(bundles: Sequence[Bundle], *, limit: int, enough: int) -> list[list[int]]:
    """Divide the bundles' indices into micro-batches whose trees have at most `limit` nodes.

    Once a tree has `enough / 2` nodes, it ends wherever the next tree would repeat little of it. A
    bundle that is larger than the limit is a tree by itself.
    """
    trees: list[list[int]] = []
    size = 0
    for index, nodes, shared in sorted_bundles(bundles):
        grown = size + nodes - shared
        cheap_cut = size >= enough // 2 and shared <= size // 16
        if not trees or grown > limit or cheap_cut:
            trees.append([])
            grown = nodes
        trees[-1].append(index)
        size = grown
    return trees


def count_nodes(sequences: Sequence[Tokens]) -> int:
    """The number of nodes in the sequences' prefix tree."""
    return sum(len(sequences[index]) - shared for index, shared in sorted_with_overlap(sequences))


def count_lookahead(two_way: Sequence[range], branch_sizes: Sequence[int]) -> Tensor:
    """[T] int32 on the CPU: how many of the tokens after it each query attends to."""
    starts = offsets(branch_sizes)
    counts = torch.zeros(starts[-1], dtype=torch.int32)
    for each in two_way:
        if not 0 <= each.start < starts[-1] or each.stop > starts[bisect_right(starts, each.start)]:
            raise ValueError(f"The two-way {each} is not within one branch.")
        counts[each.start : each.stop] = torch.arange(len(each)).flip(0)
    return counts


def offsets(sizes: Sequence[int]) -> list[int]:
    """The running totals of `sizes`, from 0: where each segment starts, and where the last ends."""
    return list(accumulate(sizes, initial=0))


def sorted_with_overlap(sequences: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Yield each sequence's index in sorted order, and its common prefix's length with the last."""
    previous: Tokens = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        pairs = enumerate(zip(previous, sequences[index], strict=False))
        yield index, next((at for at, (a, b) in pairs if a != b), len(previous))
        previous = sequences[index]


def sorted_bundles(bundles: Sequence[Bundle]) -> Iterator[tuple[int, int, int]]:
    """Yield each bundle's index in sorted order, its nodes, and how many the last one has too."""
    previous: Bundle = ()
    previous_nodes = 0
    for index in sorted(range(len(bundles)), key=lambda index: sorted(bundles[index])):
        bundle = bundles[index]
        nodes = count_nodes(bundle)
        yield index, nodes, previous_nodes + nodes - count_nodes([*previous, *bundle])
        previous, previous_nodes = bundle, nodes
