"""LoRA and nf4 on a mixture's fused experts, and the results that they leave."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from covey.models.fast.decoder import Unsupported
from covey.types import Request
from tests import engines, published, runs, tiny
from tests.models.test_adapters import saved_adapter
from tests.models.test_families import FAMILIES
from tests.models.test_multimodal import SMALL
from tests.models.test_nf4 import WIDE
from tests.models.test_quantization import NF4, assert_trains_and_exports, with_bitsandbytes
from tests.models.test_source import assert_sampled_by, logits
from tests.run.folders import command

MIXTURES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_text+experts", "nemotron_h+experts"]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    @cache
    def folder(family):
        # The linear layers' rows are whole blocks of nf4. Most experts' are not.
        config = FAMILIES[family] | (WIDE if family in ("qwen3_moe", "gpt_oss") else {})
        return tiny.save(tmp_path_factory.mktemp(family), family.partition("+")[0], **config)

    return folder


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def changed_weights(before, after):
    pairs = zip(before.named_parameters(), after.parameters(), strict=True)
    return {name for (name, old), new in pairs if not torch.equal(old, new)}


def is_expert(name):
    return ".experts." in name and not name.endswith("bias")


@pytest.mark.parametrize("family", MIXTURES)
def test_the_default_adapter_covers_experts_and_no_router(mixture, tmp_path, family):
    folder = mixture(family)
    run = runs.train(folder, tmp_path / "run", steps=1, **SMALL)
    assert runs.record(run)["engine"]["path"] == "fast"
    assert command("export", run.path, tmp_path / "out", "--dtype", "float32") == 0
    start, exported = plain(folder), plain(tmp_path / "out")
    changed = changed_weights(start, exported)
    assert {name for name, _ in start.named_parameters() if is_expert(name)} < changed
    assert not [name for name in changed if ".router." in name or ".gate." in name]

    adapter = run.path / "model"
    for again in (tmp_path / "again", None):  # Stock PEFT loads it, and loads what it then saves.
        adapted = PeftModel.from_pretrained(plain(folder), adapter, strict_adapter_check="error")
        torch.testing.assert_close(logits(adapted), logits(exported), atol=1e-4, rtol=0)
        if adapter := again:
            adapted.save_pretrained(again)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_merging_after_each_step_covers_experts(mixture, tmp_path, family):
    folder = mixture(family)
    run = runs.train(folder, tmp_path / "run", lora={"merge": True}, **SMALL)
    assert command("export", f"{run.path}@1", tmp_path / "out", "--dtype", "float32") == 0
    merged = plain(tmp_path / "out")
    assert any(map(is_expert, changed_weights(plain(folder), merged)))
    assert_sampled_by(merged, runs.rollouts(run, 2))


def rounded(folder):
    """The model with its linear layers, and one by one its experts, rounded by bitsandbytes."""
    model = with_bitsandbytes(folder, **NF4)
    for name, weight in model.named_parameters():
        for matrix in weight.data if is_expert(name) else ():
            rows = matrix.T if model.config.model_type == "gpt_oss" else matrix
            codes, state = quantize_4bit(rows.flatten(), blocksize=64, quant_type="nf4")
            rows.copy_(dequantize_4bit(codes, state).view_as(rows))
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_nf4_covers_experts(mixture, tmp_path, monkeypatch, family):
    monkeypatch.setattr("covey.models.nf4_experts._AT_ONCE", 640)
    folder = mixture(family)
    assert_trains_and_exports(rounded(folder), folder, tmp_path, quantize="nf4")


def test_4_bit_experts_learn_alike_on_both_paths(mixture, monkeypatch):
    def gradient(path):
        built = engines.build(mixture("gpt_oss"), quantize="nf4")
        assert built.engine.describe()["path"] == path
        held = {p.dtype for n, p in built.engine.model.named_parameters() if n.endswith("_proj")}
        assert held == {torch.uint8}
        built.learner.backward([engines.trace((0, 5, 6), (7, 8, 9))], lambda _, s: s.logprobs.sum())
        return engines.gradient(built.parameters)

    def refuse(*_):
        raise Unsupported("of this test")

    fast = gradient("fast")
    monkeypatch.setattr("covey.models.fast.probe.choose", refuse)
    assert (gradient("general") - fast).norm() < 1e-4 * fast.norm()


def test_a_saved_adapter_on_experts_is_not_rounded_away(mixture, tmp_path):
    folder = mixture("gpt_oss")
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    saved_adapter(plain(folder), config, tmp_path / "sft")
    start = PeftModel.from_pretrained(rounded(folder), tmp_path / "sft")
    given = {"quantize": "nf4", "adapters": [str(tmp_path / "sft")], "steps": 1}
    assert_sampled_by(
        start, runs.rollouts(runs.train(folder, tmp_path / "run", **given, **SMALL), 1)
    )


@pytest.mark.parametrize(
    ("given", "left_out"),
    [
        ({"quantize": "nf4"}, None),
        ({"lora": {"targets": ["q_proj", "experts"]}}, None),
        ({"lora": {"targets": ["q_proj"]}}, "none on 4 of the experts' 4 tensors"),
        ({"lora": {"experts": False}}, "none on 4 of the experts' 4 tensors"),
        ({"quantize": "nf4", "quantize_experts": False}, "4 of the experts' 4 tensors not in 4"),
    ],
)
def test_the_summary_says_what_is_not_covered(mixture, tmp_path, capsys, given, left_out):
    runs.train(mixture("gpt_oss"), tmp_path / "run", steps=1, **SMALL, **given)
    printed = "".join(capsys.readouterr())
    assert left_out in printed if left_out else "experts'" not in printed


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "same"), ("float32", "int8")])
def test_a_rounder_sampler_stays_near_a_learner_that_replays_it(mixture, dtype, precision):
    built = engines.build(mixture("qwen3_moe"), dtype=dtype, precision=precision, routes=True)
    asked = Request((0, 5, 6), 0, 60, 0, routes=True, end_tokens=frozenset())
    [completion] = engines.sample(built.sampler, [asked])
    replayed = replace(engines.trace(asked.prompt, completion.tokens), routes=completion.routes)
    gap = (built.learner.logprobs([replayed])[0].untruncated - completion.logprobs).abs()
    assert gap.max() < 0.1
    assert gap.max() > 1e-4 or precision == "same"


def test_routers_that_rounding_sways_do_not_fail_the_probe(tmp_path):
    model = tiny.model(
        "qwen3_moe", **FAMILIES["qwen3_moe"] | {"num_experts": 16, "norm_topk_prob": True}
    )
    for layer in model.model.layers:
        router = layer.mlp.gate.weight.data
        router.copy_(router[0] * (1 + 0.01 * torch.randn_like(router)))
        layer.mlp.experts.down_proj.data *= 30
    folder = published.save(model, tmp_path)
    assert engines.build(folder, dtype="bfloat16").engine.describe()["reason"] is None
