"""Stop a run whose reward or environment is broken, as opposed to failing on some replies."""

from collections.abc import Sequence

from covey.errors import InputError
from covey.rewards import Grader
from covey.rewards.scores import ENV, advice, count_failures
from covey.types import Episode, Group

_MOST_STEPS = 10


class FailureGuard:
    """Watches one stage for a reward or environment that fails for every episode of a step.

    That stops the stage's first step, unless the reward or environment is known to work. Later the
    policy or a passing outage is the likelier cause, so it takes several such steps in a row.
    """

    def __init__(self, grader: Grader, first_step: int) -> None:
        self._grader = grader
        self._first_step = first_step
        self._failing_since: dict[str, int] = {}

    def check(self, groups: Sequence[Group], step: int) -> None:
        """`groups` are all of the step's so far."""
        episodes = [episode for group in groups for episode in group.episodes]
        for name, (message, broken) in self._total_failures(episodes).items():
            if broken and step == self._first_step and name not in self._grader.has_worked:
                raise InputError(f"{message}\n{advice(name)}")
            if step - self._failing_since.setdefault(name, step) + 1 >= _MOST_STEPS:
                raise InputError(
                    f"{message}\nIt has failed for every episode of {_MOST_STEPS} steps in a row. "
                    "Mend it, then resume."
                )

    def _total_failures(self, episodes: Sequence[Episode]) -> dict[str, tuple[str, bool]]:
        """For each name that never succeeded: a message, and whether more time would not help."""
        grader, found = self._grader, {}
        if graded := [episode for episode in episodes if not episode.failure]:
            for name in grader.weights:
                raised, late = count_failures(graded, name)
                if raised + late == len(graded):
                    found[name] = grader.total_failure(name), raised > 0
        elif episodes:
            found[ENV] = _environment_failure(episodes), True
        for name in self._failing_since.keys() - found.keys():
            del self._failing_since[name]
        return {name: found[name] for name in found if not grader.has_error_score(name)}


def require_replies(groups: Sequence[Group], step: int) -> None:
    """Refuse a first evaluation in which the environment never let the policy reply."""
    episodes = [episode for group in groups for episode in group.episodes]
    if step == 0 and episodes and all(e.failure and not any(e.mask) for e in episodes):
        raise InputError(_environment_failure(episodes))


def _environment_failure(episodes: Sequence[Episode]) -> str:
    return (
        f"The environment failed in every episode ({len(episodes):,} of them). The first: "
        f"{episodes[0].failure}"
    )
