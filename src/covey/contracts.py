"""The interfaces between the training loop and its back ends: `Sampler` and `Learner`.

A sampler generates completions from the policy, and a learner computes its log-probabilities and
gradients. One loop drives every back end through these two, and `tests/contracts` tests every
implementation against them. `covey.types` defines the values and the terms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from covey.images import ImageSpan
from covey.types import Completion, Evaluation, Logprobs, Metrics, Request, TrainSequence, Weights

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Result = TypeVar("Result")

Loss = Callable[[int, Logprobs], "Tensor"]
"""Gives one sequence's term of the loss, from its index in the batch and its CPU logprobs.

A learner may call it more than once for a sequence.
"""


class Scorer(Protocol):
    """A model that gives the log-probabilities of given tokens. A teacher needs no more."""

    async def score(
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        """[n] float32: the untruncated log-probability of each token where `mask` is 1."""


class Sampler(Scorer, Protocol):
    """An inference engine: it turns prompts into completions, and batches the pending requests."""

    async def sample(self, request: Request) -> Completion:
        """Sample one completion. Raises if `request.version` is not that of the loaded weights."""

    def load(self, weights: Weights) -> None:
        """Weight sync: sample from these weights from now on, and drop the old weights' KV cache.

        It is called only while no request is pending.
        """


WEIGHTS_FILE = "weights.safetensors"
MERGED_FILE = "merged.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
"""The files that `Learner.save` writes: trained weights, merged base weights, optimizer state.

The ranks of a split model write a folder of shards in place of each, named without the suffix.
"""
ADAPTER_FOLDER = "adapter"
"""A PEFT adapter in place of `WEIGHTS_FILE`, from a service that has its own layers or ranks."""


class Learner(Protocol):
    """A training engine: it holds the trained weights and their optimizer.

    A learner knows no RL algorithm. The caller gives the loss as a function of log-probabilities.
    Each branch of a sequence sees only its own tokens, and the loss sees all of them together.
    """

    def logprobs(
        self, batch: Sequence[TrainSequence], *, reference: bool = False
    ) -> list[Logprobs]:
        """Compute log-probabilities without gradients. `reference` uses the frozen model."""

    def backward(self, batch: Sequence[TrainSequence], loss: Loss) -> list[Logprobs]:
        """Accumulate the gradient of the batch's summed losses, and return its logprobs."""

    def step(self, lr: float) -> float:
        """Take an optimizer step: clip, apply and clear the gradient. Return its unclipped norm.

        A gradient whose norm is not finite is cleared without being applied.
        """

    def discard(self) -> None:
        """Clear the accumulated gradient without applying it."""

    def weights(self, version: int) -> Weights:
        """Take a snapshot of the trained weights for `Sampler.load`. Later steps leave it alone."""

    def send_weights(
        self, send: Callable[[Iterator[tuple[str, Tensor]]], Result], dtype: torch.dtype
    ) -> Result:
        """Call `send` in the process that has the weights, and return its result.

        `send` gets the entire policy, with the adapter merged in, one whole tensor at a time:
        under the names that the model's own files use, in `dtype`, and on the learner's device.
        It must be picklable, and must neither change a tensor nor keep one after it returns.
        A hosted learner cannot do this.
        """

    def merge(self, step: int) -> None:
        """Merge the LoRA adapter into the frozen model, which becomes the reference model too.

        The adapter and its optimizer start afresh, and samplers need `load` before they go on.
        """

    def save(self, folder: Path) -> None:
        """Write a checkpoint of the trained weights and optimizer state into an existing folder."""

    def load(self, folder: Path) -> None:
        """Restore the checkpoint that `save` wrote."""

    def export(self, folder: Path) -> None:
        """Write the policy for other libraries to load: a PEFT adapter, or a whole model."""


class Progress:
    """Callbacks through which a run reports its progress. These do nothing; a display overrides.

    Warnings go to the `covey` logger instead.
    """

    def started(self, summary: Mapping[str, str], done: int, steps: int) -> None:
        """Called when everything is loaded. An earlier process finished `done` of the `steps`."""

    def working(self, activity: str) -> None:
        """Called when the activity changes: "loading the model", "sampling", "learning"..."""

    def stepped(self, metrics: Metrics) -> None:
        """Called when a step is committed to the run folder."""

    def evaluated(self, evaluation: Evaluation) -> None:
        """Called when an evaluation ends. Step 0 is the starting model."""

    def finished(self, folder: Path) -> None:
        """Called when the trained model is in the run folder."""
