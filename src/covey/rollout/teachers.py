"""Ask teachers what they think of each sampled token."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from covey.contracts import Learner, Scorer
from covey.data.rows import is_blank, lookup, normalize_name
from covey.errors import InputError
from covey.maths.importance import k3
from covey.types import Episode, Example, Group, Metrics, Sampling, TrainSequence

_PROMPT_COLUMN = "teacher_prompt"

Reword = Callable[[Example, Episode | None, str], Sequence[int]]
"""The ids of an episode's first prompt, with this text in place of its last user message."""


class TeacherModel(NamedTuple):
    """A teacher that is ready to score, and how much it can read."""

    scorer: Scorer | Literal["policy", "base"]
    """A name stands for the learner's own model, with its adapter on or off."""
    vocabulary: int
    context: int | None


@dataclass(eq=False)
class Teacher:
    name: str
    start: Callable[[ExitStack], TeacherModel]
    tags: frozenset[str] = frozenset()
    """With none, it takes every row."""
    tag_column: str = "dataset"
    needs_prompt: bool = False
    """It is the policy itself, which has nothing to add to a row with no `teacher_prompt`."""
    reader: TeacherModel | None = None

    def takes(self, example: Example) -> bool:
        return not self.tags or str(lookup(example.columns, self.tag_column)) in self.tags


@dataclass
class Teachers:
    """One stage's teachers. With none, every method does nothing."""

    members: Sequence[Teacher] = ()
    reword: Reword | None = None
    temperature: float = 1.0
    longest: int = 0
    """The most tokens that an episode can have, as the student or a teacher reads it."""
    _warned: set[Teacher] = field(default_factory=set)

    def describe(self) -> str:
        return ", ".join(
            f"{each.name} for {'/'.join(sorted(each.tags))}" if each.tags else each.name
            for each in self.members
        )

    def teacher_of(self, example: Example) -> Teacher | None:
        if not self.members:
            return None
        found = [each for each in self.members if each.takes(example)]
        if len(found) != 1:
            raise InputError(f"{example.source}: {self._no_single_teacher(example, found)}")
        return None if found[0].needs_prompt and _teacher_prompt(example) is None else found[0]

    def open(self, resources: ExitStack) -> None:
        """Load or reach them, before the student takes the memory that is left."""
        for teacher in self.members:
            teacher.reader = teacher.reader or teacher.start(resources)

    async def score(
        self, groups: Sequence[Group], learner: Learner | None, policy: Scorer | None = None
    ) -> None:
        """Fill in each episode's `teacher_logprobs`. `policy` stands in for a missing learner."""
        pupils: dict[Teacher, list[tuple[Example, Episode]]] = defaultdict(list)
        for group in groups:
            if teacher := self.teacher_of(group.example):
                sampled = (e for e in group.episodes if e.trainable and not e.injected)
                pupils[teacher] += [(group.example, episode) for episode in sampled]
        # Local teachers compute in turn, on this thread; only servers' waits overlap.
        await asyncio.gather(*(self._score(*each, learner, policy) for each in pupils.items()))

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        if not self.members:
            return {}
        taught = [e for group in groups for e in group.episodes if e.teacher_logprobs is not None]
        if not taught:
            return {"teacher_kl": None, "teacher_unread": None}
        values = torch.cat([_distance(episode) for episode in taught])
        unread = values.isnan()
        return {
            "teacher_kl": None if unread.all() else values.nanmean().item(),
            "teacher_unread": unread.float().mean().item(),
        }

    async def _score(
        self,
        teacher: Teacher,
        pupils: Sequence[tuple[Example, Episode]],
        learner: Learner | None,
        policy: Scorer | None,
    ) -> None:
        reader = teacher.reader
        assert reader is not None, "open() comes first"
        texts = [self._as_shown(*pupil) for pupil in pupils]
        ends = [_readable(tokens, reader) for tokens, _ in texts]
        traces = [self._trace(*text, end) for text, end in zip(texts, ends, strict=True)]
        asked = [trace for trace in traces if len(trace.targets)]
        answers = iter(await _ask(reader, asked, learner, policy) if asked else ())
        for (_, episode), (_, mask), trace in zip(pupils, texts, traces, strict=True):
            read, end = len(trace.targets), len(trace.tokens)
            episode.teacher_logprobs = scores = torch.full((sum(mask),), torch.nan)
            if read:
                scores[:read] = next(answers)
            if read == len(scores):
                continue
            if end == reader.context:
                self._warn_of_context(teacher, reader)
            elif mask[end]:
                scores[read] = -torch.inf  # The teacher would never write an id that it lacks.

    def _as_shown(self, example: Example, episode: Episode) -> tuple[list[int], list[int]]:
        """The tokens and the mask that the teacher is shown."""
        if (question := _teacher_prompt(example)) is None:
            return episode.tokens, episode.mask
        assert self.reword is not None
        prompt, start = self.reword(example, episode, question), episode.mask.index(1)
        return [*prompt, *episode.tokens[start:]], [0] * len(prompt) + episode.mask[start:]

    def _trace(self, tokens: list[int], mask: list[int], end: int) -> TrainSequence:
        tokens, mask = tokens[:end], mask[:end]
        targets = [token for token, scored in zip(tokens, mask, strict=True) if scored]
        column = torch.tensor(targets, dtype=torch.int64)[:, None]
        return TrainSequence(tokens, mask, column, Sampling(self.temperature))

    def _warn_of_context(self, teacher: Teacher, reader: TeacherModel) -> None:
        if teacher not in self._warned:
            self._warned.add(teacher)
            logging.getLogger("covey").warning(
                "The teacher (%s) reads only %d tokens, and an episode is longer. Tokens past that "
                "learn from their reward alone; teacher_unread is their share.",
                *(teacher.name, reader.context),
            )

    def _no_single_teacher(self, example: Example, found: Sequence[Teacher]) -> str:
        if found:
            names = " and ".join(f"teachers[{self.members.index(each)}]" for each in found)
            return f"the row matches {names}. Give each tag to one teacher."
        column = self.members[0].tag_column
        if is_blank(tag := lookup(example.columns, column)):
            return f"the row has no {column!r} to choose its teacher by. Add it, or set tag_column."
        known = ", ".join(sorted(tag for each in self.members for tag in each.tags))
        return f"no teacher has this row's {column}, {str(tag)!r}, in its tags. They have: {known}."


def teacher_prompts(examples: Sequence[Example]) -> list[tuple[Example, str]]:
    """The examples that have one, each with its text."""
    columns = set(chain.from_iterable(example.columns for example in examples))
    if _PROMPT_COLUMN not in map(normalize_name, columns):
        return []
    return [(example, text) for example in examples if (text := _teacher_prompt(example))]


def _teacher_prompt(example: Example) -> str | None:
    if is_blank(text := lookup(example.columns, _PROMPT_COLUMN)):
        return None
    if not isinstance(text, str):
        raise InputError(
            f"{example.source}: teacher_prompt must be text, since it takes the place of the last "
            f"user message, but it is a {type(text).__name__}."
        )
    return text


def _readable(tokens: Sequence[int], reader: TeacherModel) -> int:
    """How many tokens come before the context's end, and before any id that the teacher lacks.

    Models with one tokenizer pad their vocabularies differently, and a student can sample padding.
    """
    tokens = tokens[: reader.context]
    return next((at for at, token in enumerate(tokens) if token >= reader.vocabulary), len(tokens))


async def _ask(
    reader: TeacherModel,
    traces: Sequence[TrainSequence],
    learner: Learner | None,
    policy: Scorer | None,
) -> list[Tensor]:
    if isinstance(reader.scorer, str) and learner is not None:
        found = learner.logprobs(traces, reference=reader.scorer == "base")
        return [scores.untruncated for scores in found]
    scorer = policy if isinstance(reader.scorer, str) else reader.scorer
    assert scorer is not None
    return await asyncio.gather(
        *(scorer.score(each.tokens, each.mask, each.sampling.temperature) for each in traces)
    )


def _distance(episode: Episode) -> Tensor:
    """[n] estimates of KL(policy, teacher), NaN where the teacher has no opinion."""
    assert episode.start_logprobs is not None and episode.teacher_logprobs is not None
    return k3(episode.start_logprobs, episode.teacher_logprobs)
