"""Several ranks learn what one process does."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import runs, tiny
from tests.agent_functions import branching
from tests.backends.distributed import support
from tests.backends.distributed.support import assert_same_update, layout, saved, train
from tests.contracts.harness import Offer
from tests.engines import plain_logprobs, trace

pytestmark = pytest.mark.backends

CLIPPED = {"optimizer": {"weight_decay": 0.1, "max_grad_norm": 0.01}}
ALL_WEIGHTS = {"lora": {"rank": 0}}
ALONE = {}
# A model, its settings, and layouts. The other splits are in the tests of Ray and torchrun.
CASES = {
    "ddp and deepspeed": (
        "llama",
        CLIPPED | ALL_WEIGHTS | {"algorithm": {"preset": "grpo", "minibatches": 2}},
        [layout(2), layout(2, "deepspeed"), ALONE],
    ),
    "fsdp, then with tp": (
        "qwen3",
        CLIPPED | ALL_WEIGHTS | {"algorithm": {"kl": 0.1}},
        [layout(3, "fsdp"), layout(4, "fsdp", tp=2), ALONE],
    ),
    "fsdp with ep, then tp": (
        "qwen3_moe",
        CLIPPED | {"algorithm": {"kl": 0.1, "router_replay": True, "minibatches": 2}},
        [ALONE, layout(4, "fsdp", ep=2), layout(2, tp=2)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_layout_matches_one_process_and_resumes_another(tiny_model, tmp_path, name):
    family, case, layouts = CASES[name]
    model = tiny_model(family, **(support.EXPERTS if family == "qwen3_moe" else {}))
    support.assert_like_one_process(model, tmp_path, case, layouts)


def first_row_only(completion, answer):
    return runs.checksum(completion) if answer == "3" else 0.0


def test_two_ranks_and_one_group_with_a_gradient(tiny_model, tmp_path):
    """Its two episodes make an update each, so every time one rank has nothing to do."""
    case = {
        "rewards": [{"name": first_row_only, "in_process": True}],
        "data": {"selection": "uniform"},
        "rollout": {"prompts": 7, "group_size": 2},
        "algorithm": {"preset": "reinforce", "drop_flat": True, "minibatch_size": 1},
    }
    start = support.starting_weights(tiny_model(), tmp_path / "start", case)
    train(tiny_model(), tmp_path / "alone", case)
    found = train(tiny_model(), tmp_path / "ranks", case, learner={"workers": 2})
    for step in (1, 2):
        assert len({line["group"] for line in runs.rollouts(found, step) if line["advantage"]}) == 1
    assert_same_update(saved(tmp_path / "ranks", 2), saved(tmp_path / "alone", 2), start)


def test_two_ranks_sample_and_learn_an_agents_branches_as_one_process_does(tiny_model, tmp_path):
    case = {"agent": branching, "rewards": [], "rollout": {"prompts": 2, "group_size": 2}}
    start = support.starting_weights(tiny_model(), tmp_path / "start", case)
    train(tiny_model(), tmp_path / "alone", case)
    found = train(tiny_model(), tmp_path / "ranks", case, learner={"workers": 2})
    assert [(line["branches/mean"], line["failed"]) for line in found.metrics] == [(3, 0)] * 2
    assert_same_update(saved(tmp_path / "ranks", 2), saved(tmp_path / "alone", 2), start)


def test_ranks_that_sample_ahead_use_the_weights_that_they_name(tiny_model, tmp_path):
    case = {"steps": 6, "rollout": {"max_staleness": 1}, "lora": {"rank": 0}}
    found = train(tiny_model(), tmp_path / "run", case, **layout(2, "fsdp"))
    assert {line["staleness"] for line in found.metrics} == {0, 1}
    for step in range(1, 7):
        lines, model = runs.rollouts(found, step), tiny.model()
        if version := lines[0]["version"]:
            model.load_state_dict(saved(found.path, version))
        for line in lines:
            sampled = torch.tensor(line["tokens"])[torch.tensor(line["mask"]).bool(), None]
            expected = plain_logprobs(model, line["tokens"], line["mask"]).gather(1, sampled)
            assert line["logprobs"] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)


def test_fsdp_computes_in_bfloat16_and_keeps_what_that_would_round_away(tiny_model, tmp_path):
    settings = {"dtype": "bfloat16", "lora": {"rank": 0}, **layout(2, "fsdp")}
    offer, start = Offer(tiny_model(), settings), load_file(Path(tiny_model(), "model.safetensors"))
    batch = [trace((0, 5, 6, 2), range(3, 20)), trace((0, 9, 2), range(20, 40))]
    with ExitStack() as resources:
        learner = offer.start(offer.needs(), resources).learner

        def update_and_save(name):
            learner.backward(batch, lambda _, own: own.logprobs.sum())
            norm = learner.step(lr=1e-6)
            (tmp_path / name).mkdir()
            learner.save(tmp_path / name)
            return norm, support.read(tmp_path / name)

        norm, first = update_and_save("first")
        _, second = update_and_save("second")
        learner.load(tmp_path / "first")
        _, again = update_and_save("again")
        held = {t.dtype for t in learner.weights(0).tensors.values() if t.ndim > 1}
    assert held == {torch.bfloat16}
    assert support.distance(first, start) == pytest.approx(1e-6 * norm, rel=0.01)
    assert support.distance(again, second) == 0
