"""Call a user's function with the values that its parameters name.

covey offers a set of named values to each reward, environment, turn scheduler and custom loss. The
function chooses among them by naming its parameters, or takes them all with `**kwargs`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self


class Parameters(NamedTuple):
    """The parameter names of a function. It holds no default or annotation, so it pickles."""

    names: tuple[str, ...]
    """In order, without `*args` and `**kwargs`."""
    required: tuple[str, ...]
    """The names that have no default."""
    takes_all: bool
    """Whether the function has `**kwargs`."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """Read a function's signature. Raises TypeError or ValueError if it has none."""
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            takes_all=any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def accepts(self, name: str) -> bool:
        """Whether the function has this parameter, or `**kwargs`."""
        return self.takes_all or name in self.names

    def select(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for a call: the offered values that the function accepts."""
        return {name: value for name, value in offered.items() if self.accepts(name)}
