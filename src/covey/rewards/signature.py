"""Build an ms-swift reward class as ms-swift builds it: `cls(args=args)`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from covey.data.columns import USUAL_NAMES
from covey.errors import InputError, suggest

# How to call a reward, as its parameters say: in covey's way, TRL's, ms-swift's or verl's.


_ENV_NAMES = {"env_info", "env_reward"}
_PART_NAMES = {"completion_content", "completion_reasoning", "completion_reasoned_first"}
_SHARED_NAMES = {"completion_ids", "messages", *_PART_NAMES, *_ENV_NAMES}
_EPISODE_NAMES = {"completion", "prompt", "finish", "max_tokens", *_SHARED_NAMES}
_BATCH_NAMES = {"completions", "prompts", *_SHARED_NAMES}
_TRAINER_NAMES = {"trainer_state", "log_metric", "log_extra"}
_SWIFT_NAMES = {"response_token_ids", "finish_reason", "is_truncated"}
_REPLY_NAMES = {"completion", "completions", "finish", *_SHARED_NAMES, *_SWIFT_NAMES}
_COVEY_NAMES = _EPISODE_NAMES | _BATCH_NAMES | _TRAINER_NAMES | _SWIFT_NAMES

_VERL_NAMES = {"data_source", "solution_str", "ground_truth", "extra_info"}
_VERL_BATCH_NAMES = {f"{name}s" for name in _VERL_NAMES}
# Some of verl's graders for one data set have these in place of `solution_str`.
_VERL_REPLY_ALIASES = {"model_output", "predict_str"}


class ORM:
    """The name of ms-swift's base class. An instance of any class so named is called its way."""


class RewardSignature:
    """The parameters of a reward function, or of a class's `__call__`. Nothing is called here."""

    def __init__(self, name: str, target: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._name = name
        self.is_class = inspect.isclass(target)
        function = _as_called(target) if self.is_class else target
        self.named, self._takes_all = parameters_of(function, name)
        _check_options(name, target, options)
        self._options = {} if self.is_class else dict(options)
        self.is_async = _is_async(function)
        self.verl = _is_verl(self.named)
        # TRL takes instances but no classes, so a class is ms-swift's.
        self.swift = not self.verl and (self.is_class or is_orm(type(target)))
        self._aliases = self._reply_aliases()
        """The parameters that take the reply under a name of their own, and its usual name."""
        self.batched = self._is_batched()

    def check(self, columns: Collection[str], place: str) -> None:
        """Refuse a function that cannot see the reply, or that needs what nothing supplies.

        `columns` are those of all the rows, and `place` is where the first comes from.
        """
        gets_reply = self._takes_all or self.verl or self._aliases
        if not gets_reply and _REPLY_NAMES.isdisjoint(self.named):
            raise InputError(
                f"The reward {self._name!r} takes ({', '.join(self.named)}), so it never sees the "
                "model's reply. Name the parameter for the reply "
                f"`{'completions' if self.batched else 'completion'}`."
            )
        known = self._supplied(columns)
        for name, parameter in self.named.items():
            if name not in {*known, *self._options} and parameter.default is parameter.empty:
                raise InputError(
                    f"{place}: the reward {self._name!r} takes {name!r}, but this data has no such "
                    f"column. Add it, or rename the parameter. {suggest(name, known)}"
                )

    def wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that the function takes."""
        return {name: value for name, value in values.items() if self._takes(name)}

    def bind(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments for one call."""
        keywords = self.wanted(values) | self._options
        for alias, usual in self._aliases.items():
            keywords[alias] = keywords.pop(usual)
        positional = []
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty:
                keywords.setdefault(name, None)  # Only other rows have this column.
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name, parameter.default))
        return positional, keywords

    def _reply_aliases(self) -> dict[str, str]:
        if self.verl and "solution_str" not in self.named:
            return dict.fromkeys(_VERL_REPLY_ALIASES.intersection(self.named), "solution_str")
        if self.swift and {"completion", "completions"}.isdisjoint(self.named):
            # ms-swift passes the completions by position.
            first = next(iter(self.named), "completions")
            if first not in {*_COVEY_NAMES, *USUAL_NAMES["answer"]}:
                return {first: "completions"}
        return {}

    def _is_batched(self) -> bool:
        if self.verl:
            return "solution_strs" in self.named
        names = {*self.named, *self._aliases.values()}
        if "completions" in names:
            return True
        if "completion" in names:
            return False
        # A function for TRL need not name the completions, but then it needs **kwargs.
        return "prompts" in names or (self._takes_all and _PART_NAMES.isdisjoint(names))

    def _supplied(self, columns: Collection[str]) -> set[str]:
        """The names that have a value, given the data's columns."""
        if self.batched:
            names = {*columns, *_BATCH_NAMES, *_TRAINER_NAMES} - {"prompt", "completion"}
            names |= _SWIFT_NAMES if self.swift else set()
        else:
            names = {*columns, *_EPISODE_NAMES}
        if self.verl:
            has_gold = any(name in columns for name in USUAL_NAMES["answer"])
            names |= self._verl_names - (set() if has_gold else {"ground_truth", "ground_truths"})
        return names | set(self._aliases)

    def _takes(self, name: str) -> bool:
        if name in self._aliases.values():
            return True
        parameter = self.named.get(name)
        if not self.verl or name in self._verl_names:
            return self._takes_all or parameter is not None
        # verl passes nothing else, so **kwargs may be handed on to a stricter function, and a
        # default such as `score=1.0` must not give way to a column of that name.
        if parameter is None:
            return False
        return name in _REPLY_NAMES or parameter.default is parameter.empty

    @property
    def _verl_names(self) -> set[str]:
        return _VERL_BATCH_NAMES if self.batched else _VERL_NAMES


def is_orm(cls: type) -> bool:
    """Whether a class derives from one of ms-swift's reward classes, going by their names."""
    return any(base.__name__ in ("ORM", "AsyncORM") for base in cls.__mro__)


def _is_verl(names: Collection[str]) -> bool:
    if "completion" in names or "completions" in names:
        return False
    has_alias = "ground_truth" in names and not _VERL_REPLY_ALIASES.isdisjoint(names)
    return "solution_str" in names or "solution_strs" in names or has_alias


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
    named, takes_all = parameters_of(target, name)
    for option in options:
        if option not in named and not takes_all:
            settable = set(named) - _EPISODE_NAMES - _BATCH_NAMES - {"answer"}
            hint = suggest(option, settable) if settable else "It takes none."
            raise InputError(f"rewards: {name!r} has no option {option!r}. {hint}")


def parameters_of(
    function: Callable[..., Any], name: str
) -> tuple[dict[str, inspect.Parameter], bool]:
    """A function's named parameters, and whether it has `**kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(
            f"rewards: the parameters of {name!r} have no names. Wrap it in a function that takes "
            "`completion`."
        ) from None
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


# Build an ms-swift reward class as ms-swift builds it: `cls(args=args)`.


# What ms-swift's own rewards read from `args`, with its defaults.
_DEFAULTS = {
    "cosine_min_len_value_wrong": -0.5,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_correct": 0.5,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1.0,
}
_LENGTH_LIMITS = ("max_completion_length", "cosine_max_len", "soft_max_length")


class SwiftArgs(SimpleNamespace):
    """The stand-in for ms-swift's training arguments."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`args` has no {name!r}. Give it in this reward's `options`, as in "
            f"options = {{ {name} = ... }}. {suggest(name, vars(self))}"
        )


def with_swift_args(
    name: str, target: Callable[..., Any], options: Mapping[str, Any], max_tokens: int
) -> Mapping[str, Any]:
    """A reward's `options`, plus what ms-swift would pass to the constructor if it is a class."""
    if not inspect.isclass(target) or "args" in options:
        return options
    named, takes_all = parameters_of(target, name)
    known = {**_DEFAULTS, **dict.fromkeys(_LENGTH_LIMITS, max_tokens), **options}
    # Before version 4, ms-swift passed each value under its own name.
    keywords = {
        key: known[key]
        for key, parameter in named.items()
        if key in known and parameter.default is parameter.empty
    }
    if "args" not in named and not (takes_all and is_orm(target)):
        return {**keywords, **options}
    keywords |= {key: value for key, value in options.items() if takes_all or key in named}
    return {**keywords, "args": SwiftArgs(**known)}
