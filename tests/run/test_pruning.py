"""What is kept on disk, and which checkpoint is the best."""

import pytest

import covey
from covey.errors import InputError
from covey.run import RunFolder, locate, logs, resuming
from covey.types import Evaluation
from tests import runs
from tests.run.folders import command, groups, names, record, train, write_weights


def evaluated(path, rewards, questions=None, **keywords):
    """Step 0 has the first reward. Every later step is saved."""
    with resuming.open_run(RunFolder(path), record(**keywords)) as folder:
        for step, reward in enumerate(rewards):
            question = questions[step] if questions else "q"
            folder.add_evaluation(Evaluation(step, reward, {"number": reward}, groups(question)))
            if step:
                folder.commit(step, groups(), {}, [])
                folder.save_checkpoint(step, {}, write_weights)
    return [int(name[-6:]) for name in names(path / "checkpoints")]


@pytest.mark.parametrize(
    ("rewards", "kept", "best"),
    [
        ([0, 1, 5, 2, 3, 4], [2, 4, 5], 2),
        ([0, 1, 2, 3, 4, 5], [4, 5], 5),
        ([0, 3, 3, 3, 3, 3], [1, 4, 5], 1),
        ([-9, -1, None, -2, None, -3], [1, 4, 5], 1),
    ],
)
def test_the_best_outlives_pruning(tmp_path, caplog, rewards, kept, best):
    assert evaluated(tmp_path, rewards) == kept
    assert locate(f"{tmp_path}@best")[1].step == best
    assert not caplog.text


def test_rewards_on_other_held_out_rows_do_not_compete(tmp_path):
    assert evaluated(tmp_path, [0, 9, 2, 1, 1, 0], "aabbbb") == [2, 4, 5]


def test_a_best_that_is_worse_than_the_start_comes_with_a_warning(tmp_path, caplog):
    evaluated(tmp_path, [0.5, 0.25, 0.125])
    assert locate(f"{tmp_path}@best")[1].step == 1
    assert "is step 1. The starting model evaluated better" in caplog.text


def test_without_a_reward_the_best_is_the_nearest_to_its_teacher(tmp_path):
    with resuming.open_run(train(tmp_path, [1, 2], [1, 2]), record()) as folder:
        for step, distance in [(1, 0.1), (2, 0.2)]:
            folder.add_evaluation(Evaluation(step, None, {}, groups(), teacher_kl=distance))
    assert folder.checkpoint("best").step == 1


def test_there_is_no_best_without_an_evaluation(tmp_path):
    evaluated(tmp_path, [None, None])
    with pytest.raises(InputError, match=r"@best: .*data\.eval.*The steps kept: 1\."):
        locate(f"{tmp_path}@best")


@pytest.mark.parametrize(("keep", "steps"), [(None, [1, 2, 3, 4]), (2, [3, 4]), (0, [])])
def test_old_rollouts_are_pruned(tmp_path, keep, steps):
    folder = train(tmp_path, [1, 2, 3, 4], [2, 4], checkpoint={"keep_rollouts": keep})
    assert names(tmp_path / "rollouts") == [f"step-{step:06d}.jsonl" for step in steps]
    assert len(folder.metrics()) == 4


def test_a_run_saves_its_best_step_and_every_command_takes_it(tiny_model, tmp_path):
    done = [0]

    def peaks_at_2(completion):
        # Step n is evaluated before the callback hears of it.
        return runs.checksum(completion) + (done[0] == 1)

    given = {
        "rewards": [{"name": peaks_at_2, "in_process": True}],
        "data": {"eval": "arithmetic"},
        "eval": {"every": 1, "limit": 2},
        "checkpoint": {"keep": 1},
    }
    counts = [lambda metrics, _: done.insert(0, metrics["step"])]
    run = runs.train(tiny_model(), tmp_path / "run", steps=4, callbacks=counts, **given)
    assert names(run.path / "checkpoints") == ["step-000002", "step-000004"]

    best = f"{run.path}@best"
    peak = runs.lines(run.path / "evals.jsonl")[2]["reward"]
    assert covey.evaluate(best, rewards=given["rewards"])["reward"] == pytest.approx(peak - 1)
    assert command("sample", best, "a") == 0
    exported = []
    for name in ("best", "2", "4"):
        assert command("export", f"{run.path}@{name}", tmp_path / name) == 0
        exported.append((tmp_path / name / "model.safetensors").read_bytes())
    assert exported[0] == exported[1] != exported[2]
    new = runs.train(tiny_model(), tmp_path / "new", steps=1, start_from=best)
    assert runs.record(new)["origin"] == {"run": str(run.path), "step": 2}


def test_rewards_with_other_weights_do_not_compete(tiny_model, tmp_path):
    def stage(weight):
        return {
            "steps": 1,
            "rewards": [{"name": runs.checksum, "in_process": True, "weight": weight}],
        }

    given = {"data": {"eval": "arithmetic"}, "eval": {"limit": 2}}
    run = runs.train(tiny_model(), tmp_path, stages=[stage(100), stage(1)], **given)
    first, second = runs.lines(run.path / "evals.jsonl")[1:]
    assert first["reward"] > second["reward"]
    assert RunFolder(tmp_path).checkpoint("best").step == 2


def test_scores_that_do_not_say_how_they_were_scored_still_compete(tmp_path):
    evaluated(tmp_path, [0, 5])
    lines = runs.lines(tmp_path / "evals.jsonl")
    assert [line.pop("scoring") for line in lines] == [None, None]
    (tmp_path / "evals.jsonl").write_bytes(logs.encode(lines))
    with resuming.open_run(RunFolder(tmp_path), record()) as folder:
        folder.add_evaluation(Evaluation(2, 1, {"number": 1}, groups("q")), scoring="weighted")
        folder.commit(2, groups(), {}, [])
        folder.save_checkpoint(2, {}, write_weights)
    assert RunFolder(tmp_path).checkpoint("best").step == 1
