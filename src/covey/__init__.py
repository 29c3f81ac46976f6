"""Train language models by reinforcement learning from checkable rewards.

The names in `__all__` are the public interface. Every submodule is private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.api import evaluate, train
    from covey.errors import InputError
    from covey.run.folder import Run
    from covey.types import Example, Step

__all__ = ["Example", "InputError", "Run", "Step", "evaluate", "train"]

_HOMES = {
    "Example": "types",
    "InputError": "errors",
    "Run": "run.folder",
    "Step": "types",
    "evaluate": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `covey --help` does not wait for torch.
    if name in _HOMES:
        return getattr(import_module(f"covey.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'covey' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
