"""An engine that FSDP2 shards over four ranks learns what plain autograd does in one process."""

import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode

from covey.config.settings import LoraSettings, OptimizerSettings
from covey.engine.assembly import Engine
from covey.engine.memory import MemoryBudget
from covey.errors import CollectiveError, InputError, PeerError, RunError
from covey.kernels import hardware
from covey.models.dtensors import local_shard
from covey.models.fast import FastPolicy
from covey.models.fast.binding import Binding
from covey.models.source import inspect_model
from tests import branching, tiny
from tests.models.sharding import support
from tests.models.sharding.support import BATCH, loss_of

pytestmark = pytest.mark.backends

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "dense": ("qwen3", {}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "experts": ("qwen3_moe", EXPERTS),
    "hybrid": ("qwen3_5_text", tiny.HYBRIDS["qwen3_5_text"]),
    "general": ("bloom", {}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: tiny.save(tmp_path_factory.mktemp(name), family, **config)
        for name, (family, config) in MODELS.items()
    }


def learn(built, batch=BATCH, loss=None):
    share = [batch[index] for index in built.share]
    return built.learner.backward(share, loss or loss_of(built.share))


@pytest.mark.parametrize(
    ("model", "rank"),
    [("dense", 4), ("dense", 0), ("tied", 0), ("experts", 4), ("hybrid", 0), ("general", 4)],
)
def test_scores_gradients_and_the_reference_match_one_process(ranks, folders, model, rank):
    def run(folder):
        built = support.build(folder, support.mesh(), rank=rank)
        assert built.engine.describe()["path"] == ("general" if model == "general" else "fast")
        support.check_against_plain(built)
        support.check_against_plain(built, tokens=20)  # Only rank 0 needs checkpointing for that.
        weights = list(built.engine.model.parameters())
        return sum(local_shard(weight).numel() for weight in weights), built.engine.all_weights

    held, [total, *_] = zip(*ranks.run(run, folders[model]), strict=True)
    assert sum(held) == total
    assert max(held) < 0.27 * total


def test_routes_are_replayed(ranks, folders):
    generator = torch.Generator().manual_seed(0)
    batch = [
        replace(seq, routes=torch.rand(len(seq.tokens), 2, 4, generator=generator).topk(2)[1])
        for seq in BATCH
    ]

    def force(layer, router, inputs, output):
        [seq] = [seq for seq in batch if len(seq.tokens) == len(output[2])]
        chosen = seq.routes[:, layer]
        gates = (inputs[0].flatten(0, -2) @ router.weight.T).softmax(-1).gather(1, chosen)
        return output[0], gates, chosen

    def run(folder):
        built = support.build(folder, support.mesh(), rank=0, routes=True)
        for index, layer in enumerate(built.twin.model.layers):
            layer.mlp.gate.register_forward_hook(partial(force, index))
        learn(built, batch)
        support.assert_plain_gradients(built, batch=batch)

    ranks.run(run, folders["experts"])


@pytest.mark.parametrize("rank", [4, 0])
def test_bfloat16_sums_float32_gradients_and_keeps_no_gathered_weight(ranks, folders, rank):
    def run(folder):
        built = support.build(folder, support.mesh(), rank=rank, dtype="bfloat16")
        storages, kept, now = [], [], Binding.now

        def watched(binding, module):
            bound = now(binding, module)
            if module in built.engine.model.get_decoder().layers:
                storages.extend(weakref.ref(weight.untyped_storage()) for weight in binding.weights)
            return bound

        def loss(index, scores):  # It runs between the forward and the backward pass.
            assert storages
            kept.extend(storage().nbytes() for storage in storages if storage() is not None)
            return loss_of(built.share)(index, scores)

        with patch.object(Binding, "now", watched):
            learn(built, loss=loss)
        assert not any(kept)
        assert {p.grad.dtype for p in built.engine.trained.parameters.values()} == {torch.float32}
        support.assert_plain_gradients(built, tolerance=0.1)

    ranks.run(run, folders["dense"])


def test_a_weight_that_no_token_reaches_has_no_gradient(ranks, folders):
    def run(folder):
        built = support.build(folder, support.mesh(), rank=0)
        parameters = built.engine.trained.parameters
        built.learner.backward([], loss_of([]))
        assert all(parameter.grad is None for parameter in parameters.values())
        learn(built, loss=lambda *_: torch.zeros(()))
        return [name for name, parameter in parameters.items() if parameter.grad is None]

    assert ranks.run(run, folders["dense"]) == [["lm_head.weight"]] * 4


def test_an_adapter_on_the_output_layer_alone_learns(ranks, folders):
    def gradient(folder, split):
        mesh, lora = support.mesh() if split else None, LoraSettings(rank=4, targets=["lm_head"])
        engine = Engine(inspect_model(folder), lora, longest=128, dtype="float32", mesh=mesh)
        share = support.SHARES[4][distributed.get_rank()] if split else range(len(BATCH))
        engine.learner(OptimizerSettings()).backward([BATCH[i] for i in share], loss_of(share))
        return support.whole(engine.trained.parameters["lm_head.lora_B.default.weight"].grad)

    found, *_ = ranks.run(gradient, folders["dense"], True)
    torch.testing.assert_close(found, gradient(folders["dense"], False))
    assert found.any()


class Failing(TorchDispatchMode):
    """The real allocator refuses at one operation, counting those that allocate."""

    def __init__(self, at=None):
        super().__init__()
        self.at, self.count = at, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (function._schema.is_mutable or function.is_view or function.namespace == "c10d"):
            self.count += 1
            if self.count == self.at:
                torch.empty(2**60, dtype=torch.uint8)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("model", "rank", "layout", "points"),
    [("dense", 0, {}, 8), ("experts", 4, {"tp": 2, "ep": 4}, 3)],
)
def test_running_out_of_memory_on_one_rank_counts_each_gradient_once(
    ranks, folders, model, rank, layout, points
):
    def run(folder):
        built = support.build(folder, support.mesh(**layout), rank=rank)
        is_faulty = distributed.get_rank() == 1
        runner, budget = built.learner._runner, built.engine.budget
        learn(built)
        with Failing() as everything:
            learn(built)
        for index in range(points):  # Evenly through the forward and the backward pass.
            point = int((index + 0.5) / points * everything.count)
            runner._budget = budget
            with patch.object(hardware, "gc"), Failing(point if is_faulty else None):
                learn(built)
            assert runner._budget.memory < budget.memory
        support.assert_plain_gradients(built, times=2 + points)

    ranks.run(run, folders[model])


def test_branches_that_exceed_one_ranks_micro_batch_keep_all_ranks_in_step(ranks, folders):
    def run(folder):
        built = support.build(folder, support.mesh())
        batch, loss, expected = branching.lesson(built.twin, "gspo")
        share = [[0, 1], [2], [], [3]][distributed.get_rank()]
        own = replace(loss, inputs=[loss.inputs[index] for index in share])
        with patch.object(MemoryBudget, "token_limit", lambda _, recompute: 24):
            built.learner.backward([batch[index] for index in share], own)
        expected.backward()
        for name, found in support.summed_gradients(built).items():
            plain = built.twin.get_parameter(name).grad
            assert (found - plain).norm() <= 1e-4 * plain.norm() + 1e-6, name

    ranks.run(run, folders["dense"])


def test_errors_on_one_rank_reach_the_caller_and_change_nothing(ranks, folders):
    def run(folder):
        built, errors = support.build(folder, support.mesh()), []
        is_faulty = distributed.get_rank() == 3

        def failing(error, index, scores):
            if is_faulty:
                raise error
            return loss_of(built.share)(index, scores)

        def attempt(call, *args, **kwargs):
            with pytest.raises(Exception) as raised:
                call(*args, **kwargs)
            errors.append(raised.type)

        learn(built)
        attempt(learn, built, loss=partial(failing, ZeroDivisionError))
        with patch.object(hardware, "gc"):
            attempt(learn, built, loss=partial(failing, MemoryError))
        no_prompt = replace(BATCH[0], mask=[1] * len(BATCH[0].mask))
        attempt(built.learner.logprobs, [no_prompt] if is_faulty else BATCH)
        with patch.object(FastPolicy, "logits", side_effect=KeyError):
            attempt(built.learner.logprobs, BATCH if is_faulty else [], reference=True)
        support.assert_plain_gradients(built)
        support.check_against_plain(built)
        return errors

    *others, faulty = ranks.run(run, folders["dense"])
    assert faulty == [ZeroDivisionError, RunError, ValueError, KeyError]
    assert others == [[PeerError, RunError, PeerError, PeerError]] * 3


def test_wrong_logits_on_one_rank_keep_every_rank_off_the_fast_path(ranks, folders):
    def run(folder, tp):
        logits, shift = FastPolicy.logits, int(distributed.get_rank() == 2)
        with patch.object(FastPolicy, "logits", lambda *args: logits(*args).roll(shift, 1)):
            return support.build(folder, support.mesh(tp=tp)).engine.describe()["path"]

    assert ranks.run(run, folders["dense"], 1) == ["general"] * 4
    for error in ranks.outcomes(run, folders["dense"], 2):
        assert isinstance(error, InputError)
        assert "tensor_parallel needs the fast path" in str(error)


def test_a_failed_collective_call_in_the_probe_is_not_blamed_on_the_model(ranks, folders):
    def run(folder):
        with patch.object(distributed, "all_reduce", side_effect=RuntimeError("NCCL error")):
            support.build(folder, support.mesh(tp=2))

    for error in ranks.outcomes(run, folders["dense"]):
        assert isinstance(error, CollectiveError)
        assert "NCCL error" in str(error)
