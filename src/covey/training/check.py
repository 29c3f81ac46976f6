"""`covey check`: try one small step of each stage with the loop's functions.

Nothing is written to the run folder.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import psutil
import torch

from covey.backends.spec import Backend
from covey.contracts import Progress
from covey.errors import InputError
from covey.monitor.symptoms import Finding, StageInfo
from covey.monitor.trial import CheckResult, Segment, Trial
from covey.rewards.grader import release_environments
from covey.run import RunFolder, resuming
from covey.run.folder import check_writable
from covey.run.record import RunRecord
from covey.run.start_from import StartFrom
from covey.runtime.event_loop import BlockingLoop
from covey.training.batch import Batch, Timer
from covey.training.build import PreparedRun, start_backend, summary
from covey.training.loop import learn, sample_batch, step_metrics, sync_weights
from covey.training.plan import Stage
from covey.types import Episode, Group

_REFERENCES = 32
_MOST_GROUPS_ON_CPU, _MOST_GROUPS = 8, 32
_SECONDS_OF_SAMPLING = 25

_Decode = Callable[[list[int]], str]


def check(run: PreparedRun, progress: Progress) -> CheckResult:
    """Load the model, try every stage, and return what was found."""
    origin = StartFrom.find(run.record) if run.settings.start_from else None
    refusal = _folder_refusal(run.folder, run.record)
    progress.working("loading the model")
    backend = start_backend(run.settings, run.plan, run.job)
    if origin:
        backend.learner.load(origin.checkpoint.path)
    trials = [_try_stage(run, stage, backend, progress) for stage in run.plan.stages]
    lines = summary(run.settings, run.plan, backend)
    return CheckResult(lines, trials, _peak_memory(), backend.facts.get("memory"), refusal)


def _try_stage(run: PreparedRun, stage: Stage, backend: Backend, progress: Progress) -> Trial:
    """Run the stage's first step on a few prompts, up to and including the weight sync."""
    sampler, learner, wait, step = backend.sampler, backend.learner, run.job.wait, stage.first_step
    progress.working("grading the reference responses")
    references = _graded_references(stage, wait)
    # Without resampling, the groups show how many are flat, and the trial's time has a bound.
    once = stage.algorithm.model_copy(update={"dynamic_sampling": False})
    # A reward that always fails is a finding here, shown with a reply that it fails on.
    unguarded = replace(stage.rollout, guard=None)

    def sample(prompts: int) -> Batch:
        smaller = replace(stage, prompts=prompts, algorithm=once, rollout=unguarded)
        return sample_batch(smaller, step, step - 1, Timer(progress), sampler, wait)

    sampler.load(learner.weights(step - 1))
    if backend.facts.get("device") == "cpu" and stage.algorithm.samples:
        batch = _sample_within(_SECONDS_OF_SAMPLING / len(run.plan.stages), sample, stage.prompts)
    else:  # An accelerator samples many groups in the time of one.
        batch = sample(min(stage.prompts, _MOST_GROUPS))
    stats = learn(batch, stage, learner, wait)
    with batch.timer("sync"):
        sync_weights(learner, sampler, stage, step)
    metrics = step_metrics(batch, stage, stats)

    rollout = stage.settings.rollout.model_copy(update={"prompts": len(batch.sampled)})
    tried = stage.settings.model_copy(update={"rollout": rollout})
    decode = partial(run.plan.source.tokenizer.decode, skip_special_tokens=False)
    return Trial(
        StageInfo(step, tried, stage.algorithm.model_dump(mode="json"), backend.facts),
        references,
        batch.sampled,
        metrics,
        _best_episode(batch.sampled, decode),
        stage.last_step - step + 1,
        stage.prompts,
        _held_out_completions(stage),
    )


def _sample_within(seconds: float, sample: Callable[[int], Batch], prompts: int) -> Batch:
    """Sample as many groups as fit in `seconds`, going by the time that one group takes."""
    first = sample(1)
    fit = int(seconds / first.timer.metrics()["time/step"])
    count = min(prompts, _MOST_GROUPS_ON_CPU, fit)
    return sample(count) if count > 1 else first


def _graded_references(stage: Stage, wait: BlockingLoop) -> list[Group]:
    """Grade some of the data's reference responses, which a sound reward should favour."""
    spec = stage.rollout
    if not (stage.algorithm.samples and any(spec.grader.weights.values())):
        return []  # The stage never grades these rows, so they need not suit its rewards.
    answered = [example for example in stage.examples if example.response]
    examples = answered[:: max(len(answered) // _REFERENCES, 1)][:_REFERENCES]
    groups = [Group(e, [wait(spec.generator.reference(e, 0))]) for e in examples]
    if spec.generator.agent and spec.references == "never":
        # The agent asked for more replies than the row has, which says nothing of its reward.
        groups = [group for group in groups if not group.episodes[0].unfinished]
    try:
        if groups:
            wait(spec.grader.grade(groups, steps=spec.steps))
    except InputError as error:  # Training may never grade these, so the trial step decides.
        logging.getLogger("covey").warning("On the reference responses: %s", error)
    release_environments(groups)
    return groups


def _best_episode(groups: list[Group], decode: _Decode) -> list[list[Segment]]:
    """The segments of each branch of the episode with the highest advantage."""
    episodes = [episode for group in groups for episode in group.episodes if any(episode.mask)]
    if not episodes:
        return []
    best = max(episodes, key=lambda e: (e.advantage is not None, not e.injected, e.advantage or 0))
    return [list(_segments(best, branch, decode)) for branch in best.branches]


def _segments(episode: Episode, branch: slice, decode: _Decode) -> Iterator[Segment]:
    """A branch's runs of trained and of given tokens. An image is a run, shown as a short note."""
    images = {at: span for span in episode.images for at in range(span.start, span.end)}
    positions = range(branch.start, branch.stop)
    for (trained, span), run in groupby(positions, lambda at: (episode.mask[at], images.get(at))):
        ids = [episode.tokens[at] for at in run]
        yield Segment(bool(trained), len(ids), repr(span.image) if span else decode(ids))


def _held_out_completions(stage: Stage) -> int:
    """How many completions all the stage's evaluations will sample."""
    if stage.evaluator is None:
        return 0
    steps = range(0 if stage.first_step == 1 else stage.first_step, stage.last_step + 1)
    return sum(map(stage.evaluates, steps)) * stage.evaluator.completions(stage.teachers)


def _folder_refusal(folder: RunFolder, record: RunRecord) -> Finding | None:
    """The reason why training would refuse the run folder, if there is one."""
    try:
        check_writable(folder.path)
        resuming.compare(folder, record)
    except InputError as error:
        why = str(error).removeprefix("out: ")
        return Finding("out", "Training would refuse its folder", why, "Set out to a new folder.")
    return None


def _peak_memory() -> dict[str, int]:
    """The most bytes that this process has used, by kind of memory."""
    if sys.platform == "win32":
        peaks = {"main memory": psutil.Process().memory_info().peak_wset}
    else:
        from resource import RUSAGE_SELF, getrusage

        unit = 1 if sys.platform == "darwin" else 1024
        peaks = {"main memory": getrusage(RUSAGE_SELF).ru_maxrss * unit}
    if torch.cuda.is_initialized():
        peaks["GPU memory"] = torch.cuda.max_memory_allocated()
    return peaks
