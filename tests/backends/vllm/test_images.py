"""Images through vLLM: one contract for the stand-in and for a real server.

COVEY_VLLM_PYTHON is an interpreter that has vLLM, as in `test_sampler.py`.
"""

import asyncio
import io
import json
import shlex
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import PIL.Image
import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoModelForMultimodalLM

from covey import backends
from covey.backends.spec import BackendSpec
from covey.backends.vllm import images
from covey.backends.vllm.teacher import VllmTeacher
from covey.config.settings import Settings
from covey.errors import InputError, RunError
from covey.images import ImageSpan, as_image
from covey.models.source import inspect_model
from covey.types import Request, Sampling, Weights
from tests import tiny_vision
from tests.backends.vllm.stand_in import StandIn
from tests.backends.vllm.test_sampler import ALL_FLAGS, PYTHON, REAL, SWITCHES, launched
from tests.backends.vllm.with_images import WithImages
from tests.engines import plain_logprobs, sample, trace
from tests.rollout.seeing import chat_for, expected, user

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64}
WHOLE = {"do_image_splitting": False}
WIDE, TALL = as_image(tiny_vision.picture(0, (32, 16))), as_image(tiny_vision.picture(1, (16, 32)))


@contextmanager
def serving_vllm(kind, folder, logs, options):
    if kind == "stand-in":
        with StandIn(folder, mm_processor_kwargs=options) as server:
            yield server.url
        return
    if not PYTHON:
        pytest.skip("it starts a server of its own")
    flags = f"--enable-scale-out --mm-processor-kwargs {shlex.quote(json.dumps(options))}"
    with launched(folder, logs, f"{ALL_FLAGS} {flags}", **SWITCHES) as url:
        yield url


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("smolvlm"), **SIZES)


@pytest.fixture(scope="module", params=[pytest.param("stand-in", marks=pytest.mark.backends), REAL])
def served(request, folder, tmp_path_factory):
    with serving_vllm(request.param, folder, tmp_path_factory.mktemp("logs"), WHOLE) as url:
        source = replace(inspect_model(folder), processor_options=WHOLE)
        plain = AutoModelForMultimodalLM.from_pretrained(folder)
        yield SimpleNamespace(url=url, source=source, plain=plain)


@contextmanager
def started(url, source, out, first_image=WIDE):
    remote = {"backend": "vllm", "urls": [url]}
    settings = Settings(model=source.name, out=str(out), sampler=remote, lora={"rank": 4})
    spec = BackendSpec(settings, source, 128, [Sampling()], 32, first_image=first_image)
    with ExitStack() as resources:
        sampler = backends.start_sampler(spec, resources)
        sampler.load(Weights(0, {}))
        yield sampler


def prompt_of(served, *parts):
    """The processor's tokens for texts and images, their spans, and the plain model with them."""
    shown = [part for part in parts if not isinstance(part, str)]
    opened = [part if isinstance(part, str) else part.open() for part in parts]
    tokens = tiny_vision.plain_inputs("smolvlm", opened, **WHOLE)["input_ids"][0].tolist()
    places = [at for at, token in enumerate(tokens) if token == served.plain.config.image_token_id]
    spans = tuple(
        ImageSpan(image, at, at + 4) for image, at in zip(shown, places[::4], strict=True)
    )
    processor = tiny_vision.processor("smolvlm", **WHOLE)
    return tuple(tokens), spans, WithImages(served.plain, processor, [i.open() for i in shown])


def close(found, expected):
    torch.testing.assert_close(found, expected.detach(), atol=1e-3, rtol=0)


def turned_photograph():
    exif = PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 6
    tiny_vision.picture(2).convert("CMYK").save(file := io.BytesIO(), "JPEG", exif=exif)
    return as_image(file.getvalue())


@pytest.mark.parametrize(
    "parts",
    [("a", WIDE, "b?"), ("a", TALL, "b?"), (WIDE, TALL, "and", turned_photograph(), "?")],
    ids=["one", "another under the same tokens", "several"],
)
def test_ids_heads_and_scores_are_plain_transformers(served, tmp_path, parts):
    prompt, spans, plain = prompt_of(served, *parts)
    asked = Request(prompt, 0, 6, 0, Sampling(1.5), top_logprobs=3, images=spans)
    with started(served.url, served.source, tmp_path) as sampler, ExitStack() as resources:
        for done in sample(sampler, [replace(asked, seed=seed) for seed in range(2)]):
            own = trace(prompt, done.tokens)
            heated = plain_logprobs(plain, own.tokens, own.mask, 1.5)
            close(done.logprobs, heated.gather(1, own.targets)[:, 0])
            close(done.head.logprobs, heated.topk(3).values)
            close(done.head.logprobs, heated.gather(1, done.head.ids))
        assert (done.head.ids != own.targets).all(1).any()
        scores = plain_logprobs(plain, own.tokens, own.mask).gather(1, own.targets)[:, 0]
        for scorer in (sampler, VllmTeacher([served.url], served.source, 600, resources)):
            close(asyncio.run(scorer.score(own.tokens, own.mask, 1.0, spans)), scores)


def test_a_sampled_marker_does_not_take_a_later_images_place(served, tmp_path):
    prompt, spans, plain = prompt_of(served, WIDE, " ", TALL, "?")
    space = served.source.tokenizer.encode(" ")[0]
    stray = tuple(served.plain.config.image_token_id if t == space else t for t in prompt)
    with started(served.url, served.source, tmp_path) as sampler:
        [done] = sample(sampler, [Request(stray, 0, 4, 0, images=spans)])
    own = trace(prompt, done.tokens)
    close(done.logprobs, plain_logprobs(plain, own.tokens, own.mask).gather(1, own.targets)[:, 0])


def test_other_options_than_the_servers_are_named_at_start_up(served, tmp_path):
    source = replace(served.source, processor_options={"do_image_splitting": True})
    named = """--mm-processor-kwargs '{"do_image_splitting": true}': it does not"""
    with pytest.raises(InputError, match=named), started(served.url, source, tmp_path):
        pass


def test_a_server_without_the_route_is_named_at_start_up_or_at_an_observation(folder, tmp_path):
    source = inspect_model(folder)
    prompt, span = images.probe_prompt(WIDE, [5], source)
    with StandIn(folder, scale_out=False, max_logprobs=32) as server:
        named = r"(?s)--max-logprobs 33: .*--enable-scale-out: "
        with pytest.raises(InputError, match=named), started(server.url, source, tmp_path):
            pass
        with (
            started(server.url, source, tmp_path, first_image=None) as sampler,
            pytest.raises(RunError, match="--enable-scale-out"),
        ):
            sample(sampler, [Request(tuple(prompt), 0, 2, 0, images=(span,))])


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in tiny_vision.FAMILIES]
    + [("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8})],
)
def test_the_server_gets_the_chat_templates_tokens_with_one_marker_for_an_image(family, options):
    chat = chat_for(family, options)
    messages = [user("one\n", WIDE, TALL, "\nand", WIDE)]
    tokens, tokenizer = expected(chat, messages), chat.source.tokenizer
    written = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert images._with_markers(tokens, chat.spans(tokens, messages), chat.source) == written


def test_newlines_that_share_a_token_with_an_images_are_kept(tmp_path):
    source = inspect_model(tiny_vision.save(tmp_path, "gemma3"))
    tokenizer = source.tokenizer
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in (2, 3, 4)])
    text = "a\n<start_of_image><start_of_image>\nb"
    [tokens] = source.processor(text=[text], images=[[WIDE.open(), TALL.open()]])["input_ids"]
    assert {"\n" * 3, "\n" * 4} <= set(tokenizer.convert_ids_to_tokens(tokens))
    places = [at for at, token in enumerate(tokens) if token == source.config.image_token_id]
    spans = [ImageSpan(WIDE, places[0], places[0] + 4), ImageSpan(TALL, places[4], places[4] + 4)]
    assert images._with_markers(tokens, spans, source) == tokenizer.encode(text)
