"""Environments and tools, which answer the policy's replies in a multi-turn episode."""

from covey.envs.calls import EnvError
from covey.envs.registry import environment
from covey.envs.session import Environment, Session

__all__ = ["EnvError", "Environment", "Session", "environment"]
