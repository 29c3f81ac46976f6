"""The settings of the objective, and how a preset and its overrides become one algorithm."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from covey.config.sections import Section
from covey.errors import InputError, suggest
from covey.maths.rules import Advantages, ClipRange, Level, Outside, SoftGate, is_per_token
from covey.types import Sampling

# The named weight rules, and each method as its differences from plain REINFORCE.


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


def _proximal(weight: str, reduce: str, **others: Any) -> dict[str, Any]:
    """The GRPO family: the ratio is against the learner, and each group is standardised."""
    return {"scale": "group", "old": "learner", "weight": RULES[weight], "reduce": reduce} | others


PRESETS: dict[str, dict[str, Any]] = {
    "covey": {"weight": RULES["tis"], "centering": 32},
    "reinforce": {},
    "is": {"weight": RULES["is"], "reduce": "sum"},
    "grpo": _proximal("ppo", "sequence", kl=0.04),
    "bnpo": _proximal("ppo", "token", kl=0.04),
    "dr_grpo": _proximal("ppo", "constant", scale="none"),
    "dapo": _proximal("dapo", "token", dynamic_sampling=True, mask_truncated=True),
    "gspo": _proximal("gspo", "sequence"),
    "cispo": _proximal("cispo", "token"),
    "sapo": _proximal("sapo", "sequence"),
    "rloo": {
        "advantage": "rloo",
        "old": "learner",
        "weight": ClipRange("ppo", "product", 0.8, 1.2, "drop", "pessimistic"),
        "reduce": "episode",
        "kl": 0.05,
        "kl_in_reward": True,
    },
    "reinforce++": _proximal(
        "ppo", "token", advantage="reinforce++", scale="batch", kl=0.01, kl_in_reward=True
    ),
    "sft": {},
}


# The settings of the objective, and how a preset and its overrides become one algorithm.


logger = logging.getLogger("covey")

ESTIMATORS = ("group", "rloo", "reinforce++")
_NEED_SAMPLES = (
    *("advantage", "scale", "old", "weight", "mismatch", "dual_clip", "centering", "log_centering"),
    *("kl_in_reward", "kl_bias_correction", "dynamic_sampling", "resample_rounds", "drop_flat"),
    *("flat_advantage", "inject_reference", "credit", "teacher_coef", "router_replay"),
)

Scale = Literal["none", "group", "batch", "gdpo"]
Old = Literal["sampler", "learner"]
Reduce = Literal["token", "sequence", "episode", "constant", "sum"]
Injection = Literal["never", "flat", "always"]
ResolvedRule = ClipRange | SoftGate | str
"""A string is "none" or `file.py:name`."""


class WeightSettings(Section):
    """A weight rule as a table. What it leaves out is the named rule's."""

    name: str | None = None
    """The rule to start from. By default the preset's."""
    level: Level | None = None
    """What the band limits: each `token`'s ratio, the `geometric` mean or the `product` of a
    sequence's ratios, or the `difference` of each token's two probabilities."""
    low: float | None = None
    """The band's lower end: 0.8, not 0.2."""
    high: float | None = None
    """The band's upper end: 1.2, not 0.2."""
    outside: Outside | None = None
    """Outside the band, `clamp` the weight to it or `drop` the token."""
    advantages: Advantages | None = None
    """The band holds for `all`; for `negative` ones, with weight 1 for the rest; or is
    `pessimistic`: its upper end holds for positive advantages, its lower end for negative."""
    tau_positive: PositiveFloat | None = None
    """How fast `sapo`'s gate closes, for positive advantages."""
    tau_negative: PositiveFloat | None = None
    """How fast `sapo`'s gate closes, for negative advantages."""


class AlgorithmSettings(Section):
    """Any part that is left unset is the preset's."""

    preset: str = "covey"
    """The method: `covey`, `reinforce`, `is`, `grpo`, `bnpo`, `dr_grpo`, `dapo`, `gspo`, `cispo`,
    `sapo`, `rloo`, `reinforce++` or `sft`."""
    advantage: str | None = None
    """The reward less the mean of its `group`, or of the group's other members (`rloo`);
    `reinforce++`, where `scale` takes the std of the advantages; or `file.py:name`."""
    scale: Scale | None = None
    """Divide advantages by nothing, or by the std of the `group` or of the `batch` (the step).
    `gdpo` standardises each reward function apart."""
    old: Old | None = None
    """Take the ratio against the `sampler`'s probability, or the `learner`'s before the step."""
    weight: str | WeightSettings | None = None
    """How the ratio weighs a token: `none`, `is`, `tis`, `mis`, `ppo`, `dapo`, `cispo`, `gspo`,
    `topr`, `dppo`, `sapo`, a table, or `file.py:name`."""
    mismatch: str | WeightSettings | None = None
    """With `old = "learner"`, a second rule, on the learner's old probability over the sampler's.
    By default `tis` if the sampler is inexact, else `none`."""
    dual_clip: NonNegativeFloat | None = None
    """Also drop tokens with a negative advantage and a ratio above this; 3 is usual. 0 is off."""
    reduce: Reduce | None = None
    """Average the loss per `token`, or per `sequence` and then over episodes; or divide its sum
    by the episodes (`episode`), by episodes times `max_tokens` (`constant`), or not (`sum`)."""
    centering: NonNegativeInt | None = None
    """Centre the score over this many of the sampler's likeliest tokens. 0 is off."""
    log_centering: NonNegativeInt | None = None
    """Log the centering figures for this many tokens, and apply nothing: for a control run."""
    kl: NonNegativeFloat | None = None
    """The weight of the KL penalty towards the starting model."""
    kl_in_reward: bool | None = None
    """Subtract the penalty from the reward, instead of adding it to the loss."""
    kl_bias_correction: bool | None = None
    """Multiply the penalty in the loss by the token's ratio, gradient included, as TRL does."""
    dynamic_sampling: bool | None = None
    """Replace flat groups, whose rewards are all equal, with groups of fresh prompts."""
    resample_rounds: NonNegativeInt | None = None
    """The most extra rounds of dynamic sampling in a step. By default 3."""
    drop_flat: bool | None = None
    """Leave flat groups out of the loss and of its denominator, with no resampling."""
    flat_advantage: NonNegativeFloat | None = None
    """Give a flat group this advantage if its reward is above 0.5, else its negative. 0 is off."""
    inject_reference: Injection | None = None
    """Replace a group's last member with the row's reference response: `never`, `always`, or in
    all-wrong groups (`flat`)."""
    mask_truncated: bool | None = None
    """Leave episodes that hit `max_tokens` out of the loss, but in their group's statistics."""
    epochs: PositiveInt | None = None
    """Passes over a step's episodes. By default 1."""
    minibatches: PositiveInt | None = None
    """Optimizer updates per pass, on shuffled episodes. By default 1."""
    minibatch_size: PositiveInt | None = None
    """Episodes per optimizer update, in place of `minibatches`."""
    loss: str | None = None
    """`file.py:name` of a function that gives each token's loss, in place of the objective."""
    credit: Literal["episode", "turn"] | None = None
    """In an environment, credit every token with the `episode`'s reward, or each `turn` with its
    reward-to-go."""
    teacher_coef: NonNegativeFloat | None = None
    """The weight of a teacher's opinion in each token's advantage. By default 1."""
    router_replay: bool | None = None
    """In a mixture-of-experts model, train with the experts that the sampler chose."""


class Algorithm(Section):
    """Every part, filled in. The defaults are plain REINFORCE, which presets start from."""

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
        return self.preset != "sft"

    @property
    def updates_once(self) -> bool:
        """Whether a step never has more than one optimizer update."""
        return self.epochs == self.minibatches == 1 and self.minibatch_size is None

    def head_size(self, sampling: Sampling) -> int:
        """How many of its likeliest tokens the sampler records at each position."""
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

    `inexact_sampler`: it is quantised, remote or stale. `teacher`, `reward`: the run has one.
    """
    preset = _preset(settings.preset)
    asked = _overrides(settings, preset)
    algorithm = preset.model_copy(update=asked)
    for key, reason in _unused(algorithm):
        if getattr(algorithm, key) != getattr(preset, key):
            logger.warning("algorithm.%s does nothing here: %s.", key, reason)
    if not algorithm.samples:
        algorithm = algorithm.model_copy(
            update={key: getattr(preset, key) for key in _NEED_SAMPLES}
        )
    if algorithm.old == "learner" and inexact_sampler and "mismatch" not in asked:
        algorithm = algorithm.model_copy(update={"mismatch": RULES["tis"]})
    algorithm = _settle_centering(algorithm, explicit="centering" in asked)
    taught = teacher and algorithm.samples and algorithm.teacher_coef > 0
    if taught:
        algorithm = _settle_teacher(algorithm, reward=reward)
    elif not teacher and algorithm.teacher_coef not in (0, preset.teacher_coef):
        logger.warning("algorithm.teacher_coef does nothing here: there is no teacher.")
    for conflict in _conflicts(algorithm, group_size, taught=taught):
        raise InputError(conflict)
    return algorithm


def _preset(name: str) -> Algorithm:
    if name not in PRESETS:
        raise InputError(f"algorithm.preset: there is no preset {name!r}. {suggest(name, PRESETS)}")
    return Algorithm(preset=name, **PRESETS[name])


def _overrides(settings: AlgorithmSettings, preset: Algorithm) -> dict[str, Any]:
    asked = {key: value for key, value in settings if value is not None}
    if settings.advantage is not None:
        _check_name("advantage", settings.advantage, ESTIMATORS)
    if settings.weight is not None:
        start = RULES["is"] if preset.weight == "none" else preset.weight
        asked["weight"] = _rule("weight", settings.weight, start)
    if settings.mismatch is not None:
        asked["mismatch"] = _rule("mismatch", settings.mismatch, RULES["tis"])
    return asked


def _check_name(key: str, name: str, known: Collection[str]) -> None:
    if name not in known and ".py" not in name:
        raise InputError(
            f"algorithm.{key}: {name!r} is not known. {suggest(name, known)} "
            "Your own function is written file.py:name."
        )


def _rule(key: str, given: str | WeightSettings, start: ResolvedRule) -> ResolvedRule:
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
        _check_band(key, rule)
    return rule


def _check_band(key: str, band: ClipRange) -> None:
    centre, example = (0, "-0.2 and 0.2") if band.level == "difference" else (1, "0.8 and 1.2")
    if (band.low is not None and band.low > centre) or (
        band.high is not None and band.high < centre
    ):
        raise InputError(
            f"algorithm.{key}: the band must hold {centre}, where an unchanged policy is, but low "
            f"is {band.low} and high is {band.high}. They are its ends, such as {example}."
        )
    if band.level == "difference" and band.outside == "clamp":
        raise InputError(
            f"algorithm.{key}: a ratio cannot be clamped to a band on the difference of "
            'probabilities. Set outside = "drop".'
        )


def _unused(algorithm: Algorithm) -> Iterator[tuple[str, str]]:
    """The settings that the others leave with no effect, each with the reason."""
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


def _settle_centering(algorithm: Algorithm, *, explicit: bool) -> Algorithm:
    """A preset's centering gives way to the user's other choices. The user's own is refused."""
    if not algorithm.centering:
        return algorithm
    obstacle = _centering_obstacle(algorithm)
    if obstacle and explicit:
        raise InputError(
            f"algorithm.centering cannot work here: {obstacle}. Change that, or set "
            "algorithm.centering = 0."
        )
    reason = obstacle or _centering_doubt(algorithm, explicit=explicit)
    if reason is None:
        return algorithm
    if not algorithm.log_centering:  # a control run is meant to have it off
        logger.warning("algorithm.centering is off: %s. Set it to 0 to silence this.", reason)
    return algorithm.model_copy(update={"centering": 0})


def _settle_teacher(algorithm: Algorithm, *, reward: bool) -> Algorithm:
    reasons = dict.fromkeys(("drop_flat", "dynamic_sampling"), "a teacher trains flat groups too")
    if algorithm.kl and not reward:
        reasons["kl_in_reward"] = "there is no reward, so the KL goes into the loss"
    for key, reason in reasons.items():
        if getattr(algorithm, key):
            logger.warning("algorithm.%s is off: %s. Set it to false to silence this.", key, reason)
    return algorithm.model_copy(update=dict.fromkeys(reasons, False))


def _centering_doubt(algorithm: Algorithm, *, explicit: bool) -> str | None:
    if algorithm.weight == RULES["is"] and not algorithm.dual_clip:
        return 'it does nothing with weight = "is", which has no drift to remove'
    if not explicit and isinstance(algorithm.weight, str) and algorithm.weight != "none":
        return "with your own weight rule, it is on only if you set it"
    return None


def _centering_obstacle(algorithm: Algorithm) -> str | None:
    if algorithm.log_centering:
        return "algorithm.log_centering is for a control run, which does not apply it"
    if algorithm.loss is not None:
        return "algorithm.loss replaces the objective"
    if algorithm.old != "sampler":
        return 'it needs algorithm.old = "sampler"'
    if not is_per_token(algorithm.weight):
        return "it needs an algorithm.weight that depends only on each token's own ratio"
    return None


def _conflicts(algorithm: Algorithm, group_size: int, *, taught: bool) -> Iterator[str]:
    own_advantage = algorithm.advantage not in ESTIMATORS
    if algorithm.scale == "gdpo" and algorithm.kl_in_reward and algorithm.kl:
        yield (
            'algorithm.scale = "gdpo" standardises each reward function apart, so there is no '
            "one reward to take the KL from. Set algorithm.kl_in_reward = false."
        )
    if algorithm.scale == "gdpo" and own_advantage:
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
    uses_flat = algorithm.flat_advantage or own_advantage or algorithm.loss or taught
    drops_flat = algorithm.drop_flat or algorithm.dynamic_sampling
    if algorithm.samples and group_size == 1 and (drops_flat or not uses_flat):
        yield (
            "rollout.group_size is 1, so every group is flat and nothing would be learnt: an "
            "advantage compares the completions of one prompt. Set it to 2 or more."
        )
