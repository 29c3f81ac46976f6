"""Rewards written for verl and ms-swift, and the parts of a reply in every form."""

from dataclasses import replace

import numpy as np
import pytest

from covey.config.sections import RewardSettings
from covey.errors import InputError
from covey.rewards import Grader
from tests.rewards.grading import grade, grader_of, groups_of

USER = {"role": "user", "content": "Q"}
VERL_ROW = {
    "prompt": [USER],
    "data_source": "sums",
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"index": 7},
}


def here(function, **settings):
    return grader_of(function, in_process=True, **settings)


def usual(data_source, solution_str, ground_truth, extra_info=None):
    return (data_source, solution_str, extra_info) == ("sums", ground_truth, {"index": 7})


def forwarding(data_source, solution_str, **kwargs):
    return usual(data_source, solution_str, **kwargs)


async def awaited(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
    return usual(data_source, solution_str, ground_truth, extra_info, **kwargs)


def one_data_set(solution_str, ground_truth, method="strict", score=1.0):
    return score * (solution_str == ground_truth)


def renamed(model_output, ground_truth):
    return model_output == ground_truth, "details"


def batch(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):
    assert not kwargs
    return list(map(usual, data_sources, solution_strs, ground_truths, extra_infos))


@pytest.mark.parametrize("function", [usual, forwarding, awaited, one_data_set, renamed, batch])
def test_verls_functions_run_unchanged(function):
    assert grade(here(function), groups_of([VERL_ROW | {"score": 9}], "454")) == [1, 0, 1]


@pytest.mark.parametrize("truth", [4, "4", "", {"target": 4, "numbers": [1, 3]}, ["4", "four"]])
def test_ground_truth_is_as_the_data_has_it_and_other_columns_may_be_absent(truth):
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        seen.append((data_source, ground_truth, extra_info))
        return 0

    for gold in ({"reward_model": {"ground_truth": truth}}, {"ground_truth": truth}):
        grade(here(compute_score), groups_of([{"prompt": "Q", **gold}], "a"))
    assert seen == [("", truth, {})] * 2


def test_data_with_no_gold_answer_is_refused_for_verl():
    with pytest.raises(InputError, match="takes 'ground_truth'"):
        grade(here(usual), groups_of([{"prompt": "Q"}], "a"))


def detailed(solution_str, ground_truth, bonus=0, **kwargs):
    right = np.bool_(solution_str == ground_truth)
    return {"score": bonus + (1 if right else -1), "acc": right, "pred": "4", "gap": float("nan")}


def detailed_batch(solution_strs, ground_truths, bonus):
    return [detailed(*pair, bonus) for pair in zip(solution_strs, ground_truths, strict=True)]


@pytest.mark.parametrize("function", [detailed, detailed_batch])
def test_a_dict_gives_the_score_and_its_other_numbers_are_logged(function):
    grader = here(function, options={"bonus": 10})
    assert grade(grader, groups_of([VERL_ROW], "4555")) == [11, 9, 9, 9]
    assert grader.metrics == {"acc": 0.25}


class ORM:
    def __init__(self, args=None, **kwargs):
        self.args = args


class Overlong(ORM):
    def __init__(self, args):
        self.free = args.soft_max_length - args.soft_cache_length

    def __call__(self, completions, **kwargs):
        return [self.free - len(ids) for ids in kwargs["response_token_ids"]]


class OverlongOfVersion3(Overlong):
    def __init__(self, soft_max_length, soft_cache_length):
        self.free = soft_max_length - soft_cache_length


@pytest.mark.parametrize("cls", [Overlong, OverlongOfVersion3])
def test_a_class_is_built_from_the_settings_and_its_options(cls):
    reward = RewardSettings(name=cls, options={"soft_cache_length": 30}, in_process=True)
    assert grade(Grader([reward], max_tokens=100), groups_of([VERL_ROW], "a")) == [100 - 30 - 2]


def test_an_attribute_that_args_lacks_gets_the_fix():
    with pytest.raises(InputError, match=r"`args` has no 'soft_cache_length'.*`options`"):
        grade(here(Overlong), groups_of([VERL_ROW], "a"))


def test_a_class_takes_the_completions_first_under_any_name():
    class Judge(ORM):
        def __call__(self, response, solution, **kwargs):
            assert "completions" not in kwargs and not hasattr(self.args, "tokenizer")
            return [text == gold for text, gold in zip(response, solution, strict=True)]

    rows = [{"prompt": [USER], "solution": "4", "response": "4"}]
    assert grade(here(Judge), groups_of(rows, "45")) == [1, 0]


def test_both_kinds_run_in_a_worker(tmp_path):
    file = tmp_path / "foreign_rewards.py"
    file.write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return {'score': solution_str == ground_truth, 'index': extra_info['index']}\n"
        "class Scaled:\n"
        "    def __init__(self, args):\n"
        "        self.factor = args.repetition_n_grams\n"
        "    def __call__(self, texts, **kwargs):\n"
        "        return [self.factor * int(text) for text in texts]\n"
    )
    rewards = [RewardSettings(name=f"{file}:{name}") for name in ("compute_score", "Scaled")]
    with Grader(rewards) as grader:
        assert grade(grader, groups_of([VERL_ROW], "45")) == [1 + 12, 15]
        assert grader.metrics == {"index": 7}


def test_a_plugin_that_imports_swift_names_the_package(tmp_path):
    file = tmp_path / "swift_plugin.py"
    file.write_text("raise ModuleNotFoundError('No module named swift', name='swift')\n")
    with pytest.raises(InputError, match="pip install ms-swift"):
        grader_of(f"{file}:Judge")


def is_split(content, reasoning):
    return (content, reasoning) == ("4", "Is it 5?")


class SwiftParts:
    def __call__(self, texts, **kwargs):
        return list(map(is_split, kwargs["completion_content"], kwargs["completion_reasoning"]))


@pytest.mark.parametrize(
    "function",
    [
        lambda completion_content, completion_reasoning: is_split(
            completion_content, completion_reasoning
        ),
        lambda completion_content, **kwargs: is_split(
            completion_content, kwargs["completion_reasoning"]
        ),
        lambda completion_reasoned_first, **kwargs: completion_reasoned_first is True,
        lambda completions, completion_content: [text == "4" for text in completion_content],
        lambda solution_str, completion_content=None: completion_content == "4",
        lambda solution_strs, completion_content: [text == "4" for text in completion_content],
        SwiftParts,
    ],
)
def test_every_form_gets_the_parts_of_a_reply_and_no_column_hides_them(function):
    columns = ("completion_content", "completion_reasoning", "completion_reasoned_first")
    rows = [VERL_ROW | dict.fromkeys(columns, "a column")]
    assert grade(here(function), groups_of(rows, ["<think>Is it 5?</think>4", "5"])) == [1, 0]


def test_a_prefill_and_its_continuation_are_one_message():
    seen, prefill = {}, {"role": "assistant", "content": "It is"}

    def one(completion, prompt, messages):
        seen["one"] = completion, prompt, messages
        return 0

    def trl(prompts, completions, messages):
        seen["trl"] = prompts[0], completions[0], messages[0]
        return [0]

    [group] = groups_of([{"prompt": [USER]}], [" 4"])
    group.example = replace(group.example, messages=[USER, prefill])
    for function in (one, trl):
        grade(here(function), [group])
    whole = [USER, {"role": "assistant", "content": "It is 4"}]
    assert seen["one"] == (" 4", "Q", whole)
    assert seen["trl"] == ([USER, prefill], [{"role": "assistant", "content": " 4"}], whole)
