"""Images on the GPU give what plain `transformers` gives on the CPU."""

from collections import Counter

import pytest
import torch

from covey.kernels.cuda_graphs import CudaGraphs
from tests import seeing
from tests.engines import sample, spy
from tests.gpu.test_engine import build
from tests.models import test_vision
from tests.models.test_vision import assert_later_turns_are_plain, limit_cache
from tests.seeing import FAMILIES, Prompt, assert_step_is_plain
from tests.tiny_vision import picture

pytestmark = [pytest.mark.backends, pytest.mark.usefixtures("gpu")]

saved = test_vision.saved


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("bfloat16", 0.06)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_equals_plain_autograd(saved, family, dtype, error):
    built = build(saved(family), dtype=dtype, images=True)
    assert_step_is_plain(saved(family), family, built, error=error)
    assert built.engine.describe()["kernels"] == "Triton"


@pytest.mark.parametrize(
    ("family", "dtype", "error"),
    [("qwen3_vl", "float32", 1e-4), ("qwen3_5", "float32", 1e-4), ("gemma3", "bfloat16", 0.06)],
)
def test_later_turns_bring_images(saved, monkeypatch, family, dtype, error):
    """The tower loads at the first image. In bfloat16, Gemma 3 takes FlashAttention."""
    limit_cache(monkeypatch, pages=5, prefill_tokens=7)
    built = build(saved(family), dtype=dtype)
    assert_later_turns_are_plain(saved(family), family, built, monkeypatch, error)


def test_text_and_images_take_turns_in_the_same_graphs(saved, monkeypatch):
    """Multimodal positions have a graph of their own, which must read each step's shifts."""
    family = "qwen2_5_vl"
    built, graphed = build(saved(family)), spy(monkeypatch, CudaGraphs, "run")
    plain, _ = seeing.plain_twin(saved(family), built)

    def check(*parts):
        prompts = [Prompt(family).add("see", part, "?") for part in parts]
        completions = sample(built.sampler, [prompt.request(0, 4) for prompt in prompts])
        for prompt, completion in zip(prompts, completions, strict=True):
            seeing.assert_sampled_as_plain(plain, prompt, completion)

    check("one", "two")
    check(picture(0), "two")
    assert {"decode", "decode after images"} <= {arguments[0] for arguments, _ in graphed}
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)  # Nothing may be captured again.
    check("three", picture(1, (9, 30)))
    check("four", "five")


@pytest.mark.parametrize(
    ("family", "tower"), [("qwen3_vl", "visual"), ("gemma3", "vision_tower")], ids=str
)
def test_a_trained_tower_follows_updates_under_graphs(saved, monkeypatch, family, tower):
    built = build(saved(family), targets=["all-linear", tower])
    for version in range(2):
        assert_step_is_plain(saved(family), family, built, version)
        built.learner.step(0.05)
        built.sampler.load(built.learner.weights(version + 1))
        monkeypatch.setattr(torch.cuda, "CUDAGraph", None)


@pytest.mark.parametrize("family", FAMILIES)
def test_once_an_image_is_encoded_it_adds_no_wait_for_the_device(saved, simulator, family):
    """But for Qwen3-VL's own code, which adds its DeepStack features through a boolean mask."""
    built = build(saved(family), dtype="bfloat16", images=True)

    def waits(part):
        prompt = Prompt(family).add("see", part, "?")
        for _ in range(2):  # The first time encodes the image, and captures the graphs.
            with simulator.recording() as entries:
                sample(built.sampler, [prompt.request(0, 4)])
                built.learner.backward([prompt.trace([5, 6])], lambda _, s: s.logprobs.sum())
        return Counter(each.name for each in entries if each.kind in ("wait", "blocking upload"))

    added = waits(picture(0)) - waits("text")
    assert set(added) == ({"indexing by a mask"} if family == "qwen3_vl" else set())
