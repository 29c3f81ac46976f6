"""Build an ms-swift reward class as ms-swift builds it: `cls(args=args)`."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from covey.errors import suggest
from covey.rewards.signature import is_orm, parameters_of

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
