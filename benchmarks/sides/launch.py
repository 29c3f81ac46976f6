"""Start a side, and watch it from outside."""

import base64
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks.results import Record
from covey import data
from covey.config.settings import Settings
from covey.images import images_in
from covey.kernels import hardware
from covey.learning.update import INVERSE_SQRT_TIMESCALE
from covey.types import Example, Message

MICRO_BATCH = 8
"""Episodes in one of TRL's forward passes. It was fastest with this many."""

COVEY = [sys.executable, "-m", "benchmarks.sides.covey_side"]

_ROOT = Path(__file__).resolve().parents[2]
_POLL_SECONDS = 0.25
_TOWERS = r".*\b(vision_model|vision_tower|visual|connector|multi_modal_projector)\b.*"
"""PEFT's `all-linear` would adapt these, and covey's leaves them frozen."""


def fetch(model: str) -> str:
    """The model's folder, so that no side's time includes the network."""
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])


class SideFailed(SystemExit):
    """A side ended with an error, or was stopped. `run` holds the steps that it had finished."""

    def __init__(self, message: str, run: Record) -> None:
        super().__init__(message)
        self.run = run


def run_covey(settings: Settings, goal: Record | None = None) -> Record:
    """With a `goal`, train for its `seconds`, and evaluate `every` so many of them."""
    caches: Record | None = {} if goal else None  # With a goal, start-up is not measured.
    return watch(COVEY, covey_job(settings) | {"goal": goal}, environment=caches)


def run_trl(
    python: str, settings: Settings, goal: Record | None = None, micro_batch: int = MICRO_BATCH
) -> Record:
    job = trl_job(settings, micro_batch) | {"model": fetch(str(settings.model)), "goal": goal}
    return watch(trl_command(python), job)


def trl_command(python: str) -> list[str]:
    return [python, "-m", "benchmarks.sides.trl_side"]


def covey_job(settings: Settings) -> Record:
    own = settings.model_dump(mode="json", exclude_unset=True)
    own["model"] = fetch(str(settings.model))
    return {"settings": own, "steps": settings.steps, "goal": None}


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
    timescale = {"timescale": INVERSE_SQRT_TIMESCALE}
    return {
        "steps": settings.steps,
        "device": device.type,
        "dtype": str(hardware.choose_dtype(settings.dtype, device)).removeprefix("torch."),
        "rows": [row for _ in range(settings.steps) for row in _rows(feed.take(prompts))],
        "held_out": _rows(held_out[: settings.eval.limit]),
        "reward": str(reward.name).rpartition(":")[2],
        "processor": settings.processor,
        "lora": {
            "r": lora.rank,
            "lora_alpha": lora.alpha or lora.rank,
            "target_modules": lora.targets,
            "exclude_modules": _TOWERS if lora.targets == "all-linear" else None,
        },
        "options": {
            "seed": settings.seed,
            "num_generations": rollout.group_size,
            "max_completion_length": rollout.max_tokens,
            "temperature": rollout.temperature,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": episodes // micro_batch,
            "learning_rate": optimizer.lr,
            "adam_beta1": optimizer.betas[0],
            "adam_beta2": optimizer.betas[1],
            "lr_scheduler_type": optimizer.schedule,
            "lr_scheduler_kwargs": timescale if optimizer.schedule == "inverse_sqrt" else {},
            "max_grad_norm": optimizer.max_grad_norm,
            "weight_decay": optimizer.weight_decay,
        },
    }


def _rows(examples: Sequence[Example]) -> list[Record]:
    """The rows in TRL's form: any images are in a column, here as their files in base64."""
    rows = []
    for example in examples:
        row = {"prompt": example.messages, "answer": example.answer}
        if images := images_in(example.messages):
            row["prompt"] = list(map(_with_placeholders, example.messages))
            row["images"] = [base64.b64encode(image.read()).decode() for image in images]
        rows.append(row)
    return rows


def _with_placeholders(message: Message) -> Message:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [part if "text" in part else {"type": "image"} for part in parts]}


def watch(
    command: list[str],
    job: Record,
    *,
    deadline: float = math.inf,
    environment: Mapping[str, str] | None = None,
) -> Record:
    """Run a job, and print its steps as they end. It is stopped when `time.time()` is `deadline`.

    Returns its `events`, its `output`, its peak resident `memory` with its children's, and when it
    was `launched`. Its compile caches start empty, unless `environment` is given in their place.
    """
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job_file, events_file, log = folder / "job.json", folder / "events.jsonl", folder / "log"
        job_file.write_text(json.dumps(job | {"events": str(events_file), "out": f"{folder}/run"}))
        events_file.touch()
        launched, memory, late = time.time(), 0, False
        events: list[Record] = []
        variables = _environment(_empty_caches(folder) if environment is None else environment)
        with log.open("w") as output:
            process = psutil.Popen(
                [*command, job_file], env=variables, stdout=output, stderr=output
            )
        try:
            while process.returncode is None and not late:
                memory = max(memory, _resident(process))
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                for line in events_file.read_text().split("\n")[len(events) : -1]:
                    events.append(json.loads(line))
                    print(f"  {_describe(events[-1])}", flush=True)
                late = process.returncode is None and time.time() > deadline
            if late:
                _show_stacks(process)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
                process.wait()  # The next side needs the device's memory.
        text = log.read_text(errors="replace")
    # Polling can miss a short peak, which the side's own high-water mark holds.
    memory = max([memory, *(event.get("memory", 0) for event in events)])
    run = {"launched": launched, "memory": memory, "events": events, "output": text}
    if late or process.returncode:
        fate = "was stopped at the deadline" if late else f"ended with status {process.returncode}"
        raise SideFailed(f"{text[-3000:]}\n{command[-1]} {fate}.", run)
    return run


def _show_stacks(process: Any) -> None:
    """Abort a process, so that Python's fault handler logs where each of its threads was."""
    with suppress(psutil.Error, AttributeError):  # Only some systems have `rlimit`.
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        process.send_signal(signal.SIGABRT)
        process.wait(2)


def _empty_caches(folder: Path) -> dict[str, str]:
    caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {name: str(folder / name.lower()) for name in caches}


def _environment(more: Mapping[str, str]) -> dict[str, str]:
    """This process's variables, with no network, and with `benchmarks` importable."""
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    own = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path, "PYTHONFAULTHANDLER": "1"}
    return {**os.environ, **own, **more}


def _resident(process: Any) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            total += member.memory_info().rss
    return total


def _describe(event: Record) -> str:
    parts = [f"{event['sampled']:,} tokens in {event['seconds']:.1f} s"] if event["step"] else []
    parts += [f"{part} {event[part]:.1f} s" for part in ("sampling", "learning") if part in event]
    parts += [f"held out {event['held_out']:.3f}"] if "held_out" in event else []
    return f"step {event['step']}: {', '.join(parts)}"
