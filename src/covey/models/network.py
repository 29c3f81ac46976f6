"""What the sampler and the learner need of a model. The fast and general paths both give it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from covey.kernels.prefix_tree import Tokens
from covey.kernels.reference import Kernels
from covey.types import Request

Routes = Sequence[Tensor | None]
"""For each sequence, the experts that its tokens must go to, as in `Trace.routes`."""


@dataclass(eq=False)
class DecodeSequence:
    """A request, and once it is admitted, its places and the tokens sampled so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    slot: int = -1
    prompt_slot: int = -1
    cached: int = 0
    """How much of `history` an earlier turn has left in its place."""
    shared_prefix: tuple[int, ...] = field(init=False)
    """The first turn's prompt, which its group shares."""
    history: tuple[int, ...] = field(init=False)
    """The rest of its prompt."""

    def __post_init__(self) -> None:
        cut = self.request.shared_prefix_len or len(self.request.prompt)
        self.shared_prefix, self.history = self.request.prompt[:cut], self.request.prompt[cut:]

    @property
    def multi_turn(self) -> bool:
        return bool(self.request.max_episode_tokens or self.history)

    @property
    def slot_tokens_needed(self) -> int:
        """The most tokens that its own place has to hold in this turn."""
        return len(self.history) + self.request.max_tokens

    def restart(self) -> None:
        self.tokens, self.slot, self.prompt_slot, self.cached = [], -1, -1, 0


@dataclass(frozen=True)
class CacheCapacity:
    """Places for shared prompts and for rows, and how many tokens each place holds."""

    prompts: int
    prompt_tokens: int
    seqs: int
    seq_tokens: int
    head_size: int = 0
    prefill_tokens: int = 1024
    """How many to prefill at once."""
    routes: bool = False
    turn_tokens: int = 0
    """If rows hold episodes of several turns, the most that one turn samples."""
    could_grow: bool = False
    """Memory allows more places, which is better than pushing an episode out."""

    def holds(self, seq: DecodeSequence) -> bool:
        return (
            len(seq.shared_prefix) <= self.prompt_tokens
            and seq.slot_tokens_needed <= self.seq_tokens
            and seq.request.max_tokens <= (self.turn_tokens or self.seq_tokens)
            and seq.request.head_size <= self.head_size
            and (self.routes or not seq.request.routes)
            and (self.turn_tokens > 0 or not seq.multi_turn)
        )


class Decoding(Protocol):
    """A key-value cache in use."""

    continuous_batching: bool
    """Whether a row can join others that are already decoding, or continue one that was kept."""

    def advance(self, new_prompts: Mapping[int, Tokens], seqs: Sequence[DecodeSequence]) -> Tensor:
        """Prefill prompts into their places, and give each row's next logits [R, vocabulary].

        Rows keep their order from call to call, and new rows come last.
        """

    def keep(self, seq: DecodeSequence) -> None:
        """It has finished in this step, and its next turn may come to the same place."""
        return None

    def routes(self, seq: DecodeSequence) -> Tensor | None:
        """As `Completion.routes`, for a row that has finished in this step."""
        return None


class Policy(Protocol):
    """A network with its trained tensors filled in."""

    def hidden_states(
        self, sequences: Sequence[Tokens], *, recompute: bool = False, routes: Routes = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The output layer's inputs [N, width], and for each sequence the row of each token."""

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[n, width] to [n, vocabulary]."""

    def decoding(self, capacity: CacheCapacity) -> Decoding: ...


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

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        """How many tokens these take as one micro-batch."""
