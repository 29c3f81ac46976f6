"""Resolve the settings `env` and `tools` to an `Environment`, without building an instance."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from reprlib import repr as brief
from typing import Any

from covey.config.sections import EnvSettings
from covey.envs import wrappers
from covey.envs.session import Environment
from covey.envs.tools import toolbox
from covey.errors import InputError, suggest
from covey.rewards.function import copied
from covey.runtime import plugins

_ENVS = {
    "guessing": "covey.tasks.guessing:GuessingEnv",
    "calculator": "covey.tasks.calculator:CalculatorEnv",
    "gymnasium": "covey.envs.wrappers:make_gymnasium",
}
_TOOLS = {"calculator": "covey.tasks.calculator:calculator"}


def environment(
    env: EnvSettings | None,
    tools: Sequence[str | Callable[..., Any]],
    timeout: float,
) -> Environment | None:
    """Load and check a run's environment and tools. None if it has neither, and so one turn."""
    if env is None and not tools:
        return None
    functions = [_find(tool, _TOOLS, "tools") for tool in tools]
    toolbox(functions)  # Refuses a bad tool now, before any episode.
    env = env or EnvSettings(name=wrappers.one_answer)
    target, options = _find(env.name, _ENVS, "env"), env.options
    _check(target, options)
    needs = ["prompt", "answer"] if env.name in ("guessing", "calculator") else []
    schedules = wrappers.is_scheduler(target)
    if schedules:
        needs = ["prompt", *wrappers.columns_needed(target, options)]

    def make() -> Any:
        keywords = copied(options)
        return wrappers.SchedulerWrapper(target, **keywords) if schedules else target(**keywords)

    return Environment(make, functions, timeout, env.concurrency, needs)


def _find(source: Any, built_in: Mapping[str, str], key: str) -> Callable[..., Any]:
    """Resolve a built-in name, a `file.py:name` or a callable. `key` names the setting."""
    found = source
    if isinstance(source, str):
        source = built_in.get(source, source)
        if ":" not in source and not source.endswith(".py"):
            raise InputError(
                f"{key}: {source!r} is not built in. {suggest(source, built_in)} "
                "For your keywords, write file.py:name."
            )
        found = plugins.load(source, key)
    if not callable(found):
        raise InputError(f"{key}: {source} must be a function or a class, not {brief(found)}.")
    function: Callable[..., Any] = found
    return function


def _check(target: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Refuse an environment that lacks `reset` or `step`, or does not take its options."""
    name = getattr(target, "__name__", type(target).__name__)
    if target is wrappers.make_gymnasium:
        name = "gymnasium"
        if find_spec("gymnasium") is None:
            raise InputError("env: 'gymnasium' needs that library: run pip install gymnasium.")
    for method in ("reset", "step"):
        if inspect.isclass(target) and not hasattr(target, method):
            raise InputError(
                f"env: the class {name} has no {method}. It needs reset(self, example) and "
                "step(self, reply)."
            )
    try:
        signature = inspect.signature(target)
        (signature.bind_partial if wrappers.is_scheduler(target) else signature.bind)(**options)
    except (TypeError, ValueError) as error:
        is_users_function = inspect.isfunction(target) and target is not wrappers.make_gymnasium
        hint = " A turn scheduler names the reply `completion`." if is_users_function else ""
        raise InputError(
            f"env: {name} does not take the env.options {list(options)}: {error}.{hint}"
        ) from None
