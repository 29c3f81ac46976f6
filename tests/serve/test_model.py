"""A client's adapter on the shared model, with no server."""

import pytest
import torch

from covey.config.serve import ServeSettings
from covey.engine.microbatches import MicroBatchRunner
from covey.serve.model import ServedModel
from tests import engines


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_a_scaled_adapter_has_the_same_gradient_in_micro_batches(
    tiny_model, monkeypatch, family, kernels
):
    monkeypatch.setenv("COVEY_KERNELS", kernels)
    given = {"model": str(tiny_model(family)), "dtype": "float32", "lora": {"alpha": 6}}
    model = ServedModel(ServeSettings.model_validate(given))
    batch = [engines.trace((first, 5), range(6, 20)) for first in range(3)]

    def gradient(budget):
        adapter = model.new_adapter(4, 0, attn=True, mlp=True, unembed=True)
        for tensor in adapter.parameters.values():
            tensor.add_(torch.arange(tensor.numel()).view_as(tensor).sin() / 30).requires_grad_()
        passes = MicroBatchRunner(model.network(adapter.spec), budget)
        parts = list(passes.backward(adapter.parameters, batch, lambda _, s: s.logprobs.sum()))
        return len(parts), engines.gradient(adapter.parameters)

    roomy = model.engine.budget
    whole, expected = gradient(roomy)
    parts, found = gradient(roomy.halved(2 * roomy.of_pass(16, recompute=False)))
    assert (whole, parts) == (1, 3)
    assert (found - expected).norm() < 1e-5 * expected.norm()
