"""Between covey's traces, which name only the masked tokens, and the SDK's data, which name all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tinker
import torch
from torch import Tensor

from covey.contracts import Loss
from covey.engine.microbatches import scored_positions
from covey.types import NO_TOKEN, Logprobs, Sampling, TrainSequence


def datum(trace: TrainSequence) -> Any:
    positions = scored_positions(trace)
    if trace.sampling != Sampling():
        raise ValueError("Tinker scores tokens only under the model's plain distribution.")
    if not positions or positions[0] == 0 or len(positions) != len(trace.targets):
        raise ValueError("A trace needs a prompt, and one row of targets per masked token.")
    length, width = positions[-1], trace.targets.shape[1]
    targets = np.zeros((length, width), np.int64)
    targets[:, 0] = trace.tokens[1 : length + 1]
    targets[_rows(trace)] = trace.targets.clamp(min=0).numpy()
    if width == 1:
        targets = targets[:, 0]
    inputs = {"target_tokens": targets, "weights": np.zeros(targets.shape, np.float32)}
    return tinker.Datum(tinker.ModelInput.from_ints(list(trace.tokens[:length])), inputs)


def scores(trace: TrainSequence, logprobs: Tensor) -> Logprobs:
    """From the log-probabilities of a datum's targets."""
    own = logprobs.reshape(-1, trace.targets.shape[1])[_rows(trace)]
    own = own.masked_fill(trace.targets == NO_TOKEN, -torch.inf)
    return Logprobs(own, own[:, 0])


@dataclass
class CustomLoss:
    """A `Loss` as `forward_backward_custom` calls it.

    It never raises, which would leave the training client unable even to save, and it hands over
    a gradient of zeros in place of one that is not finite.
    """

    batch: Sequence[TrainSequence]
    loss: Loss
    scores: list[Logprobs] = field(default_factory=list)
    sound: bool = False
    overflowed: bool = False
    """The service's own pass was not finite, so even weights of zero leave NaN in its gradient."""
    error: Exception | None = None

    def __call__(self, _data: Any, logprobs: list[Tensor]) -> tuple[Tensor, dict[str, float]]:
        gradients = [torch.zeros_like(own) for own in logprobs]
        self.overflowed = any(own.isnan().any() for own in logprobs)
        try:
            found = [self._gradient(index, own) for index, own in enumerate(logprobs)]
            self.sound = all(gradient.isfinite().all() for gradient in found)
            gradients = found if self.sound else gradients
        except Exception as error:
            self.error = error
        terms = [(own * gradient).sum() for own, gradient in zip(logprobs, gradients, strict=True)]
        return torch.stack(terms).sum(), {}

    def _gradient(self, index: int, logprobs: Tensor) -> Tensor:
        leaf = logprobs.detach().requires_grad_()
        self.scores.append(scores(self.batch[index], leaf.detach()))
        value = self.loss(index, scores(self.batch[index], leaf))
        if value.requires_grad:
            value.backward()
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _rows(trace: TrainSequence) -> list[int]:
    """A token is predicted at the position before it."""
    return [position - 1 for position in scored_positions(trace)]
