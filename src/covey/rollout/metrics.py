"""A step's metrics about its episodes: rewards, lengths, entropy, turns and failures."""

import statistics
from collections.abc import Iterable, Sequence

from covey.envs.calls import TIMED_OUT
from covey.rewards.failures import count_failures
from covey.types import Group, Metrics


def rollout_metrics(groups: Sequence[Group], reward_names: Iterable[str]) -> Metrics:
    """Reward, length and entropy metrics of the sampled episodes, without reference responses."""
    episodes = [episode for group in groups for episode in group.episodes if not episode.injected]
    replied = [episode for episode in episodes if any(episode.mask)]
    lengths = [sum(episode.mask) for episode in replied]
    metrics: Metrics = {
        "reward": mean(episode.reward for episode in episodes),
        "reward_std": _std(episode.reward for episode in episodes),
    }
    for name in reward_names:
        scores = [episode.rewards.get(name) for episode in episodes]
        metrics |= {f"rewards/{name}/mean": mean(scores), f"rewards/{name}/std": _std(scores)}
    entropies = [episode.entropy for episode in episodes if episode.entropy is not None]
    entropy = sum(float(each.sum()) for each in entropies)
    return metrics | {
        "unscored": sum(episode.reward is None for episode in episodes),
        "truncated": mean(episode.finish == "length" for episode in replied),
        "entropy": entropy / sum(map(len, entropies)) if entropies else None,
        "length/mean": mean(lengths),
        "length/max": max(lengths, default=None),
        "tokens/sampled": sum(sum(episode.mask) for episode in episodes),
    }


def turn_metrics(groups: Sequence[Group]) -> Metrics:
    """An environment's turn and failure metrics. Only the failures count reference responses."""
    episodes = [episode for group in groups for episode in group.episodes]
    played = [episode.turns for episode in episodes if not (episode.injected or episode.failure)]
    kinds = [episode.failure.partition(": ")[0] for episode in episodes if episode.failure]
    timeouts = sum(kind.endswith(TIMED_OUT) for kind in kinds)
    return {
        "turns/mean": mean(map(len, played)),
        "turns/max": max(map(len, played), default=None),
        "turns/truncated": mean(turn.finish == "length" for turns in played for turn in turns),
        "env/unfinished": mean(not turns[-1].done for turns in played),
        "env/failures": len(kinds) - timeouts,
        "env/timeouts": timeouts,
    }


def failure_metrics(groups: Sequence[Group], reward_names: Iterable[str]) -> Metrics:
    """Counts of failed episodes, reference responses included."""
    episodes = [episode for group in groups for episode in group.episodes]
    metrics: Metrics = {"failed": sum(episode.failed for episode in episodes)}
    for name in reward_names:
        raised, late = count_failures(episodes, name)
        metrics |= {f"rewards/{name}/failures": raised, f"rewards/{name}/timeouts": late}
    return metrics


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _std(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None
