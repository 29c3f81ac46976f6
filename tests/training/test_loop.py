"""The whole loop, against plain `transformers` and against itself."""

import asyncio
import shutil
from collections import defaultdict
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import covey
from covey import kernels
from covey.kernels import hardware
from tests import runs, tiny
from tests.engines import flat, plain_logprobs

END = 1


def policy_gradient(model, rollouts, temperature):
    """On-policy, the default preset is REINFORCE with a group baseline and a token mean."""
    rewards = defaultdict(list)
    for line in rollouts:
        rewards[line["group"]].append(line["reward"])
    tokens = sum(sum(line["mask"]) for line in rollouts)
    for line in rollouts:
        logprobs = plain_logprobs(model, line["tokens"], line["mask"], temperature)
        sampled = torch.tensor(line["tokens"])[torch.tensor(line["mask"]).bool()]
        advantage = line["reward"] - fmean(rewards[line["group"]])
        assert line["advantage"] == pytest.approx(advantage, abs=1e-6)
        (-advantage * logprobs.gather(1, sampled[:, None]).sum() / tokens).backward()


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", tiny.FAST_FAMILIES + tiny.GENERAL_FAMILIES)
def test_one_sgd_step_is_autograd_over_the_rollout_file(tiny_model, tmp_path, family, rank):
    folder, lr = tiny_model(family), 0.5
    given = {
        "lora": {"rank": rank},
        "rollout": {"temperature": 0.7},
        "optimizer": {"name": "sgd", "lr": lr, "max_grad_norm": 0},
    }
    # The second step is the one checked: in the first, half of an adapter has no gradient.
    first = runs.train(folder, tmp_path / "run", steps=1, **given)
    start = shutil.copytree(first.path / "model", tmp_path / "start")
    run = runs.train(folder, tmp_path / "run", steps=2, **given)

    def load(path):
        if not rank:
            return AutoModelForCausalLM.from_pretrained(path)
        base = AutoModelForCausalLM.from_pretrained(folder)
        return PeftModel.from_pretrained(base, path, is_trainable=True).eval()

    before, after = load(start), load(run.path / "model")
    policy_gradient(before, runs.rollouts(run, 2), temperature=0.7)
    old, new = ([p for p in m.parameters() if p.requires_grad] for m in (before, after))
    expected = -lr * flat(p.grad for p in old)
    assert (flat(new) - flat(old) - expected).norm() < 1e-3 * expected.norm()
    assert runs.record(run)["engine"]["path"] == (
        "fast" if family in tiny.FAST_FAMILIES else "general"
    )
    assert [line["gap/abs_max"] < 1e-3 for line in run.metrics] == [True, True]


def test_it_trains_on_the_sampled_ids_and_on_the_end_token(tiny_model, tmp_path):
    tokenizer = tiny.tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == END
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert tokenizer("ab", add_special_tokens=False).input_ids == [ab]
    run = runs.train(
        tiny_model(),
        tmp_path,
        steps=1,
        lora={"rank": 0},
        rollout={"prompts": 2, "group_size": 200, "max_tokens": 40, "temperature": 3.0},
        optimizer={"name": "sgd", "lr": 1.0, "max_grad_norm": 0},
    )
    rollouts = runs.rollouts(run, 1)
    split = [r for r in rollouts if (a, b) in zip(r["tokens"], r["tokens"][1:], strict=False)]
    ended = [r for r in rollouts if r["finish"] == "stop"]
    assert split and all("ab" in line["text"] for line in split)
    assert ended and all((line["tokens"][-1], line["mask"][-1]) == (END, 1) for line in ended)
    start = AutoModelForCausalLM.from_pretrained(tiny_model())
    policy_gradient(start, rollouts, temperature=3.0)
    moved = flat(start.parameters()) - flat(run.load()[0].parameters())
    assert (moved - flat(p.grad for p in start.parameters())).norm() < 1e-3 * moved.norm()


def test_a_tiny_model_learns(tiny_model, tmp_path):
    def share_of_sevens(completion):
        return completion.count("7") / 10

    rewards = [{"name": share_of_sevens, "in_process": True}]
    run = runs.train(tiny_model(), tmp_path, steps=25, rewards=rewards, lora={"rank": 0})
    assert run.metrics[0]["reward"] < 0.1 and run.metrics[-1]["reward"] > 0.4


@pytest.mark.parametrize(
    ("family", "rank", "dtype"),
    [
        ("llama", 4, "float32"),
        ("llama", 4, "bfloat16"),
        ("qwen3", 0, "bfloat16"),
        ("gpt2", 4, "float32"),
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(tiny_model, tmp_path, family, rank, dtype):
    given = {"steps": 5, "dtype": dtype, "lora": {"rank": rank}, "algorithm": {"kl": 0.1}}
    given["checkpoint"] = {"every": 2}
    whole = runs.train(tiny_model(family), tmp_path / "whole", **given)

    def crash(metrics, groups):
        if metrics["step"] == 3:
            shutil.copytree(tmp_path / "live", tmp_path / "killed")  # As `kill -9` would leave it.
            return True

    runs.train(tiny_model(family), tmp_path / "live", callbacks=[crash], **given)
    resumed = runs.train(tiny_model(family), tmp_path / "killed", **given)
    torch.testing.assert_close(
        runs.trained_tensors(resumed), runs.trained_tensors(whole), atol=0, rtol=0
    )
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4, 5]
    assert [runs.rollouts(resumed, n) for n in (3, 5)] == [runs.rollouts(whole, n) for n in (3, 5)]


def test_a_failure_while_grading_saves_the_last_whole_step(tiny_model, tmp_path):
    broken = []

    def fragile(completion):
        if broken:
            raise KeyboardInterrupt
        return runs.checksum(completion)

    given = {"steps": 4, "rewards": [{"name": fragile, "in_process": True}]}
    whole = runs.train(tiny_model(), tmp_path / "whole", **given)
    breaks = [lambda metrics, _: broken.extend([1] * (metrics["step"] == 2))]
    with pytest.raises(KeyboardInterrupt):
        runs.train(tiny_model(), tmp_path / "run", callbacks=breaks, **given)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    broken.clear()
    resumed = runs.train(tiny_model(), tmp_path / "run", **given)
    torch.testing.assert_close(
        runs.trained_tensors(resumed), runs.trained_tensors(whole), atol=0, rtol=0
    )


def test_the_seed_decides_the_run(tiny_model, tmp_path):
    texts = [
        [
            line["text"]
            for line in runs.rollouts(runs.train(tiny_model(), tmp_path / name, seed=seed), 2)
        ]
        for name, seed in [("a", 0), ("b", 0), ("c", 1)]
    ]
    assert texts[0] == texts[1] != texts[2]
    assert len(set(texts[0])) > 10


def test_the_metrics_describe_the_rollouts(tiny_model, tmp_path):
    run = runs.train(tiny_model(), tmp_path, rollout={"max_tokens": 30, "temperature": 2.0})
    metrics, rollouts = run.metrics[1], runs.rollouts(run, 2)
    lengths = [len(line["logprobs"]) for line in rollouts]
    rewards = torch.tensor([runs.checksum(line["text"]) for line in rollouts], dtype=torch.float64)
    assert lengths == [sum(line["mask"]) for line in rollouts]
    assert {line["version"] for line in rollouts} == {1}
    expected = {
        "reward": float(rewards.mean()),
        "reward_std": float(rewards.std()),
        "rewards/checksum/mean": float(rewards.mean()),
        "length/mean": fmean(lengths),
        "length/max": max(lengths),
        "tokens/sampled": sum(lengths),
        "tokens/trained": sum(lengths),
        "truncated": fmean(line["finish"] == "length" for line in rollouts),
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    phases = sum(metrics[f"time/{phase}"] for phase in ("sample", "reward", "learn", "sync"))
    assert 0 < phases <= metrics["time/step"]


def test_evaluation_follows_its_schedule_and_agrees_with_evaluate(tiny_model, tmp_path):
    given = runs.settings(
        tiny_model(), tmp_path, steps=3, data={"eval": runs.ROWS}, eval={"every": 2}
    )
    run = covey.train(**given)
    evaluations = runs.lines(tmp_path / "evals.jsonl")
    assert [line["step"] for line in evaluations] == [0, 2, 3]
    assert [line["eval/reward"] for line in run.metrics] == [None] + [
        e["reward"] for e in evaluations[1:]
    ]
    again = {"rewards": given["rewards"], "data": {"eval": runs.ROWS}}
    start, end = evaluations[0]["reward"], evaluations[-1]["reward"]
    assert start != end
    assert covey.evaluate(**given)["reward"] == start
    assert covey.evaluate(run.path, **again)["reward"] == end
    assert covey.evaluate(**given | {"model": run.path / "model"})["reward"] == end


def test_it_runs_inside_a_notebooks_event_loop(tiny_model, tmp_path):
    async def cell():
        return runs.train(tiny_model(), tmp_path)

    assert len(asyncio.run(cell()).metrics) == 2


def test_a_completion_stops_at_the_end_of_the_context(tiny_model, tmp_path):
    folder = tiny_model("gpt2", n_positions=16)
    run = runs.train(folder, tmp_path, rollout={"max_tokens": 50})
    assert max(len(line["tokens"]) for line in runs.rollouts(run, 1)) == 16


def test_sft_trains_on_the_reference_and_its_end_token(tiny_model, tmp_path):
    run = runs.train(
        tiny_model(), tmp_path, steps=1, algorithm={"preset": "sft"}, data={"shuffle": False}
    )
    rollouts, decode = runs.rollouts(run, 1), tiny.tokenizer().decode
    trained = [decode(line["tokens"][line["mask"].index(1) :]) for line in rollouts]
    assert trained == [row["response"] + tiny.TURN + tiny.END for row in runs.ROWS[:3]]
    assert run.metrics[0]["tokens/sampled"] == 0 and run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize("when", ["always", "flat"])
def test_an_injected_reference_trains_but_is_not_reported(tiny_model, tmp_path, when):
    def is_reference(completion, response):
        return completion == response

    run = runs.train(
        tiny_model(),
        tmp_path,
        steps=1,
        rewards=[{"name": is_reference, "in_process": True}],
        rollout={"prompts": 1, "group_size": 8},
        algorithm={"inject_reference": when},
    )
    rollouts = runs.rollouts(run, 1)
    assert [(line["injected"], line["reward"]) for line in rollouts] == [(False, 0)] * 7 + [
        (True, 1)
    ]
    assert rollouts[-1]["advantage"] == pytest.approx(7 / 8)
    assert run.metrics[0]["reward"] == 0 and run.metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("dtype", "pays_at_start", "expected"),
    [
        ("auto", True, "int8"),
        ("float32", True, "same"),
        ("auto", False, "same"),
        ("bfloat16", False, "same"),
    ],
)
def test_auto_begins_in_int8_but_never_switches_to_it(
    tiny_model, tmp_path, monkeypatch, dtype, pays_at_start, expected
):
    if not kernels.choose(torch.device("cpu"), torch.float32).fast_int8:
        pytest.skip("needs a CPU with AVX2 or VNNI, and a compiler")
    for steps, pays in [(1, pays_at_start), (2, True)]:
        monkeypatch.setattr(hardware, "int8_pays", lambda *_, pays=pays: pays)
        run = runs.train(tiny_model(), tmp_path, steps=steps, dtype=dtype)
        assert runs.record(run)["engine"]["sampler_precision"] == expected


def test_auto_samples_in_int8_where_it_pays_and_corrects_for_it(tiny_model, tmp_path, monkeypatch):
    if not kernels.choose(torch.device("cpu"), torch.bfloat16).fast_int8:
        pytest.skip("needs a CPU with AVX2 or VNNI, and a compiler")
    given = {"dtype": "bfloat16", "algorithm": {"preset": "grpo"}}
    for steps, pays, expected in [(1, True, ("int8", "tis")), (2, False, ("same", None))]:
        monkeypatch.setattr(hardware, "int8_pays", lambda *_, pays=pays: pays)
        run = runs.train(tiny_model(), tmp_path, steps=steps, **given)  # It resumes all the same.
        precision = runs.record(run)["engine"]["sampler_precision"]
        corrected = run.metrics[-1].get("mismatch/clipped") is not None
        assert (precision, "tis" if corrected else None) == expected
