"""The agent function: what it gets, what it returns, and when it raises or hangs."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from urllib.request import Request, build_opener

import pytest
import torch

from covey.agents import agent
from covey.config.sections import AgentSettings
from covey.errors import InputError
from tests.agents.scripted import LONG, QUESTION, Replies, passes, reply, run
from tests.envs.playing import examples

BAD, GOOD = {"prompt": "Q", "bad": True}, {"prompt": "Q", "bad": False}


@pytest.fixture
def released():
    """Set after the test, so that no thread of it stays behind."""
    yield (event := threading.Event())
    event.set()


def ask(base_url, api_key):
    body, headers = json.dumps({"messages": QUESTION}), {"authorization": f"Bearer {api_key}"}
    request = Request(f"{base_url}/chat/completions", body.encode(), headers)
    with build_opener().open(request, timeout=LONG) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def plain(act):
    return lambda base_url, api_key, bad: act() if bad else 1


def asynchronous(act):
    async def solve(base_url, api_key, bad):
        await asyncio.sleep(0 if bad else 0.05)
        result = act() if bad else 1
        return await result if asyncio.iscoroutine(result) else result

    return solve


def test_it_gets_what_its_parameters_name_and_cannot_change_the_row():
    seen = []

    def solve(base_url, api_key, model, messages, prompt, answer, example, tags, depth, other=5):
        seen.append((model, list(messages), prompt, answer, list(tags), depth, other))
        assert example.columns["tags"] == tags
        messages.clear()
        tags.clear()
        return len(ask(base_url, api_key))

    [example] = examples({"prompt": "Q", "answer": "7", "tags": ["a"]})
    loaded = agent(AgentSettings(name=solve, options={"depth": 3}), "tiny")
    assert asyncio.run(loaded.run(example, Replies())).reward == 2
    loaded.close()
    assert seen == [("tiny", QUESTION, "Q", "7", ["a"], 3, 5)]
    assert (example.messages, example.columns["tags"]) == (QUESTION, ["a"])


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda messages: 1, {}, "must take `base_url`"),
        (lambda base_url, api_key: 1, {"depth": 1}, "depth"),
        (lambda **values: 1, {"api_key": "mine"}, "gives 'api_key' itself"),
        (dict, {}, "must be a function"),
        (lambda base_url, api_key, anwser: 1, {}, "takes 'anwser'.*'answer'"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_at_the_start(function, options, cause):
    with pytest.raises(InputError, match=cause):
        agent(AgentSettings(name=function, options=options), "tiny").check(examples())


def test_the_reward_is_a_finite_number_or_none():
    returned = [True, torch.tensor(0.5), None, "the answer", float("nan")]
    rows = [{"prompt": "Q", "index": index} for index in range(len(returned))]
    *good, text, nan = run(lambda base_url, api_key, index: returned[index], *rows)
    assert [(each.reward, each.error) for each in good] == [(1, None), (0.5, None), (None, None)]
    assert "returned a str" in str(text.error) and "returned nan" in str(nan.error)
    assert not text.gave_up


@pytest.mark.parametrize("kind", [plain, asynchronous])
@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_raising_costs_one_episode(kind, error):
    def explode():
        raise error("boom")

    bad, good = run(kind(explode), BAD, GOOD)
    assert (str(bad.error), good.reward) == (f"the agent raised {error.__name__}: boom", 1)
    assert "in explode" in bad.error.details


def test_an_error_does_not_quote_the_key():
    def solve(base_url, api_key):
        raise subprocess.CalledProcessError(1, ["agent", "--key", api_key])

    [result] = run(solve)
    assert "--key" in str(result.error) and "sk-" not in f"{result.error}{result.error.details}"


@pytest.mark.parametrize("how", ["thread", "awaiting", "spinning", "spinning on the loop"])
def test_hanging_costs_one_episode(how, released):
    def spin():
        while not released.is_set():
            pass

    function = {
        "thread": plain(released.wait),
        "awaiting": asynchronous(lambda: asyncio.sleep(LONG)),
        "spinning": plain(spin),
        "spinning on the loop": asynchronous(spin),
    }[how]
    bad, good = run(function, BAD, GOOD, timeout=0.4)
    assert (bad.timed_out, good.reward) == (True, 1)
    assert "agent.timeout" in str(bad.error)


@pytest.mark.backends
def test_an_episode_behind_a_blocked_loop_can_start_again_on_its_own(released):
    function = asynchronous(released.wait)
    bad, good = run(function, BAD, GOOD, timeout=0.3)
    assert (bad.timed_out, good.held_up, good.timed_out) == (True, True, False)
    bad, good = run(function, BAD, GOOD, timeout=0.3, own_loop=True)
    assert (bad.timed_out, good.reward) == (True, 1)


@pytest.mark.backends
def test_calls_that_hang_in_threads_leave_threads_for_other_episodes(released):
    async def solve(base_url, api_key, bad):
        return await asyncio.to_thread(released.wait if bad else lambda: 1)

    *bad, good = run(solve, *[BAD] * 33, GOOD, timeout=0.5)  # asyncio's own pool has up to 32.
    assert all(each.timed_out for each in bad) and good.reward == 1


@pytest.mark.backends
def test_waiting_for_the_model_does_not_count_against_the_timeout():
    async def slow(request):
        await asyncio.sleep(0.8)
        return [reply()]

    passes(lambda base_url, api_key: len(ask(base_url, api_key)), complete=slow, timeout=0.5)


def test_the_samplers_failure_is_the_runs_even_if_the_agent_swallows_it():
    def solve(base_url, api_key):
        try:
            return ask(base_url, api_key)
        except OSError:
            return 0

    with pytest.raises(MemoryError):
        run(solve, complete=Replies(MemoryError()))


def test_no_more_episodes_run_at_once_than_concurrency():
    running = set()

    async def solve(base_url, api_key):
        running.add(api_key)
        await asyncio.sleep(0.05)
        together = len(running)
        running.remove(api_key)
        return together

    assert max(each.reward for each in run(solve, *[GOOD] * 6, concurrency=2)) == 2


def test_requests_do_not_go_to_the_environments_proxy(monkeypatch):
    monkeypatch.setattr(os, "environ", {"http_proxy": "http://127.0.0.1:9"})
    passes(lambda base_url, api_key: len(ask(base_url, api_key)))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_more_episodes_can_connect_than_the_shell_allows_open_files():
    import resource

    async def solve(base_url, api_key):
        host, port = base_url.split("/")[2].split(":")
        _, writer = await asyncio.open_connection(host, port)
        await everyone.wait()
        writer.close()
        return 1

    limits, everyone = resource.getrlimit(resource.RLIMIT_NOFILE), asyncio.Barrier(100)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 64, limits[1]))  # noqa: PTH208
    try:
        assert {each.reward for each in run(solve, *[GOOD] * 100, timeout=20)} == {1}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
