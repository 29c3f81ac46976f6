"""Held-out prompts that are trained on too."""

import json

import pytest

import covey
from covey import data
from covey.config import load
from covey.data.fingerprints import without_trained
from tests import runs


def rows(*prompts):
    return [{"id": prompt, "prompt": prompt, "answer": "1"} for prompt in prompts]


def test_a_prompt_of_any_stage_so_far_is_left_out_of_the_evaluation(tiny_model, tmp_path):
    train = tmp_path / "train.jsonl"
    train.write_text("".join(json.dumps(row) + "\n" for row in rows("a", "b")))
    held_out = tmp_path / "test.jsonl"
    held_out.write_text("".join(json.dumps(row) + "\n" for row in rows("A ", "c", "d")))
    run = runs.train(
        tiny_model(),
        tmp_path / "run",
        data={"train": str(train), "eval": str(held_out)},
        rewards=["number"],
        stages=[{"steps": 1}, {"steps": 1, "data": {"train": rows("c")}}],
    )
    assert [line["examples"] for line in runs.lines(run.path / "evals.jsonl")] == [2, 2, 1]
    assert covey.evaluate(f"{run.path}@1")["examples"] == 2


@pytest.mark.parametrize(("source", "held_out"), [("train.jsonl", "abc"), ("part.jsonl", "b")])
def test_the_training_data_itself_is_evaluated_whole(source, held_out):
    settings = load({"model": "m", "data": {"train": "train.jsonl", "eval": source}})
    trained, examples = (data.load(rows(*own), "data") for own in ("ab", held_out))
    assert without_trained(settings, trained, examples) == examples


def test_rows_of_an_environment_that_share_only_a_prompt_stay():
    settings = load(
        {"model": "m", "env": "guessing", "data": {"train": "train.jsonl", "eval": "test.jsonl"}}
    )
    games = data.load([{"prompt": "Guess.", "secret": n} for n in range(3)], "data")
    assert without_trained(settings, games[:2], games[1:]) == games[2:]


def test_one_name_for_two_splits_is_not_the_training_data(tmp_path):
    for split, prompts in (("train", "ab"), ("test", "bc")):
        lines = (json.dumps(row) + "\n" for row in rows(*prompts))
        (tmp_path / f"{split}.jsonl").write_text("".join(lines))
    settings = load({"model": "m", "data": {"train": str(tmp_path), "eval": str(tmp_path)}})
    trained, held_out = data.training_rows(settings.data, 0), data.held_out_rows(settings.data)
    assert [example.id for example in without_trained(settings, trained, held_out)] == ["c"]
