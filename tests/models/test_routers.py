"""Router replay: the sampler records each token's experts, and the learner uses them."""

from dataclasses import replace

import pytest
import torch

from covey.engine.scheduler import Scheduler
from covey.errors import InputError
from covey.models.fast import FastPolicy
from covey.models.fast.decoding import FastDecoding
from covey.models.fast.modules import ModuleDecoder
from covey.types import Request
from tests import engines, runs, tiny
from tests.engines import plain_logprobs, sample, spy, trace
from tests.models.test_families import FAMILIES
from tests.models.test_hybrids import EagerGraphs

SIX = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
SIGMOID = SIX | {"n_routed_experts": 6, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 6}),
    "qwen3": ("qwen3_moe", SIX | {"num_experts": 6, "norm_topk_prob": True}),
    "qwen3, raw gates": ("qwen3_moe", SIX | {"num_experts": 6, "norm_topk_prob": False}),
}
OTHERS = {
    "qwen2_moe": SIX | {"num_experts": 6, "shared_expert_intermediate_size": 16},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 4},
    "deepseek_v3": SIGMOID | LATENT | {"v_head_dim": 8, "num_key_value_heads": 4},
    "glm4_moe": SIGMOID | {"n_group": 3, "topk_group": 2},
    "granitemoe": {"num_local_experts": 6},
    "gemma4_text": FAMILIES["gemma4_text+experts"],
    "nemotron_h": FAMILIES["nemotron_h+experts"] | {"n_routed_experts": 6},
    "qwen3_5_moe_text": tiny.HYBRIDS["qwen3_5_moe_text"] | {"num_experts": 6},
}
GROUP_LIMITED = {"topk_method": "group_limited_greedy", "n_group": 3}
REQUESTS = [
    Request((0, *range(5, 7 + 3 * (n // 2))), n, 4 + 2 * n, 0, routes=True) for n in range(6)
]


@pytest.fixture(params=MODELS)
def folder(request, tiny_model):
    family, config = MODELS[request.param]
    return tiny_model(family, **config)


class Choosing(torch.overrides.TorchFunctionMode):
    """Notes the experts that the stock model's `topk` picks, or has it pick those given."""

    def __init__(self, routes=None):
        super().__init__()
        self.routes, self.chosen = routes, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is not torch.topk:
            return result
        experts = result.indices
        if self.routes is not None:
            experts = experts.clone()
            experts[: len(self.routes)] = self.routes[:, len(self.chosen)]
        self.chosen.append(experts)
        return args[0].gather(1, experts).clone(), experts


class OtherwiseInPrefill(torch.overrides.TorchFunctionMode):
    """Has a long pass pick other experts than decode steps do, as rounding can on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is not torch.topk or len(args[0]) < 32:
            return result
        experts = (result.indices + 1) % args[0].shape[1]
        return type(result)((args[0].gather(1, experts), experts))


def plain_scores(model, asked):
    with Choosing(asked.routes) as choosing:
        logprobs = plain_logprobs(model, asked.tokens, asked.mask).gather(1, asked.targets)
    return logprobs, torch.stack(choosing.chosen, dim=1)[:-1]


def assert_recorded(plain, request, completion):
    logprobs, routes = plain_scores(plain, trace(request.prompt, completion.tokens))
    torch.testing.assert_close(completion.logprobs, logprobs[:, 0], atol=1e-4, rtol=0)
    assert completion.routes.dtype == torch.int16
    assert torch.equal(completion.routes.long(), routes)


@pytest.fixture(params=["eager", "as with graphs"])
def decoding(request, monkeypatch):
    """With CUDA graphs a batch is padded, and is launched before the last one's tokens are read."""
    if request.param != "eager":
        monkeypatch.setattr(FastDecoding, "graphs", EagerGraphs())
        monkeypatch.setenv("COVEY_KERNELS", "plain")  # The C kernels take no padding row.


@pytest.mark.usefixtures("decoding")
def test_the_sampler_records_the_experts_of_every_token_and_turn(folder):
    built = engines.build(folder, routes=True)
    plain, _ = engines.plain_twin(folder, built)
    asked = [replace(request, max_episode_tokens=40) for request in REQUESTS]
    for _ in range(2):
        pairs = list(zip(asked, sample(built.sampler, asked), strict=True))
        for request, completion in pairs:
            assert_recorded(plain, request, completion)
        asked = [
            replace(r, prompt=(*r.prompt, *c.tokens, 9), shared_prefix_len=len(r.prompt))
            for r, c in pairs
        ]
    assert sample(built.sampler, [replace(REQUESTS[0], routes=False)])[0].routes is None


@pytest.mark.parametrize(("rank", "recompute"), [(0, False), (4, True)])
def test_the_learner_follows_the_routes_with_its_own_gates(folder, monkeypatch, rank, recompute):
    # PEFT's own choice of targets gives the routers adapters, through which they are trained.
    options = {"routes": True, "memory": 1 if recompute else None, "experts": "peft"}
    built = engines.build(folder, rank=rank, **options)
    plain, parameters = engines.plain_twin(folder, built)
    batch = [
        # As from a sampler that disagreed about every token. One trace keeps the learner's own.
        replace(trace(r.prompt, c.tokens), routes=(c.routes + 1) % 6 if r.seed else None)
        for r, c in zip(REQUESTS, sample(built.sampler, REQUESTS), strict=True)
    ]
    passes = spy(monkeypatch, FastPolicy, "hidden_states")
    found = built.learner.backward(batch, lambda index, scores: (index - 2) * scores.logprobs.sum())
    assert {options["recompute"] for _, options in passes} == {recompute}
    for index, (asked, scores) in enumerate(zip(batch, found, strict=True)):
        expected, _ = plain_scores(plain, asked)
        torch.testing.assert_close(scores.logprobs, expected, atol=1e-4, rtol=0)
        ((index - 2) * expected.sum()).backward()
    free, _ = plain_scores(plain, replace(batch[-1], routes=None))
    assert (found[-1].logprobs - free).abs().max() > 1e-3
    expected = engines.gradient(parameters)
    assert (engines.gradient(built.parameters) - expected).norm() < 1e-4 * expected.norm()
    routers = [name for name in parameters if ".gate." in name]
    assert len(routers) == (4 if rank else 2)
    for name in routers:
        assert parameters[name].grad.norm() > 1e-3
        torch.testing.assert_close(
            built.parameters[name].grad, parameters[name].grad, atol=1e-3, rtol=0
        )


def test_sequences_share_a_token_only_while_their_routes_agree(tiny_model, monkeypatch):
    folder = tiny_model(MODELS["qwen3"][0], **MODELS["qwen3"][1])
    built = engines.build(folder, routes=True)
    plain, _ = engines.plain_twin(folder, built)
    free = trace((0, 5, 6, 7), (8, 9, 10, 11))
    _, routes = plain_scores(plain, free)
    parting = routes.clone()
    parting[4, 1] = (parting[4, 1] + 1) % 6
    batch = [replace(free, routes=each.short()) for each in (routes, parting, routes)]
    passes = spy(monkeypatch, ModuleDecoder, "__call__")
    found = built.learner.logprobs(batch)
    assert [len(tokens) for (tokens, *_), _ in passes] == [7 + 3]
    assert (found[0].logprobs - found[1].logprobs).abs().max() > 1e-3
    for asked, scores in zip(batch, found, strict=True):
        torch.testing.assert_close(
            scores.logprobs, plain_scores(plain, asked)[0], atol=1e-4, rtol=0
        )


@pytest.mark.usefixtures("decoding")
def test_a_preempted_sequence_keeps_the_routes_that_it_was_sampled_with(tiny_model, monkeypatch):
    folder = tiny_model(MODELS["qwen3"][0], **MODELS["qwen3"][1])
    built = engines.build(folder, routes=True)
    plain, _ = engines.plain_twin(folder, built)
    built.engine.budget = replace(built.engine.budget, memory=built.engine.budget.of_cache(6, 4))
    preempted = spy(monkeypatch, Scheduler, "_preempt")
    asked = [Request((0, 5), n, 80, 0, routes=True, end_tokens=frozenset()) for n in range(4)]
    with OtherwiseInPrefill():
        completions = sample(built.engine.exact_sampler(), asked)
    assert preempted
    for request, completion in zip(asked, completions, strict=True):
        replayed = replace(trace(request.prompt, completion.tokens), routes=completion.routes)
        expected, _ = plain_scores(plain, replayed)
        torch.testing.assert_close(completion.logprobs, expected[:, 0], atol=1e-4, rtol=0)


def test_the_reference_picks_its_own_experts(folder):
    built = engines.build(folder, routes=True)
    [completion] = sample(built.sampler, REQUESTS[-1:])
    free = trace(REQUESTS[-1].prompt, completion.tokens)
    routed = replace(free, routes=(completion.routes + 1) % 6)
    one, other = built.learner.logprobs([free, routed], reference=True)
    torch.testing.assert_close(one.logprobs, other.logprobs)
    with pytest.raises(ValueError, match="do not cover"):
        built.learner.logprobs([replace(free, routes=completion.routes[:-1])])


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_replay_what_they_record(tmp_path, family):
    built = engines.build(tiny.save(tmp_path, family, **OTHERS[family]), rank=0, routes=True)
    [completion] = sample(built.sampler, REQUESTS[-1:])
    asked = replace(trace(REQUESTS[-1].prompt, completion.tokens), routes=completion.routes)
    same, moved = built.learner.logprobs([asked, replace(asked, routes=(asked.routes + 1) % 6)])
    torch.testing.assert_close(same.untruncated, completion.logprobs, atol=1e-4, rtol=0)
    assert (moved.untruncated - completion.logprobs).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("family", "config", "why"),
    [
        ("llama", {}, "no mixture"),
        ("gpt2", {}, "no mixture"),
        # Its router finds the best two without `topk`.
        ("phimoe", {"num_local_experts": 6}, "cannot be made to"),
        # Its router gives no weight to an expert of a group that it has rejected.
        ("deepseek_v2", OTHERS["deepseek_v3"] | GROUP_LIMITED, "cannot be made to"),
    ],
)
def test_a_model_that_cannot_replay_is_refused_as_the_run_starts(
    tiny_model, tmp_path, family, config, why
):
    with pytest.raises(InputError, match=f"algorithm.router_replay.*{why}"):
        runs.train(
            tiny_model(family, **config), tmp_path / "run", algorithm={"router_replay": True}
        )


def test_a_run_replays_what_it_sampled(tiny_model, tmp_path, monkeypatch):
    family, config = MODELS["qwen3"]
    passes = spy(monkeypatch, FastPolicy, "hidden_states")
    algorithm = {"router_replay": True, "minibatches": 2}
    run = runs.train(tiny_model(family, **config), tmp_path / "run", algorithm=algorithm)
    learning = [call for call in passes if "routes" in call[1]]  # The probe gives none.
    assert learning and all(each is not None for _, given in learning for each in given["routes"])
    assert all(line["gap/abs_max"] < 1e-3 and line["grad_norm"] > 0 for line in run.metrics)
