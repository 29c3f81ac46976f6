"""Build an episode's tokens turn by turn, from sampled replies and an environment's messages.

Tokens are only appended, and the conversation is never tokenized again. So each reply is trained on
the ids that were sampled, in the context that it had.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from covey.replies import with_reply
from covey.types import Completion, Episode, Finish, Message, ReplyParts, Step, TopK, Turn


class Transcript:
    """The tokens, loss mask and messages of an episode in progress."""

    def __init__(self, version: int, *, sampled: bool) -> None:
        """`sampled` is False for a reference response, which has no log-probabilities."""
        self.tokens: list[int] = []
        self.first_prompt_len = 0
        self.messages: list[Message] = []
        self.turns: list[Turn] = []
        self.text = ""
        """The text of the last reply."""
        self.parts = ReplyParts("")
        """The last reply's reasoning, content and tool calls."""
        self._version = version
        self._sampled = sampled
        self._mask: list[int] = []
        self._completions: list[Completion] = []
        self._info: dict[str, Any] = {}

    def add_context(self, tokens: Sequence[int], messages: Sequence[Message]) -> None:
        """Append tokens that are not trained on: the first prompt, or an observation."""
        self.tokens += tokens
        self._mask += [0] * len(tokens)
        self.messages += messages
        if not self.turns:
            self.first_prompt_len = len(self.tokens)

    def add_reply(
        self, tokens: Sequence[int], text: str, parts: ReplyParts, finish: Finish = "stop"
    ) -> None:
        """Append a reply, whose tokens are trained on, as a new turn."""
        self.tokens += tokens
        self._mask += [1] * len(tokens)
        self.messages = with_reply(self.messages, text)
        self.turns.append(Turn(len(tokens), 0.0, finish))
        self.text, self.parts = text, parts

    def add_completion(self, completion: Completion, text: str, parts: ReplyParts) -> None:
        """Append a sampled reply, and keep its log-probabilities."""
        self._completions.append(completion)
        self.add_reply(completion.tokens, text, parts, completion.finish)

    def drop_prompt_end(self, count: int) -> None:
        """Remove the last tokens of a generation prompt, before a reply that replaces them."""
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
        entropies = [each.entropy for each in completions if each.entropy is not None]
        return Episode(
            tokens=self.tokens,
            mask=self._mask,
            logprobs=_concatenated([each.logprobs for each in completions])
            if self._sampled
            else None,
            entropy=_concatenated(entropies) if entropies else None,
            head=_concatenated_heads([each.head for each in completions if each.head is not None]),
            text=self.text,
            finish=self.turns[-1].finish if self.turns else "stop",
            version=min((each.version for each in completions), default=self._version),
            routes=completions[-1].routes if completions else None,
            parts=self.parts,
        )

    def conversation(self, tools: Sequence[dict[str, Any]], failure: str | None) -> Episode:
        """The finished episode, with the turns, messages and other fields of an environment."""
        return replace(
            self.episode(),
            turns=self.turns,
            messages=self.messages,
            tools=list(tools),
            env_info=self._info,
            failure=failure,
        )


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
