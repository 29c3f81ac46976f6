"""Take a `TrainSequence` apart into its branches, and join their log-probabilities again.

A model runs each branch as a sequence of its own. A loss sees the whole episode.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.contracts import Loss
from covey.images import ImageSpan, keyed, moved
from covey.kernels.prefix_tree import Tokens
from covey.types import Logprobs, TrainSequence


def scored_positions(seq: TrainSequence) -> list[int]:
    """The positions at which the loss mask is set."""
    return [position for position, trained in enumerate(seq.mask) if trained]


def input_tokens(branch: TrainSequence) -> Tokens:
    """The tokens that the model must read: all before the branch's last scored token."""
    positions = scored_positions(branch)
    if not positions or positions[0] == 0 or len(positions) != len(branch.targets):
        raise ValueError("A sequence needs a prompt, and one row of targets per masked token.")
    return tuple(branch.tokens[: positions[-1]])


def input_keys(branch: TrainSequence) -> Tokens:
    """`input_tokens` as a prefix's identity, in which different images have different ids."""
    return keyed(input_tokens(branch), branch.images)


def split_branches(seq: TrainSequence) -> list[TrainSequence]:
    """Each branch that has a scored token, as a sequence of its own."""
    if not seq.branch_starts:
        return [seq]
    spans = [span for span in seq.branches if 1 in seq.mask[span]]
    masks = [seq.mask[span] for span in spans]
    scored = list(map(sum, masks))
    if not spans or sum(scored) != len(seq.targets):
        raise ValueError("A sequence needs a prompt, and one row of targets per masked token.")
    read = [len(mask) - 1 - mask[::-1].index(1) for mask in masks]
    if seq.routes is not None and len(seq.routes) != sum(read):
        raise ValueError(f"Routes for {len(seq.routes)} tokens do not match branches of {read}.")

    def cut(rows: Tensor | None, sizes: list[int]) -> Sequence[Tensor | None]:
        return [None] * len(sizes) if rows is None else rows.split(sizes)

    def images(branch: slice) -> tuple[ImageSpan, ...]:
        inside = (each for each in seq.images if branch.start <= each.start < branch.stop)
        return moved(inside, -branch.start)

    rows = seq.targets.split(scored), cut(seq.complete, scored), cut(seq.routes, read)
    return [
        TrainSequence(
            seq.tokens[span], mask, targets, seq.sampling, complete, routes, images=images(span)
        )
        for span, mask, targets, complete, routes in zip(spans, masks, *rows, strict=True)
    ]


def join_branches(scores: Sequence[Logprobs]) -> Logprobs:
    """A sequence's log-probabilities, from those of its branches in order."""
    if len(scores) == 1:
        return scores[0]
    logprobs = torch.cat([each.logprobs for each in scores])
    return Logprobs(logprobs, torch.cat([each.untruncated for each in scores]))


class BranchKey(NamedTuple):
    """Names one branch in a batch."""

    episode: int
    """The index of its sequence in the batch."""
    branch: int


class BranchBatch:
    """A batch's branches, and the log-probabilities that micro-batches have found for them."""

    def __init__(self, batch: Sequence[TrainSequence]) -> None:
        self.branches = {
            BranchKey(episode, number): branch
            for episode, seq in enumerate(batch)
            for number, branch in enumerate(split_branches(seq))
        }
        self._keys: list[list[BranchKey]] = [[] for _ in batch]
        for key in self.branches:
            self._keys[key.episode].append(key)
        self._scores: dict[BranchKey, Logprobs] = {}

    @property
    def unscored(self) -> dict[BranchKey, TrainSequence]:
        return {key: branch for key, branch in self.branches.items() if key not in self._scores}

    def record(self, scores: Mapping[BranchKey, Logprobs]) -> dict[int, Logprobs]:
        """Keep these scores. Return those of their episodes whose branches are now all scored."""
        self._scores |= scores
        return {
            episode: self._joined(episode, {})
            for episode in _episodes(scores)
            if all(key in self._scores for key in self._keys[episode])
        }

    def summed_loss(self, loss: Loss, scores: Mapping[BranchKey, Logprobs]) -> Tensor:
        """The loss of these branches' episodes, with any other branches at their recorded scores.

        Those are constants, so the gradient is these branches' share of the episodes' gradient.
        """
        losses = [loss(episode, self._joined(episode, scores)) for episode in _episodes(scores)]
        return torch.stack(losses).sum()

    def _joined(self, episode: int, fresh: Mapping[BranchKey, Logprobs]) -> Logprobs:
        return join_branches([fresh.get(key) or self._scores[key] for key in self._keys[episode]])


def _episodes(scores: Mapping[BranchKey, Logprobs]) -> list[int]:
    return list(dict.fromkeys(key.episode for key in scores))
