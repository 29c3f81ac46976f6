from collections import Counter

import pytest
from pydantic import ValidationError

from covey import data
from covey.config.sections import DataSettings
from covey.errors import InputError


def feed(counts, balance, names=("label",), seed=0):
    values = [key if isinstance(key, tuple) else (key,) for key in Counter(counts).elements()]
    rows = [{"prompt": "Q", **dict(zip(names, value, strict=True))} for value in values]
    settings = DataSettings(train=rows, balance=balance)
    examples = data.training_rows(settings, seed)
    return data.Feed(examples, shuffle=True, seed=seed, balance=settings.balance)


def epoch(feed, *names):
    return Counter("/".join(str(e.columns[name]) for name in names) for e in feed.take(len(feed)))


def test_nested_shares_within_folders_that_keep_their_sizes():
    names = ("folder", "pert_type", "label")
    sizes = {"up": 5, "down": 15, "unchanged": 130}
    counts = {("noisy", "drug", label): 3 * size for label, size in sizes.items()}
    counts |= {("noisy", "gene", label): size for label, size in sizes.items()}
    counts |= {("hidden", "drug", "up"): 190, ("hidden", "drug", "down"): 10}
    labels = {"up": 0.33, "down": 0.33, "unchanged": 0.34}
    balanced = feed(counts, {"folder": "keep", "pert_type": "equal", "label": labels}, names)
    expected = {"hidden/drug/up": 100, "hidden/drug/down": 100}
    for kind in ("drug", "gene"):
        expected |= {f"noisy/{kind}/{label}": round(300 * s) for label, s in labels.items()}
    assert epoch(balanced, *names) == epoch(balanced, *names) == expected


def test_rare_rows_repeat_evenly_and_common_ones_all_get_their_turn():
    balanced = feed({"rare": 3, "common": 17}, {"label": "equal"})
    first, second = (Counter(example.id for example in balanced.take(20)) for _ in range(2))
    assert sorted(first.values()) == [1] * 10 + [3, 3, 4]
    assert len(first | second) == 20


def test_a_share_of_zero_drops_a_value_and_a_tiny_one_does_not():
    balanced = feed({0: 4, 1: 3, 2: 3}, {"label": {0: 0, 1: 1, "2": 1e-9}})
    assert epoch(balanced, "label") == {"1": 9, "2": 1}


def test_a_branch_that_is_all_dropped_gives_up_its_share():
    balance = {"kind": "equal", "label": {"x": 0, "y": 1}}
    balanced = feed({("a", "x"): 3, ("b", "y"): 1}, balance, ("kind", "label"))
    assert epoch(balanced, "kind") == {"b": 4}


def test_the_table_shows_before_and_after():
    assert feed({"no": 9, "yes": 1}, {"label": "equal"}).shares() == [
        "label    before     after",
        "no     9  90.0%  5  50.0%",
        "yes    1  10.0%  5  50.0%",
    ]
    assert feed({"no": 1}, None).shares() == []


@pytest.mark.parametrize("before", [0, 7, 20, 45])
def test_a_restored_feed_goes_on_as_the_first_would(before):
    first, second, other = (feed({"a": 3, "b": 17}, {"label": "equal"}, seed=s) for s in (0, 0, 1))
    first.take(before)
    assert first.state() == {"taken": before}
    second.restore(first.state())
    other.restore(first.state())
    assert second.take(30) == first.take(30) != other.take(30)


@pytest.mark.parametrize(
    ("balance", "cause"),
    [
        ({"label": {"a": 1}}, "row 2: 'label' is 'b', which has no share"),
        ({"lable": "equal"}, "row 1 has no 'lable'. Did you mean 'label'"),
        ({"label": {"a": 0, "b": 0, "c": 1}}, "every row has a value whose share is 0"),
    ],
)
def test_a_balance_that_does_not_fit_the_rows_is_refused(balance, cause):
    with pytest.raises(InputError, match=cause):
        feed({"a": 1, "b": 1}, balance)


@pytest.mark.parametrize("shares", ["even", {"a": -1}, {"a": 0}, {"a": True}, {}, 0.5])
def test_shares_that_mean_nothing_are_refused(shares):
    with pytest.raises(ValidationError, match="must be 'equal', 'keep', or a table"):
        DataSettings(balance={"label": shares})
