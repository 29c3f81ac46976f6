from hashlib import sha256

import pytest

from covey import data
from covey.config.sections import DataSettings
from covey.data.examples import is_chat
from covey.errors import InputError

MATH = {"problem": "Q", "answer": "4", "solution": "2+2=4", "teacher_prompt": "It is 4."}
USER = {"role": "user", "content": "Q"}


def read(*rows, seed=0, **settings):
    return data.training_rows(DataSettings(train=list(rows), **settings), seed)


def test_a_conflict_names_the_override_that_settles_it():
    with pytest.raises(
        InputError, match=r"data\.columns\.answer=answer or data\.columns\.answer=s"
    ):
        read(MATH | {"solution": "5"})
    [example] = read(MATH, columns={"answer": "answer", "response": "Solution"})
    assert (example.messages, example.answer, example.response) == ([USER], "4", "2+2=4")
    assert example.columns == MATH


def test_a_chosen_column_may_be_nested_and_plays_only_one_role():
    row = {"target": [USER], "extra": {"index": 7}, "gold": 1}
    [example] = read(row, columns={"prompt": "target", "id": "extra.index"})
    assert (example.id, example.messages, example.answer) == ("7", [USER], "1")
    assert is_chat(example)


@pytest.mark.parametrize("row", [MATH, {"prompt": "Q", "answer": 1}])
def test_a_misspelt_column_is_refused(row):
    with pytest.raises(InputError, match=r"no row has that column\. Did you mean 'answer'"):
        read(row, columns={"answer": "anwser"})


def test_only_a_source_with_no_such_column_falls_back_on_the_usual_names():
    lacking = {"problem": "R", "solution": "long"}
    mix = read([MATH, lacking], [{"prompt": "S", "gold": 5}], columns={"answer": "answer"})
    assert [example.answer for example in mix] == ["4", None, "5"]


def test_the_limit_is_a_seeded_sample_of_the_training_rows_alone():
    rows = [{"prompt": "Q", "id": number} for number in range(100)]
    first, again, other = ([int(e.id) for e in read(*rows, limit=9, seed=s)] for s in (0, 0, 1))
    assert first == again == sorted(set(first)) != other and len(first) == 9
    assert len(read(*rows, limit=101)) == 100
    assert len(data.held_out_rows(DataSettings(eval=rows, limit=9))) == 100


def test_system_and_template_wrap_both_kinds_of_data_and_leave_the_columns():
    row = {"prompt": "{unit} x", "unit": "kg", "answer": 1}
    template = r'{prompt} in {unit}: \boxed{} \frac{1}{2} {"a": {"b": 1}} \boxed{{answer}}'
    settings = DataSettings(train=[row], eval=[row], system="Be brief.", template=template)
    [example], [held_out] = data.training_rows(settings, 0), data.held_out_rows(settings)
    assert example.messages == held_out.messages
    assert [(message["role"], message["content"]) for message in example.messages] == [
        ("system", "Be brief."),
        ("user", r'{unit} x in kg: \boxed{} \frac{1}{2} {"a": {"b": 1}} \boxed{answer}'),
    ]
    assert example.columns == row


def test_a_conversation_keeps_its_system_message_and_has_its_last_question_wrapped(caplog):
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    [example] = read({"messages": turns}, system="Other", template="<{prompt}>")
    assert [m["content"] for m in example.messages] == ["system", "user", "assistant", "<user>"]
    assert turns[3]["content"] == "user"
    assert "1 of 1 rows keep the system message" in caplog.text


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (r"{prompt} \boxed{answer}", "would show the gold answer"),
        ("{promt}", "Did you mean 'prompt'"),
        ("Answer briefly.", "has no {prompt}"),
        ("{prompt.__class__}", "has no {prompt}"),
    ],
)
def test_a_bad_template_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        read({"prompt": "Q", "answer": 1}, template=template)


def test_overlap_counts_held_out_prompts():
    train = read({"prompt": "What is 1?"}, {"prompt": "B"}, {"prompt": "B"}, system="S")
    held_out = read(*({"prompt": text} for text in ("what  is 1? ", "B", "What is 2?")))
    assert (data.overlap(train, held_out), data.overlap(train, [])) == (2, 0)


def test_rows_to_score_need_no_prompt():
    rows = [{"Completion": "", "gold": 4}, {"prompt": "Q", "completion": "A", "id": "x"}]
    scorable = [(e.messages, e.answer, completion) for e, completion in data.scorable(rows)]
    assert scorable == [([], "4", ""), ([USER], None, "A")]
    with pytest.raises(InputError, match="row 1: there is no 'completion'"):
        data.scorable([{"prompt": "Q"}])


def test_saved_runs_keep_their_fingerprint_and_order():
    examples = data.training_rows(DataSettings(train="arithmetic"), 3)
    assert data.fingerprint(examples) == "b7b387902ce52149"
    taken = data.Feed(examples, shuffle=True, seed=3).take(4)
    assert [example.id for example in taken] == ["18+7", "17+5", "12*20", "9+20"]


@pytest.mark.parametrize(
    ("row", "settings", "texts"),
    [
        ({"instruction": "Add.", "Input": "2, 3"}, {}, ["Add.\n\n2, 3"]),
        ({"instruction": "Add.", "input": "2"}, {"template": "{prompt}!"}, ["Add.\n\n2!"]),
        ({"instruction": "Add.", "input": "2"}, {"template": "{input}: {prompt}"}, ["2: Add."]),
        ({"instruction": "Add.", "input": "2"}, {"columns": {"prompt": "input"}}, ["2"]),
        ({"instruction": "Add.", "input": "2"}, {"columns": {"ignore": "input"}}, ["Add."]),
        ({"instruction": "Add.", "input": ""}, {}, ["Add."]),
        ({"prompt": "Write a program.", "input": "2, 3"}, {}, ["Write a program."]),
        ({"query": "Q", "System Prompt": "S"}, {}, ["S", "Q"]),
        ({"query": "Q", "rules": "S"}, {"columns": {"system": "rules"}}, ["S", "Q"]),
        ({"query": "Q", "system": "S.", "history": [["a", "b"]]}, {}, ["S.", "a", "b", "Q"]),
        ({"query": "Q", "history": ["e4", "e5"]}, {}, ["Q"]),
        ({"query": "Q", "system": "S"}, {"system": "{system}!"}, ["S!", "Q"]),
        ({"query": "Q", "system": None}, {"system": "{system}"}, ["Q"]),
        ({"query": "Q", "system": "S"}, {"template": "{system} {prompt}"}, ["S Q"]),
        ({"query": "Q", "answer": 1}, {"system": r"\boxed{answer}"}, [r"\boxed{answer}", "Q"]),
        ({"nums": [2, 5], "target": 7}, {"template": "{nums} to {target}"}, ["[2, 5] to 7"]),
        ({"n": 2, "system": "S."}, {"template": "Halve {n}."}, ["S.", "Halve 2."]),
        (
            {"prompt": [USER, {"role": "assistant", "content": "So"}]},
            {"template": "{prompt}!", "system": "S"},
            ["S", "Q!", "So"],
        ),
    ],
)
def test_other_columns_reach_the_prompt_once(row, settings, texts, caplog):
    [example] = read(row, **settings)
    assert [message["content"] for message in example.messages] == texts
    assert not caplog.messages


@pytest.mark.parametrize("settings", [{"system": "{target}"}, {"template": "{prompt} {target}"}])
def test_a_target_beside_a_prompt_is_never_shown(settings):
    with pytest.raises(InputError, match="would show the gold answer"):
        read({"prompt": "Q", "target": 7}, **settings)


def test_an_output_column_leaves_the_fingerprint_as_saved_runs_have_it():
    row = {"instruction": "Q", "output": "R"}
    saved = ascii([[{"content": "Q", "role": "user"}], None, None, row])
    assert data.fingerprint(read(row)) == sha256(saved.encode()).hexdigest()[:16]
