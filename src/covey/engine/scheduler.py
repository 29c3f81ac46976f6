"""Decides which requests decode together, and where in the cache. It holds no tensors."""

from collections import Counter, deque

from covey.models.network import CacheCapacity, DecodeSequence

GRACE_STEPS = 8
"""For how many steps a finished turn keeps its place, however many wait for one. Without it,
newcomers would push out every episode before even a quick environment could answer."""


class Scheduler:
    """First come, first served, except that a turn whose episode still has a place needs none.

    A prompt, or an episode between its turns, stays cached until its place is needed.
    """

    def __init__(self, capacity: CacheCapacity) -> None:
        self.running: list[DecodeSequence] = []
        self.kept: dict[DecodeSequence, int] = {}
        """Finished turns that hold their place, and the step at which each finished."""
        self.outgrown = False
        """The first in line needs another cache."""
        self._capacity = capacity
        self._free = list(reversed(range(capacity.seqs)))
        self._cached: dict[tuple[int, ...], int] = {}
        self._readers: Counter[int] = Counter()
        self._unmatched: set[DecodeSequence] = set()
        self._step = 0

    def admit(self, waiting: deque[DecodeSequence]) -> dict[int, tuple[int, ...]]:
        """Move rows from `waiting` to places; return the prompts to prefill. Call it each step."""
        self._step += 1
        if self.kept and not self.outgrown:
            for seq in [seq for seq in waiting if self._resume(seq)]:
                waiting.remove(seq)
        new_prompts: dict[int, tuple[int, ...]] = {}
        while waiting and (self._resume(waiting[0]) or self._allocate(waiting[0], new_prompts)):
            self._unmatched.discard(waiting.popleft())
        capacity = self._capacity
        self.outgrown = bool(waiting) and (capacity.could_grow or not capacity.holds(waiting[0]))
        return new_prompts

    def retire(self, seq: DecodeSequence, *, keep: bool = False) -> None:
        self.running.remove(seq)
        if keep:
            self.kept[seq] = self._step
        else:
            self._free_slot(seq)

    def _resume(self, seq: DecodeSequence) -> bool:
        """Take over the kept place that holds the most of this row's history."""
        if not seq.history or seq in self._unmatched or not self._capacity.holds(seq):
            return False
        prompt_slot = self._cached.get(seq.shared_prefix)
        # A turn's last token was drawn, but never computed.
        held = {
            earlier: len(tokens)
            for earlier in self.kept
            if earlier.prompt_slot == prompt_slot
            and (tokens := (*earlier.history, *earlier.tokens[:-1])) == seq.history[: len(tokens)]
            and len(tokens) < len(seq.history)
        }
        if not held:
            self._unmatched.add(seq)
            return False
        earlier = max(held, key=held.__getitem__)
        del self.kept[earlier]
        seq.slot, seq.prompt_slot, seq.cached = earlier.slot, earlier.prompt_slot, held[earlier]
        self.running.append(seq)
        return True

    def _allocate(self, seq: DecodeSequence, new_prompts: dict[int, tuple[int, ...]]) -> bool:
        if not self._capacity.holds(seq):
            return False
        while not self._free or (slot := self._prompt_slot(seq.shared_prefix)) is None:
            if not self._evict():
                return False
        if seq.shared_prefix not in self._cached:
            self._cached[seq.shared_prefix], new_prompts[slot] = slot, seq.shared_prefix
        seq.slot, seq.prompt_slot = self._free.pop(), slot
        self._readers[slot] += 1
        self.running.append(seq)
        return True

    def _prompt_slot(self, prompt: tuple[int, ...]) -> int | None:
        """Where it is, or else a place that nobody reads, which is cleared for it."""
        if prompt in self._cached:
            return self._cached[prompt]
        if len(self._cached) < self._capacity.prompts:
            return len(self._cached)
        for other, slot in self._cached.items():
            if not self._readers[slot]:
                return self._cached.pop(other)
        return None

    def _evict(self) -> bool:
        oldest = next(iter(self.kept), None)
        if self._capacity.could_grow or not oldest or self._step <= self.kept[oldest] + GRACE_STEPS:
            return False
        del self.kept[oldest]
        self._free_slot(oldest)
        return True

    def _free_slot(self, seq: DecodeSequence) -> None:
        self._free.append(seq.slot)
        self._readers[seq.prompt_slot] -= 1
