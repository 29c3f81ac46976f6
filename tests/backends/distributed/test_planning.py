import re
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from benchmarks import layouts
from covey import backends
from covey.backends.distributed import planning, workers
from covey.backends.distributed.planning import USABLE, Planner
from covey.backends.spec import BackendSpec
from covey.config import load
from covey.errors import InputError
from covey.images import as_image
from covey.kernels import hardware
from covey.models.fast import probe
from covey.models.loading import CPU, load_model
from covey.models.sharding.layout import Layout
from covey.models.source import ModelSource, inspect_model
from covey.models.start import hollow_model
from tests import tiny, tiny_vision
from tests.models.starts import EXPERTS, STARTS

BF16 = torch.bfloat16
# No size of the vocabulary, nor a rank of 3, divides evenly between ranks.
DENSE = {"model_type": "qwen3", **tiny.SIZES, "vocab_size": 57}
MIXTURE = DENSE | EXPERTS | {"model_type": "qwen3_moe", "moe_intermediate_size": 512}
TIED = DENSE | {"tie_word_embeddings": True}
DEEP = DENSE | {"num_hidden_layers": 8, "intermediate_size": 512}
# These two take the general path.
JAMBA = DEEP | {"model_type": "jamba", "num_experts": 4, "pad_token_id": None}
STRETCHED = DENSE | {
    "max_position_embeddings": 4,
    "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
}


def spec_of(model=DENSE, rank=0, longest=8, sampler="vllm", **given):
    if isinstance(model, dict):
        model = ModelSource("tiny", (), AutoConfig.for_model(**model), None, frozenset())
    settings = {"model": "tiny", "lora": {"rank": rank}, "sampler": {"backend": sampler}} | given
    return BackendSpec(load(settings), model, longest, samplings=[])


def need(spec, layout, samples=False):
    return Planner(spec, BF16).estimator.estimate(layout, samples=samples)


def test_rows_with_images_add_the_whole_tower_to_every_rank():
    model = tiny_vision.model("qwen3_vl")
    text = spec_of(ModelSource("tiny", (), model.config, None, frozenset()), rank=3)
    images = replace(text, first_image=as_image(tiny_vision.picture(0)))
    tower = 2 * sum(weight.numel() for weight in model.model.visual.parameters())
    for layout in (Layout(2), Layout(4, "fsdp")):
        assert need(images, layout).weights - need(text, layout).weights == tower


def just_enough(spec, layout, samples=False):
    """The smallest device on which a layout fits."""
    return int(need(spec, layout, samples).total / USABLE) + 1


def choose(spec, ranks, memory):
    return planning.choose_layout(spec, ranks, memory, BF16)


@pytest.mark.parametrize("rank", [3, 0])
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (DENSE, Layout(5, "fsdp")),
        (TIED, Layout(6, "fsdp", tensor_parallel=2)),
        (MIXTURE, Layout(2, "ddp", tensor_parallel=2)),
        (MIXTURE, Layout(6, "fsdp", tensor_parallel=2)),
        (MIXTURE, Layout(6, "fsdp", expert_parallel=2)),
        (MIXTURE, Layout(8, "fsdp", tensor_parallel=2, expert_parallel=4)),
    ],
)
def test_the_estimate_is_what_the_sharding_code_leaves_on_rank_0(model, layout, rank):
    spec = spec_of(model, rank)
    estimated, counted = need(spec, layout), layouts.count(spec, layout)
    assert (estimated.weights, estimated.optimizer) == (counted.weights, counted.optimizer)
    assert estimated.gradients == counted.trained
    assert counted.gathered == (estimated.working if layout.uses_fsdp else 0)


def test_a_split_model_that_merges_keeps_a_float32_share_of_each_adapted_weight():
    plain, merging = (spec_of(lora={"rank": 2, "merge": merge}) for merge in (False, True))
    model = tiny.model("qwen3")
    adapted = sum(p.numel() for name, p in model.named_parameters() if "_proj" in name)
    for layout, more in ((Layout(2, "fsdp"), 4 * adapted // 2), (Layout(2, "ddp"), 0)):
        assert need(merging, layout).weights - need(plain, layout).weights == more


@pytest.mark.parametrize(("shape", "billions"), [("32B", 32.8), ("30B-A3B", 30.5)])
def test_the_benchmarks_models_have_their_published_sizes(shape, billions):
    model = Planner(layouts.spec_for(shape, lora={"rank": 0})).estimator.model
    assert round(model.num_parameters() / 1e9, 1) == billions


def plain_module(_folder):
    return inspect_model(nn.Sequential(nn.Embedding(56, 8), nn.Linear(8, 56)), tiny.tokenizer())


SOURCES = {
    "a plain module": plain_module,
    "built in Python": lambda _: inspect_model(tiny.model("gpt2"), tiny.tokenizer()),
    **{name: STARTS[name] for name in ("renamed, with towers", "fp8", "adapters")},
}


@pytest.mark.parametrize(
    ("kind", "rank"), [*((kind, 2) for kind in SOURCES), ("a plain module", 0)]
)
def test_the_weights_of_a_whole_model_are_those_that_load(kind, rank, tmp_path):
    spec = spec_of(SOURCES[kind](tmp_path), rank)
    loaded = load_model(spec.source, spec.settings.lora, CPU, BF16)
    assert need(spec, Layout(2)).weights == sum(weight.nbytes for weight in loaded.parameters())


def test_zero_2_a_reference_and_a_sampling_copy_by_a_worked_example():
    spec = replace(spec_of(), reference=True)
    weights = tiny.model("qwen3", vocab_size=57).num_parameters()
    zero = need(spec, Layout(4, "deepspeed"), samples=True)
    assert (zero.weights, zero.reference, zero.optimizer) == (4 * weights,) * 3
    assert zero.sampling == (4 + 2) * weights
    assert need(spec, Layout(4, "fsdp"), samples=True).sampling == 3 * 2 * weights
    assert need(spec_of(optimizer={"name": "sgd"}), Layout()).optimizer == 0


@pytest.mark.parametrize(
    ("model", "order"),
    [
        (DEEP, [Layout(4, "ddp"), Layout(4, "fsdp"), Layout(4, "fsdp", tensor_parallel=2)]),
        (MIXTURE, [Layout(4, "ddp"), Layout(4, "ddp", expert_parallel=4)]),
    ],
)
def test_auto_splits_the_model_no_more_than_it_must(model, order, caplog):
    spec = spec_of(model)
    assert [choose(spec, 4, just_enough(spec, layout)) for layout in order] == order
    assert choose(spec, 4, just_enough(spec, order[0]) - 2) != order[0]
    assert not caplog.records


def test_auto_keeps_the_sizes_that_are_set_and_a_named_strategy_adds_none(caplog):
    memory = just_enough(spec_of(DEEP, longest=200), Layout(4, "fsdp", tensor_parallel=2))
    for learner in ({"tensor_parallel": 1}, {"strategy": "fsdp"}):
        caplog.clear()
        assert choose(spec_of(DEEP, longest=200, learner=learner), 4, memory) == Layout(4, "fsdp")
        assert "may not fit" in caplog.text and "learner.tensor_parallel=2" in caplog.text
    split = spec_of(DEEP, learner={"tensor_parallel": 2})
    assert choose(split, 4, 2**30) == Layout(4, "ddp", tensor_parallel=2)


def test_auto_splits_a_model_on_the_general_path_only_with_fsdp():
    spec = spec_of(JAMBA)
    memory = just_enough(spec, Layout(4, "fsdp", expert_parallel=4))
    assert memory < just_enough(spec, Layout(4, "fsdp"))
    assert Planner(spec, BF16).plan(4, memory).layout == Layout(4, "fsdp")


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_hybrid_on_the_fast_path_is_not_taken_for_one_on_the_general_path(family):
    spec = spec_of(DENSE | tiny.HYBRIDS[family] | {"model_type": family, "pad_token_id": None})
    assert probe.unsupported_reason(hollow_model(spec.source, BF16), BF16, spec.longest) is None


def test_what_is_free_on_a_device_does_not_change_its_size(monkeypatch):
    before = hardware.total_memory(CPU)
    busy = hardware.psutil.virtual_memory()._replace(available=1)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: busy)
    assert hardware.total_memory(CPU) == before > hardware.free_memory(CPU)


def test_an_environments_episodes_are_not_taken_to_fill_the_context():
    def tokens(**given):
        return Planner(spec_of(longest=10**6, **given)).estimator.tokens

    assert (tokens(), tokens(env="guessing")) == (10**6, 16384)
    assert tokens(env="guessing", rollout={"max_episode_tokens": 50000}) == 50000


def test_a_model_that_does_not_fit_is_refused_with_the_ranks_that_it_needs():
    spec = spec_of(DEEP)
    memory = just_enough(spec, Layout(16, "fsdp"))
    with pytest.raises(InputError, match="does not fit") as refusal:
        choose(spec, 1, memory)
    ranks = int(re.search(r"fit on (\d+) ranks", str(refusal.value))[1])
    assert need(spec, choose(spec, ranks, memory)).total <= USABLE * memory
    assert ranks > 2 and Planner(spec, BF16).plan(ranks // 2, memory).memory.total > USABLE * memory
    with pytest.raises(InputError, match="More ranks would not be enough"):
        choose(spec, 2, 1000)
    with pytest.raises(InputError, match=r"More ranks would not help.* Unset quantize"):
        choose(spec_of(DEEP, 2, quantize="nf4"), 2, 100_000)


def test_a_named_layout_that_does_not_fit_is_refused_with_one_that_does():
    memory = just_enough(spec_of(DEEP), Layout(8, "fsdp"))
    with pytest.raises(InputError, match=r"would fit with learner\.strategy=fsdp"):
        choose(spec_of(DEEP, learner={"strategy": "ddp"}), 8, memory)


def test_a_model_that_cannot_be_split_is_offered_zero_2():
    spec = spec_of(inspect_model(tiny.model(num_hidden_layers=8), tiny.tokenizer()))
    memory = just_enough(spec, Layout(16, "deepspeed"))
    plan = Planner(spec, BF16).plan(16, memory)
    assert "16 ranks with learner.strategy=deepspeed" in (plan.refusal or plan.warning)


def test_ranks_sample_only_where_a_copy_fits():
    spec, split = spec_of(DEEP, sampler="builtin"), Layout(8, "fsdp")
    assert choose(spec, 8, just_enough(spec, split, samples=True)) == split
    with pytest.raises(InputError, match=r'sampler\.backend = "vllm"'):
        choose(spec, 8, just_enough(spec, split))
    assert choose(replace(spec, samples=False), 8, just_enough(spec, split)) == split


@pytest.mark.parametrize(
    ("model", "learner", "others", "said"),
    [
        (DENSE, {"workers": 3, "tensor_parallel": 2}, {}, "number of ranks, 3. .* multiple of 2"),
        (DENSE, {"tensor_parallel": 2}, {}, "number of ranks, 1. Set it to 1,"),
        (DENSE, {"workers": 4, "tensor_parallel": 4}, {}, "2 key-value heads.* 1 or 2.$"),
        (DENSE, {"workers": 2, "expert_parallel": 2}, {}, "no fused experts. Set it to 1.$"),
        (MIXTURE, {"workers": 6, "expert_parallel": 3}, {}, "4 experts.* 1 or 2.$"),
        (
            MIXTURE | {"num_key_value_heads": 4},
            {"workers": 4, "tensor_parallel": 4, "expert_parallel": 2},
            {},
            "no multiple.* learner.tensor_parallel=1 learner.expert_parallel=2",
        ),
        (DENSE, {"workers": 2, "tensor_parallel": 2, "strategy": "deepspeed"}, {}, '"fsdp"'),
        (DENSE, {"workers": 2, "tensor_parallel": 2}, {"quantize": "nf4"}, "quantize.*=ddp"),
        (None, {"workers": 2, "tensor_parallel": 2}, {}, "built in Python.*=ddp"),
        (DENSE, {"workers": 2, "strategy": "fsdp"}, {"quantize": "nf4"}, "quantize.*=ddp"),
        (None, {"workers": 2, "strategy": "fsdp"}, {}, "built in Python.*=ddp"),
        (JAMBA, {"workers": 2, "expert_parallel": 2}, {}, "fast path.* outside attention"),
        (STRETCHED, {"workers": 2, "tensor_parallel": 2}, {}, "fast path.* rotary"),
        (DENSE, {"backend": "tinker", "tensor_parallel": 2}, {}, "tensor_parallel: Tinker"),
        (DENSE, {"backend": "tinker", "expert_parallel": 2}, {}, "expert_parallel: Tinker"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_worker_starts(
    model, learner, others, said, monkeypatch
):
    monkeypatch.delattr(workers, "spawn_ranks")
    spec = spec_of(model or plain_module(None), 2, sampler="builtin", learner=learner, **others)
    with ExitStack() as resources, pytest.raises(InputError, match=said):
        backends.start(spec, resources)
