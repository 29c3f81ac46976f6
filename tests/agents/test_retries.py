"""An agent that retries after refusals is ended, and one that gets somewhere is not."""

from contextlib import suppress

import pytest

from covey.agents import RequestError, retries
from tests.agents.scripted import Replies, reply, run
from tests.agents.test_function import ask

FULL = RequestError(400, "max_turns_exceeded", "No more replies.")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(retries, "MIN_SECONDS", 0)


def test_an_agent_that_retries_for_ever_gives_up_with_the_refusal(impatient):
    def solve(base_url, api_key):
        while True:
            with suppress(OSError):
                ask(base_url, api_key)

    [result] = run(solve, complete=Replies(reply(), FULL), timeout=20)
    assert result.gave_up and "No more replies" in result.failure


def test_a_burst_of_refusals_leaves_the_agent_to_return_its_reward():
    counted = retries.Retries()
    for _ in range(50):
        counted.refused(FULL, 9)
    assert not counted.exhausted.done()


def test_a_reply_or_a_shorter_request_starts_the_count_again(impatient):
    counted = retries.Retries()
    for size in range(50, 0, -1):
        counted.refused(FULL, size)
    for _ in range(50):
        counted.answered()
        counted.refused(FULL, 9)
    assert not counted.exhausted.done()
    for size in range(retries.MAX_REFUSALS):
        counted.refused(FULL, 9 + size)
    assert counted.exhausted.result(0) is FULL
