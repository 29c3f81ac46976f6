"""The runs in `tests/run/format-1` were written by covey 0.1. Every later one must open them.

Never write them anew: a later format gets a folder of its own.

- `run`: a finished LoRA run.
- `stopped`: stages, balancing, an environment and merging, stopped between the two updates of
  step 3. `unbroken-step-3.safetensors` is what the same run had merged without the stop.
- `whole`: all weights under SGD, killed before it wrote `model/`.
- `multimodal`: one step of LoRA on Gemma 3, with adapters on its vision tower too, and on Qwen3.5,
  under the text-only class's names. `*-unbroken-step-2` are the adapters after a second step.
- `experts`: one step on Qwen3-MoE with router replay. Its router has an adapter, its experts' first
  product has twice the rank, and `quantize` left its experts alone.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import covey
from tests import runs
from tests.monitor.watched import embedded
from tests.run.folders import command, lines
from tests.run.outcomes import examples


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "project"))


def resumed(config, steps, capsys):
    run = covey.Run(config.removesuffix(".toml"))
    old = run.metrics
    assert command("train", config, f"steps={steps}") == 0
    assert "warning" not in capsys.readouterr().err
    assert run.metrics[: len(old)] == old
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    return run


@pytest.mark.parametrize("config", ["run.toml", "run"])
def test_it_resumes_with_its_optimizer_and_its_order_of_rows(config, capsys):
    run = resumed(config, 4, capsys)
    assert examples(run, 3) + examples(run, 4) == ["rows-6", "rows-4", "rows-1", "rows-7"]
    state = load_file("run/checkpoints/step-000004/optimizer.safetensors")
    assert {float(count) for key, count in state.items() if key.endswith("/step")} == {8}


@pytest.mark.parametrize("config", ["stopped.toml", "stopped"])
def test_it_resumes_between_two_updates(config, capsys):
    run = resumed(config, 4, capsys)
    merged = load_file("stopped/checkpoints/step-000003/merged.safetensors")
    torch.testing.assert_close(merged, load_file("unbroken-step-3.safetensors"), atol=2e-6, rtol=0)
    assert examples(run, 3) + examples(run, 4) == ["sized-7", "sized-1", "sized-5", "sized-5"]
    assert [len(line["turns"]) for line in runs.rollouts(run, 3)] == [2] * 6


def test_it_resumes_with_all_weights(capsys):
    saved = load_file("whole/checkpoints/step-000001/weights.safetensors")
    torch.testing.assert_close(runs.trained_tensors(resumed("whole", 1, capsys)), saved)
    assert examples(resumed("whole", 2, capsys), 2) == ["rows-2", "rows-8"]


def test_a_new_run_starts_from_it():
    assert command("train", "run.toml", "start_from=run", "out=new", "optimizer.lr=0") == 0
    old, new = (runs.trained_tensors(covey.Run(path)) for path in ("run", "new"))
    torch.testing.assert_close(new, old, atol=0, rtol=0)


def test_it_is_evaluated(capsys):
    assert command("eval", "run", "--json") == 0
    reward = json.loads(capsys.readouterr().out)["reward"]
    assert reward == pytest.approx(lines(Path("run/evals.jsonl"))[-1]["reward"])


@pytest.mark.parametrize("name", ["run", "stopped", "whole"])
def test_it_is_reported_on(name):
    assert command("report", name) == 0
    [shown], run = embedded(f"{name}/report.html")["runs"], covey.Run(name)
    rewards = [line["reward"] for line in run.metrics]
    assert shown["curves"]["values"]["reward"] == pytest.approx(rewards, abs=1e-4)
    groups = shown["rollouts"][-1]["groups"]
    assert [group["id"] for group in groups] == examples(run, len(rewards))
    assert all("+" in group["prompt"][0][1] for group in groups)


def test_an_adapter_is_exported():
    assert command("export", "run@best", "exported") == 0
    start = AutoModelForCausalLM.from_pretrained("start")
    tokens = torch.tensor([[0, 5, 9, 30]])
    untrained = start(tokens).logits
    expected = PeftModel.from_pretrained(start, "run/model")(tokens).logits
    assert not torch.allclose(untrained, expected, atol=1e-2)
    for model in (AutoModelForCausalLM.from_pretrained("exported"), covey.Run("run").load()[0]):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "file", "suffix"),
    [("stopped", "step-000002/merged", ".weight"), ("whole", "step-000001/weights", "")],
)
def test_merged_and_whole_weights_are_exported(name, file, suffix):
    assert command("export", name, "exported") == 0
    saved = load_file(f"{name}/checkpoints/{file}.safetensors")
    trained = {key + suffix: tensor for key, tensor in saved.items()}
    start = load_file("start/model.safetensors")
    assert not any(map(torch.equal, trained.values(), map(start.get, trained)))
    torch.testing.assert_close(load_file("exported/model.safetensors"), start | trained)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_run_on_a_multimodal_checkpoint_opens_and_resumes(family, monkeypatch, capsys):
    monkeypatch.chdir("multimodal")
    name, tokens = f"{family}-lora", torch.tensor([[0, 5, 9, 30]])
    start = AutoModelForCausalLM.from_pretrained(family, dtype=torch.float32)
    expected = PeftModel.from_pretrained(start, f"{name}/model")(tokens).logits
    assert command("export", name, "exported", "--dtype", "float32") == 0
    for model in (AutoModelForCausalLM.from_pretrained("exported"), covey.Run(name).load()[0]):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)

    def text_layers(tensors):
        return {
            key.partition(".layers.")[2]: t for key, t in tensors.items() if "vision" not in key
        }

    adapter = runs.trained_tensors(resumed(name, 2, capsys))
    assert all(".language_model." in key for key in adapter)
    unbroken = load_file(f"{family}-unbroken-step-2.safetensors")
    torch.testing.assert_close(text_layers(adapter), text_layers(unbroken), atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", ["run.toml", "run"])
def test_a_run_on_a_mixture_of_experts_resumes_with_the_adapter_that_it_had(
    config, monkeypatch, capsys
):
    monkeypatch.chdir("experts")
    tokens = torch.tensor([[0, 5, 9, 30]])
    assert command("export", "run", "exported", "--dtype", "float32") == 0
    models = AutoModelForCausalLM.from_pretrained("exported"), covey.Run("run").load()[0]
    torch.testing.assert_close(*(model(tokens).logits for model in models), atol=1e-4, rtol=0)
    run = resumed(config, 2, capsys)
    assert runs.record(run)["engine"]["path"] == "fast"
    unbroken = load_file("unbroken-step-2.safetensors")
    torch.testing.assert_close(runs.trained_tensors(run), unbroken, atol=1e-5, rtol=0)


def test_starting_from_a_mixture_of_experts_names_the_setting_that_it_needs(monkeypatch, capsys):
    monkeypatch.chdir("experts")
    assert command("train", "run.toml", "start_from=run", "out=refused") != 0
    assert "lora.experts" in capsys.readouterr().err
    assert command("train", "run.toml", "start_from=run", "out=new", "lora.experts=peft") == 0
