"""The default adapter, on families whose linear layers are not all ordinary ones."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from covey.config.settings import LoraSettings
from covey.models.loading import CPU, load_model, trained_parameters
from covey.models.source import inspect_model
from tests import published, tiny
from tests.models.test_source import IDS, logits

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {},
    "mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "phimoe": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 32},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_default_adapter_acts_and_peft_loads_the_same_policy(tmp_path, family):
    folder = tiny.save(tmp_path / "base", family, **FAMILIES[family])
    model = load_model(inspect_model(folder), LoraSettings(rank=2), CPU, torch.float32)
    parameters = trained_parameters(model)
    for parameter in parameters.values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model(IDS, use_cache=False).logits.square().sum().backward()
    assert [name for name, p in parameters.items() if p.grad is None or not p.grad.any()] == []
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base = AutoModelForCausalLM.from_pretrained(folder)
    loaded = PeftModel.from_pretrained(base, tmp_path / "adapter", strict_adapter_check="error")
    torch.testing.assert_close(logits(loaded.merge_and_unload()), logits(model), atol=1e-4, rtol=0)


def test_named_targets_stay_in_the_text_layers(tmp_path, caplog):
    source = inspect_model(published.save(published.multimodal("gemma3"), tmp_path))
    lora = LoraSettings(targets=["q_proj", "fc1"])
    names = trained_parameters(load_model(source, lora, CPU, torch.float32, keep_towers=True))
    assert len(names) == 4
    assert all(".language_model." in name for name in names)
    assert "fc1 is in no text layer" in caplog.text
