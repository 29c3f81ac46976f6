"""One episode's instance of an environment, with its tools, from `reset` to `close`."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from reprlib import repr as brief
from typing import Any

from covey.data.messages import has_prompt, has_system
from covey.envs.calls import Caller, EnvError, WaitBudget, then
from covey.envs.tools import Tool, ToolCall, checked_call, toolbox
from covey.envs.wrappers import GymnasiumWrapper, checked_messages, checked_step, speaks_gymnasium
from covey.errors import InputError, suggest
from covey.rewards.arguments import row_values
from covey.rewards.function import copied
from covey.runtime.notices import CallMonitor, warn
from covey.types import Example, Message, ReplyParts, Step

# Check what an environment returns, and bring it into one form.


# One episode's instance of an environment, with its tools, from `reset` to `close`.


@dataclass(frozen=True)
class Environment:
    """What a run's episodes share."""

    make: Callable[[], Any]
    tools: Sequence[Callable[..., Any]] = ()
    timeout: float = 60
    concurrency: int = 512
    needs: Sequence[str] = ()
    """What every row must have: `prompt`, `answer`, or a column."""
    _wait_budget: WaitBudget = field(default_factory=WaitBudget)
    _monitors: dict[str, CallMonitor] = field(default_factory=dict)

    def check(self, examples: Sequence[Example]) -> None:
        for example in examples if self.needs else ():
            has = {*row_values(example), *["prompt"] * has_prompt(example.messages)}
            for name in (name for name in self.needs if name not in has):
                raise InputError(
                    f"{example.source}: env needs {name!r}, which this row lacks. Add it. "
                    f"{suggest(name, has)}"
                )

    @asynccontextmanager
    async def session(self, example: Example) -> AsyncIterator["Session"]:
        """A `EnvError` inside the block ends it, and becomes the session's `failure`."""
        async with self._room:
            session = Session(
                self, example, Caller(self._wait_budget, self.timeout, self._monitors)
            )
            try:
                yield session
            except EnvError as fault:
                session.failure = str(fault)
                _report(fault, example, "so the episode counts as a failure")
            finally:
                try:
                    await session.close()
                except EnvError as fault:
                    _report(fault, example, "after the episode, which still counts")

    @cached_property
    def _room(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.concurrency)


class Session:
    """Its methods raise `EnvError` for whatever the user's code does wrong."""

    def __init__(self, environment: Environment, example: Example, call: Caller) -> None:
        self.failure: str | None = None
        self._environment = environment
        # The row lives on, in this group and in later epochs, whatever `reset` does to its copy.
        self._example = replace(
            example, messages=copied(example.messages), columns=copied(dict(example.columns))
        )
        self._system = example.messages[0] if has_system(example.messages) else None
        self._call = call
        self._env: Any = None
        self._tools: dict[str, Tool] = {}
        self._tool_calls = 0

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self._tools.values()]

    async def reset(self) -> list[Message]:
        self._env = await self._call("its constructor", self._environment.make, late=_close)
        opening: list[Message] = await self._call("reset", self._reset)
        if not opening:
            raise EnvError("reset returned no messages", "return the opening ones, as a list")
        self._tools = await self._call("reading its tools", self._find_tools)
        if self._system and not has_system(opening):
            opening.insert(0, dict(self._system))
        return opening

    async def step(self, reply: str, parts: ReplyParts) -> Step:
        """Tools answer a reply that calls them. The environment answers any other."""
        if self._tools and parts.tool_calls:
            calls = [checked_call(call, self._tools) for call in parts.tool_calls]
            return Step([await self._answer(call) for call in calls])
        step: Step = await self._call("step", partial(self._step, reply, parts))
        return step

    async def close(self) -> None:
        try:
            if self._env is not None:
                await self._call.to_the_end("close", partial(_close, self._env))
        finally:
            self._call.release()

    def _reset(self) -> Any:
        if speaks_gymnasium(self._env):
            self._env = GymnasiumWrapper(self._env)
        return then(self._env.reset(self._example), partial(checked_messages, method="reset"))

    def _step(self, reply: str, parts: ReplyParts) -> Any:
        """Call the environment's `step` with the reply, or with the parts that it names."""
        names = list(inspect.signature(self._env.step).parameters)
        offered = {"completion_content": parts.content, "completion_reasoning": parts.reasoning}
        named = {name: value for name, value in offered.items() if name in names}
        positional = [] if names and names[0] in named else [reply]
        return then(self._env.step(*positional, **named), checked_step)

    def _find_tools(self) -> dict[str, Tool]:
        own = getattr(self._env, "tools", ())
        if not (isinstance(own, list | tuple) and all(map(callable, own))):
            if _means_tools(own):
                raise EnvError("its `tools` is no list of functions", f"make {brief(own)} into one")
            # An environment may mean something else by that name.
            if own is not None:
                warn("tools", f"env: its `tools`, {brief(own)}, is no list of functions to offer.")
            own = ()
        return toolbox([*self._environment.tools, *own])

    async def _answer(self, call: ToolCall) -> Message:
        content = call.error
        if content is None:
            run = partial(self._tools[call.name].run, call.arguments)
            content = await self._call(f"the tool {call.name}", run)
        self._tool_calls += 1
        # Mistral's template insists on an id of nine letters and digits.
        label = {"name": call.name, "tool_call_id": f"call{self._tool_calls:05d}"}
        return {"role": "tool", **label, "content": content}


def _means_tools(value: Any) -> bool:
    """Whether the value holds functions or their schemas, which the policy is meant to see."""
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple | set):
        items = [value]
    return any(callable(item) or (isinstance(item, dict) and "function" in item) for item in items)


def _report(fault: EnvError, example: Example, effect: str) -> None:
    warn(
        fault.kind,
        f"{example.source or example.id}: the environment failed, {effect}. This kind of "
        f"failure is shown once. {fault}\n{fault.details}".rstrip(),
    )


def _close(env: Any) -> Any:
    return env.close() if hasattr(env, "close") else None
