"""Build a run's teachers from `[[teachers]]` and the `teacher_prompt` column, and check them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

from covey.config.sections import TeacherSettings
from covey.config.settings import Settings
from covey.engine.assembly import Engine
from covey.errors import InputError
from covey.images import Image, images_in
from covey.models.source import ModelSource, inspect_model
from covey.rollout.evaluate import HeldOutSets
from covey.rollout.generate import EpisodeGenerator
from covey.rollout.image_tokens import ImageTokens
from covey.rollout.teachers import Teacher, TeacherModel, Teachers, teacher_prompts
from covey.rollout.template import ChatTemplate
from covey.runtime.credentials import redact
from covey.training import components
from covey.types import Example

_logger = logging.getLogger("covey")


class TeacherPool:
    """All of a run's teachers. The stages share them, so that each is loaded once."""

    def __init__(
        self, settings: Settings, student: ModelSource, *, has_learner: bool = True
    ) -> None:
        self._settings = settings
        self._student = student
        self._has_learner = has_learner
        self._longest = 0
        self._first_image: dict[str, Image] = {}
        """By a teacher's key, an image that it will be shown, to try when it opens."""
        self._named = [self._teacher(index, entry) for index, entry in enumerate(settings.teachers)]
        self._policy = Teacher(
            "the policy, shown teacher_prompt",
            lambda _: TeacherModel("policy", student.vocabulary, student.context),
            needs_prompt=True,
        )

    def teachers(
        self,
        settings: Settings,
        generator: EpisodeGenerator,
        examples: Sequence[Example],
        held_out: HeldOutSets,
        longest: int,
    ) -> Teachers:
        """Check and return one stage's teachers. Its episodes have up to `longest` tokens."""
        rows = [*examples, *(row for each in held_out.values() for row in each)]
        prompts = teacher_prompts(rows)
        if prompts and settings.agent:
            raise InputError(
                f"{prompts[0][0].source}: an agent writes its own prompts, so teacher_prompt has "
                "no question to replace. Remove the column, or list it in data.columns.ignore."
            )
        members = self._named or ([self._policy] if prompts else [])
        teachers = Teachers(members, generator.reworded, settings.rollout.temperature)
        if members:
            for row in rows:
                # This refuses a row with no teacher, or with two.
                if teacher := teachers.teacher_of(row):
                    teacher.check_images(images_in(row.messages))
        for name, each in held_out.items():
            if not any(map(teachers.teacher_of, each)):
                key = settings.data.held_out_key(name)
                why = f"{key} has no teacher_prompt, so it needs a reward" if prompts else ""
                with components.prefixed_errors(why):
                    components.require_reward(settings)
        if teachers.temperature != 1 and any(entry.url for entry in settings.teachers):
            _logger.warning(
                "teachers: a vLLM server scores only at temperature 1, and rollout.temperature is "
                "%g. The tempered student is pulled towards the untempered teacher.",
                teachers.temperature,
            )
        longest += max((self._prompt_length(generator, *each) for each in prompts), default=0)
        self._longest = max(self._longest, longest)
        return replace(teachers, longest=min(longest, self._student.context or longest))

    def _prompt_length(self, generator: EpisodeGenerator, example: Example, text: str) -> int:
        length, context = len(generator.reworded(example, None, text).tokens), self._student.context
        if context and length >= context and not self._named:
            raise InputError(
                f"{example.source}: with its teacher_prompt, the prompt has {length:,} tokens, "
                f"which leaves no room in the model's context of {context:,}. Shorten it."
            )
        return length

    def _teacher(self, index: int, entry: TeacherSettings) -> Teacher:
        """Check one `[[teachers]]` entry. Its model is not loaded until it is opened."""
        key = f"teachers[{index}]"
        if len(self._settings.teachers) > 1 and not entry.tags:
            raise InputError(f"{key}.tags: with several teachers, each needs the tags of its rows.")
        if entry.base and self._settings.lora.merge:
            raise InputError(
                f"{key}.base: lora.merge makes the policy its own base after every step. Name the "
                "starting model as the teacher's `model` instead."
            )
        source = self._student  # A server is taken to have its processor, until it is asked.
        if entry.url:
            name, start = ", ".join(redact(entry.urls)), partial(self._connect, key, entry.urls)
        elif entry.model:
            with components.prefixed_errors(key):
                source = teacher_source(self._settings, entry)
            _require_same_ids(key, self._student, source)
            name, start = entry.model, partial(self._load, key, source)
        else:
            name, start = "the starting model", partial(self._base, key)
        check = self._image_check(key, source)
        return Teacher(name, start, frozenset(entry.tags), entry.tag_column, check_images=check)

    def _image_check(self, key: str, teacher: ModelSource) -> Callable[[Sequence[Image]], None]:
        """A check that the teacher's processor writes the student's placeholders for an image."""

        @cache
        def both() -> list[ImageTokens]:
            data, sources = self._settings.data, (self._student, teacher)
            return [ImageTokens(each, ChatTemplate(each.tokenizer, data)) for each in sources]

        def check(images: Sequence[Image]) -> None:
            for image in images:
                self._first_image.setdefault(key, image)
                width, height = image.size
                with components.prefixed_errors(key):
                    texts = {each.text(image.size) for each in both()}
                if len(texts) > 1:
                    raise InputError(
                        f"{key}.model: {teacher.name} gives an image of {width}x{height} pixels "
                        "other tokens than the student does, so it cannot read the student's "
                        "episodes. Make their processors agree in [processor], which both get."
                    )

        return check

    def _base(self, key: str, resources: ExitStack) -> TeacherModel:
        """The starting model as a teacher: the learner with its adapter off, if there is one."""
        if not self._has_learner:
            return self._load(key, self._student, resources)
        return TeacherModel("base", self._student.vocabulary, self._student.context)

    def _load(self, key: str, source: ModelSource, _: ExitStack) -> TeacherModel:
        settings = self._settings
        with components.prefixed_errors(key):
            engine = Engine(
                source,
                None,
                longest=min(self._longest, source.context or self._longest),
                device=settings.device,
                dtype=settings.dtype,
                quantize=settings.quantize if source is self._student else None,
                learns=False,
                images=key in self._first_image,
            )
        return TeacherModel(engine.exact_sampler(), source.vocabulary, source.context)

    def _connect(self, key: str, urls: list[str], resources: ExitStack) -> TeacherModel:
        from covey.backends.vllm.teacher import VllmTeacher

        timeout = self._settings.sampler.timeout
        with components.prefixed_errors(f"{key}.url"):
            teacher = VllmTeacher(
                urls, self._student, timeout, resources, self._first_image.get(key)
            )
        return TeacherModel(teacher, teacher.vocabulary, teacher.context)


def teacher_source(settings: Settings, teacher: TeacherSettings) -> ModelSource:
    """Inspect a teacher's model, without loading its weights."""
    source = inspect_model(teacher.model, None, (), settings.trust_remote_code, teacher.revision)
    return replace(source, processor_options=settings.processor)


def _require_same_ids(key: str, student: ModelSource, teacher: ModelSource) -> None:
    """Refuse a teacher whose token ids differ from the student's.

    A teacher may have further tokens, and either model may have more padding.
    """
    teacher_tokens = {number: token for token, number in teacher.tokenizer.get_vocab().items()}
    student_ids = student.tokenizer.get_vocab().items()
    if differing := sorted(
        (n, token) for token, n in student_ids if teacher_tokens.get(n) != token
    ):
        number, token = differing[0]
        theirs = repr(teacher_tokens[number]) if number in teacher_tokens else "missing"
        raise InputError(
            f"{key}.model: {teacher.name} has other token ids than the student, so its scores "
            f"would mean nothing. {len(differing):,} differ: the student's {number} is {token!r}, "
            f"and the teacher's is {theirs}. "
            "Choose a teacher with the student's tokenizer."
        )
