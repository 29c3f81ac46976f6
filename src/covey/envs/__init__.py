"""What the policy talks to: the user's environments and tools, and the built-in ones."""

from covey.envs.calls import EnvError
from covey.envs.registry import environment
from covey.envs.session import Environment, Session
from covey.runtime.notices import warning_once

__all__ = ["Environment", "EnvError", "Session", "environment", "warning_once"]
