"""The tables of settings for data, environments, rewards, teachers, back ends and output.

The docstrings of the tables and of their fields are the text of docs/settings.md.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NewType, Self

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


class Section(BaseModel):
    """The base class of every table of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


Shares = Literal["keep", "equal"] | dict[str, NonNegativeFloat]
"""How `data.balance` divides an epoch among one column's values."""
Source = NewType("Source", object)
"""Data in any form that `data.train` takes."""
MAIN_SET = ""
"""The name of `data.eval`, or of `data.holdout`'s rows, in a table of held-out sets."""


class ColumnSettings(Section):
    """Which column plays which role. Set these only for columns that lack the usual names."""

    prompt: str | None = None
    """The column that holds the prompt. `a.b` means the key `b` inside the column `a`."""
    answer: str | None = None
    """The column that holds the gold answer, which rewards compare replies with."""
    response: str | None = None
    """The column that holds the reference response, an example of a good reply."""
    id: str | None = None
    """The column that holds the row's id."""
    system: str | None = None
    """The column that holds the row's system message."""
    tools: str | None = None
    """The column that holds the row's tool schemas."""
    images: list[str] = Field(default=[])
    """The columns that hold the prompt's images, each with one image or a list of them."""
    context: list[str] = Field(default=[])
    """Columns whose text goes before the question, such as a passage."""
    choices: list[str] = Field(default=[])
    """The column that lists a question's choices, or one column for each choice. The choices are
    shown after the question as A, B, C, and the gold answer becomes a letter."""
    ignore: list[str] = Field(default=[])
    """Columns that play no role, whatever their names. Rewards still receive them."""

    @field_validator("images", "context", "choices", "ignore", mode="before")
    @classmethod
    def _one_or_several(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    def by_key(self) -> dict[str, str]:
        """The named columns, by their key in this table: `answer`, or `context[0]` in a list."""
        named: dict[str, str] = {}
        for role, value in self.model_dump(exclude_none=True).items():
            if isinstance(value, list):
                named |= {f"{role}[{index}]": name for index, name in enumerate(value)}
            else:
                named[role] = value
        return named


class DataSettings(Section):
    """Where the examples come from, and how their rows become prompts."""

    train: Any = None
    """The training data: a file, a folder, a glob, `owner/name:subset:split` on the hub, a built-in
    task, `reasoning-gym:task`, a function that yields rows, or a list of these. From Python, also a
    list of dicts, a DataFrame, a `datasets.Dataset` or a finite `IterableDataset`."""
    eval: Any = None
    """The held-out data for evaluation, in any form that `train` takes."""
    eval_sets: dict[str, Source] | None = None
    """Held-out sets by name, each in any form that `train` takes, and each reported separately.
    `eval/reward` and `RUN@best` go by `eval` or `holdout`, or with neither by all of these sets'
    examples together."""
    holdout: NonNegativeFloat = 0
    """Set aside this many rows of `train`, and evaluate on them unless `eval` is set. A value below
    1 is a share of the rows. They are the same rows for every seed."""
    revision: str | None = None
    """A branch, tag or commit of the hub data sets in `train` and `eval`. By default `main`. To set
    it for one source only, write `owner/name@revision:subset:split`."""
    choice_answer: Literal["label", "letter", "index", "index_from_1", "text"] | None = None
    """How a gold answer names one of the choices in `data.columns.choices`. By default, the way
    that fits every row."""
    columns: ColumnSettings = ColumnSettings()
    """Columns that do not go by their usual names."""
    fetch_images: bool = False
    """Download the images that rows name by an `http` or `https` URL. Otherwise such a row is
    refused."""
    system: str | None = None
    """A system message for every prompt that has none. `{name}` stands for the row's column of that
    name."""
    template: str | None = None
    """A template for each prompt. `{prompt}` stands for the row's prompt, and `{name}` for any
    other column. If the template has no `{prompt}`, rows need no prompt column."""
    limit: PositiveInt | None = None
    """Train on a seeded sample of this many rows, taken before balancing."""
    balance: dict[str, Shares] | None = None
    """Resample each epoch so that a column's values have given shares of it. For each column, give
    a table of shares by value, `equal`, or `keep` for the shares that the data has. Each later
    column is balanced within the earlier ones."""
    shuffle: bool = True
    """Take the training rows in a new seeded order each epoch."""
    selection: Literal["auto", "uniform"] = "auto"
    """How prompts are chosen. With `uniform`, each epoch takes every row. With `auto`, from the
    second epoch on, a row whose last completions all had the same reward often gives its place to
    one whose rewards differed."""
    chat: Literal["auto"] | bool = "auto"
    """Whether to format prompts with the chat template. `auto` does so if the tokenizer has one."""
    chat_template: str | None = None
    """A Jinja chat template, or a file that holds one, to use in place of the tokenizer's."""
    thinking: Literal["auto"] | bool = "auto"
    """Turn the chat template's reasoning mode on or off. `auto` keeps the template's default. If
    the template has no such switch, false adds `/no_think` to the prompt."""
    max_prompt_tokens: PositiveInt | None = None
    """The most tokens in a prompt, chat template included. By default, as many as the model's
    context allows."""
    overlong: Literal["error", "drop", "cut"] = "error"
    """What to do with a longer prompt: stop with an `error`, `drop` the row, or `cut` tokens off
    the prompt's start."""

    @property
    def held_out(self) -> dict[str, Any]:
        """The source of each held-out set by name. That of `holdout`'s rows is None."""
        has_main = self.eval is not None or self.holdout
        return ({MAIN_SET: self.eval} if has_main else {}) | (self.eval_sets or {})

    def held_out_key(self, name: str) -> str:
        """The setting that a held-out set comes from, for messages."""
        if name != MAIN_SET:
            return f"data.eval_sets.{name}"
        return "data.holdout" if self.eval is None else "data.eval"

    @field_validator("eval_sets", mode="before")
    @classmethod
    def _check_eval_sets(cls, sets: Any) -> Any:
        if sets is None:
            return None
        if not isinstance(sets, Mapping) or "name" in sets:
            raise ValueError(
                "data.eval_sets takes each set's name as its key, as in "
                "data.eval_sets.math=math.jsonl. No set may be called `name`."
            )
        for name, source in sets.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f"data.eval_sets.{name}: use only letters, digits, _ and -.")
            if type(source) is dict and "name" not in source:
                raise ValueError(
                    f"data.eval_sets.{name} has arguments, but no function's `name`. Add one, or "
                    "if the set's own name has a dot, remove it."
                )
        return {name: source for name, source in sets.items() if source is not None} or None

    @field_validator("holdout")
    @classmethod
    def _check_holdout(cls, size: float) -> float:
        if size > 1 and size % 1:
            raise ValueError(f"data.holdout must be a whole number or a share below 1, not {size}.")
        return size

    @field_validator("balance", mode="before")
    @classmethod
    def _check_balance(cls, levels: Any) -> Any:
        if not isinstance(levels, Mapping):
            return levels
        kept = {column: shares for column, shares in levels.items() if shares is not None}
        return {column: _checked_shares(column, shares) for column, shares in kept.items()} or None


def _checked_shares(column: str, shares: Any) -> Any:
    """Validate one column's shares. Values become text, so 1 in JSON matches "1" in CSV."""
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


class EnvSettings(Section):
    """The environment of a multi-turn task. `env = "x"` is short for `env = { name = "x" }`."""

    name: str | Callable[..., Any]
    """The environment: `guessing`, `calculator`, `gymnasium`, or the `file.py:name` of a class, of
    a function that builds one, or of a turn scheduler. From Python, also the class or function
    itself. The class may be one for TRL's `environment_factory`. A URL names an OpenEnv server."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment's constructor. An OpenEnv server takes `headers`,
    `action` and `observation`."""
    concurrency: PositiveInt = 512
    """The most instances of the environment that run at once."""


class AgentSettings(Section):
    """Your own agent, which calls the model through an OpenAI-compatible endpoint.
    `agent = "x"` is short for `agent = { name = "x" }`."""

    name: str | Callable[..., Any]
    """The `file.py:name` of the function that runs one episode. From Python, also the function
    itself. It returns the episode's reward, or None to leave that to `rewards`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments for the function."""
    timeout: PositiveFloat = 600
    """The time limit for one episode, in seconds. Time spent waiting for the model does not
    count."""
    concurrency: PositiveInt = 512
    """The most episodes that run at once."""


class CheckpointSettings(Section):
    """How often a run saves checkpoints, and what it keeps on disk."""

    every: NonNegativeInt = 0
    """Steps between checkpoints. With 0, checkpoints are saved by the clock, at least every five
    minutes."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints to keep. The one with the best evaluation score is kept as
    well."""
    keep_rollouts: NonNegativeInt | None = None
    """How many of the newest steps keep their file in `rollouts/`. By default all."""


class LogSettings(Section):
    """Experiment trackers that receive the metrics, in addition to the run folder."""

    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    """Trackers to send the metrics to: any of `tensorboard`, `wandb` and `mlflow`."""
    project: str = "covey"
    """The project in Weights & Biases, and the experiment in MLflow."""
    name: str | None = None
    """The run's name in a tracker. By default the run folder's name."""


HOSTED_BACKENDS = ("tinker",)
"""Back ends whose service keeps the checkpoints. `run/` needs this, and lies below `backends/`."""


class SamplerSettings(Section):
    """The sampler generates completions. These settings choose where and how it runs."""

    backend: Literal["builtin", "vllm", "ray", "tinker"] = "builtin"
    """What generates the completions: covey's own engine (`builtin`), vLLM servers, replicas under
    Ray, or the Tinker service."""
    precision: Literal["auto", "same", "int8"] = "auto"
    """The precision of the sampler's matrix products: the `same` as `dtype`, or `int8`. `auto` is
    `int8` for LoRA on a CPU where that is much faster, unless `dtype` is set to `float32`."""
    workers: PositiveInt = 1
    """The number of sampler replicas under Ray, or of servers that `launch` starts."""
    urls: list[str] = Field(default_factory=list)
    """The addresses of running vLLM servers, such as `http://node1:8000`."""
    launch: str | None = None
    """A command that starts a vLLM server. covey runs it, restarts it if need be, and stops it."""
    sync: Literal["adapter", "merged"] = "adapter"
    """What weight sync sends to Ray replicas or vLLM under LoRA: the `adapter` alone, or the whole
    model with the adapter `merged` in."""
    sleep: bool = False
    """Whether the vLLM servers share the learner's GPUs, and so sleep while it works."""
    timeout: PositiveFloat = 600
    """Seconds to wait for one reply from a service or a replica, or for any progress from a vLLM
    server."""


class LearnerSettings(Section):
    """The learner computes gradients and updates the weights. These settings choose where."""

    backend: Literal["builtin", "ray", "tinker"] = "builtin"
    """What trains the model: covey's own engine (`builtin`), workers under Ray, or the Tinker
    service."""
    workers: PositiveInt = 1
    """The number of ranks that covey starts. Under `torchrun`, the count given to `torchrun`
    applies instead."""
    strategy: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """What the data-parallel ranks hold: a copy of the weights (`ddp`), a shard of them (`fsdp`),
    or a copy with a shard of the optimizer (`deepspeed`). `auto` picks a layout that fits."""
    tensor_parallel: PositiveInt | None = None
    """How many ranks split each linear layer between them. It must divide the number of ranks. By
    default 1, unless `strategy` is `auto` and needs more for the model to fit."""
    expert_parallel: PositiveInt | None = None
    """How many ranks split each layer's experts between them, in a mixture of experts. It must
    divide the number of ranks. By default 1, unless `strategy` is `auto` and needs more."""
    address: str | None = None
    """A Ray cluster to join: `host:port`, or `auto`. By default `RAY_ADDRESS`. With neither, covey
    starts a cluster on this machine."""
    timeout: PositiveFloat = 1800
    """Seconds to wait for one reply from a rank or a service."""


class RewardSettings(Section):
    """One item of `rewards`. A bare name or function is short for `{ name = ... }`."""

    name: str | Callable[..., Any]
    """A built-in reward, `file.py:name`, `package.module:name`, a reward model's folder or hub id,
    or from Python a function."""
    weight: float = 1.0
    """This reward's weight in an episode's total reward. With 0, it is only logged."""
    label: str | None = Field(default=None, min_length=1)
    """This reward's name in the metrics. By default the function's name."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the function, or for a class's constructor."""
    timeout: PositiveFloat | None = None
    """The time limit for one call, in seconds. By default `reward_timeout`."""
    on_error: FiniteFloat | Literal["skip"] | None = None
    """The score for a call that raises, crashes or runs out of time. By default the lowest of 0
    and the reward's scores in that step. "skip" leaves the episode out."""
    concurrency: PositiveInt | None = None
    """The most calls at once. By default one for each core, from 2 to 8; 64 for an async
    function; 1 for a class or a batch function. A call that hangs does not count against these
    defaults."""
    in_process: bool | None = None
    """Run the reward in the training process, not in a worker process. There, only an async call
    can be stopped. By default only reward models and the cheap built-in rewards run there."""


class TeacherSettings(Section):
    """One item of `teachers`. Set exactly one of `model`, `base` and `url`."""

    model: str | None = None
    """The teacher's hub id or folder. It must have the same token ids as the model in training."""
    revision: str | None = None
    """A branch, tag or commit of a `model` on the hub."""
    base: bool = False
    """Use the starting model as the teacher: the policy with its LoRA adapter turned off."""
    url: str | list[str] | None = None
    """The address of a vLLM server that runs the teacher, or a list of servers of one model."""
    tags: list[str] = Field(default_factory=list)
    """With several teachers, this one scores the rows whose `tag_column` has one of these
    values."""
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
