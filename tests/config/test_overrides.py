from operator import attrgetter

import pytest

from covey.config import load


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.lr", "3e-4", 3e-4),
        ("optimizer.lr", ".5", 0.5),
        ("seed", "007", 7),
        ("seed", "-1", -1),
        ("steps", "1_000", 1000),
        ("out", "007", "007"),
        ("out", "true", "true"),
        ("out", "runs/lr=1e-4,a", "runs/lr=1e-4,a"),
        ("out", '"a b"', "a b"),
        ("data.train", "2024", "2024"),
        ("data.train", "[ab]*.jsonl", "[ab]*.jsonl"),
        ("data.train", "owner/name:main:train", "owner/name:main:train"),
        ("data.eval", "null", None),
        ("data.eval", "None", None),
        ("data.shuffle", "False", False),
        ("data.chat", "false", False),
        ("data.chat", "auto", "auto"),
        ("data.chat_template", "{{ messages[0].content }}", "{{ messages[0].content }}"),
        (
            "data.template",
            r"{context}\n\nnew: {prompt}\nuse it",
            "{context}\n\nnew: {prompt}\nuse it",
        ),
        ("data.system", r"\nabla \neq \nu_1 \times \\n", r"\nabla \neq \nu_1 \times \\n"),
        ("data.system", r"\boxed{}\nAnswer", "\\boxed{}\nAnswer"),
        ("data.system", r"'print(\n)'", r"print(\n)"),
        ("eval.limit", "none", None),
        ("algorithm.weight", "none", "none"),
        ("algorithm.scale", "none", "none"),
        ("rollout.stop", "</answer>", ["</answer>"]),
        ("rollout.stop", "Well, then ", ["Well, then "]),
        ("rollout.stop", "7", ["7"]),
        ("rollout.stop", r"\boxed", [r"\boxed"]),
        ("rollout.stop", r'"\n"', ["\n"]),
        ("rollout.stop", r'["\n", "[END]", 7, a b]', ["\n", "[END]", "7", "a b"]),
        ("rollout.stop", "[]", []),
        ("lora.targets", "all-linear", "all-linear"),
        ("lora.targets", "q_proj", ["q_proj"]),
        ("lora.targets", "q_proj,v_proj", ["q_proj", "v_proj"]),
        ("optimizer.betas", "[0.9, 0.95]", (0.9, 0.95)),
        ("optimizer.betas", "0.9,0.95", (0.9, 0.95)),
    ],
)
def test_a_value_takes_the_type_of_its_setting(key, text, expected):
    value = attrgetter(key)(load("arithmetic", [f"{key}={text}"]))
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    "text",
    [
        '["number", {name="my.py:f", weight=0.2}]',
        '["number",{"name":"my.py:f","weight":0.2}]',
        "[number,{name=my.py:f,weight=0.2}]",
        "[number, {name: my.py:f, weight: 2e-1},]",
        "['number', {'name': 'my.py:f', 'weight': .2}]",
        "number,{name=my.py:f,weight=0.2}",
    ],
)
def test_rewards_read_the_same_in_any_notation(text):
    rewards = load("gsm8k", [f"rewards={text}"]).rewards
    assert [(reward.name, reward.weight) for reward in rewards] == [("number", 1), ("my.py:f", 0.2)]


def test_a_list_is_replaced_and_a_table_merged_and_the_last_value_counts():
    settings = load("arithmetic", ["rewards=my.py:f", "lora={alpha=4}", "seed=1", "seed=2"])
    assert [reward.name for reward in settings.rewards] == ["my.py:f"]
    assert (settings.lora.rank, settings.lora.alpha) == (load("arithmetic").lora.rank, 4)
    assert settings.seed == 2
