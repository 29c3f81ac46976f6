import random
from collections import deque

import pytest

from covey.engine.scheduler import GRACE_STEPS, Scheduler
from covey.kernels.kv_cache import PAGE_TOKENS
from covey.models.network import CacheCapacity, DecodeSequence
from covey.types import Request


def seqs(prompts, members, max_tokens=5, prompt_tokens=1):
    return deque(
        DecodeSequence(Request((p,) * prompt_tokens, m, max_tokens, 0))
        for p in range(prompts)
        for m in range(members)
    )


def test_a_finished_rows_slot_goes_to_a_waiting_one_without_a_second_prefill():
    scheduler = Scheduler(CacheCapacity(1, 1, pages=9), seqs(1, 3))
    step = scheduler.schedule()
    assert list(step.new_prompts.values()) == [(0,)]
    [first] = step.seqs
    scheduler.retire(first)
    step = scheduler.schedule()
    assert (step.new_prompts, [seq.slot for seq in step.seqs]) == ({}, [first.slot])


def test_max_tokens_reserves_nothing():
    scheduler = Scheduler(CacheCapacity(512, 512, pages=100), seqs(8, 8, max_tokens=32768))
    assert len(scheduler.schedule().seqs) == 64
    assert scheduler.pages_in_use == 8 + 64


def test_a_cache_that_is_not_paged_reserves_a_prompt_and_max_tokens_for_each_row():
    capacity = CacheCapacity(512, 512, pages=100, paged=False)
    scheduler = Scheduler(capacity, seqs(1, 64, max_tokens=440, prompt_tokens=200))
    assert len(scheduler.schedule().seqs) == 100 * PAGE_TOKENS // 640


def test_the_cache_stays_full_while_requests_wait():
    rng, capacity = random.Random(0), CacheCapacity(512, 512, pages=400)
    scheduler = Scheduler(capacity, waiting := seqs(32, 8, max_tokens=2048, prompt_tokens=100))
    shares, computed, sampled = [], 0, 0
    while waiting or scheduler.running:
        for seq in scheduler.schedule().seqs:
            computed, sampled = computed + seq.length - seq.cached, sampled + 1
            seq.cached = seq.length
            seq.tokens.append(0)
            if rng.random() < 1e-3 or not seq.wants_token:
                scheduler.retire(seq)
        assert scheduler.pages_in_use <= capacity.pages
        tokens = sum(seq.length for seq in scheduler.running)
        tokens += 100 * len({seq.prompt_slot for seq in scheduler.running})
        if waiting:
            shares.append(tokens / (capacity.pages * PAGE_TOKENS))
    assert sum(shares) / len(shares) > 0.85
    assert computed < 1.7 * sampled


def turn(shared_prefix, *history, max_tokens=5):
    prompt = (shared_prefix, *history)
    return DecodeSequence(
        Request(prompt, 0, max_tokens, 0, shared_prefix_len=1, max_episode_tokens=5000)
    )


def finish(scheduler, seq, *tokens):
    seq.tokens = list(tokens)
    scheduler.retire(seq, keep=True)


def test_a_turn_takes_its_episodes_slot_ahead_of_those_who_wait_for_one():
    short, long, third = (waiting := deque(turn(0) for _ in range(3)))
    scheduler = Scheduler(CacheCapacity(2, 2, pages=9), waiting)
    scheduler.schedule()
    finish(scheduler, short, 7, 1)
    finish(scheduler, long, 7, 8, 9, 1)
    waiting.append(later := turn(0, 7, 8, 9, 1, 30))
    assert scheduler.schedule().new_prompts == {}
    assert (later.slot, later.cached, list(waiting)) == (long.slot, 3, [third])


@pytest.mark.parametrize("capacity", [CacheCapacity(1, 1, pages=9), CacheCapacity(9, 9, pages=3)])
def test_a_slow_episode_loses_its_slot_after_its_grace(capacity):
    slow, other = (waiting := deque([turn(0), turn(1)]))
    scheduler = Scheduler(capacity, waiting)
    scheduler.schedule()
    finish(scheduler, slow, 7, 1)
    admitted = [scheduler.schedule().seqs for _ in range(GRACE_STEPS + 1)]
    assert admitted == [[]] * GRACE_STEPS + [[other]]


@pytest.mark.parametrize("seed", range(40))
def test_pages_always_hold_what_their_sequences_are_told(seed):
    """A stand-in cache stores tokens in place of their keys. Odd seeds read tokens a step late."""
    rng = random.Random(seed)
    running = rng.randint(1, 9)
    capacity = CacheCapacity(running, running + rng.randint(0, 4), pages=rng.randint(1, 25))
    waiting = deque(turn(p, max_tokens=90) for p in range(3) for _ in range(3))
    scheduler, thinking, unread = Scheduler(capacity, waiting), [], []
    table, cache, finished = {}, {}, set()

    def places(slot, start, end):
        return [(table[slot, at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(start, end)]

    while waiting or thinking or scheduler.running:
        step = scheduler.schedule()
        table |= {(slot, number): page for slot, number, page in step.new_pages}
        assert all(0 < slot < capacity.slots for slot, _ in table)
        assert len(scheduler.running) <= capacity.running
        alone = len(scheduler.running) + len(scheduler.kept) == 1
        assert scheduler.pages_in_use <= capacity.pages or alone or not step.seqs
        for slot, prompt in step.new_prompts.items():
            cache.update(zip(places(slot, 0, len(prompt)), prompt, strict=True))
        on_device, launched = dict(unread), []
        for seq in step.seqs:
            tokens = [*seq.history, *seq.tokens, *[on_device.get(seq)][: seq.pending]]
            new = places(seq.slot, seq.cached, seq.length)
            cache.update(zip(new, tokens[seq.cached :], strict=True))
            read = places(seq.prompt_slot, 0, 1) + places(seq.slot, 0, seq.length)
            assert [cache[place] for place in read] == [*seq.shared_prefix, *tokens]
            seq.cached, seq.pending = seq.length, seq.pending + 1
            launched.append((seq, rng.randrange(1000)))
        to_read, unread = (unread, launched) if seed % 2 else (launched, [])
        for seq, token in to_read:
            if seq in finished:
                continue
            seq.tokens.append(token)
            seq.pending -= 1
            if len(seq.tokens) == 90 or rng.random() < 0.02:
                finished.add(seq)
                scheduler.retire(seq, keep=True)
                if len(seq.history) < 60:
                    thinking.append(turn(*seq.request.prompt, *seq.tokens, 5, 6, max_tokens=90))
        if thinking and rng.random() < 0.3:
            waiting.append(thinking.pop(rng.randrange(len(thinking))))
    assert len(finished) > 9
