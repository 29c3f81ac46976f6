"""What the loop asks of a back end. `tests/contracts` holds every implementation to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from covey.types import Completion, Evaluation, Logprobs, Metrics, Request, TrainSequence, Weights

if TYPE_CHECKING:
    from torch import Tensor


# What a run tells whoever is watching.


class Progress:
    """Shows nothing; a display overrides it. Warnings go to the `covey` logger instead."""

    def started(self, summary: Mapping[str, str], done: int, steps: int) -> None:
        """Everything is loaded, and `done` of the `steps` were finished by an earlier process."""

    def working(self, activity: str) -> None:
        """What is happening now: "loading the model", "sampling", "learning", and so on."""

    def stepped(self, metrics: Metrics) -> None:
        """A step is committed."""

    def evaluated(self, evaluation: Evaluation) -> None:
        """An evaluation has ended. Step 0 is the starting model."""

    def finished(self, folder: Path) -> None:
        """The trained model is in the run folder."""


# What the loop asks of a back end. `tests/contracts` holds every implementation to it.


Loss = Callable[[int, Logprobs], "Tensor"]
"""One episode's share of the loss, from its index in the batch and its scores (on the CPU)."""


class Scorer(Protocol):
    """All that a teacher needs to be."""

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        """[n] float32: the untruncated log-probability of each masked token."""


class Sampler(Scorer, Protocol):
    """Turns prompts into completions, batching whatever requests are pending."""

    async def sample(self, request: Request) -> Completion:
        """Raises if the request names other weights than those loaded."""

    def load(self, weights: Weights) -> None:
        """Sample from these weights from now on, with no cache from earlier ones.

        It is called only while no request is pending.
        """


WEIGHTS_FILE = "weights.safetensors"
MERGED_FILE = "merged.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
"""The files that `Learner.save` writes: trained weights, merged base weights, optimizer state."""


class Learner(Protocol):
    """Holds the trained weights and their optimizer. It knows no algorithm."""

    def logprobs(
        self, batch: Sequence[TrainSequence], *, reference: bool = False
    ) -> list[Logprobs]:
        """Score without gradients, by the policy or by the frozen starting model."""

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        """Add the gradient of the summed losses to what has accumulated; return the scores."""

    def step(self, lr: float) -> float:
        """Clip, apply and clear the accumulated gradient; return its norm before clipping.

        A gradient whose norm is not finite is only cleared.
        """

    def discard(self) -> None:
        """Clear the accumulated gradient without applying it."""

    def weights(self, version: int) -> Weights:
        """A snapshot that later steps leave unchanged."""

    def merge(self, step: int) -> None:
        """Add the adapter into the frozen model, which becomes the reference too.

        The adapter and its optimizer start afresh, and samplers need `load` before they go on.
        """

    def save(self, folder: Path) -> None:
        """Write the trained weights and optimizer state into an existing folder."""

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""

    def export(self, folder: Path) -> None:
        """Write the policy as the stock libraries load it: a PEFT adapter or a whole model."""
