"""`Settings`, the root of a run's configuration, and the settings in force in each stage.

The docstrings of the tables and of their fields are the text of docs/settings.md.
"""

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
    ValidationInfo,
    field_validator,
    model_validator,
)

from covey.config import reasoning_gym
from covey.config.algorithm import AlgorithmSettings
from covey.config.sections import (
    AgentSettings,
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

Beta = Annotated[float, Field(ge=0, lt=1)]

REASONING_MAX_TOKENS = 4096
"""The default of `rollout.max_tokens` for a model that reasons before it answers."""


class RolloutSettings(Section):
    """How many completions each step samples, and how they are sampled."""

    prompts: PositiveInt | Literal["all"] = 8
    """The number of prompts in a step, over all devices together. With `all`, each step is a whole
    epoch."""
    group_size: PositiveInt = 8
    """The number of completions for each prompt. Together they are the prompt's group."""
    max_tokens: PositiveInt = 256
    """The most tokens in a completion, or in one turn of an episode, the end token included. For
    a model whose chat template has it reason before it answers, the default is 4096."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. It divides the logits in the learner too."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling: sample from the likeliest tokens that together have this much
    probability."""
    top_k: NonNegativeInt = 0
    """Sample from only this many of the likeliest tokens. 0 turns the limit off."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes tokens that are already in the prompt or the completion less likely."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a completion. The string stays in its text."""
    max_turns: PositiveInt = 1
    """The most replies that the model gives in an episode. With an `env` or `tools` the default is
    10, and with an `agent` 100."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens in an episode after its prompt, counting the model's replies and the
    environment's. With an `agent`, each conversation has this limit to itself."""
    max_staleness: NonNegativeInt = 0
    """How many steps sampling may run ahead of learning. With 0, the two take turns."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.repetition_penalty)


class LoraSettings(Section):
    """The LoRA adapter, which is trained in place of the model's own weights."""

    rank: NonNegativeInt = 32
    """The adapter's rank. 0 turns LoRA off, and trains all weights."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. By default alpha equals the rank."""
    targets: Literal["all-linear"] | list[str] = "all-linear"
    """The names of the modules to adapt. `all-linear` is every linear text layer except the
    output layer and routers. A list may hold `all-linear`, `experts` for a mixture's fused experts,
    and a vision tower's name, such as `visual`, for the linear layers in it."""
    experts: bool | Literal["peft"] = True
    """Whether `all-linear` includes a mixture of experts' fused experts. `peft` leaves experts and
    routers to PEFT's own `all-linear`, which differs by family."""
    merge: bool = False
    """Merge the adapter into the model after each step. The next step starts from the merged model,
    uses it as the KL reference, and has a new adapter, optimizer and schedule."""


class OptimizerSettings(Section):
    """The optimizer and its learning rate schedule."""

    name: Literal["adamw", "sgd"] = "adamw"
    """The optimizer. `sgd` has no momentum."""
    lr: NonNegativeFloat = 1e-4
    """The learning rate, at its peak if there is a schedule. If it is not set, LoRA usually starts
    at 3e-4 under `inverse_sqrt`, and with `lora.rank = 0` it stays at 1e-5. See
    [the learning rate](algorithms.md#the-learning-rate)."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates for its two moving averages. Under `inverse_sqrt` with no `lr` set, the
    default is [0.7, 0.99]."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon, which is added to the denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Each update shrinks the trained weights by a share of `lr` times this."""
    schedule: Literal["constant", "inverse_sqrt", "linear", "cosine"] = "constant"
    """How the learning rate changes after the warm-up. `linear` and `cosine` fall to 0 at the run's
    end. `inverse_sqrt` gives `lr / sqrt(1 + n / 4)` after n updates, however long the run is, and
    is the default for LoRA if no `lr` is set. A schedule counts optimizer updates, not steps."""
    warmup: NonNegativeFloat = 0
    """The number of updates over which the learning rate rises. A value below 1 is a share of all
    updates."""


class EvalSettings(Section):
    """Evaluation on the held-out data in `data.eval`, `data.eval_sets` and `data.holdout`."""

    every: NonNegativeInt | Literal["auto"] = "auto"
    """Steps between evaluations. `auto` is the least multiple of 5 at which evaluation samples at
    most a fifth as many completions as training. The last step is always evaluated, also with 0."""
    at_start: bool = True
    """Evaluate before the first step."""
    limit: PositiveInt | None = None
    """Evaluate on only the first so many rows of each held-out set."""
    samples: PositiveInt = 1
    """The number of completions for each prompt."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature in evaluation. 0 is greedy decoding."""
    by: str | None = None
    """A column to break the results down by. The reward is also reported for each of its values.
    `a.b` means the key `b` inside the column `a`."""


class StageOptimizerSettings(Section):
    """The optimizer settings that a stage can change."""

    lr: NonNegativeFloat | None = None
    """The stage's learning rate."""


class StageSettings(Section):
    """One stage of a curriculum. A key that the stage does not set keeps its top-level value."""

    steps: PositiveInt
    """The number of steps in this stage."""
    data: DataSettings | None = None
    """Any keys of the top-level `data` table."""
    rewards: list[RewardSettings] | None = None
    """Rewards that replace the top-level `rewards`, in the same form."""
    rollout: RolloutSettings | None = None
    """Any keys of the top-level `rollout` table."""
    algorithm: AlgorithmSettings | None = None
    """Any keys of the top-level `algorithm` table. If `preset` is among them, no top-level
    `algorithm` key applies."""
    optimizer: StageOptimizerSettings = StageOptimizerSettings()
    """The stage's optimizer settings. Only `lr` can differ between stages."""


@dataclass
class Provenance:
    """Where a run's settings came from. It is ignored when two `Settings` are compared."""

    given: set[str] = field(default_factory=set, compare=False)
    """The dotted keys that the user set, as opposed to a recipe or a default."""
    recipe: str | None = field(default=None, compare=False)


class Settings(Section):
    """The settings of a run. Only `model` has no default."""

    model: str | Callable[..., Any]
    """The model to train: a hub id, a folder, or the `file.py:name` of a function that returns a
    module and a tokenizer. From Python, also a loaded model, which is left unchanged."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. By default `main`. A run keeps using the commit that
    this named when the run began."""
    tokenizer: str | Callable[..., Any] | None = None
    """The tokenizer. By default the model's own. Required if `model` is a loaded model. From
    Python, a processor can take its place."""
    processor: dict[str, Any] = Field(default_factory=dict)
    """Options for the processor that prepares a vision-language model's images, under their names
    in `transformers`: `do_image_splitting` for SmolVLM, say, or `max_pixels` for Qwen."""
    adapters: list[str] = Field(default_factory=list)
    """PEFT adapters to merge into the model before training, in order."""
    trust_remote_code: bool = False
    """Allow running the Python code that comes with a model."""
    out: str | None = None
    """The run folder, which holds the checkpoints and metrics. By default `runs/NAME`, after the
    config's name."""
    start_from: str | None = None
    """Begin this run from another run's checkpoint, written `RUN@STEP` or `RUN@best`. It takes over
    the weights, the optimizer state, the position in the data and the KL reference. The new run's
    steps, stages and schedule count from 1."""
    accept_changes: bool = False
    """Resume although the code or `options` of a reward, an environment, a tool or an agent have
    changed. The run records the change. This applies to one resume only."""
    steps: PositiveInt = 100
    """The number of training steps. A step samples completions, scores them and updates the model.
    Raising this extends a finished run."""
    epochs: PositiveFloat | None = None
    """The number of passes over the training data. Set this or `steps`."""
    seed: int = 0
    """The random seed. It decides the data's order, the adapter's initial weights and every sampled
    token."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """The device to run on. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision that the model computes in. `auto` is bfloat16 where the hardware has it.
    Trained weights and optimizer state stay float32."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen weights in 4 bits with bitsandbytes (QLoRA). Needs LoRA."""
    quantize_experts: bool = True
    """Whether `quantize` includes a mixture of experts' fused experts."""
    rewards: list[RewardSettings] = Field(default_factory=list)
    """The reward functions. An episode is one completion, or one conversation with an environment,
    and its reward is the weighted sum of their scores. If all the data is from `reasoning-gym`, and
    there is no `env`, `agent` or teacher, the default is its tasks' own scorers."""
    reward_timeout: PositiveFloat = 60
    """The time limit for one call of a reward, in seconds. A worker's start-up does not count."""
    env: EnvSettings | None = None
    """The environment that answers the model's replies in a multi-turn task."""
    tools: list[str | Callable[..., Any]] = Field(default_factory=list)
    """Functions that the model may call: `calculator`, or `file.py:name`."""
    env_timeout: PositiveFloat = 60
    """The time limit for one call of an environment or a tool, in seconds."""
    agent: AgentSettings | None = None
    """A function that runs a whole episode with its own loop and tools, in place of `env`."""
    teachers: list[TeacherSettings] = Field(default_factory=list)
    """Teacher models for on-policy distillation. A teacher scores each token that the model
    samples."""
    stages: list[StageSettings] = Field(default_factory=list)
    """A curriculum: stages that run in order, each with its own settings. The run lasts for the sum
    of their steps, unless `steps` ends it sooner or lengthens the last stage."""

    data: DataSettings = DataSettings()
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    lora: LoraSettings = LoraSettings()
    optimizer: OptimizerSettings = Field(default=OptimizerSettings(), validate_default=True)
    sampler: SamplerSettings = SamplerSettings()
    learner: LearnerSettings = LearnerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    @property
    def multi_turn(self) -> bool:
        """Whether an episode may have several replies: with an environment, tools or an agent."""
        return bool(self.env or self.tools or self.agent)

    @property
    def needs_prompt(self) -> bool:
        """Whether rows must have prompts. An environment or an agent may write its own."""
        return not (self.env or self.agent)

    @model_validator(mode="before")
    @classmethod
    def _default_max_turns(cls, values: Any) -> Any:
        """Raise the default of `rollout.max_turns` in a run with an `env`, `tools` or an `agent`.

        An agent has a limit of its own, so here the default only stops one that runs away.
        """
        if not (isinstance(values, dict) and any(map(values.get, ("env", "tools", "agent")))):
            return values
        rollout = values.get("rollout", {})
        if not isinstance(rollout, dict):
            return values
        return values | {"rollout": {"max_turns": 100 if values.get("agent") else 10} | rollout}

    @field_validator("optimizer")
    @classmethod
    def _default_lr(cls, optimizer: OptimizerSettings, info: ValidationInfo) -> OptimizerSettings:
        """Choose the learning rate, its schedule and AdamW's momentum, if no `lr` is set.

        A new adapter changes the model slowly at first, so it starts at a high rate that then
        falls. The policy moves fast at that rate, so old gradients are forgotten sooner. A rate
        that the user chose, also for a stage, is constant. So is that under `lora.merge`, where a
        schedule would start again at every step.
        """
        lora, given = info.data.get("lora"), optimizer.model_fields_set
        if lora is None or "lr" in given:
            return optimizer
        chosen: dict[str, Any] = {"schedule": optimizer.schedule}
        in_stages = any(stage.optimizer.lr is not None for stage in info.data.get("stages", ()))
        if lora.rank and not (lora.merge or in_stages or "schedule" in given):
            chosen["schedule"] = "inverse_sqrt"
        falls_at_once = chosen["schedule"] == "inverse_sqrt"
        if falls_at_once and optimizer.name == "adamw" and "betas" not in given:
            chosen["betas"] = (0.7, 0.99)
        for_lora, for_all_weights = (3e-4, 3e-5) if falls_at_once else (1e-4, 1e-5)
        chosen["lr"] = for_lora if lora.rank else for_all_weights
        return optimizer.model_copy(update=chosen)

    @model_validator(mode="before")
    @classmethod
    def _default_rewards(cls, values: Any) -> Any:
        """Grade `reasoning-gym`'s tasks with their own scorers, unless something else grades."""
        if not isinstance(values, dict) or any(map(values.get, ("env", "agent", "teachers"))):
            return values
        if not reasoning_gym.is_all_the_data(values):
            return values
        return {"rewards": [{"name": reasoning_gym.NAME}]} | values


S = TypeVar("S", bound=Section)


class ResolvedStage(NamedTuple):
    """A stage of the curriculum, with every setting filled in."""

    settings: Settings
    """The run's settings with the stage's overrides applied. `steps` is the stage's length."""
    same_data: bool
    """Whether the stage uses the top-level `data`, and so continues where the last such stage
    stopped."""


def resolve_stages(settings: Settings) -> list[ResolvedStage]:
    """The settings of each stage that the run reaches. A run without `stages` has one stage."""
    if not settings.stages:
        return [ResolvedStage(settings, same_data=True)]
    if settings.epochs:
        raise InputError("epochs cannot be used with stages. Give each stage its steps.")
    planned = sum(stage.steps for stage in settings.stages)
    left = settings.steps if "steps" in settings.model_fields_set else planned
    resolved = []
    for stage in settings.stages:
        if steps := left if stage is settings.stages[-1] else min(stage.steps, left):
            resolved.append(
                ResolvedStage(_stage_settings(settings, stage, steps), stage.data is None)
            )
        left -= steps
    return resolved


def at_step(settings: Settings, step: int | None) -> Settings:
    """The settings in force at a step, counted from 1. None means the last step."""
    for stage in resolve_stages(settings):
        if step is not None and (step := step - stage.settings.steps) <= 0:
            break
    return stage.settings


def _stage_settings(settings: Settings, stage: StageSettings, steps: int) -> Settings:
    has_preset = stage.algorithm is not None and "preset" in stage.algorithm.model_fields_set
    lr = settings.optimizer.lr if stage.optimizer.lr is None else stage.optimizer.lr
    algorithm = stage.algorithm if has_preset else _overridden(settings.algorithm, stage.algorithm)
    changes = {
        "steps": steps,
        "stages": [],
        "data": _overridden(settings.data, stage.data),
        "rewards": settings.rewards if stage.rewards is None else stage.rewards,
        "rollout": _overridden(settings.rollout, stage.rollout),
        "algorithm": algorithm,
        "optimizer": settings.optimizer.model_copy(update={"lr": lr}),
    }
    return settings.model_copy(update=changes)


def _overridden(section: S, overrides: S | None) -> S:
    """A copy of a section, with the keys that `overrides` sets explicitly."""
    given = overrides.model_fields_set if overrides else ()
    return section.model_copy(update={name: getattr(overrides, name) for name in given})
