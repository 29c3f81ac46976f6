"""Small real runs through `covey.train`, and what they leave in their folder."""

import json
import zlib
from pathlib import Path

from safetensors.torch import load_file

import covey
from covey.config.schema import merge

ROWS = [
    {"prompt": f"{a} + {b} =", "answer": str(a + b), "response": f"it is {a + b}"}
    for a, b in [(1, 2), (1, 30), (7, 5), (12, 9), (4, 4), (100, 3), (6, 1)]
]


def checksum(completion):
    """Every group has a gradient under it."""
    return zlib.crc32(completion.encode()) / 2**32


def settings(model, out, **overrides):
    defaults = {
        "model": model,
        "out": out,
        "steps": 2,
        "device": "cpu",
        "dtype": "float32",
        "rewards": [{"name": checksum, "in_process": True}],
        "data": {"train": ROWS},
        "rollout": {"prompts": 3, "group_size": 4, "max_tokens": 10},
        "lora": {"rank": 4},
        "optimizer": {"lr": 0.01},
    }
    return merge(defaults, overrides)


def train(model, out, **overrides):
    return covey.train(**settings(model, out, **overrides))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def rollouts(run, step):
    return lines(Path(run.path, "rollouts", f"step-{step:06d}.jsonl"))


def record(run):
    return json.loads(Path(run.path, "config.json").read_text())


def trained_tensors(run):
    [file] = Path(run.path, "model").glob("*.safetensors")
    return load_file(file)
