"""Small real runs that are healthy unless a test makes them otherwise, and their reports."""

import json
import re
import shutil
import string
from pathlib import Path

import covey
from covey.config.schema import merge
from covey.run import RunFolder, logs
from covey.types import Example, Group
from tests import branching, runs
from tests.learning import steps

DIGITS = [{"prompt": f"{n - 1} + 1 =", "answer": str(n)} for n in range(1, 9)]


class Twice:
    def reset(self, example):
        self.left = 2
        return example.messages

    def step(self, reply):
        self.left -= 1
        again = [{"role": "user", "content": "again"}]
        return covey.Step(again, runs.checksum(reply), done=not self.left)


def in_process(function, **table):
    return {"name": function, "in_process": True, **table}


def train(model, out, **overrides):
    """A random model soon writes a digit, so stopping at one keeps its replies whole."""
    rollout = {"prompts": 8, "group_size": 4, "max_tokens": 16, "stop": list(string.digits)}
    defaults = {"steps": 6, "rollout": rollout, "optimizer": {"lr": 1e-4}}
    return runs.train(model, out, **merge(defaults, overrides))


def embedded(report):
    [text] = re.findall(
        r'<script id="data" type="application/json">([^<]*)</script>', Path(report).read_text()
    )
    return json.loads(text)


def reported(run):
    [data] = embedded(Path(run.path, "report.html"))["runs"]
    return data


def write_branched_rollout(folder, step, last_words="It is 4."):
    """Replace a step's rollouts with an episode that continues, forks, repeats and starts anew."""

    def said(role, content, **more):
        return {"role": role, "content": content, **more}

    prompt, calls = [said("user", "2 + 2?")], [{"function": {"name": "add", "arguments": {"a": 2}}}]
    call = said("assistant", "Let me add.", reasoning_content="A sum.", tool_calls=calls)
    conversations = [
        [*prompt, call, said("tool", "4"), said("assistant", "Four.")],
        [*prompt, call, said("tool", "busy"), said("assistant", "No idea.")],
        [*prompt, call],
        [*prompt, said("user", "Be brief."), said("assistant", "4")],
        [said("user", "The tool said 4."), said("assistant", last_words)],
    ]
    episode = branching.episode_of(
        branching.conversations(0), branch_messages=conversations, messages=conversations[-1]
    )
    group = Group(Example("sum", prompt), [episode, steps.episode(1.0, text="Five.")])
    write_rollout(folder, step, [group])


def write_rollout(folder, step, groups):
    """Replace a step's rollouts."""
    (file := logs.step_file(folder / "rollouts", step)).unlink(missing_ok=True)
    logs.append(file, logs.rollout_lines(groups), RunFolder(folder).images)


def lengthened(folder, into, steps):
    """A copy of a run whose steps repeat, with the reward rising from 0 to 1."""
    shutil.copytree(folder, into)
    lines = runs.lines(into / "metrics.jsonl")
    with (into / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            line = lines[step % len(lines)] | {"step": step, "reward": step / steps}
            print(json.dumps(line | {"eval/reward": None}), file=file)
    record = json.loads((into / "config.json").read_text())
    (into / "config.json").write_text(json.dumps(record | {"steps": steps}))
    return into
