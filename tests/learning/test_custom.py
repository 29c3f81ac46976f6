"""Users' own functions. The good ones are read from the manual, so that its examples are true."""

import pickle
import re
from pathlib import Path

import pytest
import torch

from covey.errors import InputError
from covey.learning.advantages import compute_advantages
from covey.learning.custom import build_policy_loss
from tests import engines
from tests.learning import steps
from tests.learning.steps import Watched, assert_same_gradient, run_step, stage

MANUAL = Path(__file__).parents[2] / "docs" / "algorithms.md"


@pytest.fixture
def write(tmp_path):
    def spec(source, name="f"):
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path / 'mine.py'}:{name}"

    return spec


@pytest.fixture
def example(write):
    (source,) = re.findall(r"```python\n(# mine\.py\n.*?)```", MANUAL.read_text(), re.DOTALL)
    return lambda name: write(source, name)


@pytest.fixture
def gradient(tiny_model):
    def of_a_second_update(**settings):
        built = engines.build(tiny_model())
        learner = Watched(built, drift=0.2)
        run_step(stage(epochs=2, **settings), steps.sample_groups(built.sampler), learner)
        return learner.updates[1].gradient

    return of_a_second_update


def test_an_advantage_function_gets_each_groups_scored_episodes(example):
    groups = [steps.group(1, 0, None, 0, 0), steps.group(0, 0)]
    compute_advantages(groups, stage(advantage=example("max_rl")).estimator)
    assert steps.advantages_of(groups) == [pytest.approx([3, -1, None, -1, -1], abs=1e-4), [0, 0]]


def test_an_advantage_function_is_given_what_it_names_and_may_train_flat_groups(write):
    spec = write(
        "def f(lengths, rewards_by_name, k=3): return k * lengths + rewards_by_name['score']"
    )
    groups = [steps.group(0.5, 0.5)]
    compute_advantages(groups, stage(advantage=spec, scale="group").estimator)
    assert steps.advantages_of(groups) == [[6.5, 6.5]]


@pytest.mark.parametrize("centering", [0, 32])
def test_a_weight_rule_trains_as_the_same_table_does(example, gradient, centering):
    table = {"name": "is", "low": 0.5, "high": 2, "outside": "drop"}
    own = gradient(weight=example("two_sided"), centering=centering)
    assert_same_gradient(own, gradient(weight=table, centering=centering))


def test_a_whole_loss_trains_as_the_preset_that_it_spells_out(example, gradient):
    own = gradient(preset="grpo", loss=example("clipped_with_kl"))
    assert_same_gradient(own, gradient(preset="grpo"))


def test_a_whole_loss_also_sees_episodes_with_no_advantage(write, tiny_model):
    built = engines.build(tiny_model())
    chosen = stage(loss=write("def f(**given): return -given['logprobs']"))
    outcome = run_step(chosen, steps.sample_groups(built.sampler, [[1, 1]]), built.learner)
    assert outcome.metrics["grad_norm"] > 0


def test_a_formula_with_a_users_function_survives_pickling(example):
    formula = pickle.loads(
        pickle.dumps(build_policy_loss(steps.algorithm(weight=example("two_sided"))))
    )
    assert formula.weight(ratio=torch.tensor([1.5, 3]), advantages=None).tolist() == [1.5, 0]


@pytest.mark.parametrize(
    ("key", "source", "settings", "message"),
    [
        ("advantage", "def g(rewards): ...", {}, "does not define 'f'"),
        ("advantage", "f = 3", {}, "must be a function"),
        ("advantage", "def f(reward): ...", {}, "Did you mean 'rewards'"),
        ("loss", "def f(logprobs, reference_logprobs): ...", {}, "algorithm.kl above 0"),
        ("weight", "def f(ratio): return ratio / ratio.mean()", {"centering": 8}, "other tokens"),
    ],
)
def test_some_faults_show_before_any_training(write, key, source, settings, message):
    with pytest.raises(InputError, match=message):
        stage(**{key: write(source)}, **settings)


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("advantage", "def f(rewards): return rewards.tolist()", "returned list"),
        ("advantage", "def f(rewards): return (rewards - 1) / rewards.std()", "must be finite"),
        ("weight", "def f(ratio): return ratio[:, None]", r"returned shape \[\d+, 1\]"),
        ("weight", "def f(ratio): return 1 / 0", r"line 1(.|\n)*ZeroDivisionError"),
        ("loss", "def f(logprobs): return logprobs.sum()", r"returned shape \[\]"),
        ("loss", "def f(logprobs): return logprobs.detach()", "no gradient"),
    ],
)
def test_a_bad_result_names_the_function(write, gradient, key, source, message):
    with pytest.raises(InputError, match=rf"algorithm\.{key} \(.*mine\.py:f\)(.|\n)*{message}"):
        gradient(**{key: write(source)})


def test_working_in_place_does_not_change_the_records(write, gradient):
    spec = write("def f(logprobs, advantages): return advantages.neg_() * logprobs")
    assert_same_gradient(gradient(loss=spec), gradient(preset="reinforce"))
