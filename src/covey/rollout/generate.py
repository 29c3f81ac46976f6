"""Generate rollouts: a group of episodes for each example, with any environment or agent."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from covey.agents import Agent, RequestError
from covey.contracts import Sampler
from covey.data.messages import has_prompt, last_question
from covey.envs import EnvError, Environment
from covey.errors import InputError
from covey.images import images_in, joined
from covey.rollout import references
from covey.rollout.agent import AgentEpisode
from covey.rollout.template import Schemas, prefill
from covey.rollout.tokenization import ChatTokenizer, Prompt
from covey.rollout.transcript import AddReply, ReplyOptions, Transcript
from covey.rollout.turns import TurnTokenizer
from covey.runtime.notices import warn
from covey.seeds import derive
from covey.types import Episode, Example, Group, Message, ReplyParts, Request, Sampling, Step, Turn

UNBOUNDED = 1 << 20
"""The token limit of an episode that neither the settings nor the model's context limit."""
_MOST_STOP_STRINGS = 4
"""How many a vLLM server takes, unless it was started for a longer `rollout.stop`."""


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
    agent: Agent | None = None
    max_turns: int = 1
    max_episode_tokens: int | None = None

    @property
    def multi_turn(self) -> bool:
        """Whether an environment or an agent decides the prompts and the number of replies."""
        return bool(self.environment or self.agent)

    @property
    def culprit(self) -> str:
        """What a failed episode is blamed on, in messages."""
        return "agent" if self.agent else "environment"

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

        async def generate_group(index: int, example: Example, prompt: Prompt | None) -> Group:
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
        replies = references.replies(example, several=self.multi_turn)

        async def reply(transcript: Transcript, options: ReplyOptions) -> None:
            message, tools = replies[options.number], options.tools
            if self.multi_turn:
                message, target = self._turn_tokenizer.reference(
                    example, transcript, message, tools
                )
            else:
                target = references.target(self.chat, example, message)
            tokens, replaced = target
            transcript.drop_prompt_end(replaced)
            if self.multi_turn and len(tokens) > self._tokens_left(transcript):
                cause = "shorten it, or raise rollout.max_episode_tokens"
                raise EnvError("the reference response does not fit the episode", cause)
            text = references.text_of(self.chat, message, tokens)
            transcript.add_reply(tokens, text, self._parts(transcript, tokens, text, tools))

        [prompt], turns = self._prompts([example]), min(len(replies), self.max_turns)
        return await self._run_episode(
            example, prompt, Transcript(version, sampled=False), reply, turns
        )

    def reworded(self, example: Example, episode: Episode | None, question: str) -> Prompt:
        """A teacher's prompt: the student's first prompt, with `question` as its last user message.

        That message keeps its images, before the question. Without an `episode`, the row's prompt
        is used. The limit on the student's prompts does not apply, since it would cut off a hint.
        """
        messages = list(example.messages)
        if episode and episode.turns:
            messages = list(episode.opening)
            if prefill(example.messages):
                messages.append(example.messages[-1])
        if not has_prompt(messages):
            messages.append({"role": "user", "content": ""})
        index = last_question(messages)
        shown = [{"type": "image", "image": image} for image in images_in([messages[index]])]
        messages[index] = asked = messages[index] | {"content": joined([shown, question])}
        if self.environment is None:
            [tokens] = self.chat.unlimited.prompts([replace(example, messages=messages)])
            return Prompt(tokens, self.chat.spans(tokens, messages))
        trusted = replace(example, messages=[*example.messages, asked])
        try:
            return self._unlimited_turn_tokenizer.opening(
                trusted, messages, episode.tools if episode else ()
            )
        except EnvError as fault:
            raise InputError(f"{example.source}: with its teacher_prompt, {fault}") from None

    async def _sample_episode(
        self,
        sampler: Sampler,
        example: Example,
        prompt: Prompt | None,
        version: int,
        place: tuple[int | str, ...],
    ) -> Episode:
        async def reply(transcript: Transcript, options: ReplyOptions) -> None:
            may_continue = self.multi_turn and options.number + 1 < self.max_turns
            has_history = len(transcript.tokens) > transcript.first_prompt_len
            stop = self._stop_strings(options.stop)
            request = Request(
                tuple(transcript.tokens),
                derive(*place, options.key),
                min(
                    self.max_tokens, options.max_tokens or UNBOUNDED, self._tokens_left(transcript)
                ),
                version,
                self.sampling,
                stop,
                self.top_logprobs,
                shared_prefix_len=transcript.first_prompt_len if has_history else 0,
                max_episode_tokens=self._token_budget(transcript) if may_continue else 0,
                routes=self.routes,
                images=transcript.images,
            )
            completion = await sampler.sample(request)
            text = self.chat.parser.text(completion.tokens, stop)
            parts = self._parts(transcript, completion.tokens, text, options.tools)
            transcript.add_completion(completion, text, parts)

        transcript = Transcript(version, sampled=True)
        return await self._run_episode(example, prompt, transcript, reply, self.max_turns)

    async def _run_episode(
        self,
        example: Example,
        prompt: Prompt | None,
        transcript: Transcript,
        reply: AddReply,
        turns: int,
    ) -> Episode:
        """Alternate replies and environment steps, until `done` or a limit on turns or tokens."""
        if self.agent:
            return await self._run_agent(self.agent, example, transcript, reply, turns)
        environment = self.environment
        opened = environment.session(example) if environment else nullcontext(_SingleTurnSession())
        async with opened as session:
            messages, tools = await session.reset(), session.schemas
            prompt = prompt or self._turn_tokenizer.opening(example, messages, tools)
            transcript.add_context(prompt.tokens, messages or example.messages, prompt.images)
            while True:
                turn = len(transcript.turns)
                await reply(transcript, ReplyOptions(tools or example.tools, turn, key=turn))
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
                transcript.add_context(observation.tokens, step.messages, observation.images)
            transcript.turns = await session.finish(transcript.turns)
        if environment is None:
            return transcript.episode()
        if self.max_turns == 1 and not session.failure and not transcript.turns[-1].done:
            warn("one turn", "rollout.max_turns is 1, so the policy sees no answer. Raise it.")
        return replace(transcript.conversation(session.schemas, session.failure), trl=session.trl)

    async def _run_agent(
        self, agent: Agent, example: Example, empty: Transcript, reply: AddReply, turns: int
    ) -> Episode:
        """Call the agent, and answer its requests until it returns."""
        for own_loop in (False, True):  # It starts again if another episode blocked its loop.
            episode = AgentEpisode(
                example,
                self.chat.source,
                self._turn_tokenizer,
                empty,
                reply,
                self._tokens_left,
                turns,
            )
            result = await agent.run(example, episode.complete, own_loop=own_loop)
            if not result.held_up:
                break
        return episode.finish(result)

    def _stop_strings(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        """The run's stop strings, and those that an agent's request adds."""
        stop = (*self.stop, *(string for string in asked if string not in self.stop))
        if len(stop) > (most := max(len(self.stop), _MOST_STOP_STRINGS)):
            message = f"A request may have {most} stop strings, those of rollout.stop included."
            raise RequestError(400, "invalid_value", message, "stop")
        return stop

    def _parts(
        self, transcript: Transcript, tokens: Sequence[int], text: str, tools: Schemas
    ) -> ReplyParts:
        """Parse the reply that is about to be added to the transcript."""
        begun = prefill(transcript.messages)
        return self.chat.parser.parse(transcript.tokens, tokens, text, begun, tools)

    def _prompts(self, examples: Sequence[Example]) -> list[Prompt | None]:
        """Each example's prompt. It is None if an environment or agent gives it."""
        if self.multi_turn:
            return [None] * len(examples)
        pairs = zip(self.chat.prompts(examples), examples, strict=True)
        return [Prompt(tokens, self.chat.spans(tokens, row.messages)) for tokens, row in pairs]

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

    failure = trl = None
    schemas = ()

    async def reset(self) -> list[Message]:
        return []

    async def step(self, reply: str, parts: ReplyParts) -> Step:
        return Step(done=True)

    async def finish(self, turns: list[Turn]) -> list[Turn]:
        return turns
