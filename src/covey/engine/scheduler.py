"""The scheduler: which sequences decode together, and in which slots and pages of the KV cache.

It holds no tensors. `kernels/kv_cache.py` explains the slots and pages.
"""

import heapq
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from covey.kernels.kv_cache import PAGE_TOKENS, NewPage, pages_for
from covey.kernels.prefix_tree import Tokens
from covey.models.network import CacheCapacity, DecodeSequence

GRACE_STEPS = 8
"""For how many decode steps a finished turn keeps its slot, however many sequences are waiting.

Without this, new requests would evict every episode before even a fast environment could answer.
"""
_MAX_HEADROOM = 1 / 16
"""The most of the cache that admission leaves free, for the running sequences to grow into."""


@dataclass
class Schedule:
    """The work of one decode step."""

    seqs: list[DecodeSequence] = field(default_factory=list)
    new_prompts: dict[int, Tokens] = field(default_factory=dict)
    """The prompts to prefill first, by slot."""
    new_pages: list[NewPage] = field(default_factory=list)


class _Numbers:
    """Hands out the lowest free number from 1 on, so that the memory in use stays compact."""

    def __init__(self) -> None:
        self.in_use = 0
        self._returned: list[int] = []

    def take(self) -> int:
        self.in_use += 1
        return heapq.heappop(self._returned) if self._returned else self.in_use

    def give_back(self, number: int) -> None:
        self.in_use -= 1
        heapq.heappush(self._returned, number)


class Scheduler:
    """Admits sequences first come, first served, by the pages that their tokens so far need.

    An episode between two turns keeps its pages until they are needed, and its next turn skips the
    queue. When pages run out, the youngest sequence is preempted: it keeps its tokens and goes back
    to the head of the queue, and its keys and values are computed again.
    """

    def __init__(
        self,
        capacity: CacheCapacity,
        waiting: deque[DecodeSequence],
        before_preempting: Callable[[DecodeSequence], None] = lambda _: None,
    ) -> None:
        self.running: list[DecodeSequence] = []
        self.kept: dict[DecodeSequence, int] = {}
        """The finished turns that still hold a slot, and the step at which each finished."""
        self._capacity = capacity
        self._waiting = waiting
        self._before_preempting = before_preempting
        self._slots, self._pages = _Numbers(), _Numbers()
        self._block_table: dict[int, list[int]] = {}
        self._prompt_slots: dict[Tokens, int] = {}
        self._ref_counts: Counter[int] = Counter()
        self._unused_prompts: list[Tokens] = []
        self._unmatched: set[DecodeSequence] = set()
        self._step = 0

    @property
    def pages_in_use(self) -> int:
        if self._capacity.paged:
            return self._pages.in_use
        return _padded_pages(self.running)

    def schedule(self, *, admit: bool = True) -> Schedule:
        """Plan the next decode step. It has no sequences if none can run yet."""
        self._step += 1
        if self.kept:
            for seq in [seq for seq in self._waiting if self._resume(seq)]:
                self._waiting.remove(seq)
        self._drop_unused_prompts()
        step = Schedule()
        if not self._grow(step):
            return step
        while admit and self._waiting and self._admit(self._waiting[0], step):
            self._unmatched.discard(self._waiting.popleft())
        step.seqs = [seq for seq in self.running if seq.wants_token]
        return step

    def retire(self, seq: DecodeSequence, *, keep: bool = False) -> None:
        """Remove a finished sequence. With `keep`, its slot is held for the episode's next turn."""
        self.running.remove(seq)
        if keep:
            self.kept[seq] = self._step
        else:
            self._free(seq)

    def _resume(self, seq: DecodeSequence) -> bool:
        """Give the sequence the kept slot that holds the most of its history, if there is one."""
        is_new_turn = seq.history and not seq.tokens and seq not in self._unmatched
        if not is_new_turn or len(self.running) == self._capacity.running:
            return False
        prompt_slot = self._prompt_slots.get(seq.shared_prefix)
        held = {
            earlier: len(tokens)
            for earlier in self.kept
            if earlier.prompt_slot == prompt_slot
            and (tokens := self._reusable(earlier)) == seq.history[: len(tokens)]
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

    def _reusable(self, earlier: DecodeSequence) -> Tokens:
        """The tokens that a turn must begin with, to continue from this finished turn's slot.

        The last sampled token is in the slot only if one more step had already been launched. Its
        keys and values can be overwritten, but a recurrent state cannot be taken back.
        """
        tokens = (*earlier.history, *earlier.tokens)
        return tokens[: earlier.cached] if self._capacity.states else tokens[:-1]

    def _grow(self, step: Schedule) -> bool:
        """Give the running sequences the pages that their next tokens need.

        Returns False if one must be preempted, which has to wait until every token has been read.
        """
        table = self._block_table
        short = [
            seq
            for seq in self.running
            if seq.length > len(table[seq.slot]) * PAGE_TOKENS and seq.wants_token
        ]
        while not self._fits(sum(pages_for(seq.length) - len(table[seq.slot]) for seq in short)):
            if self._unused_prompts:
                self._drop_unused_prompts(even_wanted=True)
            elif self.kept:
                self._evict()
            elif len(self.running) <= 1:
                break  # The capacity is an estimate, so a sequence that is alone may pass it.
            elif any(seq.pending for seq in self.running):
                return False
            else:
                self._preempt(youngest := self.running[-1])
                short = [seq for seq in short if seq is not youngest]
        for seq in short:
            self._add_pages(seq.slot, seq.length, step)
        return True

    def _admit(self, seq: DecodeSequence, step: Schedule) -> bool:
        """Give the sequence a slot and a prompt slot, evicting kept turns if need be."""
        if len(self.running) == self._capacity.running:
            return False
        while not self._has_room(seq):
            oldest = next(iter(self.kept), None)
            if oldest is None or self._step <= self.kept[oldest] + GRACE_STEPS:
                return False
            self._evict()
        prompt = seq.shared_prefix
        if prompt not in self._prompt_slots:
            slot = self._prompt_slots[prompt] = self._new_slot(len(prompt), step)
            step.new_prompts[slot] = prompt
        elif prompt in self._unused_prompts:
            self._unused_prompts.remove(prompt)
        seq.prompt_slot = self._prompt_slots[prompt]
        seq.slot = self._new_slot(seq.length + 1, step)
        self._ref_counts[seq.prompt_slot] += 1
        self.running.append(seq)
        return True

    def _has_room(self, seq: DecodeSequence) -> bool:
        capacity, held = self._capacity, len(self.running) + len(self.kept)
        if held in (0, capacity.seqs):
            return held == 0
        if not capacity.paged:
            seqs = [*self.running, seq]
            prompts = {each.shared_prefix for each in seqs}  # One pass may prefill them all.
            prefill = len(prompts) * max(map(len, prompts)) if len(prompts) > 1 else 0
            return prefill <= capacity.prefill_tokens and _padded_pages(seqs) <= capacity.pages
        prompt = 0 if seq.shared_prefix in self._prompt_slots else len(seq.shared_prefix)
        if capacity.states and self._slots.in_use + (2 if prompt else 1) > capacity.states:
            return False
        headroom = min(len(self.running), int(capacity.pages * _MAX_HEADROOM))
        return self._fits(pages_for(prompt) + pages_for(seq.length + 1) + headroom)

    def _fits(self, pages: int) -> bool:
        capacity = self._capacity
        return not (pages and capacity.paged) or self._pages.in_use + pages <= capacity.pages

    def _new_slot(self, tokens: int, step: Schedule) -> int:
        self._block_table[slot := self._slots.take()] = []
        self._add_pages(slot, tokens, step)
        return slot

    def _add_pages(self, slot: int, tokens: int, step: Schedule) -> None:
        pages = self._block_table[slot]
        for number in range(len(pages), pages_for(tokens)):
            pages.append(self._pages.take())
            step.new_pages.append(NewPage(slot, number, pages[-1]))

    def _preempt(self, seq: DecodeSequence) -> None:
        self._before_preempting(seq)
        self.retire(seq)
        seq.slot, seq.prompt_slot, seq.cached = -1, -1, 0
        self._waiting.appendleft(seq)

    def _evict(self) -> None:
        """Free the slot of the turn that has been kept the longest."""
        del self.kept[oldest := next(iter(self.kept))]
        self._free(oldest)
        self._drop_unused_prompts()

    def _free(self, seq: DecodeSequence) -> None:
        self._free_slot(seq.slot)
        self._ref_counts[seq.prompt_slot] -= 1
        if not self._ref_counts[seq.prompt_slot]:
            self._unused_prompts.append(seq.shared_prefix)

    def _drop_unused_prompts(self, *, even_wanted: bool = False) -> None:
        """Free the prompts that no sequence reads, except the one that is wanted next."""
        wanted = self._waiting[0].shared_prefix if self._waiting and not even_wanted else None
        for prompt in self._unused_prompts:
            if prompt != wanted:
                self._free_slot(self._prompt_slots.pop(prompt))
        self._unused_prompts = [prompt for prompt in self._unused_prompts if prompt == wanted]

    def _free_slot(self, slot: int) -> None:
        for page in self._block_table.pop(slot):
            self._pages.give_back(page)
        self._slots.give_back(slot)


def _padded_pages(seqs: list[DecodeSequence]) -> int:
    """The most that these sequences can need in a cache that pads them, and shares nothing."""
    prompt = max((len(seq.request.prompt) for seq in seqs), default=0)
    reply = max((seq.request.max_tokens for seq in seqs), default=0)
    return pages_for(len(seqs) * (prompt + reply))
