"""Build an episode's tokens turn by turn, from sampled replies and an environment's messages.

Tokens are only appended, and the conversation is never tokenized again. So each reply is trained on
the ids that were sampled, in the context that it had.
"""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.images import ImageSpan, moved
from covey.replies import parsed_reply, with_reply
from covey.rollout.template import Schemas
from covey.types import Completion, Episode, Finish, Message, ReplyParts, Step, TopK, Turn


class Transcript:
    """The tokens, loss mask and messages of an episode in progress."""

    def __init__(self, version: int, *, sampled: bool) -> None:
        """`sampled` is False for a reference response, which has no log-probabilities."""
        self.tokens: list[int] = []
        self.images: tuple[ImageSpan, ...] = ()
        self.first_prompt_len = 0
        self.messages: list[Message] = []
        self.turns: list[Turn] = []
        self.text = ""
        """The text of the last reply."""
        self.parts = ReplyParts("")
        """The last reply's reasoning, content and tool calls."""
        self.end_is_replaced = False
        """Whether a later transcript has the template's token in place of the last end token."""
        self._version = version
        self.sampled = sampled
        self._mask: list[int] = []
        self._parsed_replies: list[Message] = []
        self._completions: list[Completion] = []
        self._info: dict[str, Any] = {}

    def add_context(
        self, tokens: Sequence[int], messages: Sequence[Message], images: Sequence[ImageSpan] = ()
    ) -> None:
        """Append tokens that are not trained on: the first prompt, or an observation.

        `images` are indexed into these tokens.
        """
        self.images += moved(images, len(self.tokens))
        if not self.tokens:
            self.first_prompt_len = len(tokens)
        self.tokens += tokens
        self._mask += [0] * len(tokens)
        self.messages += messages

    def add_reply(
        self, tokens: Sequence[int], text: str, parts: ReplyParts, finish: Finish = "stop"
    ) -> None:
        """Append a reply, whose tokens are trained on, as a new turn."""
        self.tokens += tokens
        self._mask += [1] * len(tokens)
        self.messages = with_reply(self.messages, text)
        self._parsed_replies.append(parsed_reply(self.messages[-1], text, parts))
        self.turns.append(Turn(len(tokens), 0.0, finish))
        self.text, self.parts = text, parts

    def add_completion(self, completion: Completion, text: str, parts: ReplyParts) -> None:
        """Append a sampled reply, and keep its log-probabilities."""
        self._completions.append(completion)
        self.add_reply(completion.tokens, text, parts, completion.finish)

    def fork(self) -> "Transcript":
        """A transcript with this one's tokens and messages as its context, and no turns yet."""
        fork = Transcript(self._version, sampled=self.sampled)
        fork.add_context(self.tokens, self.messages, self.images)
        fork.first_prompt_len = self.first_prompt_len
        return fork

    def tail(self, start: int) -> "Transcript":
        """This transcript without the first `start` tokens of its context, to save memory.

        Its `images` keep their places in the whole transcript.
        """
        tail = copy(self)
        tail.tokens, tail._mask = self.tokens[start:], self._mask[start:]
        return tail

    def with_prefix(self, tokens: list[int]) -> "Transcript":
        """The whole transcript, from its `tail` and the tokens that were left out."""
        whole = copy(self)
        whole.tokens, whole._mask = tokens + self.tokens, [0] * len(tokens) + self._mask
        return whole

    def leads_to(self, later: "Transcript") -> bool:
        """Whether the context of the later transcript's replies begins with all these tokens.

        An end token that the template replaces does not count.
        """
        length = len(self.tokens)
        kept = length - self.end_is_replaced
        return (
            length <= later._mask.index(1)
            and later.tokens[:kept] == self.tokens[:kept]
            and tuple(span for span in later.images if span.start < length) == self.images
        )

    def followed_by(self, later: "Transcript") -> "Transcript":
        """One transcript with the replies of this one, and of one that it `leads_to`."""
        first = copy(self)
        if later.tokens[len(self.tokens) - 1] != self.tokens[-1]:
            first.tokens, first._mask = list(self.tokens), list(self._mask)
            first.turns, first._completions = list(self.turns), list(self._completions)
            first.drop_end_token()
        whole = copy(later)
        whole._mask = first._mask + later._mask[len(first._mask) :]
        whole.turns = first.turns + later.turns
        whole._completions = first._completions + later._completions
        return whole

    def drop_prompt_end(self, count: int) -> None:
        """Remove the last tokens of the context, before tokens that replace them."""
        del self.tokens[len(self.tokens) - count :], self._mask[len(self._mask) - count :]
        self.first_prompt_len = min(self.first_prompt_len, len(self.tokens))

    def drop_end_token(self) -> None:
        """Remove the last reply's end token, which is then not trained on."""
        del self.tokens[-1], self._mask[-1]
        self.turns[-1] = replace(self.turns[-1], sampled=self.turns[-1].sampled - 1)
        if self._completions:
            self._completions[-1] = _without_last_token(self._completions[-1])

    def record_step(self, step: Step) -> None:
        """Record the environment's reward, `done` and `info` for the last reply."""
        self.turns[-1] = replace(self.turns[-1], reward=step.reward, done=step.done)
        self._info |= step.info

    def episode(self) -> Episode:
        """The finished episode, without the fields that only an environment fills."""
        completions = self._completions
        return Episode(
            tokens=self.tokens,
            mask=self._mask,
            logprobs=_concatenated([each.logprobs for each in completions])
            if self.sampled
            else None,
            entropy=_joined([each.entropy for each in completions]),
            head=_concatenated_heads([each.head for each in completions if each.head is not None]),
            text=self.text,
            finish=self.turns[-1].finish if self.turns else "stop",
            version=min((each.version for each in completions), default=self._version),
            routes=completions[-1].routes if completions else None,
            parts=self.parts,
            images=self.images,
        )

    def conversation(self, tools: Sequence[dict[str, Any]], failure: str | None) -> Episode:
        """The finished episode, with the turns, messages and other fields of an environment."""
        return replace(
            self.episode(),
            turns=self.turns,
            messages=self.messages,
            earlier_replies=self._parsed_replies[:-1],
            tools=list(tools),
            env_info=self._info,
            failure=failure,
        )


class ReplyOptions(NamedTuple):
    """What one reply is asked for with, besides its context and the run's settings."""

    tools: Schemas
    number: int
    """How many replies were asked for before this one."""
    key: int
    """Tells the reply from the episode's others, and so decides its seed."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


AddReply = Callable[[Transcript, ReplyOptions], Coroutine[Any, Any, None]]
"""Adds the next reply to a transcript: a sampled one, or the row's reference response."""


def branched_episode(replies: Iterable[Transcript], last: Transcript) -> Episode:
    """Join transcripts of one reply each, shortest context first, into as few branches as may be.

    `last` is the one whose text, messages and parts are the episode's.
    """
    branches: list[Transcript] = []
    for reply in replies:
        before = (index for index, branch in enumerate(branches) if branch.leads_to(reply))
        index = max(before, key=lambda index: len(branches[index].tokens), default=None)
        if index is None:
            branches.append(reply)
        else:
            branches[index] = branches[index].followed_by(reply)
    turns = [turn for branch in branches for turn in branch.turns]
    parts = [branch.episode() for branch in branches]
    starts = list(accumulate(len(part.tokens) for part in parts[:-1]))
    placed = map(moved, (part.images for part in parts), [0, *starts])
    return Episode(
        tokens=[token for part in parts for token in part.tokens],
        mask=[bit for part in parts for bit in part.mask],
        logprobs=_joined([part.logprobs for part in parts]),
        entropy=_joined([part.entropy for part in parts]),
        head=_concatenated_heads([part.head for part in parts if part.head is not None]),
        text=last.text,
        finish=last.turns[-1].finish,
        version=min(part.version for part in parts),
        routes=_joined([part.routes for part in parts]),
        turns=turns,
        messages=last.messages,
        parts=last.parts,
        images=tuple(span for spans in placed for span in spans),
        branch_starts=starts,
        branch_messages=[branch.messages for branch in branches] if len(branches) > 1 else [],
        last_turn=next(index for index, turn in enumerate(turns) if turn is last.turns[-1]),
    )


def _joined(tensors: list[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return _concatenated(present) if present else None


def _without_last_token(completion: Completion) -> Completion:
    head, entropy = completion.head, completion.entropy
    return replace(
        completion,
        tokens=completion.tokens[:-1],
        logprobs=completion.logprobs[:-1],
        entropy=None if entropy is None else entropy[:-1],
        head=head and TopK(head.ids[:-1], head.logprobs[:-1], head.complete[:-1]),
    )


def _concatenated(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors or [torch.zeros(0)])


def _concatenated_heads(heads: list[TopK]) -> TopK | None:
    if not heads:
        return None
    return TopK(
        _concatenated([head.ids for head in heads]),
        _concatenated([head.logprobs for head in heads]),
        _concatenated([head.complete for head in heads]),
    )
