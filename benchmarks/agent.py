"""One task as an `env` and as an agent on the `openai` package: python -m benchmarks.agent

`time` compares their steps, and `learn` shows the held-out reward as the agent trains. The task is
the `arithmetic` recipe's, with up to three tries at each sum. `KEY=VALUE` changes a setting.
"""

import argparse
import ssl
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from openai import DefaultHttpxClient, OpenAI

import covey
from benchmarks import results
from covey.config import load
from covey.contracts import Progress
from covey.rewards.answers import final_number
from covey.training.build import training
from covey.types import Message, Metrics

TRIES = 3
AGAIN = {"role": "user", "content": "That is wrong. Try again."}
_WARM_UP = 1
_TLS = ssl.create_default_context()
"""A client that is given none loads the CA certificates itself, even for plain HTTP."""


def environment(completion: str, answer: str, turn: int) -> covey.Step:
    if final_number(completion) == int(answer):
        return covey.Step(reward=1 / turn, done=True)
    return covey.Step([AGAIN], done=turn == TRIES)


def agent(base_url: str, api_key: str, model: str, messages: list[Message], answer: str) -> float:
    http = DefaultHttpxClient(verify=_TLS)
    with OpenAI(base_url=base_url, api_key=api_key, http_client=http) as client:
        return _solve(client, model, messages, answer)


def agent_with_default_client(
    base_url: str, api_key: str, model: str, messages: list[Message], answer: str
) -> float:
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        return _solve(client, model, messages, answer)


def _solve(client: OpenAI, model: str, messages: list[Any], answer: str) -> float:
    for turn in range(1, TRIES + 1):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        if final_number(reply.content or "") == int(answer):
            return 1 / turn
        messages += [reply, AGAIN]
    return 0.0


FORMS: dict[str, dict[str, Any]] = {
    "env": {"env": environment},
    "agent": {"agent": agent},
    "agent, default client": {"agent": agent_with_default_client},
}


def train(overrides: list[str], settings: dict[str, Any]) -> tuple[list[Metrics], list[Metrics]]:
    """The metrics of each step of a run, and its evaluations."""
    with TemporaryDirectory() as folder:
        given = load("arithmetic", overrides, settings | {"rewards": [], "out": folder})
        with training(given, Progress(), []) as loop:
            loop.run()
        return loop.folder.metrics(), loop.folder.evaluations()


def time_steps(overrides: list[str], steps: int, repeats: int) -> None:
    # The policy barely moves, so that every form samples from the same distribution throughout.
    frozen = ["data.eval=null", "optimizer.lr=1e-9", *overrides]
    lines: dict[str, list[Metrics]] = {name: [] for name in FORMS}
    for seed in range(repeats):  # The forms take turns, so that each meets the same noise.
        for name, form in FORMS.items():
            metrics, _ = train(frozen, form | {"steps": _WARM_UP + steps, "seed": seed})
            lines[name] += metrics[_WARM_UP:]

    def mean(name: str, key: str) -> float:
        return fmean(line[key] for line in lines[name])

    columns = {
        "Replies an episode": "turns/mean",
        "Sampled tokens an episode": "length/mean",
        "Sampling (s)": "time/sample",
        "Step (s)": "time/step",
    }
    rows = [
        [
            name,
            *(f"{mean(name, key):.2f}" for key in columns.values()),
            f"{mean(name, 'time/step') / mean('env', 'time/step'):.2f}",
        ]
        for name in FORMS
    ]
    print(results.table([["Form", *columns, "Ratio"], *rows]))


def learn(overrides: list[str], steps: int) -> None:
    _, evaluations = train(overrides, FORMS["agent"] | {"steps": steps})
    rows = [[str(each["step"]), f"{each['reward']:.3f}"] for each in evaluations]
    print(results.table([["Step", "Held-out reward"], *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "learn"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=6, help="steps in a run, after any warm-up")
    parser.add_argument("--repeats", type=int, default=2, help="timed runs of each form")
    options = parser.parse_args()
    if options.what == "time":
        time_steps(options.overrides, options.steps, options.repeats)
    else:
        learn(options.overrides, options.steps)
    print(results.hardware())


if __name__ == "__main__":
    main()
