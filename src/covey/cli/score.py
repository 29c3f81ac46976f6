"""`covey score`: grade completions that are already in a file."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from covey.errors import InputError

if TYPE_CHECKING:
    from covey.config.settings import Settings
    from covey.rewards import Grader
    from covey.types import Episode, Example, Finish

_OVERRIDE = re.compile(r"[\w.]+=(?!.*\.py:)")


def score(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Data with a `completion` column in each row.")
    ],
    reward: Annotated[
        list[str],
        typer.Option(
            metavar="NAME...",
            help="Built-in rewards, file.py:name, or tables such as '{name=exact,weight=2}'.",
        ),
    ],
    more: Annotated[list[str] | None, typer.Argument(metavar="", hidden=True)] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The limit that cosine and overlong measure against.")
    ] = 256,
    timeout: Annotated[float, typer.Option(min=0.001, help="Seconds for one call.")] = 60,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each row.")
    ] = False,
) -> None:
    """Grade the completions in a data file. Loads no model.

    After FILE, settings such as data.columns.answer=gold name its columns.
    """
    from covey import data
    from covey.cli.failures import explained
    from covey.rewards import Grader
    from covey.run.credentials import mask_in_messages

    with explained():
        settings = _settings([*reward, *(more or [])])
        mask_in_messages(settings)
        rows = data.scorable(file, settings.data.columns)
        # What a reward function prints must not get between the reader and the JSON.
        with (
            redirect_stdout(sys.stderr),
            Grader(settings.rewards, timeout=timeout, max_tokens=max_tokens) as grader,
        ):
            grader.check([example for example, _ in rows])
            counting = grader.asking_for("completion_ids") + grader.asking_for("response_token_ids")
            episodes = [_episode(*row, counting) for row in rows]
            _grade(grader, [example for example, _ in rows], episodes)
        if as_json:
            for episode in episodes:
                line = {"reward": episode.reward, "rewards": episode.rewards}
                print(json.dumps(line | ({"errors": episode.errors} if episode.errors else {})))
        else:
            _print_means(episodes, grader)


def _settings(arguments: Sequence[str]) -> "Settings":
    """Rewards and overrides are read as a run's are, so that mistakes get the same messages."""
    from covey.config import load

    overrides = [argument for argument in arguments if _OVERRIDE.match(argument)]
    for override in overrides:
        if not override.startswith("data.columns"):
            raise InputError(
                f"{override}: `covey score` takes no settings but data.columns, as in "
                "data.columns.answer=gold. For its options, run: covey score --help"
            )
    entries = [
        name if name.startswith("{") else ",".join(map(json.dumps, name.split(",")))
        for name in arguments
        if name not in overrides
    ]
    if not entries:
        raise InputError("--reward needs the name of a reward, as in --reward number.")
    return load(None, [f"rewards=[{','.join(entries)}]", *overrides], {"model": "none"})


def _episode(example: "Example", text: str, counting: Sequence[str]) -> "Episode":
    """`counting` names the rewards that need the completion's token ids."""
    from covey.replies import saved_parts
    from covey.types import Episode

    ids = example.columns.get("completion_ids")
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        if counting:
            raise InputError(
                f"{example.source}: the reward {counting[0]!r} counts tokens, and `covey score` "
                "loads no tokenizer. Give each row `completion_ids`, a list of token ids."
            )
        ids = []
    cut_off = example.columns.get("finish") == "length"
    finish: Finish = "length" if cut_off else "stop"
    episode = Episode(ids, [1] * len(ids), None, None, None, text, finish, 0)
    episode.parts = saved_parts(example.columns, text)
    return episode


def _grade(grader: "Grader", examples: Sequence["Example"], episodes: Sequence["Episode"]) -> None:
    """Grade the rows as one batch, and refuse a reward that raises for every one of them."""
    import asyncio

    from covey.rewards.failures import advice, count_failures
    from covey.types import Group

    groups = [Group(e, [episode]) for e, episode in zip(examples, episodes, strict=True)]
    asyncio.run(grader.grade(groups))
    for name in grader.weights:
        raised, _ = count_failures(episodes, name)
        if raised == len(episodes) and not grader.has_error_score(name):
            raise InputError(f"{grader.total_failure(name)}\n{advice(name)}")


def _print_means(episodes: Sequence["Episode"], grader: "Grader") -> None:
    from statistics import fmean

    from covey.rewards.failures import count_failures
    from covey.runtime.terminal import figure, shortfall, visible

    def summary(scores: Sequence[float | None], failed: int = 0) -> str:
        known = [score for score in scores if score is not None]
        return figure(fmean(known) if known else None) + shortfall(failed, len(scores) - len(known))

    rows = "1 row" if len(episodes) == 1 else f"{len(episodes):,} rows"
    failed = sum(episode.failed for episode in episodes)
    print(f"Mean reward of {rows}: {summary([episode.reward for episode in episodes], failed)}")
    width = max(map(len, grader.weights), default=0)
    for name in grader.weights:
        counts = zip(count_failures(episodes, name), ("failed", "timed out"), strict=True)
        notes = "".join(f", {count:,} {what}" for count, what in counts if count)
        mean = summary([episode.rewards[name] for episode in episodes])
        print(f"  {visible(name):<{width}}  {mean}{notes}")
