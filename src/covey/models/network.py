"""The interface between the engine and a model, which the fast and the general path implement.

A `Network` is the frozen model. Binding trained tensors to it gives a `Policy`, which computes
hidden states and logits, and opens a `Decoding` to sample with.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from covey.kernels.prefix_tree import Tokens
from covey.kernels.reference import Kernels
from covey.types import Request

Routes = Sequence[Tensor | None]
"""For each sequence, the experts that its tokens must go to, as in `TrainSequence.routes`."""


@dataclass(eq=False)
class DecodeSequence:
    """A request being sampled: its tokens so far, and its KV cache slots (-1 until admitted)."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    slot: int = -1
    prompt_slot: int = -1
    cached: int = 0
    """How many tokens of `history` an earlier turn left in the slot."""
    shared_prefix: tuple[int, ...] = field(init=False)
    """The first turn's prompt, which the whole group shares."""
    history: tuple[int, ...] = field(init=False)
    """The rest of the prompt: the episode's earlier turns."""

    def __post_init__(self) -> None:
        cut = self.request.shared_prefix_len or len(self.request.prompt)
        self.shared_prefix, self.history = self.request.prompt[:cut], self.request.prompt[cut:]

    @property
    def multi_turn(self) -> bool:
        return bool(self.request.max_episode_tokens or self.history)

    @property
    def slot_tokens_needed(self) -> int:
        """The most tokens that the sequence's slot has to hold in this turn."""
        return len(self.history) + self.request.max_tokens

    def restart(self) -> None:
        self.tokens, self.slot, self.prompt_slot, self.cached = [], -1, -1, 0


@dataclass(frozen=True)
class CacheCapacity:
    """What a KV cache has room for: slots for prompts and sequences, and the tokens in each."""

    prompts: int
    prompt_tokens: int
    seqs: int
    seq_tokens: int
    top_logprobs: int = 0
    """The largest top-k that a request may ask for."""
    prefill_tokens: int = 1024
    """How many tokens to prefill in one pass."""
    routes: bool = False
    turn_tokens: int = 0
    """The most tokens that one turn samples, or 0 if no episode has several turns."""
    could_grow: bool = False
    """Whether memory allows more slots, in which case growing is better than evicting."""

    def holds(self, seq: DecodeSequence) -> bool:
        """Whether a cache of this capacity can run the sequence."""
        return (
            len(seq.shared_prefix) <= self.prompt_tokens
            and seq.slot_tokens_needed <= self.seq_tokens
            and seq.request.max_tokens <= (self.turn_tokens or self.seq_tokens)
            and seq.request.top_logprobs <= self.top_logprobs
            and (self.routes or not seq.request.routes)
            and (self.turn_tokens > 0 or not seq.multi_turn)
        )


class Decoding(Protocol):
    """Incremental decoding of a batch of sequences. It owns their KV cache."""

    continuous_batching: bool
    """Whether a sequence can join a running batch, or continue from a kept turn."""

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        """Prefill the new prompts into their slots, and return the next logits [B, vocabulary].

        Sequences keep their order from call to call, and new ones come last.
        """

    def keep(self, seq: DecodeSequence) -> None:
        """Keep the cache of a sequence that finished in this step, for its episode's next turn."""
        return None

    def routes(self, seq: DecodeSequence) -> Tensor | None:
        """The `Completion.routes` of a sequence that finished in this step."""
        return None


class Policy(Protocol):
    """A network with one version of the trained tensors bound to it."""

    def hidden_states(
        self, sequences: Sequence[Tokens], *, recompute: bool = False, routes: Routes = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the last hidden states [N, hidden], and for each sequence its tokens' rows.

        Sequences may share rows. `recompute` turns on activation checkpointing.
        """

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the output layer: hidden states [n, hidden] to logits [n, vocabulary]."""

    def decoding(self, capacity: CacheCapacity) -> Decoding:
        """Start decoding, with an empty KV cache of this capacity."""


class Network(Protocol):
    """The frozen part of a model, which sampler and learner share."""

    kernels: Kernels
    has_routes: bool
    """Whether the network records and replays a mixture of experts' routing."""
    lock: AbstractContextManager[Any]
    """Hold this to read the model's modules, into which another thread may swap its tensors."""

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> Policy:
        """Return the policy that has these trained tensors. Its gradients flow to them.

        One policy serves all of a batch's backward passes, so binding must save no tensor for
        autograd. An `int8` policy, which only the fast path has, is only for sampling.
        """

    def refresh(self) -> None:
        """Prepare the model's frozen weights again, after they were replaced."""

    def split(self, sequences: Sequence[Tokens], *, limit: int, enough: int) -> list[list[int]]:
        """Divide the sequences' indices into micro-batches that compute at most `limit` tokens.

        A micro-batch of `enough` tokens already runs at full speed.
        """

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        """How many tokens these sequences compute as one micro-batch."""
