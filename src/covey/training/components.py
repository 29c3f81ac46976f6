"""Build, from settings, the components that training, evaluating and sampling all use."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from transformers.utils import logging as transformers_logging

from covey import agents, data
from covey.config.sections import RewardSettings
from covey.config.settings import REASONING_MAX_TOKENS, Settings
from covey.data.fingerprints import without_trained
from covey.data.messages import has_prompt
from covey.envs import Environment, environment
from covey.errors import InputError, RunError
from covey.errors import prefixed_errors as prefixed_errors
from covey.models.export import save_processor
from covey.models.source import ModelSource, inspect_model
from covey.rewards import Grader
from covey.rollout import references
from covey.rollout.evaluate import Evaluator, HeldOutSets
from covey.rollout.generate import UNBOUNDED, EpisodeGenerator
from covey.rollout.template import ChatTemplate
from covey.rollout.tokenization import ChatTokenizer
from covey.rollout.turns import TurnTokenizer
from covey.runtime.event_loop import BlockingLoop
from covey.runtime.notices import warning_once
from covey.types import Example


@dataclass(frozen=True)
class Job:
    """What lives for as long as one command: an event loop, graders and other resources."""

    wait: BlockingLoop
    resources: ExitStack
    """Closed when the job ends."""
    _graders: list[tuple[object, Grader]] = field(default_factory=list)
    _agents: list[agents.Agent] = field(default_factory=list)
    _environments: list[Environment] = field(default_factory=list)

    def environment(self, settings: Settings) -> Environment | None:
        """The run's environment. All stages and evaluations share its instances and sessions."""
        if not self._environments and (built := _environment(settings)):
            self._environments.append(built)
        return self._environments[0] if self._environments else None

    def agent(self, settings: Settings) -> agents.Agent | None:
        """The run's agent, if it has one. All stages and evaluations share it and its endpoint."""
        if settings.agent and (settings.env or settings.tools):
            raise InputError(
                f"agent: it runs its own loop and tools, so {'env' if settings.env else 'tools'} "
                "cannot be set too. Remove one."
            )
        name = settings.model if isinstance(settings.model, str) else "policy"
        if not self._agents and (agent := agents.agent(settings.agent, name)):
            self._agents.append(self.resources.enter_context(closing(agent)))
        return self._agents[0] if self._agents else None

    def grader(self, settings: Settings) -> Grader:
        """The grader of these settings. Stages with the same rewards share one.

        A costly reward is then built only once.
        """
        rewards, max_tokens = _rewards(settings), settings.rollout.max_tokens
        key = (rewards, max_tokens)
        if grader := next((grader for known, grader in self._graders if known == key), None):
            return grader
        grader = Grader(rewards, timeout=settings.reward_timeout, max_tokens=max_tokens)
        self._graders.append((key, self.resources.enter_context(grader)))
        return grader


@contextmanager
def open_job() -> Iterator[Job]:
    """Start a job. Meanwhile no library draws progress bars across covey's display."""
    with ExitStack() as resources:
        if transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            resources.callback(transformers_logging.enable_progress_bar)
        resources.enter_context(warning_once())
        # PEFT imports bitsandbytes if it is there, which warns about a kernel that we never call.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        try:
            yield Job(resources.enter_context(closing(BlockingLoop())), resources)
        except torch.OutOfMemoryError as error:
            raise RunError(
                'Out of memory. Free the device, or try quantize = "nf4", a lower '
                f"rollout.max_tokens or a smaller model.\n  {str(error).splitlines()[0]}"
            ) from error


def model_source(settings: Settings) -> ModelSource:
    """Inspect the settings' model, without loading its weights."""
    source = inspect_model(
        settings.model,
        settings.tokenizer,
        settings.adapters,
        settings.trust_remote_code,
        settings.revision,
    )
    source = replace(
        source, quantize_experts=settings.quantize_experts, processor_options=settings.processor
    )
    if settings.processor:
        _ = source.processor  # Loading it checks the options.
    return source


def with_room_to_reason(settings: Settings, source: ModelSource) -> Settings:
    """The settings, with the larger default of `rollout.max_tokens` if the model reasons first.

    Reasoning that is cut off has no answer, so under the usual limit every reward would be 0.
    """
    if "max_tokens" in settings.rollout.model_fields_set:
        return settings
    if not ChatTemplate(source.tokenizer, settings.data).expects_reasoning:
        return settings
    rollout = settings.rollout.model_copy(update={"max_tokens": REASONING_MAX_TOKENS})
    return settings.model_copy(update={"rollout": rollout})


def require_reward(settings: Settings) -> None:
    """Refuse settings in which no reward has a weight."""
    has_total = bool(settings.env or settings.agent)
    scoring = [each for each in _rewards(settings) if each.name != "env" or has_total]
    if not any(reward.weight for reward in scoring):
        raise InputError("rewards: there is none with a weight. Name one, as in rewards=number.")


def _rewards(settings: Settings) -> list[RewardSettings]:
    """The rewards to grade by. An environment's or agent's is one, whether or not it is listed."""
    has_total = bool(settings.env or settings.agent)
    listed = [reward for reward in settings.rewards if reward.name == "env"]
    if listed and not settings.multi_turn:
        raise InputError(
            "rewards: 'env' is an environment's total or an agent's reward, but env is not set."
        )
    if len(listed) > 1 or any(reward.label for reward in listed):
        raise InputError("rewards: list 'env' once, and with no label.")
    if listed and not has_total:
        # Tools earn nothing, so the entry only says what a tool's failure costs.
        [entry] = listed
        weight = 0.0 if entry.on_error in (None, "skip") else entry.weight
        others = [reward for reward in settings.rewards if reward is not entry]
        return [*others, entry.model_copy(update={"weight": weight})]
    if has_total and not listed:
        return [*settings.rewards, RewardSettings(name="env")]
    return settings.rewards


def split_rows(settings: Settings) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those that `data.holdout` sets aside."""
    return data.split_rows(settings.data, settings.seed, needs_prompt=settings.needs_prompt)


def held_out_sets(
    settings: Settings,
    grader: Grader,
    set_aside: list[Example],
    trained: Sequence[Example],
    *,
    quiet: bool = False,
) -> HeldOutSets:
    """Each held-out set's examples, checked against the rewards, and without those in `trained`.

    `set_aside` are the rows of `data.holdout`. `quiet` gives no warning of what is left out.
    """
    greedy_twice = settings.eval.samples > 1 and settings.eval.temperature == 0
    if settings.data.held_out and greedy_twice and _rewards(settings):
        raise InputError("eval.samples: greedy samples are all the same. Set eval.temperature too.")
    sets = {}
    for name, source in settings.data.held_out.items():
        rows = set_aside
        if source is not None:
            rows = data.held_out_rows(settings.data, name, needs_prompt=settings.needs_prompt)
        rows = rows[: settings.eval.limit]
        with prefixed_errors(settings.data.held_out_key(name)):
            grader.check(rows)
        sets[name] = without_trained(settings, trained, rows, name, quiet=quiet)
    return sets


def single_turn_generator(
    settings: Settings, chat: ChatTokenizer, size: int, temperature: float
) -> EpisodeGenerator:
    """A generator with the rollouts' sampling settings, at this group size and temperature."""
    rollout = settings.rollout
    sampling = replace(rollout.sampling, temperature=temperature)
    return EpisodeGenerator(chat, size, rollout.max_tokens, sampling, tuple(rollout.stop))


def episode_generator(
    settings: Settings,
    chat: ChatTokenizer,
    size: int,
    temperature: float,
    job: Job | None = None,
) -> EpisodeGenerator:
    """A generator whose episodes go on over turns, with the environment, tools or agent.

    Without a `job`, it has an environment of its own, and no agent.
    """
    if settings.tools and (refusal := TurnTokenizer(chat).tools_refusal):
        raise InputError(f"tools: {refusal}.")
    return replace(
        single_turn_generator(settings, chat, size, temperature),
        agent=job.agent(settings) if job else None,
        environment=job.environment(settings) if job else _environment(settings),
        max_turns=settings.rollout.max_turns,
        max_episode_tokens=settings.rollout.max_episode_tokens,
    )


def _environment(settings: Settings) -> Environment | None:
    return environment(settings.env, settings.tools, settings.env_timeout)


def evaluator(
    settings: Settings, chat: ChatTokenizer, sets: HeldOutSets, job: Job
) -> tuple[Evaluator, int]:
    """An evaluator of what fits the context, and the most tokens that its episodes can have."""
    fitted, longest, agent = {}, 0, job.agent(settings)
    for name, rows in sets.items():
        key = settings.data.held_out_key(name)
        fitted[name], length = fit_to_context(settings, chat, list(rows), key)
        longest = max(longest, length)
        if agent:
            agent.check(fitted[name])
    section = settings.eval
    generator = episode_generator(settings, chat, section.samples, section.temperature, job)
    return Evaluator(fitted, generator, job.grader(settings), settings.seed, section.by), longest


def fit_to_context(
    settings: Settings, chat: ChatTokenizer, examples: list[Example], key: str
) -> tuple[list[Example], int]:
    """The examples that `data.overlong` leaves, and the most tokens that an episode can have.

    `key` names the data in messages.
    """
    reply = settings.rollout.max_tokens
    if not settings.multi_turn:
        fitted = chat.fit(examples, key)
        return fitted.examples, chat.room_after((), fitted.longest + reply)
    if env := _environment(settings):
        env.check(examples)
    agent_shortens = settings.agent and settings.data.overlong == "cut"  # No request is ever cut.
    if not agent_shortens and all(has_prompt(example.messages) for example in examples):
        examples = chat.fit(examples, key).examples
    # Only the environment or agent knows how long its openings and observations are.
    gain = settings.rollout.max_episode_tokens or UNBOUNDED
    return examples, chat.room_after((), (chat.limit or UNBOUNDED) + gain)


def longest_reference(
    settings: Settings, chat: ChatTokenizer, examples: list[Example], needed_by: str
) -> int:
    """Require every example to have a reference response, and return the most tokens in one.

    Over several turns a reference is held to the same limits as any episode, so the result is 0.
    """
    if not settings.multi_turn:
        return references.longest_reference(chat, examples, needed_by)
    references.require_references(examples, needed_by)
    return 0


def save_tokenizer(source: ModelSource, chat: ChatTokenizer, folder: Path) -> None:
    """Save the tokenizer and any processor, as the model was trained under them."""
    tokenizer = copy.copy(source.tokenizer)
    save_processor(source, folder, with_template=chat.template.source == tokenizer.chat_template)
    tokenizer.chat_template = chat.template.source
    tokenizer.save_pretrained(folder)
