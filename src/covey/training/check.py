"""Try a setup with the parts that training uses: one small step of each stage, and no run."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

import psutil
import torch

from covey.backends.spec import Backend
from covey.config.settings import Settings
from covey.contracts import Progress
from covey.errors import InputError
from covey.monitor import trackers
from covey.monitor.symptoms import Finding, StageInfo
from covey.monitor.trial import CheckResult, Trial
from covey.run import RunFolder, lock, resuming
from covey.run.record import RunRecord
from covey.run.start_from import StartFrom
from covey.training import common
from covey.training.batch import Batch, Stopwatch
from covey.training.build import set_up, start_backend, summary
from covey.training.plan import Plan, PlannedStage
from covey.types import Group

_REFERENCES = 32
_MOST_GROUPS_ON_CPU, _MOST_GROUPS = 8, 32
_SECONDS_OF_SAMPLING = 25


def check(settings: Settings, progress: Progress) -> CheckResult:
    trackers.require(settings.log.trackers)
    with set_up(settings, progress) as setup:
        planned, job, record = setup.planned, setup.job, setup.record
        origin = StartFrom.find(record) if settings.start_from else None
        refusal = _refusal(setup.folder, record)
        progress.working("loading the model")
        backend = start_backend(settings, planned, job)
        if origin:
            backend.learner.load(origin.checkpoint.path)
        trials, done = [], 0
        for each in planned.stages:
            trials.append(_try_stage(planned, each, done, backend, job, progress))
            done = each.stage.last_step
        lines = summary(settings, planned, backend)
        return CheckResult(lines, trials, _peak_memory(), backend.facts.get("memory"), refusal)


def _try_stage(
    planned: Plan,
    own: PlannedStage,
    done: int,
    backend: Backend,
    job: common.Job,
    progress: Progress,
) -> Trial:
    stage, sampler, learner = own.stage, backend.sampler, backend.learner
    progress.working("grading the reference responses")
    references = _graded_references(own, job)
    # Without resampling, the groups show how many are flat, and the trial's time has a bound.
    once = stage.algorithm.model_copy(update={"dynamic_sampling": False})
    # A reward that always fails is a finding here, shown with a reply that it fails on.
    unguarded = replace(stage.collector, guard=None)

    def collect(prompts: int) -> Batch:
        batch = Batch(done + 1, Stopwatch(progress))
        trial = replace(stage, prompts=prompts, algorithm=once, collector=unguarded)
        trial.collect(batch, sampler, done, job.wait)
        return batch

    sampler.load(learner.weights(done))
    if backend.facts.get("device") == "cpu" and stage.algorithm.samples:
        batch = _within(_SECONDS_OF_SAMPLING / len(planned.stages), collect, stage.prompts)
    else:  # An accelerator samples many groups in the time of one.
        batch = collect(min(stage.prompts, _MOST_GROUPS))
    stage.learn(batch, learner, job.wait)
    with batch.timing("sync"):
        sampler.load(learner.weights(done + 1))
    metrics = batch.line()
    rollout = own.settings.rollout.model_copy(update={"prompts": len(batch.sampled)})
    tried = own.settings.model_copy(update={"rollout": rollout})
    decode = partial(planned.source.tokenizer.decode, skip_special_tokens=False)
    return Trial(
        StageInfo(done + 1, tried, stage.algorithm.model_dump(mode="json"), backend.facts),
        references,
        batch.sampled,
        metrics,
        _pieces(batch.sampled, decode),
        stage.last_step - done,
        stage.prompts,
        _held_out_completions(own, done),
    )


def _within(seconds: float, collect: Callable[[int], Batch], prompts: int) -> Batch:
    """As many groups as the time allows, going by the first."""
    first = collect(1)
    fit = int(seconds / first.timing.metrics()["time/step"])
    count = min(prompts, _MOST_GROUPS_ON_CPU, fit)
    return collect(count) if count > 1 else first


def _graded_references(own: PlannedStage, job: common.Job) -> list[Group]:
    collector = own.stage.collector
    if not (own.stage.algorithm.samples and any(collector.grader.weights.values())):
        return []  # The stage never grades these rows, so they need not suit its rewards.
    answered = [example for example in own.examples if example.response]
    examples = answered[:: max(len(answered) // _REFERENCES, 1)][:_REFERENCES]
    groups = [Group(e, [job.wait(collector.generator.reference(e, 0))]) for e in examples]
    try:
        if groups:
            job.wait(collector.grader.grade(groups, steps=collector.steps))
    except InputError as error:  # Training may never grade these, so the trial step decides.
        logging.getLogger("covey").warning("On the reference responses: %s", error)
    return groups


def _pieces(groups: list[Group], decode: Callable[[list[int]], str]) -> list[tuple[bool, int, str]]:
    """Of the episode that the step pushed hardest towards."""
    episodes = [episode for group in groups for episode in group.episodes if any(episode.mask)]
    if not episodes:
        return []
    best = max(episodes, key=lambda e: (e.advantage is not None, not e.injected, e.advantage or 0))
    runs = groupby(zip(best.tokens, best.mask, strict=True), key=lambda pair: bool(pair[1]))
    pieces = [(trained, [token for token, _ in run]) for trained, run in runs]
    return [(trained, len(tokens), decode(tokens)) for trained, tokens in pieces]


def _held_out_completions(own: PlannedStage, done: int) -> int:
    if own.evaluator is None:
        return 0
    settings, last = own.settings.eval, own.stage.last_step
    between = (last - 1) // settings.every - done // settings.every if settings.every else 0
    evaluations = (settings.at_start and not done) + between + 1
    return evaluations * len(own.evaluator.examples) * settings.samples


def _refusal(folder: RunFolder, record: RunRecord) -> Finding | None:
    try:
        lock.check_writable(folder.path)
        resuming.compare(folder, record)
    except InputError as error:
        why = str(error).removeprefix("out: ")
        return Finding("out", "Training would refuse its folder", why, "Set out to a new folder.")
    return None


def _peak_memory() -> dict[str, int]:
    if sys.platform == "win32":
        peaks = {"main memory": psutil.Process().memory_info().peak_wset}
    else:
        from resource import RUSAGE_SELF, getrusage

        unit = 1 if sys.platform == "darwin" else 1024
        peaks = {"main memory": getrusage(RUSAGE_SELF).ru_maxrss * unit}
    if torch.cuda.is_initialized():
        peaks["GPU memory"] = torch.cuda.max_memory_allocated()
    return peaks
