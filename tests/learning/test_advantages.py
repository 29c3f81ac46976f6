from itertools import product
from statistics import mean, stdev

import pytest
import torch
from pytest import approx

from covey.config.algorithm import PRESETS
from covey.learning.advantages import compute_advantages
from covey.types import Turn
from tests.learning.steps import advantages_of, episode, group, stage


def credit(*groups, **settings):
    groups = [group(*members) for members in groups]
    compute_advantages(groups, stage(**settings).estimator)
    return advantages_of(groups)


def test_an_unscored_episode_is_in_neither_the_statistics_nor_the_loss():
    assert credit([1, None, 0], [None, None]) == [[0.5, None, -0.5], [None, None]]


@pytest.mark.parametrize("scale", ["none", "group", "batch", "gdpo"])
def test_a_step_with_no_score_at_all_has_no_advantages(scale):
    assert credit([None, None], scale=scale) == [[None, None]]


@pytest.mark.parametrize("advantage", ["group", "rloo", "reinforce++"])
@pytest.mark.parametrize("scale", ["none", "group", "batch", "gdpo"])
def test_flat_groups_get_exactly_zero(advantage, scale):
    flat = [[0.1] * 7, [0.1 + 0.2, 0.3], [1e9 + 0.1 + 0.2, 1e9 + 0.3], [5.0], [1, None]]
    found = credit(*flat, [0, 1], advantage=advantage, scale=scale)
    assert found[:-1] == [[0] * 7, [0, 0], [0, 0], [0], [0, None]]


@pytest.mark.parametrize(
    "settings",
    [
        *({"preset": name} for name in PRESETS),
        *(
            {"advantage": advantage, "scale": scale}
            for advantage in ("group", "rloo", "reinforce++")
            for scale in ("none", "group", "batch", "gdpo")
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("offset", [1e9, -1e9])
def test_a_large_offset_leaves_the_advantages_alone(settings, offset):
    def advantages(base):
        rewards = [[0, 1, 0.25, 0.7], [0.5, 0.75]]
        return credit(*([drifted(base + x, x) for x in own] for own in rewards), **settings)

    assert advantages(offset) == [approx(own, abs=1e-5) for own in advantages(0)]


def test_a_small_real_difference_is_not_flat():
    assert credit([0, 2e-9]) == [approx([-1e-9, 1e-9], abs=0)]


def test_groups_of_unequal_size_are_each_centred_on_their_own_mean():
    rewards = [[1] + [0] * 7, [1] * 4 + [0] * 4, [3, 2, 2, 2, 1]]
    assert credit(*rewards) == [approx([r - mean(own) for r in own]) for own in rewards]


REWARDS = [[1, 0, 0, 3], [10, 12], [4, 4]]
CENTRED = [[0, -1, -1, 2], [-1, 1], [0, 0]]
LEFT_OUT = [[0, -4 / 3, -4 / 3, 8 / 3], [-2, 2], [0, 0]]


@pytest.mark.parametrize(
    ("settings", "numerators", "stds"),
    [
        ({"scale": "group"}, CENTRED, [stdev(own) for own in REWARDS]),
        ({"scale": "batch"}, CENTRED, [stdev([1, 0, 0, 3, 10, 12, 4, 4])] * 3),
        ({"advantage": "rloo", "scale": "group"}, LEFT_OUT, [stdev(own) for own in REWARDS]),
        ({"advantage": "reinforce++", "scale": "batch"}, CENTRED, [(8 / 7) ** 0.5] * 3),
    ],
)
def test_scalings(settings, numerators, stds):
    expected = [[a / (std + 1e-4) for a in own] for own, std in zip(numerators, stds, strict=True)]
    assert credit(*REWARDS, **settings) == [approx(own) for own in expected]


def test_gdpo_standardises_each_function_so_that_its_size_does_not_matter():
    def standard(values):
        return [(v - mean(values)) / (stdev(values) + 1e-4) for v in values]

    right, long = [1, 0, 0, 1], [100, 300, None, 200]
    members = [
        episode(a + 0.5 * (b or 0), rewards={"right": a, "long": b})
        for a, b in zip(right, long, strict=True)
    ]
    first, second, fourth = standard([100, 300, 200])
    sums = [a + 0.5 * b for a, b in zip(standard(right), [first, second, 0, fourth], strict=True)]

    found = credit(members, scale="gdpo", reward_weights={"right": 1, "long": 0.5})

    assert found == [approx(standard(sums))]


def drifted(reward, drift):
    return episode(reward, reference_logprobs=torch.tensor([-1.0 - drift, -2.0]))


def test_kl_in_the_reward_moves_advantages_but_not_the_reward():
    members = [drifted(1, 2), drifted(1, 0)]
    assert credit(members, kl=0.1, kl_in_reward=True) == [approx([-0.1, 0.1])]
    assert [member.reward for member in members] == [1, 1]


def test_drop_flat_goes_by_the_reward_without_kl():
    members = [drifted(1, 2), drifted(1, 0)]
    assert credit(members, kl=0.1, kl_in_reward=True, drop_flat=True) == [[None, None]]


def test_dropped_groups_are_not_in_the_steps_std():
    alone = credit([1, 0], scale="batch")
    assert credit([1, 0], [9, 9], scale="batch", drop_flat=True) == [*alone, [None, None]]


def test_flat_advantage_goes_by_whether_the_mean_is_above_a_half():
    found = credit([1, 1], [0.5, 0.5], [0, None], [1, 0], flat_advantage=0.25)
    assert found == [[0.25, 0.25], [-0.25, -0.25], [-0.25, None], [0.5, -0.5]]


def test_a_masked_episode_stays_in_its_groups_mean():
    members = [episode(0, finish="length"), 0, 0, 1]
    assert credit(members, mask_truncated=True) == [[None, -0.25, -0.25, 0.75]]


def test_an_injected_reference_is_in_its_groups_mean():
    assert credit([0, 0, 0, episode(1, logprobs=None)]) == [[-0.25, -0.25, -0.25, 0.75]]


def played(*rewards, final=0.0, weight=1.0):
    """Turn t has t + 1 tokens."""
    turns = [Turn(index + 1, reward) for index, reward in enumerate(rewards)]
    mask = [0] + [bit for turn in turns for bit in [1] * turn.sampled + [0]]
    return episode(
        weight * sum(rewards) + final,
        rewards={"env": sum(rewards), "score": final},
        turns=turns,
        mask=mask,
        tokens=[5] * len(mask),
        logprobs=torch.zeros(sum(mask)),
    )


def by_turn(members, weight=1.0, **settings):
    weights = {"env": weight, "score": 1.0}
    compute_advantages(
        [group(*members)], stage(credit="turn", reward_weights=weights, **settings).estimator
    )
    parts = [e.token_advantages.split([turn.sampled for turn in e.turns]) for e in members]
    return [[part.unique().item() for part in own] for own in parts]


def test_a_turn_is_credited_with_its_reward_to_go_less_that_of_those_who_reach_it():
    members = [played(1, 0, 2, final=1, weight=2), played(0, 1, weight=2), played(0, weight=2)]
    # To go: [7, 5, 5], [2, 2] and [0]. The first is alone at its third turn.
    assert by_turn(members, weight=2) == [[4, 1.5, 4], [-1, -1.5], [-3]]
    assert [member.advantage for member in members] == [4, -1, -3]


def test_breaking_off_dodges_no_penalty_that_is_still_to_come():
    honest, broken = played(0, -1, -1), played(-2, 0)
    broken.failure = "step raised"
    # Both total -2. From the second turn the honest one has -2 to come, and the other gets no more.
    assert by_turn([honest, broken]) == [[0, 0, 0], [0, 0]]


def test_each_turn_is_scaled_by_its_own_spread_even_in_a_flat_group():
    size = 0.5 / (stdev([0, 1]) + 1e-4)
    found = by_turn([played(1, 0), played(0, 1)], scale="group")
    assert found == [[0, approx(-size)], [0, approx(size)]]


def test_credit_by_turn_is_unbiased():
    """Enumerates groups of three in a game where each turn's coin decides whether it goes on."""
    logits = torch.tensor([0.3, -0.5, 0.8], dtype=torch.float64, requires_grad=True)
    games = {(0,): [0.4], (1, 0): [0.1, 1], (1, 1, 0): [0.1, -0.3, 0], (1, 1, 1): [0.1, -0.3, 2]}

    def logprobs(coins):
        return torch.nn.functional.logsigmoid(logits[: len(coins)] * (2 * torch.tensor(coins) - 1))

    value = sum(logprobs(coins).sum().exp() * sum(rewards) for coins, rewards in games.items())
    surrogate = 0
    for three in product(games, repeat=3):
        chance = sum(logprobs(coins).sum() for coins in three).exp().detach()
        advantages = by_turn([played(*games[coins]) for coins in three], advantage="rloo")
        surrogate += chance * (torch.tensor(advantages[0]) * logprobs(three[0])).sum()
    expected, found = (torch.autograd.grad(each, logits)[0] for each in (value, surrogate))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_a_teacher_adds_to_each_turns_credit_and_a_masked_episode_has_none():
    members = [played(1, 0), played(0, 0), played(0, 0)]
    members[2].finish = "length"
    for member in members:
        member.teacher_logprobs = torch.tensor([-1.0, -100.0, torch.nan])
    settings = {"credit": "turn", "teacher_coef": 0.5, "mask_truncated": True}
    compute_advantages([group(*members)], stage(reward_weights={"env": 1.0}, **settings).estimator)
    assert members[0].token_advantages.tolist() == approx([2 / 3 - 0.5, -10, 0])
    assert members[2].advantage is members[2].token_advantages is None


@pytest.mark.parametrize(("preset", "expected"), [("covey", [0.5, -0.5]), ("sft", [1, 1])])
def test_an_episode_that_failed_before_any_reply_is_in_nothing(preset, expected):
    broken = episode(5, failure="it raised", tokens=[], mask=[], logprobs=torch.empty(0))
    assert credit([1, 0, broken], preset=preset) == [[*expected, None]]
