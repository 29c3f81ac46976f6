"""The user's code is slow, hangs, raises or returns nonsense."""

import asyncio
import subprocess
import sys
import threading
import time

import pytest

from covey import Step
from covey.rewards.failures import settle
from tests.envs.playing import Script, examples, play, player

LONG = 120
BAD, GOOD = {"prompt": "Q", "bad": True}, {"prompt": "Q", "bad": False}


@pytest.fixture
def released():
    """Set after the test, so that no thread of it stays behind."""
    yield (event := threading.Event())
    event.set()


def plain(method, act, closed):
    class Env:
        def reset(self, example):
            self.bad = example.columns["bad"]
            return act() if self.bad and method == "reset" else example.messages

        def step(self, reply):
            return act() if self.bad and method == "step" else Step(reward=1, done=True)

        def close(self):
            closed.append(self.bad)
            return act() if self.bad and method == "close" else None

    return Env


def asynchronous(env):
    async def run(method, *arguments):
        await asyncio.sleep(0)
        result = method(*arguments)
        return await result if asyncio.iscoroutine(result) else result

    class Env(env):
        async def reset(self, example):
            return await run(super().reset, example)

        async def step(self, reply):
            return await run(super().step, reply)

        async def close(self):
            return await run(super().close)

    return Env


@pytest.mark.parametrize("kind", [lambda env: env, asynchronous])
@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_raising_costs_one_episode_and_is_shown_once(kind, method, error, caplog):
    def explode():
        raise error("boom")

    episodes = play("a", BAD, GOOD, env=kind(plain(method, explode, closed := [])), size=2)
    failure = f"{method} raised {error.__name__}: boom"
    assert [episode.failure for episode in episodes] == [failure, failure, None, None]
    assert not any(episode.injected for episode in episodes)
    assert sorted(closed) == [False, False, True, True]
    assert caplog.text.count("in explode") == 1 and "covey/envs" not in caplog.text


@pytest.mark.parametrize("how", ["thread", "awaiting", "blocking its loop"])
def test_hanging_costs_one_episode_which_is_still_closed(how, released):
    hang = (lambda: asyncio.sleep(LONG)) if how == "awaiting" else released.wait
    env = plain("step", hang, closed := [])
    env = env if how == "thread" else asynchronous(env)
    # In turn, so that the second episode meets whatever the first has left behind.
    bad, good = play("a", BAD, GOOD, env={"name": env, "concurrency": 1}, env_timeout=0.6)
    assert bad.failure.startswith("step timed out") and good.failure is None
    assert closed == [True, False]


def test_an_episode_that_another_holds_up_is_skipped_and_not_penalised(released):
    waiting = threading.Event()

    async def reply(completion, blocks):
        while blocks and not waiting.is_set():
            await asyncio.sleep(0.01)
        waiting.set()
        return released.wait() if blocks else await asyncio.sleep(LONG)

    rows = ({"prompt": "Q", "blocks": blocks} for blocks in (True, False))
    blocker, held_up = episodes = play("a", *rows, env=reply, env_timeout=0.6)
    settle(episodes, {"env": 1.0}, {"env": None})
    assert (blocker.failure.startswith("step timed out"), blocker.reward) == (True, 0)
    assert (held_up.failure.startswith("held up"), held_up.reward) == (True, None)


@pytest.mark.parametrize("kind", [lambda env: env, asynchronous])
def test_code_that_spins_is_stopped(kind, released):
    stopped = threading.Event()

    def spin():
        try:
            while not released.is_set():
                pass
        finally:
            stopped.set()

    [episode] = play("a", BAD, env=kind(plain("step", spin, [])), env_timeout=0.3)
    assert episode.failure.startswith("step timed out") and stopped.wait(LONG)


def test_an_instance_that_is_built_too_late_is_closed(released):
    closed = threading.Event()

    class Env(plain("", None, [])):
        def __init__(self):
            released.wait()

        def close(self):
            closed.set()

    [episode] = play("a", GOOD, env=Env, env_timeout=0.05)
    assert episode.failure.startswith("its constructor timed out")
    released.set()
    assert closed.wait(LONG)


def test_a_failure_in_close_is_shown_and_the_episode_counts(caplog):
    [episode] = play("a", BAD, env=plain("close", lambda: 1 / 0, []))
    assert episode.failure is None and "close raised ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("method", "returned", "cause"),
    [
        ("reset", None, "reset returned no messages"),
        ("reset", [{"content": "x"}], "reset returned bad messages: message 1 must look like"),
        ("step", ("x", 1, True), "step returned no covey.Step"),
        ("step", Step(reward=float("nan")), "nan is no finite number"),
        ("step", Step(reward="1"), "'1' is no finite number"),
        ("step", Step([{"role": "assistant", "content": "a"}]), "return only what is new"),
        ("step", Step(info=[1]), "[1] is no dict"),
        ("step", Step([{"role": "user", "content": 5}]), "must be text, not 5"),
    ],
)
def test_returning_the_wrong_thing_is_named(method, returned, cause):
    bad, good = play("a", BAD, GOOD, env=plain(method, lambda: returned, []))
    assert cause in bad.failure and good.failure is None


@pytest.mark.parametrize("tools", [{"size": len}, [len, "x"], [{"function": {"name": "size"}}]])
def test_tools_that_the_policy_would_never_see_are_refused(tools):
    env = type("Env", (plain("", None, []),), {"tools": tools})
    assert "no list of functions" in play("a", GOOD, env=env)[0].failure


def test_a_slow_call_is_named_while_it_runs(monkeypatch, caplog):
    monkeypatch.setattr("covey.runtime.notices._EARLIEST_NOTICE", 0.01)

    def linger():
        while not caplog.messages:
            time.sleep(0.01)
        return Step(done=True)

    assert play("a", BAD, env=plain("step", linger, []), env_timeout=20)[0].failure is None
    assert "Waiting for the environment (step): 1 call" in caplog.text


def test_a_slow_episode_holds_up_no_other():
    finished = threading.Semaphore(0)

    def schedule(completion, turn, bad):
        if bad:
            return Step(reward=all(finished.acquire(timeout=LONG) for _ in range(3)), done=True)
        return "more" if turn < 5 else finished.release()

    slow, *others = play("a", BAD, *[GOOD] * 3, env=schedule, env_timeout=LONG)
    assert slow.turns[0].reward == 1 and [len(each.turns) for each in others] == [5] * 3


def test_a_hiccup_does_not_change_the_order_of_requests():
    def order(delay):
        def schedule(completion, turn, bad):
            time.sleep(delay * (bad and turn == 1))
            return "more" if turn < 3 else None

        play(script := Script("a"), BAD, GOOD, GOOD, env=schedule)
        return [request.seed for request in script.requests]

    assert order(0.02) == order(0)


def test_an_instance_keeps_to_one_thread_and_cannot_change_its_row():
    threads, alive = [], []

    class Env:
        def __init__(self, seen):
            seen.append(1)
            self.seen, self.threads = seen, {threading.current_thread()}
            alive.append(self)

        def reset(self, example):
            example.messages[0]["content"] += "!"
            return example.messages

        def step(self, reply):
            self.threads.add(threading.current_thread())
            return Step(reward=len(self.seen), done=True, info={"alive": len(alive)})

        def close(self):
            threads.append(self.threads | {threading.current_thread()})
            alive.remove(self)

    episodes = play("a", env={"name": Env, "options": {"seen": []}, "concurrency": 2}, size=5)
    assert [len(each) for each in threads] == [1] * 5
    assert {(e.messages[0]["content"], e.turns[0].reward) for e in episodes} == {("Q!", 1)}
    assert max(episode.env_info["alive"] for episode in episodes) == 2


def test_every_instance_is_closed_however_often_the_run_is_cancelled(released):
    closed, stepping = [], threading.Semaphore(0)

    class Env(plain("step", lambda: stepping.release() or released.wait(), [])):
        async def close(self):
            await asyncio.sleep(0.4)
            closed.append(True)

    async def interrupted():
        running = asyncio.ensure_future(player(env=Env, size=3).generate(Script("a"), rows, 0, ()))
        for _ in range(3):
            assert await asyncio.to_thread(stepping.acquire, timeout=LONG)
        running.cancel()
        await asyncio.sleep(0.01)  # On leaving, asyncio cancels what is left once more.

    rows = examples(BAD)
    asyncio.run(interrupted())
    assert closed == [True] * 3


def test_a_hung_call_does_not_keep_the_process_alive():
    script = """
import asyncio, threading
from covey.envs.calls import Caller, EnvError, WaitBudget

async def blocking():
    threading.Event().wait()

for hang in (threading.Event().wait, blocking):
    try:
        asyncio.run(Caller(WaitBudget(), 0.1)("step", hang))
    except EnvError as fault:
        print(fault.kind)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=LONG)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"step timed out\n" * 2, b"")
