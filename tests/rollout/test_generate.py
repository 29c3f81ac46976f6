"""The tokens of an episode with several turns."""

import asyncio

import pytest

from covey import Step
from covey.seeds import derive
from covey.types import Turn
from tests.envs.playing import (
    AGENT,
    CHATML,
    END,
    START,
    Script,
    controls,
    decode,
    encode,
    examples,
    play,
    player,
    tokenizer,
    user,
)


def again(completion, turn):
    return Step([user(f"again {turn}")], reward=turn, done=turn == 3, info={"turn": turn, turn: 1})


def answering(*messages):
    return lambda completion, turn: list(messages) if turn == 1 else None


def rendered(messages, template=CHATML):
    text = tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)
    return encode(text.removesuffix("\n"))


def test_an_episode_is_what_the_template_would_write_and_only_replies_are_masked():
    script = Script("a", "bb", "ccc")
    [episode] = play(script, env=again)
    said = [message["content"] for message in episode.messages]
    assert said == ["Q", "a", "again 1", "bb", "again 2", "ccc"]
    assert episode.tokens == rendered(episode.messages)
    assert decode(episode.completion_ids) == f"a{END}bb{END}ccc{END}"
    assert episode.logprobs.tolist() == pytest.approx([-t / 100 for t in episode.completion_ids])
    assert episode.turns == [Turn(2, 1.0), Turn(3, 2.0), Turn(4, 3.0, done=True)]
    assert (episode.text, episode.env_info) == ("ccc", {"turn": 3, 1: 1, 2: 1, 3: 1})

    opening = episode.mask.index(1)
    assert [r.seed for r in script.requests] == [derive(0, 0, 0, turn) for turn in range(3)]
    assert [r.shared_prefix_len for r in script.requests] == [0, opening, opening]
    assert {r.max_episode_tokens for r in script.requests} == {4096 - opening}


def test_the_last_turn_that_is_allowed_asks_for_no_cache():
    play(script := Script("a"), env=again, rollout={"max_turns": 2})
    assert [bool(request.max_episode_tokens) for request in script.requests] == [True, False]


def test_a_single_turn_asks_for_no_cache_and_has_no_conversation():
    [episode] = play(script := Script("a"))
    [request] = script.requests
    assert (request.seed, request.shared_prefix_len, request.max_episode_tokens) == (
        derive(0, 0, 0, 0),
        0,
        0,
    )
    assert (episode.turns, episode.messages, episode.failure) == ([], [], None)


def test_a_template_that_drops_earlier_reasoning_changes_no_turns_context():
    script = Script("<think>first</think>a", "<think>second</think>b", "c")
    [episode] = play(script, env=again, template=AGENT)
    assert "first" not in decode(rendered(episode.messages, AGENT))
    starts = [n for n in range(len(episode.mask)) if episode.mask[n] > episode.mask[n - 1]]
    assert [tuple(episode.tokens[:n]) for n in starts] == [r.prompt for r in script.requests]
    assert episode.tokens == rendered(episode.messages, CHATML)


@pytest.mark.parametrize(
    ("rollout", "finish"), [({"max_tokens": 3}, "length"), ({"stop": ["c"]}, "stop")]
)
def test_a_cut_reply_is_closed_by_an_end_token_that_is_not_trained(rollout, finish):
    [episode] = play("abc", env=again, rollout=rollout)
    assert episode.tokens == rendered(episode.messages)[:-1]
    assert decode(episode.completion_ids) == "abc" * 3
    assert [turn.finish for turn in episode.turns] == [finish] * 3


@pytest.mark.parametrize(
    ("closing", "between"), [(f" {END}", END), ("\n", f"{END}\n"), (START, END + START)]
)
@pytest.mark.parametrize("max_tokens", [1, 2])
def test_there_is_one_end_token_however_the_template_closes_a_reply(closing, between, max_tokens):
    template = "{% for m in messages %}{{ m.content }}{{ '" + closing + "' }}{% endfor %}"
    rollout = {"max_tokens": max_tokens}
    [episode] = play("a", env=answering(user("x")), template=template, rollout=rollout)
    assert decode(episode.tokens).startswith(f"Q{closing}a{between}x{closing}a")


def test_without_a_template_an_observation_is_its_text():
    [episode] = play("a", env=answering(user(f"x{END}")), template=None)
    assert decode(episode.tokens) == f"Qa{END}x{END}a{END}"
    assert controls(episode.tokens) == [END, END]


@pytest.mark.parametrize("limit", ["max_episode_tokens", "context"])
def test_a_token_limit_ends_an_episode_after_a_reply_with_its_rewards_so_far(limit):
    [whole] = play("abcd", env=again)
    opening = whole.mask.index(1)
    for gain in range(1, len(whole.tokens) - opening + 1):
        budget = {"rollout": {limit: gain}} if limit != "context" else {limit: opening + gain}
        [episode] = play("abcd", env=again, **budget)
        last = max(n for n in range(opening + gain) if whole.mask[n])
        assert episode.tokens == whole.tokens[: last + 1]
        assert [turn.reward for turn in episode.turns] == [1, 2, 3][: len(episode.turns)]
        assert episode.messages[-1]["role"] == "assistant" and episode.failure is None


def test_max_turns_ends_an_episode_and_defaults_to_more_than_one(caplog):
    def forever(completion):
        return "more"

    assert len(play("a", env=forever)[0].turns) == 10
    assert len(play("a", env=forever, rollout={"max_turns": 2})[0].turns) == 2
    assert "max_turns" not in caplog.text
    assert len(play("a", env=forever, size=2, rollout={"max_turns": 1})[0].turns) == 1
    assert caplog.text.count("rollout.max_turns is 1") == 1


def test_a_huge_observation_ends_the_episode():
    [episode] = play("a", env=answering(user("x" * 10**8)))
    assert (len(episode.turns), episode.failure) == (1, None)


def test_a_role_that_the_template_leaves_out_is_not_lost_in_silence():
    template = CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    [told] = play("a", env=answering({"role": "tool", "content": "x"}), template=template)
    assert f"{START}user\n<tool_response>x</tool_response>{END}" in decode(told.tokens)
    [told] = play("a", env=answering({"role": "system", "content": "x"}), template=template)
    assert f"{START}user\nx{END}" in decode(told.tokens)
    [lost] = play("a", env=answering({"role": "function", "content": "x"}), template=template)
    assert "cannot show a function message" in lost.failure


class Opens:
    def reset(self, example):
        return example.columns["text"]

    def step(self, reply):
        return Step(done=True)


def test_an_opening_gets_the_system_message_and_the_limit_of_any_prompt():
    rows = {"text": "x", "rule": "S"}, {"text": "y" * 99, "rule": "S"}
    data = {"system": "{rule}", "max_prompt_tokens": 50}
    short, long = play("a", *rows, env=Opens, data=data)
    assert decode(short.tokens).startswith(f"{START}system\nS{END}\n{START}user\nx{END}")
    assert "more than the 50 tokens" in long.failure
    _, cut = play("a", *rows, env=Opens, data=data | {"overlong": "cut"})
    assert cut.mask.index(1) == 50


def test_a_reference_conversation_is_played_through_the_environment():
    [sampled] = play(Script("a", "bb"), env=again, rollout={"max_turns": 2})
    [example] = examples({"prompt": "Q", "response": ["a", "bb"]})
    reference = asyncio.run(player(env=again).reference(example, 0))
    assert reference.injected
    for field in ("tokens", "mask", "turns", "messages"):
        assert getattr(reference, field) == getattr(sampled, field)
    assert asyncio.run(player().reference(example, 0)).text == '["a", "bb"]'
    tight = player(env=again, rollout={"max_episode_tokens": 1})
    assert "does not fit" in asyncio.run(tight.reference(example, 0)).failure


@pytest.mark.parametrize("template", [CHATML, AGENT])
def test_an_opening_can_be_reworded_with_its_tools(template):
    settings = {"env": "calculator", "template": template}
    [episode] = play("7", **settings)
    [other] = play("7", {"prompt": "<think>hint", "answer": "7"}, **settings)
    reworded = player(**settings).reworded(examples()[0], episode, "<think>hint").tokens
    assert list(reworded) == other.tokens[: other.mask.index(1)]


@pytest.mark.parametrize("env", [None, again])
@pytest.mark.parametrize("overlong", ["cut", "error"])
def test_a_reworded_opening_is_not_held_to_the_students_limit(env, overlong):
    hint, data = "hint " + "x" * 9000, {"max_prompt_tokens": 40, "overlong": overlong}
    reworded = player(env=env, data=data).reworded(examples()[0], None, hint).tokens
    assert decode(reworded) == f"{START}user\n{hint}{END}\n{START}assistant\n"
