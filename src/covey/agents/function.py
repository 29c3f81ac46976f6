"""Load the user's agent function, and call it for one episode."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from reprlib import repr as brief
from typing import Any

from covey.agents.endpoint import Endpoint
from covey.agents.http_clients import bypass_proxies, hide_late_close_errors
from covey.agents.protocol import Complete
from covey.agents.session import Session
from covey.agents.watchdog import Ending, watch
from covey.config.sections import AgentSettings
from covey.data.messages import has_prompt
from covey.envs.calls import TIMED_OUT, EnvError, ThreadedCall, as_env_error, new_call_loop, then
from covey.errors import InputError, suggest
from covey.images import as_image, as_pil
from covey.rewards.arguments import example_values, question
from covey.rewards.failures import HELD_UP
from covey.rewards.function import copied, scalar
from covey.runtime import plugins
from covey.runtime.machine import raise_open_file_limit
from covey.types import Example, Message

_CONNECTION = ("base_url", "api_key", "model")
_BAD_REWARD = "the agent returned a bad reward"
_SOCKETS_PER_EPISODE = 16
"""Both ends of a few connections, and those of earlier clients that await garbage collection."""


@dataclass(frozen=True)
class AgentResult:
    """How one call of the agent function ended."""

    reward: float | None = None
    """What the function returned."""
    error: EnvError | None = None
    """Why the function failed, with its traceback as `details`. It has not been logged."""
    timed_out: bool = False
    held_up: bool = False
    """Whether another episode blocked the event loop, so that this one should start again."""

    @property
    def gave_up(self) -> bool:
        """Whether the function raised or retried in vain, as a refusal can make it do."""
        return self.error is not None and not self.timed_out and self.error.kind != _BAD_REWARD

    @property
    def failure(self) -> str | None:
        return None if self.error is None else str(self.error)


class Agent:
    """A run's agent function, and the endpoint that serves its episodes."""

    def __init__(self, function: Callable[..., Any], settings: AgentSettings, model: str) -> None:
        self._function = function
        self._parameters = _checked_parameters(function, settings.options)
        self._settings = settings
        self._model = model
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._endpoint: Endpoint | None = None
        self._start_locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse a row that lacks a value that the function requires."""
        supplied = {*_CONNECTION, *self._settings.options}
        needs = [name for name in self._parameters.required if name not in supplied]
        for example in examples:
            present = _row_arguments(example)
            if missing := [name for name in needs if name not in present]:
                raise InputError(
                    f"{example.source}: the agent takes {missing[0]!r}, which this row lacks. Add "
                    "it to the row or to agent.options, or give the parameter a default. "
                    f"{suggest(missing[0], {*present, *supplied})}"
                )

    async def run(
        self, example: Example, complete: Complete, *, own_loop: bool = False
    ) -> AgentResult:
        """Call the function with a new key, and answer that key's requests with `complete`.

        Async functions share one event loop, as the clients and locks that they share need. With
        `own_loop` this call gets another, where nothing can hold it up. An error of `complete`
        that is no `RequestError` is raised here.
        """
        if self._endpoint is None:
            raise_open_file_limit(_SOCKETS_PER_EPISODE * self._settings.concurrency)
            self._endpoint = Endpoint(self._model)
        endpoint, timeout = self._endpoint, self._settings.timeout
        async with self._semaphore, endpoint.session(complete) as session:
            with ExitStack() as cleanup:
                loop = new_call_loop() if own_loop else None
                if loop:
                    cleanup.callback(loop.close, wait=False)
                arguments = self._arguments(example, endpoint.base_url, session.key)
                call = ThreadedCall(lambda: self._call(arguments), loop)
                cleanup.callback(call.cancel)
                cleanup.callback(call.interrupt)
                call.start()
                ending = await watch(call, session, timeout)
        if session.sampler_error.done():
            raise session.sampler_error.result()
        return _result(ending, call, session, timeout)

    def close(self) -> None:
        """Stop the endpoint, if an episode has started it."""
        if self._endpoint is not None:
            self._endpoint.close()
            self._endpoint = None

    def _arguments(self, example: Example, base_url: str, key: str) -> dict[str, Any]:
        # The function may change what it gets, but this group and later epochs still need the row.
        example = replace(
            example,
            messages=copied(example.messages, as_pil),
            columns=copied(dict(example.columns), as_pil),
            tools=copied(example.tools),
        )
        connection = {"base_url": base_url, "api_key": key, "model": self._model}
        offered = _row_arguments(example) | connection
        selected = self._parameters.select(offered)
        if example.messages and "messages" in selected:
            selected["messages"] = list(map(_sendable, example.messages))
        return selected | copied(self._settings.options)

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        returned = self._function(**arguments)
        return then(
            self._staggered(returned) if inspect.isawaitable(returned) else returned, _reward
        )

    async def _staggered(self, awaitable: Awaitable[Any]) -> Any:
        """Start async calls one to a turn of their event loop.

        Building an HTTP client blocks the loop for tens of milliseconds. If hundreds did so in one
        turn, the sampler would idle meanwhile, and the first clients would time out connecting.
        """
        async with self._start_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await asyncio.sleep(0)
        return await awaitable


def agent(settings: AgentSettings | None, model: str) -> Agent | None:
    """Load and check a run's agent, which gets `model` as the policy's name."""
    if settings is None:
        return None
    bypass_proxies()  # First, since the agent's file may build a client as it is imported.
    hide_late_close_errors()
    source = settings.name
    function = plugins.load(source, "agent") if isinstance(source, str) else source
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"agent: {source} must be a function, not {brief(function)}.")
    return Agent(function, settings, model)


def _checked_parameters(
    function: Callable[..., Any], options: Mapping[str, Any]
) -> plugins.Parameters:
    """Refuse a function that cannot be told where the endpoint is, or does not take its options."""
    name = getattr(function, "__name__", type(function).__name__)
    if taken := [key for key in ("base_url", "api_key") if key in options]:
        raise InputError(f"agent.options: covey gives {taken[0]!r} itself. Use another name.")
    try:
        parameters = plugins.Parameters.of(function)
        keywords = dict.fromkeys([*parameters.required, "base_url", "api_key", *options])
        inspect.signature(function).bind(**keywords)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"agent: {name} must take `base_url`, `api_key` and any agent.options by name, as in "
            f"def solve(base_url, api_key, model, messages): {error}."
        ) from None
    return parameters


def _row_arguments(example: Example) -> dict[str, Any]:
    """The values that a row offers to the function."""
    values = example_values(example) | {"example": example}
    if example.messages:
        values["messages"] = example.messages
    if has_prompt(example.messages):
        values["prompt"] = question(example.messages)
    return values


def _sendable(message: Message) -> Message:
    """A message with each image as OpenAI's clients send one."""
    if isinstance(message["content"], str):
        return message
    parts = [
        {"type": "image_url", "image_url": {"url": as_image(part["image"]).data_url()}}
        if part["type"] == "image"
        else part
        for part in message["content"]
    ]
    return message | {"content": parts}


def _reward(returned: Any) -> float | None:
    """Check what the function returned."""
    if (value := scalar(returned)) is None:
        return None
    is_number = isinstance(value, Real | Decimal)
    if is_number and math.isfinite(value):
        return float(value)
    raise EnvError(
        _BAD_REWARD,
        f"it returned {value if is_number else f'a {type(value).__name__}'}. Return a finite "
        "number, or None to leave the score to `rewards`",
    )


def _result(ending: Ending, call: ThreadedCall, session: Session, timeout: float) -> AgentResult:
    if ending is Ending.HELD_UP:
        cause = "an async agent blocked the event loop that all episodes share"
        return AgentResult(error=EnvError(HELD_UP, cause), held_up=True)
    if ending is Ending.TIMED_OUT:
        cause = (
            f"it spent {timeout:g} s outside its requests. If it needs longer, raise agent.timeout"
        )
        return AgentResult(error=EnvError(f"the agent {TIMED_OUT}", cause), timed_out=True)
    if ending is Ending.RETRYING:
        refusal = session.retries.exhausted.result()
        return AgentResult(error=EnvError("the agent kept retrying after a refusal", str(refusal)))
    reward, error = call.outcome.result()
    if error is None:
        return AgentResult(reward)
    return AgentResult(error=as_env_error("the agent", error, [session.key]))
