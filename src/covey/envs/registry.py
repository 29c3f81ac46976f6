"""Resolve the settings `env` and `tools` to an `Environment`, without building an instance."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from reprlib import repr as brief
from typing import Any, TypeGuard

from covey.config.sections import EnvSettings
from covey.envs import trl, wrappers
from covey.envs.calls import EnvError
from covey.envs.openenv import OpenEnvServer, OpenEnvWrapper
from covey.envs.session import Environment
from covey.envs.tools import toolbox
from covey.errors import InputError, suggest
from covey.rewards.function import copied
from covey.runtime import plugins
from covey.runtime.plugins import Parameters

_ENVS = {
    "guessing": "covey.tasks.guessing:GuessingEnv",
    "calculator": "covey.tasks.calculator:CalculatorEnv",
    "gymnasium": "covey.envs.wrappers:make_gymnasium",
}
_TOOLS = {"calculator": "covey.tasks.calculator:calculator"}

_Resolved = tuple[Callable[[], Any], list[str]]
"""A function that builds an instance, and what the environment needs in every row."""


def environment(
    env: EnvSettings | None,
    tools: Sequence[str | Callable[..., Any]],
    timeout: float,
) -> Environment | None:
    """Load and check a run's environment and tools. None if it has neither, and so one turn."""
    if env is None and not tools:
        return None
    functions = [_callable(_find(tool, _TOOLS, "tools"), tool, "tools") for tool in tools]
    toolbox(functions)  # Refuses a bad tool now, before any episode.
    env = env or EnvSettings(name=wrappers.one_answer)
    make, needs = _on_server(env.name, env.options) if _is_url(env.name) else _in_process(env)
    return Environment(make, functions, timeout, env.concurrency, needs)


def _is_url(name: Any) -> TypeGuard[str]:
    return isinstance(name, str) and "://" in name


def _on_server(url: str, options: Mapping[str, Any]) -> _Resolved:
    """An OpenEnv server, which the first episode is the first to contact."""
    known = Parameters.of(OpenEnvServer).names[1:]
    for option in options.keys() - set(known):
        raise InputError(
            f"env.options: an OpenEnv server has no option {option!r}. {suggest(option, known)} "
            "Its reset gets the columns of each row."
        )
    return partial(OpenEnvWrapper, OpenEnvServer(url, **options)), []


def _in_process(env: EnvSettings) -> _Resolved:
    """An environment that is built in this process: a built-in one, or the user's."""
    target, options = _find(env.name, _ENVS, "env"), env.options
    if isinstance(target, Mapping):  # TRL's dict of factories.
        for name, factory in target.items():
            _check(_callable(factory, name, "env"), options)
        factories = {name: partial(_build, each, options) for name, each in target.items()}
        return partial(trl.TrlWrapper, factories=factories), [trl.ROUTE_COLUMN]
    _check(_callable(target, env.name, "env"), options)
    if wrappers.is_scheduler(target):
        wrapper = partial(wrappers.SchedulerWrapper, target)
        needs = ["prompt", *wrappers.columns_needed(target, options)]
        return partial(_build, wrapper, options), needs
    needs = ["prompt", "answer"] if env.name in ("guessing", "calculator") else []
    if inspect.isclass(target) and trl.is_trl(target):
        needs = trl.columns_needed(target)
    return partial(_build, target, options), needs


def _build(target: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    return target(**copied(options))


def _find(source: Any, built_in: Mapping[str, str], key: str) -> Any:
    """Resolve a built-in name, a `file.py:name` or an object. `key` names the setting."""
    found = source
    if isinstance(source, str):
        source = built_in.get(source, source)
        if ":" not in source and not source.endswith(".py"):
            raise InputError(
                f"{key}: {source!r} is not built in. {suggest(source, built_in)} "
                "For your own, write file.py:name."
            )
        found = plugins.load(source, key)
    return found


def _callable(found: Any, source: Any, key: str) -> Callable[..., Any]:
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
    if inspect.isclass(target):
        _check_class(target)
    try:
        signature = inspect.signature(target)
        (signature.bind_partial if wrappers.is_scheduler(target) else signature.bind)(**options)
    except (TypeError, ValueError) as error:
        is_users_function = inspect.isfunction(target) and target is not wrappers.make_gymnasium
        hint = " A turn scheduler names the reply `completion`." if is_users_function else ""
        raise InputError(
            f"env: {name} does not take the env.options {list(options)}: {error}.{hint}"
        ) from None


def _check_class(cls: type) -> None:
    if trl.is_trl(cls):
        try:
            trl.check_tools(cls)
        except EnvError as error:
            raise InputError(f"env: {cls.__name__} is read as TRL's kind, but {error}.") from None
        return
    for method in ("reset", "step"):
        if not hasattr(cls, method):
            raise InputError(
                f"env: the class {cls.__name__} has no {method}. It needs reset(self, example) and "
                "step(self, reply), or as in TRL, reset(self, **kwargs) and methods that are tools."
            )
