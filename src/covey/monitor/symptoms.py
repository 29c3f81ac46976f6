"""The known reasons why a run does not learn. `docs/diagnosis.md` lists their thresholds."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from covey.backends.capabilities import capabilities
from covey.config.sections import RewardSettings
from covey.config.settings import Settings
from covey.types import Metrics

# What the diagnosis goes by: a stage's settings, and the figures of its steps so far.


WINDOW = 10
"""The most steps that count as recent."""
_OPENING = 3


@dataclass(frozen=True)
class StageInfo:
    """One stage of a run."""

    first_step: int
    settings: Settings
    algorithm: Mapping[str, Any]
    """With the preset's parts filled in."""
    engine: Mapping[str, Any]


@dataclass(frozen=True)
class Window:
    """Consecutive steps. Any figure may be missing from any of them."""

    lines: Sequence[Metrics]

    def values(self, key: str) -> list[float]:
        return [value for line in self.lines if (value := line.get(key)) is not None]

    def mean(self, key: str) -> float | None:
        return fmean(values) if (values := self.values(key)) else None

    def total(self, *keys: str) -> float:
        return sum(sum(self.values(key)) for key in keys)

    def __str__(self) -> str:
        first, last = self.lines[0]["step"], self.lines[-1]["step"]
        if first == last:
            return f"step {last}" if last else "the trial step"
        return f"steps {first} to {last}"


class Signs:
    """Its memory does not grow with the run, but for one number a step."""

    def __init__(self, setup: StageInfo) -> None:
        self.setup = setup
        self.count = 0
        self.rewards: list[float | None] = []
        """Each step's mean."""
        self.constant: dict[str, float | None] = {}
        """By reward, the one score that it has given. None once it has given two."""
        self.evaluations: Sequence[Mapping[str, Any]] = ()
        self._opening: list[Metrics] = []
        self._latest: deque[Metrics] = deque(maxlen=WINDOW)

    def add(self, line: Metrics) -> None:
        self.count += 1
        self.rewards.append(line.get("reward"))
        self._latest.append(line)
        if len(self._opening) < _OPENING:
            self._opening.append(line)
        for key, mean in line.items():
            if key.endswith("/mean") and key.startswith("rewards/") and mean is not None:
                name = key.removeprefix("rewards/").removesuffix("/mean")
                score = round(mean, 9)  # The mean of equal numbers is not always that number.
                same = self.constant.get(name, score) == score
                flat = not line.get(f"rewards/{name}/std")
                self.constant[name] = score if same and flat else None

    @property
    def opening(self) -> Window:
        """The first steps. It never overlaps `recent`, so it is empty after one step."""
        return Window(self._opening[: self.count // 2])

    @property
    def recent(self) -> Window:
        """At most the later half, so that what the first steps outgrow is not held against them."""
        return Window(list(self._latest)[-((self.count + 1) // 2) :])

    @property
    def groups(self) -> int:
        """Sampled in the recent steps."""
        recent, rollout = self.recent, self.setup.settings.rollout
        if rollout.prompts != "all":
            return rollout.prompts * len(recent.lines) + round(recent.total("groups/resampled"))
        sampled = (line for line in recent.lines if line.get("length/mean"))
        episodes = sum(line["tokens/sampled"] / line["length/mean"] for line in sampled)
        return round(episodes / rollout.group_size)

    def rewards_up_to(self, step: int) -> list[float]:
        """Of the window that ends there; or that begins the stage, if the step is early."""
        size = min(WINDOW, self.count // 2)
        end = max(step - self.setup.first_step + 1, size)
        return [reward for reward in self.rewards[end - size : end] if reward is not None]


# The known reasons why a run does not learn. `docs/diagnosis.md` lists their thresholds.


_ALL = 0.95
_MOST = 0.5
_OFTEN = 0.1
_FEWEST_GROUPS = 4
_COLLAPSE, _LEARNT = 20, 0.8
_GAP_GROWTH, _NOTABLE_GAP, _WIDE_GAP = 3, 0.1, 0.5
_PENALTIES = ("overlong", "repetition")
_EVALUATIONS = 100


@dataclass(frozen=True)
class Finding:
    key: str
    title: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.title}.\n  Evidence: {self.evidence}\n  Try: {self.fix}"


def findings(signs: Signs) -> list[Finding]:
    """Causes come before their effects."""
    collapsed, constant = list(_entropy_collapses(signs)), list(_reward_is_constant(signs))
    explained = collapsed or (constant and len(constant) == len(signs.constant) == 1)
    return [
        *_reward_fails(signs),
        *_truncated(signs),
        *constant,
        *collapsed,
        *([] if explained else _groups_are_flat(signs)),
        *_gap_grows(signs),
        *_weights_are_clipped(signs),
        *_evaluation_falls(signs),
    ]


def _groups_are_flat(signs: Signs) -> Iterator[Finding]:
    recent, rollout = signs.recent, signs.setup.settings.rollout
    flat = recent.mean("frac_reward_zero_std") or 0
    if flat < _ALL or signs.groups < _FEWEST_GROUPS or _learns_from_flat_groups(signs):
        return
    right, wrong = recent.mean("groups/all_right") or 0, recent.mean("groups/all_wrong") or 0
    evidence = (
        f"In {recent}, {flat:.0%} of {signs.groups:,} groups had equal rewards throughout "
        f"({wrong:.0%} all wrong, {right:.0%} all right). Such a group gives no gradient."
    )
    if wrong >= 0.8 * flat:
        yield Finding(
            "too_hard",
            "The task is too hard: no completion does better than another",
            evidence,
            'Begin with easier data.train or an "sft" stage, set algorithm.inject_reference = '
            f'"flat", add a reward for partial credit, or raise rollout.group_size '
            f"({rollout.group_size}).",
        )
    elif right >= 0.8 * flat:
        yield Finding(
            "too_easy",
            "The task is too easy: there is nothing left to learn from it",
            evidence,
            "Move on to harder data.train, or lower steps. If the completions are not in fact "
            "right, the reward accepts too much.",
        )
    else:
        yield Finding(
            "flat",
            "Each prompt always gets the same reward",
            evidence,
            f"If a group's completions are alike, raise rollout.temperature "
            f"({rollout.temperature:g}) and leave rollout.top_k and rollout.top_p off. If they "
            "differ, check that the reward reads the completion, and add prompts of middling "
            "difficulty to data.train.",
        )


def _learns_from_flat_groups(signs: Signs) -> bool:
    """From a teacher, a reference response or a bonus. A KL penalty only holds the policy back."""
    algorithm = signs.setup.algorithm
    if signs.recent.values("teacher_kl") or signs.setup.settings.rollout.group_size == 1:
        return True  # Groups of one are only allowed where they train.
    if algorithm.get("kl_in_reward"):
        return algorithm.get("inject_reference", "never") != "never"
    return (signs.recent.mean("adv_nonzero") or 0) > _OFTEN


def _truncated(signs: Signs) -> Iterator[Finding]:
    recent, settings = signs.recent, signs.setup.settings
    shares = recent.values("turns/truncated") or recent.values("truncated")
    if not shares or min(fmean(shares), shares[-1]) <= _MOST:
        return
    if signs.count < 2 * WINDOW and (signs.opening.mean("truncated") or 0) > fmean(shares) + _OFTEN:
        return  # The model is learning to be brief.
    masked = signs.setup.algorithm.get("mask_truncated")
    limits = f"rollout.max_tokens ({settings.rollout.max_tokens})"
    if settings.rollout.max_episode_tokens:
        limits += f" or rollout.max_episode_tokens ({settings.rollout.max_episode_tokens})"
    yield Finding(
        "truncated",
        "Most completions are cut off",
        f"In {recent}, {fmean(shares):.0%} of them reached the limit before they ended."
        + (" algorithm.mask_truncated leaves those out of the loss." if masked else ""),
        f"Raise {limits}, ask for a shorter reply in the prompt, or end replies with rollout.stop.",
    )


def _reward_is_constant(signs: Signs) -> Iterator[Finding]:
    idle = {_name(reward) for reward in signs.setup.settings.rewards if not reward.weight}
    if signs.setup.settings.env is None:
        idle.add("env")  # With tools alone, it scores only their failures.
    counted = {name: score for name, score in signs.constant.items() if name not in idle}
    for name, score in counted.items():
        # A lone reward at 0 or 1 is a task that is too hard or too easy, and is told as that.
        verdict = len(counted) == 1 and score in (0, 1)
        if score is None or verdict or (name in _PENALTIES and score == 0):
            continue
        yield Finding(
            f"constant/{name}",
            f"The reward {name!r} never varies",
            f"It has given {score:g} to every completion in {signs.count:,} "
            f"step{'s' * (signs.count > 1)}, so it teaches nothing.",
            "Check that the prompt asks for what it looks for, and try it with `covey score`. "
            "If it is not needed, set its weight in rewards to 0.",
        )


def _name(reward: RewardSettings) -> str:
    """As the metrics have it, from `file.py:name` or a stored `<function name>`."""
    name = getattr(reward.name, "__name__", str(reward.name))
    return reward.label or name.rpartition(":")[2].removeprefix("<function ").strip("<>")


def _reward_fails(signs: Signs) -> Iterator[Finding]:
    recent, settings = signs.recent, signs.setup.settings
    episodes, known = signs.groups * settings.rollout.group_size, 0.0
    keys = dict.fromkeys(key for line in recent.lines for key in line if key.endswith("/failures"))
    for part in (key.removesuffix("/failures") for key in keys):
        raised, late = recent.total(f"{part}/failures"), recent.total(f"{part}/timeouts")
        known += raised + late
        if not episodes or raised + late < _OFTEN * episodes:
            continue
        if part.startswith("rewards/"):
            subject = f"The reward {part.removeprefix('rewards/')!r}"
            limit = f"reward_timeout ({settings.reward_timeout:g} s) or the reward's own timeout"
            mend = (
                "If the replies are not at fault, mend the error that was shown, or set the "
                'reward\'s on_error to "skip". A number there sets the score of a failure'
            )
        elif part == "env":
            subject, limit = "The environment", f"env_timeout ({settings.env_timeout:g} s)"
            mend = (
                "If the replies are not at fault, mend the error of env or tools that was shown, "
                'or add { name = "env", on_error = "skip" } to rewards'
            )
        else:
            continue
        yield Finding(
            f"fails/{part}",
            f"{subject} often fails",
            f"Of {episodes:,} episodes in {recent}, it failed for {raised:,.0f} and ran out of "
            f"time for {late:,.0f}.",
            f"Raise {limit}." if late > raised else f"{mend}.",
        )
    # Metrics with no `failed` come from a version that skipped every failure.
    skips = any(r.on_error == "skip" for r in settings.rewards) or not recent.values("failed")
    unscored = recent.total("unscored") - (known if skips else 0)
    if episodes and unscored > _MOST * episodes and not recent.values("teacher_kl"):
        yield Finding(
            "unscored",
            "Most episodes get no reward",
            f"Every reward returned None for {unscored:,.0f} of {episodes:,} episodes in {recent}, "
            "which leaves them out of the loss.",
            "Have a function in rewards return 0 for a wrong or unreadable answer. None means "
            "that it does not apply.",
        )


def _entropy_collapses(signs: Signs) -> Iterator[Finding]:
    """Entropy also falls as a task is learnt. It is a fault when wrong answers are locked in."""
    opening, recent, settings = signs.opening, signs.recent, signs.setup.settings
    start, now = opening.mean("entropy"), recent.mean("entropy")
    mixed, reward = recent.mean("groups/mixed"), recent.mean("reward")
    if start is None or now is None or mixed is None or reward is None:
        return
    full_marks = (
        sum(max(each.weight, 0) for each in settings.rewards if each.name not in _PENALTIES) or 1
    )
    if now * _COLLAPSE < start and mixed <= _OFTEN and reward < _LEARNT * full_marks:
        yield Finding(
            "entropy",
            "Entropy has collapsed: the model no longer tries anything new",
            f"It fell from {start:.3g} in {opening} to {now:.3g} in {recent}. The reward is "
            f"{reward:.3f}, and only {mixed:.0%} of the groups have rewards that differ.",
            f"Go back to an earlier checkpoint with start_from, and lower optimizer.lr "
            f"({settings.optimizer.lr:g}) or raise algorithm.kl "
            f"({signs.setup.algorithm.get('kl', 0):g}).",
        )


def _gap_grows(signs: Signs) -> Iterator[Finding]:
    opening, recent, settings = signs.opening, signs.recent, signs.setup.settings
    start, now = opening.mean("gap/abs_mean"), recent.mean("gap/abs_mean") or 0
    grew = start is not None and now >= max(_GAP_GROWTH * start, _NOTABLE_GAP)
    if not grew and now < _WIDE_GAP:
        return
    fixes = []
    if staleness := settings.rollout.max_staleness:
        fixes.append(f"lower rollout.max_staleness ({staleness})")
    if signs.setup.engine.get("sampler_precision") == "int8":
        fixes.append('set sampler.precision = "same"')
    if not capabilities(settings.sampler).shares_learner_model:
        fixes.append(f"check that {settings.sampler.backend} samples from the same model")
    elif signs.setup.engine.get("dtype") == "bfloat16":
        fixes.append('set dtype = "float32"')
    yield Finding(
        "gap",
        "The sampler is drifting from the learner"
        if grew
        else "The sampler is far from the learner",
        f"In {recent}, their log-probabilities of a token differed by {now:.3g} on average"
        + (f", up from {start:.3g} in {opening}." if grew else "."),
        ", or ".join([f"Lower optimizer.lr ({settings.optimizer.lr:g})", *fixes]) + ".",
    )


def _weights_are_clipped(signs: Signs) -> Iterator[Finding]:
    recent, algorithm = signs.recent, signs.setup.algorithm
    for key in ("weight", "mismatch"):
        clipped, dropped = (recent.mean(f"{key}/{how}") or 0 for how in ("clipped", "dropped"))
        if clipped + dropped <= _MOST:
            continue
        fix = f"Widen the band with algorithm.{key}.low and .high, or choose a rule per token"
        if key == "weight":
            fix += f", or lower optimizer.lr ({signs.setup.settings.optimizer.lr:g})"
            reuse = [name for name in ("epochs", "minibatches") if algorithm.get(name, 1) > 1]
            fix += "".join(f" or algorithm.{name} ({algorithm[name]})" for name in reuse)
        yield Finding(
            f"clipped/{key}",
            "Most tokens' weights are clipped",
            f"In {recent}, algorithm.{key} clamped {clipped:.0%} of the tokens that had an "
            f"advantage, and dropped {dropped:.0%}.",
            f"{fix}.",
        )


def _evaluation_falls(signs: Signs) -> Iterator[Finding]:
    if not signs.evaluations or signs.evaluations[-1].get("reward") is None:
        return
    last = signs.evaluations[-1]
    earlier = [signs.evaluations[0], *signs.evaluations[-_EVALUATIONS:]]
    alike = [e for e in earlier if e.get("data") == last.get("data") and e["reward"] is not None]
    best = max(alike, key=lambda evaluation: evaluation["reward"])
    if best["reward"] - last["reward"] <= math.hypot(_margin(best), _margin(last)):
        return
    then, now = signs.rewards_up_to(best["step"]), signs.rewards_up_to(last["step"])
    if min(len(then), len(now)) < 2:
        return
    noise = math.sqrt(variance(then) / len(then) + variance(now) / len(now))
    if fmean(now) - fmean(then) > 2 * noise:
        yield Finding(
            "overfits",
            "Training reward is rising while held-out reward falls",
            f"From step {best['step']} to {last['step']}, training reward went from "
            f"{fmean(then):.3f} to {fmean(now):.3f}, and held-out reward from "
            f"{best['reward']:.3f} to {last['reward']:.3f}, by more than its 95% interval.",
            "Read the report's groups for a trick that the reward pays for. Otherwise add to "
            f"data.train or raise algorithm.kl ({signs.setup.algorithm.get('kl', 0):g}), and go "
            "back with start_from = RUN@best.",
        )


def _margin(evaluation: Mapping[str, Any]) -> float:
    low, high = evaluation.get("interval") or (0, math.inf)
    return float(high - low) / 2
