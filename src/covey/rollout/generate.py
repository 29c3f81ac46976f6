"""Generate rollouts: a group of episodes for each example, with or without an environment."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from covey.contracts import Sampler
from covey.data.messages import has_prompt, last_question
from covey.envs import EnvError, Environment
from covey.errors import InputError
from covey.rewards.arguments import first_reply
from covey.rollout import references
from covey.rollout.template import ASKED, Schemas, prefill
from covey.rollout.tokenization import ChatTokenizer
from covey.rollout.transcript import Transcript
from covey.rollout.turns import TurnTokenizer
from covey.runtime.notices import warn
from covey.seeds import derive
from covey.types import Episode, Example, Group, Message, ReplyParts, Request, Sampling, Step

UNBOUNDED = 1 << 20
"""The token limit of an episode that neither the settings nor the model's context limit."""

_Prompt = tuple[int, ...]
_AddReply = Callable[[Transcript, Schemas], Awaitable[None]]
"""Adds the next reply to a transcript, given the tools on offer."""


@dataclass(frozen=True)
class EpisodeGenerator:
    """Runs episodes against a sampler, under one stage's rollout settings."""

    chat: ChatTokenizer
    group_size: int
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...] = ()
    top_logprobs: int = 0
    routes: bool = False
    environment: Environment | None = None
    max_turns: int = 1
    max_episode_tokens: int | None = None

    async def generate(
        self,
        sampler: Sampler,
        examples: Sequence[Example],
        version: int,
        where: tuple[int | str, ...],
        on_group: Callable[[Group], None] = lambda group: None,
        *,
        first: int = 0,
        with_reference: bool = False,
    ) -> list[Group]:
        """Sample a group of episodes for each example, all at once.

        - `where` is the examples' place in the run, such as (seed, step, round), and decides the
          seeds.
        - `on_group` gets each group as soon as it is whole, while others are still being sampled.
        - `first` is the index of the first example within that place.
        - `with_reference` adds the row's reference response to each group, as one more episode.
        """

        async def generate_group(index: int, example: Example, prompt: _Prompt) -> Group:
            places = ((*where, index, member) for member in range(self.group_size))
            episodes = [
                self._sample_episode(sampler, example, prompt, version, each) for each in places
            ]
            if with_reference:
                episodes.append(self.reference(example, version))
            group = Group(example, list(await asyncio.gather(*episodes)))
            on_group(group)
            return group

        prompts = self._prompts(examples)
        return await asyncio.gather(*map(generate_group, count(first), examples, prompts))

    async def reference(self, example: Example, version: int) -> Episode:
        """Make an episode of the row's reference response, as if the policy had sampled it."""
        replies = references.replies(example, several=self.environment is not None)

        async def reply(transcript: Transcript, tools: Schemas) -> None:
            asked = example
            if self.environment:  # The template writes a reply alike after any history.
                begun = transcript.messages[-1:] if prefill(transcript.messages) else []
                asked = replace(example, messages=[ASKED, *begun], tools=())
            message = replies[len(transcript.turns)]
            tokens, replaced = references.target(self.chat, asked, message)
            transcript.drop_prompt_end(replaced)
            if self.environment and len(tokens) > self._tokens_left(transcript):
                cause = "shorten it, or raise rollout.max_episode_tokens"
                raise EnvError("the reference response does not fit the episode", cause)
            text = references.text_of(self.chat, message, tokens)
            transcript.add_reply(tokens, text, self._parts(transcript, tokens, text, tools))

        [prompt], turns = self._prompts([example]), min(len(replies), self.max_turns)
        return await self._run_episode(
            example, prompt, Transcript(version, sampled=False), reply, turns
        )

    def reworded(self, example: Example, episode: Episode | None, question: str) -> _Prompt:
        """A teacher's prompt: the student's first prompt, with `question` as its last user message.

        Without an `episode`, the row's prompt is used. The limit on the student's prompts does not
        apply, since it would cut off a teacher's hint.
        """
        messages = list(example.messages)
        if episode and episode.turns:
            messages = episode.messages[: first_reply(episode)]
            if prefill(example.messages):
                messages.append(example.messages[-1])
        if not has_prompt(messages):
            messages.append({"role": "user", "content": ""})
        index = last_question(messages)
        messages[index] = asked = messages[index] | {"content": question}
        if self.environment is None:
            return self.chat.unlimited.prompts([replace(example, messages=messages)])[0]
        trusted = replace(example, messages=[*example.messages, asked])
        try:
            return self._unlimited_turn_tokenizer.conversation(
                trusted, messages, episode.tools if episode else ()
            )
        except EnvError as fault:
            raise InputError(f"{example.source}: with its teacher_prompt, {fault}") from None

    async def _sample_episode(
        self,
        sampler: Sampler,
        example: Example,
        prompt: _Prompt,
        version: int,
        place: tuple[int | str, ...],
    ) -> Episode:
        async def reply(transcript: Transcript, tools: Schemas) -> None:
            turn = len(transcript.turns)
            may_continue = self.environment is not None and turn + 1 < self.max_turns
            request = Request(
                tuple(transcript.tokens),
                derive(*place, turn),
                min(self.max_tokens, self._tokens_left(transcript)),
                version,
                self.sampling,
                self.stop,
                self.top_logprobs,
                shared_prefix_len=transcript.first_prompt_len if turn else 0,
                max_episode_tokens=self._token_budget(transcript) if may_continue else 0,
                routes=self.routes,
            )
            completion = await sampler.sample(request)
            text = self.chat.parser.text(completion.tokens, self.stop)
            parts = self._parts(transcript, completion.tokens, text, tools)
            transcript.add_completion(completion, text, parts)

        transcript = Transcript(version, sampled=True)
        return await self._run_episode(example, prompt, transcript, reply, self.max_turns)

    async def _run_episode(
        self,
        example: Example,
        prompt: _Prompt,
        transcript: Transcript,
        reply: _AddReply,
        turns: int,
    ) -> Episode:
        """Alternate replies and environment steps, until `done` or a limit on turns or tokens."""
        environment = self.environment
        opened = environment.session(example) if environment else nullcontext(_SingleTurnSession())
        async with opened as session:
            messages, tools = await session.reset(), session.schemas
            prompt = prompt or self._turn_tokenizer.conversation(example, messages, tools)
            transcript.add_context(prompt, messages or example.messages)
            while True:
                await reply(transcript, tools or example.tools)
                step = await session.step(transcript.text, transcript.parts)
                transcript.record_step(step)
                if step.done or len(transcript.turns) == turns:
                    break
                room = self._tokens_left(transcript)
                observation = self._turn_tokenizer.observation(
                    transcript, step.messages, tools, room
                )
                if observation is None:
                    break
                if observation.replaces_end_token:
                    transcript.drop_end_token()
                transcript.add_context(observation.tokens, step.messages)
        if environment is None:
            return transcript.episode()
        if self.max_turns == 1 and not session.failure and not transcript.turns[-1].done:
            warn("one turn", "rollout.max_turns is 1, so the policy sees no answer. Raise it.")
        return transcript.conversation(session.schemas, session.failure)

    def _parts(
        self, transcript: Transcript, tokens: Sequence[int], text: str, tools: Schemas
    ) -> ReplyParts:
        """Parse the reply that is about to be added to the transcript."""
        begun = prefill(transcript.messages)
        return self.chat.parser.parse(transcript.tokens, tokens, text, begun, tools)

    def _prompts(self, examples: Sequence[Example]) -> list[_Prompt]:
        """Each example's prompt tokens. They are empty if an environment gives the first prompt."""
        return [()] * len(examples) if self.environment else self.chat.prompts(examples)

    def _token_budget(self, transcript: Transcript) -> int:
        """The most tokens that the episode can gain after its first prompt."""
        return self.chat.room_after(
            range(transcript.first_prompt_len), self.max_episode_tokens or UNBOUNDED
        )

    def _tokens_left(self, transcript: Transcript) -> int:
        return transcript.first_prompt_len + self._token_budget(transcript) - len(transcript.tokens)

    @cached_property
    def _turn_tokenizer(self) -> TurnTokenizer:
        return TurnTokenizer(self.chat)

    @cached_property
    def _unlimited_turn_tokenizer(self) -> TurnTokenizer:
        return TurnTokenizer(self.chat.unlimited)


class _SingleTurnSession:
    """Stands in for an environment's `Session` when there is none: the first reply is the last."""

    failure = None
    schemas = ()

    async def reset(self) -> list[Message]:
        return []

    async def step(self, reply: str, parts: ReplyParts) -> Step:
        return Step(done=True)
