import copy
import json
import math
import random
from itertools import chain, pairwise

import pytest
import torch
from pytest import approx

from covey.config.algorithm import PRESETS
from covey.errors import InputError, RunError
from covey.learning.advantages import compute_advantages
from covey.learning.update import update
from covey.types import Sampling
from tests import engines
from tests.learning import steps
from tests.learning.steps import Watched, assert_same_gradient, episodes_of, run_step, stage

FLAT = [[1, 1], [0, 0, 0]]


@pytest.fixture
def built(tiny_model):
    return engines.build(tiny_model())


@pytest.fixture
def groups(built):
    return steps.sample_groups(built.sampler)


def gradient(built, groups, **settings):
    learner = Watched(built)
    run_step(stage(**settings), copy.deepcopy(groups), learner)
    (only,) = learner.updates
    return only.gradient


def random_step(built, seed):
    """Groups of random sizes and rewards, some unscored, for a learner that has moved on."""
    rng = random.Random(seed)
    choices = [0, 0, 1, 0.3, None]
    rewards = [[1, *rng.choices(choices, k=rng.randint(1, 5)), 0] for _ in range(3)] + FLAT
    groups = steps.sample_groups(built.sampler, rewards)
    steps.stir(built.parameters, 0.1, seed)
    return rng, groups


@pytest.mark.parametrize(("seed", "preset"), list(enumerate(sorted(PRESETS.keys() - {"sft"}))))
def test_neither_order_nor_micro_batching_changes_the_gradient(built, seed, preset, monkeypatch):
    rng, groups = random_step(built, seed)
    whole = gradient(built, groups, preset=preset)

    rng.shuffle(groups)
    for group in groups:
        rng.shuffle(group.episodes)
    assert_same_gradient(gradient(built, groups, preset=preset), whole)

    def in_four(batch, loss, backward=built.learner.backward):
        cuts = [0, *sorted(rng.sample(range(1, len(batch)), 3)), len(batch)]
        return [
            scores
            for start, end in pairwise(cuts)
            for scores in backward(batch[start:end], lambda i, s, start=start: loss(start + i, s))
        ]

    monkeypatch.setattr(built.learner, "backward", in_four)
    assert_same_gradient(gradient(built, groups, preset=preset), whole)


@pytest.mark.parametrize("seed", range(4))
def test_a_constant_added_to_a_groups_rewards_changes_nothing(built, seed):
    rng, groups = random_step(built, seed)
    before = gradient(built, groups)
    for group in groups:
        constant = rng.uniform(-1000, 1000)
        for episode in group.episodes:
            episode.reward = None if episode.reward is None else episode.reward + constant
    assert_same_gradient(gradient(built, groups), before)


@pytest.mark.parametrize("top_logprobs", [0, 3, 32])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(top_k=5),
        Sampling(top_p=0.9),
        Sampling(repetition_penalty=1.5),
        Sampling(0.7, 20, 0.8, 1.3),
    ],
)
def test_with_equal_weights_the_ratio_is_1_however_tokens_are_sampled(
    built, sampling, top_logprobs
):
    groups = steps.sample_groups(built.sampler, sampling=sampling, top_logprobs=top_logprobs)
    metrics = run_step(stage(sampling, centering=top_logprobs), groups, built.learner).metrics

    assert metrics["gap/abs_max"] < 1e-4
    assert metrics["weight/clipped"] == 0
    assert metrics.get("centering/residual_max", 0) < 1e-4


def test_the_figures_are_those_of_an_independent_pass(tiny_model, built, groups):
    sampled_by, _ = engines.plain_twin(tiny_model(), built)
    steps.stir(built.parameters, 0.15, seed=0)
    model, _ = engines.plain_twin(tiny_model(), built)
    metrics = run_step(stage(), groups, built.learner).metrics

    trained = [episode for episode in episodes_of(groups) if episode.advantage]
    ids = torch.tensor([token for episode in trained for token in episode.completion_ids])[:, None]
    with torch.no_grad():
        q, p = (
            torch.cat([engines.plain_logprobs(m, e.tokens, e.mask) for e in trained])
            for m in (sampled_by, model)
        )
    gap, head = (q - p).gather(1, ids), q.topk(32).indices
    q, p = q.gather(1, head).exp(), p.gather(1, head).exp()
    rho = (1 - q.sum(1, keepdim=True)) / (1 - p.sum(1, keepdim=True))
    residual = torch.minimum(p, 2 * q) - (2 * rho).clamp(max=1) * p
    expected = {
        "gap/mean": gap.mean(),
        "gap/abs_mean": gap.abs().mean(),
        "gap/abs_p99": gap.abs().quantile(0.99, interpolation="higher"),
        "gap/abs_max": gap.abs().max(),
        "weight/clipped": (gap < -math.log(2)).float().mean(),
        "centering/abs_mean": (residual * p.log()).sum(1).abs().mean(),
        "centering/abs_mean_unweighted": ((q - rho * p) * p.log()).sum(1).abs().mean(),
        "centering/residual_max": residual.abs().max(),
        "centering/head_mass": q.sum(1).mean(),
        "tokens/trained": len(ids),
        "adv_nonzero": 11 / 15,
    }
    assert min(abs(value) for value in expected.values()) > 0
    assert {key: metrics[key] for key in expected} == approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-3
    )


def test_a_control_run_logs_centering_and_applies_none(built, groups):
    steps.stir(built.parameters, 0.15, seed=0)
    uncentred = gradient(built, groups, centering=0)

    assert_same_gradient(gradient(built, groups, log_centering=32), uncentred)
    assert (gradient(built, groups) - uncentred).norm() > 1e-3 * uncentred.norm()
    logged = run_step(stage(preset="gspo", log_centering=32), groups, built.learner).metrics
    assert logged["centering/abs_mean"] == logged["centering/abs_mean_unweighted"] > 0


@pytest.mark.parametrize(
    ("settings", "passes", "trained"),
    [
        ({}, [], 11),
        ({"epochs": 2}, [], 11),
        ({"preset": "dr_grpo"}, [], 11),
        ({"preset": "dr_grpo", "epochs": 2}, [("policy", 11)], 11),
        ({"preset": "grpo"}, [("reference", 15)], 15),
        ({"preset": "grpo", "drop_flat": True}, [("reference", 11)], 11),
        ({"preset": "rloo"}, [("reference", 15), ("policy", 15)], 15),
        ({"kl": 0.1, "kl_in_reward": True}, [("reference", 15)], 15),
    ],
)
def test_no_forward_pass_is_wasted(built, groups, settings, passes, trained):
    learner = Watched(built)
    run_step(stage(**settings), groups, learner)
    assert learner.passes == passes
    assert len(learner.batches[0]) == trained


def test_flat_groups_count_in_the_denominator_unless_they_are_dropped(built, groups):
    tokens = [sum(sum(episode.mask) for episode in group.episodes) for group in groups]
    share = 1 - tokens[2] / sum(tokens)
    assert_same_gradient(gradient(built, groups), share * gradient(built, groups, drop_flat=True))


def test_a_step_of_flat_groups_takes_no_update_but_measures_the_gap(built, groups):
    chosen, learner = stage(), Watched(built)
    outcome = run_step(chosen, steps.sample_groups(built.sampler, FLAT), learner)

    assert not learner.batches and not learner.updates and not steps.update_lines(outcome)
    assert outcome.metrics["grad_norm"] is None and outcome.metrics["tokens/trained"] == 0
    assert outcome.metrics["gap/abs_max"] < 1e-4
    assert outcome.metrics.keys() == run_step(chosen, groups, learner).metrics.keys()


@pytest.mark.parametrize("preset", ["covey", "grpo", "rloo"])
def test_when_every_episode_is_masked_there_is_no_update(built, groups, preset, caplog):
    for episode in episodes_of(groups):
        episode.finish = "length"
    learner = Watched(built)
    outcome = run_step(stage(preset=preset, mask_truncated=True), groups, learner)

    assert not learner.updates
    assert "rollout.max_tokens (10)" in caplog.text
    json.dumps(outcome.metrics, allow_nan=False)


def test_an_injected_reference_trains_as_plain_likelihood(tiny_model, built):
    sampling = Sampling(top_k=2)
    (group,) = steps.sample_groups(built.sampler, [[0, 0, 0, 1]], sampling)
    reference = group.episodes[-1] = steps.episode(1, logprobs=None)
    chosen, learner = stage(sampling, reduce="sum"), Watched(built)
    compute_advantages([group], chosen.estimator)
    for episode in group.episodes[:-1]:
        episode.advantage = 0.0
    update(learner, [group], chosen.objective, chosen.scheduler, 1)

    model, trained = engines.plain_twin(tiny_model(), built)
    logprobs = engines.plain_logprobs(model, reference.tokens, reference.mask)
    (-0.75 * logprobs[[0, 1], reference.completion_ids].sum()).backward()
    assert_same_gradient(learner.updates[0].gradient, engines.gradient(trained))


def test_a_warning_says_when_nearly_every_weight_is_clamped(tiny_model, caplog):
    built = engines.build(tiny_model(max_position_embeddings=2048), longest=2048)
    trace = engines.trace([0], [5, 6, 7, 8] * 500)
    (scores,) = built.learner.logprobs([trace])
    fields = {"tokens": trace.tokens, "mask": trace.mask, "logprobs": scores.untruncated - 0.05}
    group = steps.group(steps.episode(1, **fields), steps.episode(0, **fields))
    chosen = stage(preset="reinforce", weight={"name": "ppo", "level": "product"})

    metrics = run_step(chosen, [group], built.learner).metrics
    run_step(chosen, [group], built.learner)

    assert math.isfinite(metrics["grad_norm"])
    assert metrics["weight/clipped"] == metrics["weight/dropped"] == 0.5
    assert caplog.text.count("algorithm.weight clipped or dropped 100%") == 1


def cuts(built, groups, step=1, **settings):
    learner = Watched(built)
    outcome = run_step(stage(preset="grpo", **settings), groups, learner, step)
    assert (
        len(steps.update_lines(outcome))
        == len(learner.updates)
        == outcome.metrics["updates/applied"]
    )
    return learner.batches


def test_each_pass_is_a_fresh_seeded_shuffle_of_all_episodes(built, groups):
    batches = cuts(built, groups, epochs=2, minibatches=4)
    everything = sorted(tuple(episode.tokens) for episode in episodes_of(groups))

    assert [len(batch) for batch in batches] == [3, 4, 4, 4] * 2
    assert sorted(chain(*batches[:4])) == sorted(chain(*batches[4:])) == everything
    assert batches[:4] != batches[4:]
    assert batches == cuts(built, groups, epochs=2, minibatches=4)
    assert batches != cuts(built, groups, epochs=2, minibatches=4, step=2)
    assert batches != cuts(built, groups, epochs=2, minibatches=4, seed=1)


def test_minibatch_size_counts_episodes_after_flat_groups_have_left(built, groups):
    batches = cuts(built, groups, minibatch_size=4, drop_flat=True)
    assert [len(batch) for batch in batches] == [4, 4, 3]


def test_more_minibatches_than_episodes_is_refused():
    with pytest.raises(InputError, match="only 16 episodes"):
        stage(minibatches=17)


@pytest.mark.parametrize("settings", [{}, {"preset": "dr_grpo"}])
def test_the_gap_is_from_before_the_first_update(built, groups, settings):
    outcome = run_step(stage(epochs=2, **settings), groups, Watched(built, drift=0.2))
    first, second = (
        line["weight/clipped"] + line["weight/dropped"] for line in steps.update_lines(outcome)
    )
    assert outcome.metrics["gap/abs_max"] < 1e-4
    assert first == 0 < second


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        ({}, [1] * 6),
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "linear", "warmup": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 0.5}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_a_schedule_counts_updates_and_resumes(built, groups, optimizer, rates):
    learner, state = Watched(built), None
    for step in (1, 2, 3):
        chosen = stage(optimizer={"lr": 1e-3} | optimizer, steps=3, epochs=2)
        if state:
            chosen.scheduler.restore(json.loads(state))
        run_step(chosen, groups, learner, step)
        state = json.dumps(chosen.scheduler.state())
    assert [each.lr * 1e3 for each in learner.updates] == approx(rates)


def test_a_lengthened_run_keeps_its_warm_up():
    optimizer = {"lr": 1, "warmup": 0.1, "schedule": "inverse_sqrt"}
    short, long = (stage(optimizer=optimizer, steps=steps).scheduler for steps in (10, 200))
    short.applied = 10
    long.restore(short.state())
    assert long.lr == approx(1 / math.sqrt(1 + 9 / 4))


@pytest.mark.parametrize(("fault", "what"), [("logprob", "loss"), ("gradient", "gradient")])
def test_what_is_not_finite_never_reaches_the_weights(built, groups, fault, what, caplog):
    chosen, learner = stage(optimizer={"lr": 0.1}), built.learner

    def bad_step():
        spoiled = copy.deepcopy(groups)
        if fault == "logprob":
            spoiled[0].episodes[0].logprobs[0] = math.nan
        else:
            parameter = next(iter(built.parameters.values()))
            parameter.grad = torch.full_like(parameter, math.inf)
        before = engines.flat(built.parameters.values())
        try:
            return run_step(chosen, spoiled, learner)
        finally:
            assert torch.equal(engines.flat(built.parameters.values()), before)

    outcome = bad_step()
    assert outcome.metrics["updates/skipped"] == 1 and steps.update_lines(outcome)[0]["skipped"]
    assert f"the {what} is not finite" in caplog.text
    json.dumps([outcome.metrics, steps.update_lines(outcome)], allow_nan=False)

    assert math.isfinite(run_step(chosen, groups, learner).metrics["grad_norm"])
    bad_step()
    bad_step()
    with pytest.raises(RunError, match="3 updates in a row"):
        bad_step()
    assert chosen.scheduler.state()["updates"] == 1


def test_a_step_that_has_changed_the_weights_ends_before_the_run_stops(built, groups):
    chosen, learner = stage(epochs=5), Watched(built, drift=math.nan)
    assert run_step(chosen, groups, learner).metrics["updates/skipped"] == 4
    with pytest.raises(RunError):
        run_step(chosen, groups, learner)
