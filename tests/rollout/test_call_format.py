"""Tool calls in the format of every template that TRL ships, against `apply_chat_template`."""

import asyncio
import json
import random
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from covey import InputError
from covey.envs.tools import Tool, checked_call
from covey.replies import saved_parts
from covey.rewards.builtin import exact
from covey.rollout.literals import read_literal, typed_value
from covey.rollout.template import shared_length, with_calls
from covey.rollout.transcript import Transcript
from covey.rollout.turns import TurnTokenizer
from covey.run import logs
from covey.types import Example, ReplyParts
from tests.envs.playing import AGENT, CHATML, Script, play
from tests.rewards.grading import grade, grader_of, groups_of
from tests.rollout.test_agent import Direct
from tests.rollout.test_parsing import RESPONSE_TEMPLATE, chat_of
from tests.rollout.test_real_templates import ASK, FOLDER, NAMES, Says, model_of, shown

FAMILIES = {"gemma4_v10", "glm5", "gptoss", "mistral_large_4", "olmo3_instruct", "qwen3_5_think"}
"""The main ways to write calls. The other templates are tested with the back ends."""
EVERY_TEMPLATE = [
    pytest.param(name, marks=() if name in FAMILIES else pytest.mark.backends)
    for name in NAMES
    if "tools" in (FOLDER / f"{name}.jinja").read_text()
]

STRINGS = [
    *("", " ", "Hull", "3", "true", "None", "[1]", '{"a": 1}', '"quoted"', "'", 'it\'s "x", y'),
    *("\n", "\n\n a\n\tb \n", "\r\n", "\\", "C:\\new\\u0041", "é 水 🌊 \x00 \u2028", "&amp; <b>"),
    *("})]", "<think>", "a</think>b", "[/THINK]", "<tool_call>", "</tool_call>", "</parameter>"),
    *("</arg_value>", '{"name": "tides", "parameters": {}}', "to=functions.tides"),
]
VALUES = {
    "count": -3,
    "ratio": 1.5e-07,
    "flag": True,
    "maybe": None,
    "items": [1, False, None, "a'b", 'c"d\n\\', "水🌊", [], {}],
    "table": {"a b": {"c": ["}", 2.5]}, "d": ""},
    "anything": 7,
}


def record(
    text: str = "",
    count: int = 0,
    ratio: float = 0,
    flag: bool = False,
    maybe: str | None = "",
    items: list[Any] = (),
    table: dict[str, Any] | None = None,
    anything: Any = None,
) -> str:
    """Note it down."""
    return f"Noted {count}."


def tides(port: str) -> str:
    """Look up high tide."""
    return f'"12:04"\nat {port}.'


TOOLS = [Tool(record).schema, Tool(tides).schema]
for tool in TOOLS:  # Some templates insist on these.
    for parameter in tool["function"]["parameters"]["properties"].values():
        parameter.setdefault("description", "Any.")


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


@pytest.fixture(params=EVERY_TEMPLATE)
def model(request):
    model = model_of(request.param)
    turns = TurnTokenizer(model.chat)
    assert turns.tools_refusal is None
    called = [ASK, with_calls([call("tides", port="Goole")])]
    has_format = shown(model, called, TOOLS, "high tide.", "Goole")
    assert turns.template_has_tools == has_format
    if not has_format:
        pytest.skip("The template has no format for calls, and gets the generic one.")
    return model


def takes_two_calls(model):
    return shown(model, conversation(["Ayr", "Wick"])[:2], TOOLS, "Ayr", "Wick")


def parsed(model, reply, tools=TOOLS):
    """Parse what the template writes for a reply, as if the model had sampled it."""
    prompt = model.rendered([ASK], tools, add_generation_prompt=True)
    whole = model.rendered([ASK, reply], tools)
    start = shared_length(prompt, whole)
    ends = (index for index in range(start, len(whole)) if whole[index] in model.ends)
    tokens = whole[start : next(ends, len(whole)) + 1]
    parser = model.chat.parser
    return parser.parse(whole[:start], tokens, parser.text(tokens), "", tools), model.text(tokens)


def test_a_call_that_the_template_writes_is_parsed_back(model):
    calls = [call("record"), call("record", text="a", **VALUES)]
    calls += [call("record", **{key: value}) for key, value in VALUES.items()]
    calls += [call("record", text=text) for text in STRINGS]
    calls += [call("record", count=1, text="".join(STRINGS), items=STRINGS)]
    for each in calls:
        parts, text = parsed(model, with_calls([each]))
        as_json = json.dumps(parts.tool_calls, sort_keys=True)  # In which 1 is not true.
        assert (as_json, parts.content) == (json.dumps([each], sort_keys=True), ""), text


def test_several_calls_with_reasoning_and_content(model):
    calls = [call("tides", port="Hull"), call("record"), call("record", count=2), call("record")]
    if not takes_two_calls(model):
        calls = calls[:1]
    reply = with_calls(calls, "Let me see.") | {"reasoning_content": "The moon is new."}
    if not shown(model, [ASK, reply], TOOLS):  # gpt-oss's template takes only one of the two.
        reply["content"] = ""
    parts, text = parsed(model, reply)
    assert parts.tool_calls == calls, text
    assert parts.content == "Let me see." * ("Let me see." in text)
    assert parts.reasoning == "The moon is new." * ("moon" in text)


def test_a_garbled_call_gives_a_call_or_an_error_and_never_raises(model):
    _, good = parsed(model, with_calls([call("record", text="a", items=["b", {"c": 1}])]))
    rng = random.Random(0)
    for _ in range(60):
        cut = rng.randrange(len(good))
        junk = rng.choice([*STRINGS, good[:cut]])
        text = good[:cut] + junk + good[cut + rng.randrange(6) :]
        for each in parts_of_text(model.chat, text).tool_calls:
            checked = checked_call(each, ["record"])
            assert checked.error or isinstance(checked.arguments, dict)


def reference_episode(model, tools, *replies):
    example = Example("1", [ASK], columns={"response": list(replies)}, source="row 1")
    return asyncio.run(model.player(tools=tools).reference(example, 0))


def generic(*calls):
    return "".join(f"<tool_call>{json.dumps(each)}</tool_call>" for each in calls)


def conversation(*rounds):
    """The messages of rounds of calls to `tides`, each a list of ports."""
    messages, number = [ASK], 0
    for ports in rounds:
        called = with_calls([call("tides", port=port) for port in ports])
        messages.append(called)
        for each, port in zip(called["tool_calls"], ports, strict=True):
            each["id"] = f"call{(number := number + 1):05d}"
            result = {"name": "tides", "tool_call_id": each["id"], "content": tides(port)}
            messages.append({"role": "tool", **result})
    return messages


def test_a_reference_conversation_has_the_templates_calls_results_and_end_tokens(model):
    tools = [Tool(tides).schema]
    rounds = [["Goole"], ["Ayr", "Wick"] if takes_two_calls(model) else ["Wick"]]
    replies = [generic(*(call("tides", port=port) for port in ports)) for ports in rounds]
    episode = reference_episode(model, [tides], *replies, "At noon.")
    assert episode.failure is None and len(episode.turns) == 3

    # Templates drop the empty reasoning of earlier replies, which the episode keeps.
    def plain(tokens):
        text = "".join(model.text(tokens).split())
        for marker in ("<think>", "</think>", "<|channel>thought", "<channel|>"):
            text = text.replace(marker, "")
        return text

    whole = model.rendered(
        [*conversation(*rounds), {"role": "assistant", "content": "At noon."}], tools
    )
    assert plain(episode.tokens[:-1]) == plain(whole)[: len(plain(episode.tokens[:-1]))]
    assert "At noon." in model.text(episode.completion_ids)
    assert "12:04" not in model.text(episode.completion_ids)
    assert sum(token in model.ends for token in episode.completion_ids) == 3


def test_after_a_sampled_call_come_the_tokens_that_the_template_writes(model):
    tools = [Tool(tides).schema]
    messages = conversation(["Goole"])
    prompt = model.rendered([ASK], tools, add_generation_prompt=True)
    said = reference_episode(model, [tides], generic(call("tides", port="Goole")), "Done.")
    tokens = said.completion_ids[: said.turns[0].sampled]
    if model.chat.parser.opened_reasoning(prompt) and "</think>" not in model.text(tokens):
        tokens = [*model.chat.encode(["</think>"])[0], *tokens]
    sampler = Says(tokens)
    player = replace(model.player(tools=[tides]), max_turns=3)
    [group] = asyncio.run(player.generate(sampler, [Example("1", [ASK])], 0, (0,)))
    assert sampler.prompts[0] == prompt and len(sampler.prompts) == 3
    assert group.episodes[0].completion_ids == tokens * 3

    async def agent(ask):
        messages = [ASK]
        for _ in range(3):
            reply = await ask(*messages, tools=tools)
            [called] = reply["tool_calls"]
            content = tides(**called["function"]["arguments"])
            messages += [reply, {"role": "tool", "tool_call_id": called["id"], "content": content}]

    player = replace(model.player(agent=agent), agent=Direct(agent))
    [of_agent] = asyncio.run(player.generate(Says(tokens), [Example("1", [ASK])], 0, (0,)))
    assert of_agent.episodes[0].tokens == group.episodes[0].tokens
    for turn, seen in enumerate(sampler.prompts[1:], 1):
        messages = conversation(*[["Goole"]] * turn)
        right = model.rendered(messages, tools, add_generation_prompt=True)
        # "Goole" is last in the result, and before that in the call.
        assert model.text(seen).split("Goole")[-2:] == model.text(right).split("Goole")[-2:]


def test_a_tools_result_never_becomes_a_control_token(model):
    added = model.tokenizer.added_tokens_decoder

    def controls(result):
        def echo() -> str:
            return result

        episode = reference_episode(model, [echo], generic(call("echo")), "Done.")
        assert episode.failure is None and len(episode.turns) == 2
        return [token for token in episode.tokens if token in added]

    assert controls("".join(token.content for token in added.values())) == controls("plain")


HULL = call("tides", port="Hull")
XML = (
    "<tool_call>\n<function=tides>\n<parameter=port>\nHull\n</parameter>\n</function>\n</tool_call>"
)
THOUGHT = "<|channel|>analysis<|message|>Try to=functions.tides.<|end|><|start|>assistant"
ADDRESSED = '<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{"port":"Hull"}'


def parts_of_text(chat, text):
    [tokens] = chat.encode([text])
    return chat.parser.parse([], tokens, chat.parser.text(tokens), "", TOOLS)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("gptoss", ADDRESSED, "", [HULL]),
        ("gptoss", THOUGHT + ADDRESSED, "", [HULL]),
        (
            "gptoss",
            f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{ADDRESSED}",
            "Wait.",
            [HULL],
        ),
        ("gptoss", THOUGHT + "<|channel|>final<|message|>7", "7", []),
        ("gptoss", ADDRESSED[:-3], "", [ADDRESSED[:-3]]),
        ("qwen3_coder", XML.replace("\n", ""), "", [HULL]),
        ("qwen3_coder", f"First {XML} then{XML}.", "First  then.", [HULL, HULL]),
        ("qwen3_coder", f"<think>{XML}", "", []),
        ("qwen3_coder", f"{XML}?</think>7", "7", []),
        ("qwen3_coder", f"<think>{XML[:50]}</think>{XML}", "", [HULL]),
        ("qwen3_coder", f"So. {XML[:50]}", "So.", [XML[:50]]),
        ("qwen3_coder", generic(HULL), "", [generic(HULL)]),
        ("gemma4", generic(HULL), generic(HULL), []),
        ("lfm2_2_5", '<|tool_call_start|>[tides(port = "Hull")]<|tool_call_end|>', "", [HULL]),
        ("llama3_1", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', []),
        ("qwen2_5", generic({"arguments": {"port": "Hull"}, "name": "tides"}), "", [HULL]),
        (
            "smollm2",
            generic(call("tides", port="</think></tool_call>")),
            "",
            [call("tides", port="</think></tool_call>")],
        ),
    ],
)
def test_replies_that_a_model_writes_and_its_template_does_not(name, text, content, calls):
    parts = parts_of_text(model_of(name).chat, text)
    assert (parts.content, parts.tool_calls) == (content, calls)


def test_a_reference_with_more_calls_than_the_template_writes_is_refused():
    with pytest.raises(InputError, match=r"row 1: .*second tool call"):
        reference_episode(model_of("gptoss"), [tides], generic(HULL, HULL), "Done.")


def test_a_reference_in_the_models_own_format_is_trained_like_one_in_the_generic():
    own = "<tool_call>tides<arg_key>port</arg_key><arg_value>Hull</arg_value></tool_call>"
    first, second = (
        reference_episode(model_of("glm5"), [tides], each, "Done.") for each in (own, generic(HULL))
    )
    assert (first.tokens, first.mask) == (second.tokens, second.mask)


@pytest.mark.parametrize("name", ["qwen3_5_think", "mistral_large_4", "gptoss", "llama3_1"])
def test_rewards_get_the_calls_of_any_format_in_the_run_and_from_a_saved_line(name):
    seen = []

    def note(completion_tool_calls):
        seen.append(completion_tool_calls)
        return 0

    made = [HULL, call("tides", port="Ayr")]
    replies = [parsed(model_of(name), with_calls([each])) for each in made]
    [group] = groups_of([{"prompt": "Q", "answer": generic(HULL)}], [text for _, text in replies])
    for episode, (parts, _) in zip(group.episodes, replies, strict=True):
        episode.parts = parts
    assert grade(grader_of("exact"), [group]) == [1, 0]
    for episode, line in zip(group.episodes, logs.rollout_lines([group]), strict=True):
        episode.parts = saved_parts(line, episode.text)
    grade(grader_of(note, in_process=True), [group])
    assert sorted(seen, key=str) == [[made[1]], [HULL]]


def test_a_malformed_call_is_not_told_to_be_json():
    template = (FOLDER / "qwen3_coder.jinja").read_text()
    [episode] = play(Script(XML[:50], XML, "Done."), tools=[tides], template=template)
    error, result = (each["content"] for each in episode.messages if each["role"] == "tool")
    assert error.startswith("Error: ") and "JSON" not in error and result == tides("Hull")


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "muse_spark"])
def test_an_agents_result_without_a_name_is_shown_under_that_of_its_call(name):
    model = model_of(name)
    _, called, result = conversation(["Hull"])
    transcript = Transcript(0, sampled=False)
    transcript.add_context([], [ASK])
    transcript.add_reply(model.chat.call_end, "", ReplyParts("", "", [HULL]))
    transcript.messages[-1] = called
    observe = partial(TurnTokenizer(model.chat).observation, transcript, tools=TOOLS, room=999)
    unnamed = {"role": "tool", "tool_call_id": "another", "content": result["content"]}
    assert observe([unnamed]) == observe([result])
    assert "tides" in model.text(observe([unnamed]).tokens)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            AGENT.replace("c.function | tojson", "c.function.arguments.values() | join"),
            "parse back",
        ),
        (AGENT.replace("<result>{{ m.content }}</result>", ""), "does not show their results"),
    ],
)
def test_a_format_that_cannot_be_followed_is_refused_by_name(template, cause):
    class Offers:
        tools = (tides,)

        def reset(self, example):
            return example.messages

        def step(self, reply): ...

    with pytest.raises(InputError, match=f"tools: data.chat_template .*{cause}"):
        play("a", tools=[tides], template=template)
    assert cause in play("a", env=Offers, template=template)[0].failure
    assert "the chat template of bytes" in TurnTokenizer(chat_of(template)).describe_call_format()


def test_the_summary_names_the_generic_format():
    own, none = (TurnTokenizer(chat_of(each)).describe_call_format() for each in (AGENT, CHATML))
    assert "generic" in none and "generic" not in own


def test_the_chat_templates_calls_are_read_beside_a_response_template_that_lacks_them():
    chat = chat_of(AGENT, (), RESPONSE_TEMPLATE)
    [prompt] = chat.prompts([Example("1", [ASK])])
    for text in (generic(HULL), '<use tides>{"port": "Hull"}</use>'):
        parts = chat.parser.parse(prompt, chat.encode([text])[0], text, "", TOOLS)
        assert parts == ReplyParts("", "", [HULL])


def test_exact_pays_a_gold_answer_that_is_a_call_in_the_models_format():
    gold = '[TOOL_CALLS]tides[ARGS]{"port": "Hull"}'
    parts = parts_of_text(model_of("mistral_large_4").chat, gold)
    assert parts == ReplyParts("", "", [HULL])
    assert [exact(parts.content, each, gold) for each in (gold, "7")] == [1, 0]


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("3", {"type": "string"}, "3"),
        ("3", {"enum": ["3", "4"]}, "3"),
        ("3", {"type": ["string", "null"]}, "3"),
        ("3", {"anyOf": [{"type": "string"}, {"type": "number"}]}, 3),
        ("3", None, 3),
        ("3+4", None, "3+4"),
        ("007", {"type": "integer"}, "007"),
        ("['\\U99999999']", {}, ["\\U99999999"]),
        ("Nonesuch", {}, "Nonesuch"),
        ("{'a': None}", {"$ref": "#/$defs/A"}, {"a": None}),
        ("[" * 5000, {"type": "array"}, "[" * 5000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_schema_gives_the_type_of_a_value_without_quotes(text, schema, value):
    assert typed_value(text, schema) == value


@pytest.mark.parametrize("write", [json.dumps, repr, ascii])
def test_literals_are_read_as_json_and_python_write_them(write):
    value = [STRINGS, VALUES]
    assert read_literal(f"x={write(value)}, y", 2) == (value, 2 + len(write(value)))
