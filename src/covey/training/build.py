"""Build the loop's parts from settings, and run it in a run folder."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from covey import backends, data
from covey.backends.spec import Backend, BackendSpec
from covey.config import stored
from covey.config.settings import Settings
from covey.contracts import Progress
from covey.errors import InputError
from covey.models.identity import Identity, labelled
from covey.models.source import ModelSource
from covey.monitor.live import RunMonitor
from covey.rewards.model import reward_model
from covey.rewards.registry import is_model
from covey.run import RunFolder, resuming
from covey.run.folder import Run
from covey.run.record import RunRecord, build_record
from covey.run.resuming import run_to_resume
from covey.run.user_code import code_identity, tracking_state
from covey.runtime import hub_commits, signals
from covey.runtime.event_loop import BlockingLoop
from covey.seeds import derive
from covey.training import common
from covey.training.checkpointer import Callback, Journal, Stateful
from covey.training.loop import Loop
from covey.training.plan import Plan, PlannedStage, plan, sampler_precision
from covey.training.teachers import teacher_source
from covey.types import Evaluation

# The start-up summary: what is about to run, in a few lines.


def summary(settings: Settings, plan: Plan, backend: Backend) -> dict[str, str]:
    pins = {
        name: plan.source.commits.get(name) for name in (plan.source.name, *plan.source.adapters)
    }
    models = [f"{name}@{commit[:7]}" if commit else name for name, commit in pins.items()]
    lines = {"model": " + ".join(models), **backend.summary}
    done = 0
    for number, each in enumerate(plan.stages, 1):
        prefix = f"stage {number} " if settings.stages else ""
        lines |= {prefix + key: text for key, text in _stage(each, done).items()}
        done = each.stage.last_step
    return lines | {"out": str(settings.out)}


def _stage(planned: PlannedStage, done: int) -> dict[str, str]:
    settings, stage, rollout = planned.settings, planned.stage, planned.settings.rollout
    rows = f"{data.describe(settings.data.train)}, {len(planned.examples):,} rows"
    if planned.evaluator:
        rows += f"; held out: {data.describe(settings.data.eval)}, "
        rows += f"{len(planned.evaluator.examples):,} rows"
    lines = {"data": rows}
    if shares := stage.feed.shares():
        lines["balance"] = "".join(f"\n  {line}" for line in shares)
    if weights := stage.collector.grader.weights:
        lines["rewards"] = " + ".join(n if w == 1 else f"{w:g} {n}" for n, w in weights.items())
    if teachers := stage.teachers.describe():
        lines["teachers"] = teachers
    batch = f"{stage.prompts} reference responses"
    if stage.algorithm.samples:
        batch = f"{stage.prompts} prompts × {rollout.group_size}, {rollout.max_tokens} tokens"
    steps = stage.last_step - done
    return lines | {
        "algorithm": f"{stage.algorithm.preset}, {steps} step{'s' * (steps > 1)} of {batch}"
    }


# The part of a run's identity that its models make up: the policy, teachers and reward models.


def model_identity(settings: Settings, source: ModelSource) -> Identity:
    """Call it inside the job's `commits.pinned`, so that it sees the commits that the job uses."""
    table = dict(source.identity)
    for index, teacher in enumerate(settings.teachers):
        if teacher.model:
            table |= teacher_source(settings, teacher).weights_identity(f"teachers[{index}]")
    rewards = {"rewards": settings.rewards}
    for index, stage in enumerate(settings.stages):
        rewards[f"stages[{index}].rewards"] = stage.rewards or []
    for key, entries in rewards.items():
        for index, reward in enumerate(entries):
            if is_model(reward.name):
                model = reward_model(reward.name, reward.options)
                table |= labelled(f"{key}[{index}]", model.identity())
    return table


# Start the back end that the settings name.


def needs(settings: Settings, planned: Plan, memory: int | None = None) -> BackendSpec:
    stages = [(each.stage.algorithm, each.settings.rollout.sampling) for each in planned.stages]
    return BackendSpec(
        settings,
        planned.source,
        planned.longest,
        samplings=[sampling for _, sampling in stages],
        head_size=max(algorithm.head_size(sampling) for algorithm, sampling in stages),
        reference=planned.needs_reference,
        routes=any(algorithm.router_replay for algorithm, _ in stages),
        precision=sampler_precision(settings),
        memory=memory,
        episodes=min(own.stage.prompts * own.settings.rollout.group_size for own in planned.stages),
    )


# Build the loop's parts from settings, and run it in a run folder.


@dataclass(frozen=True)
class Setup:
    """A run whose settings and data have been read. No weights have, and nothing is written."""

    settings: Settings
    job: common.Job
    planned: Plan
    folder: RunFolder
    record: RunRecord

    @property
    def parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {}
        for number, each in enumerate(self.planned.stages, 1):
            suffix = f".{number}" if number > 1 else ""
            parts |= {f"feed{suffix}": each.stage.feed, f"method{suffix}": each.stage.method}
        return parts


def train(settings: Settings, progress: Progress, callbacks: Sequence[Callback] = ()) -> Run:
    with training(settings, progress, callbacks) as loop:
        loop.run()
    return Run(
        loop.journal.folder.path, None if isinstance(settings.model, str) else settings.model
    )


@contextmanager
def training(
    settings: Settings, progress: Progress, callbacks: Sequence[Callback] = ()
) -> Iterator[Loop]:
    """A loop that is ready to run, from its folder's newest checkpoint. Leaving saves the model."""
    with set_up(settings, progress) as setup:
        progress = setup.job.resources.enter_context(
            RunMonitor(settings.log, setup.folder, progress)
        )
        with resumed(setup, progress, callbacks) as loop:
            yield loop
            finish(setup, loop.journal)


@contextmanager
def set_up(settings: Settings, progress: Progress) -> Iterator[Setup]:
    earlier = run_to_resume(str(settings.out)) or _origin_record(settings)
    pinned = hub_commits.pinned(earlier.get("commits", {}))
    with signals.on_signals(), common.job() as job, pinned as used_commits:
        progress.working("reading the data")
        planned = plan(settings, job)
        folder = RunFolder(str(settings.out))
        record = record_of(settings, planned) | {"commits": used_commits}
        with tracking_state(settings):
            yield Setup(settings, job, planned, folder, record)


def _origin_record(settings: Settings) -> RunRecord:
    """The record of the run that `start_from` names, whose checkpoints fit only its commits."""
    found = stored.find_run(settings.start_from or "")
    return (found and stored.read_record(found[0])) or {}


@contextmanager
def resumed(
    setup: Setup,
    progress: Progress,
    callbacks: Sequence[Callback] = (),
    *,
    machines: Settings | None = None,
) -> Iterator[Loop]:
    """Load the model and take the folder. `machines` names another back end than the run's."""
    settings, job, planned, folder = setup.settings, setup.job, setup.planned, setup.folder
    earlier = resuming.check(folder, setup.record) or {}
    _refuse_fewer_steps(folder, planned.steps)
    progress.working("loading the model")
    memory = earlier.get("engine", {}).get("memory")
    backend = start_backend(machines or settings, planned, job, memory)
    stages = [each.stage for each in planned.stages]
    # The record of a finished run stays as it is, so it would not explain a new evaluation.
    finished = folder.model_step() == planned.steps == earlier.get("steps")
    lacks_held_out = finished and not folder.evaluations()
    journal = Journal(
        folder,
        backend.learner,
        setup.parts,
        (lambda step: None) if lacks_held_out else partial(_evaluate, planned, backend, job),
        settings.eval,
        settings.checkpoint,
        [stage.last_step for stage in stages],
        progress,
        callbacks,
        backend.metrics,
    )
    # Teachers need an event loop of their own, since the job's may be sampling ahead.
    waits = job.wait, job.resources.enter_context(closing(BlockingLoop()))
    with (
        signals.at_safe_points(),
        resuming.open_run(folder, setup.record | {"engine": backend.facts}),
    ):
        journal.resume()
        progress.started(summary(settings, planned, backend), journal.done, planned.steps)
        yield Loop(stages, backend.sampler, backend.learner, settings.lora.merge, journal, *waits)


def finish(setup: Setup, journal: Journal, *, evaluate: bool = True) -> None:
    chat = setup.planned.at(journal.done).stage.collector.generator.chat
    journal.finish(partial(common.save_tokenizer, setup.planned.source, chat), evaluate=evaluate)


def start_backend(
    settings: Settings, planned: Plan, job: common.Job, memory: int | None = None
) -> Backend:
    """Teachers load first, since the student takes the memory that is left."""
    for each in planned.stages:
        each.stage.teachers.open(job.resources)
    return backends.start(needs(settings, planned, memory), job.resources)


def record_of(settings: Settings, planned: Plan) -> RunRecord:
    identity = model_identity(settings, planned.source) | _template_identity(planned)
    code = code_identity(settings)
    if not isinstance(settings.model, str):
        settings = settings.model_copy(update={"model": planned.source.name})
    algorithms = [each.stage.algorithm.model_dump(mode="json") for each in planned.stages]
    fingerprints = [data.fingerprint(each.examples) for each in planned.stages]
    return build_record(
        settings,
        algorithm=algorithms[0],
        steps=planned.steps,
        data_fingerprint=fingerprints[0],
        later_stages=list(zip(algorithms, fingerprints, strict=True))[1:],
    ) | {"model_fingerprint": planned.source.fingerprint, "identity": identity, "code": code}


def _template_identity(planned: Plan) -> dict[str, str]:
    """A digest of each stage's chat template."""
    identity = {}
    for index, each in enumerate(planned.stages):
        template = each.stage.collector.generator.chat.template
        label = f"stages[{index}]: chat template" if index else "chat template"
        identity[label] = f"{derive(str(template.source)):016x}" if template.in_use else "none"
    return identity


def _refuse_fewer_steps(folder: RunFolder, steps: int) -> None:
    if (point := folder.checkpoints.resume_point()) is None or point.step < steps:
        return
    if point.step > steps:
        raise InputError(
            f"steps: {folder.path} has done {point.step} already, more than {steps}. "
            "Raise it to go on, or set out to a new folder."
        )
    if (whole := folder.checkpoints.newest()) is None or whole.step < steps:
        raise InputError(
            f"steps: {folder.path} is partway through step {steps + 1}, and has no checkpoint of "
            f"step {steps}. Set steps={steps + 1} to finish it."
        )


def _evaluate(planned: Plan, backend: Backend, job: common.Job, step: int) -> Evaluation | None:
    if planned.at(step).evaluator is None:
        return None
    # The figure must be the trained model's own, whatever short cuts the rollouts take.
    return job.wait(planned.evaluate(backend.exact_sampler(step), backend.learner, step))
