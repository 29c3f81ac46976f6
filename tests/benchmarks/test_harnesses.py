import json
import sys
from dataclasses import asdict

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import centering, counting, floor, learning, results, speed, stand_ins, workloads
from benchmarks.sides import common, launch
from benchmarks.sides.common import Recorder
from benchmarks.sides.covey_side import distinct_tokens
from covey.config import load
from covey.types import Episode, Example, Group
from tests import engines, tiny


def example(number):
    return Example(str(number), [{"role": "user", "content": f"q{number}?"}], f"a{number}.")


def test_padded_prompts_end_in_their_questions_and_share_no_example():
    padded = workloads.prompts([example(n) for n in range(100)], 3, 200, len)
    assert [text.rsplit("\n", 1)[1] for text in padded] == ["q0?", "q1?", "q2?"]
    assert all(180 <= len(text) <= 205 for text in padded)
    lines = [line for text in padded for line in text.split()]
    assert len(lines) == len(set(lines))


def test_a_prompt_counts_once_and_a_reply_without_its_last_token():
    def episode(prompt, length):
        mask = [0] * len(prompt) + [1] * length
        return Episode(prompt + [9] * length, mask, None, None, None, "", "stop", 0)

    groups = [
        Group(example(0), [episode([1, 2, 3], 4), episode([1, 2, 3], 2)]),
        Group(example(1), [episode([4, 5], 1)]),
    ]
    assert distinct_tokens(groups) == (3 + 3 + 1) + (2 + 0)


def test_the_floor_is_three_times_a_forward_passs_products():
    model = tiny.model()
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 10, dtype=torch.long), logits_to_keep=4)
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert floor.operations(model.config, distinct=10, sampled=4) == 3 * products


def test_the_rate_leaves_out_the_first_step():
    steps = [(50, 100, 1060), (2, 100, 1062), (3, 400, 1065)]
    events = [dict(zip(("seconds", "sampled", "clock"), step, strict=True)) for step in steps]
    summary = speed.summarise({"events": events, "launched": 1000, "memory": 2e9})
    assert (summary["rate"], summary["step"], summary["first"]) == (100, 2.5, 60)


def test_trl_makes_one_update_over_the_same_prompts():
    settings = load("arithmetic", ["steps=2", "rollout.prompts=3", "data.shuffle=false"])
    job = launch.trl_job(settings, micro_batch=16)
    options = job["options"]
    assert options["per_device_train_batch_size"] * options["gradient_accumulation_steps"] == 24
    first = launch.data.load("arithmetic", "data.train")[:6]
    assert [row["prompt"] for row in job["rows"]] == [row.messages for row in first]
    assert len(job["held_out"]) == 200


def test_a_run_is_evaluated_and_ended_by_its_training_time(tmp_path, monkeypatch):
    now = [0.0]

    def slow_evaluation(step):
        now[0] += 100
        return step / 10

    monkeypatch.setattr(common.time, "perf_counter", lambda: now[0])
    path = tmp_path / "events"
    recorder = Recorder({"events": path, "goal": {"seconds": 20, "every": 10}}, slow_evaluation)
    recorder.begin()
    for step in range(1, 20):
        now[0] += 3
        if recorder.step(step, {}):
            break
    curve = learning.curve({"events": results.read(path)})
    assert curve.seconds.tolist() == [0, 12, 21]
    assert curve.accuracy.tolist() == [0, 0.4, 0.7]
    assert curve.time_to(0.6) == pytest.approx(18)
    assert curve.time_to(0.8) is None


@pytest.mark.parametrize(
    ("reply", "score"),
    [("3 - 5 = -2. Next, 4 + 4 = 8", 1), ("It is -2, since 5 is larger", 1), ("3 - 5 = 2", 0)],
)
def test_the_lenient_reader_takes_any_stated_result(reply, score):
    assert learning.lenient(reply, "-2") == score


def test_the_unfused_stand_in_is_the_same_model(tiny_model, tmp_path):
    folders = tiny_model(), stand_ins.unfused(tiny_model(), tmp_path / "unfused")
    sides = [engines.build(folder) for folder in folders]
    assert [side.engine.describe()["fused"] for side in sides] == [True, False]
    batch = [engines.trace((0, 5, 6), (7, 8, 9))]
    torch.testing.assert_close(*(side.learner.logprobs(batch)[0].logprobs for side in sides))


def test_a_failed_side_shows_its_output():
    with pytest.raises(SystemExit, match=r"(?s)no luck.*status 3"):
        launch.watch([sys.executable, "-c", "print('no', 'luck'); exit(3)"], {})


def test_counting_pays_for_each_right_digit():
    assert counting.counted("128", "9015") == 3 / counting.LENGTH
    assert counting.counted("128", "") == 0


def test_only_noise_parts_the_sampler_from_the_learner():
    def gaps(noise):
        trial = centering.Trial("tiny", "both", noise, 0, 3, ["eval.limit=2"])
        return centering.run(trial)["gap/abs_mean"]

    assert max(gaps(0.0)) < 1e-4  # After updates too, so the adapter reaches the second engine.
    assert min(gaps(0.2)) > 0.1


def test_a_finished_trial_is_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    wanted, other = (centering.Trial("tiny", "TIS", 0.1, 0, steps, []) for steps in (5, 6))
    records = [{"trial": asdict(trial)} for trial in (other, wanted)]
    (path := tmp_path / "results").write_text("\n".join(map(json.dumps, records)))
    assert centering.run_missing([wanted], path, jobs=1) == records[1:]
