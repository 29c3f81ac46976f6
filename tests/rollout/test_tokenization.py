from dataclasses import replace
from functools import cache
from random import Random

import pytest

from covey import data
from covey.config.sections import DataSettings
from covey.errors import InputError
from covey.models.source import inspect_model
from covey.rollout import references
from covey.rollout import tokenization as module
from covey.rollout.tokenization import ChatTokenizer
from tests import tiny

BEGIN, END, TURN = 0, 1, 2
PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
inspect = cache(inspect_model)


@pytest.fixture
def source(tiny_model):
    return inspect(tiny_model())


def examples(*prompts, **settings):
    return data.training_rows(DataSettings(train=[{"prompt": p} for p in prompts], **settings), 0)


def spelt(source, prompt="c", **settings):
    [ids] = ChatTokenizer(source, DataSettings(**settings)).prompts(examples(prompt, **settings))
    return "".join(source.tokenizer.convert_ids_to_tokens(list(ids)))


def test_there_is_exactly_one_begin_token(source):
    assert source.tokenizer("c")["input_ids"][0] == BEGIN
    assert spelt(source) == "<s>c<turn>"
    assert spelt(source, chat=False) == spelt(source, "<s>c", chat=False) == "<s>c"


def test_a_template_of_ones_own_leaves_the_shared_tokenizer_alone(source, tmp_path):
    (tmp_path / "own.jinja").write_text(PLAIN + "=", encoding="utf-8-sig")
    assert spelt(source, chat_template=str(tmp_path / "own.jinja")) == "c="
    assert ChatTokenizer(source, DataSettings(chat_template=PLAIN)).template.source == PLAIN
    assert ChatTokenizer(source, DataSettings()).template.source == tiny.CHAT_TEMPLATE
    assert spelt(source) == "<s>c<turn>"


def test_with_no_template_a_prompt_is_raw_text(source):
    bare = replace(source, tokenizer=tiny.tokenizer())
    bare.tokenizer.chat_template = None
    assert spelt(bare) == "<s>c"
    assert spelt(bare, system="d") == "<s>dc"  # This tokenizer has no newline.
    with pytest.raises(InputError, match="has no chat template"):
        spelt(bare, chat=True)
    with pytest.raises(InputError, match="row 1: the prompt has several messages"):
        spelt(bare, [{"role": role, "content": "c"} for role in ("user", "user")])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat": False, "chat_template": PLAIN}, r"data\.chat is false"),
        ({"chat_template": "missing.jinja"}, "neither a template nor a readable"),
        ({"chat_template": "{{ raise_exception('no users') }}"}, "row 1: .*fails.*no users"),
        ({"chat_template": "{# nothing #}"}, "row 1: the prompt has no tokens"),
    ],
)
def test_a_bad_template_is_refused(source, settings, cause):
    with pytest.raises(InputError, match=cause):
        spelt(source, **settings)


def target(source, text, **settings):
    chat, [example] = ChatTokenizer(source, DataSettings(**settings)), examples("c")
    return references.target(chat, example, {"role": "assistant", "content": text}).tokens


def test_a_reference_ends_as_the_template_ends_a_turn_and_with_an_end_token(source):
    assert target(source, "c")[1:] == (TURN, END)
    turns_end = replace(source, end_tokens=frozenset({END, TURN}))
    assert target(turns_end, "c")[1:] == (TURN,)
    assert target(turns_end, "c<turn>d")[1::2] == (TURN, TURN)
    assert target(turns_end, "c", chat=False)[1:] == (END,)


def test_a_reply_ends_at_its_stop_string_even_inside_a_token(source):
    chat = ChatTokenizer(source, DataSettings())
    assert chat.parser.text(target(source, "cabd")) == "cabd"
    assert chat.parser.text(target(source, "cabd"), ["d", "ca"]) == "ca"
    assert (chat.room_after([0] * 250, 10), chat.room_after([0], 10)) == (6, 10)


@pytest.mark.parametrize("name", ["enable_thinking", "thinking"])
def test_thinking_uses_the_templates_switch(source, name):
    template = PLAIN + f"{{% if {name} is defined %}}{{{{ {name} | int }}}}{{% endif %}}"
    modes = [spelt(source, chat_template=template, thinking=t) for t in ("auto", True, False)]
    assert modes == ["c", "c1", "c0"]


def test_thinking_off_says_no_think_where_there_is_no_switch(source):
    expected = "<s>c /nothink<turn>"  # This tokenizer has no underscore.
    assert spelt(source, thinking=False) == spelt(source, "c /no_think", thinking=False) == expected
    assert spelt(source, thinking=True) == "<s>c<turn>"


ROWS = examples("cde", "cdef", "c", "c" * 100_000 + "de")  # Each gains two tokens.


def test_an_overlong_prompt_is_an_error_with_the_count(source):
    with pytest.raises(InputError, match=r"data\.eval: 2 of 4 prompts .* 5 tokens.*row 2, with"):
        ChatTokenizer(source, DataSettings(max_prompt_tokens=5)).fit(ROWS, "data.eval")
    with pytest.raises(InputError, match=r"1 of 4 .* 255 tokens that the model's context"):
        ChatTokenizer(source, DataSettings(max_prompt_tokens=999)).fit(ROWS, "data.train")


def test_or_is_dropped(source, caplog):
    chat = ChatTokenizer(source, DataSettings(max_prompt_tokens=5, overlong="drop"))
    assert chat.fit(ROWS, "data.train") == ([ROWS[0], ROWS[2]], 5, 2, 0)
    assert "2 of 4 prompts" in caplog.text
    with pytest.raises(InputError, match="1 of 1 prompts"):
        chat.fit(ROWS[1:2], "data.train")


def test_or_is_cut_on_the_left_but_for_its_begin_token(source):
    settings = {"max_prompt_tokens": 5, "overlong": "cut"}
    assert ChatTokenizer(source, DataSettings(**settings)).fit(ROWS, "data.train") == (
        ROWS,
        5,
        0,
        2,
    )
    cut = [spelt(source, row.messages, **settings) for row in ROWS]
    assert cut == ["<s>cde<turn>", "<s>def<turn>", "<s>c<turn>", "<s>cde<turn>"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"chat": False, "system": "c" * 9},
        {"system": "c" * 9, "thinking": False},
        {"chat_template": PLAIN * 3},
        {"chat_template": "{{ messages[0].content | replace('c', 'ccc') | upper | lower }}"},
    ],
)
def test_every_batch_of_prompts_is_measured(source, monkeypatch, settings):
    monkeypatch.setattr(module, "_TOKENIZED_AT_ONCE", 2)
    random = Random(0)
    texts = ["".join(random.choices(["ab", "c"], k=random.randint(1, 60))) for _ in range(200)]
    rows = examples(*texts, **settings)
    chat = ChatTokenizer(source, DataSettings(max_prompt_tokens=50, overlong="drop", **settings))
    lengths = [len(prompt) for prompt in chat.prompts(rows)]
    fitted = chat.fit(rows, "data.train")
    assert fitted.examples == [row for row, n in zip(rows, lengths, strict=True) if n <= 50]
    assert fitted.longest == max(n for n in lengths if n <= 50)


def test_a_huge_prompt_is_refused_without_tokenizing_all_of_it(source, monkeypatch):
    chat = ChatTokenizer(source, DataSettings(max_prompt_tokens=5))
    encode, seen = chat.encode, []
    monkeypatch.setattr(chat, "encode", lambda texts: seen.extend(texts) or encode(texts))
    with pytest.raises(InputError, match="1 of 1 prompts"):
        chat.fit(ROWS[-1:], "data.train")
    assert sum(map(len, seen)) < 1000
