import re
from collections import Counter
from hashlib import sha256

import pytest

from covey import data
from covey.errors import InputError

TRAIN = data.load("arithmetic", "data.train")
TEST = data.load("arithmetic:test", "data.eval")


def parts(example):
    [message] = example.messages
    a, symbol, b = re.fullmatch(r"What is (\d+) ([-+*]) (\d+)\?", message["content"]).groups()
    return int(a), symbol, int(b)


def test_every_question_appears_once_with_its_true_answer():
    assert sorted(map(parts, TRAIN + TEST)) == [
        (a, symbol, b) for a in range(21) for symbol in "*+-" for b in range(21)
    ]
    for example in TRAIN + TEST:
        a, symbol, b = parts(example)
        assert example.answer == str({"+": a + b, "-": a - b, "*": a * b}[symbol])
        assert example.response == f"{a} {symbol} {b} = {example.answer}"


def test_training_holds_no_held_out_question_nor_its_mirror_image():
    trained = set(map(parts, TRAIN))
    assert not any({(a, s, b), (b, s, a)} & trained for a, s, b in map(parts, TEST))


def test_the_held_out_split_never_moves():
    assert len(TEST) == 200
    questions = "\n".join(example.messages[0]["content"] for example in TEST)
    assert sha256(questions.encode()).hexdigest()[:16] == "288a9cd7472d96c8"


def test_the_top_of_each_split_mixes_the_operations():
    for split in (TRAIN, TEST):
        assert sorted(Counter(parts(example)[1] for example in split[:16])) == ["*", "+", "-"]


def test_evaluation_means_the_held_out_split_unless_told():
    assert data.load("arithmetic", "data.eval") == TEST
    assert data.load("arithmetic:train", "data.eval") == TRAIN


def test_an_unknown_split_is_refused():
    with pytest.raises(InputError, match="Did you mean 'test'"):
        data.load("arithmetic:tests", "data.eval")
