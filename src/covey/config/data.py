"""The settings of the data, and of how its rows become prompts."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from covey.config.section import Section

Shares = Literal["keep", "equal"] | dict[str, NonNegativeFloat]


class ColumnSettings(Section):
    prompt: str | None = None
    """The column of the prompt. `a.b` is the key `b` inside the column `a`."""
    answer: str | None = None
    """The column of the gold answer."""
    response: str | None = None
    """The column of the reference response."""
    id: str | None = None
    """The column of the row's id."""
    system: str | None = None
    """The column of the row's system message."""
    tools: str | None = None
    """The column of the row's tool schemas."""
    context: list[str] = Field(default=[])
    """Columns whose text goes before the question, such as a passage."""
    choices: list[str] = Field(default=[])
    """The column that lists the choices, or one column for each choice. The choices follow the
    question under letters, and the gold answer becomes a letter."""
    ignore: list[str] = Field(default=[])
    """Columns that play no role, whatever their names. Rewards still receive them."""

    @field_validator("context", "choices", "ignore", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    def by_key(self) -> dict[str, str]:
        """Each column that is named, by its key: `answer`, or `context[0]` in a list."""
        named: dict[str, str] = {}
        for role, value in self.model_dump(exclude_none=True).items():
            if isinstance(value, list):
                named |= {f"{role}[{index}]": name for index, name in enumerate(value)}
            else:
                named[role] = value
        return named


class DataSettings(Section):
    train: Any = None
    """A file, a folder, a glob, `owner/name:subset:split` on the hub, a built-in task, a function
    that yields rows, or a list of these. From Python, also a list of dicts, a
    DataFrame, a `datasets.Dataset` or a finite `IterableDataset`."""
    eval: Any = None
    """Held-out data, in the same forms."""
    revision: str | None = None
    """A branch, tag or commit of the hub data sets in `train` and `eval`. By default `main`. One
    source names its own as `owner/name@revision:subset:split`."""
    choice_answer: Literal["label", "letter", "index", "index_from_1", "text"] | None = None
    """How a gold answer names one of `data.columns.choices`. Unset, the rows decide."""
    columns: ColumnSettings = ColumnSettings()
    """Columns that do not go by their usual names."""
    system: str | None = None
    """A system message for every prompt that has none. `{name}` is a column."""
    template: str | None = None
    """Text to put the prompt in, at `{prompt}`. `{name}` is any other column. With no `{prompt}`,
    rows need no prompt column."""
    limit: PositiveInt | None = None
    """Train on a seeded sample of this many rows, taken before balancing."""
    balance: dict[str, Shares] | None = None
    """Each epoch's shares of columns' values, nested in order. For each column: a table of shares,
    `equal`, or `keep` for the shares that the data has."""
    shuffle: bool = True
    """Take the training rows in a new seeded order each epoch."""
    chat: Literal["auto"] | bool = "auto"
    """Put prompts through the chat template. `auto`: if the tokenizer has one."""
    chat_template: str | None = None
    """A Jinja template, or a file that holds one, in place of the tokenizer's."""
    thinking: Literal["auto"] | bool = "auto"
    """The chat template's reasoning mode. `auto` leaves its default. If it has no such switch,
    false adds `/no_think` to the prompt."""
    max_prompt_tokens: PositiveInt | None = None
    """The longest prompt, chat template included. By default, what the model's context allows."""
    overlong: Literal["error", "drop", "cut"] = "error"
    """What becomes of a longer prompt. `cut` takes tokens off its left."""

    @field_validator("balance", mode="before")
    @classmethod
    def _levels(cls, levels: Any) -> Any:
        if not isinstance(levels, Mapping):
            return levels
        kept = {column: shares for column, shares in levels.items() if shares is not None}
        return {column: _checked(column, shares) for column, shares in kept.items()} or None


def _checked(column: str, shares: Any) -> Any:
    """Values are compared as text, so that a label of 1 is the same in JSON and in CSV."""
    if shares in ("keep", "equal"):
        return shares
    if (
        isinstance(shares, Mapping)
        and any(shares.values())
        and all(map(_is_share, shares.values()))
    ):
        return {str(v).lower() if isinstance(v, bool) else str(v): s for v, s in shares.items()}
    raise ValueError(
        f"data.balance.{column} must be 'equal', 'keep', or a table of shares that are not "
        f"negative nor all 0, such as {{yes=0.7,no=0.3}}; not {shares!r}."
    )


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0
