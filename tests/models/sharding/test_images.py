"""Ranks that split a model each hold its whole tower, and encode only their own images."""

from types import SimpleNamespace

import pytest
import torch

import covey
from covey.config.settings import LoraSettings, OptimizerSettings
from covey.engine.assembly import Engine
from covey.models.source import inspect_model
from tests import seeing, tiny_vision
from tests.models.sharding import support

pytestmark = pytest.mark.backends


def engine(folder, mesh, lora, **options):
    options |= {"longest": 128, "device": "cpu", "dtype": "float32", "mesh": mesh}
    return Engine(inspect_model(folder), lora, **options)


@pytest.mark.parametrize(
    ("family", "tensor_parallel", "rank", "at_start"),
    [("smolvlm", 1, 4, True), ("qwen3_vl", 1, 0, False), ("qwen2_5_vl", 2, 4, True)],
)
def test_gradients_match_one_process(ranks, tmp_path, family, tensor_parallel, rank, at_start):
    def run(folder):
        mesh = support.mesh(tp=tensor_parallel)
        split = engine(folder, mesh, LoraSettings(rank=rank), images=at_start)
        built = SimpleNamespace(engine=split, mesh=mesh, rank=rank)
        built.parameters = {name: support.whole(p) for name, p in split.trained.parameters.items()}
        plain, trained = seeing.plain_twin(folder, built)
        start = seeing.Prompt(family).add("see")
        batch = [start.add(tiny_vision.picture(n % 3), "?").trace([5, 6 + n]) for n in range(6)]
        batch[2] = start.trace([7, 8])  # So one rank has no image, and perhaps another no sequence.
        share = support.SHARES[mesh.layout.data_parallel][mesh.dense["dp"].get_local_rank()]
        learner = split.learner(OptimizerSettings(name="sgd"))
        learner.backward([batch[index] for index in share], support.loss_of(share))
        for index, seq in enumerate(batch):
            ((index - 1.5) * seeing.plain_logprobs(plain, family, seq).mean()).backward()
        for name, found in support.summed_gradients(built).items():
            torch.testing.assert_close(found, trained[name].grad, atol=1e-4, rtol=1e-3)

    ranks.run(run, tiny_vision.save(tmp_path, family))


def test_a_trained_tower_is_refused(ranks, tmp_path):
    def run(folder):
        with pytest.raises(covey.InputError, match=r"lora\.targets names its model\.visual"):
            engine(folder, support.mesh(), LoraSettings(targets=["visual"]))

    ranks.run(run, tiny_vision.save(tmp_path, "qwen3_vl"))
