"""Call one reward function and check what it returns, in the training process or in a worker."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from reprlib import repr as brief
from typing import Any

from covey.errors import InputError
from covey.images import Image, as_pil
from covey.rewards.arguments import RewardSignature
from covey.runtime import plugins, signals

TIME_OUT = "time-out"
_SLICES = 20


@dataclass(frozen=True)
class Failure:
    """The outcome of a call that raised, crashed its worker or timed out."""

    kind: str
    """The exception's class name, or another short label such as `TIME_OUT`."""
    details: str


@dataclass(frozen=True)
class RewardCall:
    """The values on offer to one call of a reward function."""

    values: Mapping[str, Any]
    count: int = 1
    """How many episodes the call grades."""
    in_process: bool = False
    """Whether the values hold live objects, which a worker could only get copies of."""


@dataclass(frozen=True)
class Result:
    """The outcome of a call that succeeded: a score for each episode, or None for no score."""

    scores: list[float | None]
    logged: list[tuple[str, float]] = field(default_factory=list)
    """What the function passed to `log_metric`, or returned in a dict beside its `score`."""


class RewardFunction:
    """Calls a user's reward function, or an instance of a reward class, and checks its scores."""

    def __init__(
        self, name: str, target: Callable[..., Any], options: Mapping[str, Any], timeout: float
    ) -> None:
        self.signature = RewardSignature(name, target, options)
        self._name = name
        self._timeout = timeout
        self._function = _build(name, target, options) if self.signature.is_class else target

    def begin(self, call: RewardCall) -> Result | Failure | Awaitable[Result | Failure]:
        """Start a call. A plain function runs now, with no event loop. Await an async one."""
        logged: list[tuple[str, float]] = []
        values = copied(dict(call.values), as_pil)
        if self.signature.batched:
            values["log_metric"] = lambda name, value: logged.append((str(name), float(value)))
            values["log_extra"] = lambda column, values: None  # covey keeps no such table.
        positional, keywords = self.signature.bind(values)
        try:
            with signals.at_once():
                returned = self._function(*positional, **keywords)
                if self.signature.batched and isinstance(returned, Iterator):
                    returned = list(returned)
        except signals.Terminated:
            raise
        except (Exception, SystemExit) as error:
            return failure(error)
        if inspect.isawaitable(returned):
            return self._finish(returned, call, logged)
        return self._result(returned, call.count, logged)

    async def __call__(self, call: RewardCall) -> Result | Failure:
        begun = self.begin(call)
        return await begun if inspect.isawaitable(begun) else begun

    async def _finish(
        self, awaitable: Awaitable[Any], call: RewardCall, logged: list[tuple[str, float]]
    ) -> Result | Failure:
        """Await an async function's result, within the time limit."""
        task = asyncio.ensure_future(_caught(awaitable))
        try:
            if not await finishes(task, self._timeout):
                return timed_out(self._timeout)
        finally:
            task.cancel()
        returned = task.result()
        if isinstance(returned, Failure):
            return returned
        return self._result(returned, call.count, logged)

    def _result(self, returned: Any, count: int, logged: list[tuple[str, float]]) -> Result:
        items = self._batch_items(returned, count) if self.signature.batched else [returned]
        metrics = [metric for item in items for metric in _extra_metrics(item)]
        return Result([self._score(item) for item in items], logged + metrics)

    def _batch_items(self, returned: Any, count: int) -> list[Any]:
        scores = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(scores, list | tuple):
            raise InputError(
                f"The reward {self._name!r} returned {brief(returned)} for {count} completions. It "
                "must return a list of scores, or take `completion` to grade one at a time."
            )
        if len(scores) != count:
            raise InputError(
                f"The reward {self._name!r} returned {len(scores)} scores for {count} completions. "
                "Return one for each, in order, with None where it does not apply."
            )
        return list(scores)

    def _score(self, returned: Any) -> float | None:
        """Read one score from a number, a tensor, a dict or verl's tuple. NaN becomes None."""
        value = returned
        if isinstance(returned, Mapping) and "score" in returned:
            value = returned["score"]
        elif self.signature.verl and isinstance(returned, tuple) and returned:
            value = returned[0]  # Some of verl's graders put details after the score.
        if (value := scalar(value)) is None:
            return None
        if isinstance(value, Real | Decimal) and not math.isinf(score := _as_float(value)):
            return None if math.isnan(score) else score
        raise InputError(
            f"The reward {self._name!r} gave a completion the score {brief(returned)}. A score "
            "must be a finite number, or None where the reward does not apply. A dict must have "
            "it under 'score'."
        )


def failure(error: BaseException) -> Failure:
    return Failure(type(error).__name__, plugins.explain(error))


def timed_out(seconds: float) -> Failure:
    advice = "If it needs longer, raise reward_timeout or its own `timeout`."
    return Failure(TIME_OUT, f"A call was stopped after {seconds:g} s. {advice}")


async def finishes(future: asyncio.Future[Any], seconds: float) -> bool:
    """Wait for a future, and return whether it finished within the time limit.

    The wait is cut into slices, so that time when this event loop was blocked counts for little.
    """
    for _ in range(_SLICES):
        await asyncio.wait([future], timeout=seconds / _SLICES)
        if future.done():
            return True
    return False


async def _caught(awaitable: Awaitable[Any]) -> Any:
    try:
        returned = await awaitable
        return list(returned) if isinstance(returned, Iterator) else returned
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return failure(error)


def copied(value: Any, convert_image: Callable[[Image], Any] | None = None) -> Any:
    """A deep copy of only lists, tuples, sets and dicts. Other objects may not survive copying."""
    if type(value) in (list, tuple, set):
        return type(value)([copied(item, convert_image) for item in value])
    if type(value) is dict:
        return {key: copied(item, convert_image) for key, item in value.items()}
    return convert_image(value) if convert_image and type(value) is Image else value


def _extra_metrics(returned: Any) -> Iterator[tuple[str, float]]:
    """The finite numbers that a dict holds beside its `score`."""
    if not isinstance(returned, Mapping):
        return
    for name, value in returned.items():
        number = scalar(value)
        is_finite = isinstance(number, Real | Decimal) and math.isfinite(_as_float(number))
        if is_finite and name != "score":
            yield str(name), float(number)


def scalar(value: Any) -> Any:
    """The element of an array or tensor that has only one. Any other value stays as it is."""
    is_single = hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1
    return value.item() if is_single else value


def _as_float(value: Real | Decimal) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _build(name: str, cls: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """Construct a user's reward class with its options."""
    try:
        return cls(**options)
    except (Exception, SystemExit) as error:
        given = "its `options`" if options else "no arguments. Give them in its `options`"
        raise InputError(
            f"rewards: the class {name!r} failed when built with {given}.\n{plugins.explain(error)}"
        ) from None
