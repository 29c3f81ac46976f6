import errno
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import covey as library
from covey.config.loading import recipes
from covey.run import RunFolder
from covey.runtime import files

pytestmark = pytest.mark.usefixtures("project")


def greedy(model, tokenizer, prompt, max_tokens):
    messages = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    output = model.generate(ids, do_sample=False, max_new_tokens=max_tokens)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "arithmetic", "lr=1"]])
def test_help_and_mistakes_in_settings_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "covey", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "peft", "numpy"}


def test_version_and_recipes_are_shown(covey):
    assert covey("--version").out == f"covey {version('covey')}\n"
    unwrapped = "".join(covey("train", "--help").out.split())
    assert all(name in unwrapped for name in recipes())


def test_train_shows_progress_apart_from_results(covey):
    result = covey("train", "sums.toml")
    assert result.status == 0
    for fact in ("model ", "device ", "path ", "trainable ", "data "):
        assert f"\n{fact}" in f"\n{result.err}"
    folder = RunFolder("runs/sums")
    before, after = (f"{line['reward']:.3f}" for line in folder.evaluations())
    steps = [line for line in result.err.splitlines() if line.startswith("step")]
    assert steps[0] == f"step 0/2  held-out accuracy {before}"
    assert steps[1].startswith(f"step 1/2  reward {folder.metrics()[0]['reward']:.3f}")
    assert steps[1].endswith(" left")
    assert steps[3] == f"step 2/2  held-out accuracy {after}"
    assert f"accuracy on 6 examples: {before} before, {after} after step 2" in result.out
    assert result.out.count("\n  before ") == result.out.count("\n  after ") == 4
    assert result.out.endswith("The trained model is in runs/sums/model\n")
    assert "\x1b" not in result.out + result.err


def test_a_run_is_resumed_by_its_config_or_its_folder(covey):
    covey("train", "sums.toml", "steps=3", "out=whole")
    covey("train", "steps=1", "sums.toml", "out=lr=high")
    assert "Resuming after step 1 of 2" in covey("train", "sums.toml", "out=lr=high").err
    assert " before, " in covey("train", "lr=high", "steps=3").out
    assert "All 3 steps are done" in covey("train", "lr=high").err
    whole, pieced = (Path(out, "model/adapter_model.safetensors") for out in ("whole", "lr=high"))
    assert whole.read_bytes() == pieced.read_bytes()
    assert [line["step"] for line in RunFolder("lr=high").metrics()] == [1, 2, 3]


def test_figures_from_different_held_out_sets_are_not_compared(covey):
    covey("train", "sums.toml", "steps=1")
    result = covey("train", "sums.toml", "eval.limit=2")
    assert "on 2 examples" in result.out
    assert " before, " not in result.out and "\n  before " not in result.out


def test_a_recipe_trains_on_a_local_file(covey, tiny_model):
    small = [f"model={tiny_model()}", "steps=1", "rollout.max_tokens=2", "lora.rank=2"]
    result = covey("train", "gsm8k", "data.train=rows.jsonl", *small)
    assert result.status == 0
    assert result.err.count("warning: data.train is replaced") == 1
    assert Path("runs/gsm8k/model/adapter_config.json").exists()


def test_eval_of_a_run_repeats_its_own_figures_as_one_line_of_json(covey):
    covey("train", "sums.toml", "rewards=my.py:noisy", "checkpoint.every=1", "eval.every=1")
    history = RunFolder("runs/sums").evaluations()
    assert len({line["reward"] for line in history}) == 3
    targets = [["sums.toml", "rewards=my.py:noisy"], ["runs/sums@1"], ["runs/sums"]]
    for target, line in zip(targets, history, strict=True):
        printed = json.loads(covey("eval", *target, "--json").out)
        assert printed == {key: line[key] for key in line.keys() - {"step", "data", "scoring"}}
        assert printed["examples"] == 6
    assert f"Reward {history[2]['reward']:.3f} on 6 examples" in covey("eval", "runs/sums").out


@pytest.mark.parametrize("rank", [4, 0])
def test_sample_gives_what_the_stock_libraries_give(covey, tiny_model, rank):
    covey("train", "sums.toml", f"lora.rank={rank}")
    arguments = ["2+2=", "--temperature", "0", "--max-tokens", "9", "dtype=float32"]
    trained = covey("sample", "runs/sums", *arguments).out
    with torch.no_grad():
        assert trained == greedy(*library.Run("runs/sums").load(), "2+2=", 9) + "\n"
    assert trained != covey("sample", tiny_model(), *arguments).out


def test_samples_follow_their_seed(covey, tiny_model):
    arguments = ["sample", tiny_model(), "a=b", "-n", "3", "--max-tokens", "8", "--seed"]
    first, again, other = (covey(*arguments, seed).out for seed in (1, 1, 2))
    assert first == again != other
    assert "--- 3 of 3" in first


def test_ctrl_c_exits_with_130_and_says_what_is_saved(covey):
    Path("stop.py").write_text(
        "import os, signal, time\n"
        "def f(completion):\n"
        "    if os.path.exists('runs/sums/metrics.jsonl') and not os.path.exists('sent'):\n"
        "        open('sent', 'w').close()\n"
        f"        os.kill({os.getpid()}, signal.SIGINT)\n"
        "        time.sleep(0.1)\n"
        "    return len(completion)\n"
    )
    result = covey("train", "sums.toml", "rewards=stop.py:f")
    assert result.status == 130
    assert result.err.endswith("Interrupted. The same command resumes after step 1.\n")


def test_a_full_disk_exits_with_1_and_a_message(covey, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(files, "sync", full)
    result = covey("train", "sums.toml")
    assert result.status == 1
    assert "No space left on device. Free some space" in result.err
    assert not Path("runs").exists()


def test_the_terminal_names_each_held_out_set(covey, project):
    Path("more.csv").write_text("prompt,answer\na,1\nb,2\n")
    given = ["sums.toml", "rewards=number", "data.eval=null", "steps=1"]
    assert covey("train", *given, "out=none").err.count("data.holdout=0.1") == 1
    given += ["data.holdout=0.1", "data.eval_sets.more=more.csv"]
    assert "more: more.csv, 2 rows" in covey("data", *given).out
    trained = covey("train", *given)
    assert "data.holdout=0.1" not in trained.err
    assert "held out: a part of data.train, 1 row; held out as more: more.csv" in trained.err
    assert trained.err.count("held-out more: accuracy") == 2
    assert re.search(r"more: accuracy on 2 examples: \S+ before", trained.out)
    assert re.search(r"more: accuracy \S+ on 2 examples", covey("eval", "runs/sums").out)
