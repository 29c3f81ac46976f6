from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from covey.errors import InputError
from covey.types import ReplyParts
from tests import tiny
from tests.rewards.grading import grade, grader_of, groups_of

TEXTS = ["a", "a longer reply", "", "12"]


def classifier(pad=1, labels=1):
    config = tiny.model(pad_token_id=pad, num_labels=labels).config
    return AutoModelForSequenceClassification.from_config(config).eval()


def plain(model, text, keep=256):
    first, *rest = tiny.tokenizer()(text)["input_ids"]
    return model(torch.tensor([[first, *rest[1 - keep :]]])).logits.item()


@pytest.mark.parametrize("pad", [1, None])
def test_a_reward_model_scores_as_a_plain_call_does(tmp_path, pad):
    model = classifier(pad)
    model.save_pretrained(tmp_path / "quality")
    tiny.tokenizer().save_pretrained(tmp_path / "quality")
    grader = grader_of(str(tmp_path / "quality"))
    texts = [*TEXTS, "x" * 300 + "end"]
    expected = [plain(model, f"why<turn>{text}<turn>") for text in texts]
    assert len(set(expected)) == len(texts)
    assert grade(grader, groups_of([{"prompt": "why"}], texts)) == pytest.approx(expected, abs=1e-6)
    assert grader.weights == {"quality": 1}


def test_a_loaded_model_with_no_chat_template_reads_the_prompt_and_the_reply():
    model, tokenizer = classifier(), tiny.tokenizer()
    tokenizer.chat_template = None
    grader = grader_of(model, options={"tokenizer": tokenizer})
    expected = [plain(model, f"why{text}") for text in TEXTS]
    assert grade(grader, groups_of([{"prompt": "why"}], TEXTS)) == pytest.approx(expected, abs=1e-6)


def test_a_reward_model_reads_the_content_and_a_prefill_but_no_reasoning():
    model = classifier()
    grader = grader_of(model, options={"tokenizer": tiny.tokenizer()})
    texts = ["<think>5?</think>4", "<think>5?", "analysis5?assistantfinal4"]
    thinking, prefilled = groups_of([{"prompt": "why"}] * 2, texts, [" 4"])
    thinking.episodes[2].parts = ReplyParts("4", "5?")
    prefill = {"role": "assistant", "content": "It is"}
    prefilled.example = replace(prefilled.example, messages=[*prefilled.example.messages, prefill])
    expected = [plain(model, f"why<turn>{text}<turn>") for text in ("4", "", "4", "It is 4")]
    assert grade(grader, [thinking, prefilled]) == pytest.approx(expected, abs=1e-6)


def test_other_models_are_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="no reward model"):
        grader_of(tiny_model())
    with pytest.raises(InputError, match="one output"):
        grader_of(classifier(labels=2), options={"tokenizer": tiny.tokenizer()})
    with pytest.raises(InputError, match="cannot read the reward model"):
        grader_of(str(tmp_path))


def test_a_function_that_holds_a_model_stays_in_process(caplog):
    model = classifier()
    grader = grader_of(lambda completion: plain(model, completion))
    assert grade(grader, groups_of([{"prompt": "Q"}], "a")) == [plain(model, "a")]
    assert "holds a torch model" in caplog.text
