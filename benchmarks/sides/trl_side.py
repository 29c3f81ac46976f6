"""Train with TRL, in its own environment: python -m benchmarks.sides.trl_side JOB.json"""

import base64
import io
import json
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer, prepare_multimodal_messages  # type: ignore[import-not-found]

from benchmarks.sides.common import Recorder, crc

Grade = Callable[[str, str], float]

_ANSWERS = Path(__file__).resolve().parents[2] / "src/covey/rewards/answers.py"
_EVALUATION_BATCH = 100
_SHORT_SECONDS = 4.0
_SHORT_TOKENS = 64


class Watcher(TrainerCallback):
    """Its reward function sees every sampled token, so it counts them too.

    Sampling is timed from the end of whatever came before it to the call of the reward function.
    """

    def __init__(self, recorder: Recorder, grade: Grade) -> None:
        self._recorder = recorder
        self._grade = grade
        self._lengths: list[int] = []
        self._sampling = self._began = self._since = 0.0

    def reward(self, completions: list, completion_ids: list, answer: list, **_: Any) -> list:
        self._sampling += time.perf_counter() - self._since
        self._lengths += map(len, completion_ids)  # TRL has cut each after its end token.
        texts = [completion[0]["content"] for completion in completions]
        return list(map(self._grade, texts, answer))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._recorder.begin()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._lengths, self._sampling = [], 0.0
        self._began = self._since = time.perf_counter()

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._since = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        figures = {
            "sampled": sum(self._lengths),
            "episodes": len(self._lengths),
            "longest": max(self._lengths),
            "sampling": self._sampling,
            "learning": time.perf_counter() - self._began - self._sampling,
            "trained_weights": sum(p.numel() for p in model.parameters() if p.requires_grad),
        }
        control.should_training_stop |= self._recorder.step(state.global_step, figures)


class ShortSteps(TrainerCallback):
    """Cuts sampling short in the first steps, as a cheap warm-up or a probe of its speed.

    `generate` is stopped by the clock, so a static cache still has its full size.
    """

    def __init__(self, trainer: GRPOTrainer, steps: int) -> None:
        self._generation = trainer.generation_config
        self._steps = steps

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        short = state.global_step < self._steps
        if args.use_transformers_continuous_batching:  # It ignores `max_time`.
            whole = args.max_completion_length
            self._generation.max_new_tokens = min(whole, _SHORT_TOKENS) if short else whole
        else:
            self._generation.max_time = _SHORT_SECONDS if short else None


def config(job: dict[str, Any]) -> GRPOConfig:
    """TRL's defaults, but for what makes the work equal: one update a step, over its episodes."""
    return GRPOConfig(
        output_dir=job["out"],
        use_cpu=job["device"] == "cpu",
        bf16=job["dtype"] == "bfloat16",
        model_init_kwargs={"dtype": job["dtype"]},
        max_steps=job["steps"],
        shuffle_dataset=False,
        beta=0.0,
        scale_rewards="none",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **job["options"],
    )


def decoded(row: dict[str, Any]) -> dict[str, Any]:
    """A row of the job, with any images as PIL objects."""
    files = (io.BytesIO(base64.b64decode(text)) for text in row.get("images", ()))
    images = [PIL.Image.open(file).convert("RGB") for file in files]
    return row | {"images": images} if images else row


def dataset(rows: list[dict[str, Any]]) -> Dataset:
    """The rows, whose images are decoded at each reading, as those of an image feature are."""
    if "images" not in rows[0]:
        return Dataset.from_list(rows)

    def read(batch: dict[str, list]) -> dict[str, list]:
        return batch | {"images": [decoded({"images": each})["images"] for each in batch["images"]]}

    return Dataset.from_list(rows).with_transform(read)


def processor(job: dict[str, Any]) -> Any:
    """The model's processor under the run's options, or None for the one that TRL would load."""
    sides = {"padding_side": "left", "truncation_side": "left"}
    options = job["processor"]
    return AutoProcessor.from_pretrained(job["model"], **sides, **options) if options else None


@torch.no_grad()
def accuracy(trainer: GRPOTrainer, rows: list[dict], grade: Grade) -> float:
    """Greedy, with the training's token limit, as covey evaluates."""
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    scores: list[float] = []
    for start in range(0, len(rows), _EVALUATION_BATCH):
        batch = rows[start : start + _EVALUATION_BATCH]
        prompts = [row["prompt"] for row in batch]
        if "images" in batch[0]:
            images = (decoded(row)["images"] for row in batch)
            prompts = list(map(prepare_multimodal_messages, prompts, images))
        inputs = tokenizer.apply_chat_template(  # TRL has made it pad on the left.
            prompts,
            add_generation_prompt=True,
            tokenize=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device)
        tokens = model.generate(
            **inputs,
            do_sample=False,
            use_cache=True,
            max_new_tokens=trainer.args.max_completion_length,
        )
        replies = tokens[:, inputs["input_ids"].shape[1] :]
        texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
        scores += map(grade, texts, (row["answer"] for row in batch))
    model.train()
    return sum(scores) / len(scores)


def grader(name: str) -> Grade:
    if name == "crc":
        return lambda completion, _: crc(completion)
    if name != "number":
        raise SystemExit(f"TRL's side has no reward {name!r}. Use `number`.")
    # covey is not installed here, but its reader needs only the standard library.
    read = runpy.run_path(str(_ANSWERS))["final_number"]
    return lambda completion, answer: float(read(completion) == read(answer))


def main(job: dict[str, Any]) -> None:
    set_seed(job["options"]["seed"])  # The adapter is drawn before the trainer seeds anything.
    grade = grader(job["reward"])
    watcher = Watcher(Recorder(job, lambda _: accuracy(trainer, job["held_out"], grade)), grade)
    trainer = GRPOTrainer(
        job["model"],
        reward_funcs=watcher.reward,
        args=config(job),
        train_dataset=dataset(job["rows"]),
        processing_class=processor(job),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **job["lora"]) if job["lora"]["r"] else None,
        callbacks=[watcher],
    )
    if job.get("short_steps"):
        trainer.add_callback(ShortSteps(trainer, job["short_steps"]))
    torch.backends.cuda.enable_cudnn_sdp(job.get("cudnn_attention", True))
    trainer.train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
