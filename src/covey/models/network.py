"""The interface between the engine and a model, which the fast and the general path implement.

A `Network` is the frozen model. Binding trained tensors to it gives a `Policy`, which computes
hidden states and logits, and opens a `Decoding` to sample with.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from covey.images import ImageSpan, keyed
from covey.kernels.cuda_graphs import CudaGraphs
from covey.kernels.kv_cache import NewPage
from covey.kernels.prefix_tree import Bundle, Tokens
from covey.kernels.reference import Kernels
from covey.types import Request

Routes = Sequence[Tensor | None]
"""For each sequence, the experts that its tokens must go to, as in `TrainSequence.routes`."""
Images = Sequence[Sequence[ImageSpan]]
"""For each sequence, the spans of its images."""


@dataclass(eq=False, slots=True)
class DecodeSequence:
    """A request being sampled: its tokens so far, and its KV cache slots (-1 until admitted)."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    slot: int = -1
    prompt_slot: int = -1
    cached: int = 0
    """How many tokens of the history and the reply have their keys and values in the slot."""
    pending: int = 0
    """How many tokens the device has been asked to sample, and the host has not yet read."""
    routes: Tensor | None = None
    """If it was preempted under router replay, the routes that its tokens had taken by then."""
    position_shift: int | None = None
    """What its images add to the positions of its reply, once that is known."""
    shared_prefix: tuple[int, ...] = field(init=False)
    """The first turn's prompt, which the whole group shares. Its ids are those of `keyed`."""
    history: tuple[int, ...] = field(init=False)
    """The rest of the prompt: the episode's earlier turns, likewise."""

    def __post_init__(self) -> None:
        request = self.request
        prompt = keyed(request.prompt, request.images) if request.images else request.prompt
        cut = request.shared_prefix_len or len(prompt)
        self.shared_prefix, self.history = prompt[:cut], prompt[cut:]

    @property
    def length(self) -> int:
        """How many tokens follow the shared prefix, the pending ones included."""
        return len(self.history) + len(self.tokens) + self.pending

    @property
    def wants_token(self) -> bool:
        return len(self.tokens) + self.pending < self.request.max_tokens

    def restart(self) -> None:
        self.tokens, self.slot, self.prompt_slot, self.cached, self.pending = [], -1, -1, 0, 0
        self.routes = None


@dataclass(frozen=True)
class CacheCapacity:
    """The most that decoding may hold at once. Memory is taken only as it is used."""

    running: int
    """Sequences in one decode step."""
    seqs: int
    """Sequences with a slot: the running ones, and the episodes that are between two turns."""
    pages: int
    prefill_tokens: int = 1024
    """How many tokens to prefill in one pass."""
    paged: bool = True
    """False for `transformers`' cache, which cannot preempt, and so reserves `max_tokens`."""
    states: int = 0
    """For a hybrid model, how many slots can hold their recurrent states. 0 for other models."""

    @property
    def slots(self) -> int:
        """Slot 0, a slot and a prompt slot for each sequence, and the prompt of the next."""
        return 2 * self.seqs + 2


class Decoding(Protocol):
    """Incremental decoding of a batch of sequences. It owns their KV cache."""

    continuous_batching: bool
    """Whether a sequence can join a running batch, or continue from a kept turn."""
    graphs: CudaGraphs | None = None
    """With these, a step is launched before the tokens of the step before it have been read."""

    def assign(self, new_pages: Sequence[NewPage]) -> None:
        """Add pages to the KV cache's slots."""
        return None

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        """Prefill the new prompts, and run each sequence's tokens from `cached` on.

        Returns a row for each sequence, which `logits` takes. Sequences keep their order from call
        to call, and new ones come last.
        """

    def logits(self, rows: Tensor) -> Tensor:
        """The next logits [B, vocabulary], from what `advance` returned."""
        return rows

    def feed(self, slots: Tensor, tokens: Tensor) -> None:
        """Keep newly sampled tokens on the device, for a step in which they are still pending."""
        return None

    def release(self) -> None:
        """Free the KV cache's memory. What the slots held is lost."""
        return None

    def routes(self, seq: DecodeSequence) -> Tensor | None:
        """The `Completion.routes` of a sequence that has just finished, or is being preempted."""
        return None


class Policy(Protocol):
    """A network with one version of the trained tensors bound to it."""

    def hidden_states(
        self,
        sequences: Sequence[Tokens],
        *,
        recompute: bool = False,
        routes: Routes = (),
        images: Images = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the last hidden states [N, hidden], and for each sequence its tokens' rows.

        Sequences may share rows. `recompute` turns on activation checkpointing.
        """

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the output layer: hidden states [n, hidden] to logits [n, vocabulary]."""

    def decoding(self, capacity: CacheCapacity) -> Decoding:
        """Start decoding, with an empty KV cache of this capacity."""

    def weights(self) -> list[Tensor]:
        """Every tensor that can differ between two policies of one network, in a fixed order."""


class Network(Protocol):
    """The frozen part of a model, which sampler and learner share."""

    kernels: Kernels
    lock: AbstractContextManager[Any]
    """Hold this to read the model's modules, into which another thread may swap its tensors."""

    @property
    def has_routes(self) -> bool:
        """Whether the network records and replays a mixture of experts' routing."""

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> Policy:
        """Return the policy that has these trained tensors. Its gradients flow to them.

        One policy serves all of a batch's backward passes, so binding must save no tensor for
        autograd. An `int8` policy, which only the fast path has, is only for sampling.
        """

    def load_tower(self) -> None:
        """Get ready for images, if it is not yet. Raises `InputError` if the model takes none."""

    def refresh(self) -> None:
        """Prepare the model's frozen weights again, after they were replaced."""

    def split(self, bundles: Sequence[Bundle], *, limit: int, enough: int) -> list[list[int]]:
        """Divide the bundles' indices into micro-batches that compute at most `limit` tokens.

        A micro-batch of `enough` tokens already runs at full speed.
        """

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        """How many tokens these sequences compute as one micro-batch.

        Here and in `split`, sequences with images have the ids of `keyed`.
        """
