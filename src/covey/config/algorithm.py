"""The RL algorithm's settings and presets (GRPO, DAPO, GSPO, RLOO...), and how they combine.

Every preset is the same policy-gradient objective with other values for its parts. `resolve`
applies the user's `AlgorithmSettings` to a preset, and gives the `Algorithm` that training uses.
"""

import logging
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.config.sections import Section
from covey.errors import InputError, suggest
from covey.maths.rules import Advantages, ClipRange, Level, Outside, SoftGate, is_per_token
from covey.types import Sampling

RULES: dict[str, ClipRange | SoftGate | str] = {
    "none": "none",
    "is": ClipRange("is"),
    "tis": ClipRange("tis", "token", None, 2.0, "clamp", "all"),
    "mis": ClipRange("mis", "token", 0.5, 5.0, "drop", "all"),
    "ppo": ClipRange("ppo", "token", 0.8, 1.2, "drop", "pessimistic"),
    "dapo": ClipRange("dapo", "token", 0.8, 1.28, "drop", "pessimistic"),
    "cispo": ClipRange("cispo", "token", None, 5.0, "clamp", "all"),
    "gspo": ClipRange("gspo", "geometric", 0.9997, 1.0004, "drop", "pessimistic"),
    "topr": ClipRange("topr", "product", None, 1.0, "clamp", "negative"),
    "dppo": ClipRange("dppo", "difference", -0.2, 0.2, "drop", "pessimistic"),
    "sapo": SoftGate("sapo", tau_positive=1.0, tau_negative=1.05),
}
"""The named weight rules. A rule turns a token's importance ratio into its weight in the loss."""


def _grpo_family(weight: str, reduce: str, **others: Any) -> dict[str, Any]:
    """A GRPO-like preset: the ratio is against the learner, and each group is standardised."""
    return {"scale": "group", "old": "learner", "weight": RULES[weight], "reduce": reduce} | others


PRESETS: dict[str, dict[str, Any]] = {
    "covey": {"weight": RULES["tis"], "centering": 32},
    "reinforce": {},
    "is": {"weight": RULES["is"], "reduce": "sum"},
    "grpo": _grpo_family("ppo", "sequence", kl=0.04),
    "bnpo": _grpo_family("ppo", "token", kl=0.04),
    "dr_grpo": _grpo_family("ppo", "constant", scale="none"),
    "dapo": _grpo_family("dapo", "token", dynamic_sampling=True, mask_truncated=True),
    "gspo": _grpo_family("gspo", "sequence"),
    "cispo": _grpo_family("cispo", "token"),
    "sapo": _grpo_family("sapo", "sequence"),
    "rloo": {
        "advantage": "rloo",
        "old": "learner",
        "weight": ClipRange("ppo", "product", 0.8, 1.2, "drop", "pessimistic"),
        "reduce": "episode",
        "kl": 0.05,
        "kl_in_reward": True,
    },
    "reinforce++": _grpo_family(
        "ppo", "token", advantage="reinforce++", scale="batch", kl=0.01, kl_in_reward=True
    ),
    "sft": {},
}
"""Each method, as its differences from the defaults of `Algorithm`."""


logger = logging.getLogger("covey")

ESTIMATORS = ("group", "rloo", "reinforce++")
"""The built-in advantage estimators."""
_NEED_SAMPLES = (
    "advantage",
    "scale",
    "old",
    "weight",
    "mismatch",
    "dual_clip",
    "centering",
    "log_centering",
    "kl_in_reward",
    "kl_bias_correction",
    "dynamic_sampling",
    "resample_rounds",
    "drop_flat",
    "flat_advantage",
    "inject_reference",
    "credit",
    "teacher_coef",
    "router_replay",
)
"""The settings that have no effect under `sft`, which samples nothing."""

Scale = Literal["none", "group", "batch", "gdpo"]
Old = Literal["sampler", "learner"]
Reduce = Literal["token", "sequence", "episode", "constant", "sum"]
Injection = Literal["never", "flat", "always"]
ResolvedRule = ClipRange | SoftGate | str
"""A weight rule with every part filled in. A string is "none" or `file.py:name`."""


class WeightSettings(Section):
    """A weight rule written as a table, for `algorithm.weight` or `algorithm.mismatch`.

    A rule turns a token's importance ratio into its weight in the loss, mostly by a clip range. A
    key that is left out keeps the named rule's value.
    """

    name: str | None = None
    """The rule to start from. By default the preset's."""
    level: Level | None = None
    """What the clip range limits: each `token`'s ratio, the `geometric` mean or the `product` of a
    sequence's ratios, or the `difference` between each token's new and old probabilities."""
    low: float | None = None
    """The lower end of the clip range: for PPO's epsilon of 0.2, write 0.8."""
    high: float | None = None
    """The upper end of the clip range: for PPO's epsilon of 0.2, write 1.2."""
    outside: Outside | None = None
    """What happens outside the clip range: `clamp` the weight to the range, or `drop` the token."""
    advantages: Advantages | None = None
    """Which tokens are clipped: `all`; those with a `negative` advantage, while the rest get weight
    1; or, as in PPO, `pessimistic`, where the upper end applies to positive advantages and the
    lower end to negative ones."""
    tau_positive: PositiveFloat | None = None
    """The temperature of `sapo`'s soft gate for positive advantages. With a higher one, the weight
    falls faster as the ratio leaves 1."""
    tau_negative: PositiveFloat | None = None
    """The temperature of `sapo`'s soft gate for negative advantages."""


class AlgorithmSettings(Section):
    """The RL algorithm: a preset, and changes to its parts. An unset key keeps the preset's value.

    A token's importance ratio is its probability under the current weights divided by its old
    probability. A flat group is one whose completions all have the same reward.
    """

    preset: str = "covey"
    """The method: `covey`, `reinforce`, `is`, `grpo`, `bnpo`, `dr_grpo`, `dapo`, `gspo`, `cispo`,
    `sapo`, `rloo`, `reinforce++` or `sft`."""
    advantage: str | None = None
    """The advantage estimator. `group` is the reward minus the group's mean, and `rloo` the reward
    minus the mean of the group's other members. `reinforce++` is like `group`, but `scale` then
    uses the standard deviation of the advantages. Or the `file.py:name` of your own function."""
    scale: Scale | None = None
    """What to divide advantages by: nothing, or the standard deviation within the `group` or within
    the `batch` (the whole step). `gdpo` standardises each reward function separately."""
    old: Old | None = None
    """Where the importance ratio's old probability comes from: the `sampler`, or the `learner`
    before the step's updates."""
    weight: str | WeightSettings | None = None
    """The rule that turns a token's importance ratio into its weight in the loss: `none`, `is`,
    `tis`, `mis`, `ppo`, `dapo`, `cispo`, `gspo`, `topr`, `dppo`, `sapo`, a table, or
    `file.py:name`."""
    mismatch: str | WeightSettings | None = None
    """With `old = "learner"`, a second weight rule that corrects for the mismatch between sampler
    and learner. Its ratio is the learner's old probability divided by the sampler's. By default
    `tis` if the sampler is quantised, remote or stale, and otherwise `none`."""
    dual_clip: NonNegativeFloat | None = None
    """Dual-clip PPO: also drop tokens with a negative advantage and a ratio above this. 3 is usual,
    and 0 is off."""
    reduce: Reduce | None = None
    """How the tokens' losses are combined: averaged over all tokens (`token`); averaged within each
    `sequence` and then over episodes; or summed and divided by the number of episodes (`episode`),
    by episodes times `max_tokens` (`constant`), or by nothing (`sum`)."""
    centering: NonNegativeInt | None = None
    """Score centering, which removes the drift that a mismatch between sampler and learner causes.
    It is computed over this many of the sampler's likeliest tokens at each position. 0 is off."""
    log_centering: NonNegativeInt | None = None
    """For a control run: log the score centering metrics over this many tokens, but do not apply
    centering."""
    kl: NonNegativeFloat | None = None
    """The coefficient of the KL penalty, which keeps the model near the starting model. 0 is
    off."""
    kl_in_reward: bool | None = None
    """Subtract the KL penalty from the reward, instead of adding it to the loss."""
    kl_bias_correction: bool | None = None
    """Multiply the KL penalty in the loss by the token's importance ratio, gradient included, as
    TRL does."""
    dynamic_sampling: bool | None = None
    """Replace flat groups with groups sampled from fresh prompts, as DAPO does."""
    resample_rounds: NonNegativeInt | None = None
    """The most extra rounds of dynamic sampling in a step. By default 3."""
    drop_flat: bool | None = None
    """Leave flat groups out of the loss and of its denominator, with no resampling."""
    flat_advantage: NonNegativeFloat | None = None
    """The advantage for a flat group whose reward is above 0.5. Other flat groups get its negative.
    0 is off."""
    inject_reference: Injection | None = None
    """When to replace a group's last completion with the row's reference response: `never`,
    `always`, or in groups where every completion is wrong (`flat`)."""
    mask_truncated: bool | None = None
    """Leave episodes that reach `max_tokens` out of the loss. Their rewards still count in their
    group's statistics."""
    epochs: PositiveInt | None = None
    """The number of training passes over each step's episodes. By default 1."""
    minibatches: PositiveInt | None = None
    """The number of optimizer updates in each pass, on shuffled episodes. By default 1."""
    minibatch_size: PositiveInt | None = None
    """The number of episodes in each optimizer update. Set this or `minibatches`."""
    loss: str | None = None
    """The `file.py:name` of a function that returns each token's loss, to replace the built-in
    objective."""
    credit: Literal["episode", "turn"] | None = None
    """Credit assignment in an environment: every token gets the whole `episode`'s reward, or each
    `turn` gets the rewards from that turn onwards."""
    teacher_coef: NonNegativeFloat | None = None
    """The weight of the teacher's term in each token's advantage. By default 1."""
    router_replay: bool | None = None
    """In a mixture-of-experts model, train with the experts that the sampler chose."""


class Algorithm(Section):
    """An algorithm with every part filled in. `AlgorithmSettings` describes the fields.

    The defaults are plain REINFORCE, which presets start from.
    """

    preset: str
    advantage: str = "group"
    scale: Scale = "none"
    old: Old = "sampler"
    weight: ResolvedRule = "none"
    mismatch: ResolvedRule = "none"
    dual_clip: float = 0.0
    reduce: Reduce = "token"
    centering: int = 0
    log_centering: int = 0
    kl: float = 0.0
    kl_in_reward: bool = False
    kl_bias_correction: bool = False
    dynamic_sampling: bool = False
    resample_rounds: int = 3
    drop_flat: bool = False
    flat_advantage: float = 0.0
    inject_reference: Injection = "never"
    mask_truncated: bool = False
    epochs: int = 1
    minibatches: int = 1
    minibatch_size: int | None = None
    loss: str | None = None
    credit: Literal["episode", "turn"] = "episode"
    teacher_coef: float = 1.0
    router_replay: bool = False

    @property
    def samples(self) -> bool:
        """Whether training samples completions. `sft` trains on reference responses instead."""
        return self.preset != "sft"

    @property
    def learns_from_flat_groups(self) -> bool:
        """Whether a group whose sampled rewards are all equal can still teach the task."""
        has_references = not self.samples or self.inject_reference != "never"
        is_custom = self.advantage not in ESTIMATORS or self.loss is not None
        return has_references or is_custom or self.flat_advantage > 0

    @property
    def updates_once(self) -> bool:
        """Whether a step never has more than one optimizer update."""
        return self.epochs == self.minibatches == 1 and self.minibatch_size is None

    def top_logprobs(self, sampling: Sampling) -> int:
        """How many top-k log-probabilities the sampler records at each position."""
        if size := self.centering or self.log_centering:
            return size
        if sampling.top_k:
            return min(sampling.top_k + 4, 128)  # with room for ties
        return 64 if sampling.truncates else 0


def resolve(
    settings: AlgorithmSettings,
    *,
    group_size: int,
    inexact_sampler: bool,
    teacher: bool = False,
    reward: bool = True,
) -> Algorithm:
    """Apply the overrides to the preset. Refuse what cannot work, and warn of what does nothing.

    `inexact_sampler` says that the sampler is quantised, remote or stale. `teacher` and `reward`
    say whether the run has one of each.
    """
    preset = _preset(settings.preset)
    overrides = _overrides(settings, preset)
    algorithm = preset.model_copy(update=overrides)
    for key, reason in _unused(algorithm):
        if getattr(algorithm, key) != getattr(preset, key):
            logger.warning("algorithm.%s does nothing here: %s.", key, reason)
    if not algorithm.samples:
        algorithm = algorithm.model_copy(
            update={key: getattr(preset, key) for key in _NEED_SAMPLES}
        )
    if algorithm.old == "learner" and inexact_sampler and "mismatch" not in overrides:
        algorithm = algorithm.model_copy(update={"mismatch": RULES["tis"]})
    algorithm = _resolve_centering(algorithm, explicit="centering" in overrides)
    distilling = teacher and algorithm.samples and algorithm.teacher_coef > 0
    if distilling:
        algorithm = _resolve_distillation(algorithm, reward=reward)
    elif not teacher and algorithm.teacher_coef not in (0, preset.teacher_coef):
        logger.warning("algorithm.teacher_coef does nothing here: there is no teacher.")
    if conflict := next(_conflicts(algorithm, group_size, distilling=distilling), None):
        raise InputError(conflict)
    return algorithm


def _preset(name: str) -> Algorithm:
    if name not in PRESETS:
        raise InputError(f"algorithm.preset: there is no preset {name!r}. {suggest(name, PRESETS)}")
    return Algorithm(preset=name, **PRESETS[name])


def _overrides(settings: AlgorithmSettings, preset: Algorithm) -> dict[str, Any]:
    """The parts that the user set, with their weight rules resolved."""
    overrides = {key: value for key, value in settings if value is not None}
    if settings.advantage is not None:
        _check_name("advantage", settings.advantage, ESTIMATORS)
    if settings.weight is not None:
        start = RULES["is"] if preset.weight == "none" else preset.weight
        overrides["weight"] = _rule("weight", settings.weight, start)
    if settings.mismatch is not None:
        overrides["mismatch"] = _rule("mismatch", settings.mismatch, RULES["tis"])
    return overrides


def _check_name(key: str, name: str, known: Collection[str]) -> None:
    if name not in known and ".py" not in name:
        raise InputError(
            f"algorithm.{key}: {name!r} is not known. {suggest(name, known)} "
            "Your own function is written file.py:name."
        )


def _rule(key: str, given: str | WeightSettings, start: ResolvedRule) -> ResolvedRule:
    """Resolve a weight rule's name or table. A table without a name changes the rule `start`."""
    table = WeightSettings(name=given) if isinstance(given, str) else given
    if table.name is not None:
        _check_name(key, table.name, RULES)
        start = RULES.get(table.name, table.name)
    changes = table.model_dump(exclude={"name"}, exclude_none=True)
    columns = [] if isinstance(start, str) else [field.name for field in fields(start)]
    for column in changes:
        if column not in columns:
            name = start if isinstance(start, str) else start.name
            raise InputError(
                f"algorithm.{key}.{column}: the rule {name!r} has no {column}. Remove it, or set "
                f"algorithm.{key}.name to a rule that has."
            )
    rule = start if isinstance(start, str) else replace(start, **changes)
    if isinstance(rule, ClipRange):
        _check_clip_range(key, rule)
    return rule


def _check_clip_range(key: str, clip: ClipRange) -> None:
    centre, example = (0, "-0.2 and 0.2") if clip.level == "difference" else (1, "0.8 and 1.2")
    if (clip.low is not None and clip.low > centre) or (
        clip.high is not None and clip.high < centre
    ):
        raise InputError(
            f"algorithm.{key}: the clip range must hold {centre}, where an unchanged policy is, "
            f"but low is {clip.low} and high is {clip.high}. They are its ends, such as {example}."
        )
    if clip.level == "difference" and clip.outside == "clamp":
        raise InputError(
            f"algorithm.{key}: a ratio cannot be clamped to a range on the difference of "
            'probabilities. Set outside = "drop".'
        )


def _unused(algorithm: Algorithm) -> Iterator[tuple[str, str]]:
    """Yield the settings that the others leave with no effect, each with the reason."""
    if not algorithm.samples:
        yield from ((key, "sft samples nothing") for key in _NEED_SAMPLES)
        return
    if algorithm.loss is not None:
        for key in ("weight", "mismatch", "dual_clip", "kl_bias_correction"):
            yield key, "algorithm.loss replaces the objective"
    if algorithm.old == "sampler":
        yield "mismatch", 'with old = "sampler", the weight covers the mismatch already'
    elif algorithm.updates_once and not isinstance(algorithm.weight, str):
        for key in ("weight", "dual_clip"):
            yield key, 'with old = "learner" and one update a step, the ratio is always 1'
    if not algorithm.kl and algorithm.kl_in_reward:
        yield "kl_in_reward", "algorithm.kl is 0"
    if not algorithm.kl or algorithm.kl_in_reward:
        yield "kl_bias_correction", "the loss has no KL term"
    if not algorithm.dynamic_sampling:
        yield "resample_rounds", "algorithm.dynamic_sampling is off"
    if algorithm.advantage == "reinforce++" and algorithm.scale != "batch":
        yield "advantage", 'reinforce++ differs from group only with scale = "batch"'


def _resolve_centering(algorithm: Algorithm, *, explicit: bool) -> Algorithm:
    """Turn score centering off where it is useless or cannot work.

    If the user set it (`explicit`) and it cannot work, raise an error instead.
    """
    if not algorithm.centering:
        return algorithm
    unsupported = _centering_unsupported_reason(algorithm)
    if unsupported and explicit:
        raise InputError(
            f"algorithm.centering cannot work here: {unsupported}. Change that, or set "
            "algorithm.centering = 0."
        )
    reason = unsupported or _centering_needless_reason(algorithm, explicit=explicit)
    if reason is None:
        return algorithm
    if not algorithm.log_centering:  # a control run is meant to have it off
        logger.warning("algorithm.centering is off: %s. Set it to 0 to silence this.", reason)
    return algorithm.model_copy(update={"centering": 0})


def _resolve_distillation(algorithm: Algorithm, *, reward: bool) -> Algorithm:
    """Turn off, with a warning, the parts that do not apply when there is a teacher."""
    reasons = dict.fromkeys(("drop_flat", "dynamic_sampling"), "a teacher trains flat groups too")
    if algorithm.kl and not reward:
        reasons["kl_in_reward"] = "there is no reward, so the KL goes into the loss"
    for key, reason in reasons.items():
        if getattr(algorithm, key):
            logger.warning("algorithm.%s is off: %s. Set it to false to silence this.", key, reason)
    return algorithm.model_copy(update=dict.fromkeys(reasons, False))


def _centering_needless_reason(algorithm: Algorithm, *, explicit: bool) -> str | None:
    if algorithm.weight == RULES["is"] and not algorithm.dual_clip:
        return 'it does nothing with weight = "is", which has no drift to remove'
    if not explicit and isinstance(algorithm.weight, str) and algorithm.weight != "none":
        return "with your own weight rule, it is on only if you set it"
    return None


def _centering_unsupported_reason(algorithm: Algorithm) -> str | None:
    if algorithm.log_centering:
        return "algorithm.log_centering is for a control run, which does not apply it"
    if algorithm.loss is not None:
        return "algorithm.loss replaces the objective"
    if algorithm.old != "sampler":
        return 'it needs algorithm.old = "sampler"'
    if not is_per_token(algorithm.weight):
        return "it needs an algorithm.weight that depends only on each token's own ratio"
    return None


def _conflicts(algorithm: Algorithm, group_size: int, *, distilling: bool) -> Iterator[str]:
    """Yield a message for each combination of settings that cannot work."""
    custom_advantage = algorithm.advantage not in ESTIMATORS
    if algorithm.scale == "gdpo" and algorithm.kl_in_reward and algorithm.kl:
        yield (
            'algorithm.scale = "gdpo" standardises each reward function apart, so there is no '
            "one reward to take the KL from. Set algorithm.kl_in_reward = false."
        )
    if algorithm.scale == "gdpo" and custom_advantage:
        yield (
            'algorithm.scale = "gdpo" does not use the summed reward that your algorithm.advantage '
            "is given. Choose another scale, and name `rewards_by_name` in your function."
        )
    if algorithm.drop_flat and algorithm.flat_advantage:
        yield (
            "algorithm.drop_flat removes the groups that algorithm.flat_advantage would train on. "
            "Set only one."
        )
    if algorithm.minibatches > 1 and algorithm.minibatch_size is not None:
        yield "algorithm.minibatches and algorithm.minibatch_size both cut the step. Set only one."
    if 0 < algorithm.dual_clip <= 1:
        yield "algorithm.dual_clip is a limit on the ratio, so it must be above 1. 3 is usual."
    uses_flat = algorithm.flat_advantage or custom_advantage or algorithm.loss or distilling
    drops_flat = algorithm.drop_flat or algorithm.dynamic_sampling
    if algorithm.samples and group_size == 1 and (drops_flat or not uses_flat):
        yield (
            "rollout.group_size is 1, so every group is flat and nothing would be learnt: an "
            "advantage compares the completions of one prompt. Set it to 2 or more."
        )
