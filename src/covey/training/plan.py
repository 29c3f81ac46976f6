"""All of a training run that can be read and checked before any weights load."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from covey import data
from covey.backends.spec import capabilities
from covey.config.algorithm import Algorithm, resolve
from covey.config.settings import Settings, resolve_stages
from covey.contracts import Learner, Sampler
from covey.data.fingerprints import without_trained
from covey.errors import InputError
from covey.kernels import hardware
from covey.learning import Method
from covey.models.source import ModelSource
from covey.rewards import Grader
from covey.rollout.collect import Collector, FailureGuard, References
from covey.rollout.evaluate import Evaluator, evaluate_with_teachers
from covey.rollout.generate import EpisodeGenerator
from covey.rollout.teachers import Teachers, teacher_prompts
from covey.rollout.tokenization import ChatTokenizer
from covey.run.load_settings import with_stored_parts
from covey.training import common
from covey.training.loop import Stage
from covey.training.teachers import TeacherPool
from covey.types import Evaluation, Example

# Settings of different sections that cannot work together, or that leave another idle.


def warn_of_idle_settings(settings: Settings) -> None:
    evaluates = any(own.data.eval is not None for own, _ in resolve_stages(settings))
    sampler = settings.sampler
    unnamed = "backend" not in sampler.model_fields_set
    on_servers = capabilities(sampler).standalone_sampler
    on_cluster = capabilities(sampler).joins_cluster or capabilities(settings.learner).joins_cluster
    idle = [
        ("lora", ("alpha", "targets"), not settings.lora.rank, "lora.rank is 0"),
        ("optimizer", ("betas", "eps"), settings.optimizer.name == "sgd", "the optimizer is sgd"),
        ("eval", ("every", "samples", "by"), not evaluates, "data.eval is not set"),
        ("sampler", ("urls", "launch"), unnamed, 'sampler.backend is not "vllm"'),
        ("sampler", ("precision",), on_servers, "a vLLM server has its own"),
        ("sampler", ("workers", "sync"), unnamed, 'sampler.backend is not "ray" or "vllm"'),
        ("learner", ("address",), not on_cluster, 'neither back end is "ray"'),
    ]
    for name, keys, is_idle, reason in idle:
        changed = getattr(settings, name).model_dump(exclude_defaults=True)
        for key in (key for key in keys if is_idle and key in changed):
            logging.getLogger("covey").warning("%s.%s does nothing, since %s.", name, key, reason)
    if settings.rollout.top_k == 1:
        logging.getLogger("covey").warning(
            "rollout.top_k = 1 leaves no choice, so nothing is learnt."
        )


def check_combinations(settings: Settings) -> None:
    if settings.lora.merge and not settings.lora.rank:
        raise InputError("lora.merge: there is no adapter to merge, since lora.rank is 0.")
    if settings.lora.merge and any(
        own.rollout.max_staleness for own, _ in resolve_stages(settings)
    ):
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


# All of a training run that can be read and checked before any weights load.


@dataclass(frozen=True)
class PlannedStage:
    settings: Settings
    stage: Stage
    examples: list[Example]
    evaluator: Evaluator | None
    longest: int
    """The most tokens that an episode can have."""


@dataclass(frozen=True)
class Plan:
    source: ModelSource
    stages: list[PlannedStage]

    @property
    def steps(self) -> int:
        return self.stages[-1].stage.last_step

    @property
    def longest(self) -> int:
        return max(stage.longest for stage in self.stages)

    @property
    def needs_reference(self) -> bool:
        return any(
            each.stage.algorithm.kl or any(teacher.base for teacher in each.settings.teachers)
            for each in self.stages
        )

    def at(self, step: int) -> PlannedStage:
        return next(each for each in self.stages if step <= each.stage.last_step)

    async def evaluate(self, sampler: Sampler, learner: Learner, step: int) -> Evaluation:
        """Of a step whose stage has held-out data."""
        own = self.at(step)
        assert own.evaluator is not None
        return await evaluate_with_teachers(
            own.evaluator, own.stage.teachers, sampler, learner, step, self.steps
        )


def plan(settings: Settings, job: common.Job) -> Plan:
    check_combinations(settings)
    warn_of_idle_settings(settings)
    source = common.model_source(settings)
    faculty = TeacherPool(settings, source)
    stages: list[PlannedStage] = []
    shared: PlannedStage | None = None
    for index, (own, same_data) in enumerate(resolve_stages(settings)):
        try:
            earlier = shared if same_data else None
            stages.append(_plan_stage(own, source, faculty, job, stages, earlier))
        except InputError as error:
            raise InputError(
                f"stages[{index}]: {error}" if settings.stages else str(error)
            ) from None
        if same_data:
            shared = stages[-1]
    return Plan(source, stages)


def sampler_precision(settings: Settings) -> str:
    """The setting, with "auto" narrowed to "same" wherever int8 is known not to pay."""
    if not capabilities(settings.sampler).builtin_engine:
        return "same"
    if settings.sampler.precision != "auto":
        return settings.sampler.precision
    # Nor need this process have that GPU: a Ray cluster's driver often has none.
    if settings.device == "cuda":
        return "same"
    device = hardware.choose_device(settings.device)
    pays = hardware.int8_pays(device, hardware.choose_dtype(settings.dtype, device))
    return "auto" if pays and settings.lora.rank and not settings.quantize else "same"


def _plan_stage(
    settings: Settings,
    source: ModelSource,
    faculty: TeacherPool,
    job: common.Job,
    before: Sequence[PlannedStage],
    shared: PlannedStage | None,
) -> PlannedStage:
    """`shared` is one of the stages `before` with the same data, whose feed this one continues."""
    if settings.data.train is None:
        raise InputError("data.train is not set. Name the data, as in data.train=train.jsonl.")
    grader, chat = job.grader(settings), ChatTokenizer(source, settings.data)
    rows = shared.examples if shared else common.training_rows(settings)
    examples, longest = common.fit(settings, chat, rows, "data.train")
    taught = bool(settings.teachers or teacher_prompts(examples))
    algorithm = _algorithm(settings, grader, taught=taught)
    algorithm = with_stored_parts(algorithm, settings, stage=len(before))
    if algorithm.samples:
        if not (taught and algorithm.teacher_coef):
            common.require_reward(settings)
        grader.check(examples)
    if _references(algorithm) != "never":
        needed_by = "algorithm.inject_reference" if algorithm.samples else "the sft preset"
        longest = max(longest, common.longest_reference(settings, chat, examples, needed_by))

    evaluator = None
    if held_out := common.held_out(settings, grader, taught=True):
        trained = [*examples, *(example for stage in before for example in stage.examples)]
        held_out = without_trained(settings, trained, held_out, quiet=shared is not None)
        held_out, longest_held_out = common.fit(settings, chat, held_out, "data.eval")
        evaluator = common.evaluator(settings, chat, held_out, grader)
        longest = max(longest, longest_held_out)

    feed = shared.stage.feed if shared else _feed(settings, examples)
    player = common.player(settings, chat, 1, settings.rollout.temperature)
    teachers = faculty.teachers(settings, player, examples * algorithm.samples, held_out, longest)
    done = before[-1].stage.last_step if before else 0
    stage = _stage(settings, algorithm, feed, player, grader, teachers, done)
    return PlannedStage(settings, stage, examples, evaluator, teachers.longest)


def _algorithm(settings: Settings, grader: Grader, *, taught: bool) -> Algorithm:
    remote = not capabilities(settings.sampler).shares_learner_model
    stale = settings.rollout.max_staleness > 0
    algorithm = resolve(
        settings.algorithm,
        group_size=settings.rollout.group_size,
        inexact_sampler=remote or stale or sampler_precision(settings) != "same",
        teacher=taught,
        reward=any(grader.weights.values()),
    )
    if algorithm.credit == "turn" and settings.rollout.max_turns == 1:
        logging.getLogger("covey").warning(
            "algorithm.credit does nothing here: rollout.max_turns is 1."
        )
    return algorithm


def _feed(settings: Settings, examples: list[Example]) -> data.Feed:
    shuffle, balance = settings.data.shuffle, settings.data.balance
    return data.Feed(examples, shuffle=shuffle, seed=settings.seed, balance=balance)


def _stage(
    settings: Settings,
    algorithm: Algorithm,
    feed: data.Feed,
    player: EpisodeGenerator,
    grader: Grader,
    teachers: Teachers,
    done: int,
) -> Stage:
    rollout, references = settings.rollout, _references(algorithm)
    prompts = len(feed) if rollout.prompts == "all" else rollout.prompts
    steps = settings.steps
    if settings.epochs:
        steps = math.ceil(round(settings.epochs * len(feed) / prompts, 6))
    method = Method(
        algorithm,
        sampling=rollout.sampling,
        max_tokens=rollout.max_tokens,
        reward_weights=grader.weights,
        optimizer=settings.optimizer,
        steps=1 if settings.lora.merge else steps,
        episodes_per_step=prompts * (rollout.group_size if algorithm.samples else 1),
        seed=settings.seed,
    )
    sampled = {"only": 0, "always": rollout.group_size - 1}.get(references, rollout.group_size)
    generator = replace(
        player,
        group_size=sampled,
        head_size=algorithm.head_size(rollout.sampling),
        routes=algorithm.router_replay,
    )
    guard = FailureGuard(grader, first_step=done + 1)
    collector = Collector(generator, grader, references, settings.seed, done + steps, guard)
    staleness = rollout.max_staleness if algorithm.samples else 0
    return Stage(done + steps, prompts, algorithm, feed, collector, method, teachers, staleness)


def _references(algorithm: Algorithm) -> References:
    return algorithm.inject_reference if algorithm.samples else "only"
