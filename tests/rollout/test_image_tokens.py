"""Prompts with images have the tokens that the model's own processor gives."""

import asyncio
import random
from dataclasses import replace

import PIL.Image
import pytest
import torch

from covey.config import load
from covey.errors import InputError
from covey.images import Image, as_image
from covey.learning.logprobs import train_sequence
from covey.rollout.tokenization import ChatTokenizer
from covey.training import components
from covey.types import Example, Sampling
from tests import tiny_vision
from tests.envs import playing
from tests.rollout.seeing import Says, chat_for, expected, parts, placeholders, user

PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
CASES = [(family, {}) for family in tiny_vision.FAMILIES]
CASES += [("smolvlm", {"do_image_splitting": False}), ("gemma3", PAN)]
WIDE, TALL = as_image(tiny_vision.picture(0, (40, 14))), as_image(tiny_vision.picture(1, (20, 30)))
TEXT_ONLY = "{{ bos_token }}{% for m in messages %}{{ 'T' + m.content }}<turn>{% endfor %}"


def row(*messages, **fields):
    return Example("1", list(messages), source="rows.jsonl, line 1", **fields)


@pytest.mark.parametrize(("family", "options"), CASES)
def test_tokens_equal_the_processors_and_spans_reach_the_learner(family, options):
    chat = chat_for(family, options)
    messages = [user(WIDE, "first\n", TALL), {"role": "assistant", "content": "a"}, user("b", WIDE)]
    tokens = expected(chat, messages)
    sampler = Says(chat, "ok" + chat.source.tokenizer.image_token)
    generator = components.single_turn_generator(load({"model": "m"}), chat, 1, 1.0)
    [group] = asyncio.run(generator.generate(sampler, [row(*messages)], 0, (0,)))
    [request], [episode] = sampler.requests, group.episodes
    assert list(request.prompt) == tokens
    assert request.images == episode.images == train_sequence(episode, Sampling()).images
    assert [span.image for span in episode.images] == [WIDE, TALL, WIDE]
    for span in episode.images:
        alone = expected(chat, [user(span.image)])
        first, *_, last = placeholders(chat, alone)
        assert tokens[span.start : span.end] == alone[first : last + 1]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"size": {"longest_edge": 64}}),
        ("smolvlm", {"size": {"longest_edge": 37}}),
        ("smolvlm", {"do_resize": False}),
        ("qwen2_5_vl", {}),
        ("gemma3", {}),
    ],
)
def test_arithmetic_agrees_with_the_processor_at_any_size(family, options):
    chat, rng = chat_for(family, options), random.Random(0)
    sizes = [(rng.randint(1, 99), rng.randint(1, 99)) for _ in range(40)]
    for size in [(1, 1), (5, 3), (3, 5), (64, 17), (16, 16), *sizes]:
        messages = [user(as_image(PIL.Image.new("RGB", size)), "Q")]
        assert list(chat.prompts([row(*messages)])[0]) == expected(chat, messages), size


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"])
def test_measuring_reads_and_prepares_no_image(family, monkeypatch, tmp_path):
    chat = chat_for(family)
    monkeypatch.setattr(type(chat.source.processor.image_processor), "preprocess", None)
    rows = [row(user(Image(f"{n:064x}", (20 + n, 30), tmp_path / "gone"), "Q")) for n in range(30)]
    fitted = chat.fit(rows, "data.train")
    assert fitted.longest == max(map(len, chat.prompts(rows))) > 6


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_cutting_drops_text_and_keeps_each_image_whole(family):
    messages = [user("abcdef", WIDE, "ghijkl", TALL, "mnopqr")]
    [whole] = chat_for(family).prompts([row(*messages)])
    letters = chat_for(family).source.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqr"))
    for dropped in (1, 8, 11):
        chat = chat_for(family, max_prompt_tokens=len(whole) - dropped, overlong="cut")
        assert chat.fit([row(*messages)], "data.train").cut == 1
        [cut] = chat.prompts([row(*messages)])
        left = [token for token in whole if token in cut]
        assert len(cut) == chat.limit and letters[0] not in cut and letters[-1] in cut
        special = chat.source.special_tokens
        assert [t for t in left if t in special] == [t for t in whole if t in special]
        for span, before in zip(
            chat.spans(cut, messages), chat.spans(whole, messages), strict=True
        ):
            assert cut[span.start - 1 : span.end + 1] == whole[before.start - 1 : before.end + 1]
    chat = chat_for(family, max_prompt_tokens=10, overlong="cut")
    with pytest.raises(InputError, match=r"line 1: .*an image is never cut"):
        chat.fit([row(*messages)], "data.train")


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_a_rows_text_becomes_no_image_or_control_token(family):
    chat = chat_for(family)
    special = chat.source.special_tokens
    text = "".join(special.values())
    [plain] = chat.prompts([row(user("x", WIDE, "x", "x"))])
    marker = chat.source.processor.image_token
    [forged] = chat.prompts([row(user(text, WIDE, marker[:4], marker[4:]))])
    assert [t for t in forged if t in special] == [t for t in plain if t in special]
    assert chat.source.decode(forged).replace("\n", "").endswith(marker)


def test_a_row_with_an_image_still_writes_the_markup_of_reasoning():
    chat = chat_for("qwen3_vl", added=("<think>",))
    messages = [user(WIDE, "Use <think>")]
    [prompt] = chat.prompts([row(*messages)])
    assert list(prompt) == expected(chat, messages)
    assert chat.source.tokenizer.convert_tokens_to_ids("<think>") in prompt


def test_a_template_that_takes_only_parts_gets_them_for_every_message():
    template = (
        "{{ bos_token }}{% for m in messages %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' if p.type == 'image' }}"
        "{% endfor %}<turn>{% endfor %}"
    )
    chat = chat_for("smolvlm", chat_template=template)
    [prompt] = chat.prompts([row({"role": "system", "content": "S"}, user(WIDE, "Q"))])
    assert list(prompt) == expected(chat, [user("S"), user(WIDE, "Q")])


def test_the_processors_template_is_used_if_the_tokenizers_is_only_for_text():
    source = chat_for("qwen2_5_vl").source
    tokenizer = tiny_vision.tokenizer("qwen2_5_vl")
    tokenizer.chat_template = TEXT_ONLY
    chat = ChatTokenizer(replace(source, tokenizer=tokenizer), load({"model": "m"}).data)
    messages = [user(WIDE, "Q")]
    assert list(chat.prompts([row(*messages)])[0]) == expected(chat, messages)
    assert chat.source.decode(chat.prompts([row(user("Q"))])[0]) == "TQ"


def test_a_given_template_for_text_and_no_template_get_the_images_markup():
    messages = [user(WIDE, "Q")]
    begin, *middle, end = expected(chat := chat_for("qwen2_5_vl"), messages)
    [prompt] = chat_for("qwen2_5_vl", chat_template=TEXT_ONLY).prompts([row(*messages)])
    assert list(prompt) == [begin, *chat.encode(["T"])[0], *middle, end]
    assert list(chat_for("qwen2_5_vl", chat=False).prompts([row(*messages)])[0]) == middle


def test_no_think_follows_the_last_part():
    chat = chat_for("smolvlm", thinking=False)
    [prompt] = chat.prompts([row(user("Q", WIDE))])
    assert list(prompt) == expected(chat, [user("Q", WIDE, " /no_think")])


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_a_reference_response_follows_the_images(family):
    chat = chat_for(family)
    example = row(user(WIDE, "Q"), response="A")
    generator = components.single_turn_generator(load({"model": "m"}), chat, 1, 1.0)
    episode = asyncio.run(generator.reference(example, 0))
    answered = [*example.messages, {"role": "assistant", "content": "A"}]
    assert episode.tokens == [*expected(chat, answered), chat.source.tokenizer.eos_token_id]
    assert chat.source.decode(episode.completion_ids) == "A"
    [span] = episode.images
    assert placeholders(chat, episode.tokens)[0] == span.start and span.image == WIDE
    assert not torch.tensor(episode.mask[: span.end]).any()


def test_what_cannot_be_shown_is_refused_with_its_row():
    def refused(chat, *messages):
        with pytest.raises(InputError, match=r"^rows.jsonl, line 1: ") as caught:
            chat.fit([row(*messages)], "data.train")
        return str(caught.value)

    text_model = ChatTokenizer(playing.source(), load({"model": "m"}).data)
    assert "bytes has no vision tower" in refused(text_model, user(WIDE, "Q"))
    thin = as_image(PIL.Image.new("RGB", (300, 1)))
    assert "fails on an image of 300x1" in refused(chat_for("qwen2_5_vl"), user(thin))
    last_only = "{{ messages[-1].content }}"
    dropping = chat_for("smolvlm", chat_template=last_only)
    assert "0 times for 1 images" in refused(dropping, user(WIDE), user("Q"))
    drawn = {"role": "assistant", "content": parts(WIDE)}
    assert "assistant's has an image" in refused(chat_for("smolvlm"), user("Q"), drawn, user("Q"))
