import random
from collections import deque

import pytest

from covey.engine.scheduler import GRACE_STEPS, Scheduler
from covey.models.network import CacheCapacity, DecodeSequence
from covey.types import Request


def seqs(prompts, members, max_tokens=5):
    return deque(
        DecodeSequence(Request((p,), m, max_tokens, 0))
        for p in range(prompts)
        for m in range(members)
    )


def test_a_finished_rows_slot_goes_to_a_waiting_one_without_a_second_prefill():
    scheduler, waiting = Scheduler(CacheCapacity(1, 1, seqs=2, seq_tokens=5)), seqs(1, 3)
    assert scheduler.admit(waiting) == {0: (0,)}
    first, second = scheduler.running
    scheduler.retire(first)
    assert scheduler.admit(waiting) == {}
    assert [seq.slot for seq in scheduler.running] == [second.slot, first.slot]


def test_a_request_that_does_not_fit_waits():
    scheduler, waiting = Scheduler(CacheCapacity(1, 1, seqs=2, seq_tokens=4)), seqs(1, 2)
    assert scheduler.admit(waiting) == {} and not scheduler.running and len(waiting) == 2


@pytest.mark.parametrize("seed", range(20))
def test_slots_are_never_shared_wrongly_and_each_prompt_is_prefilled_once(seed):
    rng = random.Random(seed)
    capacity = CacheCapacity(rng.randint(1, 3), 1, rng.randint(1, 9), 5)
    scheduler, waiting = Scheduler(capacity), seqs(6, 4)
    cache, prefilled = {}, []
    while waiting or scheduler.running:
        new = scheduler.admit(waiting)
        cache |= new
        prefilled += new.values()
        slots = [seq.slot for seq in scheduler.running]
        assert len(set(slots)) == len(slots) and set(slots) <= set(range(capacity.seqs))
        assert set(cache) <= set(range(capacity.prompts))
        assert all(cache[seq.prompt_slot] == seq.request.prompt for seq in scheduler.running)
        scheduler.retire(rng.choice(scheduler.running))
    assert prefilled == [(prompt,) for prompt in range(6)]


def turn(shared_prefix, *history):
    return DecodeSequence(
        Request((shared_prefix, *history), 0, 5, 0, shared_prefix_len=1, max_episode_tokens=50)
    )


def finish(scheduler, seq, *tokens):
    seq.tokens = list(tokens)
    scheduler.retire(seq, keep=True)


def test_a_turn_takes_its_episodes_slot_ahead_of_those_who_wait_for_one():
    scheduler = Scheduler(CacheCapacity(1, 1, seqs=2, seq_tokens=50, turn_tokens=5))
    short, long, third = (waiting := deque(turn(0) for _ in range(3)))
    scheduler.admit(waiting)
    finish(scheduler, short, 7, 1)
    finish(scheduler, long, 7, 8, 9, 1)
    waiting.append(later := turn(0, 7, 8, 9, 1, 30))
    assert scheduler.admit(waiting) == {}
    assert (later.slot, later.cached, list(waiting)) == (long.slot, 3, [third])


@pytest.mark.parametrize("could_grow", [False, True])
def test_a_slow_episode_loses_its_slot_unless_the_cache_could_grow(could_grow):
    scheduler = Scheduler(CacheCapacity(1, 1, 1, 50, turn_tokens=5, could_grow=could_grow))
    slow, other = (waiting := deque([turn(0), turn(1)]))
    scheduler.admit(waiting)
    finish(scheduler, slow, 7, 1)
    admitted = [scheduler.admit(waiting) for _ in range(GRACE_STEPS + 1)]
    assert admitted == [{}] * GRACE_STEPS + [{} if could_grow else {0: other.shared_prefix}]
    assert scheduler.outgrown == could_grow


@pytest.mark.parametrize("seed", range(30))
def test_a_slot_always_holds_what_its_row_is_told(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(CacheCapacity(rng.randint(1, 3), 1, rng.randint(1, 9), 50, turn_tokens=5))
    waiting, thinking = deque(turn(p) for p in range(4) for _ in range(4)), []
    prompts, slots, reused = {}, {}, 0
    while waiting or thinking or scheduler.running:
        prompts |= scheduler.admit(waiting)
        held = [seq.slot for seq in (*scheduler.running, *scheduler.kept)]
        assert len(set(held)) == len(held)
        for seq in list(scheduler.running):
            assert prompts[seq.prompt_slot] == seq.shared_prefix
            if not seq.tokens:
                assert slots.get(seq.slot, ())[: seq.cached] == seq.history[: seq.cached]
                reused += seq.cached
            slots[seq.slot] = (*seq.history, *seq.tokens)
            seq.tokens.append(rng.randrange(2))
            if len(seq.tokens) == 5 or rng.random() < 0.4:
                scheduler.retire(seq, keep=True)
                thinking += [turn(*seq.request.prompt, *seq.tokens)] * (len(seq.history) < 8)
        if thinking and rng.random() < 0.5:
            waiting.append(thinking.pop(rng.randrange(len(thinking))))
    assert reused
