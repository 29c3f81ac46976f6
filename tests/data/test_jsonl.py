import codecs
import copy
import gzip
import json
import pickle

import pytest

from covey import data
from covey.errors import InputError
from tests import gsm8k

ROWS = [
    {"question": "Zoë’s café sells 7 × 2 for €1.\nHow many?", "answer": "007"},
    {"question": "Plain", "answer": "1,000"},
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "rows.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return data.load(path, "data.train")

    return read


SAVED = {
    "clean": TEXT,
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    **{f"{name} with no mark": TEXT.encode(name) for name in ("utf-16-le", "utf-16-be")},
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": "\n \n" + TEXT.replace("\n", " \n\t\n"),
    "no last newline": TEXT.rstrip(),
    "ctrl-z": TEXT + "\x1a",
    "joined": b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    "escaped": "".join(json.dumps(row) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    examples = read(SAVED[form])
    assert [(e.id, e.messages[0]["content"], e.answer) for e in examples] == [
        ("rows-1", ROWS[0]["question"], "007"),
        ("rows-2", "Plain", "1,000"),
    ]
    assert data.fingerprint(examples) == data.fingerprint(data.load(ROWS, "data.train"))


def test_only_a_newline_ends_a_line(read):
    [example] = read('{"prompt": "a\u2028b\x85c\td"}')
    assert example.messages[0]["content"] == "a\u2028b\x85c\td"


@pytest.mark.parametrize(
    "typed", ["0", "0.0", "2.50", "1e3", "Infinity", "0.00001", "1" * 30, "0." + "3" * 30]
)
def test_a_number_is_text_as_the_answer_and_a_number_as_a_column(read, typed):
    [example] = read(f'{{"prompt": "Q", "answer": {typed}}}')
    assert (example.answer, example.columns["answer"]) == (typed, json.loads(typed))
    assert pickle.loads(pickle.dumps(example)) == copy.deepcopy(example) == example


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "Q"', "the line ends before its object does"),
        (b"{", "Each line must be one whole object"),
        (b"{'prompt': 'Q'}", "not valid JSON"),
        (b'{"prompt": "Q"} {"prompt": "R"}', "Extra data at column 17"),
        (b'{"prompt": "Q"},', "the line ends in a comma"),
        (b'[{"prompt": "Q"}]', "a row needs named columns"),
        (b'{"prompt": "Q",}', "no comma before }"),
        (b"// a note", "no comments"),
        (b"question,answer", "not valid JSON"),
        (b'"Q"', "a row needs named columns"),
        (b'{"prompt": "Q", "answer": 1, "answer": 2}', "the key 'answer' has two values"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "too many digits", id="digits"),
        pytest.param(b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "levels deep", id="deep"),
        pytest.param(b'{"a": ' + b"[" * 100_000, "levels deep", id="deeper"),
    ],
)
def test_a_bad_line_is_refused_with_file_line_and_cause(read, line, cause):
    with pytest.raises(InputError, match=r"^data\.train: .*rows\.jsonl, line 3: ") as caught:
        read(b'{"prompt": "fine"}\r\n\r\n' + line + b"\r\n")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\n\n", "is empty"),
        (gzip.compress(gzip.compress(b"{}")), "compressed twice"),
        (gzip.compress(TEXT.encode())[:-12], "damaged gzip"),
        (b"PK\x03\x04", "damaged workbook"),
        (TEXT.encode("utf-16")[:-1], "damaged UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_readable_rows_is_refused(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_gsm8k_reads_as_it_is():
    examples = data.load(str(gsm8k.path("test")), "data.eval")
    assert [(example.messages[0]["content"], example.answer) for example in examples] == [
        (row["question"], row["answer"]) for row in gsm8k.rows("test")
    ]
