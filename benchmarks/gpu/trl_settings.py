"""TRL's best settings for W4 on one card.

- It samples with vLLM in colocate mode if that is installed, and else with `generate` on a static
  cache, because a dynamic cache is copied whole at every token. `transformers`' continuous batching
  is only fast with the `flash-attn` package: without it, each row attends over every row's keys.
- It samples as many rows at once as the card's memory holds.
- Activation checkpointing is off, and a micro-batch is as large as then fits.
- cuDNN's attention is off, since it builds a plan for each new shape, inside the timed step.
"""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from benchmarks import floor
from benchmarks.results import Record
from benchmarks.sides import launch
from covey.config.settings import Settings

GENERATIONS = ("vllm", "static", "dynamic", "continuous")

_PADDING = 128
"""TRL pads prompts and replies to a multiple of this, on some cards."""
_USABLE = 0.85
"""The share of the card's memory that the weights with the KV cache, or with activations, take."""


@dataclass(frozen=True)
class TrlSettings:
    """How TRL is to run. `job` adds what follows from the model's size and the card's."""

    generation: str
    """One of `GENERATIONS`."""
    steps: int
    """The steps to time, after one that warms up."""
    probe: bool
    """Whether to cut the timed steps short too, to compare settings cheaply."""
    cudnn_attention: bool
    micro_batch: int | None
    options: Mapping[str, Any]
    """Arguments of `GRPOConfig`, which override all others."""

    def job(self, settings: Settings, longest_prompt: int, memory: int) -> Record:
        """The job for TRL's side, on a card with `memory` bytes."""
        config, rollout = AutoConfig.from_pretrained(settings.model), settings.rollout
        length = -(-longest_prompt // _PADDING) * _PADDING + rollout.max_tokens
        room = _USABLE * memory - 2 * sum(floor.active_weights(config))
        episodes = int(rollout.prompts) * rollout.group_size
        micro_batch = self.micro_batch or _rows_that_fit(
            rollout.group_size, length * _activation_bytes(config), room
        )
        job = launch.trl_job(settings.model_copy(update={"steps": 1 + self.steps}), micro_batch)
        options = job["options"] | {"activation_checkpointing": False}
        if self.generation == "vllm":
            options |= {
                "use_vllm": True,
                "vllm_mode": "colocate",
                "vllm_enable_sleep_mode": True,
                "vllm_gpu_memory_utilization": 0.6,
                "vllm_max_model_length": length,
            }
        elif self.generation == "continuous":
            options["use_transformers_continuous_batching"] = True
            # Otherwise it would try to download a kernel.
            options["transformers_continuous_batching_config"] = {"auto_switch_to_flash": False}
        else:
            rows = _rows_that_fit(episodes, length * floor.kv_bytes(config, 2), room)
            options |= {"cache_implementation": self.generation, "generation_batch_size": rows}
        short_steps = 0 if self.generation == "vllm" else 1 + self.steps * self.probe
        return job | {
            "model": str(settings.model),
            "goal": None,
            "options": options | dict(self.options),
            "short_steps": short_steps,
            "cudnn_attention": self.cudnn_attention,
        }

    def environment(self) -> dict[str, str]:
        if self.generation == "vllm":  # Its sleep mode cannot work with expandable segments.
            return {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        # The KV cache and the activations each fill the card in turn, so it must not fragment.
        return {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def has_package(python: str, name: str) -> bool:
    """Whether an interpreter could import a package."""
    test = f"import importlib.util as u; raise SystemExit(not u.find_spec({name!r}))"
    return subprocess.run([python, "-c", test], check=False).returncode == 0


def _rows_that_fit(rows: int, row_bytes: int, room: float) -> int:
    """Halve `rows` until they fit."""
    while rows % 2 == 0 and rows * row_bytes > room:
        rows //= 2
    return rows


def _activation_bytes(config: Any) -> int:
    """About what a token of a Qwen3 with PEFT's LoRA keeps for the backward pass, with a margin."""
    attention = config.num_attention_heads * config.head_dim
    layer = 20 * config.hidden_size + 20 * attention + 10 * config.intermediate_size
    return int(1.2 * layer * config.num_hidden_layers)
