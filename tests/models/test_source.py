"""Models that are not simply a name: loaded ones, plain modules, remote code and adapter chains."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import covey
from covey.models.hub import resolve
from covey.runtime import plugins
from tests import runs, tiny
from tests.engines import flat

IDS = torch.tensor([[0, 5, 6, 7, 2, 30, 31]])
PLAIN_MODULE = """
import torch
from tests import tiny

class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 16)
        self.cell = torch.nn.GRU(16, 16, batch_first=True)
        self.out = torch.nn.Linear(16, 50)

    def forward(self, ids):
        return self.out(self.cell(self.embed(ids))[0])

def build():
    return Recurrent(), tiny.tokenizer()
"""
REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def logits(model):
    output = model(IDS)
    return getattr(output, "logits", output).detach()


def assert_sampled_by(model, rollouts):
    """The recorded log-probabilities are this model's."""
    for line in rollouts:
        ids, mask = torch.tensor([line["tokens"]]), torch.tensor(line["mask"][1:]).bool()
        output = model(ids)
        logprobs = getattr(output, "logits", output)[0, :-1].log_softmax(-1)
        expected = logprobs.gather(1, ids[0, 1:, None])[mask, 0]
        torch.testing.assert_close(torch.tensor(line["logprobs"]), expected, atol=1e-4, rtol=0)


def assert_result_is_the_policy(model, out, **given):
    """What step 1 leaves in `model/` is what step 2 samples from."""
    result, _ = runs.train(model, out, steps=1, **given).load()
    run = runs.train(model, out, steps=2, **given)
    assert run.metrics[0]["grad_norm"] > 0
    assert_sampled_by(result, runs.rollouts(run, 2))
    return run


def adapter(base, folder, named_base, seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(base), config)
    model.peft_config["default"].base_model_name_or_path = str(named_base)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.merge_and_unload()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_loaded_model_trains_on_the_fast_path_and_is_left_unchanged(tmp_path, rank):
    model = tiny.model().train()
    before, names = flat(model.parameters()), list(model.state_dict())
    given = {"tokenizer": tiny.tokenizer(), "lora": {"rank": rank}}
    run = assert_result_is_the_policy(model, tmp_path, **given)
    assert runs.record(run)["engine"]["path"] == "fast"
    assert torch.equal(flat(model.parameters()), before) and list(model.state_dict()) == names
    assert model.training and all(p.requires_grad for p in model.parameters())
    assert_sampled_by(model, runs.rollouts(run, 1))
    with pytest.raises(covey.InputError, match="model: was"):
        runs.train(tiny.model(initializer_range=0.1), tmp_path, steps=3, **given)


def test_a_hook_on_a_loaded_model_is_honoured(tmp_path):
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: output * 3)
    run = runs.train(model, tmp_path, tokenizer=tiny.tokenizer())
    assert runs.record(run)["engine"]["path"] == "general"
    assert_sampled_by(model, runs.rollouts(run, 1))


def test_a_loaded_model_needs_its_tokenizer(tmp_path):
    with pytest.raises(covey.InputError, match="tokenizer"):
        runs.train(tiny.model(), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_plain_module(tmp_path, rank, by_name):
    (tmp_path / "own.py").write_text(PLAIN_MODULE)
    model, given = f"{tmp_path}/own.py:build", {"lora": {"rank": rank}}
    if not by_name:
        model, given["tokenizer"] = plugins.load(model, "model")()
    run = assert_result_is_the_policy(model, tmp_path / "run", **given)
    assert type(run.load()[0]).__name__ == "Recurrent"
    assert run.metrics[0]["gap/abs_max"] < 1e-4


def test_remote_code_runs_only_when_trusted(tiny_model, tmp_path, monkeypatch):
    code = str(tmp_path / "code")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", code)
    monkeypatch.syspath_prepend(code)  # Or transformers would add it for good.
    folder = Path(shutil.copytree(tiny_model(), tmp_path / "remote"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{REMOTE_CODE}")
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(covey.InputError, match="trust_remote_code = true"):
        runs.train(folder, tmp_path / "run")
    assert not (tmp_path / "ran").exists()
    run = assert_result_is_the_policy(folder, tmp_path / "run", trust_remote_code=True)
    assert runs.record(run)["engine"]["path"] == "fast"


@pytest.mark.parametrize("naming", ["both", "last", "as model"])
def test_a_chain_of_adapters_is_merged_once_each_in_order(tiny_model, tmp_path, naming):
    first, second = tmp_path / "first", tmp_path / "second"
    start = adapter(adapter(tiny.model(), first, tiny_model(), 1), second, first, 2)
    model = second if naming == "as model" else tiny_model()
    adapters = {"both": [first, second], "last": [second], "as model": []}[naming]
    run = assert_result_is_the_policy(model, tmp_path / "run", adapters=adapters)
    assert_sampled_by(start, runs.rollouts(run, 1))
    assert not (run.path / "model/adapter_config.json").exists()


def test_bad_adapters_are_named(tiny_model, tmp_path):
    adapter(tiny.model(), tmp_path / "loop", tmp_path / "loop", 1)
    with pytest.raises(covey.InputError, match="its own base"):
        resolve(tiny_model(), [str(tmp_path / "loop")])
    with pytest.raises(covey.InputError, match="is no adapter"):
        resolve(tiny_model(), [tiny_model()])
    adapter(tiny.model(num_hidden_layers=1), tmp_path / "short", tiny_model(), 1)
    with pytest.raises(covey.InputError, match=r"adapters: cannot load .*short"):
        runs.train(tiny_model(), tmp_path / "run", adapters=[tmp_path / "short"])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merging_makes_each_steps_result_the_next_ones_start_and_reference(
    tiny_model, tmp_path, family
):
    given = {
        "lora": {
            "merge": True,
            "targets": ["q_proj", "down_proj"] if family == "llama" else ["c_fc"],
        },
        "algorithm": {"preset": "grpo", "minibatches": 2},
        "optimizer": {"schedule": "linear"},
    }
    folder = tiny_model(family)
    assert_result_is_the_policy(folder, tmp_path / "broken", **given)
    resumed = runs.train(folder, tmp_path / "broken", steps=3, **given)
    whole = runs.train(folder, tmp_path / "whole", steps=3, **given)
    torch.testing.assert_close(
        runs.trained_tensors(resumed), runs.trained_tensors(whole), atol=0, rtol=0
    )
    updates = runs.lines(whole.path / "updates.jsonl")
    assert [update["lr"] for update in updates] == [0.01, 0.005] * 3
    assert [update["kl"] > 1e-9 for update in updates] == [False, True] * 3


def test_merges_too_small_for_bfloat16_still_add_up(tiny_model, tmp_path):
    given = {"lora": {"merge": True}, "optimizer": {"lr": 1e-5}, "dtype": "bfloat16"}
    run = runs.train(tiny_model(), tmp_path, steps=3, **given)
    start = tiny.model().model.layers[0].mlp.up_proj.weight.bfloat16()
    end = run.load()[0].model.layers[0].mlp.up_proj.weight
    assert (end.bfloat16() == start).float().mean() > 0.9
    assert (end != start.float()).float().mean() > 0.9


def test_an_adapter_on_a_tied_output_layer_merges_into_that_use_alone(tmp_path):
    model, given = tiny.model(tie_word_embeddings=True), {"lora": {"targets": ["lm_head"]}}
    assert_result_is_the_policy(model, tmp_path, tokenizer=tiny.tokenizer(), **given)


def test_a_loaded_peft_model_starts_with_its_adapter(tiny_model, tmp_path):
    start = adapter(tiny.model(), tmp_path / "adapter", tiny_model(), 1)
    base = AutoModelForCausalLM.from_pretrained(tiny_model())
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    before = logits(model)
    run = runs.train(model, tmp_path / "run", tokenizer=tiny.tokenizer())
    assert_sampled_by(start, runs.rollouts(run, 1))
    assert torch.equal(logits(model), before)
