"""The commands on a run with images: what it stores, shows and exports, and what reads it back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForMultimodalLM, AutoProcessor

from covey import Run
from covey.images import as_image
from tests import image_runs, runs, tiny_vision
from tests.backends.vllm.with_images import WithImages
from tests.engines import flat, plain_logprobs

pytestmark = pytest.mark.backends

IN_ENV = ("env=tests.image_runs:Slides", "rollout.max_turns=2")
REWARD = """
import zlib

def shown(images, completion):
    return zlib.crc32(b"".join(image.tobytes() for image in images) + completion.encode()) / 2**32
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def succeed(covey, model, tmp_path, monkeypatch):
    """Runs a command in a folder with `c.json` and its data, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_PROCID", "SLURM_NTASKS", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    Path("own.py").write_text(REWARD)
    Path("data").mkdir()
    image_runs.write_rows("data/rows.jsonl")
    settings = runs.settings(
        model,
        "run",
        rewards=[{"name": "own.py:shown", "in_process": True}],
        data={"train": "data/rows.jsonl", "eval": "data/rows.jsonl"},
        rollout={"max_tokens": 4},
        processor={"do_image_splitting": False},
    )
    Path("c.json").write_text(json.dumps(settings))

    def run(*arguments):
        result = covey(*arguments)
        assert result.status == 0, result.err
        return result.out

    return run


@pytest.mark.parametrize("more", [(), IN_ENV], ids=["rows", "observations"])
def test_a_moved_run_holds_each_image_once_and_scores_as_it_did(succeed, more):
    assert "<image 24x16 " in succeed("train", "c.json", *more)
    stored = [file.read_bytes() for file in Path("run/images").iterdir()]
    assert len(stored) == len(set(stored)) == len(image_runs.ROWS) + bool(more)
    succeed("eval", "run", "--save", "again.jsonl")
    shutil.rmtree("data")
    shutil.move("run", "moved")
    for file in ("moved/evals/step-000002.jsonl", "again.jsonl"):
        scored = succeed("score", file, "--reward", "own.py:shown", "--json")
        found = [json.loads(line)["reward"] for line in scored.splitlines()]
        assert found == [line["rewards"]["shown"] for line in runs.lines(file)]
    assert "data:image/jpeg;base64," in Path("moved/report.html").read_text()


def test_check_shows_an_image_as_a_note(succeed):
    printed = succeed("check", "c.json")
    assert "<image 24x16 " in printed and "<image>" not in printed
    assert not Path("run").exists()


def test_phases_equal_one_process_and_a_lost_image_is_named(succeed, covey):
    given = ("c.json", *IN_ENV, "steps=1", "optimizer.name=sgd", "eval.at_start=false")
    succeed("train", *given, "out=whole")
    succeed("phase", "prepare", *given)
    for shard in (0, 1):
        succeed("phase", "generate", *given, "--shard", shard, "--shards", 2)
    succeed("phase", "rewards", *given)
    succeed("phase", "train", *given)
    lost = Path("run/images", f"{as_image(tiny_vision.picture(9)).digest}.png")
    lost.rename("aside")
    result = covey("phase", "merge", *given)
    assert result.status and f"{lost.name} is missing" in "".join(result.err.split("\n"))
    Path("aside").rename(lost)
    succeed("phase", "merge", *given)

    phased, whole = Run("run"), Run("whole")
    assert sorted(p.name for p in lost.parent.iterdir()) == sorted(
        p.name for p in Path("whole/images").iterdir()
    )
    for key in ("tokens", "image_spans", "messages", "reward"):
        assert [e[key] for e in runs.rollouts(phased, 1)] == [
            e[key] for e in runs.rollouts(whole, 1)
        ]
    torch.testing.assert_close(*(flat(runs.trained_tensors(r).values()) for r in (phased, whole)))


@pytest.mark.parametrize(
    "more",
    [(), ("lora.rank=0",), ('lora.targets=["all-linear", "vision_model"]', "lora.merge=true"),
     ('lora.targets=["q_proj", "connector"]',)],
    ids=["adapter", "all weights", "merged tower", "tower's adapter"],
)  # fmt: skip
def test_stock_libraries_give_a_result_the_trained_logprobs(succeed, model, more):
    """The weights after step 1 are those that sampled step 2."""
    succeed("train", "c.json", *more, "steps=1")
    shutil.copytree("run/model", "result")
    succeed("export", "run", "exported")
    succeed("train", "c.json", *more)
    start = AutoModelForMultimodalLM.from_pretrained(model)
    for folder in ("result", "exported"):
        processor = AutoProcessor.from_pretrained(folder)
        if Path(folder, "adapter_config.json").exists():
            base = AutoModelForMultimodalLM.from_pretrained(model)
            loaded = PeftModel.from_pretrained(base, folder).get_base_model()
        else:
            loaded = AutoModelForMultimodalLM.from_pretrained(folder)
        for line in runs.rollouts(Run("run"), 2)[::4]:
            picture = Path("run/rollouts", line["image_spans"][0]["image"])
            parts = [{"type": "image", "path": str(picture)}, {"type": "text", "text": "how many?"}]
            [prompt] = processor.apply_chat_template(
                [{"role": "user", "content": parts}], tokenize=True
            )
            assert list(prompt) == line["tokens"][: line["mask"].index(1)]
            sampled = torch.tensor(line["tokens"][len(prompt) :])[:, None]
            found, before = (
                plain_logprobs(
                    WithImages(m, processor, [str(picture)]), line["tokens"], line["mask"]
                ).gather(1, sampled)[:, 0]
                for m in (loaded, start)
            )
            torch.testing.assert_close(found, torch.tensor(line["logprobs"]), atol=1e-4, rtol=0)
            assert (found - before).abs().max() > 1e-3
