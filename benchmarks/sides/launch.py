"""Start a side, and watch it from outside."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks.results import Record
from covey import data
from covey.config.settings import Settings
from covey.kernels import hardware
from covey.types import Example

MICRO_BATCH = 8
"""Episodes in one of TRL's forward passes. It was fastest with this many."""

_ROOT = Path(__file__).resolve().parents[2]
_POLL_SECONDS = 0.25


def fetch(model: str) -> str:
    """The model's folder, so that no side's time includes the network."""
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])


def run_covey(settings: Settings, goal: Record | None = None) -> Record:
    """With a `goal`, evaluate `every` so many steps until the `mark`, and there maybe `stop`."""
    own = settings.model_dump(mode="json", exclude_unset=True) | {
        "model": fetch(str(settings.model))
    }
    job = {"settings": own, "steps": settings.steps, "goal": goal}
    return watch([sys.executable, "-m", "benchmarks.sides.covey_side"], job)


def run_trl(
    python: str, settings: Settings, goal: Record | None = None, micro_batch: int = MICRO_BATCH
) -> Record:
    job = trl_job(settings, micro_batch) | {"model": fetch(str(settings.model)), "goal": goal}
    return watch([python, "-m", "benchmarks.sides.trl_side"], job)


def trl_job(settings: Settings, micro_batch: int) -> Record:
    """The work that covey does under these settings, with the same prompts in the same order."""
    rollout, optimizer, lora = settings.rollout, settings.optimizer, settings.lora
    examples = data.load(settings.data.train, "data.train")
    feed = data.Feed(examples, shuffle=settings.data.shuffle, seed=settings.seed)
    held_out = data.load(settings.data.eval, "data.eval") if settings.data.eval else []
    device = hardware.choose_device(settings.device)
    prompts = int(rollout.prompts)
    episodes = prompts * rollout.group_size
    micro_batch = math.gcd(micro_batch, episodes)
    [reward] = settings.rewards
    return {
        "steps": settings.steps,
        "device": device.type,
        "dtype": str(hardware.choose_dtype(settings.dtype, device)).removeprefix("torch."),
        "rows": [row for _ in range(settings.steps) for row in _rows(feed.take(prompts))],
        "held_out": _rows(held_out[: settings.eval.limit]),
        "reward": str(reward.name).rpartition(":")[2],
        "lora": {
            "r": lora.rank,
            "lora_alpha": lora.alpha or lora.rank,
            "target_modules": lora.targets,
        },
        "options": {
            "seed": settings.seed,
            "num_generations": rollout.group_size,
            "max_completion_length": rollout.max_tokens,
            "temperature": rollout.temperature,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": episodes // micro_batch,
            "learning_rate": optimizer.lr,
            "max_grad_norm": optimizer.max_grad_norm,
            "weight_decay": optimizer.weight_decay,
        },
    }


def _rows(examples: Sequence[Example]) -> list[Record]:
    return [{"prompt": example.messages, "answer": example.answer} for example in examples]


def watch(command: list[str], job: Record) -> Record:
    """Its `events`, its peak resident `memory` with its children's, and when it was `launched`."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job_file, events_file, log = folder / "job.json", folder / "events.jsonl", folder / "log"
        job_file.write_text(json.dumps(job | {"events": str(events_file), "out": f"{folder}/run"}))
        events_file.touch()
        launched, memory = time.time(), 0
        events: list[Record] = []
        with log.open("w") as output:
            process = psutil.Popen(
                [*command, job_file], env=_environment(folder), stdout=output, stderr=output
            )
        try:
            while process.returncode is None:
                memory = max(memory, _resident(process))
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                for line in events_file.read_text().split("\n")[len(events) : -1]:
                    events.append(json.loads(line))
                    print(f"  {_describe(events[-1])}", flush=True)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if process.returncode:
            tail = log.read_text(errors="replace")[-3000:]
            raise SystemExit(f"{tail}\n{command[-1]} ended with status {process.returncode}.")
    # Polling can miss a short peak, which the side's own high-water mark holds.
    memory = max([memory, *(event.get("memory", 0) for event in events)])
    return {"launched": launched, "memory": memory, "events": events}


def _environment(folder: Path) -> dict[str, str]:
    """Empty compile caches, and no network."""
    caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    own = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(_ROOT)}
    return os.environ | own | {name: str(folder / name.lower()) for name in caches}


def _resident(process: Any) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def _describe(event: Record) -> str:
    parts = [f"{event['sampled']:,} tokens in {event['seconds']:.1f} s"] if event["step"] else []
    parts += [f"held out {event['held_out']:.3f}"] if "held_out" in event else []
    return f"step {event['step']}: {', '.join(parts)}"
