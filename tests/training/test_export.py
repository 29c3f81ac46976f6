import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from covey.cli import main
from tests import runs, tiny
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
