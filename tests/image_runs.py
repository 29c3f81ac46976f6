"""Small real runs on a tiny vision-language model, whose rows differ only in their images."""

import json
from pathlib import Path

import covey
from tests import runs, tiny_vision

ROWS = [{"prompt": "how many?", "image": tiny_vision.picture(n), "answer": "1"} for n in range(5)]
WITH_IMAGES = {"data": {"train": ROWS, "eval": ROWS[:2]}, "rollout": {"max_tokens": 4}}

TOWER = {"lora": {"targets": ["all-linear", "vision_model"]}}


class Slides:
    """Shows an image that no row has, after the first reply."""

    def reset(self, example):
        self.left = 2
        return example.messages

    def step(self, reply):
        self.left -= 1
        image = {"type": "image", "image": tiny_vision.picture(9)}
        shown = [{"role": "user", "content": [image, {"type": "text", "text": "and now?"}]}]
        return covey.Step(shown if self.left else [], runs.checksum(reply), done=not self.left)


IN_ENV = {"env": Slides, "rewards": [], "rollout": {"max_turns": 2, "max_tokens": 4}}


def write_rows(file):
    """Write `ROWS` as a data file, with the images beside it."""
    with Path(file).open("w") as lines:
        for number, row in enumerate(ROWS):
            row["image"].save(Path(file).with_name(name := f"{number}.png"))
            print(json.dumps(row | {"image": name}), file=lines)
