"""Sampling ahead of learning. Events decide the order of things here, never the clock."""

import asyncio
import shutil
import threading
from dataclasses import replace

import pytest

import covey
from covey.config import load
from covey.contracts import Progress
from covey.engine.learner import BuiltinLearner
from covey.training.build import training
from tests import runs

PATIENCE = 120
IN_ORDER = {
    "train": [row | {"id": str(n)} for n, row in enumerate(runs.ROWS)],
    "shuffle": False,
    "selection": "uniform",
}


class Graded:
    """A reward that tells which steps have been graded."""

    def __init__(self, fails_at=None):
        self.steps = [threading.Event() for _ in range(20)]

        def reward(completions, trainer_state, **_):
            step = trainer_state.global_step + 1
            self.steps[step].set()
            if step == fails_at:
                return "the judge is down"
            return [runs.checksum(str(completion)) for completion in completions]

        self.rewards = [{"name": reward, "in_process": True}]


@pytest.fixture
def slow_learner(monkeypatch):
    """`slow_learner(graded, ahead, last)`: each update waits until sampling is that far ahead."""

    def slow_down(graded, ahead, last):
        update, steps = BuiltinLearner.step, iter(range(1, 20))

        def patient(learner, lr):
            step = next(steps)
            assert graded.steps[min(step + ahead, last)].wait(PATIENCE)
            assert not graded.steps[step + ahead + 1].is_set()
            return update(learner, lr)

        monkeypatch.setattr(BuiltinLearner, "step", patient)

    return slow_down


def examples(run):
    """The id of each group's example, over the whole run."""
    steps = (runs.rollouts(run, line["step"]) for line in run.metrics)
    return [int(id) for own in steps for id in {r["group"]: r["example_id"] for r in own}.values()]


def sampling_threads():
    return [thread for thread in threading.enumerate() if thread.name == "covey sampling"]


@pytest.mark.parametrize(("ahead", "staleness"), [(1, [0, 1, 1, 1, 1]), (2, [0, 1, 2, 2, 2])])
def test_sampling_overlaps_learning_up_to_the_bound(
    tiny_model, tmp_path, slow_learner, ahead, staleness
):
    graded = Graded()
    given = {"steps": 5, "rewards": graded.rewards}
    still = {"steps": 2, "rewards": Graded().rewards, "optimizer": {"lr": 0}}
    unmoved = runs.train(tiny_model(), tmp_path / "unmoved", **still)
    slow_learner(graded, ahead, last=5)
    run = runs.train(tiny_model(), tmp_path / "run", rollout={"max_staleness": ahead}, **given)

    assert [line["staleness"] for line in run.metrics] == staleness
    for step, behind in enumerate(staleness, 1):
        assert {line["version"] for line in runs.rollouts(run, step)} == {step - 1 - behind}
    # Step 2 really came from the starting weights, and the learner has left those behind.
    stale, start = ([line["logprobs"] for line in runs.rollouts(r, 2)] for r in (run, unmoved))
    assert stale == start
    assert run.metrics[0]["gap/abs_max"] < 1e-3 < run.metrics[1]["gap/abs_max"]
    assert not graded.steps[6].is_set() and not sampling_threads()


def test_in_turn_each_side_is_idle_while_the_other_works(tiny_model, tmp_path):
    first, second = runs.train(tiny_model(), tmp_path).metrics
    assert first["staleness"] == second["staleness"] == 0
    assert second["time/sampler_idle"] >= first["time/learn"]
    assert second["time/learner_idle"] >= second["time/sample"] + second["time/reward"]
    assert second["time/learner_idle"] + second["time/learn"] <= second["time/step"]


def test_a_checkpoint_has_the_feed_as_of_its_own_step(
    tiny_model, tmp_path, slow_learner, monkeypatch
):
    graded = Graded()
    given = {"steps": 5, "data": IN_ORDER, "rewards": graded.rewards}
    given |= {"rollout": {"max_staleness": 2}, "checkpoint": {"every": 1}}

    def crash(metrics, groups):
        if metrics["step"] == 3:
            shutil.copytree(tmp_path / "live", tmp_path / "killed")
            return True

    slow_learner(graded, 2, last=5)
    runs.train(tiny_model(), tmp_path / "live", callbacks=[crash], **given)
    monkeypatch.undo()
    for name, first in [("killed", 3), ("live", 4)]:
        run = runs.train(tiny_model(), tmp_path / name, **given)
        assert examples(run) == [n % 7 for n in range(15)]
        assert run.metrics[first - 1]["staleness"] == 0


def test_dynamic_sampling_ahead_skips_no_example(tiny_model, tmp_path):
    def odd_rows_vary(completion, id):
        return runs.checksum(completion) * (int(id) % 2)

    given = {
        "steps": 4,
        "data": IN_ORDER,
        "rewards": [{"name": odd_rows_vary, "in_process": True}],
        "rollout": {"max_staleness": 1},
        "algorithm": {"dynamic_sampling": True},
    }
    runs.train(tiny_model(), tmp_path, callbacks=[lambda line, _: line["step"] == 2], **given)
    seen = examples(run := runs.train(tiny_model(), tmp_path, **given))
    assert len(seen) > 12 and seen == [n % 7 for n in range(len(seen))]
    assert all(line["groups/resampled"] for line in run.metrics)


def test_nothing_runs_ahead_into_the_next_stage(tiny_model, tmp_path):
    ahead = {"rollout": {"max_staleness": 3}}
    stages = [{"steps": 2, **ahead}, {"steps": 2, **ahead}, {"steps": 2}]
    run = runs.train(tiny_model(), tmp_path, steps=6, data=IN_ORDER, stages=stages)
    assert [line["staleness"] for line in run.metrics][::2] == [0, 0, 0]
    assert run.metrics[-1]["staleness"] == 0
    assert examples(run) == [n % 7 for n in range(18)]


def test_an_evaluation_is_of_its_own_step(tiny_model, tmp_path):
    given = {"data": {"eval": runs.ROWS}, "eval": {"every": 1}, "rollout": {"max_staleness": 2}}
    run = runs.train(tiny_model(), tmp_path, steps=3, checkpoint={"every": 1, "keep": 3}, **given)
    again = {"rewards": [{"name": runs.checksum, "in_process": True}], "data": {"eval": runs.ROWS}}
    expected = [covey.evaluate(f"{run.path}@{step}", **again)["reward"] for step in (1, 2, 3)]
    assert [line["eval/reward"] for line in run.metrics] == expected
    assert len(set(expected)) > 1


def test_a_failure_ahead_costs_none_of_the_steps_before_it(tiny_model, tmp_path):
    given = {"steps": 6, "rollout": {"max_staleness": 3}, "rewards": Graded(fails_at=3).rewards}
    with pytest.raises(covey.InputError, match="the judge is down"):
        runs.train(tiny_model(), tmp_path, **given)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]
    assert not sampling_threads()


def test_a_failing_learner_does_not_wait_for_the_sampler(tiny_model, tmp_path, monkeypatch):
    stuck = threading.Event()

    class Stuck:
        """Answers the first step's requests, and no others."""

        def __init__(self, sampler):
            self.load, self._sampler, self._answers = sampler.load, sampler, 12

        async def sample(self, request):
            if not self._answers:
                stuck.set()
                await asyncio.Event().wait()
            self._answers -= 1
            return await self._sampler.sample(request)

    def fail(learner, lr):
        assert stuck.wait(PATIENCE)
        raise ZeroDivisionError

    monkeypatch.setattr(BuiltinLearner, "step", fail)
    settings = load(runs.settings(tiny_model(), tmp_path, rollout={"max_staleness": 1}))
    with pytest.raises(ZeroDivisionError), training(settings, Progress()) as loop:
        replace(loop, sampler=Stuck(loop.sampler)).run()
    assert not sampling_threads()


def test_stale_samples_are_corrected_for(tiny_model, tmp_path):
    given = {"rollout": {"max_staleness": 1}, "algorithm": {"preset": "grpo"}}
    run = runs.train(tiny_model(), tmp_path, **given)
    assert runs.record(run)["algorithm"]["mismatch"]["name"] == "tis"


def test_merging_cannot_overlap_sampling(tiny_model, tmp_path):
    with pytest.raises(covey.InputError, match=r"max_staleness: lora\.merge"):
        runs.train(tiny_model(), tmp_path, rollout={"max_staleness": 1}, lora={"merge": True})
