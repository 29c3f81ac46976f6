import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from tests import engines, tiny
from tests.models.test_paths import assert_matches_plain

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_it_is_the_model_with_its_weights_rounded_to_4_bits(tmp_path, family):
    built = engines.build(tiny.save(tmp_path / "exact", family, **WIDE), quantize="nf4")
    rounded = tiny.model(family, **WIDE)
    for module in rounded.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = dequantize_4bit(
                *quantize_4bit(module.weight.data, quant_type="nf4")
            )
    rounded.save_pretrained(tmp_path / "rounded")
    assert_matches_plain(tmp_path / "rounded", built, logprobs=1e-3, gradient=1e-3)
    held = built.engine.model.get_base_model().model.layers[0].mlp.up_proj.weight
    assert held.numel() * held.element_size() == 64 * 128 // 2
