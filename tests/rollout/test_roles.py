"""No message of an agent or an environment is lost, whichever roles the chat template has."""

import asyncio
from dataclasses import replace

import pytest

from covey import InputError
from covey.agents import RequestError
from covey.types import Example
from tests.envs.playing import examples, user
from tests.rollout.test_agent import Direct, chatting, trained
from tests.rollout.test_real_templates import (
    ASK,
    CALLED,
    CALLS,
    FOLLOW_UP,
    REPLY,
    RESULT,
    SYSTEM,
    TOOLS,
    Says,
    model_of,
)

RULE = {"role": "system", "content": "Use UTC."}
TWO_CALLS = [ASK, CALLED | {"tool_calls": CALLS * 2}, RESULT, RESULT]


def saying(model):
    ends = model.chat.end
    return Says(model.tokenizer.encode("ok", add_special_tokens=False) + list(ends))


def act(name, function, sampler=None):
    model, agent = model_of(name), Direct(function)
    generator = replace(model.player(agent=function), agent=agent)
    [group] = asyncio.run(generator.generate(sampler or saying(model), examples(), 0, (0,)))
    return group.episodes[0], agent.replies


def prompt(name, *messages, **fields):
    async def agent(ask):
        await ask(*messages, **fields)

    episode, replies = act(name, agent)
    assert episode.failure is None
    return list(replies[0].prompt_ids)


def served(name, *messages, tools=None):
    return model_of(name).rendered(list(messages), tools, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["smollm2", "phi4", "gemma3"])
def test_calls_and_results_are_shown_to_a_request_that_offers_no_tools(name):
    text = model_of(name).text(prompt(name, user("Q"), CALLED, RESULT, FOLLOW_UP))
    assert '<tool_call>{"name": "tides", "arguments": {"port": "Hull"}}</tool_call>' in text
    assert "<tool_response>12:04</tool_response>" in text and FOLLOW_UP["content"] in text


def test_a_conversation_that_the_template_shows_whole_is_not_rewritten():
    messages = SYSTEM, RULE, ASK, CALLED, RESULT, REPLY, RULE, FOLLOW_UP, FOLLOW_UP
    assert prompt("qwen3", *messages) == served("qwen3", *messages)


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3"])
def test_leading_system_messages_are_merged_and_a_later_one_is_the_users(name):
    merged = SYSTEM | {"content": "Be brief.\n\nUse UTC."}
    assert prompt(name, SYSTEM, RULE, ASK) == served(name, merged, ASK)
    later = [user("Use UTC."), FOLLOW_UP]
    if name == "gemma3":  # Its roles must alternate.
        later = [user("Use UTC.\n\nAnd at Goole?")]
    found = prompt(name, SYSTEM, ASK, REPLY, RULE, FOLLOW_UP)
    assert found == served(name, SYSTEM, ASK, REPLY, *later)


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3"])
def test_a_conversation_with_several_system_messages_is_continued(name):
    async def agent(ask):
        messages = [SYSTEM, RULE, ASK]
        for _ in range(3):
            messages += [await ask(*messages), RULE, FOLLOW_UP]

    episode, replies = act(name, agent)
    assert len(episode.branches) == 1
    assert [context for context, _ in trained(episode)] == [each.prompt_ids for each in replies]
    text = model_of(name).text(episode.tokens)
    assert (text.count("Use UTC."), text.count("Goole")) == (3, 2)


@pytest.mark.parametrize(("name", "cause"), [("gptoss", "leaves out"), ("llama3_1", "fails on")])
def test_a_request_that_cannot_be_shown_is_refused_and_no_row_is_blamed(name, cause):
    async def agent(ask):
        with pytest.raises(RequestError, match=f"^messages: the chat template {cause}") as refused:
            await ask(*TWO_CALLS, tools=TOOLS)
        assert refused.value.code == "invalid_prompt"
        assert "row" not in str(refused.value) and "opening" not in str(refused.value)

    act(name, agent)


def test_a_row_is_refused_if_the_template_drops_one_of_its_calls():
    with pytest.raises(InputError, match="leaves out the tool calls of message 2"):
        model_of("gptoss").chat.fit([Example("1", TWO_CALLS, tools=TOOLS)], "data.train")


def test_a_template_that_replaces_the_end_token_leaves_a_chat_in_one_branch():
    model = model_of("gptoss")
    said = model.tokenizer.encode("<|channel|>final<|message|>Hi<|return|>")
    episode, _ = act("gptoss", chatting(3), Says(said))
    player = model.player(env=lambda completion, turn: "again" if turn < 3 else None)
    [group] = asyncio.run(player.generate(Says(said), examples(), 0, (0,)))
    [twin] = group.episodes
    assert (episode.tokens, episode.mask, episode.branch_starts) == (twin.tokens, twin.mask, [])
    assert [turn.sampled for turn in episode.turns] == [len(said) - 1] * 2 + [len(said)]
    assert len(episode.logprobs) == sum(episode.mask)


def test_a_template_sorts_keys_that_are_parts_of_special_tokens_as_it_does_when_served():
    keys = ["query", "end", "a", "n", "start", "Turn", "b", "end2", "end_x", "turn", "<turn|>"]
    properties = {key: {"type": "string", "description": "Text."} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": keys}
    function = {"name": "f", "description": "Find.", "parameters": parameters}
    model, tools = model_of("gemma4_v10"), [{"type": "function", "function": function}]
    found, expected = prompt("gemma4_v10", ASK, tools=tools), served("gemma4_v10", ASK, tools=tools)
    assert model.text(found) == model.text(expected)
    end = model.tokenizer.convert_tokens_to_ids("<turn|>")
    assert found.count(end) == served("gemma4_v10", ASK, tools=TOOLS).count(end)
