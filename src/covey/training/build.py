"""Build the training loop from settings, and run it in a run folder.

`prepare_run` reads and checks everything that needs no weights. `open_loop` then starts the back
end, locks the folder and resumes. `finish` saves the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from covey import backends, data
from covey.backends.spec import Backend, BackendSpec
from covey.config import stored
from covey.config.settings import Settings
from covey.contracts import Progress
from covey.errors import InputError
from covey.images import Image, images_in
from covey.models.identity import Identity, labelled
from covey.models.source import ModelSource
from covey.monitor.live import RunMonitor
from covey.rewards.model import reward_model
from covey.rewards.registry import is_model
from covey.rollout.turns import TurnTokenizer
from covey.run import RunFolder, resuming
from covey.run.folder import Run
from covey.run.record import RunRecord, build_record
from covey.run.user_code import code_identity, tracking_state
from covey.runtime import hub_commits, signals
from covey.runtime.event_loop import BlockingLoop
from covey.seeds import derive
from covey.training import components
from covey.training.checkpointer import Checkpointer
from covey.training.loop import Callback, Loop, PeriodicEvaluator
from covey.training.plan import Plan, Stage, plan_run, sampler_precision
from covey.training.teachers import teacher_source
from covey.types import Evaluation, Example


@dataclass(frozen=True)
class PreparedRun:
    """A run whose settings and data have been read. No weights have, and nothing is written."""

    settings: Settings
    job: components.Job
    plan: Plan
    folder: RunFolder
    record: RunRecord
    """What the folder's config.json will hold."""


def train(settings: Settings, progress: Progress, callbacks: Sequence[Callback] = ()) -> Run:
    """Train to the last step, from the newest checkpoint in `settings.out` if there is one."""
    with training(settings, progress, callbacks) as loop:
        loop.run()
    return Run(loop.folder.path, None if isinstance(settings.model, str) else settings.model)


@contextmanager
def training(
    settings: Settings, progress: Progress, callbacks: Sequence[Callback] = ()
) -> Iterator[Loop]:
    """Yield a loop that is ready to run. Leaving the block saves the model."""
    with prepare_run(settings, progress) as run:
        progress = run.job.resources.enter_context(RunMonitor(settings.log, run.folder, progress))
        with open_loop(run, progress, callbacks) as loop:
            yield loop
            finish(loop)


@contextmanager
def prepare_run(settings: Settings, progress: Progress) -> Iterator[PreparedRun]:
    """Read the data and plan the run, on the hub commits that the run began with."""
    earlier = resuming.run_to_resume(str(settings.out)) or _origin_record(settings)
    pinned = hub_commits.pinned(earlier.get("commits", {}))
    with signals.on_signals(), components.open_job() as job, pinned as used_commits:
        progress.working("reading the data")
        plan = plan_run(settings, job)
        folder = RunFolder(str(settings.out))
        record = _record(plan.settings, plan) | {"commits": used_commits}
        with tracking_state(settings):
            yield PreparedRun(plan.settings, job, plan, folder, record)


@contextmanager
def open_loop(
    run: PreparedRun,
    progress: Progress,
    callbacks: Sequence[Callback] = (),
    *,
    backend_settings: Settings | None = None,
    samples: bool = True,
) -> Iterator[Loop]:
    """Load the model, lock the folder and resume.

    `backend_settings` can name another back end. A loop that only learns sets `samples` to False.
    """
    settings, job, plan, folder = run.settings, run.job, run.plan, run.folder
    earlier = resuming.check(folder, run.record) or {}
    _refuse_fewer_steps(folder, plan.steps)
    progress.working("loading the model")
    memory = earlier.get("engine", {}).get("memory")
    backend = start_backend(backend_settings or settings, plan, job, memory, samples=samples)
    # The record of a finished run stays as it is, so it would not explain a new evaluation.
    finished = folder.model_step() == plan.steps == earlier.get("steps")
    never_evaluated = finished and not folder.evaluations()

    def evaluate(step: int) -> Evaluation | None:
        stage = plan.at(step)
        if stage.evaluator is None or never_evaluated:
            return None
        assert backend.exact_sampler is not None
        # The figure must be the trained model's, whatever short cuts the rollouts take.
        sampler, learner = backend.exact_sampler(step), backend.learner
        return job.wait(
            stage.evaluator.evaluate(sampler, stage.teachers, learner, step, plan.steps)
        )

    record = run.record | {"engine": backend.facts}
    with signals.at_safe_points(), resuming.open_run(folder, record):
        parts, every = plan.stateful_parts(), settings.checkpoint.every
        checkpointer = Checkpointer(folder, backend.learner, parts, every, progress)
        progress.started(summary(settings, plan, backend), checkpointer.done, plan.steps)
        yield Loop(
            plan=plan,
            sampler=backend.sampler,
            learner=backend.learner,
            backend_metrics=backend.metrics,
            folder=folder,
            checkpointer=checkpointer,
            evaluator=PeriodicEvaluator(evaluate, plan, folder, progress),
            progress=progress,
            callbacks=callbacks,
            sampler_wait=job.wait,
            learner_wait=job.resources.enter_context(closing(BlockingLoop())),
        )


def finish(loop: Loop, *, evaluate: bool = True) -> None:
    """Save the model and evaluate it, unless an earlier process has done so at this step."""
    step = loop.checkpointer.done
    chat = loop.plan.at(step).rollout.generator.chat
    loop.checkpointer.save_model(partial(components.save_tokenizer, loop.plan.source, chat))
    if evaluate and loop.evaluator.lacks(step):
        loop.evaluator.run(step)
    loop.progress.finished(loop.folder.path)


def start_backend(
    settings: Settings,
    plan: Plan,
    job: components.Job,
    memory: int | None = None,
    *,
    samples: bool = True,
) -> Backend:
    """Load the teachers and then the student, which takes the memory that is left."""
    for stage in plan.stages:
        stage.teachers.open(job.resources)
    spec = replace(backend_spec(settings, plan, memory), samples=samples)
    return backends.start(spec, job.resources)


def backend_spec(settings: Settings, plan: Plan, memory: int | None = None) -> BackendSpec:
    """The most that any of the plan's stages will ask of the back end."""
    stages = plan.stages
    return BackendSpec(
        settings,
        plan.source,
        max(stage.longest for stage in stages),
        samplings=[stage.settings.rollout.sampling for stage in stages],
        top_logprobs=max(stage.rollout.generator.top_logprobs for stage in stages),
        reference=any(
            stage.algorithm.kl or any(teacher.base for teacher in stage.settings.teachers)
            for stage in stages
        ),
        routes=any(stage.algorithm.router_replay for stage in stages),
        precision=sampler_precision(settings),
        memory=memory,
        episodes=min(stage.prompts * stage.settings.rollout.group_size for stage in stages),
        first_image=next((image for stage in stages for image in _images(stage)), None),
    )


def _images(stage: Stage) -> Iterator[Image]:
    """The images in a stage's prompts, also the held-out ones."""
    held_out = stage.evaluator.sets.values() if stage.evaluator else ()
    for examples in (stage.examples, *held_out):
        yield from images_in(message for example in examples for message in example.messages)


def summary(settings: Settings, plan: Plan, backend: Backend) -> dict[str, str]:
    """The start-up summary: what is about to run, as labelled lines."""
    pins = {
        name: plan.source.commits.get(name) for name in (plan.source.name, *plan.source.adapters)
    }
    models = [f"{name}@{commit[:7]}" if commit else name for name, commit in pins.items()]
    lines = {"model": " + ".join(models), **backend.summary}
    for number, stage in enumerate(plan.stages, 1):
        prefix = f"stage {number} " if settings.stages else ""
        lines |= {prefix + key: text for key, text in _stage_summary(stage).items()}
    if not any(stage.evaluator for stage in plan.stages):
        lines["eval"] = "none. Set data.eval, or in a new run hold out rows with data.holdout=0.1"
    return lines | {"out": str(settings.out)}


def _stage_summary(stage: Stage) -> dict[str, str]:
    settings, rollout = stage.settings, stage.settings.rollout
    rows = f"{data.describe(settings.data.train)}, {_row_count(stage.examples)}"
    for name, examples in (stage.evaluator.sets if stage.evaluator else {}).items():
        label = f"held out as {name}" if name else "held out"
        source = data.describe_held_out(settings.data, name)
        rows += f"; {label}: {source}, {_row_count(examples)}"
    lines = {"data": rows}
    if shares := stage.feed.base.shares():
        lines["balance"] = "".join(f"\n  {line}" for line in shares)
    if agent := settings.agent:
        name = getattr(getattr(agent.name, "func", agent.name), "__name__", str(agent.name))
        lines["agent"] = f"{name}, up to {rollout.max_turns} replies in an episode"
    if weights := stage.rollout.grader.weights:
        lines["rewards"] = " + ".join(n if w == 1 else f"{w:g} {n}" for n, w in weights.items())
    if settings.tools or settings.agent or settings.env:
        call_format = TurnTokenizer(stage.rollout.generator.chat).describe_call_format()
        lines["tool calls"] = call_format if settings.tools else f"if any, {call_format}"
    if teachers := stage.teachers.describe():
        lines["teachers"] = teachers
    batch = f"{stage.prompts} reference responses"
    if stage.algorithm.samples:
        batch = f"{stage.prompts} prompts × {rollout.group_size}, {rollout.max_tokens} tokens"
    count = stage.last_step - stage.first_step + 1
    steps = "1 step" if count == 1 else f"{count} steps"
    lines["algorithm"] = f"{stage.algorithm.preset}, {steps} of {batch}"
    optimizer = settings.optimizer
    lines["optimizer"] = f"{optimizer.name}, lr {optimizer.lr:g}, {optimizer.schedule}"
    if stage.evaluator and 0 < stage.eval_every < count:
        lines["eval"] = "every step" if stage.eval_every == 1 else f"every {stage.eval_every} steps"
    return lines


def _row_count(examples: Sequence[Example]) -> str:
    return "1 row" if len(examples) == 1 else f"{len(examples):,} rows"


def model_identity(settings: Settings, source: ModelSource) -> Identity:
    """Fingerprints of the policy, teachers and reward models, which a resumed run must match.

    Call it inside `hub_commits.pinned`, so that it sees the commits that the job uses.
    """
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


def _record(settings: Settings, plan: Plan) -> RunRecord:
    """Describe the run, so that resuming can tell whether anything that matters has changed."""
    identity = model_identity(settings, plan.source)
    for index, stage in enumerate(plan.stages):
        template = stage.rollout.generator.chat.template
        label = f"stages[{index}]: chat template" if index else "chat template"
        identity[label] = f"{derive(str(template.source)):016x}" if template.in_use else "none"
    code = code_identity(settings)
    if not isinstance(settings.model, str):
        settings = settings.model_copy(update={"model": plan.source.name})
    algorithms = [stage.algorithm.model_dump(mode="json") for stage in plan.stages]
    fingerprints = [data.fingerprint(stage.examples) for stage in plan.stages]
    return build_record(
        settings,
        algorithm=algorithms[0],
        steps=plan.steps,
        data_fingerprint=fingerprints[0],
        later_stages=list(zip(algorithms, fingerprints, strict=True))[1:],
    ) | {"model_fingerprint": plan.source.fingerprint, "identity": identity, "code": code}


def _origin_record(settings: Settings) -> RunRecord:
    """The record of the run that `start_from` names, whose checkpoints fit only its commits."""
    found = stored.find_run(settings.start_from or "")
    return (found and stored.read_record(found[0])) or {}


def _refuse_fewer_steps(folder: RunFolder, steps: int) -> None:
    """Refuse to resume a run that has gone past the `steps` that are now asked for."""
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
