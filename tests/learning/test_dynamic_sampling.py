from covey.learning.advantages import sampled_kind
from covey.learning.dynamic_sampling import Round, dynamic_sampling
from covey.learning.metrics import group_metrics
from tests.learning.steps import algorithm, episode, group

MIXED, FLAT = (0, 1), (1, 1)


def fill(prompts, mixed_per_round, **settings):
    """The prompts asked for in each round, and then all that dynamic sampling returns."""
    asked = []

    def rollout(round):
        assert len(round.earlier) == sum(asked)
        asked.append(round.prompts)
        mixed = mixed_per_round[round.index]
        return [group(*FLAT if i >= mixed else MIXED) for i in reversed(range(round.prompts))]

    return asked, *dynamic_sampling(rollout, Round(1, 0, prompts), algorithm(**settings))


def all_wrong(group):
    return sampled_kind(group) == "all_wrong"


def kinds(groups):
    return [tuple(member.reward for member in each.episodes) for each in groups]


def test_without_dynamic_sampling_it_asks_once_and_keeps_everything_in_order(caplog):
    asked, sampled, kept, metrics = fill(4, [1])
    assert asked == [4]
    assert kinds(kept) == [FLAT, FLAT, FLAT, MIXED]
    assert kinds(sampled) == kinds(kept) and not metrics and not caplog.text


def test_it_asks_for_what_the_pass_rate_suggests(caplog):
    asked, sampled, kept, metrics = fill(8, [6, 1, 2], dynamic_sampling=True)
    assert asked == [8, 3, 2]
    assert kinds(kept) == [MIXED] * 8
    assert len(sampled) == 13
    assert metrics == {"groups/resampled": 5, "groups/filled": 0}
    assert not caplog.text


def test_when_the_rounds_run_out_flat_groups_fill_the_step(caplog):
    asked, sampled, kept, metrics = fill(4, [0, 1, 0], dynamic_sampling=True, resample_rounds=2)
    assert asked == [4, 4, 16]
    assert kinds(kept) == [MIXED, FLAT, FLAT, FLAT]
    assert len(sampled) == 24
    assert metrics == {"groups/resampled": 20, "groups/filled": 3}
    assert len(caplog.records) == 1 and "1 of the 4" in caplog.text


def test_an_injected_reference_makes_a_group_worth_keeping_but_not_right():
    rescued = group(0, 0, episode(1, logprobs=None))
    dynamic = algorithm(dynamic_sampling=True)
    sampled, _, _ = dynamic_sampling(lambda _: [rescued], Round(1, 0, 1), dynamic)
    assert len(sampled) == 1
    assert all_wrong(rescued)


def test_group_metrics():
    groups = [group(1, 1), group(0, 0), group(0.2, 0.2, None), group(0, 1), group(None, None)]
    assert [all_wrong(each) for each in groups] == [False, True, True, False, False]
    assert group_metrics(groups) == {
        "frac_reward_zero_std": 0.75,
        "groups/all_right": 0.25,
        "groups/all_wrong": 0.5,
        "groups/mixed": 0.25,
    }
    assert set(group_metrics(groups[-1:]).values()) == {None}
