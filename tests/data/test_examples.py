import copy
import json

import numpy as np
import pytest

from covey import data
from covey.data.examples import gold, is_chat
from covey.errors import InputError

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "R"}


def read(row):
    return data.load([row], "data.train")[0]


@pytest.mark.parametrize(
    "name", ["prompt", "messages", "Question", "PROBLEM", " query ", "instruction"]
)
@pytest.mark.parametrize("value", ["Q", [USER], np.array([USER])])
def test_the_prompt_goes_by_its_usual_names(name, value):
    example = read({name: value})
    assert (example.messages, example.answer, example.response) == ([USER], None, None)
    assert is_chat(example) is not isinstance(value, str)


@pytest.mark.parametrize(
    "name", ["answer", "Gold", "label", "ground_truth", "Ground Truth", "solution", "TARGET"]
)
def test_the_answer_goes_by_its_usual_names(name):
    row = {"prompt": "Q", name: "A", "Level": 3}
    assert (read(row).answer, read(row).columns) == ("A", row)


def test_a_row_in_verls_form():
    row = {"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "72"}}
    assert read(row).answer == "72"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[(text, text) for text in ("007", "1,000", " 5 ")],
        *[(0, "0"), (-2.5, "-2.5"), (np.int64(3), "3"), (False, "false")],
        (["é", 1], '["é", 1]'),
        *[(blank, None) for blank in (None, "", float("nan"))],
    ],
)
def test_an_answer_becomes_its_text(value, text):
    assert read({"prompt": "Q", "answer": value}).answer == text


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER, REPLY]},
        {"messages": [SYSTEM, USER | {"role": " USER "}, REPLY | {"role": "Assistant"}]},
        {"messages": [SYSTEM, USER], "Response": "R"},
        {"messages": [SYSTEM, USER], "response": [REPLY]},
        {"messages": [SYSTEM, USER, REPLY], "response": "R"},
    ],
)
def test_the_reference_response_is_no_part_of_the_prompt(row):
    before = copy.deepcopy(row)
    example = read(row)
    assert (example.messages, example.response) == ([SYSTEM, USER], "R")
    assert row == before


def test_text_parts_join_and_null_keys_go():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    example = read({"prompt": [{"role": "user", "content": parts, "tool_calls": None}]})
    assert example.messages == [{"role": "user", "content": "a\nb"}]


def test_candidates_that_agree_or_are_empty_do_not_conflict():
    example = read({"prompt": "Q", "messages": [USER], "answer": 4, "gold": "4", "label": None})
    assert (example.messages, example.answer) == ([USER], "4")


def test_ids_are_the_rows_own_or_their_numbers():
    rows = [{"prompt": "a", "ID": 0}, {"prompt": "b"}]
    assert [example.id for example in data.load(rows, "data.eval")] == ["0", "eval-2"]


def test_an_id_for_two_prompts_gets_one_warning(caplog):
    data.load([{"prompt": "a", "id": 1}] * 3, "data.train")
    assert not caplog.messages
    assert len(data.load([{"prompt": text, "id": 1} for text in "abc"], "data.train")) == 3
    [warning] = caplog.messages
    assert "row 2 has the id '1', and so has row 1" in warning


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "question": "b"}, "'prompt' and 'question' could both be the prompt"),
        ({"prompt": "Q", "answer": "4", "solution": "12"}, "'answer' and 'solution' could"),
        ({"prompt": "Q", "answer": "4", "Answer": "5"}, "'answer' and 'Answer' could"),
        ({"messages": [USER, REPLY], "response": "S"}, "both be the reference response"),
        ({"text": "Q"}, "no column holds a prompt; the row has ['text']"),
        ({"prompt": " "}, "the prompt in 'prompt' is empty"),
        ({"prompt": 7}, "must be text or a list of chat messages, not 7"),
        ({"prompt": []}, "must be text or a list of chat messages"),
        ({"prompt": ["Q"]}, "message 1 must look like"),
        ({"prompt": [USER, {"role": "asistant", "content": "R"}]}, "Did you mean 'assistant'"),
        ({"prompt": [{"role": "user"}]}, '"content" of message 1 must be text'),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "has 0 images"),
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, "holds 'audio'"),
        ({"prompt": [REPLY]}, "only the assistant's"),
        ({"prompt": "cut \ud83d"}, "half of a character"),
        (["Q", "A"], "a row needs named columns"),
    ],
)
def test_a_bad_row_is_refused_with_its_place_and_cause(row, cause):
    with pytest.raises(InputError, match=r"^data\.train: row 2: ") as caught:
        data.load([{"prompt": "fine"}, row], "data.train")
    assert cause in str(caught.value)


def test_the_fingerprint_follows_the_content_alone():
    def of(*rows, key="data.train"):
        return data.fingerprint(data.load(list(rows), key))

    a, b = {"prompt": "a", "answer": 1, "tags": {"x", "y"}}, {"prompt": "b"}
    assert of(a, b) == of(dict(reversed(a.items())), b, key="data.eval")
    tools = [object(), object()]
    assert of(b | {"tool": tools[0]}) == of(b | {"tool": tools[1]})
    changes = [{"prompt": "c"}, {"answer": 2}, {"tags": {"x"}}, {"id": 1}]
    prints = [of(a, b), of(b, a), of(a), *(of(a | change, b) for change in changes)]
    assert len(set(prints)) == len(prints)


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"solution": ["It is 2, since 3 fails."], "final_answer": ["2"]}, ["2"]),
        ({"answer": "Halve 4 to get 2.", "final_answer": 2}, "2"),
        ({"solution": "2+2=4", "answer": "4"}, "4"),
        ({"solution": "A proof follows.", "answer": None}, None),
        ({"solution": "4", "answer": None}, "4"),
        ({"solution": r"So \boxed{4}"}, r"So \boxed{4}"),
    ],
)
def test_a_short_answer_beats_a_worked_solution(row, answer):
    assert gold(read({"problem": "Q", **row})) == answer


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "output": "R"},
        {"prompt": "Q", "completion": "R"},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": "Q", "output": "other", "response": "R"},
        {"prompt": "Q", "messages": [USER, REPLY]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "R"}]},
    ],
)
def test_other_trainers_rows_have_their_reference_response(row):
    example = read(row)
    assert (example.messages, example.response, example.response_message) == ([USER], "R", None)


def test_a_prompt_column_keeps_the_assistants_message_to_continue():
    example = read({"prompt": [USER, REPLY], "completion": "est"})
    assert (example.messages, example.response) == ([USER, REPLY], "est")
    assert read({"prompt": [USER, REPLY | {"content": ""}]}).messages == [USER]
    assert data.overlap([example], [read({"prompt": "Q"})]) == 1


SCHEMA = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL | {"id": None}]},
        {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1, "b": None}}]},
        {
            "role": "assistant",
            "tool_calls": [CALL | {"function": {"name": "add", "arguments": '{"a": 1}'}}],
        },
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ],
)
def test_a_tool_call_has_one_form_in_the_prompt_and_as_the_response(reply):
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    example = read({"messages": [USER, reply, {"from": "observation", "value": "1"}, reply]})
    assert example.messages == [USER, called, {"role": "tool", "content": "1"}]
    assert (example.response, example.response_message) == ("", called)


def test_a_response_keeps_its_reasoning():
    reply = REPLY | {"reasoning_content": "Hm."}
    for row in ({"messages": [USER, reply]}, {"prompt": "Q", "response": [reply]}):
        assert (read(row).response, read(row).response_message) == ("R", reply)


def test_tools_are_schemas_or_are_left_to_the_rewards():
    wrapped = {"type": "function", "function": SCHEMA}
    for tools in ([wrapped], [SCHEMA | {"description": None}], json.dumps([SCHEMA])):
        assert read({"prompt": "Q", "tools": tools}).tools == [wrapped]
    for tools in (["add", "sub"], "add", "[]", 3, [{"name": "add"}]):
        assert not read({"prompt": "Q", "tools": tools}).tools
    with pytest.raises(InputError, match="'tools' must be a JSON list of schemas"):
        read({"prompt": "Q", "tools": json.dumps([SCHEMA])[:-2]})
