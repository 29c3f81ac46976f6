"""What the sampler and the learner need of a model. The fast and general paths both give it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from covey.engine.scheduler import Capacity, Row
from covey.kernels.prefix_tree import Tokens
from covey.kernels.reference import Kernels

Routes = Sequence[Tensor | None]
"""For each sequence, the experts that its tokens must go to, as in `Trace.routes`."""


class Decoding(Protocol):
    """A key-value cache in use."""

    refills: bool
    """Whether a row can join others that are already decoding, or continue one that was kept."""

    def advance(self, new_prompts: Mapping[int, Tokens], rows: Sequence[Row]) -> Tensor:
        """Prefill prompts into their places, and give each row's next logits [R, vocabulary].

        Rows keep their order from call to call, and new rows come last.
        """

    def keep(self, row: Row) -> None:
        """It has finished in this step, and its next turn may come to the same place."""
        return None

    def routes(self, row: Row) -> Tensor | None:
        """As `Completion.routes`, for a row that has finished in this step."""
        return None


class Policy(Protocol):
    """A network with its trained tensors filled in."""

    def features(
        self, sequences: Sequence[Tokens], *, recompute: bool = False, routes: Routes = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The output layer's inputs [N, width], and for each sequence the row of each token."""

    def logits(self, features: Tensor) -> Tensor:
        """[n, width] to [n, vocabulary]."""

    def decoding(self, capacity: Capacity) -> Decoding: ...


class Network(Protocol):
    """The frozen part of a model, which sampler and learner share."""

    kernels: Kernels
    has_routes: bool
    """Whether it records and replays a mixture's choice of experts."""
    lock: AbstractContextManager[Any]
    """Hold it to read the model's modules, in which another thread may put a policy's tensors."""

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> Policy:
        """The policy with these trained tensors. Gradients reach them through every call.

        One policy serves all of a batch's backward passes, so binding must save no tensor for them.
        With `int8`, which only the fast path has, it is for sampling alone.
        """

    def refresh(self) -> None:
        """The model's frozen weights have been replaced."""

    def split(self, sequences: Sequence[Tokens], *, limit: int, enough: int) -> list[list[int]]:
        """Indices of micro-batches that each compute at most `limit` tokens."""

    def computes(self, sequences: Sequence[Tokens]) -> int:
        """How many tokens these take as one micro-batch."""
