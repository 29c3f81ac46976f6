"""Run folders written by hand, with no model."""

import io
import json
import math

import numpy
import PIL.Image
import pytest
import torch

from covey.cli import main
from covey.config import load
from covey.config.algorithm import resolve
from covey.images import as_image
from covey.run import RunFolder, resuming
from covey.run.record import build_record
from covey.types import Episode, Evaluation, Example, Group, ImageSpan

CONFIG = {"model": "m", "rewards": ["number"], "data": {"train": "rows.jsonl"}}


def record(*overrides, fingerprint="rows", **keywords):
    settings = load(CONFIG, overrides, keywords)
    algorithm = resolve(settings.algorithm, group_size=8, inexact_sampler=False).model_dump()
    return build_record(settings, algorithm=algorithm, steps=9, data_fingerprint=fingerprint)


def groups(question="q"):
    logprobs = torch.tensor([-0.5, -math.inf])
    sampled = Episode([5, 6, 1], [0, 1, 1], logprobs, None, None, "a\u2028\ud800", "stop", 3)
    sampled.rewards, sampled.reward, sampled.advantage = {"number": 1.0}, 1.0, 0.5
    injected = Episode([5, 7], [0, 1], None, None, None, "b", "length", 3)
    return [
        Group(Example(question, [], None if question == "q" else question), [sampled, injected])
    ]


def picture(seed, size=(12, 8), kind="PNG"):
    """Noise, which no format can compress."""
    pixels = numpy.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype="uint8")
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return as_image(file.getvalue())


def showing(*images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "How many?"}]}]


def group_with_images(asked, *observed):
    """A group whose prompt has one image, and whose first episode then sees the others."""
    [group] = groups()
    reply = {"role": "assistant", "content": "a"}
    group.episodes[0].images = (ImageSpan(asked, 0, 1),)
    if observed:
        group.episodes[0].messages = [*showing(asked), reply, *showing(*observed), reply]
    group.example = Example("q", showing(asked), columns={"images": [asked]})
    return group


def write_weights(folder):
    (folder / "weights").write_text("w")


def train(path, steps, checkpoints=(), **keywords):
    with resuming.open_run(RunFolder(path), record(**keywords)) as folder:
        do_steps(folder, steps, checkpoints)
    return folder


def do_steps(folder, steps, checkpoints):
    """Each step evaluates a little better than the one before."""
    for step in steps:
        folder.add_evaluation(Evaluation(step, step / 8, {"number": step / 8}, groups()))
        folder.commit(step, groups(), {"step": step, "reward": 0.5}, [{"lr": 1}, {"lr": 2}])
        if step in checkpoints:
            folder.save_checkpoint(step, {"position": step * 8}, write_weights)


def command(*arguments):
    """The exit status of `covey`, run in this process."""
    with pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return ending.value.code


def lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def names(path):
    return sorted(child.name for child in path.iterdir() if child.name != ".lock")


def contents(path):
    files = (file for file in path.rglob("*") if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in files}
