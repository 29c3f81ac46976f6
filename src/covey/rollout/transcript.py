"""An episode while it is being played."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from covey.replies import with_reply
from covey.types import Completion, Episode, Finish, Message, ReplyParts, Step, TopK, Turn


class Transcript:
    """The tokens and messages so far. Each turn is trained in the context that it had."""

    def __init__(self, version: int, *, sampled: bool) -> None:
        self.tokens: list[int] = []
        self.opening = 0
        """How many of the tokens are the first prompt."""
        self.turns: list[Turn] = []
        self.text = ""
        """The text of the last reply."""
        self.parts = ReplyParts("")
        """The last reply's reasoning, content and tool calls."""
        self._version = version
        self._sampled = sampled
        self._mask: list[int] = []
        self._completions: list[Completion] = []
        self.messages: list[Message] = []
        self._info: dict[str, Any] = {}

    def see(self, tokens: Sequence[int], messages: Sequence[Message]) -> None:
        self.tokens += tokens
        self._mask += [0] * len(tokens)
        self.messages += messages
        if not self.turns:
            self.opening = len(self.tokens)

    def say(
        self, tokens: Sequence[int], text: str, parts: ReplyParts, finish: Finish = "stop"
    ) -> None:
        self.tokens += tokens
        self._mask += [1] * len(tokens)
        self.messages = with_reply(self.messages, text)
        self.turns.append(Turn(len(tokens), 0.0, finish))
        self.text, self.parts = text, parts

    def say_sampled(self, completion: Completion, text: str, parts: ReplyParts) -> None:
        self._completions.append(completion)
        self.say(completion.tokens, text, parts, completion.finish)

    def drop_prompt_end(self, count: int) -> None:
        """Take back the last tokens of a generation prompt, before a reply that replaces them."""
        del self.tokens[len(self.tokens) - count :], self._mask[len(self._mask) - count :]
        self.opening = min(self.opening, len(self.tokens))

    def drop_end_token(self) -> None:
        """Take back the last reply's end token, which is then not trained."""
        del self.tokens[-1], self._mask[-1]
        self.turns[-1] = replace(self.turns[-1], sampled=self.turns[-1].sampled - 1)
        if self._completions:
            self._completions[-1] = _without_last_token(self._completions[-1])

    def score(self, step: Step) -> None:
        self.turns[-1] = replace(self.turns[-1], reward=step.reward, done=step.done)
        self._info |= step.info

    def episode(self) -> Episode:
        completions = self._completions
        entropies = [each.entropy for each in completions if each.entropy is not None]
        return Episode(
            tokens=self.tokens,
            mask=self._mask,
            logprobs=_joined([each.logprobs for each in completions]) if self._sampled else None,
            entropy=_joined(entropies) if entropies else None,
            head=_joined_heads([each.head for each in completions if each.head is not None]),
            text=self.text,
            finish=self.turns[-1].finish if self.turns else "stop",
            version=min((each.version for each in completions), default=self._version),
            routes=completions[-1].routes if completions else None,
            parts=self.parts,
        )

    def conversation(self, tools: Sequence[dict[str, Any]], failure: str | None) -> Episode:
        """The episode, with all that an environment adds to it."""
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


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors or [torch.zeros(0)])


def _joined_heads(heads: list[TopK]) -> TopK | None:
    if not heads:
        return None
    return TopK(
        _joined([head.ids for head in heads]),
        _joined([head.logprobs for head in heads]),
        _joined([head.complete for head in heads]),
    )
