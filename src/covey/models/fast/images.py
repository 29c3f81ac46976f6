"""Put images into a forward pass: which rows take their features, and every token's position.

The decoder reads an image as a row of features in place of each placeholder token's embedding.
With multimodal positions (M-RoPE), as in Qwen's models, a token has three positions: in an image
they are its time, row and column, and the text after it goes on from the largest of them.
With two-way attention, as in Gemma 3, consecutive placeholders attend to each other in both
directions, so one pass must hold them all.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from covey.images import Image, ImageSpan
from covey.kernels.prefix_tree import PrefixTree, offsets
from covey.kernels.transfers import upload
from covey.models.fast.decoder import ImageRows
from covey.models.network import Images


class ImageGrid(NamedTuple):
    """An image's multimodal positions."""

    positions: Tensor
    """[3, placeholders] on the CPU, counted from the position of the first placeholder."""
    shift: int
    """What the image adds to the positions of all later tokens. It is 0 or less."""


class ImageEncoder(Protocol):
    """One policy's vision tower."""

    @property
    def placeholder(self) -> int:
        """The token whose embedding a row of features replaces."""

    @property
    def has_grids(self) -> bool:
        """Whether the model has multimodal positions."""

    @property
    def is_two_way(self) -> bool:
        """Whether the model has two-way attention within an image."""

    def grid(self, image: Image) -> ImageGrid: ...

    def features(self, image: Image) -> Tensor:
        """[levels, placeholders, hidden] on the device, as in `ImageRows.features`."""

    def weights(self) -> Sequence[Tensor]:
        """Every tensor that is computed from trained weights, in a fixed order."""


class TokenRun(NamedTuple):
    """Consecutive rows of a pass: the tokens of one sequence from `start` to `end`."""

    tokens: Sequence[int]
    """The whole sequence, in the model's real ids."""
    spans: Sequence[ImageSpan]
    start: int
    end: int


class DecoderInputs(NamedTuple):
    tokens: Tensor
    """[T], with 0 for each placeholder, which may not be in the model's vocabulary."""
    positions: Tensor
    """[T], or [3, T] if they are multimodal."""
    images: ImageRows | None = None
    two_way: Sequence[range] = ()
    """Rows of the pass, as in `Branches.two_way`."""


def decoder_inputs(
    encoder: ImageEncoder | None, runs: Sequence[TokenRun], device: torch.device
) -> DecoderInputs:
    """The inputs of a pass over these runs. Only the images within them are encoded, once each."""
    ids = torch.tensor([token for run in runs for token in run.tokens[run.start : run.end]])
    if not any(run.spans for run in runs):
        indices = torch.tensor([index for run in runs for index in range(run.start, run.end)])
        return DecoderInputs(upload(ids, device), upload(indices, device))
    assert encoder is not None
    rows: list[int] = []
    features: list[Tensor] = []
    encoded: dict[Image, Tensor] = {}
    positions, two_way = [], []
    for run, first_row in zip(runs, offsets([run.end - run.start for run in runs]), strict=False):
        for span in run.spans:
            if span.end <= run.start or run.end <= span.start:
                continue
            if span.image not in encoded:
                encoded[span.image] = encoder.features(span.image)
            places, inside = _placeholders(encoder, run, span)
            if len(places) != (count := encoded[span.image].shape[1]):
                raise ValueError(f"{span.image} has {count} features, for {len(places)} tokens.")
            rows += (first_row + place - run.start for place in places[inside])
            features.append(encoded[span.image][:, inside])
        positions.append(_positions(encoder, run))
        for each in two_way_ranges(encoder, run):
            if each.start < run.start or run.end < each.stop:
                raise ValueError(f"A pass holds only part of the image at tokens {each}.")
            two_way.append(
                range(first_row + each.start - run.start, first_row + each.stop - run.start)
            )
    ids[rows] = 0
    images = ImageRows(upload(torch.tensor(rows), device), torch.cat(features, 1)) if rows else None
    all_positions = upload(torch.cat(positions, -1), device)
    return DecoderInputs(upload(ids, device), all_positions, images, two_way)


def tree_inputs(
    encoder: ImageEncoder, tree: PrefixTree, sequences: Sequence[Sequence[int]], images: Images
) -> DecoderInputs:
    """The inputs of a pass over a tree that was packed from the sequences' `keyed` ids."""
    branches = zip(tree.owners, tree.branch_sizes, tree.path_sizes, strict=True)
    runs = [TokenRun(sequences[at], images[at], end - size, end) for at, size, end in branches]
    return decoder_inputs(encoder, runs, tree.tokens.device)


def two_way_ranges(encoder: ImageEncoder, run: TokenRun) -> list[range]:
    """The sequence's ranges of tokens that attend to each other, of those that overlap the run.

    An image that the processor has cut into crops has a range for each, with text between them.
    """
    ranges = []
    for span in run.spans:
        if run.start < span.end and span.start < run.end and encoder.is_two_way:
            stop = span.start
            for token, repeats in groupby(run.tokens[span.start : span.end]):
                start, stop = stop, stop + len(list(repeats))
                if token == encoder.placeholder and run.start < stop and start < run.end:
                    ranges.append(range(start, stop))
    return ranges


def position_shift(encoder: ImageEncoder, spans: Iterable[ImageSpan]) -> int:
    """What these images add to the position of a token that follows them all."""
    return sum(encoder.grid(span.image).shift for span in spans) if encoder.has_grids else 0


def _placeholders(encoder: ImageEncoder, run: TokenRun, span: ImageSpan) -> tuple[list[int], slice]:
    """The indices of a span's placeholders in the sequence, and which of them are in the run."""
    placeholder = encoder.placeholder
    places = [place for place in range(span.start, span.end) if run.tokens[place] == placeholder]
    return places, slice(bisect_left(places, run.start), bisect_left(places, run.end))


def _positions(encoder: ImageEncoder, run: TokenRun) -> Tensor:
    indices = torch.arange(run.start, run.end)
    if not encoder.has_grids:
        return indices
    shift = position_shift(encoder, (span for span in run.spans if span.end <= run.start))
    positions = (indices + shift).repeat(3, 1)
    for span in sorted(run.spans, key=lambda span: span.start):
        if run.start < span.end and span.start < run.end:
            grid, (places, inside) = encoder.grid(span.image), _placeholders(encoder, run, span)
            columns = [place - run.start for place in places[inside]]
            positions[:, columns] = grid.positions[:, inside] + places[0] + shift
            positions[:, indices > places[-1]] += grid.shift
            shift += grid.shift
    return positions
