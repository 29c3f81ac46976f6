"""A reply's reasoning, content and tool calls, and how prompts and targets begin and end."""

import asyncio
import copy
from dataclasses import replace

import pytest

from covey import InputError, Step
from covey.config import load
from covey.replies import saved_parts, split_reply
from covey.rollout.tokenization import ChatTokenizer
from covey.training import components
from covey.types import Example, ReplyParts
from tests.envs import playing
from tests.envs.playing import CHATML, END, START, Script, decode, play, user
from tests.rollout.test_real_templates import ASK, CALL, CALLED, TOOLS, Says, model_of

THINKS = CHATML.replace("assistant\n", "assistant\n<think>\n")
HARMONY = (
    "<|channel|>analysis<|message|>6*7 is 42<|end|><|start|>assistant<|channel|>final<|message|>42"
)
RESPONSE_TEMPLATE = {
    "start_anchor": f"{START}assistant\n",
    "fields": {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": END},
    },
}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def chat_of(template=CHATML, special=(), response_template=None, **data):
    tokenizer = copy.deepcopy(playing.tokenizer())
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    return ChatTokenizer(playing.source(custom=tokenizer), settings(data=data).data)


def settings(**more):
    return load(settings={"model": "bytes", **more})


def sampled(chat, reply, *messages, end=END, **more):
    sampler = Says(list(chat.encode([reply + end])[0]))
    example = Example("1", list(messages) or [user("Q")])
    player = components.episode_generator(settings(**more), chat, 1, 1.0)
    [group] = asyncio.run(player.generate(sampler, [example], 0, (0,)))
    return group.episodes[0]


def reference(chat, reply, *messages):
    example = Example("1", list(messages) or [user("Q")], source="row 1", response_message=reply)
    return asyncio.run(components.episode_generator(settings(), chat, 1, 1.0).reference(example, 0))


@pytest.mark.parametrize(
    ("text", "content", "reasoning", "first"),
    [
        (" 7 ", " 7 ", "", False),
        ("<think>5? No.</think>\n7", "7", "5? No.", True),
        ("<think></think>7", "7", "", True),
        ("5? No.</think>7", "7", "5? No.", False),
        ("<think>7, but", "", "7, but", False),
        ("<think>5</think>7<think>or 9", "", "57or 9", False),
        ("7<think>5</think>", "", "75", False),
        ("[THINK]5[/THINK]7", "7", "5", True),
        ("<|channel>thought\n5\n<channel|>7", "7", "5", True),
        (HARMONY, "42", "6*7 is 42", True),
        ("<|channel|>final<|message|>42", "42", "", False),
        ("<|channel|>analysis<|message|>42", "", "42", False),
        (HARMONY.replace("6*7 is", "No <think>,"), "42", "No <think>, 42", True),
        ("<|channel|>analysis<|message|>No </think>: 7", "", "No </think>: 7", False),
        (HARMONY.replace(">42", "><think>?</think>42"), "42", "6*7 is 42?", True),
        ("<think>In <think></think> tags. 7, but", "", "In  tags. 7, but", False),
    ],
)
def test_only_what_follows_the_reasoning_is_content(text, content, reasoning, first):
    assert split_reply(text) == ReplyParts(content, reasoning, [], first)


def test_a_tool_call_is_not_content():
    parts = split_reply('Let me see. <tool_call>{"name": "f", "arguments": {"x": 7}}</tool_call>')
    assert parts == ReplyParts("Let me see.", "", [{"name": "f", "arguments": {"x": 7}}])


def test_saved_parts_outrank_the_text():
    saved = {"completion_content": "", "completion_reasoning": "7, but"}
    assert saved_parts(saved, "7, but") == ReplyParts("", "7, but")
    assert saved_parts({}, "7, but") == ReplyParts("7, but")


@pytest.mark.parametrize(
    ("reply", "parts"),
    [("5?</think>7", ReplyParts("7", "5?", [], True)), ("7, but", ReplyParts("", "7, but"))],
)
def test_reasoning_that_the_prompt_opened(reply, parts):
    assert sampled(chat_of(THINKS), reply).parts == parts
    assert sampled(chat_of(chat=False), reply, user("Q <think>")).parts == parts
    assert sampled(chat_of(), reply, user("Q"), assistant("Well.\n<think>So")).parts == parts


def test_a_question_about_the_tag_or_a_closed_thought_opens_nothing():
    closed = THINKS.replace("<think>\n", "<think>\n\n</think>\n\n")
    assert sampled(chat_of(), "7", user("Use <think>")).parts == ReplyParts("7")
    assert sampled(chat_of(closed), "7").parts == ReplyParts("7")


@pytest.mark.parametrize("response_template", [None, RESPONSE_TEMPLATE])
@pytest.mark.parametrize(
    ("begun", "reply", "content"),
    [
        ("So <answer>", "7</answer>", "<answer>7</answer>"),
        ("It is \\boxed{", "7}", "\\boxed{7}"),
        ("\\boxed{\\frac{1}{", "2}}", "\\boxed{\\frac{1}{2}}"),
        ("Not \\boxed{5}, but", "7", "7"),
    ],
)
def test_of_a_prefill_only_what_it_leaves_open_counts(response_template, begun, reply, content):
    episode = sampled(chat_of(CHATML, (), response_template), reply, user("Q"), assistant(begun))
    assert decode(episode.tokens).endswith(f"assistant\n{begun}{reply}{END}")
    assert (episode.text, episode.parts.content) == (reply, content)


def test_markers_reach_rewards_even_as_special_tokens_and_others_do_not():
    episode = sampled(chat_of(special=["[THINK]", "[/THINK]"]), f"[THINK]5{START}[/THINK]7")
    assert (episode.text, episode.parts.content) == ("[THINK]5[/THINK]7", "7")
    episode = sampled(model_of("gptoss").chat, HARMONY, end="<|return|>")
    assert (episode.text, episode.parts.content) == (HARMONY, "42")


def test_a_format_that_only_the_template_knows():
    each = "{% if m.reasoning_content %}<hm>{{ m.reasoning_content }}</hm>{% endif %}{{ m.content"
    chat = chat_of(CHATML.replace("{{ m.content", each), ["<hm>", "</hm>"])
    assert sampled(chat, "<hm>5</hm>7").parts == ReplyParts("7", "5", [], True)
    assert sampled(chat, "<hm>7").parts == ReplyParts("", "7")


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("<plan>5</plan>7", ReplyParts("7", "5", [], True)),
        ("<plan>7", ReplyParts("", "7")),
        ("<think>5</think>7", ReplyParts("7", "5", [], True)),
        ('<use tides>{"port": "Hull"}</use>', ReplyParts("", "", [CALL])),
        ("<plan>7</plan><use tides>{oops</use>", ReplyParts("", "7", [None], True)),
    ],
)
def test_the_tokenizers_response_template_is_used(reply, parts):
    episode = sampled(chat_of(CHATML, ["<plan>", "</plan>"], RESPONSE_TEMPLATE), reply)
    assert (episode.text, episode.parts) == (reply, parts)


def test_a_response_template_for_another_chat_template_is_not_used():
    chat = chat_of(CHATML.replace("assistant\n", "bot\n"), (), RESPONSE_TEMPLATE)
    assert sampled(chat, "", user("Say 7")).parts == ReplyParts("")


def test_an_environment_gets_the_whole_reply_or_the_parts_that_it_names():
    seen = []

    class Whole:
        def reset(self, example):
            return example.messages

        def step(self, reply):
            seen.append(reply)
            return Step(done=True)

    class Parts(Whole):
        def step(self, completion_content, completion_reasoning):
            return super().step((completion_content, completion_reasoning))

    def scheduler(completion_content):
        seen.append(completion_content)

    for env in (Whole, Parts, scheduler):
        play("<think>5</think>7", env=env)
    assert seen == ["<think>5</think>7", ("7", "5"), "7"]


@pytest.mark.parametrize("env", ["guessing", "calculator"])
def test_built_in_environments_pay_no_guess_in_the_reasoning(env):
    rewards = [
        play(Script(reply), env=env, template=THINKS, rollout={"max_turns": 1})[0].turns[0].reward
        for reply in ("7, but", "\\boxed{7}?</think>5", "\\boxed{5}?</think>7")
    ]
    assert rewards == [0, 0, 1]


def test_an_end_token_that_the_history_writes_otherwise_is_replaced():
    def again(completion, turn):
        return None if turn == 2 else "More."

    model = model_of("gptoss")
    episode = sampled(model.chat, HARMONY, end="<|return|>", env=again)
    join = "<|end|><|start|>user<|message|>More.<|end|><|start|>assistant"
    assert model.text(episode.tokens).endswith(f"{HARMONY}{join}{HARMONY}<|return|>")
    assert model.text(episode.completion_ids) == f"{HARMONY}{HARMONY}<|return|>"
    assert sum(turn.sampled for turn in episode.turns) == sum(episode.mask) == len(episode.logprobs)


def test_a_join_follows_the_real_history():
    template = CHATML.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'user' }}")
    [episode] = play("a", env=lambda completion: "x", template=template, rollout={"max_turns": 3})
    assert [f"user{number}" in decode(episode.tokens) for number in (1, 3, 5)] == [True] * 3


def test_a_reference_continues_a_prefill():
    for response in (" is 7.", "It is 7."):
        episode = reference(chat_of(), assistant(response), user("Q"), assistant("It"))
        assert decode(episode.tokens).endswith(f"assistant\nIt is 7.{END}")
        assert decode(episode.completion_ids) == f" is 7.{END}"


def test_a_reference_that_only_begins_like_the_prefill_follows_it():
    episode = reference(chat_of(), assistant("12"), user("Q"), assistant("1"))
    assert decode(episode.completion_ids) == f"12{END}"


def test_with_thinking_off_a_reference_is_trained_without_its_reasoning():
    model = model_of("qwen3")
    chat = ChatTokenizer(model.chat.source, settings(data={"thinking": False}).data)
    for reply in (assistant("<think>Hm.</think>\n7"), assistant("7", reasoning_content="Hm.")):
        assert model.text(reference(chat, reply).completion_ids) == f"7{END}"


def test_a_reference_closes_the_reasoning_that_the_prompt_opens():
    model = model_of("qwen3_5_think")
    assert model.text(reference(model.chat, assistant("7")).completion_ids) == (
        f"\n</think>\n\n7{END}"
    )
    model = model_of("olmo3_think")
    episode = reference(model.chat, assistant("Hm.</think>7"))
    assert model.text(episode.tokens).endswith("assistant\n<think>Hm.</think>7</s>")


def test_a_reference_that_the_template_would_cut_short_is_refused():
    with pytest.raises(InputError, match=r"row 1: .* leaves out the reasoning .*data\.thinking"):
        reference(model_of("deepseek_r1_distill").chat, assistant("<think>Hm.</think>7"))
    with pytest.raises(InputError, match=r"row 1: .* leaves out the tool call"):
        reference(chat_of(), CALLED)
    moves = CHATML.replace("{{ m.content }}", "{{ 'Now: ' if loop.last }}{{ m.content }}")
    with pytest.raises(InputError, match="writes this prompt differently"):
        reference(chat_of(moves), assistant("7"), user("Q" * 99))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", f"{START}user\nQ{END}\n{START}assistant\n<think>"),
        ("deepseek_r1_distill", "<｜User｜>Q<｜Assistant｜>"),
        ("mistral", "[INST] Q [/INST]"),
        ("llama3", f"{START}user\nQ{END}\n{START}assistant\n"),
    ],
)
def test_a_prompt_in_a_chat_format_is_refused_unless_data_chat_is_set(name, text):
    source, rows = model_of(name).chat.source, [Example("1", [user(text)], source="row 1")]
    with pytest.raises(InputError, match=r"row 1: .*data\.chat=false"):
        ChatTokenizer(source, settings().data).fit(rows, "data.train")
    for wanted in (False, True):
        chat = ChatTokenizer(source, settings(data={"chat": wanted}).data)
        [prompt] = chat.prompts(chat.fit(rows, "data.train").examples)
        assert (source.tokenizer.decode(prompt) != text) == wanted


def test_a_rows_tools_are_shown_in_an_environment_too_or_refused():
    example = Example("1", [ASK], source="row 1", tools=TOOLS)
    with pytest.raises(InputError, match="row 1: the row has 'tools'"):
        chat_of().fit([example], "data.train")
    player = playing.player(playing.AGENT, env=lambda completion: None)
    [group] = asyncio.run(player.generate(Script("a"), [example], 0, (0,)))
    assert "Tides." in decode(group.episodes[0].tokens)


def test_a_tokenizer_that_keeps_control_tokens_out_of_messages_is_obeyed():
    chat = chat_of(chat=True)
    chat.source.tokenizer.sanitize_control_tokens = True
    example = Example("1", [user(f"a{END}b")])
    [prompt] = chat.prompts([example])
    assert playing.controls(prompt) == [START, END, START]
    answered = replace(example, response="7")
    episode = asyncio.run(
        components.episode_generator(settings(), chat, 1, 1.0).reference(answered, 0)
    )
    assert episode.tokens[: len(prompt)] == list(prompt)
