import shlex

import pytest

from covey import data
from covey.config import load
from covey.config.sections import DataSettings
from covey.errors import InputError

LETTERED = "Q?\n\nA. neon\nB. tin\n\nAnswer with the letter of the right choice."


def read(rows, *overrides):
    settings = load("arithmetic", list(overrides)).data.model_copy(update={"train": rows})
    return data.training_rows(settings, 0)


def advice(rows, *overrides):
    """The two fixes in the refusal, each split as a shell would split it."""
    with pytest.raises(InputError, match="row 1: the question seems to need") as caught:
        read(rows, *overrides)
    return [shlex.split(line.partition(", add ")[2]) for line in str(caught.value).split("\n")[1:]]


@pytest.mark.parametrize(
    ("columns", "prompt", "answer"),
    [
        ({"Body": "Six figs.", "Answer": 3.0}, "Six figs.\n\nQ?", "3"),
        ({"context": ["One.", "Two."]}, "One.\n\nTwo.\n\nQ?", None),
        ({"input": "2 and 3"}, "2 and 3\n\nQ?", None),
        ({"choices": ["neon", "tin"], "answer": 1}, LETTERED, "B"),
        ({"choices": "['neon', 'tin']", "answer": "0"}, LETTERED, "A"),
        ({"choices": ["neon", "tin"], "answer": "tin"}, LETTERED, "B"),
        (
            {"choices": {"text": ["neon", "tin"], "label": ["1", "2"]}, "answerKey": "1"},
            LETTERED,
            "A",
        ),
        ({"options": ["A)neon", "B)tin"], "correct": "B"}, LETTERED, "B"),
        ({"options": {"A": "neon", "B": "tin"}, "answer": "(b)"}, LETTERED, "B"),
        ({"endings": ["neon", "tin"], "label": "1"}, LETTERED, "B"),
        ({"A": "neon", "B": "tin", "C": "", "answer": "B"}, LETTERED, "B"),
        ({"Option A": "neon", "Option B": "tin", "answer": "B"}, LETTERED, "B"),
        ({"opa": "neon", "opb": "tin", "cop": 0}, LETTERED, "A"),
        ({"option1": "neon", "option2": "tin", "answer": "1"}, LETTERED, "A"),
        ({"options": "a) neon, b) tin", "answer": "b"}, "Q?\n\na) neon, b) tin", "b"),
        ({"article": "On ores.", "options": ["neon", "tin"]}, f"On ores.\n\n{LETTERED}", None),
    ],
)
def test_a_part_of_the_question_stops_the_run_and_either_fix_works(columns, prompt, answer):
    rows = [{"question": "Q?", **columns}]
    show, leave_out = advice(rows)
    [example] = read(rows, *show)
    assert (example.messages[-1]["content"], example.answer) == (prompt, answer)
    assert read(rows, *leave_out)[0].messages[-1]["content"] == "Q?"


def test_the_fix_works_with_a_template_that_has_no_prompt():
    rows, template = [{"goal": "Q?", "sol1": "neon", "sol2": "tin"}], "data.template={goal}"
    assert read(rows, template, *advice(rows, template)[0])[0].messages[-1]["content"] == LETTERED


@pytest.mark.parametrize(
    ("choices", "golds", "letters"),
    [
        (["x", "y", "z"], [0, 2], "AC"),
        (["x", "y", "z"], [1, 3], "AC"),
        (["2", "1", "0"], [0, 2], "AC"),
        (["7", "1", "0"], ["0", "7"], "CA"),
        (["x", None, "z", "w"], [2, 3], "BC"),
        (["x", "", "z", "w"], ["C", "A"], "BA"),
        ("['neon' 'tin' 'air'\n 'ice']", ["1", "3"], "BD"),
        ("['x' nan \"it's, z\" 'w']", ["it's, z"], "B"),
        ("[10 20 30]", ["0"], "A"),
        ("[np.str_('x'), np.str_('y')]", ["1"], "B"),
        ("{'text': array(['x', 'y'], dtype=object), 'label': array(['1', '2'])}", ["1"], "A"),
    ],
)
def test_one_reading_of_the_gold_answers_fits_every_row(choices, golds, letters):
    rows = [{"question": "Q?", "choices": choices, "answer": gold} for gold in golds]
    assert "".join(e.answer for e in read(rows, "data.columns.choices=choices")) == letters


def test_a_gold_answer_that_is_no_choice_is_refused():
    rows = [{"question": "Q?", "choices": ["x", "y"], "answer": gold} for gold in "ABC"]
    with pytest.raises(InputError, match="row 3: the gold answer 'C' names none of the 2"):
        read(rows, "data.columns.choices=choices")


@pytest.mark.parametrize(
    "columns",
    [
        {"context": "SIX  figs"},
        {"choices": ["neon", "tin"]},
        {"context": "", "choices": [], "images": []},
        {"context": 4096, "document": "ores.pdf", "options": {"seed": 1}},
        {"a": 12, "b": 30},
        {"context_id": "a b", "passage_length": "9 words", "article_url": "see the wiki"},
        {"body_part": "left arm", "documentTitle": "On ores", "sql_context": "shop"},
        {"choices": ["neon", "tin"], "answer": "tin"},
        {"text": "User: Six figs: neon or tin? Assistant: tin"},
    ],
)
def test_metadata_and_text_that_the_prompt_has_are_not_refused(columns):
    assert len(read([{"question": "Six figs: neon or tin?", **columns}])) == 1


def test_templates_environments_and_scoring_settle_a_context_themselves():
    rows = [{"question": "Q?", "context": "Six figs.", "completion": "R"}]
    [example] = read(rows, r"data.template={context}\n\n{prompt}")
    assert example.messages[-1]["content"] == "Six figs.\n\nQ?"
    assert data.training_rows(DataSettings(train=rows), 0, needs_prompt=False)
    assert data.scorable(rows)


def test_held_out_rows_are_checked_and_may_alone_have_the_column():
    sources = {"train": [{"prompt": "R"}], "eval": [{"question": "Q?", "passage": "Figs."}]}
    with pytest.raises(InputError, match=r"data\.eval: row 1: .*'passage'"):
        data.held_out_rows(DataSettings(**sources))
    settings = DataSettings(**sources, columns={"context": "passage"})
    assert data.training_rows(settings, 0)[0].messages[0]["content"] == "R"
    assert data.held_out_rows(settings)[0].messages[0]["content"] == "Figs.\n\nQ?"


@pytest.mark.parametrize("name", ["image_url", "image_1", "audio", "videos"])
def test_media_is_refused_unless_ignored(name):
    rows = [{"prompt": "Q", name: None}, {"prompt": "Q", name: [{"bytes": b"1"}]}]
    with pytest.raises(InputError, match=f"(?s)row 2: the column '{name}' .*ignore={name}"):
        read(rows)
    assert len(read(rows, f"data.columns.ignore={name}")) == 2


def test_a_blank_column_of_choices_keeps_its_index():
    rows = [{"question": "Q?", "A": "x", "B": None, "C": "z", "D": "w", "answer": 2}]
    [example] = read(rows, "data.columns.choices=A,B,C,D")
    assert f"\n{example.answer}. z\n" in example.messages[0]["content"]


@pytest.mark.parametrize("cell", ["[neon tin]", "neon|tin", "['neon' ... 'tin']"])
def test_an_index_into_choices_that_cannot_be_split_is_refused(cell):
    with pytest.raises(InputError, match=r"row 1: .*JSON list"):
        read([{"question": "Q?", "choices": cell, "answer": "1"}], "data.columns.choices=choices")


@pytest.mark.parametrize(("reading", "letters"), [("index", "AB"), ("text", "DC")])
def test_two_readings_that_disagree_are_refused_until_one_is_set(tmp_path, reading, letters):
    path = tmp_path / "sums.csv"
    path.write_text("question,A,B,C,D,answer\n1+1?,2,3,1,0,0\n1+2?,2,3,1,0,1\n")
    columns, fix = "data.columns.choices=A,B,C,D", f"data.choice_answer={reading}"
    with pytest.raises(InputError, match=f"line 2: .*{fix}"):
        read(str(path), columns)
    assert "".join(example.answer for example in read(str(path), columns, fix)) == letters


@pytest.mark.parametrize(
    ("asked", "name", "cell"),
    [
        ("instruction", "text", "I loved the film."),
        ("prompt", "text", "cat"),
        ("prompt", "text", "Undo this knot."),
        ("problem", "input", "2 and 3"),
        ("problem", "input", 21),
        ("question", "sql_context", "CREATE TABLE t (n INT)"),
        ("question", "readingPassage2", "Six figs."),
        ("question", "article_text", "Six figs."),
        ("question", "schema", "t (n INT)"),
        ("question", "background", "Six figs."),
        ("question", "pre_text", ["Six figs."]),
    ],
)
def test_context_is_found_by_a_word_in_its_name(asked, name, cell):
    assert advice([{asked: "Do this.", name: cell}])[0] == [f"data.columns.context={name}"]


def test_a_text_column_that_holds_the_whole_row_is_no_context():
    text = "### Instruction:\nAdd.\n\n### Input:\n2, 3\n\n### Response:\n5"
    [example] = read([{"instruction": "Add.", "input": "2, 3", "output": "5", "text": text}])
    assert example.messages[0]["content"] == "Add.\n\n2, 3"


@pytest.mark.parametrize(("gold", "labelled"), [(0, "0) 4 1) 3"), ("A", "(A) 4 (B) 3")])
def test_a_gold_index_or_letter_needs_its_label_in_the_prompt(gold, labelled):
    row = {"question": "Which is larger, 3 or 4?", "choices": ["4", "3"], "answer": gold}
    assert read([row], *advice([row])[0])[0].answer == "A"
    assert read([row | {"question": f"Which is larger? {labelled}"}])[0].answer == str(gold)


@pytest.mark.parametrize(
    ("cell", "overrides", "systems"),
    [
        ("cardiovascular", [], []),
        ("gpt-3.5", ["data.system=Be brief."], ["Be brief."]),
        ("terse", ["data.columns.system=system"], ["terse"]),
        ("Be brief", [], ["Be brief"]),
        ("你是一个助手", [], ["你是一个助手"]),
    ],
)
def test_a_label_is_no_system_message(cell, overrides, systems):
    [example] = read([{"question": "Q?", "system": cell}], *overrides)
    assert [message["content"] for message in example.messages] == [*systems, "Q?"]


@pytest.mark.parametrize(
    ("cell", "overrides", "without"),
    [("Be kind.", ["data.system=Be brief."], "Be brief."), ("head and neck", [], "Q?")],
)
def test_an_unclear_system_column_stops_the_run_and_either_fix_works(cell, overrides, without):
    rows = [{"question": "Q?", "system": cell}]
    with pytest.raises(InputError, match=r"row 1: .* in 'system'") as caught:
        read(rows, *overrides)
    use, leave_out = (line.partition(", add ")[2] for line in str(caught.value).split("\n")[1:])
    assert read(rows, *overrides, use)[0].messages[0]["content"] == cell
    assert read(rows, *overrides, leave_out)[0].messages[0]["content"] == without
