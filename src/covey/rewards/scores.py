"""Give failed episodes their scores, and sum each episode's scores into its reward."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from covey.errors import InputError
from covey.rewards.function import TIME_OUT
from covey.types import Episode

OnError = float | Literal["skip"] | None

ENV = "env"
"""The reward that is the sum of an environment's turns."""
HELD_UP = "held up"
"""The kind of failure that another episode caused. Such an episode is always skipped."""


def worst(scores: Iterable[float], weight: float) -> float:
    """The lowest of 0 and the scores, or the highest if the reward's weight is negative."""
    return (max if weight < 0 else min)([0.0, *scores])


def settle(
    episodes: Sequence[Episode], weights: Mapping[str, float], on_error: Mapping[str, OnError]
) -> None:
    """Score the failures among one step's or evaluation's episodes, and set every `reward`.

    Scores of failures are worked out afresh, so this can be repeated as a step gains episodes.
    """
    for name, weight in weights.items():
        known = (e.rewards[name] for e in episodes if not e.failure and name not in e.errors)
        default = worst((score for score in known if score is not None), weight)
        for episode in episodes:
            if episode.failure:
                episode.rewards[name] = _broken_off(episode, name, weight, default, on_error)
            elif name in episode.errors:
                episode.rewards[name] = _chosen(on_error[name], default)
    for episode in episodes:
        if episode.failure:
            episode.skipped = _skips_broken_off(episode, on_error)
        else:
            # Without the failed term, a crash could score above the answers that were penalised.
            episode.skipped = any(on_error[n] == "skip" and weights[n] for n in episode.errors)
        episode.reward = None if episode.skipped else _total(episode.rewards, weights)


def count_failures(episodes: Iterable[Episode], name: str) -> tuple[int, int]:
    """For how many episodes a reward raised or crashed, and for how many it ran out of time."""
    errors = [episode.errors[name] for episode in episodes if name in episode.errors]
    timeouts = sum(error.startswith(TIME_OUT) for error in errors)
    return len(errors) - timeouts, timeouts


def advice(name: str) -> str:
    """What to do about a reward, or the environment, that fails for every episode."""
    entry = "the `env` entry of rewards" if name == ENV else "the reward"
    return f"Mend it; or if the replies are at fault, give {entry} a score for that: on_error = 0."


def _broken_off(
    episode: Episode, name: str, weight: float, default: float, on_error: Mapping[str, OnError]
) -> float | None:
    """One reward's score for an episode whose environment or tool failed."""
    if _skips_broken_off(episode, on_error):
        return None
    if name != ENV:
        return default
    # Breaking off must not cancel the penalties that the episode had already earned.
    earned = sum(turn.reward for turn in episode.turns)
    return _chosen(on_error[ENV], worst([default, earned], weight))


def _skips_broken_off(episode: Episode, on_error: Mapping[str, OnError]) -> bool:
    return on_error.get(ENV) == "skip" or str(episode.failure).startswith(HELD_UP)


def _chosen(on_error: OnError, default: float) -> float | None:
    if on_error == "skip":
        return None
    return default if on_error is None else on_error


def _total(scores: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    terms = [
        weight * score
        for name, weight in weights.items()
        if weight and (score := scores[name]) is not None
    ]
    if not math.isfinite(total := sum(terms)):
        raise InputError(f"The weighted sum of {scores} overflows. Scale the rewards down.")
    return total if terms else None
