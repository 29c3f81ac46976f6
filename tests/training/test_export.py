import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from covey.cli import main
from tests import published, runs, tiny
from tests.models.test_source import assert_sampled_by, logits


def covey_export(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["export", *map(str, arguments)])
    return ending.value.code


@pytest.mark.parametrize(
    "given",
    [{}, {"lora": {"rank": 0}}, {"lora": {"merge": True}}, {"quantize": "nf4"}],
    ids=["lora", "all", "merged", "nf4"],
)
def test_stock_transformers_loads_the_policy_of_any_checkpoint(tiny_model, tmp_path, given):
    folder, template = (
        tiny_model(hidden_size=64, intermediate_size=64),
        "<s>{{ messages[0].content }}?",
    )
    given = given | {"checkpoint": {"every": 1}, "data": {"chat_template": template}}
    run = runs.train(folder, tmp_path / "run", **given)
    assert covey_export(f"{run.path}@1", tmp_path / "first") == 0
    assert_sampled_by(
        AutoModelForCausalLM.from_pretrained(tmp_path / "first"), runs.rollouts(run, 2)
    )
    assert covey_export(run.path, tmp_path / "last") == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "last")
    torch.testing.assert_close(logits(exported), logits(run.load()[0]), atol=1e-4, rtol=0)
    assert not (tmp_path / "last/adapter_config.json").exists()
    assert AutoTokenizer.from_pretrained(tmp_path / "last").chat_template == template


def test_a_run_from_a_loaded_model_exports_and_a_full_folder_is_refused(tmp_path, capsys):
    run = runs.train(tiny.model(), tmp_path / "run", tokenizer=tiny.tokenizer())
    assert covey_export(run.path, tmp_path / "out") == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(exported), logits(run.load()[0]))
    assert covey_export(run.path, tmp_path / "out") == 2
    assert "is not empty" in capsys.readouterr().err
    assert covey_export(tmp_path / "out", tmp_path / "other") == 2


def exported(folder):
    """An export as it loads by default, and the dtypes of the matrices in its file."""
    matrices = {
        n: t.dtype for n, t in load_file(folder / "model.safetensors").items() if t.ndim > 1
    }
    return AutoModelForCausalLM.from_pretrained(folder), matrices


@pytest.fixture
def in_bfloat16(tmp_path):
    return published.save(tiny.model(tie_word_embeddings=True).bfloat16(), tmp_path / "base")


@pytest.mark.parametrize("rank", [0, 4])
def test_a_small_update_is_kept_in_float32_unless_asked(in_bfloat16, tmp_path, capsys, rank):
    given = {"lora": {"rank": rank}, "optimizer": {"lr": 1e-5}}
    run = runs.train(in_bfloat16, tmp_path / "run", steps=1, **given)
    start = logits(AutoModelForCausalLM.from_pretrained(in_bfloat16, dtype=torch.float32))
    policy = logits(run.load()[0])
    assert covey_export(run.path, tmp_path / "auto") == 0
    assert "float32, since" in capsys.readouterr().err
    model, dtypes = exported(tmp_path / "auto")
    assert (logits(model) - policy).norm() < 0.05 * (start - policy).norm()
    untouched = {name for name, dtype in dtypes.items() if dtype == torch.bfloat16}
    assert untouched == ({"model.embed_tokens.weight"} if rank else set())

    assert covey_export(run.path, tmp_path / "small", "--dtype", "bfloat16") == 0
    assert "bfloat16, although" in capsys.readouterr().err
    model, dtypes = exported(tmp_path / "small")
    assert {model.dtype, *dtypes.values()} == {torch.bfloat16}
    assert (logits(model.float()) - policy).norm() > 0.5 * (start - policy).norm()


def test_a_large_update_is_written_in_the_starting_models_dtype(in_bfloat16, tmp_path):
    run = runs.train(in_bfloat16, tmp_path / "run", steps=1, optimizer={"lr": 0.05})
    assert covey_export(run.path, tmp_path / "out") == 0
    model, dtypes = exported(tmp_path / "out")
    assert {model.dtype, *dtypes.values()} == {torch.bfloat16}
    assert "lm_head.weight" not in dtypes
    expected = run.load()[0].merge_and_unload().bfloat16()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_weights_that_were_rounded_for_sampling_are_written_rounded(tmp_path):
    base = published.save(published.multimodal("gemma3").bfloat16(), tmp_path / "base")
    given = {"lora": {"rank": 0}, "optimizer": {"lr": 1e-5}, "dtype": "bfloat16"}
    run = runs.train(base, tmp_path / "run", steps=1, **given)
    assert covey_export(run.path, tmp_path / "out") == 0
    model, dtypes = exported(tmp_path / "out")
    assert {*(p.dtype for p in model.parameters()), *dtypes.values()} == {torch.bfloat16}
    assert (
        json.loads((tmp_path / "out/config.json").read_text())["text_config"]["dtype"] == "bfloat16"
    )
    torch.testing.assert_close(model.state_dict(), run.load()[0].bfloat16().state_dict())


def test_a_dtype_that_cannot_hold_the_weights_is_refused(tmp_path, capsys):
    model = tiny.model()
    model.model.embed_tokens.weight.data[-1] = 1e5
    run = runs.train(model, tmp_path / "run", steps=1, tokenizer=tiny.tokenizer())
    assert covey_export(run.path, tmp_path / "out", "--dtype", "float16") == 2
    assert "too large" in capsys.readouterr().err
    assert covey_export(run.path, tmp_path / "out", "--dtype", "bfloat16") == 0
    assert exported(tmp_path / "out")[0].dtype == torch.bfloat16
