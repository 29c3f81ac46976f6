import pytest

from covey.errors import InputError
from covey.runtime.encodings import decode_text

WESTERN = "Zoë’s café sells 7 × 2 for €1. How many?"
SAMPLES = [
    ("cp1252", WESTERN),
    ("cp1252", "What is ½ × 4?"),
    ("cp1251", "У Маши было пять яблок. Сколько осталось?"),
    ("cp1250", "Ile kosztuje pięć jabłek, jeśli każde kosztuje złotówkę?"),
    ("shift_jis", "太郎はりんごを五個持っています。二個食べると、残りは何個ですか。"),
    ("gbk", "小明有五个苹果，吃了两个，还剩几个？"),
    ("euc-kr", "사과 다섯 개 중 두 개를 먹으면 몇 개가 남습니까?"),
    ("mac-roman", "Où est le café préféré de Zoë ?"),
    *((f"utf-{bits}{end}", WESTERN) for bits in (16, 32) for end in ("", "-le", "-be")),
    ("utf-8-sig", WESTERN),
]


@pytest.mark.parametrize(("encoding", "question"), SAMPLES)
def test_a_short_file_reads_as_written_and_only_a_guess_warns(encoding, question, caplog):
    text = f"question;answer\n{question};3\n"
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "a.csv") == text
    assert bool(caplog.messages) != encoding.startswith("utf")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "q\n\x1a",
        "\x1b[1mred\x1b[0m",
        "Is 1+AGE-2 ~{<:Ky2;S{#,NpJ)l6HK!#~}?",
        '<meta charset="koi8-r"> é',
        '<meta charset="utf-16"> ab',
        pytest.param("plain\n" * 1_000_000 + "é", id="late"),
        pytest.param("\x1b[0m" + "plain\n" * 100_000 + "é", id="late, after an escape"),
    ],
)
def test_valid_utf8_is_utf8(text, caplog):
    assert decode_text(text.encode(), "a.csv") == text
    assert not caplog.messages


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("é\né\nabcé".encode()[:-1], "line 3: .*damaged UTF-8"),
        ("a\nb\nc".encode("utf-16")[:-1], "line 3: .*damaged UTF-16"),
        (bytes(range(256)), "binary"),
        ("q\nthe café\n".encode() + "It’s".encode("cp1252"), "line 3: .*damaged UTF-8"),
    ],
    ids=["cut-off UTF-8", "cut-off UTF-16", "binary", "a stray Windows byte"],
)
def test_a_file_that_cannot_be_decoded_is_refused(content, cause):
    with pytest.raises(InputError, match=rf"^a\.csv.*{cause}"):
        decode_text(content, "a.csv")
