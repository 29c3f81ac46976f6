"""Convert between covey's `TrainSequence` and the SDK's `Datum`.

A `TrainSequence` has targets only at its masked tokens, and a `Datum` has them at every position.
A datum is one run of tokens, so each branch of a sequence is sent apart.
The SDK cuts a batch into requests, but never a datum. So a branch whose targets are too large for
one request becomes several data, each with all of its tokens and some of the targets' columns.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import tinker
import torch
from torch import Tensor
from torch.nn import functional

from covey.backends.spec import no_images
from covey.engine.branches import input_tokens, join_branches, scored_positions, split_branches
from covey.runtime.notices import warn
from covey.types import NO_TOKEN, Logprobs, Sampling, TrainSequence

_BYTES_PER_TARGET = 14
"""An int64 id, and its weight: 4 bytes, or up to 6 when the SDK chooses the sparse form."""
_BYTES_PER_POSITION = 20
"""A token, and an upper bound on the sparse form's row pointers."""


class DatumBatch:
    """A batch as the SDK's `data`, none of which has more than `max_bytes`."""

    def __init__(self, batch: Sequence[TrainSequence], max_bytes: int) -> None:
        if any(sequence.images for sequence in batch):
            raise no_images("tinker")
        self._branches = [
            [(branch, _to_data(branch, max_bytes)) for branch in split_branches(sequence)]
            for sequence in batch
        ]
        self.data = [datum for each in self._branches for _, data in each for datum in data]

    def by_sequence(self, outputs: Sequence[Tensor]) -> list[list[Tensor]]:
        """Group the service's log-probabilities, one tensor for each datum, by their sequence."""
        remaining = iter(outputs)
        counts = (sum(len(data) for _, data in each) for each in self._branches)
        return [list(islice(remaining, count)) for count in counts]

    def logprobs(self, index: int, outputs: Sequence[Tensor]) -> Logprobs:
        """The [n, k] log-probabilities of a sequence's targets, from the outputs for its data."""
        remaining, branches = iter(outputs), self._branches[index]
        return join_branches(
            [_logprobs(branch, islice(remaining, len(data))) for branch, data in branches]
        )


def _logprobs(branch: TrainSequence, outputs: Iterable[Tensor]) -> Logprobs:
    rows = _target_rows(branch)
    found = torch.cat([output.reshape(rows[-1] + 1, -1)[rows] for output in outputs], dim=1)
    found = functional.pad(found, (0, branch.targets.shape[1] - found.shape[1]))
    found = found.masked_fill(branch.targets == NO_TOKEN, -torch.inf)
    return Logprobs(found, found[:, 0])


def _to_data(sequence: TrainSequence, max_bytes: int) -> list[Any]:
    """Build one branch's data, with targets [positions, columns], or [positions] for one column."""
    if sequence.sampling != Sampling():
        raise ValueError("Tinker scores tokens only under the model's plain distribution.")
    length = len(input_tokens(sequence))
    # A service that limits its top-k leaves the last columns empty.
    width = int((sequence.targets != NO_TOKEN).any(0).nonzero().max()) + 1
    targets = np.zeros((length, width), np.int64)
    targets[:, 0] = sequence.tokens[1 : length + 1]
    targets[_target_rows(sequence)] = sequence.targets[:, :width].clamp(min=0).numpy()
    columns = max(1, (max_bytes // length - _BYTES_PER_POSITION) // _BYTES_PER_TARGET)
    pieces = [targets[:, first : first + columns] for first in range(0, width, columns)]
    if len(pieces) > 1:
        warn(
            "tinker: split datum",
            f"An episode of {length:,} tokens with a top-k head of {width - 1} is too large for "
            f"one request to Tinker. It is sent as {len(pieces)}, and each costs a pass over "
            "all its tokens. A lower algorithm.centering needs fewer.",
        )
    tokens = tinker.ModelInput.from_ints(list(sequence.tokens[:length]))
    return [_datum(tokens, piece[:, 0] if piece.shape[1] == 1 else piece) for piece in pieces]


def _datum(tokens: Any, targets: Any) -> Any:
    weights = np.zeros(targets.shape, np.float32)
    return tinker.Datum(tokens, {"target_tokens": targets.copy(), "weights": weights})


def _target_rows(sequence: TrainSequence) -> list[int]:
    """The datum's rows that predict the masked tokens: each is the position before its token."""
    return [position - 1 for position in scored_positions(sequence)]
