"""Rewards: score episodes with built-in rewards, reward models and the user's functions."""

from typing import TYPE_CHECKING, Any

__all__ = ["Grader"]

if TYPE_CHECKING:
    from covey.rewards.grader import Grader
else:

    def __getattr__(name: str) -> Any:
        # Imported on first use, so that a worker does not wait for the data readers and pydantic.
        if name != "Grader":
            raise AttributeError(f"module 'covey.rewards' has no attribute {name!r}")
        from covey.rewards.grader import Grader

        return Grader
