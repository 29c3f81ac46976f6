import pytest

from covey.config import load
from covey.errors import InputError

TEXTS = {
    "toml": """\
model = "café"
out = "007"
rewards = ["number", { name = "my.py:f", weight = 0.2 }]

[data]
shuffle = false

[optimizer]
lr = 1e-5
""",
    "yaml": """\
model: café
out: 007
rewards:
  - number
  - {name: "my.py:f", weight: .2}
data:
  shuffle: no
lora:  # nothing yet
optimizer.lr: 1e-5
""",
    "json": """\
{"model": "café", "out": "007",
\t"rewards": ["number", {"name": "my.py:f", "weight": 0.2}],
\t"data": {"shuffle": false}, "optimizer": {"lr": 1e-5}}
""",
}
SAVED = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "no-break spaces": lambda text: (
        text.replace("\n  ", "\n\xa0\xa0")
        .replace("out = ", "out\xa0=\xa0")
        .replace("out: ", "out:\xa0")
        .encode()
    ),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("language", TEXTS)
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, language, saved):
    path = tmp_path / f"run.{language}"
    path.write_bytes(SAVED[saved](TEXTS[language]))
    expected = {
        "model": "café",
        "out": "007",
        "rewards": [{"name": "number"}, {"name": "my.py:f", "weight": 0.2}],
        "data": {"shuffle": False},
        "optimizer": {"lr": 1e-5},
    }
    assert load(path).model_dump() == load(expected).model_dump()


def test_the_folder_is_named_after_the_file(tmp_path):
    (tmp_path / "sums.yml").write_text("model: m")
    assert load(tmp_path / "sums.yml").out == "runs/sums"


def test_yaml_anchors_and_rows_as_typed(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: m\n"
        "rewards: [&first {name: a, weight: 2}, {<<: *first, name: b}]\n"
        "data: {train: [{prompt: 'x', answer: 007}]}\n"
    )
    settings = load(tmp_path / "a.yaml")
    assert [(reward.name, reward.weight) for reward in settings.rewards] == [("a", 2), ("b", 2)]
    assert settings.data.train == [{"prompt": "x", "answer": "007"}]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.toml", 'model = "m"\n[lora]\nrank = 1\nlr = 2', "line 4: unknown setting 'lora.lr'"),
        ("a.toml", 'model = "m"\n\nsteps = true', "line 3: steps must be a whole number"),
        ("a.toml", 'model = "m"\nlora.rank = "x"', "line 2: lora.rank must be a whole number"),
        (
            "a.toml",
            'model = "m"\n[[rewards]]\nname = "a"\n[[rewards]]\nname = "b"\nweight = "x"',
            "line 6: rewards[1].weight must be a number",
        ),
        ("a.toml", "steps = 1\nsteps = 2\n", "line 2: not valid TOML. This key is set twice"),
        ("a.toml", "model = owner/name\n", "line 1: not valid TOML. Invalid value. Text needs"),
        ("a.toml", 'model = "C:\\models"\n', "'single quotes'"),
        ("a.toml", "```toml\nsteps = 1\n```", "Remove the Markdown fence"),
        ("a.yaml", "model: m\nlora:\n  rank: 1\n  rank: 2", "line 4: lora.rank is set twice"),
        ("a.yaml", "model: m\nlora: {rank: 1}\nlora.rank: 2", "line 3: lora.rank is set twice"),
        ("a.yaml", "model: m\nlora:\n  rnk: 1", "line 3: unknown setting 'lora.rnk'"),
        ("a.yaml", "model: m\nsteps: yes", "line 2: steps must be a whole number, not true"),
        ("a.yaml", "lora:\n\trank: 1", "line 2: not valid YAML. Indent with spaces"),
        ("a.yaml", "- model", "must hold keys and their values"),
        ("a.json", '{"steps": 1,\n"steps": 2}', "a.json: steps is set twice"),
        ("a.json", '{"model": "m",\n"seed": []}', "a.json: seed must be a whole number"),
        ("a.json", '{"model": "m",}', "line 1: not valid JSON. Remove the comma"),
        ("a.json", "\n", "the file is empty"),
        ("a.ini", "model = m", "must end in .toml"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError) as caught:
        load(tmp_path / name)
    assert str(caught.value).startswith(str(tmp_path / name))
    assert expected in str(caught.value)
