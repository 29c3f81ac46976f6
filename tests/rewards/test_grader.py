"""How rewards are called and combined. They run in process here, to record their calls."""

import asyncio
import copy
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import covey
from covey import data
from covey.config.sections import DataSettings
from covey.config.settings import RewardSettings
from covey.errors import InputError
from covey.rewards import Grader
from tests.rewards.grading import failures, grade, groups_of

USER = {"role": "user", "content": "Q"}
CHAT = [{"role": "system", "content": "Be brief."}, USER]


def grader(*rewards):
    pairs = [reward if isinstance(reward, tuple) else (reward, 1.0) for reward in rewards]
    return Grader([RewardSettings(name=n, weight=weight, in_process=True) for n, weight in pairs])


def scores(*rewards, texts="123"):
    return grade(grader(*rewards), groups_of([{"prompt": "Q", "answer": "1"}], texts))


def returning(value, batched):
    def judge(completion):
        return value

    def batch(completions):
        return [value] * len(completions)

    batch.__name__ = "judge"
    return batch if batched else judge


def test_the_reward_is_the_weighted_sum_and_the_terms_are_kept():
    groups = groups_of(
        [{"prompt": "Q", "gold": 4}], ["<answer>4</answer>", "4", "<answer></answer>"]
    )
    assert grade(grader("number", ("answer_format", 0.25)), groups) == [1.25, 1, 0.25]
    assert groups[0].episodes[0].rewards == {"number": 1, "answer_format": 1}


def test_functions_of_the_same_name_all_count():
    rewards = [
        returning(1, False),
        returning(2, True),
        lambda completion: 4,
        lambda completion: 8,
        partial(lambda completion: 16),
    ]
    assert list(grader(*rewards).weights) == ["judge", "judge_2", "lambda", "lambda_2", "lambda_3"]
    assert scores(*rewards) == [31] * 3


@pytest.mark.parametrize("absent", [None, math.nan])
def test_a_reward_that_does_not_apply_leaves_its_term_out(absent):
    def judge(completions, **kwargs):
        return [1, absent, 0]

    assert scores(judge) == [1, None, 0]
    assert scores(judge, lambda completion: 2) == [3, 2, 2]
    assert scores(judge, (lambda completion: 2, 0)) == [1, None, 0]


@pytest.mark.parametrize("batched", [False, True])
def test_any_kind_of_number_is_a_score(batched):
    import torch

    for one in (
        True,
        1,
        np.True_,
        np.float32(1),
        np.array([1]),
        torch.ones((), requires_grad=True),
    ):
        result = scores(returning(one, batched))
        assert result == [1] * 3
        assert type(result[0]) is float
    for kind in (tuple, iter, np.array, torch.tensor):
        assert scores(lambda completions, kind=kind: kind([1, 0, 2])) == [1, 0, 2]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        "1",
        np.str_("1"),
        math.inf,
        -math.inf,
        pytest.param(2**1024, id="huge"),
        [1],
        {"acc": 1},
        np.ones(2),
        1j,
    ],
)
def test_anything_else_is_an_error_that_names_the_function(value, batched):
    with pytest.raises(InputError, match=r"'judge' gave .* finite number"):
        scores(returning(value, batched))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([1.0] * 7, "'judge' returned 7 scores for 8 completions"),
        ("11111111", "'judge' returned '11111111' for 8 completions"),
        (1.0, "'judge' returned 1.0 for 8"),
        (None, "'judge' returned None for 8"),
        (dict.fromkeys(range(8), 1), "must return a list"),
    ],
)
def test_a_batch_of_the_wrong_shape_is_an_error_that_names_the_function(result, expected):
    def judge(completions, **kwargs):
        return result

    with pytest.raises(InputError, match=expected):
        scores(judge, texts="12345678")


def test_an_episodes_function_gets_what_it_names():
    seen = []

    def judge(completion, /, prompt, messages, completion_ids, answer, Level, *, hint="none"):
        seen.append((completion, prompt, messages, completion_ids, answer, Level, hint))

    rows = [{"messages": CHAT, "gold": 0, "Level": 2}, {"prompt": "Q", "answer": [1], "hint": "h"}]
    grade(grader(judge), groups_of(rows, "a", "b"))
    assert seen == [
        ("a", "Q", [*CHAT, {"role": "assistant", "content": "a"}], [6, 7], "0", 2, "none"),
        ("b", "Q", [USER, {"role": "assistant", "content": "b"}], [6, 7], [1], None, "h"),
    ]


def test_a_batch_function_is_called_as_trl_calls_it():
    calls = []

    def judge(prompts, completions, trainer_state, log_metric, log_extra, **kwargs):
        calls.append((prompts, completions, kwargs))
        log_metric("half", 0)
        log_metric("half", 1)
        log_extra("seen", completions)
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    graded = grader(judge)
    rows = [{"prompt": "Q", "answer": 1, "completion": "x"}, {"prompt": "R", "gold": 2}]
    assert grade(graded, groups_of(rows, "ab", "c"), step=1, steps=4) == [0.25] * 3
    [(prompts, completions, kwargs)] = calls
    assert (prompts, completions) == (["Q", "Q", "R"], ["a", "b", "c"])
    assert kwargs.pop("messages")[0] == [USER, {"role": "assistant", "content": "a"}]
    assert kwargs == {
        "answer": [1, 1, "2"],
        "gold": [None, None, 2],
        "completion_ids": [[6, 7]] * 3,
        "completion_content": ["a", "b", "c"],
        "completion_reasoning": [""] * 3,
        "completion_reasoned_first": [False] * 3,
        "completion_tool_calls": [[]] * 3,
    }
    assert graded.metrics == {"half": 0.5}


@pytest.mark.parametrize("messages", [[USER], CHAT])
def test_a_chat_prompt_gives_a_batch_function_chat_completions(messages):
    def judge(prompts, completions, **kwargs):
        return [(prompts, completions) == ([messages], [[{"role": "assistant", "content": "a"}]])]

    assert grade(grader(judge), groups_of([{"prompt": messages}], "a")) == [1]


def test_a_batch_function_need_not_name_the_completions():
    assert scores(lambda completion_ids, **kwargs: list(map(len, completion_ids))) == [2] * 3
    assert scores(lambda completion_ids: len(completion_ids)) == [2] * 3
    assert scores(lambda completion, **kwargs: completion == kwargs["answer"]) == [1, 0, 0]


def test_a_batch_gets_a_column_that_only_other_rows_have():
    graded = grader(lambda completions, level, **kwargs: level)
    groups = groups_of([{"prompt": "Q", "level": 3}, {"prompt": "Q"}], "a", "b")
    assert grade(graded, groups) == [3, None]
    asyncio.run(graded.grade(groups[1:]))
    assert failures(groups, "lambda") == (0, 0)


def test_async_functions_run_together():
    everyone = asyncio.Barrier(4)

    async def one(completion):
        await asyncio.wait_for(everyone.wait(), 10)
        return int(completion)

    class Batch:
        async def __call__(self, completions, **kwargs):
            await asyncio.wait_for(everyone.wait(), 10)
            return [10 * int(text) for text in completions]

    assert scores(one, Batch) == [11, 22, 33]


def test_a_function_cannot_change_the_episode_or_the_row():
    def wreck(value):
        if isinstance(value, list | dict):
            for item in list(value.values() if isinstance(value, dict) else value):
                wreck(item)
            value.clear()

    def one(completion, **kwargs):
        intact = kwargs["tags"] == {"a": [1]}
        wreck(kwargs)
        return intact

    def batch(completions, **kwargs):
        count = len(completions)
        wreck([completions, kwargs])
        return [1] * count

    groups = groups_of([{"prompt": copy.deepcopy(CHAT), "tags": {"a": [1]}}], "ab")
    before = copy.deepcopy(groups[0].example)
    assert grade(grader(batch, one), groups) == [2, 2]
    assert groups[0].example == before
    assert [episode.tokens for episode in groups[0].episodes] == [[5, 6, 7]] * 2


def as_int(completion):
    return int(completion)


def as_ints(completions, **kwargs):
    return [int(text) for text in completions]


def test_an_episode_whose_reward_raises_is_counted_and_shown_once(caplog):
    graded = grader(as_int, lambda completion: 1)
    for _ in range(2):
        groups = groups_of([{"prompt": "Q"}], "1xy")
        assert grade(graded, groups) == [2, 1, 1]
        assert failures(groups, "as_int") == (2, 0)
    failed = groups[0].episodes[1]
    assert failed.rewards == {"as_int": 0, "lambda": 1}
    assert failed.errors == {"as_int": "ValueError: invalid literal for int() with base 10: 'x'"}
    [warning] = caplog.messages
    assert "return int(completion)" in warning


def test_a_failure_of_a_reward_that_is_only_logged_costs_no_score():
    assert scores((as_int, 0), lambda completion: 1, texts="1x") == [1, 1]


@pytest.mark.parametrize("function", [as_int, as_ints])
def test_a_reward_that_always_raises_is_shown_without_coveys_frames(function):
    grade(graded := grader(function), groups_of([{"prompt": "Q"}] * 2, "xy", "z"))
    message = graded.total_failure(function.__name__)
    assert __file__ in message and str(Path(covey.__file__).parent) not in message


def test_no_groups_call_no_function():
    asyncio.run(grader(lambda completions: 1 / 0).grade([]))


def test_a_reward_from_a_file(tmp_path):
    file = tmp_path / "file_rewards.py"
    file.write_text("LIMIT = 3\ndef twice(completion):\n    return 2 * int(completion)\n")
    assert grader(f"{file}:twice").weights == {"twice": 1}
    assert scores(f"{file}:twice") == [2, 4, 6]
    with pytest.raises(InputError, match="'LIMIT' must be a function"):
        grader(f"{file}:LIMIT")


@pytest.mark.parametrize(
    ("name", "expected"), [("numbers", "Did you mean 'number'"), ("mine.py", "file.py:name")]
)
def test_an_unknown_reward_gets_the_fix(name, expected):
    with pytest.raises(InputError, match=expected):
        grader(name)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda completion, levle: 1, "takes 'levle'.*Did you mean 'level'"),
        (lambda completion, answer: 1, "takes 'answer'"),
        (lambda completions, prompt, **kwargs: [], "Did you mean 'prompts'"),
    ],
)
def test_a_parameter_that_nothing_supplies_is_refused(function, expected):
    with pytest.raises(InputError, match=expected):
        grader(function).check(data.load([{"prompt": "Q", "level": 1}], "data.train"))


@pytest.mark.parametrize(
    ("row", "expected"), [({"answer": "Paris"}, "'Paris' holds no number"), ({}, "no gold answer")]
)
def test_number_refuses_a_row_that_it_cannot_grade(row, expected):
    examples = data.load([{"prompt": "Q", "answer": 0}, {"prompt": "Q", **row}], "data.train")
    with pytest.raises(InputError, match=f"^row 2: .*{expected}.*1 of 2 rows"):
        grader("number").check(examples)


def test_options_reach_the_function_and_a_label_names_it():
    def judge(completion, factor, finish, max_tokens):
        return int(completion) * factor + max_tokens + (finish == "stop")

    reward = RewardSettings(name=judge, label="mine", options={"factor": 10}, in_process=True)
    graded = Grader([reward], max_tokens=100)
    assert grade(graded, groups_of([{"prompt": "Q"}], "12")) == [111, 121]
    assert graded.weights == {"mine": 1}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("overlong", {"bufer": 3}, "no option 'bufer'. Did you mean 'buffer'"),
        ("overlong", {"buffer": "3"}, "must be a whole number above 0"),
        ("overlong", {"buffer": 257}, "at most max_tokens, which is 256"),
        ("repetition", {"words": 0}, "must be a whole number above 0"),
        ("cosine", {"by": "luck"}, "'number' or 'exact'"),
        ("number", {"strict": True}, "It takes none"),
    ],
)
def test_a_wrong_option_is_refused(name, options, expected):
    with pytest.raises(InputError, match=expected):
        Grader([RewardSettings(name=name, options=options)])


def test_a_class_gets_text_as_in_ms_swift_and_an_instance_gets_chat_as_in_trl():
    seen = []

    class Judge:
        def __call__(self, completions, messages, **kwargs):
            seen.append((completions[0], len(messages[0]), kwargs.get("is_truncated")))
            return [1]

    class ORM(Judge): ...

    grade(grader(Judge, ORM(), Judge()), groups_of([{"messages": CHAT}], "a"))
    reply = [{"role": "assistant", "content": "a"}]
    assert seen == [("a", 3, [False]), ("a", 3, [False]), (reply, 2, None)]


def test_on_error_scores_a_failure_even_if_all_fail():
    graded = Grader([RewardSettings(name=as_int, weight=2, on_error=-1, in_process=True)])
    assert grade(graded, groups_of([{"prompt": "Q"}], "3x")) == [6, -2]
    assert grade(graded, groups_of([{"prompt": "Q"}], "xy")) == [-2, -2]


def test_an_async_function_in_process_keeps_its_time_limit_and_its_concurrency():
    running = set()

    async def judge(completion):
        running.add(completion)
        await asyncio.sleep(1000 if completion == "x" else 0)
        crowd = len(running)
        running.remove(completion)
        return crowd

    graded = Grader([RewardSettings(name=judge, timeout=0.1, concurrency=2, in_process=True)])
    *crowds, stopped = grade(graded, groups := groups_of([{"prompt": "Q"}], "abcdex"))
    assert (max(crowds), stopped) == (2, 0)
    assert failures(groups, "judge") == (0, 1)


@pytest.mark.parametrize("column", ["prompt", "task"])
@pytest.mark.parametrize("prompt", ["Q", [USER]])
def test_a_system_message_does_not_turn_text_into_chat(column, prompt):
    seen = []

    def judge(prompts, completions, **kwargs):
        seen.append((prompts, completions))
        return [1]

    rows = [{"messages": [USER], "question": "Other", column: prompt}]
    settings = DataSettings(train=rows, system="Be brief.", columns={"prompt": column})
    [group] = groups_of([{"prompt": "Q"}], "a")
    [group.example] = data.training_rows(settings, 0)
    grade(grader(judge), [group])
    reply = [{"role": "assistant", "content": "a"}]
    assert seen == [(["Q"], ["a"]) if prompt == "Q" else ([CHAT], [reply])]


@pytest.mark.parametrize("name", ["number", "exact", "cosine"])
@pytest.mark.parametrize(
    "row",
    [
        {"answer": [3, 4]},
        {"gold": ("3", None, "4", "four")},
        {"Label": np.array([3, 4])},
        {"reward_model": {"ground_truth": ["3", "4"]}},
    ],
)
def test_any_of_a_list_of_gold_answers_is_right(name, row):
    rewards = grade(grader(name), groups_of([{"prompt": "Q", **row}], ["3", "4", "5", "None"]))
    assert [reward > 0 for reward in rewards] == [True, True, False, False]


def test_text_that_looks_like_a_list_is_one_answer():
    rows = [{"prompt": "Q", "gold": gold} for gold in ("[3, 4]", ["a"], '["a"]')]
    assert grade(grader("exact"), groups_of(rows, ["3", "[3, 4]"], "a", "a")) == [0, 1, 1, 0]


@pytest.mark.parametrize("name", ["number", "exact"])
@pytest.mark.parametrize("gold", [[], [None, " "], [[3, 4]], {"target": [3]}])
def test_a_gold_answer_that_no_reply_could_equal_is_refused(name, gold):
    with pytest.raises(InputError, match=r"^row 1: .*cannot grade this row"):
        grader(name).check(data.load([{"prompt": "Q", "gold": gold}], "data.train"))


def test_splitting_a_batch_is_reported_once_with_its_cause(caplog):
    def judge(completions):
        return [1 / (len(completions) < 4)] * len(completions)

    graded = grader(judge)
    for _ in range(2):
        assert grade(graded, groups_of([{"prompt": "Q"}] * 2, "ab", "cd")) == [1] * 4
    [warning] = caplog.messages
    assert "again on its groups" in warning and "ZeroDivisionError" in warning


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (lambda response, answer: 1, "`completion`"),
        (lambda: 1, "`completion`"),
        (lambda prompts, response: [1], "`completions`"),
    ],
)
def test_a_function_that_cannot_see_the_reply_is_refused(function, fix):
    rows = [{"prompt": "Q", "answer": 1, "response": "1"}]
    with pytest.raises(InputError, match=f"never sees the model's reply.*{fix}"):
        grade(grader(function), groups_of(rows, "a"))


def test_a_function_may_see_the_reply_by_any_name_that_holds_it():
    rewards = [
        lambda messages: 1,
        lambda finish: 2,
        lambda **kwargs: [4 * len(text) for text in kwargs["completions"]],
    ]
    assert scores(*rewards, texts="a") == [7]


@pytest.mark.parametrize("others", [[], ["number"]])
def test_a_function_that_scores_nothing_gets_one_warning(others, caplog):
    def forgetful(completion):
        float(completion)

    graded = grader(forgetful, lambda completion: None if completion == "1" else 1, *others)
    for _ in range(2):
        grade(graded, groups_of([{"prompt": "Q", "answer": 1}], "12"))
    [warning] = caplog.messages
    assert "'forgetful' returned None or NaN for all 2" in warning


def test_a_missing_column_is_blamed_on_the_file_that_lacks_it(tmp_path):
    (tmp_path / "test.csv").write_text("prompt\nQ\n")
    graded = grader(lambda completion, level: level)
    graded.check(data.load([{"prompt": "Q", "level": 1}], "data.train"))
    with pytest.raises(InputError, match=r"test\.csv, line 2: .* takes 'level'"):
        graded.check(data.load(tmp_path / "test.csv", "data.eval"))
