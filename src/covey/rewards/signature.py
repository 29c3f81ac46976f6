"""What a reward's parameters say: how to call it, and what it needs."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from covey.errors import InputError, suggest

_ENV_NAMES = {"env_info", "env_reward"}
_PART_NAMES = {"completion_content", "completion_reasoning", "completion_reasoned_first"}
_SHARED_NAMES = {"completion_ids", "messages", *_PART_NAMES, *_ENV_NAMES}
_EPISODE_NAMES = {"completion", "prompt", "finish", "max_tokens", *_SHARED_NAMES}
_BATCH_NAMES = {"completions", "prompts", *_SHARED_NAMES}
_TRAINER_NAMES = {"trainer_state", "log_metric", "log_extra"}
_SWIFT_NAMES = {"response_token_ids", "finish_reason", "is_truncated"}
_REPLY_NAMES = {"completion", "completions", "finish", *_SHARED_NAMES, *_SWIFT_NAMES}


class ORM:
    """The name of ms-swift's base class. An instance of any class so named is called its way."""


class Signature:
    """Of a function, or of a class's instances. It builds and calls nothing."""

    def __init__(self, name: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._name = name
        self.is_class = inspect.isclass(target)
        function = _as_called(target) if self.is_class else target
        self.named, self._takes_all = _parameters(function, name)
        _check_options(name, target, options)
        self._options = {} if self.is_class else dict(options)
        self.is_async = _is_async(function)
        # A function for TRL need not name the completions, but then it needs **kwargs.
        self.batched = "completions" in self.named or (
            "completion" not in self.named and (self._takes_all or "prompts" in self.named)
        )
        # TRL takes instances but no classes, so a class is ms-swift's.
        bases = {base.__name__ for base in type(target).__mro__}
        self.swift = self.is_class or not bases.isdisjoint({"ORM", "AsyncORM"})

    def check(self, columns: Collection[str], place: str) -> None:
        """Refuse a function that cannot see the reply, or that needs what nothing supplies.

        `columns` are those of all the rows, and `place` is where the first comes from.
        """
        if not self._takes_all and _REPLY_NAMES.isdisjoint(self.named):
            raise InputError(
                f"The reward {self._name!r} takes ({', '.join(self.named)}), so it never sees the "
                "model's reply. Name the parameter for the reply "
                f"`{'completions' if self.batched else 'completion'}`."
            )
        known = {*columns, *_EPISODE_NAMES}
        if self.batched:
            known = {*columns, *_BATCH_NAMES, *_TRAINER_NAMES} - {"prompt", "completion"}
            known |= _SWIFT_NAMES if self.swift else set()
        for name, parameter in self.named.items():
            if name not in {*known, *self._options} and parameter.default is parameter.empty:
                raise InputError(
                    f"{place}: the reward {self._name!r} takes {name!r}, but this data has no such "
                    f"column. Add it, or rename the parameter. {suggest(name, known)}"
                )

    def wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: v for name, v in values.items() if self._takes_all or name in self.named}

    def bind(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = self.wanted(values) | self._options
        positional = []
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty:
                keywords.setdefault(name, None)  # Only other rows have this column.
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name, parameter.default))
        return positional, keywords


def _as_called(cls: Any) -> Callable[..., Any]:
    """An instance's `__call__`, for its signature only."""
    bound = isinstance(inspect.getattr_static(cls, "__call__"), staticmethod | classmethod)
    return cls.__call__ if bound else partial(cls.__call__, None)


def _is_async(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def _check_options(name: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
    if not options:
        return
    named, takes_all = _parameters(target, name)
    for option in options:
        if option not in named and not takes_all:
            settable = set(named) - _EPISODE_NAMES - _BATCH_NAMES - {"answer"}
            hint = suggest(option, settable) if settable else "It takes none."
            raise InputError(f"rewards: {name!r} has no option {option!r}. {hint}")


def _parameters(
    function: Callable[..., Any], name: str
) -> tuple[dict[str, inspect.Parameter], bool]:
    """Those with names, and whether it takes any other keyword too."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(
            f"rewards: the parameters of {name!r} have no names. Wrap it in a function that takes "
            "`completion`."
        ) from None
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)
