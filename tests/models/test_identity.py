import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from transformers import AutoModelForSequenceClassification

from covey.config.settings import Settings
from covey.models import identity
from covey.models.source import inspect_model
from covey.training.build import model_identity
from tests import tiny


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model("qwen3"), tmp_path / "model"))


def of(model, *rest):
    return inspect_model(str(model) if isinstance(model, Path) else model, *rest).identity


def changed(old, new):
    return {label for label in old.keys() & new.keys() if old[label] != new[label]}


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def nudge(file):
    tensors = load_file(file)
    max(tensors.values(), key=torch.numel).view(-1)[-3] += 1e-3
    save_file(tensors, file)


@pytest.mark.parametrize(
    ("file", "values", "label"),
    [
        ("config", {"rope_parameters": {"rope_theta": 5.0}}, "config.rope_parameters.rope_theta"),
        ("config", {"partial_rotary_factor": 0.5}, "config.rope_parameters"),
        ("config", {"read_by_getattr": 1}, "config"),
        ("generation_config", {"eos_token_id": [1, 2]}, "end tokens"),
    ],
)
def test_a_config_edit_shows_under_its_label(folder, file, values, label):
    before = of(folder)
    edit(folder / f"{file}.json", **values)
    assert f"model: {label}" in changed(before, of(folder))


def test_what_decides_no_result_changes_nothing(folder, tiny_model):
    source = inspect_model(tiny_model("qwen3"))
    source.tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2)
    source.tokenizer.save_pretrained(folder)
    edit(folder / "config.json", transformers_version="4.1.0", use_cache=False, dtype="bfloat16")
    assert of(folder) == source.identity == of(tiny.save(folder, "qwen3"))


def test_one_weight_shows_in_a_model_and_in_an_adapter(folder, tmp_path):
    adapter = tmp_path / "adapter"
    get_peft_model(tiny.model("qwen3"), LoraConfig(r=2)).save_pretrained(adapter)
    before = of(folder, None, [str(adapter)])
    nudge(folder / "model.safetensors")
    nudge(adapter / "adapter_model.safetensors")
    edit(adapter / "adapter_config.json", lora_alpha=3)
    expected = {"model: weights", "adapters[0]: weights", "adapters[0]: config.lora_alpha"}
    assert changed(before, of(folder, None, [str(adapter)])) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_model_counts_by_every_parameter_and_buffer(dtype):
    before = of(tiny.model().to(dtype), tiny.tokenizer())
    assert before == of(tiny.model().to(dtype), tiny.tokenizer())
    for name in ("lm_head.weight", "model.rotary_emb.inv_freq"):
        model = tiny.model().to(dtype)
        dict([*model.named_parameters(), *model.named_buffers()])[name].data.view(-1)[1] += 1
        assert changed(before, of(model, tiny.tokenizer())) == {"model: weights"}


def test_a_tokenizer_counts_by_its_tokens_and_rules():
    tokenizer = tiny.tokenizer()
    before = identity.of_tokenizer(tokenizer)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    assert changed(before, identity.of_tokenizer(tokenizer)) == {"normalizer"}
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    assert {"vocabulary", "special tokens"} <= changed(before, identity.of_tokenizer(tokenizer))


def test_a_models_own_code_counts_with_what_it_imports(folder):
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "net.Net"})
    (folder / "net.py").write_text("from .layers import SCALE\n")
    (folder / "layers.py").write_text("SCALE = 1\n")
    before = of(folder)
    (folder / "layers.py").write_text("SCALE = 2\n")
    assert changed(before, of(folder)) == {"model: code"}


def test_a_large_file_is_read_once_until_it_changes(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(identity, "_CACHED_FROM_BYTES", 0)
    monkeypatch.setattr(identity, "_CLOCK_TICK", 0)
    reads, read = [], identity._read_digest
    monkeypatch.setattr(identity, "_read_digest", lambda file: reads.append(file) or read(file))
    file, before = folder / "model.safetensors", of(folder)
    assert of(folder) == before
    assert reads == [file]
    status = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert changed(before, of(folder)) == {"model: weights"}


def test_teachers_and_reward_models_count(folder, tiny_model, tmp_path):
    judge = tmp_path / "judge"
    classifier = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    classifier.save_pretrained(judge)
    tiny.tokenizer().save_pretrained(judge)
    settings = Settings(
        model=tiny_model(), teachers=[{"model": str(folder)}], rewards=[{"name": str(judge)}]
    )
    source = inspect_model(settings.model)
    before = model_identity(settings, source)
    nudge(folder / "model.safetensors")
    nudge(judge / "model.safetensors")
    after = model_identity(settings, source)
    assert changed(before, after) == {"teachers[0]: weights", "rewards[0]: weights"}
