"""Teachers score an episode with its images, or refuse it."""

import asyncio
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMultimodalLM

from covey.config import load
from covey.errors import InputError
from covey.images import as_image
from covey.rollout.teachers import TeacherModel
from covey.rollout.tokenization import ChatTokenizer
from covey.training import components
from covey.training.teachers import TeacherPool
from covey.types import Example
from tests import seeing, tiny, tiny_vision
from tests.backends.vllm.stand_in import StandIn
from tests.rollout.seeing import Says, user

FAMILY = "qwen2_5_vl"
FIRST, LATER = tiny_vision.picture(0), tiny_vision.picture(1, (9, 30))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("vision"), FAMILY)


def taught(folder, teacher, row, **more):
    """A row's teachers, and its group, in which the policy says `ab` at each turn."""
    entry = {"url" if "://" in teacher else "model": teacher}
    settings = load({"model": folder, "dtype": "float32", "teachers": [entry], **more})
    source = components.model_source(settings)
    chat = ChatTokenizer(source, settings.data)
    generator = components.episode_generator(settings, chat, 1, 1.0)
    teachers = TeacherPool(settings, source).teachers(settings, generator, [row], {}, 128)
    return teachers, asyncio.run(generator.generate(Says(chat, "ab"), [row], 0, (0,)))


def show_later(completion, turn):
    image = {"type": "image", "image": as_image(LATER)}
    return {"role": "user", "content": [image]} if turn == 1 else None


def plain(folder, *pieces):
    """What `transformers` gives the replies, each `ab` and the end token, after these pieces."""
    model = AutoModelForMultimodalLM.from_pretrained(folder, attn_implementation="eager")
    reply = tiny_vision.tokenizer(FAMILY)("ab</s>").input_ids
    found, prompt = [], seeing.Prompt(FAMILY)
    for piece in pieces:
        prompt = prompt.add(*piece)
        found.append(seeing.plain_logprobs(model, FAMILY, prompt.trace(reply)).detach())
        prompt = prompt.add(reply)
    return torch.cat(found)


@pytest.mark.parametrize("hint", [None, "a hint"])
def test_a_teacher_sees_every_image_and_a_hint_replaces_only_text(folder, hint):
    row = Example("1", [user(as_image(FIRST), "Q")], columns={"teacher_prompt": hint})
    teachers, groups = taught(folder, folder, row, env=show_later)
    with ExitStack() as resources:
        teachers.open(resources)
        asyncio.run(teachers.score(groups, None))
    [episode] = groups[0].episodes
    pieces = ["<s>", FIRST, f"{hint or 'Q'}<turn>"], ["<turn>", LATER, "<turn>"]
    torch.testing.assert_close(episode.teacher_logprobs, plain(folder, *pieces), atol=1e-4, rtol=0)


def test_a_teachers_context_never_ends_inside_an_image(folder):
    class Recorder:
        async def score(self, tokens, mask, temperature, images):
            self.asked = len(tokens), images
            return torch.zeros(sum(mask))

    teachers, groups = taught(folder, folder, Example("1", [user("Q")]), env=show_later)
    [episode] = groups[0].episodes
    [span] = episode.images
    teachers.members[0].model = TeacherModel(recorder := Recorder(), 1000, span.start + 2)
    asyncio.run(teachers.score(groups, None))
    assert recorder.asked == (span.start, ())
    assert episode.teacher_logprobs.isnan().tolist() == [False] * 3 + [True] * 3


def test_a_teacher_for_text_is_refused_at_start_up_or_else_at_the_first_image(folder, tmp_path):
    text = tiny.save(tmp_path / "text")
    tiny_vision.tokenizer(FAMILY).save_pretrained(text)
    with pytest.raises(InputError, match=r"teachers\[0\]: .*text has no vision tower"):
        taught(folder, str(text), Example("1", [user(as_image(FIRST), "Q")]))
    teachers, groups = taught(folder, str(text), Example("1", [user("Q")]), env=show_later)
    teachers.members[0].model = TeacherModel("policy", 1000, None)
    with pytest.raises(InputError, match="text has no vision tower"):
        asyncio.run(teachers.score(groups, None))


def test_a_teacher_with_other_placeholders_is_refused_until_the_options_agree(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    file = Path(other, "preprocessor_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 100}))
    row = Example("1", [user(as_image(FIRST), "Q")])
    with pytest.raises(InputError, match="gives an image of 24x16 pixels other tokens"):
        taught(folder, str(other), row)
    taught(folder, str(other), row, processor={"max_pixels": 150})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, None),
        ({"scale_out": False}, "takes no images"),
        ({"mm_processor_kwargs": {"max_pixels": 100}}, "other tokens"),
    ],
)
def test_a_server_scores_with_the_images_or_is_refused_when_it_is_opened(folder, flags, cause):
    with StandIn(folder, **flags) as server, ExitStack() as resources:
        teachers, groups = taught(folder, server.url, Example("1", [user(as_image(FIRST), "Q")]))
        if cause:
            with pytest.raises(InputError, match=cause):
                teachers.open(resources)
            return
        teachers.open(resources)
        asyncio.run(teachers.score(groups, None))
    scores, expected = (
        groups[0].episodes[0].teacher_logprobs,
        plain(folder, ["<s>", FIRST, "Q<turn>"]),
    )
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
