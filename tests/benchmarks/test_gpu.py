import statistics
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from benchmarks import floor, random_models, results, workloads
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import report
from benchmarks.gpu.trl_settings import TrlSettings
from benchmarks.sides import launch, profiling
from covey.config import load
from tests import tiny

CPU = torch.device("cpu")


@pytest.mark.backends
def test_a_rehearsal_writes_figures_and_a_profile_though_trl_is_missing(tmp_path):
    sizes = "rollout.prompts=2 rollout.max_tokens=16 device=cpu --shapes tiny --mean-tokens 8"
    sizes = f"sampler.precision=same {sizes}"  # As on a GPU, where "auto" is never int8.
    sizes += " --deadline 86400"  # It counts from the start of the process, here pytest's.
    with pytest.raises(SystemExit, match=r"unfinished: TRL on tiny\.$"):
        gpu.main([*sizes.split(), "--trl-python", "false", "--out", str(tmp_path)])
    [record] = results.read(tmp_path / "gpu.jsonl")
    assert [event["step"] for event in record["events"]] == [1, 2, 3]
    for event in record["events"]:
        lengths = [length for _, replies in event["lengths"] for length in replies]
        assert len(lengths) == 16 and len(set(lengths)) > 3
        assert sum(lengths) == event["sampled"] == event["metrics"]["tokens/trained"]
    assert record["gap"] < 0.1
    profile = (tmp_path / "profile.txt").read_text()
    assert (profile.count("== A decode step"), profile.count("== The learner")) == (2, 1)


@pytest.mark.parametrize("tied", [True, False])
def test_a_random_model_ends_replies_at_the_chance_that_was_set(tied):
    shape = random_models.SHAPES["tiny"] | {"tie_word_embeddings": tied, "vocab_size": 256}
    model = random_models.build(shape, random_models.word_tokenizer(256), CPU).float()
    random_models.set_end_chance(model, 1 / 10, context=64)
    prompts = torch.randint(2, 256, (200, 4))
    replies = model.generate(prompts, do_sample=True, top_k=0, max_new_tokens=20)[:, 4:]
    lengths = ((replies == model.config.eos_token_id).cumsum(1) == 0).sum(1) + 1
    assert statistics.fmean(lengths.clamp(max=20).tolist()) == pytest.approx(8.8, rel=0.2)


def test_a_word_of_a_prompt_is_one_token_that_decodes_to_itself():
    tokenizer = random_models.word_tokenizer(500)
    for prompt in random_models.word_prompts(500, count=5, tokens=20):
        tokens = tokenizer.encode(prompt)
        assert 16 <= len(tokens) <= 24
        assert tokenizer.decode(tokens) == prompt


def test_the_floor_counts_only_the_experts_that_a_token_is_routed_to():
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny.model("qwen3_moe", **sizes)
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(10)[None], logits_to_keep=4)
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert floor.operations(model.config, distinct=10, sampled=4) == 3 * products


def test_samplings_floor_reads_the_weights_and_the_live_tokens_at_each_step():
    config = tiny.model().config
    weights = sum(floor.active_weights(config))
    # Step 1 feeds two rows of the first group and one of the second. Step 2 feeds one row.
    live_tokens = (10 + 2) + (5 + 1) + (10 + 2)
    token_bytes = 2 * 2 * (2 * 8) * 4  # Keys and values, layers, heads by size, float32.
    groups, limits = [(10, [3, 2]), (5, [2, 1])], floor.Limits(bandwidth=100, flops=1e30)
    expected = (2 * weights * 4 + live_tokens * token_bytes) / 100
    assert floor.sampling_seconds(config, groups, 4, limits) == pytest.approx(expected)


def test_learnings_floor_counts_each_pair_of_tokens_that_attend():
    config = tiny.model().config
    pairs = (1 + 2) + (3 + 4) + 3  # The prompt, and two replies without their last tokens.
    expected = floor.operations(config, 5, 5) * 2 / 3 + pairs * 12 * (2 * 4 * 8)
    assert floor.learning_seconds(config, [(2, [3, 2])], floor.Limits(1, 1)) == expected


@pytest.mark.parametrize(("shape", "rows", "micro_batch"), [("1.7B", 256, 4), ("8B", 128, 2)])
def test_trl_samples_as_many_rows_as_an_80_gb_card_holds(tmp_path, shape, rows, micro_batch):
    AutoConfig.for_model(**random_models.SHAPES[shape]).save_pretrained(tmp_path)
    data = {"train": workloads.write_prompts([f"prompt {n}" for n in range(64)], tmp_path)}
    settings = load(workloads.W4.config(), settings={"model": str(tmp_path), "data": data})
    trl = TrlSettings("static", 1, False, False, None, {})
    options = trl.job(settings, longest_prompt=120, memory=80 * 2**30)["options"]
    assert options["generation_batch_size"] == rows
    assert options["per_device_train_batch_size"] == micro_batch
    assert options["gradient_accumulation_steps"] * micro_batch == 256


def test_a_side_that_is_late_is_stopped_and_its_steps_are_kept(monkeypatch, capsys):
    script = (
        "import json, sys, time\n"
        "with open(json.load(open(sys.argv[1]))['events'], 'w') as file:\n"
        "    print(json.dumps({'step': 1, 'sampled': 7, 'seconds': 1}), file=file)\n"
        "time.sleep(600)"
    )
    # The deadline passes once the step has been shown.
    clock = SimpleNamespace(time=lambda: time.time() * ("step 1" in capsys.readouterr().out))
    monkeypatch.setattr(launch, "time", clock)
    with pytest.raises(launch.SideFailed, match="deadline") as caught:
        launch.watch([sys.executable, "-c", script], {}, deadline=1)
    assert [event["sampled"] for event in caught.value.run["events"]] == [7]


def test_covey_is_compared_with_trls_best_whole_run_on_the_same_work():
    def record(side, rate, work="W4", probe=False):
        figures = dict.fromkeys(("sampled", "step", "sampling", "learning", "gpu_memory"), 1)
        about = {"side": side, "work": work, "shape": "tiny", "notes": [], "probe": probe}
        return figures | about | {"rate": rate}

    peers = [record("TRL", 10), record("TRL", 20), record("TRL", 30, probe=True)]
    text = report.table([record("covey", 100), record("TRL", 40, work="other"), *peers])
    assert text.count("×") == 1 and "5.00×" in text


def test_overlapping_kernels_count_once_as_busy_time():
    assert profiling.covered([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5
