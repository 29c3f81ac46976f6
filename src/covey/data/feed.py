"""The order in which training takes its examples."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise
from random import Random

from covey.config.sections import Shares
from covey.data.examples import as_text
from covey.data.rows import ABSENT, is_blank, lookup
from covey.errors import InputError, suggest
from covey.seeds import derive
from covey.types import Example

# Give each value of some columns its share of an epoch.


_SHOWN = 40
"""Lines of the table."""


@dataclass
class _Cell:
    """The rows that have the same value in every balanced column."""

    values: tuple[str, ...]
    rows: list[int]
    share: Fraction = Fraction(1)
    quota: int = 0


class Balance:
    def __init__(
        self, examples: Sequence[Example], levels: Mapping[str, Shares], seed: int
    ) -> None:
        self._columns = list(levels)
        self._size = len(examples)
        self._cells = _cells(examples, levels)
        if not _share_out(self._cells, list(levels.values()), 0):
            raise InputError("data.balance: every row has a value whose share is 0. Raise one.")
        _set_quotas([cell for cell in self._cells if cell.share], self._size)
        for cell in self._cells:
            Random(derive(seed, "balance", *cell.values)).shuffle(cell.rows)

    def epoch(self, number: int) -> list[int]:
        """Row indices, in order. Each cell goes on round its rows from where it stopped."""
        return sorted(
            cell.rows[turn % len(cell.rows)]
            for cell in self._cells
            for turn in range(number * cell.quota, (number + 1) * cell.quota)
        )

    def table(self) -> list[str]:
        rows = [[*self._columns, "before", "after"]]
        for cell in self._cells[:_SHOWN]:
            counts = (f"{n:,} {n / self._size:6.1%}" for n in (len(cell.rows), cell.quota))
            rows.append([*(" ".join(value.split())[:40] for value in cell.values), *counts])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<" * len(self._columns) + ">>"
        lines = ["  ".join(map("{:{}{}}".format, row, aligns, widths)) for row in rows]
        hidden = len(self._cells) - _SHOWN
        return lines + [f"and {hidden:,} more"] * (hidden > 0)


def _cells(examples: Sequence[Example], levels: Mapping[str, Shares]) -> list[_Cell]:
    rows = defaultdict(list)
    for index, example in enumerate(examples):
        rows[tuple(_values(example, levels))].append(index)
    return [_Cell(values, rows[values]) for values in sorted(rows)]


def _values(example: Example, levels: Mapping[str, Shares]) -> Iterator[str]:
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


def _share_out(cells: list[_Cell], levels: list[Shares], depth: int) -> bool:
    """Split these cells' whole among them. False if all are dropped, and so take no share."""
    if depth == len(levels):
        return True
    branches = defaultdict(list)
    for cell in cells:
        branches[cell.values[depth]].append(cell)
    weights = {
        value: _weight(levels[depth], value, branch) * _share_out(branch, levels, depth + 1)
        for value, branch in branches.items()
    }
    total = sum(weights.values())
    for cell in cells:
        cell.share *= weights[cell.values[depth]] / (total or 1)
    return total > 0


def _weight(shares: Shares, value: str, branch: list[_Cell]) -> Fraction:
    if isinstance(shares, dict):
        return Fraction(str(shares[value]))
    return Fraction(1 if shares == "equal" else sum(len(cell.rows) for cell in branch))


def _set_quotas(cells: list[_Cell], size: int) -> None:
    """Rounding the running total keeps every level within a row of its share."""
    ends = [int(total * size + Fraction(1, 2)) for total in accumulate(c.share for c in cells)]
    for cell, (start, end) in zip(cells, pairwise([0, *ends]), strict=True):
        cell.quota = end - start
    # A share that rounds to nothing would lose its rows for good.
    largest_first = sorted(cells, key=lambda cell: -cell.quota)
    spare = (cell for cell in largest_first for _ in range(cell.quota - 1))
    for cell in [cell for cell in cells if not cell.quota]:
        next(spare).quota -= 1
        cell.quota = 1


# The order in which training takes its examples.


class Feed:
    """An endless series of epochs. Its whole state is how many examples it has given."""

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
        self._examples = examples
        self._shuffle = shuffle
        self._seed = seed
        self._balance = Balance(examples, balance, seed) if balance else None
        self._taken = 0
        self._epoch: int | None = None
        self._order: list[Example] = []

    def __len__(self) -> int:
        """Examples in an epoch, balanced or not."""
        return len(self._examples)

    def shares(self) -> list[str]:
        """The lines of a table of the rows before and after balancing, if there is any."""
        return self._balance.table() if self._balance else []

    def take(self, n: int) -> list[Example]:
        """The next n examples, going on into later epochs as needed."""
        batch = [self._at(position) for position in range(self._taken, self._taken + n)]
        self._taken += len(batch)
        return batch

    def state(self) -> dict[str, int]:
        return {"taken": self._taken}

    def restore(self, state: Mapping[str, int]) -> None:
        self._taken = state["taken"]

    def _at(self, position: int) -> Example:
        epoch, index = divmod(position, len(self._examples))
        if epoch != self._epoch:
            rows = self._balance.epoch(epoch) if self._balance else range(len(self))
            self._epoch, self._order = epoch, [self._examples[row] for row in rows]
            if self._shuffle:
                Random(derive(self._seed, "feed", epoch)).shuffle(self._order)
        return self._order[index]
