"""The diagnosis on written-out figures: what it must leave alone, and its rarer branches."""

import pytest

from covey.config import load
from covey.monitor.diagnosis import Diagnosis
from covey.monitor.symptoms import Finding, StageInfo, refine_too_hard

SOUND = {
    **{"reward": 0.5, "rewards/number/mean": 0.5, "rewards/number/std": 0.5, "unscored": 0},
    **{"frac_reward_zero_std": 0.5, "groups/mixed": 0.5, "adv_nonzero": 0.5},
    **{"groups/all_right": 0.25, "groups/all_wrong": 0.25, "truncated": 0.0, "entropy": 1.0},
    **{"tokens/sampled": 640, "length/mean": 10.0, "gap/abs_mean": 0.01},
}


def diagnose(lines, evaluations=(), engine=None, overrides=()):
    setup = StageInfo(1, load({"model": "m", "rewards": ["number"]}, overrides), {}, engine or {})
    diagnosis = Diagnosis([setup], evaluations)
    for step, line in enumerate(lines, 1):
        diagnosis.add(SOUND | line | {"step": step})
    return {key: case for (_, key), case in diagnosis.occurrences.items()}


def evaluation(step, reward, half, data="a"):
    return {
        "step": step,
        "reward": reward,
        "interval": [reward - half, reward + half],
        "data": data,
    }


def rising(steps):
    return [{"reward": step / steps} for step in range(steps)]


def test_entropy_may_fall_while_a_task_is_learnt():
    learnt = {"entropy": 0.01, "groups/mixed": 0.1, "reward": 0.9}
    assert diagnose([{}] * 5 + [learnt] * 30) == {}
    assert list(diagnose([{}] * 5 + [learnt | {"reward": 0.5}] * 30)) == ["entropy"]


def test_flat_groups_are_no_fault_where_they_train():
    flat = {"frac_reward_zero_std": 1.0, "groups/all_right": 0.3, "groups/all_wrong": 0.7}
    idle, own_advantage = (flat | {"adv_nonzero": share} for share in (0.0, 0.3))
    assert list(diagnose([idle] * 20)) == ["flat"]
    assert diagnose([own_advantage] * 20) == {}
    assert diagnose([idle] * 20, overrides=["rollout.group_size=1"]) == {}


def test_a_finding_that_passes_is_kept_with_its_steps():
    case = diagnose([{}] * 20 + [{"truncated": 1.0}] * 20 + [{}] * 20)["truncated"]
    assert (case.first, case.last, case.holds) == (26, 40, False)


def test_early_cut_offs_that_are_dying_out_are_left_alone():
    assert diagnose([{"truncated": 1 - step / 20} for step in range(20)]) == {}
    assert list(diagnose([{"truncated": max(1 - step / 20, 0.6)} for step in range(20)])) == [
        "truncated"
    ]


def test_a_steady_gap_is_left_alone_unless_it_is_wide():
    assert diagnose([{"gap/abs_mean": 0.15}] * 30) == {}
    assert diagnose([{"gap/abs_mean": 1e-7 * 1.3**step} for step in range(30)]) == {}
    wide = diagnose([{"gap/abs_mean": 0.8}] * 30, engine={"sampler_precision": "int8"})
    assert "far from" in wide["gap"].finding.title
    assert 'sampler.precision = "same"' in wide["gap"].finding.fix


def test_a_reward_that_is_saturated_has_varied():
    full = {"rewards/form/mean": 1.0, "rewards/form/std": 0.0}
    assert diagnose([{"rewards/form/mean": 0.9, "rewards/form/std": 0.3}] + [full] * 30) == {}
    assert list(diagnose([full] * 30)) == ["constant/form"]


def test_an_agents_constant_reward_is_a_fault_only_if_no_other_reward_scores():
    constant, agent = {"rewards/env/mean": 0.5, "rewards/env/std": 0.0}, ["agent=a.py:solve"]
    other = {"rewards/number/mean": 0.5, "rewards/number/std": 0.3}
    assert diagnose([constant | other] * 30, overrides=agent) == {}
    alone = [*agent, 'rewards=[{name="number", weight=0}]']
    assert list(diagnose([constant | other] * 30, overrides=alone)) == ["constant/env"]


@pytest.mark.parametrize(
    ("part", "overrides", "setting"),
    [
        ("rewards/number", [], "reward_timeout (60 s)"),
        ("env", [], "env_timeout (60 s)"),
        ("env", ["agent=a.py:solve"], "agent.timeout (600 s)"),
    ],
)
def test_time_outs_name_their_limit(part, overrides, setting):
    late = {f"{part}/failures": 0, f"{part}/timeouts": 40, "unscored": 40}
    [case] = diagnose([late] * 20, overrides=overrides).values()
    assert "Of 640 episodes in steps 11 to 20" in case.finding.evidence
    assert setting in case.finding.fix


@pytest.mark.parametrize(
    ("lines", "last", "overfits"),
    [
        (rising(40), evaluation(40, 0.3, 0.1), True),
        (rising(40), evaluation(40, 0.4, 0.1), False),
        (rising(40), evaluation(40, 0.3, 0.1, data="b"), False),
        (rising(40), evaluation(41, 0.3, 0.1), False),
        (rising(40)[::-1], evaluation(40, 0.3, 0.1), False),
    ],
    ids=["falls", "within the interval", "other data", "not reached yet", "training falls too"],
)
def test_overfitting_needs_both_changes_to_be_real(lines, last, overfits):
    assert ("overfits" in diagnose(lines, [evaluation(0, 0.5, 0.1), last])) == overfits


def test_any_figure_may_be_null():
    assert diagnose([dict.fromkeys(SOUND)] * 30, [{"step": 0, "reward": None}]) == {}


@pytest.mark.parametrize(
    ("text", "gold", "key"),
    [
        ("So it is 1,200.", "1200", "unread"),
        ("I cannot say.", "12", "unread"),
        ("12 + 1 is 14", "12", "too_hard"),
        ("Think.\nThe city is paris.", "Paris", "unread"),
        ("Paris or Rome?\nRome.", "Paris", "too_hard"),
        ("It is a guess: B", "A", "too_hard"),
        ("anything", None, "too_hard"),
    ],
)
def test_an_unread_answer_is_told_from_a_wrong_one(text, gold, key):
    assert refine_too_hard(Finding("too_hard", "", "", ""), [(text, gold)] * 4).key == key


def test_a_quoted_completion_holds_no_control_code():
    found = refine_too_hard(Finding("too_hard", "", "", ""), [("\x1b[J so 7", "7")] * 4)
    assert r'"\x1b[J so 7"' in found.evidence
