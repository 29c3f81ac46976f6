"""Run one episode's instance of an environment, with its tools, from `reset` to `close`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from reprlib import repr as brief
from typing import Any

from covey.data.messages import has_prompt, has_system
from covey.envs.calls import Caller, EnvError, WaitBudget, then
from covey.envs.openenv import OpenEnvServer, OpenEnvWrapper
from covey.envs.tools import Toolbox, ToolCall, checked_call, toolbox
from covey.envs.trl import TrlWrapper, is_trl
from covey.envs.wrappers import (
    GymnasiumWrapper,
    checked_messages,
    checked_step,
    close_env,
    is_gymnasium,
)
from covey.errors import InputError, suggest
from covey.images import as_pil
from covey.replies import reply_message
from covey.rewards.arguments import row_values
from covey.rewards.function import copied
from covey.runtime.notices import CallMonitor, warn
from covey.runtime.plugins import Parameters
from covey.types import Example, Message, ReplyParts, Step, TrlRollout, Turn


@dataclass(frozen=True)
class Environment:
    """A run's environment and tools, from which each episode opens a `Session`."""

    make: Callable[[], Any]
    """Builds a new instance of the user's environment."""
    tools: Sequence[Callable[..., Any]] = ()
    timeout: float = 60
    concurrency: int = 512
    needs: Sequence[str] = ()
    """What every row must have: `prompt`, `answer`, or a column."""
    _idle: list[tuple[TrlWrapper, Caller]] = field(default_factory=list)
    """Instances of TRL's kind that may play again, each with the thread that built it."""
    _wait_budget: WaitBudget = field(default_factory=WaitBudget)
    _monitors: dict[str, CallMonitor] = field(default_factory=dict)

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse a row that lacks a prompt, an answer or a column that the environment needs."""
        if not self.needs:
            return
        for example in examples:
            present = set(row_values(example))
            if has_prompt(example.messages):
                present.add("prompt")
            if missing := [name for name in self.needs if name not in present]:
                raise InputError(
                    f"{example.source}: env needs {missing[0]!r}, which this row lacks. Add it. "
                    f"{suggest(missing[0], present)}"
                )

    @asynccontextmanager
    async def session(self, example: Example) -> AsyncIterator["Session"]:
        """Open one episode's session. An `EnvError` ends the block, and becomes its `failure`."""
        async with self._semaphore:
            new = None, Caller(self._wait_budget, self.timeout, self._monitors)
            env, call = self._idle.pop() if self._idle else new
            session = Session(self, example, call, env)
            try:
                yield session
            except EnvError as error:
                session.failure = str(error)
                report_failure(error, example)
            finally:
                try:
                    await session.close()
                except EnvError as error:
                    report_failure(error, example, effect="after the episode, which still counts")

    def reuse(self, env: TrlWrapper, call: Caller) -> None:
        """Let a later episode reset this instance, in place of building one."""
        self._idle.append((env, call))

    @cached_property
    def _semaphore(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.concurrency)


class Session:
    """One episode's environment. Its methods raise `EnvError` when the user's code fails."""

    def __init__(
        self, environment: Environment, example: Example, call: Caller, env: Any = None
    ) -> None:
        """`env` is an instance to use again. Without one, `reset` builds one."""
        self.failure: str | None = None
        self.trl: TrlRollout | None = None
        """After `finish`, what an environment of TRL's kind leaves for the rewards."""
        self._environment = environment
        # `reset` may change its example, but this group and later epochs still need the row.
        self._example = replace(
            example,
            messages=copied(example.messages, as_pil),
            columns=copied(dict(example.columns), as_pil),
        )
        self._system = example.messages[0] if has_system(example.messages) else None
        self._call = call
        self._env = env
        self._server: OpenEnvServer | None = None
        """The server on which this episode holds a session."""
        self._tools: Toolbox = {}
        self._tool_calls = 0
        self._completion: list[Message] = []
        """The replies and the tools' results, as TRL writes them."""

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The JSON schemas of the tools on offer. They are known after `reset`."""
        return [tool.schema for tool in self._tools.values()]

    async def reset(self) -> list[Message]:
        """Build and reset the environment, and return the episode's first messages."""
        if self._env is None:
            self._env = await self._call("its constructor", self._build, late=close_env)
        reset = partial(self._call, "reset", self._reset)
        messages: list[Message]
        if isinstance(self._env, OpenEnvWrapper):
            messages = await self._env.server.admit(reset, self._environment.timeout)
            self._server = self._env.server
        else:
            messages = await reset()
        if not messages:
            raise EnvError("reset returned no messages", "return the opening ones, as a list")
        self._tools = await self._call("reading its tools", self._find_tools)
        if self._system and not has_system(messages):
            messages.insert(0, dict(self._system))
        return messages

    async def step(self, reply: str, parts: ReplyParts) -> Step:
        """Answer a reply: with the results of its tool calls if it has any, else by `step`."""
        step: Step
        if self._tools and parts.tool_calls:
            step = await self._run_tools(parts.tool_calls)
        else:
            step = await self._call("step", partial(self._step, reply, parts))
        if isinstance(self._env, TrlWrapper):
            self._completion += [reply_message(reply, parts), *step.messages]
        return step

    async def finish(self, turns: list[Turn]) -> list[Turn]:
        """The turns of an episode that has ended, with any reward that is given only then."""
        if not isinstance(env := self._env, TrlWrapper):
            return turns
        reward = await self._call("get_reward", env.reward)
        while self._completion[-1]["role"] == "tool":  # A limit kept these from the policy.
            self._completion.pop()
        reuse = partial(self._environment.reuse, env, self._call)
        self.trl = TrlRollout(env.instance, self._completion, reuse)
        *earlier, last = turns
        return [*(replace(turn, reward=None) for turn in earlier), replace(last, reward=reward)]

    async def close(self) -> None:
        if self.trl:  # The instance and its thread will play again.
            return
        try:
            if self._env is not None:
                await self._call.to_the_end("close", partial(close_env, self._env))
        finally:
            self._call.release()
            if self._server:
                self._server.leave()

    def _build(self) -> Any:
        def wrapped(env: Any) -> Any:
            return TrlWrapper(env) if is_trl(type(env)) else env

        return then(self._environment.make(), wrapped)

    def _reset(self) -> Any:
        if is_gymnasium(self._env):
            self._env = GymnasiumWrapper(self._env)
        return then(self._env.reset(self._example), partial(checked_messages, method="reset"))

    def _step(self, reply: str, parts: ReplyParts) -> Any:
        """Call the environment's `step` with the reply, or with the parts that it names."""
        names = Parameters.of(self._env.step).names
        offered = {"completion_content": parts.content, "completion_reasoning": parts.reasoning}
        named = {name: value for name, value in offered.items() if name in names}
        positional = [] if names and names[0] in named else [reply]
        return then(self._env.step(*positional, **named), checked_step)

    def _find_tools(self) -> Toolbox:
        """The tools from the settings, and those in the environment's `tools` attribute."""
        if isinstance(self._env, TrlWrapper | OpenEnvWrapper):
            return toolbox([*self._environment.tools, *self._env.described_tools()])
        tools = getattr(self._env, "tools", ())
        if not (isinstance(tools, list | tuple) and all(map(callable, tools))):
            if _means_tools(tools):
                raise EnvError(
                    "its `tools` is no list of functions", f"make {brief(tools)} into one"
                )
            # An environment may mean something else by that name.
            if tools is not None:
                warn(
                    "tools", f"env: its `tools`, {brief(tools)}, is no list of functions to offer."
                )
            tools = ()
        return toolbox([*self._environment.tools, *tools])

    async def _run_tools(self, calls: Sequence[Any]) -> Step:
        """Run a reply's tool calls in order, until one ends the episode."""
        total = Step()
        for call in calls:
            step = await self._run_tool(checked_call(call, self._tools))
            messages, reward = total.messages + step.messages, total.reward + step.reward
            total = Step(messages, reward, step.done, total.info | step.info)
            if step.done:
                break
        return total

    async def _run_tool(self, call: ToolCall) -> Step:
        """Run one tool call. The step's one message has its result or its error."""
        result: Any = call.error
        if result is None:
            run = partial(self._tools[call.name].run, call.arguments)
            result = await self._call(f"the tool {call.name}", run)
        step = result if isinstance(result, Step) else Step([{"content": result}])
        self._tool_calls += 1
        # Mistral's template insists on an id of nine letters and digits.
        label = {"name": call.name, "tool_call_id": f"call{self._tool_calls:05d}"}
        message = {"role": "tool", **label, "content": step.messages[0]["content"]}
        return replace(step, messages=[message])


def _means_tools(value: Any) -> bool:
    """Whether the value holds functions or their schemas, which the policy is meant to see."""
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple | set):
        items = [value]
    return any(callable(item) or (isinstance(item, dict) and "function" in item) for item in items)


def report_failure(
    error: EnvError,
    example: Example,
    culprit: str = "environment",
    effect: str = "so the episode counts as a failure",
) -> None:
    """Warn of a failure with its traceback, unless one of its kind has been shown."""
    warn(
        error.kind,
        f"{example.source or example.id}: the {culprit} failed, {effect}. This kind of "
        f"failure is shown once. {error}\n{error.details}".rstrip(),
    )
