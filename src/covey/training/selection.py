"""Prompt selection (`data.selection`): sample fewer of the prompts whose groups come out flat.

Training still walks through the feed's epochs, one turn for each row. But a row whose last group
was flat keeps its turn only by chance, and otherwise gives it to a row whose last group was mixed.
So nothing changes until a row comes round again. The substitute is from the same `data.balance`
stratum, which keeps the shares exact.

Selection favours prompts of middling reward, which would distort the reported reward. So that is
taken over the rows that kept their turns, each weighted by 1 over its chance of keeping it.
"""

from collections.abc import Iterable, Mapping, Sequence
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


class _Turn(NamedTuple):
    row: int
    """The row that was sampled."""
    weight: float
    """Its weight in the reported reward, which is 0 for a substitute."""


class SelectiveFeed:
    """A stage's view of its feed. If it is not `enabled`, it gives the feed's own order.

    A step calls `take`, perhaps several times, and then `record`. The history is the stage's own,
    since another stage may have other rewards.
    """

    def __init__(self, feed: Feed, seed: int, *, enabled: bool) -> None:
        self.base = feed
        self._seed = seed
        self._enabled = enabled
        self._streaks: dict[int, int] = {}
        """For each row whose last group was flat, how many in a row were."""
        self._mixed: dict[int, dict[int, None]] = {}
        """For each stratum, the rows whose last group was mixed, the longest ago first."""
        self._turns: list[_Turn] = []
        """The turns of the present step."""
        self._in_step: set[int] = set()
        """The rows of those turns."""

    def take(self, n: int) -> list[Example]:
        """Take the examples of the next `n` turns."""
        first, examples = self.base.state()["taken"], []
        for position, row in enumerate(self.base.take_rows(n), first):
            turn = self._choose(position, row)
            self._turns.append(turn)
            self._in_step.add(turn.row)
            examples.append(self.base.examples[turn.row])
        return examples

    def record(
        self,
        groups: Sequence[Group],
        reward_names: Iterable[str],
        indices: Sequence[int] | None = None,
    ) -> Metrics:
        """Add a step's graded groups to the history, and return the metrics that selection changes.

        `indices` says which of the step's examples have a group, if not all do.
        """
        turns = self._turns if indices is None else [self._turns[index] for index in indices]
        self._turns, self._in_step = [], set()
        if not self._enabled:
            return {}
        for turn, group in zip(turns, groups, strict=True):
            self._remember(turn.row, group)
        weights = [turn.weight for turn in turns]
        metrics: Metrics = {"prompts/substituted": mean(weight == 0 for weight in weights)}
        if any(weight != 1 for weight in weights):
            metrics["reward"] = _weighted_reward(groups, weights, None)
            for name in reward_names:
                metrics[f"rewards/{name}/mean"] = _weighted_reward(groups, weights, name)
        return metrics

    def state(self) -> dict[str, Any]:
        """The feed's position and the history, as they are between steps."""
        state: dict[str, Any] = self.base.state()
        if self._streaks or self._mixed:
            state["flat_rows"] = list(self._streaks)
            state["flat_streaks"] = list(self._streaks.values())
            state["mixed_rows"] = [row for rows in self._mixed.values() for row in rows]
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.base.restore(state)
        flat = state.get("flat_rows", ()), state.get("flat_streaks", ())
        self._streaks, self._mixed = dict(zip(*flat, strict=True)), {}
        self._turns, self._in_step = [], set()
        for row in state.get("mixed_rows", ()):
            self._substitutes(row)[row] = None

    def fork(self) -> "SelectiveFeed":
        """A copy that goes on by itself, for sampling ahead."""
        fork = SelectiveFeed(copy(self.base), self._seed, enabled=self._enabled)
        fork.restore(self.state())
        return fork

    def _choose(self, position: int, row: int) -> _Turn:
        """Decide who gets a row's turn. The step's first is kept, so that it has a reward."""
        if not (self._turns and (streak := self._streaks.get(row))):
            return _Turn(row, 1.0)
        free = (each for each in self._substitutes(row) if each not in self._in_step)
        if (substitute := next(free, None)) is None:
            return _Turn(row, 1.0)
        chance = 0.5**streak
        if Random(derive(self._seed, "selection", position)).random() < chance:
            return _Turn(row, 1 / chance)
        return _Turn(substitute, 0.0)

    def _remember(self, row: int, group: Group) -> None:
        streak = self._streaks.pop(row, 0)
        self._substitutes(row).pop(row, None)
        kind = sampled_kind(group)
        if kind == "mixed":
            self._substitutes(row)[row] = None
        elif kind and not any(episode.failed for episode in group.episodes):
            # An outage makes a group flat too, and says nothing about its prompt.
            self._streaks[row] = min(streak + 1, _LONGEST_STREAK)

    def _substitutes(self, row: int) -> dict[int, None]:
        return self._mixed.setdefault(self.base.stratum(row), {})


def _weighted_reward(
    groups: Sequence[Group], weights: Sequence[float], name: str | None
) -> float | None:
    """The weighted mean of the episodes' scores from one reward, or for None of their rewards."""
    total = count = 0.0
    for group, weight in zip(groups, weights, strict=True):
        for episode in group.episodes:
            score = episode.reward if name is None else episode.rewards.get(name)
            if score is not None:
                total, count = total + weight * score, count + weight
    return total / count if count else None
