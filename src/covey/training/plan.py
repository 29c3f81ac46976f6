"""Read and check all of a training run that can be checked before any weights load."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from covey import data
from covey.backends.spec import capabilities
from covey.config.algorithm import Algorithm, resolve
from covey.config.settings import Settings, resolve_stages
from covey.errors import InputError
from covey.kernels import hardware
from covey.learning.advantages import AdvantageEstimator
from covey.learning.update import LRScheduler, Objective, updates_per_step
from covey.models.source import ModelSource
from covey.rewards import Grader
from covey.rollout.collect import FailureGuard, References, RolloutSpec
from covey.rollout.evaluate import Evaluator
from covey.rollout.teachers import Teachers, teacher_prompts
from covey.rollout.tokenization import ChatTokenizer
from covey.run.load_settings import with_stored_parts
from covey.run.resuming import run_to_resume
from covey.training import components
from covey.training.checkpointer import Stateful
from covey.training.selection import SelectiveFeed
from covey.training.teachers import TeacherPool
from covey.types import Example

logger = logging.getLogger("covey")

_EVAL_SPACING = 5
"""Under `eval.every = "auto"`, training takes at least this many steps for each evaluation, and
samples at least this many times its completions. The steps count too, since a small evaluation
waits as long for its slowest reply as a step does."""


@dataclass(frozen=True)
class Stage:
    """A range of steps with the same settings, and the parts that those steps use.

    A curriculum (`[[stages]]`) has several. Most runs have one.
    """

    settings: Settings
    algorithm: Algorithm
    first_step: int
    last_step: int
    prompts: int
    """How many prompts a step takes."""
    max_staleness: int
    longest: int
    """The most tokens that an episode can have."""
    examples: list[Example]
    set_aside: list[Example]
    """The rows that `data.holdout` keeps out of `examples`."""
    feed: SelectiveFeed
    rollout: RolloutSpec
    teachers: Teachers
    estimator: AdvantageEstimator
    objective: Objective
    scheduler: LRScheduler
    evaluator: Evaluator | None

    @cached_property
    def eval_every(self) -> int:
        """The steps between evaluations, or 0 if only the last step is evaluated.

        "auto" does not depend on `steps`, so a run that is lengthened keeps its schedule.
        """
        if (every := self.settings.eval.every) != "auto":
            return every
        if self.evaluator is None:
            return 0
        group_size = self.settings.rollout.group_size if self.algorithm.samples else 1
        in_steps = self.evaluator.completions(self.teachers) / (self.prompts * group_size)
        return _EVAL_SPACING * math.ceil(in_steps)

    def evaluates(self, step: int) -> bool:
        """Whether an evaluation is due after this step of the stage, or for 0 before the first."""
        if step == 0:
            return self.settings.eval.at_start
        # The stage before ended with an evaluation, so "auto" counts from there.
        count = step - self.first_step + 1 if self.settings.eval.every == "auto" else step
        return step == self.last_step or (self.eval_every > 0 and count % self.eval_every == 0)


@dataclass(frozen=True)
class Plan:
    """A run's model and its stages, in order."""

    settings: Settings
    """The run's settings, with the defaults that depend on its model."""
    source: ModelSource
    stages: list[Stage]

    @property
    def steps(self) -> int:
        return self.stages[-1].last_step

    def at(self, step: int) -> Stage:
        """The stage that a step belongs to. Step 0 belongs to the first."""
        return next(stage for stage in self.stages if step <= stage.last_step)

    def stateful_parts(self) -> dict[str, Stateful]:
        """Each stage's feed and schedule, under their keys in a checkpoint's state.json."""
        parts: dict[str, Stateful] = {}
        for number, stage in enumerate(self.stages, 1):
            suffix = f".{number}" if number > 1 else ""
            parts |= {f"feed{suffix}": stage.feed, f"method{suffix}": stage.scheduler}
        return parts


def plan_run(settings: Settings, job: components.Job) -> Plan:
    """Read the data, load the user's functions, and build each stage's parts."""
    _check_combinations(settings)
    _warn_of_idle_settings(settings)
    source = components.model_source(settings)
    settings = components.with_room_to_reason(settings, source)
    teacher_pool = TeacherPool(settings, source)
    stages: list[Stage] = []
    shared: Stage | None = None
    for index, (stage_settings, same_data) in enumerate(resolve_stages(settings)):
        with components.prefixed_errors(f"stages[{index}]" if settings.stages else ""):
            earlier = shared if same_data else None
            stages.append(_plan_stage(stage_settings, source, teacher_pool, job, stages, earlier))
        if same_data:
            shared = stages[-1]
    return Plan(settings, source, stages)


def sampler_precision(settings: Settings) -> str:
    """`sampler.precision`, with "auto" narrowed to "same" wherever int8 is known not to pay."""
    if not capabilities(settings.sampler).builtin_engine:
        return "same"
    if settings.sampler.precision != "auto":
        return settings.sampler.precision
    # int8 does not pay on a GPU, and this process may have none to ask: a Ray driver, say.
    if settings.device == "cuda":
        return "same"
    if settings.dtype == "float32" or _resumes_without_int8(settings):
        return "same"
    pays = hardware.int8_pays(hardware.choose_device(settings.device))
    return "auto" if pays and settings.lora.rank and not settings.quantize else "same"


def _resumes_without_int8(settings: Settings) -> bool:
    engine = (run_to_resume(str(settings.out)) or {}).get("engine")
    return engine.get("sampler_precision") != "int8" if engine else False


def _plan_stage(
    settings: Settings,
    source: ModelSource,
    teacher_pool: TeacherPool,
    job: components.Job,
    before: Sequence[Stage],
    shared: Stage | None,
) -> Stage:
    """Build one stage. `shared` is an earlier stage with the same data, whose feed it continues."""
    if settings.data.train is None:
        raise InputError("data.train is not set. Name the data, as in data.train=train.jsonl.")
    rollout = settings.rollout
    agent = job.agent(settings)
    grader, chat = job.grader(settings), ChatTokenizer(source, settings.data)
    rows, set_aside = (
        (shared.examples, shared.set_aside) if shared else components.split_rows(settings)
    )
    examples, longest = components.fit_to_context(settings, chat, rows, "data.train")
    if agent:
        agent.check(examples)
    taught = bool(settings.teachers or teacher_prompts(examples))
    algorithm = _algorithm(settings, grader, taught=taught)
    algorithm = with_stored_parts(algorithm, settings, stage=len(before))
    if algorithm.samples:
        if not (taught and algorithm.teacher_coef):
            components.require_reward(settings)
        grader.check(examples)
    references: References = algorithm.inject_reference if algorithm.samples else "only"
    if references != "never":
        needed_by = "algorithm.inject_reference" if algorithm.samples else "the sft preset"
        longest = max(longest, components.longest_reference(settings, chat, examples, needed_by))

    evaluator = None
    if settings.data.held_out:
        trained = [*examples, *(example for stage in before for example in stage.examples)]
        sets = components.held_out_sets(settings, grader, set_aside, trained, quiet=bool(shared))
        evaluator, longest_held_out = components.evaluator(settings, chat, sets, job)
        longest = max(longest, longest_held_out)

    feed = shared.feed.base if shared else _feed(settings, examples)
    generator = components.episode_generator(settings, chat, 1, rollout.temperature, job)
    sampled_from = examples if algorithm.samples else []
    held_out = evaluator.sets if evaluator else {}
    teachers = teacher_pool.teachers(settings, generator, sampled_from, held_out, longest)

    prompts = len(feed) if rollout.prompts == "all" else rollout.prompts
    steps = settings.steps
    if settings.epochs:
        steps = math.ceil(round(settings.epochs * len(feed) / prompts, 6))
    done = before[-1].last_step if before else 0
    episodes = prompts * (rollout.group_size if algorithm.samples else 1)
    # Under lora.merge the schedule starts again at each step.
    updates = updates_per_step(algorithm, episodes) * (1 if settings.lora.merge else steps)

    group_sizes = {"only": 0, "always": rollout.group_size - 1}
    generator = replace(
        generator,
        group_size=group_sizes.get(references, rollout.group_size),
        top_logprobs=algorithm.top_logprobs(rollout.sampling),
        routes=algorithm.router_replay,
    )
    guard = FailureGuard(grader, done + 1, generator.culprit)
    return Stage(
        settings=settings,
        algorithm=algorithm,
        first_step=done + 1,
        last_step=done + steps,
        prompts=prompts,
        max_staleness=rollout.max_staleness if algorithm.samples else 0,
        longest=teachers.longest,
        examples=examples,
        set_aside=set_aside,
        feed=SelectiveFeed(feed, settings.seed, enabled=_selects(settings, algorithm, taught)),
        rollout=RolloutSpec(generator, grader, references, settings.seed, done + steps, guard),
        teachers=teachers,
        estimator=AdvantageEstimator(algorithm, grader.weights),
        objective=Objective(algorithm, rollout.sampling, rollout.max_tokens, settings.seed),
        scheduler=LRScheduler(settings.optimizer, updates),
        evaluator=evaluator,
    )


def _algorithm(settings: Settings, grader: Grader, *, taught: bool) -> Algorithm:
    """Resolve the algorithm's preset and defaults for this sampler, reward and teacher."""
    remote = not capabilities(settings.sampler).shares_learner_model
    stale = settings.rollout.max_staleness > 0
    algorithm = resolve(
        settings.algorithm,
        group_size=settings.rollout.group_size,
        inexact_sampler=remote or stale or sampler_precision(settings) != "same",
        teacher=taught,
        reward=any(grader.weights.values()),
    )
    if algorithm.credit == "turn" and settings.agent:
        raise InputError(
            'algorithm.credit: an agent gives one reward for the whole episode. Use "episode".'
        )
    if algorithm.credit == "turn" and settings.rollout.max_turns == 1:
        logger.warning("algorithm.credit does nothing here: rollout.max_turns is 1.")
    return algorithm


def _feed(settings: Settings, examples: list[Example]) -> data.Feed:
    shuffle, balance = settings.data.shuffle, settings.data.balance
    return data.Feed(examples, shuffle=shuffle, seed=settings.seed, balance=balance)


def _selects(settings: Settings, algorithm: Algorithm, taught: bool) -> bool:
    """Whether prompts are selected: only where a flat group is wasted, and a step has a choice."""
    if settings.data.selection == "uniform" or settings.rollout.prompts == "all":
        return False
    return not (algorithm.learns_from_flat_groups or (taught and algorithm.teacher_coef))


def _warn_of_idle_settings(settings: Settings) -> None:
    """Warn of each setting that has no effect because of a setting in another section."""
    evaluates = any(each.data.held_out for each, _ in resolve_stages(settings))
    sampler = settings.sampler
    unnamed = "backend" not in sampler.model_fields_set
    on_servers = capabilities(sampler).standalone_sampler
    on_cluster = capabilities(sampler).joins_cluster or capabilities(settings.learner).joins_cluster
    idle = [
        ("lora", ("alpha", "targets"), not settings.lora.rank, "lora.rank is 0"),
        ("optimizer", ("betas", "eps"), settings.optimizer.name == "sgd", "the optimizer is sgd"),
        ("eval", ("every",), not evaluates and settings.eval.every != 0, "data.eval is not set"),
        ("eval", ("samples", "by"), not evaluates, "data.eval is not set"),
        ("sampler", ("urls", "launch", "sleep"), unnamed, 'sampler.backend is not "vllm"'),
        ("sampler", ("precision",), on_servers, "a vLLM server has its own"),
        ("sampler", ("workers", "sync"), unnamed, 'sampler.backend is not "ray" or "vllm"'),
        ("learner", ("address",), not on_cluster, 'neither back end is "ray"'),
    ]
    for name, keys, is_idle, reason in idle:
        changed = getattr(settings, name).model_dump(exclude_defaults=True)
        for key in (key for key in keys if is_idle and key in changed):
            logger.warning("%s.%s does nothing, since %s.", name, key, reason)
    if settings.data.holdout and settings.data.eval is not None:
        logger.warning("The rows of data.holdout are not evaluated, since data.eval is set.")
    if settings.rollout.top_k == 1:
        logger.warning("rollout.top_k = 1 leaves no choice, so nothing is learnt.")


def _check_combinations(settings: Settings) -> None:
    """Refuse settings of different sections that cannot work together."""
    if settings.lora.merge and not settings.lora.rank:
        raise InputError("lora.merge: there is no adapter to merge, since lora.rank is 0.")
    samples_ahead = any(each.rollout.max_staleness for each, _ in resolve_stages(settings))
    if settings.lora.merge and samples_ahead:
        raise InputError(
            "rollout.max_staleness: lora.merge rewrites the model under the sampler after each "
            "step, so the two cannot overlap. Set rollout.max_staleness = 0, or lora.merge = false."
        )
    if not settings.quantize:
        return
    if not settings.lora.rank or settings.lora.merge:
        raise InputError("quantize: 4-bit weights cannot change. Use LoRA, without lora.merge.")
    if settings.sampler.precision == "int8":
        raise InputError(
            'sampler.precision: "int8" would keep a second copy of the weights, twice the size of '
            'the one that `quantize` keeps. Use "same".'
        )
