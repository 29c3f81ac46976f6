"""Gemma 3's two-way attention within an image, through the sampler, the learner and the probe."""

import json
from pathlib import Path

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3

import covey
from covey.images import ImageSpan, as_image
from covey.models.fast.decoding import FastDecoding
from tests import engines, seeing, tiny_vision
from tests.engines import sample, spy
from tests.models.test_vision import assert_later_turns_are_plain, limit_cache
from tests.seeing import Prompt, assert_sampled_as_plain, assert_step_is_plain
from tests.tiny_vision import picture

FAMILY = "gemma3"
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}


@pytest.fixture
def folder(tmp_path):
    return tiny_vision.save(tmp_path, FAMILY)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("plain", marks=pytest.mark.backends)])
def test_a_window_smaller_than_an_image_hides_only_earlier_tokens(folder, monkeypatch, kernels):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    config = json.loads((file := Path(folder, "config.json")).read_text())
    config["text_config"]["sliding_window"] = 2
    file.write_text(json.dumps(config))
    limit_cache(monkeypatch, pages=5, prefill_tokens=3)
    built = engines.build(folder, images=True)
    assert_step_is_plain(folder, FAMILY, built)
    assert_later_turns_are_plain(folder, FAMILY, built, monkeypatch)


def test_an_image_shares_a_pass_with_another_sequences_decode_step(folder, monkeypatch):
    limit_cache(monkeypatch, running=2)
    built, passes = engines.build(folder), spy(monkeypatch, FastDecoding, "_extend")
    first = Prompt(FAMILY).add("see")
    later = first.add(" this:", picture(0), "?")
    requests = [first.request(0, 9), first.request(1, 2), later.request(2, 3, shared_prefix_len=3)]
    completion = sample(built.sampler, requests)[-1]
    assert [len(stepping) for (_, stepping), _ in passes] == [1]
    assert_sampled_as_plain(seeing.plain_twin(folder, built)[0], later, completion)


def test_each_crop_of_an_image_attends_within_itself(folder, monkeypatch):
    limit_cache(monkeypatch, prefill_tokens=5)
    built, wide = engines.build(folder, processor=CROPS, images=True), picture(0, (48, 16))
    inputs = tiny_vision.processor(FAMILY)(
        text="see <start_of_image>?", images=[wide], return_tensors="pt", **CROPS
    )
    places = inputs.token_type_ids[0].nonzero()[:, 0].tolist()
    assert len(places) == 4 * 4
    span = ImageSpan(as_image(wide), places[0], places[-1] + 1)
    prompt = Prompt(FAMILY, tuple(inputs.input_ids[0].tolist()), (span,))
    expected = seeing.plain_twin(folder, built)[0](**inputs).logits[0, -1].log_softmax(-1)
    requests = [prompt.request(0, 1, shared_prefix_len=shared) for shared in (0, 2)]
    for completion in sample(built.sampler, requests):
        [scores] = built.learner.logprobs([prompt.trace(completion.tokens)])
        for found in (completion.logprobs, scores.logprobs[0]):
            torch.testing.assert_close(found, expected[completion.tokens], atol=1e-4, rtol=0)


def _causal_global_layers(masks):
    return masks | {"full_attention": masks["full_attention"].tril()}


def _unmasked_global_layers(masks):
    return masks | {"full_attention": None}


def _images_pass_the_window(masks):
    within_images = masks["full_attention"] & masks["full_attention"].mT
    earlier = masks["sliding_attention"].triu(-1)
    return masks | {"sliding_attention": earlier | within_images}


@pytest.mark.parametrize(
    "change", [_causal_global_layers, _unmasked_global_layers, _images_pass_the_window]
)
def test_another_kind_of_two_way_mask_is_refused(folder, monkeypatch, change):
    original = modeling_gemma3.create_masks_for_vision_model
    monkeypatch.setattr(
        modeling_gemma3, "create_masks_for_vision_model", lambda **given: change(original(**given))
    )
    with pytest.raises(covey.InputError, match="attend to later ones"):
        engines.build(folder, dtype="bfloat16", images=True)
