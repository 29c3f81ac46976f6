"""`covey check`: print each rank's memory, then try a step and print what that shows."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from covey.cli import inputs, stderr
from covey.cli.results import finding_lines, print_lines
from covey.cli.stderr import TEACHER_KL
from covey.errors import InputError
from covey.maths import mean
from covey.monitor import trackers
from covey.monitor.trial import CheckResult, Segment, Trial
from covey.run import logs
from covey.runtime import terminal
from covey.runtime.terminal import clipped, duration, figure, gibibytes, labelled, visible

if TYPE_CHECKING:
    from covey.training.forecast import Forecast

_LONGEST_SEGMENT = 800
"""The most characters to show of one segment of an episode."""


def check_setup(
    arguments: Sequence[str], gpu_memory: int | None, as_json: bool, console: Console
) -> None:
    """Run `covey check`. With `gpu_memory`, in bytes, it stops after the forecast."""
    settings = inputs.for_training(arguments)
    trackers.require(settings.log.trackers)
    stdout, result = sys.stdout, None
    # What a reward function prints must not get between the reader and the result.
    with redirect_stdout(sys.stderr), ExitStack() as resources:
        with stderr.display(console) as progress:
            from covey.training import build, check, forecast

            run = resources.enter_context(build.prepare_run(settings, progress))
            memory = forecast.forecast(build.backend_spec(settings, run.plan), gpu_memory)
        if memory and not as_json:
            with redirect_stdout(stdout):
                print_lines(_forecast_lines(memory))
        if not (memory and memory.why_no_trial):
            with stderr.display(console) as progress:
                result = check.check(run, progress)
    if as_json:
        parts = {"forecast": memory, "trial": result}
        figures = {name: part.figures() if part else None for name, part in parts.items()}
        print(logs.encode([figures]).decode(), end="")
    elif result:
        print_lines(_check_lines(result))
    if memory and memory.plan.refusal and not result:
        raise InputError(memory.plan.refusal)


def _forecast_lines(forecast: Forecast) -> Iterator[Text]:
    plan, need = forecast.plan, forecast.plan.memory
    working = "gathered" if plan.layout.uses_fsdp else "casts"
    rows = [
        ("weights", need.weights, ""),
        ("gradients", need.gradients, ""),
        ("optimizer", need.optimizer, ""),
        ("reference", need.reference, ""),
        (working, need.working, ""),
        ("sampling", need.sampling, "a whole copy" if plan.layout.splits_model else ""),
        ("activations", need.activations, f"for an episode of {forecast.tokens:,} tokens"),
        ("total", need.total, f"{need.total / forecast.device_memory:.0%} of the device"),
    ]
    yield Text("Memory of each rank, estimated from the model's config", "bold")
    dtype = str(forecast.dtype).removeprefix("torch.")
    yield labelled("layout".ljust(13), f"{plan.layout.describe()}; {dtype}")
    yield labelled("device".ljust(13), forecast.device)
    unit, scale = ("GiB", 2**30) if need.total >= 2**30 else ("MiB", 2**20)
    width = len(f"{need.total / scale:,.2f}")
    for name, size, note in rows:
        if size:
            yield labelled(name.ljust(13), f"{size / scale:{width},.2f} {unit}  {note}".rstrip())
    if plan.warning:
        yield Text(plan.warning, "yellow")
    yield Text()
    if forecast.why_no_trial and not plan.refusal:
        yield Text(f"No step was tried: {forecast.why_no_trial}.")


def _check_lines(result: CheckResult) -> Iterator[Text]:
    width = max(map(len, [*result.summary, "references"])) + 2
    yield from (labelled(name.ljust(width), text) for name, text in result.summary.items())
    staged = len(result.trials) > 1
    for number, trial in enumerate(result.trials, 1):
        yield Text(f"\nTrial step of stage {number}" if staged else "\nTrial step", "bold")
        yield from (labelled(name.ljust(width), text) for name, text in _trial_facts(trial))
        yield from _episode_lines(trial.branches, width)
    yield Text("\nEstimate", "bold")
    yield from (labelled(name.ljust(width), text) for name, text in _estimate(result))

    found = [("", result.refusal)] if result.refusal else []
    for number, trial in enumerate(result.trials, 1):
        # Earlier stages are there to change what the model can do.
        caveat = ", before the earlier ones have trained" if number > 1 else ""
        where = f"Stage {number}{caveat}: " if staged else ""
        found += [(where, finding) for finding in trial.findings()]
    yield Text("\nDiagnosis", "bold")
    for where, finding in found:
        yield from finding_lines(finding, where)
    if not found:
        yield Text("No known problem.", "green")


def _episode_lines(branches: Sequence[Sequence[Segment]], width: int) -> Iterator[Text]:
    """One episode's tokens as text, branch by branch. `width` is that of the labels."""
    if not branches:
        yield Text("\nNo episode has a token.", "bold")
    for number, segments in enumerate(branches, 1):
        which = f", branch {number} of {len(branches)}" if len(branches) > 1 else ""
        yield Text(f"\nOne episode{which}", "bold")
        for trained, tokens, text in segments:
            label = f"{'trained' if trained else 'given':<8}{tokens:,}".ljust(width - 1)
            shown = visible(clipped(text, _LONGEST_SEGMENT)).replace("\n", "\\n")
            yield Text.assemble((f"{label} ", "dim"), (shown, "bold green" if trained else ""))


def _trial_facts(trial: Trial) -> Iterator[tuple[str, str]]:
    """The label and text of each line about a trial step."""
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
        yield "sampled", f"{groups} group{'s' if groups > 1 else ''}, {each}"
    if metrics.get("groups/mixed") is not None:
        kinds = (
            f"{metrics[f'groups/{kind}']:.0%} {kind.replace('_', ' ')}"
            for kind in ("mixed", "all_right", "all_wrong")
        )
        yield "reward", f"{figure(metrics['reward'])}; groups: {', '.join(kinds)}"
    if failed := metrics.get("failed"):
        yield "failed", f"{failed:,} of {sum(len(g.episodes) for g in trial.groups):,} episodes"
    names = {"grad_norm": "gradient norm", "gap/abs_mean": "gap", "teacher_kl": TEACHER_KL}
    figures = [f"{n} {metrics[k]:.3g}" for k, n in names.items() if metrics.get(k) is not None]
    yield "update", ", ".join([f"{metrics['tokens/trained']:,} tokens trained", *figures])


def _estimate(result: CheckResult) -> Iterator[tuple[str, str]]:
    """The label and text of each line about the time and memory that the run would take."""
    trials = result.trials
    steps = " and ".join(f"{t.steps:,} of {t.step_seconds:.1f} s" for t in trials)
    evaluating = sum(trial.evaluation_seconds or 0 for trial in trials)
    total = evaluating + sum(trial.steps * trial.step_seconds for trial in trials)
    text = f"about {duration(total)} in all; steps: {steps}"
    yield "time", text + (f"; evaluations: {duration(evaluating)}" if evaluating else "")
    if any(len(trial.groups) < trial.prompts for trial in trials):
        yield "", "Scaled up from fewer groups, so a real step may be faster."
    if any(trial.stage.algorithm["dynamic_sampling"] for trial in trials):
        yield "", "Dynamic sampling adds the time to replace flat groups."
    if any(trial.held_out and trial.evaluation_seconds is None for trial in trials):
        yield "", "The evaluations of an sft stage are not counted."
    peaks = " and ".join(
        f"{gibibytes(size)} of {kind}" for kind, size in result.peak_memory.items()
    )
    yield "memory", f"this process took {peaks} at most"
    if result.budget:
        yield "", f"Larger batches are cut to fit {gibibytes(result.budget)} beyond the weights."
