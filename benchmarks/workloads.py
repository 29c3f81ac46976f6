"""The work that the speed benchmark gives to each side."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey import data
from covey.config import load
from covey.types import Example

# In the training process, as TRL runs it and as covey runs its own cheap rewards.
_REWARD = {"name": "benchmarks.sides.common:crc", "in_process": True}


@dataclass(frozen=True)
class Workload:
    prompts: int
    max_tokens: int
    prompt_tokens: int = 0
    """About how long a prompt is. A question is padded to this with worked examples."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shape: str | None = None
    """A key of `random_models.SHAPES`: use a random model of it, with `model`'s tokenizer."""
    targets: tuple[str, ...] = ()
    """The modules that get an adapter, if not all the linear layers."""

    def config(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "rewards": [_REWARD],
            "data": {"shuffle": False},
            "rollout": {"prompts": self.prompts, "group_size": 8, "max_tokens": self.max_tokens},
            "lora": {"rank": 32, "targets": list(self.targets) or "all-linear"},
        }


@dataclass(frozen=True)
class RecipeWorkload:
    """A recipe's model, rows and sizes, under the workloads' reward and with no evaluation."""

    recipe: str

    def config(self) -> dict[str, Any]:
        given = load(self.recipe).model_dump(mode="json", exclude_unset=True, exclude={"out"})
        return given | {
            "rollout": given["rollout"] | {"stop": []},  # TRL has no stop strings.
            "rewards": [_REWARD],
            "data": given["data"] | {"eval": None, "shuffle": False, "selection": "uniform"},
        }


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")

WORKLOADS: dict[str, Workload | RecipeWorkload] = {
    "W1": Workload(prompts=8, max_tokens=128),
    "W2": Workload(prompts=2, max_tokens=32, prompt_tokens=1000),
    "W3": Workload(prompts=2, max_tokens=512),
    "W5-gemma3": Workload(prompts=2, max_tokens=128, shape="gemma3"),
    # PEFT adds an adapter to every expert's weights at each token, which would swamp TRL's time.
    "W5-qwen3_moe": Workload(prompts=2, max_tokens=128, shape="qwen3_moe", targets=_ATTENTION),
    "W5-qwen3_5": Workload(prompts=2, max_tokens=128, shape="qwen3_5"),
    "W6": RecipeWorkload("counting"),
}
W4 = Workload(prompts=32, max_tokens=2048, prompt_tokens=100)
"""The workload of `benchmarks.gpu`, which makes its own models and prompts."""


def gsm8k(file: str | None) -> list[Example]:
    beside = Path(__file__).resolve().parents[2] / "shared" / "gsm8k"
    named = os.environ.get("COVEY_GSM8K")
    local = Path(named or beside) / "train.jsonl"
    usual = local if named or local.is_file() else "openai/gsm8k:main:train"
    return data.load(file or str(usual), "data.train")


def prompts(
    examples: Sequence[Example], count: int, length: int, measure: Callable[[str], int]
) -> list[str]:
    """The first questions. No two share a worked example, and so no two share a long prefix."""
    if len(examples) < count:
        raise SystemExit(f"The data has {len(examples)} questions, and {count} are needed.")
    worked = (f"{_question(e)}\n{e.answer}\n\n" for e in reversed(examples[count:]))
    return [_padded(_question(example), worked, length, measure) for example in examples[:count]]


def write_prompts(texts: Sequence[str], folder: Path) -> str:
    """Write a data file of these prompts, and return its name."""
    file = folder / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return str(file)


def _padded(text: str, worked: Iterator[str], length: int, measure: Callable[[str], int]) -> str:
    while measure(text) < 0.92 * length:
        if (example := next(worked, None)) is None:
            raise SystemExit("The data has too few rows to give each prompt its worked examples.")
        if measure(example + text) <= 1.02 * length:
            text = example + text
    return text


def _question(example: Example) -> str:
    return str(example.messages[-1]["content"])
