import random
from collections import deque

import pytest

from covey.engine.scheduler import GRACE, Capacity, Row, Scheduler
from covey.types import Request


def rows(prompts, members, max_tokens=5):
    return deque(
        Row(Request((p,), m, max_tokens, 0)) for p in range(prompts) for m in range(members)
    )


def test_a_finished_rows_place_goes_to_a_waiting_one_without_a_second_prefill():
    scheduler, waiting = Scheduler(Capacity(1, 1, rows=2, row_tokens=5)), rows(1, 3)
    assert scheduler.admit(waiting) == {0: (0,)}
    first, second = scheduler.running
    scheduler.retire(first)
    assert scheduler.admit(waiting) == {}
    assert [row.place for row in scheduler.running] == [second.place, first.place]


def test_a_request_that_does_not_fit_waits():
    scheduler, waiting = Scheduler(Capacity(1, 1, rows=2, row_tokens=4)), rows(1, 2)
    assert scheduler.admit(waiting) == {} and not scheduler.running and len(waiting) == 2


@pytest.mark.parametrize("seed", range(20))
def test_places_are_never_shared_wrongly_and_each_prompt_is_prefilled_once(seed):
    dice = random.Random(seed)
    capacity = Capacity(dice.randint(1, 3), 1, dice.randint(1, 9), 5)
    scheduler, waiting = Scheduler(capacity), rows(6, 4)
    cache, prefilled = {}, []
    while waiting or scheduler.running:
        new = scheduler.admit(waiting)
        cache |= new
        prefilled += new.values()
        places = [row.place for row in scheduler.running]
        assert len(set(places)) == len(places) and set(places) <= set(range(capacity.rows))
        assert set(cache) <= set(range(capacity.prompts))
        assert all(cache[row.prompt_place] == row.request.prompt for row in scheduler.running)
        scheduler.retire(dice.choice(scheduler.running))
    assert prefilled == [(prompt,) for prompt in range(6)]


def turn(opening, *history):
    return Row(Request((opening, *history), 0, 5, 0, shared_prefix_len=1, max_episode_tokens=50))


def finish(scheduler, row, *tokens):
    row.tokens = list(tokens)
    scheduler.retire(row, keep=True)


def test_a_turn_takes_its_episodes_place_ahead_of_those_who_wait_for_one():
    scheduler = Scheduler(Capacity(1, 1, rows=2, row_tokens=50, turn_tokens=5))
    short, long, third = (waiting := deque(turn(0) for _ in range(3)))
    scheduler.admit(waiting)
    finish(scheduler, short, 7, 1)
    finish(scheduler, long, 7, 8, 9, 1)
    waiting.append(later := turn(0, 7, 8, 9, 1, 30))
    assert scheduler.admit(waiting) == {}
    assert (later.place, later.cached, list(waiting)) == (long.place, 3, [third])


@pytest.mark.parametrize("could_grow", [False, True])
def test_a_slow_episode_loses_its_place_unless_the_cache_could_grow(could_grow):
    scheduler = Scheduler(Capacity(1, 1, 1, 50, turn_tokens=5, could_grow=could_grow))
    slow, other = (waiting := deque([turn(0), turn(1)]))
    scheduler.admit(waiting)
    finish(scheduler, slow, 7, 1)
    admitted = [scheduler.admit(waiting) for _ in range(GRACE + 1)]
    assert admitted == [{}] * GRACE + [{} if could_grow else {0: other.opening}]
    assert scheduler.outgrown == could_grow


@pytest.mark.parametrize("seed", range(30))
def test_a_place_always_holds_what_its_row_is_told(seed):
    dice = random.Random(seed)
    scheduler = Scheduler(Capacity(dice.randint(1, 3), 1, dice.randint(1, 9), 50, turn_tokens=5))
    waiting, thinking = deque(turn(p) for p in range(4) for _ in range(4)), []
    prompts, places, reused = {}, {}, 0
    while waiting or thinking or scheduler.running:
        prompts |= scheduler.admit(waiting)
        held = [row.place for row in (*scheduler.running, *scheduler.kept)]
        assert len(set(held)) == len(held)
        for row in list(scheduler.running):
            assert prompts[row.prompt_place] == row.opening
            if not row.tokens:
                assert places.get(row.place, ())[: row.cached] == row.history[: row.cached]
                reused += row.cached
            places[row.place] = (*row.history, *row.tokens)
            row.tokens.append(dice.randrange(2))
            if len(row.tokens) == 5 or dice.random() < 0.4:
                scheduler.retire(row, keep=True)
                thinking += [turn(*row.request.prompt, *row.tokens)] * (len(row.history) < 8)
        if thinking and dice.random() < 0.5:
            waiting.append(thinking.pop(dice.randrange(len(thinking))))
    assert reused
