"""What training, evaluating and sampling set up in the same way."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from transformers.utils import logging as transformers_logging

from covey import data
from covey.config.sections import RewardSettings
from covey.config.settings import Settings
from covey.data.messages import has_prompt
from covey.envs import Environment, environment
from covey.errors import InputError, RunError
from covey.models.source import ModelSource, inspect_model
from covey.rewards import Grader
from covey.rollout import references
from covey.rollout.evaluate import Evaluator
from covey.rollout.generate import UNBOUNDED, EpisodeGenerator
from covey.rollout.tokenization import ChatTokenizer
from covey.runtime.event_loop import BlockingLoop
from covey.runtime.notices import warning_once
from covey.types import Example


@dataclass(frozen=True)
class Job:
    wait: BlockingLoop
    resources: ExitStack
    """Closed when the job ends."""
    _graders: list[tuple[object, Grader]] = field(default_factory=list)

    def grader(self, settings: Settings) -> Grader:
        """Stages with the same rewards share one, so that a costly reward is built once."""
        rewards, max_tokens = _rewards(settings), settings.rollout.max_tokens
        key = (rewards, max_tokens)
        if grader := next((grader for known, grader in self._graders if known == key), None):
            return grader
        grader = Grader(rewards, timeout=settings.reward_timeout, max_tokens=max_tokens)
        self._graders.append((key, self.resources.enter_context(grader)))
        return grader


@contextmanager
def job() -> Iterator[Job]:
    """An event loop for the job, and no library's progress bars across covey's own display."""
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
    return inspect_model(
        settings.model,
        settings.tokenizer,
        settings.adapters,
        settings.trust_remote_code,
        settings.revision,
    )


def require_reward(settings: Settings) -> None:
    scoring = [each for each in _rewards(settings) if each.name != "env" or settings.env]
    if not any(reward.weight for reward in scoring):
        raise InputError("rewards: there is none with a weight. Name one, as in rewards=number.")


def _rewards(settings: Settings) -> list[RewardSettings]:
    """An environment's total is one of them, whether or not it is listed."""
    listed = [reward for reward in settings.rewards if reward.name == "env"]
    if listed and settings.env is None and not settings.tools:
        raise InputError("rewards: 'env' is an environment's total, but env is not set.")
    if len(listed) > 1 or any(reward.label for reward in listed):
        raise InputError("rewards: list 'env' once, and with no label.")
    if listed and settings.env is None:
        # Tools earn nothing, so the entry only says what a tool's failure costs.
        [entry] = listed
        weight = 0.0 if entry.on_error in (None, "skip") else entry.weight
        others = [reward for reward in settings.rewards if reward is not entry]
        return [*others, entry.model_copy(update={"weight": weight})]
    return settings.rewards + [RewardSettings(name="env")] * bool(settings.env and not listed)


def training_rows(settings: Settings) -> list[Example]:
    return data.training_rows(settings.data, settings.seed, needs_prompt=settings.env is None)


def held_out(settings: Settings, grader: Grader, *, taught: bool = False) -> list[Example]:
    """A run that is `taught` needs no reward to evaluate by."""
    if settings.data.eval is None:
        return []
    if not taught:
        require_reward(settings)
    if settings.eval.samples > 1 and settings.eval.temperature == 0 and _rewards(settings):
        raise InputError("eval.samples: greedy samples are all the same. Set eval.temperature too.")
    rows = data.held_out_rows(settings.data, needs_prompt=settings.env is None)
    examples = rows[: settings.eval.limit]
    try:
        grader.check(examples)
    except InputError as error:
        raise InputError(f"data.eval: {error}") from None
    return examples


def generator(
    settings: Settings, chat: ChatTokenizer, size: int, temperature: float
) -> EpisodeGenerator:
    """Samples as the rollouts do, but for the group's size and the temperature."""
    rollout = settings.rollout
    sampling = replace(rollout.sampling, temperature=temperature)
    return EpisodeGenerator(chat, size, rollout.max_tokens, sampling, tuple(rollout.stop))


def player(
    settings: Settings, chat: ChatTokenizer, size: int, temperature: float
) -> EpisodeGenerator:
    """A `generator` whose episodes go on, in the environment and with the tools."""
    return replace(
        generator(settings, chat, size, temperature),
        environment=_environment(settings),
        max_turns=settings.rollout.max_turns,
        max_episode_tokens=settings.rollout.max_episode_tokens,
    )


def _environment(settings: Settings) -> Environment | None:
    return environment(settings.env, settings.tools, settings.env_timeout)


def evaluator(
    settings: Settings, chat: ChatTokenizer, examples: list[Example], grader: Grader
) -> Evaluator:
    own = player(settings, chat, settings.eval.samples, settings.eval.temperature)
    return Evaluator(examples, own, grader, settings.seed, settings.eval.by)


def fit(
    settings: Settings, chat: ChatTokenizer, examples: list[Example], key: str
) -> tuple[list[Example], int]:
    """The examples that `data.overlong` leaves, and the most tokens that an episode can have."""
    reply = settings.rollout.max_tokens
    if (played := _environment(settings)) is None:
        fitted = chat.fit(examples, key)
        return fitted.examples, chat.room_after((), fitted.longest + reply)
    played.check(examples)
    if all(has_prompt(example.messages) for example in examples):
        examples = chat.fit(examples, key).examples
    # Only the environment knows how long its openings and observations are.
    gain = settings.rollout.max_episode_tokens or UNBOUNDED
    return examples, chat.room_after((), (chat.limit or UNBOUNDED) + gain)


def longest_reference(
    settings: Settings, chat: ChatTokenizer, examples: list[Example], needed_by: str
) -> int:
    """In an environment a reference is held to the same limits as any episode, so this is 0."""
    if settings.env is None and not settings.tools:
        return references.longest_reference(chat, examples, needed_by)
    references.require_references(examples, needed_by)
    return 0


def save_tokenizer(source: ModelSource, chat: ChatTokenizer, folder: Path) -> None:
    """With the template that the model was trained under."""
    tokenizer = copy.copy(source.tokenizer)
    tokenizer.chat_template = chat.template.source
    tokenizer.save_pretrained(folder)
