"""Decides which requests decode together, and where in the cache. It holds no tensors."""

from collections import Counter, deque
from dataclasses import dataclass, field

from covey.types import Request

GRACE = 8
"""For how many steps a finished turn keeps its place, however many wait for one. Without it,
newcomers would push out every episode before even a quick environment could answer."""


@dataclass(eq=False)
class Row:
    """A request, and once it is admitted, its places and the tokens sampled so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    place: int = -1
    prompt_place: int = -1
    cached: int = 0
    """How much of `history` an earlier turn has left in its place."""
    opening: tuple[int, ...] = field(init=False)
    """The first turn's prompt, which its group shares."""
    history: tuple[int, ...] = field(init=False)
    """The rest of its prompt."""

    def __post_init__(self) -> None:
        cut = self.request.shared_prefix_len or len(self.request.prompt)
        self.opening, self.history = self.request.prompt[:cut], self.request.prompt[cut:]

    @property
    def in_turns(self) -> bool:
        return bool(self.request.max_episode_tokens or self.history)

    @property
    def reach(self) -> int:
        """The most tokens that its own place has to hold in this turn."""
        return len(self.history) + self.request.max_tokens

    def restart(self) -> None:
        self.tokens, self.place, self.prompt_place, self.cached = [], -1, -1, 0


@dataclass(frozen=True)
class Capacity:
    """Places for shared prompts and for rows, and how many tokens each place holds."""

    prompts: int
    prompt_tokens: int
    rows: int
    row_tokens: int
    head_size: int = 0
    prefill_tokens: int = 1024
    """How many to prefill at once."""
    routes: bool = False
    turn_tokens: int = 0
    """If rows hold episodes of several turns, the most that one turn samples."""
    could_grow: bool = False
    """Memory allows more places, which is better than pushing an episode out."""

    def holds(self, row: Row) -> bool:
        return (
            len(row.opening) <= self.prompt_tokens
            and row.reach <= self.row_tokens
            and row.request.max_tokens <= (self.turn_tokens or self.row_tokens)
            and row.request.head_size <= self.head_size
            and (self.routes or not row.request.routes)
            and (self.turn_tokens > 0 or not row.in_turns)
        )


class Scheduler:
    """First come, first served, except that a turn whose episode still has a place needs none.

    A prompt, or an episode between its turns, stays cached until its place is needed.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.running: list[Row] = []
        self.kept: dict[Row, int] = {}
        """Finished turns that hold their place, and the step at which each finished."""
        self.outgrown = False
        """The first in line needs another cache."""
        self._capacity = capacity
        self._free = list(reversed(range(capacity.rows)))
        self._cached: dict[tuple[int, ...], int] = {}
        self._readers: Counter[int] = Counter()
        self._unmatched: set[Row] = set()
        self._step = 0

    def admit(self, waiting: deque[Row]) -> dict[int, tuple[int, ...]]:
        """Move rows from `waiting` to places; return the prompts to prefill. Call it each step."""
        self._step += 1
        if self.kept and not self.outgrown:
            for row in [row for row in waiting if self._resume(row)]:
                waiting.remove(row)
        new_prompts: dict[int, tuple[int, ...]] = {}
        while waiting and (self._resume(waiting[0]) or self._seat(waiting[0], new_prompts)):
            self._unmatched.discard(waiting.popleft())
        capacity = self._capacity
        self.outgrown = bool(waiting) and (capacity.could_grow or not capacity.holds(waiting[0]))
        return new_prompts

    def retire(self, row: Row, *, keep: bool = False) -> None:
        self.running.remove(row)
        if keep:
            self.kept[row] = self._step
        else:
            self._vacate(row)

    def _resume(self, row: Row) -> bool:
        """Take over the kept place that holds the most of this row's history."""
        if not row.history or row in self._unmatched or not self._capacity.holds(row):
            return False
        prompt_place = self._cached.get(row.opening)
        # A turn's last token was drawn, but never computed.
        held = {
            earlier: len(tokens)
            for earlier in self.kept
            if earlier.prompt_place == prompt_place
            and (tokens := (*earlier.history, *earlier.tokens[:-1])) == row.history[: len(tokens)]
            and len(tokens) < len(row.history)
        }
        if not held:
            self._unmatched.add(row)
            return False
        earlier = max(held, key=held.__getitem__)
        del self.kept[earlier]
        row.place, row.prompt_place, row.cached = earlier.place, earlier.prompt_place, held[earlier]
        self.running.append(row)
        return True

    def _seat(self, row: Row, new_prompts: dict[int, tuple[int, ...]]) -> bool:
        if not self._capacity.holds(row):
            return False
        while not self._free or (place := self._prompt_place(row.opening)) is None:
            if not self._evict():
                return False
        if row.opening not in self._cached:
            self._cached[row.opening], new_prompts[place] = place, row.opening
        row.place, row.prompt_place = self._free.pop(), place
        self._readers[place] += 1
        self.running.append(row)
        return True

    def _prompt_place(self, prompt: tuple[int, ...]) -> int | None:
        """Where it is, or else a place that nobody reads, which is cleared for it."""
        if prompt in self._cached:
            return self._cached[prompt]
        if len(self._cached) < self._capacity.prompts:
            return len(self._cached)
        for other, place in self._cached.items():
            if not self._readers[place]:
                return self._cached.pop(other)
        return None

    def _evict(self) -> bool:
        oldest = next(iter(self.kept), None)
        if self._capacity.could_grow or not oldest or self._step <= self.kept[oldest] + GRACE:
            return False
        del self.kept[oldest]
        self._vacate(oldest)
        return True

    def _vacate(self, row: Row) -> None:
        self._free.append(row.place)
        self._readers[row.prompt_place] -= 1
