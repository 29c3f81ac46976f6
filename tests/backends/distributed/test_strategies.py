"""The distributed optimizers alone, against torch's own in one process."""

import os
import subprocess

import pytest
import torch
from torch import distributed

from covey.backends.distributed import network, strategies
from covey.config.settings import OptimizerSettings
from covey.runtime.processes import python_command
from tests.backends.distributed import support

pytestmark = pytest.mark.backends

# One weight straddles ZeRO-2's two partitions, and each of the others lies within one.
SHAPES = {"layers.0.early": (3,), "layers.0.always": (5, 7), "layers.1.late": (2, 2), "never": (3,)}
# For each step, the ranks that have a gradient for a weight.
STEPS = [
    {"layers.0.early": [0, 1], "layers.0.always": [0, 1]},
    {"layers.0.always": [0]},
    {"layers.0.always": [1], "layers.1.late": [0]},
    {"layers.0.early": [1], "layers.0.always": [0, 1], "layers.1.late": [0, 1]},
]


def weights():
    torch.manual_seed(0)
    return {name: torch.randn(shape, requires_grad=True) for name, shape in SHAPES.items()}


def compare(strategy, kind, rank):
    settings = OptimizerSettings(name=kind, weight_decay=0.3, max_grad_norm=1.0)
    found, expected = weights(), weights()
    optimizer = strategies.build(strategy, found, settings, torch.float32)
    adam = {"betas": settings.betas, "eps": settings.eps} if kind == "adamw" else {}
    plain = (torch.optim.AdamW if adam else torch.optim.SGD)(
        expected.values(), lr=0.1, weight_decay=0.3, **adam
    )
    for step in STEPS:
        for name, ranks in step.items():
            gradients = {each: torch.randn(SHAPES[name]) for each in ranks}
            expected[name].grad, found[name].grad = sum(gradients.values()), gradients.get(rank)
        norm = torch.nn.utils.clip_grad_norm_(expected.values(), 1.0)
        plain.step()
        plain.zero_grad()
        assert optimizer.step(0.1) == pytest.approx(float(norm), rel=1e-5)
        torch.testing.assert_close(found, expected)

        state = {
            f"{name}/{field}": tensor.clone()
            for name, weight in expected.items()
            for field, tensor in plain.state.get(weight, {}).items()
        }
        torch.testing.assert_close(optimizer.state(), {} if rank else state)
        optimizer.restore(state)


def main(rank, file):
    os.environ.update(network.LOOPBACK_COLLECTIVES, LOCAL_RANK=rank)
    distributed.init_process_group("gloo", f"file://{file}", rank=int(rank), world_size=2)
    # The ranks' collectives are not authenticated, so no strategy may unpickle from them.
    distributed.distributed_c10d._unpickler = None
    for strategy in strategies.NAMES:
        for kind in ("adamw", "sgd"):
            compare(strategy, kind, int(rank))
    distributed.destroy_process_group()


def test_a_weight_with_no_gradient_is_left_alone_as_in_one_process(tmp_path):
    module = "tests.backends.distributed.test_strategies"
    ranks = [
        subprocess.Popen(python_command(module, "main", n, str(tmp_path / "store"))) for n in "01"
    ]
    try:
        assert [rank.wait(support.PATIENCE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
