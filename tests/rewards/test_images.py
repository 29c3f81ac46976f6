"""Rewards on prompts with images."""

import base64
import io

import PIL.Image
import pytest

from covey.images import as_image
from covey.types import Turn
from tests import tiny
from tests.rewards.grading import grade, grader_of, groups_of
from tests.rewards.test_judge import completion
from tests.rewards.test_model import classifier, plain
from tests.stand_in import serving


def grey(level):
    return PIL.Image.new("L", (3, 2), level)


@pytest.fixture
def groups(tmp_path):
    grey(1).save(tmp_path / "a.png")
    rows = [{"prompt": "why", "images": [tmp_path / "a.png", grey(20)]}]
    rows += [{"prompt": "why", "image": grey(3)}, {"prompt": "why"}]
    return groups_of(rows, ["a", "b"], ["c"], ["d"])


def one(completion, prompt, images):
    assert prompt == "why"
    assert all(isinstance(image, PIL.Image.Image) for image in images)
    total = sum(image.getpixel((0, 0))[0] for image in images)
    for image in images:
        image.putpixel((0, 0), (99, 99, 99))  # No other call may see this.
    return total


def batch(completions, prompts, **columns):
    return [
        one("", *each) for each in zip(prompts, [i or [] for i in columns["images"]], strict=True)
    ]


def verl(solution_str, ground_truth=None, images=()):
    return one("", "why", images)


@pytest.mark.parametrize(
    ("reward", "in_process"), [(one, False), (one, True), (batch, True), (verl, True)]
)
def test_a_reward_gets_pil_images(groups, reward, in_process):
    with grader_of(reward, in_process=in_process) as grader:
        assert grade(grader, groups) == [21, 21, 3, 0]


def test_an_episodes_images_include_its_observations(groups):
    [episode], example = groups[1].episodes, groups[1].example
    seen = {"role": "user", "content": [{"type": "image", "image": as_image(grey(40))}]}
    reply = {"role": "assistant", "content": "c"}
    episode.messages, episode.turns = [*example.messages, reply, seen, reply], [Turn(1, 0)] * 2
    assert grade(grader_of(one, in_process=True), groups[1:2]) == [43]


@pytest.mark.parametrize(
    ("branches", "expected"),
    [
        ([[1], [2], [4]], [4, 1, 2]),
        ([[9, 1], [9, 9, 2], [9]], [9, 1, 9, 2]),
        ([[], [], []], []),
    ],
)
def test_an_agents_images_are_those_that_it_sent(groups, branches, expected):
    def levels(completion, images):
        return float([image.getpixel((0, 0))[0] for image in images] == expected)

    def conversation(levels):
        parts = [{"type": "image", "image": as_image(grey(level))} for level in levels]
        return [{"role": "user", "content": parts or "why"}, {"role": "assistant", "content": "a"}]

    for episode in groups[0].episodes:
        episode.branch_messages, episode.branch_order = [*map(conversation, branches)], [2, 0, 1]
        episode.messages, episode.turns = episode.branch_messages[1], [Turn(1, 0)] * 3
    assert grade(grader_of(levels, in_process=True), groups[:1]) == [1, 1]


def test_a_mask_reaches_a_reward_with_its_own_labels():
    def label(completion, mask):
        return mask.getpixel((0, 0))

    mask = PIL.Image.new("P", (2, 2), 7)
    mask.putpalette([200] * 24)
    mask.save(file := io.BytesIO(), "PNG")
    cells = (mask, {"bytes": file.getvalue(), "path": None})
    groups = groups_of(
        [{"prompt": "Q", "image": grey(1), "mask": cell} for cell in cells], "a", "b"
    )
    assert grade(grader_of(label, in_process=True), groups) == [7, 7]


@pytest.mark.parametrize(("show", "expected"), [(True, [0.2, 0.2, 0.3, 0]), (False, [0] * 4)])
def test_the_judge_is_shown_the_images(groups, show, expected):
    def answer(request):
        content = request.json()["messages"][1]["content"]
        text, level = content if isinstance(content, str) else content[-1]["text"], 0
        if isinstance(content, list):
            assert content[-3]["text"].rstrip(":") in text
            file = base64.b64decode(content[-2]["image_url"]["url"].partition(",")[2])
            level = PIL.Image.open(io.BytesIO(file)).getpixel((0, 0))[0]
        return completion(f"{text.splitlines()[-1].partition(':')[0]}: {str(level)[0]}")

    with serving(answer) as url:
        options = {"url": url, "model": "wise", "rubric": "Right?", "show_images": show}
        assert grade(grader_of("judge", options=options, in_process=True), groups) == expected


def test_a_reward_model_reads_the_text_and_says_so(groups, caplog):
    model = classifier()
    expected = [plain(model, f"why<turn>{text}<turn>") for text in "abcd"]
    grader = grader_of(model, options={"tokenizer": tiny.tokenizer()})
    assert grade(grader, groups) == pytest.approx(expected, abs=1e-6)
    assert "not their images" in caplog.text
