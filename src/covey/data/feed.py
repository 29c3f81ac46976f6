"""The order in which training takes its examples: epochs, shuffling and `data.balance`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from random import Random

from covey.config.sections import Shares
from covey.data.rows import ABSENT, as_text, is_blank, lookup
from covey.errors import InputError, suggest
from covey.seeds import derive
from covey.types import Example

_MAX_TABLE_LINES = 40


class Feed:
    """The training data loader: an endless series of epochs, each shuffled from the seed.

    The feed's whole state is how many examples it has given, so a resumed run goes on exactly.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        shuffle: bool,
        seed: int,
        balance: Mapping[str, Shares] | None = None,
    ) -> None:
        if not examples:
            raise ValueError("A feed needs at least one example.")
        self.examples = examples
        self._shuffle = shuffle
        self._seed = seed
        self._balance = Balance(examples, balance, seed) if balance else None
        self._taken = 0
        self._epoch: int | None = None
        self._order: list[int] = []

    def __len__(self) -> int:
        """The number of examples in an epoch. Balancing does not change it."""
        return len(self.examples)

    def shares(self) -> list[str]:
        """The lines of a table of row counts before and after balancing, if there is any."""
        return self._balance.table() if self._balance else []

    def stratum(self, row: int) -> int:
        """A number that rows share if they have the same values in the balanced columns."""
        return self._balance.stratum_of[row] if self._balance else 0

    def take(self, n: int) -> list[Example]:
        """Take the next `n` examples, going on into later epochs as needed."""
        return [self.examples[row] for row in self.take_rows(n)]

    def take_rows(self, n: int) -> list[int]:
        """As `take`, but gives the examples' indices."""
        rows = [self._at(position) for position in range(self._taken, self._taken + n)]
        self._taken += len(rows)
        return rows

    def state(self) -> dict[str, int]:
        return {"taken": self._taken}

    def restore(self, state: Mapping[str, int]) -> None:
        self._taken = state["taken"]

    def _at(self, position: int) -> int:
        epoch, index = divmod(position, len(self))
        if epoch != self._epoch:
            rows = self._balance.epoch(epoch) if self._balance else range(len(self))
            self._epoch, self._order = epoch, list(rows)
            if self._shuffle:
                Random(derive(self._seed, "feed", epoch)).shuffle(self._order)
        return self._order[index]


@dataclass
class _Stratum:
    """The rows that have the same values in the balanced columns, and their part of an epoch."""

    values: tuple[str, ...]
    rows: list[int]
    share: Fraction = Fraction(1)
    quota: int = 0


class Balance:
    """Stratified resampling, which gives each value of some columns its share of an epoch.

    `levels` is `data.balance`: each column's shares apply within the columns before it.
    """

    def __init__(
        self, examples: Sequence[Example], levels: Mapping[str, Shares], seed: int
    ) -> None:
        self._columns = list(levels)
        self._size = len(examples)
        self._strata = _strata(examples, levels)
        self.stratum_of = {row: n for n, each in enumerate(self._strata) for row in each.rows}
        if not _assign_shares(self._strata, list(levels.values()), 0):
            raise InputError("data.balance: every row has a value whose share is 0. Raise one.")
        _set_quotas([stratum for stratum in self._strata if stratum.share], self._size)
        for stratum in self._strata:
            Random(derive(seed, "balance", *stratum.values)).shuffle(stratum.rows)

    def epoch(self, number: int) -> list[int]:
        """One epoch's row indices, sorted. Each stratum cycles through its rows across epochs."""
        return sorted(
            stratum.rows[turn % len(stratum.rows)]
            for stratum in self._strata
            for turn in range(number * stratum.quota, (number + 1) * stratum.quota)
        )

    def table(self) -> list[str]:
        """The lines of a table of each stratum's row count before and after balancing."""
        rows = [[*self._columns, "before", "after"]]
        for stratum in self._strata[:_MAX_TABLE_LINES]:
            counts = (f"{n:,} {n / self._size:6.1%}" for n in (len(stratum.rows), stratum.quota))
            rows.append([*(" ".join(value.split())[:40] for value in stratum.values), *counts])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<" * len(self._columns) + ">>"
        lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows]
        hidden = len(self._strata) - _MAX_TABLE_LINES
        return [*lines, f"and {hidden:,} more"] if hidden > 0 else lines


def _strata(examples: Sequence[Example], levels: Mapping[str, Shares]) -> list[_Stratum]:
    rows = defaultdict(list)
    for index, example in enumerate(examples):
        rows[tuple(_values(example, levels))].append(index)
    return [_Stratum(values, rows[values]) for values in sorted(rows)]


def _values(example: Example, levels: Mapping[str, Shares]) -> Iterator[str]:
    """Yield an example's value in each balanced column, as text."""
    for column, shares in levels.items():
        value = lookup(example.columns, column)
        if is_blank(value):
            fix = suggest(column, example.columns) if value is ABSENT else "Fill it in."
            raise InputError(f"data.balance: {example.source} has no {column!r}. {fix}")
        text = as_text(value).strip()
        if isinstance(shares, dict) and text not in shares:
            raise InputError(
                f"data.balance: {example.source}: {column!r} is {text[:40]!r}, which has no "
                f"share; {', '.join(map(repr, shares))} have. Give it one, or 0 to drop it."
            )
        yield text


def _assign_shares(strata: list[_Stratum], levels: list[Shares], depth: int) -> bool:
    """Divide a share among strata by the columns from `depth` on. False if all get nothing."""
    if depth == len(levels):
        return True
    branches = defaultdict(list)
    for stratum in strata:
        branches[stratum.values[depth]].append(stratum)
    weights = {
        value: _weight(levels[depth], value, branch) * _assign_shares(branch, levels, depth + 1)
        for value, branch in branches.items()
    }
    total = sum(weights.values())
    for stratum in strata:
        stratum.share *= weights[stratum.values[depth]] / (total or 1)
    return total > 0


def _weight(shares: Shares, value: str, branch: list[_Stratum]) -> Fraction:
    """The relative weight of one value of a column. `branch` is the strata with that value."""
    if isinstance(shares, dict):
        return Fraction(str(shares[value]))
    return Fraction(1 if shares == "equal" else sum(len(stratum.rows) for stratum in branch))


def _set_quotas(strata: list[_Stratum], size: int) -> None:
    """Turn shares into row counts. Rounding running totals keeps each level within one row."""
    ends = [int(total * size + Fraction(1, 2)) for total in accumulate(s.share for s in strata)]
    for stratum, (start, end) in zip(strata, pairwise([0, *ends]), strict=True):
        stratum.quota = end - start
    # A share that rounds to nothing would lose its rows for good.
    largest_first = sorted(strata, key=lambda stratum: -stratum.quota)
    spare = (stratum for stratum in largest_first for _ in range(stratum.quota - 1))
    for stratum in [stratum for stratum in strata if not stratum.quota]:
        next(spare).quota -= 1
        stratum.quota = 1
