"""Call the user's agent function for one episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.agents.protocol import Complete
from covey.envs import EnvError
from covey.types import Example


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
    def failure(self) -> str | None:
        return None if self.error is None else str(self.error)


class Agent:
    """A run's agent function, and the endpoint that serves its episodes."""

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse data that lacks a value that the function requires."""
        raise NotImplementedError

    async def run(
        self, example: Example, complete: Complete, *, own_loop: bool = False
    ) -> AgentResult:
        """Call the function with a new key, and answer that key's requests with `complete`."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the endpoint, if an episode has started it."""


def agent(settings: Any, model: str) -> Agent | None:
    """Load and check a run's agent, which gets `model` as the policy's name."""
    return None if settings is None else Agent()
