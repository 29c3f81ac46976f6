"""The settings of one teacher."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

# The base of every table of settings.


class Section(BaseModel):
    """Unknown keys are refused, and the docstring under a field is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


# The settings of the data, and of how its rows become prompts.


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


# The settings of an environment.


class EnvSettings(Section):
    """A bare name or class stands for `{ name = ... }`."""

    name: str | Callable[..., Any]
    """`guessing`, `calculator`, `gymnasium`, or `file.py:name` of a class, of a function that
    builds one, or of a turn scheduler. From Python, also the class or function itself."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for its constructor."""
    concurrency: PositiveInt = 512
    """The most instances at once."""


# What a run keeps on disk.


class CheckpointSettings(Section):
    every: NonNegativeInt = 0
    """Steps between checkpoints. 0: by the clock, at least every five minutes."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints to keep. The best by evaluation is kept as well."""
    keep_rollouts: NonNegativeInt | None = None
    """How many of the newest steps keep their file in `rollouts/`. By default all."""


# Where metrics go, besides the run folder.


class LogSettings(Section):
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Also send the metrics to these."""
    project: str = "covey"
    """The project in Weights & Biases."""
    name: str | None = None
    """The run's name in a tracker. By default its folder's."""


# Where sampling and learning run. A run moves between machines by changing only these.


HOSTED_BACKENDS = ("tinker",)
"""Back ends whose service keeps the checkpoints. `run/` needs this, and lies below `backends/`."""


class SamplerSettings(Section):
    backend: Literal["builtin", "vllm", "ray", "tinker"] = "builtin"
    """What samples."""
    precision: Literal["auto", "same", "int8"] = "auto"
    """The sampler's matrix products: the `same` as `dtype`, or `int8`. `auto` is `int8` for
    LoRA in bfloat16 on a CPU where that is faster, and otherwise `same`."""
    workers: PositiveInt = 1
    """Replicas under Ray, or servers that `launch` starts."""
    urls: list[str] = Field(default_factory=list)
    """vLLM servers, such as `http://node1:8000`."""
    launch: str | None = None
    """A command that starts a vLLM server. covey runs it, restarts it if need be, and stops it."""
    sync: Literal["adapter", "merged"] = "adapter"
    """Under LoRA, what Ray's replicas or vLLM are sent: the `adapter`, or the whole model with it
    `merged` in."""
    timeout: PositiveFloat = 600
    """Seconds to wait for one reply from a server, a service or a replica."""


class LearnerSettings(Section):
    backend: Literal["builtin", "ray", "tinker"] = "builtin"
    """What learns."""
    workers: PositiveInt = 1
    """Data-parallel ranks, which covey starts. Under `torchrun`, its own count holds."""
    strategy: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """How several ranks share the work. `auto` is `ddp` under LoRA, and otherwise `fsdp`."""
    address: str | None = None
    """A Ray cluster to join: `host:port`, or `auto`. By default `RAY_ADDRESS`, and without that
    covey starts one on this machine."""
    timeout: PositiveFloat = 1800
    """Seconds to wait for one reply from a rank or a service."""


# The settings of one reward.


class RewardSettings(Section):
    """One entry of `rewards`. A bare name or function stands for `{ name = ... }`."""

    name: str | Callable[..., Any]
    """A built-in reward, `file.py:name`, `package.module:name`, a reward model's folder or hub id,
    or from Python a function."""
    weight: float = 1.0
    """Its factor in an episode's reward. 0 only logs it."""
    label: str | None = Field(default=None, min_length=1)
    """What the metrics call it. By default the function's name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the function, or for a class's constructor."""
    timeout: PositiveFloat | None = None
    """Seconds for one call. By default `reward_timeout`."""
    on_error: FiniteFloat | Literal["skip"] | None = None
    """The score for a call that raises, crashes or runs out of time. By default the lowest of 0
    and the reward's scores in that step. "skip" leaves the episode out."""
    concurrency: PositiveInt | None = None
    """The most calls at once. By default one for each core, from 2 to 8; 64 for an async
    function; 1 for a class or a batch function. A call that hangs does not count against these
    defaults."""
    in_process: bool | None = None
    """Run it in the training process, where only an async call can be stopped. By default only
    reward models and the cheap built-in rewards run there."""


# The settings of one teacher.


class TeacherSettings(Section):
    """One entry of `teachers`, with exactly one of `model`, `base` and `url`."""

    model: str | None = None
    """A hub id or a folder. It must have the student's token ids."""
    revision: str | None = None
    """A branch, tag or commit of a `model` on the hub."""
    base: bool = False
    """The policy with its adapter off: the starting model."""
    url: str | list[str] | None = None
    """A vLLM server, or a list of servers of one model."""
    tags: list[str] = Field(default_factory=list)
    """With several teachers, the values of the tag column whose rows this one scores."""
    tag_column: str = "dataset"
    """The column that holds a row's tag."""

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) and self.url else list(self.url or ())

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if sum(map(bool, (self.model, self.base, self.url))) != 1:
            raise ValueError("a teacher needs exactly one of `model`, `base = true` and `url`.")
        if self.revision and not self.model:
            raise ValueError("a teacher's `revision` needs a `model` on the hub.")
        return self
