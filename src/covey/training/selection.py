"""Prompt selection (`data.selection`): sample fewer of the prompts whose groups come out flat.

Training still walks through the feed's epochs, one turn for each row. But a row whose last group
was flat keeps its turn only by chance, and otherwise gives it to a row whose last group was mixed.
So nothing changes until a row comes round again. The substitute is from the same `data.balance`
stratum, which keeps the shares exact.

Selection favours prompts of middling reward, which would distort the reported reward. So that is
the mean over the rows whose turns these were, and a row that gave its turn away counts with the
reward of its last group. Weighting the other rows up has no such lag, but is far noisier.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from random import Random
from typing import Any, NamedTuple

from covey.data import Feed
from covey.learning.advantages import sampled_kind
from covey.maths import mean
from covey.seeds import derive
from covey.types import Example, Group, Metrics

_LONGEST_STREAK = 2
"""Each flat group in a row halves a row's chance, this many times at most: it stays at 1/4."""


_Rewards = list[float | None]
"""A group's mean reward, and then its mean score from each reward function."""


class _Flat(NamedTuple):
    """The history of a row whose last group was flat."""

    streak: int
    """How many of its groups in a row were flat."""
    rewards: _Rewards


class _Turn(NamedTuple):
    row: int
    """The row that was sampled."""
    passed: _Rewards | None = None
    """If that is a substitute, the last rewards of the row whose turn it took."""


class SelectiveFeed:
    """A stage's view of its feed. If it is not `enabled`, it gives the feed's own order.

    A step calls `take`, perhaps several times, and then `record`. The history is the stage's own,
    since another stage may have other rewards.
    """

    def __init__(self, feed: Feed, seed: int, *, enabled: bool) -> None:
        self.base = feed
        self._seed = seed
        self._enabled = enabled
        self._flat: dict[int, _Flat] = {}
        self._mixed: dict[int, dict[int, None]] = {}
        """For each stratum, the rows whose last group was mixed, the longest ago first."""
        self._turns: list[_Turn] = []
        """The turns of the present step."""
        self._in_step: set[int] = set()
        """The rows of those turns."""

    def take(self, n: int) -> list[Example]:
        """Take the examples of the next `n` turns."""
        first, examples = self.base.state()["taken"], []
        rows = self.base.take_rows(n)
        self._in_step.update(rows)  # A row whose own turn is to come is no substitute.
        for position, row in enumerate(rows, first):
            turn = self._choose(position, row)
            self._turns.append(turn)
            self._in_step.add(turn.row)
            examples.append(self.base.examples[turn.row])
        return examples

    def record(
        self,
        groups: Sequence[Group],
        reward_names: Collection[str],
        indices: Sequence[int] | None = None,
    ) -> Metrics:
        """Add a step's graded groups to the history, and return the metrics that selection changes.

        `indices` says which of the step's examples have a group, if not all do.
        """
        turns = self._turns if indices is None else [self._turns[index] for index in indices]
        self._turns, self._in_step = [], set()
        if not self._enabled:
            return {}
        reported = []
        for turn, group in zip(turns, groups, strict=True):
            rewards = _mean_rewards(group, reward_names)
            self._remember(turn.row, group, rewards)
            reported.append(turn.passed or rewards)
        metrics: Metrics = {"prompts/substituted": mean(bool(turn.passed) for turn in turns)}
        if metrics["prompts/substituted"]:
            keys = ["reward", *(f"rewards/{name}/mean" for name in reward_names)]
            metrics |= zip(keys, map(mean, zip(*reported, strict=True)), strict=True)
        return metrics

    def state(self) -> dict[str, Any]:
        """The feed's position and the history, as they are between steps."""
        state: dict[str, Any] = self.base.state()
        if self._flat or self._mixed:
            state["flat_rows"] = [(row, *flat) for row, flat in self._flat.items()]
            state["mixed_rows"] = [row for rows in self._mixed.values() for row in rows]
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.base.restore(state)
        self._flat = {row: _Flat(*flat) for row, *flat in state.get("flat_rows", ())}
        self._mixed = {}
        self._turns, self._in_step = [], set()
        for row in state.get("mixed_rows", ()):
            self._substitutes(row)[row] = None

    def fork(self) -> "SelectiveFeed":
        """A copy that goes on by itself, for sampling ahead."""
        fork = SelectiveFeed(copy(self.base), self._seed, enabled=self._enabled)
        fork.restore(self.state())
        return fork

    def _choose(self, position: int, row: int) -> _Turn:
        """Decide who gets a row's turn. A step's first is kept, so its reward is never all old."""
        if not (self._turns and (flat := self._flat.get(row))):
            return _Turn(row)
        if Random(derive(self._seed, "selection", position)).random() < 0.5**flat.streak:
            return _Turn(row)
        free = (each for each in self._substitutes(row) if each not in self._in_step)
        substitute = next(free, None)
        return _Turn(row) if substitute is None else _Turn(substitute, flat.rewards)

    def _remember(self, row: int, group: Group, rewards: _Rewards) -> None:
        before = self._flat.pop(row, None)
        self._substitutes(row).pop(row, None)
        kind = sampled_kind(group)
        if kind == "mixed":
            self._substitutes(row)[row] = None
        elif kind and not any(episode.failed for episode in group.episodes):
            # An outage makes a group flat too, and says nothing about its prompt.
            streak = min(before.streak + 1, _LONGEST_STREAK) if before else 1
            self._flat[row] = _Flat(streak, rewards)

    def _substitutes(self, row: int) -> dict[int, None]:
        return self._mixed.setdefault(self.base.stratum(row), {})


def _mean_rewards(group: Group, names: Collection[str]) -> _Rewards:
    by_name = (mean(episode.rewards.get(name) for episode in group.episodes) for name in names)
    return [mean(episode.reward for episode in group.episodes), *by_name]
