"""The known reasons why a run does not learn, each as a rule over a stage's metrics.

`findings` applies every rule. `docs/diagnosis.md` lists the thresholds.
"""

import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

from covey.backends.spec import capabilities
from covey.config.sections import RewardSettings
from covey.config.settings import Settings
from covey.rewards.answers import final_number
from covey.runtime.terminal import one_line
from covey.types import Metrics

WINDOW = 10
"""The most steps that count as recent."""
_FIRST_STEPS = 3
# Shares of groups, episodes or tokens.
_SOME, _OFTEN, _MOST, _NEARLY_ALL, _ALL = 0.05, 0.1, 0.5, 0.9, 0.95
_MIN_GROUPS, _MIN_REPLIES = 4, 2
_ENTROPY_DROP, _LEARNT_REWARD = 20, 0.8
_GAP_GROWTH, _NOTABLE_GAP, _WIDE_GAP = 3, 0.1, 0.5
_PENALTIES = ("overlong", "repetition")
_MAX_EVALUATIONS = 100

WrongReply = tuple[str, str | None]
"""A completion that was marked wrong, and its row's gold answer."""


@dataclass(frozen=True)
class StageInfo:
    """The settings of one stage of a run, as far as the rules need them."""

    first_step: int
    settings: Settings
    algorithm: Mapping[str, Any]
    """The algorithm's settings, with the preset's parts filled in."""
    engine: Mapping[str, Any]
    """What the back end reported about itself, such as its dtype."""


@dataclass(frozen=True)
class StepWindow:
    """The metrics of consecutive steps. Any metric may be missing from any step."""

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


class StageStats:
    """Running statistics of one stage's steps. They take only one more number for each step."""

    def __init__(self, stage: StageInfo) -> None:
        self.stage = stage
        self.count = 0
        self.rewards: list[float | None] = []
        """The mean reward of each step."""
        self.constant: dict[str, float | None] = {}
        """Each reward's constant score so far, or None once its score has varied."""
        self.evaluations: Sequence[Mapping[str, Any]] = ()
        self._early: list[Metrics] = []
        self._latest: deque[Metrics] = deque(maxlen=WINDOW)

    def add(self, line: Metrics) -> None:
        self.count += 1
        self.rewards.append(line.get("reward"))
        self._latest.append(line)
        if len(self._early) < _FIRST_STEPS:
            self._early.append(line)
        for key, mean in line.items():
            if key.endswith("/mean") and key.startswith("rewards/") and mean is not None:
                name = key.removeprefix("rewards/").removesuffix("/mean")
                score = round(mean, 9)  # The mean of equal numbers is not always that number.
                same = self.constant.get(name, score) == score
                flat = not line.get(f"rewards/{name}/std")
                self.constant[name] = score if same and flat else None

    @property
    def early(self) -> StepWindow:
        """The first steps. They never overlap `recent`, so there are none after one step."""
        return StepWindow(self._early[: self.count // 2])

    @property
    def recent(self) -> StepWindow:
        """The last steps. At most the later half, so that early trouble that passed is ignored."""
        return StepWindow(list(self._latest)[-((self.count + 1) // 2) :])

    @property
    def lr(self) -> float:
        """The recent learning rate. Advice to lower it must not name a schedule's peak."""
        return self.recent.mean("lr") or self.stage.settings.optimizer.lr

    @property
    def groups(self) -> int:
        """How many groups were sampled in the recent steps."""
        recent, rollout = self.recent, self.stage.settings.rollout
        if rollout.prompts != "all":
            return rollout.prompts * len(recent.lines) + round(recent.total("groups/resampled"))
        sampled = (line for line in recent.lines if line.get("length/mean"))
        episodes = sum(line["tokens/sampled"] / line["length/mean"] for line in sampled)
        return round(episodes / rollout.group_size)

    def rewards_up_to(self, step: int) -> list[float]:
        """The mean rewards of the window that ends at `step`, or of the stage's first window."""
        size = min(WINDOW, self.count // 2)
        end = max(step - self.stage.first_step + 1, size)
        return [reward for reward in self.rewards[end - size : end] if reward is not None]


@dataclass(frozen=True)
class Finding:
    """One problem with a run: what it is, the evidence for it, and what to try."""

    key: str
    title: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.title}.\n  Evidence: {self.evidence}\n  Try: {self.fix}"


def findings(stats: StageStats) -> list[Finding]:
    """The problems that a stage's statistics show now, with causes before their effects."""
    collapsed, constant = list(_entropy_collapses(stats)), list(_reward_is_constant(stats))
    explained = collapsed or (constant and len(constant) == len(stats.constant) == 1)
    return [
        *_reward_fails(stats),
        *_truncated(stats),
        *constant,
        *collapsed,
        *([] if explained else _groups_are_flat(stats)),
        *_gap_grows(stats),
        *_weights_are_clipped(stats),
        *_evaluation_falls(stats),
    ]


def _groups_are_flat(stats: StageStats) -> Iterator[Finding]:
    """Nearly every group is flat: its rewards are all equal, so it gives no gradient."""
    recent, rollout = stats.recent, stats.stage.settings.rollout
    flat = recent.mean("frac_reward_zero_std") or 0
    if flat < _ALL or stats.groups < _MIN_GROUPS or _learns_from_flat_groups(stats):
        return
    right, wrong = recent.mean("groups/all_right") or 0, recent.mean("groups/all_wrong") or 0
    evidence = (
        f"In {recent}, {flat:.0%} of {stats.groups:,} groups had equal rewards throughout "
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


def _learns_from_flat_groups(stats: StageStats) -> bool:
    """Whether flat groups still train: by a teacher, a reference response or a bonus.

    A KL penalty does not count, as it only holds the policy back.
    """
    algorithm = stats.stage.algorithm
    if stats.recent.values("teacher_kl") or stats.stage.settings.rollout.group_size == 1:
        return True  # Groups of one are only allowed where they train.
    if algorithm.get("kl_in_reward"):
        return algorithm.get("inject_reference", "never") != "never"
    return (stats.recent.mean("adv_nonzero") or 0) > _OFTEN


def _truncated(stats: StageStats) -> Iterator[Finding]:
    """Most completions reach the token limit."""
    recent, settings = stats.recent, stats.stage.settings
    shares = recent.values("turns/truncated") or recent.values("truncated")
    if not shares or min(fmean(shares), shares[-1]) <= _MOST:
        return
    if stats.count < 2 * WINDOW and (stats.early.mean("truncated") or 0) > fmean(shares) + _OFTEN:
        return  # The model is learning to be brief.
    masked = stats.stage.algorithm.get("mask_truncated")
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


def _reward_is_constant(stats: StageStats) -> Iterator[Finding]:
    """A reward has given the same score to every completion."""
    settings = stats.stage.settings
    ignored = {_reward_name(reward) for reward in settings.rewards if not reward.weight}
    # With tools alone, or an agent that leaves the score to other rewards, it scores only failures.
    if not (settings.env or (settings.agent and stats.constant.keys() - ignored == {"env"})):
        ignored.add("env")
    counted = {name: score for name, score in stats.constant.items() if name not in ignored}
    for name, score in counted.items():
        # A lone reward at 0 or 1 is a task that is too hard or too easy, and is reported as that.
        verdict = len(counted) == 1 and score in (0, 1)
        if score is None or verdict or (name in _PENALTIES and score == 0):
            continue
        yield Finding(
            f"constant/{name}",
            f"The reward {name!r} never varies",
            f"It has given {score:g} to every completion in {stats.count:,} "
            f"step{'s' if stats.count > 1 else ''}, so it teaches nothing.",
            "Check that the prompt asks for what it looks for, and try it with `covey score`. "
            "If it is not needed, set its weight in rewards to 0.",
        )


def _reward_name(reward: RewardSettings) -> str:
    """A reward's name in the metrics, from `file.py:name` or a stored `<function name>`."""
    name = getattr(reward.name, "__name__", str(reward.name))
    return reward.label or name.rpartition(":")[2].removeprefix("<function ").strip("<>")


def _reward_fails(stats: StageStats) -> Iterator[Finding]:
    """A reward or the environment often raises or times out, or most episodes are unscored."""
    recent, settings = stats.recent, stats.stage.settings
    episodes, known = stats.groups * settings.rollout.group_size, 0.0
    keys = dict.fromkeys(key for line in recent.lines for key in line if key.endswith("/failures"))
    for part in (key.removesuffix("/failures") for key in keys):
        raised, late = recent.total(f"{part}/failures"), recent.total(f"{part}/timeouts")
        known += raised + late
        if not episodes or raised + late < _OFTEN * episodes:
            continue
        if part.startswith("rewards/"):
            subject = f"The reward {part.removeprefix('rewards/')!r}"
            limit = f"reward_timeout ({settings.reward_timeout:g} s) or the reward's own timeout"
            advice = (
                "If the replies are not at fault, fix the error that was shown, or set the "
                'reward\'s on_error to "skip". A number there sets the score of a failure'
            )
        elif part == "env":
            subject, limit = "The environment", f"env_timeout ({settings.env_timeout:g} s)"
            if settings.agent:
                subject, limit = "The agent", f"agent.timeout ({settings.agent.timeout:g} s)"
            advice = (
                "If the replies are not at fault, fix the error that was shown, or add "
                '{ name = "env", on_error = "skip" } to rewards'
            )
        else:
            continue
        yield Finding(
            f"fails/{part}",
            f"{subject} often fails",
            f"Of {episodes:,} episodes in {recent}, it failed for {raised:,.0f} and ran out of "
            f"time for {late:,.0f}.",
            f"Raise {limit}." if late > raised else f"{advice}.",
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


def _entropy_collapses(stats: StageStats) -> Iterator[Finding]:
    """Entropy has fallen while the reward is still low, so wrong answers are locked in."""
    early, recent, settings = stats.early, stats.recent, stats.stage.settings
    start, now = early.mean("entropy"), recent.mean("entropy")
    mixed, reward = recent.mean("groups/mixed"), recent.mean("reward")
    if start is None or now is None or mixed is None or reward is None:
        return
    full_marks = (
        sum(max(each.weight, 0) for each in settings.rewards if each.name not in _PENALTIES) or 1
    )
    if now * _ENTROPY_DROP < start and mixed <= _OFTEN and reward < _LEARNT_REWARD * full_marks:
        yield Finding(
            "entropy",
            "Entropy has collapsed: the model no longer tries anything new",
            f"It fell from {start:.3g} in {early} to {now:.3g} in {recent}. The reward is "
            f"{reward:.3f}, and only {mixed:.0%} of the groups have rewards that differ.",
            f"Go back to an earlier checkpoint with start_from, and lower optimizer.lr "
            f"({stats.lr:.2g}) or raise algorithm.kl "
            f"({stats.stage.algorithm.get('kl', 0):g}).",
        )


def _gap_grows(stats: StageStats) -> Iterator[Finding]:
    """The sampler's log-probabilities are far from the learner's, or are drifting away."""
    early, recent, settings = stats.early, stats.recent, stats.stage.settings
    start, now = early.mean("gap/abs_mean"), recent.mean("gap/abs_mean") or 0
    grew = start is not None and now >= max(_GAP_GROWTH * start, _NOTABLE_GAP)
    if not grew and now < _WIDE_GAP:
        return
    fixes = []
    if staleness := settings.rollout.max_staleness:
        fixes.append(f"lower rollout.max_staleness ({staleness})")
    if stats.stage.engine.get("sampler_precision") == "int8":
        fixes.append('set sampler.precision = "same"')
    if not capabilities(settings.sampler).shares_learner_model:
        fixes.append(f"check that {settings.sampler.backend} samples from the same model")
    elif stats.stage.engine.get("dtype") == "bfloat16":
        fixes.append('set dtype = "float32"')
    yield Finding(
        "gap",
        "The sampler is drifting from the learner"
        if grew
        else "The sampler is far from the learner",
        f"In {recent}, their log-probabilities of a token differed by {now:.3g} on average"
        + (f", up from {start:.3g} in {early}." if grew else "."),
        ", or ".join([f"Lower optimizer.lr ({stats.lr:.2g})", *fixes]) + ".",
    )


def _weights_are_clipped(stats: StageStats) -> Iterator[Finding]:
    """Most tokens' importance weights are clipped or dropped."""
    recent, algorithm = stats.recent, stats.stage.algorithm
    for key in ("weight", "mismatch"):
        clipped, dropped = (recent.mean(f"{key}/{how}") or 0 for how in ("clipped", "dropped"))
        if clipped + dropped <= _MOST:
            continue
        fix = f"Widen algorithm.{key}.low and .high, or choose a rule per token"
        if key == "weight":
            fix += f", or lower optimizer.lr ({stats.lr:.2g})"
            reuse = [name for name in ("epochs", "minibatches") if algorithm.get(name, 1) > 1]
            fix += "".join(f" or algorithm.{name} ({algorithm[name]})" for name in reuse)
        yield Finding(
            f"clipped/{key}",
            "Most tokens' weights are clipped",
            f"In {recent}, algorithm.{key} clamped {clipped:.0%} of the tokens that had an "
            f"advantage, and dropped {dropped:.0%}.",
            f"{fix}.",
        )


def _evaluation_falls(stats: StageStats) -> Iterator[Finding]:
    """Held-out reward falls while training reward rises, each by more than its noise."""
    if not stats.evaluations or stats.evaluations[-1].get("reward") is None:
        return
    last = stats.evaluations[-1]
    earlier = [stats.evaluations[0], *stats.evaluations[-_MAX_EVALUATIONS:]]
    alike = [e for e in earlier if e.get("data") == last.get("data") and e["reward"] is not None]
    best = max(alike, key=lambda evaluation: evaluation["reward"])
    if best["reward"] - last["reward"] <= math.hypot(_margin(best), _margin(last)):
        return
    then, now = stats.rewards_up_to(best["step"]), stats.rewards_up_to(last["step"])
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
            f"data.train or raise algorithm.kl ({stats.stage.algorithm.get('kl', 0):g}), and go "
            "back with start_from = RUN@best.",
        )


def _margin(evaluation: Mapping[str, Any]) -> float:
    """Half the width of an evaluation's 95% interval."""
    low, high = evaluation.get("interval") or (0, math.inf)
    return float(high - low) / 2


def refine_too_hard(finding: Finding, replies: Sequence[WrongReply]) -> Finding:
    """Replace a `too_hard` finding if the replies show that the reward cannot read the answers."""
    known = [(text, gold) for text, gold in replies if gold]
    if finding.key != "too_hard" or not known:
        return finding
    right = [(text, gold) for text, gold in known if _ends_with(text, gold)]
    if len(right) >= max(_SOME * len(known), _MIN_REPLIES):
        text, gold = right[0]
        sign = (
            f"Yet {len(right)} of {len(known)} completions that were marked wrong end with the "
            f'gold answer, such as "{one_line(text, 80)}" for "{one_line(gold, 40)}".'
        )
    elif (blank := sum(_lacks_number(*reply) for reply in known)) >= _NEARLY_ALL * len(known):
        sign = f"The gold answers are numbers, but {blank} of {len(known)} completions hold none."
    else:
        return finding
    return Finding(
        "unread",
        "The reward cannot read the model's answers",
        f"{finding.evidence} {sign}",
        "Ask for the form that the reward expects, in data.system or the prompt, or name a more "
        "lenient one in rewards, such as number or math. Try it with `covey score`.",
    )


def _ends_with(text: str, gold: str) -> bool:
    """Whether a reply's last number or last line holds the gold answer."""
    if _is_number(gold):
        return final_number(text) == final_number(gold)
    last_line = text.strip().rpartition("\n")[2]
    # "A" is an option's letter, and "a" only a word.
    flags = re.IGNORECASE if len(gold.strip()) > 1 else re.NOFLAG
    return bool(re.search(rf"(?<!\w){re.escape(gold.strip())}(?!\w)", last_line, flags))


def _lacks_number(text: str, gold: str) -> bool:
    return _is_number(gold) and not any(map(str.isdigit, text))


def _is_number(gold: str) -> bool:
    return final_number(gold) is not None and not any(map(str.isalpha, gold))
