"""Agents on the real `openai` package and the OpenAI Agents SDK, given only an address."""

import asyncio
import gc
import re
import shlex
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from covey import agents
from covey.agents import RequestError
from covey.cli import main
from covey.config.sections import AgentSettings
from tests import runs
from tests.agents.clients import AGENTS, openai, scored
from tests.agents.scripted import QUESTION, Replies, calling, passes, reply, run
from tests.envs.playing import AGENT, Script, controls, decode, examples, player

pytestmark = pytest.mark.backends

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text()


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_calls_its_tool_and_reads_the_answer(agent):
    replies = Replies(called := calling("add", a=3, b=4), reply("7"))
    [result] = run(scored(agent, float), complete=replies)
    assert (result.error and result.error.details, result.reward) == (None, 7)
    answered = {"role": "tool", "content": "7", "name": "add", "tool_call_id": "a1b2c3d4e"}
    first, second = replies.requests
    assert (first.messages, second.messages) == (QUESTION, [*QUESTION, called.message, answered])
    assert first.tools == second.tools and first.tools[0]["function"]["name"] == "add"


def test_a_response_fits_the_clients_own_types():
    def solve(base_url, api_key, model, messages):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, _strict_response_validation=True)
        assert [each.id for each in client.models.list()] == [model]
        request = {"model": model, "messages": messages, "logprobs": True}
        request["extra_body"] = {"return_token_ids": True}
        whole = client.chat.completions.create(**request)
        chunks = client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
        first, content, *_, last = chunks
        assert whole.prompt_token_ids == first.prompt_token_ids == [1, 2, 3]
        assert whole.usage == last.usage and whole.usage.total_tokens == 5
        for [choice] in (whole.choices, content.choices):
            assert choice.token_ids == [4, 5]
            assert [each.logprob for each in choice.logprobs.content] == [-0.5, -1.5]

    passes(solve)


def test_a_refusal_is_the_clients_usual_exception_and_is_not_sent_again():
    def solve(base_url, api_key, model, messages):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(model=model, messages=messages)
        assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "messages")
        with pytest.raises(openai.APIStatusError, match="413"):
            huge = [{"role": "user", "content": "x" * 2**26}]
            client.chat.completions.create(model=model, messages=huge)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sk-other").models.list()

    replies = Replies(RequestError(400, "context_length_exceeded", "Too long.", "messages"))
    passes(solve, complete=replies)
    assert len(replies.requests) == 1


def test_a_client_that_outlives_its_event_loop_logs_no_traceback(caplog):
    def solve(base_url, api_key):
        async def ask():
            clients.append(openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
            await clients[0].models.list()

        asyncio.run(ask())

    async def collect():
        clients.clear()
        gc.collect()
        await asyncio.sleep(0.1)
        gc.collect()

    clients = []
    passes(solve)
    asyncio.run(collect())
    assert not caplog.records


@pytest.mark.parametrize("agent", AGENTS)
def test_a_call_that_a_client_sends_back_continues_its_own_tokens(agent):
    call = '<tool_call>{"name":"add",  "arguments":{"b":4,   "a":3}}</tool_call>'
    function, sampler = scored(agent, float), Script(f"<think>hm</think>{call}", "7")
    with closing(agents.agent(AgentSettings(name=function), "bytes")) as loaded:
        generator = replace(player(AGENT, agent=function), agent=loaded)
        [group] = asyncio.run(generator.generate(sampler, examples(), 0, (0,)))
    [episode] = group.episodes
    assert (episode.failure, episode.env_reward, len(episode.branches)) == (None, 7, 1)
    assert call in decode(sampler.requests[1].prompt) and "<result>" in controls(episode.tokens)


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_trains(agent, tiny_model, tmp_path):
    model, rollout = tiny_model(max_position_embeddings=1024), {"prompts": 1, "group_size": 3}
    function = scored(agent, runs.checksum)
    run = runs.train(model, tmp_path, agent=function, rewards=[], rollout=rollout, steps=1)
    lines = runs.rollouts(run, 1)
    # Each agent has read the reply of its own episode.
    assert [line["reward"] for line in lines] == [
        runs.checksum(line["messages"][-1]["content"]) for line in lines
    ]
    assert len({line["reward"] for line in lines}) == 3
    assert run.metrics[0]["env/failures"] == 0 and run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(("name", "turns"), [("checker.py", 2), ("sdk.py", 1)])
def test_the_pages_agents_run(name, turns, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(re.search(rf"```python\n(# {name}\n.*?)```", PAGE, re.DOTALL)[1])
    [command] = re.findall(r"^covey (train .*)$", PAGE, re.MULTILINE)
    model = tiny_model(max_position_embeddings=1024)
    small = [f"model={model}", f"agent={name}:solve", "out=run", "rollout.prompts=1"]
    with pytest.raises(SystemExit) as caught:
        main([*shlex.split(command), *small])
    assert not caught.value.code
    lines = runs.lines("run/metrics.jsonl")
    assert [(line["turns/mean"], line["env/failures"]) for line in lines] == [(turns, 0)] * 2
