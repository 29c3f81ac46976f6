"""On-policy distillation: score the student's sampled tokens under teacher models.

A row's tags choose its teacher. If the row has a `teacher_prompt`, the teacher reads that in place
of the last user message, followed by the same sampled ids.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from covey.contracts import Learner, Scorer
from covey.data.rows import is_blank, lookup, normalize_name
from covey.errors import InputError
from covey.images import Image, ImageSpan, keyed, moved
from covey.maths.importance import k3
from covey.rollout.tokenization import Prompt
from covey.runtime.notices import WarnOnce
from covey.types import Episode, Example, Group, Metrics, Sampling, TrainSequence

_PROMPT_COLUMN = "teacher_prompt"

Reword = Callable[[Example, Episode | None, str], Prompt]
"""Gives an episode's first prompt, with a text in place of that of its last user message."""


class _Branch(NamedTuple):
    """One branch of an episode, as a teacher reads it."""

    tokens: list[int]
    mask: list[int]
    images: tuple[ImageSpan, ...]


class TeacherModel(NamedTuple):
    """A loaded teacher, with the size of its vocabulary and of its context."""

    scorer: Scorer | Literal["policy", "base"]
    """"policy" and "base" stand for the learner's model, with its LoRA adapter on and off."""
    vocabulary: int
    context: int | None


@dataclass(eq=False)
class Teacher:
    """One configured teacher: the rows that it scores, and how to load it."""

    name: str
    start: Callable[[ExitStack], TeacherModel]
    """Loads the model, or connects to its server."""
    tags: frozenset[str] = frozenset()
    """The values of `tag_column` whose rows this teacher scores. With none, it scores every row."""
    tag_column: str = "dataset"
    needs_prompt: bool = False
    """True if the teacher is the policy, which adds nothing to a row with no `teacher_prompt`."""
    model: TeacherModel | None = None
    check_images: Callable[[Sequence[Image]], None] = lambda images: None
    """Raises `InputError` unless the teacher can read these images in the student's tokens."""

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
    _warn_once: WarnOnce = field(default_factory=WarnOnce)

    def describe(self) -> str:
        """The teachers' names and tags, for the start-up summary."""
        return ", ".join(
            f"{each.name} for {'/'.join(sorted(each.tags))}" if each.tags else each.name
            for each in self.members
        )

    def teacher_of(self, example: Example) -> Teacher | None:
        """The example's teacher, if any. Refuses a row that matches no teacher, or several."""
        if not self.members:
            return None
        found = [each for each in self.members if each.takes(example)]
        if len(found) != 1:
            raise InputError(f"{example.source}: {self._no_single_teacher(example, found)}")
        return None if found[0].needs_prompt and _teacher_prompt(example) is None else found[0]

    def open(self, resources: ExitStack) -> None:
        """Load or connect to the teachers, before the student takes the remaining memory."""
        for teacher in self.members:
            teacher.model = teacher.model or teacher.start(resources)

    async def score(
        self, groups: Sequence[Group], learner: Learner | None, policy: Scorer | None = None
    ) -> None:
        """Fill in each episode's `teacher_logprobs`. `policy` stands in for a missing learner."""
        episodes: dict[Teacher, list[tuple[Example, Episode]]] = defaultdict(list)
        for group in groups:
            if teacher := self.teacher_of(group.example):
                sampled = (e for e in group.episodes if e.trainable and not e.injected)
                episodes[teacher] += [(group.example, episode) for episode in sampled]
        # Local teachers compute in turn, on this thread; only servers' waits overlap.
        await asyncio.gather(*(self._score(*each, learner, policy) for each in episodes.items()))

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        """The mean KL to the teachers per token, and the share of tokens they could not read."""
        if not self.members:
            return {}
        scored = [e for group in groups for e in group.episodes if e.teacher_logprobs is not None]
        if not scored:
            return {"teacher_kl": None, "teacher_unread": None}
        values = torch.cat([_kl_estimates(episode) for episode in scored])
        unread = values.isnan()
        return {
            "teacher_kl": None if unread.all() else values.nanmean().item(),
            "teacher_unread": unread.float().mean().item(),
        }

    async def _score(
        self,
        teacher: Teacher,
        episodes: Sequence[tuple[Example, Episode]],
        learner: Learner | None,
        policy: Scorer | None,
    ) -> None:
        """Fill in the `teacher_logprobs` of one teacher's episodes."""
        inputs = [self._teacher_branches(*each) for each in episodes]
        scores = iter(await self._score_branches(teacher, list(chain(*inputs)), learner, policy))
        for (_, episode), branches in zip(episodes, inputs, strict=True):
            episode.teacher_logprobs = torch.cat(list(islice(scores, len(branches))))

    async def _score_branches(
        self,
        teacher: Teacher,
        branches: Sequence[_Branch],
        learner: Learner | None,
        policy: Scorer | None,
    ) -> list[Tensor]:
        """Score each branch alone, as far as the teacher can read it. The rest is NaN."""
        model = teacher.model
        assert model is not None, "open() must be called first"
        teacher.check_images([span.image for each in branches for span in each.images])
        ends = [_readable_length(keyed(each.tokens, each.images), model) for each in branches]
        sequences = list(map(self._sequence, branches, ends))
        asked = [sequence for sequence in sequences if len(sequence.targets)]
        answers = iter(await _teacher_logprobs(model, asked, learner, policy) if asked else ())
        found = [torch.full((sum(each.mask),), torch.nan) for each in branches]
        for scores, branch, sequence, end in zip(found, branches, sequences, ends, strict=True):
            read = len(sequence.targets)
            if read:
                scores[:read] = next(answers)
            if read == len(scores):
                continue
            if end == model.context:
                self._warn_once(
                    teacher,
                    f"The teacher ({teacher.name}) reads only {end} tokens, and an episode is "
                    "longer. Tokens past that learn from their reward alone; teacher_unread is "
                    "their share.",
                )
            elif branch.mask[end]:
                scores[read] = -torch.inf  # The teacher would never write an id that it lacks.
        return found

    def _teacher_branches(self, example: Example, episode: Episode) -> list[_Branch]:
        """The episode's branches as the teacher reads them, with any `teacher_prompt` in place."""
        if (question := _teacher_prompt(example)) is None:
            return [_part(episode, branch) for branch in episode.branches]
        assert self.reword is not None and not episode.branch_starts
        prompt, images = self.reword(example, episode, question)
        rest = _part(episode, slice(episode.mask.index(1), len(episode.tokens)))
        images += moved(rest.images, len(prompt))
        return [_Branch([*prompt, *rest.tokens], [0] * len(prompt) + rest.mask, images)]

    def _sequence(self, branch: _Branch, end: int) -> TrainSequence:
        """The branch up to `end`, or up to the start of an image that `end` would cut."""
        end = min([end, *(span.start for span in branch.images if span.end > end)])
        tokens, mask = branch.tokens[:end], branch.mask[:end]
        images = tuple(span for span in branch.images if span.end <= end)
        targets = [token for token, scored in zip(tokens, mask, strict=True) if scored]
        column = torch.tensor(targets, dtype=torch.int64)[:, None]
        return TrainSequence(tokens, mask, column, Sampling(self.temperature), images=images)

    def _no_single_teacher(self, example: Example, found: Sequence[Teacher]) -> str:
        """The cause and the fix, for a row that matches no teacher or several."""
        if found:
            names = " and ".join(f"teachers[{self.members.index(each)}]" for each in found)
            return f"the row matches {names}. Give each tag to one teacher."
        column = self.members[0].tag_column
        if is_blank(tag := lookup(example.columns, column)):
            return f"the row has no {column!r} to choose its teacher by. Add it, or set tag_column."
        known = ", ".join(sorted(tag for each in self.members for tag in each.tags))
        return f"no teacher has this row's {column}, {str(tag)!r}, in its tags. They have: {known}."


def teacher_prompts(examples: Sequence[Example]) -> list[tuple[Example, str]]:
    """The examples that have a `teacher_prompt`, each with that text."""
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


def _part(episode: Episode, part: slice) -> _Branch:
    inside = (span for span in episode.images if part.start <= span.start < part.stop)
    return _Branch(episode.tokens[part], episode.mask[part], moved(inside, -part.start))


def _readable_length(tokens: Sequence[int], model: TeacherModel) -> int:
    """How many tokens come before the context's end, and before any id that the teacher lacks.

    Models with one tokenizer pad their vocabularies differently, and a student can sample padding.
    """
    tokens = tokens[: model.context]
    return next((at for at, token in enumerate(tokens) if token >= model.vocabulary), len(tokens))


async def _teacher_logprobs(
    model: TeacherModel,
    sequences: Sequence[TrainSequence],
    learner: Learner | None,
    policy: Scorer | None,
) -> list[Tensor]:
    """[n] untruncated log-probabilities for each sequence, from the learner or from a scorer."""
    if isinstance(model.scorer, str) and learner is not None:
        found = learner.logprobs(sequences, reference=model.scorer == "base")
        return [scores.untruncated for scores in found]
    scorer = policy if isinstance(model.scorer, str) else model.scorer
    assert scorer is not None
    return await asyncio.gather(
        *(scorer.score(s.tokens, s.mask, s.sampling.temperature, s.images) for s in sequences)
    )


def _kl_estimates(episode: Episode) -> Tensor:
    """[n] per-token estimates of KL(policy, teacher). NaN where the teacher could not read."""
    assert episode.start_logprobs is not None and episode.teacher_logprobs is not None
    return k3(episode.start_logprobs, episode.teacher_logprobs)
