"""A curriculum, as the settings that hold over each stretch of steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from covey.config.algorithm import AlgorithmSettings
from covey.config.sections import (
    CheckpointSettings,
    DataSettings,
    EnvSettings,
    LearnerSettings,
    LogSettings,
    RewardSettings,
    SamplerSettings,
    Section,
    TeacherSettings,
)
from covey.errors import InputError
from covey.types import Sampling

# Every setting, with its type, default and description.


Beta = Annotated[float, Field(ge=0, lt=1)]


class RolloutSettings(Section):
    prompts: PositiveInt | Literal["all"] = 8
    """Prompts per step, in all; never per device. With `all`, a step is an epoch."""
    group_size: PositiveInt = 8
    """Completions per prompt."""
    max_tokens: PositiveInt = 256
    """The longest completion, or turn of an episode, end token included."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in the sampler and in the learner."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest tokens that hold this much probability."""
    top_k: NonNegativeInt = 0
    """Sample from this many of the likeliest tokens. 0: from all."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes tokens that are already in the prompt or the completion less likely."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a completion. The string stays in its text."""
    max_turns: PositiveInt = 1
    """The most replies in an episode. With an `env` or `tools` the default is 10."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens that an episode may gain after its prompt, observations included."""
    max_staleness: NonNegativeInt = 0
    """How many steps sampling may run ahead of learning. With 0 they take turns."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.repetition_penalty)


class LoraSettings(Section):
    rank: NonNegativeInt = 32
    """The adapter's rank. 0 trains all weights."""
    alpha: PositiveFloat | None = None
    """The adapter is scaled by alpha / rank. By default it equals the rank."""
    targets: Literal["all-linear"] | list[str] = "all-linear"
    """Names of the modules to adapt. `all-linear` is every linear layer but the output."""
    merge: bool = False
    """Merge the adapter after each step. The merged model is the next step's start and reference,
    with a new adapter, optimizer and schedule."""


class OptimizerSettings(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """`sgd` is plain, with no momentum."""
    lr: NonNegativeFloat = 1e-5
    """The learning rate, at its peak if there is a schedule."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's term in the denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Each update shrinks the trained weights by lr times this."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls to 0 after the warm-up. A schedule counts optimizer updates."""
    warmup: NonNegativeFloat = 0
    """Updates over which the rate rises. Below 1, a share of all updates."""


class EvalSettings(Section):
    every: NonNegativeInt = 0
    """Evaluate on `data.eval` every so many steps. The last step always evaluates."""
    at_start: bool = True
    """Evaluate before the first step."""
    limit: PositiveInt | None = None
    """Use only this many rows, from the top."""
    samples: PositiveInt = 1
    """Completions per prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    by: str | None = None
    """A column. The reward is also given for each of its values."""


class StageOptimizerSettings(Section):
    lr: NonNegativeFloat | None = None
    """The stage's learning rate."""


class StageSettings(Section):
    """One part of a curriculum. What it does not set, it takes from the top level."""

    steps: PositiveInt
    """How long the stage lasts."""
    data: DataSettings | None = None
    """Any keys of `[data]`."""
    rewards: list[RewardSettings] | None = None
    """In place of the run's rewards."""
    rollout: RolloutSettings | None = None
    """Any keys of `[rollout]`."""
    algorithm: AlgorithmSettings | None = None
    """Any keys of `[algorithm]`. If it names a preset, it takes none from the top level."""
    optimizer: StageOptimizerSettings = StageOptimizerSettings()
    """Only `lr`."""


@dataclass
class Provenance:
    """Where a run's settings came from. It plays no part in whether two are equal."""

    given: set[str] = field(default_factory=set, compare=False)
    """The dotted keys that the user set, as opposed to a recipe or a default."""
    recipe: str | None = field(default=None, compare=False)


class Settings(Section):
    model: str | Callable[..., Any]
    """A hub id, a folder, or `file.py:name` that returns a module and a tokenizer. From Python,
    also a loaded model, which is left unchanged."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. By default `main`. The run stays on the commit that
    it names at the start."""
    tokenizer: str | Callable[..., Any] | None = None
    """By default the model's own. A loaded model needs it."""
    adapters: list[str] = Field(default_factory=list)
    """PEFT adapters to merge into the model first, in order."""
    trust_remote_code: bool = False
    """Run the code that comes with a model."""
    out: str | None = None
    """The run folder. By default `runs/` and the config's name."""
    start_from: str | None = None
    """`RUN@STEP` or `RUN@best`: begin this run from that checkpoint's weights, optimizer, place in
    the data and reference. Its steps, stages and schedule count from 1."""
    accept_changes: bool = False
    """Resume although the code or `options` of a reward, an environment or a tool have changed.
    The run records the change. It holds for this one resume."""
    steps: PositiveInt = 100
    """Rounds of sampling and learning. Raising it extends a finished run."""
    epochs: PositiveFloat | None = None
    """Passes over the training data, in place of `steps`."""
    seed: int = 0
    """Decides the data's order, the adapter's start and every sampled token."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. `auto` is bfloat16 where the hardware has it. Trained weights
    and optimizer state stay float32."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights in 4 bits, by bitsandbytes. Needs LoRA."""
    rewards: list[RewardSettings] = Field(default_factory=list)
    """Reward functions. An episode's reward is their weighted sum."""
    reward_timeout: PositiveFloat = 60
    """Seconds for one call of a reward, a worker's start-up aside."""
    env: EnvSettings | None = None
    """What the policy talks to, over several turns."""
    tools: list[str | Callable[..., Any]] = Field(default_factory=list)
    """Functions that the policy may call: `calculator`, or `file.py:name`."""
    env_timeout: PositiveFloat = 60
    """Seconds for one call of an environment or a tool."""
    teachers: list[TeacherSettings] = Field(default_factory=list)
    """Models to distil from, by their opinion of each sampled token."""

    data: DataSettings = DataSettings()
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    lora: LoraSettings = LoraSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    sampler: SamplerSettings = SamplerSettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    stages: list[StageSettings] = Field(default_factory=list)
    """A curriculum. The run lasts for the sum of their steps, unless `steps` cuts it short or
    lengthens the last."""

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    @model_validator(mode="before")
    @classmethod
    def _room_for_turns(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and (values.get("env") or values.get("tools"))):
            return values
        rollout = values.get("rollout", {})
        if not isinstance(rollout, dict):
            return values
        return values | {"rollout": {"max_turns": 10} | rollout}


# A curriculum, as the settings that hold over each stretch of steps.


S = TypeVar("S", bound=Section)


class ResolvedStage(NamedTuple):
    settings: Settings
    """With the stage's own laid over the run's, and `steps` the stage's length."""
    same_data: bool
    """It uses the run's own `[data]`, and so goes on where the last such stage stopped."""


def resolve_stages(settings: Settings) -> list[ResolvedStage]:
    """One for each stage that the run reaches. A run without stages is one stretch."""
    if not settings.stages:
        return [ResolvedStage(settings, same_data=True)]
    if settings.epochs:
        raise InputError("epochs cannot be used with stages. Give each stage its steps.")
    planned = sum(stage.steps for stage in settings.stages)
    left = settings.steps if "steps" in settings.model_fields_set else planned
    found = []
    for stage in settings.stages:
        if steps := left if stage is settings.stages[-1] else min(stage.steps, left):
            found.append(ResolvedStage(_during(settings, stage, steps), stage.data is None))
        left -= steps
    return found


def at_step(settings: Settings, step: int | None) -> Settings:
    """The settings under which that step ran. None is the last step."""
    for stretch in resolve_stages(settings):
        if step is not None and (step := step - stretch.settings.steps) <= 0:
            break
    return stretch.settings


def _during(settings: Settings, stage: StageSettings, steps: int) -> Settings:
    names_preset = stage.algorithm is not None and "preset" in stage.algorithm.model_fields_set
    lr = settings.optimizer.lr if stage.optimizer.lr is None else stage.optimizer.lr
    changes = {
        "steps": steps,
        "stages": [],
        "data": _overlaid(settings.data, stage.data),
        "rewards": settings.rewards if stage.rewards is None else stage.rewards,
        "rollout": _overlaid(settings.rollout, stage.rollout),
        "algorithm": stage.algorithm
        if names_preset
        else _overlaid(settings.algorithm, stage.algorithm),
        "optimizer": settings.optimizer.model_copy(update={"lr": lr}),
    }
    return settings.model_copy(update=changes)


def _overlaid(section: S, own: S | None) -> S:
    given = own.model_fields_set if own else ()
    return section.model_copy(update={name: getattr(own, name) for name in given})
