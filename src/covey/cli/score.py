"""`covey score`: grade completions that are already in a file."""

import asyncio
import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import fmean

from covey import data
from covey.config import load
from covey.config.settings import Settings
from covey.data.saved_episodes import restore_turns
from covey.errors import InputError
from covey.replies import saved_parts
from covey.rewards import Grader
from covey.rewards.failures import advice, count_failures
from covey.run.load_settings import mask_credentials
from covey.runtime.terminal import figure, shortfall, visible
from covey.types import Episode, Example, Finish, Group

_OVERRIDE = re.compile(r"[\w.]+=(?!.*\.py:)")


def score_file(
    file: str, arguments: Sequence[str], max_tokens: int, timeout: float, as_json: bool
) -> None:
    """Print the scores of a file's completions. `arguments` are rewards and column settings."""
    settings = _settings(arguments)
    mask_credentials(settings)
    rows = data.scorable(file, settings.data.columns)
    # What a reward function prints must not get between the reader and the JSON.
    with (
        redirect_stdout(sys.stderr),
        Grader(settings.rewards, timeout=timeout, max_tokens=max_tokens) as grader,
    ):
        grader.check([example for example, _ in rows])
        need_ids = grader.asking_for("completion_ids") + grader.asking_for("response_token_ids")
        episodes = [_episode(*row, need_ids) for row in rows]
        _grade(grader, [example for example, _ in rows], episodes)
    if as_json:
        for episode in episodes:
            line = {"reward": episode.reward, "rewards": episode.rewards}
            faults = {"failure": episode.failure, "errors": episode.errors}
            print(json.dumps(line | {key: fault for key, fault in faults.items() if fault}))
    else:
        _print_means(episodes, grader)


def _settings(arguments: Sequence[str]) -> Settings:
    """Parse the rewards and overrides as a run's are, so that mistakes get the same messages."""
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


def _episode(example: Example, text: str, need_ids: Sequence[str]) -> Episode:
    """A row's completion as an episode. `need_ids` names the rewards that need its token ids."""
    ids = example.columns.get("completion_ids")
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        if need_ids:
            raise InputError(
                f"{example.source}: the reward {need_ids[0]!r} counts tokens, and `covey score` "
                "loads no tokenizer. Give each row `completion_ids`, a list of token ids."
            )
        ids = []
    cut_off = example.columns.get("finish") == "length"
    finish: Finish = "length" if cut_off else "stop"
    episode = Episode(ids, [1] * len(ids), None, None, None, text, finish, 0)
    episode.parts = saved_parts(example.columns, text)
    return restore_turns(example, episode)


def _grade(grader: Grader, examples: Sequence[Example], episodes: Sequence[Episode]) -> None:
    """Grade the rows as one batch, and refuse a reward that raises for every one of them."""
    groups = [Group(e, [episode]) for e, episode in zip(examples, episodes, strict=True)]
    asyncio.run(grader.grade(groups))
    graded = [episode for episode in episodes if not episode.failure]
    for name in grader.weights:
        raised, _ = count_failures(graded, name)
        if graded and raised == len(graded) and not grader.has_error_score(name):
            raise InputError(f"{grader.total_failure(name)}\n{advice(name)}")


def _print_means(episodes: Sequence[Episode], grader: Grader) -> None:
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
