"""What `covey check` prints."""

from collections.abc import Iterator

from rich.text import Text

from covey.display import terminal
from covey.display.results import finding_lines
from covey.display.terminal import clipped, duration, figure, labelled, visible
from covey.rollout.metrics import mean
from covey.watch.trial import Checkup, Trial

_LONGEST = 800
"""Characters of one piece of the episode."""


def print_checkup(checkup: Checkup) -> None:
    console = terminal.console(stderr=False)
    for line in _lines(checkup):
        console.print(line)


def _lines(checkup: Checkup) -> Iterator[Text]:
    width = max(map(len, [*checkup.summary, "references"])) + 2
    yield from (labelled(name.ljust(width), text) for name, text in checkup.summary.items())
    staged = len(checkup.trials) > 1
    for number, trial in enumerate(checkup.trials, 1):
        yield Text(f"\nTrial step of stage {number}" if staged else "\nTrial step", "bold")
        yield from (labelled(name.ljust(width), text) for name, text in _facts(trial))
        yield Text("\nOne episode" if trial.episode else "\nNo episode has a token.", "bold")
        for trained, tokens, text in trial.episode:
            label = f"{'trained' if trained else 'given':<8}{tokens:,}".ljust(width - 1)
            shown = visible(clipped(text, _LONGEST)).replace("\n", "\\n")
            yield Text.assemble((f"{label} ", "dim"), (shown, "bold green" if trained else ""))
    yield Text("\nEstimate", "bold")
    yield from (labelled(name.ljust(width), text) for name, text in _estimate(checkup))

    found = [("", checkup.refusal)] if checkup.refusal else []
    for number, trial in enumerate(checkup.trials, 1):
        # Earlier stages are there to change what the model can do.
        where = f"Stage {number}{', before the earlier ones have trained' * (number > 1)}: "
        found += [(where * staged, finding) for finding in trial.findings()]
    yield Text("\nDiagnosis", "bold")
    for where, finding in found:
        yield from finding_lines(finding, where)
    if not found:
        yield Text("No known problem.", "green")


def _facts(trial: Trial) -> Iterator[tuple[str, str]]:
    metrics, groups = trial.metrics, len(trial.groups)
    if episodes := [group.episodes[0] for group in trial.references]:
        means = (
            f"{name} {figure(mean(episode.rewards.get(name) for episode in episodes))}"
            for name in dict.fromkeys(name for episode in episodes for name in episode.rewards)
        )
        failures = terminal.shortfall(sum(episode.failed for episode in episodes), 0)
        yield "references", f"{len(episodes)} graded: {', '.join(means)}{failures}"
    if (length := metrics.get("length/mean")) is not None:
        each = f"{length:.0f} tokens a completion, {metrics['truncated']:.0%} cut off"
        yield "sampled", f"{groups} group{'s' * (groups > 1)}, {each}"
    if metrics.get("groups/mixed") is not None:
        kinds = (
            f"{metrics[f'groups/{kind}']:.0%} {kind.replace('_', ' ')}"
            for kind in ("mixed", "all_right", "all_wrong")
        )
        yield "reward", f"{figure(metrics['reward'])}; groups: {', '.join(kinds)}"
    if failed := metrics.get("failed"):
        yield "failed", f"{failed:,} of {sum(len(g.episodes) for g in trial.groups):,} episodes"
    names = {"grad_norm": "gradient norm", "gap/abs_mean": "gap", "teacher_kl": "KL to the teacher"}
    figures = [f"{n} {metrics[k]:.3g}" for k, n in names.items() if metrics.get(k) is not None]
    yield "update", ", ".join([f"{metrics['tokens/trained']:,} tokens trained", *figures])


def _estimate(checkup: Checkup) -> Iterator[tuple[str, str]]:
    trials = checkup.trials
    steps = " and ".join(f"{t.steps:,} of {t.step_seconds:.1f} s" for t in trials)
    evaluating = sum(trial.evaluation_seconds or 0 for trial in trials)
    total = evaluating + sum(trial.steps * trial.step_seconds for trial in trials)
    text = f"about {duration(total)} in all; steps: {steps}"
    yield "time", text + (f"; evaluations: {duration(evaluating)}" if evaluating else "")
    if any(len(trial.groups) < trial.prompts for trial in trials):
        yield "", "Scaled up from fewer groups, so a real step may be faster."
    if any(trial.setup.algorithm["dynamic_sampling"] for trial in trials):
        yield "", "Dynamic sampling adds the time to replace flat groups."
    if any(trial.held_out and trial.evaluation_seconds is None for trial in trials):
        yield "", "The evaluations of an sft stage are not counted."
    peaks = " and ".join(f"{_size(size)} of {kind}" for kind, size in checkup.peak_memory.items())
    yield "memory", f"this process took {peaks} at most"
    if checkup.budget:
        yield "", f"Larger batches are cut to fit {_size(checkup.budget)} beyond the weights."


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
