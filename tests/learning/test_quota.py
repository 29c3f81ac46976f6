from covey.learning import DynamicSampling, all_wrong, group_metrics
from tests.learning.steps import algorithm, episode, group

MIXED, FLAT = (0, 1), (1, 1)


def fill(quota, mixed_per_round):
    asked = []
    while wanted := quota.wanted():
        mixed = mixed_per_round[quota.round]
        quota.add([group(*FLAT if i >= mixed else MIXED) for i in reversed(range(wanted))])
        asked.append(wanted)
    return asked


def kinds(groups):
    return [tuple(member.reward for member in each.episodes) for each in groups]


def test_without_dynamic_sampling_it_asks_once_and_keeps_everything_in_order(caplog):
    quota = DynamicSampling(algorithm(), 4)
    assert fill(quota, [1]) == [4]
    assert kinds(quota.kept()) == [FLAT, FLAT, FLAT, MIXED]
    assert not quota.metrics() and not caplog.text


def test_it_asks_for_what_the_pass_rate_suggests(caplog):
    quota = DynamicSampling(algorithm(dynamic_sampling=True), 8)
    assert fill(quota, [6, 1, 2]) == [8, 3, 2]
    assert kinds(quota.kept()) == [MIXED] * 8
    assert len(quota.sampled) == 13
    assert quota.metrics() == {"groups/resampled": 5, "groups/filled": 0}
    assert not caplog.text


def test_when_the_rounds_run_out_flat_groups_fill_the_step(caplog):
    quota = DynamicSampling(algorithm(dynamic_sampling=True, resample_rounds=2), 4)
    assert fill(quota, [0, 1, 0]) == [4, 4, 16]
    assert kinds(quota.kept()) == [MIXED, FLAT, FLAT, FLAT]
    assert quota.metrics() == {"groups/resampled": 20, "groups/filled": 3}
    assert len(caplog.records) == 1 and "1 of the 4" in caplog.text


def test_an_injected_reference_makes_a_group_worth_keeping_but_not_right():
    rescued = group(0, 0, episode(1, logprobs=None))
    quota = DynamicSampling(algorithm(dynamic_sampling=True), 1)
    quota.add([rescued])
    assert quota.wanted() == 0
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
