"""Cut a pass's tokens into unbranched segments, over which a recurrent layer carries its state."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import torch
from torch import Tensor

from covey.kernels.prefix_tree import Branches, offsets
from covey.kernels.transfers import upload

NO_PARENT = -1


@dataclass(frozen=True)
class Level:
    """The chunks at one depth of the tree, which can all run at once."""

    segments: Tensor
    """The segment that each chunk is part of."""
    parents: Tensor
    """Each chunk's parent, as a place in the level before."""


class Segments:
    """Consecutive runs of tokens. Each continues from the end of an earlier one, or is a root.

    What is derived from them is cached, because every layer of a pass asks for it.
    """

    def __init__(self, sizes: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.sizes, self.parents, self.device = sizes, parents, device
        self.starts = offsets(sizes)
        self.chunked = cache(lambda size: Chunks(sizes, parents, device, size))
        """These segments, cut into chunks of at most a given size."""
        self._taps: dict[tuple[int, bool], Tensor] = {}

    @classmethod
    def of_tree(cls, tree: Branches) -> "Segments":
        """A prefix tree's branches, each cut wherever a later branch forks from it."""
        starts = offsets(tree.branch_sizes)
        parent_nodes: dict[int, int] = {}
        path: list[tuple[int, int]] = []  # The first depth and node of each branch on the path.
        for start, size, length in zip(starts, tree.branch_sizes, tree.path_sizes, strict=False):
            depth = length - size
            while path and path[-1][0] >= depth:
                path.pop()
            parent_nodes[start] = path[-1][1] + depth - path[-1][0] - 1 if path else NO_PARENT
            path.append((depth, start))
        cuts = sorted({*starts, *(node + 1 for node in parent_nodes.values())})
        parents = [bisect_right(cuts, parent_nodes.get(cut, cut - 1)) - 1 for cut in cuts[:-1]]
        return cls([end - start for start, end in pairwise(cuts)], parents, tree.paths.device)

    @cached_property
    def bounds(self) -> Tensor:
        """`starts`, on the device."""
        return upload(torch.tensor(self.starts), self.device)

    def taps(self, width: int, *, histories: bool = False) -> Tensor:
        """[T, width]: the rows that a causal convolution reads for each token, oldest first.

        A tap before a root is -1. With `histories`, it is instead one of `width - 1` rows for each
        segment, which follow the T tokens.
        """
        if (width, histories) not in self._taps:
            tokens, past = self.starts[-1], width - 1
            before = torch.arange(tokens + len(self.sizes) * past) - 1
            before[self.starts[:-1]] = torch.tensor(
                [
                    tokens + (index + 1) * past - 1
                    if histories and parent == NO_PARENT
                    else self.starts[parent + 1] - 1
                    for index, parent in enumerate(self.parents)
                ]
            )
            taps = [torch.arange(tokens)]
            for _ in range(past):
                taps.insert(0, before[taps[0].clamp(min=0)].masked_fill(taps[0] < 0, -1))
            self._taps[width, histories] = upload(torch.stack(taps, dim=1), self.device)
        return self._taps[width, histories]


class Chunks:
    """Segments cut into chunks of at most `size` tokens, and batched by their depth in the tree."""

    def __init__(
        self, sizes: Sequence[int], parents: Sequence[int], device: torch.device, size: int
    ) -> None:
        self.size, self._device = size, device
        self.starts = [0]
        self.parents: list[int] = []
        self._segments: list[int] = []
        last_chunks = {NO_PARENT: NO_PARENT}
        for segment, (tokens, parent) in enumerate(zip(sizes, parents, strict=True)):
            for done in range(0, tokens, size):
                self.parents.append(last_chunks[segment if done else parent])
                self.starts.append(self.starts[-1] + min(size, tokens - done))
                self._segments.append(segment)
                last_chunks[segment] = len(self.parents) - 1

    @cached_property
    def _by_depth(self) -> list[list[int]]:
        depths, levels = {NO_PARENT: -1}, list[list[int]]()
        for chunk, parent in enumerate(self.parents):
            depths[chunk] = depth = depths[parent] + 1
            if depth == len(levels):
                levels.append([])
            levels[depth].append(chunk)
        return levels

    @cached_property
    def levels(self) -> list[Level]:
        places = {chunk: at for level in self._by_depth for at, chunk in enumerate(level)}
        rows = [
            (self._segments[chunk], places.get(self.parents[chunk], NO_PARENT))
            for level in self._by_depth
            for chunk in level
        ]
        table = upload(torch.tensor(rows).T.contiguous(), self._device)
        return [Level(*part) for part in table.split(list(map(len, self._by_depth)), dim=1)]

    @cached_property
    def layout(self) -> tuple[Tensor, Tensor]:
        """The tokens of each chunk [chunks, size] in the order of `levels`, and the inverse [T].

        A short chunk is padded with T, one past the last token.
        """
        order = torch.tensor([chunk for level in self._by_depth for chunk in level])
        starts, count = torch.tensor(self.starts), self.starts[-1]
        tokens = starts[order, None] + torch.arange(self.size)
        tokens = tokens.masked_fill(tokens >= starts[order + 1, None], count)
        places = tokens.flatten().argsort()[:count]
        return upload(tokens, self._device), upload(places, self._device)
