"""Answer the chat requests of an agent's episode, and join their replies into an `Episode`.

A request that repeats an earlier reply's conversation goes on from that reply's tokens, as an
environment's next turn does. Any other request is tokenized afresh. Either way the reply gets its
own `Transcript`, and only when the episode ends are those chained into branches. So seeds, branches
and their order depend on what was asked, and not on when.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from itertools import chain, count, islice

from covey.agents import AgentResult, ChatReply, ChatRequest, RequestError
from covey.data.image_columns import column_images
from covey.envs import EnvError
from covey.envs.session import report_failure
from covey.errors import InputError
from covey.images import images_in, keyed
from covey.models.source import ModelSource
from covey.replies import reply_message
from covey.rollout.chat_messages import begins_with, with_call_ids
from covey.rollout.template import Schemas, prefill
from covey.rollout.tokenization import PromptTooLong
from covey.rollout.transcript import AddReply, ReplyOptions, Transcript, branched_episode
from covey.rollout.turns import TurnTokenizer
from covey.runtime.notices import warn
from covey.seeds import derive
from covey.types import Episode, Example, Message

_EMPTY_REPLY: Message = {"role": "assistant", "content": ""}


@dataclass(frozen=True)
class _Exchange:
    """One request that has been answered."""

    earlier: "_Exchange | None"
    """The exchange whose tokens this one goes on from."""
    tail: Transcript
    """The transcript, from the last token of `earlier` on, which the template may have replaced.

    With all their tokens, an episode's exchanges would take memory quadratic in its length.
    """
    length: int
    """The number of tokens in the whole transcript."""
    tools: Schemas
    order: tuple[int, ...]
    """The length of the prompt, then the seed: a sort key in which a reply follows its history."""
    can_continue: bool
    """False if the tokens end with the client's stop string, which the agent never saw."""
    arrivals: int
    """How many requests had arrived when the reply ended."""
    round: int
    """One more than the highest round among the replies that had ended when the request came."""
    context: Context
    """The context variables after the reply, in which a sampler may note who holds its KV cache."""

    def transcript(self) -> Transcript:
        """The prompt and the reply. Only that reply is in its loss mask."""
        pieces, exchange = [], self.earlier
        while exchange:
            pieces.append(exchange.tail.tokens[:-1])
            exchange = exchange.earlier
        return self.tail.with_prefix(list(chain.from_iterable(reversed(pieces))))


class AgentEpisode:
    """One episode of an agent. `complete` answers its requests, and `finish` gives the result.

    Args:
        empty: A transcript with no tokens, from which each fresh conversation starts.
        tokens_left: How many more tokens a transcript may gain.
        max_turns: The most replies in the episode, over all its branches.
    """

    def __init__(
        self,
        example: Example,
        source: ModelSource,
        tokenizer: TurnTokenizer,
        empty: Transcript,
        reply: AddReply,
        tokens_left: Callable[[Transcript], int],
        max_turns: int,
    ) -> None:
        self._example = replace(example, tools=())  # The model sees only a request's tools.
        self._source = source
        self._tokenizer = tokenizer
        self._empty = empty
        self._reply = reply
        self._tokens_left = tokens_left
        self._max_turns = max_turns
        self._exchanges: list[_Exchange] = []
        self._seeds: set[int] = set()
        """The seed of each request that is answered or pending."""
        self._arrivals = 0
        self._limit: str | None = None
        """Why a request was last refused, if one has run into a limit on turns or tokens."""
        self._went_on = False
        """Whether another request has come since that refusal."""

    async def complete(self, request: ChatRequest) -> list[ChatReply]:
        """Sample a request's replies. A request that is refused or cancelled leaves no trace."""
        self._went_on = True
        if (used := len(self._seeds)) + request.n > self._max_turns:
            raise self._refusal(
                "max_turns_exceeded",
                f"The episode may have {self._max_turns} replies (rollout.max_turns): it has had "
                f"{used}, and this request asks for {request.n} more.",
            )
        if request.messages[-1]["role"] == "assistant" and not request.continue_final_message:
            # That turn is finished, and an empty message after it begins the next.
            request = replace(request, messages=[*request.messages, _EMPTY_REPLY])
        prompt, earlier = self._prompt(request)
        identity = keyed(prompt.tokens, prompt.images)
        asked = derive(*identity, str((request.max_tokens, request.stop)))
        # Identical requests get different seeds, so that they are independent samples.
        unused = (each for n in count() if (each := derive(asked, n)) not in self._seeds)
        seeds = list(islice(unused, request.n))
        choices, tasks = [], []
        for number, seed in enumerate(seeds, used):
            options = ReplyOptions(request.tools, number, seed, request.max_tokens, request.stop)
            transcript = prompt.fork()
            context = earlier.context.copy() if earlier else copy_context()
            choices.append((transcript, seed, context))
            tasks.append(asyncio.create_task(self._reply(transcript, options), context=context))
        self._seeds.update(seeds)
        self._arrivals += 1
        round_ = 1 + max((each.round for each in self._exchanges), default=0)
        try:
            for error in filter(None, await asyncio.gather(*tasks, return_exceptions=True)):
                raise error
        except BaseException as error:
            self._seeds.difference_update(seeds)
            if isinstance(error, EnvError):
                raise self._too_long(str(error)) from None
            raise
        return [
            self._record(request, transcript, earlier, seed, round_, context)
            for transcript, seed, context in choices
        ]

    def finish(self, result: AgentResult) -> Episode:
        """The episode of the replies so far, given how the agent function ended.

        An agent that a limit has stopped is unfinished, like an environment's episode at that
        limit, and has not failed.
        """
        exchanges = sorted(self._exchanges, key=lambda each: each.order)
        error = result.error
        if error is None and not exchanges:
            cause = self._limit or "point its client at the base_url and api_key that it is given"
            error = EnvError("the agent got no reply from the model", cause)
        elif error and exchanges and result.gave_up and self._stopped_by_limit(error):
            self._report_limit(error)
            error = None
        if error:
            report_failure(error, self._example, "agent")
        failure = None if error is None else str(error)
        if not exchanges:
            return self._empty.conversation((), failure)
        # Of replies that were pending together, none is later than another.
        in_time = sorted(exchanges, key=lambda each: (each.arrivals, each.order))
        first, last = in_time[0], in_time[-1]
        episode = branched_episode((each.transcript() for each in exchanges), last.transcript())
        if not episode.images:
            _warn_of_unsent_images(self._example)
        episode.branch_order = _branch_order(exchanges, episode.branch_messages)
        turns = [replace(turn, reward=None) for turn in episode.turns]
        turns[-1] = replace(turns[-1], reward=result.reward, done=result.error is None)
        asked, tools = first.tail.messages[:-1], list(last.tools)
        return replace(episode, turns=turns, first_request=asked, tools=tools, failure=failure)

    def _stopped_by_limit(self, error: EnvError) -> bool:
        """Whether a limit refused the last request, or an earlier one that the error quotes."""
        return self._limit is not None and (not self._went_on or self._quotes_limit(error))

    def _quotes_limit(self, error: EnvError) -> bool:
        return str(self._limit).partition(":")[0] in str(error)

    def _report_limit(self, error: EnvError) -> None:
        """Warn of an agent's end at a limit. Another error than the refusal may be a bug."""
        if not self._empty.sampled:
            return
        cause = (
            error if self._quotes_limit(error) else f"{self._limit} Then {error}\n{error.details}"
        )
        warn(
            f"agent limit: {error.kind}",
            f"{self._example.source or self._example.id}: the agent ended at a limit, so the "
            f"episode counts as unfinished. This is shown once. {cause}".rstrip(),
        )

    def _prompt(self, request: ChatRequest) -> tuple[Transcript, _Exchange | None]:
        """A transcript of the request's prompt, and any exchange whose tokens it goes on from."""
        earlier = self._continued(request)
        if earlier and (transcript := self._after(earlier.transcript(), request)):
            return transcript, earlier
        example = replace(self._example, source="messages")  # Errors name the request's field.
        try:
            prompt = self._tokenizer.conversation(example, request.messages, request.tools)
        except PromptTooLong as error:
            raise self._too_long(str(error)) from None
        except InputError as error:
            raise RequestError(400, "invalid_prompt", str(error), "messages") from None
        transcript = self._empty.fork()
        transcript.add_context(prompt.tokens, request.messages, prompt.images)
        return transcript, None

    def _continued(self, request: ChatRequest) -> _Exchange | None:
        """The exchange whose conversation is the longest unchanged beginning of the request's."""
        messages = request.messages
        if messages[-1]["role"] == "assistant":  # Only a whole prompt can begin the reply.
            return None

        def closeness(exchange: _Exchange) -> tuple[int, bool, tuple[int, ...]]:
            # Replies with equal content may still differ in their reasoning or their calls' ids.
            said = exchange.tail.messages
            return len(said), messages[len(said) - 1 : len(said)] == said[-1:], exchange.order

        for exchange in sorted(self._exchanges, key=closeness, reverse=True):
            said = exchange.tail.messages
            if (
                exchange.can_continue
                and exchange.tools == request.tools
                and begins_with(messages, said)
                and messages[len(said)]["role"] != "assistant"
            ):
                return exchange
        return None

    def _after(self, earlier: Transcript, request: ChatRequest) -> Transcript | None:
        """Append the request's new messages to a reply. None if the template cannot do that."""
        added, room = request.messages[len(earlier.messages) :], self._tokens_left(earlier)
        try:
            observation = self._tokenizer.observation(earlier, added, request.tools, room)
        except EnvError:
            return None
        if observation is None:
            raise self._too_long(
                f"after the {len(earlier.tokens):,} tokens up to its last reply, the model's "
                f"context and rollout.max_episode_tokens leave room for only {room:,}"
            )
        transcript = earlier.fork()
        if observation.replaces_end_token:
            transcript.drop_prompt_end(1)
        transcript.add_context(observation.tokens, added, observation.images)
        return transcript

    def _record(
        self,
        request: ChatRequest,
        transcript: Transcript,
        earlier: _Exchange | None,
        seed: int,
        round_: int,
        context: Context,
    ) -> ChatReply:
        """Keep a transcript that has just been given its reply, and return that reply."""
        [turn], text = transcript.turns, transcript.text
        stopped = any(string in text for string in request.stop)
        if stopped:
            transcript.text = _before(text, request.stop)
            content = _before(transcript.parts.content, request.stop)
            transcript.parts = replace(transcript.parts, content=content)
        # An agent that offered no tools may have its own way to read calls.
        message = reply_message(transcript.text, transcript.parts, read_calls=bool(request.tools))
        message = with_call_ids(message, seed)
        transcript.messages[-1] = _after_prefill(message, request.messages)
        prompt, tokens = transcript.tokens[: -turn.sampled], transcript.tokens[-turn.sampled :]
        if earlier and prompt[earlier.length - 1] != earlier.tail.tokens[-1]:
            earlier.tail.end_is_replaced = True
        self._exchanges.append(
            _Exchange(
                earlier=earlier,
                tail=transcript.tail(earlier.length - 1 if earlier else 0),
                length=len(transcript.tokens),
                tools=earlier.tools if earlier else request.tools,  # Equal, so one copy is kept.
                order=(len(prompt), seed),
                can_continue=not stopped,
                arrivals=self._arrivals,
                round=round_,
                context=context,
            )
        )
        logprobs, source = transcript.episode().logprobs, self._source
        texts = []
        if request.logprobs:
            texts = [source.decode([token], source.special_tokens) for token in tokens]
        values = [0.0] * len(tokens) if logprobs is None else logprobs.tolist()
        return ChatReply(message, turn.finish, prompt, tokens, values, texts)

    def _too_long(self, cause: str) -> RequestError:
        message = f"The conversation exceeds the maximum context length: {cause}."
        return self._refusal("context_length_exceeded", message, "messages")

    def _refusal(self, code: str, message: str, param: str | None = None) -> RequestError:
        """The error for a request that has run into a limit. Clients do not retry its status."""
        self._limit, self._went_on = message, False
        return RequestError(400, code, message, param)


def _branch_order(exchanges: list[_Exchange], branches: list[list[Message]]) -> list[int]:
    """The branches' indices, by the round of the first request that each shares with no other.

    Requests that are made together have one round, however they arrive and whichever ends first.
    """
    continuations = Counter(id(each.earlier) for each in exchanges)

    def beginning(index: int) -> tuple[int, tuple[int, ...]]:
        exchange = next(each for each in exchanges if each.tail.messages is branches[index])
        while exchange.earlier and continuations[id(exchange.earlier)] == 1:
            exchange = exchange.earlier
        return exchange.round, exchange.order

    return sorted(range(len(branches)), key=beginning)


def _warn_of_unsent_images(example: Example) -> None:
    if images_in(example.messages) or column_images(example):
        warn(
            "agent images",
            f"{example.source or example.id}: the row has an image, and the agent sent the model "
            "no image. `prompt` is only text: send `messages`, or an image_url part of your own. "
            "This is shown once.",
        )


def _before(text: str, stop: tuple[str, ...]) -> str:
    """The text up to the first stop string, which OpenAI's protocol leaves out of a reply."""
    return min((text.partition(string)[0] for string in stop), key=len)


def _after_prefill(reply: Message, asked: list[Message]) -> Message:
    """The whole of the assistant's message, if the request had begun it."""
    return reply | {"content": asked[-1]["content"] + reply["content"]} if prefill(asked) else reply
