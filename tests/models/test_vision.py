"""The built-in sampler and learner take images, and give what plain `transformers` gives."""

import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForMultimodalLM,
    Idefics3Model,
    Qwen2_5_VLModel,
    Qwen3VLModel,
)

import covey
from covey.engine.assembly import Engine
from covey.engine.memory import MemoryBudget
from covey.engine.scheduler import Scheduler
from covey.images import moved
from covey.kernels.native import FusedStep
from covey.models.fast import vision
from covey.models.fast.tower import BoundTower, Tower
from covey.models.network import CacheCapacity
from covey.models.source import inspect_model
from covey.types import TrainSequence
from tests import engines, seeing, tiny, tiny_vision
from tests.engines import sample, spy
from tests.published import is_tower
from tests.seeing import FAMILIES, Prompt, assert_sampled_as_plain, assert_step_is_plain
from tests.tiny_vision import picture

SLOW = pytest.mark.backends


def families(*quick):
    """Every family. `make test` has time only for the `quick` ones."""
    each = [pytest.param(name, marks=() if name in quick else SLOW) for name in FAMILIES]
    return pytest.mark.parametrize("family", each)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")

    def folder(family):
        path = root / family
        return str(path) if path.exists() else tiny_vision.save(path, family)

    return folder


def limit_cache(monkeypatch, **limits):
    capacity = CacheCapacity(**{"running": 8, "seqs": 8, "pages": 64} | limits)
    monkeypatch.setattr(MemoryBudget, "capacity", capacity)


@pytest.mark.parametrize("rank", [4, pytest.param(0, marks=SLOW)])
@families("smolvlm", "qwen3_vl", "gemma3")
def test_a_step_equals_plain_autograd(saved, family, rank):
    built = engines.build(saved(family), rank=rank, images=True)
    assert not any(map(is_tower, built.parameters))
    assert_step_is_plain(saved(family), family, built)


@families()
def test_a_step_in_bfloat16_with_recomputed_activations_is_close(saved, family, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "token_limit", lambda _, recompute: 90 if recompute else 1)
    built = engines.build(saved(family), dtype="bfloat16", images=True)
    assert_step_is_plain(saved(family), family, built, error=0.06)


def test_smolvlm_keeps_the_fused_step_and_int8(saved, monkeypatch):
    built = engines.build(saved("smolvlm"), precision="int8", images=True)
    facts, steps = built.engine.describe(), spy(monkeypatch, FusedStep, "__call__")
    assert (facts["fused"], facts["sampler_precision"]) == (True, "int8")
    prompt = Prompt("smolvlm").add(picture(0), "what?")
    [completion] = sample(built.sampler, [prompt.request(0, 4)])
    assert len(steps) == 3 or not facts["kernels"].startswith("native")
    assert_sampled_as_plain(seeing.plain_twin(saved("smolvlm"), built)[0], prompt, completion, 0.1)


@families("qwen2_5_vl")
def test_later_turns_bring_images_through_small_prefills_and_preemption(saved, family, monkeypatch):
    limit_cache(monkeypatch, pages=5, prefill_tokens=7)
    assert_later_turns_are_plain(saved(family), family, engines.build(saved(family)), monkeypatch)


def assert_later_turns_are_plain(folder, family, built, monkeypatch, atol=1e-4):
    plain, _ = seeing.plain_twin(folder, built)
    preemptions = spy(monkeypatch, Scheduler, "_preempt")
    first = Prompt(family).add("see", picture(0, (9, 30)), "?")
    options = {"max_episode_tokens": 200}

    async def play(seed):
        prompt, turns = first, []
        for turn, max_tokens in enumerate([2 + seed, 3, 40]):
            shared = len(first.tokens) if turn else 0
            request = prompt.request(seed, max_tokens, shared_prefix_len=shared, **options)
            turns.append((prompt, completion := await built.sampler.sample(request)))
            prompt = prompt.add(completion.tokens, "and", picture(10 * seed + turn, (30, 7)))
            if turn:  # This turn ends with a placeholder, which a decode step cannot read.
                prompt = replace(prompt, tokens=prompt.tokens[: prompt.spans[-1].end])
        return turns

    async def play_all():
        return await asyncio.gather(*map(play, range(3)))

    for turns in asyncio.run(play_all()):
        for prompt, completion in turns:
            assert_sampled_as_plain(plain, prompt, completion, atol)
    assert preemptions


def test_each_branch_has_its_own_images_and_a_scorer_takes_them(saved):
    built, family = engines.build(saved("qwen3_vl")), "qwen3_vl"
    one, two = (Prompt(family).add("a", picture(seed), "b").trace([5, 6]) for seed in (0, 1))
    offset = len(one.tokens)
    both = TrainSequence(
        [*one.tokens, *two.tokens],
        [*one.mask, *two.mask],
        torch.cat([one.targets, two.targets]),
        branch_starts=[offset],
        images=one.images + moved(two.images, offset),
    )
    plain, _ = seeing.plain_twin(saved(family), built)
    expected = torch.cat([seeing.plain_logprobs(plain, family, seq) for seq in (one, two)])
    assert not torch.allclose(expected[:2], expected[2:], atol=1e-3)
    torch.testing.assert_close(built.learner.logprobs([both])[0].logprobs[:, 0], expected)
    scored = asyncio.run(built.sampler.score(two.tokens, two.mask, 1.0, two.images))
    torch.testing.assert_close(scored, expected[2:])


def test_a_frozen_tower_runs_once_for_each_distinct_image(saved, monkeypatch):
    built = engines.build(saved("smolvlm"), images=True)
    calls = spy(monkeypatch, BoundTower, "__call__")
    batch, _ = assert_step_is_plain(saved("smolvlm"), "smolvlm", built)
    built.learner.logprobs(batch, reference=True)
    built.learner.step(0.1)
    built.sampler.load(built.learner.weights(1))
    assert_step_is_plain(saved("smolvlm"), "smolvlm", built, version=1)
    assert len(calls) == 3


@SLOW
def test_a_full_cache_forgets_images_and_changes_no_bit(saved, monkeypatch):
    batch = [Prompt("qwen3_vl").add(picture(seed), "?").trace([5, 6]) for seed in range(3)]
    expected = engines.build(saved("qwen3_vl")).learner.logprobs(batch)
    monkeypatch.setattr(vision, "_MAX_CACHE_BYTES", 1)
    monkeypatch.setattr(vision, "_MAX_GRIDS", 1)
    learner = engines.build(saved("qwen3_vl"), images=True).learner
    learner.logprobs(batch[1:])
    calls = spy(monkeypatch, BoundTower, "__call__")
    found = [learner.logprobs(batch) for _ in range(2)][-1]
    assert len(calls) >= 5
    assert all(torch.equal(a.logprobs, b.logprobs) for a, b in zip(found, expected, strict=True))


def test_text_alone_never_loads_the_tower(saved, monkeypatch):
    loads = spy(monkeypatch, Tower, "__init__")
    built = engines.build(saved("qwen3_vl"))
    prompt = Prompt("qwen3_vl").add("only text")
    [completion] = sample(built.sampler, [prompt.request(0, 3)])
    built.learner.logprobs([prompt.trace(completion.tokens)])
    assert not loads
    assert not any(is_tower(name) for name, _ in built.engine.model.named_parameters())


@SLOW
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("smolvlm", ["all-linear", "vision_model", "connector"]),
        ("smolvlm", ["connector"]),
        ("qwen2_5_vl", ["q_proj", "visual.merger"]),
        ("qwen3_vl", ["visual"]),
        ("qwen3_5", ["all-linear", "visual"]),
        ("gemma3", ["vision_tower"]),
    ],
)
def test_a_named_tower_trains_and_each_policy_has_its_own(saved, family, targets):
    folder = saved(family)
    built = engines.build(folder, targets=targets)
    for version in range(2):
        batch, trained = assert_step_is_plain(folder, family, built, version)
        towers = [name for name in trained if is_tower(name) or "connector" in name]
        ours, theirs = (
            {name: each[name] for name in towers} for each in (built.parameters, trained)
        )
        ours, theirs = engines.gradient(ours), engines.gradient(theirs)
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() > 0
        built.learner.step(0.05)
        built.sampler.load(built.learner.weights(version + 1))
    has_text = {"all-linear", "q_proj"} & set(targets)
    assert (len(towers) < len(trained)) == bool(has_text)
    base = AutoModelForMultimodalLM.from_pretrained(folder)
    [reference] = built.learner.logprobs(batch[:1], reference=True)
    expected = seeing.plain_logprobs(base, family, batch[0])
    torch.testing.assert_close(reference.logprobs[:, 0], expected, atol=1e-4, rtol=0)


def _moves_positions(original):
    return lambda self, *args, **kwargs: original(self, *args, **kwargs) + 1


def _scales_features(original):
    return lambda self, **kwargs: original(self, **kwargs) * 1.5


def _adds_an_input(original):
    return lambda self, **kwargs: original(self, **kwargs, depths=torch.ones(1))


@pytest.mark.parametrize("at_start", [True, pytest.param(False, marks=SLOW)])
@pytest.mark.parametrize(
    ("family", "owner", "method", "change", "reason"),
    [
        ("qwen2_5_vl", Qwen2_5_VLModel, "compute_3d_position_ids", _moves_positions, "positions"),
        ("smolvlm", Idefics3Model, "inputs_merger", _scales_features, "inputs_embeds"),
        ("qwen3_vl", Qwen3VLModel, "forward", _adds_an_input, "depths"),
    ],
)
def test_a_model_that_takes_images_in_another_way_is_refused_by_name(
    saved, monkeypatch, family, owner, method, change, reason, at_start
):
    """In bfloat16, where a comparison of logits alone would let these through."""
    original, changed = getattr(owner, method), change(getattr(owner, method))

    def with_images(self, *args, **kwargs):
        has_images = method == "inputs_merger" or kwargs.get("image_grid_thw") is not None
        return (changed if has_images else original)(self, *args, **kwargs)

    monkeypatch.setattr(owner, method, with_images)
    with pytest.raises(covey.InputError, match=f"ForConditionalGeneration, since .*{reason}"):
        built = engines.build(saved(family), dtype="bfloat16", images=at_start)
        assert not at_start
        sample(built.sampler, [Prompt(family).add(picture(0), "?").request(0, 1)])


def test_the_general_path_and_a_text_model_refuse_images(saved, tiny_model):
    seq = Prompt("smolvlm").add(picture(0), "?").trace([5])
    with pytest.raises(covey.InputError, match="no vision tower"):
        engines.build(tiny_model()).learner.logprobs([seq])
    with pytest.raises(covey.InputError, match="need the fast path"):
        engines.build(tiny_model("bloom")).learner.logprobs([seq])


@SLOW
def test_replayed_routes_keep_different_images_apart(tmp_path):
    family, config = "qwen3_5", tiny_vision.model("qwen3_5").config
    text = (
        config.text_config.to_dict() | tiny.HYBRIDS["qwen3_5_moe_text"] | {"num_hidden_layers": 2}
    )
    ids = {name: value for name, value in config.to_dict().items() if name.endswith("_token_id")}
    vision_config = config.vision_config.to_dict()
    del text["model_type"], vision_config["model_type"]
    config = AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config=vision_config, **ids
    )
    folder = tiny_vision.save(tmp_path, family)
    AutoModelForMultimodalLM.from_config(config).save_pretrained(folder)
    built = engines.build(folder, routes=True, images=True)
    plain, _ = seeing.plain_twin(folder, built)
    prompts = [Prompt(family).add("see", picture(seed), "?") for seed in (0, 0, 1)]
    requests = [prompt.request(seed, 3, routes=True) for seed, prompt in enumerate(prompts)]
    completions = sample(built.sampler, requests)
    batch = [
        replace(assert_sampled_as_plain(plain, prompt, completion), routes=completion.routes)
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    for completion, scores in zip(completions, built.learner.logprobs(batch), strict=True):
        torch.testing.assert_close(scores.logprobs[:, 0], completion.logprobs, atol=1e-4, rtol=0)


@SLOW
def test_a_model_that_was_loaded_in_python_takes_images_and_is_not_changed():
    model = tiny_vision.model("smolvlm")
    source = inspect_model(model, tiny_vision.processor("smolvlm"))
    options = {"longest": 128, "device": "cpu", "dtype": "float32", "learns": False}
    sampler = Engine(source, None, **options).exact_sampler()
    prompt = Prompt("smolvlm").add(picture(0), "?")
    assert_sampled_as_plain(model, prompt, *sample(sampler, [prompt.request(0, 3)]))
