"""The scheduler: which sequences decode together, and in which slots of the KV cache.

It holds no tensors. `kernels/kv_cache.py` explains the slots.
"""

from collections import Counter, deque

from covey.models.network import CacheCapacity, DecodeSequence

GRACE_STEPS = 8
"""For how many decode steps a finished turn keeps its slot, however many sequences are waiting.

Without this, new requests would evict every episode before even a fast environment could answer.
"""


class Scheduler:
    """Assigns slots first come, first served. A turn whose episode kept a slot skips the queue.

    A prompt, or an episode between two turns, stays cached until its slot is needed.
    """

    def __init__(self, capacity: CacheCapacity) -> None:
        self.running: list[DecodeSequence] = []
        self.kept: dict[DecodeSequence, int] = {}
        """The finished turns that still hold a slot, and the step at which each finished."""
        self.outgrown = False
        """Whether the first waiting sequence needs a larger KV cache."""
        self._capacity = capacity
        self._free_slots = list(reversed(range(capacity.seqs)))
        self._prompt_slots: dict[tuple[int, ...], int] = {}
        self._ref_counts: Counter[int] = Counter()
        self._unmatched: set[DecodeSequence] = set()
        self._step = 0

    def admit(self, waiting: deque[DecodeSequence]) -> dict[int, tuple[int, ...]]:
        """Give slots to waiting sequences, and return the new prompts to prefill, by slot.

        Call it once for each decode step.
        """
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
        """Remove a finished sequence. With `keep`, its slot is held for the episode's next turn."""
        self.running.remove(seq)
        if keep:
            self.kept[seq] = self._step
        else:
            self._free_slot(seq)

    def _resume(self, seq: DecodeSequence) -> bool:
        """Give the sequence the kept slot that holds the most of its history, if there is one."""
        if not seq.history or seq in self._unmatched or not self._capacity.holds(seq):
            return False
        prompt_slot = self._prompt_slots.get(seq.shared_prefix)
        # A turn's last token was sampled, but its keys and values were never computed.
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
        """Give the sequence a free slot and a prompt slot, evicting kept turns if need be."""
        if not self._capacity.holds(seq):
            return False
        while not self._free_slots or (slot := self._find_prompt_slot(seq.shared_prefix)) is None:
            if not self._evict():
                return False
        if seq.shared_prefix not in self._prompt_slots:
            self._prompt_slots[seq.shared_prefix], new_prompts[slot] = slot, seq.shared_prefix
        seq.slot, seq.prompt_slot = self._free_slots.pop(), slot
        self._ref_counts[slot] += 1
        self.running.append(seq)
        return True

    def _find_prompt_slot(self, prompt: tuple[int, ...]) -> int | None:
        """The slot that holds this prompt, or else an unused or unreferenced slot for it."""
        if prompt in self._prompt_slots:
            return self._prompt_slots[prompt]
        if len(self._prompt_slots) < self._capacity.prompts:
            return len(self._prompt_slots)
        for other, slot in self._prompt_slots.items():
            if not self._ref_counts[slot]:
                return self._prompt_slots.pop(other)
        return None

    def _evict(self) -> bool:
        """Free the oldest kept slot, unless it is in its grace period or the cache could grow."""
        oldest = next(iter(self.kept), None)
        if self._capacity.could_grow or not oldest or self._step <= self.kept[oldest] + GRACE_STEPS:
            return False
        del self.kept[oldest]
        self._free_slot(oldest)
        return True

    def _free_slot(self, seq: DecodeSequence) -> None:
        self._free_slots.append(seq.slot)
        self._ref_counts[seq.prompt_slot] -= 1
