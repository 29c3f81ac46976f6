import csv
import gzip
import io
import json
import zipfile

import pytest

from covey import data
from covey.config.sections import ColumnSettings
from covey.data import formats
from covey.data.rows import MAX_CHARACTERS
from covey.errors import InputError

ROWS = [
    {"question": 'Zoë’s café sells 7 × 2, for €1; "ok"?\n\nHow many?', "answer": "007"},
    {"question": "answer", "answer": "1,000"},
    {"question": "=1+1", "answer": "2.50"},
]


def table(delimiter, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, ROWS[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


CSV = table(",")
TEXTS = {
    "lines.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "commas.CSV": CSV,
    "semicolons.csv": table(";"),
    "quoted.csv": table(",", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "Questions, spring term\nQuestion\n;\n" + table(";"),
    "empty rows.csv": ",\n\n" + CSV + ",\n , \n\n",
    "spaced names.csv": CSV.replace("question,answer", " question , answer ,,"),
    "fenced.csv": f"```csv\n{CSV}```\n",
}
SAVERS = {
    **{e: lambda t, e=e: t.encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    "crlf": lambda t: t.replace("\n", "\r\n").encode(),
    "gzip": lambda t: gzip.compress(t.encode("utf-16")),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return data.load(tmp_path / name, "data.train", ColumnSettings(**columns))

    return read


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("name", TEXTS)
def test_one_data_set_reads_the_same_however_it_was_saved(read, name, saver):
    examples = read(name + ".gz" * (saver == "gzip"), SAVERS[saver](TEXTS[name]))
    assert [example.columns for example in examples] == ROWS
    assert examples[2].id == f"{name.partition('.')[0]}-3"
    assert data.fingerprint(examples) == data.fingerprint(data.load(ROWS, "data.train"))


def parquet(rows):
    arrow = pytest.importorskip("pyarrow")
    out = io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(arrow.Table.from_pylist(rows), out)
    return out.getvalue()


def test_parquet(read):
    assert [example.columns for example in read("a.parquet", parquet(ROWS))] == ROWS
    assert [e.columns for e in read("a.parquet.gz", gzip.compress(parquet(ROWS)))] == ROWS
    verl = {"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "7"}}
    [example] = read("verl.parquet", parquet([verl]))
    assert (example.messages, example.answer) == (verl["prompt"], "7")
    with pytest.raises(InputError, match=r"a\.parquet, row 4: the prompt in 'question' is empty"):
        read("a.parquet", parquet([*ROWS, {"answer": "1"}]))
    with pytest.raises(InputError, match="damaged Parquet"):
        read("a.parquet", parquet(ROWS)[:-20])


def test_each_row_of_an_array_has_its_line(read):
    rows = [
        {"prompt": "😀" * n + "Q", "a": [True, None, -1.5e-07, float("-inf")]} for n in range(9)
    ]
    examples = read("a.json", "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    assert [example.columns for example in examples] == rows
    assert examples[-1].source.endswith("a.json, line 10, row 9")


def test_messages_in_a_cell_are_messages(read):
    [example] = read("a.csv", 'messages\n"[{""role"": ""user"", ""content"": ""Q""}]"')
    assert example.messages == [{"role": "user", "content": "Q"}]


def test_chosen_columns_find_the_header(read):
    [example] = read(
        "a.csv", "Aufgaben, 2024\nFrage;Lösung\nQ;1.5", prompt="frage", answer="Lösung"
    )
    assert (example.messages[0]["content"], example.answer) == ("Q", "1.5")


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Title\nprompt,answer\nQ,1\nR,2", "line 2 is the header; the 1 line(s) above"),
        ("prompt,answer\nQ,1\nprompt,answer\nR,2", "line 3: 1 row(s) from here on repeat"),
    ],
)
def test_whatever_is_forgiven_is_counted(read, caplog, content, warning):
    assert [example.messages[0]["content"] for example in read("a.csv", content)] == ["Q", "R"]
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'prompt,answer\n"a\nb",1\nQ,1,000', "line 4: the row has more cells"),
        ("a.csv", 'prompt,answer\nQ,1\n"open,2\nR,3', "line 3: a cell opens with a quote"),
        ("a.csv", "prompt,answer,answer\nQ,1,2", "line 1: 2 columns are named 'answer'"),
        ("a.csv", "prompt,answer\nQ,1\nTotal,1", "line 3: the last row is a spreadsheet's totals"),
        ("a.csv", "prompt,answer\n\n,2", "line 3: the prompt in 'prompt' is empty"),
        (
            "a.csv",
            "text;gold\nQ;1",
            "line 2: no column holds a prompt; the row has ['text', 'gold']",
        ),
        ("a.tsv", "prompt\n[{'role': 'user', 'content': 'Q'}]", "line 2: 'prompt' looks like a"),
        ("a.csv", "prompt;answer\nQ;1,000\nR;2,5", "line 3: in 'answer', the gold answer '2,5'"),
        ("a.csv", "prompt,answer\nQ,1\nR,#DIV/0!", "'#DIV/0!' is a spreadsheet's error"),
        ("a.tsv", "prompt\tgold\nQ\t['a', 'b']", "could be one text, or a list"),
        ("a.csv", "prompt,answer\nQ\nR,1", "line 2: the row ends before its 'answer' cell"),
        ("a.tsv", 'prompt\tanswer\n"Q\t1\nR\t2\nS is 5"\t3', "line 2: a cell opens with a quote"),
        ("a.tsv", 'prompt\tanswer\n"Q\t1\nR\t2\nS\t5"', "closes only on line 4"),
        ("a.csv", 'prompt,answer\n"Q,1\nR,2\nS is 5",3', "closes only on line 4"),
        ("a.xlsx", b"PK\x03\x04 cut off", "damaged workbook"),
        ("a.csv", "prompt,answer\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.json", '[{"prompt": "Q"},\n{"prompt":\nR}]', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "Q"}\n{"prompt": "R"}]', "line 2: expected , or ] after row 1"),
        ("a.json", '[{"prompt": "Q"},\n', "line 2: the file ends before its JSON array does"),
        ("a.json", '[{"prompt": "Q"}]\n[{"prompt": "R"}]', "line 2: the file goes on after"),
        ("a.json", '[\n{"prompt": "Q", "a": 1, "a": 2}]', "line 2, row 1: the key 'a' has two"),
        pytest.param("a.json", "[" * 100_000, "levels deep", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_line_and_cause(read, name, content, cause):
    with pytest.raises(InputError) as caught:
        read(name, content)
    assert name in str(caught.value) and cause in str(caught.value)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"prompt": "%s"}'), ("a.json", '[{"prompt": "%s"}]'), ("a.json", '[{"a": "%s')],
)
def test_a_row_over_the_limit_is_refused(read, monkeypatch, name, form):
    monkeypatch.setattr(formats, "MAX_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"line 1.*the row has more than"):
        read(name, form % ("x" * 1001))


def test_a_cell_may_be_far_longer_than_the_csv_modules_default(read):
    assert len(read("a.csv", "prompt\n" + "x" * 1_000_000)[0].messages[0]["content"]) == 1_000_000


def test_rows_from_python_have_the_same_limits():
    endless = {"prompt": "Q"}
    endless["left"] = endless["right"] = endless
    with pytest.raises(InputError, match="row 1: the row nests more than 100"):
        data.load([endless], "data.train")
    with pytest.raises(InputError, match="row 1: the row has more than 50,000,000 characters"):
        data.load([{"prompt": "Q", "tests": ["x" * (MAX_CHARACTERS // 100)] * 101}], "data.train")


@pytest.mark.parametrize("unit", [b"\n", b"x", b'{"prompt": "Q"}\n'])
def test_a_gzip_bomb_is_refused_before_any_row_is_parsed(read, unit):
    member = gzip.compress(unit * (2**20 // len(unit)))
    with pytest.raises(InputError, match="unpacks to more than 250 times its size"):
        read("a.jsonl.gz", gzip.compress(b"{not JSON\n") + member * 1024)


def test_commas_and_brackets_that_are_not_ambiguous_stay(read):
    roots = 'prompt,answer\n"Hi, Ann\nSolve it","2,5"\nR,\\frac{1}{2}'
    assert [example.answer for example in read("a.csv", roots)] == ["2,5", r"\frac{1}{2}"]
    assert read("a.jsonl", '{"prompt": "Q", "answer": "[\'a\']"}')[0].answer == "['a']"


def zstd(content):
    return pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True)


def xlsx(*sheets, formats=()):
    book = pytest.importorskip("openpyxl").Workbook()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    for cell, number_format in formats:
        sheet[cell].number_format = number_format
    book.save(out := io.BytesIO())
    return out.getvalue()


def test_zstandard(read):
    first, *rest = TEXTS["lines.jsonl"].encode().splitlines(keepends=True)
    frames = zstd(first) + zstd(b"".join(rest))
    assert [(e.id, e.columns) for e in read("a.jsonl.zst", frames)][-1] == ("a-3", ROWS[2])
    assert [e.columns for e in read("a.parquet.zst", zstd(parquet(ROWS)))] == ROWS
    with pytest.raises(InputError, match=r"cannot read .*a\.jsonl\.zst"):
        read("a.jsonl.zst", frames[:-5])
    with pytest.raises(InputError, match="unpacks to more than 250 times its size"):
        read("a.jsonl.zst", zstd(b"x" * 2**20) * 1024)


def test_a_workbook_reads_as_its_cells_show(read):
    golds = [42.0, 0.1 + 0.2, "007", 7, 0.25, True, None]
    lines = [["Spring term"], [], ["question", "answer"], *(["Q", gold] for gold in golds), []]
    examples = read("a.xlsx", xlsx([["Notes"]], lines, formats=[("B7", "000"), ("B8", "0%")]))
    assert [e.answer for e in examples] == ["42", "0.3", "007", "007", "25%", "true", None]
    assert examples[0].source.endswith("a.xlsx, sheet 'Sheet2', row 4")
    with pytest.raises(InputError, match="several sheets: 'Sheet1', 'Sheet2'"):
        read("a.xlsx", xlsx(lines, lines))


def test_a_workbook_bomb_is_refused(read):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * 2**25)
    with pytest.raises(InputError, match="unpacks to more than 250 times its size"):
        read("a.xlsx", out.getvalue())


def test_a_folder_and_a_glob_take_zstandard_and_workbooks(tmp_path, caplog):
    (tmp_path / "a.jsonl.zst").write_bytes(zstd(b'{"prompt": "Q"}'))
    (tmp_path / "b.xlsx").write_bytes(xlsx([["prompt"], ["R"]]))
    (tmp_path / "~$b.xlsx").write_bytes(b"Excel's lock")
    for source in (tmp_path, f"{tmp_path}/*"):
        assert [e.id for e in data.load(source, "data.train")] == ["a-1", "b-1"]
    assert not caplog.messages
